"""Train a small policy on a LeRobot dataset of version 3, straight from its metadata and videos.

    python train_lerobot.py DATASET_FOLDER [--epochs N] [--workers N]
    python train_lerobot.py DATASET_FOLDER --pack FOLDER    # packs the episodes first

Each frame becomes a row: every camera's last two pictures, the robot's state, and the next actions.
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq
import torch
from torch import nn
from torch.utils.data import DataLoader

from raypipe import ClipDataset, ClipSampler, ClipSpec, Job, PackSpec, collate, pack, read_manifest

Row = dict[str, Any]
SEEN_STEPS = (-1, 0)
ACTION_STEPS = 8
SIDE = 96


def cameras_of(info: dict[str, Any]) -> dict[str, str]:
    """Return LeRobot's key for each camera, by a name that a view can have."""
    keys = [key for key, feature in info["features"].items() if feature["dtype"] == "video"]
    names = [re.sub(r"\W", "_", key.removeprefix("observation.images.")).lower() for key in keys]
    return dict(zip(names, keys, strict=True))


def spec_for(info: dict[str, Any], **settings: Any) -> ClipSpec:
    views = {
        name: {"path_column": f"{name}_file", "offset_column": f"{name}_from"}
        for name in cameras_of(info)
    }
    return ClipSpec(views=views, size=SIDE, audio=None, **settings)


def episode_rows(folder: Path, info: dict[str, Any]) -> list[Row]:
    """Return a row for each episode, with each camera's file and the episode's start in that."""
    rows = []
    for file in sorted(folder.glob("meta/episodes/*/*.parquet")):
        for episode in pq.read_table(file).to_pylist():
            number = episode["episode_index"]
            row = {"key": str(number), "episode": number}
            row |= {"start": 0, "end": episode["length"] / info["fps"]}
            for name, key in cameras_of(info).items():
                place = {e: episode[f"videos/{key}/{e}"] for e in ("chunk_index", "file_index")}
                video = folder.absolute() / info["video_path"].format(video_key=key, **place)
                row[f"{name}_file"] = str(video)
                row[f"{name}_from"] = episode[f"videos/{key}/from_timestamp"]
                row.setdefault("path", str(video))
            rows.append(row)
    return rows


def frame_rows(folder: Path, info: dict[str, Any], episodes: list[Row]) -> list[Row]:
    """Return a row for each frame of these episodes, which may be a pack's."""
    columns = ["episode_index", "frame_index", "observation.state", "action"]
    frames = pq.read_table(sorted(folder.glob("data/*/*.parquet")), columns=columns)
    frames = frames.sort_by([("episode_index", "ascending"), ("frame_index", "ascending")])
    numbers = frames["episode_index"].to_numpy()
    rows = []
    for episode in episodes:
        first, stop = numbers.searchsorted([episode["episode"], episode["episode"] + 1])
        own = frames.slice(first, stop - first).to_pydict()
        actions = own["action"]
        for frame, state in zip(own["frame_index"], own["observation.state"], strict=True):
            steps = frame + np.arange(ACTION_STEPS)
            values = {
                "key": f"{episode['key']}_{frame}",
                "times": [(frame + step) / info["fps"] for step in SEEN_STEPS],
                "state": state,
                "action": [actions[step] for step in steps.clip(max=len(actions) - 1)],
                "action_valid": (steps < len(actions)).tolist(),
            }
            rows.append(episode | values)
    return rows


def load_dataset(folder: Path, pack_folder: Path | None = None) -> ClipDataset:
    info = json.loads((folder / "meta/info.json").read_text())
    if not info["codebase_version"].startswith("v3"):
        raise SystemExit(f"{folder} has version {info['codebase_version']}; convert it to v3")
    episodes = episode_rows(folder, info)
    if pack_folder:  # Packing the episodes stores each frame once, however many rows show it.
        settings = PackSpec(short_side=SIDE, key_frame_interval=8)
        pack(Job(manifest=episodes, output=pack_folder, clip=spec_for(info), pack=settings))
        episodes = read_manifest(pack_folder)
    spec = spec_for(info, sampler="times", match="nearest", clamp=True)
    return ClipDataset(frame_rows(folder, info, episodes), spec)


class Policy(nn.Module):
    def __init__(self, cameras: list[str], state_size: int, action_size: int) -> None:
        super().__init__()
        self.cameras = cameras
        self.eyes = nn.Sequential(
            nn.Conv2d(3 * len(SEEN_STEPS) * len(cameras), 16, 8, 8),
            nn.ReLU(),
            nn.AdaptiveAvgPool2d(4),
            nn.Flatten(),
        )
        self.head = nn.Linear(16 * 4 * 4 + state_size, ACTION_STEPS * action_size)

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        """Return the next actions, as float (B, steps, action size)."""
        pictures = torch.cat([batch[f"video_{name}"].flatten(1, 2) for name in self.cameras], 1)
        features = torch.cat([self.eyes(pictures / 255), batch["state"].float()], 1)
        actions: torch.Tensor = self.head(features).unflatten(1, (ACTION_STEPS, -1))
        return actions


def train(dataset: ClipDataset, epochs: int, workers: int) -> list[float]:
    """Return each epoch's mean loss."""
    sampler = ClipSampler(dataset, batch_size=16)
    loader = DataLoader(dataset, batch_sampler=sampler, num_workers=workers, collate_fn=collate)
    example = dataset[0]
    torch.manual_seed(0)
    policy = Policy(list(dataset.spec.all_views), len(example["state"]), len(example["action"][0]))
    optimiser = torch.optim.AdamW(policy.parameters(), 0.001)
    means = []
    for epoch in range(epochs):
        sampler.set_epoch(epoch)
        losses = []
        for batch in loader:
            counts = batch["action_valid"] & batch["ok"][:, None]
            loss = (policy(batch) - batch["action"])[counts].abs().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
        means.append(float(np.mean(losses)))
        print(f"epoch {epoch}: loss {means[-1]:.3f}")
    return means


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pack", type=Path, metavar="FOLDER")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--workers", type=int, default=2)
    options = parser.parse_args()
    train(load_dataset(options.folder, options.pack), options.epochs, options.workers)


if __name__ == "__main__":
    main()
