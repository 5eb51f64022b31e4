"""Helpers for the tests that run whole jobs."""

import hashlib
import json
import os
import re
import subprocess
import sys
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).parents[2]
PROGRAMS = REPOSITORY / "tests" / "programs"
SMALL = ["--frames", "4", "--size", "48x64", "--decoder", "cpu"]


def helper(name):
    """Return the `program` that runs a file of tests/programs."""
    return (str(PROGRAMS / f"{name}.py"),)


WITHOUT_RAY = helper("without_ray")
"""The `program` for a test of a job's logic. It spares the start of Ray."""


def at_startup(name):
    """Return the environment in which every Python process first runs that `sitecustomize`."""
    return {"PYTHONPATH": str(PROGRAMS / "startup" / name)}


def _mapped_files(process):
    with suppress(OSError):  # It has just ended.
        return Path(f"/proc/{process.pid}/maps").read_text()
    return ""


class Command:
    """`raypipe ...` in a process whose descendants can be found even after it has died."""

    def __init__(self, *arguments, environment=(), program=("-m", "raypipe"), cwd=REPOSITORY):
        self._mark = uuid.uuid4().hex
        self.process = subprocess.Popen(
            # A test run that was started in the background ignores Ctrl-C, and would pass that on.
            ["env", "--default-signal=INT", sys.executable, *program, *map(str, arguments)],
            # Ray overwrites its workers' environment when it sets their titles, unless told not to.
            env={**os.environ, **dict(environment), "TEST_MARK": self._mark, "SPT_NOENV": "1"},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=cwd,
            start_new_session=True,
        )

    def family(self, title=""):
        """Its live processes whose command line holds `title`."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_ours = process.environ().get("TEST_MARK") == self._mark
                if is_ours and title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def decoders(self):
        return self.family("# raypipe decoder")

    def with_nvdec_loaded(self):
        return [each for each in self.family() if "libnvcuvid" in _mapped_files(each)]

    def actors(self):
        return self.family("ray::MapWorker")

    def finish(self, timeout_seconds=300):
        self.stdout, self.stderr = self.process.communicate(timeout=timeout_seconds)
        self.status = self.process.returncode
        return self

    @property
    def answers(self):
        """What it printed after "=> ". Ray adds lines of its own to stdout, at any moment."""
        return re.findall(r"=> (.*)", self.stdout)

    def kill_all(self):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.kill()


@contextmanager
def started(*arguments, **options):
    command = Command(*arguments, **options)
    try:
        yield command
    finally:
        command.kill_all()
        command.process.kill()
        if not hasattr(command, "status"):
            print(command.finish().stderr)


def raypipe(*arguments, expect=0, **options):
    with started(*arguments, **options) as command:
        command.finish()
    assert command.status == expect, command.stderr
    return command


def wait_for(condition, what, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return found


def write_manifest(path, rows):
    path.write_text("".join(json.dumps(row, default=str) + "\n" for row in rows))
    return path


def failures_in(out):
    return [json.loads(line) for line in (out / "_failures.jsonl").read_text().splitlines()]


def results_in(out):
    """The checksum of each shard, and of the list of failures."""
    files = sorted([*out.glob("shard-*"), out / "_failures.jsonl"])
    return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}


def snapshot(out):
    """Changes if anything in the folder is written, replaced or removed."""
    return {path: (path.stat().st_mtime_ns, path.stat().st_ino) for path in [out, *out.rglob("*")]}
