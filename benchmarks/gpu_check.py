"""Runs `raypipe doctor`, the GPU tests and the GPU benchmarks, and writes one report.

    python -m benchmarks.gpu_check WHEELS REPORT [VIDEOS]

It needs neither Ray nor a network. This Python must have torch, torchaudio and torchvision, and the
rest is unpacked from the folder WHEELS, which `make gpu-wheels` fills. It ends within 10 minutes.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

REPOSITORY = Path(__file__).parents[1]
# The other tests import Ray or pyarrow, and none of them needs a GPU.
_NEED_PYARROW = [
    "audio/test_channels",
    *(f"clips/test_{name}" for name in ("boxes", "several_files", "times")),
    *(f"training/test_{name}" for name in ("accelerate", "lerobot", "mixtures")),
    *(f"training/test_{name}" for name in ("number_lists", "shard_dataset")),
]
GPU_TESTS = [
    *(f"tests/{name}" for name in ("audio", "clips", "compat", "decode", "training", "transforms")),
    "tests/cli/test_doctor_and_preview.py",
    "tests/worker/test_gpu_process.py",
    *(f"--ignore=tests/{name}.py" for name in _NEED_PYARROW),
]
_TOTAL_SECONDS = 570


def run_step(
    title: str, arguments: list[str], seconds: float, environment: dict[str, str]
) -> tuple[bool, str]:
    """Run Python for at most so many seconds. Return whether it passed, and its report."""
    print(f"{title} ...", flush=True)
    began = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            cwd=REPOSITORY,
            env=environment,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            verdict = "passed" if process.wait(seconds) == 0 else "FAILED"
        except subprocess.TimeoutExpired:
            verdict = "FAILED, as it ran out of time,"
        finally:
            if process.poll() is None:  # A hung decoder would ignore anything gentler.
                os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        heading = f"{title}: {verdict} after {time.monotonic() - began:.0f} s"
        print(heading, flush=True)
        return verdict == "passed", f"## {heading}\n\n````\n{log.read().rstrip()}\n````\n"


def main(wheels: str, report: str, *videos: str) -> int:
    files = [str(path.resolve()) for path in Path(wheels).glob("*.whl")]
    if not files:
        sys.exit(f"{wheels} holds no wheels. Run `make gpu-wheels` where there is a network.")
    deadline = time.monotonic() + _TOTAL_SECONDS
    workers = str(min(8, os.cpu_count() or 1))
    videos = tuple(map(os.path.abspath, videos))
    with tempfile.TemporaryDirectory() as packages:
        # The repository comes first, as PyNvVideoCodec installs a package called `benchmarks`.
        search = os.pathsep.join(filter(None, [str(REPOSITORY), packages, os.getenv("PYTHONPATH")]))
        environment = os.environ | {"PYTHONPATH": search, "RAYPIPE_REQUIRE": "gpu"}
        offline = ["--no-index", "--no-deps", "--no-compile", "--disable-pip-version-check"]
        # Each step has a limit of its own, so that one that hangs leaves time for the others.
        steps = [
            ("Wheels", ["-m", "pip", "install", "-q", *offline, "--target", packages, *files], 60),
            ("Doctor", ["-m", "raypipe", "doctor"], 120),
            (
                "Tests",
                ["-m", "pytest", "-q", "--tb=short", "-n", workers, "-m", "gpu", *GPU_TESTS],
                240,
            ),
            ("A whole GPU", ["-m", "benchmarks", *videos, "--parts", "gpu_rates"], 240),
            ("Beside a trainer", ["-m", "benchmarks", *videos, "--parts", "beside"], 150),
            ("One clip", ["-m", "benchmarks", *videos, "--parts", "gpu"], _TOTAL_SECONDS),
        ]
        parts, has_passed = ["# raypipe on this GPU\n"], True
        for title, arguments, limit_seconds in steps:
            seconds = min(limit_seconds, deadline - time.monotonic())
            passed, text = run_step(title, arguments, seconds, environment)
            has_passed = has_passed and passed
            parts.append(text)
            Path(report).write_text("\n".join(parts))
    print(f"The report is in {report}")
    return 0 if has_passed else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
