"""Opens a file once, and demuxes its video and audio in one pass."""

from contextlib import ExitStack
from typing import NamedTuple, Self

import av
from av.stream import Discard, Stream

from raypipe.decode.demux import clock, streams
from raypipe.decode.demux.audio_track import AudioTrack
from raypipe.decode.demux.joins import check_is_one_file
from raypipe.decode.demux.packets import MPEG_STREAMS, PacketStore, demux
from raypipe.decode.demux.seeking import SpanReader, Tracks, is_worth_seeking, stated_seconds
from raypipe.decode.demux.source import Source, SourceLike
from raypipe.decode.demux.tags import without_inner_tags
from raypipe.decode.demux.truncation import is_truncated
from raypipe.decode.demux.video_track import DecoderOptions, VideoTrack
from raypipe.errors import DecodeError, raise_if_out_of_memory

_TEXT_FORMATS = ("tty", "bin", "xbin", "adf", "idf")  # FFmpeg would draw the text as a video.


class _Wanted(NamedTuple):
    audio: bool
    video_stream: int | None
    audio_stream: int | None


class MediaFile:
    """A demuxed file. `video` and `audio` are None where it has no such track, or none was wanted.

    Args:
        source: The file. It is closed with this object.
        audio: Whether the audio is wanted.
        video_stream: Which video stream to read, from 0.
        audio_stream: Which audio stream to read, from 0.
        keep_truncated: Whether to read what there is of a file that stops early.
        options: How libavcodec is to decode the video.
        span: (start, end) in seconds. The tracks may then hold only that stretch and a margin.
        quickly: See `Source.open_container`.
    """

    def __init__(
        self,
        source: Source | SourceLike,
        *,
        audio: bool,
        video_stream: int | None = None,
        audio_stream: int | None = None,
        keep_truncated: bool = False,
        options: DecoderOptions = DecoderOptions(),  # noqa: B008
        span: tuple[float, float] | None = None,
        quickly: bool = True,
    ) -> None:
        self.video: VideoTrack | None = None
        self.audio: AudioTrack | None = None
        self.is_whole = True
        self._wanted = _Wanted(audio, video_stream, audio_stream)
        self._mpeg_audio_end_seconds: float | None = None
        self._for_audio = ExitStack()
        self._spans: SpanReader | None = None
        with ExitStack() as stack:
            self._source = source if isinstance(source, Source) else Source(source)
            stack.callback(self._source.close)
            self.name, self.identity = self._source.name, self._source.identity
            self.size_bytes = self._source.size_bytes
            self.container = stack.enter_context(self._source.open_container(quickly, audio))
            if self.container.format.name in _TEXT_FORMATS:
                raise DecodeError("unreadable", self.name, "it is a text file")
            if self.container.format.name == "mp3" and (data := without_inner_tags(self._source)):
                self._source = Source(data, self.name)
                self.container = stack.enter_context(self._source.open_container())
            check_is_one_file(self._source, self.container)
            self.truncated = is_truncated(self._source, self.container)
            if span and not self.truncated and is_worth_seeking(self.container, span):
                if tracks := self._read_span(options, span):
                    (self.video, self.audio), self.is_whole = tracks, False
                else:
                    self.container = stack.enter_context(self._source.open_container())
            if self.is_whole and (not self.truncated or keep_truncated):
                self._read_whole(options)
            self.has_audio = bool(self.audio if audio else self.container.streams.audio)
            if self.truncated and not (keep_truncated and (self.video or self.audio)):
                cause = f"the file stops early, after {self._source.size_bytes:,} bytes"
                raise DecodeError("truncated", self.name, cause)
            for track in (self.video, self.audio):
                if track:
                    stack.callback(track.packets.close)
            self._resources = stack.pop_all()

    def _choose_streams(self) -> tuple[av.VideoStream | None, av.AudioStream | None]:
        container, wanted = self.container, self._wanted
        video = streams.choose_video(self.name, container, wanted.video_stream)
        audio = None
        if wanted.audio:
            audio = streams.choose_audio(self.name, container, wanted.audio_stream)
        for stream in container.streams:
            if stream is not video and stream is not audio:
                stream.discard = Discard.all
        return video, audio

    def _read_span(self, options: DecoderOptions, span: tuple[float, float]) -> Tracks | None:
        video_stream, audio_stream = self._choose_streams()
        if video_stream is None:
            return None
        spans = SpanReader(self._source, video_stream, audio_stream, options)
        tracks = spans.read_first(span)
        if tracks:
            self._spans = spans
        return tracks

    @property
    def can_move(self) -> bool:
        """Whether it holds a stretch, and `move_to` may read another without opening it again."""
        return self._spans is not None and self._spans.can_read_again

    def move_to(self, span: tuple[float, float]) -> bool:
        """Hold another stretch instead. If this returns False, the file has to be opened anew."""
        assert self._spans
        self.require_video().packets.close()
        tracks = self._spans.read_again(span) if is_worth_seeking(self.container, span) else None
        if tracks:
            self.video = tracks[0]
        return tracks is not None

    def _read_whole(self, options: DecoderOptions) -> None:
        container, is_mpeg = self.container, self.container.format.name in MPEG_STREAMS
        video_stream, audio_stream = self._choose_streams()
        video = VideoTrack(self._source, video_stream, options) if video_stream else None
        audio = AudioTrack(self._source, audio_stream) if audio_stream else None
        audio_packets = {audio.packets.stream_index: audio.packets} if audio else {}
        # An MPEG stream's clock depends on its audio's timestamps, whether or not that is wanted.
        for stream in container.streams.audio if is_mpeg else ():
            stream.discard = Discard.default
            audio_packets.setdefault(stream.index, PacketStore(self._source, stream, hold=False))

        last_is_partial = self._demux(video, audio_packets)
        self.truncated |= last_is_partial
        if video and video.packets and self.truncated:
            video.drop_incomplete_end(last_is_partial or is_mpeg)
        self.video = video if video and video.packets else None
        self.audio = audio if audio and audio.packets else None
        if container.format.name == "mpegts":
            if self.video and self._wanted.video_stream is None:
                streams.check_stream_id_is_constant(self._source, self.video.packets, "video")
            if self.audio and self._wanted.audio_stream is None:
                streams.check_stream_id_is_constant(self._source, self.audio.packets, "audio")
        self._set_clock(is_mpeg, [each for each in audio_packets.values() if each])

    def _demux(self, video: VideoTrack | None, audio_packets: dict[int, PacketStore]) -> bool:
        """Give every packet to its track. Return whether the video's last one is incomplete."""
        indices = [*audio_packets, *([video.packets.stream_index] if video else [])]
        wanted: list[Stream] = [self.container.streams[index] for index in indices]
        last_is_partial = False
        try:
            for packet in demux(self.container, wanted):
                if (packets := audio_packets.get(packet.stream_index)) is not None:
                    packets.add(packet)
                elif video:
                    video.add(packet)
                    last_is_partial = packet.is_corrupt
        except av.FFmpegError as error:
            raise_if_out_of_memory(error)
            if not self.truncated:
                cause = f"its container is damaged: {error.strerror}"
                raise DecodeError("unreadable", self.name, cause) from None
        return last_is_partial

    def _set_clock(self, is_mpeg: bool, audio_packets: list[PacketStore]) -> None:
        """Find where the container's clock breaks, and mend it alike for both tracks."""
        parts = self.video.mend_clock(is_mpeg, audio_packets) if self.video else clock.WHOLE_FILE
        if self.audio:
            # If the video's clock runs on, the audio's may still restart by itself.
            if len(parts) == 1:
                parts = clock.find_parts(self.audio.packets, is_mpeg=is_mpeg and not self.video)
            self.audio.parts = parts
        elif audio_packets:
            self._mpeg_audio_end_seconds = clock.place(parts, audio_packets[0])[0][-1]

    def require_video(self) -> VideoTrack:
        if self.video is None and self.truncated:
            raise DecodeError("truncated", self.name, "the file stops before its first frame")
        if self.video is None:
            raise DecodeError("no-video", self.name, "it has no video")
        return self.video

    @property
    def origin_seconds(self) -> float:
        """The tracks' clock at time 0: the first frame shown, or else the first sample."""
        if self.video:
            return self.video.origin_seconds
        return self.audio.start_seconds if self.audio else 0.0

    @property
    def video_seconds(self) -> float:
        return self.video.duration_seconds if self.video else 0.0

    @property
    def estimated_seconds(self) -> float | None:
        """The whole file's length, if only a stretch of it was read."""
        if self.is_whole:
            return None
        return stated_seconds(self.container) or max(self.video_seconds, self.audio_seconds())

    def audio_seconds(self) -> float:
        """Return the time at which the audio ends, or 0. If it was not read, the header says."""
        if self.audio:
            return self.audio.end_seconds - self.origin_seconds
        if not self.has_audio or self.truncated:
            return 0.0
        end = self._mpeg_audio_end_seconds or stated_seconds(self.container) or 0
        stream = self.container.streams.audio[0]
        if not self._mpeg_audio_end_seconds and stream.duration and stream.time_base:
            end = float(((stream.start_time or 0) + stream.duration) * stream.time_base)
        return end - self.origin_seconds

    def reset(self) -> None:
        """Make what is read from now on the same as if the file had just been opened."""
        if self.audio:
            self._for_audio.close()
            self.audio.use_decoder_of(self._for_audio.enter_context(self._source.open_container()))

    def close(self) -> None:
        self._for_audio.close()
        if self.video:
            self.video.packets.close()  # `move_to` may have replaced the first.
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
