"""Executes a plan on NVDEC."""

from collections.abc import Container, Generator, Iterator
from itertools import islice
from typing import NamedTuple

import torch

from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing
from raypipe.decode.nvdec.damage import listen_for_damage
from raypipe.decode.nvdec.driver import RefusedError
from raypipe.decode.nvdec.session import CodedFrame, Session, borrow_session
from raypipe.decode.nvdec.support import surface_format
from raypipe.decode.nvdec.surfaces import surface_layout, to_rgb
from raypipe.decode.plan import BLACK, DecodePlan, Run, Target, plan_runs
from raypipe.errors import cuda_errors_as_gpu_errors

# On a GPU, frames are converted in batches of about this many pixels, to save kernel launches.
_BATCH_PIXELS = {"cuda": 16 * 1280 * 720, "cpu": 1}


class GpuPixels(NamedTuple):
    """Frames that were made on a decoder's own CUDA stream, which may still be writing them."""

    tensor: torch.Tensor
    ready: "torch.cuda.Event | None"
    """Fires when they are complete. It is None if torch has no CUDA, and they are on the host."""

    def hand_over(self) -> torch.Tensor:
        """Return the frames, safe to use on the calling thread's current stream."""
        if self.ready is not None:
            stream = torch.cuda.current_stream(self.tensor.device)
            stream.wait_event(self.ready)
            # Once freed, the memory must not go back to the decoder until this stream is done.
            self.tensor.record_stream(stream)
        return self.tensor


@cuda_errors_as_gpu_errors()
def decode_frames(plan: DecodePlan, gpu: int, channels_last: bool = False) -> list[GpuPixels]:
    """Give uint8 (T, 3, H, W) for each output, or raise `RefusedError` to leave it to the CPU."""
    surface = surface_format(plan.track, gpu)
    if any(output.motion_block_pixels for output in plan.outputs):
        raise RefusedError("motion vectors come from libavcodec")
    if not plan.targets:
        return [GpuPixels(torch.zeros(e.shape, dtype=torch.uint8), None) for e in plan.outputs]
    stored = plan.track.stored_shape
    layout = torch.channels_last if channels_last else torch.contiguous_format
    with borrow_session(surface, stored) as session, torch.cuda.stream(session.stream):
        arrays = []
        for output in plan.outputs:
            shape, device = output.shape, session.device
            array = torch.empty(shape, dtype=torch.uint8, device=device, memory_format=layout)
            arrays.append(array.zero_() if BLACK in output.numbers else array)
        with listen_for_damage():
            _fill(session, plan, arrays)
        ready = session.record_event()
        return [GpuPixels(array, ready) for array in arrays]


def stream_frames(plan: DecodePlan, gpu: int) -> Generator[tuple[int, GpuPixels], None, None]:
    """Yield (position, uint8 (3, H, W)) in display order. It holds a decoder until it is closed."""
    track, surface = plan.track, surface_format(plan.track, gpu)
    with cuda_errors_as_gpu_errors(), borrow_session(surface, track.stored_shape) as session:
        surfaces = _wanted_surfaces(session, plan)
        while True:
            # The caller's own work, between two frames, must not run on the decoder's stream.
            with torch.cuda.stream(session.stream), listen_for_damage():
                if (found := next(surfaces, None)) is None:
                    return
                rgb = to_rgb(found[1][None], surface, track, plan.outputs[0].framings[0])[0]
            try:
                yield found[0], GpuPixels(rgb, session.record_event())
            except GeneratorExit:
                session.flush()
                return


def _fill(session: Session, plan: DecodePlan, arrays: list[torch.Tensor]) -> None:
    stored, device = plan.track.stored_shape, session.device
    shape, dtype = surface_layout(session.surface, stored)
    capacity = max(1, _BATCH_PIXELS[device.type] // (stored.height * stored.width))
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
            for at, target in pairs:
                arrays[target.output][target.row] = rgb[at - first]


def _wanted_surfaces(
    session: Session, plan: DecodePlan, retry: bool = False
) -> Iterator[tuple[int, torch.Tensor]]:
    """Yield (position, surface) once for each wanted frame. The next overwrites the surface."""
    missing = set(plan.targets)
    for run in plan.runs:
        yield from _decode_run(session, plan.track, run, missing)
    # NVIDIA's parser is closed, and a parser may withhold the first frames after an open GOP's key
    # frame. Whatever has not arrived is tried again from further back.
    for extra_gops in (1, 8) if retry else ():
        for run in plan_runs(plan.track.index, missing, extra_gops):
            yield from _decode_run(session, plan.track, run, missing)
    if missing:
        raise RefusedError("NVDEC did not return the frames that were asked for")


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
    for position, packet in track.packets.fetch(run):
        # A flush makes the parser forget the headers, and key frames need not repeat them.
        headers = track.headers_at(position) if position == run[0] else b""
        if data := track.bitstream.for_hardware(headers + bytes(packet)):  # Empty data would flush.
            rank = track.index.ranks[position]
            yield CodedFrame(data, rank, rank in wanted_ranks)
