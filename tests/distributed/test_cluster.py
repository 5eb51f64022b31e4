"""Jobs on real Ray heads: submitted, autoscaled, and on nodes that do not share a disk."""

import os
import re
import shutil
from collections import Counter, defaultdict

import pytest
import requests

from raypipe import read_shards
from tests.support.clusters import RAY, fake_cloud, head
from tests.support.jobs import (
    PROGRAMS,
    at_startup,
    failures_in,
    helper,
    raypipe,
    started,
    wait_for,
    write_manifest,
)
from tests.support.media import numbers_in

pytestmark = pytest.mark.ray


def counters_by_worker(cluster):
    """Return raypipe's metrics, as a dict for each of Ray's workers."""
    token = {"Authorization": f"Bearer {cluster.environment['RAY_AUTH_TOKEN']}"}
    text = requests.get(cluster.metrics, headers=token, timeout=30).text
    found = defaultdict(dict)
    for name, labels, value in re.findall(r"^ray_(raypipe_\w+_total)\{(.*)\} (.*)", text, re.M):
        worker = re.search(r'WorkerId="(\w+)"', labels)[1]
        tag = re.search(r'(?:decoder|kind|stage)="(\w+)"', labels)[1]
        found[worker][name, tag] = float(value)
    return found


def test_the_vggsound_job_through_ray_job_submit(shared_head, awkward, tmp_path):
    lines = [f'video{at}abcde,{30 * at},"dog, barking",train' for at in range(5)]
    (manifest := tmp_path / "vggsound.csv").write_text("\n".join(lines) + "\n")
    for at in range(4):
        shutil.copy(awkward / "plain.mp4", tmp_path / f"video{at}abcde_{30 * at:06d}.mp4")
    command = raypipe(
        *("job", "submit", "--address", shared_head.dashboard, "--working-dir", ".", "--"),
        *("python", "-m", "raypipe", "run", "--config", "jobs/vggsound.yaml"),
        *(manifest, tmp_path / "out", "--set=max_actors=1"),
        program=RAY,
        environment=shared_head.login,
    )
    assert requests.get(f"{shared_head.dashboard}/api/jobs/", timeout=30).status_code == 401

    def own_counters():
        """The head also has those of other tests' jobs."""
        expected = {("raypipe_clips_total", "cpu"): 4, ("raypipe_failures_total", "missing"): 1}
        counters = counters_by_worker(shared_head).values()
        return [each for each in counters if expected.items() <= each.items()]

    (counters,) = wait_for(own_counters, "the metrics", 40)
    assert counters["raypipe_stage_seconds_total", "decode"] > 0
    assert "5 rows: 4 ok, 1 failed" in command.stdout
    assert re.search(r"^100% 5/5 clips, .* 1 failed", command.stdout, re.M)
    assert "\r" not in command.stdout
    samples = list(read_shards(tmp_path / "out"))
    assert [(each["label"], each["video"].shape, each["audio"].shape) for each in samples] == [
        ("dog, barking", (16, 3, 224, 224), (128, 1024))
    ] * 4


@pytest.mark.slow
def test_from_no_worker_to_two_gpu_nodes_and_back_while_losing_one(standin, awkward, tmp_path):
    (gate := tmp_path / "gate").mkdir()
    rows = [{"key": f"k{at}", "path": awkward / "b_frames.mp4"} for at in range(24)]
    manifest, out = write_manifest(tmp_path / "m.jsonl", rows), tmp_path / "out"
    cloud = fake_cloud(
        {
            "small": {"resources": {"CPU": 1, "GPU": 1, "nvdec": 1}, "max_workers": 1},
            "large": {"resources": {"CPU": 1, "GPU": 1, "nvdec": 2}, "max_workers": 1},
            "cpu": {"resources": {"CPU": 4}, "max_workers": 1},
        }
    )
    shared = {"PYTHONPATH": str(PROGRAMS), "GATE": str(gate)}
    flags = ("--num-cpus=0", "--include-dashboard=false")
    with head(*flags, cloud=cloud, environment=standin.environment() | shared) as cluster:

        def workers():
            """Each worker node's raylet, by the engines that it declares."""
            raylets = cluster.command.family("raylet/raylet")
            found = {each: re.search(r"nvdec,(\d)", " ".join(each.cmdline())) for each in raylets}
            assert sum(not engines for engines in found.values()) == 1  # the head, and no CPU node
            return {int(engines[1]): raylet for raylet, engines in found.items() if engines}

        assert not workers()
        with started(
            *("run", manifest, out, "--size=48x64", "--audio=none", "--address", cluster.address),
            *("--set=clip.sampler=gate:gated", "--set=timeout_seconds=300", "--shard-size=2"),
            environment=cluster.environment | shared,
        ) as job:
            wait_for(
                lambda: len(list(gate.iterdir())) == 3 or job.process.poll() is not None,
                "three decoders",
                240,
            )
            assert job.process.poll() is None, job.finish().stderr
            decoders = cluster.command.decoders()
            assert Counter(each.parent().parent() for each in decoders) == {
                raylet: engines for engines, raylet in workers().items()
            }
            lost = workers()[2]
            for process in [lost, *lost.children(recursive=True)]:
                process.kill()
            (tmp_path / "open").touch()
            assert job.finish().status == 0, job.stderr
        wait_for(lambda: not workers(), "the workers to go", 120)
        asked = raypipe(
            cluster.address, program=helper("ask_autoscaler"), environment=cluster.environment
        )
        assert asked.answers == ["False"]
    samples = list(read_shards(out))
    assert [each["key"] for each in samples] == [row["key"] for row in rows]
    assert {(each["decoder"], *numbers_in(each["video"])) for each in samples} == {("nvdec", 3, 40)}
    assert not failures_in(out)


@pytest.mark.slow
def test_a_folder_that_a_node_does_not_share_is_an_early_error(awkward, tmp_path):
    (tmp_path / "hidden").write_text("nothing")
    manifest = write_manifest(tmp_path / "m.jsonl", [{"path": awkward / "plain.mp4"}])
    command = raypipe(
        *(manifest, tmp_path / "out", awkward),
        program=helper("unshared_disk"),
        environment=at_startup("other_disk") | {"HIDDEN": str(tmp_path / "hidden")},
    )
    first, *others = command.answers
    assert len(others) == 3
    assert f"does not see the driver's {tmp_path / 'out'}; keep it on" in first
    for other in others:
        assert f"does not see {awkward / 'plain.mp4'}; keep it on" in other
    assert not list((tmp_path / "out").glob("shard-*"))


@pytest.mark.slow
def test_hybrid_uses_the_engine_and_a_spare_core(standin, awkward, tmp_path):
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("there is no spare core")
    (gate := tmp_path / "gate").mkdir()
    manifest = write_manifest(tmp_path / "m.jsonl", [{"path": awkward / "plain.mp4"}] * 6)
    environment = standin.environment(ENGINES=1) | {"PYTHONPATH": str(PROGRAMS), "GATE": str(gate)}
    settings = ("--set=clip.sampler=gate:gated", "--set=max_actors=2", "--size=48x64", "--hybrid")
    with started("run", manifest, tmp_path / "out", *settings, environment=environment) as job:
        wait_for(lambda: len(list(gate.iterdir())) == 2 or job.process.poll() is not None, "both")
        (tmp_path / "open").touch()
        assert job.finish().status == 0, job.stderr
    samples = list(read_shards(tmp_path / "out"))
    assert {(each["decoder"], *numbers_in(each["video"])) for each in samples} == {
        ("nvdec", 3, 40),
        ("cpu", 3, 40),
    }
