"""Resuming and gathering in an accelerate loop. One process plays each rank in turn."""

import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

from raypipe import ClipDataset, ClipSampler, ClipSpec, ConfigError, ShardDataset, collate
from raypipe.synthetic import write_clip
from tests.training.test_epochs import AUGMENT, SPEC, draws_in

EPOCHS = 3


@pytest.fixture
def rows(awkward):
    return [{"key": f"k{at}", "path": awkward / "plain.mp4", "end": 0.1} for at in range(5)]


@pytest.fixture
def accelerator_of(monkeypatch):
    from accelerate import Accelerator, DataLoaderConfiguration
    from accelerate.state import AcceleratorState, GradientState

    def make(rank, ranks, **options):
        monkeypatch.setattr(Accelerator, "num_processes", ranks)
        monkeypatch.setattr(Accelerator, "process_index", rank)
        torch.manual_seed(0)
        return Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**options))

    yield make
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


class Wrapper:
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        return self.dataset[index]


def loader_of(rows, kind="sampler"):
    dataset = ClipDataset(rows, SPEC)
    if kind == "sampler":
        return DataLoader(dataset, batch_sampler=ClipSampler(dataset, 2), collate_fn=collate)
    if kind == "joined":
        return DataLoader(ConcatDataset([dataset]), 2, collate_fn=collate)
    return DataLoader(dataset, 2, shuffle=True, collate_fn=collate)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("kind", ["sampler", "seedable"])
