"""Columns that name a row's separate sound, or the videos of its views."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypipe import ManifestOptions, read_manifest
from raypipe.manifest import ManifestReader
from tests.support.archives import contents, pack


def bytes_of(rows, column):
    return contents([{"path": row[column]} for row in rows])


@pytest.mark.parametrize("video", ["video_path", "clip", "url"])
def test_a_separate_audio_file_gets_a_full_path(video, read, tmp_path):
    assert read(f"{video},Audio Path\na.mp4,sound/a.wav\nb.mp4,\n") == [
        {"path": "a.mp4", "audio_path": f"{tmp_path}/sound/a.wav"},
        {"path": "b.mp4"},
    ]


def test_the_role_can_be_given_or_taken_away(read, tmp_path):
    text = "path,audio_path,wav\na.mp4,x.wav,y.wav\n"
    assert read(text, columns={"audio_path": "wav"}) == [
        {"path": "a.mp4", "manifest_audio_path": "x.wav", "audio_path": f"{tmp_path}/y.wav"}
    ]
    assert "audio_path" not in read(text, columns={"audio_path": None})[0]
    assert read("audio_path,label\nx.wav,dog\n") == [{"path": "x.wav", "label": "dog"}]


def test_each_column_may_be_loose_or_in_archives(tmp_path):
    (tmp_path / "a.mp4").write_bytes(b"front")
    pack(tmp_path / "rest.tar", {"x/a.wav": b"sound", "x/b.mp4": b"wrist"})
    (tmp_path / "m.csv").write_text("front,wrist,audio_path\na.mp4,b.mp4,a.wav\n")
    reader = ManifestReader(tmp_path, ManifestOptions(), file_columns=["wrist"])
    for given in (tmp_path / "m.csv", [{"path": "a.mp4", "wrist": "b.mp4", "audio_path": "a.wav"}]):
        rows = reader.read(given).rows()
        found = [bytes_of(rows, name) for name in ("path", "wrist", "audio_path")]
        assert found == [[b"front"], [b"wrist"], [b"sound"]]


def test_a_binary_column_may_hold_the_sound(tmp_path):
    table = pa.table({"mp4": [b"v1", b"v2"], "audio": [{"bytes": b"a1"}, {"bytes": b"a2"}]})
    pq.write_table(table, tmp_path / "m.parquet")
    for given in (table, tmp_path / "m.parquet"):
        rows = read_manifest(given, options={"columns": {"audio_path": "audio"}})
        assert contents(rows) + bytes_of(rows, "audio_path") == [b"v1", b"v2", b"a1", b"a2"]
