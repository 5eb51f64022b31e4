"""Whether a file stops before its container says it does.

Demuxers treat an early end as the end, and header frame counts are wrong too often to tell. The
byte lengths in a container's own structure are reliable, so those are what is checked.
"""

import itertools
import struct
from collections.abc import Callable

from av.container import InputContainer

from raypipe.decode.demux.source import Source

_MP4_BOXES = (b"mdat", b"moof", b"moov")
_EBML_SEGMENT, _EBML_CLUSTER = 0x18538067, 0x1F43B675
_EBML_ELEMENTS = {
    *(0x1A45DFA3, _EBML_SEGMENT, 0xEC, 0xBF),  # header, padding, checksum
    *(0x114D9B74, 0x1549A966, 0x1654AE6B, 0x1C53BB6B, 0x1941A469, 0x1043A770, 0x1254C367),
    *(_EBML_CLUSTER, 0xE7, 0xA7, 0xAB, 0xA3, 0xA0),  # a cluster, and what it holds
}
_TAIL_BYTES = 1 << 17


def is_truncated(source: Source, container: InputContainer) -> bool:
    check = _CHECKS.get(container.format.name.split(",")[0])
    if check is _mp4:  # covers a data box whose length is given as "to the end of the file"
        streams = (*container.streams.video, *container.streams.audio)
        tables = (stream.index_entries for stream in streams)
        ends = (table[len(table) - 1] for table in tables if len(table))
        if any(last.pos + last.size > source.size_bytes for last in ends):
            return True
    return check is not None and check(source)


def _mp4(source: Source) -> bool:
    for start, end, kind in source.mp4_boxes:
        if end > source.size_bytes:
            return kind in _MP4_BOXES  # Anything else is junk after the end, and harmless.
        indexed_bytes = _indexed_bytes(source.read_at(start, end - start)) if kind == b"sidx" else 0
        if end + indexed_bytes > source.size_bytes:
            return True
        if kind == b"moof" and end + 8 > source.size_bytes:
            return True
    return False


def is_fragmented_mp4(source: Source) -> bool:
    return any(kind == b"moof" for _, _, kind in source.mp4_boxes)


def _indexed_bytes(sidx: bytes) -> int:
    """How far the fragments that a segment index lists reach beyond it."""
    width = 8 if sidx[8:9] == b"\1" else 4
    table = 24 + 2 * width
    first_offset = int.from_bytes(sidx[20 + width : 20 + 2 * width])
    starts = range(table, len(sidx) - 11, 12)
    return first_offset + sum(int.from_bytes(sidx[at : at + 4]) & 0x7FFFFFFF for at in starts)


def _ends_in_zeros(source: Source, end: int) -> bool:
    """Some downloaders reserve a file's full length first, so what never came reads as zeros."""
    return source.read_at(end - 64, 64) == bytes(64)


def _matroska(source: Source) -> bool:
    offset = segment_end = 0
    while header := source.read_at(offset, 12):
        id_bytes = 9 - header[0].bit_length()
        element = int.from_bytes(header[:id_bytes])
        if element not in _EBML_ELEMENTS:
            return offset < segment_end
        if len(header) <= id_bytes:
            return True
        size_bytes = 9 - header[id_bytes].bit_length()
        unknown = (1 << 7 * size_bytes) - 1
        size = int.from_bytes(header[id_bytes : id_bytes + size_bytes]) & unknown
        offset += id_bytes + size_bytes
        if size == unknown and element in (_EBML_SEGMENT, _EBML_CLUSTER):
            continue  # a live recording: only its children have lengths
        if element == _EBML_SEGMENT:
            segment_end = offset + size
            if not _ends_in_zeros(source, segment_end):
                return segment_end > source.size_bytes
        else:
            offset += size
    return offset > source.size_bytes


def _is_placeholder(size: int) -> bool:
    """Whether a RIFF length is what a writer puts when it cannot seek back, as into a pipe.

    That is 0, or a number near the largest that 30, 31 or 32 bits hold. Every writer has its own.
    """
    return size == 0 or any(abs(size - (1 << bits)) <= 1 << 17 for bits in (30, 31, 32))


