"""The benchmark that `make gpu-check` runs beside a training step, over the stand-in driver."""

import pytest

from tests.support.jobs import raypipe


@pytest.mark.slow
def test_each_way_feeds_the_step(standin, awkward, tmp_path):
    (manifest := tmp_path / "list.txt").write_text(f"{awkward / 'plain.mp4'}\n")
    options = {"program": ("-m", "benchmarks"), "environment": standin.environment(ENGINES=1)}
    printed = raypipe(manifest, "--parts", "beside", **options).stdout
    assert "workers | cpu |" in printed
    assert "| A process for each engine | nvdec |\n| Threads in the trainer | nvdec |" in printed
