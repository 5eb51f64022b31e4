"""`read_clips` in pipelines of Ray Data's own operators."""

import pickle
import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from raypipe import ClipLoader, ClipSpec, ConfigError, read_clips
from raypipe.distributed.batch.shared_state import SharedState
from raypipe.synthetic import write_clip
from tests.support import models
from tests.support.jobs import REPOSITORY, helper, raypipe, write_manifest
from tests.support.media import numbers_in


def run(awkward, folder, *pipelines, **options):
    raypipe(awkward, folder, *pipelines, program=helper("read_clips"), **options)
    return pickle.loads((folder / "results").read_bytes())


def by(name, rows):
    return sorted(rows, key=lambda row: row[name])


@pytest.mark.ray
def test_sources_failures_and_other_operators(shared_head, awkward, tmp_path):
    pipelines = ("flagged", "from_a_dataset", "with_a_transform", "refusals")
    results = run(awkward, tmp_path, *pipelines, environment=shared_head.environment)

    rows, batch = by("n", results["flagged"][0]), results["flagged"][1]
    assert [row["error"].partition(":")[0] for row in rows] == ["empty", "", "", "missing", ""]
    assert {row["manifest_ok"] for row in rows} == {"mine"}
    for row in rows:
        if row["ok"]:
            direct = ClipLoader(ClipSpec(frames=3, size=(48, 64)), "cpu", arrays="numpy")(
                row["path"]
            )
            assert all(np.array_equal(row[name], direct[name]) for name in direct)
            assert numbers_in(row["video"]) == row["frame_indices"].tolist()
        else:
            assert not row["video"].any()
    assert (batch["video"].shape, batch["video"].dtype) == ((5, 3, 3, 48, 64), torch.uint8)
    assert (batch["audio"].shape, int(batch["ok"].sum())) == ((5, 128, 1024), 3)
    assert sorted(pq.read_table(tmp_path / "written", columns=["n"])["n"].to_pylist()) == [1, 2, 4]

    of_bytes, kind, (of_path,) = results["from_a_dataset"]
    of_bytes = by("n", of_bytes)
    assert kind == pa.int8()
    assert [row["error"].partition(":")[0] for row in of_bytes] == ["", "empty", "unreadable"] * 2
    assert [row["thumbnail"] for row in of_bytes[:3]] == [None, b"a", None]
    assert of_bytes[0]["timestamps"][0] >= 1 > of_bytes[3]["timestamps"][0]
    assert "manifest_video" not in of_bytes[0]
    assert (of_path["key"], of_path["file"]) == ("my.key", "plain.mp4")
    assert of_path["path"] == str(awkward / "plain.mp4")

    rows = by("key", results["with_a_transform"])
    assert [(row["key"], row["n"], row["error"][:7]) for row in rows if row["key"][0] in "bp"] == [
        ("b_frames", 0, "dropped"),
        ("broadcast", 40, ""),
        ("plain", 10, ""),
    ]
    assert all(row["mean"].shape == (3,) and "video" not in row for row in rows)

    assert "DecodeError" in results["refusals"][0]
    _, over_budget, nothing_loads = results["refusals"]
    assert "FailureBudgetError" in over_budget
    assert "FailureBudgetError" in nothing_loads


@pytest.mark.ray
def test_a_killed_actor_loses_and_doubles_no_row(shared_head, awkward, tmp_path):
    results = run(awkward, tmp_path, "killed_actor", environment=shared_head.environment)
    assert (tmp_path / "killed").exists()
    assert sorted(results["killed_actor"]) == [f"k{at:03}" for at in range(120)]


@pytest.mark.ray
@pytest.mark.slow
def test_trainers_that_hold_every_core_get_whole_epochs(awkward, tmp_path):
    ranks = run(awkward, tmp_path, "training")["training"]
    keys = [f"k{at:03}" for at in range(12)]
    orders, boxes = [], []
    for first, second in zip(*ranks, strict=True):
        orders.append(first["stored"] + second["stored"])
        assert sorted(orders[-1]) == keys
        for name in ("clips", "shards"):
            assert sorted(row["key"] for row in first[name] + second[name]) == keys
        boxes.append([row["crop_box"] for row in by("key", first["shards"] + second["shards"])])
    assert keys != orders[0] != orders[1]
    assert (np.array(boxes[0]) != boxes[1]).any(axis=1).sum() > 9


@pytest.mark.ray
@pytest.mark.slow
def test_one_actor_for_each_engine(standin, awkward, tmp_path):
    rows = run(awkward, tmp_path, "engines", environment=standin.environment(ENGINES=2))["engines"]
    assert [(row["decoder"], numbers_in(row["video"])) for row in rows] == [("nvdec", [0, 7])] * 120
    assert Counter(path.name.split()[1] for path in tmp_path.glob("decoder *")) == {"0": 2, "1": 2}


@pytest.mark.ray
@pytest.mark.skipif(not (models.CACHE / "complete").exists(), reason="the models cannot be had")
@pytest.mark.slow
def test_the_example_finds_a_clips_twin(tmp_path):
    clips = {
        "a": (0.0, 220),
        "b": (0.33, 880),
        "c": (0.6, 3000),
        "twin": (0.01, 225),
        "x": (0, 220),
    }
    for name, (hue, tone_hz) in clips.items():
        write_clip(tmp_path / f"{name}.mp4", hue, tone_hz, seconds=2)
    (tmp_path / "broken.mp4").write_text("<html>")
    rows = [{"path": f"{name}.mp4", "label": name} for name in (*clips, "broken")]
    command = raypipe(
        *(write_manifest(tmp_path / "m.jsonl", rows), tmp_path / "out", "--skip-label=x"),
        program=(str(REPOSITORY / "jobs" / "embed_and_search.py"),),
        environment={"HF_HUB_CACHE": str(models.CACHE)},
    )
    found = {line.partition(":")[0]: float(line.split()[-1]) for line in command.answers}
    assert sorted(found) == ["b", "c", "twin"]
    assert next(iter(found)) == max(found, key=found.get) == "twin"
    table = pq.read_table(tmp_path / "out")
    assert (len(table["looks"][0]), table["looks"].type.value_type) == (384, pa.float32())


def test_a_row_that_fails_in_every_pass_counts_once():
    state = SharedState(manifest_rows=1000)
    bad_keys = [f"k{at}" for at in range(250)]
    for _ in range(3):
        assert state.count(250, bad_keys).failed == 250
        assert state.count(750, []).failed == 250
    assert state.count(1, ["another"])[:2] == (251, 1000)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"errors": "skip"}, "errors should be"),
        ({"max_actor": 1}, "did you mean 'max_actors'"),
        ({"max_failed": 2}, "max_failed"),
        ({"epoch": -1}, "epoch"),
    ],
)
def test_bad_settings_are_refused_before_ray_starts(settings, message):
    with pytest.raises(ConfigError, match=message):
        read_clips(["a.mp4"], **settings)


@pytest.mark.ray
def test_a_success_prints_nothing_of_rays_but_its_warnings(awkward, tmp_path):
    log = tmp_path / "own.log"
    command = raypipe(awkward / "plain.mp4", log, program=helper("quiet_success"))
    assert command.answers == ["1"]
    assert "A real warning" in command.stderr
    # A full disk or a small /dev/shm may bring further warnings.
    assert not re.search(r"INFO|ERROR| E \d+ \d+\] core_worker", command.stdout + command.stderr)
    assert "Starting execution" in log.read_text()
