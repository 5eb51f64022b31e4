"""Executes a plan on NVDEC, in this process."""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import accumulate, groupby, islice
from typing import NamedTuple

import torch

from raypipe.decode.geometry import Framing
from raypipe.decode.nvdec.damage import listen_for_damage
from raypipe.decode.nvdec.driver import DamageError, RefusedError
from raypipe.decode.nvdec.plan import CodedRun, NvdecPlan
from raypipe.decode.nvdec.session import Session, borrow_session
from raypipe.decode.nvdec.streams import hand_over
from raypipe.decode.nvdec.surfaces import surface_layout, to_rgb
from raypipe.decode.plan import BLACK, Target
from raypipe.errors import cuda_errors_as_gpu_errors

# On a GPU, frames are converted in batches of about this many pixels, to save kernel launches.
_BATCH_PIXELS = 16 * 1280 * 720
_MAX_STREAMED_BATCH_FRAMES = 16  # A reader that stops early has decoded this many in vain.


class GpuPixels(NamedTuple):
    """Frames that were made on another CUDA stream, which may still be writing them."""

    tensor: torch.Tensor
    ready: "torch.cuda.Event | None"
    """Fires when they are complete. It is None if torch has no CUDA, and they are on the host."""

    def hand_over(self) -> torch.Tensor:
        """Return the frames, safe to use on the calling thread's current stream."""
        return hand_over(self.tensor, self.ready)

    def download_to(self, host: torch.Tensor) -> None:
        """Copy the frames into host memory, and return once they have arrived."""
        # All threads copy on the default stream. A wait there would hold up the others' copies.
        if self.ready is not None:
            self.ready.synchronize()
        host.copy_(self.tensor)


@cuda_errors_as_gpu_errors()
def decode_frames(plan: NvdecPlan, channels_last: bool = False) -> list[GpuPixels]:
    """Give uint8 (T, 3, H, W) for each output, or raise `RefusedError` to leave it to the CPU.

    Every frame that is decoded is checked for damage, whether it is wanted or not.
    """
    if not plan.targets:
        return [GpuPixels(torch.zeros(e.shape, dtype=torch.uint8), None) for e in plan.outputs]
    with suppress(RefusedError), listen_for_damage():
        return _decode(plan, channels_last)
    # The damage may have been another thread's, or an earlier file may have broken the decoder.
    # The CPU's pixels differ, so only a file that fails by itself may be left to it.
    with listen_for_damage(alone=True):
        return _decode(plan._replace(runs=plan.longer_runs or plan.runs), channels_last)


def _decode(plan: NvdecPlan, channels_last: bool) -> list[GpuPixels]:
    layout = torch.channels_last if channels_last else torch.contiguous_format
    with borrow_session(plan.surface, plan.picture.stored) as session, session.stream.current():
        device = session.stream.device
        arrays = []
        for output in plan.outputs:
            array = torch.empty(
                output.shape, dtype=torch.uint8, device=device, memory_format=layout
            )
            if BLACK in output.numbers:
                array.zero_()
            arrays.append(array)
        for ranks, surfaces in _surface_batches(session, plan, len(plan.targets)):
            _convert_into(arrays, plan, ranks, surfaces)
        ready = session.stream.record_event()
        return [GpuPixels(array, ready) for array in arrays]


@cuda_errors_as_gpu_errors()
def make_decoders(plan: NvdecPlan, count: int) -> None:
    """See that `count` decoders are kept for files like this plan's, which NVDEC has executed."""
    run = plan.runs[0]
    # The hardware's decoder is only made when its first packet comes.
    key_frame = CodedRun(run.ranks[:1], list(islice(run.packets, 1)))
    with suppress(RefusedError), listen_for_damage(alone=True), ExitStack() as borrowed:
        for _ in range(count):
            session = borrowed.enter_context(borrow_session(plan.surface, plan.picture.stored))
            with session.stream.current():
                list(session.decode(key_frame, wanted_ranks=()))


