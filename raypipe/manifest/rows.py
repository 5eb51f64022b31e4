"""Gives a table's columns their roles, and every row its full path and its key."""

import functools
import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from raypipe.config import ManifestOptions
from raypipe.config.base import some_of, suggestion
from raypipe.errors.redaction import cell_without_secrets, may_hold_secrets, public_path
from raypipe.manifest import spans
from raypipe.manifest import table as names
from raypipe.manifest.columns import Manifest
from raypipe.manifest.datasets.entries import has_youtube_ids
from raypipe.manifest.datasets.shaping import span_columns
from raypipe.manifest.doubts import refuse_unclear_span, refuse_whole_uploads
from raypipe.manifest.keys import (
    HASHED_LINKS,
    LINKS_OF_0_2,
    LinkRule,
    key_text,
    make_unique,
    safe_keys,
)
from raypipe.manifest.naming import FileNames, Pattern, file_names_for
from raypipe.manifest.roots import Root, choose_root, locate_from
from raypipe.manifest.table import (
    AUDIO_PATH,
    LOCATED,
    ManifestProblem,
    Needs,
    Table,
    find_column,
    folded,
    is_upload_page,
    looks_like_media,
)
from raypipe.sample import COMPUTED_COLUMNS, as_file_path, is_empty_cell, rename_reserved
from raypipe.storage import locations
from raypipe.storage.archives.members import Member
from raypipe.storage.places import VideoPath, path_of_bytes

_RESERVED = {"key", "path", "label", "start", "end", AUDIO_PATH, *COMPUTED_COLUMNS}
_PROBED_ROWS = 50
_CHAINED = re.compile(r"(?:zip|tar)://(.+?)::(.+)")


def manifest_from_table(
    table: Table, root: Root, options: ManifestOptions, needs: Needs
) -> Manifest:
    given_root = root

    def some_names(root: Root) -> list[str]:
        naming = file_names_for(table, root, options, needs)
        roles = _roles(table, options, naming and naming.pattern, needs)
        return _file_names(table.sample(_PROBED_ROWS), root, naming, roles)

    if not table:
        raise ManifestProblem("it has no rows")
    naming = None
    if LOCATED not in table.columns:
        root = choose_root(root, options.prefer, some_names)
        naming = file_names_for(table, root, options, needs)
    pattern = naming.pattern if naming else None
    roles = _roles(table, options, pattern, needs)
    is_span_stated = bool(options.columns.keys() & set(spans.TIME_ROLES)) or "spans" in roles
    is_span_open = not is_span_stated and span_columns(table, set()) is None
    # A dataset of YouTube ids has cut files as a rule, but its user may have the whole uploads.
    may_be_uploads = not is_span_stated and bool(table.dataset and has_youtube_ids(table.dataset))
    if is_span_open or may_be_uploads:
        _warn_of_unused_times(table.without(needs.spec_columns), pattern, roles)
    if "spans" in roles:
        table = spans.one_row_per_span(table, roles)

    typed = [] if LOCATED in table.columns else _file_names(table, root, naming, roles)
    paths = table.columns.get(LOCATED) or root.locate(typed)
    columns: dict[str, list[Any]] = {"path": paths}
    if options.label_from_folder:
        columns["label"] = list(map(folder_name, paths))
    elif "label" in roles:
        columns["label"] = table.columns[roles["label"]]
    columns |= spans.read_spans(table, roles)
    if is_span_open:
        refuse_unclear_span(table, roles, columns, needs)
    if pattern and (is_span_open or may_be_uploads):
        refuse_whole_uploads(table, roles, paths, pattern.columns.values())
    reserved = _RESERVED if needs.separate_audio else _RESERVED - {AUDIO_PATH}
    renamed = rename_reserved(table.columns, reserved.difference(roles.values()))
    columns |= {name: column for name, column in renamed.items() if name not in roles.values()}
    file_columns = {name: name for name in needs.file_columns if name in table.columns}
    if AUDIO_PATH in roles:
        file_columns[AUDIO_PATH] = roles[AUDIO_PATH]
    locate = functools.partial(locate_from, given_root, options.prefer)
    for name, source in file_columns.items():
        is_path = source == roles.get("path")
        columns[name] = paths if is_path else locate_column(table, source, root.base, locate)
    given = table.columns[roles["key"]] if "key" in roles else None
    # A dataset has several rows for one clip, whose keys should not depend on their order.
    telling = ("label", "caption") if table.dataset else ()
    manifest = _with_keys(columns, given, root.base, _escaped_names(typed, root.base), telling)
    new_cells = {id(table.columns[name]) for name in table.new_columns & table.columns.keys()}
    new_columns = (name for name, cells in manifest.columns.items() if id(cells) in new_cells)
    return replace(manifest, new_columns=frozenset(new_columns))


def locate_names(names: list[Any], root: Root, prefer: str | None) -> list[str]:
    """Return the full paths of files whose names are as a list has them."""
    return locate_from(root, prefer, [_typed_name(root.base, name) for name in names])


