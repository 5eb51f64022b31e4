"""Cuts long videos into windows, each a row of its own. docs/long-videos.md gives the rules."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing

from raypipe.audio import features_for
from raypipe.clips.sampling import row_span
from raypipe.config import ClipSpec, Job
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.demux.seeking import has_table, stated_seconds
from raypipe.decode.demux.source import Source
from raypipe.manifest.keys import make_unique
from raypipe.sample import Manifest, Row, displaced_name

Windows = list[tuple[int, int]]
"""(row number, how many windows), for each row that is split."""

_AUTO_MAX_ROWS = 10_000  # a longer manifest lists clips, and opening each would delay the start
_AUTO_ABOVE_SECONDS = 120
_AUTO_SECONDS, _AUTO_FRAMES = 60, 512


def window_seconds(job: Job, rows: int) -> float | None:
    """How long this job's windows are, or None if it splits nothing."""
    clip, seconds = job.clip, job.split_seconds
    if seconds == "auto":
        grows_with_length = clip.sampler == "fps" and clip.frames is None
        if not grows_with_length or clip.span_unit == "frames" or rows > _AUTO_MAX_ROWS:
            return None
        assert clip.fps
        seconds = min(_AUTO_SECONDS, _AUTO_FRAMES / clip.fps)
        if clip.audio is not None:  # features of a fixed length would miss the rest of a window
            features = features_for(clip.audio)
            seconds = min(seconds, features.max_samples / features.input.sample_rate_hz)
        seconds = max(1, math.floor(seconds))
    if seconds is None or clip.sampler != "fps":
        return seconds
    assert clip.fps
    return max(1, math.floor(seconds * clip.fps + 1e-9)) / clip.fps  # so that the rate runs on


def split_above_seconds(job: Job, seconds: float) -> float:
    return max(seconds, _AUTO_ABOVE_SECONDS) if job.split_seconds == "auto" else seconds


def measure(spec: ClipSpec, row: Row, above_seconds: float) -> tuple[float, float] | None:
    """The row's start and end in seconds, or None if it is no longer than `above_seconds`."""
    with ExitStack() as stack:
        source = stack.enter_context(closing(Source(row["path"])))
        with source.open_container() as container:
            stated = stated_seconds(container)
            if has_table(container) and stated and stated <= above_seconds:
                return None
        stack.pop_all()
    with MediaFile(
        source,
        audio=spec.frames == 0,
        video_stream=spec.video_stream,
        keep_truncated=spec.keep_truncated,
        span=(max(0, stated - 1), math.inf) if stated else None,
    ) as media:
        if spec.frames == 0 and media.audio:
            length, slack = media.audio.end_seconds - media.origin_seconds, 1e-3
        else:
            timeline = media.require_video().index.timeline
            length, slack = timeline.duration, 2 * timeline.slack_seconds
    start, end = row_span(row, length)
    return (start, end - slack) if end - slack - start > above_seconds else None


def count_windows(span: tuple[float, float], seconds: float) -> int:
    return math.ceil((span[1] - span[0]) / seconds)


def split_rows(manifest: Manifest, windows: Iterable[Sequence[int]], seconds: float) -> Manifest:
    """Each listed row gives way to its windows. The last one keeps the row's own end."""
    counts = {each[0]: each[1] for each in windows}
    # (row number, window number or None)
    parts = [
        (row, window)
        for row in range(len(manifest))
        for window in (range(counts[row]) if row in counts else [None])
    ]
    given = manifest.columns
    columns = {
        displaced_name(name, given) if name in ("video_key", "window_index") else name: [
            column[row] for row, _ in parts
        ]
        for name, column in given.items()
    }
    columns["video_key"], columns["window_index"] = list(columns["key"]), [at for _, at in parts]
    starts, ends = (columns.setdefault(edge, [None] * len(parts)) for edge in ("start", "end"))
    for at, (row, window) in enumerate(parts):
        if window is not None:
            first = float(starts[at] or 0)
            columns["key"][at] += f"_{window:05d}"
            starts[at] = first + window * seconds
            if window < counts[row] - 1:
                ends[at] = first + (window + 1) * seconds
    make_unique(columns["key"], lambda at: f"{columns['video_key'][at]}/{parts[at][1]}")
    return Manifest(columns)
