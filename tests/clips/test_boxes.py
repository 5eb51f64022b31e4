"""Boxes, against a white rectangle that is drawn into the video."""

import av
import numpy as np
import pytest
import torch

from raypipe import ClipDataset, ClipLoader, ClipSpec, ConfigError, Job, ShardDataset, collate
from raypipe.job.run import run_job
from tests.support.executors import InProcessExecutor, make_pack
from tests.support.media import Video

BOX = [0.2, 0.3, 0.55, 0.8]
TURNS = [(0, False), (90, False), (180, False), (270, True)]
SETTINGS = [
    {"size": None},
    {"size": 65},
    {"size": (51, 90), "fit": "stretch"},
    {"size": (50, 41), "short_side": 96, "crop_rounding": "down"},
    {"size": 63, "augment": {"flip": 1}},
    {"size": 64, "crops": 3, "sampler": "window", "windows": 2},
    {"size": None, "max_pixels": 5000, "size_multiple": 14},
    {"size": None, "buckets": [[48, 80], [80, 48]]},
    {"size": 64, "augment": {"random_resized_crop": {"scale": [0.2, 1]}, "flip": 0.5}},
    {"size": 48, "augment": {"random_crop": {"short_side": [60, 110]}, "flip": 0.5}},
]


def write_rectangle(path, clockwise=0, mirrored=False):
    """A player shows it 320 wide and 180 high, with the rectangle at `BOX`."""
    shown = np.zeros((180, 320, 3), np.uint8)
    left, top, right, bottom = np.multiply(BOX, [320, 180] * 2).round().astype(int)
    shown[top:bottom, left:right] = 255
    stored = np.rot90(shown[:, ::-1] if mirrored else shown, clockwise // 90).copy()
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "10", "preset": "ultrafast"})
        stream.height, stream.width = stored.shape[:2]
        stream.set_display_matrix(Video(clockwise=clockwise, mirrored=mirrored).display_matrix)
        for _ in range(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(stored)))
        container.mux(stream.encode(None))
    return str(path)


def assert_on_rectangle(sample):
    frames = sample["video"].reshape(-1, *sample["video"].shape[-4:])[:, 0, 1]
    boxes, valid = sample["boxes"].reshape(-1, 4), sample["boxes_valid"].reshape(-1)
    for frame, box, is_valid in zip(frames, boxes, valid, strict=True):
        rows, columns = np.nonzero(np.asarray(frame.cpu()) > 127)
        if not len(rows):
            assert not is_valid or min(box[2:] - box[:2]) < 1
            continue
        drawn = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert is_valid
        assert box.tolist() == pytest.approx(drawn, abs=1)


@pytest.mark.parametrize("turn", TURNS)
def test_boxes_follow_every_crop(turn, decoder, tmp_path):
    row = {"path": write_rectangle(tmp_path / "a.mp4", *turn), "people": [BOX]}
    make_pack([row], tmp_path / "pack", short_side=100)
    for settings in SETTINGS:
        spec = ClipSpec(frames=1, audio=None, boxes="people", **settings)
        for manifest in ([row], tmp_path / "pack"):
            dataset = ClipDataset(manifest, spec, decoder=decoder, errors="raise")
            for epoch in range(4 if spec.augment.crops else 1):
                dataset.set_epoch(epoch)
                assert_on_rectangle(dataset[0])


def test_a_batch_marks_boxes_that_are_cropped_away_or_padding(tmp_path):
    path = write_rectangle(tmp_path / "a.mp4")
    cells = [[[0, 0, 0.1, 1], [0.5, 0, 1, 0.5]], None, "[0.5, 0.5, 0.5625, 1]"]
    rows = [{"key": str(at), "path": path, "boxes": cell} for at, cell in enumerate(cells)]
    rows.append({"key": "gone", "path": "/gone.mp4", "boxes": [BOX]})
    batch = collate(list(ClipDataset(rows, ClipSpec(frames=1, size=90, boxes="boxes"))))
    assert batch["boxes_valid"].int().tolist() == [[0, 1], [0, 0], [1, 0], [0, 0]]
    assert batch["boxes"][batch["boxes_valid"]].tolist() == [[45, 0, 90, 45], [45, 45, 55, 90]]
    assert batch["boxes"].dtype == torch.float32


@pytest.mark.parametrize("stored", [{}, {"format": "webdataset"}, {"array_format": "arrow"}])
def test_boxes_follow_the_augmentation_of_shards(stored, tmp_path):
    path = write_rectangle(tmp_path / "a.mp4")
    rows = [{"key": str(at), "path": path, "boxes": [BOX] * (at < 4)} for at in range(5)]
    spec = ClipSpec(frames=1, size=(90, 120), audio=None, boxes="boxes")
    job = Job(manifest=rows, output=tmp_path / "out", clip=spec, progress=False, **stored)
    run_job(job, InProcessExecutor())
    augment = {"random_resized_crop": {"scale": [0.4, 1]}, "flip": 0.5}
    samples = {e["key"]: e for e in ShardDataset(tmp_path / "out", augment=augment, size=64)}
    assert samples.pop("4")["boxes"].shape == (0, 4)
    for sample in samples.values():
        assert_on_rectangle(sample)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ([[20, 30, 90, 80]], "looks like pixels"),
        ([0.5, 0.5, 0.2, 0.2], "ends before"),
        ("x", "not"),
    ],
)
def test_other_kinds_of_box_are_refused(cell, cause, awkward):
    with pytest.raises(ConfigError, match=f"row plain: the column 'people' needs .*{cause}"):
        ClipLoader(ClipSpec(boxes="people"), "cpu")({"path": awkward / "plain.mp4", "people": cell})


def test_a_dataset_refuses_a_bad_box_before_it_loads_anything():
    rows = [{"path": "a.mp4", "people": BOX}, {"path": "b.mp4", "people": BOX[::-1]}]
    with pytest.raises(ConfigError, match=r"row b: .* ends before"):
        ClipDataset(rows, ClipSpec(boxes="people"))
