"""What web servers really do: ask for pauses, send short ranges, and hold oddly named files."""

import gzip
import os
import shutil
import time
from types import SimpleNamespace

import pytest

from raypipe import ClipLoader, ClipSpec, StorageError, __version__, read_manifest
from raypipe.storage import locations, ranges, remote, retry
from raypipe.storage.random_access import RandomAccessFile
from tests.support.archives import contents, pack
from tests.support.jobs import write_manifest
from tests.support.servers import http_server

NOON = "Sat, 03 Jan 2026 12:00:00 GMT"


@pytest.fixture
def pauses(monkeypatch):
    """The seconds of each pause between attempts, which then takes no time."""
    monkeypatch.setattr(retry, "_sleep", (asked := []).append)
    return asked


@pytest.mark.parametrize(
    ("status", "headers", "least", "most"),
    [
        (429, {"Retry-After": "7"}, 7, 7),
        (503, {"Retry-After": "Sat, 03 Jan 2026 12:00:30 GMT", "Date": NOON}, 30, 30),
        (503, {"Retry-After": NOON}, 0.05, 0.1),
        (503, {"Retry-After": "soon"}, 0.05, 0.1),
    ],
)
def test_retry_after_sets_the_pause(status, headers, least, most, awkward, pauses):
    with http_server(awkward) as server:
        respond = server.respond
        server.respond = lambda *request: respond(*request) if pauses else (status, headers, b"")
        assert remote.open_remote(f"{server.url}/plain.mp4").read(8)[4:] == b"ftyp"
    (seconds,) = pauses
    assert least <= seconds <= most


def test_a_pause_longer_than_the_retries_ends_them(awkward, pauses):
    with http_server(awkward) as server:
        server.refusals["plain"] = 429, {"Retry-After": "3600"}, b""
        with pytest.raises(StorageError, match="asks for a pause of 3600 s"):
            remote.open_remote(f"{server.url}/plain.mp4")
    assert (len(server.requests), pauses) == (1, [])


@pytest.mark.parametrize(
    ("status", "quota", "pause_seconds"),
    [
        (429, '"a";r=9;t=5, "b"; r=0; t=200', 201),
        (429, '"a";r=9;t=200', 0),
        (503, '"a";r=0;t=200', 0),
    ],
)
def test_only_a_used_up_quota_sets_the_pause(status, quota, pause_seconds, awkward, pauses):
    with http_server(awkward) as server:
        refusal = status, {"RateLimit": quota}, b""
        respond = server.respond
        server.respond = lambda *request: respond(*request) if pauses else refusal
        assert remote.open_remote(f"{server.url}/plain.mp4").read(8)[4:] == b"ftyp"
    assert [round(each) for each in pauses] == [pause_seconds]


def test_raypipe_gives_its_own_name(awkward):
    with http_server(awkward) as server:

        def refuse_others(method, path, headers, body, respond=server.respond):
            is_named = headers["User-Agent"] == f"raypipe/{__version__}"
            return respond(method, path, headers, body) if is_named else (403, {}, b"")

        server.respond = refuse_others
        assert remote.open_remote(f"{server.url}/plain.mp4").read(8)[4:] == b"ftyp"


@pytest.mark.parametrize("is_packed_for_the_trip", [False, True])
def test_ranges_that_are_labelled_as_gzip(is_packed_for_the_trip, tmp_path):
    files = {f"{at}.mp4": b"clip" + os.urandom(90_000) for at in range(3)}
    pack(tmp_path / "a.tar.gz", files)
    with http_server(tmp_path) as server:

        def label(*request, respond=server.respond):
            status, headers, body = respond(*request)
            body = gzip.compress(body) if is_packed_for_the_trip else body
            return status, headers | {"Content-Encoding": "gzip"}, body

        server.respond = label
        assert contents(read_manifest(f"{server.url}/a.tar.gz")) == list(files.values())


