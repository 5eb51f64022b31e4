"""The plan for a set of frames: the fewest packets that give them. Both decoders execute it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

from raypipe import limits
from raypipe.decode.demux.index import FrameIndex
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing

BLACK = -1
"""The frame number, and the timestamp, of black padding."""
Run = list[int]
"""The positions of packets to feed to a flushed decoder. The first is a key frame."""


class OutputArray(NamedTuple):
    """One array of frames that a plan is to fill."""

    numbers: Sequence[int]
    """The number of each row's frame, or `BLACK`."""
    framings: Sequence[Framing]
    """How each row is cropped and scaled. All have the same output size."""
    motion_block_pixels: int | None = None
    """If set, motion vectors are collected too, on a grid of blocks with this side."""

    @classmethod
    def of(cls, numbers: Sequence[int], framing: Framing) -> Self:
        """Return an output whose frames all have one framing."""
        return cls(numbers, [framing] * max(1, len(numbers)))

    @property
    def shape(self) -> tuple[int, ...]:
        """(T, 3, H, W)."""
        return len(self.numbers), 3, *self.framings[0].output


class Target(NamedTuple):
    """A place where a decoded frame goes."""

    output: int
    row: int
    framing: Framing


@dataclass(frozen=True)
class DecodePlan:
    """Everything that a decoder needs in order to fill some arrays of frames in one pass.

    It refers to the open file, so planning an hour of video does not load that hour.
    """

    track: VideoTrack
    runs: list[Run]
    targets: dict[int, list[Target]]
    """For the position of each wanted packet, the places that show its frame."""
    outputs: Sequence[OutputArray]


def plan_decode(track: VideoTrack, *outputs: OutputArray) -> DecodePlan:
    """Plan one decode that fills all these outputs."""
    targets: dict[int, list[Target]] = {}
    for at, (numbers, framings, _) in enumerate(outputs):
        limits.check_frame_size(track.name, *track.scaled_shape(framings[0], track.stored_shape))
        for row, number in enumerate(numbers):
            if number != BLACK:
                position = int(track.index.positions[number])
                targets.setdefault(position, []).append(Target(at, row, framings[row]))
    return DecodePlan(track, plan_runs(track.index, targets), targets, outputs)


def plan_runs(index: FrameIndex, wanted: Collection[int], extra_gops: int = 0) -> list[Run]:
    """Return the runs that produce the frames of the packets at the `wanted` positions.

    Each run starts at a key frame, stops at its last wanted frame, and leaves out the unwanted
    frames that nothing predicts from. `extra_gops` starts it that many key frames earlier.
    """
    stretches: list[range] = []
    needed = (index.dependencies(position, extra_gops) for position in wanted)
    for stretch in sorted(needed, key=lambda each: each.start):
        if stretches and stretch.start < stretches[-1].stop:
            stretches[-1] = range(stretches[-1].start, max(stretches[-1].stop, stretch.stop))
        else:
            stretches.append(stretch)
    if index.surveyed:  # Packets and frames may not pair off, so none can be left out.
        return [list(stretch) for stretch in stretches]
    return [
        [at for at in stretch if at in wanted or index.is_reference(at, stretch.start)]
        for stretch in stretches
    ]


def plan_in_order(index: FrameIndex, wanted: Collection[int]) -> list[Run]:
    """Return one run of every packet up to the last wanted, for when planned runs fall short."""
    return [list(range(index.entries[0], index.dependencies(max(wanted)).stop))]