@pytest.mark.parametrize("stateful", [False, True])
def test_load_state_brings_back_the_epoch(stateful, kind, ranks, rows, accelerator_of, tmp_path):
    def train(name, checkpoint=None):
        """Return the batches, and a checkpoint for each batch and for each epoch's end."""
        options = {"use_stateful_dataloader": stateful, "use_seedable_sampler": kind == "seedable"}
        accelerator = accelerator_of(0, ranks, **options)
        loader = accelerator.prepare(loader_of(rows, kind))
        folder, first_epoch, skipped, _ = checkpoint or (None, 0, 0, 0)
        if folder:
            accelerator.load_state(folder)
        batches, saved = [], []

        def save(epoch, done):
            folder = accelerator.save_state(tmp_path / f"{name}-{len(saved)}")
            saved.append((folder, epoch, done, len(batches)))

        for epoch in range(first_epoch, EPOCHS):
            active = loader
            if skipped and not stateful:
                active = accelerator.skip_first_batches(loader, skipped)
            for done, batch in enumerate(active, skipped + 1):
                batches.append(draws_in([batch]))
                # A stateful loader that is saved at its last batch goes on with the next epoch.
                save(*((epoch + 1, 0) if stateful and done == len(loader) else (epoch, done)))
            skipped = 0
            save(epoch + 1, 0)
        return batches, saved

    whole, saved = train("whole")
    second_epoch = saved[len(saved) // EPOCHS :][: len(saved) // EPOCHS]
    for at, checkpoint in enumerate(second_epoch):
        assert train(f"resumed{at}", checkpoint)[0] == whole[checkpoint[-1] :]
    resumed, saved_again = train("once", second_epoch[0])
    for at, checkpoint in enumerate(saved_again[:3]):
        assert train(f"twice{at}", checkpoint)[0] == resumed[checkpoint[-1] :]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("stateful", [False, True])
def test_a_checkpoint_of_ones_own_needs_the_epoch_once(stateful, ranks, rows, accelerator_of):
    def prepared():
        accelerator = accelerator_of(0, ranks, use_stateful_dataloader=stateful)
        return accelerator, accelerator.prepare(loader_of(rows))

    def resumed(epoch):
        accelerator, loader = prepared()
        if epoch is not None:
            loader.set_epoch(epoch)
        if stateful:
            loader.load_state_dict(states[epoch or 0])
        rest = loader if stateful else accelerator.skip_first_batches(loader, 1)
        return draws_in(rest) + draws_in(loader)

    _, loader = prepared()
    epochs, states = [], []
    for _ in range(EPOCHS):
        batches = iter(loader)
        epochs.append([next(batches)])
        states.append(loader.state_dict() if stateful else None)
        epochs[-1] += batches
    for epoch in (0, 1):
        assert resumed(epoch) == draws_in(epochs[epoch][1:] + epochs[epoch + 1])
    with pytest.raises(ConfigError, match=r"loader\.set_epoch\(epoch\) once"):
        resumed(None)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("own_checkpoint", [False, True])
def test_a_look_at_one_batch_before_resuming_changes_nothing(
    own_checkpoint, ranks, rows, accelerator_of, tmp_path
):
    def prepared():
        accelerator = accelerator_of(0, ranks, use_seedable_sampler=True)
        return accelerator, accelerator.prepare(loader_of(rows, "seedable"))

    accelerator, loader = prepared()
    list(loader)
    batches = iter(loader)
    next(batches)
    accelerator.save_state(tmp_path)
    expected = draws_in(batches) + draws_in(loader)
    accelerator, loader = prepared()
    next(iter(loader))
    if own_checkpoint:
        loader.set_epoch(1)
    else:
        accelerator.load_state(tmp_path)
    assert draws_in(accelerator.skip_first_batches(loader, 1)) + draws_in(loader) == expected


def test_a_resumed_run_does_not_replay_the_draws_behind_a_wrapper(rows, accelerator_of, tmp_path):
    accelerator = accelerator_of(0, 1)
    loader = accelerator.prepare(loader_of(rows, "joined"))
    first = draws_in(loader)
    accelerator.save_state(tmp_path)
    second = draws_in(loader)
    assert len(set(first + second)) == 10
    accelerator = accelerator_of(0, 1)
    loader = accelerator.prepare(loader_of(rows, "joined"))
    accelerator.load_state(tmp_path)
    assert not set(draws_in(loader)) & set(first)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_wrapper_with_a_clip_sampler_resumes_exactly(ranks, rows, accelerator_of, tmp_path):
    def prepared():
        accelerator = accelerator_of(0, ranks)
        dataset = ClipDataset(rows, SPEC)
        sampler = ClipSampler(dataset, 2)
        loader = DataLoader(Wrapper(dataset), batch_sampler=sampler, collate_fn=collate)
        return accelerator, accelerator.prepare(loader)

    accelerator, loader = prepared()
    list(loader)
    batches = iter(loader)
    next(batches)
    accelerator.save_state(tmp_path)
    expected = draws_in(batches) + draws_in(loader)
    accelerator, loader = prepared()
    accelerator.load_state(tmp_path)
    assert draws_in(accelerator.skip_first_batches(loader, 1)) + draws_in(loader) == expected


def test_shards_resume_with_their_epochs_draws(rows, awkward, accelerator_of, tmp_path):
    from tests.support.shards import write_shards  # `make gpu-check` runs without pyarrow.

    def prepared():
        accelerator = accelerator_of(0, 1)
        loader = DataLoader(ShardDataset(tmp_path, AUGMENT), 2, collate_fn=collate)
        return accelerator, accelerator.prepare(loader)

    write_shards(tmp_path, awkward, rows, ClipSpec(frames=1, size=32, audio=None))
    accelerator, loader = prepared()
    list(loader)
    batches = iter(loader)
    next(batches)
    accelerator.save_state(tmp_path / "checkpoint")
    expected = draws_in(batches) + draws_in(loader)
    accelerator, loader = prepared()
    accelerator.load_state(tmp_path / "checkpoint")
    assert draws_in(accelerator.skip_first_batches(loader, 1)) + draws_in(loader) == expected


@pytest.fixture(scope="module")
def wide_and_tall(tmp_path_factory):
    """Six wide clips, and then three tall ones."""
    folder = tmp_path_factory.mktemp("shapes")
    write_clip(folder / "wide.mp4", 0, seconds=0.2, height=32, width=64)
    write_clip(folder / "tall.mp4", 0, seconds=0.2, height=64, width=32)
    wide = {"path": folder / "wide.mp4", "source_height": 32, "source_width": 64}
    tall = {"path": folder / "tall.mp4", "source_height": 64, "source_width": 32}
    return [{"key": at} | row for at, row in enumerate([wide] * 6 + [tall] * 3)]


@pytest.mark.parametrize(
    ("ranks", "batch_size", "sampling", "options", "expected"),
    [
        (1, 4, {}, {}, [0, 1, 2, 3, 4, 5, -1, -1, 6, 7, 8]),
        (2, 2, {}, {}, [0, 1, 2, 3, 4, 5, -1, -1, 6, 7, 8]),
        (2, 4, {}, {"split_batches": True}, [0, 1, 2, 3, 4, 5, -1, -1, 6, 7, 8]),
        (2, 2, {}, {"use_stateful_dataloader": True}, [0, 1, 2, 3, 4, 5, -1, -1, 6, 7, 8]),
        (2, 2, {"drop_last": True}, {}, [0, 1, 2, 3]),
        (2, 3, {"rank": 0, "world_size": 1}, {}, [0, 1, 2, 3, 4, 5, 6, 7, 8]),
        (2, 4, {"rank": 0, "world_size": 1}, {}, [0, 1, 2, 3, 4, 5, -1, -1, 6, 7, 8]),
        (1, 4, {"rank": 0, "world_size": 2}, {}, [0, 2, 4, -1, 6, 8]),
    ],
)
def test_gather_for_metrics_keeps_every_real_clip(
    ranks, batch_size, sampling, options, expected, wide_and_tall, accelerator_of
):
    spec = ClipSpec(frames=1, buckets=[(16, 32), (32, 16)], audio=None)
    loaders = []
    for rank in range(ranks):
        accelerator = accelerator_of(rank, ranks, **options)
        dataset = ClipDataset(wide_and_tall, spec)
        sampler = ClipSampler(dataset, batch_size, shuffle=False, **sampling)
        # A stateful loader's worker takes the whole pass from the sampler before the loop begins.
        loading = {"num_workers": 1, "prefetch_factor": 4}
        loading = loading if "use_stateful_dataloader" in options else {}
        loader = DataLoader(dataset, batch_sampler=sampler, collate_fn=collate, **loading)
        loaders.append(accelerator.prepare(loader))
    gathered = []
    for step in zip(*loaders, strict=True):
        of_all_ranks = torch.cat([batch["row"] for batch in step])
        gathered += accelerator.gather_for_metrics(of_all_ranks).tolist()
    assert gathered == expected
