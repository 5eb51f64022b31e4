"""A mixture's weights under the Hugging Face Trainer, and the losses of the scripts in jobs/."""

import math
import runpy
from collections import Counter

import pytest
import torch
from torch.utils.data import ConcatDataset, Subset, WeightedRandomSampler

from raypipe import ClipDataset, ClipSpec, ConfigError, collate, collate_for_transformers, mix
from raypipe.synthetic import write_clip
from tests.support.jobs import REPOSITORY

AUGMENT = {"random_resized_crop": True, "normalize": True}
SPEC = ClipSpec(frames=1, size=16, audio=None, augment=AUGMENT)


@pytest.fixture(autouse=True)
def _accelerate_forgets_its_settings():
    from accelerate.state import AcceleratorState, GradientState

    yield
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    path = tmp_path_factory.mktemp("trainer") / "clip.mp4"
    write_clip(path, 0, seconds=0.1, height=96, width=96)
    return path


def mixture(clip, weights):
    """Rows 0 to 3 are the small dataset, and rows 4 to 39 the large one."""
    rows = [{"key": at, "path": clip} for at in range(40)]
    return mix({"small": rows[:4], "large": rows[4:]}, weights)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.seen = {True: [], False: []}

    def forward(self, row, crop_box, **_):
        self.seen[self.training] += zip(row.tolist(), map(tuple, crop_box.tolist()), strict=True)
        return {"loss": self.weight * 1}


def trainer_of(dataset, folder, **options):
    from transformers import Trainer, TrainingArguments

    settings = {"num_train_epochs": 2, "per_device_train_batch_size": 10, "save_steps": 5}
    arguments = TrainingArguments(
        folder, use_cpu=True, remove_unused_columns=False, disable_tqdm=True, **settings, **options
    )
    return Trainer(Model(), arguments, collate, dataset, dataset)


def trained_on(trainer, **options):
    trainer.train(**options)
    return trainer.model.seen[True]


def test_the_trainer_draws_by_a_mixtures_weights_and_evaluates_every_row(clip, tmp_path, caplog):
    rows = mixture(clip, {"small": 3, "large": 1})
    trainer = trainer_of(ClipDataset(rows, SPEC), tmp_path, eval_strategy="steps", eval_steps=6)
    seen = trained_on(trainer)
    assert len(seen) == 80
    assert abs(sum(row < 4 for row, _ in seen) - 60) < 12  # Without the weights it is 8.
    assert len(set(seen)) > 77  # A row that comes again has a new crop, except by chance.
    assert Counter(row for row, _ in seen[:40]) != Counter(row for row, _ in seen[40:])
    assert [row for row, _ in trainer.model.seen[False][:40]] == list(range(40))
    assert "not used" not in caplog.text

    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    resumed = trainer_of(ClipDataset(rows, SPEC), tmp_path, **workers)
    assert trained_on(resumed, resume_from_checkpoint=tmp_path / "checkpoint-5") == seen[50:]


@pytest.mark.parametrize("start", [None, "spawn"])
def test_it_draws_only_from_a_subsets_rows(start, clip, tmp_path):
    dataset = ClipDataset(mixture(clip, {"small": 1, "large": 0}), SPEC)
    subset = Subset(Subset(dataset, range(1, 40)), range(1, 11))
    workers = {"dataloader_multiprocessing_context": start, "dataloader_num_workers": 1}
    trainer = trainer_of(subset, tmp_path, max_steps=1, **(workers if start else {}))
    assert {row for row, _ in trained_on(trainer)} == {2, 3}


def test_it_draws_each_row_once_unless_a_mixture_has_weights(clip, tmp_path):
    people = [{"key": at, "path": clip, "dataset": "gym", "weight": 50 + at} for at in range(10)]
    # The weights of these rows differ by rounding.
    unweighted = mix({"a": people[:4], "b": people[4:]})
    assert unweighted[0]["weight"] != unweighted[-1]["weight"]
    for rows in (people, unweighted):
        seen = trained_on(trainer_of(ClipDataset(rows, SPEC), tmp_path, max_steps=1))
        assert sorted(row for row, _ in seen) == list(range(10))


def test_it_refuses_a_wrapped_mixture_unless_the_sampler_is_ones_own(clip, tmp_path):
    dataset = ClipDataset(mixture(clip, {"small": 1, "large": 0}), SPEC)
    with pytest.raises(ConfigError, match=r"behind a ConcatDataset.*raypipe\.mix"):
        trainer_of(ConcatDataset([dataset]), tmp_path).train()
    for given in (dataset, ConcatDataset([dataset])):
        trainer = trainer_of(given, tmp_path, max_steps=1)
        trainer._get_train_sampler = lambda _: WeightedRandomSampler([0] * 39 + [1], 10)
        assert {row for row, _ in trained_on(trainer)} == {39}


@pytest.fixture
def one_good_and_one_failed(clip, awkward):
    rows = [{"path": clip, "label": 1}, {"path": awkward / "empty.mp4", "label": 0}]
    spec = ClipSpec(frames=2, size=32, audio=None, augment={"normalize": True})
    return ClipDataset(rows, spec, max_failed=1)


def test_the_trainers_script_has_a_loss_without_a_good_clip(one_good_and_one_failed, tmp_path):
    from transformers import Trainer, TrainingArguments

    script = runpy.run_path(REPOSITORY / "jobs/finetune_transformers.py")
    model = script["load_model"](None, ["a", "b"])
    good, failed = ([sample] for sample in one_good_and_one_failed)
    stock = model(**collate_for_transformers(good)).loss.item()
    assert math.isnan(model(**collate_for_transformers(failed)).loss.item())

    settings = {"per_device_eval_batch_size": 1, "logging_nan_inf_filter": False}
    trainer = Trainer(
        model,
        TrainingArguments(tmp_path, use_cpu=True, remove_unused_columns=False, **settings),
        collate_for_transformers,
        train_dataset=failed,
        compute_loss_func=script["loss"],
        compute_metrics=script["metrics"],
    )
    assert trainer.evaluate(one_good_and_one_failed)["eval_loss"] == pytest.approx(stock)
    assert trainer.train().training_loss == 0
    assert all(each.isfinite().all() for each in model.parameters())


def test_so_has_lightnings(one_good_and_one_failed):
    script = runpy.run_path(REPOSITORY / "jobs/finetune_lightning.py")
    classifier = script["Classifier"](script["load_model"](None, ["a", "b"]), 0.1)
    assert classifier.training_step(collate([one_good_and_one_failed[1]])) == 0


@pytest.mark.parametrize("persistent", [False, True])
def test_a_wrapped_row_never_has_the_draws_of_an_earlier_epoch(persistent, clip, tmp_path):
    """Each epoch has other rows here, as it has on one rank of many."""

    class OneRowAnEpoch:
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __len__(self):
            return 1

        def __iter__(self):
            yield self.epoch

    dataset = ClipDataset(mixture(clip, None), SPEC)
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": persistent}
    trainer = trainer_of(ConcatDataset([dataset]), tmp_path, **workers)
    trainer._get_train_sampler = lambda _: OneRowAnEpoch()
    _, (row, crop) = trained_on(trainer)
    assert row == 1
    assert crop != tuple(dataset[1]["crop_box"].tolist())
    if not persistent:
        dataset.set_epoch(1)
        assert crop == tuple(dataset[1]["crop_box"].tolist())
