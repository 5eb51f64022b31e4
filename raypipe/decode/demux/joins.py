"""Finds files that were joined with `cat`, in the containers of which FFmpeg then loses a part.

MPEG streams, Matroska, AVI and MP3 are read whole, and `clock` puts their parts in a row.
"""

import re
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import av
from av.container import InputContainer

from raypipe.decode.demux.source import Source
from raypipe.decode.demux.truncation import flv_declared_bytes, flv_end_of_tags
from raypipe.errors import DecodeError

_FRAGMENT_HEAD_BYTES = 256
_ASF_HEADER = bytes.fromhex("3026b2758e66cf11a6d900aa0062ce6c")
_W64_HEADER = b"riff" + bytes.fromhex("2e91cf11a5d628db04c10000")
_SEARCHED_BYTES = 1 << 20
_MAX_SIGNATURE_BYTES = 32


def check_is_one_file(source: Source, container: InputContainer) -> None:
    """Raise `DecodeError` if a second file begins inside this one."""
    entry = _FINDERS.get(container.format.name.split(",")[0])
    if entry is None:
        return
    name, find_second = entry
    offset = find_second(source)
    if offset is not None:
        cause = f"it is {name} files joined end to end, and the second begins at byte {offset:,}"
        remedy = "split it there, or join the parts with `ffmpeg -f concat`"
        raise DecodeError("unsupported", source.name, f"{cause}; {remedy}")


def _mp4(source: Source) -> int | None:
    boxes = source.mp4_boxes
    seen: set[bytes] = set()
    for at, (start, _, kind) in enumerate(boxes):
        # Old QuickTime files have no `ftyp`, so there only a repeated box shows the next one.
        begins_file = kind == b"ftyp" or (b"ftyp" not in seen and kind in (b"moov", b"mdat"))
        if begins_file and {b"moov", b"mdat"} <= seen:
            if b"moof" in seen and _fragments_run_on(source, at):
                continue
            later = {each for _, _, each in boxes[at:]}
            if b"mdat" in later and (kind == b"ftyp" or b"moov" in later):
                return start
        seen.add(kind)
    return None


def _fragments_run_on(source: Source, at: int) -> bool:
    """Whether the box with this number only repeats a stream's header, as some downloaders do.

    FFmpeg passes over the header and reads on, which is right if the clock does not start again.
    """
    boxes = source.mp4_boxes
    first_header = _nearest(source, range(len(boxes)), b"moov")
    header = _nearest(source, range(at, len(boxes)), b"moov")
    before = _nearest(source, range(at, -1, -1), b"moof")
    after = _nearest(source, range(at, len(boxes)), b"moof")
    return header == first_header and _decode_ticks(before) < _decode_ticks(after)


def _nearest(source: Source, numbers: range, kind: bytes) -> bytes:
    """Return the first box of a kind among the boxes with these numbers, or nothing."""
    for number in numbers:
        start, end, found = source.mp4_boxes[number]
        if found == kind:
            return source.read_at(start, min(end, source.size_bytes) - start)
    return b""


def _decode_ticks(fragment: bytes) -> int:
    """Return when a fragment's first track begins, or 0 if it does not say."""
    _, _, box = fragment[:_FRAGMENT_HEAD_BYTES].partition(b"tfdt")
    width = 8 if box[:1] == b"\1" else 4
    return int.from_bytes(box[4 : 4 + width])


def _flv(source: Source) -> int | None:
    if flv_declared_bytes(source) == source.size_bytes:
        return None
    offset = flv_end_of_tags(source)
    return offset if source.read_at(offset, 4) == b"FLV\1" else None


def _asf(source: Source) -> int | None:
    offset = 0
    while len(header := source.read_at(offset, 24)) == 24:
        if offset and header.startswith(_ASF_HEADER):
            return offset
        size = int.from_bytes(header[16:], "little")
        if size < 24:
            break
        offset += size
    return None


def _wav(source: Source) -> int | None:
    head = source.read_at(0, 28)
    size_field = head[4:8]
    if head[12:16] == b"ds64":  # RF64, the form for files of over 4 GB
        size_field = head[20:28]
    end = 8 + int.from_bytes(size_field, "little")
    for offset in (end, end + 1):  # A file of odd length may be padded.
        header = source.read_at(offset, 12)
        if header.startswith((b"RIFF", b"RF64", b"BW64")) and header.endswith(b"WAVE"):
            return offset
    return None


def _aac(source: Source) -> int | None:
    """Find where the sample rate changes, as FFmpeg times every frame by the first one's."""
    rate_codes = set()
    # Damage is reported later, when the file is demuxed for its tracks.
    with source.open_container() as container, suppress(av.FFmpegError):
        for packet in container.demux():
            header = bytes(packet)[:3]
            if len(header) == 3 and header[0] == 0xFF:
                rate_codes.add(header[2] >> 2 & 15)
            if len(rate_codes) > 1:
                return packet.pos
    return None


def _second_signature(signature: bytes, source: Source) -> int | None:
    """Search for how every file of a format begins, given as a regular expression.

    This serves formats that state no length, or may not. Their files are read to the end anyway.
    Each signature fixes about 60 bits or more, so that media does not hold one by chance.
    """
    pattern = re.compile(signature, re.DOTALL)
    offsets: set[int] = set()  # The blocks overlap, so one signature may be found twice.
    for start in range(0, source.size_bytes, _SEARCHED_BYTES):
        block = source.read_at(start, _SEARCHED_BYTES + _MAX_SIGNATURE_BYTES)
        offsets.update(start + found.start() for found in pattern.finditer(block))
        if len(offsets) > 1:
            return sorted(offsets)[1]
    return None


_FINDERS: dict[str, tuple[str, Callable[[Source], int | None]]] = {
    "mov": ("MP4", _mp4),
    "flv": ("FLV", _flv),
    "asf": ("ASF", _asf),
    "wav": ("WAV", _wav),
    "aac": ("AAC", _aac),
    "flac": ("FLAC", partial(_second_signature, rb"fLaC[\0\x80]\0\0\x22")),
    "aiff": ("AIFF", partial(_second_signature, rb"FORM.{4}AIF[FC]")),
    "caf": ("CAF", partial(_second_signature, rb"caff\0\x01\0\0desc")),
    "w64": ("Wave64", partial(_second_signature, re.escape(_W64_HEADER))),
    "au": ("AU", partial(_second_signature, rb"\.snd\0\0.{6}\0\0\0")),
    "tta": ("TTA", partial(_second_signature, rb"TTA1[\x01\x02]\0.\0[\x08\x10\x18]\0")),
    "voc": ("VOC", partial(_second_signature, rb"Creative Voice File\x1a")),
    "apng": ("APNG", partial(_second_signature, rb"\x89PNG\r\n\x1a\n")),
}
