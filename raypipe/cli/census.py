"""What `raypipe probe MANIFEST` shows and saves."""

import operator
import os
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from raypipe.clips.survey import SURVEY_COLUMNS, Facts
from raypipe.config import Job
from raypipe.decode.nvdec.support import TYPICAL_GPUS
from raypipe.distributed.batch.executor import RayExecutor
from raypipe.distributed.cluster import cluster_address
from raypipe.errors import ConfigError, DecodeError, naming_full_disk, printable, warn
from raypipe.errors.redaction import cell_without_secrets, public_path
from raypipe.job.inputs import JobInput
from raypipe.job.report import describe_bytes
from raypipe.job.survey import SMALL_SURVEY_FILES, survey_files
from raypipe.manifest import Manifest
from raypipe.manifest.arrow import ARROW_TYPES, field_for, to_array
from raypipe.sample import rename_reserved
from raypipe.storage import locations
from raypipe.storage.folder import Folder, LocalFolder, open_folder
from raypipe.worker.executor import Executor, LocalExecutor
from raypipe.worker.shared_disk import find_videos

Outcomes = Mapping[str, Facts | DecodeError]
_DURATION_EDGES_SECONDS = (1, 5, 15, 60, 600, 3600)
_DURATION_NAMES = (
    *("under 1 s", "1 to 5 s", "5 to 15 s", "15 to 60 s"),
    *("1 to 10 min", "10 to 60 min", "an hour or more"),
)
_MAX_VALUES_SHOWN, _MAX_EXAMPLES = 6, 5


def survey(
    job: Job, check_inputs: Callable[[JobInput], object] = lambda inputs: None
) -> tuple[Manifest, Outcomes]:
    """Return a job's manifest, and by path what each of its files holds or why it is broken.

    `check_inputs` is called once the rows are known, before any video is opened.
    """
    on_cpu = {"decoder": "cpu", "hybrid": False, "device": "cpu"}
    job = job.without_classes().model_copy(update=on_cpu)
    executor: Executor = RayExecutor(job)
    inputs = JobInput.load(job, executor.index_builder())
    check_inputs(inputs)
    paths = dict.fromkeys(inputs.manifest.columns["path"])
    if len(paths) <= SMALL_SURVEY_FILES and cluster_address(job.address) is None:
        executor = LocalExecutor(job.max_actors)
    executor.check()
    setup = inputs.worker_setup(find_videos(list(paths), job.max_failed))
    found = survey_files(
        inputs.manifest,
        job.clip,
        setup,
        contents_of=paths,
        executor=executor,
        progress=job.progress,
    )
    return inputs.manifest, found.contents


def count(manifest: Manifest, outcomes: Outcomes) -> dict[str, Any]:
    """Sum a survey up, as JSON values. All counts but `rows` are of files."""
    errors = [each for each in outcomes.values() if isinstance(each, DecodeError)]
    readable = [each for each in outcomes.values() if not isinstance(each, DecodeError)]
    videos = [each for each in readable if "source_codec" in each]
    durations = [each["source_duration"] for each in readable]
    bins = Counter(bisect_right(_DURATION_EDGES_SECONDS, round(each, 3)) for each in durations)
    return {
        "rows": len(manifest),
        "files": len(outcomes),
        "readable": len(readable),
        "broken": len(errors),
        "silent": sum(not each["source_has_audio"] for each in readable),
        "audio_only": len(readable) - len(videos),
        "size_bytes": sum(each["source_bytes"] for each in readable),
        "duration_seconds": round(sum(durations), 3),
        "codecs": _tally(each["source_codec"] for each in videos),
        "sizes": _tally(f"{each['source_width']}x{each['source_height']}" for each in videos),
        "rates": _tally(f"{each['source_fps']:.4g} fps" for each in videos),
        "transfers": _tally(each["source_transfer"] for each in videos),
        "bit_depths": _tally(f"{each['source_bit_depth']} bits" for each in videos),
        "interlaced": sum(each["source_interlaced"] for each in videos),
        "durations": {_DURATION_NAMES[at]: bins[at] for at in sorted(bins)},
        "failures_by_kind": _tally(each.kind for each in errors),
        "failure_examples": [str(each) for each in errors[:_MAX_EXAMPLES]],
        "nvdec_fallbacks": _tally(filter(None, (e["source_nvdec_fallback"] for e in videos))),
    }


def _tally(values: Iterable[str]) -> dict[str, int]:
    return dict(Counter(values).most_common())


