"""The standard clip job over 300 clips, on all cores. As a module, it runs one contestant."""

import io
import json
import multiprocessing
import shutil
import sys
import tarfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.common import CORES, Headline, heading, job, row, timed
from raypipe import Job, read_manifest

CLIPS = 300
_ROUNDS = 3
_OURS, _BARE = "`raypipe run`", "Bare `ClipLoader` processes"
_DATA_LOADER = "DataLoader, torchcodec, one tar"


def with_torchcodec(path: str) -> dict[str, np.ndarray]:
    """Exact seeking, as the approximate mode gives other frames on some clips."""
    from torchcodec.decoders import VideoDecoder

    from benchmarks import peers

    decoder = VideoDecoder(path, num_ffmpeg_threads=1)
    frames = decoder.get_frames_at([int((at + 0.5) / 16 * len(decoder)) for at in range(16)]).data
    video = peers.scale_and_crop(frames, peers.Ask(path, [], peers.scaled_size(*frames.shape[2:])))
    return {"video": video.numpy(), "audio": peers.ast_features(path).numpy()}


class TorchcodecClips(list):
    def __getitem__(self, at: int) -> dict[str, np.ndarray]:
        return with_torchcodec(super().__getitem__(at))


def data_loader(paths: list[str], out: Path) -> None:
    import torchcodec.decoders  # noqa: F401 - once, before the workers fork
    from torch.utils.data import DataLoader

    out.mkdir()
    with tarfile.open(out / "clips.tar", "w") as tar:
        for at, sample in enumerate(DataLoader(TorchcodecClips(paths), None, num_workers=CORES)):
            for name, tensor in sample.items():
                np.save(file := io.BytesIO(), tensor.numpy())
                (member := tarfile.TarInfo(f"{at}.{name}.npy")).size = file.tell()
                tar.addfile(member, io.BytesIO(file.getvalue()))


def ray_data(paths: list[str], out: Path) -> None:
    from raypipe.decode.nvdec.driver import Machine
    from raypipe.distributed.cluster import ray_session

    # raypipe's own embedded Ray, so this peer too is spared the dashboard's start.
    with ray_session(Job(manifest="any"), Machine(0, 0, "")):
        import ray.data

        def load(item: dict[str, str]) -> dict[str, bytes]:
            from benchmarks.jobs import with_torchcodec

            # As bytes, which Parquet writes several times as fast as tensor columns.
            return {name: array.tobytes() for name, array in with_torchcodec(item["item"]).items()}

        ray.data.from_items(paths, override_num_blocks=75).map(load).write_parquet(str(out))


def _finish_times(paths: list[str]) -> list[float]:
    from raypipe import ClipLoader

    return [time.time() for _ in ClipLoader(decoder="cpu", arrays="numpy").map(paths)]


def bare(paths: list[str], out: Path) -> None:
    size = -(-len(paths) // CORES)
    with multiprocessing.Pool(CORES) as pool:
        parts = pool.map(
            _finish_times, [paths[at : at + size] for at in range(0, len(paths), size)]
        )
    print(json.dumps([(moment, 1) for part in parts for moment in part]))


def streaming(paths: list[str], out: Path) -> None:
    from raypipe import stream

    batches = stream(Job(manifest=sys.argv[2], decoder="cpu"), 5, shuffle=False).iterator()
    print(json.dumps([(time.time(), int(batch["ok"].sum())) for batch in batches]))


def steady_rate(events: list[tuple[float, int]]) -> float:
    """Clips a second from 10% to 90% of the work, fitted to (time, clips that finished then)."""
    moments, counts = np.array(sorted(events)).T
    middle = (counts.cumsum() > 0.1 * counts.sum()) & (counts.cumsum() < 0.9 * counts.sum())
    return float(np.polyfit(moments[middle] - moments[0], counts.cumsum()[middle], 1)[0])


def rate_of_job(out: Path) -> float:
    """The steady clips a second of a finished job, from the times of its receipts."""
    receipts = (out / "_receipts").iterdir()
    return steady_rate(
        [(e.stat().st_mtime, sum(json.loads(e.read_text())["decoders"].values())) for e in receipts]
    )


def repeated_manifest(file: Path, paths: list[str], rows: int) -> Path:
    lines = (json.dumps({"path": paths[at % len(paths)]}) + "\n" for at in range(rows))
    file.write_text("".join(lines))
    return file


def _one_round(manifest: Path, out: Path) -> tuple[dict[str, float], dict[str, float]]:
    """Each contestant's seconds with start-up, and the steady clips a second."""

    def contest(name: str) -> tuple[float, str]:
        shutil.rmtree(out, ignore_errors=True)
        return timed("-m", "benchmarks.jobs", name, manifest, out)

    def rate_of(name: str) -> float:
        return steady_rate(
            json.loads(next(line for line in contest(name)[1].splitlines() if line[:2] == "[["))
        )

    seconds = {_DATA_LOADER: contest("data_loader")[0]}
    shutil.rmtree(out)
    seconds = {_OURS: timed(*job(manifest, out, "--decoder=cpu"))[0], **seconds}
    rates = {_OURS: rate_of_job(out), _BARE: rate_of("bare"), "`stream`": rate_of("streaming")}
    seconds["Ray Data, torchcodec, Parquet"] = contest("ray_data")[0]
    return seconds, rates


def medians(rounds: Sequence[dict[str, float]], base: str) -> dict[str, float]:
    """Print and return the median ratios. Each is taken within a round, as speed drifts."""
    found = {}
    for name in rounds[0]:
        ratios = [each[name] / each[base] for each in rounds]
        value = median(each[name] for each in rounds)
        spread = "" if name == base else f"{min(ratios):.2f} to {max(ratios):.2f}"
        found[name] = median(ratios)
        row(name, f"{value:.3g}", f"{found[name]:.2f}", spread)
    return found


def report(paths: list[str], scratch: Path) -> list[Headline]:
    manifest = repeated_manifest(scratch / "m.jsonl", paths, CLIPS)
    rounds = [_one_round(manifest, scratch / "out") for _ in range(_ROUNDS)]
    heading(f"{CLIPS} clips", "Seconds, with start-up", "Over raypipe's", "Range")
    ratios = medians([seconds for seconds, _ in rounds], _OURS)
    heading("Steady", "Clips/s", "Over the bare processes'", "Range")
    medians([rates for _, rates in rounds], _BARE)
    work = f"A job of {CLIPS} clips, with its start-up"
    return [Headline(work, "a DataLoader with torchcodec", ratios[_DATA_LOADER])]


if __name__ == "__main__":
    globals()[sys.argv[1]]([each["path"] for each in read_manifest(sys.argv[2])], Path(sys.argv[3]))
