"""jobs/train_lerobot.py, on an imitation of the layout that LeRobot's version 3 writes."""

import json
import runpy
import shutil
from fractions import Fraction

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypipe import collate
from raypipe.job.run import pack_job
from tests.support.executors import InProcessExecutor
from tests.support.jobs import REPOSITORY
from tests.support.media import Clip, Video, numbers_in

FPS = 30
LENGTHS = [7, 11, 8]
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
# For each episode, its file and its first frame there. Each camera fills its files at its own pace.
PLACES = {"top": [(0, 0), (0, 7), (0, 18)], "wrist": [(0, 0), (1, 0), (1, 11)]}


def first_number(camera, file):
    return 100 * (camera == "wrist") + 50 * file


def write_table(path, columns):
    path.parent.mkdir(parents=True)
    pq.write_table(pa.table(columns), path)


@pytest.fixture
def folder(make_clip, tmp_path):
    episodes = {"episode_index": [0, 1, 2], "length": LENGTHS}
    features = {"action": {"dtype": "float32"}}
    for camera, places in PLACES.items():
        key = f"observation.images.{camera}"
        features[key] = {"dtype": "video"}
        episodes[f"videos/{key}/chunk_index"] = [0] * 3
        episodes[f"videos/{key}/file_index"] = [file for file, _ in places]
        episodes[f"videos/{key}/from_timestamp"] = [round(at / FPS, 6) for _, at in places]
        for file, _ in places:
            recipe = {"tick": Fraction(1, FPS), "holds": (1,) * 26, "gop": 2}
            video = Video(
                "libsvtav1", (128, 128), first_number=first_number(camera, file), **recipe
            )
            path = tmp_path / VIDEO_PATH.format(video_key=key, chunk_index=0, file_index=file)
            path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(make_clip(Clip("a.mp4", video=video, audio=None)), path)
    write_table(tmp_path / "meta/episodes/chunk-000/file-000.parquet", episodes)
    info = {"codebase_version": "v3.0", "fps": FPS, "video_path": VIDEO_PATH, "features": features}
    (tmp_path / "meta/info.json").write_text(json.dumps(info))

    pairs = [(episode, frame) for episode, count in enumerate(LENGTHS) for frame in range(count)]
    numbers = pa.array([[episode, frame / 8] for episode, frame in pairs], pa.list_(pa.float32()))
    frames = {"episode_index": [e for e, _ in pairs], "frame_index": [at for _, at in pairs]}
    frames |= {"observation.state": numbers, "action": numbers}
    write_table(tmp_path / "data/chunk-000/file-000.parquet", frames)
    return tmp_path


@pytest.mark.parametrize("packs", [False, True])
def test_every_frame_is_a_row_with_its_pictures_and_actions(packs, folder, monkeypatch):
    monkeypatch.setattr("raypipe.pack", lambda job: pack_job(job, InProcessExecutor()))
    script = runpy.run_path(str(REPOSITORY / "jobs/train_lerobot.py"))
    dataset = script["load_dataset"](folder, folder / "pack" if packs else None)
    batch = collate(list(dataset))
    assert batch["action"].shape == (sum(LENGTHS), 8, 2)
    for at, key in enumerate(batch["key"]):
        episode, frame = map(int, key.split("_"))
        for camera, places in PLACES.items():
            file, start = places[episode]
            expected = [first_number(camera, file) + start + e for e in (max(0, frame - 1), frame)]
            assert numbers_in(batch[f"video_{camera}"][at]) == expected
            assert batch[f"frame_valid_{camera}"][at].tolist() == [frame > 0, True]
        ahead = batch["action"][at, batch["action_valid"][at], 1] * 8
        assert ahead.tolist() == list(range(frame, LENGTHS[episode]))[:8]
    if packs:
        losses = script["train"](dataset, epochs=4, workers=0)
        assert losses[-1] < 0.9 * losses[0]
