import pytest

from tests.support.jobs import write_manifest


@pytest.fixture
def manifest(awkward, tmp_path):
    names = ["b_frames.mp4", "rotate_90.mp4", "audio_late.mp4", "broadcast.ts", "empty.mp4"]
    rows = [{"path": awkward / name, "label": at, "video": "mine"} for at, name in enumerate(names)]
    rows[2] |= {"start": 0.5, "end": 2.25}
    return write_manifest(tmp_path / "m.jsonl", rows)
