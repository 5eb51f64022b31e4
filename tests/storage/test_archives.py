"""Members come out of archives byte for byte, and damage costs only the members that it hits."""

import gzip
import io
import itertools
import os
import random
import struct
import tarfile
import zipfile
import zlib

import pytest
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from raypipe import ConfigError, DecodeError, StorageError, limits, read_manifest
from raypipe.config import ManifestOptions
from raypipe.storage import checksums, random_access, ranges, remote, retry
from raypipe.storage.archives import gzip_scan
from raypipe.storage.archives.index import IndexFiles
from raypipe.storage.random_access import RandomAccessFile
from tests.support.archives import KINDS, LFS_POINTER, contents, pack, tar_bytes, zip_bytes
from tests.support.servers import http_server


def some_files(seed=0, count=12, sizes=(700, 40_000, 300_000)):
    """Half cannot be compressed, as video cannot, and half refer back a long way in gzip."""
    draw = random.Random(seed)
    words = [draw.randbytes(40) for _ in range(400)]
    files = {}
    for at in range(count):
        size = draw.choice(sizes) + at
        text = b"".join(draw.choices(words, k=size // 40 + 1))[:size]
        files[f"clips/{at:02d}.mp4"] = b"clip" + (text if at % 2 else draw.randbytes(size))
    return files


@pytest.fixture
def bytes_read(monkeypatch):
    counts, read_at = {}, RandomAccessFile.read_at

    def counting(file, start, count):
        data = read_at(file, start, count)
        counts[file.location] = counts.get(file.location, 0) + len(data)
        return data

    monkeypatch.setattr(RandomAccessFile, "read_at", counting)
    return counts


@pytest.mark.parametrize("kind", [*KINDS, "streamed.zip", "parquet"])
@pytest.mark.parametrize("are_large", [False, True])
def test_every_member_comes_back(kind, are_large, tmp_path, monkeypatch):
    if are_large:
        monkeypatch.setattr(remote, "WHOLE_FILE_BYTES", 8000)
        monkeypatch.setattr(ranges, "BLOCK_BYTES", checksums.BLOCK_BYTES)
    files = some_files()
    rows = read_manifest(pack(tmp_path / f"a.{kind}", files))
    assert [row["key"] for row in rows] == [f"clips_{at:02d}" for at in range(12)]
    assert contents(rows[::-1]) == list(files.values())[::-1]
    assert contents({"path": str(row["path"])} for row in rows) == list(files.values())


@pytest.mark.parametrize("seed", range(8))
def test_seeking_in_any_gzip(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(gzip_scan, "_STRETCH_BYTES", 400_000)
    monkeypatch.setattr(gzip_scan, "_MAX_PART_BYTES", 300_000)
    files, draw = some_files(seed, sizes=(700, 100_000, 1_200_000)), random.Random(seed)
    tar = tar_bytes(files)
    step = len(tar) if seed < 5 else draw.choice([65_280, 700_001])  # as bgzip and `cat` make them
    pieces = (gzip.compress(tar[at : at + step], seed % 3 * 3) for at in range(0, len(tar), step))
    (tmp_path / "a.tgz").write_bytes(b"".join(pieces))
    assert contents(read_manifest(tmp_path / "a.tgz")[::-1]) == list(files.values())[::-1]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["part.tar.gz", "part.zip", "part.ts", "part"])
def test_the_kind_is_told_from_the_contents(kind, name, tmp_path):
    files = some_files(count=2)
    (tmp_path / "in").mkdir()
    path = pack(tmp_path / f"a.{kind}", files).rename(tmp_path / "in" / name)
    assert contents(read_manifest(path)) == list(files.values())
    (error,) = contents([{"path": str(path)}])
    assert "it is an archive, not a video" in str(error)


@pytest.mark.parametrize("kind", KINDS)
def test_an_index_is_made_once_and_again_for_a_changed_archive(kind, tmp_path, monkeypatch):
    path, builds, build = tmp_path / f"a.{kind}", [], IndexFiles.build
    monkeypatch.setattr(IndexFiles, "build", lambda *given: builds.append(build(*given)))
    old = read_manifest(pack(path, {"a.mp4": b"1" * 900, "b.mp4": b"2" * 900}))
    read_manifest(path)
    assert len(builds) == 1
    before = path.stat()
    pack(path, {"b.mp4": b"2" * 900, "a.mp4": b"1" * 900})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert contents(read_manifest(path)) == [b"2" * 900, b"1" * 900]
    if kind == "tar":
        with pytest.raises(StorageError, match="has changed since it was opened or indexed"):
            contents(old)
    else:  # These have checksums, by which each member fails.
        assert [each.kind for each in contents(old)] == ["unreadable"] * 2


@pytest.mark.parametrize(("kind", "ratio"), [("tar", 1.02), ("zip", 1.02), ("tar.gz", 2.3)])
def test_little_more_is_read_than_is_needed(kind, ratio, tmp_path, bytes_read):
    files = some_files(sizes=(600_000,))
    path = pack(tmp_path / f"a.{kind}", {name: os.urandom(len(e)) for name, e in files.items()})
    rows = read_manifest(path)
    contents(random.Random(0).sample(rows, len(rows)))
    assert bytes_read[str(path)] < ratio * path.stat().st_size
    bytes_read.clear()
    contents(rows[5:6])
    assert bytes_read.get(str(path), 0) < (1.4 if kind == "tar.gz" else 1.01) * 600_000


@pytest.mark.parametrize("kind", [*KINDS, "streamed.zip"])
@pytest.mark.parametrize("seed", range(4))
def test_a_cut_costs_only_what_follows_it(kind, seed, tmp_path, caplog):
    files = some_files(seed)
    path = pack(tmp_path / f"a.{kind}", files)
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * random.Random(seed).uniform(0.3, 0.7))])
    *whole, error = contents(read_manifest(path))
    assert whole == list(files.values())[: len(whole)]
    assert whole
    assert (error.kind, path.name in str(error)) == ("truncated", True)
    assert "stops early" in caplog.text

    listed = contents(read_manifest(list(files), root=path))
    assert listed[: len(whole)] == whole
    assert all(path.name in str(each) for each in listed[len(whole) :])
    assert {each.kind for each in listed[len(whole) :]} == {"truncated"}


