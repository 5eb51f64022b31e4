"""What happens on a Ray other than the tested one. Nothing here starts Ray."""

from contextlib import ExitStack

import pytest

from raypipe import JobError
from raypipe.distributed import ray_private


@pytest.fixture
def _other_ray(monkeypatch):
    monkeypatch.setattr(ray_private.metadata, "version", lambda package: "2.99.0")


@pytest.mark.usefixtures("_other_ray")
def test_nothing_that_only_saves_time_is_touched(monkeypatch):
    monkeypatch.delattr(ray_private.pkgutil, "resolve_name")
    with ExitStack() as stack:
        ray_private.skip_helper_actors(stack)
    assert ray_private.local_cores() >= 1


@pytest.mark.usefixtures("_other_ray")
def test_what_has_moved_is_named_with_the_tested_version(monkeypatch, caplog):
    def gone(name):
        raise ImportError(name)

    monkeypatch.setattr(ray_private.pkgutil, "resolve_name", gone)
    with pytest.raises(JobError, match=r"Ray 2\.99\.0 .* the tested 2\.61"), ExitStack() as stack:
        ray_private.bind_to_loopback(stack)
    assert ray_private.cluster_status() is None
    assert "no nodes will be added" in caplog.text
    with pytest.raises(AttributeError, match=r"schema: .*Ray 2\.99\.0"):
        ray_private.TrainDataset().schema()
