"""Long videos: spans by seeking, chunks that tile, and reading on without decoding twice."""

import io
import itertools
from contextlib import contextmanager
from fractions import Fraction

import av
import numpy as np
import pytest
import torch

from raypipe import ClipLoader, ClipSpec, DecodeError, Job, VideoReader
from raypipe.clips import file_cache
from raypipe.clips.chunks import chunk_seconds, split_rows
from raypipe.decode.demux import packets
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.demux.source import Source
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.job.inputs import JobInput
from raypipe.manifest import Manifest
from tests.support.media import Audio, Clip, Video, beep_seconds, decode_in_order, numbers_in, remux

SOUND = Audio(end=130, beep=95.5, layout="mono")


def long_clip(name, audio=SOUND, **video):
    recipe = {"size": (64, 48), "holds": (1,) * 3250, "gop": 50, "b_frames": 3} | video
    return Clip(name, video=Video(**recipe), audio=audio)


CLIPS = {
    "mp4": long_clip("a.mp4"),
    "mkv": long_clip("a.mkv", tick=Fraction(1001, 30000), holds=(1,) * 3900),
    "open gop": long_clip("a.mp4", None, open_gop=True),
    "edit list": long_clip("a.mp4", None, start=Fraction(-7, 25)),
    "variable mp4": long_clip("a.mp4", None, holds=(1, 2, 4, 1) * 406),
    "variable mkv": long_clip("a.mkv", None, holds=(1, 2, 4, 1) * 406),
    "mkv with a gap": long_clip("a.mkv", None, holds=(1,) * 700 + (9,) + (1,) * 2541),
    "ts": long_clip("a.ts", None),
}
SEEKS = ("mp4", "mkv", "open gop", "edit list", "variable mp4")


@contextmanager
def counting(monkeypatch, owner, name, amount=lambda result: 1):
    original, total = getattr(owner, name), [0]

    def counted(*arguments, **keywords):
        result = original(*arguments, **keywords)
        total[0] += amount(result)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, counted)
        yield total


@pytest.mark.parametrize("kind", CLIPS)
def test_a_span_by_seeking_equals_one_from_the_whole_file(kind, make_clip):
    path, spec = make_clip(CLIPS[kind]), ClipSpec(fps=5, size=None, audio="waveform")
    whole = ClipLoader(spec.model_copy(update={"count_frames": True}), "cpu")
    hidden = 7 * (kind == "edit list")
    for start, end in [
        (0, 4),
        (9.9, 12),
        (10.1, 12),
        (50, 54),
        (93.37, 97),
        (127, None),
        (126, 999),
    ]:
        row = {"path": path, "start": start, "end": end}
        sample, expected = ClipLoader(spec, "cpu")(row), whole(row)
        assert numbers_in(sample["video"]) == ((sample["frame_indices"] + hidden) % 256).tolist()
        for name in ("video", "frame_indices", "timestamps", "audio"):
            assert torch.equal(sample[name], expected[name]), (name, start)
        assert sample["frames_counted"] == (kind != "mkv" or start < 10)
    with MediaFile(path, audio=True, span=(93.37, 97)) as media:
        assert media.is_whole == (kind not in SEEKS)
    with pytest.raises(DecodeError) as raised:
        ClipLoader(spec, "cpu")({"path": path, "start": 140, "end": 150})
    assert raised.value.kind == "out-of-range"


@pytest.mark.parametrize("kind", ["mp4", "mkv"])
def test_a_span_reads_little_of_the_file(kind, make_clip, monkeypatch, decoder):
    path = make_clip(CLIPS[kind])
    loader = ClipLoader(ClipSpec(size=None, audio="waveform"), decoder)
    with counting(monkeypatch, packets.PacketStore, "add") as added:
        sample = loader({"path": path, "start": 94, "end": 98})
    assert added[0] < 900  # of more than 8,800
    assert beep_seconds(sample["audio"]) == pytest.approx(1.5, abs=0.005)
    assert numbers_in(sample["video"]) == (sample["frame_indices"] % 256).tolist()


def test_a_fragmented_file_is_counted(make_clip, tmp_path):
    options = {"movflags": "frag_keyframe+dash+global_sidx"}
    path = remux(make_clip(CLIPS["variable mp4"]), tmp_path / "a.mp4", options=options)
    sample = ClipLoader(ClipSpec(size=None), "cpu")({"path": path, "start": 94, "end": 98})
    assert numbers_in(sample["video"]) == (sample["frame_indices"] % 256).tolist()


