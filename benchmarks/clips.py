"""Work on single clips, in CPU time on one thread."""

import functools
import math
import sys
from collections import deque
from collections.abc import Callable, Hashable
from pathlib import Path
from statistics import geometric_mean

import torch

from benchmarks import peers
from benchmarks.common import Headline, heading, paired_milliseconds, row
from raypipe import ClipLoader, ClipSpec, DecodeError, VideoReader
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.plan import plan_runs

WINDOW = {"sampler": "window", "frames": 16, "stride": 4, "audio": None}
Ways = dict[Hashable, Callable[[], object]]


def ours(path: str, draws: int = 1, **settings: object) -> Callable[[], list[dict]]:
    loader = ClipLoader(ClipSpec(**settings), "cpu")
    return lambda: [loader(path, epoch) for epoch in range(draws)]


def floor(media: MediaFile, numbers: list[int]) -> None:
    """libavcodec on the packets that the frames need and on the audio's, and nothing else."""
    track = media.require_video()
    for run in plan_runs(track.index, set(track.index.positions[numbers].tolist())):
        deque(track.decode(run, set()), maxlen=0)
    if media.audio:
        decode = media.container.streams[media.audio.packets.stream_index].codec_context.decode
        for _, packet in media.audio.packets.fetch(range(len(media.audio.packets))):
            decode(packet)


def race(
    path: str, samples: list[dict], own: Ways, only: str = "", rounds: int = 3
) -> tuple[dict, dict[str, str]]:
    """Milliseconds for `own` and for the peers on the same frames, and the peers' table cells."""
    with VideoReader(path, "cpu") as reader:
        scaled = peers.scaled_size(reader.height, reader.width)
    asks = [peers.Ask(path, each["frame_indices"].tolist(), scaled) for each in samples]
    has_audio = "audio" in samples[0]

    def work(way: peers.Way) -> list:
        return [(way(ask), has_audio and peers.ast_features(path)) for ask in asks]

    ways, differs = dict(own), {}
    for name, found in peers.installed_peers().items():
        for at, way in enumerate(found if name.startswith(only) else []):
            try:
                results = work(way)
            except (RuntimeError, IndexError, ValueError, TypeError) as error:
                print(f"{name} fails on {path}: {error}", file=sys.stderr)
                continue
            ways[name, at] = functools.partial(work, way)
            differs[name, at] = not all(
                peers.agrees(sample["video"], video)
                and (not has_audio or (sample["audio"] - audio).abs().mean() < 0.1)
                for sample, (video, audio) in zip(samples, results, strict=True)
            )
    times = paired_milliseconds(ways, differs, rounds=rounds)
    times = {name: each / len(samples) for name, each in times.items()}
    cells = {name: "fails" for name in peers.installed_peers() if name.startswith(only)}
    for key in sorted(differs, key=times.get, reverse=True):
        cells[key[0]] = f"{times[key]:.1f}{' *' if differs[key] else ''}"
    times["peer"] = min((times[key] for key in differs), default=math.nan)
    return times, cells


def table(
    paths: list[str], measure: Callable[[str], tuple[dict[str, str], dict[str, float]]]
) -> dict[str, float]:
    """Print a row for each clip, and return the geometric mean of each ratio."""
    ratios: list[dict[str, float]] = []
    for path in paths:
        try:
            cells, found = measure(path)
        except DecodeError as error:
            print(f"Left out: {error}", file=sys.stderr)
            continue
        if not ratios:
            heading("Clip", *cells, *found)
        ratios.append(found)
        row(
            f"`{Path(path).stem[:13]}`",
            *cells.values(),
            *(f"{each:.2f}" for each in found.values()),
        )
    if not ratios:
        return {}
    means = {name: geometric_mean(each[name] for each in ratios) for name in ratios[0]}
    row("Geometric mean", *[""] * len(cells), *(f"**{each:.2f}**" for each in means.values()))
    lowest = (min(each[name] for each in ratios) for name in means)
    row("Lowest", *[""] * len(cells), *(f"{each:.2f}" for each in lowest))
    return means


def standard(path: str) -> tuple[dict[str, str], dict[str, float]]:
    own: Ways = {"exact": ours(path), "fast": ours(path, fast=True)}
    (sample,), (fast,) = own["exact"](), own["fast"]()
    with MediaFile(path, audio=True) as media:
        own["floor"] = functools.partial(floor, media, sample["frame_indices"].tolist())
        times, cells = race(path, [sample], own, rounds=5)
    error = (sample["video"].float() - fast["video"]).square().mean()
    cells = {"raypipe": f"{times['exact']:.1f}", **cells, "Floor": f"{times['floor']:.1f}"}
    cells["`fast`"] = f"{times['fast']:.1f}"
    cells["`fast`, dB"] = f"{10 * math.log10(255**2 / error):.1f}" if error else "exact"
    return cells, {
        "Peer / raypipe": times["peer"] / times["exact"],
        "raypipe / floor": times["exact"] / times["floor"],
        "Peer / `fast`": times["peer"] / times["fast"],
    }


def window(path: str) -> tuple[dict[str, str], dict[str, float]]:
    load = ours(path, 3, **WINDOW)
    times, cells = race(path, load(), {"exact": load})
    return {"raypipe": f"{times['exact']:.1f}", **cells}, {
        "Peer / raypipe": times["peer"] / times["exact"]
    }


def random_frame(path: str) -> tuple[dict[str, str], dict[str, float]]:
    exact, moved = (
        ours(path, 6, sampler="random_frame", audio=None, tolerance_seconds=each) for each in (0, 5)
    )
    times, cells = race(path, exact(), {"exact": exact, "moved": moved}, "torchcodec exact")
    cells |= {"raypipe, exact": f"{times['exact']:.1f}", "Within 5 s": f"{times['moved']:.1f}"}
    return cells, {"torchcodec / within 5 s": times["peer"] / times["moved"]}


def extras(path: str) -> tuple[dict[str, str], dict[str, float]]:
    together = ours(path, 2, **WINDOW, windows=4)
    apart = ClipLoader(ClipSpec(sampler="indices", audio=None), "cpu")
    rows = [
        {"path": path, "indices": each}
        for sample in together()
        for each in sample["frame_indices"].tolist()
    ]
    ways = {"together": together, "apart": lambda: list(map(apart, rows))}
    times = paired_milliseconds(ways, rounds=2)
    ways = {"plain": ours(path), "vectors": ours(path, motion_vectors=True)}
    times |= paired_milliseconds(ways, rounds=2)
    return {}, {
        "Four windows / four reads": times["together"] / times["apart"],
        "With motion vectors / without": times["vectors"] / times["plain"],
    }


def report(paths: list[str], scratch: Path) -> list[Headline]:
    torch.set_num_threads(1)
    print("Milliseconds of CPU time, from paired runs. * marks other output.")
    means = {}
    for title, measure in {
        "16 uniform frames at 224, and the AST filter bank": standard,
        "A window of 16 frames at stride 4, with no audio": window,
        "One random frame, with no audio": random_frame,
        "Several windows, and motion vectors": extras,
    }.items():
        print(f"\n{title}:")
        means[measure] = table(paths, measure)
    peer = "the fastest of four other libraries"
    return [
        Headline("One clip: 16 frames and mel features", peer, means[standard]["Peer / raypipe"])
    ]
