"""Takes rows of several files through the entry points that need Ray, and pickles the samples."""

import json
import pickle
import sys
from pathlib import Path

import ray.data

import raypipe

folder = Path(sys.argv[1])
spec = pickle.loads((folder / "spec").read_bytes())
manifest = folder / "rows.jsonl"
job = raypipe.Job(manifest=manifest, output=folder / "out", clip=spec, max_actors=1)
raypipe.connect()
raypipe.run(job)
samples = {"run": list(raypipe.read_shards(folder / "out"))}
batches = raypipe.stream(job, 2, actors_per_rank=1).iterator()
(batch,) = batches
batches.close()

rows = [json.loads(line) for line in manifest.read_text().splitlines()]
for row in rows:
    row["wrist"] = Path(row["wrist"]).read_bytes()
blocks = ray.data.from_items(rows, override_num_blocks=2)
samples["read_clips"] = raypipe.read_clips(blocks, spec, max_actors=1).take_all()
refusals = []
for options in ({"where": {"key": "a"}}, {"dataset": "kinetics"}):
    try:
        raypipe.read_clips(blocks, spec, read=options)
    except raypipe.ConfigError as error:
        refusals.append(str(error))
(folder / "results").write_bytes(pickle.dumps((samples, batch, refusals)))
