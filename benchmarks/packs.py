"""Reading a pack against reading the originals. As a module, it runs one contestant."""

import functools
import json
import math
import sys
import tarfile
import time
from pathlib import Path
from statistics import geometric_mean
from typing import NamedTuple

import torch

from benchmarks import peers
from benchmarks.clips import Ways
from benchmarks.common import CORES, Headline, heading, paired_milliseconds, row, timed
from benchmarks.jobs import TorchcodecClips, medians, steady_rate
from raypipe import ClipLoader, ClipSpec, Job, VideoReader, read_manifest, stream

MIN_SIDE = 360
_README = "The README's example"
_STANDARD = "16 uniform frames"
WITH_AUDIO = {
    _README: ({"sampler": "segments", "frames": 8, "augment": {"random_crop": True}}, 2),
    _STANDARD: ({}, 1),
}
FRAMES_ALONE = {
    "16 at stride 4": ({"sampler": "window", "frames": 16, "stride": 4, "audio": None}, 3),
    "8 segments": ({"sampler": "segments", "frames": 8, "audio": None}, 2),
    "1 random frame": ({"sampler": "random_frame", "audio": None}, 8),
}
"""Each sample's settings come with the number of draws that is timed."""
_ROUNDS, _STREAMED_CLIPS, _LOADED_CLIPS = 3, 1200, 60


class Clip(NamedTuple):
    source: str
    packed: dict
    """Its row in the pack."""
    copy: str
    """Its packed file, taken out of the shard for torchcodec."""


class Times(NamedTuple):
    """Milliseconds for one sample."""

    peer_on_original: float
    ours_on_original: float
    peer_on_pack: float
    ours_on_pack: float


def make_pack(paths: list[str], out: Path, *flags: str) -> dict:
    (manifest := out.with_suffix(".txt")).write_text("\n".join(paths))
    timed("-m", "raypipe", "pack", manifest, out, "--decoder=cpu", "--shard-size=1", *flags)
    return json.loads(timed("-m", "raypipe", "status", out, "--json")[1])


def clips_of(paths: list[str], pack: Path) -> list[Clip]:
    clips = []
    for shard, (source, packed) in enumerate(zip(paths, read_manifest(pack), strict=True)):
        copy = pack.with_name(f"copy-{shard}.mp4")
        with tarfile.open(pack / f"shard-{shard:05d}.tar") as tar:
            copy.write_bytes(tar.extractfile(tar.getmembers()[1]).read())
        clips.append(Clip(source, packed, str(copy)))
    return clips


def psnr_db(exact: torch.Tensor, lossy: torch.Tensor) -> float:
    return 10 * math.log10(255**2 / (exact.float() - lossy).square().mean())


def torchcodec_ways(path: str, samples: list[dict], scaled: tuple[int, int]) -> Ways:
    """Return each way in which torchcodec gives these samples' frames and sound from a file.

    It is handed the frame numbers. Its crop is always central, which costs what any other does.
    """
    asks = [peers.Ask(path, each["frame_indices"].tolist(), scaled) for each in samples]
    has_audio = "audio" in samples[0]
    central = ClipLoader(ClipSpec(sampler="indices", audio=None), "cpu")
    expected = [central({"path": path, "indices": ask.numbers})["video"] for ask in asks]

    def work(way: peers.Way) -> list:
        return [(way(ask), has_audio and peers.ast_features(path)) for ask in asks]

    ways: Ways = {}
    for name, found in peers.installed_peers().items():
        for at, way in enumerate(found if name.startswith("torchcodec") else []):
            if all(map(peers.agrees, expected, map(way, asks))):
                ways[name, at] = functools.partial(work, way)
    return ways


def race(clip: Clip, settings: dict, draws: int) -> tuple[Times, float]:
    """Return the times, and the lowest PSNR of a draw against the exact frames."""
    loader = ClipLoader(ClipSpec(**settings), "cpu")

    def from_pack() -> list[dict]:
        return [loader(clip.packed, epoch) for epoch in range(draws)]

    def from_original() -> list[dict]:
        return [loader(clip.packed | {"path": clip.source}, epoch) for epoch in range(draws)]

    samples = from_original()
    losses_db = []
    for exact, lossy in zip(samples, from_pack(), strict=True):
        assert exact["frame_indices"].equal(lossy["frame_indices"])
        assert "audio" not in exact or (exact["audio"] - lossy["audio"]).abs().mean() < 0.01
        losses_db.append(psnr_db(exact["video"], lossy["video"]))
    with VideoReader(clip.source, "cpu") as reader:
        scaled = peers.scaled_size(reader.height, reader.width)

    rivals = torchcodec_ways(clip.copy, samples, scaled)
    times = paired_milliseconds({"pack": from_pack} | rivals, rivals, rounds=3)
    pack_ms = times["pack"] / draws
    on_pack = min(times[name] for name in rivals) / times["pack"]

    rivals = torchcodec_ways(clip.source, samples, scaled)
    ways = {"pack": from_pack, "original": from_original} | rivals
    times = paired_milliseconds(ways, rivals, rounds=3 if "audio" in samples[0] else 2)
    on_original = min(times[name] for name in rivals) / times["pack"]
    ratios = [on_original, times["original"] / times["pack"], on_pack, 1]
    return Times(*(ratio * pack_ms for ratio in ratios)), min(losses_db)


