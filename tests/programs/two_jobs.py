"""Runs two jobs, each on an embedded Ray, with Ray imported before raypipe."""

import os
import sys

import ray

import raypipe

manifest, out = sys.argv[1:]
home = os.environ["HOME"]


def check_home(timeline, generator):
    assert os.environ["HOME"] == home
    return [0]


before = {name: os.getenv(name) for name in ("HOME", "RAY_AUTH_TOKEN", "RAY_AUTH_MODE")}
for number in "12":
    clip = raypipe.ClipSpec(sampler=check_home, audio=None)
    job = raypipe.Job(manifest=manifest, output=out + number, clip=clip, decoder="cpu")
    print("=>", raypipe.run(job.model_copy(update={"ray_logs": number == "2"})).ok)
print("=>", ray.is_initialized(), before == {name: os.getenv(name) for name in before})
