"""Delays decoded frames until damage in their reference frames would have shown."""

from collections import deque
from collections.abc import Iterator, Sequence

import av


class ReorderBuffer:
    """Holds each wanted frame until all the packets that were fed before it have come out.

    libavcodec reports damage only when a frame comes out, and a reference frame can come out
    after the frames that predict from it. Take three packets, of which B is wanted:

        packet    position (decode order)    rank (display order)
        I         0                          0
        P         1                          2
        B         2                          1

    They come out as I, B, P. When B arrives, P is still awaited, so B is held. When P arrives it
    is known whether P is damaged, and B is released.
    """

    def __init__(self, run: Sequence[int], ranks: Sequence[int]) -> None:
        self._ranks = ranks
        self._awaited = deque(position for position in run if ranks[position] >= 0)
        self._held: deque[tuple[int, av.VideoFrame]] = deque()
        self.highest_rank = -1
        """The highest rank that has come out so far."""

    def add(self, position: int, frame: av.VideoFrame, is_wanted: bool) -> None:
        """Take note of a frame that has come out of the decoder."""
        self.highest_rank = max(self.highest_rank, self._ranks[position])
        # Frames come in display order, so one of a lower rank has either come or never will.
        while self._awaited and self._ranks[self._awaited[0]] <= self.highest_rank:
            self._awaited.popleft()
        if is_wanted:
            self._held.append((position, frame))

    def release(self, run_has_ended: bool = False) -> Iterator[tuple[int, av.VideoFrame]]:
        """Yield (position, frame) for the held frames that wait for nothing any more."""
        while self._held:
            if not run_has_ended and self._awaited and self._awaited[0] < self._held[0][0]:
                return
            yield self._held.popleft()
