"""A packed clip's video and audio. They decode as any track does, on the source's clock."""

import functools
import threading
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Any, cast

import av
import numpy as np
from numpy.typing import NDArray

from raypipe import heartbeat
from raypipe.config.audio import AudioInput
from raypipe.decode.demux import clock
from raypipe.decode.demux.audio_track import BATCH_PACKETS, AudioTrack, Timed
from raypipe.decode.demux.bitstream import ENTRY, Bitstream, open_bitstream
from raypipe.decode.demux.index import FrameIndex, nearest
from raypipe.decode.demux.orientation import Orientation
from raypipe.decode.demux.packets import Packet, PacketStore, new_packet
from raypipe.decode.demux.source import Source
from raypipe.decode.demux.timeline import Timeline
from raypipe.decode.demux.video_track import DecoderOptions, VideoTrack
from raypipe.decode.geometry import Framing, Shape
from raypipe.decode.packed import ready_audio
from raypipe.decode.packed.table import AudioFacts, ClipTable, VideoFacts

BT709 = 1
_KEPT_DECODERS = 8


class _ListedPackets:
    """Gives packets as a `PacketStore` does, straight from their places in the file."""

    def __init__(self, source: Source, offsets: NDArray[Any], sizes: NDArray[Any]) -> None:
        self._source, self._offsets, self._sizes = source, offsets, sizes

    def __len__(self) -> int:
        return len(self._sizes)

    def fetch(self, positions: Sequence[int]) -> Iterator[tuple[int, Packet]]:
        for position in positions:
            heartbeat.beat()
            data = self._source.read_at(self._offsets.item(position), self._sizes.item(position))
            yield position, new_packet(data)


class _Decoders(threading.local):
    """A new decoder costs as much as several small frames, so each thread keeps its own.

    That is safe here alone, as every run begins with a flush and a closed key frame.
    """

    def __init__(self) -> None:
        self.for_headers = functools.lru_cache(_KEPT_DECODERS)(_new_decoder)


def _new_decoder(extradata: str) -> av.VideoCodecContext:
    context = av.CodecContext.create("h264", "r")
    context.extradata, context.thread_count = bytes.fromhex(extradata), 1
    return context


_decoders = _Decoders()


@functools.lru_cache(64)
def _bitstream(extradata: str) -> Bitstream:
    return open_bitstream("h264", bytes.fromhex(extradata), intra_only=False)


class PackedVideo(VideoTrack):
    """All that a `VideoTrack` works out from its packets comes from the table here."""

    codec, pixel_format, matrix, full_range, interlaced = "h264", "yuv420p", BT709, False, False
    has_left_sited_chroma, is_lossy_copy = False, True
    options = DecoderOptions(tone_map=False)  # That was done when it was packed.

    def __init__(self, source: Source, table: ClipTable, facts: VideoFacts) -> None:
        arrays = table.arrays
        self.name, self._facts = source.name, facts
        packets = _ListedPackets(source, arrays["video_offsets"], arrays["video_sizes"])
        self.packets = cast(PacketStore, packets)
        self.bitstream = _bitstream(facts.extradata)
        self._headers, self._hidden = [(0, self.bitstream.headers)], set()
        self.known_damage, self.orientation = set(), Orientation()
        self.stored_shape = Shape(facts.height, facts.width)
        self.index = _index_from(table, facts)

    @property
    def _context(self) -> av.VideoCodecContext:  # type: ignore[override]
        return _decoders.for_headers(self._facts.extradata)

    @property
    def native_shape(self) -> Shape:
        """The source's, so that crops are drawn and reported as they would be there."""
        return Shape(self._facts.source_height, self._facts.source_width)

    @property
    def full_shape(self) -> Shape:
        return self.stored_shape

    def pixel_aspect(self, stored: Shape) -> Fraction:
        return Fraction(1)

    def scaled_shape(self, framing: Framing, stored: Shape) -> Shape:
        if framing.output == stored and (framing.short_side or 0) <= min(stored):
            return stored
        # The pack's sides are rounded to even numbers, which would shift a centre crop.
        return framing.scaled_shape(self.native_shape, Fraction(1))


def _index_from(table: ClipTable, facts: VideoFacts) -> FrameIndex:
    timestamps, held = table.arrays["timestamps"], table.arrays["held"].astype(np.int64)
    ranks, traits = table.arrays["video_ranks"], table.arrays["video_traits"]
    positions = np.argsort(ranks)
    holds_all = len(held) == len(timestamps)
    if not holds_all:
        positions = positions[nearest(held, np.arange(len(timestamps)))]
    return FrameIndex(
        positions=positions,
        ranks=ranks.tolist(),
        traits=traits.tolist(),
        entries=np.flatnonzero(traits & ENTRY).tolist(),
        timeline=Timeline(timestamps, table.source.video_seconds, facts.slack_seconds),
        origin_seconds=table.source.origin_seconds,
        surveyed=False,
        frames_before=facts.frames_before,
        is_counted=facts.is_counted,
        held=None if holds_all else held,
    )


class PackedAudio(AudioTrack):
    """Its packets' times come from the table, where they are already on the player's clock."""

    parts, _tick_seconds = clock.WHOLE_FILE, 0.0

    def __init__(self, source: Source, table: ClipTable, facts: AudioFacts) -> None:
        arrays = table.arrays
        self.name, self._facts, self.channels_cancel = source.name, facts, False
        packets = _ListedPackets(source, arrays["audio_offsets"], arrays["audio_sizes"])
        self.packets = cast(PacketStore, packets)
        self._placed = arrays["audio_starts"], [0]
        self._source = source
        self._ready = {channels: each for each in table.ready_audio for channels in each.channels}
        context = self._context = cast(
            av.AudioCodecContext, av.CodecContext.create(facts.decoder, "r")
        )
        context.sample_rate, context.layout = facts.sample_rate_hz, av.AudioLayout(facts.layout)
        context.extradata, context.thread_count = bytes.fromhex(facts.extradata) or None, 1
        context.options = {"flags2": "+skip_manual"}

    def read(self, start_seconds: float, samples: int, form: AudioInput) -> NDArray[np.float32]:
        if form.sample_rate_hz == ready_audio.RATE_HZ and form.channels in self._ready:
            return ready_audio.read(
                self._source, self._ready[form.channels], start_seconds, samples
            )
        return super().read(start_seconds, samples, form)

    def _decode(
        self, positions: range, part_stop: int, batch_packets: int = BATCH_PACKETS
    ) -> Iterator[list[Timed]]:
        for batch in super()._decode(positions, part_stop, batch_packets):
            yield list(self._without_lead_in(batch))

    def _without_lead_in(self, batch: list[Timed]) -> Iterator[Timed]:
        """Drop the encoder's lead-in, as the source's container had its decoder do."""
        first_seconds = self._facts.first_sample_seconds
        for start_seconds, frame in batch:
            early_samples = round((first_seconds - start_seconds) * frame.sample_rate)
            if early_samples <= 0:
                yield start_seconds, frame
            elif early_samples < frame.samples:
                (samples := av.AudioFifo()).write(frame)
                samples.read(early_samples)
                rest = samples.read()
                assert rest is not None
                rest.pts = None
                yield first_seconds, rest
