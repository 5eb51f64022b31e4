"""Runs a job and two streams on a Ray whose workers do not see the folder that HIDDEN names."""

import os
import sys
from pathlib import Path

import ray

import raypipe

manifest, out, videos = sys.argv[1:]
ray.init("local", num_cpus=1, include_dashboard=False)
for hidden in (out, videos):
    Path(os.environ["HIDDEN"]).write_text(hidden)
    try:
        raypipe.run(raypipe.Job(manifest=manifest, output=out, decoder="cpu"))
    except raypipe.JobError as error:
        print("=>", error)
for resources in (None, {"CPU": 1}):
    job = raypipe.Job(manifest=manifest, decoder="cpu")
    batches = raypipe.stream(job, 1, resources=resources, actors_per_rank=1).iterator()
    try:
        print("=>", next(iter(batches))["error"])
    except raypipe.JobError as error:
        print("=>", error)
    batches.close()
