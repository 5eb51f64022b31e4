"""Archives as manifests: each media member is a row, with the columns of its sidecar files."""

import posixpath
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from typing import Any

from raypipe.errors import warn
from raypipe.manifest.listing import is_hidden, is_wanted, keep_media
from raypipe.manifest.sidecars import Sidecars, is_sidecar
from raypipe.manifest.table import LABEL_NAMES, LOCATED, Table, find_column, folded
from raypipe.storage import locations
from raypipe.storage.archives.entries import LINK
from raypipe.storage.archives.index import ArchiveIndex
from raypipe.storage.places import Unavailable, VideoPath

_OF_A_FIELD = "\0"
"""Stands between the `info` of `k.info.json` and a column, until all the columns are known."""


def read_archives(indexes: Iterable[ArchiveIndex], extensions: Collection[str]) -> Table:
    """List the media members in their order. Each damaged stretch becomes a row that fails."""
    names: list[str] = []
    unclaimed: list[str] = []

    def rows() -> Iterator[dict[str, Any]]:
        for index in indexes:
            files = (entry.name for entry in index.contents.entries if entry.problem != LINK)
            names.extend(name for name in files if not (is_hidden(name) or is_sidecar(name)))
            yield from _rows_of(index, extensions, unclaimed)

    table = Table.from_records(enumerate(rows(), 1), unit="member", describes_files=True)
    if names or not table:
        keep_media(names, extensions, "to take such members, list them and set the root")
    if unclaimed:
        warn(
            f"{len(unclaimed):,} members like {unclaimed[0]!r} give no columns, as no video in "
            "their archive has their name"
        )
    return _with_fields_named(table)


def _rows_of(
    index: ArchiveIndex, extensions: Collection[str], unclaimed: list[str]
) -> Iterator[dict[str, Any]]:
    """Yield one archive's rows, and add the sidecars that belong to none to `unclaimed`."""
    location = index.archive.location
    entries = index.contents.entries
    wanted = [at for at, entry in enumerate(entries) if is_wanted(entry.name, extensions)]
    sidecars = Sidecars(index.contents, wanted)
    losses = list(index.contents.losses)
    if not losses:  # Otherwise, the failed row for the damage stands for their videos.
        unclaimed += sidecars.unclaimed
    paths = list(index.paths())
    links = []
    for at, described in zip(wanted, sidecars.describe(), strict=True):
        entry = entries[at]
        if entry.problem == LINK:
            links.append(entry.name)
            continue
        if entry.problem and losses and losses[-1][1].endswith(entry.name):
            losses.pop()  # This row's own failure reports it.
        path = paths[at]
        if described.problem and not entry.problem:
            path = VideoPath.of(path, Unavailable(*described.problem, location), entry.name)
        fields = {_OF_A_FIELD.join(name): cell for name, cell in described.fields.items()}
        yield described.columns | fields | {LOCATED: path}
    name = posixpath.basename(locations.split_options(location)[0])
    for kind, cause in losses:
        lost = Unavailable(kind, f"{cause}, so members may be lost", location)
        yield {LOCATED: VideoPath.of(location, lost, name)}
    if links:
        warn(f"{location}: skipped {len(links):,} links like {links[0]!r}; links are not followed")


def _with_fields_named(table: Table) -> Table:
    """Call a column of `k.info.json` by its own name, or `info_NAME` if that is taken."""
    of_fields = [name for name in table.columns if name != LOCATED and _OF_A_FIELD in name]
    columns = table.without(of_fields).columns
    has_label = find_column(columns, LABEL_NAMES) is not None
    new_columns = set()
    for marked in sorted(of_fields, key=lambda each: each.partition(_OF_A_FIELD)[0]):
        field, _, name = marked.partition(_OF_A_FIELD)
        is_taken = name in columns or (has_label and folded(name) in LABEL_NAMES)
        while is_taken:
            name = f"{field}_{name}"
            is_taken = name in columns
        columns[name] = table.columns[marked]
        new_columns.add(name)
    return replace(table, columns=columns, new_columns=frozenset(new_columns))
