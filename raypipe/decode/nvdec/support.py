"""Which files NVDEC can take."""

import itertools
import math
import re
from collections.abc import Mapping

from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.matrices import LUMA_WEIGHTS
from raypipe.decode.nvdec import driver
from raypipe.decode.nvdec.driver import Capabilities, RefusedError, SurfaceFormat

CapabilityTable = Mapping[SurfaceFormat, Capabilities]

_CODECS = ("h264", "hevc", "vp8", "vp9", "av1", "mpeg1video", "mpeg2video", "mpeg4")
_PIXEL_FORMAT = re.compile(r"yuvj?(420|444)p(?:(10|12)le)?")
TYPICAL_GPUS = "an A100 or H100"
# From NVIDIA's documentation for those: (least width, least height, longest side, most bits).
_TYPICAL_LIMITS = {
    "H264": (48, 16, 4096, 8),
    "HEVC": (144, 144, 8192, 12),
    "VP8": (48, 16, 4096, 8),
    "VP9": (128, 128, 8192, 12),
    "MPEG1": (48, 16, 4080, 8),
    "MPEG2": (48, 16, 4080, 8),
    "MPEG4": (48, 16, 2032, 8),
}


def capability_table(gpu: int) -> CapabilityTable:
    """Ask a GPU about every format, so that a process without CUDA can tell what it takes."""
    kinds = itertools.product(map(_codec_name, _CODECS), ("420", "444"), (8, 10, 12))
    surfaces = [SurfaceFormat(gpu, *kind) for kind in kinds]
    return {surface: driver.capabilities(surface) for surface in surfaces}


def surface_format(
    track: VideoTrack, gpu: int | None, table: CapabilityTable | None = None
) -> SurfaceFormat:
    """Return the kind of decoder that a track needs, or raise `RefusedError` with the reason.

    No driver is needed with the GPU's `table`, nor with no `gpu`, which stands for a typical one.
    """
    if track.codec not in _CODECS:
        raise RefusedError(f"NVDEC does not decode {track.codec}")
    if track.options.bit_depth != 8:
        raise RefusedError("16-bit frames come from libavcodec")
    if track.interlaced:
        raise RefusedError("NVDEC would deinterlace the video, and the CPU does not")
    if track.index.surveyed:
        raise RefusedError("the timestamps do not give the display order")
    if track.format_changes:
        raise RefusedError("the picture format changes mid-stream")
    if track.known_damage:
        raise RefusedError("some packets are damaged")
    codec = _codec_name(track.codec)
    found = _PIXEL_FORMAT.fullmatch(track.pixel_format)
    surface = found and SurfaceFormat(gpu or 0, codec, found[1], int(found[2] or 8))
    ask = _typical_capabilities if gpu is None else driver.capabilities
    if not surface or not (caps := table[surface] if table else ask(surface)).supported:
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


def _codec_name(ffmpeg_name: str) -> str:
    return ffmpeg_name.removesuffix("video").upper()


def _typical_capabilities(surface: SurfaceFormat) -> Capabilities:
    width, height, side, bits = _TYPICAL_LIMITS.get(surface.codec, (0, 0, 0, 0))
    is_supported = surface.bit_depth <= bits and (
        surface.chroma == "420" or surface.codec == "HEVC"
    )
    return Capabilities(is_supported, 1, width, height, side, side, (side // 16) ** 2)
