"""Goes on from the stream's state that released_outputs.py has saved, with the same arguments."""

import pickle
import sys
from pathlib import Path

import raypipe
from tests.programs.released_outputs import job_for, rows_in

videos, folder = map(Path, sys.argv[1:])
_, found = pickle.loads((folder / "found").read_bytes())
state, _ = found["stream"]
job = job_for("typed", rows_in(videos), folder)
batches = raypipe.stream(job, 2, actors_per_rank=1).iterator()
batches.load_state_dict(state)
(folder / "resumed").write_bytes(pickle.dumps(list(batches)))
batches.close()
