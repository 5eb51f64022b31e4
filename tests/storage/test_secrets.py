"""Passwords and signatures fetch a video, and go nowhere else."""

import base64
import hashlib
import re
import shutil
import tarfile
import tempfile
import traceback
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypipe import (
    ClipDataset,
    ClipLoader,
    ClipSpec,
    ConfigError,
    DecodeError,
    Job,
    StorageError,
    read_manifest,
    read_shards,
)
from raypipe.cli import main
from raypipe.config import ManifestOptions
from raypipe.errors.redaction import public_path, without_known_secrets, without_secrets
from raypipe.job.run import pack_job, run_job
from raypipe.manifest import ManifestReader
from raypipe.manifest.identity import digest_of_columns
from raypipe.storage.folder import open_folder
from tests.support.executors import InProcessExecutor
from tests.support.jobs import PROGRAMS, SMALL, WITHOUT_RAY, failures_in, raypipe, write_manifest
from tests.support.servers import http_server
from tests.support.speed import QUICK_STARTUP

SECRET = "hunter2"
SPEC = ClipSpec(frames=1, size=32, audio=None)


@pytest.mark.parametrize(
    ("given", "public"),
    [
        ("https://me:pw@h/a.mp4", "https://h/a.mp4"),
        ("https://me:p@ss@h:8/a@b.mp4", "https://h:8/a@b.mp4"),
        ("https://ghp_abc@h/a.mp4", "https://h/a.mp4"),
        ("s3://AKIA:ab/cd+ef@b/a.mp4?region=x", "s3://b/a.mp4?region=x"),
        ("sftp://me:pw@h/a.mp4", "sftp://h/a.mp4"),
        (
            "https://h/a?versionId=7&X-Amz-Algorithm=A&X-Amz-Credential=c%2F&X-Amz-Date=1"
            "&X-Amz-Expires=9&X-Amz-SignedHeaders=host&X-Amz-Security-Token=t&X-Amz-Signature=s",
            "https://h/a?versionId=7",
        ),
        ("https://h/a?AWSAccessKeyId=k&Signature=s%3D&Expires=9", "https://h/a"),
        ("https://h/a?X-Goog-Date=1&x-goog-signature=s&generation=2", "https://h/a?generation=2"),
        ("https://h/a?GoogleAccessId=me@x.com&Expires=9&Signature=s", "https://h/a"),
        ("https://h/a?Policy=p&Signature=s~_&Key-Pair-Id=k", "https://h/a"),
        ("https://h/a?sp=r&st=1&se=2026-01-01T00:00:00Z&spr=https&sv=3&sr=b&sig=s", "https://h/a"),
        ("https://h/a?ss=b&srt=o&skoid=1&sktid=2&skt=3&ske=4&sks=b&skv=5&sig=s", "https://h/a"),
        ("https://h/get?id=3&access_token=t.u.", "https://h/get?id=3"),
        ("https://h/get?alt=media&key=AIzaSy", "https://h/get?alt=media"),
        ("https://h/v.tar?token=t::cats/1.mp4", "https://h/v.tar::cats/1.mp4"),
        ("https://h/a?api_key=k#t=3", "https://h/a#t=3"),
        ("https://h/get?file=my video.mp4&token=t", "https://h/get?file=my video.mp4"),
        ('https://h/a?as=x; name="a.mp4"&Signature=s', 'https://h/a?as=x; name="a.mp4"'),
        ("https://h/proxy?url=https://g/a?sig=s", "https://h/proxy?url=https://g/a"),
        ("https://h/v.tar?token=t::a&b=1.mp4", "https://h/v.tar::a&b=1.mp4"),
        ("https://h/get?st=5&se=9&token=t", "https://h/get?st=5&se=9"),
        (
            "https://h/a?sig=s: no (url: /a?x=1&sig=s) at all",
            "https://h/a: no (url: /a?x=1) at all",
        ),
    ],
)
def test_known_secrets_are_taken_out_of_a_link_that_is_not_fetched(given, public):
    assert without_known_secrets(given) == public


