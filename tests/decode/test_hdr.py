"""HDR video comes back as the ordinary pictures from which BT.2100's formulas have made it."""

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

from raypipe import ClipLoader, ClipSpec, ConfigError, Job, VideoReader, read_manifest
from raypipe.cli import main
from raypipe.cli.preview.samples import preview_manifest
from raypipe.compat import decord
from raypipe.job.inputs import JobInput
from tests.support.executors import make_pack
from tests.support.media import decode_in_order, remux
from tests.support.media.hdr import WHITE_NITS, nits_of, waves, write_hdr
from tests.support.media.joins import cat

PICTURES = waves()
ALL_FRAMES = {"frames": len(PICTURES), "audio": None}


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hdr")
    return {
        transfer: write_hdr(folder / f"{transfer}.mp4", nits_of(PICTURES), transfer)
        for transfer in ("hlg", "pq", "bt2020", "bt709")
    }


def levels_between(first, second):
    """Return the mean difference in the worst frame."""
    first, second = (torch.as_tensor(each).cpu().float() for each in (first, second))
    return (first - second).abs().mean(dim=(-3, -2, -1)).max().item()


def video_of(row, decoder="cpu", **settings):
    sample = ClipLoader(ClipSpec(**ALL_FRAMES | settings), decoder)(row)
    assert sample["decoder"] == decoder
    return sample["video"].permute(0, 2, 3, 1)


@pytest.mark.parametrize("transfer", ["hlg", "pq", "bt2020"])
def test_a_reader_gives_the_ordinary_pictures(transfer, decoder, clips):
    with VideoReader(clips[transfer], decoder) as reader:
        assert levels_between(reader[:], PICTURES) < 3
        assert levels_between(torch.stack(list(reader)), PICTURES) < 3
        assert reader.decoder == decoder
    with VideoReader(clips[transfer], decoder, tone_map=False) as reader:
        assert levels_between(reader[:], PICTURES) > 6


@pytest.mark.parametrize("transfer", ["hlg", "pq"])
@pytest.mark.parametrize("augment", [{}, {"random_resized_crop": True, "flip": 1}])
def test_a_sample_is_like_that_of_ordinary_video(transfer, augment, decoder, clips):
    def load(name):
        return video_of({"path": clips[name], "key": "k"}, decoder, size=64, augment=augment)

    assert levels_between(load(transfer), load("bt709")) < 3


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
    print(f"{transfer} on {decoder}: {direct:.1f} levels, and {packed:.1f} from a pack")
    assert max(direct, packed) < 8


@pytest.mark.parametrize("transfer", ["hlg", "pq"])
def test_highlights_still_rise(transfer, decoder, tmp_path):
    nits = np.geomspace(WHITE_NITS, 1000, 6)
    picture = np.broadcast_to(nits.repeat(32)[:, None], (160, 192, 3))
    path = write_hdr(tmp_path / "ramp.mp4", [picture], transfer)
    levels = video_of(path, decoder, frames=1, size=None)[0, 80, 16::32, 1].cpu().int()
    assert levels[0] > 230
    assert (levels.diff() > 0).all()
    assert levels[-1] < 255


def test_ordinary_video_and_the_old_look_are_a_plain_decodes(clips):
    assert np.array_equal(VideoReader(clips["bt709"], "cpu")[:], decode_in_order(clips["bt709"]))
    plain = decode_in_order(clips["hlg"])
    assert np.array_equal(VideoReader(clips["hlg"], "cpu", tone_map=False)[:], plain)
    assert np.array_equal(video_of(clips["hlg"], size=None, tone_map=False), plain)
    assert np.array_equal(decord.VideoReader(str(clips["hlg"]))[:].asnumpy(), plain)


def test_16_bits_have_the_same_tones(clips):
    deep = VideoReader(clips["pq"], "cpu", bit_depth=16)[:].numpy()
    assert np.abs(deep / 257 - VideoReader(clips["pq"], "cpu")[:].numpy()).max() < 1
    assert len(np.unique(deep)) > 1000


def test_broadcast_hlg_is_known_by_its_preferred_transfer_function(decoder, clips, tmp_path):
    path = tmp_path / "broadcast.ts"
    with av.open(clips["hlg"]) as old, av.open(path, "w") as new:
        source = old.streams.video[0]
        stream = new.add_stream_from_template(source, opaque=True)
        retag = "hevc_mp4toannexb,hevc_metadata=transfer_characteristics=14"
        edit = av.BitStreamFilterContext(retag, source, stream)
        for packet in (each for read in old.demux() if read.size for each in edit.filter(read)):
            packet.stream = stream
            new.mux(packet)
    with av.open(path) as container:
        assert container.streams.video[0].codec_context.color_trc == 14
    assert levels_between(video_of(path, decoder, size=None), PICTURES) < 3


@pytest.mark.parametrize("order", [("hlg", "bt709"), ("bt709", "pq"), ("hlg", "pq")])
def test_each_part_of_a_joined_recording_has_its_own_tones(order, clips, tmp_path):
    parts = [remux(clips[name], tmp_path / f"{name}.ts") for name in order]
    frames = VideoReader(cat(tmp_path / "joined.ts", parts), "cpu")[:]
    assert levels_between(frames, np.concatenate([PICTURES, PICTURES])) < 3


def test_a_pack_is_tone_mapped_once(decoder, clips, tmp_path):
    make_pack([clips["hlg"], clips["pq"], clips["bt709"]], tmp_path, decoder)
    hlg, pq, ordinary = read_manifest(tmp_path)
    for row in (hlg, pq, ordinary):
        assert levels_between(video_of(row, size=None), PICTURES) < 5
    assert torch.equal(video_of(ordinary, tone_map=False), video_of(ordinary))
    with pytest.raises(ConfigError, match="was tone-mapped when it was packed"):
        video_of(hlg, tone_map=False)


@pytest.mark.parametrize("settings", [{"tone_map": False}, {"clip": {"tone_map": False}}])
def test_a_pack_may_keep_the_old_look(settings, clips, tmp_path, caplog):
    make_pack([clips["pq"]], tmp_path, **settings)
    (row,) = read_manifest(tmp_path)
    flat = video_of(row, size=None, tone_map=False)
    assert levels_between(flat, decode_in_order(clips["pq"])) < 4
    assert "washed out" not in caplog.text
    assert torch.equal(video_of(row, size=None), flat)
    assert "washed out" in caplog.text
    with pytest.raises(ConfigError, match="tone_map"):
        make_pack([clips["pq"]], tmp_path)


def test_probe_and_its_survey_report_the_picture_format(clips, awkward, tmp_path, capsys):
    paths = [clips["hlg"], clips["pq"], awkward / "plain.mp4", awkward / "interlaced.ts"]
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


def test_the_preview_is_tone_mapped(clips):
    job = Job(manifest=[clips["pq"]], clip=ALL_FRAMES | {"size": None}, decoder="cpu")
    page = preview_manifest(JobInput.load(job), 1)
    first = re.search(r'base64,([^"]+)"', page)[1]
    shown = Image.open(io.BytesIO(base64.b64decode(first))).convert("RGB")
    assert (
        levels_between(np.array(shown), np.array(Image.fromarray(PICTURES[0]).resize(shown.size)))
        < 6
    )
