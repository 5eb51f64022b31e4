"""Frames at listed times: the nearest one, clamping, seeking, and what a pack holds of them."""

import random
import tarfile
from fractions import Fraction

import pytest
from pydantic import ValidationError

from raypipe import ClipDataset, ClipLoader, ClipSpec, ConfigError, DecodeError, read_manifest
from raypipe.cli import main
from raypipe.clips import file_cache
from raypipe.decode.demux.video_track import VideoTrack
from tests.clips.test_long_videos import CLIPS, counting, long_clip
from tests.support.cameras import RATES, camera_row, camera_spec, on_screen
from tests.support.executors import make_pack
from tests.support.media import beep_seconds, numbers_in

LONG = CLIPS | {
    "av1": long_clip("a.mp4", None, codec="libsvtav1", gop=2, b_frames=0, size=(64, 64))
}
FAST_TICKS = long_clip("a.mp4", None, tick=Fraction(1, 30), holds=(1,) * 1500, gop=2, b_frames=0)


def times_spec(**settings):
    return ClipSpec(**{"sampler": "times", "size": None, "audio": None} | settings)


def test_rounded_times_give_their_own_frames(make_clip, capsys, recwarn):
    numbers = list(range(30, 75))
    times = [round(number / 30, 4) for number in numbers]
    row = {"path": camera_row(make_clip)["path"], "times": times}
    assert numbers_in(ClipLoader(times_spec(match="nearest"), "cpu")(row)["video"]) == numbers
    shown = ClipLoader(times_spec(), "cpu")(row)["frame_indices"].tolist()
    assert shown == [number - (number % 3 == 1) for number in numbers]
    ClipLoader(times_spec(), "cpu")(row | {"times": [0.5, 1.5]})
    ClipDataset([row | {"times": [0.5, 1.5]}], times_spec())
    assert "not used" not in capsys.readouterr().err + str([e.message for e in recwarn])


def test_each_camera_has_its_own_frame_for_a_time(make_clip):
    row = camera_row(make_clip, times=[1.09, 2.41, 1.26])
    sample = ClipLoader(camera_spec(sampler="times"), "cpu")(row)
    for name in RATES:
        assert numbers_in(sample[f"video_{name}"]) == on_screen(name, row["times"])
    sample = ClipLoader(camera_spec(sampler="times", match="nearest"), "cpu")(row)
    expected = {"front": [33, 72, 38], "wrist": [24, 37, 26], "top": [78, 111, 82]}
    assert {name: numbers_in(sample[f"video_{name}"]) for name in RATES} == expected


@pytest.mark.parametrize("offset", [1201 / 30, 40.0333, 40.03334])
def test_clamped_times_never_leave_their_episode(offset, make_clip):
    views = {"a": {"offset_column": "from"}}
    row = {"path": make_clip(FAST_TICKS), "from": offset, "start": 0, "end": 10 / 30}
    row["times"] = [step / 30 for step in (-2, -1, 0, 9, 10, 11)]
    sample = ClipLoader(times_spec(match="nearest", clamp=True, views=views), "cpu")(row)
    assert numbers_in(sample["video_a"]) == [each % 256 for each in [1201] * 3 + [1210] * 3]
    assert sample["frame_valid_a"].tolist() == [False, False, True, True, False, False]
    with pytest.raises(DecodeError, match=r"time -0\.06+7 s is outside 0 to 0\.333"):
        ClipLoader(times_spec(match="nearest", views=views), "cpu")(row)


@pytest.mark.parametrize("settings", [{"sampler": "fps"}, {"sampler": "window", "frames": 5}])
def test_a_rate_takes_the_nearest_frames_of_a_rounded_span(settings, make_clip):
    loader = ClipLoader(times_spec(match="nearest", fps=30, **settings), "cpu")
    for first in (15, 16, 17):
        span = {"start": round(first / 30, 4), "end": round((first + 5) / 30, 4)}
        sample = loader({"path": camera_row(make_clip)["path"]} | span)
        assert numbers_in(sample["video"]) == list(range(first, first + 5))
        assert sample["frame_valid"].all()


@pytest.mark.parametrize("settings", [{"clamp": True}, {"sampler": "segments", "match": "nearest"}])
def test_a_setting_that_would_do_nothing_is_refused(settings):
    with pytest.raises(ValidationError, match="goes with"):
        ClipSpec(**settings)