@pytest.mark.parametrize(
    "text",
    [
        *("https://h/get?id=3", "https://h/get?key=a.mp4&expires=9&st=5", "https://h/a?token_id=3"),
        *("https://h:8/me@x/a.mp4", "http://[::1]:8/a@b.mp4", "https://h:8?mail=me@x"),
        *("gs://anonymous@b/a.mp4", "abfs://box@account.dfs/a.mp4", "hf://datasets/a/b@main/c"),
        *("/videos/me:pw@h/a?token=1.mp4", "who? me@x.com"),
    ],
)
def test_all_else_stays(text):
    assert without_known_secrets(text) is text


UNKNOWN_SECRETS = [
    *(f"?{name}={SECRET}" for name in ("key", "rlkey", "code", "file=my video.mp4&k")),
    *(f";token={SECRET}", f"#access_token={SECRET}", f"?{SECRET}", f"?a=1#{SECRET}.mp4"),
    f"?url=https%3A%2F%2Fg%2Fa.mp4%3Fcode%3D{SECRET}",
    *(f"%3Fcode%3D{SECRET}", f"%253Fcode%253D{SECRET}", f"?ip=2001:db8::1&code={SECRET}"),
]


@pytest.mark.parametrize("ending", UNKNOWN_SECRETS)
def test_no_value_of_a_fetched_link_is_shown(ending):
    link = f"https://h/a.mp4{ending}"
    public = public_path(link)
    assert re.fullmatch(r"https://h/a\.mp4(\?~[0-9a-f]{16})?", public)
    assert public_path(public) == public
    assert without_secrets(f"{link}: it failed") == f"{public}: it failed"
    # A renewed signature makes no other link, and any other change does.
    is_a_signature = "token" in ending
    assert (public_path(link.replace(SECRET, "other")) == public) == is_a_signature


def test_the_login_of_an_encoded_inner_link_is_not_shown():
    assert SECRET not in public_path(f"https://h/https%3A%2F%2Fme%3A{SECRET}%40g%2Fa.mp4")


def links(secret, host="h"):
    """Rows whose secrets lie wherever a manifest can have them."""
    signed = f"Expires={len(secret)}&Signature={secret}"
    return [
        {"path": f"http://me:{secret}@{host}/a.mp4", "poster": f"http://{host}/a.jpg?{signed}"},
        {"path": f"http://me:{secret}@{host}/sub/a.mp4", "more": [{"u": f"http://h?{signed}"}]},
        {"path": f"http://{host}/get?id=3&{signed}"},
        {"path": f"http://{host}/get?id=4&{signed}"},
        {"path": f"http://{host}/b.mp4?{signed}", "key": f"http://h/b?{signed}"},
        {"path": f"http://me:{secret}@{host}/v.tar?{signed}::member.mp4"},
    ]


@pytest.mark.parametrize("in_python", [False, True])
def test_renewed_links_are_the_same_rows_and_another_id_is_not(in_python, tmp_path):
    def read(rows):
        given = rows if in_python else write_manifest(tmp_path / "m.jsonl", rows)
        return ManifestReader(None, ManifestOptions(label_from_folder=True)).read(given)

    rows = links(SECRET)[:5]
    first, renewed = read(rows), read(links("renewed!")[:5])
    assert first.columns["key"] == renewed.columns["key"]
    assert len(set(first.columns["key"])) == 5
    assert first.columns["path"] == [row["path"] for row in rows]
    assert list(map(digest_of_columns, first.rows())) == list(
        map(digest_of_columns, renewed.rows())
    )
    assert read(rows[3:4]).columns["key"] == first.columns["key"][3:4]


@pytest.fixture
def server(awkward, tmp_path):
    """Serves only requests that hold `server.secret`, as a password or a signature."""
    (folder := tmp_path / "served" / "sub").mkdir(parents=True)
    for name in ("a.mp4", "sub/a.mp4", "get", "b.mp4"):
        shutil.copy(awkward / "plain.mp4", folder.parent / name)
    with tarfile.open(folder.parent / "v.tar", "w") as tar:
        tar.add(awkward / "plain.mp4", "member.mp4")
    with http_server(folder.parent) as server:

        def check(method, path, headers, body, respond=server.respond):
            login = base64.b64decode(headers.get("Authorization", "Basic ")[6:]).decode()
            is_allowed = server.secret in path + login
            return respond(method, path, headers, body) if is_allowed else (403, {}, b"")

        server.respond, server.secret = check, SECRET
        server.host = server.url.removeprefix("http://")
        yield server


def holders(*folders):
    files = [each for folder in folders for each in folder.rglob("*") if each.is_file()]
    assert files
    return [file for file in files if SECRET.encode() in file.read_bytes()]


