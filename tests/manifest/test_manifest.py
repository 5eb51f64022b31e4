"""Manifests as datasets ship them and as people save them again."""

import csv
import gzip
import io
import json
import os
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypipe import ConfigError, read_manifest
from raypipe.config import ManifestOptions

CELLS = [
    ["path", "label", "start", "end", "note"],
    ["clips/a b.mp4", "007", "0.5", "2", 'said "hi", left; then'],
    ["-dash.1.mp4", "NA", "", "", "caf\xe9"],
    ["c.mkv", "1.50", "1234.5", "1300.25", ""],
]
ROWS = [
    {"path": "clips/a b.mp4", "label": "007", "start": 0.5, "end": 2.0, "note": CELLS[1][4]},
    {"path": "-dash.1.mp4", "label": "NA", "note": "caf\xe9"},
    {"path": "c.mkv", "label": "1.50", "start": 1234.5, "end": 1300.25, "note": ""},
]


def saved(cells=CELLS, separator=",", **dialect):
    file = io.StringIO()
    csv.writer(file, delimiter=separator, lineterminator="\n", **dialect).writerows(cells)
    return file.getvalue()


def with_times(change):
    return [
        CELLS[0],
        *([*row[:2], *(change(t) if t else t for t in row[2:4]), row[4]] for row in CELLS[1:]),
    ]


RESAVED = {
    "clean": saved(),
    **{f"separator {each!r}": saved(separator=each) for each in ";\t|"},
    **{name: saved().encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
    "crlf": saved().replace("\n", "\r\n"),
    "cr": saved().replace("\n", "\r"),
    "no last newline": saved()[:-1],
    "gzip": gzip.compress(saved(separator="\t").encode()),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "upper header": saved([[name.upper() for name in CELLS[0]], *CELLS[1:]]),
    "spaced header": saved([[f" {name.title()} " for name in CELLS[0]], *CELLS[1:]]),
    "blank rows": saved([[], CELLS[0], [""] * 5, *CELLS[1:3], [], CELLS[3], [""] * 5]),
    "title": "Video list: December, final\n\n" + saved(),
    "padded title": saved([["Video file", "", "", "", ""], *CELLS], ";"),
    "total": saved([*CELLS, ["Total", "", "1235", "1302.25", ""]]),
    "fenced": f"```csv\n{saved()}```\n",
    "comment": "# exported on Monday\n" + saved(),
    "excel hint": "sep=;\n" + saved(separator=";"),
    "empty columns": saved([["", *row, "", ""] for row in CELLS]),
    "columns reversed": saved([row[::-1] for row in CELLS]),
    "header repeated": saved([*CELLS[:2], CELLS[0], *CELLS[2:]]),
    "decimal comma": saved(with_times(lambda t: t.replace(".", ",")), ";"),
    "quoted decimal comma": saved(with_times(lambda t: t.replace(".", ","))),
    "thousands": saved(with_times(lambda t: f"{float(t):,}")),
    "clock": saved(with_times(lambda t: f"00:{float(t) // 60:02.0f}:{float(t) % 60:05.2f}")),
    "backslashes": saved().replace("clips/", "clips\\"),
    "json lines": "".join(json.dumps(row) + "\r\n\n" for row in ROWS),
    "json": json.dumps(ROWS, indent=2).encode("utf-16"),
    "json under a name": json.dumps({"version": 2, "data": ROWS}),
}


@pytest.mark.parametrize("way", RESAVED)
def test_resaving_changes_nothing(way, read):
    assert read(RESAVED[way]) == ROWS


@pytest.mark.parametrize(
    ("encoding", "label"), [("cp1251", "\u0441\u043e\u0431\u0430\u043a\u0430"), ("gbk", "\u72d7")]
)
def test_another_encoding_is_warned_of_until_it_is_named(encoding, label, read, caplog):
    data = ("path,label\n" + "a.mp4,dog\n" * 30_000 + f"b.mp4,{label}\n").encode(encoding)
    garbled = read(data)[-1]["label"]
    assert f"reading {garbled!r} as Windows-1252" in caplog.text
    assert "read.encoding" in caplog.text
    caplog.clear()
    assert (read(data, encoding=encoding)[-1]["label"], caplog.text) == (label, "")
    with pytest.raises(ConfigError, match="line 30002 is not valid utf-8"):
        read(data, encoding="utf-8")


def test_utf_8_with_a_line_of_windows_1252_is_warned_of(read, caplog):
    read("path\ncaf\xe9.mp4\n".encode() + b"caf\xe9.mp4\n")
    assert "'caf\xc3\xa9.mp4' as Windows-1252" in caplog.text


def test_an_unknown_encoding_is_refused():
    with pytest.raises(ValueError, match="'klingon' is not an encoding"):
        ManifestOptions(encoding="klingon")


def test_parquet(read):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(ROWS), file)
    assert read(file.getvalue(), "m.parquet") == ROWS


