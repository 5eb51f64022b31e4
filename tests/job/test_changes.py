"""Whatever changes between two runs, the output equals a fresh job's, or the run is refused."""

import importlib
import io
import os
import random
import shutil
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raypipe import ClipDataset, ClipSpec, ConfigError, Job, JobError, read_shards
from raypipe.decode.demux.source import Source
from raypipe.job.code_digest import code_digests
from raypipe.job.run import pack_job, run_job
from raypipe.storage import checksums, remote
from raypipe.synthetic import write_clip
from tests.support.executors import InProcessExecutor
from tests.support.jobs import snapshot, write_manifest
from tests.support.servers import http_server
from tests.support.shards import flip_bit, unfinish

SPEC = ClipSpec(frames=1, size=16, audio=None)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """The bytes of short clips, each in its own colour."""
    path = tmp_path_factory.mktemp("videos") / "clip.mp4"
    found = []
    for at in range(12):
        write_clip(path, hue=at / 12, seconds=0.2, height=32, width=32)
        found.append(path.read_bytes())
    return found


def run(manifest, out, function=run_job, **settings):
    settings = {"clip": SPEC, "shard_size": 2, "progress": False, "max_failed": 1} | settings
    return function(Job(manifest=manifest, output=out, **settings), InProcessExecutor())


def stored(out):
    samples = read_shards(out, "numpy")
    return sorted((each["key"], each.get("label"), each["video"].tobytes()) for each in samples)


def save_files(rows, folder):
    """Write only the files that differ, as a user's untouched videos keep their times."""
    for name, _, data in rows:
        file = folder / f"{name}.mp4"
        if not file.exists() or file.read_bytes() != data:
            file.write_bytes(data)
    return [{"path": f"{name}.mp4", "label": label} for name, label, _ in rows]


def as_csv(rows, folder, url):
    lines = [f"{row['path']},{row['label']}\n" for row in save_files(rows, folder)]
    (folder / "m.csv").write_text("path,label\n" + "".join(lines))
    return folder / "m.csv"


def as_list(rows, folder, url):
    return [row | {"path": folder / row["path"]} for row in save_files(rows, folder)]


def as_folder(rows, folder, url):
    for file in folder.glob("*.mp4"):
        if file.stem not in [name for name, _, _ in rows]:
            file.unlink()
    save_files(rows, folder)
    return folder


def as_links(rows, folder, url):
    signature = random.random()
    links = [
        row | {"path": f"{url}/get?id={row['path']}&Signature={signature}"}
        for row in save_files(rows, folder)
    ]
    return write_manifest(folder / "m.jsonl", links)


def as_tokens(rows, folder, url):
    """These links have nothing but their place in the list to tell them apart."""
    links = [row | {"path": f"{url}/get?token={row['path']}"} for row in save_files(rows, folder)]
    return write_manifest(folder / "m.jsonl", [{"path": row["path"]} for row in links])


def as_parquet(rows, folder, url):
    pq.write_table(pa.table({"video": [data for _, _, data in rows]}), folder / "m.parquet")
    return folder / "m.parquet"


def as_bytes(rows, folder, url):
    return [{"key": name, "label": label, "video": data} for name, label, data in rows]


