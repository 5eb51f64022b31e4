"""Labels as class numbers."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypipe import ClipDataset, ConfigError, list_classes, read_manifest
from raypipe.config import ManifestOptions

CLASSES = ["dog", "cat, meowing", "bird"]


def labels(manifest, classes=CLASSES, column="label"):
    return [
        row[column] for row in read_manifest(manifest, options=ManifestOptions(classes=classes))
    ]


@pytest.mark.parametrize(("given", "classes"), [(["bird", "dog"], CLASSES), ([7, 30], [30, 2, 7])])
def test_every_format_gives_the_same_numbers(tmp_path, given, classes):
    rows = [{"path": f"{at}.mp4", "label": label} for at, label in enumerate(given)]
    as_text = [row | {"label": str(row["label"])} for row in rows]
    (tmp_path / "a.csv").write_text(
        "path,label\n" + "".join(f"{r['path']},{r['label']}\n" for r in rows)
    )
    (tmp_path / "a.txt").write_text("".join(f"{row['path']} {row['label']}\n" for row in rows))
    (tmp_path / "a.json").write_text(json.dumps(as_text))
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    for manifest in [*tmp_path.iterdir(), rows, as_text]:
        assert labels(manifest, classes) == [2, 0], manifest
    dataset = ClipDataset(rows, options=ManifestOptions(classes=classes))
    assert [dataset.row(at)["label"] for at in range(2)] == [2, 0]


@pytest.mark.parametrize(
    "data",
    [
        "\n".join(CLASSES).encode(),
        ("\r\n".join(CLASSES) + " \r\n\r\n").encode("utf-8-sig"),
        "\n".join(CLASSES).encode("utf-16"),
        json.dumps(CLASSES, indent=1).encode(),
    ],
)
def test_a_file_of_classes_as_people_save_it(tmp_path, data):
    (path := tmp_path / "classes.txt").write_bytes(data)
    assert labels([{"path": "a.mp4", "label": each} for each in CLASSES], path) == [0, 1, 2]


def test_numbers_stay_and_get_their_names():
    assert labels([{"path": "a.mp4", "label": 2}], column="label_name") == ["bird"]


def test_several_labels_give_lists():
    rows = [{"path": "a.mp4", "label": each} for each in ("bird,dog", "cat, meowing", ["dog"])]
    assert labels(rows) == [[2, 0], [1], [0]]


@pytest.mark.parametrize(
    ("label", "classes", "message"),
    [
        ("Dog", CLASSES, "row a: the label 'Dog' is not in read.classes; did you mean 'dog'"),
        (3, CLASSES, "the label '3' is not"),
        (0, [1, 2], "the label '0' is not"),
        (None, CLASSES, "row a has no label"),
        ("dog", ["dog", "dog"], "entry 2 repeats 'dog'"),
        ("dog", ["dog", "", "cat"], "entry 2 is empty"),
        ("dog", "absent.txt", "absent.txt: no such file"),
    ],
)
def test_what_does_not_fit_is_refused(label, classes, message):
    with pytest.raises(ConfigError, match=message):
        labels([{"key": "a", "path": "a.mp4", "label": label}], classes)


def test_options_may_be_a_dict_and_classes_may_be_folders_of_audio(tmp_path):
    for name in ("dog/1.wav", "cat/2.wav"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    options = {"label_from_folder": True}
    assert list_classes(tmp_path, options=options, audio_files=True) == ["cat", "dog"]
    rows = read_manifest(tmp_path, options=options | {"classes": ["dog", "cat"]}, audio_files=True)
    assert [row["label"] for row in rows] == [1, 0]
    with pytest.raises(ConfigError, match="did you mean 'classes'"):
        ClipDataset(tmp_path, options={"clases": ["dog"]})


def test_list_classes_sorts_numbers_as_numbers():
    for given, expected in [([10, "9", 10], ["9", "10"]), (["b,aa", "c, d"], ["aa", "b", "c, d"])]:
        assert list_classes([{"path": "a.mp4", "label": each} for each in given]) == expected