def test_root(tmp_path, monkeypatch):
    (tmp_path / "m.csv").write_text("path\na.mp4\n/abs/b.mp4\ns3://bucket/c.mp4\n")
    monkeypatch.chdir(tmp_path)
    others = ["/abs/b.mp4", "s3://bucket/c.mp4"]
    for root, first in [
        (None, f"{tmp_path}/a.mp4"),
        ("videos", f"{tmp_path}/videos/a.mp4"),
        ("gs://b/v/", "gs://b/v/a.mp4"),
    ]:
        assert [row["path"] for row in read_manifest("m.csv", root)] == [first, *others]


def test_folder_and_glob(tmp_path):
    top = tmp_path / "clips [2024]"
    for name in ["b.MP4", "a/x.mkv", "a/._x.mkv", ".git/y.mp4", "notes.txt", "c.wav", "a/z.mp4"]:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).touch()
    (top / "a" / "loop").symlink_to(top)

    def keys(location, **more):
        return [row["key"] for row in read_manifest(location, **more)]

    assert keys(top) == ["a_x", "a_z", "b"]
    assert keys(top, audio_files=True) == ["a_x", "a_z", "b", "c"]
    (top / "a" / "loop").unlink()
    assert (keys(f"{top}/*"), keys(f"{top}/**/*.mp4"), keys(top / "b.MP4")) == (
        ["b"],
        ["a_z"],
        ["b"],
    )
    with pytest.raises(ConfigError, match="no video files"):
        keys(f"{top}/*.avi")


def test_reading_opens_no_video(tmp_path, read):
    os.mkfifo(tmp_path / "abcdefghijk_000030.mp4")  # opening it would block
    assert len(read("abcdefghijk,30,dog,train\n") + read_manifest(tmp_path)) == 2


def test_vggsound(read):
    first = {"path": "--0PQM4-hqg_000030.mp4", "label": "child speech, kid speaking"}
    rows = read('--0PQM4-hqg,30,"child speech, kid speaking",train\nzzzzzzzzzzz,0,video,test\n')
    assert rows[0] == first | {"youtube_id": "--0PQM4-hqg", "start_seconds": "30", "split": "train"}
    assert rows[1]["path"] == "zzzzzzzzzzz_000000.mp4"
    test_list = '--0PQM4-hqg_000030.mp4,"child speech, kid speaking"\r\nb_000001.mp4,video\r\n'
    assert read(test_list) == [first, {"path": "b_000001.mp4", "label": "video"}]


def test_vggsounds_own_test_list(shared):
    path = shared / "manifests" / "vggsound_test.csv"
    rows = read_manifest(path, "/videos")
    with path.open(newline="") as file:
        expected = [(f"/videos/{name}", "".join(label)) for name, *label in csv.reader(file)]
    assert [tuple(row.values())[1:] for row in rows] == expected
    assert len({row["key"] for row in rows}) == len(rows) > 15_000


def test_manifest_that_was_cut_off_is_reported(read, caplog):
    assert read("a.mp4,x\nb.mp4,y\nc.m")[2] == {"path": "c.m", "label": ""}
    assert "cut off, in line 3" in caplog.text


AUDIOSET = """# Segments csv created Sun Mar  5 10:54:31 2017
# num_ytids=1, num_segs=1, num_unique_labels=2, num_positive_labels=2
# YTID, start_seconds, end_seconds, positive_labels
--PJHxphWEs, 30.000, 40.000, "/m/09x0r,/t/dd00088"
"""


@pytest.mark.parametrize("name", ["--PJHxphWEs_30.000.mp4", "--PJHxphWEs_000030.mp4"])
@pytest.mark.parametrize("skipped_lines", [0, 3])
def test_audioset(name, skipped_lines, read):
    (row,) = read(AUDIOSET.split("\n", skipped_lines)[-1], files=[name])
    assert (row["path"], row["label"]) == (name, "/m/09x0r,/t/dd00088")
    assert not {"start", "end"} & set(row)


