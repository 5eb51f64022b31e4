import os

import pytest

from raypipe.synthetic import write_clip
from tests.support.media.encode import decode_in_order


@pytest.mark.skipif(os.geteuid() != 0, reason="the encoder changes the priority only for root")
def test_writing_av1_does_not_give_the_caller_real_time_priority(tmp_path):
    path = tmp_path / "av1.mp4"
    write_clip(path, seconds=0.2, height=144, width=256, codec="libsvtav1")
    assert os.sched_getscheduler(0) == os.SCHED_OTHER
    assert decode_in_order(path).shape == (5, 144, 256, 3)
