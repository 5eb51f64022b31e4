"""Archives as manifests: each media member is a row, with the columns of its sidecar files."""

import json
import posixpath
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from raypipe.errors import warn
from raypipe.manifest.formats import is_too_deep
from raypipe.manifest.listing import is_hidden, is_wanted, keep_media
from raypipe.manifest.table import LABEL_NAMES, LOCATED, Table, find_column
from raypipe.storage import locations
from raypipe.storage.archives.entries import LINK, SIDECAR_EXTENSIONS, Problem
from raypipe.storage.archives.index import ArchiveIndex
from raypipe.storage.places import Unavailable, VideoPath


def read_archives(indexes: Iterable[ArchiveIndex], extensions: Collection[str]) -> Table:
    """List the media members in their order. Each damaged stretch becomes a row that fails."""
    names: list[str] = []

    def rows() -> Iterator[dict[str, Any]]:
        for index in indexes:
            files = (entry.name for entry in index.contents.entries if entry.problem != LINK)
            names.extend(name for name in files if not (is_hidden(name) or _is_sidecar(name)))
            yield from _rows_of(index, extensions)

    table = Table.from_records(enumerate(rows(), 1), unit="member", describes_files=True)
    if names or not table:
        keep_media(names, extensions, "to take such members, list them and set the root")
    return table


def _rows_of(index: ArchiveIndex, extensions: Collection[str]) -> Iterator[dict[str, Any]]:
    location, contents = index.archive.location, index.contents
    sidecars = {
        _lower_extension(contents.entries[at].name): text for at, text in contents.sidecars.items()
    }
    problems = {_lower_extension(e.name): e.problem for e in contents.entries if e.problem}
    if contents.losses:
        problems = _lost_sidecars(index, sidecars, extensions) | problems
    links, losses = [], list(contents.losses)
    for entry, path in zip(contents.entries, index.paths(), strict=True):
        if not is_wanted(entry.name, extensions):
            continue
        if entry.problem == LINK:
            links.append(entry.name)
            continue
        if entry.problem and losses and losses[-1][1].endswith(entry.name):
            losses.pop()  # This row's own failure reports it.
        columns, problem = _sidecar_columns(entry.name, sidecars, problems)
        if problem and not entry.problem:
            path = VideoPath.of(path, Unavailable(*problem, location), entry.name)
        yield columns | {LOCATED: path}
    name = posixpath.basename(locations.split_options(location)[0])
    for kind, cause in losses:
        lost = Unavailable(kind, f"{cause}, so members may be lost", location)
        yield {LOCATED: VideoPath.of(location, lost, name)}
    if links:
        warn(f"{location}: skipped {len(links):,} links like {links[0]!r}; links are not followed")


def _is_sidecar(name: str) -> bool:
    return name.rpartition(".")[2].lower() in SIDECAR_EXTENSIONS


def _lower_extension(name: str) -> str:
    stem, dot, extension = name.rpartition(".")
    return stem + dot + extension.lower()


def _stems(name: str) -> list[str]:
    """WebDataset ends a stem at the first dot, but a name such as `id_30.000.mp4` has one in it."""
    folder, slash, file = name.rpartition("/")
    return [folder + slash + stem for stem in (file.rpartition(".")[0], file.partition(".")[0])]


def _lost_sidecars(
    index: ArchiveIndex, sidecars: Collection[str], extensions: Collection[str]
) -> dict[str, Problem]:
    """In a damaged archive, a sidecar that most videos have is taken as lost where it is absent."""
    videos = [entry.name for entry in index.contents.entries if is_wanted(entry.name, extensions)]
    lost: dict[str, Problem] = {}
    for extension in SIDECAR_EXTENSIONS:
        names = ([f"{stem}.{extension}" for stem in _stems(video)] for video in videos)
        absent = [each[0] for each in names if not any(name in sidecars for name in each)]
        if len(absent) <= len(videos) / 2:
            lost |= dict.fromkeys(absent, ("unreadable", "it is lost, as the archive is damaged"))
    return lost


def _sidecar_columns(
    name: str, sidecars: dict[str, str], problems: dict[str, Problem]
) -> tuple[dict[str, Any], Problem | None]:
    """Return the columns that a member's JSON, .txt and .cls files give, or what prevents that."""
    columns: dict[str, Any] = {}
    for extension in SIDECAR_EXTENSIONS:
        candidates = (f"{stem}.{extension}" for stem in _stems(name))
        sidecar = next((each for each in candidates if each in sidecars or each in problems), "")
        if sidecar in problems:
            return columns, (problems[sidecar][0], f"{sidecar}: {problems[sidecar][1]}")
        if not sidecar:
            continue
        text = sidecars[sidecar].strip()
        if extension == "txt":
            columns["txt"] = text
        elif extension == "cls":
            is_number = text.isascii() and text.isdecimal() and len(text) < 19
            column = "cls" if find_column(columns, LABEL_NAMES) else "label"
            columns[column] = int(text) if is_number else text
        elif (found := _json_columns(text)) is None:
            return columns, ("unreadable", f"{sidecar} is not valid JSON, or is nested too deeply")
        else:
            columns |= found
    return columns, None


def _json_columns(text: str) -> dict[str, Any] | None:
    try:
        document = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if is_too_deep(document):
        return None
    return document if isinstance(document, dict) else {"json": document}