@pytest.mark.parametrize("folder", ["", "riding a bike/", "train/"])
def test_kinetics(folder, read):
    name = f"{folder}-3B32lodo2M_000059_000069.mp4"
    text = "label,youtube_id,time_start,time_end,split,is_cc\n"
    text += "riding a bike,-3B32lodo2M,59,69,train,0\n"
    (row,) = read(text, files=[name])
    assert (row["path"], row["label"], row["time_start"]) == (name, "riding a bike", "59")
    assert "start" not in row


@pytest.mark.parametrize(
    ("separator", "starts"),
    [
        (",", ["30", "1,200"]),
        (";", ["30", "1.200"]),
        (";", ["30,000", "1200,000"]),
        (",", ["3e1", "1200.0"]),
    ],
)
def test_spellings_of_a_time_in_a_files_name(separator, starts, read):
    rows = read(saved([["abcdefghijk", start, "dog", "test"] for start in starts], separator))
    assert [row["path"] for row in rows] == ["abcdefghijk_000030.mp4", "abcdefghijk_001200.mp4"]


def test_webvid(read):
    text = (
        "videoid,name,page_idx,page_dir,duration,contentUrl\n"
        '17,"A dog, running",1,000001_000050,PT00H00M17S,https://example.org/17.mp4\n'
    )
    assert read(text)[0]["path"] == "https://example.org/17.mp4"
    (row,) = read(text, files=["000001_000050/17.mp4"])
    assert (row["path"], row["name"]) == ("000001_000050/17.mp4", "A dog, running")


def test_json_shapes(read):
    assert read('["a.mp4", "b.mp4"]') == [{"path": "a.mp4"}, {"path": "b.mp4"}]
    assert read('{"a.mp4": 3}') == read('[["a.mp4", 3]]') == [{"path": "a.mp4", "label": 3}]
    assert read('{"video": "a.mp4", "boxes": [{"x": 1}]}') == [
        {"path": "a.mp4", "boxes": [{"x": 1}]}
    ]
    cavmae = {
        "video_id": "x_40.000",
        "wav": "x.wav",
        "video_path": "frames/",
        "labels": "/m/1,/m/2",
    }
    (row,) = read(json.dumps({"data": [cavmae]}))
    assert (row["path"], row["label"]) == ("x_40.000.mp4", "/m/1,/m/2")
    spans = read('{"url": "a.mp4", "clips": [[0, 2], ["00:00:05.5", "00:00:07"]]}')
    assert [(row["start"], row["end"]) for row in spans] == [(0, 2), (5.5, 7)]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("a.mp4\nmy, clip.mp4\n", [("a.mp4",), ("my, clip.mp4",)]),
        ("my clip 2.mp4  007\nb.avi\t3\n", [("my clip 2.mp4", "007"), ("b.avi", "3")]),
        ("a, b.mp4 0\nc.mp4 1\n", [("a, b.mp4", "0"), ("c.mp4", "1")]),
        ('"a b.mp4" playing guitar\n', [("a b.mp4", "playing guitar")]),
        ("no extension 5\n", [("no extension", "5")]),
        ("Training list\n\na.mp4 1\n", [("a.mp4", "1")]),
        ("path label\na.mp4 1\n", [("a.mp4", "1")]),
        ("path label\nmy clip.mp4 1\n", [("my clip.mp4", "1")]),
        ("a.mp4 1 3 5 9\nb.mp4 2\n", [("a.mp4", ["1", "3", "5", "9"]), ("b.mp4", ["2"])]),
        ("a.mp4 0 5 10\nb.mp4 1 2 0\n", [("a.mp4", "0", 5, 10), ("b.mp4", "1", 2)]),
        ("a b.mp4 0 0.5 -1\nb.mp4 1\n", [("a b.mp4", "0", 0.5, -1), ("b.mp4", "1")]),
        ("a.mp4\t0\t1,5\t2,5\n", [("a.mp4", "0", 1.5, 2.5)]),
        ('"x, y",a.mp4\nz,b.mp4\n', [("a.mp4", "x, y"), ("b.mp4", "z")]),
        ("a.mp4;3;train\n", [("a.mp4", "3", "train")]),
        ("clip,tag\na.mp4,x\n", [("a.mp4", "x")]),
        ('path\tlabel\na.mp4\t"Hi," he said\n', [("a.mp4", '"Hi," he said')]),
        ('path,label\na.mp4,"two\nlines"\n', [("a.mp4", "two\nlines")]),
        ('path,label\na.mp4,"a ""b"" , c"\n', [("a.mp4", 'a "b" , c')]),
    ],
)
def test_lists(text, rows, read):
    assert [tuple(row.values()) for row in read(text, "train.csv")] == rows


