"""Lists a zip's members, from its directory, or from their own headers if that is lost."""

import bz2
import functools
import io
import re
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from raypipe import heartbeat, limits
from raypipe.errors import StorageError
from raypipe.storage import checksums, remote
from raypipe.storage.archives.entries import LINK, Contents, Entry, Problem, ReportProgress
from raypipe.storage.archives.kinds import (
    SPANNED_ZIP,
    ZIP_END_MAGIC,
    ZIP_MAGIC,
    ArchiveRefusedError,
)
from raypipe.storage.joined import JoinedFile
from raypipe.storage.random_access import SeekableFile

_LOCAL_HEADER = struct.Struct("<4s2xHH4xIIIHH")
_ENCRYPTED, _SIZES_FOLLOW, _UTF8_NAME = 1, 1 << 3, 1 << 11
_DESCRIPTOR, _DIRECTORY = b"PK\7\x08", b"PK\1\2"
_ZIP64_FIELD, _UNICODE_NAME_FIELD = 1, 0x7075
_WRAP_BYTES = 1 << 32
_SEE_ZIP64 = 0xFFFFFFFF
_READ_BYTES = 8 << 20
_DAMAGED_WITHIN: Problem = ("unreadable", "the archive is damaged within it")
_DECOMPRESSORS: dict[int, Callable[[], Any]] = {
    zipfile.ZIP_DEFLATED: lambda: zlib.decompressobj(-zlib.MAX_WBITS),
    zipfile.ZIP_BZIP2: bz2.BZ2Decompressor,
}


def scan_zip(file: JoinedFile, report: ReportProgress, shortfall: str) -> Contents:
    """List a zip's files. `shortfall` names the part of a split zip that may be at fault."""
    _refuse_last_part(file)
    contents = Contents()
    try:
        entries = list(_from_directory(file))
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        if shortfall:
            raise ArchiveRefusedError(f"it is a split zip, and {shortfall}") from None
        _add_from_headers(file, contents, report)
    else:
        for entry in entries:
            report(entry.offset)
            contents.add(entry, lambda each: read_member(file, each))
    for at, entry in enumerate(contents.entries):
        if not (entry.method or entry.problem) and entry.size_bytes > remote.WHOLE_FILE_BYTES:
            compute = functools.partial(_block_checksums, file, entry, report)
            block_crc32s = file.once(f"checksums at {entry.offset}", compute).decode()
            problem = None if block_crc32s else _DAMAGED_WITHIN
            contents.entries[at] = entry._replace(block_crc32s=block_crc32s, problem=problem)
    return contents


def _block_checksums(file: SeekableFile, entry: Entry, report: ReportProgress) -> bytes:
    """Read a large stored member once. A zip has no checksum by which a part can be checked.

    Returns nothing if the member is damaged.
    """
    start = data_offset(file, entry)
    whole_crc32 = 0
    block_crc32s = []
    if start is not None:
        end = start + entry.size_bytes
        for at in range(start, end, _READ_BYTES):
            report(at)
            piece = file.read_at(at, min(_READ_BYTES, end - at))
            whole_crc32 = zlib.crc32(piece, whole_crc32)
            block_crc32s.append(checksums.block_crc32s([piece]))
    if start is None or whole_crc32 != entry.checksum:
        return b""
    return "".join(block_crc32s).encode()


def data_offset(file: SeekableFile, entry: Entry) -> int | None:
    """Return where a member's data begins, or None if its header is damaged."""
    header = file.read_at(entry.offset, _LOCAL_HEADER.size)
    if len(header) < _LOCAL_HEADER.size or not header.startswith(ZIP_MAGIC):
        return None
    start: int = entry.offset + len(header) + sum(_LOCAL_HEADER.unpack(header)[-2:])
    return start if start + entry.packed_bytes <= file.size_bytes else None


def read_member(file: SeekableFile, entry: Entry) -> bytes:
    """Return a member's contents, or nothing if they do not match their checksum."""
    if (start := data_offset(file, entry)) is None:
        return b""
    decompressor = _DECOMPRESSORS[entry.method]() if entry.method else None
    data, end = io.BytesIO(), start + entry.packed_bytes
    for at in range(start, end, _READ_BYTES):
        heartbeat.beat()
        piece = file.read_at(at, min(_READ_BYTES, end - at))
        try:
            # The limit matters, as a header may understate what its data expands to.
            room = entry.size_bytes + 1 - data.tell()
            data.write(decompressor.decompress(piece, room) if decompressor else piece)
        except (zlib.error, OSError, EOFError):
            return b""
        if data.tell() > entry.size_bytes:
            return b""
    return data.getvalue() if zlib.crc32(data.getvalue()) == entry.checksum else b""


def _refuse_last_part(file: SeekableFile) -> None:
    tail = file.read_at(max(0, file.size_bytes - 22), 22)
    if tail.startswith(ZIP_END_MAGIC) and tail[4:6] not in (
        b"\0\0",
        b"\xff\xff",
    ):  # the disk's number
        raise ArchiveRefusedError(SPANNED_ZIP)


def _from_directory(file: SeekableFile) -> Iterator[Entry]:
    try:
        archive = zipfile.ZipFile(file)
    except zipfile.BadZipFile as error:
        # zipfile takes any OSError for a bad zip, and a failing server says nothing about that.
        if isinstance(error.__context__, StorageError):
            raise error.__context__ from None
        raise
    _unwrap_offsets(archive)
    for each in archive.infolist():
        # `filename` depends on Python's version, as 3.12 takes it from the field of Unicode names.
        stored = each.orig_filename.encode("utf-8" if each.flag_bits & _UTF8_NAME else "cp437")
        name = _decode_name(stored, each.extra)
        if name.endswith("/"):
            continue
        sizes = each.file_size, each.compress_size
        entry = _entry(
            name, each.header_offset, each.flag_bits, each.compress_type, each.CRC, *sizes
        )
        yield entry._replace(problem=LINK) if stat.S_ISLNK(each.external_attr >> 16) else entry


