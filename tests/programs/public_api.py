"""A program written against a release. It pickles all that it gets into the file named."""

import inspect
import pickle
import sys
import tarfile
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


def results_of_what_0_2_added(manifest):
    rows = read_manifest(manifest)
    views = {"crops": {"frames": 2, "size": 16, "crops": 3}, "rate": {"fps": 1, "max_pixels": 900}}
    spec = ClipSpec(views=views, metadata=True, audio={"kind": "waveform", "channels": "stereo"})
    found = {"views": collate(list(ClipDataset(rows, spec)))}

    spec = ClipSpec(sampler="random_frame", buckets=[(16, 24), (24, 16)], audio=None)
    named = [row | {"label": "ab"[row["label"] % 2]} for row in rows]
    dataset = ClipDataset(named, spec, options={"classes": ["b", "a"]})
    sampler = raypipe.ClipSampler(dataset, 2, weights="balanced")
    sampler.set_epoch(2)
    found["buckets"] = list(raypipe.DecodingLoader(dataset, decoder="cpu", batch_sampler=sampler))
    found["state"] = sampler.state_dict(1)

    archive = Path(manifest).with_name("videos.tar")
    if not archive.exists():
        with tarfile.open(archive, "w") as tar:
            for row in rows[:2]:
                tar.add(row["path"], f"cats/{Path(row['path']).name}")
    found["archive"] = list(ClipDataset(archive, SPECS[4], options={"label_from_folder": True}))
    found["bytes"] = ClipLoader(SPECS[4], "cpu")(Path(rows[0]["path"]).read_bytes())
    return found


version, manifest, out = sys.argv[1:]
found = results(manifest)
if version != "0.1.0":
    found |= results_of_what_0_2_added(manifest)
Path(out).write_bytes(pickle.dumps((raypipe.__file__, interface(), found)))
