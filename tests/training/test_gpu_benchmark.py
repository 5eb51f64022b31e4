"""What `make gpu-check` runs, as far as that can be tried without a GPU."""

import pytest

from benchmarks.gpu_check import GPU_TESTS
from tests.support.jobs import REPOSITORY, raypipe

WITHOUT_RAY_AND_PYARROW = (
    "import sys, pytest; sys.modules.update(ray=None, pyarrow=None); sys.exit(pytest.main())"
)


def test_the_gpu_tests_are_collected_without_ray_and_pyarrow():
    """One module that needs either would stop all the tests on the GPU machine."""
    arguments = ("--collect-only", "-q", "--assert=plain", "-m", "gpu", *GPU_TESTS)
    program = ("-c", WITHOUT_RAY_AND_PYARROW)
    printed = raypipe(*arguments, program=program, cwd=REPOSITORY).stdout
    assert "test_both_modes_give_a_datasets_batches" in printed


@pytest.mark.slow
def test_each_way_feeds_the_step(standin, awkward, tmp_path):
    (manifest := tmp_path / "list.txt").write_text(f"{awkward / 'plain.mp4'}\n")
    options = {"program": ("-m", "benchmarks"), "environment": standin.environment(ENGINES=1)}
    printed = raypipe(manifest, "--parts", "beside", **options).stdout
    assert "workers | cpu |" in printed
    assert "| The GPU's process | nvdec |\n| Threads in the trainer | nvdec |" in printed
