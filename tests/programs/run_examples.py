"""Runs the example files that it is given, one after another."""

import sys
from pathlib import Path

for example in sys.argv[1:]:
    exec(compile(Path(example).read_text(), example, "exec"), {"__name__": "__main__"})
    print("ran", example)
