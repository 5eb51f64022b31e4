"""What every decoder must do. Each test runs on the CPU, over the stand-in and on a real GPU."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
import torch

from raypipe import ClipLoader, ClipSpec, DecodeError, VideoReader
from tests.support.media import (
    Audio,
    Clip,
    Video,
    beep_seconds,
    colour_error,
    decode_in_order,
    numbers_in,
)
from tests.support.media.awkward import NAMES, truth_of

# No NVDEC takes these. Others, such as AV1, depend on the GPU.
NEVER_ON_NVDEC = {"b_frames.avi", "odd_size.webm", "chroma_444.mp4", "size_change.mp4"}
NOT_ON_EVERY_GPU = {"av1.mp4"}
B = Video(b_frames=3)
PCM = Audio("pcm_s16le", 16000, "mono")
MP2 = Audio("mp2", 48000)
VFR = Video(tick=Fraction(1, 50), holds=(2,) * 20 + (10,) * 8 + (1,) * 30, b_frames=3)


def check_against_truth(path, truth, decoder):
    reader = VideoReader(path, decoder=decoder)
    numbers = np.array(truth["frame_numbers"])
    assert len(reader) == len(numbers)
    np.testing.assert_allclose(reader.timestamps, truth["frame_times"], atol=1e-3)
    assert reader.duration == pytest.approx(truth["duration"], abs=1.1e-3)

    generator = np.random.default_rng(0)
    everything = generator.permutation(len(numbers))
    frames = reader.get_batch(everything)
    assert (frames.dtype, frames.is_contiguous()) == (torch.uint8, True)
    assert frames.shape == (len(numbers), truth["height"], truth["width"], 3)
    assert numbers_in(frames) == numbers[everything].tolist()
    assert max(colour_error(frame) for frame in frames[:4]) <= 8
    decoders = {reader.decoder}
    for request in [*everything[:8, None], generator.integers(0, len(numbers), 7)]:
        assert numbers_in(reader.get_batch(request)) == numbers[request].tolist()
        decoders.add(reader.decoder)

    spec = ClipSpec(size=(96, 128), fit="stretch", audio="waveform")
    sample = ClipLoader(spec, decoder=decoder)(path)
    assert numbers_in(sample["video"]) == numbers[sample["frame_indices"]].tolist()
    assert colour_error(sample["video"][0].permute(1, 2, 0)) <= 8
    assert sample["has_audio"] == (truth["beep_time"] is not None)
    if sample["has_audio"]:
        assert beep_seconds(sample["audio"]) == pytest.approx(truth["beep_time"], abs=0.005)
    else:
        assert not sample["audio"].any()
    assert decoders == {sample["decoder"]}
    return sample


@pytest.mark.parametrize("name", NAMES)
def test_awkward_file(name, awkward, truth, decoder):
    if kind := truth[name]["error"]:
        for load in (lambda path: VideoReader(path, decoder), ClipLoader(decoder=decoder)):
            with pytest.raises(DecodeError, match=name) as caught:
                load(awkward / name)
            assert caught.value.kind == kind
        return
    sample = check_against_truth(awkward / name, truth[name], decoder)
    falls_back = decoder == "nvdec" and name in NEVER_ON_NVDEC
    if name not in NOT_ON_EVERY_GPU:
        assert sample["decoder"] == ("cpu" if falls_back else decoder)
        assert bool(sample["fallback_reason"]) == falls_back


MIXES = [
    Clip("b_frames.flv", video=B),
    Clip("spark.flv", video=Video("flv", tagged=False), audio=None),
    Clip("mpeg2.mpg", video=Video("mpeg2video", b_frames=2, gop=12), audio=MP2),
    Clip("mpeg2.vob", video=Video("mpeg2video", (160, 120), b_frames=2, gop=12), audio=None),
    Clip("mpeg1.mpg", video=Video("mpeg1video", b_frames=2, gop=12, tagged=False), audio=None),
    Clip("h264.mpg", video=B, audio=None),
    Clip("mpeg2.ts", video=Video("mpeg2video", b_frames=2, gop=12), audio=Audio("ac3", 48000)),
    Clip("hevc.ts", video=Video("libx265", b_frames=3, gop=12, open_gop=True)),
    Clip("open_gop.ts", video=replace(B, gop=12, open_gop=True)),
    Clip("open_gop.m2ts", video=replace(B, gop=12, open_gop=True), audio=Audio("ac3", 48000)),
    Clip("wraps.ts", video=replace(B, start=Fraction(95442)), audio=None),
    Clip("open_gop.avi", video=replace(B, gop=12, open_gop=True), audio=None),
    Clip("h264_with_sound.avi", video=B, audio=PCM),
    Clip("mpeg4_b.avi", video=Video("mpeg4", b_frames=2, gop=12), audio=PCM),
    Clip("mpeg4_b.mp4", video=Video("mpeg4", b_frames=2, gop=12)),
    Clip("mjpeg.avi", video=Video("mjpeg", pix_fmt="yuvj420p", full_range=True), audio=PCM),
    Clip("wmv2.wmv", video=Video("wmv2", tagged=False), audio=None),
    Clip("vp8.webm", video=Video("libvpx"), audio=Audio("libopus", 48000)),
    Clip("av1.mkv", video=Video("libsvtav1", pix_fmt="yuv420p10le"), audio=Audio("flac")),
    Clip("ffv1.mkv", video=Video("ffv1", pix_fmt="yuv422p10le", gop=1), audio=Audio("libmp3lame")),
    Clip("raw.h264", video=B, audio=None),
    Clip("vfr_b.mp4", video=VFR),
    Clip("vfr_b.mkv", video=VFR),
    Clip("ntsc.mkv", video=replace(B, tick=Fraction(1001, 30000), holds=(1,) * 90)),
    Clip("refresh.mp4", video=Video(params="intra-refresh=1")),
    Clip("interlaced.ts", video=replace(B, params="tff=1")),
    Clip(
        "layers.mp4", video=Video("libx265", b_frames=3, params="temporal-layers=3:rc-lookahead=10")
    ),
    Clip("hevc_12.mp4", video=Video("libx265", pix_fmt="yuv420p12le", matrix="bt2020")),
    Clip("hevc_444.mp4", video=Video("libx265", pix_fmt="yuv444p", matrix="bt709")),
    Clip("hevc_full.mkv", video=Video("libx265", pix_fmt="yuv444p10le", full_range=True)),
    Clip("h264_422.mov", video=Video(pix_fmt="yuv422p10le", matrix="bt709", full_range=True)),
    Clip("vp9_full.mp4", video=Video("libvpx-vp9", matrix="bt709", full_range=True)),
    Clip("untagged_hd.mp4", video=Video(size=(1280, 720), holds=(15,) * 5, tagged=False)),
    Clip("turned_wide.mp4", video=replace(B, clockwise=90, pixel_aspect=Fraction(3, 2))),
    Clip("turned.mkv", video=Video(clockwise=270)),
    Clip("turned_vp8.mkv", video=Video("libvpx", clockwise=90)),
    *(
        Clip(f"mirrored_{turn}.mp4", video=Video(clockwise=turn, mirrored=True))
        for turn in (0, 90, 180, 270)
    ),
    Clip("grows.ts", video=replace(B, b_frames=0, resize=(38, (480, 360)))),
    Clip("shrinks.mkv", video=Video("libx265", resize=(38, (256, 192)))),
    Clip("shrinks.webm", video=Video("libvpx-vp9", resize=(38, (256, 192))), audio=None),
    Clip("grows.mpg", video=Video("mpeg2video", resize=(38, (480, 360))), audio=None),
    Clip("tiny.mp4", video=Video("libx265", size=(128, 96))),
]


@pytest.mark.parametrize("clip", MIXES, ids=lambda clip: clip.name)
def test_other_containers_and_codecs(clip, make_clip, decoder):
    check_against_truth(make_clip(clip), truth_of(clip), decoder)


def test_frames_at_gives_the_frame_on_screen(awkward, truth, decoder):
    reader = VideoReader(awkward / "vfr.mp4", decoder=decoder)
    starts = np.array(truth["vfr.mp4"]["frame_times"])
    assert numbers_in(reader.frames_at(starts)) == list(range(58))
    assert numbers_in(reader.frames_at(starts[1:] - 1e-4)) == list(range(57))
    assert numbers_in(reader.frames_at(1.1)[None]) == [21]


def test_indexing(awkward, decoder):
    reader = VideoReader(awkward / "open_gop.mp4", decoder=decoder)
    assert reader[3].shape == (240, 320, 3)
    single = [reader[np.int64(3)], reader[-1], reader[torch.tensor(11)]]
    assert numbers_in(torch.stack(single)) == [3, 74, 11]
    assert numbers_in(reader[70:10:-25]) == [70, 45, 20]
    assert numbers_in(reader.get_batch(torch.tensor([9, 9, 2, 9]))) == [9, 9, 2, 9]
    assert reader.get_batch([]).shape == (0, 240, 320, 3)
    assert numbers_in(torch.stack(list(reader))) == list(range(75))


@pytest.mark.parametrize(
    "ask",
    [
        lambda reader: reader[75],
        lambda reader: reader.get_batch([0, -76]),
        lambda reader: reader.frames_at([3.0]),
        lambda reader: reader.frames_at([-0.01]),
        lambda reader: reader.frames_at([float("nan")]),
    ],
)
def test_out_of_range_is_an_error_not_a_neighbour(ask, awkward, decoder):
    with pytest.raises(DecodeError) as caught:
        ask(VideoReader(awkward / "plain.mp4", decoder=decoder))
    assert isinstance(caught.value, IndexError)
    assert pickle.loads(pickle.dumps(caught.value)).kind == "out-of-range"


class _Pipe:
    def __init__(self, data):
        self.read = io.BytesIO(data).read


def test_every_kind_of_source(awkward, decoder):
    path = awkward / "b_frames.mp4"
    data = path.read_bytes()
    with path.open("rb") as file:
        for source in (str(path), path.as_uri(), data, io.BytesIO(data), file, _Pipe(data)):
            with VideoReader(source, decoder=decoder) as reader:
                assert numbers_in(reader.get_batch([50, 7])) == [50, 7]
        assert not file.closed


def test_frames_belong_to_the_caller(awkward, decoder):
    reader = VideoReader(awkward / "plain.mp4", decoder=decoder)
    kept = reader.get_batch([1, 2])
    reader.get_batch(range(30, 75))
    VideoReader(awkward / "bt601_hd.mp4", decoder=decoder)[3]
    reader.close()
    assert numbers_in(kept) == [1, 2]


def test_threads_share_readers_and_decoders(awkward, decoder):
    readers = [VideoReader(awkward / name, decoder=decoder) for name in ("plain.mp4", "hevc.mp4")]
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda at: numbers_in(readers[at % 2].get_batch([at]))[0], range(60))
        assert list(found) == list(range(60))


def resized_by_torch(frames, side):
    """torchvision's Resize and CenterCrop, for (T, H, W, 3)."""
    frames = torch.from_numpy(frames).permute(0, 3, 1, 2).float()
    height, width = (side * each // min(frames.shape[2:]) for each in frames.shape[2:])
    frames = torch.nn.functional.interpolate(
        frames, (height, width), mode="bilinear", antialias=True
    )
    top, left = round((height - side) / 2), round((width - side) / 2)
    return frames[..., top : top + side, left : left + side]


@pytest.mark.parametrize(("name", "turns"), [("bt601_hd.mp4", 0), ("rotate_90.mp4", -1)])
@pytest.mark.parametrize("side", [64, 224, 301])
def test_size_scales_the_short_side_and_crops_the_centre(name, turns, side, awkward, decoder):
    upright = np.rot90(decode_in_order(awkward / name)[[0, 9]], turns, axes=(1, 2)).copy()
    frames = VideoReader(awkward / name, decoder=decoder, size=side).get_batch([0, 9])
    assert (frames.permute(0, 3, 1, 2) - resized_by_torch(upright, side)).abs().mean() < 2


def test_shrinking_is_antialiased(tmp_path, decoder):
    stripes = np.zeros((720, 1280, 3), np.uint8)
    stripes[:, ::2] = 255
    with av.open(tmp_path / "stripes.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, width=1280, height=720)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(stripes)), *stream.encode(None)])
    frame = VideoReader(tmp_path / "stripes.mp4", decoder=decoder, size=224)[0].float()
    assert (frame - 127.5).abs().max() < 20  # near 127 without it


def test_result_does_not_depend_on_earlier_files(awkward, truth, decoder):
    loader = ClipLoader(ClipSpec(frames=4, size=64), decoder=decoder)
    paths = [awkward / name for name in NAMES]
    alone = {}
    for path in (path for path in paths if not truth[path.name]["error"]):
        if decoder == "nvdec":
            pytest.importorskip("raypipe.decode.nvdec.session").release_idle_sessions()
        alone[path] = ClipLoader(loader.spec, decoder=decoder)(path)
    for seed in range(2):
        order = np.random.default_rng(seed).permutation(paths).tolist()
        for path, sample in zip(order, loader.map(order), strict=True):
            if path not in alone:
                assert sample.kind == truth[path.name]["error"]
                continue
            assert sample["decoder"] == alone[path]["decoder"]
            assert torch.equal(sample["video"], alone[path]["video"]), path.name
            assert torch.equal(sample["audio"], alone[path]["audio"]), path.name


def test_real_clips_give_the_frames_of_a_plain_decode(shared, decoder):
    for path in sorted((shared / "media" / "real").iterdir()):
        with av.open(str(path)) as container:
            plain = list(container.decode(video=0))
        reader = VideoReader(path, decoder=decoder)
        assert len(reader) == len(plain)
        assert len(reader) == 299 or path.name != "KlsG1EnBEjc_000361.mp4"
        sample = ClipLoader(decoder=decoder)(path)
        assert (sample["video"].shape, sample["audio"].shape) == ((16, 3, 224, 224), (128, 1024))
        assert sample["decoder"] == decoder
        wanted = np.stack([plain[at].to_ndarray(format="rgb24") for at in sample["frame_indices"]])
        assert (sample["video"] - resized_by_torch(wanted, 224)).abs().mean() < 2
        difference = reader.get_batch(sample["frame_indices"]).numpy() - wanted.astype(np.int16)
        assert np.abs(difference).max() <= (0 if decoder == "cpu" else 4)


@pytest.mark.gpu
@pytest.mark.parametrize("chosen", ["nvdec", "cpu"])
def test_tensors_land_on_the_gpu(chosen, awkward):
    with torch.cuda.stream(torch.cuda.Stream()):
        frames = VideoReader(awkward / "b_frames.mp4", chosen, "cuda").get_batch(range(90))
        assert frames.is_cuda
        assert numbers_in(frames) == list(range(90))
    sample = ClipLoader(decoder=chosen, device="cuda")(awkward / "rotate_90.mp4")
    assert (sample["video"].is_cuda, sample["audio"].is_cuda) == (True, True)


@pytest.mark.gpu
def test_no_pixel_visits_the_host(awkward):
    reader = VideoReader(awkward / "rotate_90.mp4", "nvdec", "cuda", size=224)
    reader[0]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        reader.get_batch(range(0, 75, 5))
        torch.cuda.synchronize()
    names = [event.name for event in profile.events()]
    assert names
    assert not [name for name in names if "DtoH" in name]
