"""A demuxed audio stream, decoded to mono or stereo and placed by its timestamps."""

import math
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, islice, pairwise
from statistics import median_low
from typing import NamedTuple

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from numpy.typing import NDArray

from raypipe.config.audio import AudioInput
from raypipe.decode.demux import clock
from raypipe.decode.demux.packets import Packet, PacketStore
from raypipe.decode.demux.source import Source
from raypipe.errors import DecodeError, raise_if_out_of_memory

_MARGIN_SECONDS = 0.5  # decoders and the resampler settle within this
_MAX_DRIFT_SECONDS = 0.003
_MAX_JITTER_SECONDS = 0.02
_JITTER_FRAMES = 9
_LEAD_IN_PACKETS = 256
_AUDIBLE = 0.002  # of full scale
_CANCELLED_SHARE = 0.1
_FAINT_SHARE = 0.3  # Sound that is on one side only keeps half of its level in a mix.
_BLOCK_SECONDS = 0.05
_LOOK_STEP = 11  # Every so many samples are enough to tell a level.
_TAGS = (b"TAG", b"APETAGEX", b"LYRICSBEGIN")
_BATCH_SAMPLES = 1 << 15  # larger batches leave the cache, and cost twice as much
BATCH_PACKETS = 8  # The frames of more would leave the cache before they are pooled.

Timed = tuple[float, av.AudioFrame]
"""A frame, and when it starts."""
_Marked = tuple[float | None, av.AudioFrame]


class _Piece(NamedTuple):
    stretch_seconds: float
    """When its stretch begins."""
    offset: int
    """How many samples into the stretch it lies."""
    values: NDArray[np.float32]
    """(channels, samples)."""
    cancels: bool


class Channel(AudioInput):
    number: int | None
    """Take this channel alone, whatever `channels` says."""


