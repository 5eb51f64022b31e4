"""How long VGGSound-style manifests take to reach their first clip, or their first batch."""

import os
import random
import string
import time
from pathlib import Path

from benchmarks.common import decoders_of, has_opened_a_clip, heading, job, megabytes, row, running
from raypipe.synthetic import write_clip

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


def report(paths: list[str], scratch: Path) -> None:
    manifests = {
        rows: write_manifest(scratch / str(rows), rows, files)
        for rows, files in ((240_000, 240_000), (2_400_000, 2048))
    }
    heading("From the command to", "Rows", "Seconds", "Driver's peak MB")
    for rows, manifest in manifests.items():
        began = time.monotonic()
        with running(*job(manifest, scratch / f"{rows}.out")) as driver:
            while not any(map(has_opened_a_clip, decoders_of(driver))):
                assert driver.poll() is None, "the job ended"
                time.sleep(0.2)
            figures = f"{time.monotonic() - began:.1f}", f"{megabytes(driver.pid, 'VmHWM'):,.0f}"
        row("A job's first clip", f"{rows:,}", *figures)

    began = time.monotonic()
    with running("-c", _TRAIN, manifests[240_000], done := scratch / "done") as driver:
        while not done.exists():
            assert driver.poll() is None, "the trainer ended"
            time.sleep(0.2)
        figures = f"{time.monotonic() - began:.1f}", f"{megabytes(driver.pid, 'VmHWM'):,.0f}"
        driver.wait()
    row("A `TorchTrainer`'s first batch of 32, with 100 epochs", "240,000", *figures)
