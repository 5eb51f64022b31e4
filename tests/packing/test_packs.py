"""A pack gives the source's frames, numbers, times and sound, and says where it cannot."""

import datetime
import io
import json
import random
import tarfile
from fractions import Fraction

import av
import numpy as np
import pandas as pd
import pytest
import torch
import webdataset
from av.video.frame import PictureType
from torchvision.transforms.v2.functional import center_crop

from raypipe import (
    ClipDataset,
    ClipLoader,
    ClipSampler,
    ClipSpec,
    ConfigError,
    DecodeError,
    Job,
    read_manifest,
    read_shards,
    run,
)
from raypipe.decode.demux import seeking
from raypipe.job.inputs import JobInput
from raypipe.packing import audio as packed_audio
from raypipe.packing import video as packed_video
from raypipe.shards.output import Output
from raypipe.storage.random_access import RandomAccessFile
from raypipe.worker.executor import LocalExecutor
from tests.support.archives import contents
from tests.support.executors import make_pack
from tests.support.media import (
    Audio,
    Clip,
    Video,
    all_beep_seconds,
    beep_seconds,
    colour_error,
    numbers_in,
)
from tests.support.media.awkward import NAMES
from tests.support.media.joins import Part, cat
from tests.support.reference import assert_close

SMALL = {"size": (96, 128), "fit": "stretch", "audio": "waveform"}
SAME = ("key", "frame_indices", "timestamps", "frame_valid", "has_audio", "frames_counted")
SAMPLERS = [
    {"frames": 5},
    {"fps": 7},
    {"sampler": "segments", "frames": 6},
    {"sampler": "window", "frames": 4, "stride": 3, "windows": 2},
    {"sampler": "window", "frames": 30, "fps": 10, "pad": "black"},
    {"sampler": "random_frame"},
    {"frames": 0},
]
VFR = Video(tick=Fraction(1, 50), holds=(2,) * 100 + (10,) * 18 + (1,) * 130, b_frames=3, gop=20)


def load(row, decoder="cpu", epoch=0, **settings):
    return ClipLoader(ClipSpec(**SMALL | settings), decoder, arrays="numpy")(row, epoch)


def numbers(sample):
    shown = sample["video"][sample["frame_indices"] >= 0]
    return numbers_in(shown)


def assert_alike(source_row, packed_row, epoch=0, **settings):
    expected, sample = (load(row, epoch=epoch, **settings) for row in (source_row, packed_row))
    assert sample.keys() == expected.keys()
    for name in expected.keys() & SAME:
        assert np.array_equal(sample[name], expected[name]), name
    if "video" in expected:
        assert numbers(sample) == numbers(expected)
    assert sample["audio"].shape == expected["audio"].shape
    for own, other in zip(*(np.atleast_2d(e["audio"]) for e in (sample, expected)), strict=True):
        assert all_beep_seconds(own) == pytest.approx(all_beep_seconds(other), abs=0.001)
    return sample


@pytest.fixture(scope="module")
def awkward_pack(awkward, tmp_path_factory):
    out = tmp_path_factory.mktemp("pack")
    make_pack(
        [{"path": awkward / name, "key": str(at)} for at, name in enumerate(NAMES)],
        out,
        short_side=160,
    )
    failures = {NAMES[int(each["key"])]: each["kind"] for each in Output.open(out).failures}
    return {NAMES[int(row["key"])]: row for row in read_manifest(out)} | failures


@pytest.mark.parametrize("name", NAMES)
def test_awkward_file(name, awkward_pack, truth, decoder):
    row, truth = awkward_pack[name], truth[name]
    if truth["error"]:
        assert row == truth["error"]
        return
    count = len(truth["frame_numbers"])
    sample = load(row | {"indices": range(count)}, decoder, sampler="indices", size=None)
    assert numbers(sample) == truth["frame_numbers"]
    np.testing.assert_allclose(sample["timestamps"], truth["frame_times"], atol=1e-3)
    height, width = sample["video"].shape[-2:]
    assert min(height, width) == 160
    assert width == pytest.approx(height * truth["width"] / truth["height"], abs=2)
    assert colour_error(sample["video"][0].transpose(1, 2, 0)) <= 8
    assert (sample["decoder"], sample["has_audio"]) == (decoder, truth["beep_time"] is not None)
    if sample["has_audio"]:
        assert beep_seconds(sample["audio"]) == pytest.approx(truth["beep_time"], abs=0.005)


