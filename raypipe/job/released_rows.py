"""Appending to outputs of format versions 1 to 3, which record only each row's key and path.

Those releases numbered links that differ only in their query: `get`, `get-2` and so on. Such a key
says where the row stood, and not which video it is. The same goes for a Parquet file's videos that
have no names.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from raypipe.errors import ConfigError, warn
from raypipe.errors.redaction import HASH_DIGITS, public_path
from raypipe.manifest import Manifest
from raypipe.manifest.identity import hash_in_0_2
from raypipe.manifest.keys import default_key
from raypipe.manifest.table import ID_NAMES, find_column
from raypipe.shards.layout import ShardLayout
from raypipe.shards.origins import Origins
from raypipe.shards.output import Output
from raypipe.storage import locations
from raypipe.storage.cells import Cell
from raypipe.storage.places import VideoPath

_LINK_HASH = re.compile(rf"_[0-9a-f]{{{HASH_DIGITS}}}$")
_SUFFIX_OF_A_REPEAT = re.compile(r"(-[0-9a-f]{8})?(-\d+)?")


def with_their_keys(manifest: Manifest, known: Mapping[str, str]) -> Manifest:
    """Give each link that the output holds the key that it has there. `known` has paths by key."""
    if manifest.keys_of_0_2 is None:
        return manifest
    keys = list(manifest.columns["key"])
    paths = list(map(public_path, manifest.columns["path"]))
    unclaimed = defaultdict(list)
    for key, path in known.items():
        unclaimed[path].append(key)
    unsettled = []
    for number, path in enumerate(paths):
        own_keys = (manifest.keys_of_0_2[number], keys[number])
        if found := [key for key in own_keys if key in unclaimed[path]]:
            keys[number] = found[0]
            unclaimed[path].remove(found[0])
        else:
            unsettled.append(number)
    for number in unsettled:
        stem = _LINK_HASH.sub("", keys[number])
        candidates = unclaimed[paths[number]]
        for key in candidates:
            if key.startswith(stem) and _SUFFIX_OF_A_REPEAT.fullmatch(key[len(stem) :]):
                keys[number] = key
                candidates.remove(key)
                break
    return Manifest(manifest.columns | {"key": keys})


def check_known_rows(
    output: Output, manifest: Manifest, paths_by_part: Sequence[Mapping[str, str]]
) -> None:
    """Refuse rows that their keys cannot vouch for, and warn of those that have other paths."""
    paths = dict(zip(manifest.columns["key"], manifest.columns["path"], strict=True))
    moved = []
    for part, stored in zip(output.layout.parts, paths_by_part, strict=True):
        finished = [shard for shard in part.shards if shard in output.finished]
        if all(Origins.read(output.folder, shard) for shard in finished):
            continue  # This release has written them, and compares their rows itself.
        if _was_named_by_id(manifest, stored):
            raise ConfigError(
                f"an earlier release misread this list: it filled {output.folder} with the videos "
                "that `id` names, and not the video's id. Use another folder, or --overwrite"
            )
        finished_ns = max(map(output.finished_at_ns, finished))
        own = {key: paths[key] for key in stored if key in paths}
        own_moved = [(key, stored[key]) for key in own if public_path(own[key]) != stored[key]]
        moved += own_moved
        if not own_moved and _has_other_columns(output, part, manifest, list(own)):
            raise ConfigError(
                f"some rows that an earlier release stored in {output.folder} have other values in "
                "their columns; use another folder, or append a manifest of only the new rows"
            )
        for file in {_file_that_numbers(key, path) for key, path in own.items()}:
            if file and not locations.scheme_of(file) and os.stat(file).st_mtime_ns > finished_ns:
                raise ConfigError(
                    f"{file} has changed since an earlier release stored its videos in "
                    f"{output.folder}, by their row numbers; append a file of only the new videos"
                )
    if moved:
        key, path = moved[0]
        warn(
            f"{len(moved):,} rows are left out, as the output has their keys with other paths: "
            f"{key} was {path} and is now {paths[key]}. If they are other videos, give them a `key`"
        )


def _was_named_by_id(manifest: Manifest, stored: Mapping[str, str]) -> bool:
    """Whether the stored rows are the manifest's first, with their files named after `id`."""
    ids = manifest.columns.get(find_column(manifest.columns, ("id",)) or "", [])
    if not ids or find_column(manifest.columns, ID_NAMES) is None:
        return False
    stored_stems = {PurePosixPath(path).stem for path in stored.values()}
    first_ids = [str(each) for each in ids[: len(stored)]]
    first_stems = [PurePosixPath(path).stem for path in manifest.columns["path"][: len(stored)]]
    return stored_stems == set(first_ids) and first_stems != first_ids


def rows_with_hash(part: ShardLayout, rows: Manifest) -> Manifest | None:
    """Return the rows in the form that has the part's hash, if they are exactly its rows.

    A first run on rows from Python hashes even the columns that are None in every row.
    """
    for form in (rows.without_empty_columns(), rows):
        if hash_in_0_2(form) == part.manifest_sha256:
            return form
    return None


def _has_other_columns(
    output: Output, part: ShardLayout, manifest: Manifest, keys: Sequence[str]
) -> bool:
    """The part's one hash tells this only if all its rows are here, and in their order."""
    numbers = {key: number for number, key in enumerate(manifest.columns["key"])}
    # A list of keys that was made from the shards has the rows without samples out of order.
    unordered = {
        row["key"]
        for receipt in output.finished.values()
        for row in [*receipt.failures, *(receipt.dropped or ())]
    }
    in_order = [numbers[key] for key in keys if key not in unordered]
    if len(keys) != part.manifest_rows or in_order != sorted(in_order):
        return False
    if manifest.keys_of_0_2 or manifest.as_released:  # 0.1.0 hashed links with their secrets.
        return False
    return rows_with_hash(part, manifest.take(sorted(numbers[key] for key in keys))) is None


def _file_that_numbers(key: str, path: str) -> str:
    """Return the Parquet file of a video whose key is made of its row's number, or else ""."""
    if not (isinstance(path, VideoPath) and isinstance(path.place, Cell)):
        return ""
    is_numbered = path.name.endswith(f"_{path.place.row}.video")
    return path.place.file if is_numbered and key.startswith(default_key(path.name)) else ""
