"""`raypipe pack` as a job, and its output as the manifest of another."""

import json
import shutil

import pytest

from raypipe import ClipDataset, ClipSpec, read_shards
from tests.support.archives import pack
from tests.support.jobs import (
    SMALL,
    WITHOUT_RAY,
    raypipe,
    results_in,
    started,
    wait_for,
    write_manifest,
)

pytestmark = pytest.mark.ray
NAMES = ["plain.mp4", "vfr.mp4", "broadcast.ts", "no_audio.mp4", "vp9.webm", "surround.mp4"]


def everything_in(out):
    indexes = {file.name: file.read_bytes() for file in (out / "_pack_index").iterdir()}
    return results_in(out) | indexes


def test_a_killed_or_retried_pack_has_the_same_bytes_and_is_a_manifest(awkward, tmp_path):
    archive = pack(tmp_path / "a.tar", {name: (awkward / name).read_bytes() for name in NAMES})
    late = shutil.copy(awkward / "hevc.mp4", tmp_path / "late.mp4")
    rows = [{"path": name, "label": at} for at, name in enumerate([NAMES[0], late, *NAMES[1:]] * 3)]
    manifest = write_manifest(tmp_path / "m.jsonl", rows)
    whole, out = tmp_path / "whole", tmp_path / "out"
    flags = ["--root", archive, "--short-side=128", "--shard-size=2", "--decoder=cpu"]
    printed = raypipe("pack", manifest, whole, *flags, program=WITHOUT_RAY).stdout
    assert "times the size of its sources" in printed

    late.rename(tmp_path / "away")
    with started("pack", manifest, out, *flags, "--set=max_actors=1") as command:
        wait_for(lambda: list(out.glob("_receipts/*")), "a shard")
        command.kill_all()
    assert json.loads(raypipe("status", out, "--json").stdout)["pending"]
    (tmp_path / "away").rename(late)
    raypipe("pack", manifest, out, *flags, "--retry-failed", program=WITHOUT_RAY)
    assert everything_in(out) == everything_in(whole)
    assert not (out / "_scratch").exists()
    assert "pack.crf was 23" in raypipe("pack", manifest, out, *flags, "--crf=30", expect=2).stderr
    raypipe("verify", out)
    raypipe("preview", out)
    assert "PSNR" in (out / "_preview.html").read_text()

    raypipe("run", out, tmp_path / "samples", *SMALL, program=WITHOUT_RAY)
    sources = ClipDataset(manifest, ClipSpec(frames=4, size=32), root=archive)
    for sample, expected in zip(read_shards(tmp_path / "samples"), sources, strict=True):
        assert (sample["key"], sample["label"]) == (expected["key"], expected["label"])
        assert sample["timestamps"].equal(expected["timestamps"])
