"""Runs the example files that it is given, on one Ray and with the shards that they read."""

import sys
from pathlib import Path

import raypipe

raypipe.connect()
raypipe.run(raypipe.Job(manifest="videos/list.csv", output="shards"))
raypipe.run(raypipe.Job(manifest="videos/list.csv", output="tars", format="webdataset"))
raypipe.pack(raypipe.Job(manifest="videos/list.csv", output="my_pack"))
for example in sys.argv[1:]:
    exec(compile(Path(example).read_text(), example, "exec"), {"__name__": "__main__"})
    print("ran", example)
