"""Typed columns, and outputs as DuckDB, polars and Hugging Face's datasets read them."""

import io
import json
import tarfile

import datasets
import duckdb
import numpy as np
import polars
import pyarrow.parquet as pq
import pytest
import torch
import webdataset

from raypipe import (
    ClipLoader,
    ClipSpec,
    JobError,
    ShardDataset,
    VideoReader,
    read_manifest,
    read_shards,
)
from raypipe.shards.dataset_card import write_card
from raypipe.shards.formats import pack, typed_columns
from raypipe.shards.formats import webdataset as tars
from raypipe.shards.output import Output
from raypipe.shards.records import ARRAY_NAMES
from raypipe.storage.folder import open_folder
from tests.support.executors import make_pack, run_locally
from tests.support.shards import assert_same, write_shards

SMALL = {"frames": 2, "size": 16, "audio": None}
GONE = {"path": "/gone.mp4"}
ROWS = [GONE, {"label": "a", "mixed": 1}, {"label": "bc", "start": 1.0, "mixed": "x"}]


def describe(sample):
    count = len(sample["label"])
    return sample | {
        "label": count,
        "vector": torch.tensor([1.0, count, 0.5]),
        "score": count / 4,
        "mean": sample["video"].float().mean(),
        "boxes": torch.ones(count - 1, 4, dtype=torch.int16),
        "spectrum": torch.ones(2, dtype=torch.complex64),
        "words": ["w"] * count,
        "nothing": [],
        "facts": {"long": count > 1},
    }


@pytest.mark.parametrize(
    "clip",
    [
        ClipSpec(**SMALL, transform=describe),
        ClipSpec(fps=2, size=None, audio="waveform", augment={"flip": 0.5}),
        ClipSpec(frames=0),
        ClipSpec(views={"a": {"frames": 2, "size": 16, "crops": 3}}, metadata=True),
        ClipSpec(**SMALL, augment={"normalize": {"dtype": "float16"}}),
    ],
)
def test_typed_samples_come_back_as_loaded(clip, tmp_path, awkward):
    _, *loaded = write_shards(tmp_path, awkward, ROWS, clip, array_format="arrow")
    for stored, indexed, sample in zip(
        read_shards(tmp_path), ShardDataset(tmp_path), loaded, strict=True
    ):
        assert_same(stored, sample)
        assert_same(indexed, sample)
    assert len({pq.read_schema(shard) for shard in tmp_path.glob("shard-*")}) == 1


def test_typed_columns_go_with_jpeg_and_float16(tmp_path, awkward):
    settings = {"frame_format": "jpeg", "audio_dtype": "float16"}
    for array_format in ("npy", "arrow"):
        out, clip = tmp_path / array_format, ClipSpec(frames=2, size=16)
        write_shards(out, awkward, [{}], clip, array_format=array_format, **settings)
    assert_same(*read_shards([tmp_path / "arrow", tmp_path / "npy"]))


def test_sql_and_dataframes_see_vectors_and_numbers(tmp_path, awkward):
    clip = ClipSpec(**SMALL, transform=describe)
    _, first, _ = write_shards(tmp_path, awkward, ROWS, clip, array_format="arrow")
    query = "SELECT label + score, list_cosine_similarity(vector, [2, 2, 1]), mean, video[2][3]"
    rows = duckdb.sql(f"{query} FROM '{tmp_path}/shard-*.parquet' ORDER BY key").fetchall()
    assert [row[0] for row in rows] == [1.25, 2.5]
    assert [row[1] for row in rows] == pytest.approx([1, 6.5 / 3 / 5.25**0.5])
    assert rows[0][2:] == (first["mean"].item(), first["video"][1, 2].tolist())
    frame = polars.read_parquet(tmp_path / "shard-*.parquet")
    assert frame["vector"].to_list() == [[1, 1, 0.5], [1, 2, 0.5]]


def test_a_typed_pixel_takes_about_one_byte(tmp_path, awkward):
    (sample,) = write_shards(tmp_path, awkward, [{}], ClipSpec(audio=None), array_format="arrow")
    assert (tmp_path / "shard-00000.parquet").stat().st_size < 1.1 * sample["video"].nbytes


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ({"x": 1}, {"x": 0.5}, "is 0.5, and its column holds int64"),
        ({"x": torch.ones(2)}, {"x": torch.ones(2, 2)}, "is float32 with 2 axes"),
        ({"x": torch.ones(2)}, {"x": torch.ones(2).double()}, "is float64 with 1 axes"),
        ({"x": torch.ones(2)}, {"x": [0.1]}, r"is \[0.1\]"),
        ({}, {"x": 1}, "has no column"),
    ],
)
def test_a_value_unlike_the_examples_is_never_converted(
    first, second, message, tmp_path, awkward, monkeypatch
):
    monkeypatch.setattr(typed_columns, "EXAMPLE_SAMPLES", 1)
    clip = ClipSpec(
        **SMALL, transform=lambda each: each | (first if each["key"] == "k0" else second)
    )
    with pytest.raises(JobError, match=f"the field 'x' of clip k1 {message}"):
        write_shards(tmp_path, awkward, [{}, {}], clip, array_format="arrow")


