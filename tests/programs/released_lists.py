"""Runs a job on each manifest that it is given, with the calls of release 0.2.0."""

import sys
from pathlib import Path

import raypipe
from raypipe import ClipSpec, Job


def job_for(manifest, **settings):
    clip = ClipSpec(frames=1, size=16, audio=None)
    output = Path(manifest).with_suffix(".out")
    common = {"shard_size": 1, "decoder": "cpu", "max_actors": 1, "progress": False}
    return Job(manifest=manifest, output=output, clip=clip, **common | settings)


if __name__ == "__main__":
    raypipe.connect()
    for manifest in sys.argv[1:]:
        raypipe.run(job_for(manifest))