def _riff(source: Source) -> bool:
    offset = 0
    while (header := source.read_at(offset, 12))[:4] == b"RIFF":
        size = int.from_bytes(header[4:8], "little")
        if _is_placeholder(size):
            return False
        if offset + size > source.size_bytes:  # some writers count the 8 header bytes too
            return True
        chunk, offset = offset + 12, offset + 8 + size + size % 2
        while chunk + 8 <= min(offset, source.size_bytes) and _ends_in_zeros(source, offset):
            if (header := source.read_at(chunk, 8)) == bytes(8):
                return True
            chunk += 8 + (int.from_bytes(header[4:], "little") + 1) // 2 * 2
    return False


def flv_declared_bytes(source: Source) -> float:
    """Return the size that an FLV file states, or 0."""
    head = source.read_at(0, 4096)
    at = head.find(b"\x00\x08filesize\x00", 0, -8)
    return float(struct.unpack_from(">d", head, at + 11)[0]) if at >= 0 else 0


def flv_end_of_tags(source: Source) -> int:
    """Follow an FLV file's tags from the first, and return where they lead to no other."""
    offset = 13
    while (tag := source.read_at(offset, 4))[:1] in (b"\x08", b"\x09", b"\x12"):
        offset += 11 + int.from_bytes(tag[1:]) + 4
    return offset


def _flv(source: Source) -> bool:
    declared_bytes = flv_declared_bytes(source)
    if declared_bytes > source.size_bytes:
        return True
    # Every tag is followed by its own length, so a whole file shows itself at its end.
    tag_bytes = int.from_bytes(source.read_at(source.size_bytes - 4, 4))
    if int.from_bytes(source.read_at(source.size_bytes - 3 - tag_bytes, 3)) + 11 == tag_bytes:
        return False
    offset = flv_end_of_tags(source)
    return offset > source.size_bytes + 4 or offset < declared_bytes


def _transport_stream(source: Source) -> bool:
    """Whether the last packet, of 188 bytes with perhaps 4 or 16 between, is incomplete."""
    tail = source.read_at(max(0, source.size_bytes - 4096), 4096)
    for step, first in itertools.product((188, 192, 204), range(204)):
        if tail[first::step].startswith(b"\x47" * 6):
            last = first + (len(tail) - 1 - first) // step * step
            return tail[last] == 0x47 and last + 188 > len(tail)
    return False


def _program_stream(source: Source) -> bool:
    tail = source.read_at(max(0, source.size_bytes - _TAIL_BYTES), _TAIL_BYTES)
    offset = tail.rfind(b"\0\0\1\xba")
    while offset >= 0 and tail[offset : offset + 3] == b"\0\0\1":
        header = tail[offset : offset + 14].ljust(14, b"\0")
        if header[3] == 0xB9:
            return False
        if header[3] == 0xBA:  # a pack header, of MPEG-2 or of MPEG-1
            offset += 14 + (header[13] & 7) if header[4] >> 6 == 1 else 12
        else:
            offset += 6 + int.from_bytes(header[4:6])
    return offset > len(tail)


def _ogg(source: Source) -> bool:
    tail = source.read_at(max(0, source.size_bytes - _TAIL_BYTES), _TAIL_BYTES)
    page = tail[tail.rfind(b"OggS") :]
    return len(page) < 27 or 27 + page[26] + sum(page[27 : 27 + page[26]]) > len(page)


def _asf(source: Source) -> bool:
    head = source.read_at(0, 1 << 16)
    at = head.find(bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365"))  # the file properties
    return at >= 0 and int.from_bytes(head[at + 40 : at + 48], "little") > source.size_bytes


_CHECKS: dict[str, Callable[[Source], bool]] = {
    "mov": _mp4,
    "matroska": _matroska,
    "avi": _riff,
    "wav": _riff,
    "flv": _flv,
    "mpegts": _transport_stream,
    "mpeg": _program_stream,
    "ogg": _ogg,
    "asf": _asf,
}
