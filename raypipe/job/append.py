"""`--append`: which of a manifest's rows an output holds already, and which are new.

An output has one part for its first run and one for each append. `_keys/` lists each part's rows,
so that a part which was cut short can be found again in a manifest that has grown since.
"""

import json
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from raypipe.config import Job
from raypipe.errors import ConfigError, warn
from raypipe.errors.redaction import without_secrets
from raypipe.manifest import Manifest
from raypipe.manifest.identity import hash_of
from raypipe.shards.layout import JOB_FILE, ShardLayout
from raypipe.shards.output import KEYS_FOLDER, PARALLEL_READS, Output
from raypipe.storage.folder import Folder

Paths = dict[str, str]
"""Each row's path, by its key."""

_CLASSES_FILE = f"{KEYS_FOLDER}/classes.json"
_HASH_SUFFIX = re.compile(r"-[0-9a-f]{8}$")
_CHUNK_SUFFIX = re.compile(r"_\d{5,}$")


class Match(NamedTuple):
    unfinished: list[tuple[ShardLayout, Manifest]]
    """Each part that has shards to write or failures to retry, with its rows."""
    new: Manifest
    """The rows that no part has."""


def match_rows(job: Job, output: Output, manifest: Manifest) -> Match:
    """Divide a manifest's rows among an output's parts. Call it while holding the folder's lock.

    Raises:
        ConfigError: An unfinished part's rows are not in the manifest, or there are new rows and
            the job does not append.
    """
    layout = output.layout
    if not (job.append or layout.appended):  # `existing_output` has compared the rows.
        return Match([(layout, manifest)], manifest.take([]))
    paths_by_part = [_paths_of(part, output, manifest) for part in layout.parts]
    known = {key: path for paths in paths_by_part for key, path in paths.items()}
    manifest = _with_earlier_keys(manifest, known)
    keys = manifest.columns["key"]

    unfinished = []
    for part, paths in zip(layout.parts, paths_by_part, strict=True):
        receipts = [output.finished.get(shard) for shard in part.shards]
        has_failures = any(receipt.failures for receipt in receipts if receipt)
        if all(receipts) and not (job.retry_failed and has_failures):
            continue
        own_numbers = [number for number, key in enumerate(keys) if key in paths]
        if rows := _rows_of(part, manifest, own_numbers):
            unfinished.append((part, rows))
        elif all(receipts):
            warn(f"the failures in {_describe(part)} are not retried, as its rows are not all here")
        else:
            raise _cannot_finish(part, output.folder)

    unknown = [at for at, key in enumerate(keys) if key not in known]
    new = _without_empty_columns(manifest.take(unknown))
    if new and not job.append:
        cause = f"{len(new):,} of the manifest's rows are not in {output.folder}"
        raise ConfigError(f"{cause}; use --append to add them")
    _warn_of_doubtful_keys(manifest, new, known)
    return Match(unfinished, new)


def add_part(output: Output, part: ShardLayout, rows: Manifest) -> Output:
    """Record a new part. The one write of `_job.json` commits it, so a kill leaves it whole."""
    layout = output.layout.with_part(part)
    _save_paths(output.folder, layout.parts[-1], _paths_in(rows))
    output.folder.write(JOB_FILE, layout.to_json())
    return Output(output.folder, layout)


def record_classes(folder: Folder, manifest: Manifest) -> None:
    """Record the number of each class in a manifest that was read with `read.classes`.

    A sorted list of classes shifts when it gains a name, and one number would then mean two things.

    Raises:
        ConfigError: An earlier run numbered the classes in another way.
    """
    try:
        earlier: dict[str, int] = json.loads(folder.read(_CLASSES_FILE))
    except FileNotFoundError:
        earlier = {}
    numbers: dict[str, int] = {}
    for name, label in zip(manifest.columns["label_name"], manifest.columns["label"], strict=True):
        if isinstance(name, list):  # The row has several labels.
            numbers.update(zip(name, label, strict=True))
        else:
            numbers[name] = label
    earlier_names = {number: name for name, number in earlier.items()}
    for name, number in numbers.items():
        if earlier.get(name, number) != number:
            cause = f"the class {name!r} was number {earlier[name]} and is now {number}"
        elif earlier_names.get(number, name) != name:
            cause = f"class number {number} was {earlier_names[number]!r} and is now {name!r}"
        else:
            continue
        remedy = "keep the order of read.classes, and add new names at its end"
        raise ConfigError(f"cannot append to {folder}: {cause}; {remedy}")
    if numbers.keys() - earlier.keys():
        folder.write(
            _CLASSES_FILE, json.dumps(earlier | numbers, indent=0, sort_keys=True).encode()
        )


def _describe(part: ShardLayout) -> str:
    return f"the run that began at {part.shard_name(part.first_shard)}"


