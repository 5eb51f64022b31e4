"""Hands each kind of manifest to the code that reads that kind."""

import functools
import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from raypipe.config import DatasetEntry, ManifestOptions
from raypipe.errors import ConfigError, warn
from raypipe.manifest import python_rows, where
from raypipe.manifest.archives import read_archives
from raypipe.manifest.class_files import read_class_file
from raypipe.manifest.classes import ClassList
from raypipe.manifest.collector import collector_paused
from raypipe.manifest.columns import Manifest
from raypipe.manifest.datasets import lists, videofolder
from raypipe.manifest.datasets.entries import ENTRIES, entry_for, refuse_if_it_needs_a_name
from raypipe.manifest.datasets.shaping import shape
from raypipe.manifest.embedded import locate_bytes
from raypipe.manifest.formats import read_table
from raypipe.manifest.inputs import (
    IN_PYTHON,
    is_dataset,
    is_named_like_a_dataset,
    job_of_pack,
    naming_problems,
    read_whole,
)
from raypipe.manifest.listing import (
    MANIFEST_EXTENSIONS,
    Listing,
    is_wanted,
    keep_media,
    list_files,
)
from raypipe.manifest.roots import FolderRoot, Root, locate_from, open_root
from raypipe.manifest.rows import manifest_from_table
from raypipe.manifest.table import (
    AUDIO_PATH,
    LOCATED,
    ManifestProblem,
    Needs,
    Table,
    media_extensions,
)
from raypipe.storage import locations, remote
from raypipe.storage.archives.index import IndexFiles, default_index_dir
from raypipe.storage.archives.indexer import Indexer
from raypipe.storage.archives.kinds import is_named_like_an_archive, kind_by_name
from raypipe.storage.lookup import split_inside
from raypipe.storage.output_names import JOB_FILE
from raypipe.storage.places import VideoPath

ManifestLike = str | os.PathLike[str] | Iterable[Any]
"""A path, a URL or a glob; or a list of paths or rows, a DataFrame or an Arrow table."""
_OTHER_FILES = "to take such files, list them in a manifest, or give a glob such as 'DIR/**/*.EXT'"
_PROBED_ROWS = 32


