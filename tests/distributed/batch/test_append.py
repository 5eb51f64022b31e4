"""`--append` and typed columns, through the command."""

import shutil

import duckdb
import pytest

from raypipe import read_shards
from raypipe.cli import main
from tests.support.executors import InProcessExecutor
from tests.support.jobs import (
    PROGRAMS,
    SMALL,
    raypipe,
    results_in,
    snapshot,
    started,
    wait_for,
)
from tests.support.media import numbers_in

pytestmark = pytest.mark.ray


def add(folder, awkward, names):
    folder.mkdir(exist_ok=True)
    for name in names:
        shutil.copy(awkward / "plain.mp4", folder / name)


def test_a_killed_append_ends_as_an_undisturbed_one(awkward, tmp_path, monkeypatch, capsys):
    videos, out = tmp_path / "videos", tmp_path / "out"
    add(videos, awkward, ["b.mp4", "drop.mp4", "m.mp4"])
    (videos / "a.mp4").write_text("<html>")
    shutil.copy(PROGRAMS / "embed.py", tmp_path)
    settings = [*SMALL, "--set=array_format=arrow", "--set=clip.transform=embed:embed"]
    settings += ["--set=max_actors=1", "--shard-size=1"]

    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("raypipe.distributed.batch.run.RayExecutor", lambda _: InProcessExecutor())

    def run(folder, *flags, expect=0):
        """Only the killed run and the one after it use Ray. The others are in this process."""
        assert main(["run", str(videos), str(folder), *settings, *flags]) == expect
        return capsys.readouterr()

    assert "4 rows: 2 ok, 1 failed, 1 dropped" in run(out).out
    old = {path: facts for path, facts in snapshot(out).items() if "shard-" in path.name}
    add(videos, awkward, ["b.mov", *(f"c{at:02}.mp4" for at in range(30))])
    assert "--append to add the new rows" in run(out, expect=2).err
    whole = shutil.copytree(out, tmp_path / "whole")
    assert "35 rows: 33 ok" in run(whole, "--append").out

    with started("run", videos, out, *settings, "--append", cwd=tmp_path):
        wait_for((out / "_receipts" / "shard-00005.json").exists, "two appended shards")
    assert not (out / "shard-00034.parquet").exists()
    add(videos, awkward, ["a.mp4", "c00b.mp4"])
    resumed = raypipe("run", videos, out, *settings, "--append", "--retry-failed", cwd=tmp_path)
    assert "36 rows: 35 ok, 0 failed, 1 dropped" in resumed.stdout

    changed = {path.name for path in old if snapshot(out)[path] != old[path]}
    assert changed == {"shard-00000.parquet", "shard-00000.json"}
    differing = results_in(whole).items() - results_in(out).items()
    assert {name for name, _ in differing} == {"shard-00000.parquet", "_failures.jsonl"}
    query = "count(*), count(DISTINCT path), min(list_cosine_similarity(vector, vector))"
    found = duckdb.sql(f"SELECT {query} FROM '{out}/shard-*.parquet'").fetchall()[0]
    assert found == (35, 35, pytest.approx(1))
    assert all(numbers_in(e["video"]) == e["frame_indices"].tolist() for e in read_shards(out))
    before = snapshot(out)
    run(out)
    assert all(snapshot(out)[path] == before[path] for path in before if "shard-" in path.name)
