"""Planned decoding equals in-order decoding, and does no more work than it must."""

import random
from fractions import Fraction

import numpy as np
import pytest
import torch

from raypipe import VideoReader
from raypipe.decode import cpu
from raypipe.decode.demux import packets
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.plan import plan_runs
from tests.support.media import Clip, Video, decode_in_order, numbers_in, remux


def random_clip(seed):
    draw = random.Random(seed)
    codec = draw.choice(["libx264"] * 4 + ["libx265"] * 3 + ["mpeg4", "mpeg2video", "libvpx-vp9"])
    containers = {"libx264": "mp4 mkv ts flv avi", "libx265": "mp4 mkv ts", "mpeg4": "mp4 avi mkv"}
    containers |= {"mpeg2video": "ts mpg mkv", "libvpx-vp9": "webm mp4"}
    params = {
        "libx264": f"ref={draw.randint(1, 5)}:b-pyramid={draw.choice(['none', 'strict', 'normal'])}"
        f":slices={draw.choice([1, 3])}:weightp={draw.choice([0, 2])}",
        "libx265": f"ref={draw.randint(1, 4)}:b-pyramid={draw.randint(0, 1)}:rc-lookahead=10"
        + draw.choice(["", "", ":temporal-layers=3"]),
    }
    video = Video(
        codec,
        size=(192, 144),
        holds=(1,) * draw.randint(20, 70),
        gop=draw.randint(2, 30),
        b_frames=0 if codec == "libvpx-vp9" else draw.choice([0, 1, 2, 3, 3, 7]),
        open_gop=draw.random() < 0.5,
        params=params.get(codec, ""),
    )
    return Clip(f"{seed}.{draw.choice(containers[codec].split())}", video=video, audio=None)


@pytest.mark.parametrize("seed", range(60))
def test_planned_equals_in_order(seed, make_clip, decoder, monkeypatch):
    monkeypatch.delattr(cpu, "plan_in_order")  # the plan must succeed without its safety net
    path = make_clip(random_clip(seed))
    reader = VideoReader(path, decoder=decoder)
    first_choice = reader.decoder
    in_order = reader[:] if first_choice == "nvdec" else torch.from_numpy(decode_in_order(path))
    assert numbers_in(in_order) == list(range(len(reader)))
    generator = np.random.default_rng(seed)
    for count in [1] * 10 + [2, 2, 3, 5, 8, 16]:
        request = generator.integers(0, len(reader), count)
        assert torch.equal(reader.get_batch(request), in_order[request]), request
        assert reader.decoder == first_choice, request


def planned_frames(path, wanted):
    """The plan's runs, as the numbers of the frames fed."""
    with MediaFile(path, audio=False) as media:
        index = media.video.index
        runs = plan_runs(index, set(index.positions[wanted].tolist()))
        return [[index.ranks[position] for position in run] for run in runs]


def test_plan_starts_at_the_key_frame_and_stops_at_the_last_wanted(make_clip):
    path = make_clip(Clip("p.mp4", video=Video(gop=25)))
    assert planned_frames(path, [27, 52, 26]) == [[25, 26, 27], [50, 51, 52]]
    assert planned_frames(path, [25]) == [[25]]


@pytest.mark.parametrize(
    ("name", "codec"),
    [("b.mp4", "libx264"), ("b.ts", "libx264"), ("b.mp4", "libx265"), ("b.mp4", "mpeg4")],
)
def test_plan_leaves_out_unwanted_non_reference_pictures(name, codec, make_clip):
    video = Video(codec, gop=25, b_frames=2, params="b-pyramid=0")
    assert planned_frames(make_clip(Clip(name, video=video)), [8]) == [[0, 3, 6, 9, 8]]


def test_leading_picture_of_an_open_gop_starts_a_key_frame_earlier(make_clip):
    video = Video(gop=12, b_frames=2, open_gop=True, params="b-pyramid=0")
    path = make_clip(Clip("open.mp4", video=video))
    assert planned_frames(path, [23]) == [[12, 15, 18, 21, 24, 23]]
    assert planned_frames(path, [27]) == [[24, 27]]


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg4", "libvpx-vp9"])
def test_false_key_frame_marks_are_not_believed(codec, make_clip, tmp_path, decoder):
    def mark(packet):
        packet.is_keyframe = True
        return packet

    honest = make_clip(Clip("honest.mp4", video=Video(codec), audio=None))
    reader = VideoReader(remux(honest, tmp_path / "all_key.mp4", mark), decoder=decoder)
    assert torch.equal(reader[40], VideoReader(honest, decoder=decoder)[40])


@pytest.mark.parametrize("codec", ["libx264", "libx265", "mpeg2video"])
@pytest.mark.parametrize("cut", [9, 15])
def test_recording_that_starts_mid_stream(codec, cut, make_clip, tmp_path, decoder):
    video = Video(codec, gop=12, b_frames=3, open_gop=True)
    whole = make_clip(Clip("whole.ts", video=video, audio=None))
    seen = iter(range(1000))
    path = remux(whole, tmp_path / "late.ts", lambda each: each if next(seen) >= cut else None)
    numbers = numbers_in(VideoReader(path, decoder=decoder)[:])
    assert numbers == list(range(12 if cut == 9 else 24, 75))


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts", "a.flv", "a.avi", "a.mpg", "a.h264"])
def test_stream_too_large_to_hold_is_read_again(name, make_clip, monkeypatch, decoder):
    monkeypatch.setattr(packets, "KEPT_BYTES", 3000)
    monkeypatch.setattr(packets, "_MAX_PACKETS_READ_PAST", 4)
    video = Video(b_frames=3, gop=12, open_gop=True, holds=(1,) * 150)
    reader = VideoReader(make_clip(Clip(name, video=video, audio=None)), decoder=decoder)
    for request in ([149, 3, 70], [23], [100, 101, 140], range(150)):
        assert numbers_in(reader.get_batch(request)) == list(request)


@pytest.mark.parametrize("seed", range(24))
def test_the_header_tells_what_ffmpegs_trial_decode_does(seed, make_clip):
    draw = random.Random(seed)
    video = Video(
        size=draw.choice([(64, 48), (70, 50), (128, 90)]),
        holds=(1,) * 6,
        b_frames=draw.choice([0, 2]),
        matrix=draw.choice(["bt601", "bt709"]),
        full_range=draw.random() < 0.5,
        tagged=draw.random() < 0.7,
        pixel_aspect=draw.choice([Fraction(1), Fraction(1), Fraction(7, 5), Fraction(4, 3)]),
        clockwise=draw.choice([0, 90]),
        options=(("profile", "baseline"),) if seed % 4 == 0 else (),
    )
    path, facts = make_clip(Clip("a.mp4", video=video, audio=None)), []
    for quickly in (True, False):
        with MediaFile(path, audio=False, quickly=quickly) as media:
            was_decoded, track = bool(media.container.streams.video[0].pix_fmt), media.video
            assert was_decoded == (not quickly or video.pixel_aspect == Fraction(4, 3))
            names = ("native_shape", "pixel_format", "matrix", "full_range", "interlaced")
            facts.append([getattr(track, name) for name in (*names, "orientation")])
    assert facts[0] == facts[1]
