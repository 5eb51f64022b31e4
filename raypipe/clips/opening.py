"""Opens a row's files as its spec needs them."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple, Self

from raypipe.clips.file_cache import FileCache
from raypipe.clips.pack_limits import check_pack
from raypipe.clips.row_files import RowFile, files_of
from raypipe.clips.spans import IndexedFile, has_span, span_seconds, timeline_for
from raypipe.clips.stretches import heard_seconds, listed_stretch
from raypipe.config import ClipSpec
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.demux.seeking import is_worth_seeking
from raypipe.decode.demux.source import Source
from raypipe.decode.packed.media import PackedMedia
from raypipe.decode.packed.table import ClipTable
from raypipe.errors import DecodeError
from raypipe.manifest.table import AUDIO_PATH
from raypipe.sample import Row
from raypipe.storage.archives.members import PackedMember
from raypipe.storage.health import StoreHealth
from raypipe.storage.lookup import PATH_IN_PACK
from raypipe.storage.places import VideoPath

Media = MediaFile | PackedMedia
# A little more sound is read than the features take, which shows whether they cut it short.
_HEARD_MARGIN = 1.2


class RowSources(NamedTuple):
    """A row's files and their bytes. Whoever holds this has to close it, or pass it on."""

    files: list[RowFile]
    sources: list[Source]
    store_health: StoreHealth

    @classmethod
    def open(cls, spec: ClipSpec, row: Row, store_health: StoreHealth) -> Self:
        opened = cls(files_of(spec, row), [], store_health)
        with ExitStack() as stack:
            stack.callback(opened.close)
            for file in opened.files:
                opened.sources.append(Source(file.path, store_health=store_health))
            stack.pop_all()
        return opened

    def close(self) -> None:
        for source in self.sources:
            source.close()


class OpenFile(NamedTuple):
    file: RowFile
    media: Media

    def indexed(self) -> IndexedFile:
        return IndexedFile(self.file, self.media.require_video().index, self.media.audio_seconds())


class OpenRow(NamedTuple):
    videos: list[OpenFile]
    """The files that the views show, beginning with the first view's."""
    sound: OpenFile | None
    """Where the audio comes from, if the spec has any. It is often one of the videos."""

    @property
    def files(self) -> list[OpenFile]:
        if self.sound is None or any(each is self.sound for each in self.videos):
            return self.videos
        return [*self.videos, self.sound]

    @property
    def has_separate_sound(self) -> bool:
        """Whether there are frames, and the sound comes from a file that gives none of them."""
        if self.sound is None or not self.videos:
            return False
        return all(each.file.columns != self.sound.file.columns for each in self.videos)

    def indexed_by_view(self) -> dict[str, IndexedFile]:
        by_view: dict[str, IndexedFile] = {}
        for video in self.videos:
            by_view |= dict.fromkeys(video.file.spec.all_views, video.indexed())
        return by_view


@contextmanager
def open_row(row: RowSources, cache: FileCache) -> Iterator[OpenRow]:
    """Give the row's demuxed files for use within the block. This takes over `row`."""
    paths = [file.path for file in row.files]
    videos: list[OpenFile] = []
    sound = None
    with ExitStack() as stack:
        unopened = list(row.sources)
        stack.callback(row._replace(sources=unopened).close)

        def open_media(file: RowFile, source: Source) -> OpenFile:
            return OpenFile(file, stack.enter_context(cache.open(file, source, paths)))

        for file in row.files:
            if videos:
                file = _with_span_of(videos[0], file)
            packed = open_packed(file, unopened[0])
            reads_apart = not packed and _has_sound_far_from_frames(file, unopened[0], cache)
            source = unopened.pop(0)
            if packed:
                opened = heard = OpenFile(file, stack.enter_context(closing(packed)))
            elif reads_apart:
                frames_file, sound_file = _frames_and_sound(file)
                opened = open_media(frames_file, source)
                heard = OpenFile(file, opened.media)
                if opened.media.has_audio:
                    heard = open_media(sound_file, Source(file.path, store_health=row.store_health))
            else:
                opened = heard = open_media(file, source)
            if file.spec.all_views:
                videos.append(opened)
            if file.spec.audio is not None:
                sound = heard
        if sound and AUDIO_PATH in sound.file.columns and not sound.media.has_audio:
            raise DecodeError("unreadable", sound.media.name, "it is an audio_path with no sound")
        yield OpenRow(videos, sound)


def _with_span_of(first: OpenFile, file: RowFile) -> RowFile:
    """A span in frames, or from the end, is the first view's. The others get it in seconds."""
    row = first.file.row
    counts_from_end = any(float(row.get(edge) or 0) < 0 for edge in ("start", "end"))
    is_in_frames = first.file.spec.span_unit == "frames"
    if not (counts_from_end or is_in_frames):
        return file
    spec = file.spec.model_copy(update={"span_unit": "seconds"})
    if not has_span(row):
        return file._replace(spec=spec)
    indexed = first.indexed()
    span = span_seconds(first.file, timeline_for(indexed)).shifted(-first.file.offset_seconds)
    return file._replace(spec=spec, row=file.row | span._asdict())


def _has_sound_far_from_frames(file: RowFile, source: Source, cache: FileCache) -> bool:
    """Whether to seek twice: to the listed times, and to the span's start, where audio begins."""
    if file.spec.audio is None or (stretch := listed_stretch(file)) is None:
        return False
    if cache.can_seek_in(source):
        return True
    with source.open_container() as container:
        return is_worth_seeking(container, stretch)


def _frames_and_sound(file: RowFile) -> tuple[RowFile, RowFile]:
    frames_spec = file.spec.model_copy(update={"audio": None, "audio_stream": None})
    sound_spec = file.spec.model_copy(update={"frames": 0, "views": None})
    max_seconds = _HEARD_MARGIN * heard_seconds(file.spec)
    return file._replace(spec=frames_spec), file._replace(spec=sound_spec, max_seconds=max_seconds)


def open_packed(file: RowFile, source: Source) -> PackedMedia | None:
    """Open a pack's clip, or return None for any other file. An error closes `source`."""
    with ExitStack() as stack:
        stack.callback(source.close)
        table = ClipTable.read(source)
        # Taken out of its pack, and so without its row's span, it is an ordinary short video.
        is_part = table and (table.source.span or table.holds_listed_frames)
        names_a_part = has_span(file.row) or file.offset_seconds
        if is_part and not names_a_part and not is_in_pack(file.path):
            table = None
        if table:
            check_pack(file, table, source.name)
        stack.pop_all()
    return PackedMedia(source, table, audio=file.spec.audio is not None) if table else None


def is_in_pack(path: str) -> bool:
    """Whether a path is one that a pack's rows have, perhaps copied as plain text."""
    if isinstance(path, VideoPath):
        return isinstance(path.place, PackedMember)
    return PATH_IN_PACK.match(path) is not None