@pytest.mark.parametrize("seed", range(6))
def test_any_span_and_sampler_give_the_source_s_draws(seed, make_clip, tmp_path, monkeypatch):
    monkeypatch.setattr(seeking, "_MIN_SAVED_SECONDS", 0)
    monkeypatch.setattr(packed_video, "_PLANNED_FRAMES", 50)
    name, codec = [("a.mp4", "aac"), ("a.mkv", "libopus"), ("a.mkv", "flac")][seed % 3]
    path = make_clip(Clip(name, video=VFR, audio=Audio(codec, 48000, end=10.2, beep=5.0)))
    draw = random.Random(seed)
    start = draw.uniform(1, 4.5)
    spans = [{}, {"start": start, "end": start + 3}, {"start": -6.0}, {"end": draw.uniform(5.5, 9)}]
    rows = [{"path": path, "key": f"row{at}"} | span for at, span in enumerate(spans)]
    make_pack(rows, tmp_path)
    for source_row, row in zip(rows, read_manifest(tmp_path), strict=True):
        for sampler in SAMPLERS:
            assert_alike(source_row, row, draw.randrange(9), **sampler)
    # Within its span a row can be narrowed, and can list frames by the source's numbers.
    packed = read_manifest(tmp_path)[1]
    assert_alike(*(row | {"start": start + 1} for row in (rows[1], packed)))
    listed = {"indices": load(rows[1], frames=3)["frame_indices"]}
    assert_alike(rows[1] | listed, packed | listed, sampler="indices")
    with pytest.raises(DecodeError, match="the pack holds only its span"):
        load(packed | {"start": 0.5})


def test_spans_in_frames(awkward, tmp_path):
    rows = [{"path": awkward / "vfr.mp4", "key": "a", "start": 15, "end": -9}]
    make_pack(rows, tmp_path, clip={"span_unit": "frames"})
    assert_alike(rows[0], read_manifest(tmp_path)[0], span_unit="frames")
    with pytest.raises(DecodeError, match="in frames"):
        load(read_manifest(tmp_path)[0] | {"end": 2})


@pytest.mark.parametrize("audio", ["copy", 16000, 44100])
def test_beeps_keep_their_frames_across_joins(audio, tmp_path, monkeypatch):
    monkeypatch.setattr(packed_audio, "_PIECE_SECONDS", 1)
    parts = [Part(0, 50, 25, 5000, -2), Part(50, 50, 30, 100, 2, b_frames=2)]
    path = cat(tmp_path / "joined.ts", [part.write(tmp_path, "ts") for part in parts])
    make_pack([path], tmp_path / "pack", audio=audio)
    (row,) = read_manifest(tmp_path / "pack")
    beeps = all_beep_seconds(load(row, frames=0)["audio"])
    assert beeps == pytest.approx([25.5 / 25, 80.5 / 25], abs=0.002)
    assert numbers(load(row | {"times": beeps}, sampler="times")) == [25, 80]


@pytest.mark.parametrize("name", ["plain.mp4", "audio_late.mp4", "surround.mp4", "cut_copy.mp4"])
@pytest.mark.parametrize("preset", ["ast", "cavmae", "whisper"])
def test_copied_sound_gives_the_source_s_features(name, preset, awkward, awkward_pack):
    expected = load(awkward / name, frames=0, audio=preset)["audio"]
    assert (
        np.abs(load(awkward_pack[name], frames=0, audio=preset)["audio"] - expected).mean() < 0.01
    )


def test_crops_are_drawn_as_on_the_source(awkward, awkward_pack):
    row = awkward_pack["rotate_90.mp4"]
    for augment in ({"random_resized_crop": {}, "flip": 0.5}, {"flip": 1}):
        settings = {"size": 64, "fit": "crop", "augment": augment, "frames": 2}
        expected, sample = (
            load(each, **settings) for each in (row | {"path": awkward / "rotate_90.mp4"}, row)
        )
        np.testing.assert_allclose(sample["crop_box"], expected["crop_box"], atol=3)
        assert np.abs(sample["video"] - expected["video"].astype(int)).mean() < 10


def test_the_same_clip_always_gives_the_same_bytes(awkward, tmp_path):
    make_pack([awkward / "plain.mp4"] * 4, tmp_path, short_side=128)
    assert len(set(contents(read_manifest(tmp_path)))) == 1