def test_no_sample_and_no_error_holds_a_secret(server, monkeypatch, caplog):
    monkeypatch.setenv("RAYPIPE_RETRY_SECONDS", "0")
    rows = [*links(SECRET, server.host), {"path": f"{server.url}/no.mp4?token={SECRET}"}]
    loader = ClipLoader(SPEC, "cpu", arrays="numpy")
    outcomes = [*loader.map(rows), *loader.map(iter(rows)), *ClipDataset(rows, SPEC)]
    assert [each["ok"] for each in outcomes[-7:]] == [True] * 6 + [False]
    assert outcomes[2]["path"] == f"{server.url}/get?~{hashlib.sha256(b'id=3').hexdigest()[:16]}"
    assert SECRET not in repr(outcomes) + caplog.text

    with http_server(Path()) as gone:  # `requests` quotes the query when it cannot connect.
        url = gone.url.replace("//", f"//me:{SECRET}@") + f"/a.mp4?sig={SECRET}"
    for action, error in [
        (lambda: loader(url), StorageError),
        (lambda: read_manifest(url.replace("mp4", "csv")), StorageError),
        (lambda: read_manifest(f"{server.url}/no.csv?sig={SECRET}"), ConfigError),
        (lambda: open_folder(url), ConfigError),
    ]:
        with pytest.raises(error) as caught:
            action()
        assert SECRET not in "".join(traceback.format_exception(caught.value))


def test_the_failure_of_a_dead_host_holds_no_secret(server, monkeypatch):
    monkeypatch.setenv("RAYPIPE_RETRY_SECONDS", "0")
    with http_server(Path()) as gone:
        urls = [f"{each.url}/a.mp4?sig={SECRET}" for each in (gone, server)]
    with pytest.raises(DecodeError, match="Connection refused") as caught:
        ClipDataset(urls, SPEC, errors="raise")[0]
    assert SECRET not in repr(caught.value) + caught.value.cause


def test_links_in_a_map_and_beside_a_videos_bytes_hold_no_secret(awkward):
    link = f"https://h/a.mp4?sig={SECRET}/x.y"
    video = {"bytes": (awkward / "plain.mp4").read_bytes(), "path": link}
    more = pa.array([[("poster", link)]], pa.map_(pa.string(), pa.string()))
    options = ManifestOptions(label_from_folder=True)
    sample = ClipDataset(pa.table({"video": [video], "more": more}), SPEC, options=options)[0]
    assert sample["more"] == [("poster", "https://h/a.mp4")]
    assert SECRET not in repr(sample)


@pytest.mark.parametrize("kind", ["parquet", "webdataset", "pack"])
def test_secrets_under_any_name_reach_no_file_and_no_message(kind, server, tmp_path, capsys):
    rows = []
    for name in ("a.mp4", "absent.mp4"):
        for ending in UNKNOWN_SECRETS:
            link = f"{server.url}/{name}{ending}"
            rows += [{"path": link, "again": link}, {"path": link, "key": link}]
    manifest, out = write_manifest(tmp_path / "m.jsonl", rows), tmp_path / "out"
    job = Job(manifest=manifest, output=out, clip=SPEC, max_failed=1, shard_size=20)
    if kind == "pack":
        report = pack_job(job.model_copy(update={"manifest": rows[::5]}), InProcessExecutor())
    else:
        report = run_job(job.model_copy(update={"format": kind}), InProcessExecutor())
        assert main(["preview", str(out)]) == 0
    assert 0 < report.ok < report.rows
    if kind == "parquet":
        assert main(["probe", str(manifest), "--write", str(out / "survey.parquet")]) == 0
        assert SECRET not in str(pq.read_table(out / "survey.parquet").to_pydict())
    assert holders(out) == []
    assert SECRET not in "".join(capsys.readouterr())


def test_a_survey_holds_links_only_when_asked_to(server, tmp_path, caplog):
    link = f"{server.url}/a.mp4?key={SECRET}"
    manifest, survey = (
        write_manifest(tmp_path / "m.jsonl", [{"path": link}]),
        tmp_path / "s.parquet",
    )
    assert main(["probe", str(manifest), "--write", str(survey)]) == 0
    assert "--keep-links" in caplog.text
    with pytest.raises(ConfigError, match="replaced its query with a hash"):
        ClipDataset(survey, SPEC)[0]
    assert main(["probe", str(manifest), "--write", str(survey), "--keep-links"]) == 0
    assert ClipDataset(survey, SPEC)[0]["ok"]