def test_a_file_that_cannot_seek_is_read_once_for_all_its_spans(make_clip, monkeypatch):
    rows = [{"path": make_clip(CLIPS["ts"]), "start": at, "end": at + 1} for at in (90, 3, 60)]
    loader = ClipLoader(ClipSpec(fps=2, size=None), "cpu")
    with counting(monkeypatch, file_cache, "MediaFile") as opened:
        samples = [*loader.map(rows[:2]), *loader.map(rows[2:])]
    assert opened == [1]
    expected = [[25 * at % 256, (25 * at + 12) % 256] for at in (90, 3, 60)]
    assert [numbers_in(each["video"]) for each in samples] == expected


def on_screen(clip, times):
    edges = [float(edge) for edge in clip.video.edges]
    return (np.searchsorted(edges, np.add(times, 1e-9), "right") - 1).tolist()


@pytest.mark.parametrize("kind", ["mp4", "variable mp4", "variable mkv", "ts"])
def test_chunks_tile_the_frames_at_a_rate(kind, make_clip):
    path, spec = str(make_clip(CLIPS[kind])), ClipSpec(fps=2, size=None, audio=None)
    rows = [{"key": "match", "path": path}, {"key": "gone", "path": "/gone.mp4"}]
    rows = JobInput.load(Job(manifest=rows, clip=spec, split_seconds=17.2)).split().rows()
    assert [row["key"] for row in rows] == [*(f"match_{at:05d}" for at in range(8)), "gone"]
    samples = list(ClipLoader(spec, "cpu").map(rows[:-1]))
    expected = on_screen(CLIPS[kind], np.arange(0, float(CLIPS[kind].video.edges[-1]), 0.5))
    assert torch.cat([each["frame_indices"] for each in samples]).tolist() == expected
    assert numbers_in(torch.cat([each["video"] for each in samples])) == [
        at % 256 for at in expected
    ]


def test_chunks_tile_the_audio(make_clip):
    # The cut at 95.5333 s runs through the beep, and is not at a whole sample.
    path, spec = make_clip(CLIPS["mp4"]), ClipSpec(frames=0, audio="waveform")
    rows = split_rows(Manifest({"key": ["a"], "path": [path]}), [(0, 10)], 95.53333 / 7).rows()
    joined = torch.cat([each["audio"] for each in ClipLoader(spec, "cpu").map(rows)])
    torch.testing.assert_close(joined, ClipLoader(spec, "cpu")(path)["audio"], atol=1e-3, rtol=0)


def test_the_automatic_chunk_is_one_that_the_audio_covers():
    def seconds(rows=1, **clip):
        return chunk_seconds(ClipSpec(**clip), "auto", rows)

    assert [seconds(fps=2, audio=each) for each in ("ast", "whisper", "waveform", None)] == [
        10,
        30,
        60,
        60,
    ]
    assert [seconds(), seconds(fps=2, frames=8), seconds(200_000, fps=2)] == [None] * 3


@pytest.mark.parametrize("kind", ["open gop", "variable mkv"])
def test_iterating_at_a_rate(kind, make_clip, decoder, monkeypatch):
    monkeypatch.setattr(packets, "KEPT_PACKETS", 100)
    reader = VideoReader(make_clip(CLIPS[kind]), decoder)
    for fps, start, end in [(2, 0, None), (40, 120, 122.5)]:
        frames = list(reader.at_rate(fps, start, end))
        times = start + np.arange(np.ceil(((end or reader.duration) - start) * fps)) / fps
        assert [each.number for each in frames] == (expected := on_screen(CLIPS[kind], times))
        assert numbers_in(torch.stack([each.pixels for each in frames])) == [
            at % 256 for at in expected
        ]
        assert [each.seconds for each in frames] == reader.timestamps[expected].tolist()


@pytest.mark.parametrize("name", ["b_frames.mp4", "hevc.mp4", "vp9.webm", "broadcast.ts"])
@pytest.mark.parametrize("step", [1, 8])
def test_reading_in_order_decodes_each_frame_once(name, step, awkward, monkeypatch):
    reader, expected = VideoReader(awkward / name, "cpu"), decode_in_order(awkward / name)
    with counting(monkeypatch, VideoTrack, "_decode_packet") as decoded:
        frames = [reader[at : at + step] for at in range(0, len(reader), step)]
    assert np.array_equal(torch.cat(frames), expected)
    assert decoded[0] <= len(reader) + 8  # and a flush, and a key frame again, for each GOP


def test_reading_in_order_on_nvdec_keeps_one_decoder(standin, awkward):
    with standin.counting() as calls:
        for _ in range(2):
            with VideoReader(awkward / "b_frames.mp4", "nvdec") as reader:
                assert numbers_in(torch.stack(list(reader))) == list(range(90))
                assert numbers_in(torch.stack([reader[0], reader[1], reader[2]])) == [0, 1, 2]
    assert calls["created"] == 1
    assert calls["decoded"] <= 2 * (90 + 12)


