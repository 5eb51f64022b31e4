"""A Ray Train run whose ranks log every batch. It takes a manifest and a folder."""

import json
import os
import sys
import tempfile
from pathlib import Path

import psutil
import ray.train
import torch
from ray.train import Checkpoint, FailureConfig, RunConfig, ScalingConfig
from ray.train.torch import TorchConfig, TorchTrainer

import raypipe
from tests.support.media import numbers_in


def note_decoder(sample):
    return sample | {"decoder_pid": os.getpid()}


def loop(config):
    rank = ray.train.get_context().get_world_rank()
    batches = ray.train.get_dataset_shard("train")
    attempt = "first"
    if checkpoint := ray.train.get_checkpoint():
        attempt = "restarted"
        batches.load_state_dict(json.loads(Path(checkpoint.path, "state.json").read_text()))
    for epoch in range(batches.epoch, 3):
        for step, batch in enumerate(batches.iter_torch_batches()):
            torch.distributed.all_reduce(torch.ones(1))  # hangs unless the ranks keep in step
            ok = batch["ok"].tolist()
            line = {
                "epoch": epoch,
                "keys": batch["key"],
                "ok": ok,
                "frames": [numbers_in(each) for each in batch["video"][batch["ok"]]],
                "pids": batch["decoder_pid"][batch["ok"]].tolist(),
                "wait_share": batches.wait_share,
            }
            with Path(config["folder"], f"{attempt}-{rank}.jsonl").open("a") as log:
                print(json.dumps(line), file=log)
            if attempt == "first" and (epoch, step) == (0, 1):
                with tempfile.TemporaryDirectory() as folder:
                    Path(folder, "state.json").write_text(json.dumps(batches.state_dict()))
                    ray.train.report({}, Checkpoint.from_directory(folder) if rank == 0 else None)
            if attempt == "restarted" and (epoch, step, rank) == (0, 0, 1):
                psutil.Process(line["pids"][0]).parent().kill()
    torch.distributed.barrier()
    # The first attempt is undisturbed to its end, and the second begins at its checkpoint.
    assert attempt == "restarted"


def main(manifest, folder):
    clip = raypipe.ClipSpec(
        sampler="segments", frames=3, size=(48, 64), audio=None, transform=note_decoder
    )
    job = raypipe.Job(manifest=manifest, clip=clip, decoder="cpu")
    scaling = ScalingConfig(num_workers=2, resources_per_worker={"CPU": min(1, os.cpu_count() / 2)})
    data = raypipe.stream(job, 2, scaling=scaling, actors_per_rank=1)
    for options in (
        {"scaling": ScalingConfig(num_workers=2, use_gpu=True)},
        {"resources": {"CPU": 1000}},
    ):
        try:
            raypipe.stream(job, **options)
        except raypipe.ConfigError as error:
            print("refused:", error)
    TorchTrainer(
        loop,
        train_loop_config={"folder": folder},
        torch_config=TorchConfig(backend="gloo"),
        scaling_config=scaling,
        datasets={"train": data},
        run_config=RunConfig(storage_path=folder, failure_config=FailureConfig(max_failures=1)),
    ).fit()


if __name__ == "__main__":
    main(*sys.argv[1:])
