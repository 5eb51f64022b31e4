"""Which draws a DataLoader gets with and without `set_epoch`, and how a `ClipSampler` resumes."""

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, StackDataset, Subset

import raypipe
from raypipe import (
    ClipDataset,
    ClipLoader,
    ClipSampler,
    ClipSpec,
    ConfigError,
    DecodingLoader,
    collate,
)

AUGMENT = {"random_resized_crop": True}
SPEC = ClipSpec(frames=1, size=16, audio=None, augment=AUGMENT)
WORKERS = [{}, {"num_workers": 2}, {"num_workers": 1, "persistent_workers": True}]


@pytest.fixture
def rows(awkward):
    return [{"key": f"k{at}", "path": awkward / "plain.mp4", "end": 0.1} for at in range(5)]


def draws_in(batches):
    return [
        (key, tuple(box.tolist()))
        for batch in batches
        for key, box in zip(batch["key"], batch["crop_box"], strict=True)
        if key
    ]


@pytest.mark.parametrize("options", WORKERS, ids=["no workers", "workers", "persistent"])
@pytest.mark.parametrize("kind", ["clips", "subset", "joined", "shards", "decoding"])
def test_passes_differ_and_repeat_from_the_seed_until_the_epoch_is_set(
    kind, options, rows, awkward, tmp_path
):
    if kind == "shards":
        from tests.support.shards import write_shards  # `make gpu-check` runs without pyarrow.

        write_shards(tmp_path, awkward, rows, ClipSpec(frames=1, size=32, audio=None))

    def make():
        torch.manual_seed(0)
        dataset = ClipDataset(rows, SPEC)
        if kind == "shards":
            dataset = raypipe.ShardDataset(tmp_path, AUGMENT)
        if kind == "decoding":
            return dataset, DecodingLoader(dataset, 2, decoder="cpu", **options)
        given = Subset(dataset, range(5)) if kind == "subset" else dataset
        if kind == "joined":
            given = ConcatDataset([dataset])
        return dataset, DataLoader(given, 2, collate_fn=collate, **options)

    dataset, loader = make()
    first = draws_in([collate(list(dataset))])
    passes = draws_in(loader) + draws_in(loader)
    assert len(set(passes)) == 10
    assert draws_in([collate([dataset[at] for at in range(5)])]) == first
    dataset, loader = make()
    assert draws_in(loader) + draws_in(loader) == passes
    dataset.set_epoch(0)
    assert draws_in(loader) == draws_in(loader) == first


@pytest.mark.parametrize("workers", [0, 1])
def test_passes_differ_on_nvdec(workers, rows, nvdec):
    loader = DecodingLoader(ClipDataset(rows, SPEC), 2, decoder=nvdec, num_workers=workers)
    assert len(set(draws_in(loader) + draws_in(loader))) == 10
    loader.dataset.set_epoch(3)
    assert draws_in(loader) == draws_in([collate(list(ClipLoader(SPEC, "cpu").map(rows, 3)))])


def test_a_subclass_gets_plain_indices_and_new_draws(rows):
    class Numbered(ClipDataset):
        def __getitem__(self, index):
            return super().__getitem__(index + 0) | {"number": index}

    loader = DataLoader(Numbered(rows, SPEC), 5, collate_fn=collate)
    assert next(iter(loader))["number"].tolist() == [0, 1, 2, 3, 4]
    assert len(set(draws_in(loader) + draws_in(loader))) == 10


def test_a_wrapper_that_forwards_attributes_is_not_skipped(rows):
    class Relabelled:
        def __init__(self, dataset):
            self.dataset = dataset

        def __getattr__(self, name):
            return getattr(self.dataset, name)

        def __len__(self):
            return 2

        def __getitem__(self, index):
            return self.dataset[index] | {"label": 7}

    (batch,) = DataLoader(Relabelled(ClipDataset(rows, SPEC)), 2, collate_fn=collate)
    assert batch["label"].tolist() == [7, 7]
    loader = DataLoader(Relabelled(ClipDataset(rows, SPEC)), 2, collate_fn=collate)
    assert len(set(draws_in(loader) + draws_in(loader))) == 4


def test_a_loader_without_batches_gets_new_draws(rows):
    loader = DataLoader(ClipDataset(rows, SPEC), None)
    assert len(set(draws_in([collate([*loader, *loader])]))) == 10