def _unwrap_offsets(archive: zipfile.ZipFile) -> None:
    """Older macOS writes no zip64 past 4 GB, and lets the offsets start again from 0.

    zipfile then takes the missing multiple of 4 GB for a program in front of the first member.
    """
    members = archive.infolist()
    first_offset = min((each.header_offset for each in members), default=0)
    if not first_offset or first_offset % _WRAP_BYTES:
        return
    offset = 0
    for each in members:
        offset += (each.header_offset - offset) % _WRAP_BYTES
        each.header_offset = offset
    if archive.start_dir - offset >= _WRAP_BYTES:
        cause = "it has a member of over 4 GB without zip64, as older macOS writes"
        raise ArchiveRefusedError(f"{cause}; unpack it with `ditto -x -k`, or pack it again")


def _decode_name(stored: bytes, extra: bytes) -> str:
    """The format's own encoding is code page 437, but macOS and Linux write UTF-8 unannounced."""
    field = _extra_field(extra, _UNICODE_NAME_FIELD)
    # The field has the checksum of the name that it stands for, as a member may have been renamed.
    prefix = struct.pack("<BI", 1, zlib.crc32(stored))
    unicode_name = field[len(prefix) :] if field.startswith(prefix) else b""
    try:
        name = (unicode_name or stored).decode("utf-8")
    except UnicodeDecodeError:
        name = stored.decode("cp437")
    return name.partition("\0")[0]


def _entry(
    name: str, offset: int, flags: int, method: int, crc: int, size: int, packed: int
) -> Entry:
    if flags & _ENCRYPTED:
        raise ArchiveRefusedError("it is encrypted; unpack it, or pack it again with no password")
    return Entry(name, offset, size, crc, packed, method, problem=_problem(method, size, packed))


def _problem(method: int, size_bytes: int, packed_bytes: int) -> Problem | None:
    remedy = "pack it again with `zip -0` or `tar`"
    if method == zipfile.ZIP_STORED:
        return None if size_bytes == packed_bytes else ("unreadable", "its header is damaged")
    if method not in _DECOMPRESSORS:
        return "unsupported", f"it is compressed by zip's method {method}; {remedy}"
    if cause := limits.why_too_expanded(size_bytes, packed_bytes):
        return "too-large", f"it {cause}"
    if size_bytes > limits.MAX_INFLATED_MEMBER_BYTES:
        limit = f"the limit of {limits.MAX_INFLATED_MEMBER_BYTES:,} bytes"
        return "too-large", f"it is compressed, and unpacks to over {limit}; {remedy}"
    return None


def _add_from_headers(file: SeekableFile, contents: Contents, report: ReportProgress) -> None:
    """Walk from member to member, as the directory is at the end and so is the first thing lost."""
    offset = 0
    while (header := file.read_at(offset, _LOCAL_HEADER.size)).startswith(ZIP_MAGIC):
        if len(header) < _LOCAL_HEADER.size:
            break
        report(offset)
        _, flags, method, crc, packed, size, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(header)
        rest = file.read_at(offset + len(header), name_bytes + extra_bytes)
        start = offset + len(header) + name_bytes + extra_bytes
        zip64 = _zip64_sizes(rest[name_bytes:])
        if zip64 and packed == _SEE_ZIP64:
            size, packed = zip64
        end = start + packed
        if flags & _SIZES_FOLLOW:
            crc, packed, size, end = _read_descriptor(file, start, is_zip64=zip64 is not None)
        if start > file.size_bytes:
            break
        name = _decode_name(rest[:name_bytes], rest[name_bytes:])
        entry = _entry(name, offset, flags, method, crc, size, packed)
        if end > file.size_bytes:
            entry = entry._replace(problem=("truncated", "the archive stops in the middle of it"))
        if not entry.name.endswith("/"):
            contents.add(entry, lambda each: read_member(file, each))
        offset = end
    if len(header) < _LOCAL_HEADER.size and not header.startswith(_DIRECTORY):
        contents.add_loss("truncated", "stops early,")
    elif not header.startswith(_DIRECTORY):
        contents.add_loss("unreadable", "is damaged")


def _zip64_sizes(extra: bytes) -> tuple[int, ...] | None:
    field = _extra_field(extra, _ZIP64_FIELD)
    return struct.unpack_from("<QQ", field) if len(field) >= 16 else None


def _extra_field(extra: bytes, wanted: int) -> bytes:
    """Return the data of one of a header's extra fields, or nothing if it has no such field."""
    while len(extra) >= 4:
        kind, length = struct.unpack_from("<HH", extra)
        if kind == wanted:
            return extra[4 : 4 + length]
        extra = extra[4 + length :]
    return b""


def _read_descriptor(file: SeekableFile, start: int, is_zip64: bool) -> tuple[int, ...]:
    """Return the checksum, both sizes and the end of a member that states them after its data."""
    layout = struct.Struct("<4sIQQ" if is_zip64 else "<4sIII")
    step = 1 << 18
    for at in range(start, file.size_bytes, step):
        data = file.read_at(at, step + layout.size)
        for found in re.finditer(re.escape(_DESCRIPTOR), data[: len(data) - layout.size + 4]):
            _, crc, packed, size = layout.unpack_from(data, found.start())
            if start + packed == at + found.start():
                return crc, packed, size, start + packed + layout.size
    return 0, 0, 0, file.size_bytes + 1
