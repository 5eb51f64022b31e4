"""A demuxed audio stream, decoded to mono and placed by its timestamps."""

import math
from collections import deque
from collections.abc import Iterable, Iterator
from fractions import Fraction
from functools import cached_property
from itertools import islice
from statistics import median_low

import av
import numpy as np
from av.audio.stream import AudioStream
from av.container import InputContainer
from numpy.typing import NDArray

from raypipe.config.audio import AudioInput
from raypipe.decode.demux.packets import RESTART_SECONDS, PacketStore
from raypipe.decode.demux.source import Source
from raypipe.errors import DecodeError, raise_if_out_of_memory

_MARGIN_SECONDS = 0.5  # decoders and the resampler settle within this
_MAX_DRIFT_SECONDS = 0.003
_MAX_JITTER_SECONDS = 0.02
_JITTER_FRAMES = 9
_BATCH_SAMPLES = 1 << 15  # larger batches leave the cache, and cost twice as much

_Timed = tuple[float | None, av.AudioFrame]
_Piece = tuple[float, int, NDArray[np.float32]]
"""When its stretch begins, how many samples into that it lies, and its mono samples."""


class Channel(AudioInput):
    number: int | None
    """Take this channel alone, whatever `channels` says."""


class AudioTrack:
    """All times here are seconds on the container's clock."""

    def __init__(self, source: Source, stream: AudioStream) -> None:
        self.name = source.name
        if stream.codec_context is None:
            raise DecodeError("unsupported", self.name, "FFmpeg has no decoder for its audio")
        self._context = stream.codec_context
        self._context.thread_count = 1
        self._tick_seconds = float(stream.time_base or Fraction(1, stream.rate or 1))
        self.sample_rate_hz, self.channels = stream.rate, stream.layout.nb_channels
        """As the stream begins."""
        self._declared_start = stream.start_time
        self.packets = PacketStore(source, stream)
        self.restart_shifts_seconds: list[float] = []
        """What the video adds to its timestamps after each restart of the clock."""

    def use_decoder_of(self, container: InputContainer) -> None:
        """Forget earlier reads, given the same file opened anew.

        A flush is not enough: AAC keeps the state of its noise generator.
        """
        stream = container.streams[self.packets.stream_index]
        assert isinstance(stream, AudioStream)
        self._context = stream.codec_context
        self._context.thread_count = 1

    @cached_property
    def _starts(self) -> NDArray[np.float64]:
        """When each packet starts. One with no stamp follows on."""
        shifts = (round(each / self._tick_seconds) for each in self.restart_shifts_seconds)
        starts: list[int] = []
        follows = shift = 0
        restart_ticks = RESTART_SECONDS / self._tick_seconds
        for pts, duration in zip(self.packets.pts, self.packets.durations, strict=True):
            if pts is not None and starts and pts + shift < starts[-1] - restart_ticks:
                shift = next(shifts, follows - pts)
            starts.append(follows if pts is None else pts + shift)
            follows = starts[-1] + duration
        return np.array(starts, np.float64) * self._tick_seconds

    @property
    def start_seconds(self) -> float:
        """When the first sample sounds, the encoder's lead-in aside."""
        first = self._declared_start if self._declared_start is not None else self.packets.pts[0]
        return (first or 0) * self._tick_seconds

    @property
    def first_packet_seconds(self) -> float:
        return float(self._starts[0])

    @property
    def end_seconds(self) -> float:
        """When the last packet ends."""
        starts = self._starts
        last_seconds = self.packets.durations[-1] * self._tick_seconds
        if not last_seconds and len(starts) > 1:
            last_seconds = starts[-1] - starts[-2]
        return float(starts[-1] + last_seconds)

    def read(self, start_seconds: float, samples: int, form: AudioInput) -> NDArray[np.float32]:
        """Mono float32 (samples,) from the given time. Silence wherever the stream has nothing."""
        rate = form.sample_rate_hz
        starts = self._starts
        rising = np.maximum.accumulate(starts)
        first = np.searchsorted(rising, start_seconds - _MARGIN_SECONDS) - 1
        stop = np.searchsorted(rising, start_seconds + samples / rate + _MARGIN_SECONDS)
        frames = self._decode(range(max(0, int(first)), int(stop)), starts)

        waveform = np.zeros(samples, np.float32)
        for stretch_seconds, offset, piece in _resample(_mark_breaks(frames), form, start_seconds):
            at = round((stretch_seconds - start_seconds) * rate) + offset
            low, high = max(at, 0), min(at + len(piece), samples)
            if low < high:
                waveform[low:high] = piece[low - at : high - at]
        if not np.isfinite(waveform).all():
            raise DecodeError("unreadable", self.name, "its audio holds values that are not finite")
        return waveform

    def _decode(
        self, positions: range, starts: NDArray[np.float64]
    ) -> Iterator[tuple[float, av.AudioFrame]]:
        context, tick_seconds = self._context, self._tick_seconds
        context.flush_buffers()
        decoded_any, follows = False, 0.0
        for position, packet in self.packets.fetch(positions):
            try:
                frames = context.decode(packet)
            except av.FFmpegError as error:
                raise_if_out_of_memory(error)
                # A cut leaves partial packets at either end, which is no damage.
                at_start = not decoded_any and position < positions.start + 8
                if at_start or position == len(self.packets) - 1:
                    continue
                cause = f"its audio is damaged at {starts[position] - starts[0]:.2f} s"
                raise DecodeError("unreadable", self.name, cause) from None
            for number, frame in enumerate(frames):
                if frame.pts is not None and packet.pts is not None:
                    # The two differ where the decoder has trimmed the encoder's lead-in.
                    follows = starts[position] + (frame.pts - packet.pts) * tick_seconds
                elif not number:
                    follows = starts[position]
                frame.pts = None
                yield follows, frame
                follows += frame.samples / frame.sample_rate
                decoded_any = True
        for frame in context.decode(None) if decoded_any else ():
            frame.pts = None
            yield follows, frame
            follows += frame.samples / frame.sample_rate


