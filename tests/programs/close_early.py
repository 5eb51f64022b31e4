"""Closes a stream while calls are in flight."""

import sys
import time

import ray

import raypipe


def slow(timeline, generator):
    time.sleep(1)
    return [0]


ray.init("local", num_cpus=1, include_dashboard=False)
clip = raypipe.ClipSpec(sampler=slow, size=32, audio=None)
job = raypipe.Job(manifest=sys.argv[1], clip=clip, decoder="cpu")
batches = raypipe.stream(job, 1, actors_per_rank=1).iterator()
for _ in range(2):
    print("=>", *next(iter(batches))["ok"].tolist())
    batches.close()
time.sleep(2)  # for Ray to have its say
