"""Input past a limit is refused in one line, and large input below the limits is read."""

import gzip
import json

import pytest

from raypipe import ClipLoader, ClipSpec, ConfigError, DecodeError, Job, limits, read_manifest
from tests.support.servers import endless_server

ALIASES = "a0: &a0 [x, x]\n" + "".join(
    f"a{at + 1}: &a{at + 1} [{f'*a{at}, ' * 9}]\n" for at in range(12)
)
MERGES = "a0: &a0 {x: y}\n" + "".join(
    f"a{at + 1}: &a{at + 1} {{<<: [{f'*a{at}, ' * 9}]}}\n" for at in range(12)
)


def refusal(read, path):
    with pytest.raises(ConfigError) as raised:
        read(path)
    (line,) = str(raised.value).splitlines()
    assert len(line) < 400
    return line


MANIFESTS = {
    "deep.json": (lambda: b"[" * 100_000 + b"]" * 100_000, "32 levels"),
    "deep.jsonl": (lambda: b'{"path": "a.mp4", "x": ' + b"[" * 99 + b"]" * 99 + b"}", "32 levels"),
    "deep.csv": (lambda: b"path,spans\na.mp4," + b"[" * 100_000, "not a list of"),
    "bomb.csv.gz": (lambda: gzip.compress(b"a.mp4\n" * 1_000_000) * 1000, "unpacks to over"),
    "wide.csv": (lambda: b"path" + b",x" * 100_001 + b"\na.mp4\n", "100,000 columns"),
    "long.txt": (lambda: b"a\n" * 20_000_001, "20,000,000 rows"),
    "digits.jsonl": (lambda: b'{"path": "a.mp4", "x": ' + b"9" * 10_000 + b"}", "too long"),
}


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_past_a_limit(name, tmp_path):
    contents, cause = MANIFESTS[name]
    (tmp_path / name).write_bytes(contents())
    assert cause in refusal(read_manifest, tmp_path / name)


JOB_FILES = {
    "brackets": ("clip: " + "[" * 100_000, "32 levels"),
    "dashes": ("- " * 10_000, "32 levels"),
    "aliases": (ALIASES, "aliases written out"),
    "merges": (MERGES, "aliases written out"),
    "circle": ("clip: &a {augment: *a}", "alias refers to the value that holds it"),
    "size": ("#" * 1_000_001, "1,000,000 bytes"),
    "stride": (f"manifest: m\nclip: {{sampler: window, stride: {10**20}}}", "clip.stride"),
    "windows": (f"manifest: m\nclip: {{sampler: window, windows: {10**20}}}", "clip.windows"),
    "rate": ("manifest: m\nclip: {fps: 1e300}", "clip.fps"),
    "seconds": ("manifest: m\nclip: {audio: {kind: waveform, seconds: 1e12}}", "seconds"),
}


@pytest.mark.parametrize("name", JOB_FILES)
def test_a_job_file_past_a_limit(name, tmp_path):
    text, cause = JOB_FILES[name]
    (tmp_path / "job.yaml").write_text(text)
    assert cause in refusal(Job.from_yaml, tmp_path / "job.yaml")


@pytest.mark.parametrize("limit", ["MAX_UNSIZED_DOWNLOAD_BYTES", "MAX_UNSIZED_DOWNLOAD_SECONDS"])
def test_a_url_that_never_ends(limit, monkeypatch):
    monkeypatch.setattr(limits, limit, 0)
    with endless_server() as server:
        assert "the limit of 0" in refusal(read_manifest, f"{server.url}/list.txt")
        with pytest.raises(DecodeError, match="the limit of 0") as raised:
            ClipLoader(ClipSpec(), "cpu")(f"{server.url}/live.ts")
    assert raised.value.kind == "too-large"


@pytest.mark.parametrize("name", ["m.csv", "m.jsonl"])
def test_a_long_caption_and_many_columns_are_read(name, tmp_path):
    row = {"path": "a.mp4", "caption": "a dog " * 50_000 + "barks"}
    row |= {f"c{at}": f"v{at}" for at in range(20_000)}
    text = json.dumps(row) if name == "m.jsonl" else f"{','.join(row)}\n{','.join(row.values())}"
    (tmp_path / name).write_text(text)
    assert read_manifest(tmp_path / name) == [row | {"key": "a", "path": str(tmp_path / "a.mp4")}]
