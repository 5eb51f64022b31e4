"""`read.where` keeps the rows with given values, under the keys that they have anyway."""

import pandas as pd
import pytest

from raypipe import ConfigError, read_manifest

LISTED = (
    "path,label,Split,fold,checked\n"
    'a.mp4,"cat,dog",train,1,True\n'
    "b.mp4,dog,val,2,false\n"
    'c.mp4,"door, closing",test,2,TRUE\n'
)


@pytest.mark.parametrize(
    ("where", "kept"),
    [
        ({"split": "train"}, "a"),
        ({"split": ["train", "test"]}, "ac"),
        ("split=train,val", "ab"),
        (["split=val", "split=test", "checked=true"], "c"),
        ({"fold": 2}, "bc"),
        ({"checked": True}, "ac"),
        ({"label": "dog"}, "ab"),
        ("label=door, closing", "c"),
        ({"key": "b"}, "b"),
    ],
)
def test_rows_are_kept_as_they_are(where, kept, read):
    everything = read(LISTED, keys=True)
    assert read(LISTED, keys=True, where=where) == [r for r in everything if r["key"] in kept]


@pytest.mark.parametrize(
    ("where", "message"),
    [
        (
            {"split": ["train", "validation"]},
            "no row has split = 'validation'; it holds train, val",
        ),
        ({"spilt": "train"}, "no column 'spilt'; did you mean 'split'"),
        ({"split": "train", "fold": 2}, "no row meets all"),
        ("split", "should be like split=train"),
        ("split!=train", "should be like split=train"),
        ({"split": []}, "a value or a list of values"),
    ],
)
def test_a_condition_that_would_lose_rows_unnoticed_is_refused(where, message, read):
    with pytest.raises(ConfigError, match=message):
        read(LISTED, where=where)


def test_only_the_kept_rows_need_to_have_been_downloaded(read):
    listed = "".join(f"{at:011},30,dog,train\n" for at in range(400)) + "bbbbbbbbbbb,5,cat,test\n"
    listed = listed.replace("00000000201,30,dog,train", "aaaaaaaaaaa,7,cat,test")
    files = ["test/aaaaaaaaaaa_7.mp4"]
    rows = read(listed, "vggsound.csv", files, where="split=test")
    assert [row["path"] for row in rows] == [*files, "test/bbbbbbbbbbb_5.mp4"]


@pytest.mark.parametrize("kind", [list, pd.DataFrame])
def test_rows_in_python(kind):
    rows = [{"path": "a.mp4", "fold": 1}, {"path": "b.mp4", "fold": 2}, {"path": "c.mp4"}]
    assert [row["key"] for row in read_manifest(kind(rows), options={"where": "fold=2"})] == ["b"]


def test_a_folder_of_classes(tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.mp4").touch()
    rows = read_manifest(tmp_path, options={"label_from_folder": True, "where": {"label": "dog"}})
    assert [row["key"] for row in rows] == ["dog_1"]
