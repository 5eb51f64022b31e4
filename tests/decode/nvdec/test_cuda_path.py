"""The CUDA side of NVDEC: on fake tensors here, and with threads and side streams on a real GPU."""

import threading

import pytest
import torch

from raypipe import ClipLoader, ClipSpec, GpuError, VideoReader
from raypipe.decode import decoder
from raypipe.decode.nvdec import backend, check, driver, session
from raypipe.decode.nvdec.plan import plan_for_nvdec
from tests.support.fake_cuda import FakeCuda
from tests.support.media import numbers_in

AUGMENT = {"random_resized_crop": True, "flip": 1, "color_jitter": {"hue": 0.1}, "normalize": True}
# Fake tensors take any type. These are all that CUDA torch is known to do with uint16.
UINT16_OPERATIONS = {"copy_", "_to_copy"}
MAX_OPERATIONS_PER_CLIP = 75


@pytest.fixture
def cuda(standin, monkeypatch):
    yield FakeCuda(standin, monkeypatch)
    session.release_idle_sessions()


@pytest.mark.parametrize("name", ["plain.mp4", "ten_bit.mp4", "rotate_90.mp4", "vp9.webm"])
def test_frames_stay_on_the_gpu_and_take_few_launches(name, cuda, awkward):
    with cuda.active():
        sample = ClipLoader(ClipSpec(), "nvdec", "cuda:0")(awkward / name)
    video = sample["video"]
    assert (sample["decoder"], video.is_cuda, video.shape) == ("nvdec", True, (16, 3, 224, 224))
    assert [cuda.names().count(each) for each in ("download", "blocking upload")] == [
        0,
        1,
    ]  # the audio
    assert 32 < len(cuda.log) <= MAX_OPERATIONS_PER_CLIP
    on_uint16 = {each.name for each in cuda.log if torch.uint16 in each.dtypes}
    assert on_uint16 == (UINT16_OPERATIONS if name == "ten_bit.mp4" else set())


@pytest.mark.parametrize(
    "settings",
    [
        {"augment": AUGMENT},
        {"sampler": "window", "frames": 60, "stride": 2, "windows": 2, "pad": "black", "size": 32},
        {"size": None, "frames": 2, "augment": {"layout": "THWC"}},
    ],
)
def test_augmentation_and_padding_stay_on_the_gpu(settings, cuda, awkward):
    with cuda.active():
        sample = ClipLoader(ClipSpec(audio=None, **settings), "nvdec", "cuda:0")(
            awkward / "plain.mp4"
        )
    assert sample["video"].is_cuda
    assert "download" not in cuda.names()


def test_frames_for_the_host_are_downloaded_once(cuda, awkward):
    with cuda.active():
        assert not ClipLoader(ClipSpec(audio=None), "nvdec")(awkward / "plain.mp4")["video"].is_cuda
    assert cuda.names().count("download") == 1


def assert_handed_over(log, callers):
    """All the work is on one other stream, and the caller's stream waits for the end of it."""
    *work, event, wait, keep = log
    assert [each.name for each in (event, wait, keep)] == [
        "record_event",
        "wait_event",
        "record_stream",
    ]
    assert {each.stream for each in (*work, event)} == {event.stream} != {callers}
    assert wait.stream is keep.stream is callers


def test_map_hands_frames_to_the_callers_stream(cuda, awkward, monkeypatch):
    decode, threads = backend.decode_frames, []

    def decode_with_fake_tensors(*arguments):
        threads.append(threading.current_thread())
        with cuda.active():
            return decode(*arguments)

    monkeypatch.setattr(backend, "decode_frames", decode_with_fake_tensors)
    loader = ClipLoader(ClipSpec(frames=4, audio=None), "nvdec", "cuda:0")
    with cuda.active(), cuda.stream(side := cuda.Stream()):
        (sample,) = loader.map([awkward / "plain.mp4"])
    assert (sample["video"].is_cuda, len(threads)) == (True, 1)
    assert threads[0] is not threading.current_thread()
    assert_handed_over(cuda.log, side)


