"""No row gets another's video or label, no number another meaning, and no input is passed over."""

import io
import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypipe import ConfigError, read_manifest
from tests.support.archives import LFS_POINTER, contents, pack

UPLOAD = "https://youtu.be/aaaaaaaaaaa"


def tar_of(path, members):
    """Unlike `pack`, this can hold one name twice."""
    with tarfile.open(path, "w") as tar:
        for name, data in members:
            header = tarfile.TarInfo(name)
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return path


def paths(rows):
    return [row["path"] for row in rows]


@pytest.mark.parametrize("column", ["video_id", "youtube_id", "ytid", "VideoID"])
def test_the_videos_id_wins_over_the_rows(column, read):
    files = ["1.mp4", "2.mp4", "3.mp4"]
    assert paths(read(f"id,{column}\n1,3\n2,1\n", files=files)) == ["3.mp4", "1.mp4"]


def test_row_numbers_find_no_videos_even_if_the_ids_find_none(read):
    rows = read("id,video_id\n1,x\n2,y\n", files=["1.mp4", "2.mp4"])
    assert paths(rows) == ["x.mp4", "y.mp4"]


def test_ids_find_any_extension(read):
    files = ["a.webm", "b.MP4", "c.mkv", "c.mp4", "d.gif", "d.json"]
    rows = read("video_id,label\na,1\nb,1\nc,1\nd,1\n", files=files)
    assert paths(rows) == ["a.webm", "b.MP4", "c.mp4", "d.mp4"]


def test_ids_find_any_extension_in_an_archive(tmp_path):
    pack(tmp_path / "videos.zip", {"v/a.mkv": b"a", "v/b.mp4": b"b", "v/c.webm": b"c"})
    (tmp_path / "m.csv").write_text("video_id,label\nc,1\nb,1\na,1\n")
    assert contents(read_manifest(tmp_path / "m.csv")) == [b"c", b"b", b"a"]


@pytest.mark.parametrize("order", ["vsvs", "svsv", "vvss"])
def test_a_name_that_occurs_twice_keeps_each_label_with_its_video(order, tmp_path):
    members = {
        "v": iter([("k.mp4", b"one"), ("k.mp4", b"two")]),
        "s": iter([("k.json", b'{"label": "one"}'), ("k.json", b'{"label": "two"}')]),
    }
    rows = read_manifest(tar_of(tmp_path / "a.tar", [next(members[kind]) for kind in order]))
    assert contents(rows) == [row["label"].encode() for row in rows] == [b"one", b"two"]
    assert rows[0]["key"] != rows[1]["key"]


def test_two_videos_with_one_label_between_them_fail(tmp_path):
    members = [("k.mp4", b"one"), ("k.cls", b"1"), ("k.mp4", b"two"), ("j.mp4", b"three")]
    *unclear, other = contents(read_manifest(tar_of(tmp_path / "a.tar", members)))
    assert [error.kind for error in unclear] == ["ambiguous"] * 2
    assert other == b"three"


def test_sidecars_with_dotted_names(tmp_path, caplog):
    members = {
        "a_1.500.mp4": b"a",
        "a_1.500.json": b'{"title": "own"}',
        "a_1.500.info.json": b'{"title": "uploaded", "views": 3}',
        "a_1.500.en.txt": b"Hello.",
        "a_1.250.json": b'{"title": "of a video that is not here"}',
    }
    (row,) = read_manifest(pack(tmp_path / "a.tar", members))
    del row["key"], row["path"]
    assert row == {"title": "own", "info_title": "uploaded", "views": 3, "en": "Hello."}
    assert "'a_1.250.json' give no columns" in caplog.text


@pytest.mark.parametrize("loose", ["teaser.mp4", "0.mp4"])
def test_a_video_beside_a_lists_archives_hides_none_of_them(loose, tmp_path):
    pack(tmp_path / "a.tar", {f"{at}.mp4": b"%d" % at for at in (1, 2)})
    pack(tmp_path / "b.zip", {"3.mp4": b"3"})
    (tmp_path / loose).write_bytes(b"0")
    (tmp_path / "m.txt").write_text(f"{loose}\n1.mp4\n2.mp4\n3.mp4\n")
    assert contents(read_manifest(tmp_path / "m.txt")) == [b"0", b"1", b"2", b"3"]


@pytest.mark.parametrize("output", [".", "my_pack"])
def test_a_packed_copy_does_not_stand_in_for_a_missing_video(output, tmp_path):
    (tmp_path / output).mkdir(exist_ok=True)
    (tmp_path / output / "_job.json").write_text("{}")
    pack(tmp_path / output / "shard-00000.tar", {"1.mp4": b"packed"})
    (tmp_path / "0.mp4").write_bytes(b"0")
    (tmp_path / "m.txt").write_text("0.mp4\n1.mp4\n")
    paths = [row["path"] for row in read_manifest(tmp_path / "m.txt")]
    assert paths == [str(tmp_path / "0.mp4"), str(tmp_path / "1.mp4")]


