"""Sizes past which a clip fails at once as `too-large`, before it can exhaust a machine."""

from raypipe.errors import DecodeError

MAX_FRAME_PIXELS = 8192 * 8192
MAX_CODED_PIXELS = 2 * MAX_FRAME_PIXELS  # libavcodec counts its padding too
MAX_SAMPLE_FRAMES = 100_000
MAX_SAMPLE_BYTES = 2_000_000_000  # one Parquet value must stay under 2 GiB


def check_frame_size(path: str, height: int, width: int) -> None:
    if height * width > MAX_FRAME_PIXELS:
        cause = f"a frame of {width}x{height} is over the limit of {MAX_FRAME_PIXELS:,} pixels"
        raise DecodeError("too-large", path, cause)


def check_frames(path: str, frames: int) -> None:
    if frames > MAX_SAMPLE_FRAMES:
        cause = f"{frames:,} frames are over the limit of {MAX_SAMPLE_FRAMES:,} per sample"
        raise DecodeError("too-large", path, cause)


def check_bytes(path: str, size_bytes: float) -> None:
    if size_bytes > MAX_SAMPLE_BYTES:
        cause = f"{size_bytes:,.0f} bytes are over the limit of {MAX_SAMPLE_BYTES:,} per sample"
        raise DecodeError("too-large", path, f"{cause}; ask for less, or give the row a span")
