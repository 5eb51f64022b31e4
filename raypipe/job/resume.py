"""Whether a job can go on in an output folder, and how one is claimed afresh."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace

from raypipe.config import Job
from raypipe.errors import ConfigError
from raypipe.job.layout import differences, different_settings, with_chunks
from raypipe.manifest import Manifest
from raypipe.manifest.identity import released_hash_of
from raypipe.shards.layout import JOB_FILE, ShardLayout
from raypipe.shards.output import FAILURES_FILE, Output, own_files
from raypipe.shards.receipts import Receipt
from raypipe.storage import locations
from raypipe.storage.folder import Folder, LocalFolder
from raypipe.storage.lookup import file_of


def check_not_input(folder: Folder, paths: Iterable[str]) -> None:
    """Raise `ConfigError` if the job reads this folder's own shards, which it would remove."""
    files = {file_of(path) for path in paths if "/shard-" in path}
    shards = [file for file in files if "/shard-" in file]
    for parent in set(map(locations.parent, shards)):
        is_local = isinstance(folder, LocalFolder) and not locations.scheme_of(parent)
        resolve = os.path.realpath if is_local else _without_options
        if resolve(parent) == resolve(folder.location):
            raise ConfigError(f"{folder} holds the videos that the job reads; use another folder")


def _without_options(location: str) -> str:
    return locations.split_options(location)[0].rstrip("/")


def earlier_layout(job: Job, folder: Folder) -> ShardLayout | None:
    """Return the layout of the job that this one would go on with, if there is one."""
    if job.overwrite:
        return None
    return ShardLayout.read(folder)


def existing_output(job: Job, folder: Folder, layout: ShardLayout) -> Output | None:
    """Return the folder's state if this job can go on in it, and None if it must start afresh.

    Raises:
        ConfigError: The folder holds another job, or shards that no job has recorded.
    """
    if isinstance(folder, LocalFolder) and os.path.isfile(folder.location):
        raise ConfigError(f"{folder} is a file; the output must be a folder")
    names = own_files(folder)
    if not names:
        return None
    if JOB_FILE not in names:
        raise ConfigError(f"{folder} holds {names[0]}, which is not raypipe's; use another")
    earlier = earlier_layout(job, folder)
    if earlier is None or not any("shard-" in name for name in names):  # There is nothing to lose.
        return None
    _check_same_job(job, folder, layout, earlier)
    output = Output(folder, earlier, checksums="suspect")
    output.clear_marks(list(output.finished))
    return output


def _check_same_job(job: Job, folder: Folder, layout: ShardLayout, earlier: ShardLayout) -> None:
    found = different_settings(layout, earlier)
    remedy = "Use another folder, or --overwrite"
    if not (job.append or earlier.appended):  # Otherwise, `match_rows` looks at the rows.
        if not found and layout.manifest_sha256 != earlier.manifest_sha256:
            remedy += ", or --append to add the new rows"
        found = differences(with_chunks(layout, earlier.chunks, job.shard_size), earlier)
    if found:
        raise ConfigError(f"{folder} holds another job: {'; '.join(found)}. {remedy}")


def with_earlier_hash(
    job: Job, folder: Folder, layout: ShardLayout, manifest: Manifest
) -> ShardLayout:
    """Return the layout with the folder's own hash, if 0.1.0 made that of this very manifest.

    That release hashed a manifest's links with their secrets.
    """
    earlier = earlier_layout(job, folder)
    if earlier is None or earlier.manifest_sha256 == layout.manifest_sha256:
        return layout
    has_shards = set(own_files(folder)) - {JOB_FILE, FAILURES_FILE}
    if has_shards and earlier.manifest_sha256 == released_hash_of(manifest):
        return replace(layout, manifest_sha256=earlier.manifest_sha256)
    return layout


def reusable_receipts(output: Output, manifest: Manifest) -> Mapping[int, Receipt]:
    """Return the receipts of the shards whose samples a retry of the failed rows may keep.

    Where 0.1.0 put a password into the keys, its samples match no row, and are made again.
    """
    has_other_keys = "key" in manifest.as_released
    if has_other_keys and output.layout.manifest_sha256 == released_hash_of(manifest):
        return {}
    return output.finished


def create(folder: Folder) -> None:
    if isinstance(folder, LocalFolder):
        try:
            os.makedirs(folder.location, exist_ok=True)
        except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
            raise ConfigError(f"cannot create {folder}: {error.strerror}") from None


def start_afresh(folder: Folder, layout: ShardLayout) -> Output:
    for name in own_files(folder):
        folder.remove(name)
    folder.write(JOB_FILE, layout.to_json())
    return Output(folder, layout)