def test_the_commands_print_no_secret(server, s3, tmp_path, capsys):
    good, absent = (f"{server.url}/{name}.mp4?sig={SECRET}" for name in ("a", "no"))
    write_manifest(tmp_path / "served" / "m.jsonl", links(SECRET, server.host))
    manifest, page = f"http://me:{SECRET}@{server.host}/m.jsonl", tmp_path / "page.html"
    assert main(["probe", good, absent]) == main(["probe", good, absent, "--json"]) == 1
    assert main(["preview", manifest, "--page", str(page), *SMALL[:4]]) == 0
    assert main(["status", s3.root.replace("//", f"//me:{SECRET}@")]) == 2
    assert main(["probe", s3.root.replace("//", f"//me:{SECRET}/x@") + "/a.mp4", absent]) == 1
    printed = "".join(capsys.readouterr()) + page.read_text()
    assert "get?~" in printed
    assert SECRET not in printed


@pytest.mark.parametrize(
    ("command", "first_program"),
    [
        pytest.param(("run", *SMALL), ("-m", "raypipe"), marks=pytest.mark.ray),
        (("run", *SMALL, "--set=clip.transform=keep_path:with_copy"), WITHOUT_RAY),
        (("run", *SMALL, "--format=webdataset"), WITHOUT_RAY),
        (("pack", "--decoder=cpu"), WITHOUT_RAY),
    ],
    ids=["on Ray", "with a transform", "as WebDataset", "as a pack"],
)
def test_a_whole_output_and_its_logs_hold_no_secret_and_renewed_links_resume(
    command, first_program, server, tmp_path
):
    def run(program, secret, *flags):
        manifest = write_manifest(tmp_path / "m.jsonl", links(secret, server.host))
        flags = (*command[1:], "--max-failed=0.5", "--shard-size=3", "--ray-logs", *flags)
        done = raypipe(command[0], manifest, out, *flags, environment=environment, program=program)
        return done.stdout + done.stderr

    out = tmp_path / "out"
    with tempfile.TemporaryDirectory() as logs:  # Ray's sockets need a short path.
        environment = {"RAY_TMPDIR": logs, "PYTHONPATH": f"{PROGRAMS}:{QUICK_STARTUP}"}
        server.refusals["id=4"] = 403, {}, b""  # This link has expired.
        printed = run(first_program, SECRET)
        assert [each["path"] for each in failures_in(out)] == [
            public_path(f"{server.url}/get?id=4")
        ]
        assert main(["preview", str(out)]) == 0
        assert holders(out, Path(logs)) == []

        server.refusals, server.secret = {}, f"{SECRET} renewed".replace(" ", "-")
        printed += run(WITHOUT_RAY, server.secret, "--retry-failed")
        assert holders(out, Path(logs)) == []
    assert "6 rows: 6 ok" in printed
    assert SECRET not in printed


@pytest.mark.ray
@pytest.mark.slow
def test_a_released_job_with_secrets_resumes(released, server, awkward, tmp_path):
    shutil.copy(awkward / "plain.mp4", tmp_path / "served" / "take #2.mp4")
    rows = [*links(SECRET, server.host)[:4], {"path": "take #2.mp4"}, {"path": "b.mp4"}]
    manifest, out = write_manifest(tmp_path / "m.jsonl", rows), tmp_path / "out"
    flags = ("--root", f"http://me:{SECRET}@{server.host}", "--shard-size=2", *SMALL)
    rows[0]["path"] = rows[0]["path"].replace("me:", "you:")  # It is then not under the root.
    raypipe("run", write_manifest(manifest, rows), out, *flags, **released("0.1.0"))
    assert [each["key"] for each in failures_in(out)] == ["take__2"]
    (out / "_receipts" / "shard-00001.json").unlink()

    done = raypipe("run", manifest, out, *flags, "--retry-failed", program=WITHOUT_RAY)
    assert "6 rows: 6 ok" in done.stdout
    assert [file.name for file in holders(out)] == ["shard-00000.parquet"]  # which was left alone
    assert len({each["key"] for each in read_shards(out, arrays="numpy")}) == 6
