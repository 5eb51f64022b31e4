"""Decodes the files that it is given as a trainer does, with a timeout of one second."""

import sys

from raypipe import ClipSpec
from tests.support.ranks import local_rank

spec = ClipSpec(frames=2, size=32, audio=None)
list(local_rank(sys.argv[1:], spec, "trainer", "nvdec", timeout_seconds=1)[0])
