"""`--append`: which of a manifest's rows an output holds already, and which are new.

An output has one part for its first run and one for each append. `_keys/` lists each part's rows,
so that a part which was cut short can be found again in a manifest that has grown since.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

from raypipe.config import Job
from raypipe.errors import ConfigError, warn
from raypipe.errors.redaction import public_path
from raypipe.job import released_rows
from raypipe.manifest import Manifest
from raypipe.manifest.identity import hash_of_keys
from raypipe.shards.layout import ShardLayout
from raypipe.shards.output import KEYS_FOLDER, PARALLEL_READS, Output
from raypipe.storage.folder import Folder
from raypipe.storage.output_names import JOB_FILE
from raypipe.storage.places import Unavailable, VideoPath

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


class KnownRows:
    """The rows of each of an output's parts. Make this while holding the folder's lock.

    Attributes:
        manifest: The given rows, each under the key by which the output knows it, if it does.
    """

    def __init__(self, job: Job, output: Output, manifest: Manifest) -> None:
        self._job = job
        self._output = output
        self.manifest = manifest
        # Otherwise, `existing_output` has seen that the manifest has exactly the output's rows.
        self._may_differ = job.append or bool(output.layout.appended)
        if not self._may_differ:
            return
        self._paths_by_part = [_paths_of(part, output, manifest) for part in output.layout.parts]
        self._known = {key: path for paths in self._paths_by_part for key, path in paths.items()}
        if not output.layout.is_checked:
            manifest = released_rows.with_their_keys(manifest, self._known)
        self.manifest = _with_earlier_keys(manifest, self._known)

    def match(self, changed_shards: Collection[int] = ()) -> Match:
        """Divide the rows among the parts.

        Raises:
            ConfigError: A part with shards to write has rows that are not in the manifest, or there
                are new rows and the job does not append, or they are old ones under other keys.
        """
        job, output, manifest = self._job, self._output, self.manifest
        if not self._may_differ:
            return Match([(output.layout, manifest)], manifest.take([]))
        keys = manifest.columns["key"]

        unfinished = []
        for part, paths in zip(output.layout.parts, self._paths_by_part, strict=True):
            receipts = [output.finished.get(shard) for shard in part.shards]
            has_failures = any(receipt.failures for receipt in receipts if receipt)
            has_changed = any(shard in part.shards for shard in changed_shards)
            if all(receipts) and not has_changed and not (job.retry_failed and has_failures):
                continue
            given = (
                _with_absent_rows(manifest, paths) if all(receipts) and has_changed else manifest
            )
            if rows := _rows_listed_in(paths, part, given):
                unfinished.append((part, rows))
            elif not all(receipts):
                raise _cannot_finish(part, output.folder)
            elif has_changed:
                cause = f"{output.folder}: {_describe(part)} has changed rows"
                raise ConfigError(f"{cause}; give that run's manifest, or use --overwrite")
            else:
                warn(f"the failures in {_describe(part)} are not retried, as it lacks rows here")

        unknown = [at for at, key in enumerate(keys) if key not in self._known]
        new = manifest.take(unknown).without_empty_columns()
        if new and not job.append:
            cause = f"{len(new):,} of the manifest's rows are not in {output.folder}"
            raise ConfigError(f"{cause}; use --append to add them")
        _check_not_stored_under_other_keys(new, self._known, set(keys))
        if not output.layout.is_checked:
            released_rows.check_known_rows(output, manifest, self._paths_by_part)
        return Match(unfinished, new)


def add_part(output: Output, part: ShardLayout, rows: Manifest) -> Output:
    """Record a new part. The one write of `_job.json` commits it, so a kill leaves it whole."""
    layout = output.layout.with_part(part)
    save_rows(output.folder, layout.parts[-1], rows)
    output.folder.write(JOB_FILE, layout.to_json())
    return Output(output.folder, layout)


def save_rows(folder: Folder, part: ShardLayout, rows: Manifest) -> None:
    _save_paths(folder, part, _paths_in(rows))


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


def _rows_of(part: ShardLayout, manifest: Manifest, numbers: Iterable[int]) -> Manifest | None:
    """Return these rows if they are exactly the part's, and otherwise None."""
    rows = manifest.take(list(numbers))
    if not part.is_checked:
        return released_rows.rows_with_hash(part, rows)
    is_same = hash_of_keys(rows.columns["key"]) == part.manifest_sha256
    return rows.without_empty_columns() if is_same else None


