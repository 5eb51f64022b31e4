"""Columns of lists of numbers, in a batch."""

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from raypipe import ClipDataset, ClipLoader, ClipSpec, Job, ShardDataset, collate, read_manifest
from raypipe.job.run import run_job
from tests.support.executors import InProcessExecutor, make_pack
from tests.support.media import Clip, Video

SPEC = ClipSpec(frames=1, size=16, audio=None)
ACTIONS = torch.arange(18).reshape(3, 2, 3) / 10


def test_lists_of_one_shape_are_tensors_and_others_stay_lists(awkward, tmp_path):
    columns = {
        "key": ["a", "b", "gone"],
        "path": [str(awkward / "plain.mp4")] * 2 + ["/gone.mp4"],
        "action": pa.array(ACTIONS.tolist(), pa.list_(pa.list_(pa.float32()))),
        "position": [[0.5], [0.1], [2.0]],
        "cell": [[1, 2], [3, 4], [5, 6]],
        "label": [[1], [2], [3]],
        "scores": [[0.5], [1.5], [0.5, 1.5]],
    }
    pq.write_table(pa.table(columns), manifest := tmp_path / "rows.parquet")
    dataset = ClipDataset(manifest, SPEC)
    job = Job(manifest=manifest, output=tmp_path / "out", clip=SPEC, max_failed=1, progress=False)
    run_job(job, InProcessExecutor())
    stored = sorted(ShardDataset(tmp_path / "out"), key=lambda sample: sample["key"])

    for samples in (list(dataset), [dataset[0]], stored):
        batch, count = collate(samples), len(samples)
        dtypes = [batch[name].dtype for name in ("action", "position", "cell")]
        assert dtypes == [torch.float32, torch.float64, torch.int64]
        assert batch["action"].equal(ACTIONS[:count])
        assert batch["position"].tolist() == columns["position"][:count]
        assert batch["label"] == columns["label"][:count]
        assert batch["scores"] == columns["scores"][:count]
    loaded = list(ClipLoader(SPEC, "cpu").map(read_manifest(manifest)[:2]))
    assert collate(loaded)["action"].equal(ACTIONS[:2])


@pytest.mark.parametrize("stored", [None, "parquet", "webdataset", "pack"])
def test_the_arrays_that_pandas_makes_of_lists_stay_numbers(stored, make_clip, tmp_path):
    path = str(make_clip(Clip("a.mp4", video=Video(size=(64, 64), holds=(1,) * 3), audio=None)))
    columns = {"key": ["a", "b"], "path": [path] * 2, "action": ACTIONS[:2].tolist()}
    columns |= {"cell": [[1, 2], [3, 4]], "people": [[[0, 0, 0.5, 1]] * 2, None]}
    rows = pa.table(columns).to_pandas().to_dict("records")
    rows[1] |= {"people": float("nan"), "audio_path": pd.NA}
    spec, out = SPEC.model_copy(update={"boxes": "people"}), tmp_path / "out"
    if stored is None:
        dataset = ClipDataset(rows, spec)
    elif stored == "pack":
        make_pack(rows, out)
        dataset = ClipDataset(out, spec)
    else:
        job = Job(manifest=rows, output=out, clip=spec, format=stored, progress=False)
        run_job(job, InProcessExecutor())
        dataset = ShardDataset(out)
    batch = collate(list(dataset))
    assert batch["action"].equal(ACTIONS[:2])
    assert batch["cell"].tolist() == columns["cell"]
    assert batch["boxes_valid"].tolist() == [[True, True], [False, False]]
