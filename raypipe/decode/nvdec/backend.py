"""Executes a plan on NVDEC."""

import re
from collections.abc import Callable, Collection, Container, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from raypipe.decode.colour import LUMA_WEIGHTS, yuv_to_rgb
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing, Shape
from raypipe.decode.nvdec import driver
from raypipe.decode.nvdec.damage import listen_for_damage
from raypipe.decode.nvdec.driver import RefusedError
from raypipe.decode.nvdec.session import Picture, Session, SurfaceFormat, borrow_session
from raypipe.decode.plan import Run, plan_runs

_CODECS = {
    "h264": "H264",
    "hevc": "HEVC",
    "vp8": "VP8",
    "vp9": "VP9",
    "av1": "AV1",
    "mpeg1video": "MPEG1",
    "mpeg2video": "MPEG2",
    "mpeg4": "MPEG4",
}
_PIXEL_FORMAT = re.compile(r"yuvj?(420|444)p(?:(10|12)le)?")
# Pictures are converted in batches, to save kernel launches, of about this many pixels.
_BATCH_PIXELS = {"cuda": 16 * 1280 * 720, "cpu": 1}


def landing_device(gpu: int) -> torch.device:
    return torch.device("cuda", gpu) if torch.cuda.is_available() else torch.device("cpu")


@contextmanager
def _on_stream_of(session: Session) -> Iterator[None]:
    """Work in the block follows the caller's earlier work, and precedes its later work."""
    if not (stream := session.stream):
        yield
        return
    callers = torch.cuda.current_stream(session.surface.gpu)
    stream.wait_stream(callers)
    try:
        # Only the stream's order keeps the decoder from overwriting a surface in use.
        with torch.cuda.stream(stream):
            yield
    finally:
        callers.wait_stream(stream)


def decode_frames(
    track: VideoTrack,
    slots: Mapping[int, list[int]],
    framings: Sequence[Framing],
    allocate: Callable[[torch.device], torch.Tensor],
    gpu: int,
) -> torch.Tensor:
    """Fill the tensor from `allocate`, uint8 (T, 3, H, W). `slots` maps positions to its rows.

    It is on the GPU if torch has CUDA, and then ready for the caller's current stream.
    """
    surface = _surface_format(track, gpu)
    out = allocate(landing_device(gpu))
    if slots:
        with borrow_session(surface, track.stored_shape) as session, _on_stream_of(session):
            _execute(session, track, slots, framings, out)
    return out


def stream_pictures(
    track: VideoTrack, wanted: Collection[int], framing: Framing, gpu: int
) -> Generator[tuple[int, torch.Tensor], None, None]:
    """(position, uint8 (3, H, W)) as shown, decoded on demand. Holds a decoder until closed."""
    surface, index = _surface_format(track, gpu), track.index
    with borrow_session(surface, track.stored_shape) as session:
        for run in plan_runs(index, wanted):
            positions = {index.ranks[at]: at for at in run if at in wanted}
            surfaces = _surfaces(session, track, run, positions)
            while True:
                with _on_stream_of(session), listen_for_damage() as damage_reported:
                    if (found := next(surfaces, None)) is None:
                        break
                    rgb = _to_rgb(found[1][None], surface, track, framing)[0]
                    if damage_reported():
                        raise RefusedError("NVDEC reported a damaged picture")
                if session.stream:  # made on the decoder's stream, and used on the caller's
                    rgb.record_stream(torch.cuda.current_stream(gpu))
                try:
                    yield found[0], rgb
                except GeneratorExit:
                    with listen_for_damage():  # to keep the wheel's reports off the terminal
                        session.flush()
                    return