def test_options(read):
    text = "Clip,Verb,From,Label\nP01,cut,1.5,x\n"
    columns = {"label": "verb", "start": "from"}
    assert read(text, columns=columns, pattern="{verb}/{clip}.MP4") == [
        {"path": "cut/P01.MP4", "label": "cut", "start": 1.5, "clip": "P01", "manifest_label": "x"}
    ]
    assert read("x;7;a.mp4\n", names=("label", "end", "path")) == [
        {"path": "a.mp4", "label": "x", "end": 7}
    ]
    assert read("a.mp4 1 2\nb.mp4 1\n", layout="dali")[0]["start"] == 2
    (row,) = read("id,start\nabc,30\n", pattern="{id}_{start:06d}.mp4")
    assert row == {"path": "abc_000030.mp4", "id": "abc", "manifest_start": "30"}


def test_colliding_columns_are_renamed(read):
    text = "path,video,decoder,manifest_decoder,key\na.mp4,v,d,m,my.key\n"
    assert read(text, keys=True) == [
        {
            "key": "my_key",
            "path": "a.mp4",
            "manifest_video": "v",
            "manifest_manifest_decoder": "d",
            "manifest_decoder": "m",
            "manifest_key": "my.key",
        }
    ]


def test_keys_are_unique_safe_and_independent_of_order(read):
    names = ["a.mp4", "a.mkv", "a.b.mp4", "a_b.mp4", "a/b.mp4", "../a.mp4", "-a.mp4", "/x/a.mp4"]
    names += ["x" * 250 + ".mp4", "\u732b.mp4", "\u72ac.mp4", "...mp4", "c.mp4", "c-2.mp4"]

    def keys(paths):
        return [row["key"] for row in read(json.dumps(paths), keys=True)]

    repeated = keys([*names, "c.mp4", "c.mp4"])
    assert len(set(repeated)) == len(names) + 2
    assert all(re.fullmatch(r"\w[\w-]{0,199}", key) for key in repeated)
    shuffled = random.Random(0).sample(names, len(names))
    assert dict(zip(shuffled, keys(shuffled), strict=True)) == dict(
        zip(names, repeated, strict=False)
    )
    spans = read("path,start,end\na.mp4,0,1.5\na.mp4,1.5,3\n", keys=True)
    assert [row["key"] for row in spans] == ["a_0-1_5", "a_1_5-3"]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("", "it is empty"),
        ("path,label\n", "no rows"),
        ("path,label\na.mp4,x\nb.mp4,dog, barking\n", "line 3: 3 fields"),
        ("path,start,end\na.mp4,1,5,2,5\n", "line 2: 5 fields"),
        ("path,start\n\na.mp4,soon\n", "line 3: start: 'soon' is not a time"),
        ('path,start\na.mp4,"1,234"\n', "line 2: start: '1,234' may have a decimal or a thousands"),
        ("path,start\na.mp4,-1\n", "line 2: start: it is negative"),
        ("path,label\n,x\n", "line 2: path: it names no video"),
        ('path,label\na.mp4,"x\nb.mp4,y\n', "line 2: a quote"),
        ('path,label\na.mp4,"x\nb.mp4,y"\n', "line 2: a quote"),
        ("path,label,Label\na.mp4,x,y\n", "line 1: two columns are named 'label'"),
        ("a.mp4,1,2\n", "line 1: 3 columns and no header"),
        ("a.mp4 1 2\nb.mp4 1\n", "line 1: '1 2' may be several labels"),
        ("frames/v_1 120 3\n", "line 1: this looks like `frame_folder count label`"),
        ("abcdefghijk,?,x,train\nabcdefghijk,2,y,train\n", "line 1: expected youtube_id"),
        ("name,age\nx,3\n", "line 1: no column names a video"),
        ("abcdefghijk,1,x,train\n#NAME?,2,y,train\n", "line 2: youtube_id: a spreadsheet"),
        ('{"path": "a.mp4"}\n{"path": "b.mp4"\n{"path": "c.mp4"}\n', "line 2: not valid JSON"),
        ('[{"path": 5}]', "entry 1: path: 5 is not a path"),
        (bytes(range(256)) * 4, "is not valid text; set read.encoding"),
        (b"PK\3\4", "save it as CSV"),
        (gzip.compress(b"path\na.mp4\n", mtime=0)[:-9], "cannot unpack"),
    ],
)
def test_problems_name_the_line_and_the_cause(contents, message, read):
    with pytest.raises(ConfigError, match=f"m.csv: .*{re.escape(message)}"):
        read(contents)