def stream_frames(plan: NvdecPlan) -> Generator[GpuPixels, None, None]:
    """Yield the frames of a plan with one framing, in display order and a few at a time.

    Each item is uint8 (T, 3, H, W). The generator holds a decoder until it is closed. It ends early
    at a report of damage, which may be another file's, and leaves the verdict to `decode_frames`.
    """
    (framing,) = plan.scaled_shapes
    # Damage is reported when a frame comes out, and a reference frame can come out after those
    # that predict from it. So a frame is held back until all that was fed before it has come out.
    highest_rank_fed: dict[int, int] = {}
    for run in plan.runs:
        highest_rank_fed.update(zip(run.ranks, accumulate(run.ranks, max), strict=True))
    held: deque[tuple[int, GpuPixels]] = deque()
    with ExitStack() as stack:
        stack.enter_context(cuda_errors_as_gpu_errors())
        session = stack.enter_context(borrow_session(plan.surface, plan.picture.stored))
        batches = _surface_batches(session, plan, _MAX_STREAMED_BATCH_FRAMES)
        stack.enter_context(closing(batches))
        try:
            while True:
                # The caller's own work, between two batches, must not run on the decoder's stream.
                with listen_for_damage(), session.stream.current():
                    batch = next(batches, None)
                    if batch is None:
                        break
                    ranks, surfaces = batch
                    rgb = to_rgb(surfaces, plan, framing)
                pixels = GpuPixels(rgb, session.stream.record_event())
                held.append((max(highest_rank_fed[rank] for rank in ranks), pixels))
                while held and held[0][0] <= ranks[-1]:
                    yield held.popleft()[1]
        except (GeneratorExit, DamageError):
            session.flush()
            return
    for _, pixels in held:
        yield pixels


def _surface_batches(
    session: Session, plan: NvdecPlan, max_frames: int
) -> Generator[tuple[list[int], torch.Tensor], None, None]:
    """Yield the wanted frames' ranks and surfaces (T, rows, width). The next overwrites those."""
    stored = plan.picture.stored
    device = session.stream.device
    shape, dtype = surface_layout(plan.surface, stored)
    capacity = min(max_frames, max(1, _BATCH_PIXELS // (stored.height * stored.width)))
    if device.type == "cpu":  # One frame at a time stays in the processor's cache.
        capacity = 1
    batch = torch.empty((capacity, *shape), dtype=dtype, device=device)
    places = batch.unbind()
    ranks: list[int] = []
    for run in plan.runs:
        for rank, surface in session.decode(run, plan.targets):
            if (surface.shape, surface.dtype) != (shape, dtype):
                raise RefusedError("NVDEC returned a frame of another size or depth")
            places[len(ranks)].copy_(surface)
            ranks.append(rank)
            if len(ranks) == capacity:
                yield ranks, batch
                ranks = []
    if ranks:
        yield ranks, batch[: len(ranks)]


def _convert_into(
    arrays: list[torch.Tensor], plan: NvdecPlan, ranks: list[int], surfaces: torch.Tensor
) -> None:
    # For each framing, this lists which surfaces of the batch go to which places.
    targets: dict[Framing, list[tuple[int, Target]]] = {}
    for at, rank in enumerate(ranks):
        for target in plan.targets[rank]:
            targets.setdefault(target.framing, []).append((at, target))
    for framing, pairs in targets.items():
        first = pairs[0][0]
        last = pairs[-1][0]
        rgb = to_rgb(surfaces[first : last + 1], plan, framing)
        for at, (output, row, _), count in _stretches(pairs):
            arrays[output][row : row + count] = rgb[at - first : at - first + count]


def _stretches(pairs: list[tuple[int, Target]]) -> Iterator[tuple[int, Target, int]]:
    """Join the surfaces that go to consecutive rows, so that one launch copies them all.

    Yields the first surface of each stretch, its target, and the stretch's length.
    """
    ordered = sorted(pairs, key=lambda pair: (pair[1].output, pair[1].row))

    def offsets(numbered: tuple[int, tuple[int, Target]]) -> tuple[int, int, int]:
        place, (at, target) = numbered
        return target.output, target.row - place, at - place

    for _, group in groupby(enumerate(ordered), offsets):
        stretch = [pair for _, pair in group]
        yield *stretch[0], len(stretch)