def describe(census: dict[str, Any]) -> str:
    seconds = census["duration_seconds"]
    length = f"{seconds / 3600:,.1f} hours" if seconds >= 3600 else f"{seconds:,.1f} s"
    fallbacks = census["nvdec_fallbacks"]
    lines = [
        f"{census['rows']:,} rows, {census['files']:,} files: {census['readable']:,} readable "
        f"({length}, {describe_bytes(census['size_bytes'])}), {census['broken']:,} broken",
        f"Codecs:    {_listed(census['codecs'])}",
        f"Sizes:     {_listed(census['sizes'])}",
        f"Rates:     {_listed(census['rates'])}",
        f"Transfers: {_listed(census['transfers'])}",
        f"Depths:    {_listed(census['bit_depths'])}",
        f"Scan:      {census['interlaced']:,} are interlaced",
        f"Durations: {_listed(census['durations'], len(_DURATION_NAMES))}",
        f"Silent:    {census['silent']:,} have no audio, and {census['audio_only']:,} no video",
        f"NVDEC:     {TYPICAL_GPUS} would leave {sum(fallbacks.values()):,} to the CPU",
        *(f"           {files:,}, as {reason}" for reason, files in fallbacks.items()),
        f"Broken:    {_listed(census['failures_by_kind'], census['broken'])}",
        *(f"           {example}" for example in census["failure_examples"]),
    ]
    return "\n".join(map(printable, lines))


def _listed(counts: dict[str, int], limit: int = _MAX_VALUES_SHOWN) -> str:
    shown = [f"{name} ({files:,})" for name, files in list(counts.items())[:limit]]
    if others := sum(list(counts.values())[limit:]):
        shown.append(f"others ({others:,})")
    return ", ".join(shown) or "none"


def destination(location: str) -> tuple[Folder, str]:
    """Return the folder and the name for `--write`, or raise `ConfigError` before any work."""
    location = locations.absolute(location)
    folder = open_folder(locations.parent(location))
    if isinstance(folder, LocalFolder) and (
        os.path.isdir(location) or not os.access(folder.location, os.W_OK)
    ):
        raise ConfigError(f"cannot write the file {location}")
    return folder, locations.split_options(location)[0].rpartition("/")[2]


def _without_secrets(manifest: Manifest) -> dict[str, list[Any]]:
    paths = manifest.columns["path"]
    columns = {
        name: list(map(cell_without_secrets, cells, paths))
        for name, cells in manifest.columns.items()
    }
    columns["path"] = list(map(public_path, paths))
    if shortened := sum(map(operator.ne, columns["path"], paths)):
        warn(
            f"{shortened:,} links are saved without their login, query or fragment; to fetch the "
            "videos from this survey, save it with --keep-links"
        )
    return columns


def write(
    manifest: Manifest, outcomes: Outcomes, folder: Folder, name: str, keeps_links: bool
) -> None:
    """Save the rows with their files' facts, as a Parquet manifest."""
    columns = manifest.columns if keeps_links else _without_secrets(manifest)
    fields, arrays = [], []
    # Its spans are settled, so no other column may pass for one when the file is read again.
    columns = rename_reserved(columns, ("spans", "clips"))
    columns |= {edge: [None] * len(manifest) for edge in ("start", "end") if edge not in columns}
    for column, cells in columns.items():
        field = field_for(column, cells)
        if column == "path" and field.metadata:
            raise ConfigError("a path is not valid UTF-8, so Parquet cannot hold it")
        if column not in SURVEY_COLUMNS:
            fields.append(field)
            arrays.append(to_array(field, cells))
    facts = [_as_facts(outcomes[path]) for path in manifest.columns["path"]]
    for column, kind in SURVEY_COLUMNS.items():
        fields.append(pa.field(column, ARROW_TYPES[kind]))
        arrays.append(pa.array([each.get(column) for each in facts], ARROW_TYPES[kind]))
    pq.write_table(pa.table(arrays, schema=pa.schema(fields)), sink := pa.BufferOutputStream())
    if isinstance(folder, LocalFolder):  # Its drafts would leave a scratch folder behind.
        with naming_full_disk(str(folder)), open(os.path.join(folder.location, name), "wb") as file:
            file.write(sink.getvalue())
    else:
        folder.write(name, sink.getvalue())


def _as_facts(outcome: Facts | DecodeError) -> Facts:
    if isinstance(outcome, DecodeError):
        return {"source_error": printable(f"{outcome.kind}: {outcome.cause}")}
    return outcome