class AudioTrack:
    """One audio stream. All times here are seconds on the clock that it shares with the video."""

    def __init__(self, source: Source, stream: AudioStream) -> None:
        self.name = source.name
        if stream.codec_context is None:
            raise DecodeError("unsupported", self.name, "FFmpeg has no decoder for its audio")
        self._context = stream.codec_context
        self._context.thread_count = 1
        self.sample_rate_hz, self.channels = stream.rate, stream.layout.nb_channels
        """As the stream begins."""
        self._declared_start = stream.start_time
        self.packets = PacketStore(source, stream)
        self._tick_seconds = self.packets.tick_seconds
        self.parts = clock.WHOLE_FILE
        """Where the file's clock breaks. Set this before the first read."""
        self.channels_cancel = False
        """Whether a read with `channels: mix` has found two channels that mix to silence."""

    def use_decoder_of(self, container: InputContainer) -> None:
        """Forget earlier reads, given the same file opened anew.

        A flush is not enough: AAC keeps the state of its noise generator.
        """
        stream = container.streams[self.packets.stream_index]
        assert isinstance(stream, AudioStream)
        self._context = stream.codec_context
        self._context.thread_count = 1

    @cached_property
    def _placed(self) -> tuple[NDArray[np.float64], list[int]]:
        """When each packet starts, and the position of each part's first packet."""
        return clock.place(self.parts, self.packets)

    @property
    def start_seconds(self) -> float:
        """When the first sample sounds, the encoder's lead-in aside."""
        first = self._declared_start if self._declared_start is not None else self.packets.pts[0]
        return (first or 0) * self._tick_seconds

    @property
    def first_packet_seconds(self) -> float:
        return float(self._placed[0][0])

    @property
    def packet_seconds(self) -> NDArray[np.float64]:
        """When each packet starts."""
        return self._placed[0]

    def first_sample_seconds(self) -> float:
        """Decode the first packets, to find when the first sample that is not dropped sounds."""
        count = len(self.packets)
        batches = self._decode(range(min(count, _LEAD_IN_PACKETS)), count, batch_packets=1)
        first = next(chain.from_iterable(batches), None)
        return float(first[0]) if first else self.first_packet_seconds

    @property
    def end_seconds(self) -> float:
        """When the last packet ends."""
        starts, _ = self._placed
        last_seconds = self.packets.durations[-1] * self._tick_seconds
        if not last_seconds and len(starts) > 1:
            last_seconds = starts[-1] - starts[-2]
        return float(starts[-1] + last_seconds)

    def read(self, start_seconds: float, samples: int, form: AudioInput) -> NDArray[np.float32]:
        """Return float32 ([2,] samples) from a time on. Where the stream has nothing, it is 0."""
        waveform, cancels = self._read(start_seconds, samples, form)
        if cancels and form.channels == "auto":
            first_form = form.model_copy(update={"channels": "first"})
            first, _ = self._read(start_seconds, samples, first_form)
            _fill_cancelled(waveform, first, round(_BLOCK_SECONDS * form.sample_rate_hz))
        elif cancels:
            self.channels_cancel = True
        return waveform

    def _read(
        self, start_seconds: float, samples: int, form: AudioInput
    ) -> tuple[NDArray[np.float32], bool]:
        """Return the waveform, and whether it is a mix of two channels that cancel somewhere."""
        cancels = False
        rate, (starts, firsts) = form.sample_rate_hz, self._placed
        waveform = np.zeros((*form.channel_shape, samples), np.float32)
        # Each part is heard only while its own frames are shown.
        takeovers = np.array([*(part.start_seconds for part in self.parts), np.inf])
        edges = ((takeovers - start_seconds) * rate).clip(0, samples).round().astype(int)
        for (first, stop), (low, high) in zip(
            pairwise([*firsts, len(starts)]), pairwise(edges), strict=True
        ):
            if low >= high or first == stop:
                continue
            rising = np.maximum.accumulate(starts[first:stop])
            wanted = [
                start_seconds - _MARGIN_SECONDS,
                start_seconds + samples / rate + _MARGIN_SECONDS,
            ]
            begin, end = np.searchsorted(rising, wanted).tolist()
            frames = _mark_breaks(self._decode(range(first + max(0, begin - 1), first + end), stop))
            for piece in _resample(frames, form, start_seconds):
                at = round((piece.stretch_seconds - start_seconds) * rate) + piece.offset
                heard = slice(max(at, low), min(at + piece.values.shape[1], high))
                if heard.start < heard.stop:
                    waveform[..., heard] = piece.values[:, heard.start - at : heard.stop - at]
                    cancels |= piece.cancels
        if not np.isfinite([waveform.min(), waveform.max()]).all():
            raise DecodeError("unreadable", self.name, "its audio holds values that are not finite")
        return waveform, cancels

    def _decode(
        self, positions: range, part_stop: int, batch_packets: int = BATCH_PACKETS
    ) -> Iterator[list[Timed]]:
        """Yield the frames of a few packets at a time. Their part ends before `part_stop`."""
        self._context.flush_buffers()
        decode = self._context.decode
        packets = self.packets.fetch(positions)
        decoded_any = False
        follows = 0.0
        for first in positions[::batch_packets]:
            # The decoder is far faster when no other work comes between its calls.
            decoded = []
            for position, packet in list(islice(packets, batch_packets)):
                try:
                    frames = decode(packet)
                except av.FFmpegError as error:
                    raise_if_out_of_memory(error)
                    # A cut leaves partial packets at either end, which is no damage.
                    at_start = not decoded_any and position < positions.start + 8
                    if not (at_start or position == part_stop - 1):
                        self._check_is_tag(position, packet)
                    continue
                if frames:
                    decoded.append((position - first, packet.pts, frames))
                    decoded_any = True

            starts = self._placed[0][first : first + batch_packets].tolist()
            timed = []
            for at, packet_pts, frames in decoded:
                follows = starts[at]
                for frame in frames:
                    frame_pts = frame.pts
                    if frame_pts is not None and packet_pts is not None:
                        # The two differ where the decoder has trimmed the encoder's lead-in.
                        follows = starts[at] + (frame_pts - packet_pts) * self._tick_seconds
                    frame.pts = None
                    timed.append((follows, frame))
                    follows += frame.samples / frame.sample_rate
            yield timed
        for frame in decode(None) if decoded_any else ():
            frame.pts = None
            yield [(follows, frame)]
            follows += frame.samples / frame.sample_rate

    def _check_is_tag(self, position: int, packet: Packet) -> None:
        """Raise `DecodeError` for an undecodable packet, unless joining MP3 files has left it."""
        if not bytes(packet).startswith(_TAGS):
            starts = self._placed[0]
            cause = f"its audio is damaged at {starts[position] - starts[0]:.2f} s"
            raise DecodeError("unreadable", self.name, cause) from None


