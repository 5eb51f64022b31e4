"""`DecodingLoader`, against a DataLoader over the same dataset."""

import pytest
from torch.utils.data import DataLoader

from raypipe import (
    ClipDataset,
    ClipSampler,
    ClipSpec,
    ConfigError,
    DecodeError,
    DecodingLoader,
    collate,
)
from raypipe.decode.nvdec import driver
from raypipe.training import trainer_gpu
from tests.support.media import numbers_in
from tests.training.test_trainer_decoding import NUMBERED, assert_same_batch

FORKED = {"num_workers": 1, "multiprocessing_context": "fork"}


@pytest.fixture
def paths(awkward, spoilt):
    names = ["plain.mp4", "odd_size.webm", "rotate_90.mp4", "empty.mp4", spoilt, "vp9.webm"]
    return [awkward / name for name in names]


def forbid_the_driver(worker):
    driver.library = driver.capabilities = None


def test_forked_workers_plan_and_the_batches_are_a_data_loaders(nvdec, paths):
    augment = {"flip": 0.5, "normalize": True, "time_mask": 9}
    spec = ClipSpec(sampler="segments", frames=2, buckets=[(16, 24), (24, 16)], augment=augment)
    dataset = ClipDataset(paths, spec, nvdec)
    sampler = ClipSampler(dataset, 4)
    options = FORKED | {"persistent_workers": True, "worker_init_fn": forbid_the_driver}
    loader = DecodingLoader(dataset, batch_sampler=sampler, engines_per_gpu=2, **options)
    assert loader.batch_sampler is sampler
    left_early = iter(loader)
    next(left_early)
    for epoch in (1, 2):
        sampler.set_epoch(epoch)
        expected = list(DataLoader(dataset, batch_sampler=sampler, collate_fn=collate))
        assert len(loader) == len(expected) == 3
        for pair in zip(loader, expected, strict=True):
            assert_same_batch(*pair)
    sampler.load_state_dict(sampler.state_dict(1))
    for pair in zip(loader, expected[1:], strict=True):
        assert_same_batch(*pair)


def test_a_look_at_another_pass_leaves_this_one_whole(nvdec, paths):
    loader = DecodingLoader(ClipDataset(paths, NUMBERED), engines_per_gpu=1)
    rows = [(batch["row"].item(), next(iter(loader))["row"].item()) for batch in loader]
    assert rows == [(row, 0) for row in range(len(paths))]


def test_a_subclass_whose_own_loading_would_be_skipped_is_refused(paths):
    class Relabelled(ClipDataset):
        def __getitem__(self, index):
            return super().__getitem__(index) | {"label": 1}

    with pytest.raises(ConfigError, match=r"would skip Relabelled\.__getitem__"):
        DecodingLoader(Relabelled(paths))


def test_what_nvdec_gives_up_on_is_decoded_on_the_cpu(standin, paths, monkeypatch):
    monkeypatch.setenv("STANDIN_DECODE_ERROR", "1")
    (batch,) = DecodingLoader(ClipDataset(paths[:1], NUMBERED), decoder="nvdec")
    assert batch["fallback_reason"] == ["NVDEC reported an error"]
    assert numbers_in(batch["video"][0]) == batch["frame_indices"][0].tolist()


def test_a_dataset_that_raises_does_so_at_the_bad_clips_batch(nvdec, paths):
    seen = []
    with pytest.raises(DecodeError, match=r"empty\.mp4"):
        seen.extend(DecodingLoader(ClipDataset(paths, NUMBERED, errors="raise"), **FORKED))
    assert len(seen) == 3


def test_with_no_nvdec_it_says_so_once_and_the_workers_decode(paths, monkeypatch, caplog):
    monkeypatch.setattr(driver, "why_unavailable", lambda gpu: "there is no NVIDIA driver")
    trainer_gpu._say_once.cache_clear()
    for _ in range(2):
        (batch,) = DecodingLoader(ClipDataset(paths[:1], NUMBERED))
        assert numbers_in(batch["video"][0]) == batch["frame_indices"][0].tolist()
    said = "raypipe: decoding in the workers and not in the trainer: there is no NVIDIA driver"
    assert caplog.messages == [said]


@pytest.mark.parametrize(
    "options",
    [{"collate_fn": collate}, {"batch_size": None}, {"engines_per_gpu": 0}, {"timeout_seconds": 0}],
)
def test_what_cannot_work_is_refused(options, paths):
    with pytest.raises(ConfigError, match=next(iter(options))):
        DecodingLoader(ClipDataset(paths), **options)
