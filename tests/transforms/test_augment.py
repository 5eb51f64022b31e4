"""Augmentation, against torchvision applied to a plain decode."""

import functools
import random

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional

from raypipe import Augment, ClipLoader, ClipSpec, Job, VideoReader
from raypipe.config.augment import ColorJitter
from raypipe.transforms import values
from tests.support.media import Clip, Video


def load(path, decoder="cpu", epoch=0, **settings):
    return ClipLoader(ClipSpec(**{"frames": 3, "size": 96, "audio": None} | settings), decoder)(
        path, epoch
    )


@pytest.mark.parametrize(
    "video",
    [
        Video(),
        Video(clockwise=90, matrix="bt709"),
        Video(clockwise=270, mirrored=True, full_range=True),
        Video(codec="libx265", pix_fmt="yuv420p10le", pixel_aspect=2),
        Video(codec="libx264", pix_fmt="yuv444p", size=(321, 241)),
    ],
)
@pytest.mark.parametrize("crop", ["random_resized_crop", "random_crop"])
def test_a_crop_is_the_box_that_it_names(crop, video, make_clip, decoder):
    path = make_clip(Clip("a.mp4", video=video))
    whole, boxes = VideoReader(path, "cpu"), set()
    for epoch in range(4):
        sample = load(path, decoder, epoch, size=(64, 80), augment={crop: True, "flip": 0.5})
        boxes.add(box := tuple(sample["crop_box"].round().int().tolist()))
        frames = whole.get_batch(sample["frame_indices"]).permute(0, 3, 1, 2)
        expected = functional.resized_crop(frames, *box, (64, 80))
        expected = expected.flip(-1) if sample["flipped"] else expected
        assert (sample["video"].float() - expected).abs().mean(dim=(1, 2, 3)).max() < 3
    assert len(boxes) > 1


def test_draws_are_spread_as_torchvisions_are(awkward):
    spec = ClipSpec(frames=1, sampler="window", windows=400, size=8, audio=None)
    augment = Augment(random_resized_crop=True, flip=0.25)
    sample = ClipLoader(spec.model_copy(update={"augment": augment}), "cpu")(awkward / "plain.mp4")
    torch.manual_seed(0)
    draw = v2.RandomResizedCrop.get_params
    theirs = torch.tensor(
        [draw(torch.empty(240, 320), (0.08, 1), (3 / 4, 4 / 3)) for _ in range(2000)]
    )
    for moment in (torch.mean, torch.std):
        torch.testing.assert_close(
            moment(sample["crop_box"], 0), moment(theirs.float(), 0), atol=8, rtol=0
        )
    assert 70 < sample["flipped"].sum() < 130


def test_draws_repeat_and_leave_the_frames_alone(awkward):
    augment = {"random_resized_crop": True, "color_jitter": True}
    first, again, later = (
        load(awkward / "plain.mp4", epoch=epoch, sampler="segments", augment=augment)
        for epoch in (1, 1, 2)
    )
    assert torch.equal(first["video"], again["video"])
    assert not torch.equal(first["crop_box"], later["crop_box"])
    plain = load(awkward / "plain.mp4", epoch=1, sampler="segments")
    assert torch.equal(first["frame_indices"], plain["frame_indices"])


@pytest.mark.parametrize("seed", range(4))
def test_colour_jitter_is_torchvisions(seed):
    generator = np.random.default_rng(seed)
    frames = torch.from_numpy(generator.integers(0, 256, (2, 3, 16, 16), np.uint8))
    steps, expected = values.draw_jitter(ColorJitter(hue=0.5), generator), frames / 255
    for name, amount in steps:
        expected = getattr(functional, f"adjust_{name}")(expected, amount)
    assert len(steps) == 4
    assert (values.jitter(frames, steps) - 255 * expected).abs().max() < 0.6


def test_one_jitter_serves_the_whole_clip(awkward):
    row = {"path": awkward / "plain.mp4", "indices": [7] * 5}
    video = load(row, sampler="indices", frames=5, augment={"color_jitter": True})["video"]
    assert (video == video[0]).all()
    assert not torch.equal(video, load(row, sampler="indices", frames=5)["video"])