def test_two_datasets_that_a_wrapper_pairs_keep_the_same_draws(rows):
    backwards = Subset(ClipDataset(rows[::-1], SPEC), range(4, -1, -1))
    pairs = ConcatDataset([StackDataset(ClipDataset(rows, SPEC), backwards)])
    loader = DataLoader(pairs, 2, collate_fn=list)
    left, right = zip(*(pair for _ in range(2) for batch in loader for pair in batch), strict=True)
    assert draws_in([collate(left)]) == draws_in([collate(right)])
    assert len(set(draws_in([collate(left)]))) == 10


def test_a_sample_and_a_batch_size_can_be_saved_and_loaded(rows, tmp_path):
    dataset = ClipDataset(rows, SPEC)
    torch.save([dataset[0], ClipSampler(dataset, 2).batch_size], tmp_path / "saved")
    sample, batch_size = torch.load(tmp_path / "saved")
    assert (sample["key"], batch_size) == ("k0", 2)


def test_a_run_that_resumes_from_its_first_seed_does_not_replay_its_draws(rows):
    def one_pass(epoch):
        torch.manual_seed(0)
        dataset = ClipDataset(rows, SPEC)
        sampler = DistributedSampler(dataset, 1, 0)
        sampler.set_epoch(epoch)
        return draws_in(DataLoader(dataset, 5, sampler=sampler, collate_fn=collate))

    assert len(set(one_pass(0) + one_pass(1))) == 10


def test_each_pass_of_a_sampler_is_the_next_epoch_until_one_is_set(rows):
    sampler = ClipSampler(ClipDataset(rows, SPEC), 2)
    passes = [list(sampler) for _ in range(3)]
    for epoch in (2, 0, 1):
        sampler.set_epoch(epoch)
        assert list(sampler) == list(sampler) == passes[epoch]
    assert passes[0] != passes[1]


@pytest.mark.parametrize("sets_epoch", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_stateful_loader_resumes_from_any_batch_and_between_epochs(workers, sets_epoch, rows):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def train(first_epoch=0, state=None):
        dataset = ClipDataset(rows, SPEC)
        sampler = ClipSampler(dataset, 2)
        loader = StatefulDataLoader(
            dataset, batch_sampler=sampler, collate_fn=collate, num_workers=workers
        )
        if state:
            loader.load_state_dict(state)
        batches, saved = [], []
        for epoch in range(first_epoch, 3):
            if sets_epoch:
                sampler.set_epoch(epoch)
            for batch in loader:
                batches.append(draws_in([batch]))
                saved.append((len(batches), epoch, loader.state_dict()))
            saved.append((len(batches), epoch + 1, loader.state_dict()))
        return batches, saved

    whole, saved = train()
    for done, epoch, state in saved[4:8]:
        assert train(epoch, state)[0] == whole[done:]
    if sets_epoch:
        with pytest.raises(ConfigError, match=r"resume with set_epoch\(1\)"):
            train(0, saved[4][2])


def test_a_state_that_would_skip_prefetched_batches_is_refused(rows):
    dataset = ClipDataset(rows, SPEC)
    sampler = ClipSampler(dataset, 2)
    next(iter(DataLoader(dataset, batch_sampler=sampler, collate_fn=collate, num_workers=1)))
    with pytest.raises(ConfigError, match=r"sampler\.state_dict\(batches_done\)"):
        sampler.state_dict()
    assert sampler.state_dict(1)["clips"] == 2


def test_accelerate_neither_moves_a_fixed_epoch_nor_discards_a_state(rows):
    from accelerate.data_loader import prepare_data_loader

    dataset = ClipDataset(rows, SPEC)
    dataset.set_epoch(0)
    loader = prepare_data_loader(DataLoader(dataset, 2, collate_fn=collate), None, 2, 0)
    assert draws_in(loader) == draws_in(loader)

    sampler = ClipSampler(dataset := ClipDataset(rows, SPEC), 1)
    sampler.load_state_dict(sampler.state_dict(2) | {"epoch": 3})
    loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate)
    loader = prepare_data_loader(loader, None, 2, 0)
    with pytest.raises(ConfigError, match=r"loader\.set_epoch\(sampler\.epoch\)"):
        list(loader)
    loader.set_epoch(sampler.epoch)
    assert [len(list(loader)), len(list(loader)), sampler.epoch] == [2, 3, 4]
