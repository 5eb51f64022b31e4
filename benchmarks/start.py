"""How long VGGSound-style manifests take to reach their first clip, or their first batch."""

import compileall
import io
import os
import random
import shutil
import statistics
import string
import subprocess
import tarfile
import time
from contextlib import chdir
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from benchmarks.common import decoders_of, has_opened_a_clip, heading, megabytes, row, running
from raypipe.synthetic import write_clip

_REPOSITORY = Path(__file__).parents[1]
_RELEASE = "817807b"
_ROUNDS_BY_ROWS = {2_000: 4, 240_000: 2}
_MOST_ROWS = 2_400_000
_POLL_SECONDS = 0.05
_LINKS_PER_FILE = 30_000
_TRAIN = """
import sys, time, raypipe, ray.train
from ray.train.torch import TorchTrainer

def loop(config):
    batches = ray.train.get_dataset_shard("train")
    for epoch in range(100):
        for batch in batches:
            assert batch["ok"].all()
            open(config["done"], "w").close()
            return

data = raypipe.stream(raypipe.Job(manifest=sys.argv[1], decoder="cpu"), 32)
storage = ray.train.RunConfig(storage_path=sys.argv[2] + ".runs")
config = {"done": sys.argv[2]}
TorchTrainer(loop, train_loop_config=config, datasets={"train": data}, run_config=storage).fit()
"""


def write_manifest(folder: Path, rows: int, files: int) -> Path:
    """Only the first `files` rows have a video."""
    folder.mkdir()
    draw, letters = random.Random(0), string.ascii_letters + string.digits + "-_"
    with (folder / "vggsound.csv").open("w") as manifest:
        for number in range(rows):
            video, start = "".join(draw.choices(letters, k=11)), draw.randrange(600)
            manifest.write(f'{video},{start},"sound, number {draw.randrange(309)}",train\n')
            if number < files:
                clip = folder / f"clip{number // _LINKS_PER_FILE}"
                if not clip.exists():
                    write_clip(clip)
                os.link(clip, folder / f"{video}_{start:06d}.mp4")
    return folder / "vggsound.csv"


class Start(NamedTuple):
    seconds: float
    driver_megabytes: float


def first_clip(tree: Path, manifest: Path) -> Start:
    """Run the `raypipe run` of this tree, with its defaults, until a decoder has opened a video."""
    out = manifest.parent.with_suffix(".out")
    with chdir(tree), mock.patch.dict(os.environ, PYTHONPATH=str(tree)):
        began = time.monotonic()
        with running("-m", "raypipe", "run", manifest, out) as driver:
            while not any(map(has_opened_a_clip, decoders_of(driver))):
                assert driver.poll() is None, "the job ended"
                time.sleep(_POLL_SECONDS)
            start = Start(time.monotonic() - began, megabytes(driver.pid, "VmHWM"))
    shutil.rmtree(out)
    return start


def compare(released: Path, manifest: Path, rows: int, rounds: int) -> None:
    starts = {released: [], _REPOSITORY: []}
    order = list(starts)
    for _ in range(rounds):
        for tree in order:
            starts[tree].append(first_clip(tree, manifest))
        order.reverse()
    before = [each.seconds for each in starts[released]]
    now = [each.seconds for each in starts[_REPOSITORY]]
    ratios = [new / old for new, old in zip(now, before, strict=True)]
    row(
        f"{rows:,} rows",
        f"{statistics.median(before):.1f}",
        f"{statistics.median(now):.1f}",
        f"{statistics.median(ratios):.2f}",
        f"{min(ratios):.2f} to {max(ratios):.2f}",
        f"{max(each.driver_megabytes for each in starts[_REPOSITORY]):,.0f}",
    )


def check_out_release(folder: Path) -> Path:
    archive = subprocess.check_output(["git", "archive", _RELEASE, "raypipe"], cwd=_REPOSITORY)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
    return folder


def report(paths: list[str], scratch: Path) -> None:
    released = check_out_release(scratch / "released")
    for tree in (released, _REPOSITORY):  # An installed package has its bytecode.
        compileall.compile_dir(tree / "raypipe", quiet=1)
    manifests = {rows: write_manifest(scratch / str(rows), rows, rows) for rows in _ROUNDS_BY_ROWS}
    columns = (f"Seconds for {_RELEASE}", "Seconds now", "Ratio", "Range", "Driver's peak MB")
    heading("From `raypipe run` to its first clip", *columns)
    for rows, rounds in _ROUNDS_BY_ROWS.items():
        compare(released, manifests[rows], rows, rounds)

    heading("From the command to", "Rows", "Seconds", "Driver's peak MB")
    start = first_clip(_REPOSITORY, write_manifest(scratch / "most", _MOST_ROWS, files=2048))
    figures = f"{start.seconds:.1f}", f"{start.driver_megabytes:,.0f}"
    row("A job's first clip", f"{_MOST_ROWS:,}", *figures)

    began = time.monotonic()
    with running("-c", _TRAIN, manifests[240_000], done := scratch / "done") as driver:
        while not done.exists():
            assert driver.poll() is None, "the trainer ended"
            time.sleep(0.2)
        figures = f"{time.monotonic() - began:.1f}", f"{megabytes(driver.pid, 'VmHWM'):,.0f}"
        driver.wait()
    row("A `TorchTrainer`'s first batch of 32, with 100 epochs", "240,000", *figures)
