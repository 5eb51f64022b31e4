"""`ClipDataset`, `collate` and the order of a stream, none of which needs Ray."""

import itertools
import pkgutil
import re

import av
import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from raypipe import ClipDataset, ClipLoader, ClipSpec, DecodeError, GpuError, JobError, collate
from raypipe.config import ManifestOptions
from raypipe.training.order import PADDING, Order, Position
from tests.support.media import numbers_in

SPEC = ClipSpec(sampler="segments", frames=4, size=(48, 64))


@pytest.fixture
def rows(awkward):
    names = ["plain.mp4", "empty.mp4", "hevc.mp4", "vfr.mp4", "b_frames.mp4", "vp9.webm"]
    return [{"path": awkward / name, "label": at} for at, name in enumerate(names)]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_set_epoch_reaches_persistent_workers(start, rows):
    dataset = ClipDataset(rows, SPEC)
    sampler = DistributedSampler(dataset, num_replicas=1, rank=0)
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": start}
    loader = DataLoader(dataset, 6, sampler=sampler, collate_fn=collate, **options)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        sampler.set_epoch(epoch)
        (batch,) = loader
        assert batch["label"].tolist() == batch["row"].tolist() == list(sampler)
        assert batch["ok"].tolist() == [at != 1 for at in sampler]
        for at, video in zip(sampler, batch["video"], strict=True):
            if at != 1:
                assert (
                    numbers_in(video)
                    == ClipLoader(SPEC, "cpu")(rows[at], epoch)["frame_indices"].tolist()
                )


def test_a_forked_worker_loads_after_the_program_has_used_pyav_itself(tmp_path):
    path = tmp_path / "packed_rgb.mkv"
    red = np.full((64, 64, 3), (255, 0, 0), np.uint8)
    with av.open(path, "w") as container:
        stream = container.add_stream("ffv1", 10, width=64, height=64, pix_fmt="bgr0")
        for _ in range(4):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(red)))
        container.mux(stream.encode(None))
    # PyAV keeps this scaler, and its threads do not exist after a fork.
    av.VideoFrame(640, 480).reformat(320, 240, "rgb24", threads=2)

    spec = ClipSpec(frames=2, size=32, audio=None, augment={"random_crop": True})
    dataset = ClipDataset([{"path": path}], spec, "cpu")
    options = {"num_workers": 1, "multiprocessing_context": "fork", "timeout": 30}
    (batch,) = DataLoader(dataset, collate_fn=collate, **options)
    assert batch["video"].movedim(2, -1).reshape(-1, 3).unique(dim=0).tolist() == [[255, 0, 0]]


def test_a_failed_clip_is_flagged_or_raised(rows):
    rows[1] |= {"error": "the manifest's", "start": 1.5}
    batch = collate([ClipDataset(rows, SPEC)[1]] * 2)
    assert (batch["manifest_error"][0], batch["start"][0]) == ("the manifest's", 1.5)
    assert (batch["video"].shape, batch["audio"].shape) == ((2, 4, 3, 48, 64), (2, 128, 1024))
    assert not any(batch[name].any() for name in ("ok", "video", "frame_valid", "has_audio"))
    assert (batch["key"], batch["error"][0][:6]) == (["empty_1_5-"] * 2, "empty:")
    with pytest.raises(DecodeError):
        ClipDataset(rows, SPEC, errors="raise")[1]


def test_unlike_lengths_are_padded(rows):
    spec = ClipSpec(fps=2, size=32, audio="waveform")
    dataset = ClipDataset([rows[0] | {"end": 1}, rows[1], rows[0] | {"end": 2}], spec)
    batch = collate(list(dataset))
    assert batch["frame_valid"].sum(dim=1).tolist() == [2, 0, 4]
    assert batch["audio_lengths"].tolist() == [16000, 0, 32000]
    assert torch.equal(batch["video"][0, :2], dataset[0]["video"])
    assert not batch["video"][0, 2:].any()


def test_cuda_in_a_forked_worker_is_a_clear_error(nvdec, rows):
    dataset = ClipDataset(rows, SPEC, nvdec)
    assert dataset[0]["decoder"] == "nvdec"
    options = {"num_workers": 1, "multiprocessing_context": "fork", "collate_fn": collate}
    with pytest.raises(GpuError, match="multiprocessing_context='spawn'"):
        next(iter(DataLoader(dataset, **options)))
    assert next(iter(DataLoader(ClipDataset(rows, SPEC, "auto"), **options)))["decoder"] == ["cpu"]


def epoch_of(order, start):
    return list(itertools.islice(order.batches(start), order.count_steps(start)))


