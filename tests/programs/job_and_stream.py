"""Runs or resumes a job and a stream, with the calls of release 0.1.0.

It prints the keys and frames of the stream's batches from the saved state on. The first run saves
that state, after one batch.
"""

import json
import sys
from pathlib import Path

import raypipe

manifest, out, shard_format, state_file = sys.argv[1:]
clip = raypipe.ClipSpec(sampler="segments", frames=2, size=32, audio="waveform")
job = raypipe.Job(
    manifest=manifest, output=out, clip=clip, format=shard_format, split_seconds=2, decoder="cpu"
)
batches = raypipe.stream(job, 2, actors_per_rank=1).iterator()
if not Path(state_file).exists():
    next(iter(batches))
    Path(state_file).write_text(json.dumps(batches.state_dict()))
batches.load_state_dict(json.loads(Path(state_file).read_text()))
for batch in batches:
    print("=>", batch["key"], batch["frame_indices"].tolist(), sorted(batch))
batches.close()
raypipe.run(job.model_copy(update={"max_actors": 1}))
