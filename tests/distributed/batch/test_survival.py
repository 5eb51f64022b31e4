"""Kills, interruptions and outages, after which a rerun must give an undisturbed run's bytes."""

import hashlib
import json
import random
import signal
import time

import pytest

from raypipe import read_shards
from tests.support.jobs import (
    SMALL,
    WITHOUT_RAY,
    at_startup,
    failures_in,
    raypipe,
    results_in,
    started,
    wait_for,
    write_manifest,
)
from tests.support.media import Clip, Video

pytestmark = pytest.mark.xdist_group("survival")
SHARDS = 60


@pytest.fixture(scope="module")
def manifest(awkward, tmp_path_factory):
    names = [
        "b_frames.mp4",
        "hevc.mp4",
        "vp9.webm",
        "truncated.mp4",
        "broadcast.ts",
        "vfr.mp4",
        "a.mp4",
    ]
    rows = [{"path": awkward / names[at % 7], "label": at} for at in range(3 * SHARDS)]
    return write_manifest(tmp_path_factory.mktemp("survival") / "m.jsonl", rows)


def job(manifest, out, shard_format="parquet"):
    options = [
        "--set=clip.sampler=segments",
        "--audio=waveform",
        "--max-failed=0.5",
        "--shard-size=3",
    ]
    return ["run", manifest, out, *SMALL, *options, "--format", shard_format]


@pytest.fixture(scope="module")
def undisturbed(manifest):
    """Gives a format's results from the local executor, whose bytes Ray's must have too."""
    results = {}

    def of(shard_format):
        if shard_format not in results:
            out = manifest.parent / shard_format
            raypipe(*job(manifest, out, shard_format), program=WITHOUT_RAY)
            results[shard_format] = results_in(out)
        return results[shard_format]

    return of


class Place:
    """An output folder on disk or in S3, seen without raypipe."""

    def __init__(self, folder, s3=None):
        self._folder, self._s3 = folder, s3
        self.out = f"{s3.root}/out" if s3 else folder

    def _objects(self, prefix):
        return list(self._s3.bucket.objects.filter(Prefix=f"out/{prefix}"))

    def receipts(self):
        if self._s3:
            return len(self._objects("_receipts/shard"))
        return len(list(self._folder.glob("_receipts/shard*")))

    def results(self):
        if not self._s3:
            return results_in(self._folder)
        return {
            each.key.removeprefix("out/"): hashlib.sha256(each.get()["Body"].read()).hexdigest()
            for each in self._objects("shard") + self._objects("_failures")
        }


@pytest.mark.ray
@pytest.mark.parametrize(
    ("storage", "shard_format"),
    [
        ("disk", "parquet"),
        pytest.param("s3", "webdataset", marks=pytest.mark.slow),
        pytest.param("disk", "webdataset", marks=pytest.mark.slow),
        pytest.param("s3", "parquet", marks=pytest.mark.slow),
    ],
)
def test_kill_child_actor_and_driver(
    shard_format, storage, manifest, undisturbed, tmp_path, request
):
    s3 = request.getfixturevalue("s3") if storage == "s3" else None
    place, draw = Place(tmp_path / "out", s3), random.Random(shard_format + storage)
    expected = undisturbed(shard_format)
    if s3:
        s3.fault_rate = 0.05

    def after_more_work():
        target = place.receipts() + draw.randint(1, 4)
        wait_for(lambda: place.receipts() >= target, "more shards")
        time.sleep(draw.uniform(0, 0.1))

    with started(*job(manifest, place.out, shard_format)) as command:
        for victims in (command.decoders, command.actors):
            after_more_work()
            for victim in victims():  # all of them, or the others would finish the job alone
                victim.kill()
            wait_for(command.decoders, "a new decoder")
        after_more_work()
        command.process.kill()
        wait_for(lambda: not command.decoders() and not command.actors(), "orphans to end", 30)
    kept = place.receipts()
    assert 0 < kept < SHARDS

    rerun = raypipe(
        *job(manifest, place.out, shard_format), "--set", f"max_actors={draw.randint(1, 2)}"
    )
    assert f"({kept} finished already)" in rerun.stderr
    assert place.results() == expected
    raypipe("verify", place.out)
    if s3:
        assert set(s3.faults) == {"500", "no answer", "half an answer"}
    else:
        assert not list(place.out.glob("_scratch/*"))


