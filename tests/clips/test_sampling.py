"""Samplers, through the loader, on frames that carry their number."""

import pickle
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from raypipe import ClipLoader, ClipSpec, DecodeError
from raypipe.clips.row_files import RowFile
from raypipe.clips.sampling import select_frames
from raypipe.clips.spans import IndexedFile, listed_numbers
from raypipe.decode.demux.timeline import Timeline
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.sample import ClipRequest
from tests.support.media import Clip, Video, beep_seconds, numbers_in


@pytest.fixture
def load(awkward):
    """Loads a sample, and checks that its pictures are the frames that it says they are."""

    def load(row=(), name="plain.mp4", epoch=0, **settings):
        spec = ClipSpec(**{"size": (48, 64), "audio": "waveform", **settings})
        sample = ClipLoader(spec, "cpu")({"path": awkward / name, **dict(row)}, epoch)
        shown = sample["frame_indices"] >= 0
        assert numbers_in(sample["video"][shown]) == sample["frame_indices"][shown].tolist()
        return {**sample, "numbers": sample["frame_indices"].tolist()}

    return load


def draws(length, row=(), epochs=300, **settings):
    timeline = Timeline(np.arange(length) / 25, length / 25)
    spec, row = ClipSpec(**settings), {"key": "a", "path": "a.mp4", **dict(row)}
    index, requests = (
        SimpleNamespace(timeline=timeline, held=None),
        (ClipRequest(row, at) for at in range(epochs)),
    )
    videos = {"": IndexedFile(RowFile(spec, row), index)}
    return np.array([select_frames(spec, each, videos)[""].indices[0] for each in requests])


def test_default_sample(awkward):
    sample = ClipLoader(decoder="cpu")(
        {"path": awkward / "plain.mp4", "label": "007", "audio": "x"}
    )
    shapes = {
        name: (each.dtype, *each.shape) for name, each in sample.items() if torch.is_tensor(each)
    }
    assert shapes == {
        "video": (torch.uint8, 16, 3, 224, 224),
        "timestamps": (torch.float64, 16),
        "frame_indices": (torch.int64, 16),
        "frame_valid": (torch.bool, 16),
        "audio": (torch.float32, 128, 1024),
    }
    assert {name: value for name, value in sample.items() if name not in shapes} == {
        "key": "plain",
        "path": str(awkward / "plain.mp4"),
        "label": "007",
        "manifest_audio": "x",
        "has_audio": True,
        "truncated": False,
        "frames_counted": True,
        "decoder": "cpu",
        "fallback_reason": "",
    }
    assert torch.utils.data.default_collate([sample, sample])["video"].shape[0] == 2


def test_loader_is_picklable_before_and_after_use(awkward, decoder):
    loader = pickle.loads(pickle.dumps(ClipLoader(ClipSpec(sampler="segments"), decoder)))
    first = loader(awkward / "plain.mp4")
    assert torch.equal(
        pickle.loads(pickle.dumps(loader))(awkward / "plain.mp4")["video"], first["video"]
    )


def test_uniform_is_even_in_time_not_in_frames(load):
    assert load(frames=5)["numbers"] == [7, 22, 37, 52, 67]
    variable = load(name="vfr.mp4", frames=6)  # at 0.25, 0.75, ... 2.75 s
    assert variable["numbers"] == [6, 18, 22, 24, 27, 45]
    assert variable["timestamps"].tolist() == pytest.approx([0.24, 0.72, 1.2, 1.6, 2.2, 2.74])


def test_fps_covers_the_whole_clip_unless_frames_is_given(load):
    assert load(fps=2)["numbers"] == [0, 12, 25, 37, 50, 62]
    assert load(name="vfr.mp4", sampler="fps", fps=2)["numbers"] == [0, 12, 21, 23, 26, 33]
    assert load(fps=2, frames=2)["numbers"] == [0, 12]


@pytest.mark.parametrize("rate", [Fraction(30), Fraction(30000, 1001), Fraction(24)])
def test_sampling_at_the_source_rate_survives_rounded_timestamps(rate, make_clip):
    path = make_clip(Clip("a.mkv", video=Video(tick=1 / rate, holds=(1,) * 50), audio=None))
    sample = ClipLoader(ClipSpec(fps=float(rate), size=32), "cpu")(path)
    assert sample["frame_indices"].tolist() == list(range(50))


@pytest.mark.parametrize(
    ("pad", "numbers"),
    [("repeat", [0, 25, 50, 50, 50]), ("loop", [0, 25, 50, 0, 25]), ("black", [0, 25, 50, -1, -1])],
)
def test_padding(pad, numbers, load):
    for settings in (
        {"fps": 1},
        {"sampler": "window", "stride": 25},
        {"sampler": "window", "fps": 1},
    ):
        sample = load(frames=5, pad=pad, **settings)
        assert sample["numbers"] == numbers
        assert sample["frame_valid"].tolist() == [True, True, True, False, False]
        assert sample["video"][3:].any() == (pad != "black")


def test_padding_can_be_an_error(load):
    with pytest.raises(DecodeError, match="3 of the 5") as caught:
        load(fps=1, frames=5, pad="error")
    assert caught.value.kind == "out-of-range"


def test_segments():
    picks = draws(40, sampler="segments", frames=4)
    assert [sorted(set(column)) for column in picks.T] == np.arange(40).reshape(4, 10).tolist()
    centres = draws(75, sampler="segments", frames=8, position="center", epochs=1)
    assert centres[0].tolist() == [int((i + 0.5) * 75 / 8) for i in range(8)]  # TSN's test rule
    assert draws(3, sampler="segments", frames=4, epochs=1)[0].tolist() == [0, 1, 2, 2]


def test_random_frame_reaches_every_frame():
    assert set(draws(20, sampler="random_frame").ravel()) == set(range(20))


