"""Picture and sound stay together across joins, restarts, jumps and overlaps."""

import random
from fractions import Fraction

import numpy as np
import pytest
import torch

from raypipe import ClipLoader, ClipSpec, DecodeError, VideoReader
from raypipe.compat import decord
from raypipe.decode.demux import seeking
from tests.support.media import Audio, Clip, Video, all_beep_seconds, numbers_in
from tests.support.media.joins import FPS, Part, cat, concat_trims

SMALL = (160, 128)


def load(row, decoder="cpu", **settings):
    return ClipLoader(ClipSpec(**{"size": None, "audio": "waveform"} | settings), decoder)(row)


def beeps_in(path):
    return all_beep_seconds(load(path, frames=0)["audio"])


def assert_on_screen_at_the_beeps(path, numbers, decoder):
    """Ask by every route: a reader, a list of times, and a span with and without counting."""
    beeps = beeps_in(path)
    with VideoReader(path, decoder=decoder) as reader:
        assert numbers_in(reader.frames_at(beeps)) == numbers
    listed = load({"path": path, "times": beeps}, decoder, sampler="times", audio=None)
    assert numbers_in(listed["video"]) == numbers
    for beep, number in zip(beeps, numbers, strict=True):
        for count_frames in (False, True):
            row = {"path": path, "start": beep - 0.1, "end": beep + 0.1}
            sample = load(row, decoder, frames=1, count_frames=count_frames)
            assert numbers_in(sample["video"]) == [number]
            assert all_beep_seconds(sample["audio"]) == pytest.approx([0.1], abs=0.002)


@pytest.fixture(autouse=True)
def _seek_even_in_short_files(monkeypatch):
    monkeypatch.setattr(seeking, "_MIN_SAVED_SECONDS", 0)


@pytest.mark.parametrize("seed", [*range(13), 18, 25])
def test_recordings_joined_with_any_clocks(seed, decoder, tmp_path):
    draw, parts, clock = random.Random(seed), [], 200 * FPS
    for first_number in range(0, 50 * draw.randint(2, 5), 50):
        frames = draw.randint(25, 50)
        audio_frames, b_frames = draw.uniform(-3, 3), draw.choice([0, 2])
        beep_frame = draw.randint(5, frames - 10)
        parts.append(Part(first_number, frames, beep_frame, clock, audio_frames, b_frames))
        overlap, restart, jump = draw.randint(4, 12), draw.randint(50, 1000), 10**5
        clock += frames + draw.choice([-overlap, -restart, -frames, draw.randint(300, jump)])
    extension = "mpg" if seed % 4 == 3 else "ts"
    path = cat(tmp_path / f"joined.{extension}", [p.write(tmp_path, extension) for p in parts])

    with VideoReader(path, decoder=decoder) as reader:
        shown = [part.first_number + at for part in parts for at in range(part.frames)]
        assert numbers_in(reader[:]) == shown
        assert reader.timestamps == pytest.approx(np.arange(len(shown)) / FPS, abs=1e-4)
    assert_on_screen_at_the_beeps(path, [part.beep_number for part in parts], decoder)


@pytest.mark.parametrize("seed", range(8))
def test_timestamps_that_ffmpeg_guesses_are_not_taken_for_joins(seed, make_clip):
    draw = random.Random(seed)
    gop, b_frames = draw.randint(3, 15), draw.choice([2, 3, 7])
    video = Video("mpeg2video", size=(192, 144), holds=(1,) * 120, gop=gop, b_frames=b_frames)
    with VideoReader(make_clip(Clip("small_frames.mpg", video=video, audio=None))) as reader:
        assert reader.timestamps == pytest.approx(np.arange(120) / FPS, abs=1e-4)


@pytest.mark.parametrize("seed", range(8))
def test_trims_joined_without_encoding(seed, decoder, tmp_path):
    draw, parts, trims = random.Random(seed), [], []
    for first_number in range(0, 250, 50):
        part = Part(first_number, 50, draw.randint(22, 28), b_frames=seed % 2 * 2)
        parts.append(part)
        start = draw.randint(1, 15) / FPS if trims else 0
        trims.append((part.write(tmp_path, "mp4"), start, draw.randint(38, 48) / FPS))
    path = concat_trims(tmp_path / f"joined.{'mkv' if seed % 4 > 1 else 'mp4'}", trims)
    assert_on_screen_at_the_beeps(path, [part.beep_number for part in parts], decoder)


