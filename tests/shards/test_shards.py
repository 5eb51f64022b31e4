"""Both shard formats, written and read with no Ray."""

import datetime
import hashlib
import io
import json
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from raypipe import ClipSpec, ConfigError, Job, JobError, read_shards
from raypipe.job.layout import layout_of_run
from raypipe.shards.layout import JOB_FILE
from raypipe.shards.records import ARRAY_NAMES, RecordFormat
from raypipe.shards.writer import ShardWriter
from raypipe.storage.folder import open_folder
from raypipe.worker.executor import default_task_rows
from tests.support.shards import assert_same, manifest_of, unfinish, write_shards

pytestmark = pytest.mark.parametrize("shard_format", ["parquet", "webdataset"])
SPEC = ClipSpec(frames=2, size=32, audio="waveform")
VIEWS = {"a": {"frames": 2, "size": 16, "crops": 3}, "b_2": {"fps": 1, "max_pixels": 900}}


@pytest.fixture
def write(shard_format, tmp_path, awkward):
    def write(rows, clip=SPEC, **settings):
        return write_shards(
            tmp_path, awkward, rows, clip, format=shard_format, overwrite=True, **settings
        )

    return write


@pytest.mark.parametrize(
    "clip",
    [
        ClipSpec(frames=0),
        ClipSpec(fps=2, size=None, audio=None),
        ClipSpec(sampler="window", frames=3, windows=2, size=32, audio="imagebind"),
        ClipSpec(views=VIEWS, metadata=True, audio={"kind": "waveform", "channels": "stereo"}),
    ],
)
def test_samples_come_back_as_loaded(clip, write, tmp_path, awkward):
    loaded = write([{}, {"path": str(awkward / "rotate_90.mp4"), "start": 1.0}], clip)
    for stored, sample in zip(read_shards(tmp_path), loaded, strict=True):
        assert_same(stored, sample)


def test_manifest_columns_keep_their_values_and_one_schema(write, tmp_path, shard_format):
    rows = [
        {"label": "007", "mixed": 1, "box": {"x": 1}, "tags": [], "big": 2**70, "key": "\u732b"},
        {
            "label": "NA",
            "mixed": "1",
            "box": {"y": [2]},
            "tags": ["a"],
            "late": 0.5,
            "odd": "caf\udce9",
            "none": {},
        },
    ]
    for stored, sample in zip(write(rows), read_shards(tmp_path), strict=True):
        assert_same(sample, stored)
    if shard_format == "parquet":
        assert pq.read_table(tmp_path)["late"].to_pylist() == [None, 0.5]


def test_values_that_json_lacks(write, tmp_path, shard_format):
    write([{"day": datetime.date(2024, 1, 2), "raw": b"\xff"}])
    (sample,) = read_shards(tmp_path)
    as_given, as_text = (datetime.date(2024, 1, 2), b"\xff"), ("2024-01-02", "/w==")
    assert (sample["day"], sample["raw"]) == (as_given if shard_format == "parquet" else as_text)


def test_jpeg_and_float16(write, tmp_path):
    clip = ClipSpec(sampler="window", frames=8, windows=2)
    sizes, errors = [], []
    for quality in (50, 95):
        (loaded,) = write(
            [{}], clip, frame_format="jpeg", jpeg_quality=quality, audio_dtype="float16"
        )
        (stored,) = read_shards(tmp_path)
        assert (stored["video"].shape, stored["video"].dtype) == ((2, 8, 3, 224, 224), torch.uint8)
        assert torch.equal(stored["audio"], loaded["audio"].half().float())
        errors.append((stored["video"].float() - loaded["video"]).abs().mean())
        sizes.append(next(tmp_path.glob("shard-*")).stat().st_size)
    assert errors[1] < 1
    assert errors[1] < errors[0] < 5
    assert sizes[0] < sizes[1] < (loaded["video"].nbytes + loaded["audio"].nbytes) / 4


def test_shard_of_failures_only_leaves_no_gap(write, tmp_path, shard_format):
    write([{"path": "/no/such.mp4"}, {}])
    assert [sample["key"] for sample in read_shards(tmp_path)] == ["k1"]
    if shard_format == "parquet":
        assert pq.read_table(tmp_path).num_rows == 1
    else:
        webdataset = pytest.importorskip("webdataset")
        shards = webdataset.WebDataset(f"{tmp_path}/shard-{{00000..00001}}.tar", shardshuffle=False)
        assert [sample["json"]["key"] for sample in shards.decode()] == ["k1"]


def test_unfinished_job_gives_what_it_has_and_says_so(write, tmp_path, caplog):
    write([{}, {}, {}])
    unfinish(tmp_path, 1)
    assert [sample["key"] for sample in read_shards(tmp_path, "numpy")] == ["k0", "k2"]
    assert "lacks 1 of its 3 rows" in caplog.text


def test_shards_can_be_read_away_from_their_folder(write, tmp_path):
    write([{}, {}])
    assert [each["key"] for each in read_shards(max(tmp_path.glob("shard-*")))] == ["k1"]
    shutil.rmtree(tmp_path / "_receipts")
    (tmp_path / JOB_FILE).unlink()
    assert [each["key"] for each in read_shards(tmp_path)] == ["k0", "k1"]
    with pytest.raises(ConfigError, match="holds no shards"):
        read_shards(tmp_path / "elsewhere")


