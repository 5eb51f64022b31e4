"""A packed clip, which the loader's steps take in place of a `MediaFile`."""

from raypipe.decode.demux.source import Source
from raypipe.decode.packed.table import ClipTable
from raypipe.decode.packed.tracks import PackedAudio, PackedVideo
from raypipe.errors import DecodeError


class PackedMedia:
    """Stands for the source: its frame numbers, times and facts are those of the original file.

    Args:
        source: The packed file. It is closed with this object.
        table: Its table.
        audio: Whether the audio is wanted.
    """

    def __init__(self, source: Source, table: ClipTable, *, audio: bool) -> None:
        self._source, self.table = source, table
        self.name, self.size_bytes = source.name, source.size_bytes
        self.has_audio, self.truncated = table.source.has_audio, table.source.truncated
        self.origin_seconds = table.source.origin_seconds
        self.video_seconds = table.source.video_seconds
        self.estimated_seconds = table.source.estimated_seconds
        self.video = PackedVideo(source, table, table.video) if table.video else None
        self.audio = PackedAudio(source, table, table.audio) if table.audio and audio else None

    def require_video(self) -> PackedVideo:
        if self.video is None:
            raise DecodeError("no-video", self.name, "it was packed with clip.frames: 0")
        return self.video

    def audio_seconds(self) -> float:
        return self.table.source.audio_seconds

    def close(self) -> None:
        self._source.close()
