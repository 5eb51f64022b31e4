"""Tells an archive's kind from its contents."""

import re
import tarfile
import zlib
from contextlib import suppress
from typing import Literal

from raypipe.storage import locations
from raypipe.storage.random_access import RandomAccessFile

Kind = Literal["tar", "tar.gz", "zip"]
GZIP_MAGIC, ZIP_MAGIC = b"\x1f\x8b\x08", b"PK\3\4"
_SPLIT_ZIP_MAGIC = b"PK\7\x08"
_HEAD_BYTES = 2048
_OTHER_KINDS = {
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "7z": rb"7z\xbc\xaf\x27\x1c",
    "rar": rb"Rar!\x1a\x07",
}
SPLIT_ZIP = "it is one part of a split zip; join the parts first, with `zip -s 0` or `cat`"


class ArchiveRefusedError(Exception):
    """A whole archive is of a kind that cannot be read."""


def kind_by_name(location: str) -> Kind | None:
    bare = locations.split_options(location)[0].lower()
    if bare.endswith((".tar.gz", ".tgz")):
        return "tar.gz"
    return "tar" if bare.endswith(".tar") else "zip" if bare.endswith(".zip") else None


def kind_of(file: RandomAccessFile) -> Kind | None:
    """Return an archive's kind, or None for any other file.

    The name decides only where the beginning is no archive's, as that may just be damaged.
    """
    head = file.read_at(0, _HEAD_BYTES)
    if _is_tar_header(head):
        return "tar"
    if head.startswith(_SPLIT_ZIP_MAGIC):
        raise ArchiveRefusedError(SPLIT_ZIP)
    if head.startswith(ZIP_MAGIC):
        return "zip"
    for name, magic in _OTHER_KINDS.items():
        if re.match(magic, head):
            raise ArchiveRefusedError(f"it is packed with {name}; use tar, tar.gz or zip")
    by_name = kind_by_name(file.location)
    if head.startswith(GZIP_MAGIC):
        with suppress(zlib.error):
            if _is_tar_header(zlib.decompressobj(31).decompress(head, tarfile.BLOCKSIZE)):
                return "tar.gz"
        return by_name and "tar.gz"
    return by_name


def looks_like_archive(head: bytes) -> bool:
    return head.startswith((GZIP_MAGIC, ZIP_MAGIC)) or _is_tar_header(head)


def _is_tar_header(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True
