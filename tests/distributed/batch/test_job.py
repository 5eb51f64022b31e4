"""Whole jobs, through the command and through Ray."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections import Counter
from ipaddress import ip_address

import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import torch

from raypipe import ClipLoader, ClipSpec, JobError, read_shards
from raypipe.worker.executor import FIRST_CLIPS
from tests.support.jobs import (
    PROGRAMS,
    REPOSITORY,
    SMALL,
    WITHOUT_RAY,
    at_startup,
    failures_in,
    helper,
    raypipe,
    results_in,
    snapshot,
    started,
    wait_for,
    write_manifest,
)
from tests.support.media import Audio, Clip, numbers_in

pytestmark = [pytest.mark.ray, pytest.mark.xdist_group("job")]
SPEC = ClipSpec(frames=4, size=(48, 64))


def status_of(out):
    return json.loads(raypipe("status", out, "--json").stdout)


@pytest.fixture(scope="module")
def finished(awkward, truth, tmp_path_factory):
    """A 100-row job over the awkward files, as (manifest, rows, output folder, command)."""
    folder = tmp_path_factory.mktemp("job")
    names = [*truth, "gone.mp4", *truth, *["plain.mp4"] * 11]
    rows = [{"path": awkward / name, "label": f"{at:03}"} for at, name in enumerate(names)]
    manifest = write_manifest(folder / "m.jsonl", rows)
    return manifest, rows, folder / "out", raypipe("run", manifest, folder / "out", *SMALL)


@pytest.fixture
def copy(finished, tmp_path):
    """The finished job's manifest, and a copy of its output."""
    return finished[0], shutil.copytree(finished[2], tmp_path / "out")


def test_every_row_is_one_sample_or_one_failure(finished, truth):
    _, rows, out, _ = finished
    kinds = [truth.get(row["path"].name, {"error": "missing"})["error"] for row in rows]
    failures, samples = failures_in(out), list(read_shards(out))
    assert [(each["path"], each["kind"]) for each in failures] == [
        (str(row["path"]), kind) for row, kind in zip(rows, kinds, strict=True) if kind
    ]
    assert all(set(each) == {"key", "path", "kind", "message"} for each in failures)
    good = [row for row, kind in zip(rows, kinds, strict=True) if not kind]
    assert len({each["key"] for each in samples + failures}) == 100
    for row, sample in zip(good, samples, strict=True):
        direct = ClipLoader(SPEC, "cpu")(row | {"key": sample["key"]})
        assert sample.keys() == direct.keys()
        torch.testing.assert_close(sample.pop("audio"), direct.pop("audio"), atol=1e-4, rtol=0)
        for name, value in direct.items():
            assert (
                torch.equal(sample[name], value)
                if torch.is_tensor(value)
                else sample[name] == value
            )
    assert pq.read_table(out).num_rows == len(good)


def test_100_rows_keep_every_core_busy(finished):
    shards = status_of(finished[2])["shards_by_actor"]
    assert len(shards) == min(100, len(os.sched_getaffinity(0)))


def test_what_the_command_prints(finished):
    command = finished[3]
    assert command.stdout.startswith("100 rows: 85 ok, 15 failed\n")
    lines = [re.sub(r" \(\d+ s\)$", "", each) for each in command.stderr.splitlines()]
    first, starting, second, *others = dict.fromkeys(lines)
    assert starting == "Starting Ray"
    # A stage that passes between two looks at the pool is not shown.
    known = ["Handing the work to Ray", "Waiting for the actors to start", FIRST_CLIPS]
    stages = [each for each in known if each in others]
    assert stages
    assert others[: len(stages)] == stages
    progress = others[len(stages) :]
    assert first.startswith("100 clips into 100 shards, about 56.1 MB")
    assert second.startswith("Decoding on the CPU")
    line = r"\d+% \d+/100 clips, +[\d.?]+ clips/s, \d+ failed, [\d:?]+ left"
    assert all(re.fullmatch(line, each) for each in progress), progress
    assert "100/100 clips" in progress[-1]


def test_status(finished):
    status = status_of(finished[2])
    assert [status[name] for name in ("rows", "ok", "failed", "pending")] == [100, 85, 15, 0]
    assert status["failures_by_kind"] == Counter(each["kind"] for each in failures_in(finished[2]))
    assert status["clips_by_decoder"] == {"cpu": 85}
    assert all(status["seconds"][stage] > 0 for stage in ("read", "decode", "audio", "write"))
    assert "4 truncated" in raypipe("status", finished[2]).stdout