@pytest.mark.parametrize("name", ["held.mp4", "held.mkv", "held.ts"])
def test_a_frame_that_is_held_while_the_sound_goes_on_is_no_jump(name, decoder, make_clip):
    video = Video(size=SMALL, holds=(1,) * 25 + (20 * FPS,) + (1,) * 25)
    path = make_clip(Clip(name, video=video, audio=Audio(end=22, beep=21.5)))
    assert beeps_in(path) == pytest.approx([21.5], abs=0.002)
    assert_on_screen_at_the_beeps(path, [38], decoder)


def test_sound_that_begins_long_after_the_picture(make_clip):
    video, audio = Video(size=SMALL, holds=(1,) * 375), Audio(start=12, end=15, beep=13.02)
    assert_on_screen_at_the_beeps(
        make_clip(Clip("late.ts", video=video, audio=audio)), [325 % 256], "cpu"
    )


@pytest.mark.parametrize("frames_before_wrap", [5, 20, 29, 30, 31, 32, 40])
def test_a_part_that_crosses_the_wrap_of_the_33_bit_clock(frames_before_wrap, tmp_path):
    parts = [Part(0, 50, 10, 100), Part(50, 50, 30, 2**33 // 3600 - frames_before_wrap, 0, 2)]
    path = cat(tmp_path / "joined.ts", [part.write(tmp_path, "ts") for part in parts])
    assert_on_screen_at_the_beeps(path, [10, 80], "cpu")


def test_a_stream_whose_id_changes_is_refused(tmp_path):
    first = Part(0, 50, 10, 100).write(tmp_path, "ts")
    second = Part(50, 50, 10, 150).write(tmp_path, "ts", mpegts_start_pid="512")
    with pytest.raises(DecodeError, match="another stream id"):
        load(cat(tmp_path / "joined.ts", [first, second]))


@pytest.mark.parametrize("name", ["still.mp4", "still.mkv", "still.ts"])
@pytest.mark.parametrize("audio", ["waveform", None])
def test_the_last_frame_stays_until_the_sound_ends(name, audio, decoder, make_clip):
    video = Video(size=SMALL, holds=(1,) * 50)
    path = make_clip(Clip(name, video=video, audio=Audio(end=12, beep=10)))
    sample = load({"path": path, "start": 9, "end": 11}, decoder, frames=3, audio=audio)
    assert numbers_in(sample["video"]) == [49] * 3
    if audio:
        assert all_beep_seconds(sample["audio"]) == pytest.approx([1], abs=0.002)
    across = load({"path": path, "start": 1, "end": 5}, decoder, frames=4, audio=audio)
    assert numbers_in(across["video"]) == [37, 49, 49, 49]
    with pytest.raises(DecodeError, match=r"holds none of its 1[12]"):
        load({"path": path, "start": 13, "end": 14}, decoder, audio=audio)


@pytest.fixture
def episodes(make_clip):
    video = Video(size=(64, 48), tick=Fraction(1, 30), holds=(1,) * 3600, gop=30)
    return make_clip(Clip("episodes.mp4", video=video, audio=None))


@pytest.mark.parametrize(
    "held_as",
    [np.asarray, torch.from_numpy, np.ndarray.tolist, lambda times: " ".join(map(str, times))],
    ids=["numpy", "torch", "parquet", "csv"],
)
def test_float32_times_select_the_frame_that_was_meant(held_as, episodes, decoder):
    numbers = np.arange(0, 3600, 7)
    times = held_as((numbers / 30).astype(np.float32))
    sample = load({"path": episodes, "times": times}, decoder, sampler="times", audio=None)
    assert numbers_in(sample["video"]) == (numbers % 256).tolist()


def test_float32_times_in_a_span_a_reader_and_the_decord_layer(episodes):
    with VideoReader(episodes, decoder="cpu") as reader:
        times = decord.VideoReader(str(episodes)).get_frame_timestamp(range(3600))[:, 0]
        assert times.dtype == np.float32
        assert numbers_in(reader.frames_at(times)) == [at % 256 for at in range(3600)]
        # A time that is really earlier, even by a typed millisecond, is still the frame before.
        assert numbers_in(reader.frames_at([99.999, 100 - 1e-5])) == [2999 % 256] * 2
    for first in range(3000, 3010):
        row = {"path": episodes, "start": float(times[first]), "end": float(times[first + 5])}
        sample = load(row, fps=30, audio=None)
        assert sample["frame_indices"].tolist() == list(range(first, first + 5))
