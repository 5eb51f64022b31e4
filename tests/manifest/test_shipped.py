"""Datasets as they are shipped: archives with and without a list, and Parquet with the videos."""

import json
import pickle
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypipe import (
    ClipDataset,
    ClipLoader,
    ClipSpec,
    ConfigError,
    JobError,
    VideoReader,
    read_manifest,
)
from raypipe.cli import census
from raypipe.config import ManifestOptions
from raypipe.manifest import ManifestReader
from raypipe.storage.random_access import RandomAccessFile
from tests.support.archives import KINDS, contents, pack
from tests.support.media import numbers_in

NAMES = ["plain.mp4", "b_frames.avi", "broadcast.ts", "vp9.webm", "vfr.mp4"]
SPEC = ClipSpec(sampler="window", frames=4, stride=2, size=48, augment={"flip": 0.5})


def columns(rows):
    return [{name: value for name, value in row.items() if name != "path"} for row in rows]


@pytest.mark.parametrize("kind", [*KINDS, "parquet"])
def test_the_same_samples_as_from_loose_files(kind, awkward, decoder, tmp_path):
    path = pack(tmp_path / f"a.{kind}", {name: (awkward / name).read_bytes() for name in NAMES})
    loose = ClipDataset(NAMES, SPEC, decoder, root=awkward, errors="raise")
    packed = pickle.loads(pickle.dumps(ClipDataset(path, SPEC, decoder, errors="raise")))
    for expected, sample in zip(loose, packed, strict=True):
        assert sample.keys() == expected.keys()
        assert (sample["key"], type(sample["path"])) == (expected["key"], str)
        for name in ("video", "audio", "frame_indices", "timestamps", "flipped"):
            assert np.array_equal(sample[name], expected[name])
    with VideoReader(packed[0]["path"], "cpu") as reader:
        assert numbers_in(reader[3:5]) == [3, 4]


def test_sidecars_give_columns_and_litter_is_left_out(tmp_path, caplog):
    files = {
        "./a.json": json.dumps({"caption": "a cat", "key": "other", "clips": [[50, 60]]}).encode(),
        "./a.mp4": b"a",
        "__MACOSX/a.mp4": b"litter",
        "./._a.mp4": b"litter",
        "id_30.000.mp4": b"b",
        "id_30.000.txt": "\ufeffun café\r\n".encode(),
        "id_30.000.cls": b"7\n",
        "c.video.mp4": b"c",
        "c.json": b'{"start": 5, "end": 6}',
        "d.mp4": b"d",
        "d.json": b"{broken",
    }
    rows = read_manifest(path := pack(tmp_path / "a.tar", files))
    assert columns(rows) == [
        {"key": "a", "caption": "a cat", "manifest_key": "other", "clips": [[50, 60]]},
        {"key": "id_30_000", "label": 7, "txt": "un café"},
        {"key": "c_video", "manifest_start": 5, "manifest_end": 6},
        {"key": "d"},
    ]
    *whole, error = contents(rows)
    assert (whole, "d.json is not valid JSON" in str(error)) == ([b"a", b"b", b"c"], True)
    (warning,) = caplog.messages
    assert "read.columns: {start: start, end: end}" in warning
    options = ManifestOptions(columns={"start": "start", "end": "end"})
    assert read_manifest(path, options=options)[2]["end"] == 6


@pytest.mark.parametrize("root", ["parts", "parts/*.tar.gz"])
def test_vggsound_as_shipped(root, tmp_path):
    (tmp_path / "parts").mkdir()
    prefix = "scratch/shared/beegfs/train_data/VGGSound_final/video"
    pack(tmp_path / "parts/00.tar.gz", {f"{prefix}/bbbbbbbbbbb_000030.mp4": b"b"})
    pack(tmp_path / "parts/01.tar.gz", {f"{prefix}/-aaaaaaaaaa_000001.mp4": b"a"})
    lines = ["-aaaaaaaaaa,1,cat,train", "bbbbbbbbbbb,30,dog,test", "ccccccccccc,0,owl,test"]
    (tmp_path / "vggsound.csv").write_text("\n".join(lines))
    rows = read_manifest(tmp_path / "vggsound.csv", tmp_path / root)
    assert columns(rows) == columns(read_manifest(tmp_path / "vggsound.csv"))
    *whole, error = contents(rows)
    assert (whole, error.kind) == ([b"a", b"b"], "missing")


