"""`gs://`, through pyarrow's real client against an emulator."""

import gzip
import itertools
import json
import os
import tarfile

import pytest

from raypipe import (
    ClipLoader,
    ClipSpec,
    StorageError,
    VideoReader,
    read_shards,
)
from raypipe.storage import buckets, locations
from raypipe.storage.folder import open_folder
from tests.support.archives import tar_bytes
from tests.support.jobs import SMALL, WITHOUT_RAY, helper, raypipe
from tests.support.media import numbers_in


def refusal(status):
    return status, {}, json.dumps({"error": {"code": status, "message": "no"}}).encode()


@pytest.fixture
def clip(gcs, awkward):
    open_folder(gcs.root).write("a b.mp4", (awkward / "b_frames.mp4").read_bytes())
    gcs.requests.clear()
    return locations.join(gcs.root, "a b.mp4")


def test_a_file_is_downloaded_once(gcs, clip):
    assert numbers_in(VideoReader(clip, "cpu").get_batch([89, 2])) == [89, 2]
    assert ["alt=media" in path for _, path, _ in gcs.requests] == [False, True]


def test_an_absent_file_is_missing(gcs):
    (error,) = ClipLoader(decoder="cpu").map([locations.join(gcs.root, "no.mp4")])
    assert error.kind == "missing"


@pytest.mark.parametrize("status", [400, 401, 403, 500])
def test_a_store_that_refuses_everything_fails_no_clip(status, gcs, clip, monkeypatch):
    monkeypatch.setenv("RAYPIPE_RETRY_SECONDS", "0")
    gcs.refusals["GET"] = refusal(status)
    with pytest.raises(StorageError, match=rf"a b\.mp4.*{status}"):
        list(ClipLoader(ClipSpec(frames=1), "cpu").map([clip]))


@pytest.mark.parametrize(
    ("setting", "option", "seconds"),
    [("60", "", 10), ("4", "", 4), ("0", "", 1), ("60", "&retry_limit_seconds=30", 30)],
)
def test_googles_own_retries_end_within_ours(setting, option, seconds, gcs, monkeypatch):
    monkeypatch.setenv("RAYPIPE_RETRY_SECONDS", setting)
    filesystem, _ = buckets.object_filesystem(gcs.root + option)
    assert filesystem.__reduce__()[1][0]["retry_time_limit"].total_seconds() == seconds


def test_a_folder_despite_faults(gcs, monkeypatch):
    faults = itertools.chain(["500", None, None, "no answer"], itertools.repeat(None))
    monkeypatch.setattr(gcs, "draw_fault", faults.__next__)
    folder, data = open_folder(gcs.root), os.urandom(700_000)
    folder.write("sub/a", data)
    folder.write("empty", b"")
    faults = itertools.chain([None, "half an answer"], itertools.repeat(None))
    monkeypatch.setattr(gcs, "draw_fault", faults.__next__)
    assert (folder.read("sub/a"), folder.read("empty")) == (data, b"")
    folder.remove("empty")
    folder.remove("empty")
    assert list(folder.list(recursive=True)) == ["sub/a"]


def test_many_archives_do_not_use_up_the_descriptors(gcs):
    for at in range(20):
        open_folder(gcs.root).write(f"{at}.tar", tar_bytes({f"{at}.mp4": bytes(1_000_000 + at)}))
    archives = [locations.join(gcs.root, f"{at}.tar") for at in range(20)]
    printed = raypipe("64", "1000", *archives, program=helper("read_sizes"))
    assert printed.stdout.splitlines() == [f"{at} {1_000_000 + at}" for at in range(20)]


@pytest.mark.parametrize("whole_file_bytes", [10, 1 << 25])
def test_objects_that_are_inflated_on_the_way(whole_file_bytes, gcs, monkeypatch):
    """The emulator does not inflate, so its proxy does what Cloud Storage documents."""
    monkeypatch.setenv("RAYPIPE_RETRY_SECONDS", "0")
    names = [f"{at}.mp4" for at in range(300)]
    stored = {"m.csv": "\n".join(["path", *names]).encode(), "a.tar": tar_bytes({"a.mp4": b"1"})}
    for name, data in stored.items():
        open_folder(gcs.root).write(name, gzip.compress(data))

    def inflate(method, path, headers, body, respond=gcs.respond):
        name = next((each for each in stored if each in path), None)
        if name and "alt=media" in path:
            return 200, {"x-guploader-response-body-transformations": "gunzipped"}, stored[name]
        status, answered, answer = respond(method, path, headers, body)
        if name and status == 200:
            answer = json.dumps(json.loads(answer) | {"contentEncoding": "gzip"}).encode()
            return status, {}, answer
        return status, answered, answer

    monkeypatch.setattr(gcs, "respond", inflate)
    manifests = [locations.join(gcs.root, name) for name in stored]
    printed = raypipe("1024", str(whole_file_bytes), *manifests, program=helper("read_sizes"))
    *rows, refusal = printed.stdout.splitlines()
    assert rows == [f"{at} loose" for at in range(300)]
    assert "Content-Encoding: gzip" in refusal


def test_a_job_from_and_to_cloud_storage(gcs, clip, awkward, tmp_path):
    with tarfile.open(tmp_path / "v.tar", "w") as tar:
        tar.add(awkward / "plain.mp4", "member.mp4")
    folder, out = open_folder(gcs.root), locations.join(gcs.root, "out")
    folder.write("v.tar", (tmp_path / "v.tar").read_bytes())
    member = locations.join(gcs.root, "v.tar") + "::member.mp4"
    folder.write("m.csv", f"path\na b.mp4\n{member}\nforbidden.mp4\nabsent.mp4\n".encode())
    gcs.refusals["forbidden"] = refusal(403)
    arguments = ("run", locations.join(gcs.root, "m.csv"), out, *SMALL, "--max-failed=0.5")
    printed = raypipe(*arguments, program=WITHOUT_RAY).stdout
    assert "4 rows: 2 ok, 2 failed" in printed
    assert "1 unreadable, 1 missing" in printed
    assert [each["key"] for each in read_shards(out, arrays="numpy")] == ["a_b", "member"]
