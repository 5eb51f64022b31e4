"""Fine-tune VideoMAE with Lightning, and resume in the middle of an epoch.

    python finetune_lightning.py    # a tiny model on a pack of generated clips, in one process
    python finetune_lightning.py TRAIN_PACK TEST_PACK --model MCG-NJU/videomae-base

It needs lightning, torchdata and transformers. Any manifests with a `label` will do in place of
packs, and with those it uses all the GPUs. The same --output resumes from the last checkpoint.
"""

import argparse
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import VideoMAEConfig, VideoMAEForVideoClassification

from raypipe import ClipDataset, ClipSampler, ClipSpec, Job, collate, list_classes, pack
from raypipe.synthetic import write_clip

HUES = {"red": 0.0, "green": 0.35, "blue": 0.62}


def generated_pack(folder: Path, name: str, clips: int) -> str:
    """Pack clips whose label is their colour."""
    for label, hue in HUES.items():
        (videos := folder / name / label).mkdir(parents=True, exist_ok=True)
        for number in range(clips):
            varied = (hue + 0.06 * number / clips) % 1
            write_clip(videos / f"{number}.mp4", varied, seconds=0.5, height=48, width=64)
    out = folder / f"{name}-pack"
    pack(Job(manifest=folder / name, output=out, read={"label_from_folder": True}))
    return str(out)


def load_model(name: str | None, classes: list[str]) -> VideoMAEForVideoClassification:
    labels = {"id2label": dict(enumerate(classes))}
    if name:
        return VideoMAEForVideoClassification.from_pretrained(
            name, ignore_mismatched_sizes=True, **labels
        )
    tiny = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = VideoMAEConfig(image_size=32, num_frames=2, num_hidden_layers=1, **tiny, **labels)
    return VideoMAEForVideoClassification(config)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("manifests", nargs="*", metavar="MANIFEST", help="training, then test")
    parser.add_argument("--model", help="a VideoMAE checkpoint (default: a tiny, untrained one)")
    parser.add_argument("--output", type=Path, default="finetuned-lightning")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--workers", type=int, default=0, help="DataLoader workers for each rank")
    options = parser.parse_args()
    if len(options.manifests) not in (0, 2):
        parser.error("give a manifest for training and one for testing, or none")
    return options


class Classifier(lightning.LightningModule):
    def __init__(self, model: torch.nn.Module, rate: float) -> None:
        super().__init__()
        self.model = model.train()
        self.rate = rate
        self.counts = torch.zeros(2)

    def training_step(self, batch: dict) -> torch.Tensor:
        logits = self.model(batch["video"]).logits
        losses = torch.nn.functional.cross_entropy(logits, batch["label"], reduction="none")
        return (losses * batch["ok"]).mean()  # Padding and failed clips count for nothing.

    def test_step(self, batch: dict) -> None:
        is_right = self.model(batch["video"]).logits.argmax(1) == batch["label"]
        self.counts += torch.stack([is_right[batch["ok"]].sum(), batch["ok"].sum()]).cpu()

    def on_test_epoch_end(self) -> None:
        right, tested = self.all_gather(self.counts).reshape(-1, 2).sum(0).tolist()
        self.print(f"Accuracy on {tested:.0f} held-out clips: {right / tested:.0%}")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.rate)


def main() -> None:
    options = parse_options()
    train, test = options.manifests or (
        generated_pack(options.output, "train", 8),
        generated_pack(options.output, "test", 3),
    )
    classes = list_classes(train)
    lightning.seed_everything(0)
    model = load_model(options.model, classes)
    shape = {"frames": model.config.num_frames, "size": model.config.image_size, "audio": None}
    varied = {"random_resized_crop": {"scale": (0.6, 1)}, "flip": 0.5, "normalize": True}
    train_spec = ClipSpec(**shape, sampler="segments", augment=varied)
    test_spec = ClipSpec(**shape, augment={"normalize": True})
    train_set = ClipDataset(train, train_spec, options={"classes": classes})
    test_set = ClipDataset(test, test_spec, options={"classes": classes})
    rate = 1e-4 if options.model else 3e-3

    loading = {"collate_fn": collate, "num_workers": options.workers}
    train_order = ClipSampler(train_set, options.batch_size)
    test_order = ClipSampler(test_set, options.batch_size, shuffle=False)
    trainer = lightning.Trainer(
        max_epochs=options.epochs,
        devices="auto" if options.manifests else 1,
        default_root_dir=options.output,
        callbacks=[ModelCheckpoint(options.output, every_n_train_steps=10, save_last=True)],
    )
    classifier = Classifier(model, rate)
    last = options.output / "last.ckpt"
    train_loader = StatefulDataLoader(train_set, batch_sampler=train_order, **loading)
    trainer.fit(classifier, train_loader, ckpt_path=last if last.exists() else None)
    trainer.test(classifier, DataLoader(test_set, batch_sampler=test_order, **loading))
    if trainer.is_global_zero:
        model.save_pretrained(options.output / "model")


if __name__ == "__main__":
    main()
