"""One function per command. Each returns the exit status, and imports only what it needs."""

import itertools
import json
import os
import sys
import textwrap
import time
from argparse import Namespace
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raypipe.cli.arguments import PACK_FLAGS, RUN_FLAGS
from raypipe.config import Job
from raypipe.config.recipes import find_recipe, list_recipes, summary_of
from raypipe.config.yaml_file import parse_yaml, read_yaml
from raypipe.errors import ConfigError, DecodeError, FailureBudgetError, naming_full_disk, printable
from raypipe.job.report import report_of, summarise
from raypipe.manifest.inputs import is_manifest
from raypipe.shards.layout import ShardLayout
from raypipe.shards.output import Output, own_files
from raypipe.storage import locations
from raypipe.storage.folder import open_folder
from raypipe.storage.overwriting import check_not_read

if TYPE_CHECKING:
    from raypipe.job.inputs import JobInput

_DEMO_CLIPS = {"red": (0.0, 220), "yellow": (0.15, 330), "green": (0.33, 440), "blue": (0.6, 660)}


def _assign(settings: dict[str, Any], dotted: str, value: Any) -> None:
    *sections, name = dotted.split(".")
    for section in sections:
        if settings.get(section) is None:
            settings[section] = {}
        if not isinstance(settings[section], dict):
            raise ConfigError(f"cannot set {dotted}: {section} is {settings[section]!r}")
        settings = settings[section]
    settings[name] = value


def job_from(options: Namespace) -> Job:
    """The job file's settings, overridden by the flags and then by `--set`."""
    settings = read_yaml(options.config) if options.config else {}
    given = vars(options)
    clip = settings.get("clip")
    if isinstance(clip, dict):  # these two flags replace the file's way of choosing frames
        if given.get("clip.fps") is not None:
            keeps_window = clip.get("sampler") == "window"
            for name in ("stride",) if keeps_window else ("sampler", "frames"):
                clip.pop(name, None)
        if given.get("clip.frames") == "0":
            for name in ("sampler", "fps", "stride", "windows"):
                clip.pop(name, None)
    for name in ("manifest", "output", *(setting for _, setting, _, _ in RUN_FLAGS + PACK_FLAGS)):
        if given.get(name) is not None:
            _assign(settings, name, given[name])
    for assignment in options.set:
        name, equals, text = assignment.partition("=")
        if not equals:
            raise ConfigError(f"--set takes a.b=VALUE, not {assignment!r}")
        # A file-name pattern opens with a brace, which YAML would take for a mapping.
        is_text = name.strip() in ("read.pattern", "read.separator")
        _assign(settings, name.strip(), text if is_text else parse_yaml(text, f"--set {name}"))
    if options.command == "preview" and "manifest" not in settings:
        raise ConfigError("preview needs OUT or MANIFEST, or a --config file that sets a manifest")
    if options.command == "doctor" and "manifest" not in settings:
        raise ConfigError("--speed needs MANIFEST, or a --config file that sets a manifest")
    if options.command == "probe" and "manifest" not in settings:
        raise ConfigError("probe needs VIDEO or MANIFEST, or a --config file that sets a manifest")
    if options.command in ("run", "pack") and not ("manifest" in settings and "output" in settings):
        raise ConfigError(
            f"{options.command} needs MANIFEST and OUT, or a --config file that sets both"
        )
    return Job.from_settings(settings)


def _check_not_read(
    to_write: list[str], options: Namespace, files_read: Iterable[str], flag: str
) -> None:
    """Besides `files_read`, every command reads its job file, and the modules that it names."""
    modules = (getattr(module, "__dict__", {}).get("__file__") for module in sys.modules.values())
    own = [file for file in (options.config, *modules) if isinstance(file, str)]
    read = itertools.chain(map(locations.absolute, own), files_read)
    check_not_read(map(locations.absolute, to_write), read, f"give {flag} another name")


def _run_and_summarise(job: Job, is_pack: bool = False) -> None:
    from raypipe.distributed.batch.run import pack, run

    start = time.monotonic()
    try:
        report = pack(job) if is_pack else run(job)
    except FailureBudgetError as error:
        print(summarise(error.report), flush=True)
        raise
    print(f"{summarise(report)}\nFinished in {time.monotonic() - start:,.1f} s")


def _job_with_output(options: Namespace) -> Job:
    from raypipe.job.resume import files_to_replace

    job = job_from(options)
    if options.config and job.output:  # The job itself checks the other files that it reads.
        folder = open_folder(job.output)
        _check_not_read(files_to_replace(folder), options, (), "the job file")
    return job


def run(options: Namespace) -> int:
    _run_and_summarise(_job_with_output(options))
    return 0


def pack(options: Namespace) -> int:
    _run_and_summarise(_job_with_output(options), is_pack=True)
    return 0


