"""Which of the source's frames go into a packed clip, and how they are decoded and encoded."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from fractions import Fraction
from typing import Any

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from raypipe.arrays import as_numpy
from raypipe.clips.sampling import Indices
from raypipe.clips.timing import timing
from raypipe.config import PackSpec
from raypipe.decode.cpu import Pixels
from raypipe.decode.decoder import Decoder
from raypipe.decode.demux.packets import Packet
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing, Shape
from raypipe.decode.packed.tracks import BT709
from raypipe.decode.plan import OutputArray, plan_decode

TICK = Fraction(1, 90_000)
_LIMITED_RANGE = 1
_PLANNED_FRAMES, _BATCH_FRAMES = 2048, 32
_CHECKED_FRAMES = 8
_X264 = {
    # The frames between two references serve no others, so reaching any frame takes few decodes.
    "b-adapt": 0,
    "b-pyramid": "none",
    "ref": 1,
    "scenecut": 0,
    # These two spend bits on what looks sharp to people, at the cost of being true to the source.
    "psy": 0,
    "aq-mode": 0,
    # Chroma at half of an already small size causes most of the loss, and is cheap to improve.
    "chroma-qp-offset": -4,
    # libswscale puts the chroma between two columns, and H.264 otherwise assumes the left one.
    "chromaloc": 1,
    # This puts the rate into the header, from which other readers take the last frame's length.
    # The frames keep their own times.
    "force-cfr": 1,
    # Without this, x264's AVX-512 code reads unset memory, and gives other bytes on every run.
    "cpu-independent": 1,
}


def packed_shape(native: Shape, short_side: int) -> Shape:
    """Scale down to the short side, and round to the even sides that 4:2:0 needs."""
    scale = min(1, short_side / min(native))
    sides = (min(2 * round(side * scale / 2), side - side % 2) for side in native)
    return Shape(*(max(2, side) for side in sides))


class SourceFrames:
    """The chosen frames, upright and at the pack's size, decoded a few at a time."""

    def __init__(self, track: VideoTrack, numbers: Indices, shape: Shape, decoder: Decoder) -> None:
        self._track, self._numbers, self._decoder = track, numbers, decoder
        # A sample scales the frames once more. A bilinear filter here would blur them twice.
        self._framing = Framing(shape, "stretch", track.orientation, interpolation="bicubic")
        self.fallback_reason = ""

    @property
    def decoder_name(self) -> str:
        return "cpu" if self._decoder.gpu is None else "nvdec"

    def __iter__(self) -> Iterator[Pixels]:
        """Yield uint8 (3, H, W) for each frame, or raise `DecodeError`."""
        done = 0
        while done < len(self._numbers):
            numbers = self._numbers[done : done + _PLANNED_FRAMES].tolist()
            stop = done + len(numbers)
            for pixels in self._streamed(numbers):
                done += 1
                yield pixels
            if done < stop:  # Streaming has met trouble, and only a whole decode can judge it.
                batch = self._decoded(self._numbers[done : done + _BATCH_FRAMES].tolist())
                done += len(batch)
                yield from batch

    def _streamed(self, numbers: list[int]) -> Iterator[Pixels]:
        plan = plan_decode(self._track, OutputArray.of(numbers, self._framing))
        with closing(self._decoder.stream(plan)) as frames:
            for number, (position, render) in zip(numbers, frames, strict=False):
                if position != self._track.index.positions[number]:
                    return
                yield as_numpy(render())

    def _decoded(self, numbers: list[int]) -> Pixels:
        plan = plan_decode(self._track, OutputArray.of(numbers, self._framing))
        frames = self._decoder.decode(plan)
        if frames.fallback_reason:
            self._decoder, self.fallback_reason = Decoder(None), frames.fallback_reason
        return as_numpy(frames.pixels())


class VideoEncoder:
    """Adds an H.264 stream to a container. Its first frame is at time 0."""

    def __init__(
        self, container: OutputContainer, pack: PackSpec, shape: Shape, seconds: NDArray[np.float64]
    ) -> None:
        """`seconds` holds when each frame appears, and then when the last one ends."""
        ticks, order = np.round((seconds - seconds[0]) / float(TICK)), np.arange(len(seconds))
        # Frames that are less than a tick apart in the source still need rising stamps.
        self._ticks = (np.maximum.accumulate(ticks - order) + order).astype(np.int64)
        count = len(seconds) - 1
        rate = Fraction(count / float(self._ticks[-1] * TICK)).limit_denominator(1001)
        x264 = _X264 | {"keyint": pack.key_frame_interval, "bframes": pack.reference_interval - 1}
        options = {"preset": pack.x264_preset, "tune": "fastdecode", "crf": f"{pack.crf:g}"}
        options["x264-params"] = ":".join(f"{name}={value}" for name, value in x264.items())
        self.stream = container.add_stream("libx264", rate or 1, options, time_base=TICK)
        context = self.stream.codec_context
        context.height, context.width = shape
        context.pix_fmt, context.sample_aspect_ratio = "yuv420p", Fraction(1)
        context.colorspace = context.color_primaries = context.color_trc = BT709
        context.color_range, context.thread_count = _LIMITED_RANGE, 1
        self._to_check = {
            (2 * at + 1) * count // (2 * _CHECKED_FRAMES) for at in range(_CHECKED_FRAMES)
        }
        self.checked: dict[int, Pixels] = {}
        """Some frames as they went in, by their rank, to measure the loss against."""

    def packets(
        self, frames: SourceFrames, seconds: defaultdict[str, float]
    ) -> Iterator[tuple[float, Packet]]:
        """Yield each packet with its time, and add the time spent decoding to `seconds`."""
        reformat, source = VideoReformatter().reformat, iter(frames)
        colour: dict[str, Any] = {"dst_colorspace": BT709, "dst_color_range": _LIMITED_RANGE}
        for rank, ticks in enumerate(self._ticks[:-1].tolist()):
            with timing(seconds, "decode"):
                pixels = next(source)
            if rank in self._to_check:
                self.checked[rank] = pixels.copy()
            rgb = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels.transpose(1, 2, 0)))
            frame = reformat(rgb, format="yuv420p", interpolation="BICUBIC", threads=1, **colour)
            frame.pts, frame.time_base = ticks, TICK
            yield from map(self._timed, self.stream.encode(frame))
        yield from map(self._timed, self.stream.encode(None))

    def _timed(self, packet: Packet) -> tuple[float, Packet]:
        assert packet.pts is not None
        packet.duration = int(self._ticks[self._ticks.searchsorted(packet.pts) + 1]) - packet.pts
        return float((packet.dts or 0) * TICK), packet


def psnr_db(exact: Pixels, lossy: Pixels) -> float:
    """Return the peak signal-to-noise ratio, which counts as 99 dB at most."""
    error = float(np.square(exact.astype(np.float32) - lossy).mean())
    return min(99.0, 10 * math.log10(255**2 / error)) if error else 99.0