def test_a_long_pause_is_not_taken_for_a_stall(monkeypatch):
    slept, beats = [], []
    clock = SimpleNamespace(monotonic=lambda: sum(slept), sleep=slept.append)
    monkeypatch.setattr(retry, "time", clock)
    monkeypatch.setattr(retry.heartbeat, "beat", lambda: beats.append(time.time()))
    retry._sleep(400)
    assert (sum(slept), len(beats)) == (400, 400)


@pytest.mark.parametrize("whole_file_bytes", [8000, 1 << 25])
def test_ranges_shorter_than_asked_are_continued(whole_file_bytes, awkward, monkeypatch):
    monkeypatch.setattr(remote, "WHOLE_FILE_BYTES", whole_file_bytes)
    monkeypatch.setattr(ranges, "BLOCK_BYTES", 50_000)
    data = (awkward / "mpeg4.avi").read_bytes()
    with http_server(awkward, max_range_bytes=7001) as server:
        assert remote.open_remote(f"{server.url}/mpeg4.avi").read() == data
        assert RandomAccessFile(f"{server.url}/mpeg4.avi").read_at(5, 30_000) == data[5:30_005]


def test_short_ranges_of_a_file_of_unknown_size_are_continued(awkward):
    with http_server(awkward, max_range_bytes=7001) as server:

        def hide_size(*request, respond=server.respond):
            status, headers, body = respond(*request)
            return status, {k: v.partition("/")[0] + "/*" for k, v in headers.items()}, body

        server.respond = hide_size
        file = remote.open_remote(f"{server.url}/mpeg4.avi")
    assert file.read() == (awkward / "mpeg4.avi").read_bytes()


def test_short_ranges_of_two_versions_are_not_joined(tmp_path, pauses):
    (file := tmp_path / "a").write_bytes(b"old" * 10)
    with http_server(tmp_path, max_range_bytes=12) as server:

        def replace_after_answering(*request, respond=server.respond):
            status, headers, body = respond(*request)
            file.write_bytes(b"new" * 10)
            return status, headers | {"ETag": body[:3].decode()}, body

        server.respond = replace_after_answering
        assert remote.open_remote(f"{server.url}/a").read() == b"new" * 10


def test_names_under_a_web_root_give_what_they_give_in_a_folder(awkward, tmp_path):
    names = ["take #2.mp4", "what?.mp4", "why? #1?.mp4", "#tag/a.mp4"]
    (tmp_path / "#tag").mkdir()
    for name in names:
        shutil.copy(awkward / "plain.mp4", tmp_path / name)
    manifest = write_manifest(tmp_path / "m.jsonl", [{"path": name} for name in names])
    with http_server(tmp_path) as server:
        rows = read_manifest(manifest, server.url)
        samples = list(ClipLoader(ClipSpec(frames=1), "cpu", arrays="numpy").map(rows))
    assert rows[0]["path"] == f"{server.url}/take %232.mp4"
    assert [each["key"] for each in samples] == [row["key"] for row in read_manifest(manifest)]


@pytest.mark.parametrize(
    ("root", "name", "url"),
    [
        ("http://h", "get?id=3", "http://h/get?id=3"),
        ("http://h", "get?file=a//b.mp4", "http://h/get?file=a//b.mp4"),
        ("http://h", "a.mp4?123", "http://h/a.mp4?123"),
        ("http://h", "a.mp4#t=1.25", "http://h/a.mp4#t=1.25"),
        ("http://h", "a#b.mp4?sig=1", "http://h/a%23b.mp4?sig=1"),
        ("http://h?sig=1", "get?id=3", "http://h/get?id=3&sig=1"),
        ("http://h?sig=1", "a?.mp4", "http://h/a%3F.mp4?sig=1"),
        ("http://h", "a#.tar::b#.mp4", "http://h/a%23.tar::b#.mp4"),
        ("s3://b", "a#?.mp4", "s3://b/a#?.mp4"),
    ],
)
def test_a_query_stays_a_query(root, name, url):
    assert locations.join_all(root, [name]) == [url]