def _cannot_finish(part: ShardLayout, folder: Folder) -> ConfigError:
    cause = (
        f"{folder}: {_describe(part)} is unfinished, and this manifest lacks or changes its rows"
    )
    return ConfigError(f"{cause}; finish it first, with its own manifest")


def _without_empty_columns(rows: Manifest) -> Manifest:
    """Return some of a manifest's rows as a file that held only them would be read."""
    return Manifest(
        {
            name: cells
            for name, cells in rows.columns.items()
            if name in ("key", "path") or any(cell is not None for cell in cells)
        }
    )


def _rows_of(part: ShardLayout, manifest: Manifest, numbers: Iterable[int]) -> Manifest | None:
    """Return these rows if they are exactly the part's, and otherwise None.

    A first run on rows from Python hashes even the columns that are None in every row.
    """
    rows = manifest.take(list(numbers))
    for form in (_without_empty_columns(rows), rows):
        if hash_of(form) == part.manifest_sha256:
            return form
    return None


def _paths_in(rows: Manifest) -> Paths:
    paths = (without_secrets(str(path)) for path in rows.columns["path"])
    return dict(zip(rows.columns["key"], paths, strict=True))


def _keys_file(part: ShardLayout) -> str:
    return f"{KEYS_FOLDER}/from-{part.first_shard:05d}.json"


def _save_paths(folder: Folder, part: ShardLayout, paths: Paths) -> None:
    folder.write(_keys_file(part), json.dumps(paths, indent=0).encode())


def _paths_of(part: ShardLayout, output: Output, manifest: Manifest) -> Paths:
    """Return a part's rows. A first run without `--append` has listed none, so that is done now."""
    try:
        paths: Paths = json.loads(output.folder.read(_keys_file(part)))
        return paths
    except (FileNotFoundError, ValueError):
        first_rows = _rows_of(part, manifest, range(len(manifest))[: part.manifest_rows])
    if first_rows:
        paths = _paths_in(first_rows)
    elif all(shard in output.finished for shard in part.shards):
        paths = {key: without_secrets(path) for key, path in _stored_paths(part, output).items()}
    else:
        raise _cannot_finish(part, output.folder)
    _save_paths(output.folder, part, paths)
    return paths


def _stored_paths(part: ShardLayout, output: Output) -> Paths:
    """Find a finished part's rows in its shards and receipts."""

    def read(shard: int) -> Paths:
        paths = {}
        for row in part.format.list_rows(output.folder, part.shard_name(shard)):
            # A long video's chunks have keys of their own, and carry its key as `video_key`.
            if part.chunks and row.get("video_key"):
                paths[row["video_key"]] = row["path"]
            else:
                paths[row["key"]] = row["path"]
        receipt = output.finished[shard]
        for row in [*receipt.failures, *(receipt.dropped or ())]:
            paths[row["key"]] = row["path"]
            if part.chunks:  # A receipt does not say whether its row is a chunk.
                paths.setdefault(_CHUNK_SUFFIX.sub("", row["key"]), row["path"])
        return paths

    with ThreadPoolExecutor(PARALLEL_READS) as threads:
        return {
            key: path for paths in threads.map(read, part.shards) for key, path in paths.items()
        }


def _with_earlier_keys(manifest: Manifest, known: Paths) -> Manifest:
    """Undo the change of a key that a namesake has caused, which would store its row twice.

    `a.mp4` has the key `a`. Once `a.mkv` stands beside it, both keys get a hash at their end.
    """
    keys = manifest.columns["key"]
    absent = known.keys() - set(keys)
    by_stem = {(_HASH_SUFFIX.sub("", key), known[key]): key for key in sorted(absent)}
    restored = []
    for key, path in _paths_in(manifest).items():
        if key not in known:
            key = by_stem.pop((_HASH_SUFFIX.sub("", key), path), key)
        restored.append(key)
    return Manifest(manifest.columns | {"key": restored})


def _warn_of_doubtful_keys(manifest: Manifest, new: Manifest, known: Paths) -> None:
    """Keys alone decide what is new. Say where the paths suggest otherwise."""
    moved = [
        (key, path) for key, path in _paths_in(manifest).items() if known.get(key, path) != path
    ]
    if moved:
        key, path = moved[0]
        warn(
            f"{len(moved):,} rows are left out, as the output has their keys with other paths: "
            f"{key} was {known[key]} and is now {path}. If they are other videos, give them a `key`"
        )
    keys_by_path = {path: key for key, path in known.items()}
    has_spans = bool(new.columns.keys() & {"start", "end"})
    again = [(key, path) for key, path in _paths_in(new).items() if path in keys_by_path]
    if again and not has_spans:
        key, path = again[0]
        warn(
            f"{len(again):,} new rows name videos that the output has under other keys: "
            f"{path} was {keys_by_path[path]} and is now {key}"
        )
