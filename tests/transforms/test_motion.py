"""Motion vectors and optical flow, on pans whose speed is known."""

import numpy as np
import pytest
import torch

from raypipe import ClipLoader, ClipSpec, DecodeError
from tests.support.media import Video
from tests.support.media.pan import write_pan

# How the clip is stored, how it is read, and the (dx, dy) a frame that must come out.
VIEWS = {
    "native": ({}, {"size": None}, (3, -2)),
    "rotated": ({"clockwise": 90}, {"size": None}, (2, 3)),
    "upside down": ({"clockwise": 180}, {"size": 120}, (-1.5, 1)),
    "resized": ({}, {"size": 160}, (2, -4 / 3)),
    "stretched": ({}, {"size": (120, 320), "fit": "stretch"}, (3, -1)),
    "flipped": ({}, {"size": None, "augment": {"flip": 1}}, (-3, -2)),
    "all three": ({"clockwise": 270}, {"size": 120, "augment": {"flip": 1}}, (1, -1.5)),
    "cropped": ({}, {"size": 180, "augment": {"random_crop": {"short_side": 360}}}, (4.5, -3)),
}
WINDOW = {"sampler": "window", "position": "center", "audio": None}


@pytest.fixture(scope="module")
def pan(tmp_path_factory):
    made = {}

    def pan(name="pan.mp4", **video):
        if (key := repr((name, video))) not in made:
            recipe = Video(**{"b_frames": 3} | video)
            made[key] = write_pan(tmp_path_factory.mktemp("pan") / name, video=recipe)
        return made[key]

    return pan


def medians(sample):
    """Of each frame that has vectors."""
    pairs = zip(sample["motion_vectors"], sample["motion_valid"], strict=True)
    return [grid[:, valid].median(dim=1).values.tolist() for grid, valid in pairs if valid.any()]


@pytest.mark.parametrize("view", VIEWS)
def test_vectors_follow_the_picture(view, pan):
    stored, read, truth = VIEWS[view]
    sample = ClipLoader(ClipSpec(**WINDOW, **read, motion_vectors=True), "cpu")(pan(**stored))
    height, width = sample["video"].shape[-2:]
    assert sample["motion_vectors"].shape == (16, 2, -(-height // 16), -(-width // 16))
    assert sample["motion_vectors"].dtype == torch.float32
    np.testing.assert_allclose(medians(sample), [truth] * 16, atol=0.5)


@pytest.mark.parametrize(
    ("name", "video", "least_frames"),
    [
        ("a.mp4", {"b_frames": 0}, 28),
        ("a.mp4", {"options": (("preset", "medium"),)}, 28),  # three references and a B pyramid
        ("a.avi", {}, 28),
        ("a.ts", {"codec": "mpeg2video", "b_frames": 2}, 26),
        ("a.mp4", {"codec": "mpeg4", "b_frames": 0}, 27),
        ("a.mp4", {"codec": "mpeg4", "b_frames": 2}, 7),
    ],
)
def test_vectors_span_one_frame_whatever_the_references(name, video, least_frames, pan):
    spec = ClipSpec(fps=25, size=None, audio=None, motion_vectors=True)
    sample = ClipLoader(spec, "cpu")(pan(name, **video))
    assert not sample["motion_valid"][0].any()  # a key frame
    assert not sample["motion_vectors"].movedim(1, 0)[:, ~sample["motion_valid"]].any()
    found = medians(sample)
    assert len(found) >= least_frames
    np.testing.assert_allclose(found, [(3, -2)] * len(found), atol=0.5)


def test_vectors_lie_where_the_motion_is(tmp_path):
    path = write_pan(
        tmp_path / "a.mp4", (0, 0), 8, Video(clockwise=90), lambda at: (32, 16 + 4 * at)
    )
    spec = ClipSpec(sampler="indices", size=None, audio=None, motion_vectors=True)
    sample = ClipLoader(spec, "cpu")({"path": path, "indices": [4]})
    moving = sample["motion_vectors"][0, 1] > 3
    # Stored at rows and columns 32 to 96. Turned, its columns are 144 to 208.
    assert moving[2:6, 9:13].float().mean() > 0.8
    assert moving.sum() <= 25


def test_a_codec_without_vectors_is_unsupported(awkward):
    for name in ("hevc.mp4", "vp9.webm"):
        with pytest.raises(DecodeError, match="motion vectors") as raised:
            ClipLoader(ClipSpec(motion_vectors=True), "cpu")(awkward / name)
        assert raised.value.kind == "unsupported"


def test_vectors_send_a_clip_to_the_cpu(nvdec, pan):
    sample = ClipLoader(ClipSpec(**WINDOW, motion_vectors=True), nvdec)(pan())
    assert (sample["decoder"], len(medians(sample))) == ("cpu", 16)
    assert "motion vectors" in sample["fallback_reason"]


@pytest.mark.parametrize("view", VIEWS)
def test_flow_follows_the_picture(view, pan, decoder):
    pytest.importorskip("cv2")  # gpu-check lacks it.
    stored, read, truth = VIEWS[view]
    spec = ClipSpec(**WINDOW, **read, frames=3, stride=2, flow="dis")
    sample = ClipLoader(spec, decoder)(pan(**stored))
    flow, confidence = sample["flow"], sample["flow_confidence"]
    assert flow.shape == (2, 2, *sample["video"].shape[-2:])
    assert (flow - 2 * torch.tensor(truth)[:, None, None]).norm(dim=1).mean() < 0.5
    assert 0 <= confidence.min() <= confidence.max() <= 1
    assert confidence.median() > 0.8


def test_flow_to_the_next_frame(pan):
    spec = ClipSpec(sampler="indices", size=None, audio=None, flow="dis", flow_to="next_frame")
    sample = ClipLoader(spec, "cpu")({"path": pan(), "indices": [3, 20, 29]})
    np.testing.assert_allclose(
        sample["flow"].mean(dim=(2, 3)), [(3, -2), (3, -2), (0, 0)], atol=0.2
    )
    assert not sample["flow_confidence"][2].any()  # the last frame has no next


def test_confidence_is_low_where_the_scene_gets_covered(tmp_path):
    path = write_pan(tmp_path / "a.mp4", (1, 0), 4, occluder=lambda at: (80, 100 + 10 * at))
    spec = ClipSpec(sampler="indices", size=None, audio=None, flow="dis")
    (confidence,) = ClipLoader(spec, "cpu")({"path": path, "indices": [1, 2]})["flow_confidence"]
    assert confidence[84:140, 175:183].mean() < 0.3
    assert confidence[170:230, 20:300].mean() > 0.8


def test_a_torch_model_is_built_once_and_gets_the_same_confidence(pan):
    from torchvision.models.optical_flow import raft_small

    built = []

    def make():
        built.append(raft_small())  # untrained, so what it gives is wrong
        return built[-1]

    class Truth(torch.nn.Module):
        sign = -1

        def forward(self, first, second):
            assert -1 <= first.min() < 0 < first.max() <= 1
            self.sign *= -1  # forwards, and then backwards
            flow = self.sign * torch.tensor([1.25, -5 / 6])[:, None, None]
            return flow.expand(len(first), 2, *first.shape[2:])

    confidences = []
    for model in (make, Truth):
        loader = ClipLoader(ClipSpec(**WINDOW, frames=2, size=100, flow=model), "cpu")
        samples = [loader(pan()) for _ in range(2)]
        assert samples[1]["flow"].shape == (1, 2, 100, 100)
        confidences.append(samples[1]["flow_confidence"].mean())
    assert len(built) == 1
    assert confidences[0] < 0.6 < 0.85 < confidences[1]
