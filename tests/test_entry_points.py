"""The same rows give the same samples, whichever way they are loaded."""

import pickle
import shutil

import pandas as pd
import pyarrow as pa
import pytest

from raypipe import (
    ClipDataset,
    ClipLoader,
    ClipSampler,
    DecodingLoader,
    Job,
    read_manifest,
    read_shards,
)
from raypipe.job.run import run_job
from tests.programs.ray_entry_points import SPEC, draws_in, samples_of
from tests.support.executors import InProcessExecutor, make_pack
from tests.support.jobs import helper, raypipe, write_manifest

ODD_KEYS = ["clip.1", "clip_1", "a/b c", "-dash", "猫", "twice", "twice", "plain"]


@pytest.fixture
def videos(awkward, tmp_path):
    """Paths whose names are unsafe as keys, or the same in two folders, or listed twice."""
    names = ["cats/1.mp4", "dogs/1.mp4", "take.2 (final).mp4"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(awkward / "plain.mp4", tmp_path / name)
    return [str(tmp_path / name) for name in [*names, names[0]]]


def with_keys(videos, keys=ODD_KEYS):
    return [{"key": key, "path": videos[at % 2]} for at, key in enumerate(keys)]


INPUTS = {
    "paths": lambda videos, folder: videos,
    "dicts with keys": lambda videos, folder: with_keys(videos),
    "dicts with numbers for keys": lambda videos, folder: with_keys(videos, [7, 1.5, -3, 7]),
    "dicts with spans": lambda videos, folder: [{"path": each, "start": 0.5} for each in videos],
    "a DataFrame": lambda videos, folder: pd.DataFrame(with_keys(videos)),
    "an Arrow table": lambda videos, folder: pa.table({"video": videos}),
    "a file": lambda videos, folder: write_manifest(folder / "m.jsonl", with_keys(videos)),
    "a folder": lambda videos, folder: folder,
}


def stored_draws(manifest, out):
    """Stored outputs have to resume, so what a job draws is what the others are held to."""
    run_job(Job(manifest=manifest, output=out, clip=SPEC, progress=False), InProcessExecutor())
    samples = list(read_shards(out))
    draws = draws_in(samples)
    assert len(set(map(repr, draws))) == len(draws) > 2
    return draws


@pytest.mark.parametrize("kind", INPUTS)
def test_entry_points_without_ray(kind, videos, tmp_path, tmp_path_factory):
    manifest = INPUTS[kind](videos, tmp_path)
    outputs = tmp_path_factory.mktemp("outputs")
    expected = stored_draws(manifest, outputs / "shards")
    rows = read_manifest(manifest)
    assert [row["key"] for row in rows] == [each["key"] for each in read_shards(outputs / "shards")]

    dataset = ClipDataset(manifest, SPEC)
    loader = ClipLoader(SPEC, "cpu")
    make_pack(manifest, outputs / "pack", audio="none")
    samples = {
        "a dataset": list(dataset),
        "a dataset of read_manifest's rows": list(ClipDataset(rows, SPEC)),
        "a dataset of a pack": list(ClipDataset(outputs / "pack", SPEC)),
        "a loader's calls": list(map(loader, rows)),
        "a loader's map": list(loader.map(rows if kind in ("a file", "a folder") else manifest)),
    }
    for name, found in samples.items():
        assert draws_in(found) == expected, name


def test_a_decoding_loader_on_nvdec(nvdec, videos, tmp_path):
    dataset = ClipDataset(with_keys(videos), SPEC)
    sampler = ClipSampler(dataset, 3, shuffle=False)
    samples = samples_of(DecodingLoader(dataset, decoder=nvdec, batch_sampler=sampler))
    assert {each["decoder"] for each in samples} == {"nvdec"}
    assert [each["key"] for each in samples] == ODD_KEYS
    assert draws_in(samples) == stored_draws(with_keys(videos), tmp_path / "out")


def test_a_key_comes_back_as_it_was_given_and_draws_as_its_safe_form(videos, tmp_path):
    rows = with_keys(videos, ["clip.1", 7, "a/b"])
    expected = stored_draws(rows, tmp_path / "out")
    assert [each["key"] for each in read_shards(tmp_path / "out")] == ["clip_1", "7", "a_b"]
    loader = ClipLoader(SPEC, "cpu")
    for samples in (ClipDataset(rows, SPEC), map(loader, rows), loader.map(iter(rows))):
        samples = list(samples)
        assert [each["key"] for each in samples] == ["clip.1", 7, "a/b"]
        assert draws_in(samples) == expected


@pytest.mark.ray
def test_entry_points_on_ray(videos, shared_head, tmp_path):
    rows = with_keys(videos)
    (tmp_path / "rows").write_bytes(pickle.dumps(rows))
    raypipe(tmp_path, program=helper("ray_entry_points"), environment=shared_head.environment)
    found = pickle.loads((tmp_path / "draws").read_bytes())
    expected = stored_draws(rows, tmp_path / "local")
    # A Dataset is a table, in which the keys that clash get other hashes than in a list.
    of_table = stored_draws(pa.Table.from_pylist(rows), tmp_path / "table")
    assert found.pop("read_clips on a Dataset") == of_table
    assert found == dict.fromkeys(["run", "stream", "read_clips"], expected)
