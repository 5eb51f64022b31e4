"""Shards by index, and their augmentation."""

import pickle

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from torchvision.transforms.v2 import functional

from raypipe import ClipDataset, ClipLoader, ClipSpec, ConfigError, ShardDataset, collate
from raypipe.errors import DroppedError
from raypipe.job.report import report_of, summarise
from raypipe.shards.output import Output
from raypipe.storage.random_access import RandomAccessFile
from tests.support.shards import assert_same, write_shards

SPEC = ClipSpec(frames=2, size=(48, 64), audio="ast")
FORMATS = pytest.mark.parametrize("shard_format", ["parquet", "webdataset"])


@FORMATS
def test_every_index_gives_its_sample(shard_format, tmp_path, awkward):
    rows = [{"path": "/gone.mp4"}] * 3 + [{"start": at / 2} for at in range(4)]
    rows[4]["key"] = "long" * 30
    loaded = write_shards(tmp_path / "a", awkward, rows, SPEC, format=shard_format, shard_size=2)[
        3:
    ]
    loaded += write_shards(tmp_path / "b", awkward, [{"key": "other"}], SPEC)
    dataset = pickle.loads(pickle.dumps(ShardDataset([tmp_path / "a", tmp_path / "b"])))
    assert len(dataset) == 5
    for index in (3, 0, -1, 2, 1):
        assert_same(dataset[index], loaded[index])
    with pytest.raises(IndexError):
        dataset[5]
    keys = []
    for rank in range(2):
        sampler = DistributedSampler(dataset, 2, rank)
        loader = DataLoader(dataset, 2, sampler=sampler, num_workers=1, collate_fn=collate)
        keys += [key for batch in loader for key in batch["key"]]
    assert set(keys) == {sample["key"] for sample in loaded}


@pytest.mark.parametrize(("shard_format", "samples_read"), [("parquet", 6), ("webdataset", 1)])
def test_an_index_reads_only_its_own_part(
    shard_format, samples_read, tmp_path, awkward, monkeypatch
):
    write_shards(tmp_path, awkward, [{}] * 14, ClipSpec(), format=shard_format, shard_size=14)
    sizes, read_at = [], RandomAccessFile.read_at

    def counting(file, start, count):
        sizes.append(len(data := read_at(file, start, count)))
        return data

    monkeypatch.setattr(RandomAccessFile, "read_at", counting)
    sample = ShardDataset(tmp_path)[7]
    sample_bytes = sample["video"].nbytes + sample["audio"].nbytes
    assert sample_bytes < sum(sizes) < (samples_read + 0.1) * sample_bytes


def test_augmenting_follows_torchvision_and_changes_with_the_epoch(tmp_path, awkward):
    clip = ClipSpec(sampler="window", frames=2, windows=2, size=(48, 64))
    (stored,) = write_shards(tmp_path, awkward, [{}], clip)
    augment = {"random_resized_crop": True, "flip": 0.5, "normalize": True, "time_mask": 400}
    dataset, boxes, flips = ShardDataset(tmp_path, augment, size=32), [], set()
    for epoch in (0, 1, 2, 3, 0):
        dataset.set_epoch(epoch)
        sample = dataset[0]
        boxes.append(sample["crop_box"].int().tolist())
        flips.update(sample["flipped"].tolist())
        for at, box in enumerate(boxes[-1]):
            frames = functional.resized_crop(stored["video"][at], *box, size=[32, 32])
            frames = functional.hflip(frames) if sample["flipped"][at] else frames
            mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
            expected = functional.normalize(frames / 255, mean, std)
            torch.testing.assert_close(sample["video"][at], expected, atol=0.02, rtol=0)
        changed = sample["audio"] != stored["audio"]
        assert changed.any()
        assert not sample["audio"][changed].any()
    assert (len(set(map(str, boxes))), boxes[4], flips) == (4, boxes[0], {False, True})
    assert boxes[0][0] != boxes[0][1]


def test_frames_are_augmented_where_a_transform_kept_nothing_else(tmp_path, awkward):
    clip = ClipSpec(frames=2, size=16, transform=lambda each: {"video": each["video"]})
    (stored,) = write_shards(tmp_path, awkward, [{}], clip)
    assert torch.equal(ShardDataset(tmp_path, {"flip": 1})[0]["video"], stored["video"].flip(-1))


def test_views_are_augmented_alike(tmp_path, awkward):
    views = {"a": {"frames": 2, "size": 64}, "b": {"frames": 3, "size": 64}}
    (stored,) = write_shards(tmp_path, awkward, [{}], ClipSpec(views=views, audio=None))
    sample = ShardDataset(tmp_path, {"random_crop": {"short_side": 64}, "layout": "CTHW"}, size=40)[
        0
    ]
    top, left, height, width = sample["crop_box_a"].int().tolist()
    assert (height, width) == (40, 40)
    for name in ("video_a", "video_b"):
        expected = stored[name][..., top : top + 40, left : left + 40].transpose(0, 1)
        assert torch.equal(sample[name], expected)


@pytest.mark.parametrize(
    ("stored", "augment", "message"),
    [
        ({"augment": {"normalize": True}}, {"flip": 1}, "only uint8"),
        ({"augment": {"layout": "CTHW"}}, {"normalize": True}, "only uint8"),
        ({"motion_vectors": True}, {"flip": 1}, "`motion_vectors` wrong"),
        ({"audio": None}, {"time_mask": 4}, "no audio"),
        ({}, {"random_crop": True}, "needs a size"),
    ],
)
def test_what_cannot_be_augmented_is_refused(stored, augment, message, tmp_path, awkward):
    write_shards(tmp_path, awkward, [{}], ClipSpec(frames=3, size=32, **stored))
    with pytest.raises(ConfigError, match=message):
        ShardDataset(tmp_path, augment)[0]


def test_a_dropped_sample_is_accounted_for_and_is_no_failure(tmp_path, awkward, caplog):
    clip = ClipSpec(frames=1, size=16, transform=lambda each: each if each["keep"] else None)
    write_shards(tmp_path, awkward, [{"keep": False}, {"keep": True}], clip)
    report = report_of(Output.open(tmp_path))
    assert (report.ok, report.dropped, report.failed, report.pending) == (1, 1, 0, 0)
    assert "1 ok, 0 failed, 1 dropped" in summarise(report)
    assert [sample["key"] for sample in ShardDataset(tmp_path)] == ["k1"]

    rows = [{"path": awkward / "plain.mp4", "keep": keep} for keep in (False, True)]
    with pytest.raises(DroppedError):
        ClipLoader(clip)(rows[0])
    batch = collate(list(ClipDataset(rows, clip, errors="raise")))
    assert (batch["ok"].tolist(), batch["error"][0][:8]) == ([False, True], "dropped:")
    assert "flagged" not in caplog.text
