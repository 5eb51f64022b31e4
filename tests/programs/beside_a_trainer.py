"""Streams to a slow trainer that holds the whole node, and counts the clips decoded."""

import os
import sys
import time
from pathlib import Path

import ray

import raypipe

manifest, log = sys.argv[1:]


def noting(timeline, generator):
    with open(log, "a") as file:
        print(os.getpid(), file=file)
    return [4]


@ray.remote(num_cpus=1, num_gpus=1)
def trainer(batches):
    batch = next(iter(batches))
    while len(Path(log).read_text().split()) < 18:
        time.sleep(0.1)
    time.sleep(2)
    pids = Path(log).read_text().split()
    return batch["decoder"], len(pids), len(set(pids))


ray.init("local", num_cpus=1, num_gpus=1, include_dashboard=False)
clip = raypipe.ClipSpec(sampler=noting, size=32, audio=None)
job = raypipe.Job(manifest=manifest, clip=clip, decoders_per_actor=2)
print(*ray.get(trainer.remote(raypipe.stream(job, 3).iterator())))