def as_tar(rows, folder, url):
    with tarfile.open(folder / "m.tar", "w") as tar:
        for name, label, video in rows:
            for suffix, data in (("mp4", video), ("cls", b"%d" % label)):
                member = tarfile.TarInfo(f"{name}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return folder / "m.tar"


def changed(rows, draw, videos):
    rows = list(rows)
    for step in range(draw.choice([1, 1, 2])):
        at = draw.randrange(len(rows))
        name, label, data = rows[at]
        how = draw.choice(["label", "video", "insert", "add", "remove", "reorder"])
        if how == "label":
            rows[at] = name, label + 10, data
        elif how == "video":
            rows[at] = name, label, videos[6 + step]
        elif how == "remove":
            del rows[at]
        elif how == "reorder":
            draw.shuffle(rows)
        else:
            rows.insert(at if how == "insert" else len(rows), (f"n{step}", 7, videos[8 + step]))
    return rows


@pytest.mark.parametrize(
    "save", [as_csv, as_list, as_folder, as_links, as_tokens, as_parquet, as_bytes, as_tar]
)
def test_any_change_gives_a_fresh_jobs_output_or_a_refusal(save, videos, tmp_path):
    draw = random.Random(save.__name__)
    first = [(f"v{at}", at, videos[at]) for at in range(4)]
    folder = tmp_path / "in"
    folder.mkdir()
    outcomes = set()
    with http_server(folder) as server:

        def by_query(method, path, *rest, respond=server.respond):
            return respond(method, "/" + path.partition("=")[2].partition("&")[0], *rest)

        server.respond = by_query
        for number in range(int(os.environ.get("RAYPIPE_CHANGE_ROUNDS", "10"))):
            out, fresh = tmp_path / f"out{number}", tmp_path / f"fresh{number}"
            run(save(first, folder, server.url), out)
            if draw.random() < 0.4:
                unfinish(out, draw.randrange(2))
            before = stored(out)
            manifest = save(changed(first, draw, videos), folder, server.url)
            run(manifest, fresh)
            settings = {"append": draw.random() < 0.7}
            for redoes in (False, True):
                try:
                    run(manifest, out, redo_changed=redoes, **settings)
                except ConfigError:
                    assert stored(out) == before
                    outcomes.add("refused")
                    continue
                # An append keeps the rows that its manifest no longer lists.
                keys = {key for key, _, _ in stored(fresh)}
                kept = [each for each in before if each[0] not in keys and settings["append"]]
                assert stored(out) == sorted(stored(fresh) + kept)
                outcomes.add("accepted")
                break
    assert outcomes == {"accepted", "refused"}


@pytest.fixture
def rows(videos, tmp_path):
    (tmp_path / "in").mkdir()
    return as_list([(f"v{at}", at, videos[at]) for at in range(6)], tmp_path / "in", None)


@pytest.fixture
def opened(monkeypatch):
    """The names of the videos that are opened from now on."""
    names = []
    open_location = Source._open_location

    def noting(source, location, health):
        names.append(os.path.basename(location))
        return open_location(source, location, health)

    monkeypatch.setattr(Source, "_open_location", noting)
    return names


@pytest.mark.parametrize("function", [run_job, pack_job])
def test_only_the_changed_rows_are_named_and_redone(function, rows, videos, opened, tmp_path):
    out = tmp_path / "out"
    run(rows, out, function)
    rows[0]["label"] = 9
    rows[3]["path"].write_bytes(videos[9])
    with pytest.raises(ConfigError, match=r"v0 has other values.* v3 has another video.* --redo-"):
        run(rows, out, function)
    before = snapshot(out)
    opened.clear()
    run(rows, out, function, redo_changed=True)
    assert {name for name in opened if name.startswith("v")} == {"v0.mp4", "v3.mp4"}
    assert all(snapshot(out)[each] == before[each] for each in before if "00002" in each.name)
    run(rows, tmp_path / "fresh", function)
    for shard in out.glob("shard-*"):
        assert shard.read_bytes() == (tmp_path / "fresh" / shard.name).read_bytes()
    if function is pack_job:
        assert [each["label"] for each in ClipDataset(out, SPEC)] == [9, 1, 2, 3, 4, 5]


def test_untouched_videos_are_not_opened_and_copies_only_once(rows, opened, tmp_path):
    out = tmp_path / "out"
    run(rows, out)
    unfinish(out, 2)
    opened.clear()
    run(rows, out)
    assert opened == ["v4.mp4", "v5.mp4"]
    copy = shutil.copytree(tmp_path / "in", tmp_path / "copy", copy_function=shutil.copyfile)
    shutil.rmtree(tmp_path / "in")
    moved = [row | {"path": copy / row["path"].name} for row in rows]
    opened.clear()
    assert run(moved, out).ok == run(moved, out, append=True).ok == 6
    assert opened == [f"v{at}.mp4" for at in range(6)]


def test_a_deleted_video_and_a_new_file_for_a_failed_row_are_no_change(rows, videos, tmp_path):
    out = tmp_path / "out"
    rows[1]["path"].write_bytes(b"not yet")
    run(rows, out)
    unfinish(out, 2)
    for at in (0, 2, 3):
        rows[at]["path"].unlink()
    rows[1]["path"].write_bytes(videos[1])
    assert run(rows, out, max_failed=0.25).ok == 5
    assert run(rows, out, retry_failed=True).ok == 6


@pytest.mark.parametrize("reason", ["changed", "damaged", "emptied", "unrecorded"])
def test_the_only_copy_of_a_sample_is_never_given_up(reason, rows, tmp_path):
    out = tmp_path / "out"
    run(rows, out)
    shard = out / "shard-00000.parquet"
    rows[0]["path"].unlink()
    if reason == "changed":
        rows[0]["label"] = 9
    elif reason == "emptied":
        rows[0]["path"].touch()
    elif reason == "unrecorded":
        shutil.rmtree(out / "_origins")
    else:
        shard.write_bytes(shard.read_bytes() + b"junk")
    before = shard.read_bytes()
    with pytest.raises(JobError, match="would lose its sample v0"):
        run(rows, out, redo_changed=True)
    assert shard.read_bytes() == before
    shard.unlink()
    assert run(rows, out, redo_changed=True).ok == 5


def test_damaged_records_hide_no_change_and_double_no_row(rows, tmp_path):
    out = tmp_path / "out"
    run(rows, out)
    keys_file = out / "_keys" / "from-00000.json"
    flip_bit(keys_file, keys_file.read_bytes().index(b"v3"))
    assert run(rows[::-1], out, append=True).rows == 6
    flip_bit(out / "_origins" / "shard-00001.json", 150)
    with pytest.raises(ConfigError, match=r"what shard-00001\.parquet was made from is damaged"):
        run(rows, out)
    assert run(rows, out, redo_changed=True).ok == run(rows, out).ok == 6


def test_rows_that_have_shifted_out_of_a_file_are_not_redone(videos, tmp_path):
    first = [("", 0, data) for data in videos[:3]]
    run(as_parquet(first, tmp_path, None), tmp_path / "out")
    with pytest.raises(ConfigError, match="holds as m_2 is now m_1"):
        run(as_parquet(first[1:], tmp_path, None), tmp_path / "out", append=True, redo_changed=True)


def test_a_row_is_redone_beside_one_that_is_no_longer_listed(rows, videos, tmp_path):
    folder, out = tmp_path / "in", tmp_path / "out"
    run(folder, out)
    kept, *_ = stored(out)
    rows[0]["path"].unlink()
    rows[1]["path"].write_bytes(videos[9])
    run(folder, out, append=True, redo_changed=True)
    run(folder, tmp_path / "fresh")
    assert stored(out) == [kept, *stored(tmp_path / "fresh")]


def test_a_new_column_and_a_server_that_is_gone_are_no_change(rows, tmp_path, monkeypatch):
    monkeypatch.setenv("RAYPIPE_RETRY_SECONDS", "0")
    manifest, out = tmp_path / "m.csv", tmp_path / "out"
    with http_server(tmp_path / "in") as server:
        manifest.write_text(f"path,label\n{server.url}/v0.mp4,a\n")
        run(manifest, out)
    manifest.write_text(f"path,label,note\n{server.url}/v0.mp4,a,\nin/v1.mp4,b,new\n")
    assert run(manifest, out, append=True).ok == 2


def test_another_root_does_not_store_the_videos_twice(rows, tmp_path):
    run(tmp_path / "in", tmp_path / "out")
    manifest = write_manifest(tmp_path / "m.jsonl", [{"path": "in/v0.mp4"}])
    with pytest.raises(ConfigError, match="its key was v0 and is now in_v0"):
        run(manifest, tmp_path / "out", append=True)


def test_a_split_video_of_another_length_is_refused(tmp_path):
    video, out = tmp_path / "long.mp4", tmp_path / "out"
    write_clip(video, seconds=2, height=32, width=32)
    run([video], out, split_seconds=0.5)
    write_clip(video, hue=0.5, seconds=2, height=32, width=32)
    run([video], out, split_seconds=0.5, redo_changed=True)
    run([video], tmp_path / "fresh", split_seconds=0.5)
    assert stored(out) == stored(tmp_path / "fresh")
    write_clip(video, seconds=3, height=32, width=32)
    with pytest.raises(ConfigError, match="room for 4 chunks of the row long, which now has 6"):
        run([video], out, split_seconds=0.5, redo_changed=True)


def test_a_large_files_digest_covers_both_its_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "WHOLE_FILE_BYTES", 1000)
    data = random.Random(0).randbytes(20 * checksums.BLOCK_BYTES + 5)
    file = tmp_path / "a.mp4"
    file.write_bytes(data)
    with http_server(tmp_path) as server:
        digest = Source(f"{server.url}/a.mp4").digest()
    assert Source(file).digest() == digest
    for at in (100, len(data) - 100, len(data) - 1):
        file.write_bytes(data)
        flip_bit(file, at)
        assert Source(file).digest() != digest


