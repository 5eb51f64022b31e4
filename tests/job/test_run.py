"""Resuming, retrying and the failure budget, on the local executor."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

from raypipe import ClipSpec, ConfigError, JobError, StorageError, read_manifest, read_shards
from raypipe.errors import FailureBudgetError
from raypipe.job.report import report_of
from raypipe.shards.output import Output
from raypipe.worker.executor import LocalExecutor
from tests.clips.test_long_videos import CLIPS
from tests.support.executors import make_pack, run_locally
from tests.support.jobs import failures_in, results_in, snapshot
from tests.support.media import numbers_in
from tests.support.shards import unfinish

SPEC = ClipSpec(frames=4, size=(48, 64), audio=None)


@pytest.fixture(params=["parquet", "webdataset"])
def shard_format(request):
    return request.param


@pytest.fixture
def rows(awkward):
    names = ["plain.mp4", "vfr.mp4", "empty.mp4", "hevc.mp4", "b_frames.mp4", "vp9.webm"]
    return [{"path": str(awkward / name), "label": at} for at, name in enumerate(names)]


def rewritten(out, before):
    """Return the names of the shards that have been written since a `snapshot`."""
    now = snapshot(out)
    return {shard.stem for shard in out.glob("shard-*") if now[shard] != before.get(shard)}


def test_a_rerun_writes_only_what_is_missing_or_damaged(shard_format, rows, tmp_path):
    settings = {"clip": SPEC.model_copy(update={"sampler": "segments"}), "format": shard_format}
    run_locally(rows, tmp_path, workers=2, **settings)
    whole = results_in(tmp_path)
    unfinish(tmp_path, 0)
    (tmp_path / "_receipts" / "shard-00001.json").unlink()
    (tmp_path / "_receipts" / "shard-00002.json").write_text("{")
    os.truncate(next(tmp_path.glob("shard-00003.*")), 1000)
    before = snapshot(tmp_path)

    report = run_locally(rows, tmp_path, **settings)
    assert (report.ok, report.failed, report.pending) == (5, 1, 0)
    assert rewritten(tmp_path, before) == {f"shard-0000{at}" for at in range(4)}
    assert results_in(tmp_path) == whole


def test_a_finished_job_starts_no_worker_and_changes_nothing(rows, tmp_path, monkeypatch):
    first = run_locally(rows, tmp_path, clip=SPEC)
    before = snapshot(tmp_path)
    monkeypatch.delattr(LocalExecutor, "start")
    assert run_locally(rows, tmp_path, clip=SPEC) == first
    assert snapshot(tmp_path) == before


def test_another_job_is_refused_with_the_difference(rows, tmp_path):
    run_locally(rows, tmp_path, clip=SPEC)
    before = snapshot(tmp_path)
    for manifest, settings, message in [
        (rows, {"clip": SPEC.model_copy(update={"frames": 8})}, "clip.frames was 4 and is now 8"),
        (rows, {"format": "webdataset"}, 'format was "parquet"'),
        (rows, {"shard_size": 2}, "shard_size was 1 and is now 2"),
        (rows[1:], {}, "had 6 rows and now has 5"),
        ([rows[0] | {"label": 7}, *rows[1:]], {}, "has other values in its columns"),
        (rows[::-1], {}, "the manifest's rows"),
    ]:
        with pytest.raises(ConfigError, match=message):
            run_locally(manifest, tmp_path, **{"clip": SPEC} | settings)
    assert snapshot(tmp_path) == before


def test_overwrite_removes_only_our_files(rows, tmp_path):
    run_locally(rows, tmp_path, clip=SPEC)
    for name in ("notes.txt", "shard-notes.parquet", "_receipts/mine.json"):
        (tmp_path / name).write_text("mine")
    settings = {"format": "webdataset", "frame_format": "jpeg", "overwrite": True}
    run_locally(rows[:1], tmp_path, clip=SPEC, **settings)
    files = [str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()]
    assert sorted(files) == [
        *(".huggingface.yaml", "_failures.jsonl", "_job.json"),
        *("_keys/from-00000.json", "_origins/shard-00000.json"),
        *("_receipts/mine.json", "_receipts/shard-00000.json"),
        *("notes.txt", "shard-00000.tar", "shard-notes.parquet"),
    ]
    (sample,) = read_shards(tmp_path)
    assert numbers_in(sample["video"]) == [9, 28, 46, 65]


def test_the_budget_and_retry_failed(shard_format, awkward, tmp_path):
    names = [f"{at}.mp4" for at in range(6)]
    for name in names[::2]:
        shutil.copy(awkward / "plain.mp4", tmp_path / name)
    out = tmp_path / "out"

    def run(**settings):
        settings |= {"clip": SPEC, "root": tmp_path, "shard_size": 4, "format": shard_format}
        return run_locally(names, out, **settings)

    for _ in range(2):
        with pytest.raises(FailureBudgetError, match="3 of 6 rows failed, over the limit of 25%"):
            run()
    assert run(max_failed=0.5).failed == 3

    for name in ("1.mp4", "5.mp4"):
        shutil.copy(awkward / "vfr.mp4", tmp_path / name)
    (tmp_path / "0.mp4").unlink()  # Its sample is stored already, and must not be lost.
    run(retry_failed=True)
    samples = list(read_shards(out))
    assert [sample["key"] for sample in samples] == ["0", "1", "2", "4", "5"]
    assert [numbers_in(sample["video"])[-1] for sample in samples] == [65, 39, 65, 65, 39]
    assert [each["key"] for each in failures_in(out)] == ["3"]


def test_a_job_far_past_its_budget_stops_and_keeps_its_shards(awkward, tmp_path):
    paths = [awkward / "plain.mp4", awkward / "empty.mp4"] * 2000
    with pytest.raises(FailureBudgetError) as caught:
        run_locally(paths, tmp_path, clip=SPEC, max_failed=0.002, shard_size=10)
    report = caught.value.report
    assert 0 < report.ok == len(list(read_shards(tmp_path))) < 100
    assert report.failed == len(failures_in(tmp_path)) > 8

    before = snapshot(tmp_path)
    with pytest.raises(FailureBudgetError):
        run_locally(paths, tmp_path, clip=SPEC, max_failed=0.002, shard_size=10)
    assert not rewritten(tmp_path, before)


def test_a_job_that_was_stopped_by_its_budget_goes_on_once_the_files_are_there(awkward, tmp_path):
    paths = [awkward / "mpeg4.avi", tmp_path / "late.avi"] * 100
    settings = {"clip": ClipSpec(frames=1, size=16, audio=None), "max_failed": 0.02}
    with pytest.raises(FailureBudgetError) as caught:
        run_locally(paths, tmp_path / "out", **settings)
    assert caught.value.report.pending
    shutil.copy(awkward / "mpeg4.avi", tmp_path / "late.avi")
    assert run_locally(paths, tmp_path / "out", retry_failed=True, **settings).ok == 200


def stop_at_label_3(sample):
    if sample["label"] == 3 and (how := os.environ.get("STOP")):
        if how == "interrupt":
            os.kill(int(os.environ["JOB_PID"]), signal.SIGINT)
            signal.pause()
        raise ValueError("a bug")
    return sample


@pytest.mark.parametrize(("how", "error"), [("bug", JobError), ("interrupt", KeyboardInterrupt)])
def test_a_job_that_is_stopped_blames_no_clip_and_resumes(how, error, rows, tmp_path, monkeypatch):
    clip = SPEC.model_copy(update={"transform": stop_at_label_3})
    monkeypatch.setenv("STOP", how)
    monkeypatch.setenv("JOB_PID", str(os.getpid()))
    # A test run that was started in the background ignores Ctrl-C.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(error):
            run_locally(rows, tmp_path, clip=clip)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert [Path(each["path"]).name for each in failures_in(tmp_path)] == ["empty.mp4"]
    assert report_of(Output.open(tmp_path)).pending

    monkeypatch.delenv("STOP")
    run_locally(rows, tmp_path, clip=clip)
    assert [sample["label"] for sample in read_shards(tmp_path)] == [0, 1, 3, 4, 5]


def test_a_packs_shard_that_has_vanished_stops_the_job_and_fails_no_row(awkward, tmp_path):
    make_pack([awkward / "mpeg4.avi"] * 5, tmp_path / "pack", short_side=64)
    rows = read_manifest(tmp_path / "pack")
    (tmp_path / "pack" / "shard-00001.tar").unlink()
    with pytest.raises(StorageError, match=r"shard-00001\.tar"):
        run_locally(rows, tmp_path / "out", clip=SPEC)
    report = report_of(Output.open(tmp_path / "out"))
    assert (report.ok, report.failed, report.pending) == (4, 0, 1)


def test_a_long_video_is_split_over_shards_and_resumes(make_clip, tmp_path):
    path = make_clip(CLIPS["mp4"])
    rows = [{"key": "match", "path": path}, {"key": "late", "path": tmp_path / "late.mp4"}]
    out = tmp_path / "out"
    clip = ClipSpec(fps=2, size=None)
    report = run_locally(rows, out, clip=clip, workers=2)
    assert (report.rows, report.ok, report.failed) == (14, 13, 1)
    samples = list(read_shards(out))
    whole = results_in(out)
    assert [(each["video_key"], each["window_index"]) for each in samples] == [
        ("match", at) for at in range(13)
    ]
    expected = [25 * at // 2 for at in range(260)]
    assert torch.cat([each["frame_indices"] for each in samples]).tolist() == expected
    shown = numbers_in(torch.cat([each["video"] for each in samples]))
    assert shown == [at % 256 for at in expected]
    with pytest.raises(ConfigError, match="split_seconds was 10"):
        run_locally(rows, out, clip=clip, split_seconds=20)

    (out / "shard-00005.parquet").unlink()
    shutil.copy(path, tmp_path / "late.mp4")
    assert run_locally(rows, out, clip=clip, retry_failed=True).failed == 1
    assert "needs splitting" in failures_in(out)[0]["message"]
    assert results_in(out) | {"_failures.jsonl": ""} == whole | {"_failures.jsonl": ""}
