"""Limits on size and time. Input past a size is refused before it can exhaust a machine."""

import os
from contextlib import suppress

from raypipe.errors import ConfigError, DecodeError

DEFAULT_MAX_FAILED = 0.25
"""The share of the rows that may fail, in every entry point."""

MAX_FRAME_PIXELS = 8192 * 8192
MAX_CODED_PIXELS = 2 * MAX_FRAME_PIXELS  # libavcodec counts its padding too
MAX_SAMPLE_FRAMES = 100_000
MAX_SAMPLE_BYTES = 2_000_000_000  # one Parquet value must stay under 2 GiB

# Past this, an actor decodes a clip itself instead of sending its packets to a trainer.
MAX_PLAN_BYTES = 256_000_000

MAX_MANIFEST_BYTES = 1_000_000_000
MAX_MANIFEST_ROWS = 20_000_000
MAX_MANIFEST_COLUMNS = 100_000
MAX_MANIFEST_CELLS = 200_000_000
MAX_GZIP_RATIO, GZIP_RATIO_APPLIES_ABOVE_BYTES = 100, 64_000_000
MAX_NESTING = 32
MAX_JOB_FILE_BYTES = 1_000_000

# A server without range requests has its file downloaded whole, to the temporary folder.
MAX_DOWNLOAD_BYTES = 64_000_000_000
# One that does not even state a length may be sending a live stream.
MAX_UNSIZED_DOWNLOAD_BYTES, MAX_UNSIZED_DOWNLOAD_SECONDS = 1_000_000_000, 600


MAX_INFLATED_MEMBER_BYTES = 1_000_000_000  # A zip's compressed member is unpacked into memory.
MAX_ARCHIVE_PARTS = 10_000
MAX_SIDECAR_BYTES = 4_000_000
MAX_GZIP_BLOCK_BYTES = 256_000_000


def why_too_expanded(size_bytes: int, packed_bytes: int) -> str:
    """Say so if data unpacks to far more than any real video does, or else return ""."""
    if size_bytes <= max(GZIP_RATIO_APPLIES_ABOVE_BYTES, MAX_GZIP_RATIO * packed_bytes):
        return ""
    return f"unpacks to {size_bytes:,} bytes, over the limit of {MAX_GZIP_RATIO} times its size"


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


def seconds_from(variable: str, default: float) -> float:
    """Read a time limit from the environment, or raise `ConfigError`."""
    text = os.environ.get(variable) or default
    with suppress(ValueError):  # A caller would take a plain `ValueError` for a bad URL.
        seconds = float(text)
        if seconds >= 0:
            return seconds
    raise ConfigError(f"{variable} should be a number of seconds, not {text!r}")
