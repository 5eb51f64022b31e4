"""CRC-32 checksums, as shards, packs and the indexes of archives hold them."""

import json
import os
import re
import zlib
from collections.abc import Iterable
from typing import Any, Protocol

BLOCK_BYTES = 1 << 18
"""A video has a checksum for each block of this size, so that a part can be checked by itself."""
DIGITS = 8
UNSET = "0" * DIGITS
_JSON_START = b'{"crc32": "'
_TAR_COMMENT = re.compile(r"raypipe crc32=((?:[0-9a-f]{8})*)")


class DamagedError(Exception):
    """Stored bytes are not those that were written. The caller knows which file to name."""


class Seekable(Protocol):
    def seek(self, offset: int, whence: int = ..., /) -> int: ...
    def read(self, count: int = ..., /) -> bytes: ...


def read_at(file: Seekable, start: int, count: int) -> bytes:
    file.seek(start)
    return file.read(count)


def size_of(file: Seekable) -> int:
    return file.seek(0, os.SEEK_END)


def crc32(*pieces: bytes | memoryview) -> str:
    """Return the checksum of the pieces, one after the other, as hexadecimal digits."""
    value = 0
    for piece in pieces:
        value = zlib.crc32(piece, value)
    return f"{value:08x}"


def crc32_around(data: bytes, own_offset: int) -> str:
    """Return the checksum of data that holds this very checksum, which is left out."""
    view = memoryview(data)
    return crc32(view[:own_offset], view[own_offset + DIGITS :])


def block_crc32s(pieces: Iterable[bytes]) -> str:
    """Return the checksums of all blocks, joined. Every piece but the last is of whole blocks."""
    checksums = []
    for piece in pieces:
        for start in range(0, len(piece), BLOCK_BYTES):
            checksums.append(crc32(memoryview(piece)[start : start + BLOCK_BYTES]))
    return "".join(checksums)


def blocks_match(checksums: str, start: int, count: int, data: bytes) -> bool:
    """Whether `data` is the `count` bytes from `start`, which begins a block."""
    found = block_crc32s([data])
    return len(data) == count and checksums.startswith(found, start // BLOCK_BYTES * DIGITS)


def to_checked_json(fields: dict[str, Any]) -> bytes:
    """Return an object whose first field, `crc32`, is the checksum of all the rest of the file."""
    data = json.dumps({"crc32": UNSET} | fields).encode() + b"\n"
    return data.replace(UNSET.encode(), crc32_around(data, len(_JSON_START)).encode(), 1)


def from_checked_json(data: bytes) -> dict[str, Any]:
    """Undo `to_checked_json`, or raise `DamagedError`."""
    if not data.startswith(_JSON_START + crc32_around(data, len(_JSON_START)).encode()):
        raise DamagedError("it does not match its checksum")
    fields: dict[str, Any] = json.loads(data)
    del fields["crc32"]
    return fields


def to_tar_comment(checksums: str) -> str:
    """Return a member's `comment` for its pax header, which every tar program passes over."""
    return f"raypipe crc32={checksums}"


def from_tar_comment(comment: str) -> str:
    """Return the checksums of a member of a pack, or "" for any other."""
    found = _TAR_COMMENT.fullmatch(comment)
    return found[1] if found else ""
