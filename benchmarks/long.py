"""Videos of 6 and 60 minutes, made by repeating a 10 s clip of 360p."""

import functools
import shutil
import time
from contextlib import suppress
from pathlib import Path

import av

from benchmarks.common import (
    decoders_of,
    heading,
    job,
    megabytes,
    paired_milliseconds,
    row,
    running,
    timed,
)
from raypipe import ClipLoader
from raypipe.synthetic import write_clip

_ITERATE = """
import os, sys, raypipe
from benchmarks.common import megabytes
frames = raypipe.VideoReader(sys.argv[1], "cpu", size=224).at_rate(2)
print(max(megabytes(os.getpid(), "RssAnon") for _ in frames))"""


def repeat(source: Path, target: Path, times: int) -> Path:
    with av.open(source) as old, av.open(target, "w") as new:
        streams = [new.add_stream_from_template(stream, opaque=True) for stream in old.streams]
        packets = [each for each in old.demux() if each.size]
        # Whole audio packets only, so that the copies' sound does not overlap.
        packets = [
            each
            for each in packets
            if each.pts >= 0 and (each.pts + each.duration) * each.time_base <= 10
        ]
        facts = [
            (bytes(each), each.pts, each.dts, each.duration, each.is_keyframe, each.stream)
            for each in packets
        ]
        for turn in range(times):
            for data, pts, dts, duration, is_key, stream in facts:
                packet, shift = av.Packet(data), int(10 * turn / stream.time_base)
                packet.pts, packet.dts, packet.duration = pts + shift, dts + shift, duration
                packet.is_keyframe, packet.time_base = is_key, stream.time_base
                packet.stream = streams[stream.index]
                new.mux(packet)
    return target


def run_job(video: Path, out: Path, cores: int) -> tuple[float, float]:
    """Its seconds, and the peak megabytes of one worker: an actor and its decoder."""
    began, peak = time.monotonic(), 0.0
    settings = ("--fps=2", "--audio=waveform", "--decoder=cpu", f"--set=max_actors={cores}")
    with running(*job(video, out, *settings), cores=cores) as driver:
        while driver.poll() is None:
            for decoder in decoders_of(driver):
                with suppress(OSError, IndexError):
                    pids = (
                        decoder.pid,
                        int(Path(f"/proc/{decoder.pid}/stat").read_text().split()[3]),
                    )
                    peak = max(peak, sum(megabytes(pid, "RssAnon") for pid in pids))
            time.sleep(0.25)
    assert driver.returncode == 0, "the job failed"
    seconds = time.monotonic() - began
    shutil.rmtree(out)
    return seconds, peak


def report(paths: list[str], scratch: Path) -> None:
    write_clip(short := scratch / "short.mp4", seconds=10)
    six, hour = (repeat(short, scratch / f"{times}.mp4", times) for times in (36, 360))
    loader = ClipLoader(decoder="cpu")
    ways = {"A 10 s file": functools.partial(loader, short)}
    for name, path in (("MP4", hour), ("MKV", repeat(short, scratch / "hour.mkv", 360))):
        ways[f"The last 10 s of an hour, {name}"] = functools.partial(
            loader, {"path": path, "start": 3590, "end": 3600}
        )
    heading("The standard clip job on", "CPU ms", "Ratio")
    for name, taken in (times := paired_milliseconds(ways)).items():
        row(name, f"{taken:.0f}", f"{taken / times['A 10 s file']:.2f}")

    (two_cores, hour_peak), (one_core, _) = (
        run_job(hour, scratch / "out", cores) for cores in (2, 1)
    )
    heading("An hour at 2 fps, with start-up", "Seconds on 1 core", "On 2", "Ratio")
    row("`raypipe run`", f"{one_core:.0f}", f"{two_cores:.0f}", f"{one_core / two_cores:.2f}")
    heading("Peak MB at 2 fps", "6 minutes", "60 minutes", "Ratio")
    for name, peaks in {
        "A job's worker": (run_job(six, scratch / "out", 2)[1], hour_peak),
        "`VideoReader.at_rate`": [float(timed("-c", _ITERATE, each)[1]) for each in (six, hour)],
    }.items():
        row(name, f"{peaks[0]:.0f}", f"{peaks[1]:.0f}", f"{peaks[1] / peaks[0]:.2f}")
