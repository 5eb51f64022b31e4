"""Trains in Lightning, the Hugging Face Trainer and accelerate, as their users would.

It takes a manifest, a folder and the names of scenarios. Each runs three times: undisturbed, killed
after its first epoch, and resumed. Every rank logs what it trains on. The ranks are forked, so that
the frameworks are imported only once.
"""

import json
import multiprocessing
import os
import runpy
import signal
import sys
import warnings
from functools import partial
from pathlib import Path

import accelerate
import lightning
import torch
import transformers
from torch.utils.data import DataLoader, Subset
from torchdata.stateful_dataloader import StatefulDataLoader

from raypipe import (
    ClipDataset,
    ClipSampler,
    ClipSpec,
    collate,
    collate_for_transformers,
    without_ignored,
)

AUGMENT = {"random_resized_crop": True, "normalize": True}
SPEC = ClipSpec(sampler="segments", frames=2, size=16, audio=None, augment=AUGMENT)
EPOCHS = 3


class Run:
    """One rank's part in one run."""

    def __init__(self, folder, phase, rank, last_step):
        self.folder = folder / ("undisturbed" if phase == "undisturbed" else "disturbed")
        self.log = folder / f"{phase}-{rank}.jsonl"
        self.phase = phase
        self.last_step = last_step
        self.steps = 0

    def note(self, rows, video):
        if self.phase == "killed" and self.steps == self.last_step:
            if torch.distributed.is_initialized():
                torch.distributed.barrier()  # Rank 0 has saved the checkpoint by then.
            os.killpg(0, signal.SIGKILL)
        self.steps += 1
        sums = [round(each, 2) for each in video.flatten(1).sum(1).tolist()]
        with self.log.open("a") as file:
            print(json.dumps(list(zip(rows.tolist(), sums, strict=True))), file=file)