def test_reading_on_reports_damage_as_a_single_request_does(awkward):
    data = bytearray((awkward / "b_frames.mp4").read_bytes())
    with MediaFile(Source(bytes(data)), audio=False) as media:
        offset, size = media.video.packets.offsets[30], media.video.packets.sizes[30]
    data[offset + 8 : offset + size] = b"\xff" * (size - 8)

    def outcome(reader, number):
        try:
            return reader[number].sum().item()
        except DecodeError as error:
            return error.kind

    reader = VideoReader(io.BytesIO(data), "cpu")
    in_order = [outcome(reader, number) for number in range(75)]
    assert in_order == [outcome(reader, number) for number in reversed(range(75))][::-1]
    assert "unreadable" in in_order


@pytest.mark.parametrize("seed", range(6))
def test_tolerance_finds_the_fewest_decodes(seed, make_clip):
    from raypipe.decode.plan import plan_runs
    from raypipe.decode.tolerance import cheapest_frames

    draw = np.random.default_rng(seed)
    video = Video(size=(64, 48), gop=12, b_frames=seed % 2 * 2, params="b-pyramid=none")
    with MediaFile(make_clip(Clip("a.mp4", video=video)), audio=False) as media:
        index = media.video.index

    def cost(frames):
        return sum(map(len, plan_runs(index, set(index.positions[list(frames)].tolist()))))

    frames = np.sort(draw.choice(np.arange(5, 45), 3, replace=False))
    moved = cheapest_frames(index, 0.17, frames, 0, 74)
    choices = itertools.product(*(range(at - 4, at + 5) for at in frames))
    assert cost(moved) == min(cost(each) for each in choices if each[0] < each[1] < each[2])
    assert (np.diff(moved) > 0).all()
    assert np.abs(moved - frames).max() <= 4


def test_tolerance_gives_true_frames_and_times(make_clip, decoder):
    def load(epoch=0, **settings):
        row = {"path": make_clip(CLIPS["mp4"]), "start": 60.5, "end": 99}
        return ClipLoader(ClipSpec(size=None, **settings), decoder)(row, epoch)

    for epoch in range(3):
        assert load(epoch, sampler="random_frame", tolerance_seconds=5)["frame_indices"] % 50 == 0
    exact, moved = load(frames=30), load(frames=30, tolerance_seconds=0.5)
    assert 0 < (moved["timestamps"] - exact["timestamps"]).abs().max() <= 0.5
    assert numbers_in(moved["video"]) == (moved["frame_indices"] % 256).tolist()
    assert moved["timestamps"].tolist() == (moved["frame_indices"].double() / 25).tolist()
    window = load(sampler="window", stride=3, tolerance_seconds=5)["frame_indices"]
    assert (window[0] % 50, set(window.diff().tolist())) == (0, {3})


def test_fast_is_close_and_only_applies_when_scaling_down(tmp_path):
    from tests.support.media.pan import write_pan

    path = write_pan(tmp_path / "a.mp4", video=Video(size=(640, 360), options=(("crf", "26"),)))
    for size, is_exact in ((224, False), (360, True)):
        exact, fast = (
            ClipLoader(ClipSpec(size=size, fast=each), "cpu")(path)["video"]
            for each in (False, True)
        )
        assert torch.equal(exact, fast) == is_exact
        assert (exact.float() - fast).square().mean() < 255**2 / 10**3.8


def test_a_kept_files_sound_does_not_depend_on_the_spans_before(tmp_path):
    """AAC fills some bands from a noise generator, which a flush does not reset."""
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, (1, 32 * 44100)).astype(np.float32)
    with av.open(path := tmp_path / "a.ts", "w") as container:
        video = container.add_stream("mpeg2video", 25, width=64, height=48)
        audio = container.add_stream("aac", 44100, layout="mono", bit_rate=32000)
        sound = av.AudioFrame.from_ndarray(noise, "fltp", "mono")
        sound.sample_rate, sound.pts = 44100, 0
        black = [av.VideoFrame.from_ndarray(np.zeros((48, 64, 3), np.uint8)) for _ in range(800)]
        made = [packet for frame in [*black, None] for packet in video.encode(frame)]
        made += [*audio.encode(sound), *audio.encode(None)]
        container.mux(sorted(made, key=lambda each: each.dts * each.time_base))
    rows = [{"path": path, "start": at, "end": at + 2} for at in (3, 20)]
    loader = ClipLoader(ClipSpec(frames=1, size=8, audio="waveform"), "cpu")
    assert torch.equal(list(loader.map(rows))[1]["audio"], loader(rows[1])["audio"])
