"""One object that always fails costs one row, and a store that serves nothing costs none."""

import errno
import io
import os
import pickle
import shutil
import tempfile

import pytest

from raypipe import (
    ClipDataset,
    ClipLoader,
    ClipSpec,
    ConfigError,
    DecodeError,
    Job,
    JobError,
    StorageError,
    read_manifest,
    read_shards,
)
from raypipe.job.layout import layout_of_run
from raypipe.manifest import Manifest
from raypipe.shards.records import ARRAY_NAMES, RecordFormat
from raypipe.shards.writer import ShardWriter
from raypipe.storage import ranges, remote
from raypipe.storage.folder import open_folder
from raypipe.storage.health import StoreHealth
from raypipe.worker.executor import LocalExecutor
from raypipe.worker.shared_disk import find_videos
from raypipe.worker.work import LoadClips
from raypipe.worker.worker import WorkerSetup
from tests.support.executors import run_locally
from tests.support.jobs import failures_in
from tests.support.servers import http_server

SPEC = ClipSpec(frames=2, size=32, audio=None)
ERROR = 500, {}, b""
DENIED = 403, {}, b""


@pytest.fixture(autouse=True)
def _short_retries(monkeypatch):
    monkeypatch.setenv("RAYPIPE_RETRY_SECONDS", "0.1")


@pytest.fixture
def web(awkward, tmp_path):
    for name in ("bad", "a", "b", "c"):
        shutil.copy(awkward / "mpeg4.avi", tmp_path / f"{name}.avi")
    with http_server(tmp_path) as server:
        server.urls = [f"{server.url}/{name}.avi" for name in ("bad", "a", "b", "c")]
        yield server


def flags(urls):
    return [sample["ok"] for sample in ClipDataset(urls, SPEC)]


@pytest.mark.parametrize("answer", [ERROR, (401, {}, b""), (503, {"Retry-After": "999"}, b"")])
def test_a_url_that_always_fails_costs_its_row_even_if_it_comes_first(answer, web):
    web.refusals["bad"] = answer
    assert flags(web.urls) == [False, True, True, True]


def test_a_spawned_worker_knows_which_files_to_check(web):
    web.refusals["bad"] = ERROR
    sent = pickle.dumps(ClipDataset(web.urls, SPEC, errors="raise"))
    with pytest.raises(DecodeError, match="while other files are served"):
        pickle.loads(sent)[0]


def test_a_loader_with_no_manifest_judges_by_what_it_has_read(web):
    web.refusals["bad"], loader = ERROR, ClipLoader(SPEC, "cpu")
    with pytest.raises(StorageError, match="HTTP 500"):
        loader(web.urls[0])
    loader(web.urls[1])
    with pytest.raises(DecodeError, match="while other files are served: HTTP 500"):
        loader(web.urls[0])


@pytest.mark.parametrize("answer", [ERROR, DENIED])
def test_a_large_file_that_fails_halfway_is_not_truncated(answer, web, monkeypatch):
    monkeypatch.setattr(remote, "WHOLE_FILE_BYTES", 8000)
    monkeypatch.setattr(ranges, "BLOCK_BYTES", 8000)
    loader = ClipLoader(SPEC.model_copy(update={"keep_truncated": True}), "cpu")
    loader(web.urls[1])

    def fail_in_the_middle(method, path, headers, body, respond=web.respond):
        is_lost = "bad" in path and headers["Range"].startswith("bytes=64000-")
        return answer if is_lost else respond(method, path, headers, body)

    web.respond = fail_in_the_middle
    with pytest.raises(DecodeError, match=f"while other files are served.*HTTP {answer[0]}"):
        loader(web.urls[0])


def test_a_store_that_goes_down_fails_no_row_although_another_is_up(web, tmp_path):
    with http_server(tmp_path) as other:
        dataset = ClipDataset([*web.urls, f"{other.url}/a.avi", f"{other.url}/b.avi"], SPEC)
        assert [dataset[1]["ok"], dataset[4]["ok"]] == [True, True]
        web.refusals["GET"] = ERROR
        with pytest.raises(StorageError, match=r"bad\.avi: HTTP 500"):
            dataset[0]


