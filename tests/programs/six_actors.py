"""Runs a job on two GPUs of three engines. Its clips wait until all six decoders meet, twice."""

import glob
import os
import sys
import time

import ray
from ray.data._internal.cluster_autoscaler import get_or_create_autoscaling_coordinator

import raypipe

manifest, out, meeting = sys.argv[1:]


def meet_all_six_twice(timeline, generator):
    me = f"{os.environ['CUDA_VISIBLE_DEVICES']}-{os.getpid()}"
    turn = "second" if os.path.exists(f"{meeting}/first {me}") else "first"
    open(f"{meeting}/{turn} {me}", "w").close()
    deadline = time.monotonic() + 150
    while len(glob.glob(f"{meeting}/{turn} *")) < 6:
        assert time.monotonic() < deadline, f"not all six came the {turn} time"
        time.sleep(0.1)
    return [0, 5]


ray.init("local", num_cpus=2, num_gpus=2, include_dashboard=False)
# Ray Data takes the cluster for empty until this actor answers, which a busy machine delays.
get_or_create_autoscaling_coordinator().__ray_call__.remote(lambda self: time.sleep(600))
clip = raypipe.ClipSpec(sampler=meet_all_six_twice, size=32, audio=None)
job = raypipe.Job(
    manifest=manifest, output=out, clip=clip, decoder="nvdec", shard_size=1, timeout_seconds=200
)
print("=>", raypipe.run(job).clips_by_decoder, ray.is_initialized())
