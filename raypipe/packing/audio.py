"""A packed clip's audio: the source's own packets where an MP4 can hold them, else encoded anew.

All times here are seconds on the source's clock, as `AudioTrack` has them.
"""

import math
from collections.abc import Iterator
from fractions import Fraction

import av
import numpy as np
from av.container import OutputContainer

from raypipe.config import PackSpec
from raypipe.config.audio import AudioInput
from raypipe.decode.demux.audio_track import AudioTrack, Channel
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.demux.packets import Packet, new_packet
from raypipe.decode.packed.table import AudioFacts

MARGIN_SECONDS = 0.6  # A read decodes this much around what it needs, for the decoder to settle.
_COPIED_CODECS = ("aac", "mp3", "opus", "flac")
_AAC_RATES_HZ = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000)
_AAC_BITS_PER_SAMPLE = 2
_PIECE_SECONDS = 30


class CopiedAudio:
    """The source's packets at these positions. `zero` is the packed file's time 0."""

    def __init__(
        self, container: OutputContainer, media: MediaFile, zero: float, positions: range
    ) -> None:
        assert media.audio
        self._track, self._zero, self._positions = media.audio, zero, positions
        template = _stream_of(media)
        context = template.codec_context
        self.stream = container.add_stream_from_template(template, opaque=True)
        self._tick = template.time_base or Fraction(1, context.sample_rate)
        self.starts = self._track.packet_seconds[positions.start : positions.stop].tolist()
        self.facts = AudioFacts(
            decoder=context.name,
            sample_rate_hz=self._track.sample_rate_hz,
            layout=context.layout.name,
            source_rate_hz=self._track.sample_rate_hz,
            is_mixed=False,
            extradata=(context.extradata or b"").hex(),
            first_sample_seconds=self._track.first_sample_seconds(),
        )

    def packets(self) -> Iterator[tuple[float, Packet]]:
        found = self._track.packets.fetch(self._positions)
        for start, (_, original) in zip(self.starts, found, strict=True):
            packet = new_packet(bytes(original))
            packet.stream, packet.time_base, packet.is_keyframe = self.stream, self._tick, True
            packet.pts = packet.dts = round((start - self._zero) / self._tick)
            packet.duration = original.duration or 0
            yield start - self._zero, packet


class EncodedAudio:
    """The sound as raypipe hears it, with its clock mended: mono FLAC at a given rate, or AAC."""

    def __init__(
        self,
        container: OutputContainer,
        media: MediaFile,
        zero: float,
        span: tuple[float, float],
        pack: PackSpec,
    ) -> None:
        assert media.audio
        rate_hz = None if pack.audio == "copy" else pack.audio
        track = self._track = media.audio
        codec, is_stereo = "flac" if rate_hz else "aac", not rate_hz and track.channels == 2
        is_usual = track.sample_rate_hz in _AAC_RATES_HZ
        rate = self._rate = rate_hz or (track.sample_rate_hz if is_usual else _AAC_RATES_HZ[-1])
        self._layout = "stereo" if is_stereo else "mono"
        self._forms = [AudioInput(sample_rate_hz=rate, channels=pack.channels)]
        if is_stereo:
            self._forms = [Channel(sample_rate_hz=rate, number=number) for number in (0, 1)]
        self.stream = container.add_stream(codec, rate, layout=self._layout)
        assert isinstance(self.stream, av.AudioStream)
        if rate_hz:
            self.stream.format = "s16"
        else:
            self.stream.bit_rate = _AAC_BITS_PER_SAMPLE * rate * len(self._forms)
        # The samples fall where those of a read from the source would, so none is interpolated.
        origin = media.origin_seconds
        self._start = origin + math.floor((span[0] - origin) * rate) / rate
        self._samples = max(1, math.ceil((span[1] - self._start) * rate))
        self._zero = zero
        self.starts: list[float] = []

    @property
    def facts(self) -> AudioFacts:
        context = self.stream.codec_context
        return AudioFacts(
            decoder=context.name,
            sample_rate_hz=self._rate,
            layout=self._layout,
            source_rate_hz=self._track.sample_rate_hz,
            is_mixed=len(self._forms) < self._track.channels,
            first_sample_seconds=self._start,
            extradata=(context.extradata or b"").hex(),
        )

    def packets(self) -> Iterator[tuple[float, Packet]]:
        assert isinstance(self.stream, av.AudioStream)
        lead_samples = round((self._start - self._zero) * self._rate)
        for frame in self._frames():
            for packet in self.stream.encode(frame):
                if packet.size and packet.pts is not None:
                    self.starts.append(self._start + packet.pts / self._rate)
                    packet.pts = packet.dts = packet.pts + lead_samples
                    yield self.starts[-1] - self._zero, packet

    def _frames(self) -> Iterator[av.AudioFrame | None]:
        for first in range(0, self._samples, _PIECE_SECONDS * self._rate):
            count = min(_PIECE_SECONDS * self._rate, self._samples - first)
            start = self._start + first / self._rate
            planes = np.stack([self._track.read(start, count, form) for form in self._forms])
            frame = av.AudioFrame.from_ndarray(planes, "fltp", self._layout)
            frame.sample_rate, frame.pts, frame.time_base = (
                self._rate,
                first,
                Fraction(1, self._rate),
            )
            yield frame
        yield None  # This flushes the encoder.


def add_audio(
    container: OutputContainer,
    pack: PackSpec,
    media: MediaFile,
    zero: float,
    span: tuple[float, float],
) -> CopiedAudio | EncodedAudio | None:
    """Add a stream for the audio within a span, unless there is none."""
    if not (track := media.audio) or pack.audio is None:
        return None
    start, end = held_span(track, span)
    if start >= end:
        return None
    if pack.audio == "copy" and _can_be_copied(track, _stream_of(media)):
        first, stop = track.packet_seconds.searchsorted([start, end], "right").tolist()
        return CopiedAudio(container, media, zero, range(max(0, first - 1), stop))
    return EncodedAudio(container, media, zero, (start, end), pack)


def held_span(track: AudioTrack, span: tuple[float, float]) -> tuple[float, float]:
    """Return the start and the end of the sound that a pack holds for a span."""
    start = max(span[0] - MARGIN_SECONDS, track.first_packet_seconds)
    end = min(span[1] + MARGIN_SECONDS, track.end_seconds)
    return start, end


def _stream_of(media: MediaFile) -> av.AudioStream:
    assert media.audio
    stream = media.container.streams[media.audio.packets.stream_index]
    assert isinstance(stream, av.AudioStream)
    return stream


def _can_be_copied(track: AudioTrack, stream: av.AudioStream) -> bool:
    codec = stream.codec_context.codec.canonical_name
    # AAC with no header of its own, as in MPEG-TS, may change its format from packet to packet.
    has_header = codec == "mp3" or bool(stream.codec_context.extradata)
    is_bare_aac = stream.container.format.name in ("mpegts", "aac")
    steps = np.diff(track.packet_seconds)
    runs_on = len(track.parts) == 1 and bool((steps > 1.5 / track.sample_rate_hz).all())
    return codec in _COPIED_CODECS and has_header and not is_bare_aac and runs_on