def demo(options: Namespace) -> int:
    from raypipe.shards.reader import read_shards
    from raypipe.synthetic import write_clip

    if locations.local_path(options.output) is None:
        raise ConfigError("the demo writes to a local folder")
    videos = Path(locations.absolute(options.output), "_videos")
    print(f"Generating clips in {printable(videos)}, one of them broken", file=sys.stderr)
    videos.mkdir(parents=True, exist_ok=True)
    for label, (hue, tone_hz) in _DEMO_CLIPS.items():
        write_clip(videos / f"{label}.mp4", hue, tone_hz)
    (videos / "broken.mp4").write_text("<html>This video is no longer available.</html>")
    lines = ["path,label", *(f"{label}.mp4,{label}" for label in (*_DEMO_CLIPS, "broken"))]
    (videos / "manifest.csv").write_text("\n".join(lines) + "\n")

    _run_and_summarise(Job(manifest=str(videos / "manifest.csv"), output=options.output))
    print(f"\nraypipe.read_shards({options.output!r}) gives:")
    for sample in read_shards(options.output, arrays="numpy"):
        arrays = (
            f"{name} {sample[name].dtype} {sample[name].shape}" for name in ("video", "audio")
        )
        print(f"  {sample['key']:7} {', '.join(arrays)}")
    return 0


def recipes(options: Namespace) -> int:
    if options.name:
        name = options.name.removesuffix(".yaml").removesuffix(".py")
        print(find_recipe(name, ".yaml", ".py").read_text("utf-8"), end="")
        return 0
    for suffix, title in [
        (".yaml", "Job files. Use one with `--config NAME`, or print it: `raypipe recipes NAME`"),
        (".py", "\nScripts. Save one with `raypipe recipes NAME > NAME.py`"),
    ]:
        print(title)
        for name, file in list_recipes(suffix).items():
            print(textwrap.fill(f"  {name:17} {summary_of(file)}", 100, subsequent_indent=" " * 20))
    return 0


def status(options: Namespace) -> int:
    report = report_of(Output.open(options.output))
    print(json.dumps(asdict(report), indent=1) if options.json else summarise(report))
    return 0


def verify(options: Namespace) -> int:
    output = Output.open(options.output, checksums="all")
    output.mark_damaged()
    output.clear_marks(list(output.finished))
    report = report_of(output)
    if options.json:
        print(json.dumps(asdict(report), indent=1))
    else:
        for name, cause in report.damaged.items():
            print(f"{name}: {cause}")
        print(f"{report.finished_shards:,} of {report.shards:,} shards are whole")
        if report.pending:
            print(f"Run the job again to write the other {report.pending:,} rows")
    return 1 if report.pending else 0


def preview(options: Namespace) -> int:
    from raypipe.cli.preview.samples import job_for_pack, preview_manifest, preview_shards
    from raypipe.job.inputs import JobInput

    target = Path(options.page or "raypipe-preview.html")
    is_folder = locations.scheme_of(options.manifest or "") in (
        "",
        "file",
        *locations.OBJECT_SCHEMES,
    )
    output = None
    if options.manifest and is_folder and ShardLayout.read(open_folder(options.manifest)):
        output = Output.open(options.manifest)
        local = locations.local_path(locations.absolute(options.manifest))
        if local and not options.page and os.access(local, os.W_OK):
            target = Path(local, "_preview.html")
        stored = locations.join_all(output.folder.location, own_files(output.folder))
        _check_not_read([str(target)], options, stored, "--page")
    if output and not output.layout.is_pack:
        page = preview_shards(output, options.clips)
    else:
        job = job_from(options)
        inputs = JobInput.load(job_for_pack(output, job) if output else job)
        _check_not_read([str(target)], options, inputs.files_read(), "--page")
        page = preview_manifest(inputs, options.clips, output)
    with naming_full_disk(str(target.absolute().parent)):
        target.write_text(page, "utf-8", errors="replace")
    print(printable(target))
    return 0


def probe(options: Namespace) -> int:
    survey_flags = ("write", "root", "read.dataset", "read.where", "config", "set", "address")
    is_for_a_job = any(getattr(options, flag) for flag in survey_flags)
    if len(options.videos) > 1 and is_for_a_job:
        raise ConfigError("a survey takes one manifest; put quotes around a glob")
    if is_for_a_job or not options.videos:
        return _survey(options)
    if len(options.videos) == 1 and is_manifest(options.videos[0]):
        return _survey(options)
    return _probe_videos(options)


def _survey(options: Namespace) -> int:
    from raypipe.cli import census

    options.manifest = options.videos[0] if options.videos else None
    destination = census.destination(options.write) if options.write else None
    job = job_from(options)
    # A survey has no use for the classes, but the job that names their file does.
    classes = [locations.absolute(job.read.classes)] if isinstance(job.read.classes, str) else []

    def check_inputs(inputs: "JobInput") -> None:
        if options.write:
            read = itertools.chain(classes, inputs.files_read())
            _check_not_read([options.write], options, read, "--write")

    manifest, outcomes = census.survey(job, check_inputs)
    counts = census.count(manifest, outcomes)
    print(json.dumps(counts) if options.json else census.describe(counts), flush=True)
    if destination:
        census.write(manifest, outcomes, *destination, options.keep_links)
    return 0


def _probe_videos(options: Namespace) -> int:
    from raypipe.cli.probe import describe, probe

    exit_status = 0
    for video in options.videos:
        try:
            facts = probe(video)
        except DecodeError as error:
            exit_status = 1
            if options.json:
                print(json.dumps({"path": error.path, "kind": error.kind, "message": str(error)}))
            else:
                print(f"raypipe: {error.kind}: {error}", file=sys.stderr)
        else:
            exit_status |= facts["truncated"]
            print(json.dumps(facts) if options.json else describe(facts))
    return exit_status
