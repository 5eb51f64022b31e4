"""Asks whether a cluster can give a node with three engines."""

import sys

import ray

from raypipe.distributed.capacity import Capacity

ray.init(sys.argv[1], log_to_driver=False)
print("=>", Capacity.read().can_get({"nvdec": 3}))