def clip_psnr_db(source: str, packed: dict) -> float:
    """Over every third frame of the clip, at 224."""
    spec = ClipSpec(sampler=lambda timeline, _: range(0, len(timeline), 3), audio=None)
    exact, lossy = (ClipLoader(spec, "cpu")(each)["video"] for each in (source, packed))
    return psnr_db(exact, lossy)


def leads(found: list[Times]) -> tuple[float, float]:
    """Return the mean lead of a pack over the peer on the originals, and on the same pack."""
    on_originals = geometric_mean(each.peer_on_original / each.ours_on_pack for each in found)
    on_pack = geometric_mean(each.peer_on_pack / each.ours_on_pack for each in found)
    return on_originals, on_pack


def report_samples(clips: list[Clip], samples: dict) -> dict[str, list[Times]]:
    """Print and return each kind of sample's times on each clip."""
    heading(
        *("Sample", "Clip", "torchcodec, original", "raypipe, original", "torchcodec, pack"),
        *("raypipe, pack", "Over torchcodec on the original", "On the pack", "Worst draw, dB"),
    )
    found: dict[str, list[Times]] = {name: [] for name in samples}
    for name, (settings, draws) in samples.items():
        for clip in clips:
            times, worst_db = race(clip, settings, draws)
            found[name].append(times)
            cells = [f"{each:.1f}" for each in [*times, *leads([times])]]
            # A random crop's edges move by up to a pixel in a pack, which PSNR would count as loss.
            loss = "" if "augment" in settings else f"{worst_db:.1f}"
            row(name, f"`{Path(clip.source).stem[:13]}`", *cells, loss)
        row(name, "Geometric mean", *[""] * 4, *(f"{e:.2f}" for e in leads(found[name])), "")
    return found


def report_cost(clips: list[Clip], pack: Path, found: dict[str, list[Times]]) -> None:
    heading("Clip", "Packed size over the original's", "PSNR at 224, dB", "Packing, ms")
    total_ms = 0.0
    for shard, (source, packed, _) in enumerate(clips):
        receipt = json.loads((pack / "_receipts" / f"shard-{shard:05d}.json").read_text())
        milliseconds = 1000 * sum(receipt["seconds"].values())
        total_ms += milliseconds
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
    for name, times in found.items():
        total = Times(*map(sum, zip(*times, strict=True)))
        others_ms = (total.peer_on_original, total.ours_on_original)
        row(name, *(f"{total_ms / (each - total.ours_on_pack):.1f}" for each in others_ms))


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


def report_stream(originals: Path, pack: Path) -> float:
    def rate_of(contestant: str, manifest: Path) -> float:
        printed = timed("-m", "benchmarks.packs", contestant, manifest)[1]
        return steady_rate(json.loads(next(e for e in printed.splitlines() if e[:2] == "[[")))

    peer, ours = "DataLoader, torchcodec, originals", "`stream`, pack"
    rounds = [
        {peer: rate_of("data_loader", originals), ours: rate_of("streaming", pack)}
        for _ in range(_ROUNDS)
    ]
    heading("The standard clip job, steady", "Clips/s", "Over the DataLoader's", "Range")
    return medians(rounds, peer)[ours]


def report(paths: list[str], scratch: Path) -> list[Headline]:
    torch.set_num_threads(1)
    readers = {path: VideoReader(path, "cpu") for path in paths}
    paths = [path for path, each in readers.items() if min(each.height, each.width) >= MIN_SIDE]
    pack = scratch / "pack"
    status = make_pack(paths, pack)
    clips = clips_of(paths, pack)

    print("Milliseconds of CPU time for a sample at 224. The README's example is 8 segments with a")
    print("random crop.\n\nFrames and the AST filter bank, which torchcodec gets from torchaudio:")
    with_audio = report_samples(clips, WITH_AUDIO)
    print("\nFrames alone:")
    alone = report_samples(clips, FRAMES_ALONE)
    report_cost(clips, pack, with_audio | alone)
    streamed = report_stream(pack.with_suffix(".txt"), pack)

    originals = "torchcodec and torchaudio on the originals"
    alone_on_originals, alone_on_pack = leads([each for times in alone.values() for each in times])
    lossy = [
        ("8 frames, a random crop and mel features", originals, leads(with_audio[_README])[0]),
        ("16 frames and mel features", originals, leads(with_audio[_STANDARD])[0]),
        ("16 frames and mel features, streamed", "a DataLoader on the originals", streamed),
        ("Frames alone", "torchcodec on the originals", alone_on_originals),
    ]
    headlines = [Headline(f"{work}, from a pack", *rest, is_lossy=True) for work, *rest in lossy]
    same = "torchcodec on the same packed files"
    headlines.append(Headline("Frames alone, from a pack", same, alone_on_pack))
    heading("In all", "Against", "Times as fast")
    for each in headlines:
        row(each.work, each.peer, f"**{each.times_as_fast:.2f}**")
    share = status["size_bytes"] / status["source_bytes"]
    print(f"\nThe pack takes {share:.2f} of its originals' size.")
    return headlines


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](sys.argv[2])))
