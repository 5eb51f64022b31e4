"""Leaves a stream's iterator in mid-epoch, and counts the decoder processes before and after."""

import sys

import psutil
import ray

import raypipe
from tests.support.jobs import wait_for


def decoders():
    family = psutil.Process().children(recursive=True)
    titles = (each.as_dict(["cmdline"])["cmdline"] or [] for each in family)
    return sum("# raypipe decoder" in " ".join(title) for title in titles)


ray.init("local", num_cpus=1, include_dashboard=False)
clip = raypipe.ClipSpec(frames=1, size=32, audio=None)
stream = raypipe.stream(raypipe.Job(manifest=sys.argv[1], clip=clip, decoder="cpu"), 1)
batches = iter(stream.iterator())
next(batches)
print("=>", decoders())
del batches
wait_for(lambda: not decoders(), "the decoders to end", 60)
print("=>", decoders())