def _resample(
    batches: Iterable[list[_Marked]], form: AudioInput, wanted_seconds: float
) -> Iterator[_Piece]:
    """Resample frames in batches, as a call for each frame would cost more than the work."""
    stretch: _Stretch | None = None
    for start_seconds, frame in chain.from_iterable(batches):
        if start_seconds is not None:
            if stretch:
                yield from stretch.drain(final=True)
            stretch = _Stretch(start_seconds, frame, form, wanted_seconds - start_seconds)
        assert stretch is not None
        stretch.pool.write(frame)
        if stretch.pool.samples >= _BATCH_SAMPLES:
            yield from stretch.drain(final=False)
    if stretch:
        yield from stretch.drain(final=True)


def _mark_breaks(batches: Iterable[list[Timed]]) -> Iterator[list[_Marked]]:
    """Give a time to each frame that does not follow on from the one before, and None to the rest.

    Timestamps are rounded and often jitter. Obeying each would put clicks in the audio, so a
    frame moves only if the next few agree that the clock has moved.
    """
    waiting: list[Timed] = []
    follows = 0.0
    last_form = None
    for batch in chain(batches, [None]):
        if batch is None:
            count = len(waiting)
        else:
            waiting += batch
            count = max(0, len(waiting) - _JITTER_FRAMES + 1)
        marked: list[_Marked] = []
        for at, (seconds, frame) in enumerate(waiting[:count]):
            rate_hz = frame.sample_rate
            form = (rate_hz, frame.layout.nb_channels, frame.format.name)
            start = None
            if form != last_form:
                start = seconds
                last_form = form
            elif abs(seconds - follows) > _MAX_DRIFT_SECONDS:
                start = _agreed_start(waiting[at : at + _JITTER_FRAMES], follows)
            marked.append((start, frame))
            if start is not None:
                follows = start
            follows += frame.samples / rate_hz
        del waiting[:count]
        yield marked


def _agreed_start(ahead: list[Timed], follows: float) -> float | None:
    """Return when the first frame starts, or None unless all agree that it is not at `follows`."""
    drifts = []
    expected = follows
    for seconds, frame in ahead:
        drifts.append(seconds - expected)
        expected += frame.samples / frame.sample_rate
    # Near the end too few frames are left to vote on anything but a large step.
    step = _MAX_DRIFT_SECONDS if len(ahead) == _JITTER_FRAMES else _MAX_JITTER_SECONDS
    if min(drifts) <= step and max(drifts) >= -step:
        return None
    agreed = median_low(drifts)
    if abs(agreed - drifts[0]) < _MAX_JITTER_SECONDS:
        return follows + agreed
    return follows + drifts[0]