def test_a_tar_that_is_cut_between_two_members_says_so(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_bytes({"a.mp4": b"1" * 512, "b.mp4": b"2"})[:1024])
    whole, error = contents(read_manifest(tmp_path / "a.tar"))
    assert (whole, error.kind) == (b"1" * 512, "truncated")


@pytest.mark.parametrize("filler", [b"x", b"\0"])
@pytest.mark.parametrize("number", [0, 5, 11])
def test_a_damaged_header_costs_one_member_of_a_tar(number, filler, tmp_path):
    files, path = some_files(), tmp_path / "a.tar"
    data = bytearray(tar_bytes(files))
    at = data.index(f"clips/{number:02d}.mp4".encode())
    data[at : at + 512] = filler * 512
    path.write_bytes(data)
    *whole, error = contents(read_manifest(path))
    assert whole == [each for name, each in files.items() if name != f"clips/{number:02d}.mp4"]
    assert "a.tar: the archive is damaged" in str(error)


def test_tars_that_were_joined_and_long_names_are_no_damage(tmp_path, caplog):
    first, second = {"d" * 200 + "/a.mp4": b"1"}, {"é" * 120 + ".mp4": b"2"}
    (tmp_path / "a.tar").write_bytes(tar_bytes(first, tarfile.GNU_FORMAT) + tar_bytes(second))
    assert contents(read_manifest(tmp_path / "a.tar")) == [b"1", b"2"]
    assert not caplog.text


@pytest.mark.parametrize("kind", ["zip", "deflated.zip"])
def test_one_wrong_bit_fails_one_member_of_a_zip(kind, tmp_path):
    files = some_files()
    data = bytearray((path := pack(tmp_path / f"a.{kind}", files)).read_bytes())
    data[data.index(b"clips/04.mp4") + 300] ^= 1
    path.write_bytes(data)
    found = contents(read_manifest(path))
    assert "the archive is damaged" in str(found.pop(4))
    assert found == [each for name, each in files.items() if name != "clips/04.mp4"]