def test_a_folder_s_own_videos_come_before_its_archives(tmp_path):
    (tmp_path / "a.mp4").write_bytes(b"loose")
    pack(tmp_path / "a.tar", {"a.mp4": b"packed"})
    assert contents(read_manifest(["a.mp4"], tmp_path)) == [b"loose"]
    assert contents(read_manifest(tmp_path)) == [b"loose"]


def test_names_match_by_whole_parts_of_their_end(tmp_path):
    accented = unicodedata.normalize("NFD", "x/é.mp4")
    files = {"x/cat/1.mp4": b"cat", "x/bobcat/1.mp4": b"bobcat", "x/21.mp4": b"21", accented: b"e"}
    names = ["cat/1.mp4", "./bobcat/1.mp4", "21.mp4", "é.mp4", "1.mp4", "dog/1.mp4"]
    *whole, twice, absent = contents(read_manifest(names, pack(tmp_path / "a.zip", files)))
    assert whole == [b"cat", b"bobcat", b"21", b"e"]
    assert (twice.kind, absent.kind) == ("ambiguous", "missing")
    assert "x/cat/1.mp4 and" in str(twice)


def test_kinetics_with_its_replacements(tmp_path, caplog):
    name = "abcdefghijk_000010_000020.mp4"
    pack(tmp_path / "part_0.tar.gz", {f"./{name}": b"corrupt"})
    pack(tmp_path / "replacement.tgz", {f"replacement_for_corrupted_k400/{name}": b"good"})
    manifest = tmp_path / "train.csv"
    manifest.write_text("label,youtube_id,time_start,time_end,split\nx,abcdefghijk,10,20,train\n")
    assert contents(read_manifest(manifest, tmp_path))[0].kind == "ambiguous"
    assert "read.prefer" in caplog.text
    options = ManifestOptions(prefer="replacement.tgz")
    assert contents(read_manifest(manifest, tmp_path, options)) == [b"good"]


def test_a_wrong_root_is_refused(tmp_path):
    names = [f"{at}.mp4" for at in range(5)]
    with pytest.raises(JobError, match="all missing"):
        ClipDataset(names, root=pack(tmp_path / "a.tar", {"other.mp4": b"1"}))
    with pytest.raises(ConfigError, match="names no tar"):
        read_manifest(names, tmp_path / "*.zip")


def test_parquet_s_bytes_are_not_read_with_the_manifest(tmp_path, monkeypatch):
    videos = [np.random.default_rng(at).bytes(400_000) for at in range(6)]
    for number in (0, 1):
        table = {"mp4": videos[3 * number :][:3], "json": [{"title": f"{number}"}] * 3}
        pq.write_table(pa.table(table), tmp_path / f"train-{number}.parquet")
    (tmp_path / "train-2.parquet").write_bytes(b"PAR1 and no more")
    sizes, read_at = [], RandomAccessFile.read_at
    monkeypatch.setattr(
        RandomAccessFile, "read_at", lambda *given: sizes.append(given[2]) or read_at(*given)
    )
    rows = read_manifest(tmp_path / "*.parquet")
    assert sum(sizes) < 400_000
    assert columns(rows)[4] == {"key": "train-1_1", "json": {"title": "1"}}
    *whole, error = contents(rows)
    assert (whole, "train-2.parquet: all its rows" in str(error)) == (videos, True)


def test_which_binary_column_holds_the_videos(tmp_path):
    def read(options=None, **table):
        pq.write_table(pa.table(table), tmp_path / "m.parquet")
        rows = read_manifest(tmp_path / "m.parquet", options=options)
        assert contents(rows) == contents(read_manifest(pa.table(table), tmp_path, options))
        return contents(rows)[0], columns(rows)[0]

    (tmp_path / "a.mp4").write_bytes(b"file")
    assert read(path=["a.mp4"], thumbnail=[b"t"]) == (b"file", {"key": "a", "thumbnail": b"t"})
    assert read(path=["a.mp4"], data=[b"d"])[0] == b"file"
    assert read(name=["b.mp4"], data=[b"d"]) == (b"d", {"key": "b", "name": "b.mp4"})
    assert read(path=["a.mp4"], video=[b"v"]) == (b"v", {"key": "a", "manifest_path": "a.mp4"})
    struct = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    assert read(video=pa.array([{"path": "a.mp4"}], struct)) == (b"file", {"key": "a"})
    assert read(ManifestOptions(columns={"path": "right"}), left=[b"l"], right=[b"r"])[0] == b"r"
    with pytest.raises(ConfigError, match="one of left, right"):
        read(left=[b"l"], right=[b"r"])