@pytest.mark.parametrize(("layout", "axes"), [("TCHW", "tchw"), ("CTHW", "cthw"), ("THWC", "thwc")])
def test_normalising_and_layouts(layout, axes, awkward):
    plain = load(awkward / "plain.mp4", frames=2)["video"]
    video = load(awkward / "plain.mp4", frames=2, augment={"normalize": True, "layout": layout})[
        "video"
    ]
    expected = functional.normalize(plain / 255, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    torch.testing.assert_close(video, torch.einsum(f"tchw->{axes}", expected))
    assert video.is_contiguous()


def test_audio_masks_zero_whole_bands(awkward):
    plain, widths = load(awkward / "plain.mp4", audio="ast")["audio"], set()
    for epoch in range(5):
        augment = {"time_mask": 192, "frequency_mask": {"width": 20, "count": 2}}
        audio = load(awkward / "plain.mp4", epoch=epoch, audio="ast", augment=augment)["audio"]
        bins, frames = (audio == 0).all(dim=1), (audio == 0).all(dim=0)
        assert torch.equal(audio, plain.masked_fill(bins[:, None] | frames, 0))
        assert bins.sum() <= 40
        widths.add(int(frames.sum()))
    assert 1 < len(widths) <= max(widths) <= 192


def test_a_built_in_function_with_arguments_is_a_transform(awkward):
    mirrored = load(awkward / "plain.mp4", video_transform=functools.partial(torch.flip, dims=[3]))
    assert torch.equal(mirrored["video"], load(awkward / "plain.mp4")["video"].flip(3))


def test_a_users_transforms_are_seeded_and_built_once(awkward):
    built = []

    class Embed:
        def __init__(self):
            built.append(self)

        def __call__(self, sample):
            draws = [random.random(), np.random.random()]
            return {"embedding": sample["video"].float().mean(dim=(2, 3)), "draws": draws}

    spec = ClipSpec(frames=2, video_transform=v2.RandomResizedCrop(32), transform=Embed)
    loader, state = ClipLoader(spec, "cpu"), torch.get_rng_state()
    first, again, later = (loader(awkward / "plain.mp4", epoch) for epoch in (0, 0, 1))
    assert (len(built), first["key"], "video" in first) == (1, "plain", False)
    assert torch.equal(first["embedding"], again["embedding"])
    assert not torch.equal(first["embedding"], later["embedding"])
    assert first["draws"] == again["draws"] != later["draws"]
    assert torch.equal(state, torch.get_rng_state())


def test_a_job_tells_one_transform_from_another():
    specs = [ClipSpec(video_transform=v2.CenterCrop(side)) for side in (8, 8, 9)]
    first, same, other = (spec.model_dump(mode="json") for spec in specs)
    assert first == same != other


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clip": {"size": None, "augment": {"random_crop": True}}}, "needs a size"),
        ({"clip": {"audio": "waveform", "augment": {"frequency_mask": 4}}}, "no frequency axis"),
        ({"clip": {"frames": 0, "augment": {"flip": "true"}}}, "none to augment"),
        ({"clip": {"augment": {"normalize": "true"}}, "frame_format": "jpeg"}, "no normalize"),
        ({"clip": {"augment": {"colour_jitter": True}}}, "did you mean 'color_jitter'"),
        ({"clip": {"flow": "raft"}}, "should be 'dis'"),
        ({"split_seconds": "0"}, "above 0"),
    ],
)
def test_contradictions_are_refused(settings, message):
    with pytest.raises(ValidationError, match=message):
        Job(manifest="m", **settings)


def test_a_picture_is_not_scaled_to_one_twice(awkward):
    to_float = v2.ToDtype(torch.float32, scale=True)
    with pytest.raises(TypeError, match="normalize takes uint8"):
        load(awkward / "plain.mp4", video_transform=to_float, augment={"normalize": True})
