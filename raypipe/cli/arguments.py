"""The command line's grammar. Values are checked by the settings, as they are for job files."""

import argparse
from collections.abc import Sequence
from typing import NoReturn

from raypipe import __version__
from raypipe.errors import printable

Flag = tuple[str, str, str | None, str]
"""The flag, the setting it stands for, its value in the help (None for a switch), and the help."""

_OTHER_PRESETS = "cavmae, beats, imagebind, whisper, vggish, vggsound, waveform"
_ROOT_HELP = "the folder or archives where relative paths start (default: the manifest's folder)"
_MANIFEST_FLAGS: list[Flag] = [
    ("--root", "root", "DIR", _ROOT_HELP),
    ("--dataset", "read.dataset", "NAME", "read the manifest as this public dataset's"),
    ("--where", "read.where", "COLUMN=VALUE", "keep only such rows; it may be given several times"),
]
_CLIP_FLAGS: list[Flag] = [
    ("--frames", "clip.frames", "N", "frames per clip; 0 for audio only (default: 16)"),
    ("--fps", "clip.fps", "F", "take frames at this rate, instead of spreading them evenly"),
    ("--size", "clip.size", "N|HxW|native", "scale, and crop the centre (default: 224)"),
    ("--audio", "clip.audio", "PRESET", f"ast (default), {_OTHER_PRESETS} or none"),
]
_JOB_FLAGS: list[Flag] = [
    ("--decoder", "decoder", "auto|nvdec|cpu", "(default: auto, which is NVDEC if there is one)"),
    ("--engines-per-gpu", "engines_per_gpu", "N", "actors per GPU (default: its NVDEC engines)"),
    ("--hybrid", "hybrid", None, "decode on spare cores as well as on NVDEC"),
    ("--shard-size", "shard_size", "N", "rows per shard (default: up to 256)"),
    ("--max-failed", "max_failed", "FRACTION", "share of rows that may fail (default: 0.25)"),
    ("--address", "address", "ADDRESS", "a Ray cluster to join (default: RAY_ADDRESS, else none)"),
    ("--retry-failed", "retry_failed", None, "try the rows that failed earlier again"),
    ("--redo-changed", "redo_changed", None, "redo the rows whose columns, video or code changed"),
    ("--append", "append", None, "add the rows whose keys OUT lacks, as new shards"),
    ("--overwrite", "overwrite", None, "remove the job that OUT holds, and start afresh"),
    ("--ray-logs", "ray_logs", None, "show Ray's own log"),
]
RUN_FLAGS: list[Flag] = [
    *_MANIFEST_FLAGS,
    *_CLIP_FLAGS,
    ("--format", "format", "parquet|webdataset", "shard format (default: parquet)"),
    ("--split-seconds", "split_seconds", "S|auto|none", "cut long videos into chunks"),
    *_JOB_FLAGS,
]
PACK_FLAGS: list[Flag] = [
    *_MANIFEST_FLAGS,
    ("--short-side", "pack.short_side", "N", "scale larger videos down to this (default: 256)"),
    ("--crf", "pack.crf", "Q", "x264's quality; lower is better and larger (default: 23)"),
    ("--key-frame-interval", "pack.key_frame_interval", "N", "in frames (default: 32)"),
    ("--max-fps", "pack.max_fps", "F", "leave frames out of faster videos (default: keep all)"),
    ("--audio", "pack.audio", "copy|HZ|none", "as it is (default), or mono at this sample rate"),
    ("--ready-audio", "pack.ready_audio", "mono|first|both|none", "for presets (default: mono)"),
    *_JOB_FLAGS,
]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"raypipe: {printable(message)} (see `{self.prog} --help`)\n")


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"should be a whole number above 0, not {text!r}")
    return int(text)