def test_rerun_of_a_finished_job_changes_nothing_and_starts_no_ray(copy):
    before = snapshot(copy[1])
    for arguments in (["run", *copy, *SMALL], ["status", copy[1]], ["verify", copy[1]]):
        assert raypipe(*arguments, program=helper("command_imports")).stdout.endswith("0 set()\n")
    assert snapshot(copy[1]) == before


def test_another_job_is_refused_with_the_difference(copy):
    manifest, out = copy
    before = snapshot(out)
    printed = raypipe("run", manifest, out, *SMALL, "--frames", "8", expect=2).stderr
    assert "clip.frames was 4 and is now 8" in printed
    assert snapshot(out) == before


def test_verify_finds_damage_and_a_rerun_rebuilds_only_that(copy):
    manifest, out = copy
    whole = results_in(out)
    (out / "shard-00001.parquet").unlink()
    os.truncate(out / "shard-00002.parquet", 1000)
    (out / "_receipts" / "shard-00003.json").write_text("{")
    rotten = out / "shard-00004.parquet"  # a flipped bit, which moves no time stamp
    times, data = rotten.stat(), bytearray(rotten.read_bytes())
    data[5000] ^= 1
    rotten.write_bytes(data)
    os.utime(rotten, ns=(times.st_atime_ns, times.st_mtime_ns))

    damaged = json.loads(raypipe("verify", out, "--json", expect=1).stdout)["damaged"]
    assert list(damaged) == [f"shard-0000{at}.parquet" for at in (1, 2, 3, 4)]
    with pytest.raises(JobError, match=r"shard-00001\.parquet: it is gone"):
        read_shards(out)
    before = snapshot(out)
    raypipe("run", manifest, out, *SMALL, "--set", "max_actors=1", program=WITHOUT_RAY)
    changed = {path.name for path, facts in snapshot(out).items() if facts != before.get(path)}
    assert {name for name in changed if name.endswith(".parquet")} == set(damaged)
    assert results_in(out) == whole
    raypipe("verify", out)


def test_past_its_budget_the_command_fails(copy):
    printed = raypipe("run", *copy, *SMALL, "--max-failed=0.1", expect=1).stderr
    assert "15 of 100 rows failed, over the limit of 10%" in printed


@pytest.mark.slow
def test_a_job_far_past_its_budget_stops_its_actors(awkward, tmp_path):
    rows = [{"path": awkward / name} for name in ["plain.mp4", "empty.mp4"] * 2000]
    job = ["run", write_manifest(tmp_path / "m.jsonl", rows), tmp_path / "out", *SMALL]
    raypipe(*job, "--max-failed=0.002", "--shard-size=10", expect=1)
    status = status_of(tmp_path / "out")
    assert 0 < status["ok"] == len(list(read_shards(tmp_path / "out"))) < 1000
    assert status["failed"] == len(failures_in(tmp_path / "out"))


def test_nvdec_job_on_an_embedded_ray(standin, awkward, tmp_path):
    names = ["b_frames.mp4", "hevc.mp4", "odd_size.webm", "plain.mp4"]
    manifest = write_manifest(tmp_path / "m.jsonl", [{"path": awkward / name} for name in names])
    command = raypipe(
        *("run", manifest, tmp_path / "out", *SMALL[:4], "--engines-per-gpu", "2"),
        environment=standin.environment(ENGINES=7),
    )
    assert "Decoding on NVDEC (1 x 2 engines); actors: 2" in command.stderr
    assert "Fell back: 1, as the picture has an odd width or height" in command.stdout
    samples = list(read_shards(tmp_path / "out"))
    assert [sample["decoder"] for sample in samples] == ["nvdec", "nvdec", "cpu", "nvdec"]
    for sample in samples:
        on_cpu = ClipLoader(SPEC, "cpu")(sample["path"])
        assert numbers_in(sample["video"]) == on_cpu["frame_indices"].tolist()
        assert (sample["video"].float() - on_cpu["video"]).abs().mean() < 3


