"""Whether a job can go on in an output folder, and how one is claimed afresh."""

import os
from collections.abc import Iterable

from raypipe.config import Job
from raypipe.errors import ConfigError
from raypipe.shards.layout import JOB_FILE, ShardLayout
from raypipe.shards.output import Output, own_files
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


def existing_output(job: Job, folder: Folder, layout: ShardLayout) -> Output | None:
    """Return the folder's state if this job can go on in it, and None if it must start afresh."""
    if isinstance(folder, LocalFolder) and os.path.isfile(folder.location):
        raise ConfigError(f"{folder} is a file; the output must be a folder")
    if JOB_FILE not in (names := own_files(folder)):
        if names:
            raise ConfigError(f"{folder} holds {names[0]}, which is not raypipe's; use another")
        return None
    earlier = None if job.overwrite else ShardLayout.read(folder)
    if earlier is None or not any("shard-" in name for name in names):  # There is nothing to lose.
        return None
    differences, remedy = layout.different_settings(earlier), "Use another folder, or --overwrite"
    if not (job.append or earlier.appended):  # Otherwise, `match_rows` looks at the rows.
        if not differences and layout.manifest_sha256 != earlier.manifest_sha256:
            remedy += ", or --append to add the new rows"
        differences = layout.with_chunks(earlier.chunks, job.shard_size).differences_from(earlier)
    if differences:
        raise ConfigError(f"{folder} holds another job: {'; '.join(differences)}. {remedy}")
    output = Output(folder, earlier, checksums="suspect")
    output.clear_marks(list(output.finished))
    return output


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
