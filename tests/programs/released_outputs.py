"""Writes an output of each format with the calls of release 0.2.0, and two saved states.

It takes the folder of the awkward files, a folder to write to, and a URL that serves those files.
It also saves there what it reads back, for a later release to be held to.
"""

import pickle
import sys
from pathlib import Path

import pandas as pd
import torch

import raypipe
from raypipe import ClipDataset, ClipSpec, Job

CLIP = ClipSpec(sampler="segments", frames=2, size=32, audio="waveform")
OUTPUTS = ["listed", "table", "pack", "typed", "appended"]


def rows_in(videos):
    """Rows that the entry points of 0.2.0 each read in their own way."""
    return [
        {"path": str(videos / "b_frames.mp4"), "key": "clip.1", "label": 0, "note": None},
        {"path": str(videos / "rotate_90.mp4"), "key": "clip_1", "label": 1, "note": "a"},
        {"path": str(videos / "plain.mp4"), "label": 2, "start": 0.5, "end": 2.25},
        {"path": str(videos / "plain.mp4"), "label": 3, "start": 0.5, "end": 2.25},
        {"path": str(videos / "empty.mp4"), "key": "empty", "label": 4},
        {"path": str(videos / "broadcast.ts"), "key": "a/b", "label": 5},
    ]


def job_for(name, rows, folder):
    padding = CLIP.model_copy(update={"video_transform": torch.nn.ZeroPad2d(2)})
    settings = {
        "listed": {"clip": padding},
        "table": {"manifest": pd.DataFrame(rows), "format": "webdataset", "split_seconds": 2},
        "pack": {"pack": {"short_side": 64}},
        "typed": {"array_format": "arrow"},
        "appended": {"append": True},
    }
    common = {"manifest": rows, "clip": CLIP, "shard_size": 2, "decoder": "cpu", "max_actors": 1}
    return Job(output=folder / name, progress=False, **common | settings[name])


def samples_in(out):
    if out.name == "pack":
        return list(ClipDataset(out, CLIP, errors="raise"))
    return list(raypipe.read_shards(out))


def job_of_links(url, numbers, folder):
    """0.2.0 told these rows apart only by their order."""
    rows = pd.DataFrame({"path": [f"{url}/plain.mp4?id={at}" for at in numbers], "label": numbers})
    return job_for("appended", rows, folder).model_copy(update={"output": str(folder / "links")})


def main(videos, folder, url):
    rows = rows_in(videos)
    raypipe.connect()
    raypipe.run(job_for("appended", rows[:2], folder))
    for name in OUTPUTS:
        run = raypipe.pack if name == "pack" else raypipe.run
        run(job_for(name, rows, folder))
    found = {name: samples_in(folder / name) for name in OUTPUTS}

    batches = raypipe.stream(job_for("typed", rows, folder), 2, actors_per_rank=1).iterator()
    rest = iter(batches)
    next(rest)
    found["stream"] = batches.state_dict(), list(rest)
    batches.close()
    sampler = raypipe.ClipSampler(ClipDataset(rows, CLIP), 2)
    _, *later = ([draw.row for draw in batch] for batch in sampler)
    found["sampler"] = sampler.state_dict(1), later
    links = job_of_links(url, [1, 2], folder)
    raypipe.run(links.model_copy(update={"append": False}))
    found["links"] = raypipe.ClipSampler(ClipDataset(links.manifest, CLIP), 1).state_dict(1)
    (folder / "found").write_bytes(pickle.dumps((raypipe.__file__, found)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
