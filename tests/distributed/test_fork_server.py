"""A fork has to pass for the process that Ray has started. Nothing here starts Ray."""

import json
import os
import subprocess
import sys
from contextlib import contextmanager

import psutil
import pytest

from raypipe.distributed.fork_server import fork_server
from tests.support.jobs import wait_for

_SCRIPT = """
import json, os, random, sys
facts = {"arguments": sys.argv[1:], "mark": os.environ["MARK"], "name": __name__}
facts |= {"has_module": "colorsys" in sys.modules, "group": os.getpgrp()}
print(json.dumps([os.getpid(), random.random(), facts]), flush=True)
sys.stdin.read()
"""
_EXPECTED = {"arguments": ["a b"], "mark": "mine", "name": "__main__", "has_module": True}


@contextmanager
def worker(prefix, folder):
    """Yield the stub, and the worker's process id, random draw and other facts."""
    script = folder / "script.py"
    script.write_text(_SCRIPT)
    with subprocess.Popen(
        [sys.executable, *prefix, script, "a b"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "MARK": "mine"},
        process_group=0,
    ) as stub:
        yield stub, *json.loads(stub.stdout.readline())


def test_a_fork_has_the_imports_and_takes_the_place_of_its_stub(tmp_path):
    with fork_server(["colorsys", "random"]) as prefix:
        with worker(prefix, tmp_path) as (stub, process_id, first_draw, facts):
            assert process_id != stub.pid
            assert facts == _EXPECTED | {"group": stub.pid}
            server = psutil.Process(process_id).parent()
            stub.kill()
            wait_for(lambda: not psutil.pid_exists(process_id), "the fork to end", 20)
        with worker(prefix, tmp_path) as (stub, process_id, second_draw, _):
            assert second_draw != first_draw
            psutil.Process(process_id).kill()
            stub.wait(20)
    assert not server.is_running()


@pytest.mark.parametrize("failure", ["import", "gone"])
def test_without_the_server_the_stub_becomes_the_worker(tmp_path, failure):
    with fork_server(["no_such_module"] if failure == "import" else []) as prefix:
        if failure == "gone":
            prefix[-1] += "-gone"
        with worker(prefix, tmp_path) as (stub, process_id, _, facts):
            assert process_id == stub.pid
            assert facts == _EXPECTED | {"group": stub.pid, "has_module": False}