@pytest.mark.parametrize(
    ("listed", "cause"),
    [
        (f"path,link,start,end\na.mp4,{UPLOAD},30,40\n", "times in the upload"),
        ("path,youtube_id,start,end\na.mp4,aaaaaaaaaaa,30,40\n", "times in the upload"),
        ("path,start,end\na_000030_000040.mp4,30,40\n", "times in the upload"),
        ("path,start,end,frame_rate\na.mp4,30,40,29.97\n", "frames or seconds"),
    ],
)
def test_times_with_two_readings_are_refused_until_the_user_chooses(listed, cause, read):
    with pytest.raises(ConfigError, match=f"{cause}.*read.columns"):
        read(listed)
    (cut,) = read(listed, columns={"start": "start", "end": "end"})
    assert (cut["start"], cut["end"]) == (30, 40)
    (whole,) = read(listed, columns={"start": None, "end": None})
    assert "start" not in whole


@pytest.mark.parametrize(
    "listed",
    [
        f"path,link,start,end\na.mp4,{UPLOAD},30,40\na.mp4,{UPLOAD},50,60\n",
        "path,start,end,fps\na.mp4,30,40.0,25\n",
        "path,start_seconds,end_seconds,fps\na.mp4,30,40,25\n",
    ],
)
def test_times_with_one_reading_are_used(listed, read):
    assert read(listed)[0].items() >= {"start": 30, "end": 40}.items()


@pytest.mark.parametrize("cells", ["n/a,4", "NaN,4", "2,None", "null,4"])
def test_an_unknown_edge_is_not_the_files_edge(cells, read):
    with pytest.raises(ConfigError, match=r"line 3: .* leaves half of the span unknown"):
        read(f"path,start,end\na.mp4,1,2\nb.mp4,{cells}\n")


@pytest.mark.parametrize(
    "classes",
    [
        "1 cat\n2 big dog\n",
        "2\tbig dog\n1\tcat\n",
        "id,name\n1,cat\n,\n2,big dog\n",
        "name;id\r\ncat;1\r\nbig dog;2\r\n",
        'index,mid,display_name\n1,/m/c,"cat"\n2,/m/d,"big dog"\n',
        "cat 1\nbig dog 2\n",
        "1: cat\n2: big dog\n",
        json.dumps({"big dog": 2, "cat": 1}),
        json.dumps({"1": "cat", "2": "big dog"}),
    ],
)
@pytest.mark.parametrize("labels", [("2", "1"), ("big dog", "cat")])
def test_a_class_file_with_its_own_numbers(classes, labels, read, tmp_path):
    (tmp_path / "classes").write_text(classes)
    listed = "path,label\na.mp4,{}\nb.mp4,{}\n".format(*labels)
    rows = read(listed, classes=str(tmp_path / "classes"))
    assert [(row["label"], row["label_name"]) for row in rows] == [(1, "big dog"), (0, "cat")]


@pytest.mark.parametrize("header", ["name", "Class Name", "labels", "# the classes"])
def test_a_header_above_plain_names_is_refused(header, read, tmp_path):
    (tmp_path / "classes").write_text(f"{header}\ncat\ndog\n")
    with pytest.raises(ConfigError, match="looks like a header"):
        read("path,label\na.mp4,0\nb.mp4,1\n", classes=str(tmp_path / "classes"))


@pytest.mark.parametrize(
    "classes",
    [
        "Our classes,\n,\nid,name\n1,cat\n2,dog\n",
        "sep=;\nname;id\ncat;1\ndog;2\n",
        "id,name\n1.0,cat\n2.0,dog\n",
        "1 cat\n1 kitten\n2 dog\n",
    ],
)
def test_a_numbered_class_file_that_is_no_clean_table_is_refused(classes, read, tmp_path):
    (tmp_path / "classes").write_text(classes)
    with pytest.raises(ConfigError, match="carry a number"):
        read("path,label\na.mp4,1\nb.mp4,2\n", classes=str(tmp_path / "classes"))


def test_names_that_begin_with_numbers_stay_whole(read, tmp_path):
    (tmp_path / "classes").write_text("3 pointer\n2 pointers\n")
    (row,) = read("path,label\na.mp4,3 pointer\n", classes=str(tmp_path / "classes"))
    assert (row["label"], row["label_name"]) == (0, "3 pointer")


@pytest.mark.parametrize("name", ["m.csv", "m.json", "m.parquet"])
def test_a_list_that_is_a_git_lfs_pointer(name, read):
    with pytest.raises(ConfigError, match="Git LFS pointer"):
        read(LFS_POINTER, name)


@pytest.mark.parametrize("has_statistics", [True, False])
@pytest.mark.parametrize("first", [{"bytes": b"a", "path": "a.mp4"}, {"path": "a.mp4"}])
def test_a_parquet_row_without_bytes_falls_back_to_its_path(first, has_statistics, tmp_path):
    (tmp_path / "a.mp4").write_bytes(b"a")
    (tmp_path / "b.mp4").write_bytes(b"b")
    archive = pack(tmp_path / "more.zip", {"v/c.mp4": b"c"})
    videos = [first, {"path": "b.mp4"}, {"path": f"zip://v/c.mp4::{archive}"}]
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    table = pa.table({"video": pa.array(videos, kind)})
    pq.write_table(table, tmp_path / "m.parquet", write_statistics=has_statistics)
    assert contents(read_manifest(tmp_path / "m.parquet")) == [b"a", b"b", b"c"]
    assert contents(read_manifest(table, tmp_path)) == [b"a", b"b", b"c"]