@pytest.mark.parametrize(("rows", "batch_size", "ranks"), [(1, 4, 3), (37, 4, 2), (48, 8, 3)])
def test_an_epoch_holds_each_row_once_even_if_the_ranks_change(rows, batch_size, ranks):
    def steps(start, ranks):
        orders = [
            Order(
                rows,
                0,
                shuffle=True,
                drop_last=False,
                batch_size=batch_size,
                rank=rank,
                world_size=ranks,
            )
            for rank in range(ranks)
        ]
        return list(zip(*(epoch_of(order, start) for order in orders), strict=True))

    def rows_in(steps):
        return [row for step in steps for batch in step for row, _ in batch.draws if row != PADDING]

    whole = steps(Position(5), ranks)
    assert {len(batch.draws) for step in whole for batch in step} == {batch_size}
    assert sorted(rows_in(whole)) == list(range(rows))
    assert rows == 1 or rows_in(whole) != rows_in(steps(Position(6), ranks))
    assert steps(whole[0][0].after, ranks) == whole[1:]
    assert sorted(rows_in(whole[:1] + steps(whole[0][0].after, ranks + 2))) == list(range(rows))
    dropping = Order(rows, 0, shuffle=True, drop_last=True, batch_size=batch_size, world_size=ranks)
    assert dropping.count_steps(Position(0)) == rows // (batch_size * ranks)


@pytest.mark.parametrize("kind", [lambda values: values, np.array, torch.tensor])
def test_collate_promotes_whichever_sample_comes_first(kind):
    for values in ([[0, 1], [0.25, 0.75]], [[True, False], [2, 3]]):
        for order in (values, values[::-1]):
            rows = collate([{"x": kind(each)} for each in order])["x"]
            assert [list(map(float, each)) for each in rows] == order
    assert collate([{"x": 0}, {"x": 0.25}, {"x": True}])["x"].tolist() == [0, 0.25, 1]


@pytest.mark.parametrize(
    "values", [[np.zeros(2), np.zeros((2, 2))], [np.array(["a"])] * 2, [1, 10**30]]
)
def test_collate_names_the_field_that_it_cannot_join(values):
    with pytest.raises((ValueError, TypeError, RuntimeError), match="cannot collate 'target'"):
        collate([{"target": each} for each in values])


def test_a_wrong_root_is_refused_and_a_flagged_clip_is_warned_of(rows, awkward, tmp_path, caplog):
    names = [row["path"].name for row in rows]
    (tmp_path / "list.txt").write_text("\n".join(names))
    for manifest in (tmp_path / "list.txt", names):
        with pytest.raises(JobError, match=r"all missing.*set root"):
            ClipDataset(manifest, SPEC, root=tmp_path)
    assert [sample["ok"] for sample in ClipDataset(names[:2], SPEC, root=awkward)] == [True, False]
    (warning,) = caplog.messages
    assert "empty.mp4" in warning


@pytest.mark.parametrize("table", ["pandas:DataFrame", "pyarrow:table"])
def test_a_table_gives_its_rows(table, awkward):
    columns = {"file": ["plain.mp4", "hevc.mp4"], "start": [1.0, None], "stop": [2.0, None]}
    dataset = ClipDataset(
        pkgutil.resolve_name(table)(columns), ClipSpec(frames=1, size=None), root=awkward
    )
    assert [numbers_in(sample["video"]) for sample in dataset] == [[37], [37]]
    assert [dataset.row(at).get("end") for at in range(len(dataset))] == [2.0, None]


def test_files_of_one_name_do_not_share_their_draws(awkward, tmp_path, caplog):
    paths = [tmp_path / folder / "video.mp4" for folder in "ab"]
    for path in paths:
        path.parent.mkdir()
        path.symlink_to(awkward / "plain.mp4")
    loader = ClipLoader(SPEC, "cpu")
    for first, second in (ClipDataset(paths, SPEC), loader.map(paths)):
        assert first["key"] != second["key"]
        assert first["frame_indices"].tolist() != second["frame_indices"].tolist()
    assert not caplog.messages
    # One call at a time keeps the released key, as it cannot know what else will come.
    assert [loader(path)["key"] for path in paths] == ["video"] * 2
    assert "share the key 'video'" in caplog.text


def test_times_in_dicts_are_used_or_warned_of(awkward, caplog):
    path, spec = awkward / "plain.mp4", ClipSpec(frames=1, size=None)
    options = ManifestOptions(columns={"start": "on", "end": "off"})
    for samples in (
        ClipDataset([{"path": path, "start": 0.2, "stop": 0.8}], spec),
        ClipDataset([{"path": path, "on": 0.2, "off": 0.8}], spec, options=options),
        ClipLoader(spec).map(
            pytest.importorskip("pandas").DataFrame({"path": [path], "begin": [0.2], "end": [0.8]})
        ),
    ):
        assert [numbers_in(sample["video"]) for sample in samples] == [[12]]
    assert "not used" not in caplog.text
    ClipDataset([{"path": path, "start": 1, "duration": 1}], spec)
    ClipLoader(spec)({"path": path, "start": 1, "stop": 2})
    assert re.findall(r"the times in '(\w+)' are not used", caplog.text) == ["duration", "stop"]


@pytest.mark.parametrize(
    "error", [StopIteration(), IndexError(), DecodeError("missing", "other.mp4", "no such file")]
)
def test_an_error_in_a_transform_is_neither_the_end_nor_a_failed_clip(error, rows):
    def transform(sample):
        raise error

    dataset = ClipDataset(rows[:1], ClipSpec(frames=1, size=32, transform=transform))
    for samples in (dataset, DataLoader(dataset)):
        with pytest.raises((RuntimeError, IndexError), match="the transform"):
            list(samples)


def test_collate_does_not_put_integers_into_float16():
    samples = [{"x": np.float16([1])}, {"x": np.int64([70_001])}]
    assert collate(samples)["x"].tolist() == [[1], [70_001]]
