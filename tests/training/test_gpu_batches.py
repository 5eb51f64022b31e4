"""What a rank does on the GPU: on fake tensors here, and beside a busy stream on a real one."""

import threading
from collections import Counter

import pytest
import torch

from raypipe import ClipSpec
from raypipe.decode.nvdec import backend, engines, session
from tests.support.fake_cuda import FakeCuda
from tests.support.jobs import wait_for
from tests.support.media import numbers_in
from tests.support.ranks import local_rank

AUGMENT = {"random_resized_crop": True, "flip": 0.5, "color_jitter": True, "normalize": True}
MAX_LAUNCHES_PER_CLIP = 60
SYNCHRONISING = ("record_event", "wait_event", "record_stream")


@pytest.fixture
def cuda(standin, monkeypatch):
    fake = FakeCuda(standin, monkeypatch)
    fake.activate_new_threads()
    engines._threads.cache_clear()
    yield fake
    engines._threads.cache_clear()
    session.release_idle_sessions()


def first_batch(cuda, batches):
    """Return one batch once all that was prefetched is done too, and the number of those."""
    with cuda.active():
        batch = next(batches.iter_torch_batches(device="cuda:0"))
    started = [each.batch.result() for each in batches._prefetcher.queue if each.batch]
    return batch, 1 + len(started)


@pytest.mark.parametrize("augment", [{}, AUGMENT], ids=["plain", "augment"])
def test_no_frame_leaves_the_gpu_and_launches_keep_to_a_budget(augment, cuda, awkward):
    spec = ClipSpec(augment=augment)
    batches, _ = local_rank([awkward / "plain.mp4"] * 4, spec, "trainer", "nvdec")
    batch, count = first_batch(cuda, batches)
    tensors = [each for each in batch.values() if torch.is_tensor(each)]
    assert (batch["video"].shape, batch["decoder"]) == ((4, 16, 3, 224, 224), ["nvdec"] * 4)
    assert all(each.is_cuda for each in tensors)
    names = Counter(cuda.names())
    assert (names["download"], names["blocking upload"]) == (0, 0)
    assert names["upload"] == count * (len(tensors) - 1)  # once for each array but the frames
    launches = sum(names[name] for name in names if name not in SYNCHRONISING)
    assert 16 < launches / (4 * count) <= MAX_LAUNCHES_PER_CLIP


def test_the_decoders_never_wait_for_the_trainer(cuda, awkward):
    paths = [awkward / name for name in ("plain.mp4", "odd_size.webm", "empty.mp4", "hevc.mp4")]
    batches, _ = local_rank(paths, ClipSpec(frames=2, audio=None), "trainer", "nvdec")
    _, count = first_batch(cuda, batches)
    by_stream = {}
    for operation in cuda.log:
        by_stream.setdefault(operation.stream, []).append(operation.name)
    # The trainer's stream records no event, so nothing can wait for it.
    assert set(by_stream.pop(cuda.default_stream)) == {"wait_event", "record_stream"}
    (of_batcher,) = (names for names in by_stream.values() if "upload" in names)
    # It waits for the two decoded clips, and copies those and the CPU's into the batch.
    assert [of_batcher.count(name) for name in ("wait_event", "copy_")] == [2 * count, 3 * count]
    for of_decoder in (names for names in by_stream.values() if names is not of_batcher):
        assert "wait_event" not in of_decoder
        assert of_decoder[-1] == "record_event"
    assert len(by_stream) >= 3


def test_a_stalled_trainer_has_a_bounded_number_of_batches_on_its_gpu(
    standin, awkward, monkeypatch
):
    decode, decoded, threads = backend.decode_frames, [], set()

    def noting(*arguments, **options):
        threads.add(threading.current_thread())
        decoded.append(decode(*arguments, **options))
        return decoded[-1]

    monkeypatch.setattr(backend, "decode_frames", noting)
    spec = ClipSpec(frames=1, size=8, audio=None)
    paths = [awkward / "plain.mp4"] * 40
    batches, pool = local_rank(paths, spec, "trainer", "nvdec", engines=3, batch_size=2)
    next(iter(batches))
    # That is 2 + ceil(2 * engines / batch_size) batches, and one more is with the actor.
    wait_for(lambda: len(decoded) >= 5 * 2, "the prefetched batches")
    assert [each.batch is not None for each in batches._prefetcher.queue] == [True] * 4 + [False]
    assert (len(decoded), len(pool.answers)) == (5 * 2, 6 * 2)
    assert len(threads) <= 6


def test_from_actors_uint8_is_uploaded_from_pinned_memory_and_then_normalised(cuda, awkward):
    spec = ClipSpec(frames=2, augment={"normalize": True})
    batch, count = first_batch(cuda, local_rank([awkward / "plain.mp4"] * 4, spec)[0])
    assert (batch["video"].dtype, batch["video"].is_cuda) == (torch.float32, True)
    uploads = [each for each in cuda.log if "upload" in each.name]
    assert ({each.name for each in uploads}, uploads[0].dtypes) == ({"upload"}, {torch.uint8})
    assert len(cuda.pinned) == count * len(uploads)


@pytest.mark.gpu
@pytest.mark.parametrize("augment", [{}, {"layout": "THWC"}])
def test_a_busy_trainer_reads_whole_batches(augment, awkward):
    """Its copies are queued behind other work, by when the batches have long been freed."""
    names = ["plain.mp4", "b_frames.mp4", "odd_size.webm", "hevc.mp4", "vp9.webm"] * 16
    spec = ClipSpec(sampler="segments", size=(48, 64), fit="stretch", audio=None, augment=augment)
    batches, _ = local_rank([awkward / name for name in names], spec, "trainer", "nvdec", engines=4)
    copies = []
    with torch.cuda.stream(torch.cuda.Stream()):
        for batch in batches:
            torch.cuda._sleep(100_000_000)
            copies += zip(batch["video"].clone(), batch["frame_indices"].clone(), strict=True)
        assert all(numbers_in(video) == numbers.tolist() for video, numbers in copies)
