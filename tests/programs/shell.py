"""Runs its argument in bash, which stops at the first command that fails."""

import os
import sys

os.execvp("bash", ["bash", "-e", "-c", sys.argv[1]])
