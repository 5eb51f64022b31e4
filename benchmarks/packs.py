"""Reading a pack against reading the originals. As a module, it runs one contestant."""

import functools
import json
import math
import sys
import tarfile
import time
from pathlib import Path
from statistics import geometric_mean

import torch

from benchmarks import peers
from benchmarks.common import CORES, Headline, heading, paired_milliseconds, row, timed
from benchmarks.jobs import TorchcodecClips, medians, steady_rate
from raypipe import ClipLoader, ClipSpec, Job, VideoReader, read_manifest, stream

MIN_SIDE = 360
SAMPLERS = {
    "16 at stride 4": ({"sampler": "window", "frames": 16, "stride": 4}, 3),
    "8 segments": ({"sampler": "segments", "frames": 8}, 2),
    "1 random frame": ({"sampler": "random_frame"}, 8),
}
"""Each with the number of draws that is timed."""
_ROUNDS, _STREAMED_CLIPS, _LOADED_CLIPS = 3, 900, 90


def make_pack(paths: list[str], out: Path, *flags: str) -> dict:
    (manifest := out.with_suffix(".txt")).write_text("\n".join(paths))
    timed("-m", "raypipe", "pack", manifest, out, "--decoder=cpu", "--shard-size=1", *flags)
    return json.loads(timed("-m", "raypipe", "status", out, "--json")[1])


def race(source: str, packed: dict, copy: str, settings: dict, draws: int) -> tuple[dict, float]:
    """Milliseconds a sample, and the lowest PSNR of a draw against the exact frames.

    torchcodec is handed the frame numbers, and its fastest way that gives those frames counts.
    """
    loader = ClipLoader(ClipSpec(audio=None, **settings), "cpu")
    exact = [loader(packed | {"path": source}, epoch) for epoch in range(draws)]
    lossy = [loader(packed, epoch) for epoch in range(draws)]
    assert all(
        a["frame_indices"].equal(b["frame_indices"]) for a, b in zip(exact, lossy, strict=True)
    )
    with VideoReader(source, "cpu") as reader:
        scaled = peers.scaled_size(reader.height, reader.width)

    def with_peer(way: peers.Way, path: str) -> list[torch.Tensor]:
        return [way(peers.Ask(path, each["frame_indices"].tolist(), scaled)) for each in exact]

    ways = {"pack": lambda: [loader(packed, epoch) for epoch in range(draws)]}
    ways["originals"] = lambda: [loader(packed | {"path": source}, epoch) for epoch in range(draws)]
    torchcodec = [
        way
        for name, each in peers.installed_peers().items()
        for way in each
        if "torchcodec" in name
    ]
    for kind, path, samples in [("source", source, exact), ("copy", copy, lossy)]:
        for at, way in enumerate(torchcodec):
            if all(map(peers.agrees, (each["video"] for each in samples), with_peer(way, path))):
                ways[kind, at] = functools.partial(with_peer, way, path)
    times = {name: each / draws for name, each in paired_milliseconds(ways).items()}
    for kind in ("source", "copy"):
        times[kind] = min(each for name, each in times.items() if name[0] == kind)
    errors = (
        (a["video"].float() - b["video"]).square().mean() for a, b in zip(exact, lossy, strict=True)
    )
    return times, 10 * math.log10(255**2 / max(errors))


def clip_psnr_db(source: str, packed: dict) -> float:
    """Over every third frame of the clip, at 224."""
    spec = ClipSpec(sampler=lambda timeline, _: range(0, len(timeline), 3), audio=None)
    exact, lossy = (ClipLoader(spec, "cpu")(each)["video"] for each in (source, packed))
    return 10 * math.log10(255**2 / (exact.float() - lossy).square().mean())


