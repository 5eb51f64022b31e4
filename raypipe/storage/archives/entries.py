"""What scanning an archive finds, whatever its kind."""

import posixpath
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from raypipe import limits
from raypipe.errors import FailureKind
from raypipe.storage.archives.kinds import ArchiveRefusedError
from raypipe.storage.checksums import blocks_match

Problem = tuple[FailureKind, str]
ReportProgress = Callable[[int], None]
"""Is told, again and again, how many of the archive's bytes have been passed."""
SIDECAR_EXTENSIONS = ("json", "txt", "cls")
LINK: Problem = ("unsupported", "it is a link, and links in archives are not followed")


def member_name(stored: str) -> str:
    """Return a name without a leading "./" or "/", and with "/" between its parts."""
    return posixpath.normpath(stored.replace("\\", "/")).lstrip("/")


class Entry(NamedTuple):
    """One file in an archive."""

    name: str
    offset: int
    """Where its header is: in the unpacked stream of a tar, or in the file of a zip."""
    size_bytes: int
    checksum: int
    """The CRC-32 of a tar member's header, or of a zip member's contents."""
    packed_bytes: int = 0
    method: int = 0
    """How a zip member is compressed, by the format's own number."""
    block_crc32s: str = ""
    """The checksums of its contents, if they are known. `storage/checksums.py` describes them."""
    problem: Problem | None = None


def _is_intact(entry: Entry, data: bytes) -> bool:
    if entry.block_crc32s:
        return blocks_match(entry.block_crc32s, 0, entry.size_bytes, data)
    return len(data) >= entry.size_bytes


@dataclass
class Contents:
    """An archive's entries, in their order."""

    entries: list[Entry] = field(default_factory=list)
    sidecars: dict[int, str] = field(default_factory=dict)
    """The text of each JSON, .txt and .cls entry, by its position, as a name may occur twice."""
    losses: list[Problem] = field(default_factory=list)
    """One for each damaged stretch, in which entries may have been lost."""
    _sidecar_bytes: int = 0

    def add(self, entry: Entry, read: Callable[[Entry], bytes]) -> None:
        """Append an entry. `read` is called at once if its contents are needed."""
        name = member_name(entry.name)
        entry = entry._replace(name=name)
        if name.rpartition(".")[2].lower() in SIDECAR_EXTENSIONS and not entry.problem:
            if entry.size_bytes > limits.MAX_SIDECAR_BYTES:
                cause = f"it is over the limit of {limits.MAX_SIDECAR_BYTES:,} bytes"
                entry = entry._replace(problem=("too-large", cause))
            elif not _is_intact(entry, data := read(entry)):
                entry = entry._replace(problem=("unreadable", "it is damaged"))
            else:
                self.sidecars[len(self.entries)] = data.decode("utf-8-sig", "surrogateescape")
                self._sidecar_bytes += len(data)
        self.entries.append(entry)
        if len(self.entries) > limits.MAX_MANIFEST_ROWS:
            raise ArchiveRefusedError(
                f"it is over the limit of {limits.MAX_MANIFEST_ROWS:,} members"
            )
        if self._sidecar_bytes > limits.MAX_MANIFEST_BYTES:
            limit = f"the limit of {limits.MAX_MANIFEST_BYTES:,} bytes"
            raise ArchiveRefusedError(f"its JSON and text members are over {limit}")

    def add_loss(self, kind: FailureKind, what: str) -> None:
        where = f"after {self.entries[-1].name}" if self.entries else "at its beginning"
        self.losses.append((kind, f"the archive {what} {where}"))

    def fail_last(self, problem: Problem) -> None:
        self.entries[-1] = self.entries[-1]._replace(problem=problem)

    def explain_damage(self, reason: str) -> None:
        """Put a reason in front of each loss, and of the problem of a member that is cut short."""
        self.losses = [(kind, f"{reason}: {cause}") for kind, cause in self.losses]
        problem = self.entries[-1].problem if self.entries else None
        if problem and self.losses and problem[0] in ("truncated", "unreadable"):
            self.fail_last((problem[0], f"{reason}: {problem[1]}"))
