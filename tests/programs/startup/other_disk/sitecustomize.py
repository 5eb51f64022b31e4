"""Gives Ray's workers a disk of their own at HIDDEN, as another node's would have."""

import os
import sys


def hiding(real):
    return lambda path: real(path) and not str(path).startswith(open(os.environ["HIDDEN"]).read())


if any("default_worker" in each for each in sys.orig_argv[:3]):
    os.path.exists, os.path.isdir = hiding(os.path.exists), hiding(os.path.isdir)
