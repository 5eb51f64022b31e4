"""PyNvVideoCodec's traps, as listed in docs/contributing.md, and what the stand-in can count."""

import ctypes
import itertools
import pickle
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from raypipe import ClipLoader, ClipSpec, DecodeError, GpuError, VideoReader
from raypipe.decode.colour import yuv_to_rgb
from raypipe.decode.demux import audio_track
from raypipe.decode.demux.orientation import Orientation
from raypipe.decode.geometry import Framing, Shape
from raypipe.decode.nvdec import backend, driver, session
from raypipe.decode.nvdec.plan import CodedRun, plan_for_nvdec
from raypipe.decode.plan import OutputArray, plan_decode
from tests.support.jobs import raypipe
from tests.support.media import Clip, Video, numbers_in, remux

READ_FRAMES = ("-m", "tests.programs.read_frames")
SMALL = ClipSpec(frames=4, size=64, audio=None)


def sized(width, height, codec="libx264", **more):
    video = Video(codec, (width, height), holds=(1,) * 6, **more)
    return Clip(f"{width}x{height}.mp4", video=video, audio=None)


def assert_matches_cpu(path, request=(1, 5)):
    reader = VideoReader(path, "nvdec")
    frames = reader.get_batch(request).int()
    assert reader.decoder == "nvdec", reader.fallback_reason
    difference = (frames - VideoReader(path, "cpu").get_batch(request)).abs()
    # Above 8 bits libswscale interpolates the chroma, which shows at sharp edges.
    assert (difference.median() if "ten_bit" in path.name else difference.max()) <= 4


def test_100_files_create_one_decoder(standin, awkward):
    names = ["plain.mp4", "b_frames.mp4", "open_gop.mp4", "no_count.mkv", "broadcast.ts"] * 20
    with standin.counting() as calls:
        samples = list(ClipLoader(SMALL, "nvdec").map(awkward / name for name in names))
        VideoReader(awkward / "vfr.mp4", "nvdec")[3]
    assert {sample["decoder"] for sample in samples} == {"nvdec"}
    assert (calls["created"], calls["contexts"]) == (1, 0)


def test_files_of_one_kind_never_reconfigure_the_decoder(standin, awkward):
    with standin.counting() as calls:
        list(ClipLoader(SMALL, "nvdec").map([awkward / "plain.mp4", awkward / "vfr.mp4"] * 3))
    assert (calls["created"], calls["reconfigured"]) == (1, 0)


@pytest.mark.parametrize(
    ("codec", "one", "other"),
    [
        ("libx264", "", "fake-interlaced=1"),
        ("libx265", "min-cu-size=8", "min-cu-size=32:ctu=32"),
        ("libx264", "ref=1", "ref=16"),
    ],
)
def test_one_size_coded_in_two_ways(codec, one, other, nvdec, make_clip):
    """360 lines are coded as 368 or as 384, and a later file may need more reference frames."""
    paths = [make_clip(sized(640, 360, codec, params=params)) for params in (one, other)]
    for order in (paths, paths[::-1]):
        session.release_idle_sessions()
        for path in order * 2:
            assert_matches_cpu(path)


def test_only_needed_pictures_are_decoded_and_only_wanted_ones_become_tensors(
    standin, make_clip, monkeypatch
):
    from_dlpack = Mock(wraps=session.dlpack.from_dlpack)
    monkeypatch.setattr(session.dlpack, "from_dlpack", from_dlpack)
    path = make_clip(Clip("b.mp4", video=Video(gop=25, b_frames=2, params="b-pyramid=0")))
    with standin.counting() as calls:
        assert numbers_in(VideoReader(path, "nvdec").get_batch([8, 53, 8])) == [8, 53, 8]
    assert calls["decoded"] == calls["checked"] == len([0, 3, 6, 9, 8, 50, 53])
    assert from_dlpack.call_count == 2


def test_another_size_reconfigures_the_decoder(standin, make_clip):
    with standin.counting() as calls:
        for size in [(320, 240), (1280, 720), (720, 1280), (320, 240)]:
            assert_matches_cpu(make_clip(sized(*size)))
    assert (calls["created"], calls["reconfigured"]) == (1, 3)


