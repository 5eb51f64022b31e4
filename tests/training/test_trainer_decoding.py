"""A rank's batches with `decode_in="trainer"` and without, against `ClipDataset`. No Ray."""

import random
import time

import numpy as np
import pytest
import torch

from raypipe import ClipDataset, ClipSpec, collate, limits, read_manifest
from raypipe.decode.nvdec.engines import EngineThreads
from raypipe.errors import GpuError
from raypipe.heartbeat import beat
from raypipe.training import trainer_gpu
from raypipe.training.order import PADDING, Draw
from tests.support.jobs import raypipe
from tests.support.media import Clip, Video, numbers_in
from tests.support.ranks import local_rank

# A tensor over Ray's read-only memory would be a warning, and a write to it would spoil the store.
pytestmark = pytest.mark.filterwarnings("error:The given NumPy array is not writable")
NUMBERED = ClipSpec(sampler="segments", frames=3, size=(48, 64), audio=None)
AUGMENT = {"random_resized_crop": True, "flip": 0.5, "color_jitter": {"hue": 0.1}}


def shift(video):
    return video.roll(int(torch.randint(9, ())), -1)


def draw_or_drop(sample):
    noise = torch.rand(2) + random.random() + np.random.random()
    return None if sample["key"] == "k2" else sample | {"noise": noise, "video": -sample["video"]}


def any_flow(first, second):
    return (second - first)[:, :2]


SPECS = {
    "audio": {"frames": 2, "audio": "ast", "metadata": True, "augment": {"time_mask": 40}},
    "windows": {
        "sampler": "window",
        "frames": 3,
        "windows": 2,
        "augment": AUGMENT | {"normalize": True, "layout": "CTHW"},
    },
    "views": {
        "size": 224,
        "views": {
            "a": {"frames": 2, "size": 24, "crops": 3, "augment": {"layout": "THWC"}},
            "b": {"frames": 3, "size": 16, "augment": {"normalize": {"dtype": "float16"}}},
        },
    },
    "black": {"sampler": "window", "frames": 4, "stride": 40, "pad": "black"},
    "padded": {"fps": 1, "size": None, "short_side": 20, "augment": {"normalize": True}},
    "video_transform": {"frames": 2, "video_transform": shift, "augment": {"normalize": True}},
    "transform": {"frames": 2, "transform": draw_or_drop, "augment": {"normalize": True}},
    "flow": {"frames": 1, "flow": any_flow, "flow_to": "next_frame"},
}


def assert_same_batch(batch, expected):
    assert batch.keys() - {"epoch"} == expected.keys()
    for name, value in expected.items():
        if not torch.is_tensor(value):
            assert batch[name] == value, name
        elif torch.cuda.is_available():  # Its kernels round in their own way.
            assert batch[name].dtype == value.dtype, name
            difference = (batch[name].cpu().double() - value.double()).abs()
            assert difference.mean() < 0.1, name
        else:
            torch.testing.assert_close(batch[name], value, rtol=0, atol=0, msg=name)


def from_dataset(paths, spec, decoder, batch_size):
    dataset = ClipDataset([{"key": f"k{n}", "path": e} for n, e in enumerate(paths)], spec, decoder)
    draws = [*range(len(paths)), *[Draw(PADDING, 0)] * (-len(paths) % batch_size)]
    samples = [dataset[draw] for draw in draws]
    return [collate(samples[at : at + batch_size]) for at in range(0, len(draws), batch_size)]


@pytest.mark.parametrize("name", SPECS)
def test_both_modes_give_a_datasets_batches(name, nvdec, awkward, spoilt):
    """The batches hold: a file for the CPU and a bad one; late damage; failures and padding."""
    spec = ClipSpec(**{"size": 32, "audio": None} | SPECS[name])
    names = ["rotate_90.mp4", "odd_size.webm", "b_frames.mp4", "empty.mp4", "hevc.mp4"]
    names += [spoilt, "size_change.mp4", "one_frame.mp4", "web_page.mp4"]
    paths = [awkward / each for each in names]
    expected = from_dataset(paths, spec, nvdec, batch_size=4)
    assert expected[0]["decoder"][:2] == ["nvdec", "cpu"]
    assert "damaged" in expected[1]["error"][1]
    for decode_in in ("actors", "trainer"):
        batches, _ = local_rank(paths, spec, decode_in, nvdec)
        for pair in zip(batches, expected, strict=True):
            assert_same_batch(*pair)


