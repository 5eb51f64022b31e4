"""`hf://` and the Hub's links, through the real huggingface_hub against a Hub on loopback."""

import itertools
import random

import pytest

from raypipe import ClipDataset, ClipSpec, ConfigError, StorageError, read_manifest, read_shards
from raypipe.config import ManifestOptions
from raypipe.storage import hub as hub_module
from raypipe.storage import random_access, ranges, remote, retry
from raypipe.storage.archives import journal
from tests.support.archives import contents, pack, tar_bytes, zip_bytes
from tests.support.executors import run_locally
from tests.support.hub import REPOSITORY, ROOT, hub_server

SPEC = ClipSpec(frames=1, size=32, audio=None)
USED_UP = 429, {"RateLimit": '"resolvers";r=0;t=280'}, b""


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("RAYPIPE_RETRY_SECONDS", "0")
    hub_module._connect.cache_clear()
    random_access._open_url.cache_clear()
    with hub_server(monkeypatch) as server:
        server.link = f"{server.front.url}/{REPOSITORY}/resolve/main"
        yield server


@pytest.fixture(params=["hf", "link"])
def root(request, hub):
    return ROOT if request.param == "hf" else hub.link


@pytest.fixture
def pauses(monkeypatch):
    monkeypatch.setattr(retry, "_sleep", (asked := []).append)
    return asked


def clips(count, size_bytes=5000, seed=0):
    draw = random.Random(seed)
    return {f"{at:02d}.mp4": b"clip" + draw.randbytes(size_bytes) for at in range(count)}


def refuse(server, answer, numbers):
    """Give this answer to the requests with these numbers, counted from now."""
    counter = itertools.count()
    respond = server.respond
    server.respond = lambda *request: answer if next(counter) in numbers else respond(*request)


def test_folders_globs_lists_and_pages(hub, tmp_path):
    files = clips(2)
    hub.token = "hf_test"
    hub.files = {f"my videos/a/{name}": data for name, data in files.items()}
    hub.files["list.csv"] = b"path\nmy videos/a/00.mp4\nmy videos/a/01.mp4\n"
    hub.files["data/0.parquet"] = pack(tmp_path / "0.parquet", files).read_bytes()
    pages = f"{hub.front.url}/{REPOSITORY}"
    for manifest in (
        *(f"{ROOT}/my videos", f"{ROOT}@main/my videos/*/*.mp4", f"{ROOT}/data"),
        *(f"{ROOT}/list.csv", f"{hub.link}/list.csv"),
        *(f"{pages}/tree/main/my%20videos", f"{pages}/blob/main/list.csv"),
    ):
        assert contents(read_manifest(manifest)) == list(files.values()), manifest
    assert hub.tokens_seen_by_cdn == {None}


def test_only_an_absent_file_is_missing(hub, root):
    hub.files = {"empty.mp4": b""}
    absent, empty = contents([{"path": f"{root}/{name}.mp4"} for name in ("absent", "empty")])
    assert (absent.kind, empty.kind) == ("missing", "empty")


@pytest.mark.parametrize("server", ["front", "cdn"])
@pytest.mark.parametrize("fault", [503, 429, "no answer", "half an answer"])
def test_a_bad_moment_costs_no_row(fault, server, hub, pauses, monkeypatch):
    monkeypatch.setenv("RAYPIPE_RETRY_SECONDS", "60")
    hub.files = clips(8)
    if isinstance(fault, int):
        refuse(getattr(hub, server), (fault, {}, b""), {0, 3, 4})
    else:
        faults = itertools.chain([fault, None, None, fault, fault], itertools.repeat(None))
        getattr(hub, server).draw_fault = faults.__next__
    assert contents({"path": f"{ROOT}/{name}"} for name in hub.files) == list(hub.files.values())
    assert pauses


