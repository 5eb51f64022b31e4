"""Follows docs/tutorial.md in an empty folder, as its reader would."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch

from tests.support.jobs import REPOSITORY, failures_in, helper, raypipe, results_in

PAGE = (REPOSITORY / "docs" / "tutorial.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.M | re.S)


@pytest.mark.ray
def test_the_tutorial_ends_with_a_classifier(shared_head, tmp_path):
    def shell(commands, **environment):
        environment["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        return raypipe(commands, program=helper("shell"), cwd=tmp_path, environment=environment)

    for script in blocks("python"):
        (tmp_path / re.match(r"# (\w+\.py)\n", script)[1]).write_text(script)
    *on_one_machine, on_a_cluster = blocks("sh")
    _, survey, _, _, _, evaluation = (shell(each).stdout for each in on_one_machine)

    assert "clip0000007" in survey
    assert "green" in (tmp_path / "raypipe-preview.html").read_text()
    assert [each["key"] for each in failures_in(tmp_path / "pack")] == ["clip0000007_000030"]
    assert int(re.search(r"Accuracy on 15 clips: (\d+)%", evaluation)[1]) >= 90

    shell(on_a_cluster, DASHBOARD=shared_head.dashboard, **shared_head.login)
    assert results_in(tmp_path / "pack2") == results_in(tmp_path / "pack")
    here, there = (torch.load(tmp_path / name / "model.pt") for name in ("results", "results2"))
    torch.testing.assert_close(there["weights"], here["weights"], atol=1e-3, rtol=1e-3)
