"""Which files NVDEC can take, and how its raw output, a surface, becomes RGB."""

import math
import re

import torch

from raypipe.decode.colour import LUMA_WEIGHTS, yuv_to_rgb
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing, Shape
from raypipe.decode.nvdec import driver
from raypipe.decode.nvdec.driver import RefusedError, SurfaceFormat

_CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg1video", "mpeg2video", "mpeg4")
_LEFT_SITED = ("h264", "hevc", "mpeg2video", "mpeg4")
_PIXEL_FORMAT = re.compile(r"yuvj?(420|444)p(?:(10|12)le)?")


def surface_format(track: VideoTrack, gpu: int) -> SurfaceFormat:
    """Return the kind of decoder that a track needs, or raise `RefusedError` with the reason."""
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
    codec = track.codec.removesuffix("video").upper()
    found = _PIXEL_FORMAT.fullmatch(track.pixel_format)
    surface = found and SurfaceFormat(gpu, codec, found[1], int(found[2] or 8))
    if not surface or not (caps := driver.capabilities(surface)).supported:
        raise RefusedError(f"this GPU does not decode {track.codec} as {track.pixel_format}")
    if track.matrix not in LUMA_WEIGHTS:
        raise RefusedError(f"colour matrix {track.matrix} is not converted on the GPU")
    height, width = track.stored_shape
    if width < caps.min_width or height < caps.min_height:
        raise RefusedError(f"the picture is below this GPU's smallest size for {track.codec}")
    macroblocks = math.ceil(width / 16) * math.ceil(height / 16)
    if width > caps.max_width or height > caps.max_height or macroblocks > caps.max_macroblocks:
        raise RefusedError(f"the picture is above this GPU's largest size for {track.codec}")
    if width % 2 or height % 2:  # PyNvVideoCodec's surface would be a chroma row short.
        raise RefusedError("the picture has an odd width or height")
    return surface


def surface_layout(surface: SurfaceFormat, stored: Shape) -> tuple[tuple[int, int], torch.dtype]:
    """Return a surface's (rows, width) and dtype. Its chroma rows follow its luma rows."""
    rows = stored.height * 3 if surface.chroma == "444" else stored.height * 3 // 2
    return (rows, stored.width), torch.uint8 if surface.bit_depth == 8 else torch.uint16


def to_rgb(
    surfaces: torch.Tensor, surface: SurfaceFormat, track: VideoTrack, framing: Framing
) -> torch.Tensor:
    """Convert surfaces (T, rows, width) to uint8 (T, 3, H, W), on their own device."""
    height, width = stored = track.stored_shape
    rows, columns = framing.cut(stored)
    luma, chroma = surfaces[:, None, rows, columns], surfaces[:, height:]
    if surface.chroma == "444":
        chroma = chroma.unflatten(1, (2, height))[..., rows, columns]
    else:  # U and V alternate within each row.
        chroma = chroma.unflatten(2, (width // 2, 2)).permute(0, 3, 1, 2)
        chroma = chroma[..., rows.start // 2 : rows.stop // 2, :]
        chroma = chroma[..., columns.start // 2 : columns.stop // 2]
    # The CPU decoder centres the chroma of a random crop, and the two decoders have to agree.
    left_sited = surface.chroma == "420" and track.codec in _LEFT_SITED and not framing.region
    return yuv_to_rgb(
        luma,
        chroma,
        matrix=track.matrix,
        full_range=track.full_range,
        bit_depth=surface.bit_depth,
        left_sited=left_sited,
        scaled=track.scaled_shape(framing, stored),
        framing=framing,
    )