def test_sizes_that_pad_alike_in_every_order(nvdec, make_clip):
    paths = [make_clip(sized(*size)) for size in [(340, 256), (342, 256), (640, 360), (640, 368)]]
    for order in itertools.permutations(paths, 3):
        session.release_idle_sessions()
        for path in order:
            assert_matches_cpu(path)


def test_larger_than_the_decoder_was_made_for(nvdec, make_clip):
    for size in [(320, 240), (2560, 1440), (1440, 2560), (320, 240)]:
        assert_matches_cpu(make_clip(sized(*size)))


def test_each_codec_and_depth_keeps_its_own_decoder(standin, awkward):
    with standin.counting() as calls:
        for name in ["hevc.mp4", "ten_bit.mp4", "plain.mp4", "vp9.webm"] * 3:
            assert_matches_cpu(awkward / name)
    assert calls["created"] == 4


def test_idle_decoders_are_bounded(standin, make_clip):
    with standin.counting() as calls:
        for width in range(258, 280, 2):
            assert_matches_cpu(make_clip(sized(width, 240)))
    assert calls["created"] - calls["destroyed"] == session._MAX_IDLE_SESSIONS


def test_a_lost_picture_is_noticed_and_spoils_no_later_file(standin, awkward):
    junk = CodedRun(range(75), [b"\0\0\1\x41\x9a" + bytes(20)] * 75)
    assert_matches_cpu(awkward / "plain.mp4")
    borrowed = session.borrow_session(driver.SurfaceFormat(0), Shape(240, 320))
    with borrowed as kept, pytest.raises(driver.RefusedError, match="did not return"):
        list(kept.decode(junk, wanted_ranks=()))
    assert_matches_cpu(awkward / "plain.mp4", range(75))


@pytest.mark.parametrize(("name", "value"), [("SORT_PTS", "1"), ("PICTURE_PTS", "0")])
def test_other_ways_a_parser_may_treat_timestamps(name, value, standin, awkward, monkeypatch):
    monkeypatch.setenv(f"STANDIN_{name}", value)
    for clip in ("b_frames.mp4", "hevc.mp4", "cut_copy.mp4"):
        assert_matches_cpu(awkward / clip, [3, 29, 31, 45, 74])


