"""Sizes, lengths and crops, against torchvision on a plain decode."""

import random
from fractions import Fraction

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional

from raypipe import ClipLoader, ClipSpec, DecodeError, collate
from raypipe.decode.geometry import Shape
from raypipe.transforms.sizes import frame_size
from tests.support.media import Audio, Clip, Video, numbers_in
from tests.support.reference import assert_close

SHAPES = [(144, 256), (256, 144)]


def load(path, decoder="cpu", **settings):
    return ClipLoader(ClipSpec(**{"audio": None} | settings), decoder)(path)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_short_side_is_resize_and_then_center_crop(textured, decoder, shape, interpolation):
    path, frames = textured(*shape)
    settings = {"frames": 3, "short_side": 101, "interpolation": interpolation}
    cropped, whole = (load(path, decoder, size=size, **settings) for size in (80, None))
    mode = InterpolationMode(interpolation)
    expected = functional.resize(frames[whole["frame_indices"]], [101], mode)
    assert_close(whole["video"], expected)
    assert_close(cropped["video"], functional.center_crop(expected, [80, 80]))
    assert whole["frame_size"].tolist() == list(expected.shape[-2:])
    assert "frame_size" not in cropped


def test_bicubic_is_nearer_to_bicubic_than_to_bilinear(textured, decoder):
    path, frames = textured(144, 256)
    sample = load(path, decoder, frames=2, size=(45, 80), interpolation="bicubic")
    chosen = frames[sample["frame_indices"]]
    assert_close(sample["video"], functional.resize(chosen, [45], InterpolationMode.BICUBIC))
    with pytest.raises(AssertionError):
        assert_close(sample["video"], functional.resize(chosen, [45]))


@pytest.mark.parametrize("shape", SHAPES)
def test_three_crops_run_along_the_long_side(textured, decoder, shape):
    path, frames = textured(*shape)
    window = {"sampler": "window", "frames": 2, "windows": 2, "position": "center", "size": 72}
    sample = load(path, decoder, crops=3, **window)
    assert sample["frame_indices"].tolist() == [[0, 1]] * 3 + [[10, 11]] * 3
    axis = 3 if shape[1] > shape[0] else 2
    for at, numbers in enumerate(sample["frame_indices"]):
        scaled = functional.resize(frames[numbers], [72])
        assert_close(sample["video"][at], scaled.narrow(axis, [0, 28, 56][at % 3], 72))
    assert sample["video"][1::3].equal(load(path, decoder, **window)["video"])


def test_three_crops_of_a_turned_video_are_those_of_the_upright_one(make_clip, decoder):
    path = make_clip(Clip("a.mp4", video=Video(clockwise=90, mirrored=True), audio=None))
    upright = load(path, decoder, frames=1, size=None, short_side=60)["video"]
    crops = load(path, decoder, frames=1, size=60, crops=3)["video"]
    assert upright.shape[-2:] == (80, 60)
    for crop, top in zip(crops, (0, 10, 20), strict=True):
        assert crop.equal(upright[:, :, top : top + 60])


def test_each_crop_has_its_windows_audio(awkward):
    settings = {"sampler": "window", "windows": 2, "size": 32, "audio": "waveform"}
    plain, cropped = (load(awkward / "plain.mp4", crops=crops, **settings) for crops in (1, 3))
    assert cropped["audio"].equal(plain["audio"].repeat_interleave(3, 0))


@pytest.mark.parametrize(("shape", "bucket"), [((144, 256), (64, 96)), ((256, 144), (96, 64))])
def test_the_nearest_bucket_is_covered_and_cropped(textured, decoder, shape, bucket):
    path, frames = textured(*shape)
    sample = load(path, decoder, frames=2, buckets=[(64, 96), "80x80", [96, 64], (32, 160)])
    scaled = functional.resize(frames[sample["frame_indices"]], [64])
    assert_close(sample["video"], functional.center_crop(scaled, list(bucket)))
    assert tuple(sample["frame_size"].tolist()) == bucket


def test_a_pixel_budget_is_kept_by_every_shape():
    draw = random.Random(0)
    for _ in range(2000):
        multiple = draw.choice([1, 14, 28, 32])
        most = draw.randint(multiple**2, 500_000)
        least = draw.choice([None, draw.randint(1, most)])
        spec = ClipSpec(max_pixels=most, min_pixels=least, size_multiple=multiple)
        height, width = frame_size(spec, Shape(*(int(2 ** draw.uniform(1, 13)) for _ in "hw")))
        assert 0 < height * width <= most
        assert height % multiple == width % multiple == 0


def test_a_batch_of_unlike_shapes_says_each_real_size(textured):
    samples = [load(textured(*each)[0], frames=1, size=None, short_side=36) for each in SHAPES]
    batch = collate(samples)
    assert batch["video"].shape == (2, 1, 3, 64, 64)
    assert batch["frame_size"].tolist() == [[36, 64], [64, 36]]