def test_window_takes_every_place_where_it_fits():
    picks = draws(30, sampler="window", frames=4, stride=3)
    assert (np.diff(picks) == 3).all()
    assert set(picks[:, 0]) == set(range(21))
    at_rate = draws(30, sampler="window", frames=4, fps=5)
    assert (np.diff(at_rate) == 5).all()
    assert set(at_rate[:, 0]) == set(range(11))


def test_randomness_depends_on_seed_epoch_and_key_alone(load):
    def numbers(key="a", **settings):
        return load({"key": key}, sampler="segments", frames=8, **settings)["numbers"]

    first = numbers()
    torch.manual_seed(1)
    np.random.seed(1)
    assert numbers() == first
    assert first not in (numbers(epoch=1), numbers(seed=1), numbers(key="b"))


@pytest.mark.parametrize("settings", [{"stride": 4}, {"fps": 6.25}])
def test_window_carries_its_own_audio(settings, load):
    for epoch in range(4):
        sample = load(name="audio_late.mp4", epoch=epoch, sampler="window", frames=12, **settings)
        assert len(sample["audio"]) == (45 if "stride" in settings else 48) * 640
        heard_at = sample["timestamps"][0] + beep_seconds(sample["audio"])
        assert heard_at == pytest.approx(1.5, abs=0.005)


def test_centred_windows(load):
    assert load(sampler="window", frames=3, stride=2, position="center")["numbers"] == [35, 37, 39]
    assert load(sampler="window", frames=2, fps=2, position="center")["numbers"] == [25, 37]


def test_several_windows_come_from_one_decode(load, monkeypatch):
    fed, decode = [], VideoTrack.decode
    monkeypatch.setattr(
        VideoTrack,
        "decode",
        lambda self, run, damaged: fed.extend(run) or decode(self, run, damaged),
    )
    sample = load(sampler="window", frames=5, stride=10, windows=3, position="center")
    assert sample["numbers"] == [list(range(start, start + 41, 10)) for start in (0, 17, 34)]
    assert (sample["video"].shape, sample["audio"].shape) == ((3, 5, 3, 48, 64), (3, 41 * 640))
    heard_at = sample["timestamps"][:, 0] + torch.tensor([beep_seconds(a) for a in sample["audio"]])
    assert heard_at.tolist() == pytest.approx([1.5] * 3, abs=0.005)
    assert len(fed) == len(set(fed))


def test_times_and_indices_from_the_row(load):
    assert load({"times": "2.0 0.5 0.5"}, sampler="times")["numbers"] == [50, 12, 12]
    assert load({"indices": [74, 0]}, sampler="indices")["numbers"] == [74, 0]
    assert load({"indices": "[30]", "start": 1}, sampler="indices", frames=2)["numbers"] == [30, 30]


@pytest.mark.parametrize("text", ["0.5 1.5", "[0.5, 1.5]", "0.5;1.5", "0,5; 1,5", "0.5,1.5"])
def test_spellings_of_a_list(text):
    assert listed_numbers({"times": text}, "times").tolist() == [0.5, 1.5]


@pytest.mark.parametrize(
    ("row", "sampler"),
    [
        ({"times": [3.0]}, "times"),
        ({"times": [0.5], "start": 1}, "times"),
        ({"indices": [75]}, "indices"),
        ({"indices": [-1]}, "indices"),
        ({"indices": [50], "end": 2}, "indices"),
        ({"start": 3}, "uniform"),
        ({"start": 2, "end": 1}, "uniform"),
        ({}, lambda timeline, generator: [len(timeline)]),
    ],
)
def test_out_of_range(row, sampler, load):
    with pytest.raises(DecodeError) as caught:
        load(row, sampler=sampler)
    assert caught.value.kind == "out-of-range"


@pytest.mark.parametrize(
    "settings",
    [
        {"frames": 25},
        {"fps": 25},
        {"sampler": "segments"},
        {"sampler": "window", "frames": 4, "stride": 2},
        {"sampler": "random_frame"},
        {"sampler": lambda timeline, generator: generator.integers(len(timeline), size=3)},
    ],
)
def test_a_span_bounds_every_sampler(settings):
    assert set(draws(75, {"start": 1, "end": 2}, **settings).ravel()) == set(range(25, 50))


def test_audio_covers_the_span(load):
    sample = load({"start": 1.25, "end": 2.0}, frames=3)
    assert (sample["numbers"], len(sample["audio"])) == ([34, 40, 46], 12_000)
    assert beep_seconds(sample["audio"]) == pytest.approx(0.25, abs=0.005)
    for end in (99, None, float("nan")):
        assert len(load({"start": 2, "end": end})["audio"]) == 16_000
    padded = load({"start": 1, "end": 1.4}, sampler="window", frames=25)
    assert len(padded["audio"]) == 16_000
    assert padded["audio"].abs().max() < 1e-3  # the beep is after the span


def test_spans_in_frames_and_from_the_end(load):
    in_frames = load({"start": 30, "end": 40}, fps=25, span_unit="frames")
    assert (in_frames["numbers"], len(in_frames["audio"])) == (list(range(30, 40)), 6400)
    assert load({"start": -1, "end": -0.8}, fps=25)["numbers"] == [50, 51, 52, 53, 54]


def last_two(timeline, generator):
    return [len(timeline) - 2, len(timeline) - 1]


def test_own_sampler(load):
    assert load(sampler=last_two)["numbers"] == [73, 74]
    assert load({"end": 1}, sampler="tests.clips.test_sampling:last_two")["numbers"] == [23, 24]
    with pytest.raises(TypeError, match="integers"):  # a bug, and so no DecodeError
        load(sampler=lambda timeline, generator: [0.5])
