"""Compares the motion recipe's arrays in a stream and in a Ray Dataset with the loader's."""

import sys

import torch

import raypipe

manifest, out = sys.argv[1:]
job = raypipe.Job.from_yaml("jobs/motion.yaml", manifest=manifest, output=out)
expected = raypipe.ClipLoader(job.clip, "cpu")(raypipe.read_manifest(manifest)[0])
batches = raypipe.stream(job, 2, resources={"CPU": 1}, actors_per_rank=1).iterator()
(batch,) = batches
batches.close()
raypipe.run(job)
(stored,) = raypipe.read_dataset(out).iter_batches(batch_size=2)
for name in job.clip.array_names:
    for found in (batch[name][0], torch.tensor(stored[name][0])):
        torch.testing.assert_close(found, expected[name])
print("same", *job.clip.array_names[-4:], batch["ok"].tolist())