def test_every_awkward_file_shows_the_frames_that_it_names(nvdec, awkward, truth):
    paths = [awkward / name for name in truth]
    spec = NUMBERED.model_copy(update={"fit": "stretch"})
    (batch,), _ = local_rank(paths, spec, "trainer", nvdec, batch_size=len(paths))
    assert_same_batch(batch, from_dataset(paths, spec, nvdec, len(paths))[0])
    assert batch["ok"].tolist() == [not truth[name]["error"] for name in truth]
    assert batch["decoder"].count("nvdec") > 25
    for at, name in enumerate(truth):
        if name in ("plain.mp4", "open_gop.mp4", "broadcast.ts", "vp9.webm", "odd_size.webm"):
            assert numbers_in(batch["video"][at]) == batch["frame_indices"][at].tolist()


def test_a_pack_is_decoded_in_the_trainer(nvdec, awkward, tmp_path):
    pytest.importorskip("pyarrow")  # `make gpu-check` runs without it.
    from tests.support.executors import make_pack

    make_pack([awkward / "plain.mp4", awkward / "vfr.mp4"], tmp_path / "pack")
    paths = [row["path"] for row in read_manifest(tmp_path / "pack")]
    (batch,), _ = local_rank(paths, NUMBERED, "trainer", nvdec, batch_size=2)
    assert batch["decoder"] == ["nvdec"] * 2
    assert [numbers_in(video) for video in batch["video"]] == batch["frame_indices"].tolist()


@pytest.mark.parametrize("decode_in", ["actors", "trainer"])
def test_auto_decodes_a_packs_clips_on_the_cpu(decode_in, nvdec, awkward, tmp_path):
    pytest.importorskip("pyarrow")
    from tests.support.executors import make_pack

    make_pack([awkward / "plain.mp4"], tmp_path / "pack")
    paths = [read_manifest(tmp_path / "pack")[0]["path"], awkward / "plain.mp4"]
    (batch,), _ = local_rank(paths, NUMBERED, decode_in, "auto", batch_size=2)
    assert (batch["decoder"], batch["fallback_reason"]) == (["cpu", "nvdec"], ["", ""])
    assert [numbers_in(video) for video in batch["video"]] == batch["frame_indices"].tolist()


def test_frames_travel_as_uint8_unless_a_transform_needs_them_sooner(awkward):
    for transform, dtype in ((None, np.uint8), (draw_or_drop, np.float32)):
        spec = ClipSpec(frames=1, audio=None, augment={"normalize": True}, transform=transform)
        (batch,), pool = local_rank([awkward / "plain.mp4"], spec, batch_size=1)
        assert (pool.answers[0].outcome["video"].dtype, batch["video"].dtype) == (
            dtype,
            torch.float32,
        )


def test_the_users_code_leaves_the_trainers_own_draws_alone(nvdec, awkward):
    def slow(video):
        time.sleep(0.02)  # Time for the trainer to draw, if this were on another thread.
        return shift(video)

    spec = ClipSpec(frames=1, size=16, audio=None, video_transform=slow)
    batches, _ = local_rank([awkward / "one_frame.mp4"] * 8, spec, "trainer", nvdec, batch_size=2)
    torch.manual_seed(0)
    drawn = [time.sleep(0.005) or torch.rand(1) for _ in batches for _ in range(10)]
    torch.manual_seed(0)
    assert drawn == [torch.rand(1) for _ in range(40)]


def test_the_loops_autocast_does_not_reach_the_users_code(nvdec, awkward):
    def project(sample):
        pixels = sample["video"][0, 0].float()
        return sample | {"product": pixels @ pixels}

    spec = ClipSpec(frames=1, size=16, audio=None, transform=project)
    batches, _ = local_rank([awkward / "one_frame.mp4"], spec, "trainer", nvdec, batch_size=1)
    with torch.autocast("cuda" if torch.cuda.is_available() else "cpu"):
        (batch,) = batches
    assert batch["product"].dtype == torch.float32


