"""`raypipe doctor --speed`."""

import json
import os

import pytest

from raypipe import Job
from raypipe.cli import main, speed
from raypipe.decode.nvdec import usage
from raypipe.decode.nvdec.driver import Machine
from tests.support.jobs import SMALL, raypipe, write_manifest


def timing(layout, flags, clips_per_second):
    return speed.Timing(layout, flags, 1, clips_per_second, 0, 0, None, None)


def test_it_finds_that_slow_engines_lose_to_the_cpu(standin, awkward, tmp_path):
    rows = [{"path": awkward / name} for name in ("plain.mp4", "empty.mp4")]
    # With a wait this long for each picture, an engine can decode two such clips a second.
    environment = standin.environment(ENGINES=64, PICTURE_MICROSECONDS=20_000)
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho '93, 500'\n")
    tool.chmod(0o755)
    environment["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    command = raypipe(
        *("doctor", "--speed", write_manifest(tmp_path / "m.jsonl", rows), *SMALL[:4], "--json"),
        *("--seconds=2", "--set=engines_per_gpu=1", "--set=clip.audio=null"),
        environment=environment,
    )
    found = json.loads(command.stdout)
    on_cpu, on_nvdec, *both = found["timings"]
    assert found["flags"] in ("--decoder cpu", "--decoder nvdec --hybrid")
    assert (on_cpu["nvdec_share"], on_cpu["engine_percent"]) == (0, None)
    assert (on_nvdec["nvdec_share"], on_nvdec["engine_percent"]) == (1, 93)
    assert 0.3 < on_cpu["failed_share"] < 0.7
    assert [each["workers"] for each in both] == [on_cpu["workers"]] * (on_cpu["workers"] > 1)


@pytest.mark.parametrize(
    ("settings", "machine", "cores", "expected"),
    [
        ({}, Machine(1, 3, ""), 5, ["-----", "GGG", "GGG--"]),
        ({}, Machine(1, 3, ""), 2, ["--", "GGG"]),
        ({"decoders_per_actor": 2}, Machine(1, 3, ""), 4, ["----", "GG", "GGG-"]),
        ({"device": "cuda"}, Machine(1, 2, ""), 4, ["GG"]),
        ({}, Machine(0, 0, "there is no NVIDIA driver"), 2, ["--"]),
    ],
)
def test_the_layouts_are_a_jobs(settings, machine, cores, expected):
    layouts = speed.layouts_for(Job(manifest="any", **settings), machine, cores)
    assert ["".join("G" if e.gpu else "-" for e in each.workers) for each in layouts] == expected


@pytest.mark.parametrize(
    ("cpu_rate", "advice"), [(105, "Use the default"), (150, "Use `--decoder cpu`. It is 1.5")]
)
def test_the_default_is_left_only_for_a_real_gain(cpu_rate, advice):
    timings = [timing("CPU", "--decoder cpu", cpu_rate), timing("NVDEC", "--decoder nvdec", 100)]
    best = speed.choose_timing(timings, default=timings[1])
    assert advice in speed.describe(timings, timings[1], best)


@pytest.mark.parametrize("answer", ["echo '[N/A], 500'", "exit 6"])
def test_a_gpu_that_tells_nothing_has_no_usage(answer, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{answer}\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert usage.read_usage("0") is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--speed"], "--speed needs MANIFEST"), (["--frames=3"], "only with --speed")],
)
def test_bad_usage_is_named(arguments, message, capsys):
    assert main(["doctor", *arguments]) == 2
    assert message in capsys.readouterr().err