@pytest.mark.slow
def test_two_gpus_of_three_engines_get_three_actors_each(standin, awkward, tmp_path):
    manifest = write_manifest(tmp_path / "m.jsonl", [{"path": awkward / "plain.mp4"}] * 24)
    (meeting := tmp_path / "meeting").mkdir()
    command = raypipe(
        *(manifest, tmp_path / "out", meeting),
        program=helper("six_actors"),
        environment=standin.environment(ENGINES=3),
    )
    assert command.answers == ["{'nvdec': 24} True"]
    # Each decoder process lasts from shard to shard, or there would be more of them.
    decoders = {path.name.split()[1] for path in meeting.iterdir()}
    assert Counter(name[0] for name in decoders) == {"0": 3, "1": 3}
    actors = status_of(tmp_path / "out")["shards_by_actor"]
    assert Counter(name.rpartition("gpu ")[2] for name in actors) == {"0": 3, "1": 3}


def test_embedded_ray_stays_on_this_machine_by_itself(awkward, tmp_path, monkeypatch):
    """With none of the tests' own settings, and with Ray imported before raypipe."""
    (home := tmp_path / "home").mkdir()
    monkeypatch.delenv("RAY_USAGE_STATS_ENABLED")
    monkeypatch.delenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
    log = tmp_path / "outward.log"
    environment = {"HOME": str(home), **at_startup("guard"), "GUARD_LOG": str(log)}
    arguments = (awkward / "plain.mp4", tmp_path / "out")
    with started(*arguments, program=helper("two_jobs"), environment=environment) as command:
        wait_for(lambda: command.decoders() or command.process.poll() is not None, "a decoder")
        ours = {process.pid for process in command.family()}
        helpers = ("_StatsActor", "_AutoscalingCoordinatorActor", "ActorLocationTracker")
        assert not [name for name in helpers if command.family(f"ray::{name}")]
        assert not command.family("Agent")
        server = min(command.family("# raypipe fork server"), key=psutil.Process.create_time)
        assert {each.ppid() for each in command.actors()} == {server.pid}
        listening = {
            each.laddr.ip
            for each in psutil.net_connections()
            if each.pid in ours and each.status == "LISTEN"
        }
        assert command.finish().answers == ["1", "1", "False True"], command.stderr
        wait_for(lambda: not command.family(), "Ray to end", 20)
    assert listening
    assert all(ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening), listening
    assert "dashboard.py" in (tmp_path / "outward.log.guarded").read_text()  # which would probe
    assert not log.exists(), log.read_text()
    assert not list(home.iterdir())


def test_demo_runs_from_a_wheel_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet", "--no-cache-dir"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, "-w", tmp_path, REPOSITORY], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "install", *offline, "--target", tmp_path / "site", wheel], check=True)
    options = {"environment": {"PYTHONPATH": str(tmp_path / "site")}, "cwd": tmp_path}
    where = raypipe(program=helper("package_path"), **options)
    assert where.stdout.startswith(str(tmp_path / "site"))
    command = raypipe("demo", program=(tmp_path / "site" / "bin" / "raypipe",), **options)
    assert "5 rows: 4 ok, 1 failed" in command.stdout
    assert command.stdout.count("(16, 3, 224, 224)") == 4


def test_preview_of_shards(copy):
    from tests.cli.test_doctor_and_preview import Page

    assert raypipe("preview", copy[1], "--clips=3").stdout == f"{copy[1] / '_preview.html'}\n"
    page = Page(copy[1] / "_preview.html")
    assert len(page.pictures) == 3 * (4 + 1)
    assert numbers_in(np.stack(page.pictures[-5:-1])) == [9, 28, 46, 65]
    assert all(text in page.text for text in ("85 ok", "label: 099", "Failures: 15"))
    assert pq.read_table(copy[1]).num_rows == 85


@pytest.mark.slow
def test_a_transform_in_the_working_folder_and_a_warning_from_the_actors(make_clip, tmp_path):
    shutil.copy(PROGRAMS / "my_transform.py", tmp_path)
    clip = make_clip(Clip("long_sound.mp4", audio=Audio(rate=16_000, end=15)))
    manifest = write_manifest(tmp_path / "m.jsonl", [{"path": clip}] * 3)
    setting = "--set=clip.transform=my_transform:add_answer"
    # As for the installed command, -P keeps Python from looking in the working folder itself.
    program = ("-P", "-m", "raypipe")
    command = raypipe("run", manifest, *SMALL, "out", setting, program=program, cwd=tmp_path)
    assert [sample["answer"] for sample in read_shards(tmp_path / "out")] == [42] * 3
    assert command.stderr.count("split_seconds to 10") == 1
