"""Loads a folder's pickled rows through each entry point that uses Ray, and saves the draws."""

import pickle
import sys
from pathlib import Path

import numpy as np
import torch

import raypipe


def add_noise(sample):
    return sample | {"noise": torch.rand(2)}


AUGMENT = {"random_resized_crop": True, "flip": 0.5}
SPEC = raypipe.ClipSpec(
    sampler="segments", frames=4, size=32, audio=None, augment=AUGMENT, transform=add_noise
)


def draws_in(samples):
    """Return all that is random in each sample: its frames, crop, flip and transform's draws."""
    names = ("frame_indices", "crop_box", "flipped", "noise")
    return [[np.asarray(each[name]).tolist() for name in names] for each in samples]


def samples_of(batches):
    samples = []
    for batch in batches:
        for at in batch["ok"].nonzero().flatten():
            samples.append({name: batch[name][at] for name in batch if name != "epoch"})
    return samples


def main(folder):
    import ray.data

    rows = pickle.loads((folder / "rows").read_bytes())
    rows = [row | {"n": at} for at, row in enumerate(rows)]
    job = raypipe.Job(manifest=rows, output=folder / "out", clip=SPEC, max_actors=1)
    raypipe.connect()
    raypipe.run(job)
    batches = raypipe.stream(job, 3, actors_per_rank=1).iterator()
    samples = {"run": raypipe.read_shards(folder / "out"), "stream": samples_of(batches)}
    batches.close()
    one_block = ray.data.from_items(rows, override_num_blocks=1)
    for name, source in [("read_clips", rows), ("read_clips on a Dataset", one_block)]:
        samples[name] = raypipe.read_clips(source, SPEC, max_actors=1).take_all()
    draws = {name: draws_in(sorted(samples[name], key=lambda each: each["n"])) for name in samples}
    (folder / "draws").write_bytes(pickle.dumps(draws))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