def test_any_frame_takes_at_most_four_decodes(make_clip, tmp_path):
    make_pack([make_clip(Clip("a.mp4", video=VFR, audio=None))], tmp_path)
    with av.open(io.BytesIO(contents(read_manifest(tmp_path))[0])) as container:
        kinds = "".join(PictureType(frame.pict_type).name for frame in container.decode(video=0))
    assert max(len(group.replace("B", "")) for group in kinds.split("I")) == 2


def test_packing_on_nvdec(nvdec, awkward, truth, tmp_path):
    names = ["rotate_90.mp4", "open_gop.mp4", "b_frames.avi"]
    report = make_pack([awkward / name for name in names], tmp_path, nvdec)
    assert report.clips_by_decoder == {"nvdec": 2, "cpu": 1}
    for name, row in zip(names, read_manifest(tmp_path), strict=True):
        every = row | {"indices": range(len(truth[name]["frame_numbers"]))}
        assert numbers(load(every, sampler="indices")) == truth[name]["frame_numbers"]


def test_other_tools_read_the_shards(awkward, truth, tmp_path):
    day = datetime.date(2020, 1, 2)
    rows = [
        {"path": awkward / "vfr.mp4", "key": "k" * 120, "label": 3, "day": day, "tags": [1, "a"]}
    ]
    report = make_pack(rows, tmp_path)
    assert report.source_bytes == (awkward / "vfr.mp4").stat().st_size
    assert report.min_psnr_db > 35
    (row,) = read_manifest(tmp_path)
    assert row | {"path": None} == rows[0] | {"path": None}
    assert numbers(load(row, frames=1)) == numbers(load(awkward / "vfr.mp4", frames=1))

    (sample,) = webdataset.WebDataset(str(tmp_path / "shard-00000.tar"), shardshuffle=False)
    assert json.loads(sample["json"])["_pack"]["source_height"] == 240
    with av.open(io.BytesIO(sample["mp4"])) as container:
        frames = list(container.decode(video=0))
    assert {(frame.colorspace, frame.color_range) for frame in frames} == {(1, 1)}
    np.testing.assert_allclose([e.time for e in frames], truth["vfr.mp4"]["frame_times"], atol=1e-3)
    pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
    assert numbers_in(pixels) == truth["vfr.mp4"]["frame_numbers"]
    # Without its table, it is an ordinary file whose sound is in step with its picture.
    plain = sample["mp4"][: sample["mp4"].rindex(b"free") - 4]
    assert beep_seconds(load(plain)["audio"]) == pytest.approx(
        truth["vfr.mp4"]["beep_time"], abs=0.005
    )


def test_rows_that_have_been_through_a_table_keep_the_source_s_clock(awkward, tmp_path):
    rows = [{"path": awkward / "plain.mp4", "key": "a", "start": 1.0, "end": 2.0}]
    make_pack(rows, tmp_path)
    copied = [json.loads(json.dumps(row)) for row in read_manifest(tmp_path)]
    assert_alike(rows[0], copied[0])
    assert_alike(rows[0], read_manifest(pd.DataFrame(copied))[0])


def test_a_highest_rate(awkward, tmp_path, caplog):
    make_pack([awkward / "plain.mp4"], tmp_path, max_fps=10)
    (row,) = read_manifest(tmp_path)
    assert_alike(awkward / "plain.mp4", row, fps=10)
    assert_alike(awkward / "plain.mp4", row, fps=2)
    assert not caplog.text
    sample = load(row | {"indices": [0, 1, 2, 3, 4, 5, 74]}, sampler="indices")
    assert numbers(sample) == sample["frame_indices"].tolist() == [0, 0, 2, 2, 5, 5, 72]
    np.testing.assert_allclose(sample["timestamps"], sample["frame_indices"] / 25)
    assert "pack.max_fps: 10" in caplog.text
    with pytest.raises(ConfigError, match="max_fps"):
        load(row, flow="dis", flow_to="next_frame")


@pytest.mark.parametrize(
    ("packed", "asked", "setting"),
    [
        ({"short_side": 64}, {"size": 96}, "pack.short_side: 64"),
        ({"short_side": 64}, {"size": None}, "pack.short_side: 64"),
        ({"audio": 8000}, {"audio": "ast"}, "pack.audio: 8000"),
        ({"audio": 16000}, {"audio": "cavmae"}, "channels: first"),
        ({"short_side": 64, "audio": 16000}, {"size": 64, "audio": "ast"}, ""),
        ({}, {"size": 512}, ""),  # The source has no more detail either.
    ],
)
def test_asking_for_more_than_it_holds(packed, asked, setting, awkward, tmp_path, caplog):
    make_pack([awkward / "plain.mp4"], tmp_path, **packed)
    load(read_manifest(tmp_path)[0], frames=1, **asked)
    assert setting in caplog.text
    assert bool(caplog.text) == bool(setting)


