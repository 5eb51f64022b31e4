"""Streams by buckets and weights, and prints whether a DataLoader gives the same batches."""

import sys

from torch.utils.data import DataLoader

import raypipe

spec = raypipe.ClipSpec(sampler="random_frame", buckets=[(16, 24), (24, 16)], audio=None)
job = raypipe.Job(
    manifest=sys.argv[1], read={"classes": ["wide", "tall"]}, clip=spec, decoder="cpu"
)


def contents(batches):
    names = ("row", "label", "frame_indices", "frame_size")
    return [[batch[name][batch["ok"]].tolist() for name in names] for batch in batches]


batches = raypipe.stream(job, 2, weights="balanced", actors_per_rank=1).iterator()
next(rest := iter(batches))
state, streamed = batches.state_dict(), contents(rest)
batches.load_state_dict(state)
print("=>", contents(batches) == streamed)
batches.close()

dataset = raypipe.ClipDataset(job.manifest, spec, options=job.read)
sampler = raypipe.ClipSampler(dataset, 2, weights="balanced")
sampler.load_state_dict(state)
loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=raypipe.collate)
print("=>", contents(loader) == streamed)
pairs = {str((set(labels), *set(map(tuple, sizes)))) for _, labels, _, sizes in streamed}
print("=>", *sorted(pairs))
