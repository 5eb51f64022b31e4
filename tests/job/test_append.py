"""Whole appends, on the local executor."""

import shutil

import pytest

from raypipe import ClipDataset, ClipSpec, ConfigError, Job, read_shards
from raypipe.errors import FailureBudgetError
from raypipe.job.run import pack_job
from tests.support.executors import InProcessExecutor, run_locally
from tests.support.jobs import results_in, snapshot
from tests.support.media import numbers_in
from tests.support.shards import unfinish

SPEC = ClipSpec(sampler="segments", frames=2, size=(48, 64), audio=None)


@pytest.fixture
def add(awkward, tmp_path):
    """Puts videos with these names into one folder, and returns it."""

    def add(*names):
        (tmp_path / "videos").mkdir(exist_ok=True)
        for name in names:
            shutil.copy(awkward / "plain.mp4", tmp_path / "videos" / f"{name}.mp4")
        return tmp_path / "videos"

    return add


@pytest.mark.parametrize(
    "settings", [{}, {"format": "webdataset"}, {"array_format": "arrow"}], ids=str
)
def test_an_append_that_was_cut_short_ends_as_an_undisturbed_one(settings, add, tmp_path):
    out = tmp_path / "out"
    settings = settings | {"clip": SPEC}
    run_locally(add("b", "m"), out, **settings)
    old = {path: facts for path, facts in snapshot(out).items() if "shard-" in path.name}
    with pytest.raises(ConfigError, match="--append to add the new rows"):
        run_locally(add("a", "c", "z"), out, **settings)
    run_locally(add(), out, append=True, **settings)
    whole = results_in(out)

    unfinish(out, 3)
    report = run_locally(add("d"), out, append=True, **settings)
    assert (report.rows, report.ok) == (6, 6)
    assert whole.items() < results_in(out).items()
    assert old.items() < snapshot(out).items()
    samples = list(read_shards(out))
    assert [sample["key"] for sample in samples] == list("bmaczd")
    assert all(numbers_in(each["video"]) == each["frame_indices"].tolist() for each in samples)


def test_the_budget_covers_the_old_rows_and_the_new(add, tmp_path):
    out = tmp_path / "out"
    videos = add("a", "b", "c")
    run_locally(videos, out, clip=SPEC)
    (videos / "d.mp4").write_text("<html>")
    assert run_locally(videos, out, clip=SPEC, append=True).failed == 1
    (videos / "e.mp4").write_text("<html>")
    with pytest.raises(FailureBudgetError, match="2 of 5 rows failed"):
        run_locally(videos, out, clip=SPEC, append=True)
    assert run_locally(add("d", "e"), out, clip=SPEC, append=True, retry_failed=True).ok == 5


def test_a_pack_grows(add, tmp_path):
    for name in "ba":
        job = Job(manifest=add(name), output=tmp_path / "pack", append=True, progress=False)
        pack_job(job, InProcessExecutor())
    samples = list(ClipDataset(tmp_path / "pack", ClipSpec(frames=3, size=None), errors="raise"))
    assert [sample["key"] for sample in samples] == ["b", "a"]
    assert all(numbers_in(each["video"]) == each["frame_indices"].tolist() for each in samples)