def test_nothing_is_published_by_a_write_that_stops(tmp_path, shard_format):
    rows = [{"key": "a", "path": "a.mp4"}]
    layout = layout_of_run(job := Job(manifest="m", format=shard_format), manifest_of(rows))
    folder = open_folder(tmp_path)
    schema = layout.format.schema_for(manifest_of(rows), RecordFormat.of(job))
    with ShardWriter(folder, layout, schema, 0) as writer:
        writer.add("a", rows[0] | {"decoder": "cpu", "fallback_reason": "", ARRAY_NAMES: []})
    # The folder has no _job.json, as after --overwrite.
    with (
        ShardWriter(folder, layout, schema, 0) as writer,
        pytest.raises(JobError, match="no longer"),
    ):
        writer.commit({}, {})
    assert not folder.list(recursive=True)


def add_and_change(sample):
    del sample["audio"]
    return sample | {"label": 7, "mean": sample["video"].float().mean((2, 3)), "words": ["a", "b"]}


@pytest.mark.parametrize(
    "settings",
    [
        {"motion_vectors": True, "flow": "dis", "augment": {"flip": 0.5, "normalize": True}},
        {"transform": add_and_change},
    ],
)
def test_motion_augmentation_and_a_transforms_own_keys_are_stored(settings, write, tmp_path):
    rows = [{"path": "/gone.mp4"}, {"label": "dog"}]
    _, loaded = write(rows, ClipSpec(frames=3, size=32, **settings))
    (sample,) = read_shards(tmp_path)
    assert sample.keys() == loaded.keys()
    for name, value in loaded.items():
        assert np.array_equal(sample[name], value), name


@pytest.mark.parametrize("value", [object(), {"ids": np.zeros(2)}, np.array([None]), {1}])
def test_a_value_that_cannot_be_stored_names_its_field(value, write):
    spec = ClipSpec(frames=1, size=32, transform=lambda sample: sample | {"tokens": value})
    with pytest.raises(JobError, match=r"the field 'tokens' .* for clip \w+ cannot be stored"):
        write([{}], spec)


def test_default_shard_size(shard_format):
    assert [default_task_rows(rows) for rows in (5, 100, 1000, 200_000)] == [1, 1, 15, 256]


def npy(array):
    np.save(file := io.BytesIO(), array)
    return file.getvalue()


def test_format_version_1_stays_readable(tmp_path, shard_format):
    """Built from docs/output.md with none of raypipe's writers. Never change it to suit them."""
    arrays = {"video": np.arange(24, dtype=np.uint8).reshape(2, 3, 2, 2), "audio": np.ones(3, "f2")}
    values = {"key": "a", "path": "/a.mp4", "label": "007", "has_audio": True, "decoder": "cpu"}
    if shard_format == "parquet":
        row = values | {name: npy(array) for name, array in arrays.items()}
        pq.write_table(pa.Table.from_pylist([row]), shard := tmp_path / "shard-00000.parquet")
    else:
        members = {"a.json": json.dumps(values).encode()}
        members |= {f"a.{name}.npy": npy(array) for name, array in arrays.items()}
        with tarfile.open(shard := tmp_path / "shard-00000.tar", "w") as tar:
            for name, data in members.items():
                (member := tarfile.TarInfo(name)).size = len(data)
                tar.addfile(member, io.BytesIO(data))
    plan = {"format_version": 1, "rows": 1, "manifest_sha256": "0" * 64}
    plan["settings"] = {"format": shard_format, "shard_size": 1}
    text = json.dumps(plan, indent=1, sort_keys=True) + "\n"
    (tmp_path / "_job.json").write_text(text)
    receipt = {"shard": 0, "plan": hashlib.sha256(text.encode()).hexdigest()[:16], "failures": []}
    receipt |= {"size_bytes": shard.stat().st_size, "decoders": {"cpu": 1}}
    (tmp_path / "_receipts").mkdir()
    (tmp_path / "_receipts" / "shard-00000.json").write_text(json.dumps(receipt))

    (sample,) = read_shards(tmp_path, "numpy")
    assert np.array_equal(sample.pop("video"), arrays["video"])
    assert (sample.pop("audio").tolist(), sample) == ([1, 1, 1], values)
    (tmp_path / "_job.json").write_text(json.dumps(plan | {"format_version": 99}))
    with pytest.raises(ConfigError, match="newer raypipe"):
        read_shards(tmp_path)


def test_views_as_jpeg_beside_columns_with_like_names(write, tmp_path):
    row = {"video_id": "abc", "source_fps": "stale"}
    clip = ClipSpec(views=VIEWS, metadata=True, audio=None, transform=lambda each: each | {"n": 1})
    (loaded,) = write([row], clip, frame_format="jpeg", jpeg_quality=100)
    (stored,) = read_shards(tmp_path)
    assert (stored["video_id"], stored["source_fps"], stored["n"]) == ("abc", 25, 1)
    for name in ("video_a", "video_b_2"):
        torch.testing.assert_close(stored[name], loaded[name], atol=4, rtol=0)