def locate_column(
    table: Table, name: str, base: str, locate: Callable[[list[str]], list[str]]
) -> list[str | None]:
    """Return the full paths of a column that names further files. An empty cell gives None."""

    def typed_name(cell: Any) -> str | None:
        if isinstance(cell, bytes | bytearray | memoryview):
            return path_of_bytes(cell)
        return None if is_empty_cell(cell) else _typed_name(base, cell)

    typed = table.convert(name, typed_name)
    paths = iter(locate([each for each in typed if each]))
    return [each and as_file_path(next(paths)) for each in typed]


def folder_name(path: str) -> str | None:
    """Return the name of the folder that a video is in. In an archive it may be in none."""
    bare = locations.split_options(public_path(path))[0]
    if isinstance(path, VideoPath):
        bare = path.place.entry.name if isinstance(path.place, Member) else path.name
    return posixpath.basename(posixpath.dirname(public_path(bare))) or None


def _file_names(
    table: Table, root: Root, naming: FileNames | None, roles: dict[str, str]
) -> list[str]:
    if naming:
        return naming.names(table, root)
    cells = table.columns[roles["path"]]
    if _are_plain_names(cells):
        return cells
    return table.convert(roles["path"], functools.partial(_typed_name, root.base))


def _escaped_names(typed: list[str], base: str) -> dict[int, str]:
    """Return, by row, the names under a web root whose `#` or `?` has been escaped."""
    escaped = {}
    for at, name in enumerate(typed if locations.is_web(base) else ()):
        is_relative = not (locations.scheme_of(name) or name.startswith("/"))
        file = locations.split_query(name)[0]
        if is_relative and ("#" in file or "?" in file):
            escaped[at] = file
    return escaped


def _with_keys(
    columns: dict[str, list[Any]],
    given: list[Any] | None,
    base: str,
    escaped: dict[int, str],
    telling: tuple[str, ...],
) -> Manifest:
    """`telling` names the further columns by which rows of one file and span are told apart."""
    paths = columns["path"]
    links = [at for at, path in enumerate(paths) if "://" in path and may_hold_secrets(path)]

    def keys_by(rule: LinkRule) -> list[str]:
        public = list(paths)
        link_hashes = [""] * len(paths)
        for at in links:
            public[at], link_hashes[at] = rule.split(paths[at])
        relative = _relative(public, rule.split(base)[0])
        for at, name in escaped.items():  # It gives the key that it would give in a local folder.
            relative[at] = name
        public_given = given and list(map(rule.own_key, given, paths))
        return _keys(columns, public_given, relative, link_hashes, rule, telling)

    keys = keys_by(HASHED_LINKS)
    keys_of_0_2 = keys_by(LINKS_OF_0_2) if links else None
    as_released = {}
    if escaped or cell_without_secrets(given) is not given or "@" in "".join(paths):
        old = _as_released(columns, given, base, escaped)
        now = {"path": paths, "key": keys_of_0_2 or keys}
        as_released = {name: cells for name, cells in old.items() if cells != now[name]}
    if given and any(old not in (None, "", new) for old, new in zip(given, keys, strict=True)):
        columns = rename_reserved(columns | {"key": given}, ["key"])
    filled = {name: each for name, each in columns.items() if any(c is not None for c in each)}
    return Manifest({"key": keys, **filled}, as_released, keys_of_0_2=keys_of_0_2)


def _as_released(
    columns: dict[str, list[Any]], given: list[Any] | None, base: str, escaped: dict[int, str]
) -> dict[str, list[Any]]:
    """Return the paths and keys of raypipe 0.1.0, which escaped nothing and kept passwords."""
    paths = list(columns["path"])
    for at in escaped:
        paths[at] = paths[at].replace("%23", "#").replace("%3F", "?")
    keys = _keys(columns, given, _relative(paths, base), [""] * len(paths), LINKS_OF_0_2)
    return {"path": paths, "key": keys}


def _keys(
    columns: dict[str, list[Any]],
    given: list[Any] | None,
    relative: list[str],
    link_hashes: list[str],
    rule: LinkRule,
    telling: tuple[str, ...] = (),
) -> list[str]:
    """Return each row's key. `relative` has each row's path from the root."""
    paths = columns["path"]
    absent = [None] * len(paths)
    starts = columns.get("start", absent)
    ends = columns.get("end", absent)
    chosen = given or absent
    file_names = list(relative)
    name_hashes = list(link_hashes)
    for at, path in enumerate(paths):
        if isinstance(path, VideoPath):
            file_names[at], name_hashes[at] = rule.split(path.name)
    texts = list(map(key_text, file_names, starts, ends, name_hashes))
    for at, key in enumerate(given or ()):
        if key not in (None, ""):
            texts[at] = str(key)
    keys = safe_keys(texts)

    def identity(at: int) -> str:
        further = "".join(f" {columns[name][at]}" for name in telling if name in columns)
        return f"{chosen[at]} {relative[at]}{link_hashes[at]} {starts[at]} {ends[at]}{further}"

    make_unique(keys, identity)
    return keys