@pytest.mark.parametrize("seed", range(8))
def test_damage_in_gzip_never_gives_other_bytes(seed, tmp_path):
    files, draw = some_files(seed), random.Random(seed)
    data = bytearray((path := pack(tmp_path / "a.tar.gz", files)).read_bytes())
    at = draw.randrange(len(data) // 2, len(data) - 3000)
    data[at : at + 2000] = draw.randbytes(2000)
    path.write_bytes(data)
    found = contents(read_manifest(list(files), root=path))
    wrong = [a for a, b in zip(found, files.values(), strict=True) if a != b]
    assert wrong
    assert all(isinstance(each, DecodeError) and "a.tar.gz" in str(each) for each in wrong)


def test_a_bad_archive_among_good_ones_is_one_row(tmp_path):
    pack(tmp_path / "1.tar.gz", {"a.mp4": b"1"})
    (tmp_path / "2.tar.gz").write_text("<html>Quota exceeded</html>")
    (tmp_path / "3.zip").write_bytes(b"")
    whole, *errors = contents(read_manifest(tmp_path))
    assert whole == b"1"
    assert [os.path.basename(each.path) for each in errors] == ["2.tar.gz", "3.zip"]


def changed(data, marker, offset, value):
    at = data.rindex(marker) + offset
    return data[:at] + value + data[at + len(value) :]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("a.zip", lambda data: changed(data, b"PK\1\2", 8, b"\1"), "it is encrypted"),
        ("a.zip", lambda data: changed(data, b"PK\5\6", 4, b"\2")[50:], "split zip"),
        ("a.z01", lambda data: b"PK\7\x08" + data[:200], "split zip"),
        ("a_part73_partaa", lambda data: data[:200], "split zip"),
        ("a.tar.xz", lambda data: b"\xfd7zXZ\0" + data, "packed with xz"),
    ],
)
def test_refusals(name, change, cause, tmp_path):
    (tmp_path / name).write_bytes(change(zip_bytes({"a.mp4": b"1" * 900})))
    with pytest.raises(ConfigError, match=cause):
        read_manifest(tmp_path / name)


@pytest.mark.parametrize("kind", ["tar.gz", "deflated.zip"])
def test_a_member_that_expands_too_far(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "GZIP_RATIO_APPLIES_ABOVE_BYTES", 20_000_000)
    files = {"a.mp4": os.urandom(200_000), "b.mp4": bytes(40_000_000)}
    whole, error = contents(read_manifest(pack(tmp_path / f"a.{kind}", files)))
    assert (whole, error.kind) == (files["a.mp4"], "too-large")


def test_a_zip_that_understates_a_size_is_not_unpacked_beyond_it(tmp_path):
    data = zip_bytes({"a.mp4": bytes(5_000_000)}, zipfile.ZIP_DEFLATED)
    (tmp_path / "a.zip").write_bytes(changed(data, b"PK\1\2", 24, struct.pack("<I", 100)))
    assert contents(read_manifest(tmp_path / "a.zip"))[0].kind == "unreadable"


def test_names_are_only_text_and_links_are_not_followed(tmp_path, caplog):
    (tmp_path / "in").mkdir()
    (outside := tmp_path / "outside.mp4").write_bytes(b"outside")
    with tarfile.open(path := tmp_path / "in" / "a.tar", "w") as tar:
        for name in ("../outside.mp4", str(outside), "x/../../../outside.mp4"):
            (member := tarfile.TarInfo(name)).size = 6
            tar.addfile(member, io.BytesIO(b"inside"))
        for kind, name in [(tarfile.SYMTYPE, "soft.mp4"), (tarfile.LNKTYPE, "hard.mp4")]:
            (link := tarfile.TarInfo(name)).type, link.linkname = kind, str(outside)
            tar.addfile(link)
    rows = read_manifest(path)
    assert contents(rows) == [b"inside"] * 3
    assert contents(read_manifest([str(row["path"]) for row in rows])) == [b"inside"] * 3
    assert "skipped 2 links" in caplog.text
    assert "not followed" in str(contents(read_manifest(["soft.mp4"], root=path))[0])
    assert outside.read_bytes() == b"outside"


@pytest.mark.parametrize("kind", [*KINDS, "parquet"])
def test_on_s3_with_faults(kind, s3, tmp_path):
    files = some_files(count=6)
    for number in (0, 1):
        half = dict(list(files.items())[3 * number :][:3])
        data = pack(tmp_path / f"a.{kind}", half).read_bytes()
        s3.bucket.put_object(Key=f"parts/{number}.{kind}", Body=data)
    options, s3.fault_rate = ManifestOptions(index_dir=f"{s3.root}/index"), 0.05
    for manifest in (f"{s3.root}/parts", f"{s3.root}/parts/*.{kind}"):
        assert contents(read_manifest(manifest, options=options)) == list(files.values())


