"""Cameras, a WAV file and boxes through `run`, `stream` and `read_clips`."""

import pickle

import pytest

from tests.support.cameras import assert_in_step, camera_row, camera_spec, samples_in
from tests.support.jobs import helper, raypipe, write_manifest


@pytest.mark.ray
def test_every_entry_point_keeps_them_in_step(shared_head, make_clip, tmp_path):
    rows = [
        camera_row(make_clip, key="a", boxes=[[0, 0, 0.5, 0.5]], action=[0.5, 1.0]),
        camera_row(make_clip, key="b", boxes=[], action=[1.5, 2.0]),
    ]
    write_manifest(tmp_path / "rows.jsonl", rows)
    (tmp_path / "spec").write_bytes(pickle.dumps(camera_spec(boxes="boxes")))
    raypipe(tmp_path, program=helper("several_files"), environment=shared_head.environment)
    found, batch, refusals = pickle.loads((tmp_path / "results").read_bytes())

    for name, samples in (found | {"stream": list(samples_in(batch))}).items():
        boxes = {e["key"]: e["boxes_front"][e["boxes_valid_front"]].tolist() for e in samples}
        assert boxes == {"a": [[0, 0, 48, 36]], "b": []}, name
        for sample in samples:
            assert_in_step(sample)
    assert sorted(batch["action"].tolist()) == [[0.5, 1], [1.5, 2]]
    assert [text.split()[0] for text in refusals] == ["read.where", "read.dataset"]
