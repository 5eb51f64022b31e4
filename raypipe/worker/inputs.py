"""Finds the length of each video that may need splitting, in supervised processes of the driver."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from raypipe.clips.chunks import Windows, count_windows, split_above_seconds, split_rows
from raypipe.config import ClipSpec, Job
from raypipe.errors import ConfigError
from raypipe.sample import Manifest, Row
from raypipe.worker.child import Request, Setup
from raypipe.worker.supervisor import Supervisor

_MAX_PROCESSES = 16


def find_windows(job: Job, rows: list[Row], seconds: float) -> Windows:
    """A row that cannot be measured stays whole, and fails when it is loaded."""
    clip = job.clip
    # Without the user's callables, which need not pickle plainly.
    plain = ClipSpec(
        frames=0 if clip.frames == 0 else 1,
        video_stream=clip.video_stream,
        keep_truncated=clip.keep_truncated,
    )
    setup = pickle.dumps(Setup(Job(manifest=job.manifest, clip=plain), "cpu"))
    above_seconds = split_above_seconds(job, seconds)
    count = min(len(rows), os.cpu_count() or 1, _MAX_PROCESSES)
    windows: Windows = []
    with ThreadPoolExecutor(max(1, count)) as threads, ExitStack() as stack:
        supervisors = [
            stack.enter_context(closing(Supervisor(setup, job.timeout_seconds)))
            for _ in range(count)
        ]

        def measure(first: int) -> list[object]:
            request = Request("span", rows[first::count], above_seconds=above_seconds)
            return list(supervisors[first].load(request))

        for first, spans in enumerate(threads.map(measure, range(count))):
            for at, span in zip(range(first, len(rows), count), spans, strict=True):
                if isinstance(span, tuple):
                    windows.append((at, count_windows(span, seconds)))
    for at, _ in windows:
        if float(rows[at].get("start") or 0) < 0:
            cause = "a start that counts from the end cannot be split; set split_seconds to none"
            raise ConfigError(f"{job.manifest}: row {rows[at]['key']}: {cause}")
    return sorted(windows)


def split_long_videos(job: Job, manifest: Manifest, seconds: float | None) -> Manifest:
    """Measure and split in one step, where no plan has to remember the windows."""
    if seconds and (windows := find_windows(job, manifest.rows(), seconds)):
        return split_rows(manifest, windows, seconds)
    return manifest
