"""Whether a job can go on in an output folder, and how one is claimed afresh."""

import os
from collections.abc import Mapping
from dataclasses import replace

from raypipe.config import Job
from raypipe.errors import ConfigError
from raypipe.job import append
from raypipe.job.inputs import JobInput
from raypipe.job.layout import differences, different_settings, in_format_of, with_chunks
from raypipe.job.lock import LEASE_FILE
from raypipe.manifest import Manifest
from raypipe.manifest.identity import hash_in_0_1
from raypipe.shards.layout import ShardLayout
from raypipe.shards.output import CARD_FILE, Output, own_files
from raypipe.shards.receipts import Receipt
from raypipe.storage import locations
from raypipe.storage.folder import Folder, LocalFolder
from raypipe.storage.output_names import JOB_FILE
from raypipe.storage.overwriting import check_not_read

_MISREAD = (
    "If the list is unchanged, the release that began this job misread it, as CHANGELOG.md "
    "describes. Its shards can still be read, but not added to"
)


def files_to_replace(folder: Folder) -> list[str]:
    """Return the locations of the folder's present files that a job may replace or remove."""
    names = own_files(folder) + [name for name in folder.list() if name in (CARD_FILE, LEASE_FILE)]
    return locations.join_all(folder.location, names)


def check_not_input(folder: Folder, inputs: JobInput) -> None:
    check_not_read(files_to_replace(folder), inputs.files_read(), "use another output folder")


def earlier_layout(job: Job, folder: Folder) -> ShardLayout | None:
    """Return the layout of the job that this one would go on with, if there is one."""
    if job.overwrite:
        return None
    layout = ShardLayout.read(folder)
    has_anything_to_lose = layout and any("shard-" in name for name in own_files(folder))
    return layout if has_anything_to_lose else None


def existing_output(job: Job, folder: Folder, layout: ShardLayout) -> Output | None:
    """Return the folder's state if this job can go on in it, and None if it must start afresh.

    Raises:
        ConfigError: The folder holds another job, or shards that no job has recorded.
    """
    if isinstance(folder, LocalFolder) and os.path.isfile(folder.location):
        raise ConfigError(f"{folder} is a file; the output must be a folder")
    names = own_files(folder)
    if names and JOB_FILE not in names:
        raise ConfigError(f"{folder} holds {names[0]}, which is not raypipe's; use another")
    earlier = earlier_layout(job, folder)
    if earlier is None:
        return None
    _check_same_job(job, folder, layout, earlier)
    output = Output(folder, earlier, checksums="suspect")
    output.clear_marks(list(output.finished))
    return output


def _check_same_job(job: Job, folder: Folder, layout: ShardLayout, earlier: ShardLayout) -> None:
    found = different_settings(layout, earlier)
    remedy = "Use another folder, or --overwrite"
    if not (job.append or earlier.appended):  # Otherwise, `KnownRows` looks at the rows.
        if not found and layout.manifest_sha256 != earlier.manifest_sha256:
            remedy += ", or --append to add the new rows"
            if not earlier.is_checked:
                remedy += f". {_MISREAD}"
        found = differences(with_chunks(layout, earlier.chunks, job.shard_size), earlier)
    if found:
        raise ConfigError(f"{folder} holds another job: {'; '.join(found)}. {remedy}")


def as_it_began(
    inputs: JobInput, layout: ShardLayout, earlier: ShardLayout
) -> tuple[JobInput, ShardLayout]:
    """Return the rows and their layout with the keys and the hash of the earlier run's release."""
    if earlier.is_checked:
        return inputs, layout
    inputs = inputs.with_rows(inputs.manifest.without_new_columns())
    manifest = inputs.manifest.as_in_0_2()
    layout = in_format_of(earlier, layout, manifest)
    if inputs.job.append or earlier.appended:  # `KnownRows` finds each row's key.
        return inputs, layout
    is_other = earlier.manifest_sha256 != layout.manifest_sha256
    if is_other and earlier.manifest_sha256 == hash_in_0_1(manifest):  # It hashed the secrets too.
        layout = replace(layout, manifest_sha256=earlier.manifest_sha256)
    return inputs.with_rows(manifest), layout


def reusable_receipts(output: Output, manifest: Manifest) -> Mapping[int, Receipt]:
    """Return the receipts of the shards whose samples a retry of the failed rows may keep.

    Where 0.1.0 put a password into the keys, its samples match no row, and are made again.
    """
    has_other_keys = "key" in manifest.as_released
    if has_other_keys and output.layout.manifest_sha256 == hash_in_0_1(manifest):
        return {}
    return output.finished


def create(folder: Folder) -> None:
    if isinstance(folder, LocalFolder):
        try:
            os.makedirs(folder.location, exist_ok=True)
        except (PermissionError, NotADirectoryError, FileExistsError, FileNotFoundError) as error:
            raise ConfigError(f"cannot create {folder}: {error.strerror}") from None


def start_afresh(folder: Folder, layout: ShardLayout, rows: Manifest) -> Output:
    """Claim the folder for a layout of these rows."""
    for name in own_files(folder):
        folder.remove(name)
    folder.write(JOB_FILE, layout.to_json())
    append.save_rows(folder, layout, rows)
    return Output(folder, layout)
