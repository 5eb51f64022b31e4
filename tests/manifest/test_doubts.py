"""Where a manifest could mean two things, it is refused or warned of, and no row vanishes."""

import re

import pytest

from raypipe import ConfigError, read_manifest
from raypipe.config import ManifestOptions
from raypipe.config.yaml_file import parse_yaml

SPAN = [{"path": "a.mp4", "start": 10.0, "end": 12.0}]


@pytest.mark.parametrize(
    "names", ["start,stop", "begin,end", "Begin,Stop", "start_time,stop_time", "start,finish"]
)
def test_plain_pairs_are_complete(names, read, caplog):
    assert read(f"path,{names}\na.mp4,10,12\n") == SPAN
    assert not caplog.messages


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        ("start_s,end_s", "10,12"),
        ("tstart,tend", "10,12"),
        ("inpoint,outpoint", "10,12"),
        ("onset,offset", "10,12"),
        ("from,to", "0:10,0:12"),
        ("start_ms,end_ms", "10000,12000"),
        ("startMs,durationMs", "10000,2000"),
        ("start,duration", "10,2"),
        ("offset,length", "10,2"),
        ("segment start,segment end", "10,12"),
    ],
)
def test_other_times_get_one_warning_whose_setting_works(names, cells, read, caplog):
    text = f"path,{names}\na.mp4,{cells}\n"
    assert "end" not in read(text)[0]
    (warning,) = caplog.messages
    columns = parse_yaml(re.search(r"read\.columns: (\{.*\})", warning)[1], "the warning")
    assert read(text, columns=columns) == SPAN
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(("edge", "other"), [("start", "end"), ("end", "start")])
def test_half_a_span_is_warned_of_until_it_is_confirmed(edge, other, read, caplog):
    text, rows = f"path,{edge}\na.mp4,10\n", [{"path": "a.mp4", edge: 10.0}]
    assert read(text) == read(text, columns={edge: edge, other: None}) == rows
    (warning,) = caplog.messages
    assert f"read.columns: {{{edge}: {edge}, {other}: null}}" in warning


def test_vggsounds_rows_given_back_as_a_table_raise_no_alarm(tmp_path, caplog):
    (tmp_path / "abcdefghijk_000030.mp4").touch()
    (tmp_path / "vggsound.csv").write_text("abcdefghijk,30,dog barking,train\n")
    rows = read_manifest(tmp_path / "vggsound.csv")
    assert read_manifest(pytest.importorskip("pandas").DataFrame(rows)) == rows
    assert rows[0].keys() == {"key", "path", "label", "youtube_id", "start_seconds", "split"}
    assert not caplog.messages


def test_columns_that_are_no_span_raise_no_alarm(read, caplog):
    read("path,duration,from,bus_stop\na.mp4,10,Paris,yes\n")
    assert not caplog.messages


@pytest.mark.parametrize(("name", "cell"), [("segment", '"[10, 12]"'), ("time", "00:10-00:12")])
def test_a_span_in_one_cell_is_warned_of(name, cell, read, caplog):
    read(f"path,{name}\na.mp4,{cell}\n")
    assert f"the times in {name!r} are not used" in caplog.text


def test_a_header_with_no_known_name_may_be_a_row(read, caplog):
    read("a,cat\nb.mp4,dog\n")
    assert "as its header: 'a,cat'" in caplog.text


def test_one_edge_takes_one_column():
    with pytest.raises(ValueError, match="only one of end and duration"):
        ManifestOptions(columns={"end": "a", "duration": "b"})


def test_a_list_that_begins_with_a_fraction_is_refused(read):
    with pytest.raises(ConfigError, match=r"line 1.*read\.names: \[path, start, end\]"):
        read("a.mp4 10.0 12.0\n")
    assert read("a.mp4 10.0 12.0\n", names=["path", "start", "end"]) == SPAN


@pytest.mark.parametrize("rest", ["10 12 3", "0:10 0:12", "dog 10 12", "10 12 dog", "10 12.5"])
def test_a_list_that_could_hold_a_span_elsewhere_is_warned_of(rest, read, caplog):
    read(f"a.mp4 {rest}\n")
    assert "read.layout" in caplog.messages[0]


@pytest.mark.parametrize("ids", ["video_id", "youtube_id"])
@pytest.mark.parametrize("paths", ["clip", "location", "video"])
def test_real_paths_win_over_ids(ids, paths, read):
    rows = read(f"{ids},{paths}\nabcdefghijk,real/a.mp4\n", files=["abcdefghijk.mp4", "real/a.mp4"])
    assert rows == [{"path": "real/a.mp4", ids: "abcdefghijk"}]


@pytest.mark.parametrize("first", ["#1 hit.mp4", "#tag.mp4", "a.dv", "a.xyz", "A.MOD"])
@pytest.mark.parametrize("rest", ["", " 3", ",cat", "\tcat"])
def test_the_first_row_does_not_vanish(first, rest, read):
    assert [row["path"] for row in read(f"{first}{rest}\nb.mp4{rest}\n")] == [first, "b.mp4"]


def test_rows_that_are_commented_out_are_counted(read, caplog):
    assert read("# a.mp4\nb.mp4\n") == [{"path": "b.mp4"}]
    assert "as comments: 1 in all" in caplog.text


@pytest.mark.parametrize("pattern", ["", "**/*"])
def test_a_folder_says_what_it_skipped_and_survives_looping_links(pattern, tmp_path, caplog):
    videos = ["a.264", "b.m2t", "c.dv", "d.MOD"]
    for name in [*videos, "e.xyz", "f.xyz", "._a.mp4"]:
        (tmp_path / name).touch()
    (tmp_path / "itself").symlink_to("itself")
    (tmp_path / "parent").symlink_to(".")
    assert [row["path"] for row in read_manifest(tmp_path / pattern)] == [
        str(tmp_path / name) for name in videos
    ]
    (warning,) = caplog.messages
    assert "skipped 4 of 8 files" in warning
    assert "2 like 'e.xyz'" in warning
