"""Opens a file once, and demuxes its video and audio in one pass."""

from contextlib import ExitStack
from typing import Self

import av
from av.container import InputContainer
from av.stream import Discard, Disposition, Stream
from av.video.stream import VideoStream

from raypipe.decode.demux.audio_track import AudioTrack
from raypipe.decode.demux.packets import demux
from raypipe.decode.demux.seeking import is_worth_seeking, read_span
from raypipe.decode.demux.source import Source, SourceLike
from raypipe.decode.demux.truncation import is_truncated
from raypipe.decode.demux.video_track import DecoderOptions, VideoTrack
from raypipe.errors import DecodeError, raise_if_out_of_memory

_TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")  # FFmpeg would draw the text as a video
_MPEG_STREAMS = ("mpegts", "mpeg")  # can be cut anywhere without a mark, and joined end to end


class MediaFile:
    """`video` and `audio` are None where the file has no such stream, or it was not asked for.

    With `span`, (start, end) in seconds, they may hold only that stretch and a margin.
    For `quickly`, see `Source.open_container`.
    """

    def __init__(
        self,
        source: Source | SourceLike,
        *,
        audio: bool,
        video_stream: int | None = None,
        keep_truncated: bool = False,
        options: DecoderOptions = DecoderOptions(),  # noqa: B008
        span: tuple[float, float] | None = None,
        quickly: bool = True,
    ) -> None:
        self.video: VideoTrack | None = None
        self.audio: AudioTrack | None = None
        self.is_whole = True
        self._for_audio = ExitStack()
        with ExitStack() as stack:
            self._source = source if isinstance(source, Source) else Source(source)
            stack.callback(self._source.close)
            self.name, self.identity = self._source.name, self._source.identity
            self.container = stack.enter_context(self._source.open_container(quickly, audio))
            if self.container.format.name in _TEXT_FORMATS:
                raise DecodeError("unreadable", self.name, "it is a text file")
            self.truncated = is_truncated(self._source, self.container)
            if span and not self.truncated and is_worth_seeking(self.container, span):
                pictures, sound = self._choose_streams(audio, video_stream)
                found = (
                    read_span(self._source, pictures, sound, options, span) if pictures else None
                )
                if found:
                    (self.video, self.audio), self.is_whole = found, False
                else:
                    self.container = stack.enter_context(self._source.open_container())
            if self.is_whole and (not self.truncated or keep_truncated):
                self._demux(*self._choose_streams(audio, video_stream), options)
            self.has_audio = bool(self.audio if audio else self.container.streams.audio)
            if self.truncated and not (keep_truncated and (self.video or self.audio)):
                cause = f"the file stops early, after {self._source.size_bytes:,} bytes"
                raise DecodeError("truncated", self.name, cause)
            for track in (self.video, self.audio):
                if track:
                    stack.callback(track.packets.close)
            self._resources = stack.pop_all()

    def _choose_streams(
        self, with_audio: bool, video_stream: int | None
    ) -> tuple[VideoStream | None, av.AudioStream | None]:
        container = self.container
        pictures = _choose_video(self.name, container, video_stream)
        sound = container.streams.best("audio") if with_audio else None
        if with_audio and sound is None and container.streams.audio:
            sound = container.streams.audio[0]  # FFmpeg's choice passes over what it cannot decode
        assert sound is None or isinstance(sound, av.AudioStream)
        for stream in container.streams:
            if stream is not pictures and stream is not sound:
                stream.discard = Discard.all
        return pictures, sound

    def _demux(
        self, pictures: VideoStream | None, sound: av.AudioStream | None, options: DecoderOptions
    ) -> None:
        container = self.container
        video = VideoTrack(self._source, pictures, options) if pictures else None
        audio = AudioTrack(self._source, sound) if sound else None
        streams: list[Stream] = [stream for stream in (pictures, sound) if stream]
        last_is_partial = False
        video_index = pictures.index if pictures else -1
        try:
            for packet in demux(container, streams):
                if video and packet.stream_index == video_index:
                    video.add(packet)
                    last_is_partial = packet.is_corrupt
                elif audio:
                    audio.packets.add(packet)
        except av.FFmpegError as error:
            raise_if_out_of_memory(error)
            if not self.truncated:
                cause = f"its container is damaged: {error.strerror}"
                raise DecodeError("unreadable", self.name, cause) from None

        self.truncated |= last_is_partial
        if video and video.packets and self.truncated:
            unmarked = container.format.name in _MPEG_STREAMS
            video.drop_incomplete_end(last_is_partial or unmarked)
        self.video = video if video and video.packets else None
        self.audio = audio if audio and audio.packets else None
        if self.video and self.audio and container.format.name in _MPEG_STREAMS:
            self.audio.restart_shifts_seconds = self.video.restart_shifts_seconds()

    def require_video(self) -> VideoTrack:
        if self.video is None and self.truncated:
            raise DecodeError("truncated", self.name, "the file stops before its first frame")
        if self.video is None:
            raise DecodeError("no-video", self.name, "it has no video")
        return self.video

    @property
    def origin_seconds(self) -> float:
        """The container's clock at time 0: the first frame shown, or else the first sample."""
        if self.video:
            return self.video.origin_seconds
        return self.audio.start_seconds if self.audio else 0.0

    def reset(self) -> None:
        """What is read from now on is as if the file had just been opened."""
        if self.audio:
            self._for_audio.close()
            self.audio.use_decoder_of(self._for_audio.enter_context(self._source.open_container()))

    def close(self) -> None:
        self._for_audio.close()
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def video_streams(container: InputContainer) -> list[VideoStream]:
    """The video streams, without cover art and thumbnails."""
    stills = Disposition.attached_pic | Disposition.timed_thumbnails
    return [stream for stream in container.streams.video if not stream.disposition & stills]


def _choose_video(name: str, container: InputContainer, number: int | None) -> VideoStream | None:
    streams = video_streams(container)
    if number is None:
        best = container.streams.best("video")
        return next((each for each in streams if each is best), streams[0] if streams else None)
    if number >= len(streams):
        cause = f"video stream {number} was asked for, and it has {len(streams)}"
        raise DecodeError("no-video", name, cause)
    return streams[number]
