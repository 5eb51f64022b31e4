"""Keeps a decode open between requests, so that reading frames in order costs one decode each."""

from collections.abc import Callable, Generator, Sequence
from itertools import pairwise

import numpy as np

from raypipe.arrays import Array
from raypipe.decode.decoder import Decoder
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing
from raypipe.decode.plan import OutputArray, plan_decode

_MAX_STEP = 4  # With wider steps, a plan that leaves frames out is cheaper.
_MIN_PLANNED_FRAMES = 128


class Cursor:
    """A place in a track, from which decoding can continue."""

    def __init__(self, track: VideoTrack, framing: Framing) -> None:
        self._track, self._framing = track, framing
        self._frames: Generator[tuple[int, Callable[[], Array]], None, None] | None = None
        self._planned: Sequence[int] = ()
        self._last = -1

    def read_on(
        self, decoder: Decoder, numbers: list[int], ahead: Sequence[int] | None
    ) -> list[Array]:
        """Return each frame as RGB (3, H, W), or none if a plan of their own serves them better.

        `ahead` lists the frames that will be asked for, from these on, if that is known.
        """
        frames = []
        if ahead or self._follows_on(numbers):
            for number in numbers:
                if (frame := self._take(decoder, number, ahead)) is None:
                    break
                frames.append(frame)
        if len(frames) < len(numbers):
            self.close()
            frames = []
        self._last = numbers[-1]
        return frames

    def _follows_on(self, numbers: list[int]) -> bool:
        if not all(0 < later - earlier <= _MAX_STEP for earlier, later in pairwise(numbers)):
            return False
        if 0 < numbers[0] - self._last <= _MAX_STEP:
            return True
        gops = np.searchsorted(self._track.index.key_frames, [self._last, numbers[0]], "right")
        return 0 <= self._last < numbers[0] and gops[0] == gops[1]

    def _take(self, decoder: Decoder, number: int, ahead: Sequence[int] | None) -> "Array | None":
        track = self._track
        if self._frames is None or number <= self._last or number not in self._planned:
            self.close()
            self._planned = ahead or range(number, self._next_restart(number))
            output = OutputArray.of(self._planned, self._framing)
            self._frames = decoder.stream(plan_decode(track, output))
        self._last, wanted = number, track.index.positions[number]
        for position, render in self._frames:
            if track.index.ranks[position] >= track.index.ranks[wanted]:
                return render() if position == wanted else None
        return None

    def _next_restart(self, number: int) -> int:
        """Return a key frame some way on, where starting a new plan costs nothing."""
        index = self._track.index
        at = np.searchsorted(index.key_frames, number + _MIN_PLANNED_FRAMES)
        return int(index.key_frames[at]) if at < len(index.key_frames) else len(index.positions)

    def close(self) -> None:
        if self._frames:
            self._frames.close()
            self._frames = None