class _Stretch:
    """Audio without a break, in one format."""

    def __init__(
        self, start_seconds: float, first: av.AudioFrame, form: AudioInput, lead_seconds: float
    ) -> None:
        """`lead_seconds` is how much of its beginning is not wanted."""
        self.pool = av.AudioFifo()
        self._form = form
        self._number = form.number if isinstance(form, Channel) else None
        rate = form.sample_rate_hz
        self._written, self._start_seconds = 0, start_seconds
        self._lead_seconds = lead_seconds
        # Without the limit, a mix to floating point is louder than its channels.
        options = {"rematrix_maxval": "1"}
        # Mono stays mono and is later copied to both sides, as FFmpeg would make it quieter.
        layout = "stereo" if form.channels == "stereo" and first.layout.nb_channels > 1 else "mono"
        self._resampler = av.AudioResampler("flt", layout, rate, options=options, threads=1)

    def drain(self, final: bool) -> Iterator[_Piece]:
        if self._lead_seconds > _MARGIN_SECONDS / 2:
            self._align()
        pooled = self.pool.read()
        frames = self._resampler.resample(self._select_channels(pooled)) if pooled else []
        cancels = False
        if pooled and frames and self._is_mixed_stereo(pooled):
            cancels = _cancels(pooled, _packed_samples(frames[0]))
        if final:
            frames += self._resampler.resample(None)
        for frame in filter(None, frames):
            yield _Piece(self._start_seconds, self._written, _packed_samples(frame).T, cancels)
            self._written += frame.samples

    def _is_mixed_stereo(self, frame: av.AudioFrame) -> bool:
        is_mixed = self._form.channels in ("auto", "mix") and not isinstance(self._form, Channel)
        return is_mixed and frame.layout.nb_channels == 2

    def _align(self) -> None:
        """Begin at an input sample that falls on an output sample, by dropping a few.

        The resampler's phase is then that of a read from the top, so spans join without a seam.
        """
        rate_in, rate_out = self.pool.sample_rate, self._form.sample_rate_hz
        period = rate_in // math.gcd(rate_in, rate_out)
        drops = np.arange(min(period, rate_in // 20, self.pool.samples))
        phases = (self._lead_seconds - drops / rate_in) * rate_out
        if drop := int(np.abs(phases - phases.round()).argmin()) if len(drops) else 0:
            self.pool.read(drop)
            self._start_seconds += drop / rate_in
        self._lead_seconds = 0

    def _select_channels(self, frame: av.AudioFrame) -> av.AudioFrame:
        """Leave a known layout for FFmpeg to mix. With none, all count equally in a mono mix."""
        frame.pts = None
        count = frame.layout.nb_channels
        has_layout = not frame.layout.name.endswith("channels") and count <= 8
        number = 0 if self._form.channels == "first" else self._number
        if count == 1 or (number is None and has_layout):
            return frame
        converter = av.AudioResampler("flt", threads=1)
        channels = _packed_samples(converter.resample(frame)[0])
        if self._form.channels == "stereo":
            selected = av.AudioFrame.from_ndarray(channels[:, :2].reshape(1, -1), "flt", "stereo")
        else:
            mono = channels.mean(axis=1) if number is None else channels[:, number % count].copy()
            selected = av.AudioFrame.from_ndarray(mono[None], "flt", "mono")
        selected.sample_rate = frame.sample_rate
        return selected


def _cancels(stereo: av.AudioFrame, mix: NDArray[np.float32]) -> bool:
    """Whether two audible channels lose nine tenths of their level when they are mixed."""
    if not mix.size or mix.max() > _CANCELLED_SHARE:  # This spares most audio the closer look.
        return False
    if stereo.format.name != "fltp":
        stereo = av.AudioResampler("fltp", threads=1).resample(stereo)[0]
    planes = (np.frombuffer(plane, np.float32, stereo.samples) for plane in stereo.planes)  # type: ignore[call-overload]
    left, right = (plane[::_LOOK_STEP] for plane in planes)
    if np.dot(left - left.sum() / len(left), right) >= 0:  # They move together, as most do.
        return False
    level = float(left.std())
    mixed_level = float((left + right).std()) / 2
    if level <= _AUDIBLE or mixed_level >= level * _FAINT_SHARE:
        return False
    # A codec's noise in the highest bands does not cancel, but resampling may have taken it out.
    return min(mixed_level, float(mix.std())) < level * _CANCELLED_SHARE


def _fill_cancelled(mix: NDArray[np.float32], first: NDArray[np.float32], block: int) -> None:
    """Put the first channel in place of the mix, in each block where the mix is faint."""
    for start in range(0, len(mix), block):
        part = slice(start, start + block)
        if mix[part].std() <= _FAINT_SHARE * first[part].std():
            mix[part] = first[part]


def _packed_samples(frame: av.AudioFrame) -> NDArray[np.float32]:
    """A view, (samples, channels), of a frame in packed float format."""
    count = frame.samples * frame.layout.nb_channels
    values: NDArray[np.float32] = np.frombuffer(frame.planes[0], np.float32, count)  # type: ignore[call-overload]
    return values.reshape(frame.samples, -1)