def _with_absent_rows(manifest: Manifest, paths: Paths) -> Manifest:
    """Add the rows that the manifest no longer lists. Their samples can be kept, but not made."""
    listed = set(manifest.columns["key"])
    absent = {key: path for key, path in paths.items() if key not in listed}
    columns = {name: cells + [None] * len(absent) for name, cells in manifest.columns.items()}
    unlisted = Unavailable("missing", "the manifest no longer lists its row")
    columns["key"] = [*manifest.columns["key"], *absent]
    stand_ins = (VideoPath.of(path, unlisted, key) for key, path in absent.items())
    columns["path"] = [*manifest.columns["path"], *stand_ins]
    return Manifest(columns)


def _rows_listed_in(paths: Paths, part: ShardLayout, manifest: Manifest) -> Manifest | None:
    numbers = {key: number for number, key in enumerate(manifest.columns["key"]) if key in paths}
    own = [numbers[key] for key in paths if key in numbers]
    # A list that was made again from the shards is not in the manifest's order.
    return _rows_of(part, manifest, own) or _rows_of(part, manifest, sorted(own))


def _paths_in(rows: Manifest) -> Paths:
    paths = (public_path(str(path)) for path in rows.columns["path"])
    return dict(zip(rows.columns["key"], paths, strict=True))


def _keys_file(part: ShardLayout) -> str:
    return f"{KEYS_FOLDER}/from-{part.first_shard:05d}.json"


def _save_paths(folder: Folder, part: ShardLayout, paths: Paths) -> None:
    folder.write(_keys_file(part), json.dumps(paths, indent=0).encode())


def _paths_of(part: ShardLayout, output: Output, manifest: Manifest) -> Paths:
    """Return a part's rows. If their list is absent or damaged, it is made again."""
    with suppress(FileNotFoundError, ValueError):
        paths: Paths = json.loads(output.folder.read(_keys_file(part)))
        if not part.is_checked:
            return {key: public_path(path) for key, path in paths.items()}
        if hash_of_keys(paths) == part.manifest_sha256:
            return paths
    if not part.is_checked:
        manifest = manifest.as_in_0_2()
    first_rows = _rows_of(part, manifest, range(len(manifest))[: part.manifest_rows])
    if first_rows:
        paths = _paths_in(first_rows)
    elif all(shard in output.finished for shard in part.shards):
        paths = {key: public_path(path) for key, path in _stored_paths(part, output).items()}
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


def _check_not_stored_under_other_keys(new: Manifest, known: Paths, keys: Collection[str]) -> None:
    """Look for new rows whose videos the output has. `keys` are those of the whole manifest."""
    keys_by_path = defaultdict(list)
    for key, path in known.items():
        keys_by_path[path].append(key)
    again = [(key, path) for key, path in _paths_in(new).items() if path in keys_by_path]
    for key, path in again:
        # Another root puts other folders at the start of every default key.
        for old in keys_by_path[path]:
            if old not in keys and (old.endswith(f"_{key}") or key.endswith(f"_{old}")):
                raise ConfigError(
                    f"{path} would be stored twice, as its key was {old} and is now {key}; "
                    "keep the manifest's folder or the root as it was"
                )
    if again and not new.columns.keys() & {"start", "end"}:
        key, path = again[0]
        warn(
            f"{len(again):,} new rows name videos that the output has under other keys: "
            f"{path} was {keys_by_path[path][0]} and is now {key}"
        )
