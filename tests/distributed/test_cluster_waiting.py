"""A job on a cluster that gives it no node, or a node without a driver, or a SIGTERM."""

import signal
import tarfile
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest

from raypipe import JobError, read_shards
from raypipe.distributed import ray_private, waiting
from raypipe.errors import WarnOnce
from raypipe.job.progress import FallbackWatch
from raypipe.shards.receipts import Receipt
from tests.support.clusters import fake_cloud, head
from tests.support.jobs import PROGRAMS, SMALL, raypipe, started, wait_for, write_manifest
from tests.support.speed import QUICK_STARTUP

pytestmark = pytest.mark.xdist_group("waiting")
REASON = "the autoscaler cannot start a node of type spot: Node Launch Exception (MaxSpot"


@pytest.fixture(scope="module")
def _cluster(tmp_path_factory):
    """Its one type of node declares three NVDEC engines, and has one core and no usable GPU."""
    folder = tmp_path_factory.mktemp("cloud")
    node = {"resources": {"CPU": 1, "GPU": 1, "nvdec": 3}, "max_workers": 1}
    cloud = fake_cloud({"spot": node}) | {"idle_timeout_minutes": 10}
    cloud["provider"]["module"] = "refusing_cloud.Provider"
    shared = {"PYTHONPATH": f"{PROGRAMS}:{QUICK_STARTUP}", "REFUSE": str(folder / "refuse")}
    shared |= {"GATE": str(folder / "gate"), "CUDA_VISIBLE_DEVICES": "99"}
    # These have a lost node noticed within seconds.
    shared |= {"RAY_health_check_initial_delay_ms": "0", "RAY_health_check_period_ms": "500"}
    with head("--num-cpus=0", "--include-dashboard=false", cloud=cloud, environment=shared) as up:
        up.refuse, up.gate, up.open = folder / "refuse", folder / "gate", folder / "open"
        up.gate.mkdir()
        up.environment |= shared
        yield up


@pytest.fixture
def cluster(_cluster):
    for file in [_cluster.refuse, _cluster.open, *_cluster.gate.iterdir()]:
        file.unlink(missing_ok=True)
    return _cluster


