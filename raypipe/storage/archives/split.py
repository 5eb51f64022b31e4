"""Finds the files into which `split` has cut an archive.

Users call those files its parts. Here they are pieces, as `gzip_scan.py` has parts of its own.
Names only tell where to look. The contents decide whether a file goes on where another has stopped.
"""

import posixpath
import re
import string
import tarfile
from collections.abc import Sequence
from typing import NamedTuple

from raypipe import limits
from raypipe.storage import lfs, locations, remote
from raypipe.storage.archives import kinds
from raypipe.storage.archives.kinds import ArchiveRefusedError, Kind
from raypipe.storage.joined import Piece
from raypipe.storage.random_access import RandomAccessFile

_ZIP_TAIL_BYTES = 22 + 0xFFFF  # The record that ends a zip may have a comment of this length.


class Pieces(NamedTuple):
    found: tuple[Piece, ...]
    shortfall: str = ""
    """Which piece to blame if the archive turns out to be incomplete, in words."""


def find_pieces(first: RandomAccessFile, kind: Kind) -> Pieces:
    """Return the file in which an archive begins, and those in which it goes on."""
    found = [Piece.of(first)]
    if not kinds.is_named_like_a_part(first.location):
        return Pieces(tuple(found))
    while len(found) < limits.MAX_ARCHIVE_PARTS:
        names = _next_locations(found[-1].location)
        file = next(filter(None, map(_open_if_there, names)), None)
        if file is None:
            return Pieces(tuple(found), _short_piece(found) or _blame(names[0], "is missing"))
        with file:
            head = file.read_at(0, kinds.HEAD_BYTES)
        if lfs.is_lfs_pointer(head):
            return Pieces(tuple(found), _blame(file.location, "is only a Git LFS pointer"))
        if kinds.kind_by_head(head) and not _is_cut_at_a_header(found[-1], file.size_bytes, kind):
            return Pieces(tuple(found), _short_piece(found))
        found.append(Piece.of(file))
    raise ArchiveRefusedError(f"it is over the limit of {limits.MAX_ARCHIVE_PARTS:,} parts")


def series_of(location: str) -> str:
    """Return what the locations of all of an archive's pieces have in common."""
    bare = locations.split_options(location)[0]
    return re.sub(r"(\d+|[a-z]{2}|(?<=[._-])[a-z])(\.part)?$", "", bare)


def _next_locations(location: str) -> list[str]:
    """Count on as `split` does. It goes from 89 to 9000, unless it was told the suffix's length."""
    bare, options = locations.split_options(location)
    name = bare.removesuffix(".part")
    ending = bare[len(name) :] + options
    if name[-1] in string.digits:
        stem = name.rstrip(string.digits)
        following = stem + str(int(name[len(stem) :]) + 1).zfill(len(name) - len(stem))
    else:
        stem = name.rstrip("z")
        following = stem[:-1] + chr(ord(stem[-1]) + 1) + "a" * (len(name) - len(stem))
    if re.search(r"(90+|za+)$", following):
        return [following + ending, following + 2 * following[-1] + ending]
    return [following + ending]


def _open_if_there(location: str) -> RandomAccessFile | None:
    """Stores that may not be listed deny access to an absent file, so that counts as absent."""
    try:
        return None if remote.is_absent_or_denied(location) else RandomAccessFile(location)
    except FileNotFoundError:  # It is a folder.
        return None


def _is_cut_at_a_header(earlier: Piece, next_bytes: int, kind: Kind) -> bool:
    """Whether the next file looks like an archive only as the cut fell between two members."""
    if kind == "tar.gz" or next_bytes > earlier.size_bytes:
        return False
    with RandomAccessFile(earlier.location) as file:
        tail_bytes = _ZIP_TAIL_BYTES if kind == "zip" else 2 * tarfile.BLOCKSIZE
        tail = file.read_at(max(0, file.size_bytes - tail_bytes), tail_bytes)
    if kind == "zip":
        return kinds.ZIP_END_MAGIC not in tail
    return any(tail) and earlier.size_bytes % tarfile.BLOCKSIZE == 0


def _short_piece(pieces: Sequence[Piece]) -> str:
    """All pieces but the last have one size. That of `split -n` may vary by a byte."""
    usual_bytes = max(each.size_bytes for each in pieces[:-1] or pieces)
    for piece in pieces:
        if piece.size_bytes < usual_bytes - 1:
            return _blame(piece.location, "may be incomplete")
    return ""


def _blame(location: str, fault: str) -> str:
    return f"its part {posixpath.basename(locations.split_options(location)[0])} {fault}"
