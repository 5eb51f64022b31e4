"""Opens a row's file as its spec needs it, and keeps one that is costly to open again."""

import math
import threading
from typing import Any

from raypipe.clips.sampling import has_span
from raypipe.config import ClipSpec
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.demux.source import Source
from raypipe.decode.demux.video_track import Tuning
from raypipe.sample import Row
from raypipe.transforms.crops import largest_zoomed_side

_FAST_MIN_REDUCTION = 1.15  # nearer to the output's size, missing deblocking shows
_LONG_SECONDS = 30


def seekable_span(spec: ClipSpec, row: Row) -> tuple[float, float] | None:
    """The row's span, if it can be read without knowing the rest of the file."""
    start, end = row.get("start"), row.get("end")
    counts = spec.count_frames or spec.span_unit == "frames" or spec.sampler == "indices"
    if counts or not has_span(row):
        return None
    span = float(start or 0), math.inf if end is None else float(end)
    return span if 0 <= span[0] < span[1] else None


class Opener:
    """A long file that had to be read whole stays open while the rows are spans of it."""

    def __init__(self, spec: ClipSpec) -> None:
        self._spec = spec
        self._lock = threading.Lock()
        self._idle: list[MediaFile] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Opener, (self._spec,)

    def open(self, row: Row, source: Source) -> MediaFile:
        """Takes over `source`. Pass the result to `release` or close it."""
        with self._lock:
            is_kept = self._idle and self._idle[-1].identity == source.identity
            kept = self._idle.pop() if is_kept else None
        if kept:
            source.close()
            kept.reset()
            return kept
        self.close()
        spec = self._spec
        fast_side = largest_zoomed_side(spec) * _FAST_MIN_REDUCTION if spec.fast else math.inf
        return MediaFile(
            source,
            audio=spec.audio is not None,
            video_stream=spec.video_stream,
            keep_truncated=spec.keep_truncated,
            tuning=Tuning(spec.motion_vectors, fast_side),
            span=seekable_span(spec, row),
        )

    def release(self, row: Row, media: MediaFile) -> None:
        is_long = media.video is not None and media.video.duration_seconds > _LONG_SECONDS
        if has_span(row) and is_long and media.is_whole and media.identity:
            with self._lock:
                if all(each.identity == media.identity for each in self._idle):
                    self._idle.append(media)
                    return
        media.close()

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for media in idle:
            media.close()

    __del__ = close
