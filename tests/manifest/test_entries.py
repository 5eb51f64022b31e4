"""Entries of a user's own, and named datasets whose lists are not as they were published."""

import io
import json
import tarfile

import pytest

from raypipe import ConfigError, read_manifest
from raypipe.config import ManifestOptions

ID = "abcdefghijk"
LINK = f"https://youtu.be/{ID}"


def _spans(rows):
    return [(row.get("start"), row.get("end")) for row in rows]


@pytest.mark.parametrize("dataset", ["kinetics", "vggsound", "audioset"])
def test_cut_datasets_never_seek(dataset, read):
    rows = read("path,start,end\na.mp4,3,13\n", files=["a.mp4"], dataset=dataset)
    assert _spans(rows) == [(None, None)]


def test_cut_files_ignore_a_list_of_spans(read):
    rows = read('path,spans\na.mp4,"[[1, 2], [3, 4]]"\n', dataset={"already_cut": True})
    assert _spans(rows) == [(None, None)]


@pytest.mark.parametrize("dataset", ["videofolder", {"columns": {"caption": "note"}}])
@pytest.mark.parametrize(("column", "cell"), [("url", LINK), ("fps", "30")])
def test_an_entry_that_leaves_times_open_does_not_settle_them(dataset, column, cell, read):
    text = f"file_name,note,{column},start,end\na.mp4,x,{cell},3,8\n"
    with pytest.raises(ConfigError, match=r"read\.columns: \{start: start, end: end\}"):
        read(text, dataset=dataset)
    assert _spans(read(text, dataset=dataset, columns={"start": "start", "end": "end"})) == [(3, 8)]


def test_a_flat_copy_keeps_its_times(read):
    text = "video_id,label,subset,start,end\na,run,training,1,2\n"
    assert _spans(read(text, files=["v_a.mp4"], dataset="activitynet")) == [(1, 2)]


@pytest.mark.parametrize("dataset", [None, "kinetics"])
def test_one_file_is_not_the_clip_of_two_starts(dataset, read):
    text = f"label,youtube_id,time_start,time_end\nrun,{ID},3,13\nsit,{ID},20,30\n"
    given = {"files": [f"{ID}.mp4"], "dataset": dataset}
    with pytest.raises(ConfigError, match=r"\{start: time_start, end: time_end\}"):
        read(text, **given)
    rows = read(text, columns={"start": "time_start", "end": "time_end"}, **given)
    assert _spans(rows) == [(3, 13), (20, 30)]
    assert _spans(read(text, columns={"start": None}, **given)) == [(None, None)] * 2


def test_an_entry_applies_once_to_a_list_with_keys_and_full_paths(tmp_path):
    listed = [{"key": "k", "path": "/videos/a.mp4", "what": 1, "at": [1, 2]}]
    (tmp_path / "m.json").write_text(json.dumps(listed))
    columns = {"label": "what", "start": "at.0", "end": "at.1"}
    options = ManifestOptions(dataset={"columns": columns, "values": {"label": {1: "goal"}}})
    rows = read_manifest(tmp_path / "m.json", options=options)
    assert rows == [{"key": "k", "path": "/videos/a.mp4", "label": "goal", "start": 1, "end": 2}]
    assert read_manifest(rows, options=options) == rows


def test_a_video_without_annotations_needs_no_code(read):
    entry = {
        "rows": "{name}/events/*",
        "files": "{name}.mp4",
        "columns": {"label": "what"},
        "values": {"label": {1: "goal"}},
    }
    text = json.dumps({"a": {"events": [{"what": 1}]}, "b": {"events": []}})
    assert [row.get("label") for row in read(text, "m.json", dataset=entry)] == ["goal", None]


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ({"files": "{name.mp4"}, "not a valid pattern"),
        ({"folders": "{split"}, "not a valid pattern"),
        ({"files": "video.mp4"}, "names no column"),
        ({"values": {"split": {1: "train"}}}, "values has split"),
    ],
)
def test_a_faulty_entry_is_refused(entry, cause):
    with pytest.raises(ConfigError, match=cause):
        ManifestOptions(dataset=entry)


def _videofolder(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("file_name\n1.mp4\n")
    rows = read_manifest(folder, options=ManifestOptions(dataset="videofolder"))
    return [(row["split"], row.get("label")) for row in rows]


def test_nested_folders_of_splits_are_no_classes(tmp_path):
    rows = _videofolder(tmp_path, ["data/train/1.mp4", "data/test/1.mp4"])
    assert rows == [("test", None), ("train", None)]


def test_a_split_without_metadata_is_warned_of(tmp_path, caplog):
    rows = _videofolder(tmp_path, ["train/metadata.csv", "train/1.mp4", "test/1.mp4"])
    assert rows == [("train", None)]
    assert "test/1.mp4" in caplog.text


@pytest.mark.parametrize("field", [{"taxonomy": ["animal"]}, {"database": {"version": 1}}])
def test_a_column_named_as_in_activitynet_is_just_a_column(field, read):
    rows = [{"path": "a.mp4", **field}, {"path": "b.mp4", **field}]
    assert read("\n".join(map(json.dumps, rows)), "m.jsonl") == rows


@pytest.mark.parametrize("column", ["split", "label"])
def test_where_keeps_a_row_whose_sidecar_is_damaged(column, tmp_path):
    sidecars = {"a": json.dumps({column: "x"}), "b": '{"', "c": json.dumps({column: "y"})}
    with tarfile.open(tmp_path / "v.tar", "w") as archive:
        for stem, text in sidecars.items():
            for extension in ("mp4", "json"):
                member = tarfile.TarInfo(f"{stem}.{extension}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
    options = ManifestOptions(where={column: "x"}, index_dir=str(tmp_path / "index"))
    assert [row["key"] for row in read_manifest(tmp_path / "v.tar", options=options)] == ["a", "b"]


def test_where_says_that_other_conditions_left_a_value_out(read):
    with pytest.raises(ConfigError, match="the other conditions"):
        read("path,label,split\na.mp4,x,train\nb.mp4,y,val\n", where=["label=x", "split=val"])


def test_labels_from_0_are_told_of_a_class_file_from_1(read, tmp_path):
    (tmp_path / "classes.txt").write_text("1 cat\n2 dog\n")
    with pytest.raises(ConfigError, match="numbers its classes from 1 to 2"):
        read("a.mp4 0\nb.mp4 1\n", "m.txt", classes=str(tmp_path / "classes.txt"))
