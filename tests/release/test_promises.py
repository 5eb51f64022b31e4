"""The two promises to users, checked against the released code itself, from git's history."""

import io
import json
import pickle
import subprocess
import tarfile

import numpy as np
import pytest
import torch

from raypipe import ClipSpec, ShardDataset, read_shards
from tests.support.jobs import REPOSITORY, helper, raypipe, results_in, snapshot, write_manifest
from tests.support.shards import write_shards

RELEASE = "1a918ac"
CURRENT = {"environment": {"PYTHONPATH": str(REPOSITORY)}}


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """The options with which a program imports the released raypipe."""
    archive = subprocess.run(
        ["git", "archive", RELEASE, "raypipe"], cwd=REPOSITORY, capture_output=True
    )
    if archive.returncode:
        pytest.skip(f"this checkout's history lacks {RELEASE}")
    folder = tmp_path_factory.mktemp("released")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        tar.extractall(folder, filter="data")
    return {"environment": {"PYTHONPATH": str(folder)}, "cwd": folder}


@pytest.fixture
def manifest(awkward, tmp_path):
    names = ["b_frames.mp4", "rotate_90.mp4", "audio_late.mp4", "broadcast.ts", "empty.mp4"]
    rows = [{"path": awkward / name, "label": at, "video": "mine"} for at, name in enumerate(names)]
    rows[2] |= {"start": 0.5, "end": 2.25}
    return write_manifest(tmp_path / "m.jsonl", rows)


def assert_same(new, old, where=""):
    assert type(new) is type(old), where
    if isinstance(old, dict):
        assert new.keys() == old.keys(), where
        for name in old:
            assert_same(new[name], old[name], f"{where}/{name}")
    elif isinstance(old, list | tuple):
        for pair in zip(new, old, strict=True):
            assert_same(*pair, where)
    elif isinstance(old, np.ndarray | torch.Tensor):
        assert new.dtype == old.dtype, where
        assert np.array_equal(new, old), where
    else:
        assert new == old, where


def test_a_released_program_gives_the_same_samples(released, manifest, tmp_path):
    def run(options):
        raypipe(manifest, tmp_path / "results", program=helper("public_api"), **options)
        return pickle.loads((tmp_path / "results").read_bytes())

    (old_file, old_names, old), (new_file, new_names, new) = run(released), run(CURRENT)
    assert old_file.startswith(str(released["cwd"]))
    assert new_file.startswith(str(REPOSITORY))
    for name, parameters in old_names.items():
        assert new_names[name][: len(parameters)] == parameters, name
        assert all("empty" not in default for _, _, default in new_names[name][len(parameters) :])
    assert_same(new, old)


@pytest.mark.ray
@pytest.mark.parametrize(
    "shard_format", ["parquet", pytest.param("webdataset", marks=pytest.mark.slow)]
)
def test_a_released_job_resumes_and_grows(shard_format, released, manifest, awkward, tmp_path):
    out = tmp_path / "out"
    arguments = (manifest, out, shard_format, tmp_path / "state.json")
    old = raypipe(*arguments, program=helper("job_and_stream"), **released)
    whole, samples = results_in(out), list(read_shards(out))
    assert [each.get("window_index") for each in samples] == [0, 1, 0, 1, None, 0, 1]
    # A killed run leaves shards without a receipt, and rows without a shard.
    for shard in sorted(out.glob("shard-*"))[1::2]:
        (out / "_receipts" / f"{shard.stem}.json").unlink()
    sorted(out.glob("shard-*"))[1].unlink()
    before = snapshot(out)

    new = raypipe(*arguments, program=helper("job_and_stream"), **CURRENT)
    assert (new.answers, len(new.answers)) == (old.answers, 3)
    assert results_in(out) == whole
    assert all(snapshot(out)[each] == before[each] for each in sorted(out.glob("shard-*"))[::2])
    assert_same(list(read_shards(out)), samples)
    assert_same(list(ShardDataset(out)), samples)

    # The new row comes first, so that the old ones can only be found in the shards.
    grown = tmp_path / "grown.jsonl"
    row = {"path": str(awkward / "plain.mp4"), "label": 9, "end": 1.0}
    grown.write_text(f"{json.dumps(row)}\n{manifest.read_text()}")
    before = snapshot(out)
    raypipe(grown, out, shard_format, "append", program=helper("job_and_stream"), **CURRENT)
    *kept, added = ShardDataset(out)
    assert_same(kept, samples)
    assert added["label"] == 9
    assert all(snapshot(out)[each] == before[each] for each in before if "shard-" in each.name)
    assert "newer raypipe" in raypipe("status", out, expect=2, **released).stderr


def test_the_released_reader_refuses_typed_columns(released, awkward, tmp_path):
    write_shards(tmp_path, awkward, [{}], ClipSpec(frames=1, size=16), array_format="arrow")
    program = ("-c", "import raypipe, sys; list(raypipe.read_shards(sys.argv[1]))")
    assert "newer raypipe" in raypipe(tmp_path, program=program, expect=1, **released).stderr
    raypipe(tmp_path / "shard-00000.parquet", program=program, expect=1, **released)
