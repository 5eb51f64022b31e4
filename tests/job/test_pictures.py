"""HDR video and depth maps in packs, shards, surveys and previews."""

import base64
import io
import itertools
import json
import re

import av
import numpy as np
import pytest
import torch
from PIL import Image

from raypipe import (
    ClipLoader,
    ClipSpec,
    ConfigError,
    Job,
    ShardDataset,
    read_manifest,
    read_shards,
)
from raypipe.cli import main
from raypipe.cli.preview.samples import preview_manifest
from raypipe.job.inputs import JobInput
from raypipe.shards.output import Output
from tests.decode.test_depth import CODES, DEEP, assert_codes
from tests.decode.test_hdr import ALL_FRAMES, PICTURES, levels_between, video_of
from tests.support.executors import make_pack
from tests.support.media import Clip, Video, decode_in_order
from tests.support.media.hdr import nits_of, write_hdr
from tests.support.shards import write_shards


@pytest.mark.parametrize("transfer", ["hlg", "pq"])
def test_a_real_clip_comes_back(transfer, decoder, shared, tmp_path):
    with av.open(shared / "media" / "real" / "vggsound_360p.mp4") as container:
        frames = itertools.islice(container.decode(video=0), 0, 90, 30)
        pictures = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
    path = write_hdr(tmp_path / "real.mp4", nits_of(pictures), transfer)
    make_pack([path], tmp_path / "pack", decoder, short_side=360)
    direct = levels_between(video_of(path, decoder, frames=3, size=None), pictures)
    (row,) = read_manifest(tmp_path / "pack")
    packed = levels_between(video_of(row, frames=3, size=None), pictures)
    assert max(direct, packed) < 8


def test_a_pack_is_tone_mapped_once(decoder, hdr_clips, tmp_path):
    make_pack([hdr_clips["hlg"], hdr_clips["pq"], hdr_clips["bt709"]], tmp_path, decoder)
    hlg, pq, ordinary = read_manifest(tmp_path)
    for row in (hlg, pq, ordinary):
        assert levels_between(video_of(row, size=None), PICTURES) < 5
    assert torch.equal(video_of(ordinary, tone_map=False), video_of(ordinary))
    with pytest.raises(ConfigError, match="was tone-mapped when it was packed"):
        video_of(hlg, tone_map=False)


@pytest.mark.parametrize("settings", [{"tone_map": False}, {"clip": {"tone_map": False}}])
def test_a_pack_may_keep_the_old_look(settings, hdr_clips, tmp_path, caplog):
    make_pack([hdr_clips["pq"]], tmp_path, **settings)
    (row,) = read_manifest(tmp_path)
    flat = video_of(row, size=None, tone_map=False)
    assert levels_between(flat, decode_in_order(hdr_clips["pq"])) < 4
    assert "washed out" not in caplog.text
    assert torch.equal(video_of(row, size=None), flat)
    assert "washed out" in caplog.text
    with pytest.raises(ConfigError, match="tone_map"):
        make_pack([hdr_clips["pq"]], tmp_path)


def test_probe_and_its_survey_report_the_picture_format(
    hdr_clips, awkward, make_clip, tmp_path, capsys
):
    interlaced = make_clip(Clip("interlaced.ts", video=Video(params="tff=1"), audio=None))
    paths = [hdr_clips["hlg"], hdr_clips["pq"], awkward / "plain.mp4", interlaced]
    expected = [("hlg", 10, False), ("pq", 10, False), ("unknown", 8, False), ("unknown", 8, True)]
    assert main(["probe", "--json", *map(str, paths)]) == 0
    found = map(json.loads, capsys.readouterr().out.splitlines())
    assert [(each["transfer"], each["bit_depth"], each["interlaced"]) for each in found] == expected

    (tmp_path / "list.txt").write_text("".join(f"{path}\n" for path in paths))
    assert main(["probe", str(tmp_path / "list.txt"), "--write", str(tmp_path / "s.parquet")]) == 0
    assert "1 are interlaced" in capsys.readouterr().out
    names = ("source_transfer", "source_bit_depth", "source_interlaced")
    rows = read_manifest(tmp_path / "s.parquet")
    assert [tuple(row[name] for name in names) for row in rows] == expected


def test_the_preview_is_tone_mapped(hdr_clips):
    job = Job(manifest=[hdr_clips["pq"]], clip=ALL_FRAMES | {"size": None}, decoder="cpu")
    page = preview_manifest(JobInput.load(job), 1)
    first = re.search(r'base64,([^"]+)"', page)[1]
    shown = Image.open(io.BytesIO(base64.b64decode(first))).convert("RGB")
    assert (
        levels_between(np.array(shown), np.array(Image.fromarray(PICTURES[0]).resize(shown.size)))
        < 6
    )


@pytest.mark.parametrize(
    "settings", [{"format": "parquet"}, {"format": "webdataset"}, {"array_format": "arrow"}]
)
def test_shards_keep_the_codes(settings, depth_map, awkward, tmp_path):
    write_shards(tmp_path, awkward, [{"path": str(depth_map)}], ClipSpec(**DEEP), **settings)
    (sample,) = read_shards(tmp_path)
    assert_codes(sample["video"], CODES)
    assert_codes(ShardDataset(tmp_path, augment={"flip": 1})[0]["video"], CODES[..., ::-1])
    cropped = ShardDataset(tmp_path, augment={"random_resized_crop": True}, size=8)[0]["video"]
    assert cropped.dtype == torch.uint16
    assert cropped.float().mean() == pytest.approx(CODES.mean(), rel=0.1)
    with pytest.raises(ConfigError, match="need 8-bit frames"):
        ShardDataset(tmp_path, augment={"normalize": True})[0]


def test_a_pack_refuses_deep_grey_video_unless_told_to_cut_it(depth_map, awkward, tmp_path):
    make_pack([depth_map, awkward / "one_frame.mp4"], tmp_path / "refused")
    (failure,) = Output.open(tmp_path / "refused").failures
    assert "depth.mkv: it is 16-bit grey video" in str(failure)
    make_pack([depth_map], tmp_path / "cut", cut_to_8_bits=True)
    (row,) = read_manifest(tmp_path / "cut")
    with pytest.raises(ConfigError, match="a pack holds only 8 bits"):
        ClipLoader(ClipSpec(**DEEP), "cpu")(row)