def lose_nodes(cluster):
    for raylet in cluster.command.family("nvdec,3"):
        for process in [raylet, *raylet.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def job(cluster, manifest, out, *flags, wait_seconds=1200):
    environment = cluster.environment | {"RAYPIPE_NODE_WAIT_SECONDS": str(wait_seconds)}
    arguments = ("run", manifest, out, "--address", cluster.address, *SMALL[:4], *flags)
    return started(*arguments, environment=environment)


def wait_at_gate(cluster, command):
    wait_for(lambda: any(cluster.gate.iterdir()) or command.process.poll() is not None, "a clip")
    assert command.process.poll() is None, command.finish().stderr


@pytest.fixture
def manifest(awkward, tmp_path):
    return write_manifest(tmp_path / "m.jsonl", [{"path": awkward / "b_frames.mp4"}] * 9)


@pytest.mark.ray
@pytest.mark.parametrize("first_need", ["a GPU", pytest.param("indexing", marks=pytest.mark.slow)])
def test_a_cloud_that_refuses_every_launch(first_need, cluster, manifest, awkward, tmp_path):
    if first_need == "indexing":
        with tarfile.open(manifest := tmp_path / "v.tar", "w") as tar:
            tar.add(awkward / "plain.mp4", "a.mp4")
    cluster.refuse.touch()
    lose_nodes(cluster)
    with job(cluster, manifest, tmp_path / "out", wait_seconds=6) as command:
        assert command.finish(100).status == 1
    *_, warning, error = command.stderr.splitlines()
    assert REASON in warning
    assert warning.endswith("waiting up to 6 s (RAYPIPE_NODE_WAIT_SECONDS)")
    assert error.startswith("raypipe: no node with {")
    assert REASON in error


@pytest.mark.ray
@pytest.mark.slow
def test_a_node_without_a_driver_is_told_at_the_first_clip(cluster, manifest, tmp_path):
    flags = ("--set=clip.sampler=gate:gated_after_one", "--shard-size=9", "--set=progress=no")
    with job(cluster, manifest, tmp_path / "out", *flags) as command:
        warning = command.process.stderr.readline()
        assert not list((tmp_path / "out").glob("shard-*"))
        cluster.open.touch()
        assert command.finish().status == 0
    assert "decodes on the CPU, and not on NVDEC: " in warning
    assert "fall back" not in command.stderr
    assert {each["decoder"] for each in read_shards(tmp_path / "out", arrays="numpy")} == {"cpu"}


@pytest.mark.ray
def test_a_node_without_a_driver_fails_a_job_that_asks_for_nvdec(cluster, manifest, tmp_path):
    with job(
        cluster, manifest, tmp_path / "out", "--decoder=nvdec", "--set=max_actors=2"
    ) as command:
        assert command.finish().status == 1
    assert "raypipe: decoder='nvdec', but " in command.stderr
    assert "too few cores to feed its NVDEC engines: 1 for 2" in command.stderr


@pytest.mark.ray
def test_sigterm_to_a_job_that_has_joined_a_cluster(cluster, manifest, tmp_path):
    flags = ("--set=clip.sampler=gate:gated", "--decoder=cpu")
    with job(cluster, manifest, tmp_path / "out", *flags) as command:
        wait_at_gate(cluster, command)
        command.process.send_signal(signal.SIGTERM)
        assert command.finish(60).status == 143
    assert command.stderr.endswith("raypipe: interrupted; run the same command to go on\n")
    assert "SIGTERM" not in command.stderr
    assert "cores" not in command.stderr


@pytest.mark.ray
@pytest.mark.slow
def test_a_job_whose_last_node_is_lost_for_good_stops(cluster, manifest, tmp_path):
    flags = ("--set=clip.sampler=gate:gated", "--decoder=cpu")
    # The short wait is for the lost node's successor, so another job brings up the first.
    if not cluster.command.family("nvdec,3"):
        with job(cluster, manifest, tmp_path / "first", "--decoder=cpu") as first:
            first.finish()
    with job(cluster, manifest, tmp_path / "out", *flags, wait_seconds=20) as command:
        wait_at_gate(cluster, command)
        cluster.refuse.touch()
        lose_nodes(cluster)
        assert command.finish(100).status == 1
    assert "Traceback" not in command.stderr
    assert f"came within 20 s (RAYPIPE_NODE_WAIT_SECONDS): {REASON}" in command.stderr


@pytest.mark.ray
@pytest.mark.slow
def test_a_job_warns_when_most_files_fall_back(standin, awkward, tmp_path):
    names = ["odd_size.webm", "odd_size.webm", "plain.mp4", "odd_size.webm"]
    manifest = write_manifest(tmp_path / "m.jsonl", [{"path": awkward / name} for name in names])
    arguments = ("run", manifest, tmp_path / "out", *SMALL[:4], "--shard-size=4")
    printed = raypipe(*arguments, environment=standin.environment(ENGINES=1)).stderr
    assert printed.count("most files fall back to the CPU: 3 of 4 so far, mainly as ") == 1
    assert "not on NVDEC" not in printed
    assert "cores" not in printed


def test_a_driver_that_fails_its_check_counts_as_none(standin, monkeypatch):
    from raypipe.decode.nvdec import check
    from raypipe.worker.worker import Worker

    monkeypatch.setattr(check, "compare_decoders", lambda *_: ("a frame is wrong", 9.0))
    monkeypatch.setenv("LD_LIBRARY_PATH", standin.environment()["LD_LIBRARY_PATH"])
    worker = SimpleNamespace(warnings={})
    Worker._check_driver(worker, check.quick_check.__wrapped__(0))
    (warning,) = worker.warnings.values()
    assert "a frame is wrong" in warning


@pytest.mark.parametrize(
    ("receipts", "warns"),
    [
        ([(0, 0, 90)], False),  # It is too early to tell.
        ([(0, 0, 90), (100, 0, 0)], False),
        ([(0, 0, 90), (60, 0, 0)], True),
        ([(100, 500, 10)], False),  # A hybrid pool's CPU actors have not fallen back.
    ],
)
def test_most_files_means_most_of_those_offered_to_nvdec(receipts, warns):
    warn_once = WarnOnce()
    watch = FallbackWatch(10_000, warn_once)
    for on_nvdec, on_spare_cores, fell_back in receipts:
        decoders = {"nvdec": on_nvdec, "cpu": on_spare_cores + fell_back}
        watch.count(Receipt(0, "", decoders=decoders, fallbacks={"why": fell_back}))
    assert bool(warn_once.given) == warns


@pytest.fixture
def autoscaler(monkeypatch, tmp_path):
    """Gives Ray's own status message to fill in, the autoscaler's log, and a clock to set."""
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply

    status, log = GetClusterStatusReply(), tmp_path / "monitor.log"
    log.write_text("Failed to launch 1 nodes of type l4: an earlier job's reason\n")
    fake = SimpleNamespace(state=status.autoscaling_state, log=log, seconds=1000)
    monkeypatch.setattr(ray_private, "cluster_status", lambda: status)
    monkeypatch.setattr(ray_private, "autoscaler_log", lambda: str(log))
    now = lambda: fake.seconds  # noqa: E731
    monkeypatch.setattr(waiting, "time", SimpleNamespace(monotonic=now, time=now))
    return fake


def test_a_pending_pod_does_not_renew_the_deadline(autoscaler, caplog):
    autoscaler.state.failed_instance_requests.add(ray_node_type_name="l4", failed_ts=999)
    autoscaler.state.pending_instances.add(ray_node_type_name="l4", details="allocated pod-7")
    wait = waiting.NodeWait({"nvdec": 1})
    for _ in range(120):
        autoscaler.seconds += 10
        wait.check(has_node=False)
    (warning,) = caplog.messages
    assert "a node of type l4 is not up (allocated pod-7)" in warning
    autoscaler.seconds += 1
    with pytest.raises(JobError, match=r"within 1200 s .*pod-7.*kubectl describe pod"):
        wait.check(has_node=False)


def test_a_stream_whose_actors_get_no_node_stops(autoscaler, monkeypatch):
    from raypipe.distributed.streaming import pool

    def wait_in_vain(tasks, timeout):
        autoscaler.seconds += 500
        return [], tasks

    monkeypatch.setattr(pool, "ray", SimpleNamespace(wait=wait_in_vain, available_resources=dict))
    monkeypatch.setattr(pool.capacity.Capacity, "read", lambda: SimpleNamespace(autoscales=True))
    actors = SimpleNamespace(_started=[], close=lambda: None)
    with pytest.raises(JobError, match="came within 1200 s"):
        pool._RunningActors.wait_for_room(actors, {"nvdec": 1})


def test_a_job_that_has_a_node_hears_of_failed_launches_and_goes_on(autoscaler, caplog):
    wait = waiting.NodeWait({"nvdec": 1})
    autoscaler.state.failed_instance_requests.add(
        ray_node_type_name="l4", failed_ts=1001, reason="launch failed with request 1: "
    )
    with autoscaler.log.open("a") as log:
        log.write("INFO -- Ray installation failed on instance i-1: SSH command failed.\n")
    for _ in range(2):
        autoscaler.seconds += 5000
        wait.check(has_node=True)
    launch, setup = caplog.messages
    assert "type l4: launch failed with request 1; see the head's monitor.log; going on" in launch
    assert "fails to start Ray: SSH command failed." in setup
    autoscaler.seconds += 1199
    wait.check(has_node=False)