CODE = """
import argparse
import functools
import torch
import {helpers}

from os import environ
from numpy.random import rand

SCALE = 2
ARGS = argparse.Namespace(gain=1, flag=False)
_model = None


def halve(video):
    return video // SCALE


class Shift:
    AMOUNT = 1
    module = {helpers}

    def __call__(self, video):
        return self.moved(video)

    def moved(self, video):
        rand(), environ.get("HOME")
        return video + self.AMOUNT * ARGS.gain + getattr(self.module, "lift")()


@functools.cache
def offset():
    return 3


def unused():
    return 4


@torch.no_grad()
def transform(sample):
    global _model
    if _model is None:
        _model = Shift()
    from {helpers}_late import late
    videos = [halve(each) for each in sample["video"]]
    return sample | {{"video": {helpers}.dim(_model(torch.stack(videos))) + offset() + late()}}
# FILE
def dim(video):
    return video // 5
def lift():
    return 8
# FILE
from {helpers}_later import late
# FILE
def late():
    return 6
"""


@pytest.fixture
def load_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    names = ["edited", "edited_helpers", "edited_helpers_late", "edited_helpers_later"]

    def load(old="", new=""):
        assert old in CODE
        texts = CODE.replace(old, new).format(helpers="edited_helpers").split("# FILE")
        for name, text in zip(names, texts, strict=True):
            (tmp_path / f"{name}.py").write_text(text)
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("edited").transform

    yield load
    for name in names:
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("old", "new", "is_a_change"),
    [
        (
            "    global _model",
            '    """Text."""\n\n    # A comment.\n    global _model',
            False,
        ),
        ("import functools", "\n\n# A comment.\nimport functools", False),
        ("halve(each) for each", "\n        halve(each)\n        for each", False),
        ("class Shift:", 'class Shift:\n    """A docstring."""', False),
        ("return 4", "return 40", False),
        ("+ offset()", "- offset()", True),
        ("SCALE = 2", "SCALE = 3", True),
        ("video // SCALE", "video * SCALE", True),
        ("AMOUNT = 1", "AMOUNT = 2", True),
        ("video + self", "video - self", True),
        ("return 3", "return 30", True),
        ("video // 5", "video // 6", True),
        ("return 6", "return 7", True),
        ("return 8", "return 9", True),
        ("gain=1", "gain=2", True),
        ("flag=False", "flag=True", False),
    ],
)
def test_which_edits_change_the_code(old, new, is_a_change, load_code, monkeypatch):
    before = code_digests(load_code())
    np.random.rand()
    monkeypatch.setenv("UNRELATED", "1")
    assert (code_digests(load_code(old, new)) != before) == is_a_change


def test_edited_code_is_refused_and_redone(load_code, rows, tmp_path):
    def run_with(transform, out="out", **settings):
        clip = SPEC.model_copy(update={"transform": transform})
        return run(rows, tmp_path / out, clip=clip, **settings)

    transform = load_code()
    run_with(transform)
    run_with(transform, append=True)  # Its model has been loaded by now.
    edited = load_code("SCALE = 2", "SCALE = 3")
    with pytest.raises(ConfigError, match=r"clip\.transform uses SCALE, which has another value"):
        run_with(edited, append=True)
    run_with(edited, redo_changed=True)
    run_with(edited, "fresh")
    assert stored(tmp_path / "out") == stored(tmp_path / "fresh")