def _surface_format(track: VideoTrack, gpu: int) -> SurfaceFormat:
    if track.codec not in _CODECS:
        raise RefusedError(f"NVDEC does not decode {track.codec}")
    if track.interlaced:
        raise RefusedError("NVDEC would deinterlace the video, and the CPU does not")
    if track.index.surveyed:
        raise RefusedError("the timestamps do not give the display order")
    if track.format_changes:
        raise RefusedError("the picture format changes mid-stream")
    if track.known_damage:
        raise RefusedError("some packets are damaged")
    pixel_format = _PIXEL_FORMAT.fullmatch(track.pixel_format)
    surface = pixel_format and SurfaceFormat(
        gpu, _CODECS[track.codec], pixel_format[1], int(pixel_format[2] or 8)
    )
    if not surface or not (caps := driver.capabilities(*surface)).supported:
        raise RefusedError(f"this GPU does not decode {track.codec} as {track.pixel_format}")
    if track.matrix not in LUMA_WEIGHTS:
        raise RefusedError(f"colour matrix {track.matrix} is not converted on the GPU")
    height, width = track.stored_shape
    if width < caps.min_width or height < caps.min_height:
        raise RefusedError(f"the picture is below this GPU's smallest size for {track.codec}")
    macroblocks = -(-width // 16) * -(-height // 16)
    if width > caps.max_width or height > caps.max_height or macroblocks > caps.max_macroblocks:
        raise RefusedError(f"the picture is above this GPU's largest size for {track.codec}")
    if width % 2 or height % 2:  # the wheel's surface comes out a chroma row short
        raise RefusedError("the picture has an odd width or height")
    return surface


def _pictures(track: VideoTrack, run: Run, wanted_ranks: Container[int]) -> Iterator[Picture]:
    for position, packet in track.packets.fetch(run):
        # A flush makes the parser forget the headers, and key frames need not repeat them.
        headers = track.headers_at(position) if position == run[0] else b""
        if data := track.bitstream.for_hardware(headers + bytes(packet)):  # empty would flush
            rank = track.index.ranks[position]
            yield Picture(data, rank, rank in wanted_ranks)


def _layout(surface: SurfaceFormat, stored: Shape) -> tuple[tuple[int, int], torch.dtype]:
    rows = stored.height * 3 if surface.chroma == "444" else stored.height * 3 // 2
    return (rows, stored.width), torch.uint8 if surface.bit_depth == 8 else torch.uint16


def _surfaces(
    session: Session, track: VideoTrack, run: Run, wanted: Mapping[int, int]
) -> Iterator[tuple[int, torch.Tensor]]:
    """(position, borrowed surface). `wanted` maps ranks to positions."""
    last_rank, layout = -1, _layout(session.surface, track.stored_shape)
    for rank, surface in session.decode(_pictures(track, run, wanted), len(track.index.ranks)):
        if rank <= last_rank:
            raise RefusedError("NVDEC returned the pictures in another order")
        last_rank = rank
        if rank not in wanted:  # a driver that ignores the discard mark
            continue
        if (surface.shape, surface.dtype) != layout:
            raise RefusedError("NVDEC returned a picture of another size or depth")
        yield wanted[rank], surface


def _execute(
    session: Session,
    track: VideoTrack,
    slots: Mapping[int, list[int]],
    framings: Sequence[Framing],
    out: torch.Tensor,
) -> None:
    index = track.index
    height, width = track.stored_shape
    shape, dtype = _layout(session.surface, track.stored_shape)
    capacity = min(len(slots), max(1, _BATCH_PIXELS[out.device.type] // (height * width)))
    batch = torch.empty((capacity, *shape), dtype=dtype, device=out.device)
    waiting: list[int] = []

    def convert_waiting() -> None:
        by_framing: dict[Framing, list[tuple[int, int]]] = {}
        for at, position in enumerate(waiting):
            for row in slots[position]:
                by_framing.setdefault(framings[row], []).append((at, row))
        for framing, pairs in by_framing.items():
            first, last = pairs[0][0], pairs[-1][0]
            rgb = _to_rgb(batch[first : last + 1], session.surface, track, framing)
            for at, row in pairs:
                out[row] = rgb[at - first]
        waiting.clear()

    missing = set(slots)
    with listen_for_damage() as damage_reported:
        # NVIDIA's parser is closed, and a parser may withhold the first pictures after an open
        # GOP's key frame. Whatever does not arrive is tried again from further back.
        for extra_gops in (0, 1, 8):
            for run in plan_runs(index, missing, extra_gops):
                wanted = {index.ranks[at]: at for at in run if at in missing}
                for position, surface in _surfaces(session, track, run, wanted):
                    batch[len(waiting)] = surface
                    waiting.append(position)
                    missing.remove(position)
                    if len(waiting) == capacity:
                        convert_waiting()
        if missing:
            raise RefusedError("NVDEC did not return the frames that were asked for")
        if damage_reported():
            raise RefusedError("NVDEC reported a damaged picture")
    if waiting:
        convert_waiting()


def _to_rgb(
    surfaces: torch.Tensor, surface: SurfaceFormat, track: VideoTrack, framing: Framing
) -> torch.Tensor:
    """uint8 (T, 3, H, W) from surfaces (T, rows, width): luma, then planar or paired chroma."""
    height, width = stored = track.stored_shape
    luma, chroma = surfaces[:, None, :height], surfaces[:, height:]
    rows, columns = framing.cut(stored)
    luma = luma[..., rows, columns]
    if surface.chroma == "444":
        chroma = chroma.unflatten(1, (2, height))[..., rows, columns]
    else:
        chroma = chroma.unflatten(2, (width // 2, 2)).permute(0, 3, 1, 2)
        chroma = chroma[
            ..., rows.start // 2 : rows.stop // 2, columns.start // 2 : columns.stop // 2
        ]
    return yuv_to_rgb(
        luma,
        chroma,
        matrix=track.matrix,
        full_range=track.full_range,
        bit_depth=surface.bit_depth,
        scaled=framing.scaled_shape(stored, track.pixel_aspect(stored)),
        framing=framing,
    )