def report_samples(
    paths: list[str], pack: Path
) -> tuple[list[Headline], dict[str, dict[str, float]]]:
    """Print each clip's times. Return the mean leads, and the times' sums by sampler."""
    heading(
        *("Clip", "Sampler", "torchcodec, original", "raypipe, original", "torchcodec, pack"),
        *("raypipe, pack", "Over torchcodec on the original", "On the pack", "Worst draw, dB"),
    )
    ratios, sums = [], {name: {"source": 0.0, "originals": 0.0, "pack": 0.0} for name in SAMPLERS}
    for shard, (source, packed) in enumerate(zip(paths, read_manifest(pack), strict=True)):
        with tarfile.open(pack / f"shard-{shard:05d}.tar") as tar:
            (copy := pack.with_name("copy.mp4")).write_bytes(
                tar.extractfile(tar.getmembers()[1]).read()
            )
        for name, (settings, draws) in SAMPLERS.items():
            times, psnr_db = race(source, packed, str(copy), settings, draws)
            ratios.append([times[kind] / times["pack"] for kind in ("source", "copy")])
            for kind in sums[name]:
                sums[name][kind] += times[kind]
            cells = [times[kind] for kind in ("source", "originals", "copy", "pack")]
            row(
                f"`{Path(source).stem[:13]}`",
                name,
                *(f"{e:.1f}" for e in [*cells, *ratios[-1], psnr_db]),
            )
    on_originals, on_pack = map(geometric_mean, zip(*ratios, strict=True))
    row("Geometric mean", *[""] * 5, f"**{on_originals:.2f}**", f"**{on_pack:.2f}**", "")
    headlines = [
        Headline("Frames from a pack", "torchcodec on the originals", on_originals, is_lossy=True),
        Headline("Frames from a pack", "torchcodec on the same packed files", on_pack),
    ]
    return headlines, sums


def report_cost(paths: list[str], pack: Path, sums: dict[str, dict[str, float]]) -> None:
    heading("Clip", "Packed size over the original's", "PSNR at 224, dB", "Packing, ms")
    total_ms = 0.0
    for shard, (source, packed) in enumerate(zip(paths, read_manifest(pack), strict=True)):
        receipt = json.loads((pack / "_receipts" / f"shard-{shard:05d}.json").read_text())
        total_ms += (milliseconds := 1000 * sum(receipt["seconds"].values()))
        share = receipt["size_bytes"] / Path(source).stat().st_size
        row(
            f"`{Path(source).stem[:13]}`",
            f"{share:.2f}",
            f"{clip_psnr_db(source, packed):.1f}",
            f"{milliseconds:,.0f}",
        )
    heading(
        "Epochs until packing has paid", "Against torchcodec", "Against raypipe on the originals"
    )
    for name, each in sums.items():
        row(
            name,
            *(f"{total_ms / (each[kind] - each['pack']):.1f}" for kind in ("source", "originals")),
        )


def data_loader(manifest: str) -> list[tuple[float, int]]:
    import torchcodec.decoders  # noqa: F401 - once, before the workers fork
    from torch.utils.data import DataLoader

    paths = [each["path"] for each in read_manifest(manifest)]
    clips = TorchcodecClips(paths[at % len(paths)] for at in range(_LOADED_CLIPS))
    return [
        (time.time(), len(batch["video"]))
        for batch in DataLoader(clips, len(paths), num_workers=CORES)
    ]


def streaming(manifest: str) -> list[tuple[float, int]]:
    rows = read_manifest(manifest)
    job = Job(manifest=[rows[at % len(rows)] for at in range(_STREAMED_CLIPS)], decoder="cpu")
    return [(time.time(), int(batch["ok"].sum())) for batch in stream(job, 32).iterator()]


def report_streams(originals: Path, packs: dict[str, Path]) -> Headline:
    def rate_of(contestant: str, manifest: Path) -> float:
        printed = timed("-m", "benchmarks.packs", contestant, manifest)[1]
        return steady_rate(json.loads(next(e for e in printed.splitlines() if e[:2] == "[[")))

    rounds, peer = [], "DataLoader, torchcodec, originals"
    for _ in range(_ROUNDS):
        rates = {peer: rate_of("data_loader", originals)}
        rounds.append(rates | {name: rate_of("streaming", pack) for name, pack in packs.items()})
    heading("The standard clip job, steady", "Clips/s", "Over the DataLoader's", "Range")
    lead = medians(rounds, peer)[next(iter(packs))]
    work = "Frames and mel features, streamed from a pack"
    return Headline(work, "a DataLoader with torchcodec on the originals", lead, is_lossy=True)


def report(paths: list[str], scratch: Path) -> list[Headline]:
    torch.set_num_threads(1)
    readers = {path: VideoReader(path, "cpu") for path in paths}
    paths = [path for path, each in readers.items() if min(each.height, each.width) >= MIN_SIDE]
    packs = {
        "`stream`, pack": scratch / "pack",
        "`stream`, pack with `--audio 16000`": scratch / "mono",
    }
    for (name, pack), flags in zip(packs.items(), [(), ("--audio=16000",)], strict=True):
        status = make_pack(paths, pack, *flags)
        print(f"{name}: {status['size_bytes'] / status['source_bytes']:.2f} of the originals' size")
    headlines, sums = report_samples(paths, scratch / "pack")
    report_cost(paths, scratch / "pack", sums)
    return [*headlines, report_streams(scratch / "pack.txt", packs)]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