@pytest.mark.parametrize("kind", ["mp4", "mkv", "open gop", "edit list", "variable mp4", "av1"])
def test_seeking_gives_the_frames_of_the_whole_file(kind, make_clip, monkeypatch):
    draw = random.Random(0)
    starts = [50, 0, 0.9, 1.9, 129.5, *(draw.uniform(0, 129) for _ in range(12))]
    rows = [{"path": make_clip(LONG[kind]), "times": [at + 0.61, at]} for at in starts]
    spec = times_spec(match="nearest", clamp=True)
    whole = list(ClipLoader(spec.model_copy(update={"count_frames": True}), "cpu").map(rows))
    loader = ClipLoader(spec, "cpu")
    with counting(monkeypatch, file_cache, "MediaFile") as opened:
        for row, expected in zip(rows, whole, strict=True):
            sample = loader(row)
            for name in ("video", "frame_indices", "timestamps", "frame_valid"):
                assert sample[name].equal(expected[name]), (row, name)
    assert opened == [len(rows) if kind == "mkv" else 1]


@pytest.mark.parametrize("audio", [None, "ast"])
def test_a_sample_reads_little_of_a_long_file(audio, make_clip, monkeypatch):
    path = make_clip(CLIPS["mp4"])
    row, spec = {"path": path, "times": [100, 100.5]}, times_spec(audio=audio)
    with counting(monkeypatch, VideoTrack, "add") as demuxed:
        sample = ClipLoader(spec, "cpu")(row)
    assert demuxed[0] < 3250 / (5 if audio else 15)
    whole = ClipLoader(spec.model_copy(update={"count_frames": True}), "cpu")(row)
    for name in spec.array_names:
        assert sample[name].equal(whole[name]), name


def test_the_times_do_not_decide_how_long_a_separate_sound_is(make_clip):
    row = camera_row(make_clip, path=make_clip(FAST_TICKS), start=0, end=12)
    loader = ClipLoader(times_spec(audio="waveform"), "cpu")
    assert [len(loader(row | {"times": [at]})["audio"]) for at in (2, 8)] == [12 * 16_000] * 2


def test_a_pack_holds_only_the_listed_frames(make_clip, tmp_path):
    path, out = make_clip(CLIPS["mp4"]), tmp_path / "pack"
    spec = times_spec(match="nearest", clamp=True)
    listed = [[100.03, 100.5, 100.2], [-1, 0.3], [129.9, 140]]
    rows = [{"key": str(at), "path": path, "times": times} for at, times in enumerate(listed)]
    make_pack(rows, out, clip=spec)
    with tarfile.open(out / "shard-00000.tar") as tar:
        assert max(member.size for member in tar) < path.stat().st_size / 50
    packed = ClipDataset(out, spec, errors="raise")
    expected = [[2501, 2512, 2505], [0, 7], [3247, 3249]]
    assert [each["frame_indices"].tolist() for each in packed] == expected
    assert numbers_in(packed[0]["video"]) == [each % 256 for each in expected[0]]
    assert packed[2]["frame_valid"].tolist() == [True, False]

    for time in (3, 99.99, 100.3, 100.56, 120):
        with pytest.raises(DecodeError, match="holds only the frames at the `times`"):
            ClipLoader(spec, "cpu")(read_manifest(out)[0] | {"times": [time]})
    with pytest.raises(ConfigError, match="made with the times sampler"):
        ClipDataset(out, ClipSpec(audio=None))[0]
    with pytest.raises(ConfigError, match=r"made with clip\.audio: none"):
        ClipDataset(out, times_spec(audio="ast"))[0]


def test_a_pack_of_listed_frames_has_the_sound_that_its_spec_took(make_clip, tmp_path):
    row = {"path": make_clip(CLIPS["mp4"]), "start": 94, "times": [120]}
    make_pack([row], tmp_path / "ast", clip=times_spec(audio="ast"))
    sample = ClipDataset(tmp_path / "ast", times_spec(audio="ast"), errors="raise")[0]
    original = ClipLoader(times_spec(audio="ast"), "cpu")(row)
    assert (sample["audio"] - original["audio"]).abs().mean() < 0.01
    with pytest.raises(ConfigError, match=r"only the 10 s that its clip\.audio took"):
        ClipDataset(tmp_path / "ast", times_spec(audio="waveform"))[0]
    make_pack([row], tmp_path / "all", clip=times_spec(audio="waveform"))
    sample = ClipDataset(tmp_path / "all", times_spec(audio="waveform"), errors="raise")[0]
    assert beep_seconds(sample["audio"]) == pytest.approx(1.5, abs=0.002)
    assert numbers_in(sample["video"]) == [3000 % 256]


def test_a_pack_of_cameras_at_listed_times(make_clip, tmp_path):
    row = camera_row(make_clip, times=[1.09, 2.41, 1.26])
    make_pack([row], tmp_path / "pack", clip=camera_spec(sampler="times"))
    sample = ClipDataset(tmp_path / "pack", camera_spec(sampler="times"), errors="raise")[0]
    for name in RATES:
        assert numbers_in(sample[f"video_{name}"]) == on_screen(name, row["times"])
    assert beep_seconds(sample["audio"]) == pytest.approx(0.5, abs=0.002)
    assert main(["preview", str(tmp_path / "pack"), "--page", str(tmp_path / "a.html")]) == 0
