"""Loads one clip in a supervised child, with faulty decoding and a long deadline."""

import sys

from raypipe.sample import ClipRequest
from tests.worker.test_supervisor import WORK, supervising

with supervising(WORK, timeout_seconds=600) as supervisor:
    list(supervisor.answers([ClipRequest({"key": "a", "path": sys.argv[1]})]))