class ManifestReader:
    """Reads any kind of manifest. `read_manifest` explains the first three arguments.

    Args:
        file_columns: The columns that name further files of a row. Like `audio_path`, they get
            full paths.
        spans_in_frames: Whether the clip's settings say that spans are in frames.
        spec_columns: Other columns that the clip's settings read by name. They take no role.
        separate_audio: Whether `audio_path` names files, or is a column like any other.
        indexer: Makes and keeps the indexes of archives.
        may_list_root: Whether a root on object storage may be searched for archives.

    Attributes:
        files_read: The lists and tables that it has opened. The indexer knows the archives.
    """

    def __init__(
        self,
        root: str | os.PathLike[str] | None,
        options: ManifestOptions,
        audio_files: bool = False,
        *,
        file_columns: Iterable[str] = (),
        spans_in_frames: bool = False,
        spec_columns: Iterable[str] = (),
        separate_audio: bool = True,
        indexer: Indexer | None = None,
        may_list_root: bool = True,
    ) -> None:
        self._root = None if root is None else locations.absolute(os.fspath(root))
        self._entry = entry_for(options.dataset) if options.dataset else None
        if self._entry and self._entry.prefer and not options.prefer:
            options = options.model_copy(update={"prefer": self._entry.prefer})
        self._options = options
        self._needs = Needs(
            audio_files, tuple(file_columns), spans_in_frames, tuple(spec_columns), separate_audio
        )
        self._may_list_root = may_list_root
        self._indexer = indexer or Indexer(options.index_dir or default_index_dir())
        self.files_read: set[str] = set()

    @collector_paused()
    def read(self, manifest: ManifestLike, *, may_be_empty: bool = False) -> Manifest:
        """Return the rows, with full paths and with keys that are unique and safe in a shard.

        This is the only way from an input to rows, so all entry points agree on them.

        Args:
            manifest: Anything that `read_manifest` takes.
            may_be_empty: Whether an empty list is a manifest with no rows, and not an error.
        """
        if isinstance(manifest, str | os.PathLike):
            name = os.fspath(manifest)
            with naming_problems(name):
                rows = self._read_location(locations.absolute(name))
        else:
            name = IN_PYTHON
            with naming_problems(name):
                rows = self._read_python(manifest)
        if not rows and not may_be_empty:
            raise ConfigError("the manifest has no rows")
        if self._options.classes is None:
            return rows
        labels = rows.columns.get("label") or [None] * len(rows)
        classes = self.read_classes(labels)
        assert classes is not None
        with naming_problems(name):
            numbered = classes.columns(rows.columns["key"], labels)
        return replace(rows, columns=rows.columns | numbered)

    def read_classes(self, labels: Sequence[Any]) -> ClassList | None:
        """Return what `read.classes` lists. `labels` are those that it is to number."""
        given = self._options.classes
        if given is None:
            return None
        if isinstance(given, str):
            with naming_problems(f"read.classes {given}"):
                self.files_read.add(locations.absolute(given))
                return read_class_file(read_whole(locations.absolute(given)), labels)
        with naming_problems("read.classes"):
            return ClassList(given)

    def _open_root(self, default: str, may_hold_archives: bool = False) -> Root:
        if self._root is None:
            return FolderRoot(default, self._indexer, may_hold_archives)
        return open_root(self._root, self._indexer, self._options.prefer, self._may_list_root)

    def _finish(self, table: Table, root: Root) -> Manifest:
        """Turn a table into the rows that `read.where` keeps."""
        table, later = where.narrow_table(table, self._options)
        if LOCATED not in table.columns:
            table = locate_bytes(table, root, self._options, self._needs)
        rows = manifest_from_table(table, root, self._options, self._needs)
        return where.narrow(rows, later, is_narrowed=later != self._options.where)

    def _shaped(self, table: Table, list_name: str = "") -> Table:
        return shape(table, self._entry, list_name) if self._entry else table

    def _read_python(self, given: Any) -> Manifest:
        found = python_rows.table_or_items(given, self._options, self._needs)
        if isinstance(found, Table):
            rows = self._finish(self._shaped(found), self._open_root(os.getcwd()))
            return python_rows.as_if_listed(rows)
        if found and all(map(is_named_like_a_dataset, found)):
            names = [os.fspath(each) for each in found if isinstance(each, str | os.PathLike)]
            files = locations.join_all(self._root or os.getcwd(), names)
            return python_rows.as_if_listed(self._read_datasets(files, os.getcwd()))
        self._check_not_datasets(found)
        audio_columns = [AUDIO_PATH] if self._needs.separate_audio else []
        rows = python_rows.manifest_from_list(
            found,
            self._locate,
            file_columns=(*audio_columns, *self._needs.file_columns),
            label_from_folder=self._options.label_from_folder,
            has_root=self._root is not None,
        )
        return where.narrow(rows, self._options.where)

    def _check_not_datasets(self, items: list[Any]) -> None:
        """Each of these would be a row that fails."""
        for item in items[:_PROBED_ROWS]:
            if not isinstance(item, str | os.PathLike):
                return
            path = locations.join(self._root or os.getcwd(), os.fspath(item))
            is_list = locations.extension_of(path) in set(MANIFEST_EXTENSIONS) - {"gz", "parquet"}
            if not (is_list or os.path.isdir(path)):
                return
        if items:
            raise ConfigError(
                f"{os.fspath(items[0])} is a dataset, and a list in Python is one of videos; "
                "to join datasets, write raypipe.mix({'first': FIRST, 'second': SECOND})"
            )

    def _locate(self, paths: list[str]) -> list[str]:
        """Return the full paths of a Python list's videos."""
        return locate_from(self._open_root(os.getcwd()), self._options.prefer, paths)

    def _read_location(self, location: str) -> Manifest:
        base, extension = locations.parent(location), locations.extension_of(location)
        if split_inside(location):
            return self._one_row_each(FolderRoot(base, self._indexer).locate([location]), base)
        if listing := list_files(location):
            return self._read_listing(listing)
        is_media = extension in media_extensions(audio_files=True)
        # A remote file is taken at its name, where looking inside would cost further requests.
        is_named = is_media or extension in set(MANIFEST_EXTENSIONS) - {"gz", "parquet"}
        if not (is_named and locations.scheme_of(location)) and is_dataset(location, self._indexer):
            return self._read_datasets([location], base)
        if is_media:
            if not remote.exists(location):
                raise FileNotFoundError(location)
            return self._one_row_each([location], base)
        root = self._open_root(base, self._may_search(location))
        table = self._read_list(location, root)
        if self._entry is ENTRIES["videofolder"]:
            table = videofolder.with_paths(table, "", self._needs.file_columns)
        return self._finish(table, root)

    def _may_search(self, location: str) -> bool:
        """Whether to look for archives beside a list, if no root is given."""
        if not locations.scheme_of(location):
            return os.path.isfile(location) or os.path.isdir(location)
        return self._entry is not None and locations.has_folders(location)

    def _read_list(self, location: str, root: Root) -> Table:
        """Read a text file, or one of a named dataset's lists."""
        name = lists.list_name(locations.split_options(location)[0])
        if self._entry and locations.extension_of(location) == "parquet":
            return self._shaped(self._parquet_table([location], root), name)
        self.files_read.add(location)
        own_format = functools.partial(self._read_own_format, name)
        return self._shaped(
            read_table(read_whole(location), location, self._options, own_format), name
        )

    def _read_own_format(self, list_name: str, text: str) -> Table | None:
        if self._entry:
            return lists.read_own_format(self._entry, text)
        options = self._options
        is_described = (
            options.columns or options.pattern or options.names or options.label_from_folder
        )
        if not is_described and options.layout == "auto":
            refuse_if_it_needs_a_name(list_name, text)
        return None

    def _read_lists_of_dataset(self, listing: Listing, entry: DatasetEntry) -> Manifest:
        """Read a named dataset's folder, or a glob of its lists."""
        names = [name for name in listing.names if is_wanted(name, MANIFEST_EXTENSIONS)]
        if not listing.is_glob:
            names = lists.lists_among(names, entry)
        root = self._open_root(listing.base, self._may_search(listing.base))
        is_videofolder = entry is ENTRIES["videofolder"]
        extensions = media_extensions(self._needs.audio_files)
        if is_videofolder and not names:
            videos = keep_media(listing.names, extensions, _OTHER_FILES)
            return self._finish(videofolder.table_of_videos(videos), root)
        if is_videofolder:
            videos = [name for name in listing.names if is_wanted(name, extensions)]
            videofolder.warn_of_undescribed(videos, names)
        else:
            lists.check_one_of_each(names, entry, listing.is_glob)
        tables = []
        for name in names:
            try:
                table = self._read_list(locations.join(listing.base, name), root)
                if is_videofolder:
                    table = videofolder.with_paths(table, name, self._needs.file_columns)
            except ManifestProblem as problem:
                raise ManifestProblem(f"{name}: {problem}") from None
            tables.append(table)
        table = Table.of_one_dataset(tables)
        return self._finish(videofolder.with_splits(table) if is_videofolder else table, root)

    def _read_listing(self, listing: Listing) -> Manifest:
        if job := job_of_pack(listing):
            from raypipe.manifest.pack_index import read_pack  # This loads pyarrow.

            names = [name for name in listing.names if name == JOB_FILE or "shard-" in name]
            self.files_read.update(locations.join_all(listing.base, names))
            rows = read_pack(listing, job)
            self._check_packed_files(rows, listing.base)
            return where.narrow(rows, self._options.where)
        if self._entry:
            return self._read_lists_of_dataset(listing, self._entry)
        extensions = media_extensions(self._needs.audio_files)
        if not listing.paths(extensions):
            candidates = listing.possible_archives()
            # Looking into each of a million other files would take long, and find nothing.
            named = filter(is_named_like_an_archive, candidates)
            is_worth_a_look = any(map(kind_by_name, candidates)) or self._indexer.find(
                list(dict.fromkeys([*candidates[:1], *itertools.islice(named, _PROBED_ROWS)]))
            )
            if archives := is_worth_a_look and self._indexer.find(candidates):
                return self._read_archives(archives, listing.base)
            if files := listing.paths({"parquet"}):
                return self._read_parquet(files, listing.base)
        extensions = {listing.extension} if listing.extension else extensions
        names = keep_media(listing.names, extensions, _OTHER_FILES)
        return self._one_row_each(locations.join_all(listing.base, names), listing.base)

    def _check_packed_files(self, rows: Manifest, pack: str) -> None:
        """Which of a row's files a pack holds was settled when it was made."""
        wants_own_sound = self._options.columns.get(AUDIO_PATH, AUDIO_PATH) is None
        if wants_own_sound and AUDIO_PATH in rows.columns:
            cause = f"the pack holds the sound of its rows' {AUDIO_PATH}, and not their videos' own"
            raise ManifestProblem(f"{cause}; pack again with read.columns.{AUDIO_PATH}: null")
        for column in self._needs.file_columns:
            first = next(filter(None, rows.columns.get(column, ())), None)
            if first and not isinstance(first, VideoPath):
                warn(
                    f"the pack {pack} lacks the files that the column {column!r} names, so they "
                    "are sought outside it; pack with the job file that names the views"
                )

    def _one_row_each(self, paths: list[str], base: str) -> Manifest:
        table = Table({LOCATED: paths}, range(len(paths)))
        options = ManifestOptions(label_from_folder=self._options.label_from_folder)
        rows = manifest_from_table(table, FolderRoot(base, self._indexer), options, Needs())
        return where.narrow(rows, self._options.where)

    def _read_datasets(self, files: list[str], base: str) -> Manifest:
        """Read files that are either all archives or all Parquet."""
        if not (archives := self._indexer.find(files)):
            return self._read_parquet(files, base)
        if set(files) - {file for each in archives for file in each.archive.files}:
            raise ManifestProblem("it mixes archives with other files")
        return self._read_archives(archives, base)

    def _read_archives(self, archives: list[IndexFiles], base: str) -> Manifest:
        if self._entry:
            raise ManifestProblem(
                "it is an archive; with read.dataset, give the dataset's list or folder as the "
                "manifest, and its archives as the root"
            )
        table = read_archives(
            self._indexer.load(archives), media_extensions(self._needs.audio_files)
        )
        return self._finish(table, FolderRoot(base, self._indexer))

    def _read_parquet(self, files: list[str], base: str) -> Manifest:
        root = self._open_root(base, self._may_search(files[0]))
        name = lists.list_name(files[0]) if len(files) == 1 else ""
        return self._finish(self._shaped(self._parquet_table(files, root), name), root)

    def _parquet_table(self, files: list[str], root: Root) -> Table:
        from raypipe.manifest.parquet import read_parquet_files  # This loads pyarrow.

        self.files_read.update(files)
        return read_parquet_files(files, root, self._options, self._needs)
