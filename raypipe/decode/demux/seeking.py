"""Indexes one stretch of a long MP4 or Matroska file, and reads nothing else but its first packets.

Wherever the result might differ from indexing the whole file, it gives up.
"""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice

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


@_none_if_ffmpeg_fails()
def read_span(
    source: Source,
    video_stream: VideoStream | None,
    audio_stream: av.AudioStream | None,
    options: DecoderOptions,
    span: tuple[float, float],
) -> tuple[VideoTrack, AudioTrack | None] | None:
    """Return tracks that cover (start, end) on the whole file's clock.

    If the result is None, the file has to be opened again and read whole. That is so wherever the
    clock breaks within sight, so spans and whole files never mend it differently.
    """
    if video_stream is None:
        return None
    container = video_stream.container
    assert isinstance(container, InputContainer)
    is_mp4 = _format_of(container) == "mov"
    streams: list[Stream] = [stream for stream in (video_stream, audio_stream) if stream]
    head = video = VideoTrack(source, video_stream, options)
    audio = AudioTrack(source, audio_stream) if audio_stream else None
    packets = demux(container, streams)
    for packet in packets:
        _add(packet, video, audio)
        if head.unhidden_count >= _REORDER_PACKETS:
            break
    if head.unhidden_count < _REORDER_PACKETS or not head.timestamps_are_trusted:
        return None
    start, end = (head.index.origin_seconds + edge for edge in span)

    if span[0] < _MIN_SAVED_SECONDS / 3:
        del head.index, head.timestamps_are_trusted  # they are about to grow
    elif is_mp4 and is_fragmented_mp4(source):  # its table lists only the fragments seen so far
        return None
    else:
        container.seek(math.floor((start - _MARGIN_SECONDS) / head.tick), stream=video_stream)
        packets = demux(container, streams)
        video = VideoTrack(source, video_stream, options, head)
        audio = AudioTrack(source, audio_stream) if audio_stream else None
    reached_end = _read_past(end + _MARGIN_SECONDS, packets, video, audio)

    if not video.packets or not video.timestamps_are_trusted or video.format_changes:
        return None
    if audio is not None and (not audio.packets or len(find_parts(audio.packets)) > 1):
        return None
    if video is head:
        return video, audio
    if video.index.timeline.timestamps[0] > span[0]:
        return None
    if audio and audio.first_packet_seconds > start - _AUDIO_LEAD_SECONDS:
        return None
    before = (
        _count(video_stream, head, video)
        if is_mp4
        else _infer(video_stream, head, video, reached_end)
    )
    if before is None:
        return None
    video.index = replace(video.index, frames_before=before, is_counted=is_mp4)
    return video, audio


def _add(packet: Packet, video: VideoTrack, audio: AudioTrack | None) -> bool:
    """Give a packet to its track, and return whether that is the video."""
    is_video = packet.stream_index == video.packets.stream_index
    if is_video:
        video.add(packet)
    elif audio:
        audio.packets.add(packet)
    return is_video


def _read_past(
    seconds: float, packets: Iterator[Packet], video: VideoTrack, audio: AudioTrack | None
) -> bool:
    """Add packets until both tracks are safely past a time. True if the file ended first."""
    last_ticks = seconds / float(video.tick)
    frames_past, audio_is_past = 0, audio is None
    for packet in packets:
        if _add(packet, video, audio):
            frames_past = frames_past + 1 if (packet.pts or 0) > last_ticks else 0
        elif frames_past and not audio_is_past:
            audio_is_past = (packet.pts or 0) * packet.time_base > seconds
        if audio_is_past and frames_past >= _REORDER_PACKETS:
            return False
    return True


def _count(stream: VideoStream, head: VideoTrack, part: VideoTrack) -> int | None:
    """Count the frames shown before a part of an MP4 file, from its table of samples."""
    table, index = stream.index_entries, part.index
    if table[len(head.packets) - 1].pos != head.packets.offsets[-1]:
        return None
    near = table.search_timestamp(part.packets.dts[0] or 0, any_frame=True)
    nearby = range(max(0, near - _REORDER_PACKETS), min(len(table), near + _REORDER_PACKETS))
    first = next((at for at in nearby if table[at].pos == part.packets.offsets[0]), None)
    if first is None or index.entries[0]:
        return None
    if first < len(head.packets):  # the seek came back to a key frame among the first packets
        return int(np.searchsorted(head.index.timeline.timestamps, index.timeline.timestamps[0]))
    if any(each.is_discard or not each.size for each in islice(table, len(head.packets), first)):
        return None
    # The part's leading frames cannot be decoded from it, but the whole file shows them.
    leading = part.unhidden_count - len(index.positions)
    return len(head.index.positions) + first - len(head.packets) + leading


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