def test_a_passing_denial_of_s3_is_outlasted(s3, monkeypatch):
    files = some_files(count=2)
    s3.bucket.put_object(Key="a.tar", Body=tar_bytes(files))
    rows = read_manifest(f"{s3.root}/a.tar")
    random_access._open_url.cache_clear()  # An actor has to open the archive itself.
    monkeypatch.setattr(retry, "_sleep", lambda seconds: None)
    is_denied = itertools.cycle([True, True, True, False, False])

    def deny_most(*request, respond=s3.respond):
        return (403, {}, b"") if next(is_denied) else respond(*request)

    monkeypatch.setattr(s3, "respond", deny_most)
    assert contents(rows) == list(files.values())
    is_denied = itertools.cycle([True, False])
    assert remote.exists(f"{s3.root}/a.tar")
    is_denied = itertools.repeat(True)
    monkeypatch.setenv("RAYPIPE_RETRY_SECONDS", "0")
    with pytest.raises(StorageError, match="ACCESS_DENIED"):
        contents(rows)


@pytest.mark.parametrize("failing_call", range(8))
def test_a_failure_that_fsspec_hides_loses_nothing(failing_call, tmp_path, monkeypatch):
    """Its `isfile`, `isdir` and `exists` answer False after any error."""
    (tmp_path / "a.mp4").write_bytes(b"1")
    monkeypatch.setattr(retry, "_sleep", lambda seconds: None)
    calls = itertools.count()

    def info(*arguments, real=LocalFileSystem.info, **options):
        if next(calls) == failing_call:
            raise ConnectionResetError("the server has gone")
        return real(*arguments, **options)

    monkeypatch.setattr(LocalFileSystem, "info", info)
    for name in ("isfile", "isdir", "exists"):
        monkeypatch.setattr(LocalFileSystem, name, getattr(AbstractFileSystem, name))
    assert contents(read_manifest(f"local://{tmp_path}")) == [b"1"]


def test_over_http_and_fsspec(tmp_path):
    files = some_files(count=3)
    pack(tmp_path / "a.tar.gz", files)
    for location in (f"fsspec+file://{tmp_path}", f"local://{tmp_path}/*.gz"):
        assert contents(read_manifest(location)) == list(files.values())
    with http_server(tmp_path) as server:
        assert contents(read_manifest(f"{server.url}/a.tar.gz")) == list(files.values())
    with http_server(tmp_path, ranges=False) as server, pytest.raises(ConfigError, match="range"):
        read_manifest(f"{server.url}/a.tar.gz")


@pytest.mark.parametrize("number", [1, 3])
def test_a_damaged_header_among_extended_ones(number, tmp_path):
    files = {f"{'d' * 120}/{at}.mp4": bytes([65 + at]) * 2000 for at in range(5)}
    with tarfile.open(path := tmp_path / "a.tar", "w", pax_headers={"comment": "a commit"}) as tar:
        for name, data in files.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            tar.addfile(member, io.BytesIO(data))
    assert contents(read_manifest(path)) == list(files.values())
    data = bytearray(path.read_bytes())
    data[data.index(bytes([65 + number]) * 2000) - 500] ^= 1
    (path := tmp_path / "b.tar").write_bytes(data)
    *whole, error = contents(read_manifest(path))
    assert whole == [each for at, each in enumerate(files.values()) if at != number]
    assert error.kind == "unreadable"


def test_zeros_at_the_end_are_padding_or_a_hole(tmp_path):
    data = tar_bytes({"a.mp4": b"1" * 512, "b.mp4": b"2" * 30_000})
    (tmp_path / "padded.tar").write_bytes(data.ljust(1 << 17, b"\0"))
    (tmp_path / "hole.tar").write_bytes(data[:1024].ljust(len(data), b"\0"))
    assert contents(read_manifest(tmp_path / "padded.tar"))[1:] == [b"2" * 30_000]
    assert contents(read_manifest(tmp_path / "hole.tar"))[1].kind == "unreadable"


def test_a_video_whose_sidecar_is_lost_fails(tmp_path):
    files = {f"{stem}.{end}": b"{}" for stem in "abc" for end in ("MP4", "JSON")}
    (tmp_path / "a.tar").write_bytes(tar_bytes(files).replace(b"b.JSON", b"damage"))
    first, second, third, _ = contents(read_manifest(tmp_path / "a.tar"))
    assert (first, third, "b.json: it is lost" in str(second)) == (b"{}", b"{}", True)


def test_a_rewritten_parquet_file_is_noticed(tmp_path):
    rows = read_manifest(path := pack(tmp_path / "a.parquet", {"a.mp4": b"1", "b.mp4": b"2"}))
    pack(path, {"b.mp4": b"2", "a.mp4": b"1"})
    os.utime(path, (1, 1))
    with pytest.raises(StorageError, match="has changed"):
        contents(rows)


