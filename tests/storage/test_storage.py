"""Videos, manifests and folders over HTTP and S3, against servers that fail now and then."""

import itertools
import json
import os
import time

import pytest

from raypipe import (
    ClipLoader,
    ClipSpec,
    ConfigError,
    DecodeError,
    StorageError,
    VideoReader,
    read_manifest,
)
from raypipe.clips import loader as loader_module
from raypipe.job import lock
from raypipe.storage import ranges, remote
from raypipe.storage.folder import open_folder
from tests.support.jobs import wait_for
from tests.support.media import numbers_in
from tests.support.servers import http_server

NAMES = ["b_frames.mp4", "empty.mp4", "truncated.mp4"]


@pytest.fixture(params=["http", "http without ranges", "s3"])
def server(request, awkward):
    """Serves some of the awkward files below `server.root`."""
    if request.param == "s3":
        s3 = request.getfixturevalue("s3")
        for name in NAMES:
            s3.bucket.upload_file(awkward / name, name)
        yield s3
    else:
        with http_server(awkward, ranges=request.param == "http") as http:
            http.root = http.url
            yield http


@pytest.mark.parametrize("is_large", [False, True])
def test_remote_videos_despite_faults(server, is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(remote, "WHOLE_FILE_BYTES", 8000)
        monkeypatch.setattr(ranges, "BLOCK_BYTES", 8000)
    faults = itertools.cycle(["500", None, "no answer", None, "half an answer", None, None])
    monkeypatch.setattr(server, "draw_fault", faults.__next__)
    for _ in range(3):
        reader = VideoReader(f"{server.root}/b_frames.mp4", "cpu")
        assert numbers_in(reader.get_batch([89, 2])) == [89, 2]
    outcomes = ClipLoader(decoder="cpu").map(
        f"{server.root}/{name}" for name in [*NAMES[1:], "no.mp4"]
    )
    assert [error.kind for error in outcomes] == ["empty", "truncated", "missing"]


def test_large_files_are_read_by_ranges(awkward, monkeypatch):
    monkeypatch.setattr(remote, "WHOLE_FILE_BYTES", 8000)
    monkeypatch.setattr(ranges, "BLOCK_BYTES", 1000)
    with http_server(awkward) as server, remote.open_remote(f"{server.url}/mpeg4.avi") as file:
        file.seek(100_000)
        assert file.read(10) == (awkward / "mpeg4.avi").read_bytes()[100_000:100_010]
    assert [asked for _, _, asked in server.requests][1:] == ["bytes=100000-100999"]


def test_an_outage_is_not_a_bad_video(server, monkeypatch):
    monkeypatch.setenv("RAYPIPE_RETRY_SECONDS", "0.2")
    monkeypatch.setattr(server, "draw_fault", lambda: "500")
    with pytest.raises(StorageError, match=r"b_frames\.mp4"):
        list(ClipLoader(decoder="cpu").map([f"{server.root}/b_frames.mp4"]))


def test_an_outage_in_mid_file_is_not_truncation(awkward, monkeypatch):
    monkeypatch.setenv("RAYPIPE_RETRY_SECONDS", "0.2")
    monkeypatch.setattr(remote, "WHOLE_FILE_BYTES", 8000)
    monkeypatch.setattr(ranges, "BLOCK_BYTES", 8000)
    for good_requests in (2, 8, 14, 20):
        with http_server(awkward) as server:
            server.draw_fault = lambda s=server, n=good_requests: (
                "500" * (len(s.requests) >= n) or None
            )
            with pytest.raises(StorageError):
                VideoReader(f"{server.url}/mpeg4.avi", "cpu", keep_truncated=True)


@pytest.mark.parametrize(
    ("status", "kind"), [(404, "missing"), (410, "missing"), (403, "unreadable")]
)
def test_http_refusals_are_about_the_one_file(status, kind, tmp_path):
    with http_server(tmp_path) as server, pytest.raises(DecodeError) as caught:
        VideoReader(f"{server.url}/{status}", "cpu")
    assert (caught.value.kind, len(server.requests)) == (kind, 1)


def test_next_clip_is_fetched_while_this_one_decodes(awkward, monkeypatch):
    select = loader_module.select_frames
    with http_server(awkward) as server:

        def wait_for_second_fetch(*arguments):
            wait_for(lambda: len(server.requests) == 2, "the second fetch", 20)
            return select(*arguments)

        monkeypatch.setattr(loader_module, "select_frames", wait_for_second_fetch)
        urls = [f"{server.url}/plain.mp4?token=1", f"{server.url}/vfr.mp4"]
        samples = list(ClipLoader(ClipSpec(frames=1), "cpu").map(urls))
    assert [sample["key"] for sample in samples] == ["plain", "vfr"]


def test_a_playlist_fetches_no_url(awkward, tmp_path):
    with http_server(awkward) as server:
        script = f"#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXTINF:3,\n{server.url}/broadcast.ts\n"
        (tmp_path / "a.m3u8").write_text(script + "#EXT-X-ENDLIST\n")
        with pytest.raises(DecodeError):
            VideoReader(tmp_path / "a.m3u8", "cpu")
    assert not server.requests


def test_folders_and_globs_in_s3(s3):
    for key in ("v/a.mp4", "v/sub/b c.mkv", "v/notes.txt", "other/c.mp4"):
        s3.bucket.put_object(Key=key, Body=b"x")
    for location, keys in [
        ("v", ["a", "sub_b_c"]),
        ("v/*", ["a"]),
        ("**/*.mp4", ["other_c", "v_a"]),
    ]:
        assert [row["key"] for row in read_manifest(f"{s3.root}/{location}")] == keys
    assert read_manifest(f"{s3.root}/v/")[1]["path"] == f"{s3.root}/v/sub/b c.mkv"
    with pytest.raises(ConfigError, match="no such file"):
        read_manifest(f"{s3.root}/m.csv")


def test_endpoint_given_in_the_url(s3):
    options = f"?endpoint_override={s3.direct_url.removeprefix('http://')}&scheme=http"
    open_folder(f"{s3.root}/v{options}").write("m.csv", b"path\na.mp4\n")
    (row,) = read_manifest(f"{s3.root}/v/m.csv{options}")
    assert row == {"key": "a", "path": f"{s3.root}/v/a.mp4{options}"}
    assert not s3.requests


def test_large_upload_is_whole_despite_faults(s3):
    data = os.urandom(25 << 20)  # several parts
    s3.fault_rate = 0.3
    open_folder(s3.root).write("big", data)
    assert s3.bucket.Object("big").get()["Body"].read() == data


def test_lease_keeps_a_second_run_out(s3):
    folder = open_folder(f"{s3.root}/out")
    with lock.exclusive(folder), pytest.raises(ConfigError, match="another run"):  # noqa: SIM117
        with lock.exclusive(folder):
            pass
    assert lock.LEASE_FILE not in folder.list()


def test_lease_of_a_vanished_machine_expires_and_a_live_one_does_not(s3, monkeypatch):
    monkeypatch.setattr(lock, "_EXPIRY_SECONDS", 3)
    monkeypatch.setattr(lock, "_RENEW_SECONDS", 0.2)
    folder = open_folder(f"{s3.root}/out")
    stale = {
        "token": "t",
        "renewed": time.time(),
        "host": "h",
        "process": 1,
        "process_space": "far",
    }
    folder.write(lock.LEASE_FILE, json.dumps(stale).encode())
    spaces = map(str, range(10**6))  # as if every look came from another machine
    monkeypatch.setattr(lock, "_process_space", lambda: next(spaces))
    with lock.exclusive(folder):
        monkeypatch.setattr(lock, "_EXPIRY_SECONDS", 60)  # however slow the server is
        with pytest.raises(ConfigError, match="another run"), lock.exclusive(folder):
            pass


def after_heads(s3, monkeypatch, *actions):
    """A read asks for the size and then for the bytes. The first action comes between the two."""
    respond, left = s3.respond, list(actions)

    def respond_and_act(method, *request):
        answer = respond(method, *request)
        if method == "HEAD" and left:
            left.pop(0)()
        return answer

    monkeypatch.setattr(s3, "respond", respond_and_act)


@pytest.mark.parametrize("second", [b"shorter", b"longer than the first version", b""])
def test_an_object_that_is_replaced_while_it_is_read_is_read_anew(s3, monkeypatch, second):
    s3.bucket.put_object(Key="a", Body=b"the first version")
    after_heads(s3, monkeypatch, lambda: s3.bucket.put_object(Key="a", Body=second))
    assert open_folder(s3.root).read("a") == second


@pytest.mark.parametrize("clock_lag_seconds", [0, 3600])
def test_a_lease_that_is_renewed_holds_whatever_its_clock_says(s3, monkeypatch, clock_lag_seconds):
    def renew():
        lease = {"token": "t", "host": "h", "process": 1, "process_space": "x" * next(lengths)}
        lease["renewed"] = time.time() - clock_lag_seconds
        s3.bucket.put_object(Key=lock.LEASE_FILE, Body=json.dumps(lease))

    lengths = itertools.count(1, 20)
    renew()
    after_heads(s3, monkeypatch, *[renew, lambda: None, lambda: None, lambda: None] * 3)
    with pytest.raises(ConfigError, match="another run"), lock.exclusive(open_folder(s3.root)):
        pass
