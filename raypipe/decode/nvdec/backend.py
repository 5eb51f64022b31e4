"""Executes a plan on NVDEC."""

from collections.abc import Container, Generator, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import groupby, islice
from typing import NamedTuple

import torch

from raypipe.decode.demux.packets import NotInPlanError
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing
from raypipe.decode.nvdec.damage import listen_for_damage
from raypipe.decode.nvdec.driver import RefusedError
from raypipe.decode.nvdec.session import CodedFrame, Session, borrow_session
from raypipe.decode.nvdec.streams import hand_over
from raypipe.decode.nvdec.support import surface_for_plan, surface_format
from raypipe.decode.nvdec.surfaces import surface_layout, to_rgb
from raypipe.decode.plan import BLACK, DecodePlan, Run, Target, plan_runs
from raypipe.errors import cuda_errors_as_gpu_errors

# On a GPU, frames are converted in batches of about this many pixels, to save kernel launches.
_BATCH_PIXELS = 16 * 1280 * 720
_NOT_RETURNED = "NVDEC did not return the frames that were asked for"


class GpuPixels(NamedTuple):
    """Frames that were made on another CUDA stream, which may still be writing them."""

    tensor: torch.Tensor
    ready: "torch.cuda.Event | None"
    """Fires when they are complete. It is None if torch has no CUDA, and they are on the host."""

    def hand_over(self) -> torch.Tensor:
        """Return the frames, safe to use on the calling thread's current stream."""
        return hand_over(self.tensor, self.ready)


@cuda_errors_as_gpu_errors()
def decode_frames(
    plan: DecodePlan, gpu: int, channels_last: bool = False, into: Sequence[GpuPixels] = ()
) -> list[GpuPixels]:
    """Give uint8 (T, 3, H, W) for each output, or raise `RefusedError` to leave it to the CPU.

    `into` holds the tensors to fill, if they are not to be new ones. After an error the decoder's
    stream may still be writing to those, so they must not be used again.
    """
    surface = surface_for_plan(plan, gpu)
    if not (plan.targets or into):
        return [GpuPixels(torch.zeros(e.shape, dtype=torch.uint8), None) for e in plan.outputs]
    layout = torch.channels_last if channels_last else torch.contiguous_format
    with borrow_session(surface, plan.track.stored_shape) as session, session.stream.current():
        device = session.stream.device
        arrays = [each.hand_over() for each in into] or [
            torch.empty(output.shape, dtype=torch.uint8, device=device, memory_format=layout)
            for output in plan.outputs
        ]
        for output, array in zip(plan.outputs, arrays, strict=True):
            if BLACK in output.numbers:
                array.zero_()
        with listen_for_damage():
            _fill(session, plan, arrays)
        ready = session.stream.record_event()
        return [GpuPixels(array, ready) for array in arrays]


@cuda_errors_as_gpu_errors()
def make_decoders(plan: DecodePlan, gpu: int, count: int) -> None:
    """See that `count` decoders are kept for files like this plan's, which NVDEC has executed."""
    track, surface = plan.track, surface_format(plan.track, gpu)
    with suppress(RefusedError), ExitStack() as borrowed, listen_for_damage():
        for _ in range(count):
            session = borrowed.enter_context(borrow_session(surface, track.stored_shape))
            # The hardware's decoder is only made when its first packet comes.
            with session.stream.current():
                list(_decode_run(session, track, plan.runs[0][:1], set()))


def stream_frames(plan: DecodePlan, gpu: int) -> Generator[tuple[int, GpuPixels], None, None]:
    """Yield (position, uint8 (3, H, W)) in display order. It holds a decoder until it is closed."""
    track, surface = plan.track, surface_format(plan.track, gpu)
    with cuda_errors_as_gpu_errors(), borrow_session(surface, track.stored_shape) as session:
        surfaces = _wanted_surfaces(session, plan)
        while True:
            # The caller's own work, between two frames, must not run on the decoder's stream.
            with session.stream.current(), listen_for_damage():
                if (found := next(surfaces, None)) is None:
                    return
                rgb = to_rgb(found[1][None], surface, track, plan.outputs[0].framings[0])[0]
            try:
                yield found[0], GpuPixels(rgb, session.stream.record_event())
            except GeneratorExit:
                session.flush()
                return


def _fill(session: Session, plan: DecodePlan, arrays: list[torch.Tensor]) -> None:
    stored, device = plan.track.stored_shape, session.stream.device
    shape, dtype = surface_layout(session.surface, stored)
    capacity = (
        1 if device.type == "cpu" else max(1, _BATCH_PIXELS // (stored.height * stored.width))
    )
    batch = torch.empty((min(capacity, len(plan.targets)), *shape), dtype=dtype, device=device)
    surfaces = _wanted_surfaces(session, plan, retry=True)
    while True:
        # For each framing: which surfaces of the batch go to which places.
        targets: dict[Framing, list[tuple[int, Target]]] = {}
        for at, (position, surface) in enumerate(islice(surfaces, capacity)):
            batch[at] = surface
            for target in plan.targets[position]:
                targets.setdefault(target.framing, []).append((at, target))
        if not targets:
            return
        for framing, pairs in targets.items():
            first, last = pairs[0][0], pairs[-1][0]
            rgb = to_rgb(batch[first : last + 1], session.surface, plan.track, framing)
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


def _wanted_surfaces(
    session: Session, plan: DecodePlan, retry: bool = False
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield (position, surface) once for each wanted frame. The next overwrites the surface."""
    missing = set(plan.targets)
    try:
        for run in plan.runs:
            yield from _decode_run(session, plan.track, run, missing)
        # NVIDIA's parser is closed, and a parser may withhold the first frames after an open GOP's
        # key frame. Whatever has not arrived is tried again from further back.
        for extra_gops in (1, 8) if retry else ():
            for run in plan_runs(plan.track.index, missing, extra_gops):
                yield from _decode_run(session, plan.track, run, missing)
    except NotInPlanError:
        raise RefusedError(_NOT_RETURNED) from None
    if missing:
        raise RefusedError(_NOT_RETURNED)


def _decode_run(
    session: Session, track: VideoTrack, run: Run, missing: set[int]
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield the run's surfaces whose positions are in `missing`, and remove those from it."""
    ranks = track.index.ranks
    wanted = {ranks[position]: position for position in run if position in missing}
    last_rank, layout = -1, surface_layout(session.surface, track.stored_shape)
    for rank, surface in session.decode(_coded_frames(track, run, wanted), len(ranks)):
        if rank <= last_rank:
            raise RefusedError("NVDEC returned the frames in another order")
        last_rank = rank
        if rank not in wanted:  # A driver may ignore the discard mark.
            continue
        if (surface.shape, surface.dtype) != layout:
            raise RefusedError("NVDEC returned a frame of another size or depth")
        missing.remove(wanted[rank])
        yield wanted[rank], surface


def _coded_frames(
    track: VideoTrack, run: Run, wanted_ranks: Container[int]
) -> Iterator[CodedFrame]:
    ranks = track.index.ranks
    for position, data in track.hardware_packets(run):
        if position == run[0]:
            # A flush makes the parser forget the headers, and key frames need not repeat them.
            data = track.bitstream.for_hardware(track.headers_at(position)) + data
        if data:  # Empty data would flush.
            yield CodedFrame(data, ranks[position], ranks[position] in wanted_ranks)
