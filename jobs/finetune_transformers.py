"""Fine-tune VideoMAE with the Hugging Face Trainer, and resume in the middle of an epoch.

    python finetune_transformers.py    # a tiny model on a pack of generated clips, in one process
    torchrun --nproc-per-node 8 finetune_transformers.py TRAIN_PACK TEST_PACK \\
        --model MCG-NJU/videomae-base

It needs transformers and accelerate. Any manifests with a `label` will do in place of packs. The
same --output resumes from the last checkpoint.
"""

import argparse
from pathlib import Path

import torch
from transformers import (
    EvalPrediction,
    Trainer,
    TrainingArguments,
    VideoMAEConfig,
    VideoMAEForVideoClassification,
    set_seed,
)
from transformers.utils import ModelOutput

from raypipe import (
    ClipDataset,
    ClipSpec,
    Job,
    collate_for_transformers,
    list_classes,
    pack,
    without_ignored,
)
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
    parser.add_argument("--output", type=Path, default="finetuned-transformers")
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--workers", type=int, default=0, help="DataLoader workers for each rank")
    options = parser.parse_args()
    if len(options.manifests) not in (0, 2):
        parser.error("give a manifest for training and one for testing, or none")
    return options


def loss(
    outputs: ModelOutput, labels: torch.Tensor, num_items_in_batch: torch.Tensor
) -> torch.Tensor:
    """The model's own loss is 0 / 0 in a step whose clips have all failed."""
    total = torch.nn.functional.cross_entropy(outputs.logits, labels, reduction="sum")
    return total / num_items_in_batch.clamp(min=1)


@without_ignored
def metrics(found: EvalPrediction) -> dict[str, float]:
    is_right = found.predictions.argmax(1) == found.label_ids
    # This replaces the Trainer's `eval_loss`, a mean over batches that counts failed clips too.
    logits = torch.as_tensor(found.predictions)
    mean_loss = torch.nn.functional.cross_entropy(logits, torch.as_tensor(found.label_ids))
    return {"accuracy": is_right.mean(), "clips": len(is_right), "loss": mean_loss.item()}


def main() -> None:
    options = parse_options()
    train, test = options.manifests or (
        generated_pack(options.output, "train", 8),
        generated_pack(options.output, "test", 3),
    )
    classes = list_classes(train)
    set_seed(0)
    model = load_model(options.model, classes)
    shape = {"frames": model.config.num_frames, "size": model.config.image_size, "audio": None}
    varied = {"random_resized_crop": {"scale": (0.6, 1)}, "flip": 0.5, "normalize": True}
    train_spec = ClipSpec(**shape, sampler="segments", augment=varied)
    test_spec = ClipSpec(**shape, augment={"normalize": True})
    train_set = ClipDataset(train, train_spec, options={"classes": classes})
    test_set = ClipDataset(test, test_spec, options={"classes": classes})
    rate = 1e-4 if options.model else 3e-3

    arguments = TrainingArguments(
        options.output,
        remove_unused_columns=False,  # The collator needs the samples whole.
        num_train_epochs=options.epochs,
        learning_rate=rate,
        per_device_train_batch_size=options.batch_size,
        per_device_eval_batch_size=options.batch_size,
        dataloader_num_workers=options.workers,
        save_steps=10,
        save_total_limit=2,
    )
    trainer = Trainer(
        model,
        arguments,
        data_collator=collate_for_transformers,
        train_dataset=train_set,
        eval_dataset=test_set,
        compute_loss_func=loss,
        compute_metrics=metrics,
    )
    trainer.train(resume_from_checkpoint=any(options.output.glob("checkpoint-*")))
    found = trainer.evaluate()
    trainer.save_model(options.output / "model")
    if trainer.is_world_process_zero():
        print(f"Accuracy on {found['eval_clips']} held-out clips: {found['eval_accuracy']:.0%}")


if __name__ == "__main__":
    main()