@pytest.mark.parametrize(
    ("server", "status", "outcome"),
    [("front", 503, "stop"), ("front", 429, "stop"), ("cdn", 503, "stop"), ("cdn", 403, "stop"),
     ("front", 500, "row")],
)  # fmt: skip
def test_an_outage_is_not_blamed_on_the_video_that_meets_it(
    server, status, outcome, hub, awkward, pauses
):
    hub.files = {f"{name}.mp4": (awkward / "plain.mp4").read_bytes() for name in "bc"}
    hub.files["a.mp4"] = b"other contents, and so another link"
    dataset = ClipDataset([f"{ROOT}/{name}.mp4" for name in "abc"], SPEC)
    assert dataset[1]["ok"]
    link = hub_module.HubFile(f"{ROOT}/a.mp4").version
    getattr(hub, server).refusals[rf"a\.mp4|{link}"] = status, {}, b""
    if outcome == "row":
        assert not dataset[0]["ok"]
    else:
        with pytest.raises(StorageError, match=f"HTTP {status}"):
            dataset[0]


def test_a_folder_that_cannot_be_listed_is_not_empty(hub, pauses):
    hub.files = {"videos/a.mp4": b"1"}
    hub.front.refusals["tree"] = 501, {}, b""  # The library would itself wait after a 503.
    with pytest.raises(StorageError, match="HTTP 501"):
        read_manifest(f"{ROOT}/videos")


def test_a_search_for_names_does_not_take_an_outage_for_absence(hub, pauses):
    hub.files = {"b.mp4": b"1"}
    hub.front.refusals[r"b\.mp4"] = 503, {}, b""
    with pytest.raises(StorageError, match="HTTP 503"):
        remote.first_existing([f"{ROOT}/a.mp4", f"{ROOT}/b.mp4"])


@pytest.mark.parametrize("has_library", [True, False])
def test_a_rate_limit_is_waited_out(has_library, hub, pauses, monkeypatch, caplog):
    monkeypatch.setattr(hub_module, "_has_library", lambda: has_library)
    monkeypatch.setattr(retry, "_announced_until", 0)
    hub.files = clips(1)
    refuse(hub.front, USED_UP, {0, 1})
    assert contents([{"path": f"{hub.link}/00.mp4"}]) == list(hub.files.values())
    assert pauses == [281, 281]
    assert caplog.text.count("rate limit") == 1


def test_a_rate_limit_that_never_ends_stops_the_job(hub, pauses):
    hub.front.refusals["."] = USED_UP
    with pytest.raises(StorageError, match=r"rate limit.*HF_TOKEN"):
        contents([{"path": f"{ROOT}/a.mp4"}])
    assert pauses == [281] * 12


def test_what_a_token_would_mend_fails_no_row(hub, root):
    hub.files = clips(1)
    hub.token = "another"
    with pytest.raises(StorageError, match="is private; if so, set HF_TOKEN"):
        contents([{"path": f"{root}/00.mp4"}])
    hub.token = None
    hub_module._connect.cache_clear()
    hub.front.refusals["resolve"] = 403, {"X-Error-Code": "GatedRepo"}, b""
    with pytest.raises(StorageError, match="is gated; accept its terms"):
        contents([{"path": f"{root}/00.mp4"}])


def test_the_missing_package_is_named(monkeypatch):
    monkeypatch.setattr(hub_module, "_has_library", lambda: False)
    with pytest.raises(ConfigError, match=r"raypipe\[hf\]"):
        read_manifest(f"{ROOT}/videos")


def test_a_tar_costs_its_headers_and_a_member_its_own_bytes(hub, root):
    files = clips(30, 100_000)
    hub.files = {"a.tar": tar_bytes(files)}
    rows = read_manifest(f"{root}/a.tar")
    assert hub.bytes_served < 30 * 1600 + 20_000
    assert len(hub.front.requests) <= 5
    hub.forget_requests()
    assert contents(rows) == list(files.values())
    assert hub.bytes_served == sum(512 + len(data) for data in files.values())
    assert (len(hub.front.requests), len(hub.cdn.requests)) == (0, 30)


def test_a_large_video_is_fetched_once(hub, root, monkeypatch):
    monkeypatch.setattr(remote, "WHOLE_FILE_BYTES", 8000)
    monkeypatch.setattr(ranges, "BLOCK_BYTES", 8000)
    hub.files = clips(1, 20_000)
    assert contents([{"path": f"{root}/00.mp4"}]) == list(hub.files.values())
    assert hub.served_ranges == [(0, 8000), (8000, 16_000), (16_000, 20_004)]


