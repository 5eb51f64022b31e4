"""Whatever happens to an output's bytes, every reader gives the right sample or a named error."""

import io
import os
import random
import shutil
import subprocess

import numpy as np
import pyarrow.parquet as pq
import pytest

from raypipe import (
    ClipDataset,
    ClipLoader,
    ClipSpec,
    ConfigError,
    DecodeError,
    FailureBudgetError,
    Job,
    JobError,
    ShardDataset,
    StorageError,
    read_manifest,
    read_shards,
)
from raypipe.cli import main
from raypipe.job.run import pack_job, run_job
from raypipe.storage import checksums, remote
from raypipe.storage.archives.members import PackedMember
from raypipe.storage.checked_parquet import CheckedParquet
from tests.support.archives import contents, pack, tar_bytes
from tests.support.executors import InProcessExecutor
from tests.support.media import Clip, Video
from tests.support.servers import http_server
from tests.support.shards import flip_bit

SPEC = ClipSpec(frames=2, size=16, audio=None)
KINDS = {
    "parquet": {},
    "typed": {"array_format": "arrow"},
    "webdataset": {"format": "webdataset"},
    "jpeg": {"format": "webdataset", "frame_format": "jpeg"},
    "pack": {"pack": {"short_side": 32, "audio": None}},
}
NAMED_ERRORS = (ConfigError, JobError, StorageError)


def write(kind, out, awkward, first_label=0, **settings):
    spans = [{"start": at / 5, "end": at / 5 + 0.3} for at in range(6)]
    rows = [
        {"key": f"k{at}", "path": str(awkward / "plain.mp4"), "label": first_label + at, **span}
        for at, span in enumerate(spans)
    ]
    rows.append({"key": "broken", "path": str(awkward / "empty.mp4")})
    settings = {"clip": SPEC, "shard_size": 3, "progress": False} | KINDS[kind] | settings
    job = Job(manifest=rows, output=out, **settings)
    (pack_job if kind == "pack" else run_job)(job, InProcessExecutor())
    return out


def comparable(sample):
    return {name: np.asarray(value).tolist() for name, value in sample.items()}


def clips_of(rows, spec=SPEC):
    """Return the samples, and how many clips have failed."""
    outcomes = list(ClipLoader(spec, "cpu", arrays="numpy").map(rows))
    samples = [each for each in outcomes if not isinstance(each, DecodeError)]
    return samples, len(outcomes) - len(samples)


def readers_of(kind, out):
    if kind == "pack":
        return [lambda: clips_of(read_manifest(out))]
    return [lambda: (list(read_shards(out, "numpy")), 0), lambda: (list(ShardDataset(out)), 0)]


def damage(draw, out):
    """Change one or two of the files, and return how."""
    files = sorted(each for each in out.rglob("*") if each.is_file())
    shards = [each for each in files if each.parent == out and each.name.startswith("shard-")]
    file = draw.choice(draw.choice([files, shards[:2]]))
    data = file.read_bytes()
    # Half of the places are near a byte that is not zero, as most of a small tar is padding.
    filled = np.flatnonzero(bytearray(data)).tolist()
    at = draw.choice([draw.randrange(len(data)), draw.choice(filled or [0])])
    step = draw.choice([1, 512, 1024, 4096])
    start = at - at % step
    how = draw.choice(["flip"] * 4 + ["cut", "zero", "drop", "swap bytes", "swap files", "remove"])
    if how == "flip":
        flip_bit(file, at, draw.randrange(8))
    elif how == "cut":
        file.write_bytes(data[:start])
    elif how == "zero":
        file.write_bytes(data[:start] + bytes(len(data[start:][:step])) + data[start + step :])
    elif how == "drop":
        file.write_bytes(data[:start] + data[start + step :])
    elif how == "swap bytes":
        first, second, rest = data[start:][:step], data[start + step :][:step], data[start:]
        file.write_bytes(data[:start] + second + first + rest[2 * step :])
    elif how == "swap files":
        other = draw.choice([each for each in files if each.parent == file.parent])
        file.write_bytes(other.read_bytes())
        other.write_bytes(data)
    else:
        file.unlink()
    return how, str(file.relative_to(out)), at, step