def test_what_a_pack_cannot_give(awkward, tmp_path):
    make_pack([awkward / "plain.mp4"], tmp_path / "mute", audio="none")
    (row,) = read_manifest(tmp_path / "mute")
    assert load(row, audio=None)["has_audio"]
    for asked, setting in [
        ({}, "pack.audio"),
        ({"audio": None, "motion_vectors": True}, "motion_vectors"),
        ({"audio": None, "video_stream": 1}, "video_stream"),
    ]:
        with pytest.raises(ConfigError, match=setting):
            load(row, **asked)
    with pytest.raises(ConfigError, match="is a pack"):
        read_shards(tmp_path / "mute")
    assert make_pack(tmp_path / "mute", tmp_path / "again").failed == 1


def test_a_pack_of_sound_alone(awkward, tmp_path):
    rows = [{"path": awkward / "audio_only.mp4"}, {"path": awkward / "plain.mp4", "start": -2.5}]
    make_pack(rows, tmp_path, clip={"frames": 0}, audio=16000)
    for source_row, row in zip(rows, read_manifest(tmp_path), strict=True):
        assert_alike(source_row, row, frames=0)
        with pytest.raises(DecodeError, match="frames: 0"):
            load(row)


def test_a_long_clip_is_split_and_read_only_in_part(tmp_path, monkeypatch):
    noise = np.random.default_rng(0)
    with av.open(path := tmp_path / "long.mkv", "w") as container:
        stream = container.add_stream("mjpeg", 5, width=128, height=128, pix_fmt="yuvj420p")
        for _ in range(750):
            frame = av.VideoFrame.from_ndarray(noise.integers(0, 256, (128, 128, 3), np.uint8))
            container.mux(stream.encode(frame))
    size_bytes = make_pack([path], tmp_path / "pack").size_bytes
    clip = ClipSpec(fps=1, size=32, audio=None)
    expected, rows = (
        JobInput.load(Job(manifest=m, clip=clip)).split().rows() for m in (path, tmp_path / "pack")
    )
    assert [row["key"] for row in rows] == [row["key"] for row in expected]
    sizes, read_at = [], RandomAccessFile.read_at
    monkeypatch.setattr(
        RandomAccessFile, "read_at", lambda *given: sizes.append(given[2]) or read_at(*given)
    )
    assert ClipLoader(clip, "cpu")(rows[-1])["frame_indices"].tolist() == list(range(600, 750, 5))
    assert sum(sizes) < size_bytes / 2


def test_a_sample_fetches_only_its_own_bytes_from_s3(awkward, s3):
    make_pack([awkward / name for name in NAMES[:4]], f"{s3.root}/pack")
    rows = read_manifest(f"{s3.root}/pack")
    load(rows[0])
    s3.requests.clear()
    load(rows[2])
    ((method, _, asked),) = s3.requests
    first, last = map(int, asked.removeprefix("bytes=").split("-"))
    assert (method, last + 1 - first) == ("GET", rows[2]["path"].place.entry.size_bytes)


def test_damage_to_a_pack_is_named(awkward, tmp_path, caplog):
    make_pack([awkward / name for name in NAMES[:6]], tmp_path)
    shard, index = tmp_path / "shard-00000.tar", tmp_path / "_pack_index" / "shard-00001.parquet"
    data = bytearray(shard.read_bytes())
    with tarfile.open(shard) as tar:
        member = tar.getmembers()[1]
    data[member.offset_data + member.size - 40] ^= 1
    shard.write_bytes(data)
    with pytest.raises(DecodeError, match="do not match their checksum"):
        load(read_manifest(tmp_path)[0])
    taken_out = bytes(data[member.offset_data :][: member.size])
    with pytest.raises(DecodeError, match="its table is damaged"):
        load({"path": taken_out})
    index.write_bytes(index.read_bytes()[:-9])
    with pytest.raises(ConfigError, match=r"shard-00001\.parquet is damaged"):
        read_manifest(tmp_path)
    assert len(Output.open(tmp_path, "all").damaged) == 2
    index.unlink()
    with pytest.raises(ConfigError, match=r"shard-00001\.parquet is gone"):
        read_manifest(tmp_path)
    (tmp_path / "_receipts" / "shard-00001.json").unlink()
    assert len(read_manifest(tmp_path)) == 4
    assert "lacks 1 shards" in caplog.text
    shard.write_bytes(data[:-512])
    with pytest.raises(ConfigError, match="raypipe pack"):
        read_manifest(tmp_path)


