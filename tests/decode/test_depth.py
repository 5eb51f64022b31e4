"""With `bit_depth=16`, grey video keeps the codes that were written."""

import numpy as np
import pytest
import torch

from raypipe import (
    ClipLoader,
    ClipSpec,
    VideoReader,
)
from tests.support.media import decode_in_order
from tests.support.media.hdr import random_codes, write_grey
from tests.support.ranks import local_rank

DEEP = {"frames": 3, "size": None, "audio": None, "bit_depth": 16}


CODES = random_codes(16)


def assert_codes(video, codes):
    assert video.dtype == torch.uint16
    assert np.array_equal(video.cpu(), np.stack([codes] * 3, axis=1))


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "bits"),
    [
        ("a.mkv", "ffv1", "gray16le", 16),
        ("a.mkv", "ffv1", "gray14le", 14),
        ("a.mov", "png", "gray16be", 16),
        ("a.mp4", "libx265", "gray12le", 12),
        ("a.mp4", "libx264", "gray10le", 10),
    ],
)
def test_the_codes_are_intact(name, codec, pixel_format, bits, decoder, tmp_path):
    codes = random_codes(bits)
    path = write_grey(tmp_path / name, codes, codec, pixel_format)
    with VideoReader(path, decoder, bit_depth=16) as reader:
        assert_codes(reader[:].permute(0, 3, 1, 2), codes)
        assert_codes(torch.stack(list(reader)).permute(0, 3, 1, 2), codes)
    assert_codes(ClipLoader(ClipSpec(**DEEP), decoder)(path)["video"], codes)


def test_flips_crops_and_scaling_keep_the_unit(depth_map, tmp_path):
    def load(path, **settings):
        return ClipLoader(ClipSpec(**DEEP | settings), "cpu")(path)["video"]

    assert_codes(load(depth_map, augment={"flip": 1}), CODES[..., ::-1])
    assert_codes(load(depth_map, size=48), CODES[..., 9:57])
    flat = write_grey(tmp_path / "flat.mkv", np.full_like(CODES, 1030), "ffv1", "gray12le")
    for augment in ({}, {"random_resized_crop": True}):
        assert_codes(load(flat, size=20, augment=augment), np.full((3, 20, 20), 1030))


def test_8_bits_come_with_one_warning(depth_map, caplog):
    loader = ClipLoader(ClipSpec(**DEEP | {"bit_depth": 8}), "cpu")
    for _ in range(2):
        assert np.array_equal(loader(depth_map)["video"][:, 0], decode_in_order(depth_map)[..., 0])
    (warning,) = caplog.messages
    assert "depth.mkv: its 16-bit grey values are cut to 8 bits" in warning


def test_colour_video_fills_the_16_bits(awkward):
    deep = VideoReader(awkward / "plain.mp4", "cpu", bit_depth=16)[:2].numpy()
    assert np.abs(deep / 257 - decode_in_order(awkward / "plain.mp4")[:2]).mean() < 2


@pytest.mark.parametrize("decode_in", ["actors", "trainer"])
def test_batches_keep_the_codes(decode_in, nvdec, depth_map, awkward):
    paths = [depth_map, awkward / "empty.mp4", awkward / "plain.mp4"]
    (batch,), _ = local_rank(paths, ClipSpec(**DEEP | {"size": (48, 66)}), decode_in, nvdec)
    assert batch["ok"].tolist()[:3] == [True, False, True]
    assert_codes(batch["video"][0], CODES)
    assert batch["video"][2].float().max() > 50_000
