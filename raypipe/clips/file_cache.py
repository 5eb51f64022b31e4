"""Demuxes files, and keeps those open that are costly to open again."""

import math
import os
import threading
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from raypipe.clips.row_files import RowFile
from raypipe.clips.stretches import Stretch, stretch_of
from raypipe.config import ClipSpec
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.demux.source import Source
from raypipe.decode.demux.video_track import DecoderOptions
from raypipe.transforms.sizes import largest_zoomed_side

_FAST_MIN_REDUCTION = 1.15  # Nearer to the output's size, the missing deblocking would show.
_LONG_SECONDS = 30
# Each kept file's decoder holds several frames, so large pictures leave room for fewer files.
_KEPT_PIXELS = 64 * 640 * 480
_KEPT_FILES = 64
_KEPT_STRETCH_BYTES = 4 << 20  # A kept file still holds its last row's packets.


class _Opening(NamedTuple):
    """All that makes one opening of a file differ from another, apart from the stretch."""

    identity: object
    stamp: str
    audio: bool
    video_stream: int | None
    audio_stream: int | None
    options: DecoderOptions


class _Idle(NamedTuple):
    opening: _Opening
    path: str
    media: MediaFile
    pixels: int


class FileCache:
    """Opens files, on any thread. Two kinds of long file stay open between rows.

    One that had to be read whole stays while the rows are spans of it. One in which only frames
    were sought stays until others need its room, as reading its table takes longer than a sample.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[_Idle] = []
        self._process_id = os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return FileCache, ()

    @contextmanager
    def open(self, file: RowFile, source: Source, row_paths: Container[str]) -> Iterator[MediaFile]:
        """Give the demuxed file for use within the block. This takes over `source`.

        `row_paths` names all the files of the same row.
        """
        opening = _opening_of(file.spec, source)
        with ExitStack() as stack:
            stack.callback(source.close)
            stretch = stretch_of(file)
            media = self._reuse(opening, stretch)
            if media is None:
                stack.pop_all()
        if media is None:
            self.close_whole_files(except_paths=row_paths)
            media = MediaFile(
                source,
                audio=opening.audio,
                video_stream=opening.video_stream,
                audio_stream=opening.audio_stream,
                keep_truncated=file.spec.keep_truncated,
                options=opening.options,
                span=stretch,
            )
        with ExitStack() as stack:
            stack.callback(media.close)
            yield media
            if media.identity and _is_worth_keeping(file, media):
                self._keep(opening, file.path, media)
                stack.pop_all()

    def can_seek_in(self, source: Source) -> bool:
        """Whether this is a file that is being kept open to seek in."""
        return any(e.media.can_move and e.opening.identity == source.identity for e in self._idle)

    def _reuse(self, opening: _Opening, stretch: Stretch | None) -> MediaFile | None:
        if self._process_id != os.getpid():  # A remote file's connection stays the parent's.
            self._process_id = os.getpid()
            self._lock = threading.Lock()
            self._idle = []
        with self._lock:
            idle = next((each for each in self._idle if each.opening == opening), None)
            if idle is None:
                return None
            self._idle.remove(idle)
        with ExitStack() as stack:
            stack.callback(idle.media.close)
            if idle.media.is_whole:
                idle.media.reset()
            elif stretch is None or not idle.media.move_to(stretch):
                return None
            stack.pop_all()
        return idle.media

    def _keep(self, opening: _Opening, path: str, media: MediaFile) -> None:
        pixels = 0
        if media.can_move:
            pixels = math.prod(media.require_video().stored_shape)
        closed = []
        with self._lock:
            self._idle.append(_Idle(opening, path, media, pixels))
            while len(self._idle) > _KEPT_FILES or sum(e.pixels for e in self._idle) > _KEPT_PIXELS:
                closed.append(self._idle.pop(0))
        for each in closed:
            each.media.close()

    def close_whole_files(self, except_paths: Container[str] = ()) -> None:
        """Close the files that were read whole, each of which may hold many megabytes."""
        with self._lock:
            closed = [e for e in self._idle if e.media.is_whole and e.path not in except_paths]
            self._idle = [each for each in self._idle if each not in closed]
        for each in closed:
            each.media.close()

    def __del__(self) -> None:
        for each in self._idle:
            each.media.close()


def _opening_of(spec: ClipSpec, source: Source) -> _Opening:
    views = spec.all_views.values()
    largest_side = max(map(largest_zoomed_side, views), default=math.inf)
    fast_side = largest_side * _FAST_MIN_REDUCTION if spec.fast else math.inf
    options = DecoderOptions(
        motion_vectors=any(view.motion_vectors for view in views),
        deblock_below_side=fast_side,
        tone_map=spec.tone_map,
        bit_depth=spec.bit_depth,
    )
    has_audio = spec.audio is not None
    streams = (spec.video_stream, spec.audio_stream)
    return _Opening(source.identity, source.stamp, has_audio, *streams, options)


def _is_worth_keeping(file: RowFile, media: MediaFile) -> bool:
    if not media.is_whole:
        return media.can_move and sum(media.require_video().packets.sizes) <= _KEPT_STRETCH_BYTES
    is_part = any(file.row.get(edge) is not None for edge in ("start", "end"))
    is_part = is_part or file.spec.takes_only_times
    seconds = media.video_seconds or media.audio_seconds()
    return is_part and seconds > _LONG_SECONDS
