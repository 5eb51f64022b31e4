"""An archive's index, which is made once and kept in a folder."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO, NamedTuple, Self

from raypipe.errors import ConfigError
from raypipe.errors.redaction import public_path
from raypipe.storage import joined, lfs, locations
from raypipe.storage.archives.entries import Contents, Entry, ReportProgress
from raypipe.storage.archives.gzip_scan import Part, parts_of, scan_gzip_tar
from raypipe.storage.archives.journal import Journal, JournalledFile
from raypipe.storage.archives.kinds import HEAD_BYTES, ArchiveRefusedError, kind_of
from raypipe.storage.archives.members import Archive, Member
from raypipe.storage.archives.split import find_pieces
from raypipe.storage.archives.tar_scan import BLOCK_BYTES, scan_plain_tar
from raypipe.storage.archives.zip_scan import scan_zip
from raypipe.storage.folder import Folder, LocalFolder, open_folder
from raypipe.storage.joined import JoinedFile
from raypipe.storage.places import Place, Unavailable, VideoPath
from raypipe.storage.random_access import Listed, RandomAccessFile

_FORMAT = 4  # This is part of an index's name, so an index in another format is simply made again.


class UnreadableArchiveError(ConfigError):
    def __init__(self, location: str, cause: str) -> None:
        super().__init__(location, cause)  # pickling rebuilds the error from these
        self.location = location

    def __str__(self) -> str:
        return ": ".join(self.args)


class ArchiveIndex(NamedTuple):
    archive: Archive
    contents: Contents
    parts: list[Part]

    def paths(self) -> Iterator[VideoPath]:
        """Yield the path of each entry, in order."""
        for entry in self.contents.entries:
            text = f"{self.archive.location}{locations.INSIDE}{entry.name}"
            yield VideoPath.of(text, self._place_of(entry), entry.name)

    def _place_of(self, entry: Entry) -> Place:
        if entry.problem:
            return Unavailable(*entry.problem, self.archive.location)
        if self.archive.kind != "tar.gz":
            return Member(self.archive, entry)
        parts = parts_of(self.parts, entry.offset, BLOCK_BYTES + entry.size_bytes)
        return Member(self.archive, entry, parts)


class IndexFiles(NamedTuple):
    """Where the index of one archive, as it is now, belongs."""

    archive: Archive
    folder: Folder
    name: str
    shortfall: str = ""
    """If the archive is named as a split one is, which part to blame if it is incomplete."""

    @classmethod
    def of(cls, location: str, index_dir: str) -> Self | None:
        """Look at a file, and return None if no archive begins in it."""
        with RandomAccessFile(location) as file:
            try:
                kind = kind_of(file)
                if kind is None:
                    return None
                pieces, shortfall = find_pieces(file, kind)
            except ArchiveRefusedError as refusal:
                raise UnreadableArchiveError(location, str(refusal)) from None
        size_bytes = sum(each.size_bytes for each in pieces)
        version = joined.version_of(pieces)
        # A web server's query may name the file, while pyarrow's options never do.
        named = location if locations.is_web(location) else locations.split_options(location)[0]
        identity = [_FORMAT, public_path(named), size_bytes, version]
        name = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]
        folder = open_folder(index_dir)
        windows = locations.join(folder.location, f"{name}.windows") if kind == "tar.gz" else ""
        archive = Archive(location, kind, size_bytes, Listed(version), windows)
        if len(pieces) > 1:
            archive = archive._replace(pieces=pieces)
        return cls(archive, folder, name, shortfall)

    def is_current(self) -> bool:
        """Whether there is an index, and a version that says that it is this archive's."""
        return bool(self.archive.listed.version) and self.is_kept()

    def is_kept(self) -> bool:
        try:
            for needed in filter(None, [f"{self.name}.index", self.archive.windows]):
                RandomAccessFile(locations.join(self.folder.location, needed)).close()
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def build(self, report: ReportProgress = lambda position: None) -> None:
        """Scan the archive, and store its index."""
        self._create_folder()
        with self._open_for_scan() as file:
            self._build_from(file, report)

    @contextmanager
    def _open_for_scan(self) -> Iterator[JoinedFile]:
        """Keep a remote archive's progress, if a version tells that it is still the same one.

        A tar.gz has to be inflated from its beginning, so it has no progress to keep.
        """
        archive = self.archive
        is_remote = locations.local_path(archive.location) is None
        if not (is_remote and archive.listed.version) or archive.kind == "tar.gz":
            yield archive.open()
            return
        journal = Journal(self.folder, self.name)
        is_built = False
        try:
            yield JournalledFile(archive.all_pieces, journal)
            is_built = True
        finally:
            with suppress(OSError):  # This must not hide why the scan has stopped.
                if is_built:
                    journal.remove()
                else:
                    journal.save()

    def _build_from(self, file: JoinedFile, report: ReportProgress) -> None:
        try:
            with self.folder.drafting() as windows:
                contents, parts = self._scan(file, windows, report)
                if self.archive.windows:
                    self.folder.publish(windows, f"{self.name}.windows")
        except ArchiveRefusedError as refusal:
            raise UnreadableArchiveError(self.archive.location, str(refusal)) from None
        stored = [contents.entries, list(contents.sidecars.items()), contents.losses, parts]
        self.folder.write(f"{self.name}.index", zlib.compress(json.dumps(stored).encode(), 1))

    def _scan(
        self, file: JoinedFile, windows: IO[bytes], report: ReportProgress
    ) -> tuple[Contents, list[Part]]:
        parts: list[Part] = []
        if file.size_bytes < HEAD_BYTES and lfs.is_lfs_pointer(file.read_at(0, HEAD_BYTES)):
            return Contents(losses=[("unreadable", lfs.POINTER_CAUSE)]), parts
        if self.archive.kind == "tar.gz":
            contents, parts = scan_gzip_tar(file, windows, report)
        elif self.archive.kind == "zip":
            contents = scan_zip(file, report, self.shortfall)
        else:
            contents = scan_plain_tar(file, report)
        if self.shortfall:
            contents.explain_damage(self.shortfall)
        return contents, parts

    def _create_folder(self) -> None:
        if not isinstance(self.folder, LocalFolder):
            return
        try:
            os.makedirs(self.folder.location, exist_ok=True)
            with self.folder.drafting():
                pass
        except OSError as error:
            cause = f"cannot keep an archive's index in {self.folder}: {error.strerror}"
            raise ConfigError(f"{cause}; set read.index_dir") from None

    def load(self) -> ArchiveIndex:
        """Read the kept index. One that is damaged is made again."""
        try:
            data = zlib.decompress(self.folder.read(f"{self.name}.index"))
        except zlib.error:
            self.build()
            data = zlib.decompress(self.folder.read(f"{self.name}.index"))
        rows, sidecars, losses, parts = json.loads(data)
        entries = [Entry._make([*row[:-1], row[-1] and tuple(row[-1])]) for row in rows]
        contents = Contents(entries, dict(sidecars), losses)
        return ArchiveIndex(self.archive, contents, list(map(Part._make, parts)))


def default_index_dir() -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(cache, "raypipe", "index")
