"""A sampler that holds every clip back until the test opens the gate."""

import itertools
import os
import time


def gated(timeline, generator):
    open(os.path.join(os.environ["GATE"], str(os.getpid())), "w").close()
    while not os.path.exists(os.environ["GATE"] + "/../open"):
        time.sleep(0.1)
    return [3, 40]


_calls = itertools.count()


def gated_after_one(timeline, generator):
    return gated(timeline, generator) if next(_calls) else [3, 40]
