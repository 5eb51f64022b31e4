"""HDR video comes back as the ordinary pictures from which BT.2100's formulas have made it."""

import av
import numpy as np
import pytest
import torch

from raypipe import ClipLoader, ClipSpec, DecodeError, VideoReader
from raypipe.cli.probe import probe
from raypipe.compat import decord
from tests.support.media import decode_in_order, remux
from tests.support.media.hdr import WHITE_NITS, nits_of, waves, with_dolby_vision, write_hdr
from tests.support.media.joins import cat

PICTURES = waves()
ALL_FRAMES = {"frames": len(PICTURES), "audio": None}


def levels_between(first, second):
    """Return the mean difference in the worst frame."""
    first, second = (torch.as_tensor(each).cpu().float() for each in (first, second))
    return (first - second).abs().mean(dim=(-3, -2, -1)).max().item()


def video_of(row, decoder="cpu", **settings):
    sample = ClipLoader(ClipSpec(**ALL_FRAMES | settings), decoder)(row)
    assert sample["decoder"] == decoder, sample["fallback_reason"]
    return sample["video"].permute(0, 2, 3, 1)


@pytest.mark.parametrize("transfer", ["hlg", "pq", "bt2020"])
def test_a_reader_gives_the_ordinary_pictures(transfer, decoder, hdr_clips):
    with VideoReader(hdr_clips[transfer], decoder) as reader:
        assert levels_between(reader[:], PICTURES) < 3
        assert levels_between(torch.stack(list(reader)), PICTURES) < 3
        assert reader.decoder == decoder
    with VideoReader(hdr_clips[transfer], decoder, tone_map=False) as reader:
        assert levels_between(reader[:], PICTURES) > 6


@pytest.mark.parametrize("transfer", ["hlg", "pq"])
@pytest.mark.parametrize("augment", [{}, {"random_resized_crop": True, "flip": 1}])
def test_a_sample_is_like_that_of_ordinary_video(transfer, augment, decoder, hdr_clips):
    def load(name):
        return video_of({"path": hdr_clips[name], "key": "k"}, decoder, size=64, augment=augment)

    assert levels_between(load(transfer), load("bt709")) < 3


@pytest.mark.parametrize("transfer", ["hlg", "pq"])
def test_highlights_still_rise(transfer, decoder, tmp_path):
    nits = np.geomspace(WHITE_NITS, 1000, 6)
    picture = np.broadcast_to(nits.repeat(32)[:, None], (160, 192, 3))
    path = write_hdr(tmp_path / "ramp.mp4", [picture] * 3, transfer)
    levels = video_of(path, decoder, frames=1, size=None)[0, 80, 16::32, 1].cpu().int()
    assert levels[0] > 230
    assert (levels.diff() > 0).all()
    assert levels[-1] < 255


@pytest.mark.parametrize("transfer", ["hlg", "pq"])
def test_a_bright_sky_keeps_its_colour(transfer, decoder, tmp_path):
    blue = np.array([150, 200, 255])
    picture = np.broadcast_to(3 * nits_of(blue), (160, 192, 3))
    path = write_hdr(tmp_path / "sky.mp4", [picture] * 3, transfer)
    levels = video_of(path, decoder, size=32)[0, 16, 16].cpu().numpy()
    assert levels / levels.max() == pytest.approx(blue / 255, abs=0.02)


def test_ordinary_video_and_the_old_look_are_a_plain_decodes(hdr_clips):
    assert np.array_equal(
        VideoReader(hdr_clips["bt709"], "cpu")[:], decode_in_order(hdr_clips["bt709"])
    )
    plain = decode_in_order(hdr_clips["hlg"])
    assert np.array_equal(VideoReader(hdr_clips["hlg"], "cpu", tone_map=False)[:], plain)
    assert np.array_equal(video_of(hdr_clips["hlg"], size=None, tone_map=False), plain)
    assert np.array_equal(decord.VideoReader(str(hdr_clips["hlg"]))[:].asnumpy(), plain)


def test_16_bits_have_the_same_tones(hdr_clips):
    deep = VideoReader(hdr_clips["pq"], "cpu", bit_depth=16)[:].numpy()
    assert np.abs(deep / 257 - VideoReader(hdr_clips["pq"], "cpu")[:].numpy()).max() < 1
    assert len(np.unique(deep)) > 1000


def test_broadcast_hlg_is_known_by_its_preferred_transfer_function(decoder, tmp_path):
    path = tmp_path / "broadcast.mp4"
    write_hdr(path, nits_of(PICTURES), "hlg", is_broadcast=True)
    with av.open(path) as container:
        assert container.streams.video[0].codec_context.color_trc == 14
    assert levels_between(video_of(path, decoder, size=None), PICTURES) < 3


@pytest.mark.parametrize(
    "order", [("hlg", "bt709"), ("bt709", "hlg"), ("hlg", "pq"), ("pq", "hlg")]
)
def test_each_part_of_a_joined_recording_has_its_own_tones(order, hdr_clips, tmp_path):
    parts = [remux(hdr_clips[name], tmp_path / f"{name}.ts") for name in order]
    with VideoReader(cat(tmp_path / "joined.ts", parts), "cpu") as reader:
        for number in (4, 1, 5, 0):
            assert levels_between(reader[number], PICTURES[number % 3]) < 3
        assert levels_between(reader[:], np.concatenate([PICTURES, PICTURES])) < 3


@pytest.mark.parametrize("extension", ["mp4", "mkv"])
def test_dolby_vision_5_is_refused(extension, decoder, hdr_clips, tmp_path):
    path = with_dolby_vision(hdr_clips["bt709"], tmp_path / "dolby.mp4", 5, compatibility=0)
    if extension == "mkv":
        path = remux(path, tmp_path / "dolby.mkv")
    with pytest.raises(DecodeError, match=r"Dolby Vision profile 5.*tone_map") as caught:
        video_of(path, decoder)
    assert caught.value.kind == "unsupported"
    with pytest.raises(DecodeError, match="Dolby Vision"):
        next(iter(VideoReader(path, decoder)))
    assert levels_between(video_of(path, decoder, size=None, tone_map=False), PICTURES) < 3
    assert probe(path)["transfer"] == "dolby-vision"


def test_the_dolby_vision_of_phones_is_read_as_hlg(hdr_clips, tmp_path):
    path = with_dolby_vision(hdr_clips["hlg"], tmp_path / "phone.mp4", 8, compatibility=4)
    assert levels_between(video_of(path, size=None), PICTURES) < 3