def _mark_breaks(frames: Iterable[tuple[float, av.AudioFrame]]) -> Iterator[_Timed]:
    """Give a time to each frame that does not follow on from the one before, and None to the rest.

    Timestamps are rounded and often jitter. Obeying each would put clicks in the audio, so a
    frame moves only if the next few agree that the clock has moved.
    """
    source = iter(frames)
    ahead = deque(islice(source, _JITTER_FRAMES))
    follows, last_form = 0.0, None
    while ahead:
        seconds, frame = ahead[0]
        form = (frame.sample_rate, frame.layout.nb_channels, frame.format.name)
        start: float | None = None
        if form != last_form:
            start = seconds
        elif abs(drift := seconds - follows) > _MAX_DRIFT_SECONDS:
            drifts, expected = [], follows
            for later_seconds, later in ahead:
                drifts.append(later_seconds - expected)
                expected += later.samples / later.sample_rate
            agreed = median_low(drifts)
            # Near the end too few frames are left to vote on anything but a large step.
            step = _MAX_DRIFT_SECONDS if len(ahead) == _JITTER_FRAMES else _MAX_JITTER_SECONDS
            if min(drifts) > step or max(drifts) < -step:
                start = follows + (agreed if abs(agreed - drift) < _MAX_JITTER_SECONDS else drift)
        yield start, frame
        follows = (follows if start is None else start) + frame.samples / frame.sample_rate
        last_form = form
        ahead.popleft()
        ahead.extend(islice(source, 1))


def _resample(
    frames: Iterable[_Timed], form: AudioInput, wanted_seconds: float
) -> Iterator[_Piece]:
    """Frames are pooled, as a call per frame costs more than the work."""
    stretch: _Stretch | None = None
    for start_seconds, frame in frames:
        if start_seconds is not None:
            if stretch:
                yield from stretch.drain(final=True)
            stretch = _Stretch(start_seconds, form, wanted_seconds - start_seconds)
        assert stretch is not None
        stretch.pool.write(frame)
        if stretch.pool.samples >= _BATCH_SAMPLES:
            yield from stretch.drain(final=False)
    if stretch:
        yield from stretch.drain(final=True)


class _Stretch:
    """Audio without a break, in one format."""

    def __init__(self, start_seconds: float, form: AudioInput, lead_seconds: float) -> None:
        """`lead_seconds` is how much of its beginning is not wanted."""
        self.pool = av.AudioFifo()
        self._form = form
        rate = form.sample_rate_hz
        self._written, self._start_seconds = 0, start_seconds
        self._lead_seconds = lead_seconds
        # Without the limit, a mix to floating point is louder than its channels.
        options = {"rematrix_maxval": "1"}
        self._resampler = av.AudioResampler("flt", "mono", rate, options=options, threads=1)

    def drain(self, final: bool) -> Iterator[_Piece]:
        if self._lead_seconds > _MARGIN_SECONDS / 2:
            self._align()
        pooled = self.pool.read()
        frames = self._resampler.resample(self._select_channels(pooled)) if pooled else []
        if final:
            frames += self._resampler.resample(None)
        for frame in filter(None, frames):
            yield self._start_seconds, self._written, _packed_samples(frame)[:, 0]
            self._written += frame.samples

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
        """Leave a known layout for FFmpeg to mix. Channels with no layout count equally."""
        frame.pts = None
        count = frame.layout.nb_channels
        has_layout = not frame.layout.name.endswith("channels") and count <= 8
        number = 0 if self._form.channels == "first" else getattr(self._form, "number", None)
        if count == 1 or (number is None and has_layout):
            return frame
        converter = av.AudioResampler("flt", threads=1)
        channels = _packed_samples(converter.resample(frame)[0])
        mono = channels.mean(axis=1) if number is None else channels[:, number % count].copy()
        selected = av.AudioFrame.from_ndarray(mono[None], "flt", "mono")
        selected.sample_rate = frame.sample_rate
        return selected


def _packed_samples(frame: av.AudioFrame) -> NDArray[np.float32]:
    """A view, (samples, channels), of a frame in packed float format."""
    count = frame.samples * frame.layout.nb_channels
    values: NDArray[np.float32] = np.frombuffer(frame.planes[0], np.float32, count)  # type: ignore[call-overload]
    return values.reshape(frame.samples, -1)
