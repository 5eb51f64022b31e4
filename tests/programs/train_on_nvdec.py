"""A Ray Train run over the stand-in driver, whose ranks log their batches in both modes.

It takes a manifest and a folder. While the trainer decodes, an actor is killed, and then a rank.
"""

import ctypes
import hashlib
import json
import os
import signal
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

EPOCHS = 2


def describe(batch):
    """Return all of a batch as JSON values, and the numbers that its good frames show."""
    line = {
        name: hashlib.sha256(value.numpy()).hexdigest() if torch.is_tensor(value) else value
        for name, value in batch.items()
    }
    frames, numbers = (batch[name][batch["ok"]] for name in ("video", "frame_indices"))
    return line | {"right": [numbers_in(255 * each) for each in frames] == numbers.tolist()}


def actor_of(batches):
    (actor,) = batches._pool._running._actors
    return psutil.Process(ray.get(actor.__ray_call__.remote(lambda _: os.getpid())))


def driver_use(batches):
    count, actor = ctypes.CDLL("libcuda.so.1").standin_count, actor_of(batches)
    family = [actor, *actor.children()]
    return {
        "own contexts": count(b"cuCtxCreate_v2"),
        "primary context": count(b"cuDevicePrimaryCtxRetain") > 0,
        "decoders": count(b"cuvidCreateDecoder"),
        "actor": actor.pid,
        "has cuda": ["libcuda" in Path(f"/proc/{each.pid}/maps").read_text() for each in family],
    }


def loop(config):
    rank = ray.train.get_context().get_world_rank()

    def log(name, line):
        with Path(config["folder"], f"{name}-{rank}.jsonl").open("a") as file:
            print(json.dumps(line), file=file)

    def steps(batches):
        for epoch in range(batches.epoch, EPOCHS):
            for step, batch in enumerate(batches.iter_torch_batches()):
                torch.distributed.all_reduce(torch.ones(1))  # hangs unless the ranks keep in step
                yield (epoch, step), describe(batch)

    from_actors, batches = map(ray.train.get_dataset_shard, ("actors", "trainer"))
    if checkpoint := ray.train.get_checkpoint():
        batches.load_state_dict(json.loads(Path(checkpoint.path, "state.json").read_text()))
        for _, line in steps(batches):
            log("restarted", line)
        return
    for _, line in steps(from_actors):
        log("actors", line)
    from_actors.close()
    for at, line in steps(batches):
        log("trainer", line)
        log("driver", driver_use(batches))
        if at == (0, 1):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "state.json").write_text(json.dumps(batches.state_dict()))
                ray.train.report({}, Checkpoint.from_directory(folder) if rank == 0 else None)
            if rank == 0:
                actor_of(batches).kill()
        if at == (1, 2):
            torch.distributed.barrier()
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)


def main(manifest, folder):
    unit_range = {"mean": [0] * 3, "std": [1] * 3}
    augment = {"normalize": unit_range, "time_mask": 20}
    clip = raypipe.ClipSpec(
        sampler="segments", frames=3, size=(48, 64), fit="stretch", augment=augment
    )
    job = raypipe.Job(manifest=manifest, clip=clip, decoder="nvdec")
    scaling = ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.25})
    options = {"batch_size": 2, "scaling": scaling, "actors_per_rank": 1}
    datasets = {
        "actors": raypipe.stream(job, **options),
        "trainer": raypipe.stream(job, decode_in="trainer", resources={"CPU": 0.25}, **options),
    }
    TorchTrainer(
        loop,
        train_loop_config={"folder": folder},
        torch_config=TorchConfig(backend="gloo"),
        scaling_config=scaling,
        datasets=datasets,
        run_config=RunConfig(storage_path=folder, failure_config=FailureConfig(max_failures=1)),
    ).fit()


if __name__ == "__main__":
    main(*sys.argv[1:])
