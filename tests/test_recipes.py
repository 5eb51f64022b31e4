"""Each model's job file in `jobs/`, against that model's own steps."""

import random

import numpy as np
import pytest
from torchvision.transforms import InterpolationMode, v2
from transformers import (
    Qwen2VLVideoProcessor,
    Qwen3VLProcessor,
    Qwen3VLVideoProcessor,
)
from transformers.models.qwen3_vl.video_processing_qwen3_vl import smart_resize
from transformers.video_utils import VideoMetadata

from raypipe import ClipDataset, ClipLoader, ClipSpec, ConfigError, Job, collate, for_transformers
from raypipe.decode.geometry import Shape
from raypipe.transforms.sizes import frame_size
from tests.support.jobs import REPOSITORY
from tests.support.media import Clip, Video, numbers_in
from tests.support.reference import MEAN_LEVELS, assert_close

UNSCALED = {"do_rescale": False, "do_normalize": False, "return_tensors": "pt"}


def recipe(name):
    return Job.from_yaml(REPOSITORY / "jobs" / f"{name}.yaml").clip


def time_tokens(metadata):
    times = Qwen3VLProcessor._calculate_timestamps(
        None, list(metadata.frames_indices), metadata.fps
    )
    return [f"<{time:.1f} seconds>" for time in times]


# These are in the published video_preprocessor_config.json of Qwen3-VL's checkpoints.
QWEN3_BUDGET = {"shortest_edge": 4096, "longest_edge": 25_165_824}


def test_qwen3_vl_sizes_keep_to_the_models_budget_for_a_whole_video():
    draw = random.Random(0)
    shapes = [(144, 256), (360, 640), (720, 1280), (1920, 1080), (2160, 3840), (480, 854)]
    view = recipe("qwen_vl").all_views[""]
    for shape in shapes + [(draw.randint(100, 2000), draw.randint(100, 2000)) for _ in range(30)]:
        for frames in range(4, 769, 2):
            theirs = smart_resize(frames, *shape, 2, 32, *QWEN3_BUDGET.values())
            assert frame_size(view, Shape(*shape), frames) == theirs


def test_a_budget_for_all_frames_is_shared_among_those_that_are_taken(awkward):
    spec = ClipSpec(fps=2, max_total_pixels=6 * 48 * 64, audio=None)
    assert ClipLoader(spec, "cpu")(awkward / "plain.mp4")["video"].shape == (6, 3, 48, 64)


@pytest.mark.parametrize(("shape", "count"), [((144, 254), 103), ((360, 640), 12)])
def test_qwen3_vl(textured, decoder, shape, count):
    path, frames = textured(*shape, count)
    sample = ClipLoader(recipe("qwen_vl"), decoder)(path)
    processor = Qwen3VLVideoProcessor(size=QWEN3_BUDGET, cap_pixels_per_frame=False)
    ours = processor(**for_transformers(sample), do_resize=False, return_metadata=True, **UNSCALED)
    source = VideoMetadata(total_num_frames=count, fps=25.0)
    theirs = processor([frames], video_metadata=[source], return_metadata=True, **UNSCALED)
    assert sample["frame_indices"].tolist() == list(theirs["video_metadata"][0].frames_indices)
    assert ours["video_grid_thw"].equal(theirs["video_grid_thw"])
    assert time_tokens(ours["video_metadata"][0]) == time_tokens(theirs["video_metadata"][0])
    assert ours["video_metadata"][0].sampled_fps == theirs["video_metadata"][0].sampled_fps
    difference = ours["pixel_values_videos"].float() - theirs["pixel_values_videos"]
    assert difference.abs().mean() < MEAN_LEVELS


@pytest.mark.parametrize("shape", [(144, 254), (360, 640), (254, 144)])
def test_qwen2_vl_sizes(textured, shape):
    path, frames = textured(*shape)
    spec = ClipSpec(frames=2, size=None, max_pixels=100_352, size_multiple=28, audio=None)
    processor = Qwen2VLVideoProcessor(size={"shortest_edge": 1, "longest_edge": 100_352})
    grid = processor([frames[:2]], return_tensors="pt")["video_grid_thw"][0]
    assert ClipLoader(spec, "cpu")(path)["video"].shape[-2:] == tuple(14 * grid[1:])


def test_generation(textured, decoder):
    path, frames = textured(144, 254, 103)
    sample = ClipLoader(recipe("generation"), decoder)(path)
    first = int(sample["frame_indices"][0])
    assert sample["frame_indices"].tolist() == [first + at * 25 // 16 for at in range(49)]
    steps = v2.Compose([v2.Resize(480, InterpolationMode.BICUBIC), v2.CenterCrop((480, 832))])
    assert_close(sample["video"][::8], steps(frames[sample["frame_indices"][::8]]))


def test_a_processor_gets_a_batch_without_its_padding_and_failures(make_clip, awkward):
    upright = make_clip(Clip("a.mp4", video=Video(holds=(1,) * 25, clockwise=90), audio=None))
    paths = [make_clip(Clip("a.mp4", audio=None)), awkward / "empty.mp4", upright]
    spec = ClipSpec(fps=2, size=None, short_side=48, metadata=True, audio=None)
    samples = list(
        ClipDataset([{"path": each, "key": str(at)} for at, each in enumerate(paths)], spec)
    )
    for given in (samples, collate(samples)):
        inputs = for_transformers(given)
        assert [each.shape for each in inputs["videos"]] == [(6, 3, 48, 64), (2, 3, 64, 48)]
        for video, metadata in zip(inputs["videos"], inputs["video_metadata"], strict=True):
            assert numbers_in(video) == metadata.frames_indices
            assert (metadata.fps, metadata.sampled_fps) == (25, 2)


def test_a_processors_times_are_true_at_a_variable_rate_and_in_a_span(make_clip):
    spec = ClipSpec(fps=5, size=32, metadata=True, audio=None)
    varying = make_clip(Clip("a.mp4", video=Video(holds=(1,) * 50 + (5,) * 10), audio=None))
    (metadata,) = for_transformers(ClipLoader(spec, "cpu")(varying))["video_metadata"]
    assert np.allclose(metadata.timestamps, np.arange(20) / 5, atol=0.04)
    span = {"path": make_clip(Clip("a.mp4", audio=None)), "start": 1, "end": 2}
    (metadata,) = for_transformers(ClipLoader(spec, "cpu")(span))["video_metadata"]
    assert np.allclose(metadata.timestamps, 1 + np.arange(5) / 5)
    assert metadata.sampled_fps == 5


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"metadata": False}, "metadata=True"),
        ({"augment": {"normalize": True}}, "normalize"),
        ({"views": {"a": {}}}, "view"),
    ],
)
def test_samples_that_a_processor_would_misread_are_refused(awkward, settings, named):
    spec = ClipSpec(**{"size": 16, "metadata": True, "audio": None} | settings)
    with pytest.raises(ConfigError, match=named):
        for_transformers(ClipLoader(spec, "cpu")(awkward / "plain.mp4"))
