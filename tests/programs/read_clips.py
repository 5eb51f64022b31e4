"""Runs `read_clips` pipelines on one Ray of two cores, and pickles what each gave."""

import os
import pickle
import sys
from pathlib import Path

import psutil
import pyarrow as pa
import ray.data

import raypipe
from raypipe import ClipSpec, read_clips

awkward, folder = map(Path, sys.argv[1:3])
SPEC = ClipSpec(frames=3, size=(48, 64), audio="ast")
SILENT = ClipSpec(frames=3, size=(48, 64), audio=None)
NAMES = ["empty.mp4", "plain.mp4", "b_frames.mp4", "gone.mp4", "broadcast.ts"]
ROWS = [{"path": str(awkward / name), "n": at, "ok": "mine"} for at, name in enumerate(NAMES)]
MANY = [{"path": str(awkward / "plain.mp4"), "key": f"k{at:03}"} for at in range(120)]


def flagged():
    clips = read_clips(ROWS, SPEC, max_actors=1).materialize()
    clips.filter(lambda row: row["ok"]).write_parquet(folder / "written")
    batch = next(iter(clips.select_columns(["video", "audio", "ok"]).iter_torch_batches()))
    return clips.take_all(), batch


def from_a_dataset():
    table = pa.table(
        {
            "video": [(awkward / "plain.mp4").read_bytes(), None, b"<html>"] * 2,
            "start": [1.0, None, None, None, None, None],
            "n": pa.array(range(6), pa.int8()),
            "thumbnail": [None, b"a", None, None, None, None],
        }
    )
    blocks = ray.data.from_blocks([table.slice(at, 1) for at in range(6)])
    relative = ray.data.from_items(
        [{"file": "plain.mp4", "key": "my.key"}, {"file": "no.mp4", "key": "b"}]
    )
    of_paths = read_clips(relative, SILENT, root=awkward, errors="drop", max_actors=1)
    of_bytes = read_clips(blocks, SILENT, max_actors=1).materialize()
    return of_bytes.take_all(), of_bytes.schema().base_schema.field("n").type, of_paths.take_all()


def with_a_transform():
    def change(sample):
        if sample["n"] != 2:
            return {"n": sample["n"] * 10, "mean": sample["video"].float().mean((0, 2, 3))}
        return None

    spec = ClipSpec(frames=2, size=32, audio=None, transform=change)
    return read_clips(ROWS, spec, max_actors=1).take_all()


def refusals():
    raised = []
    for rows, settings in [(ROWS, {"errors": "raise"}), (ROWS, {"max_failed": 0}), (ROWS[:1], {})]:
        try:
            read_clips(rows, SILENT, max_actors=1, **settings).count()
        except (raypipe.DecodeError, raypipe.JobError) as error:
            raised.append([kind.__name__ for kind in type(error).__mro__])
    return raised


def killed_actor():
    def kill_once(timeline, generator):
        calls = folder / f"calls-{os.getpid()}"
        with calls.open("a") as file:
            file.write(".")
        if calls.stat().st_size == 20 and not (folder / "killed").exists():
            (folder / "killed").touch()
            psutil.Process().parent().kill()
        return [0, 7]

    spec = ClipSpec(sampler=kill_once, size=(48, 64), audio=None)
    return [row["key"] for row in read_clips(MANY, spec).take_all()]


def training():
    import ray.train
    from ray.train.torch import TorchConfig, TorchTrainer, prepare_data_loader
    from torch.utils.data import DataLoader

    job = raypipe.Job(manifest=MANY[:12], output=folder / "out", clip=SILENT, progress=False)
    raypipe.run(job)

    def loop():
        stored = raypipe.ShardDataset(folder / "out", {"random_resized_crop": True}, size=32)
        loader = prepare_data_loader(
            DataLoader(stored, 3, shuffle=True, collate_fn=raypipe.collate)
        )
        seen = []
        for epoch in range(2):
            stored.set_epoch(epoch)
            loader.sampler.set_epoch(epoch)
            epochs = {"stored": [key for batch in loader for key in batch["key"]]}
            for name in ("clips", "shards"):
                epochs[name] = list(ray.train.get_dataset_shard(name).iter_rows())
            seen.append(epochs)
        rank = ray.train.get_context().get_world_rank()
        (folder / f"rank-{rank}").write_bytes(pickle.dumps(seen))

    TorchTrainer(
        loop,
        torch_config=TorchConfig(backend="gloo"),
        scaling_config=ray.train.ScalingConfig(num_workers=2),  # which hold both cores
        datasets={
            "clips": read_clips(ray.data.from_items(MANY[:12]), SILENT, max_actors=1),
            "shards": raypipe.read_dataset([folder / "out"], {"random_resized_crop": True}),
        },
        run_config=ray.train.RunConfig(storage_path=str(folder)),
    ).fit()
    return [pickle.loads((folder / f"rank-{rank}").read_bytes()) for rank in range(2)]


def engines():
    def note_decoder(timeline, generator):
        (folder / f"decoder {os.environ['CUDA_VISIBLE_DEVICES']} {os.getpid()}").touch()
        return [0, 7]

    spec = ClipSpec(sampler=note_decoder, size=(48, 64), audio=None)
    clips = read_clips(MANY, spec, decoder="nvdec")
    # The decoders leave the GPUs to a model that asks for a whole one.
    return clips.map_batches(lambda batch: batch, batch_size=8, num_gpus=1).take_all()


if "RAY_ADDRESS" in os.environ:
    raypipe.connect()
else:
    ray.init("local", num_cpus=2, num_gpus=2 * ("engines" in sys.argv), include_dashboard=False)
(folder / "results").write_bytes(pickle.dumps({name: globals()[name]() for name in sys.argv[3:]}))
