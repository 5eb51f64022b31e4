"""The standard clip job, on raypipe and on torchcodec, interleaved in one run.

    python benchmarks/clip_job.py [FOLDER] [--rounds N] [--decoder cpu|nvdec]

The job takes 16 uniform frames, scales the short side to 224, crops the centre, and computes the
AST filter bank. On the CPU, each figure is CPU time on one thread. With `--decoder nvdec` all are
wall-clock time. Needs no Ray. torchcodec needs the system's FFmpeg libraries.
"""

import argparse
import ctypes
import functools
import itertools
import platform
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import torch
from torchaudio.compliance import kaldi

from raypipe import ClipLoader, DecodeError, read_manifest
from raypipe.synthetic import write_clip

FRAMES, SIDE = 16, 224
MAX_PIXEL_LEVELS, MAX_FEATURE_DIFFERENCE = 4.0, 0.1
MIN_SECONDS_PER_CLIP = 8  # small clips need many rounds for every contestant to get a quiet one
Clip = tuple[torch.Tensor, torch.Tensor]
"""uint8 (16, 3, 224, 224) and float32 (128, 1024), on the CPU."""


def with_raypipe(loader: ClipLoader, path: str) -> Clip:
    sample = loader(path)
    return sample["video"], sample["audio"]


def with_torchcodec(seek_mode: str, scale_in_decoder: bool, path: str) -> Clip:
    from torchcodec.decoders import AudioDecoder, VideoDecoder
    from torchcodec.transforms import CenterCrop, Resize

    open_video = functools.partial(VideoDecoder, path, seek_mode=seek_mode, num_ffmpeg_threads=1)
    if scale_in_decoder:
        # Its Resize needs the picture's size in advance. Finding that out is not charged.
        decoder = open_video(transforms=[Resize(_scaled_size(path)), CenterCrop((SIDE, SIDE))])
    else:
        decoder = open_video()
    begin, end = decoder.metadata.begin_stream_seconds, decoder.metadata.end_stream_seconds
    times = [begin + (at + 0.5) / FRAMES * (end - begin) for at in range(FRAMES)]
    video = decoder.get_frames_played_at(times).data
    if not scale_in_decoder:
        height, width = _scaled_size(path)
        video = torch.nn.functional.interpolate(
            video, (height, width), mode="bilinear", antialias=True
        )
        top, left = round((height - SIDE) / 2), round((width - SIDE) / 2)
        video = video[..., top : top + SIDE, left : left + SIDE].contiguous()

    sound = AudioDecoder(path, sample_rate=16_000).get_all_samples().data.mean(0, keepdim=True)
    features = kaldi.fbank(sound, num_mel_bins=128, window_type="hanning", htk_compat=True).T
    features = torch.nn.functional.pad(features, (0, 1024 - features.shape[1]))
    return video, (features + 4.2677393) / (2 * 4.5689974)


@functools.cache
def _scaled_size(path: str) -> tuple[int, int]:
    from torchcodec.decoders import VideoDecoder

    height, width = VideoDecoder(path)[0].shape[1:]
    return SIDE * height // min(height, width), SIDE * width // min(height, width)


def peers() -> dict[str, list[Callable[[str], Clip]]]:
    """Each peer with its ways of doing the job. The fastest way counts."""
    try:
        import torchcodec.decoders  # noqa: F401
    except (ImportError, RuntimeError, OSError) as error:
        print(f"Without torchcodec ({str(error).splitlines()[0]})", file=sys.stderr)
        return {}
    return {
        f"torchcodec {mode}": [
            functools.partial(with_torchcodec, mode, way) for way in (False, True)
        ]
        for mode in ("exact", "approximate")
    }


def agrees(ours: Clip, theirs: Clip) -> bool:
    """Frame by frame, so that one wrong frame is not averaged away."""
    levels = (ours[0].float() - theirs[0]).abs().mean(dim=(1, 2, 3)).max()
    features = (ours[1] - theirs[1]).abs().mean()
    return bool(levels < MAX_PIXEL_LEVELS and features < MAX_FEATURE_DIFFERENCE)


def measure(
    path: str, ways: dict[str, list[Callable[[str], Clip]]], rounds: int, clock: Callable[[], float]
) -> dict[str, tuple[float, bool]]:
    """(best milliseconds, whether the output agrees with the first contestant's) for each."""
    reference = next(iter(ways.values()))[0](path)
    agreeing = {way: agrees(reference, way(path)) for each in ways.values() for way in each}
    best = dict.fromkeys(agreeing, float("inf"))
    enough_at = time.monotonic() + MIN_SECONDS_PER_CLIP
    for done in itertools.count():
        if done >= rounds and time.monotonic() > enough_at:
            break
        for way in best:
            start = clock()
            way(path)
            best[way] = min(best[way], 1000 * (clock() - start))
    return {name: min((best[way], agreeing[way]) for way in each) for name, each in ways.items()}


def describe_machine(decoder: str) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    machine = next(models, platform.processor())
    if decoder == "nvdec" and hasattr(ctypes.CDLL("libcuda.so.1"), "standin_count"):
        return f"{machine}, STAND-IN DRIVER: these are not GPU figures"
    return f"{machine}, {torch.cuda.get_device_name()}" if decoder == "nvdec" else machine


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", nargs="?", help="any manifest (default: generated clips)")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--decoder", choices=["cpu", "nvdec"], default="cpu")
    options = parser.parse_args()
    torch.set_num_threads(1)

    decoders = dict.fromkeys([options.decoder, "cpu"])
    loaders = {f"raypipe {each}": ClipLoader(decoder=each) for each in decoders}
    ways = {
        name: [functools.partial(with_raypipe, each)] for name, each in loaders.items()
    } | peers()
    clock = time.perf_counter if options.decoder == "nvdec" else time.process_time
    packages = ["av", "torch", *(["torchcodec"] if len(ways) > len(loaders) else [])]
    print(f"{describe_machine(options.decoder)};", ", ".join(f"{p} {version(p)}" for p in packages))
    print(f"Milliseconds a clip, best of {options.rounds} or more. * marks differing output.\n")
    print(f"| Clip | {' | '.join(ways)} | Fastest other / first |\n|---|{'--:|' * (len(ways) + 1)}")

    ratios = []
    with tempfile.TemporaryDirectory() as generated:
        for height in () if options.folder else (144, 360, 720):
            write_clip(
                f"{generated}/{height}p.mp4", seconds=10, height=height, width=height * 16 // 9
            )
        for row in read_manifest(options.folder or generated):
            try:
                results = measure(row["path"], ways, options.rounds, clock)
            except (DecodeError, RuntimeError, ValueError, IndexError) as error:
                print(
                    f"Left out, as one of them fails on it: {row['path']}: {error}", file=sys.stderr
                )
                continue
            ours, *others = (milliseconds for milliseconds, _ in results.values())
            ratios.append(min(others, default=float("nan")) / ours)
            cells = " | ".join(f"{ms:.0f}{'' if same else ' *'}" for ms, same in results.values())
            print(f"| `{Path(row['path']).name}` | {cells} | {ratios[-1]:.2f} |", flush=True)
    if ratios and len(ways) > 1:
        print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}")


if __name__ == "__main__":
    main()