class Module(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run = run
        self.weight = torch.nn.Parameter(torch.ones(()))

    def training_step(self, batch):
        self.run.note(batch["row"], batch["video"])
        return self.weight * batch["video"].mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def with_lightning(loader, run, saves_each_step=True, **options):
    lightning.seed_everything(0)
    saving = {"every_n_train_steps": 1} if saves_each_step else {}
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=EPOCHS,
        callbacks=[lightning.pytorch.callbacks.ModelCheckpoint(run.folder, **saving)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.fit(Module(run), loader, ckpt_path=next(run.folder.glob("*.ckpt"), None))


class Model(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run
        self.head = torch.nn.Linear(1, 100)

    def forward(self, pixel_values, labels):
        if self.training:
            self.run.note(labels, pixel_values)
        logits = self.head(pixel_values.flatten(1).mean(1, keepdim=True))
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def with_trainer(dataset, batch_size, run, **options):
    arguments = transformers.TrainingArguments(
        run.folder,
        use_cpu=True,
        remove_unused_columns=False,
        num_train_epochs=EPOCHS,
        per_device_train_batch_size=batch_size,
        save_steps=run.last_step,
        disable_tqdm=True,
        **options,
    )
    seen = without_ignored(lambda found: {"labels": sorted(found.label_ids.tolist())})
    trainer = transformers.Trainer(
        Model(run), arguments, collate_for_transformers, dataset, dataset, compute_metrics=seen
    )
    trainer.train(resume_from_checkpoint=run.phase == "resumed")
    assert all(each.isfinite().all() for each in trainer.model.parameters())
    run.log.with_suffix(".evaluated").write_text(json.dumps(trainer.evaluate()["eval_labels"]))


def with_accelerate(loader, run, **options):
    config = accelerate.DataLoaderConfiguration(**options)
    accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
    loader = accelerator.prepare(loader)
    checkpoint = run.folder / "checkpoint"
    if run.phase == "resumed":
        accelerator.load_state(checkpoint)
    first_epoch, done = divmod(run.last_step if run.phase == "resumed" else 0, len(loader))
    for epoch in range(first_epoch, EPOCHS):
        active = loader
        if run.phase == "resumed" and epoch == first_epoch:
            active = accelerator.skip_first_batches(loader, done)
        gathered = []
        for batch in active:
            run.note(batch["row"], batch["video"])
            gathered += accelerator.gather_for_metrics(batch["row"]).tolist()
            if run.phase == "killed" and run.steps == run.last_step:
                accelerator.save_state(checkpoint)
    run.log.with_suffix(".evaluated").write_text(json.dumps(sorted(gathered)))


def scenario(name, dataset):
    """Return the ranks, the steps before the kill, and the training. There is no process group."""

    def sampled(kind=DataLoader, batch_size=2, **options):
        sampler = ClipSampler(dataset, batch_size)
        return kind(dataset, batch_sampler=sampler, collate_fn=collate, **options)

    stateful = partial(with_lightning, sampled(StatefulDataLoader, num_workers=1))
    plain = DataLoader(dataset, 2, shuffle=True, collate_fn=collate)
    persistent = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    by_epochs = partial(with_lightning, saves_each_step=False)
    as_given = partial(with_lightning, use_distributed_sampler=False)
    return {
        "lightning": (2, 4, stateful),
        "lightning at an epoch's end": (2, 6, stateful),
        "lightning without its sampler": (2, 4, partial(as_given, sampled(StatefulDataLoader))),
        "lightning by epochs": (2, 6, partial(by_epochs, sampled(num_workers=1))),
        "lightning after a last step": (2, 6, partial(with_lightning, sampled(num_workers=1))),
        "lightning with a dataset": (2, 6, partial(by_epochs, plain)),
        "trainer": (2, 4, partial(with_trainer, dataset, 2, **persistent)),
        "trainer with a subset": (
            2,
            4,
            partial(with_trainer, Subset(dataset, range(len(dataset))), 2),
        ),
        "trainer alone": (1, 14, partial(with_trainer, dataset, 1)),
        "accelerate": (2, 4, partial(with_accelerate, sampled())),
        "accelerate split": (
            2,
            4,
            partial(with_accelerate, sampled(batch_size=4), split_batches=True),
        ),
        "accelerate with a dataset": (
            2,
            4,
            partial(with_accelerate, plain, use_seedable_sampler=True),
        ),
    }[name]


def as_rank(train, run, rank, ranks, meeting_file):
    os.setpgid(0, 0)  # The kill then reaches this rank's workers, and nothing else.
    warnings.simplefilter("ignore")
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
        # The ranks meet in a file, as torch's usual store listens on every address.
        store = f"file://{meeting_file}"
        torch.distributed.init_process_group("gloo", store, world_size=ranks, rank=rank)
    torch.manual_seed(0)
    train(run)


def run_scenario(name, manifest, folder):
    folder.mkdir()
    for phase in ("undisturbed", "killed", "resumed"):
        processes = []
        # Each rank has a dataset of its own, as the memory of one would be shared after a fork.
        scenarios = [scenario(name, ClipDataset(manifest, SPEC)) for _ in range(2)]
        for rank, (ranks, last_step, train) in enumerate(scenarios):
            if rank < ranks:
                run = Run(folder, phase, rank, last_step)
                arguments = (train, run, rank, ranks, folder / f"{phase}.meeting")
                processes.append(multiprocessing.Process(target=as_rank, args=arguments))
                processes[-1].start()
        for process in processes:
            process.join()
            assert (process.exitcode == 0) == (phase != "killed"), (name, phase)


def run_script(script, folder):
    """Train a tiny model from packs, and then fine-tune the model that this has saved."""
    packs = [str(folder / "train-pack"), str(folder / "test-pack")]
    out = folder / Path(script).stem
    for flags in ([f"--output={out}"], [f"--output={out}-2", f"--model={out}/model", "--epochs=1"]):
        sys.argv = [script, *packs, *flags]
        process = multiprocessing.Process(target=runpy.run_path, args=(script, None, "__main__"))
        process.start()
        process.join()
        assert process.exitcode == 0


if __name__ == "__main__":
    torch.set_num_threads(1)
    _ = transformers.Trainer, transformers.VideoMAEForVideoClassification  # They load on first use.
    manifest, folder, *names = sys.argv[1:]
    for name in names:
        if name.endswith(".py"):
            run_script(name, Path(folder))
        else:
            run_scenario(name, manifest, Path(folder, name))