def test_a_loader_takes_bytes(awkward):
    data, loader = (awkward / "plain.mp4").read_bytes(), ClipLoader(SPEC, "cpu")
    expected = loader(awkward / "plain.mp4")
    for row in ({"bytes": data, "path": "plain.mp4"}, {"path": data, "key": "plain"}):
        assert np.array_equal(loader(row)["video"], expected["video"])
        assert loader(row).keys() == expected.keys()
    one, other = loader.map([data, (awkward / "vfr.mp4").read_bytes()])
    assert one["key"] != other["key"]


def test_manifests_in_python(tmp_path):
    table = {"video": ["a.mp4", "b.mp4"], "label": ["cat", "dog"]}
    expected = [
        {"key": stem, "path": str(tmp_path / f"{stem}.mp4"), "label": label}
        for stem, label in [("a", "cat"), ("b", "dog")]
    ]
    frame = pd.DataFrame(table)
    for given in (frame, pa.table(table), frame.to_dict("records"), expected):
        assert read_manifest(given, tmp_path) == expected
    parts = [pack(tmp_path / f"{at}.tar", {"a.mp4": b"%d" % at}) for at in (1, 0)]
    assert contents(rows := read_manifest(parts)) == [b"1", b"0"]
    assert rows[0]["key"] != rows[1]["key"]


def test_panda_s_parallel_lists(tmp_path):
    (tmp_path / "m.csv").write_text(
        "videoID,url,timestamp,caption,matching_score,tags\n"
        "abcdefghijk,https://www.youtube.com/watch?v=abcdefghijk,"
        """"[['0:00:01.500', '0:00:02'], ['0:01:00', '0:01:03']]","""
        """"['A cat.', ""It's a dog, running.""]","[0.4, 0.5]","['x', 'y', 'z']"\n"""
    )
    rows = read_manifest(tmp_path / "m.csv")
    assert [(r["start"], r["end"], r["caption"], r["matching_score"]) for r in rows] == [
        (1.5, 2, "A cat.", 0.4),
        (60, 63, "It's a dog, running.", 0.5),
    ]
    assert {(row["path"], row["tags"]) for row in rows} == {
        (str(tmp_path / "abcdefghijk.mp4"), "['x', 'y', 'z']")
    }


@pytest.mark.parametrize("name", ["Yabcdefghijk.wav", "abcdefghijk.flac", "abcdefghijk_30.000.wav"])
def test_audioset_s_sound_files(name, tmp_path):
    (tmp_path / name).write_bytes(b"1")
    header = "# YTID, start_seconds, end_seconds, positive_labels"
    (tmp_path / "m.csv").write_text(f'{header}\nabcdefghijk, 30.000, 40.000, "/m/09x0r"\n')
    (row,) = read_manifest(tmp_path / "m.csv")
    assert (row["path"], "start" in row) == (str(tmp_path / name), False)


def test_labels_from_folders(tmp_path):
    options, files = ManifestOptions(label_from_folder=True), {"cat/1.mp4": b"", "dog/1.mp4": b""}
    for name in files:
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    archive = pack(tmp_path / "a.tar", {f"train/{name}": b"1" for name in files})
    for manifest, root in [(tmp_path, None), (archive, None), (list(files), archive)]:
        assert [row["label"] for row in read_manifest(manifest, root, options)] == ["cat", "dog"]


def test_a_census_keeps_what_the_rows_mean(tmp_path):
    facts = {"start_time": 1, "end_time": 3, "clips": [[1, 3]]}
    files = {"a.mp4": b"1", "a.json": json.dumps(facts).encode(), "a.cls": b"3"}
    files |= {"b.mp4": b"2", "b.cls": b"dog"}
    manifest = ManifestReader(None, ManifestOptions()).read(pack(tmp_path / "a.tar", files))
    outcomes = {path: {"source_duration": 5.0} for path in manifest.columns["path"]}
    census.write(manifest, outcomes, *census.destination(str(tmp_path / "census.parquet")), False)
    rows = read_manifest(tmp_path / "census.parquet")
    assert [(row["label"], row.get("start")) for row in rows] == [(3, None), ("dog", None)]
    assert contents(rows) == [b"1", b"2"]


def test_rows_in_python_with_spans():
    rows = read_manifest([{"path": "a.mp4", "spans": [[0, 1], [1, 2]], "caption": ["a", "b"]}])
    assert [(row["start"], row["caption"]) for row in rows] == [(0, "a"), (1, "b")]
    assert len(read_manifest([{"path": "a.mp4", "timestamps": [[0, 1], [1, 2]]}])) == 1
    assert len(read_manifest(pd.Series(["a.mp4", "b.mp4"]))) == 2
