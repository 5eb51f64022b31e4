"""Trains a small audio-visual classifier with Ray Train, on batches streamed from the videos.

    python train_av.py                          # on generated clips
    python train_av.py TRAIN_MANIFEST TEST_MANIFEST [--root DIR] [--workers N] [--gpu]
    python train_av.py --pack                   # trains from a pack of the training clips

Both manifests need a `label`. The same --name and --storage resume from the last checkpoint.
"""

import argparse
import os
import random
import tempfile
from pathlib import Path
from typing import Any

import ray.train
import torch
from ray.train import Checkpoint, CheckpointConfig, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer, get_device, prepare_model
from torch import nn

from raypipe import Augment, ClipSpec, Job, list_classes, pack, stream
from raypipe.config import KaldiFbank
from raypipe.synthetic import write_clip

CLASSES = {"red": (0.0, 220), "yellow": (0.17, 480), "green": (0.35, 1000), "blue": (0.62, 2200)}
MEL_BINS = 32


class Classifier(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.eyes = nn.Sequential(
            nn.Conv3d(3, 16, (1, 4, 4), (1, 4, 4)),
            nn.ReLU(),
            nn.Conv3d(16, 32, 3, (1, 2, 2), padding=1),
            nn.ReLU(),
            nn.AdaptiveMaxPool3d(1),
        )
        self.ears = nn.Sequential(nn.Conv1d(MEL_BINS, 32, 5, 2), nn.ReLU(), nn.AdaptiveAvgPool1d(1))
        self.head = nn.Linear(64, classes)

    def forward(self, video: torch.Tensor, audio: torch.Tensor) -> torch.Tensor:
        """Logits, from float (B, 3, T, H, W) and (B, bins, frames)."""
        return self.head(torch.cat([self.eyes(video).flatten(1), self.ears(audio).flatten(1)], 1))


def train_loop(config: dict[str, Any]) -> None:
    train, test = ray.train.get_dataset_shard("train"), ray.train.get_dataset_shard("test")
    torch.manual_seed(0)
    network = Classifier(config["classes"])
    model = prepare_model(network)
    optimiser = torch.optim.AdamW(model.parameters(), 0.01)
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"), get_device())
        network.load_state_dict(saved["model"])
        optimiser.load_state_dict(saved["optimiser"])
        train.load_state_dict(saved["data"])

    for epoch in range(train.epoch, config["epochs"]):
        for batch in train.iter_torch_batches():
            logits = model(batch["video"], batch["audio"])
            losses = nn.functional.cross_entropy(logits, batch["label"], reduction="none")
            optimiser.zero_grad()
            # Clips that failed, and the last batch's padding, are not `ok` and count for nothing.
            ((losses * batch["ok"]).sum() / batch["ok"].sum().clamp(min=1)).backward()
            optimiser.step()

        counts = torch.zeros(2, device=get_device())
        with torch.no_grad():
            for batch in test.iter_torch_batches():
                # Each video has several views, whose probabilities are averaged.
                logits = network(batch["video"].flatten(0, 1), batch["audio"].flatten(0, 1))
                scores = logits.softmax(1).unflatten(0, batch["video"].shape[:2]).mean(1)
                is_right = scores.argmax(1) == batch["label"]
                counts += torch.stack([(is_right & batch["ok"]).sum(), batch["ok"].sum()])
        torch.distributed.all_reduce(counts)
        metrics = {
            "epoch": epoch,
            "accuracy": float(counts[0] / counts[1]),
            "tested": int(counts[1]),
            "waited_for_data": round(train.wait_share, 2),
        }
        with tempfile.TemporaryDirectory() as folder:
            is_first = ray.train.get_context().get_world_rank() == 0
            if is_first:
                state = {"model": network.state_dict(), "optimiser": optimiser.state_dict()}
                torch.save(state | {"data": train.state_dict()}, Path(folder, "state.pt"))
                print(metrics)
            ray.train.report(metrics, Checkpoint.from_directory(folder) if is_first else None)


def generate(folder: Path, count: int, seed: int) -> str:
    """A manifest of clips whose class is both the disc's colour and the tone's pitch."""
    draw, lines = random.Random(seed), ["path,label"]
    for number in range(count):
        label = list(CLASSES)[number % len(CLASSES)]
        hue, tone_hz = CLASSES[label]
        hue, tone_hz = (hue + draw.uniform(-0.04, 0.04)) % 1, tone_hz * draw.uniform(0.85, 1.15)
        write_clip(folder / f"{seed}-{number}.mp4", hue, tone_hz, seconds=1.2, height=72, width=96)
        lines.append(f"{seed}-{number}.mp4,{label}")
    (manifest := folder / f"{seed}.csv").write_text("\n".join(lines) + "\n")
    return str(manifest)


def fit(train_manifest: str, test_manifest: str, options: argparse.Namespace, storage: str) -> None:
    shared = {"sampler": "window", "frames": 4, "stride": 4, "size": 48}
    shared["audio"] = KaldiFbank(mel_bins=MEL_BINS, frames=48, mean=-5, std=5)
    plain = {"normalize": True, "layout": "CTHW"}
    varied = Augment(random_resized_crop={"scale": (0.6, 1)}, flip=0.5, time_mask=8, **plain)
    train_clip = ClipSpec(**shared, augment=varied)
    test_clip = ClipSpec(**shared, position="center", windows=2, crops=3, augment=Augment(**plain))

    scaling = ScalingConfig(num_workers=options.workers, use_gpu=options.gpu)
    classes = list_classes(train_manifest, options.root)
    read = {"classes": classes}
    train_job = Job(manifest=train_manifest, root=options.root, read=read, clip=train_clip)
    test_job = Job(manifest=test_manifest, root=options.root, read=read, clip=test_clip)
    if options.pack:
        out = f"{storage}/{options.name}-pack"
        pack(Job(manifest=train_manifest, root=options.root, output=out, pack={"short_side": 64}))
        train_job = Job(manifest=out, read=read, clip=train_clip)
    trainer = TorchTrainer(
        train_loop,
        train_loop_config={"classes": len(classes), "epochs": options.epochs},
        scaling_config=scaling,
        datasets={
            "train": stream(train_job, options.batch_size, scaling=scaling),
            "test": stream(test_job, options.batch_size, shuffle=False),
        },
        run_config=RunConfig(
            name=options.name,
            storage_path=storage,
            failure_config=FailureConfig(max_failures=2),
            checkpoint_config=CheckpointConfig(num_to_keep=1),
        ),
    )
    metrics = trainer.fit().metrics
    print(f"Accuracy on {metrics['tested']} held-out clips: {metrics['accuracy']:.0%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifests", nargs="*", metavar="MANIFEST", help="training, then test")
    parser.add_argument("--root")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--gpu", action="store_true", help="give each worker a whole GPU")
    parser.add_argument("--pack", action="store_true", help="pack the training clips first")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--name", default="train_av")
    parser.add_argument("--storage", help="where checkpoints go (default: nowhere lasting)")
    options = parser.parse_args()
    if len(options.manifests) not in (0, 2):
        parser.error("give a training and a test manifest, or neither")
    with tempfile.TemporaryDirectory() as folder:
        manifests = options.manifests or [
            generate(Path(folder), *each) for each in ((48, 0), (30, 1))
        ]
        storage = options.storage or folder
        fit(*manifests, options, storage if "://" in storage else os.path.abspath(storage))


if __name__ == "__main__":
    main()
