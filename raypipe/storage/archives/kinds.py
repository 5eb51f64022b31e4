"""Tells an archive's kind from its contents, and which names an archive may have."""

import posixpath
import re
import tarfile
import zlib
from contextlib import suppress
from typing import Literal

from raypipe.storage import lfs, locations
from raypipe.storage.random_access import RandomAccessFile

Kind = Literal["tar", "tar.gz", "zip"]
GZIP_MAGIC, ZIP_MAGIC = b"\x1f\x8b\x08", b"PK\3\4"
ZIP_END_MAGIC = b"PK\5\6"
_SPANNED_ZIP_MAGIC = b"PK\7\x08"
HEAD_BYTES = 2048
_OTHER_KINDS = {
    "bzip2": rb"BZh[1-9]1AY&SY",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "7z": rb"7z\xbc\xaf\x27\x1c",
    "rar": rb"Rar!\x1a\x07",
}
SPANNED_ZIP = "it is one part of a split zip that `zip -s` has made; join those with `zip -s 0`"
_AFTER_EXTENSION = r"\.(tar|gz|tgz|zip)[._-]?(part[._-]?)?"
_SURELY_A_PART = re.compile(rf"({_AFTER_EXTENSION}(\d+|a+[a-z])|part[._-]?a+[a-z])(\.part)?$")
_MAYBE_A_PART = re.compile(
    rf"""(
        ({_AFTER_EXTENSION} | part[._-]?) (\d+ | a*[a-z][a-z])  # x.tar.gz.ba, set_partaa
        | part[._-][a-z]                                        # x.part_a
        | [._-] (\d+ | a+[a-z])                                 # videos-v2-00, videos_ab
        | ^[a-z][\w-]* (\d | aa) | ^x[a-z][a-z]                 # x00, videosaa, xab
    )(\.part)?$""",
    re.VERBOSE,
)


class ArchiveRefusedError(Exception):
    """A whole archive is of a kind that cannot be read."""


def kind_by_name(location: str) -> Kind | None:
    bare = locations.split_options(location)[0].lower()
    if bare.endswith((".tar.gz", ".tgz")):
        return "tar.gz"
    return "tar" if bare.endswith(".tar") else "zip" if bare.endswith(".zip") else None


def is_named_like_a_part(location: str) -> bool:
    """Whether the name ends as those that `split` gives do. Many other names end so too."""
    return not kind_by_name(location) and bool(_MAYBE_A_PART.search(_name_of(location)))


def is_surely_a_part(location: str) -> bool:
    """Whether the name, such as `x.zip.002` or `x_partab`, is that of nothing but a part."""
    return bool(_SURELY_A_PART.search(_name_of(location)))


def is_named_like_an_archive(location: str) -> bool:
    """Whether the name is that of a whole archive, or of one part of a split one.

    This only tells that it is worth a look: `videos-00` may also be a folder, or any other file.
    """
    return bool(kind_by_name(location)) or is_named_like_a_part(location)


def _name_of(location: str) -> str:
    return posixpath.basename(locations.split_options(location)[0])


def kind_of(file: RandomAccessFile) -> Kind | None:
    """Return an archive's kind, or None for any other file.

    The name decides only where the beginning is no archive's, as that may just be damaged.
    """
    head = file.read_at(0, HEAD_BYTES)
    if kind := kind_by_head(head):
        return kind
    if head.startswith(_SPANNED_ZIP_MAGIC):
        raise ArchiveRefusedError(SPANNED_ZIP)
    for name, magic in _OTHER_KINDS.items():
        if re.match(magic, head):
            raise ArchiveRefusedError(f"it is packed with {name}; use tar, tar.gz or zip")
    if lfs.is_lfs_pointer(head) and is_named_like_a_part(file.location):
        return "tar"  # Any kind will do, as its index only names it as a pointer.
    by_name = kind_by_name(file.location)
    return "tar.gz" if by_name and head.startswith(GZIP_MAGIC) else by_name


def kind_by_head(head: bytes) -> Kind | None:
    """Return the kind of archive that begins with these bytes, of which `HEAD_BYTES` are enough."""
    if _is_tar_header(head):
        return "tar"
    if head.startswith(ZIP_MAGIC):
        return "zip"
    if head.startswith(GZIP_MAGIC):
        with suppress(zlib.error):
            if _is_tar_header(zlib.decompressobj(31).decompress(head, tarfile.BLOCKSIZE)):
                return "tar.gz"
    return None


def looks_like_archive(head: bytes) -> bool:
    return head.startswith((GZIP_MAGIC, ZIP_MAGIC)) or _is_tar_header(head)


def _is_tar_header(head: bytes) -> bool:
    try:
        tarfile.TarInfo.frombuf(head[: tarfile.BLOCKSIZE], "utf-8", "surrogateescape")
    except tarfile.HeaderError:
        return False
    return True
