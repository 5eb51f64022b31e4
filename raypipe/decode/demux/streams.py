"""Which of a file's streams are read."""

import re

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from raypipe.decode.demux.packets import PacketStore
from raypipe.decode.demux.source import Source
from raypipe.errors import DecodeError

_SCANNED_BYTES = 2 << 20
# A transport packet that begins a payload: its sync byte, then its stream's id in 13 bits.
_PAYLOAD_START = re.compile(rb"\x47(?=([\x40-\x5f].)(.)(.))", re.DOTALL)
_PES_START = {
    "video": re.compile(rb"\0\0\x01[\xe0-\xef]"),
    "audio": re.compile(rb"\0\0\x01[\xbd\xc0-\xdf]"),
}


def video_streams(container: InputContainer) -> list[av.VideoStream]:
    """List the video streams, without cover art and thumbnails."""
    stills = Disposition.attached_pic | Disposition.timed_thumbnails
    return [stream for stream in container.streams.video if not stream.disposition & stills]


def choose_video(name: str, container: InputContainer, number: int | None) -> av.VideoStream | None:
    streams = video_streams(container)
    if number is None:
        best = container.streams.best("video")
        return next((each for each in streams if each is best), streams[0] if streams else None)
    if number >= len(streams):
        cause = f"video stream {number} was asked for, and it has {len(streams)}"
        raise DecodeError("no-video", name, cause)
    return streams[number]


def choose_audio(name: str, container: InputContainer, number: int | None) -> av.AudioStream | None:
    """Return the audio stream with this number, or the one that the ffmpeg command would take.

    That is the one marked as the default, then the one with the most channels, then the first.
    libavformat's own "best" stream differs, as it goes by the bit rate.
    """
    streams = container.streams.audio
    if number is None or not streams:
        return max(streams, key=_preference, default=None)
    if number >= len(streams):
        cause = f"audio stream {number} was asked for, and it has {len(streams)}"
        raise DecodeError("out-of-range", name, cause)
    return streams[number]


def _preference(stream: av.AudioStream) -> tuple[bool, bool, int]:
    # A stream has no channels if it cannot be decoded, or if it was announced and never sent.
    channels = stream.layout.nb_channels if stream.codec_context else 0
    return channels > 0, bool(stream.disposition & Disposition.default), channels


def check_stream_id_is_constant(source: Source, packets: PacketStore, kind: str) -> None:
    """Raise `DecodeError` if another stream of a transport stream takes over from this one.

    FFmpeg would give only one of the two. Such a stream shows where this one is absent, before it,
    after it or in its longest gap, and never alongside it.
    """
    offsets = np.array([each for each in packets.offsets if each >= 0])
    if len(offsets) < 2:
        return
    at = int(np.diff(offsets).argmax())
    first, gap_start, gap_end, last = offsets[[0, at, at + 1, -1]].tolist()
    alongside = _stream_ids(source, first, gap_start + 1, kind)
    alongside |= _stream_ids(source, gap_end, last + 1, kind)
    for start, end in [(0, first), (gap_start, gap_end), (last, source.size_bytes)]:
        if _stream_ids(source, start, end, kind) - alongside:
            cause = f"its {kind} moves to another stream id part of the way through"
            remedy = f"split the file there, or choose one part with {kind}_stream"
            raise DecodeError("unsupported", source.name, f"{cause}; {remedy}")


def _stream_ids(source: Source, start: int, end: int, kind: str) -> set[bytes]:
    """Return the ids of the streams of one kind that begin a packet near either end of a range."""
    found = set()
    for offset in {start, max(start, end - _SCANNED_BYTES)}:
        count = min(_SCANNED_BYTES, end - offset)
        data = source.read_at(offset, count + 188)
        for header in _PAYLOAD_START.finditer(data, 0, count + 4):
            adaptation_bytes = 1 + header[3][0] if header[2][0] & 0x20 else 0
            if _PES_START[kind].match(data, header.start() + 4 + adaptation_bytes):
                found.add(header[1])
    return found