def test_a_pack_gives_the_sources_shapes_buckets_and_metadata(make_clip, tmp_path, monkeypatch):
    paths = [make_clip(Clip("a.mp4", video=Video(size=each))) for each in [(250, 250), (326, 240)]]
    originals = [{"key": str(at), "path": path} for at, path in enumerate(paths)]
    make_pack(originals, tmp_path, short_side=96)
    views = {
        "zoomed": {"size": 96, "short_side": 110},
        "budget": {"max_pixels": 5000, "size_multiple": 4},
        "bucket": {"buckets": [(32, 32), (32, 48)]},
    }
    spec = ClipSpec(frames=2, views=views, metadata=True)
    packed = ClipDataset(tmp_path, spec)
    for exact, lossy in zip(ClipDataset(originals, spec), packed, strict=True):
        for name in views:
            assert_close(lossy[f"video_{name}"], exact[f"video_{name}"], levels=6)
        assert all(lossy[name] == exact[name] for name in [*spec.value_types, "audio_valid_length"])
    monkeypatch.delattr(LocalExecutor, "start_worker")
    assert len(ClipSampler(packed, 2)) == 2


def test_a_pack_of_a_span_says_when_it_has_estimated_the_length(make_clip, tmp_path, caplog):
    video = Video(size=(64, 48), tick=Fraction(1, 5), holds=(1,) * 250, gop=5)
    rows = [{"path": make_clip(Clip("long.mp4", video=video, audio=None)), "start": 40, "end": 42}]
    for is_counted in (True, False):
        make_pack(rows, out := tmp_path / str(is_counted), clip={"metadata": is_counted})
        assert load(read_manifest(out)[0], metadata=True)["source_frames"] == 250
        assert ("are estimates" in caplog.text) != is_counted


def test_a_packed_span_is_not_read_as_the_whole_video(make_clip, tmp_path, caplog):
    video = Video(size=(64, 48), tick=Fraction(1, 30), holds=(1,) * 1500, gop=15)
    source = make_clip(Clip("long.mkv", video=video, audio=Audio(end=50)))
    make_pack([{"path": source, "start": 10 + at, "end": 12 + at} for at in range(4)], tmp_path)
    rows = read_manifest(tmp_path)
    for path in (rows[0]["path"], str(rows[0]["path"])):
        with pytest.raises(DecodeError, match="holds only its span"):
            load(path)
    assert load(rows[0], metadata=True)["source_fps"] == pytest.approx(30, abs=0.01)
    assert load(rows[0], metadata=True, frames=0)["source_duration"] == pytest.approx(50, abs=0.1)
    load(rows[0], count_frames=True)
    assert "made without clip.count_frames" in caplog.text
    saved = ClipDataset(json.loads(json.dumps(rows)), ClipSpec(frames=1, size=8))
    assert [int(each["frame_indices"]) for each in saved] == [330, 360, 390, 420]


def test_a_job_does_not_overwrite_the_pack_that_it_reads(make_clip, tmp_path):
    make_pack([make_clip(Clip("a.mp4"))], out := tmp_path / "pack")
    (tmp_path / "link").symlink_to(out)
    with pytest.raises(ConfigError, match="this command reads it"):
        run(Job(manifest=out, output=tmp_path / "link", overwrite=True))
    assert len(read_manifest(out)) == 1


@pytest.mark.parametrize("shape", [(144, 254), (254, 144), (144, 192)])
def test_a_centre_crop_of_a_pack_is_that_of_its_whole_frame(textured, tmp_path, shape):
    make_pack([textured(*shape)[0]], tmp_path, short_side=128)
    (row,), settings = read_manifest(tmp_path), {"frames": 2, "fit": "crop", "audio": None}
    for side in (112, 101, 64):
        whole = torch.from_numpy(load(row, size=None, short_side=side, **settings)["video"])
        assert_close(load(row, size=side, **settings)["video"], center_crop(whole, [side, side]))
