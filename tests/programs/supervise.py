"""Loads one clip in a supervised child, with faulty decoding and a long deadline."""

import sys

from raypipe.worker.supervisor import run_in_children
from tests.worker.test_supervisor import WORK

run_in_children(WORK, [{"key": "a", "path": sys.argv[1]}], timeout_seconds=600)
