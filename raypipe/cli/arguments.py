"""The command line's grammar. Values are checked by the settings, as they are for job files."""

import argparse
from typing import NoReturn

# Flag, the setting it stands for, its value in the help (None for a switch), and the help.
RUN_FLAGS = [
    ("--root", "root", "DIR", "where relative paths start (default: the manifest's folder)"),
    ("--frames", "clip.frames", "N", "frames per clip; 0 for audio only (default: 16)"),
    ("--fps", "clip.fps", "F", "take frames at this rate, instead of spreading them evenly"),
    ("--size", "clip.size", "N|HxW|native", "scale, and crop the centre (default: 224)"),
    (
        "--audio",
        "clip.audio",
        "PRESET",
        "ast (default), cavmae, beats, imagebind, whisper, vggish, vggsound, waveform or none",
    ),
    ("--format", "format", "parquet|webdataset", "shard format (default: parquet)"),
    ("--decoder", "decoder", "auto|nvdec|cpu", "(default: auto, which is NVDEC if there is one)"),
    ("--engines-per-gpu", "engines_per_gpu", "N", "actors per GPU (default: its NVDEC engines)"),
    ("--shard-size", "shard_size", "N", "rows per shard (default: up to 256)"),
    ("--max-failed", "max_failed", "FRACTION", "share of rows that may fail (default: 0.25)"),
    ("--address", "address", "ADDRESS", "a Ray cluster to join (default: RAY_ADDRESS, else none)"),
    ("--retry-failed", "retry_failed", None, "try the rows that failed earlier again"),
    ("--overwrite", "overwrite", None, "remove the job that OUT holds, and start afresh"),
    ("--ray-logs", "ray_logs", None, "show Ray's own log"),
]


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"raypipe: {message} (see `{self.prog} --help`)\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser("raypipe", description="From a pile of videos to training batches.")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    run = add("run", "turn a manifest of videos into shards; run it again to resume")
    run.add_argument(
        "manifest", nargs="?", metavar="MANIFEST", help="a file, folder or quoted glob"
    )
    run.add_argument("output", nargs="?", metavar="OUT", help="a folder: local, s3:// or gs://")
    run.add_argument("--config", metavar="FILE", help="a YAML job file, which the flags override")
    for flag, setting, value, text in RUN_FLAGS:
        if value:
            run.add_argument(flag, dest=setting, metavar=value, help=text)
        else:
            run.add_argument(flag, dest=setting, action="store_const", const=True, help=text)
    run.add_argument(
        "--set",
        action="append",
        default=[],
        metavar="a.b=VALUE",
        help="any setting of a job file, such as clip.sampler=window",
    )

    demo = add("demo", "generate a few clips and run the main job on them")
    demo.add_argument("output", nargs="?", metavar="OUT", default="raypipe-demo")

    for name, summary in [
        ("status", "show a job's progress, failures, decoders and times"),
        ("verify", "check shards against their recorded sizes and checksums"),
    ]:
        command = add(name, summary)
        command.add_argument("output", metavar="OUT")
        command.add_argument("--json", action="store_true")

    probe = add("probe", "show a file's true frame count, duration, rate and streams")
    probe.add_argument("videos", nargs="+", metavar="VIDEO")
    probe.add_argument("--json", action="store_true", help="one JSON object per line")
    return parser
