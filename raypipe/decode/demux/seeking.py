"""Indexes one stretch of a long MP4 or Matroska file, and reads nothing else but its first packets.

Wherever the result might differ from indexing the whole file, it gives up.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import av
import numpy as np
from av.container import InputContainer
from av.stream import Stream
from av.video.stream import VideoStream

from raypipe.decode.demux.audio_track import AudioTrack
from raypipe.decode.demux.clock import find_parts
from raypipe.decode.demux.packets import Packet, demux
from raypipe.decode.demux.source import Source
from raypipe.decode.demux.truncation import is_fragmented_mp4
from raypipe.decode.demux.video_track import DecoderOptions, VideoTrack
from raypipe.errors import raise_if_out_of_memory

_MIN_SAVED_SECONDS = 30
_MARGIN_SECONDS = 1.5
_AUDIO_LEAD_SECONDS = 0.6  # what `AudioTrack.read` decodes before a span
_REORDER_PACKETS = 32  # twice what any codec may hold back
_CODECS_IN_ORDER = ("av1", "vp8", "vp9")  # Each of their packets shows the next frame.
_FOLLOWING_FRAMES = 2  # A time's nearest frame may follow it, and flow looks one further.
_MAX_KEPT_HEAD_PACKETS = 512

Tracks = tuple[VideoTrack, AudioTrack | None]


def _format_of(container: InputContainer) -> str:
    return container.format.name.split(",")[0]


def stated_seconds(container: InputContainer) -> float | None:
    """Return the header's duration, which never decides a frame's number or time."""
    return container.duration / av.time_base if container.duration else None


def has_table(container: InputContainer) -> bool:
    """Whether it is of a format that lists its key frames and states its duration."""
    return _format_of(container) in ("mov", "matroska")


def is_worth_seeking(container: InputContainer, span: tuple[float, float]) -> bool:
    seconds = stated_seconds(container) or 0
    saved_seconds = seconds - max(0, min(span[1], seconds) - span[0])
    return has_table(container) and saved_seconds > _MIN_SAVED_SECONDS


@contextmanager
def _none_if_ffmpeg_fails() -> Iterator[None]:
    try:
        yield
    except av.FFmpegError as error:
        raise_if_out_of_memory(error)


class SpanReader:
    """Reads stretches of one open file. Its first packets tell the clock of all of them."""

    def __init__(
        self,
        source: Source,
        video_stream: VideoStream,
        audio_stream: av.AudioStream | None,
        options: DecoderOptions,
    ) -> None:
        self._source = source
        self._video_stream = video_stream
        self._audio_stream = audio_stream
        self._streams: list[Stream] = [each for each in (video_stream, audio_stream) if each]
        assert isinstance(video_stream.container, InputContainer)
        self._container = video_stream.container
        self._is_mp4 = _format_of(self._container) == "mov"
        # Its table lists only the fragments seen so far.
        self._is_fragmented = self._is_mp4 and is_fragmented_mp4(source)
        self._head = self._latest = VideoTrack(source, video_stream, options)
        self._checked_entries = 0
        """So many of an MP4's table entries are the head's, or are known to show a frame each."""

        self._lead_seconds = self._trail_seconds = _MARGIN_SECONDS
        self._frames_past = _REORDER_PACKETS
        if self._is_mp4 and audio_stream is None:
            self._trail_seconds = 0
            if self._head.codec in _CODECS_IN_ORDER:
                self._lead_seconds = 0
                self._frames_past = _FOLLOWING_FRAMES

    @property
    def can_read_again(self) -> bool:
        """Audio is left out, as its decoder keeps some state through a flush."""
        is_small = len(self._head.packets) <= _MAX_KEPT_HEAD_PACKETS
        return self._is_mp4 and not self._is_fragmented and not self._audio_stream and is_small

    @_none_if_ffmpeg_fails()
    def read_first(self, span: tuple[float, float]) -> Tracks | None:
        """Return tracks that cover (start, end) on the whole file's clock.

        If the result is None, the file has to be opened again and read whole. That is so wherever
        the clock breaks within sight, so spans and whole files never mend it differently.
        """
        head = self._head
        audio = self._new_audio_track()
        packets = demux(self._container, self._streams)
        for packet in packets:
            _add(packet, head, audio)
            if head.unhidden_count >= _REORDER_PACKETS:
                break
        if head.unhidden_count < _REORDER_PACKETS or not head.timestamps_are_trusted:
            return None
        if span[0] >= _MIN_SAVED_SECONDS / 3:
            return None if self._is_fragmented else self.read_again(span)

        end = head.index.origin_seconds + span[1]
        del head.index, head.timestamps_are_trusted  # they are about to grow
        self._read_past(end, packets, head, audio)
        return (head, audio) if _are_regular(head, audio) else None

    @_none_if_ffmpeg_fails()
    def read_again(self, span: tuple[float, float]) -> Tracks | None:
        """Do as `read_first` does, by seeking. The tracks that it gave are of no further use."""
        head, stream = self._head, self._video_stream
        start, end = (head.index.origin_seconds + edge for edge in span)
        self._container.seek(math.floor((start - self._lead_seconds) / head.tick), stream=stream)
        video = self._latest = self._latest.later_stretch(head)
        audio = self._new_audio_track()
        reached_end = self._read_past(end, demux(self._container, self._streams), video, audio)

        if not _are_regular(video, audio):
            return None
        timeline = video.index.timeline
        if timeline.timestamps[0] > span[0] + timeline.slack_seconds:
            return None
        if audio and audio.first_packet_seconds > start - _AUDIO_LEAD_SECONDS:
            return None
        before = self._count(video) if self._is_mp4 else _infer(stream, head, video, reached_end)
        if before is None:
            return None
        # So few frames may not show that their times are rounded.
        if self._frames_past < _REORDER_PACKETS:
            slack_seconds = max(timeline.slack_seconds, head.index.timeline.slack_seconds)
            timeline = replace(timeline, slack_seconds=slack_seconds)
        video.index = replace(
            video.index, timeline=timeline, frames_before=before, is_counted=self._is_mp4
        )
        return video, audio

    def _new_audio_track(self) -> AudioTrack | None:
        return AudioTrack(self._source, self._audio_stream) if self._audio_stream else None

    def _read_past(
        self, end: float, packets: Iterator[Packet], video: VideoTrack, audio: AudioTrack | None
    ) -> bool:
        """Add packets until both tracks are safely past a time. True if the file ended first."""
        seconds = end + self._trail_seconds
        last_ticks = seconds / float(video.tick)
        frames_past, audio_is_past = 0, audio is None
        for packet in packets:
            if _add(packet, video, audio):
                frames_past = frames_past + 1 if (packet.pts or 0) > last_ticks else 0
            elif frames_past and not audio_is_past:
                audio_is_past = (packet.pts or 0) * packet.time_base > seconds
            if audio_is_past and frames_past >= self._frames_past:
                return False
        return True

    def _count(self, part: VideoTrack) -> int | None:
        """Count the frames shown before a part of an MP4 file, from its table of samples."""
        head, table, index = self._head, self._video_stream.index_entries, part.index
        if table[len(head.packets) - 1].pos != head.packets.offsets[-1]:
            return None
        near = table.search_timestamp(part.packets.dts[0] or 0, any_frame=True)
        nearby = range(max(0, near - _REORDER_PACKETS), min(len(table), near + _REORDER_PACKETS))
        first = next((at for at in nearby if table[at].pos == part.packets.offsets[0]), None)
        if first is None or index.entries[0]:
            return None
        if first <= head.index.entries[0]:
            return 0
        unchecked = range(max(self._checked_entries, len(head.packets)), first)
        if any(each.is_discard or not each.size for each in map(table.__getitem__, unchecked)):
            return None
        self._checked_entries = max(self._checked_entries, first)
        # The part's leading frames cannot be decoded from it, but the whole file shows them.
        leading = part.unhidden_count - len(index.positions)
        in_head = int(np.count_nonzero(head.index.positions < first))
        return in_head + max(0, first - len(head.packets)) + leading


def _are_regular(video: VideoTrack, audio: AudioTrack | None) -> bool:
    if not video.packets or not video.timestamps_are_trusted or video.format_changes:
        return False
    return audio is None or (bool(audio.packets) and len(find_parts(audio.packets)) == 1)


def _add(packet: Packet, video: VideoTrack, audio: AudioTrack | None) -> bool:
    """Give a packet to its track, and return whether that is the video."""
    is_video = packet.stream_index == video.packets.stream_index
    if is_video:
        video.add(packet)
    elif audio:
        audio.packets.add(packet)
    return is_video


def _infer(stream: VideoStream, head: VideoTrack, part: VideoTrack, is_last: bool) -> int | None:
    """Infer that count for Matroska, which has no table, if all in sight keeps to one rate."""
    if not stream.average_rate:
        return None
    fps, tick = float(stream.average_rate), float(head.tick)
    key_seconds = np.array([each.timestamp for each in stream.index_entries]) * tick
    key_seconds = key_seconds[key_seconds >= head.index.origin_seconds] - head.index.origin_seconds
    # The last frames of a stretch lack some that are shown between them.
    first = head.index.timeline.timestamps[: _REORDER_PACKETS // 2]
    ours = part.index.timeline.timestamps[: None if is_last else -_REORDER_PACKETS // 2]
    for seconds in (first, ours, key_seconds):
        numbers = np.round(seconds * fps)
        if (np.abs(seconds - numbers / fps) > min(1.01 * tick, 0.1 / fps)).any():
            return None
        if seconds is not key_seconds and (np.diff(numbers) != 1).any():
            return None
    # Encoders cap a GOP by its frames, so one longer than the usual full one has lost some.
    lengths = Counter(np.diff(np.round(key_seconds * fps)).tolist())
    for usual, count in lengths.most_common(1):
        if count > lengths.total() / 2 and max(lengths) > usual:
            return None
    return round(float(ours[0]) * fps)
