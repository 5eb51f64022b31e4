"""Three cameras of different rates and a separate WAV file, with the answers by arithmetic."""

import math
from fractions import Fraction

import numpy as np
import pytest

from raypipe import ClipSpec
from tests.support.media import Audio, Clip, Video, beep_seconds, numbers_in

SECONDS = 6
RATES = {"front": 30, "wrist": 10, "top": 25}
OFFSETS = {"front": 0, "wrist": 1.3, "top": 2.04}
BEEP_SECONDS = 1.5
VIEWS = {
    "front": {},
    "wrist": {"path_column": "wrist", "offset_column": "wrist_from", "same_frames_as": "front"},
    "top": {"path_column": "top", "offset_column": "top_from", "same_frames_as": "front"},
}


def camera_clip(name):
    rate = RATES[name]
    holds = (1,) * (SECONDS * rate)
    video = Video(size=(192, 144), tick=Fraction(1, rate), holds=holds, gop=12, b_frames=2)
    return Clip(f"{name}.mp4", video=video, audio=None)


def camera_row(make_clip, **more):
    sound = Audio("pcm_s16le", 16_000, "mono", end=SECONDS, beep=BEEP_SECONDS)
    return {
        "key": "a",
        "path": str(make_clip(camera_clip("front"))),
        "audio_path": str(make_clip(Clip("sound.wav", video=None, audio=sound))),
        "wrist": str(make_clip(camera_clip("wrist"))),
        "wrist_from": OFFSETS["wrist"],
        "top": str(make_clip(camera_clip("top"))),
        "top_from": OFFSETS["top"],
        "start": 1.0,
        "end": 2.5,
    } | more


def camera_spec(**settings):
    """Every window of this spec holds the beep of a `camera_row`."""
    window = {"sampler": "window", "frames": 4, "stride": 10}
    sampling = {} if "sampler" in settings else window
    return ClipSpec(**{"size": (72, 96), "audio": "waveform", "views": VIEWS} | sampling | settings)


def on_screen(name, seconds):
    return [math.floor((each + OFFSETS[name]) * RATES[name] + 1e-6) for each in seconds]


def assert_in_step(sample):
    """The front camera's own numbers tell the instants that all the rest has to show."""
    seconds = np.array(numbers_in(sample["video_front"])) / RATES["front"]
    assert np.diff(seconds) == pytest.approx([1 / 3] * 3)
    for name, rate in RATES.items():
        expected = on_screen(name, seconds)
        assert numbers_in(sample[f"video_{name}"]) == expected, name
        assert sample[f"frame_indices_{name}"].tolist() == expected
        times = np.array(expected) / rate - OFFSETS[name]
        assert sample[f"timestamps_{name}"].tolist() == pytest.approx(times)
    assert sample["has_audio"]
    assert seconds[0] + beep_seconds(sample["audio"]) == pytest.approx(BEEP_SECONDS, abs=0.002)


def samples_in(batch):
    for at in range(len(batch["key"])):
        yield {name: value[at] for name, value in batch.items() if name != "epoch"}