@pytest.mark.parametrize("answer", [ERROR, (429, {"Retry-After": "1"}, b"")])
def test_an_outage_that_ends_during_the_health_check_fails_no_row(answer, web, monkeypatch):
    monkeypatch.setenv("RAYPIPE_RETRY_SECONDS", "1")
    dataset = ClipDataset(web.urls, SPEC)
    web.requests.clear()

    def recover_for_another_file(*request, respond=web.respond):
        return answer if all("bad" in path for _, path, _ in web.requests) else respond(*request)

    web.respond = recover_for_another_file
    assert dataset[0]["ok"]


def test_an_appended_row_is_judged_by_the_rest_of_its_manifest(s3, awkward, tmp_path):
    s3.bucket.upload_file(awkward / "plain.mp4", "earlier.mp4")
    s3.refusals["appended"] = DENIED
    urls = [f"{s3.root}/{name}.mp4" for name in ("earlier", "appended")]
    run_locally(urls[:1], tmp_path, clip=SPEC)
    report = run_locally(urls, tmp_path, clip=SPEC, append=True, max_failed=0.5)
    assert (report.ok, report.failures_by_kind) == (1, {"unreadable": 1})


def test_a_child_with_no_manifest_judges_by_its_other_requests(web):
    """That is all that `read_clips` has when its source is a Dataset."""
    web.refusals["bad"] = ERROR
    rows = Manifest({"key": ["bad", "good"], "path": web.urls[:2]})
    bad, good = LocalExecutor().outcomes(rows, LoadClips(SPEC), WorkerSetup(60, StoreHealth()))
    assert bad.kind == "unreadable"
    assert good["key"] == "good"


def test_what_one_dataset_has_read_tells_another_nothing(web):
    assert all(flags(web.urls))
    web.refusals["bad"] = ERROR
    with pytest.raises(StorageError, match="HTTP 500"):
        flags(web.urls[:1])


@pytest.mark.parametrize(
    ("variable", "value", "error", "message"),
    [
        ("RAYPIPE_RETRY_SECONDS", "1m", ConfigError, "RAYPIPE_RETRY_SECONDS should be a number"),
        ("http_proxy", "http://", StorageError, "proxy"),
        ("http_proxy", "http://127.0.0.1:port", StorageError, "proxy"),
    ],
)
def test_a_bad_environment_fails_no_row(variable, value, error, message, web, monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, value)
    with pytest.raises(error, match=message):
        ClipLoader(SPEC, "cpu")(web.urls[1])


def test_a_temporary_folder_that_is_gone_fails_no_row(awkward, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "WHOLE_FILE_BYTES", 1000)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))
    with http_server(awkward, ranges=False) as server, pytest.raises(StorageError, match="gone"):
        ClipLoader(SPEC, "cpu")(f"{server.url}/plain.mp4")


def test_a_dead_host_with_one_video_is_judged_by_the_other_hosts(web, tmp_path):
    with http_server(tmp_path) as gone:
        pass
    assert flags([f"{gone.url}/a.avi", *web.urls]) == [False, True, True, True, True]


def test_a_store_is_checked_by_its_own_files_from_one_percent_of_the_rows():
    sizes = {"large": 1960, "medium": 21, "small": 19}
    urls = [f"https://{host}/{at}" for host, count in sizes.items() for at in range(count)]
    files = StoreHealth.of(urls).check_files
    are_own = {store: all(store in url for url in found) for store, found in files.items()}
    assert are_own == {"https://large": True, "https://medium": True, "https://small": False}


def test_one_manifest_does_not_vouch_for_a_store_that_it_lacks(web, tmp_path):
    assert all(flags(web.urls))
    with http_server(tmp_path) as other:
        other.refusals["GET"] = ERROR
        with pytest.raises(StorageError):
            ClipLoader(SPEC, "cpu")(f"{other.url}/a.avi")