def add_vector(sample):
    return sample | {"vector": torch.tensor([1.0, 2.0]), "words": [sample["label"]]}


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"array_format": "arrow"},
        {"format": "webdataset"},
        {"format": "webdataset", "frame_format": "jpeg"},
    ],
    ids=str,
)
def test_hugging_face_loads_the_folder(settings, tmp_path, awkward):
    rows = [GONE, *[{"label": "a"}] * 5, {"label": "b", "start": 1.0, "tags": {"x": [1]}}]
    clip = ClipSpec(**SMALL, transform=add_vector)
    *_, last = write_shards(out := tmp_path / "out", awkward, rows, clip, **settings)
    table = datasets.load_dataset(str(out), split="train", cache_dir=str(tmp_path / "cache"))
    row = table[5]
    assert len(table) == 6
    if "format" in settings:
        assert (row["json"]["start"], row["json"]["tags"]) == (1.0, {"x": [1]})
        assert (row["extra.vector.npy"], row["extra.words.json"]) == ([1, 2], ["b"])
        if "frame_format" in settings:
            assert row["video.00001.jpg"].size == (16, 16)
        else:
            assert np.array_equal(row["video.npy"], last["video"])
        return
    assert (row["key"], row["tags"], pq.read_table(out).num_rows) == ("k6", {"x": [1]}, 6)
    if settings:
        assert (row["vector"], row["words"]) == ([1, 2], ["b"])
        assert np.array_equal(row["video"], last["video"])
    else:
        assert "_extras" not in row
        assert np.array_equal(np.load(io.BytesIO(row["video"])), last["video"])


ODD_KEYS = ["__a", "_a", "___up", "__b__"]


def test_hugging_face_loads_keys_that_look_hidden(tmp_path, awkward):
    rows = [{"key": key} for key in ODD_KEYS]
    write_shards(out := tmp_path / "out", awkward, rows, ClipSpec(**SMALL), format="webdataset")
    table = datasets.load_dataset(str(out), split="train", cache_dir=str(tmp_path / "cache"))
    assert [each["key"] for each in table["json"]] == ODD_KEYS
    assert [each["key"] for each in read_shards(out)] == ODD_KEYS


def test_hugging_face_finds_a_pack_s_keys_that_look_hidden(tmp_path, awkward):
    rows = [{"key": key, "path": str(awkward / "plain.mp4"), "end": 0.2} for key in ODD_KEYS]
    make_pack(rows, out := tmp_path / "out")
    members = datasets.DownloadManager().iter_archive(str(out / "shard-00000.tar"))
    assert [json.load(file)["key"] for name, file in members if name.endswith("json")] == ODD_KEYS
    for given in (out, out / "shard-00000.tar"):
        packed = read_manifest(given)
        assert [row["key"] for row in packed] == ODD_KEYS
        assert all(len(VideoReader(str(row["path"]), "cpu")) for row in packed)
    assert [each["key"] for each in pack.read_back(open_folder(out), 0)] == ODD_KEYS


def test_a_shard_of_an_earlier_format_keeps_its_names():
    writer = tars.Writer(file := io.BytesIO(), None, is_checked=False)
    writer.add({"key": "__a", ARRAY_NAMES: []})
    writer.close()
    with tarfile.open(fileobj=io.BytesIO(file.getvalue())) as tar:
        assert tar.getnames() == ["__a.json"]


def test_hugging_face_loads_shards_that_lack_an_appended_column(tmp_path, awkward):
    clip = ClipSpec(**SMALL, transform=add_vector)
    write_shards(out := tmp_path / "out", awkward, [{"label": "a"}, {"label": "b", "n": 1}], clip)
    output, first = Output.open(out), out / "shard-00000.parquet"
    pq.write_table(pq.read_table(first).drop_columns("n"), first)
    write_card(output)
    table = datasets.load_dataset(str(out), split="train", cache_dir=str(tmp_path / "cache"))
    assert list(table["label"]) == ["a", "b"]


@pytest.mark.parametrize("shard_format", ["parquet", "webdataset"])
def test_real_clips_are_readable_without_raypipe(shard_format, shared, tmp_path):
    run_locally(shared / "media" / "real", tmp_path, format=shard_format)
    if shard_format == "parquet":
        rows = pq.read_table(tmp_path).to_pylist()
        arrays = [[np.load(io.BytesIO(row[name])) for name in ("video", "audio")] for row in rows]
    else:
        shards = webdataset.WebDataset(f"{tmp_path}/shard-{{00000..00004}}.tar", shardshuffle=False)
        arrays = list(shards.decode().to_tuple("video.npy", "audio.npy"))
        assert tarfile.is_tarfile(tmp_path / "shard-00000.tar")
    assert [(video.shape, audio.shape) for video, audio in arrays] == [
        ((16, 3, 224, 224), (128, 1024))
    ] * 5
    for (video, _), path in zip(arrays, sorted((shared / "media" / "real").iterdir()), strict=True):
        assert np.array_equal(video, ClipLoader(decoder="cpu")(path)["video"])