@pytest.mark.parametrize(
    ("settings", "numbers"),
    [
        ({"fps": 2, "max_frames": 6}, [0, 12, 25, 37, 50, 62]),
        ({"fps": 2, "max_frames": 3}, [12, 37, 62]),
        ({"fps": 0.5, "min_frames": 3}, [12, 37, 62]),
        ({"fps": 2, "frame_count": "4k+1"}, [0, 12, 25, 37, 50]),
        ({"fps": 5, "max_frames": 8, "frame_count": "4k+1"}, [7, 22, 37, 52, 67]),
        ({"fps": 1, "frame_count": "even"}, [0, 25]),
        ({"fps": 0.1, "frame_count": "even"}, [18, 56]),
        ({"sampler": "linspace", "frames": 3}, [0, 37, 74]),
        ({"sampler": "linspace", "fps": 1.9, "frame_count": "even"}, [0, 25, 49, 74]),
        ({"sampler": "linspace", "fps": 100}, list(range(75))),
    ],
)
def test_lengths(make_clip, settings, numbers):
    sample = load(make_clip(Clip("a.mp4", audio=None)), size=(48, 64), **settings)
    assert numbers_in(sample["video"]) == sample["frame_indices"].tolist() == numbers
    assert sample["frame_valid"].all()


def test_too_few_frames_for_the_rule_are_padded(make_clip):
    path = make_clip(Clip("a.mp4", video=Video(holds=(1,)), audio=None))
    assert load(path, fps=2, frame_count="even")["frame_valid"].tolist() == [True, False]
    with pytest.raises(DecodeError, match="1 of the 2 frames"):
        load(path, fps=2, frame_count="even", pad="error")


def test_metadata_describes_the_whole_source_even_for_a_span(make_clip):
    video = Video(size=(64, 48), tick=Fraction(1, 5), holds=(1,) * 250, gop=5, clockwise=90)
    path = make_clip(Clip("long.mp4", video=video, audio=None))
    sample = load({"path": path, "start": 40, "end": 42}, frames=2, size=None, metadata=True)
    names = ("fps", "frames", "duration", "height", "width")
    assert [sample[f"source_{name}"] for name in names] == [5, 250, 50, 64, 48]
    assert sample["frame_size"].tolist() == [64, 48]


@pytest.mark.parametrize(
    ("audio", "length"),
    [("whisper", 400), ("ast", 398), ("beats", 398), ("waveform", 64_000), ("vggish", 4)],
)
def test_metadata_says_how_much_of_the_audio_is_sound(make_clip, audio, length):
    sound = Audio("pcm_s16le", rate=16_000, end=4)
    heard, silent = (make_clip(Clip("a.mov", audio=each)) for each in (sound, None))
    samples = [load(each, size=16, audio=audio, metadata=True) for each in (heard, silent)]
    assert collate(samples)["audio_valid_length"].tolist() == [length, 0]


def test_the_limit_on_a_samples_size_counts_crops_and_views(awkward):
    with pytest.raises(ValidationError, match="at most 100,000 frames"):
        ClipSpec(frames=40_000, crops=3)
    with pytest.raises(ValidationError, match="at most 100,000 frames"):
        ClipSpec(frames=60_000, views={"a": {}, "b": {}})
    for settings in ({"crops": 3}, {"views": {"a": {}, "b": {}, "c": {}}}):
        with pytest.raises(DecodeError, match="2,700,000,000 bytes"):
            load(awkward / "plain.mp4", frames=300, size=1000, **settings)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"size": 224, "max_pixels": 9999}, "max_pixels"),
        ({"size": 224, "buckets": [(8, 8)]}, "buckets"),
        ({"short_side": 64, "buckets": [(8, 8)]}, "short_side"),
        ({"buckets": [256, 448]}, "buckets"),
        ({"buckets": []}, "buckets"),
        ({"size": 224, "short_side": 200}, "short_side"),
        ({"short_side": 256, "fit": "stretch"}, "stretch"),
        ({"max_pixels": 100, "size_multiple": 28}, "size_multiple"),
        ({"max_pixels": 100, "min_pixels": 200}, "min_pixels"),
        ({"max_frames": 8}, "max_frames"),
        ({"fps": 2, "frames": 4, "max_frames": 8}, "max_frames"),
        ({"fps": 2, "min_frames": 9, "max_frames": 8}, "min_frames"),
        ({"fps": 2, "max_frames": 1, "frame_count": "even"}, "frame_count"),
        ({"frames": 16, "frame_count": "4k+1"}, "frame_count"),
        ({"fps": 2, "frame_count": "4k+4"}, "frame_count"),
        ({"crops": 2}, "crops"),
        ({"crops": 3, "size": None}, "crops"),
        ({"crops": 3, "augment": {"random_crop": True}}, "crops"),
        ({"short_side": 256, "augment": {"random_resized_crop": True}}, "short_side"),
        ({"sampler": "window", "align_to_stride": True}, "align_to_stride"),
        ({"frames": 0, "crops": 3}, "crops"),
        ({"augment": {"mask_before_normalize": True}}, "mask_before_normalize"),
    ],
)
def test_settings_that_make_no_sense_are_refused_by_name(settings, named):
    with pytest.raises(ValidationError) as refusal:
        ClipSpec(**settings)
    (error,) = refusal.value.errors()
    assert named in f"{error['loc']} {error['msg']}"


def test_short_side_sets_the_scale_of_a_random_crop(textured):
    sample = load(textured(144, 256)[0], size=48, short_side=72, augment={"random_crop": True})
    assert np.allclose(sample["crop_box"][2:], 96)
    assert sample["video"].dtype == torch.uint8
