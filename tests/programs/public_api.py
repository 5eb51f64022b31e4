"""A program written against release 1a918ac. It pickles all that it gets into the file named."""

import inspect
import pickle
import sys
from collections import ChainMap
from pathlib import Path

import torch

import raypipe
import raypipe.config
import raypipe.errors
from raypipe import ClipDataset, ClipLoader, ClipSpec, VideoReader, collate, read_manifest
from raypipe.cli.arguments import RUN_FLAGS
from raypipe.compat import decord
from raypipe.synthetic import write_clip

AUGMENT = {"random_resized_crop": True, "flip": 0.5, "color_jitter": True, "time_mask": 20}


def add_noise(sample):
    return sample | {"noise": torch.rand(2), "mean": sample["video"].float().mean((1, 2, 3))}


def any_two(timeline, generator):
    return generator.integers(len(timeline), size=2)


SPECS = [
    ClipSpec(),
    ClipSpec(frames=0, audio="waveform"),
    ClipSpec(fps=2, size=None, audio="vggish"),
    ClipSpec(sampler="window", frames=4, stride=3, windows=2, size=48, augment=AUGMENT),
    ClipSpec(sampler="segments", frames=3, size=32, tolerance_seconds=0.5, transform=add_noise),
    ClipSpec(sampler=any_two, size=(24, 40), fit="stretch", audio=None, motion_vectors=True),
    ClipSpec(frames=2, size=32, audio=None, flow="dis", flow_to="next_frame", fast=True),
]


def parameters(thing):
    found = inspect.signature(thing).parameters.values()
    return [
        (each.name, each.kind.name, repr(each.default)) for each in found if each.name != "self"
    ]


def interface():
    """Map each public function, method and setting to its parameters."""
    things = {"write_clip": write_clip, "--flags": None}
    for module in (raypipe, raypipe.config, decord):
        things |= {f"{module.__name__}.{name}": getattr(module, name) for name in module.__all__}
    found = {name: [] for name in (*things, *(flag[0] for flag in RUN_FLAGS))}
    found |= {name: [] for name in vars(raypipe.errors) if name.endswith("Error")}
    for name, thing in things.items():
        if inspect.isfunction(thing):
            found[name] = parameters(thing)
        bases = [each for each in getattr(thing, "__mro__", ()) if "raypipe" in each.__module__]
        for member, value in ChainMap(*map(vars, bases)).items():
            if not member.startswith("_") or member in ("__init__", "__call__"):
                found[f"{name}.{member}"] = parameters(value) if inspect.isfunction(value) else []
        found |= {f"{name}.{field}": [] for field in getattr(thing, "model_fields", ())}
    return found


def results(manifest):
    rows = read_manifest(manifest)
    found = {"rows": rows}
    for at, spec in enumerate(SPECS):
        dataset = ClipDataset(manifest, spec)
        dataset.set_epoch(at)
        found[f"batch {at}"] = collate(list(dataset))
    found["failed alone"] = collate([ClipDataset(rows, SPECS[4])[len(rows) - 1]])
    paths = [row["path"] for row in rows[:2]]
    found["map"] = list(ClipLoader(SPECS[3], "cpu").map(paths, epoch=3, threads=2))
    with VideoReader(paths[0], "cpu", size=40) as reader:
        found["reader"] = [reader[3], reader[5:9], reader.frames_at([0.5, 2]), reader.timestamps]
        found["at_rate"] = [tuple(frame) for frame in reader.at_rate(3)]
    found["decord"] = decord.VideoReader(paths[0], width=32, height=24).get_batch([7, 1]).asnumpy()
    return found


manifest, out = sys.argv[1:]
Path(out).write_bytes(pickle.dumps((raypipe.__file__, interface(), results(manifest))))