@pytest.mark.parametrize("kind", KINDS)
def test_any_damage_gives_the_right_samples_or_a_named_error(kind, awkward, tmp_path):
    whole = write(kind, tmp_path / "whole", awkward)
    out = shutil.copytree(whole, tmp_path / "out")
    right = {each["key"]: comparable(each) for each in readers_of(kind, out)[0]()[0]}
    assert len(right) == 6
    draw = random.Random(kind)
    refusals = 0
    for _ in range(int(os.environ.get("RAYPIPE_DAMAGE_ROUNDS", "80"))):
        shutil.rmtree(out)
        shutil.copytree(whole, out)
        is_copied = kind != "pack" and draw.random() < 0.4
        if is_copied:  # Only the shards themselves can tell.
            for name in ("_receipts", "_origins", "_keys"):
                shutil.rmtree(out / name)
            (out / "_job.json").unlink()
        how = damage(draw, out)
        if kind == "pack" and how[:2] == ("remove", "_job.json"):
            continue  # It is then a folder of tars, which has a test of its own.
        for reader in readers_of(kind, out):
            try:
                samples, failed = reader()
            except NAMED_ERRORS as error:
                assert str(out) in str(error), how  # noqa: PT017
                refusals += 1
                continue
            assert [comparable(each) for each in samples] == [
                right[each["key"]] for each in samples
            ], how
            assert len({each["key"] for each in samples}) == len(samples), how
            is_a_subset = is_copied and how[0] == "remove"
            assert len(samples) + failed == 6 or is_a_subset, how
            refusals += bool(failed)
    assert refusals > 20


def test_every_byte_of_a_parquet_footer_is_checked(awkward, tmp_path):
    data = (write("parquet", tmp_path, awkward) / "shard-00000.parquet").read_bytes()
    for at in range(len(data) - 8 - int.from_bytes(data[-8:-4], "little"), len(data)):
        with pytest.raises(checksums.DamagedError):
            CheckedParquet(io.BytesIO(data[:at] + bytes([data[at] ^ 1 << at % 8]) + data[at + 1 :]))


@pytest.mark.parametrize("kind", ["parquet", "webdataset"])
def test_a_copied_subset_reads(kind, awkward, tmp_path):
    out = write(kind, tmp_path / "out", awkward)
    (first,) = out.glob("shard-00000.*")
    first.unlink()
    with pytest.raises(JobError, match=r"shard-00000\..*: it is gone"):
        read_shards(out)
    shutil.rmtree(out / "_receipts")
    assert [each["label"] for each in read_shards(out)] == [3, 4, 5]
    (out / "_job.json").unlink()
    assert [each["label"] for each in ShardDataset(out)] == [3, 4, 5]


def test_other_tools_read_the_checksums_or_pass_over_them(awkward, tmp_path):
    for kind in ("webdataset", "pack"):
        shard = write(kind, tmp_path / kind, awkward) / "shard-00000.tar"
        listed = subprocess.run(["tar", "-tf", shard], capture_output=True, text=True, check=True)
        assert (listed.stdout.split()[0], listed.stderr) == ("k0.json", "")
    shard = write("parquet", tmp_path / "parquet", awkward) / "shard-00000.parquet"
    flip_bit(shard, shard.read_bytes().index(b"NUMPY") + 500)
    with pytest.raises(OSError, match="CRC checksum verification failed"):
        pq.read_table(shard, page_checksum_verification=True)


@pytest.mark.parametrize("kind", ["parquet", "webdataset"])
def test_a_shard_that_is_replaced_under_a_dataset_is_an_error(kind, awkward, tmp_path):
    out = write(kind, tmp_path / "out", awkward)
    dataset = ShardDataset(out)
    write(kind, out, awkward, first_label=1, overwrite=True)
    with pytest.raises(JobError, match="has been replaced"):
        dataset[0]


