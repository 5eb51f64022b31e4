from concurrent import futures

import pytest

from raypipe.training.batcher import Batcher
from tests.support.media import Clip, Video, remux


@pytest.fixture(autouse=True)
def _no_prefetching_outlives_a_test(monkeypatch):
    """It would share the process's decoders, and their reports of damage, with the next test."""
    start, started = Batcher.start, []

    def noting(*arguments):
        started.append(start(*arguments))
        return started[-1]

    monkeypatch.setattr(Batcher, "start", noting)
    yield
    futures.wait([each for each in started if not each.cancel()])


@pytest.fixture(scope="session")
def spoilt(make_clip, tmp_path_factory):
    """A file whose packets all parse, so that only a decoder finds that every frame is damaged."""

    def spoil(packet):
        packet.update(bytes(packet)[: packet.size // 2].ljust(packet.size, b"\xff"))
        return packet

    whole = make_clip(Clip("whole.mp4", video=Video(gop=1), audio=None))
    return remux(whole, tmp_path_factory.mktemp("spoilt") / "spoilt.mp4", spoil)