def _relative(paths: list[str], base: str) -> list[str]:
    prefix = locations.split_options(base)[0].rstrip("/") + "/"
    bare = (path if path[0] == "/" else locations.split_options(path)[0] for path in paths)
    return [path.removeprefix(prefix) for path in bare]


def _roles(
    table: Table, options: ManifestOptions, pattern: Pattern | None, needs: Needs
) -> dict[str, str]:
    """Return which column is the path, audio file, key, label, start, end and list of spans."""
    free = table.without(set(needs.spec_columns) - _RESERVED)
    find = functools.partial(find_column, free.columns)
    roles = {
        "path": pattern.whole_column if pattern else path_column(free, needs),
        "label": find(names.LABEL_NAMES),
    }
    if not table.describes_files:
        roles["key"] = find(("key",))
        if span_columns(table, set()) is None:
            roles["spans"] = spans.spans_column(free)
        roles[AUDIO_PATH] = needs.audio_column(free.columns)
        roles |= _edges(free, pattern)
    for role in options.columns:  # A role that is asked for replaces the others that give its edge.
        if role in spans.TIME_ROLES:
            roles.pop("start" if role.startswith("start") else "end", None)
    for role, name in options.columns.items():
        if role == "path" and LOCATED in table.columns:
            continue
        roles[role] = name and (
            name if name in table.columns else find_column(table.columns, (folded(name),))
        )
        if name and not roles[role]:
            raise ManifestProblem(f"it has no column {name!r}; {suggestion(name, table.columns)}")
    if not (pattern or roles["path"]):
        raise ManifestProblem(
            f"none of its columns ({some_of(table.columns)}) names a video; "
            "name one `path`, or set read.dataset, read.columns.path or read.pattern"
        )
    if roles.get(AUDIO_PATH) == roles["path"]:  # The row is then a file of sound.
        roles[AUDIO_PATH] = None
    if options.label_from_folder:
        del roles["label"]
    return {role: name for role, name in roles.items() if name}


def _edges(table: Table, pattern: Pattern | None) -> dict[str, str | None]:
    """Return the start and end columns that are used unless `read.columns` names others."""
    named_by = {column for column in pattern.columns.values() if column} if pattern else set()
    stated = span_columns(table, named_by)
    if stated is not None:
        return stated
    # In a list of YouTube ids the times refer to the upload, and the file is cut from it.
    has_ids = find_column(table.columns, names.YOUTUBE_ID_NAMES) is not None
    edges = spans.plain_edges(table.columns, has_ids)
    return {} if pattern and (has_ids or edges["start"] in named_by) else edges


def _warn_of_unused_times(table: Table, pattern: Pattern | None, roles: dict[str, str]) -> None:
    named_by = set(pattern.columns.values()) if pattern else set()
    is_cut_already = find_column(table.columns, names.START_NAMES) in named_by
    # Such are the rows that `read_manifest` makes of VGGSound's list, given back as a table.
    if {"key", "path"} <= table.columns.keys() and find_column(
        table.columns, names.YOUTUBE_ID_NAMES
    ):
        is_cut_already = True
    if not is_cut_already:
        spans.warn_of_unused_times(table, roles)


def path_column(table: Table, needs: Needs) -> str | None:
    """Return the column of the rows' own videos. One of further files is the last resort."""
    if LOCATED in table.columns:
        return LOCATED
    further = [name for name in needs.file_columns if name in table.columns]
    audio = needs.audio_column(table.columns)
    if audio and not needs.audio_files:
        further.append(audio)
    own = [name for name in table.columns if name not in further]
    heads = {name: table.columns[name][:_PROBED_ROWS] for name in own}
    with_media = [name for name, cells in heads.items() if any(map(looks_like_media, cells))]
    if further:  # Beside real files, a link to a page only says where they came from.
        with_media = [name for name in with_media if not any(map(is_upload_page, heads[name]))]
    return (
        find_column(table.columns, ("path",))
        or find_column(with_media, names.PATH_NAMES)
        or (with_media[0] if len(with_media) == 1 else None)
        or (further[0] if further and not with_media else None)
        or find_column(own, names.PATH_NAMES)
    )


def _are_plain_names(cells: list[Any]) -> bool:
    """Whether `_typed_name` would return each of them as it is. This is many times as quick."""
    if set(map(type, cells)) != {str} or not all(map(str.strip, cells)):
        return False
    joined = "".join(cells)
    return not any(mark in joined for mark in ("\n", "\\", "::", "#NAME?"))


def _typed_name(base: str, name: Any) -> str:
    if not isinstance(name, str) or not name.strip() or "\n" in name:
        is_empty = name in (None, "")
        raise ValueError("it names no video" if is_empty else f"{name!r:.80} is not a path")
    if name == "#NAME?":
        raise ValueError("a spreadsheet has turned a name that begins with a dash into #NAME?")
    if chained := _CHAINED.fullmatch(name):  # Hugging Face's datasets puts the member first.
        return f"{chained[2]}{locations.INSIDE}{chained[1]}"
    if "\\" in name and not os.path.exists(locations.join(base, name)):  # typed on Windows
        return name.replace("\\", "/")
    return name