@pytest.mark.parametrize("kind", ["parquet", "webdataset", "pack"])
def test_a_retry_does_not_copy_a_damaged_sample(kind, awkward, tmp_path):
    out = write(kind, tmp_path / "out", awkward, shard_size=7)
    (shard,) = out.glob("shard-*")
    whole = shard.read_bytes()
    flip_bit(shard, whole.index(b"mdat" if kind == "pack" else b"NUMPY") + 300)
    write(kind, out, awkward, shard_size=7, retry_failed=True)
    assert shard.read_bytes() == whole


def test_damage_in_a_pack_fails_only_that_clip_and_counts(awkward, tmp_path):
    out = write("pack", tmp_path / "out", awkward)
    entry = read_manifest(out)[1]["path"].place.entry
    flip_bit(out / "shard-00000.tar", entry.offset + 512 + entry.size_bytes // 2)
    assert main(["verify", str(out)]) == 1
    as_text = [row | {"path": str(row["path"])} for row in read_manifest(out)]
    for manifest in (out, as_text, f"{out}/*.tar"):
        assert [each["ok"] for each in ClipDataset(manifest, SPEC)] == [1, 0, 1, 1, 1, 1]
    with pytest.raises(FailureBudgetError):
        list(ClipDataset(out, SPEC, max_failed=0))


def test_a_large_clip_is_checked_in_the_parts_that_are_read(make_clip, tmp_path, monkeypatch):
    monkeypatch.setattr(checksums, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(PackedMember, "_read_sizes", lambda self: (0, 1024))
    video = make_clip(Clip("long.mp4", video=Video(holds=(1,) * 250), audio=None))
    job = Job(manifest=[video], output=tmp_path / "out", progress=False)
    pack_job(job, InProcessExecutor())
    (row,) = read_manifest(tmp_path / "out")
    entry = row["path"].place.entry
    flip_bit(tmp_path / "out" / "shard-00000.tar", entry.offset + 512 + entry.size_bytes // 2)
    spans = [row | {"start": at, "end": at + 1, "key": at} for at in range(10)]
    every_frame = ClipSpec(sampler="window", frames=25, stride=1, size=16, audio=None)
    samples, failed = clips_of(spans, every_frame)
    assert 1 <= failed <= 3
    assert samples[0]["key"] == 0


@pytest.mark.parametrize("is_damaged_later", [False, True])
def test_a_large_stored_member_of_a_zip_is_checked(is_damaged_later, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "WHOLE_FILE_BYTES", 8000)
    files = {"a.mp4": b"1" * 600_000, "b.mp4": b"2" * 600_000}
    path = pack(tmp_path / "a.zip", files)
    rows = read_manifest(path)
    flip_bit(path, 400_000)
    error, whole = contents(rows if is_damaged_later else read_manifest(path))
    assert (error.kind, whole) == ("unreadable", files["b.mp4"])


def labelled(label):
    return tar_bytes({"a.mp4": label * 900, "a.cls": label})


def test_a_rewritten_archive_on_a_server_with_no_validator_gives_its_new_labels(tmp_path):
    with http_server(tmp_path) as server:

        def without_validators(*request, respond=server.respond):
            status, headers, body = respond(*request)
            kept = {k: v for k, v in headers.items() if k not in ("ETag", "Last-Modified")}
            return status, kept, body

        server.respond = without_validators
        for label in (1, 2):
            (tmp_path / "a.tar").write_bytes(labelled(b"%d" % label))
            assert read_manifest(f"{server.url}/a.tar")[0]["label"] == label


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_an_archive_that_is_rewritten_under_its_rows_is_an_error(kind, tmp_path):
    path = pack(tmp_path / f"a.{kind}", {"a.mp4": b"1" * 900})
    before = path.stat()
    rows = read_manifest(path)
    os.link(path, tmp_path / "link")
    assert contents(rows) == [b"1" * 900]
    (tmp_path / "link").unlink()
    with open(path, "r+b") as file:
        file.write(pack(tmp_path / f"b.{kind}", {"a.mp4": b"2" * 900}).read_bytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(StorageError, match="has changed"):
        contents(rows)
    assert contents(read_manifest(path)) == [b"2" * 900]
