"""Opens a row's file as its spec needs it, and keeps one that is costly to open again."""

import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from raypipe.clips.pack_limits import check_pack
from raypipe.clips.sampling import has_span
from raypipe.config import ClipSpec
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.demux.source import Source
from raypipe.decode.demux.video_track import DecoderOptions
from raypipe.decode.packed.media import PackedMedia
from raypipe.decode.packed.table import ClipTable
from raypipe.sample import Row
from raypipe.storage.archives.members import PackedMember
from raypipe.storage.lookup import PATH_IN_PACK
from raypipe.storage.places import VideoPath
from raypipe.transforms.sizes import largest_zoomed_side

Media = MediaFile | PackedMedia
_FAST_MIN_REDUCTION = 1.15  # Nearer to the output's size, the missing deblocking would show.
_LONG_SECONDS = 30


def seekable_span(spec: ClipSpec, row: Row) -> tuple[float, float] | None:
    """Return the row's span, if it can be read without knowing the rest of the file."""
    start, end = row.get("start"), row.get("end")
    counts = spec.count_frames or spec.span_unit == "frames" or spec.has_sampler("indices")
    if counts or spec.metadata or not has_span(row):
        return None
    span = float(start or 0), math.inf if end is None else float(end)
    return span if 0 <= span[0] < span[1] else None


def open_packed(spec: ClipSpec, row: Row, source: Source) -> PackedMedia | None:
    """Open a pack's clip, or return None for any other file. An error closes `source`."""
    with ExitStack() as stack:
        stack.callback(source.close)
        table = ClipTable.read(source)
        # Taken out of its pack, and so without its row's span, it is an ordinary short video.
        if table and table.source.span and not has_span(row) and not is_in_pack(row["path"]):
            table = None
        if table:
            check_pack(spec, row, table, source.name)
        stack.pop_all()
    return PackedMedia(source, table, audio=spec.audio is not None) if table else None


def is_in_pack(path: str) -> bool:
    """Whether a path is one that a pack's rows have, perhaps copied as plain text."""
    if isinstance(path, VideoPath):
        return isinstance(path.place, PackedMember)
    return PATH_IN_PACK.match(path) is not None


class FileCache:
    """Opens files. A long one that had to be read whole stays open while rows are spans of it."""

    def __init__(self, spec: ClipSpec) -> None:
        self._spec = spec
        self._lock = threading.Lock()
        self._idle: list[MediaFile] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return FileCache, (self._spec,)

    @contextmanager
    def open(self, row: Row, source: Source) -> Iterator[Media]:
        """Give the demuxed file for use within the block. This takes over `source`."""
        if packed := open_packed(self._spec, row, source):
            with closing(packed):
                yield packed
            return
        media = self._reuse(source) or self._demux(row, source)
        with ExitStack() as stack:
            stack.callback(media.close)
            yield media
            is_long = media.video is not None and media.video.duration_seconds > _LONG_SECONDS
            if has_span(row) and is_long and media.is_whole and media.identity:
                with self._lock:
                    if all(each.identity == media.identity for each in self._idle):
                        self._idle.append(media)
                        stack.pop_all()

    def _reuse(self, source: Source) -> MediaFile | None:
        with self._lock:
            if not self._idle or self._idle[-1].identity != source.identity:
                return None
            media = self._idle.pop()
        source.close()
        media.reset()
        return media

    def _demux(self, row: Row, source: Source) -> MediaFile:
        self.close()
        spec, views = self._spec, self._spec.all_views.values()
        largest_side = max(map(largest_zoomed_side, views), default=math.inf)
        fast_side = largest_side * _FAST_MIN_REDUCTION if spec.fast else math.inf
        options = DecoderOptions(
            motion_vectors=any(view.motion_vectors for view in views),
            deblock_below_side=fast_side,
            tone_map=spec.tone_map,
            bit_depth=spec.bit_depth,
        )
        return MediaFile(
            source,
            audio=spec.audio is not None,
            video_stream=spec.video_stream,
            audio_stream=spec.audio_stream,
            keep_truncated=spec.keep_truncated,
            options=options,
            span=seekable_span(spec, row),
        )

    def close(self) -> None:
        with self._lock:
            idle, self._idle = self._idle, []
        for media in idle:
            media.close()

    __del__ = close
