"""The one pass over a manifest's files that `probe`, buckets and chunks all use."""

from collections.abc import Container, Hashable
from contextlib import ExitStack, closing
from typing import NamedTuple

from raypipe import limits
from raypipe.clips.chunks import Chunking, Chunks
from raypipe.clips.row_files import file_columns, files_of
from raypipe.clips.survey import Facts
from raypipe.config import ClipSpec
from raypipe.errors import ConfigError, DecodeError
from raypipe.job.progress import Progress
from raypipe.manifest import Manifest
from raypipe.storage.lookup import PATH_IN_PACK
from raypipe.worker.executor import (
    Assignment,
    Executor,
    LocalExecutor,
    Task,
    default_task_rows,
    outcomes_of,
)
from raypipe.worker.work import FileSurvey, SurveyFiles
from raypipe.worker.worker import WorkerSetup

SMALL_SURVEY_FILES = 2000
"""Up to this many files, a survey is not worth starting Ray for, nor warning of."""
_NOT_SURVEYED = FileSurvey()


class Survey(NamedTuple):
    """What a pass over a manifest's files has found."""

    contents: dict[str, Facts | DecodeError]
    """By path, for the files that were asked about: what each holds, or why it is broken."""
    chunks: Chunks
    """The rows that have to be split. A file that cannot be read stays whole."""


def survey_files(
    manifest: Manifest,
    spec: ClipSpec,
    setup: WorkerSetup,
    *,
    contents_of: Container[str] = (),
    chunking: Chunking | None = None,
    executor: Executor | None = None,
    progress: bool = False,
) -> Survey:
    """Look into each file once, however many rows it has. With nothing to ask, this opens none.

    Args:
        manifest: The rows.
        spec: Chooses the streams. Its user code plays no part, and need not pickle.
        setup: What the workers are told about the videos.
        contents_of: The paths of the files whose packets are to be read and described.
        chunking: If given, every long file is measured, to count its rows' chunks.
        executor: The default is child processes on this machine.
        progress: Whether to show a progress bar.

    Raises:
        ConfigError: The rows cannot be split into such chunks.
    """
    if chunking is None and not contents_of:
        return Survey({}, [])
    paths = manifest.columns["path"]
    first_rows = _first_row_of_each_file(manifest, spec)
    asked = [
        number
        for number in dict.fromkeys(first_rows)
        if chunking is not None or paths[number] in contents_of
    ]
    # The user's own columns may be large, and the workers have no use for them.
    placing = {*file_columns(spec), *spec.offset_columns}
    names = manifest.columns.keys() & {"key", "path", "start", "end", *placing}
    files = Manifest({name: manifest.columns[name] for name in names}).take(asked)
    files.columns["wants_contents"] = [path in contents_of for path in files.columns["path"]]

    work = SurveyFiles(spec.without_user_code(), chunking.above_seconds if chunking else None)
    assignment = Assignment(outcomes_of, work, setup)
    found = _survey_each(files, assignment, executor or LocalExecutor(), progress)
    by_first_row = dict(zip(asked, found, strict=True))

    contents = {}
    for number, file in by_first_row.items():
        if file.contents is not None and paths[number] in contents_of:
            contents[paths[number]] = file.contents
    if chunking is None:
        return Survey(contents, [])
    by_row = [by_first_row[number] for number in first_rows]
    return Survey(contents, _count_chunks(manifest, spec, by_row, chunking))


def _first_row_of_each_file(manifest: Manifest, spec: ClipSpec) -> list[int]:
    """Return, for each row, the number of the first row that has the same files."""
    further = [manifest.columns[name] for name in file_columns(spec) if name in manifest.columns]
    first_row_of: dict[Hashable, int] = {}
    first_rows = []
    for number, path in enumerate(manifest.columns["path"]):
        file: Hashable = path
        if PATH_IN_PACK.match(path):  # Whether a pack's clip opens depends on the row's span.
            row = manifest.row(number)
            file = (path, *map(row.get, ["start", "end", *spec.offset_columns]))
        if further:
            file = (file, *(cells[number] for cells in further))
        first_rows.append(first_row_of.setdefault(file, number))
    return first_rows


def _survey_each(
    files: Manifest,
    assignment: Assignment[tuple[int, list[FileSurvey | DecodeError]]],
    executor: Executor,
    shows_progress: bool,
) -> list[FileSurvey]:
    if not files:
        return []
    numbers = range(len(files))
    task_rows = default_task_rows(len(files))
    # A task's number is that of its first file.
    tasks = [Task.of(at, files.take(numbers[at : at + task_rows])) for at in numbers[::task_rows]]
    found = [_NOT_SURVEYED] * len(files)
    with ExitStack() as stack:
        pool = stack.enter_context(executor.start(len(tasks), say=lambda message: None))
        progress = stack.enter_context(Progress(len(files), shows_progress, pool))
        for first, outcomes in stack.enter_context(closing(pool.map(assignment, tasks))):
            surveys = list(map(_as_survey, outcomes))
            found[first : first + len(surveys)] = surveys
            broken = sum(isinstance(each.contents, DecodeError) for each in surveys)
            progress.finish_task(first, len(surveys), broken)
    return found


def _as_survey(outcome: FileSurvey | DecodeError) -> FileSurvey:
    if isinstance(outcome, DecodeError):  # The file has crashed or hung the worker's child.
        return FileSurvey(contents=outcome)
    return outcome


def _count_chunks(
    manifest: Manifest, spec: ClipSpec, files: list[FileSurvey], chunking: Chunking
) -> Chunks:
    """`files` has an entry for each row."""
    chunks = []
    for number, file in enumerate(files):
        if file.length is None:
            continue
        row = manifest.row(number)
        try:
            count = chunking.chunks_in(files_of(spec, row)[0], file.length)
        except DecodeError:
            continue  # It fails when it is loaded, as one row.
        if count == 1:
            continue
        if float(row.get("start") or 0) < 0:
            cause = f"row {row['key']}: a start that counts from the end cannot be split"
            raise ConfigError(f"{cause}; set split_seconds to none")
        chunks.append((number, count))
    if sum(count for _, count in chunks) > limits.MAX_MANIFEST_ROWS:
        limit = f"over the limit of {limits.MAX_MANIFEST_ROWS:,} rows"
        raise ConfigError(f"split_seconds of {chunking.seconds:g} gives chunks {limit}")
    return chunks
