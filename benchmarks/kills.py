"""One job on an autoscaling cluster whose nodes, actors and decoders are killed at random.

    python -m benchmarks.kills [KILLS]

The cluster is Ray's real head and autoscaler on loopback, and its nodes are raylets on this
machine. The videos come from a web server that is slow while the kills last, so that the job
outlasts them on a machine of any speed.
"""

import random
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

from benchmarks.common import heading, row
from raypipe.synthetic import write_clip
from tests.support import isolation
from tests.support.clusters import RAY, fake_cloud, head
from tests.support.jobs import (
    REPOSITORY,
    Command,
    raypipe,
    results_in,
    started,
    wait_for,
    write_manifest,
)
from tests.support.servers import http_server

KILLS = 120
_NODES = 4
_ROWS_PER_KILL = 25
_LATENCY_SECONDS = 0.8
_PATIENCE_SECONDS = 900
_SHARES = {"node": 1, "actor": 2, "decoder": 2}
_SETTINGS = (
    *("--frames=4", "--size=48x64", "--audio=waveform", "--set=clip.sampler=segments"),
    *("--decoder=cpu", "--shard-size=4"),
)


def _write_videos(folder: Path) -> list[str]:
    """Return the names of some good clips, a broken one and an absent one."""
    names = [f"{number}.mp4" for number in range(18)]
    for number, name in enumerate(names):
        write_clip(folder / name, number / 18, 200 + 20 * number, seconds=1, height=72, width=128)
    (folder / "broken.mp4").write_text("not a video")
    return [*names, "broken.mp4", "absent.mp4"]


def _worker_nodes(cluster: Command) -> list[psutil.Process]:
    """Return the raylets of all nodes but the head, which has no core."""
    return cluster.family("CPU,1")


def _kill_one(kind: str, cluster: Command, draw: random.Random) -> None:
    """Kill a process of this cluster. A node goes with all that runs on it, and without notice."""
    find = {"node": lambda: _worker_nodes(cluster), "actor": cluster.actors}
    while True:
        victim = draw.choice(wait_for(find.get(kind, cluster.decoders), kind, _PATIENCE_SECONDS))
        with suppress(psutil.NoSuchProcess):
            others = victim.children(recursive=True) if kind == "node" else []
            victim.kill()
            break
    for process in others:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def _disturb(kills: int, cluster: Command, job: Command, out: Path) -> dict[str, list[float]]:
    """Kill while the job runs. Return, by kind, the seconds from each kill to the next shard."""

    def shards() -> int:
        return len(list(out.glob("_receipts/shard-*")))

    def wait_until(condition, what: str) -> None:
        wait_for(lambda: condition() or job.process.poll() is not None, what, _PATIENCE_SECONDS)

    draw, pauses = random.Random(0), defaultdict(list)
    pattern = [kind for kind, share in _SHARES.items() for _ in range(share)]
    wait_until(lambda: len(_worker_nodes(cluster)) == _NODES and shards(), "every node")
    for kind in draw.sample((pattern * kills)[:kills], kills):
        time.sleep(draw.uniform(0, 1))
        if job.process.poll() is not None:
            break
        _kill_one(kind, cluster, draw)
        killed_at, before = time.monotonic(), shards()
        wait_until(lambda before=before: shards() > before, "the next shard")
        pauses[kind].append(time.monotonic() - killed_at)
        print(f"{kind} killed; {shards()} shards", file=sys.stderr, flush=True)
    return pauses


def measure(kills: int, scratch: Path) -> None:
    names, out = _write_videos(scratch), scratch / "out"
    node = {"resources": {"CPU": 1, "object_store_memory": 100_000_000}, "max_workers": _NODES}
    with http_server(scratch) as server:
        urls = (f"{server.url}/{names[at % len(names)]}" for at in range(kills * _ROWS_PER_KILL))
        rows = [{"key": f"row{at}", "path": url} for at, url in enumerate(urls)]
        manifest = write_manifest(scratch / "m.jsonl", rows)
        with started("run", manifest, scratch / "undisturbed", *_SETTINGS) as undisturbed:
            assert undisturbed.finish(_PATIENCE_SECONDS).status == 0, undisturbed.stderr

        # The nodes have raypipe already, as from an image. They share one disk, so a node that was
        # killed while it unpacked an uploaded copy would leave half of that to all the others.
        installed = {"PYTHONPATH": str(REPOSITORY)}
        cloud = fake_cloud({"spot": node})
        with head("--num-cpus=0", cloud=cloud, environment=installed) as cluster:
            nodes_at_start, began = len(_worker_nodes(cluster.command)), time.monotonic()
            server.latency_seconds = _LATENCY_SECONDS
            with (
                ThreadPoolExecutor(1) as reader,
                started(
                    *("job", "submit", "--address", cluster.dashboard, "--"),
                    *("python", "-m", "raypipe", "run", manifest, out, *_SETTINGS),
                    program=RAY,
                    environment=cluster.environment,
                ) as job,
            ):
                ended = reader.submit(job.finish, None)  # Its log would otherwise fill the pipe.
                pauses = _disturb(kills, cluster.command, job, out)
                server.latency_seconds = 0
                assert ended.result(_PATIENCE_SECONDS).status == 0, job.stdout
            seconds = time.monotonic() - began
    raypipe("verify", out)

    expected, found = results_in(scratch / "undisturbed"), results_in(out)
    same = sum(found.get(name) == digest for name, digest in expected.items())
    heading("Killed", "Times", "Seconds to the next shard, median", "Longest")
    for kind in filter(pauses.get, _SHARES):
        row(kind, len(pauses[kind]), f"{median(pauses[kind]):.1f}", f"{max(pauses[kind]):.1f}")
    print(
        f"\nOne submission of {len(rows):,} rows grew from {nodes_at_start} to {_NODES} nodes, and "
        f"took {seconds:,.0f} s. Of {len(expected) - 1:,} shards and the list of failures, "
        f"{same:,} files are byte-identical to an undisturbed run's."
    )
    assert found == expected, "the disturbed job wrote other bytes"
    assert sum(map(len, pauses.values())) == kills, "the job ended before the kills did"


def report(paths: list[str], scratch: Path) -> None:
    """Measure on generated clips, in a process of its own that is cut off from the network."""
    subprocess.run([sys.executable, "-m", __name__], check=True)


if __name__ == "__main__":
    isolation.close_off()
    with tempfile.TemporaryDirectory() as folder:
        measure(int(sys.argv[1]) if sys.argv[1:] else KILLS, Path(folder))