def test_a_full_temporary_folder_is_named_and_fails_no_row(web, monkeypatch):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError(errno.ENOSPC, "No space left on device")

    dataset = ClipDataset(web.urls, SPEC)
    monkeypatch.setattr(tempfile, "SpooledTemporaryFile", lambda size: Full())
    with pytest.raises(OSError, match="No space left") as caught:
        dataset[0]
    assert caught.value.filename == tempfile.gettempdir()


@pytest.mark.parametrize("shard_format", ["parquet", "webdataset"])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_full_disk_under_a_shard_is_named(is_remote, shard_format, tmp_path, monkeypatch):
    folder = open_folder("s3://bucket/out" if is_remote else tmp_path)
    job, manifest = Job(manifest="m", format=shard_format), Manifest({"key": ["a"], "path": ["/a"]})
    layout = layout_of_run(job, manifest)
    schema = layout.format.schema_for(manifest, RecordFormat.of(job))
    monkeypatch.setattr(folder, "draft", lambda: os.fdopen(os.open("/dev/full", os.O_RDWR), "r+b"))
    with pytest.raises(OSError, match="No space left") as caught:  # noqa: SIM117
        with ShardWriter(folder, layout, schema, 0) as writer:
            writer.add("a", {"key": "a", "video": bytes(1 << 20), ARRAY_NAMES: ["video"]})
    assert caught.value.filename == (tempfile.gettempdir() if is_remote else str(tmp_path))


def test_a_dataset_finds_its_names_where_absent_keys_are_denied(s3, awkward, tmp_path):
    (manifest := tmp_path / "m.csv").write_text("youtube_id,label\naaaaaaaaaaa,x\nbbbbbbbbbbb,y\n")
    s3.bucket.upload_file(awkward / "plain.mp4", "videos/bbbbbbbbbbb.mp4")
    s3.refusals[r"^(?!.*videos/b)"] = DENIED
    assert read_manifest(manifest, s3.root)[0]["path"] == f"{s3.root}/videos/aaaaaaaaaaa.mp4"


def test_wrong_credentials_stop_a_job_before_it_starts(s3):
    s3.refusals["."] = DENIED
    with pytest.raises(JobError, match=r"missing or forbidden.*ACCESS_DENIED.*the credentials"):
        find_videos([f"{s3.root}/{at}.mp4" for at in range(5)], max_failed=0.25)


def test_a_job_loses_three_rows_to_three_bad_objects_and_gets_them_later(
    s3, web, awkward, tmp_path
):
    data = (awkward / "plain.mp4").read_bytes()
    s3.bucket.put_object(Key="glacier.mp4", Body=data, StorageClass="GLACIER")
    for name in ("unlisted", "good"):
        s3.bucket.put_object(Key=f"{name}.mp4", Body=data)
    s3.refusals["unlisted"], web.refusals["bad"] = DENIED, ERROR
    paths = {name: f"{s3.root}/{name}.mp4" for name in ("glacier", "unlisted", "good")}
    paths |= {"always_500": web.urls[0], "served": web.urls[1]}
    rows, out = [{"key": key, "path": path} for key, path in paths.items()], tmp_path / "out"
    run_locally(rows, out, clip=SPEC, max_failed=0.6)
    failures = {each["key"]: each["message"] for each in failures_in(out)}
    assert list(failures) == ["glacier", "unlisted", "always_500"]
    assert "storage class" in failures["glacier"]
    assert "absent or forbidden" in failures["unlisted"]

    s3.refusals, web.refusals = {}, {}
    s3.bucket.put_object(Key="glacier.mp4", Body=data)
    run_locally(rows, out, clip=SPEC, retry_failed=True)
    assert [each["key"] for each in read_shards(out, arrays="numpy")] == list(paths)