@pytest.mark.parametrize("request_", [[40, 3], [0]], ids=["planned", "in order"])
def test_a_reader_hands_frames_to_the_callers_stream(request_, cuda, awkward):
    with cuda.active(), VideoReader(awkward / "plain.mp4", "nvdec", "cuda:0") as reader:
        cuda.log.clear()
        with cuda.stream(side := cuda.Stream()):
            assert reader.get_batch(request_).is_cuda
    assert_handed_over(cuda.log[: cuda.names().index("record_stream") + 1], side)


def test_map_decodes_on_the_callers_gpu(standin, awkward, monkeypatch):
    caller, gpus = threading.current_thread(), []

    def note_gpu(plan, gpu, table):
        gpus.append(gpu)
        return plan_for_nvdec(plan, 0)  # The stand-in has only that one.

    monkeypatch.setattr(decoder, "plan_for_nvdec", note_gpu)
    monkeypatch.setattr(driver, "why_unavailable", lambda gpu: "")
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(
        torch.cuda, "current_device", lambda: 3 if threading.current_thread() is caller else 0
    )
    list(
        ClipLoader(ClipSpec(frames=1, audio=None), "nvdec").map(
            [awkward / "plain.mp4"] * 4, threads=2
        )
    )
    assert gpus == [3] * 4


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("no room"), RuntimeError("CUDA error: an illegal access")]
)
def test_torchs_cuda_errors_are_gpu_errors(error, standin, awkward, monkeypatch):
    def fail(*arguments):
        raise error

    path = awkward / "plain.mp4"
    with monkeypatch.context() as patch:
        patch.setattr(backend, "to_rgb", fail)
        for load in (ClipLoader(decoder="nvdec"), lambda path: VideoReader(path, "nvdec")[0]):
            with pytest.raises(GpuError, match="the GPU failed"):
                load(path)
        check.quick_check.cache_clear()
        decoder = ClipLoader(decoder="auto")(path)["decoder"]
        check.quick_check.cache_clear()
    assert decoder == "cpu"
    monkeypatch.setattr(backend.GpuPixels, "hand_over", fail)
    with pytest.raises(GpuError, match="the GPU failed"):
        ClipLoader(decoder="nvdec")(path)


@pytest.mark.gpu
@pytest.mark.parametrize("threads", [1, 4])
def test_a_busy_side_stream_reads_whole_frames(threads, awkward):
    """Its copies are queued behind other work, by when the frames have long been freed."""
    names = ["plain.mp4", "b_frames.mp4", "hevc.mp4", "vp9.webm"] * 10
    loader = ClipLoader(ClipSpec(sampler="segments", size=(48, 64), audio=None), "nvdec", "cuda")
    rows = [{"key": str(at), "path": awkward / name} for at, name in enumerate(names)]
    copies = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for sample in loader.map(rows, threads=threads):
            torch.cuda._sleep(20_000_000)
            copies.append((sample["video"].clone(), sample["frame_indices"].tolist()))
        assert [numbers_in(video) for video, _ in copies] == [numbers for _, numbers in copies]


@pytest.mark.gpu
def test_threads_with_their_own_streams_share_the_decoders(awkward):
    found = {}

    def read(first):
        with torch.cuda.stream(torch.cuda.Stream()):
            reader = VideoReader(awkward / "b_frames.mp4", "nvdec", "cuda")
            found[first] = [numbers_in(reader[at : at + 1])[0] for at in range(first, 90, 4)]

    threads = [threading.Thread(target=read, args=(first,)) for first in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert found == {first: list(range(first, 90, 4)) for first in range(4)}


@pytest.mark.gpu
def test_map_follows_the_current_device(awkward):
    last = torch.cuda.device_count() - 1
    with torch.cuda.device(last):
        (sample,) = ClipLoader(decoder="nvdec", device="cuda").map(
            [awkward / "plain.mp4"], threads=2
        )
    assert (sample["decoder"], sample["video"].device.index) == ("nvdec", last)
    assert {each.surface.gpu for each in session._pool.idle[-1:]} == {last}
