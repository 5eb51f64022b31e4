"""An archive that was cut with `split` is read in place, and a fault in its parts is named."""

import os
import subprocess

import pytest

from raypipe import ConfigError, DecodeError, StorageError, read_manifest
from raypipe.storage.archives.indexer import Indexer
from raypipe.storage.archives.kinds import is_named_like_an_archive
from tests.storage.test_archives import some_files
from tests.support.archives import LFS_POINTER, contents, pack
from tests.support.servers import http_server

FILES = some_files(count=9, sizes=(9000, 30_000))
VIDEOS = list(FILES.values())


def split(folder, kind, prefix, *options, files=FILES):
    """Cut an archive with the real command, and return its parts in order."""
    whole = pack(folder / f"whole.{kind}", files)
    (folder / "in").mkdir(exist_ok=True)
    subprocess.run(["split", *(options or ["-n4"]), whole, folder / "in" / prefix], check=True)
    return sorted((folder / "in").glob(f"{prefix}*"))


@pytest.mark.parametrize(
    ("kind", "prefix", "options"),
    [
        ("tar.gz", "videos-v2-", "-d -n4"),
        ("tar.gz", "x.tar.gz.", "-b20000"),
        ("tar.gz", "x.tar.gz.part-", "-n3"),
        ("zip", "x.zip.", "-a3 --numeric-suffixes=1 -b50000"),
        ("deflated.zip", "set_part1_part", "-n2"),
        ("tar", "x", "-n30"),
        ("tar", "x.tar.", "-d -b1024"),  # Cuts fall on headers, and 89 is followed by 9000.
        ("tar", "x_", "-d -n3 --additional-suffix=.part"),
    ],
)
def test_the_parts_are_one_archive(kind, prefix, options, tmp_path, caplog):
    parts = split(tmp_path, kind, prefix, *options.split())
    assert all(is_named_like_an_archive(str(each)) for each in parts)
    (found,) = Indexer().find(list(map(str, parts)))
    assert found.archive.files == list(map(str, parts))
    for given in (tmp_path / "in", tmp_path / "in" / "*", parts[0]):
        rows = read_manifest(given)
        assert contents(rows) == VIDEOS
    assert rows[8]["path"] == f"{parts[0]}::clips/08.mp4"
    assert contents({"path": str(row["path"])} for row in rows) == VIDEOS
    for root in (tmp_path / "in" / "*", parts[0]):
        assert contents(read_manifest(list(FILES), root=root)) == VIDEOS
    assert not caplog.text


@pytest.mark.parametrize("name", ["a.mp4", "a-1.mp4", "list.csv", "a.zip.txt", "parts", "/fd/63"])
def test_other_names_are_no_archives(name):
    assert not is_named_like_an_archive(name)


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "zip"])
def test_remote_parts(kind, s3, tmp_path):
    parts = split(tmp_path, kind, f"x.{kind}.")
    for part in parts:
        s3.bucket.upload_file(part, f"in/{part.name}")
    s3.refusals[r"\.ae"] = 403, {}, b""  # as for an absent key in a bucket that may not be listed
    assert contents(read_manifest(f"{s3.root}/in")) == VIDEOS
    with http_server(tmp_path / "in") as server:
        rows = read_manifest(f"{server.url}/{parts[0].name}")
        assert contents([*rows, {"path": str(rows[8]["path"])}]) == [*VIDEOS, VIDEOS[8]]


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "zip"])
def test_numbered_whole_archives_stay_apart(kind, tmp_path):
    for at in range(3):
        pack(tmp_path / f"a.{kind}", {f"{at}.mp4": b"1"}).rename(tmp_path / f"videos-0{at}")
    paths = [row["path"] for row in read_manifest(tmp_path)]
    assert paths == [f"{tmp_path}/videos-0{at}::{at}.mp4" for at in range(3)]


@pytest.mark.parametrize("kind", ["tar", "tar.gz", "zip"])
def test_a_missing_part_is_named(kind, tmp_path, caplog):
    parts = split(tmp_path, kind, "videos-", "-d", "-n4")
    parts[3].unlink()
    if kind == "zip":
        with pytest.raises(ConfigError, match="its part videos-03 is missing"):
            read_manifest(tmp_path / "in")
    else:
        *whole, error = contents(read_manifest(tmp_path / "in"))
        assert whole == VIDEOS[: len(whole)]
        assert "its part videos-03 is missing" in str(error)
        assert "its part videos-03 is missing" in caplog.text
    parts[1].unlink()
    with pytest.raises(ConfigError, match="its part videos-01 is missing"):
        read_manifest(tmp_path / "in")


def test_later_parts_without_their_first_are_not_passed_over(tmp_path):
    split(tmp_path, "zip", "set_part1_part")[0].unlink()
    pack(tmp_path / "in" / "set_part0.zip", FILES)
    with pytest.raises(ConfigError, match=r"set_part1_partab.* first part is missing"):
        read_manifest(tmp_path / "in")


def test_a_part_that_is_a_git_lfs_pointer_is_named(tmp_path, caplog):
    parts = split(tmp_path, "tar.gz", "x.tar.gz.")
    parts[1].write_bytes(LFS_POINTER)
    read_manifest(parts[0])
    assert "its part x.tar.gz.ab is only a Git LFS pointer" in caplog.text
    parts[0].write_bytes(LFS_POINTER)
    assert "git lfs pull" in str(contents(read_manifest(parts[0]))[0])


@pytest.mark.parametrize("kind", ["tar", "tar.gz"])
@pytest.mark.parametrize("lost_bytes", [100, 2048])
def test_an_incomplete_middle_part_gives_no_other_bytes(kind, lost_bytes, tmp_path, caplog):
    parts = split(tmp_path, kind, f"x.{kind}.", "-b", "25600")
    os.truncate(parts[1], 25600 - lost_bytes)
    found = contents(read_manifest(list(FILES), root=parts[0]))
    wrong = [each for each, video in zip(found, VIDEOS, strict=True) if each != video]
    assert {type(each) for each in wrong} == {DecodeError}
    assert f"its part x.{kind}.ab may be incomplete" in caplog.text


def test_a_changed_later_part_is_noticed(tmp_path):
    parts = split(tmp_path, "tar", "x.tar.")
    old = read_manifest(parts[0])
    as_text = [{"path": str(old[8]["path"])}]
    assert contents(as_text) == VIDEOS[8:]
    renamed = {name.replace("08", "09"): data for name, data in FILES.items()}
    (tmp_path / "new").mkdir()
    parts[3].write_bytes(split(tmp_path / "new", "tar", "x.tar.", files=renamed)[3].read_bytes())
    with pytest.raises(StorageError, match=r"x\.tar\.a. has changed"):
        contents(old[8:])
    assert contents(as_text)[0].kind == "missing"
    new = read_manifest(parts[0])
    assert new[8]["key"] == "clips_09"
    assert new[7]["path"].place.stamp != old[7]["path"].place.stamp
