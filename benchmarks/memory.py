"""The memory of one worker, which is an actor and its decoder process."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import av
import psutil

from benchmarks.common import decoders_of, has_opened_a_clip, heading, job, megabytes, row, running
from benchmarks.long import repeat
from raypipe import read_shards
from raypipe.synthetic import write_clip

CLIPS = 5000


def follow(manifest: Path, shard_size: int) -> list[float]:
    """A worker's own megabytes, twice a second from its first clip on.

    Libraries' pages are left out: the kernel evicts the unused ones, which would hide a leak.
    """
    settings = ("--size=64", "--shard-size", shard_size, "--set=max_actors=1", "--decoder=cpu")
    series = []
    with running(*job(manifest, manifest.with_name(f"out{shard_size}"), *settings)) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error, OSError, IndexError):  # it has just ended
                for decoder in decoders_of(driver):
                    if series or has_opened_a_clip(decoder):
                        pids = (decoder.pid, decoder.ppid())
                        series.append(sum(megabytes(pid, "RssAnon", "VmSwap") for pid in pids))
            time.sleep(0.5)
        assert driver.returncode == 0, "the job failed"
    return series[:-2]  # the last ones may catch it shutting down


def worker_megabytes(decoder: psutil.Process) -> float:
    """Both processes' own memory, and the files in memory through which answers pass."""
    links = Path(f"/proc/{decoder.pid}/fd").iterdir()
    files = [each.stat() for each in links if "memfd:" in str(each.readlink())]
    passing = sum({each.st_ino: each.st_blocks * 512 for each in files}.values()) / 1e6
    pids = (decoder.pid, decoder.ppid())
    return passing + sum(megabytes(pid, "RssAnon", "VmSwap") for pid in pids)


def peak_megabytes(*arguments: object) -> float:
    """The most that a worker takes while Python runs a job with these arguments."""
    peak, decoders = 0.0, []
    with running(*arguments, "--decoder=cpu") as driver:
        while driver.poll() is None:
            decoders = [each for each in decoders if each.is_running()] or decoders_of(driver)
            with suppress(psutil.Error, OSError, IndexError):  # it has just ended
                peak = max([peak, *map(worker_megabytes, decoders)])
            time.sleep(0.005)
        assert driver.returncode == 0, "the job failed"
    return peak


def peak_and_result(video: Path, output: Path, *settings: str) -> tuple[float, float]:
    """A worker's peak megabytes in a Parquet job of one video, and those of the sample."""
    peak = peak_megabytes(*job(video, output, "--split-seconds=none", *settings))
    (sample,) = read_shards(output, "numpy")
    return peak, sum(sample[name].nbytes for name in ("video", "audio") if name in sample) / 1e6


def repeat_audio(source: Path, target: Path, times: int) -> None:
    with av.open(source) as old, av.open(target, "w") as new:
        stream = new.add_stream_from_template(old.streams.audio[0])
        packets = [each for each in old.demux(audio=0) if each.size]
        for at, packet in enumerate(packets * times):
            copy = av.Packet(bytes(packet))
            copy.stream, copy.time_base = stream, packet.time_base
            copy.pts = copy.dts = at * packets[0].duration
            new.mux(copy)


def report_large_samples(scratch: Path) -> None:
    write_clip(short := scratch / "short.mp4", seconds=1)
    write_clip(large := scratch / "large.mp4", seconds=10, height=720, width=1280)
    repeat_audio(large, hour := scratch / "hour.m4a", 360)
    idle, _ = peak_and_result(short, scratch / "idle", "--frames=1", "--audio=vggish")
    cases = {
        "An hour of `vggish`": (hour, "--frames=0", "--audio=vggish"),
        "145 frames of 720p": (large, "--frames=145", "--size=native", "--audio=none"),
    }
    heading("One sample in a Parquet job", "Its MB", "Peak MB above idle", "Ratio")
    for name, (video, *settings) in cases.items():
        peak, result = peak_and_result(video, scratch / video.stem, *settings)
        row(name, f"{result:,.0f}", f"{peak - idle:,.0f}", f"{(peak - idle) / result:.1f}")


def report_packing(scratch: Path) -> None:
    write_clip(short := scratch / "10s.mp4", seconds=10, height=144, width=256)
    videos = (short, repeat(short, scratch / "hour.mp4", 360))
    peaks = [peak_megabytes("-m", "raypipe", "pack", each, f"{each}.pack") for each in videos]
    heading("A worker's peak MB", "10 s", "An hour", "Ratio")
    row("`raypipe pack`, 144p", *(f"{each:,.0f}" for each in peaks), f"{peaks[1] / peaks[0]:.2f}")


def report_many_clips(scratch: Path) -> None:
    for number in range(8):
        write_clip(
            scratch / f"{number}.mp4", seconds=0.6 + number / 10, height=96 + 16 * number, width=128
        )
    (manifest := scratch / "list.txt").write_text("".join(f"{at % 8}.mp4\n" for at in range(CLIPS)))
    heading("Shard size", "MB, second tenth", "MB, last tenth", "Ratio")
    with ThreadPoolExecutor() as both:
        runs = {size: both.submit(follow, manifest, size) for size in (50, CLIPS)}
    for shard_size, run in runs.items():
        tenth = len(series := run.result()) // 10
        early, late = map(statistics.median, (series[tenth : 2 * tenth], series[-tenth:]))
        row(f"{shard_size:,}", f"{early:,.0f}", f"{late:,.0f}", f"{late / early:.2f}")


def report(paths: list[str], scratch: Path) -> None:
    report_many_clips(scratch)
    report_large_samples(scratch)
    report_packing(scratch)