@pytest.mark.ray
def test_second_run_is_refused_and_ctrl_c_leaves_no_process(manifest, undisturbed, tmp_path):
    place = Place(tmp_path / "out")
    with started(*job(manifest, place.out)) as command:
        wait_for(place.receipts, "a shard")
        for decoder in command.decoders():  # so that the job cannot end before it is asked to
            decoder.suspend()
        for extra in ([], ["--overwrite"]):
            assert "another run" in raypipe(*job(manifest, place.out), *extra, expect=2).stderr
        command.process.send_signal(signal.SIGINT)
        command.finish(30)
        wait_for(lambda: not command.family(), "every process to end", 15)
    assert command.status == 130
    assert command.stderr.endswith("interrupted; run the same command to go on\n")
    assert "Traceback" not in command.stderr
    raypipe(*job(manifest, place.out), program=WITHOUT_RAY)
    assert place.results() == undisturbed("parquet")


def test_crashing_and_hanging_clips_each_cost_one_row(standin, make_clip, tmp_path):
    widths = [320, 336, 320, 352, 320]
    rows = [
        {"key": f"row{at}", "path": make_clip(Clip("a.mp4", video=Video(size=(width, 240))))}
        for at, width in enumerate(widths)
    ]
    raypipe(
        *("run", write_manifest(tmp_path / "m.jsonl", rows), tmp_path / "out", *SMALL[:4]),
        *("--shard-size=3", "--max-failed=0.5", "--set=timeout_seconds=4"),
        environment=standin.environment(ENGINES=2, CRASH_WIDTH=336, HANG_WIDTH=352),
        program=WITHOUT_RAY,
    )
    failures = [(each["key"], each["kind"]) for each in failures_in(tmp_path / "out")]
    assert failures == [("row1", "crashed"), ("row3", "timeout")]
    assert [sample["key"] for sample in read_shards(tmp_path / "out")] == ["row0", "row2", "row4"]


@pytest.mark.ray
def test_full_disk_fails_the_job_and_blames_no_clip(manifest, tmp_path):
    out = tmp_path / "out"
    command = raypipe(*job(manifest, out), expect=1, environment=at_startup("full_disk"))
    assert "No space left on device" in command.stderr.splitlines()[-1]
    assert "Traceback" not in command.stderr
    assert json.loads(raypipe("status", out, "--json").stdout)["pending"] == 3 * SHARDS
    assert (failures_in(out), list(out.glob("shard-*"))) == ([], [])


def test_everything_in_s3_through_an_outage(s3, awkward):
    for at in range(20):
        s3.bucket.upload_file(awkward / "plain.mp4", f"data/clip {at}.mp4")
    names = [f"clip {at}.mp4" for at in range(21)]
    s3.bucket.put_object(Key="data/m.csv", Body="\n".join(["path", *names]))
    place = Place(None, s3)
    arguments = ["run", f"{s3.root}/data/m.csv", place.out, *SMALL]
    environment = {"RAYPIPE_RETRY_SECONDS": "1"}
    with started(*arguments, environment=environment, program=WITHOUT_RAY) as command:
        wait_for(place.receipts, "a shard")
        s3.fault_rate = 1
        assert command.finish().status == 1
    assert s3.root in command.stderr.splitlines()[-1]
    assert "Traceback" not in command.stderr

    s3.fault_rate = 0.05
    assert "21 rows: 20 ok, 1 failed" in raypipe(*arguments, program=WITHOUT_RAY).stdout
    assert [sample["key"] for sample in read_shards(place.out)] == [
        f"clip_{at}" for at in range(20)
    ]