@pytest.mark.parametrize(
    ("clip", "reason"),
    [
        (sized(320, 240, pix_fmt="yuv420p10le"), "does not decode h264 as yuv420p10le"),
        (sized(320, 240, "libx265", pix_fmt="yuv422p"), "does not decode hevc as yuv422p"),
        (sized(320, 240, "libsvtav1"), "does not decode av1"),
        (sized(128, 96, "libx265"), "smallest size"),
        (sized(4112, 256), "largest size"),
        (sized(321, 241, "libvpx-vp9"), "odd"),
        (sized(320, 240, resize=(3, (640, 480))), "changes mid-stream"),
        (sized(320, 240, params="tff=1"), "deinterlace"),
        (sized(320, 240, "mjpeg", pix_fmt="yuvj420p", full_range=True), "does not decode mjpeg"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_falls_back_to_the_cpu_and_says_why(clip, reason, standin, make_clip, monkeypatch):
    monkeypatch.setenv("STANDIN_AV1", "0")
    with standin.counting() as calls:
        sample = ClipLoader(SMALL, "nvdec")(make_clip(clip))
    assert (sample["decoder"], calls["created"]) == ("cpu", 0)
    assert reason in sample["fallback_reason"]
    assert torch.equal(sample["video"], ClipLoader(SMALL, "cpu")(make_clip(clip))["video"])


def test_decoder_is_discarded_after_an_error(standin, awkward, monkeypatch):
    loader = ClipLoader(SMALL, "nvdec")
    with standin.counting() as calls:
        with monkeypatch.context() as fault:
            fault.setenv("STANDIN_DECODE_ERROR", "1")  # an invalid value, which a file can cause
            assert loader(awkward / "plain.mp4")["decoder"] == "cpu"
        assert loader(awkward / "plain.mp4")["decoder"] == "nvdec"
    assert (calls["created"], calls["destroyed"]) == (3, 2)  # The file is tried twice.


def test_errors_on_other_files_send_no_good_one_to_the_cpu(standin, awkward, monkeypatch):
    loader = ClipLoader(ClipSpec(frames=1, size=8, audio=None), "nvdec")
    with monkeypatch.context() as fault:
        fault.setenv("STANDIN_DECODE_ERROR", "1")
        reasons = {loader(awkward / "plain.mp4")["fallback_reason"] for _ in range(5)}
    assert reasons == {"NVDEC reported an error"}
    assert loader(awkward / "plain.mp4")["decoder"] == "nvdec"


@pytest.mark.parametrize("code", [2, 214, 700, 719])
def test_cuda_fault_blames_the_machine_in_our_own_type(code, standin, awkward, monkeypatch):
    monkeypatch.setenv("STANDIN_DECODE_ERROR", str(code))
    with pytest.raises(GpuError, match=str(code)) as caught:
        ClipLoader(SMALL, "nvdec")(awkward / "plain.mp4")
    assert b"PyNv" not in pickle.dumps(caught.value)


def test_damage_that_the_wheel_only_prints_is_heard(standin, make_clip, tmp_path, capfd):
    def spoil(packet):
        if packet.pts * packet.time_base == 1:
            packet.update(bytes(packet)[: packet.size // 2].ljust(packet.size, b"\xff"))
        return packet

    path = remux(make_clip(Clip("whole.mp4", audio=None)), tmp_path / "spoilt.mp4", spoil)
    reader = VideoReader(path, "nvdec")
    with pytest.raises(DecodeError, match="frame 25 is damaged"):
        reader[25]
    assert (numbers_in(reader.get_batch([24, 50])), reader.decoder) == ([24, 50], "nvdec")
    ctypes.CDLL(None).fflush(None)
    assert "Decode Error" not in capfd.readouterr().out


def test_other_c_output_is_passed_on(standin, capfd):
    with backend.listen_for_damage():
        ctypes.CDLL(None).printf(b"someone else's line\n")
    ctypes.CDLL(None).fflush(None)
    assert "someone else's line" in capfd.readouterr().out


def test_device_frames_are_made_on_our_stream_in_the_primary_context(standin, awkward, monkeypatch):
    """CUDA torch cannot run here, so this goes as far as the DLPack hand-over."""
    context, handle = ctypes.c_void_p(), ctypes.c_void_p()
    standin.cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    standin.cuda.cuCtxPushCurrent_v2(context)
    standin.cuda.cuStreamCreate(ctypes.byref(handle), 0)
    standin.cuda.cuCtxPopCurrent_v2(None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: SimpleNamespace(cuda_stream=handle.value))
    monkeypatch.setattr(session.dlpack, "from_dlpack", lambda frame: frame.__dlpack_device__())
    reader = VideoReader(awkward / "plain.mp4", "cpu", size=None)
    plan = plan_for_nvdec(plan_decode(reader._track, OutputArray.of([2], reader._framing)), 0)
    synchronised = standin.cuda.standin_count(b"cuStreamSynchronize")
    with standin.counting() as calls:
        made = session.Session(driver.SurfaceFormat(0), Shape(240, 320))
        found = list(made.decode(plan.runs[0], plan.targets))
    assert [(rank, tuple(device)) for rank, device in found] == [(2, (2, 0))]  # CUDA device 0
    assert calls["contexts"] == 0
    assert standin.cuda.standin_count(b"cuStreamSynchronize") == synchronised


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16])
def test_conversion_never_leaves_the_device(dtype):
    """A meta tensor has no values, so any read on the host would raise."""
    rgb = yuv_to_rgb(
        torch.empty(2, 1, 240, 320, dtype=dtype, device="meta"),
        torch.empty(2, 2, 120, 160, dtype=dtype, device="meta"),
        matrix=1,
        full_range=False,
        bit_depth=8 if dtype == torch.uint8 else 10,
        left_sited=True,
        scaled=Shape(64, 85),
        framing=Framing(Shape(64, 64), "crop", Orientation(True, True)),
    )
    assert (rgb.device.type, rgb.shape, rgb.dtype) == ("meta", (2, 3, 64, 64), torch.uint8)


def test_pixels_are_close_to_the_cpu_decoders(nvdec, awkward, truth):
    for name in (name for name in truth if not truth[name]["error"]):
        samples = [
            ClipLoader(ClipSpec(audio=None), each)(awkward / name) for each in ("cpu", nvdec)
        ]
        assert torch.equal(*(sample["frame_indices"] for sample in samples))
        assert (
            np.abs(np.subtract(*(each["video"].numpy() for each in samples), dtype=int)).mean() < 3
        )


@pytest.mark.parametrize("name", ["plain.mp4", "hevc.mp4", "ten_bit.mp4", "mpeg4.avi", "vp9.webm"])
@pytest.mark.parametrize("settings", [{}, {"size": 96}, {"augment": {"random_resized_crop": True}}])
def test_scaled_frames_are_within_the_documented_tolerance(name, settings, nvdec, awkward):
    """The pattern's colour edges would be 60 levels off if the chroma were sited otherwise."""
    spec = ClipSpec(frames=2, audio=None, **settings)
    on_cpu, on_nvdec = (ClipLoader(spec, each)(awkward / name) for each in ("cpu", nvdec))
    difference = (on_cpu["video"].float() - on_nvdec["video"]).abs()
    assert on_nvdec["decoder"] == "nvdec"
    # The standard lets two MPEG-4 decoders round differently, and the others must agree exactly.
    assert difference.mean() < (1 if name == "mpeg4.avi" else 0.1)
    assert difference.max() <= (12 if name == "mpeg4.avi" else 2)


def test_the_engine_does_not_wait_for_audio(nvdec, awkward, monkeypatch):
    """The first clip's audio is held back until the second clip's pictures are done."""
    decoded, second_is_decoded = [], threading.Event()
    decode, read = backend.decode_frames, audio_track.AudioTrack.read

    def noting_decode(*args):
        decoded.append(decode(*args))
        if len(decoded) >= 2:
            second_is_decoded.set()
        return decoded[-1]

    def held_read(*args):
        assert second_is_decoded.wait(60)
        return read(*args)

    monkeypatch.setattr(backend, "decode_frames", noting_decode)
    monkeypatch.setattr(audio_track.AudioTrack, "read", held_read)
    samples = list(ClipLoader(decoder=nvdec).map([awkward / "plain.mp4"] * 2))
    assert [sample["audio"].shape for sample in samples] == [(128, 1024)] * 2


def test_engines_and_gpus_are_read_from_the_driver(standin, monkeypatch):
    for name, value in standin.environment(ENGINES=5, GPUS=2).items():
        monkeypatch.setenv(name, value)
    assert driver.describe_machine_from_outside() == (2, 5, "")


@pytest.mark.parametrize("version", [193, 209])
def test_the_wheels_other_native_modules(version, standin, awkward):
    environment = standin.environment(API_VERSION=version)
    command = raypipe(
        awkward / "b_frames.mp4", "auto", program=READ_FRAMES, environment=environment
    )
    assert command.stdout == "[50, 7] nvdec\n"


def test_driver_too_old_for_the_wheel(standin, monkeypatch):
    for name, value in standin.environment(API_VERSION=192).items():
        monkeypatch.setenv(name, value)
    assert "video libraries" in driver.describe_machine_from_outside().problem


def test_without_a_driver_auto_says_so_once_and_nvdec_is_an_error(standin, awkward):
    result = raypipe(awkward / "plain.mp4", "auto", "auto", "nvdec", program=READ_FRAMES, expect=1)
    assert result.stdout == "[50, 7] cpu\n" * 2
    assert result.stderr.count("decoding on the CPU: there is no NVIDIA driver") == 1
    assert "GpuError: decoder='nvdec', but there is no NVIDIA driver" in result.stderr


def test_threads_keep_one_decoder_each_and_the_rows_order(standin, awkward):
    names = ["plain.mp4", "empty.mp4", "b_frames.mp4", "vfr.mp4"] * 5
    loader = ClipLoader(ClipSpec(frames=4, size=(48, 64)), "nvdec")
    with standin.counting() as calls:
        outcomes = list(loader.map([awkward / name for name in names], threads=3))
    assert 1 <= calls["created"] <= 3
    for name, outcome in zip(names, outcomes, strict=True):
        if name == "empty.mp4":
            assert outcome.kind == "empty"
        else:
            assert torch.equal(outcome["video"], loader(awkward / name)["video"])
