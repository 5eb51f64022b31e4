"""Runs the command, then prints its status and which of Ray and torch it has loaded."""

import sys

import raypipe.cli

print(raypipe.cli.main(), {"ray", "torch"} & set(sys.modules))