def _add_job_flags(command: argparse.ArgumentParser, flags: list[Flag]) -> None:
    text = "a YAML job file, or a name from `raypipe recipes`; flags override it"
    command.add_argument("--config", metavar="FILE|RECIPE", help=text)
    for flag, setting, value, text in flags:
        if flag == "--where":
            command.add_argument(flag, dest=setting, action="append", metavar=value, help=text)
        elif value:
            command.add_argument(flag, dest=setting, metavar=value, help=text)
        else:
            command.add_argument(flag, dest=setting, action="store_const", const=True, help=text)
    text = "any setting of a job file, such as clip.sampler=window"
    command.add_argument("--set", action="append", default=[], metavar="a.b=VALUE", help=text)


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    """Parse a command line, whose flags may stand before, between or after its arguments."""
    parser, commands = _build_parsers()
    if not arguments or arguments[0] not in commands:
        return parser.parse_args(arguments)
    name, *rest = arguments
    # argparse can mix flags with arguments only in a parser without subcommands, and without "--".
    parse = commands[name].parse_args if "--" in rest else commands[name].parse_intermixed_args
    return parse(rest, argparse.Namespace(command=name))


def _build_parsers() -> tuple[argparse.ArgumentParser, dict[str, _Parser]]:
    parser = _Parser("raypipe", description="From a pile of videos to training batches.")
    parser.add_argument("--version", action="version", version=f"raypipe {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    for name, summary, flags in [
        ("run", "turn a manifest of videos into shards; run it again to resume", RUN_FLAGS),
        ("pack", "encode each video once as a small one that loads far faster", PACK_FLAGS),
    ]:
        job = add(name, summary)
        job.add_argument(
            "manifest", nargs="?", metavar="MANIFEST", help="a list, archive, folder or 'glob'"
        )
        job.add_argument("output", nargs="?", metavar="OUT", help="a folder: local, s3:// or gs://")
        _add_job_flags(job, flags)

    preview = add("preview", "write a page that shows what the model will see")
    preview.add_argument(
        "manifest", nargs="?", metavar="OUT|MANIFEST", help="a job's folder, or what `run` takes"
    )
    preview.add_argument("--clips", type=_positive, default=12, metavar="N", help="(default: 12)")
    preview.add_argument(
        "--page", metavar="FILE", help="(default: OUT/_preview.html, else raypipe-preview.html)"
    )
    _add_job_flags(preview, [*_MANIFEST_FLAGS, *_CLIP_FLAGS])

    recipes = add("recipes", "list the ready job files and scripts, or print one to edit")
    recipes.add_argument("name", nargs="?", metavar="NAME")

    doctor = add("doctor", "check the packages, the driver and each GPU's decoding")
    doctor.add_argument("--json", action="store_true")
    text = "instead, time these videos on the CPU, on NVDEC and on both, and name the best settings"
    doctor.add_argument("--speed", nargs="?", const="", metavar="MANIFEST", help=text)
    text = "with --speed, how long to time each (default: 20)"
    doctor.add_argument("--seconds", type=_positive, default=20, metavar="S", help=text)
    engines_flag = next(flag for flag in _JOB_FLAGS if flag[0] == "--engines-per-gpu")
    _add_job_flags(doctor, [*_MANIFEST_FLAGS, *_CLIP_FLAGS, engines_flag])

    demo = add("demo", "generate a few clips and run the main job on them")
    demo.add_argument("output", nargs="?", metavar="OUT", default="raypipe-demo")

    for name, summary in [
        ("status", "show a job's progress, failures, decoders and times"),
        ("verify", "check shards against their recorded sizes and checksums"),
    ]:
        command = add(name, summary)
        command.add_argument("output", metavar="OUT")
        command.add_argument("--json", action="store_true")

    probe = add("probe", "show what a video really holds, or survey all those of a manifest")
    probe.add_argument("videos", nargs="*", metavar="VIDEO|MANIFEST")
    probe.add_argument("--json", action="store_true", help="one JSON object per line")
    probe.add_argument("--write", metavar="FILE", help="save the survey as a Parquet manifest")
    text = "with --write, save links whole, with any secrets, so that they can still be fetched"
    probe.add_argument("--keep-links", action="store_true", help=text)
    address_flag = next(flag for flag in _JOB_FLAGS if flag[0] == "--address")
    _add_job_flags(probe, [*_MANIFEST_FLAGS, address_flag])
    return parser, commands.choices
