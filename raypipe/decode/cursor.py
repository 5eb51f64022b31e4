"""Keeps a decode open between requests, so that reading frames in order costs one decode each."""

from collections.abc import Callable, Generator, Sequence
from itertools import pairwise

import numpy as np

from raypipe.arrays import Array, stack
from raypipe.decode.decoder import FrameDecoder
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing

_MAX_STEP = 4  # with wider steps, a plan that leaves pictures out is cheaper
_MIN_PLANNED_FRAMES = 128


class Cursor:
    def __init__(self, decode: FrameDecoder, track: VideoTrack, framing: Framing) -> None:
        self._decode, self._track, self._framing = decode, track, framing
        self._frames: Generator[tuple[int, Callable[[], Array]], None, None] | None = None
        self._planned: Sequence[int] = ()
        self._last = -1

    def read_on(
        self, numbers: list[int], ahead: Sequence[int] | None, on_nvdec: bool
    ) -> "Array | None":
        """uint8 (T, H, W, 3), or None if the request is better served by a plan of its own.

        `ahead` lists the frames that will be asked for, from these on, if that is known.
        """
        frames = []
        if numbers and (ahead or self._follows_on(numbers)):
            for number in numbers:
                if (frame := self._take(number, ahead, on_nvdec)) is None:
                    break
                frames.append(frame)
        if not frames or len(frames) < len(numbers):
            self.close()
            self._last = numbers[-1] if numbers else self._last
            return None
        return stack(frames)

    def _follows_on(self, numbers: list[int]) -> bool:
        if not all(0 < later - earlier <= _MAX_STEP for earlier, later in pairwise(numbers)):
            return False
        if 0 < numbers[0] - self._last <= _MAX_STEP:
            return True
        gops = np.searchsorted(self._track.index.key_frames, [self._last, numbers[0]], "right")
        return 0 <= self._last < numbers[0] and gops[0] == gops[1]

    def _take(self, number: int, ahead: Sequence[int] | None, on_nvdec: bool) -> "Array | None":
        if self._frames is None or number <= self._last or number not in self._planned:
            self.close()
            self._planned = ahead or range(number, self._next_restart(number))
            self._frames = self._decode.stream(self._track, self._planned, self._framing, on_nvdec)
        self._last = number
        for found, render in self._frames:
            if found >= number:
                return render() if found == number else None
        return None

    def _next_restart(self, number: int) -> int:
        """A key frame some way on, where a new plan costs nothing."""
        index = self._track.index
        at = np.searchsorted(index.key_frames, number + _MIN_PLANNED_FRAMES)
        return int(index.key_frames[at]) if at < len(index.key_frames) else len(index.positions)

    def close(self) -> None:
        if self._frames:
            self._frames.close()
            self._frames = None
