"""Cuts long videos into chunks, each a row of its own. docs/long-videos.md gives the rules."""

import functools
import math
from collections.abc import Sequence
from contextlib import ExitStack, closing
from fractions import Fraction
from typing import Literal, NamedTuple, Self

from raypipe.audio import features_for
from raypipe.clips.opening import open_packed
from raypipe.clips.row_files import RowFile
from raypipe.clips.spans import row_span
from raypipe.config import ClipSpec
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.demux.seeking import has_table, stated_seconds
from raypipe.decode.demux.source import Source
from raypipe.errors import ConfigError, OutOfRangeError
from raypipe.manifest.columns import Manifest
from raypipe.manifest.keys import make_unique
from raypipe.sample import rename_reserved

Chunks = Sequence[Sequence[int]]
"""(row number, how many chunks), for each row that is split."""

_AUTO_MAX_ROWS = 10_000  # a longer manifest lists clips, and opening each would delay the start
_AUTO_ABOVE_SECONDS = 120
_AUTO_SECONDS, _AUTO_FRAMES = 60, 512


def chunk_seconds(
    clip: ClipSpec, setting: Literal["auto"] | float | None, rows: int
) -> float | None:
    """Return the length of a chunk under a job's `split_seconds`, or None if nothing is split."""
    seconds = setting
    views = clip.all_views.values()
    rates = [view.fps for view in views if view.sampler == "fps" and view.fps]
    if seconds == "auto":
        # A view that covers the whole clip, or lists its frames, would mean something else.
        grows_with_length = views and all(view.grows_with_length for view in views)
        if not grows_with_length or clip.span_unit == "frames" or rows > _AUTO_MAX_ROWS:
            return None
        seconds = min(_AUTO_SECONDS, _AUTO_FRAMES / sum(rates))
        if clip.audio is not None:  # features of a fixed length would miss the rest of a chunk
            features = features_for(clip.audio)
            seconds = min(seconds, features.max_samples / features.input.sample_rate_hz)
        seconds = max(1, math.floor(seconds))
    if seconds is None or not rates:
        return seconds
    # A chunk holds a whole number of each view's frames, so that its rate runs on into the next.
    rate = functools.reduce(_common_rate, rates)
    if len(rates) > 1 and seconds * rate < 1:
        if setting == "auto":
            return None
        needed = f"the views' rates fall in step only every {1 / rate:g} s"
        raise ConfigError(f"split_seconds of {seconds:g} is too short, as {needed}")
    return max(1, math.floor(seconds * rate + 1e-9)) / rate


def _common_rate(first: float, second: float) -> float:
    """Return the highest rate of which both are whole multiples."""
    a, b = (Fraction(each).limit_denominator(10**9) for each in (first, second))
    return math.gcd(a.numerator, b.numerator) / math.lcm(a.denominator, b.denominator)


class Length(NamedTuple):
    """How long a file's timeline is."""

    seconds: float
    slack_seconds: float
    """The error that its timestamps may have. A remainder this short makes no chunk."""


class Chunking(NamedTuple):
    """How a job cuts its long videos."""

    seconds: float
    """The length of a chunk."""
    above_seconds: float
    """A row that is no longer than this stays whole."""

    @classmethod
    def of(cls, clip: ClipSpec, setting: Literal["auto"] | float | None, rows: int) -> Self | None:
        """Apply a job's `split_seconds` to a manifest of so many rows. None cuts nothing."""
        seconds = chunk_seconds(clip, setting, rows)
        if seconds is None:
            return None
        if setting == "auto":
            return cls(seconds, max(seconds, _AUTO_ABOVE_SECONDS))
        return cls(seconds, seconds)

    def chunks_in(self, file: RowFile, length: Length) -> int:
        """Return how many chunks a row needs, by its first file. It is 1 if it stays whole."""
        try:
            start, end = row_span(file.row, length.seconds, offset=file.offset_seconds)
        except OutOfRangeError:
            return 1  # It fails when it is loaded, as one row.
        span_seconds = end - length.slack_seconds - start
        if span_seconds <= self.above_seconds:
            return 1
        return math.ceil(span_seconds / self.seconds)


def measure_length(file: RowFile, source: Source, above_seconds: float) -> Length | None:
    """Return a file's length, or None if its header says that it is not above `above_seconds`.

    This takes over `source`, and reads as little of it as it can.
    """
    spec = file.spec
    media = open_packed(file, source) or _open_end(spec, source, above_seconds)
    if media is None:
        return None
    with closing(media):
        if spec.frames == 0 and media.has_audio:
            return Length(media.audio_seconds(), slack_seconds=1e-3)
        timeline = media.require_video().index.timeline
        return Length(timeline.duration, 2 * timeline.slack_seconds)


def _open_end(spec: ClipSpec, source: Source, above_seconds: float) -> MediaFile | None:
    """Read a file's last second, or close it and return None if its header says it is short."""
    with ExitStack() as stack:
        stack.callback(source.close)
        with source.open_container() as container:
            stated = stated_seconds(container)
            if has_table(container) and stated and stated <= above_seconds:
                return None
        stack.pop_all()
    return MediaFile(
        source,
        audio=spec.frames == 0,
        video_stream=spec.video_stream,
        audio_stream=spec.audio_stream,
        keep_truncated=spec.keep_truncated,
        span=(max(0, stated - 1), math.inf) if stated else None,
    )


def row_numbers_of_samples(rows: int, chunks: Chunks) -> list[int]:
    """Return, for each row that `split_rows` gives, the number of the row that it comes from."""
    counts = {each[0]: each[1] for each in chunks}
    return [row for row in range(rows) for _ in range(counts.get(row, 1))]


def split_rows(manifest: Manifest, chunks: Chunks, seconds: float) -> Manifest:
    """Replace each listed row by its chunks. The last chunk keeps the row's own end."""
    counts = {each[0]: each[1] for each in chunks}
    # Each new row is (the old row's number, the chunk's number or None).
    parts = [
        (row, chunk)
        for row in range(len(manifest))
        for chunk in (range(counts[row]) if row in counts else [None])
    ]
    repeated = manifest.take([row for row, _ in parts])
    columns = rename_reserved(repeated.columns, ("video_key", "window_index"))
    columns["video_key"] = list(columns["key"])
    columns["window_index"] = [chunk for _, chunk in parts]
    starts = columns.setdefault("start", [None] * len(parts))
    ends = columns.setdefault("end", [None] * len(parts))
    for at, (row, chunk) in enumerate(parts):
        if chunk is not None:
            first = float(starts[at] or 0)
            columns["key"][at] += f"_{chunk:05d}"
            starts[at] = first + chunk * seconds
            if chunk < counts[row] - 1:
                ends[at] = first + (chunk + 1) * seconds
    make_unique(columns["key"], lambda at: f"{columns['video_key'][at]}/{parts[at][1]}")
    return Manifest(columns)