def test_each_engine_has_its_two_decoders_by_the_first_batch(standin, awkward):
    paths = [awkward / name for name in ("plain.mp4", "b_frames.mp4", "vfr.mp4")] * 4
    batches, _ = local_rank(paths, NUMBERED, "trainer", "nvdec", engines=7, batch_size=1)
    with standin.counting() as at_first:
        next(rest := iter(batches))
    with standin.counting() as later:
        assert [batch["decoder"] for batch in rest] == [["nvdec"]] * 11
    assert (at_first["created"], at_first["contexts"], later["created"]) == (14, 0, 0)


def test_a_damaged_file_sends_no_other_to_the_cpu(standin, awkward, spoilt):
    paths = [awkward / "plain.mp4", spoilt, awkward / "b_frames.mp4", awkward / "plain.mp4"] * 3
    batches, _ = local_rank(paths, NUMBERED, "trainer", "nvdec", engines=4)
    assert [batch["decoder"] for batch in batches] == [["nvdec", "", "nvdec", "nvdec"]] * 3


def test_an_actor_decodes_what_nvdec_gives_up_on(standin, awkward, monkeypatch):
    monkeypatch.setenv("STANDIN_DECODE_ERROR", "1")
    (batch,), _ = local_rank([awkward / "plain.mp4"], NUMBERED, "trainer", "nvdec", batch_size=1)
    assert (batch["decoder"], batch["fallback_reason"]) == (["cpu"], ["NVDEC reported an error"])
    assert numbers_in(batch["video"][0]) == batch["frame_indices"][0].tolist()


def test_actors_know_what_this_gpu_lacks_and_send_no_huge_plan(standin, awkward, monkeypatch):
    monkeypatch.setenv("STANDIN_AV1", "0")
    monkeypatch.setattr(limits, "MAX_PLAN_BYTES", 1000)
    with standin.counting() as calls:
        paths = [awkward / "av1.mp4", awkward / "plain.mp4"]
        (batch,), pool = local_rank(paths, NUMBERED, "trainer", "nvdec", batch_size=2)
    assert [reason[-25:] for reason in batch["fallback_reason"]] == [
        "not decode av1 as yuv420p",
        "send to the GPU's process",
    ]
    assert ({answer.outcome.decoder for answer in pool.answers}, calls["created"]) == (
        {"cpu"},
        0,
    )


def test_a_gpu_fault_is_raised_and_names_the_clip(standin, awkward, monkeypatch):
    monkeypatch.setenv("STANDIN_DECODE_ERROR", "700")
    with pytest.raises(GpuError, match=r"700.* \(on clip k0 \(.*plain.mp4"):
        list(local_rank([awkward / "plain.mp4"], NUMBERED, "trainer", "nvdec")[0])


@pytest.mark.parametrize(
    ("settings", "reason"),
    [({"motion_vectors": True}, "motion vectors"), ({"flow": "dis"}, "dis runs on the CPU")],
)
def test_a_spec_that_needs_the_host_is_left_to_the_actors(
    settings, reason, standin, awkward, caplog
):
    if "flow" in settings:
        pytest.importorskip("cv2")
    trainer_gpu._say_once.cache_clear()
    spec = ClipSpec(frames=2, size=32, audio=None, **settings)
    (batch,), pool = local_rank([awkward / "plain.mp4"], spec, "trainer", "auto", batch_size=1)
    assert batch["ok"].all()
    assert "video" in pool.answers[0].outcome
    assert sum("in the actors" in each and reason in each for each in caplog.messages) == 1


def test_a_hung_decoder_raises_and_the_process_still_ends(standin, awkward, make_clip):
    hangs = make_clip(Clip("hangs.mp4", video=Video(size=(352, 240)), audio=None))
    command = raypipe(
        *(awkward / "plain.mp4", hangs, *[awkward / "plain.mp4"] * 6),
        program=("-m", "tests.programs.decode_in_trainer"),
        environment=standin.environment(HANG_WIDTH=352),
        expect=1,
    )
    assert f"GpuError: NVDEC made no progress for 1 s on clip k1 ({hangs})" in command.stderr


def test_a_slow_decoder_is_not_hung_and_neither_is_one_that_waits_behind_it():
    def work():
        for _ in range(12):
            time.sleep(0.1)
            beat()

    engines = EngineThreads(1)
    tasks = [engines.submit("slow", work), engines.submit("waiting", lambda: "done")]
    engines.wait(tasks, timeout_seconds=0.5)
    assert tasks[1].result() == "done"