def test_an_expired_link_is_renewed(hub):
    files = clips(2)
    hub.files = {"a.tar": tar_bytes(files)}
    rows = read_manifest(f"{ROOT}/a.tar")
    hub.signature += 1
    assert contents(rows) == list(files.values())


@pytest.mark.parametrize("redirects", [True, False])
def test_a_replacement_of_the_same_size_is_noticed(redirects, hub, root):
    hub.redirects = redirects
    hub.files = {"a.tar": tar_bytes(clips(2))}
    old_rows = read_manifest(f"{root}/a.tar")
    hub.files = {"a.tar": tar_bytes(clips(2, seed=1))}
    hub.signature += 1
    with pytest.raises(StorageError, match="has changed"):
        contents(old_rows)
    new = {f"x{name[1:]}": data for name, data in clips(2, seed=2).items()}
    hub.files = {"a.tar": tar_bytes(new)}
    rows = read_manifest(f"{root}/a.tar")
    assert [row["key"] for row in rows] == ["x0", "x1"]
    assert contents(rows) == list(new.values())


@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.parametrize("saves_often", [False, True])
def test_a_stopped_scan_goes_on_where_it_was(kind, saves_often, hub, pauses, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "WHOLE_FILE_BYTES", 1000)  # A zip's members are then all read.
    videos = clips(12)
    files = videos | {f"{at:02d}.cls": b"%d" % at for at in range(12)}
    hub.files = {f"a.{kind}": tar_bytes(files) if kind == "tar" else zip_bytes(files)}
    read_manifest(f"{ROOT}/a.{kind}", options=ManifestOptions(index_dir=str(tmp_path / "other")))
    unstopped = list(hub.served_ranges)
    hub.forget_requests()
    if saves_often:
        monkeypatch.setattr(journal, "_SAVE_SECONDS", 0)
    options = ManifestOptions(index_dir=str(tmp_path / "index"))
    third = len(unstopped) // 3
    for _ in range(2):
        respond = hub.cdn.respond
        refuse(hub.cdn, (503, {}, b""), range(third, 1000))
        with pytest.raises(StorageError, match="HTTP 503"):
            read_manifest(f"{ROOT}/a.{kind}", options=options)
        hub.cdn.respond = respond
    rows = read_manifest(f"{ROOT}/a.{kind}", options=options)
    # Each run looks at the first bytes, to tell the archive's kind.
    assert [e for e in hub.served_ranges if e[0]] == [e for e in unstopped if e[0]]
    assert [row["label"] for row in rows] == list(range(12))
    assert contents(rows) == list(videos.values())
    assert not list((tmp_path / "index").glob("*.partial*"))


@pytest.mark.parametrize("change", ["the archive", "the journal"])
def test_a_journal_that_does_not_fit_is_not_used(change, hub, pauses, tmp_path):
    files = clips(12)
    hub.files = {"a.tar": tar_bytes(files)}
    refuse(hub.cdn, (503, {}, b""), {8, 9})
    with pytest.raises(StorageError):
        read_manifest(f"{ROOT}/a.tar")
    (partial,) = tmp_path.rglob("*.partial-0")
    if change == "the journal":
        partial.write_bytes(partial.read_bytes()[:-9])
    else:
        files = {f"x{name}": data for name, data in files.items()}
        hub.files = {"a.tar": tar_bytes(files)}
    assert [f"{row['key']}.mp4" for row in read_manifest(f"{ROOT}/a.tar")] == list(files)


def test_a_job_over_a_list_and_its_archives(hub, awkward, tmp_path):
    video = (awkward / "plain.mp4").read_bytes()
    hub.files = {f"parts/{name}.zip": zip_bytes({f"v/{name}.mp4": video}) for name in "ab"}
    hub.files["list.csv"] = b"path,label\na.mp4,cat\nb.mp4,dog\n"
    run_locally(f"{ROOT}/list.csv", tmp_path / "out", root=f"{ROOT}/parts", clip=SPEC)
    samples = read_shards(tmp_path / "out", arrays="numpy")
    assert [(each["key"], each["label"]) for each in samples] == [("a", "cat"), ("b", "dog")]