def test_paths_as_people_type_them(tmp_path):
    archive, parquet = (
        pack(tmp_path / f"a.{kind}", {"./a.mp4": b"1"}) for kind in ("tar", "parquet")
    )
    typed = [f"{archive}::./a.mp4", f"{parquet}::other/0", f"{parquet}::video/1"]
    whole, *errors = contents({"path": each} for each in typed)
    assert (whole, [each.kind for each in errors]) == (b"1", ["unreadable"] * 2)


def test_an_unrelated_archive_in_the_root_is_skipped(tmp_path, caplog):
    pack(tmp_path / "a.tar", {"a.mp4": b"1"})
    (tmp_path / "b.zip").write_bytes(changed(zip_bytes({"b": b"2"}), b"PK\1\2", 8, b"\1"))
    assert contents(read_manifest(["a.mp4"], tmp_path)) == [b"1"]
    assert "b.zip: it is encrypted" in caplog.text


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_git_lfs_pointer_is_named(kind, tmp_path, caplog):
    pack(tmp_path / f"a.{kind}", {"a.mp4": b"1"})
    (tmp_path / f"b.{kind}").write_bytes(LFS_POINTER)
    for rows in (read_manifest(tmp_path), read_manifest(["a.mp4", "b.mp4"], tmp_path)):
        whole, error = contents(rows)
        assert (whole, "it is a Git LFS pointer" in str(error)) == (b"1", True)
    assert f"b.{kind}: it is a Git LFS pointer" in caplog.text


@pytest.mark.parametrize("name", ["a.mp4", *(f"a.{kind}" for kind in [*KINDS, "parquet"])])
def test_a_video_that_is_a_git_lfs_pointer_is_named(name, tmp_path):
    if name == "a.mp4":
        (tmp_path / name).write_bytes(LFS_POINTER)
    else:
        pack(tmp_path / name, {"a.mp4": LFS_POINTER})
    (error,) = contents(read_manifest(tmp_path))
    assert (error.kind, "`git lfs pull`" in str(error)) == ("unreadable", True)


def unicode_field(stored, name):
    data = struct.pack("<BI", 1, zlib.crc32(stored)) + name.encode()
    return struct.pack("<HH", 0x7075, len(data)) + data


@pytest.mark.parametrize("has_directory", [True, False])
@pytest.mark.parametrize(
    ("stored", "extra", "name"),
    [
        ("vidéo.mp4".encode("cp437"), b"", "vidéo.mp4"),
        ("видео.mp4".encode(), b"", "видео.mp4"),
        ("猫.mp4".encode("gbk"), unicode_field("猫.mp4".encode("gbk"), "猫.mp4"), "猫.mp4"),
        (b"renamed.mp4", unicode_field(b"old.mp4", "猫.mp4"), "renamed.mp4"),
    ],
)
def test_names_in_a_zip_without_the_utf8_flag(stored, extra, name, has_directory, tmp_path):
    header = zipfile.ZipInfo("#" * len(stored))
    header.extra = extra
    data = zip_bytes({header: b"1"}).replace(header.filename.encode(), stored)
    (tmp_path / "a.zip").write_bytes(data if has_directory else data[:-22])
    assert contents(read_manifest([name], tmp_path / "a.zip")) == [b"1"]


@pytest.mark.parametrize("gap_bytes", [3 << 30, 5 << 30])
def test_a_zip_whose_offsets_wrap_at_4_gb(gap_bytes, tmp_path):
    """The holes of a sparse file stand for the members between the three that are listed."""
    directory = b""
    with (tmp_path / "a.zip").open("wb") as file:
        for at in range(3):
            data = zip_bytes({f"{at}.mp4": b"%d" % at})
            start, end = data.index(b"PK\1\2"), data.index(b"PK\5\6")
            offset = struct.pack("<I", file.seek(at * gap_bytes) % (1 << 32))
            directory += changed(data[start:end], b"PK\1\2", 42, offset)
            file.write(data[:start])
        ending = struct.pack("<4xHHIIxx", 3, 3, len(directory), file.tell() % (1 << 32))
        file.write(directory + b"PK\5\6" + ending)
    if gap_bytes < 1 << 32:
        assert contents(read_manifest(tmp_path / "a.zip")) == [b"0", b"1", b"2"]
    else:
        with pytest.raises(ConfigError, match="over 4 GB without zip64"):
            read_manifest(tmp_path / "a.zip")
