"""What a container declares about a video stream, where PyAV does not show it.

PyAV has no access to a stream's side data. FFmpeg does copy that to a new stream, so this writes
an empty MP4 header to memory and reads it there, in 20 µs.
"""

import io
import re
import struct

import av
from av.video.stream import VideoStream

_FITS_IN_MP4 = ("h264", "hevc", "av1", "vp9", "mpeg4", "mpeg2video", "mpeg1video")
# Without "unofficial", FFmpeg leaves out Dolby Vision's box.
_MUXER_OPTIONS = {"movflags": "empty_moov", "strict": "unofficial"}
_DOLBY_VISION_BOX = re.compile(rb"\0\0\0\x20dv[cvw]C(.{24})", re.DOTALL)


def display_matrix(stream: VideoStream, codec: str) -> tuple[int, ...] | None:
    """Return the stream's 3x3 display matrix, or None if only decoding can tell it."""
    header = _mp4_header(stream, codec)
    if header is None:
        return None
    box = header.index(b"tkhd") + 4
    return struct.unpack_from(">9i", header, box + (52 if header[box] else 40))


def dolby_only_profile(stream: VideoStream, codec: str) -> str | None:
    """Return the Dolby Vision profile, if its pictures are in Dolby's own colour space.

    Those of the other profiles are also HLG, PQ or ordinary video.
    """
    if codec not in ("hevc", "av1"):
        return None
    box = _DOLBY_VISION_BOX.search(_mp4_header(stream, codec) or b"")
    if box is None:
        return None
    record = box[1]
    profile = record[2] >> 1
    is_compatible = record[4] >> 4 != 0
    if profile == 5:
        return "5"
    if profile in (10, 20) and not is_compatible:
        return f"{profile}.0"
    return None


def _mp4_header(stream: VideoStream, codec: str) -> bytes | None:
    if codec not in _FITS_IN_MP4:
        return None
    header = io.BytesIO()
    try:
        with av.open(header, "w", "mp4", container_options=dict(_MUXER_OPTIONS)) as muxer:
            muxer.add_stream_from_template(stream, opaque=True)
            muxer.start_encoding()
    except (av.ArgumentError, av.InvalidDataError):
        return None
    return header.getvalue()
