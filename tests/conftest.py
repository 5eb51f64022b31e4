"""Fixtures. RAYPIPE_REQUIRE=standin or =gpu turns those tests' skips into failures."""

import fcntl
import functools
import hashlib
import os
import pickle
import tempfile
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests import standin as standin_driver
from tests.support import isolation, speed

isolation.close_off()
speed.speed_up_processes()
HAS_REAL_DRIVER = standin_driver.has_real_driver()
SHARED = Path(__file__).resolve().parents[2] / "shared"
_running_head = ExitStack()


def _skip_or_fail(need, reason):
    if need in os.getenv("RAYPIPE_REQUIRE", "").split(","):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def _uses_head(item):
    return item is not None and "shared_head" in item.fixturenames


@pytest.hookimpl(tryfirst=True)  # xdist reads the groups in this hook too.
def pytest_collection_modifyitems(items):
    for item in items:
        if "standin" in item.fixturenames:
            item.add_marker(pytest.mark.standin)
        if _uses_head(item):
            item.add_marker(pytest.mark.xdist_group("head"))
    # The long tests come first, so that no worker is left with one at the end.
    items.sort(key=lambda item: (not _uses_head(item), not item.get_closest_marker("ray")))


@pytest.hookimpl(trylast=True)
def pytest_runtest_teardown(item, nextitem):
    if _uses_head(item) and not _uses_head(nextitem):  # Even an idle head takes processor time.
        _start_head.cache_clear()
        _running_head.close()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_REAL_DRIVER:
        _skip_or_fail("gpu", "there is no NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def _driver(tmp_path_factory):
    """Loaded before any test, as raypipe looks for a driver only once in a process."""
    if HAS_REAL_DRIVER:
        return "a real driver is loaded; the gpu tests cover it"
    try:
        return standin_driver.StandIn(tmp_path_factory.mktemp("standin"))
    except standin_driver.UnavailableError as error:
        return str(error)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    """Keeps the indexes of archives out of the user's home."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def standin(_driver):
    """The stand-in driver, with no decoder left from an earlier test."""
    if HAS_REAL_DRIVER:
        pytest.skip(_driver)
    if isinstance(_driver, str):
        _skip_or_fail("standin", _driver)
    from raypipe.decode.nvdec import driver, session

    session.release_idle_sessions()
    driver.capabilities.cache_clear()
    yield _driver
    driver.capabilities.cache_clear()


@pytest.fixture(
    params=[
        "cpu",
        pytest.param("standin", marks=pytest.mark.standin),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def decoder(request):
    """Runs a test on the CPU, over the stand-in and on real hardware."""
    if request.param == "standin":
        request.getfixturevalue("standin")
    return "cpu" if request.param == "cpu" else "nvdec"


@pytest.fixture(
    params=[
        pytest.param("standin", marks=pytest.mark.standin),
        pytest.param("gpu", marks=pytest.mark.gpu),
    ]
)
def nvdec(request):
    """Runs a test over the stand-in and on real hardware."""
    if request.param == "standin":
        request.getfixturevalue("standin")
    return "nvdec"


@pytest.fixture(scope="session")
def _make_once(tmp_path_factory):
    """Gives what `make(folder)` returned for a name, whichever of pytest's workers ran it."""
    root = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        root = root.parent

    def make_once(name, make):
        record = root / hashlib.sha256(name.encode()).hexdigest()
        with record.open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            if not record.stat().st_size:
                file.write(pickle.dumps(make(Path(tempfile.mkdtemp(prefix="made", dir=root)))))
        return pickle.loads(record.read_bytes())

    return make_once


@pytest.fixture(scope="session")
def _awkward_files(_make_once):
    from tests.support.media.awkward import make_all

    return _make_once("awkward", lambda folder: (folder, make_all(folder)))


@pytest.fixture(scope="session")
def awkward(_awkward_files):
    """The folder of the 44 awkward files."""
    return _awkward_files[0]


@pytest.fixture(scope="session")
def truth(_awkward_files):
    return _awkward_files[1]


@pytest.fixture(scope="session")
def make_clip(_make_once):
    """Writes a clip from a recipe, once for all the tests that ask for it. Leave it unchanged."""
    from tests.support.media import write

    return lambda clip: _make_once(repr(clip), functools.partial(write, clip))


@pytest.fixture(scope="session")
def hdr_clips(_make_once):
    """The pictures of `waves` as 10-bit video, by its transfer function."""
    from tests.support.media.hdr import nits_of, waves, write_hdr

    def make(folder):
        names = ("hlg", "pq", "bt2020", "bt709")
        return {name: write_hdr(folder / f"{name}.mp4", nits_of(waves()), name) for name in names}

    return _make_once("hdr", make)


@pytest.fixture(scope="session")
def depth_map(_make_once):
    """`random_codes(16)` as grey video."""
    from tests.support.media.hdr import random_codes, write_grey

    def make(folder):
        return write_grey(folder / "depth.mkv", random_codes(16), "ffv1", "gray16le")

    return _make_once("depth", make)


@pytest.fixture
def bad_reference(make_clip, tmp_path):
    """Frame 28 is damaged. Frames 26 and 27 predict from it, and are shown before it."""
    from tests.support.media import Clip, Video, remux

    def spoil(packet):
        if round(packet.pts * packet.time_base * 25) == 28:
            packet.update(bytes(packet)[: packet.size // 2].ljust(packet.size, b"\xff"))
        return packet

    video = Video(gop=25, b_frames=2, params="b-pyramid=0")
    return remux(make_clip(Clip("b.mp4", video=video, audio=None)), tmp_path / "bad.mp4", spoil)


@pytest.fixture(scope="session")
def shared():
    """Third-party files that are kept beside the checkout, never in it."""
    if not (SHARED / "media" / "real").is_dir():
        pytest.skip("the real clips and manifests are not beside this checkout")
    return SHARED


@functools.cache
def _start_head():
    from tests.support.clusters import head

    cluster = _running_head.enter_context(head("--num-cpus=2"))
    cluster.login = cluster.environment
    cluster.environment = cluster.login | {"RAY_ADDRESS": cluster.address}
    return cluster


@pytest.fixture
def shared_head():
    """The one Ray head, with two cores and a dashboard, for all tests that leave it as it is.

    A program joins it by running in its `environment`. `login` has only the token.
    """
    return _start_head()


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    """Gives, for a version, the options with which a program imports that released raypipe."""
    from tests.support.releases import check_out

    return functools.cache(lambda version: check_out(version, tmp_path_factory.mktemp("released")))


@pytest.fixture(scope="session")
def _s3_server():
    from tests.support.servers import s3_server

    with s3_server() as server:
        yield server


@pytest.fixture
def s3(_s3_server, monkeypatch):
    """An S3 server on loopback that raypipe is pointed at, with a new bucket at `s3.root`."""
    import boto3

    settings = {"ENDPOINT_URL": _s3_server.url, "DEFAULT_REGION": "us-east-1"}
    for name, value in (settings | {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}).items():
        monkeypatch.setenv(f"AWS_{name}", value)
    _s3_server.fault_rate, _s3_server.faults, _s3_server.requests = 0.0, [], []
    _s3_server.refusals = {}
    _s3_server.bucket = boto3.resource("s3", endpoint_url=_s3_server.direct_url).create_bucket(
        Bucket=f"test-{uuid.uuid4().hex}"
    )
    _s3_server.root = f"s3://{_s3_server.bucket.name}"
    return _s3_server


@pytest.fixture(scope="session")
def _gcs_server():
    from tests.support.servers import gcs_server

    with gcs_server("bucket") as server:
        yield server


@pytest.fixture
def gcs(_gcs_server):
    """A Cloud Storage server on loopback, with a new folder at `gcs.root`.

    The URL is anonymous, so that Google's client looks for no credentials.
    """
    _gcs_server.fault_rate, _gcs_server.requests, _gcs_server.refusals = 0.0, [], {}
    options = f"?endpoint_override={_gcs_server.url.removeprefix('http://')}&scheme=http"
    _gcs_server.root = f"gs://anonymous@bucket/{uuid.uuid4().hex}{options}"
    return _gcs_server


@pytest.fixture(scope="session")
def textured(tmp_path_factory):
    """Gives (path, all its frames) for a clip of a size, for comparing pixels with torchvision."""
    from tests.support.reference import plain_frames, write_textured

    @functools.cache
    def make(height, width, frames=12):
        path = tmp_path_factory.mktemp("textured") / f"{height}x{width}.mp4"
        return write_textured(path, height, width, frames), plain_frames(path)

    return make
