"""What a file really holds, from its packets and not from its header."""

from typing import Any

import av
from av.stream import Stream

from raypipe.decode.demux.media import MediaFile
from raypipe.decode.demux.source import SourceLike
from raypipe.decode.demux.streams import video_streams
from raypipe.errors import printable


def probe(source: SourceLike) -> dict[str, Any]:
    """Facts about a file, as JSON values. Raises `DecodeError`, but not for truncation."""
    with MediaFile(source, audio=True, keep_truncated=True, quickly=False) as media:
        facts: dict[str, Any] = {"path": media.name, "container": media.container.format.name}
        facts["truncated"] = media.truncated
        if media.video:
            timeline = media.video.index.timeline
            facts |= {
                "frames": len(timeline),
                "duration_seconds": round(timeline.duration, 6),
                "fps": round(len(timeline) / timeline.duration, 3),
                "variable_rate": timeline.is_variable_rate,
                "transfer": media.video.transfer_name,
                "bit_depth": media.video.bit_depth,
                "interlaced": media.video.interlaced,
                **media.video.native_shape._asdict(),
            }
        if media.audio:
            edges = (media.audio.start_seconds, media.audio.end_seconds)
            facts["audio_seconds"] = [round(edge - media.origin_seconds, 6) for edge in edges]
        videos = video_streams(media.container)
        facts["streams"] = [_stream_facts(each, videos, media) for each in media.container.streams]
        return facts


def _stream_facts(stream: Stream, videos: list[av.VideoStream], media: MediaFile) -> dict[str, Any]:
    context = stream.codec_context
    facts: dict[str, Any] = {"index": stream.index, "type": stream.type}
    facts["codec"] = context.codec.canonical_name if context else "unknown"
    if isinstance(stream, av.VideoStream) and stream not in videos:
        facts["type"] = "cover"
    elif isinstance(stream, av.VideoStream) and context:
        facts["video_stream"] = videos.index(stream)
        facts |= {"width": stream.width, "height": stream.height, "pixel_format": stream.pix_fmt}
        facts["header_frames"] = stream.frames or None
    elif isinstance(stream, av.AudioStream) and context:
        facts |= {"sample_rate_hz": stream.rate, "layout": stream.layout.name}
    if isinstance(stream, av.AudioStream):
        facts["audio_stream"] = media.container.streams.audio.index(stream)
        facts["language"] = None if stream.language == "und" else stream.language
    used = (track.packets.stream_index for track in (media.video, media.audio) if track)
    return facts | {"used": stream.index in used}


def describe(facts: dict[str, Any]) -> str:
    lines = [facts["path"] + (" (truncated)" if facts["truncated"] else "")]
    if "frames" in facts:
        rate = "variable, mean" if facts["variable_rate"] else "constant"
        lines.append(
            f"  {facts['frames']} frames, {facts['duration_seconds']:.3f} s, "
            f"{rate} {facts['fps']:g} fps, shown at {facts['width']}x{facts['height']}"
        )
        scan = "interlaced" if facts["interlaced"] else "progressive"
        lines.append(f"  {facts['bit_depth']} bits, {scan}, transfer function {facts['transfer']}")
    else:
        lines.append("  no video")
    if "audio_seconds" in facts:
        lines.append("  sound from {:.3f} s to {:.3f} s".format(*facts["audio_seconds"]))
    for stream in facts["streams"]:
        details = [stream["codec"]]
        if "video_stream" in stream:
            details += [f"{stream['width']}x{stream['height']}", str(stream["pixel_format"])]
            if stream["used"] and stream["header_frames"] not in (None, facts["frames"]):
                details.append(f"header counts {stream['header_frames']} frames")
            details.append(f"video_stream={stream['video_stream']}")
        elif "layout" in stream:
            details += [f"{stream['sample_rate_hz']} Hz", stream["layout"]]
        if "audio_stream" in stream:
            details += filter(None, [stream["language"], f"audio_stream={stream['audio_stream']}"])
        mark = "*" if stream["used"] else " "
        lines.append(f"  {mark} stream {stream['index']}: {stream['type']}, {', '.join(details)}")
    return "\n".join(map(printable, lines))
