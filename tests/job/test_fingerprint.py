"""A job resumes only with the arguments that its user code had."""

import functools

import numpy as np
import pandas as pd
import pytest
import torch

from raypipe import ClipSpec, Job
from raypipe.job.fingerprint import fingerprint
from raypipe.job.layout import differences, layout_of_run
from raypipe.manifest import Manifest
from tests.support.jobs import raypipe


class Dim:
    def __init__(self, by):
        self.by, self.itself, self.names = by, self, {"a", "b", "c", "d"}

    def __call__(self, video):
        return video // self.by


def dim(video, by):
    return video // by


def linear(weight):
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, weight)
    return layer


MAKERS = {
    "object": Dim,
    "method": lambda by: Dim(by).__call__,
    "partial": lambda by: functools.partial(dim, by=by),
    "closure": lambda by: lambda video: video // by,
    "nested": lambda by: Dim({"steps": [Dim(by)]}),
    "long array": lambda by: Dim(np.insert(np.zeros(5000), 2500, by)),
    "table": lambda by: Dim(pd.DataFrame({"x": np.insert(np.zeros(500), 250, by)})),
    "weights": linear,
}


def layout_with(transform):
    job = Job(manifest="m", clip=ClipSpec(video_transform=transform))
    return layout_of_run(job, Manifest({"key": ["a"], "path": ["a.mp4"]}), None)


@pytest.mark.parametrize("name", MAKERS)
def test_other_arguments_are_a_difference(name):
    first, same, other = (layout_with(MAKERS[name](by)) for by in (1, 1, 8))
    assert differences(same, first) == []
    (difference,) = differences(other, first)
    assert "video_transform" in difference


def test_a_job_that_recorded_no_arguments_still_resumes():
    earlier = layout_with(Dim(1))
    del earlier.settings["user_code_arguments"]
    assert differences(layout_with(Dim(1)), earlier) == []


def test_a_fingerprint_is_the_same_in_another_process():
    printed = raypipe(
        program=("-m", "tests.programs.fingerprints"), environment={"PYTHONHASHSEED": "7"}
    ).stdout
    assert printed.split() == [fingerprint(make(1)) for make in MAKERS.values()]
