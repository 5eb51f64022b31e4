"""The facts about one file that a survey of a dataset records. They come from its packets."""

from typing import Any

from raypipe.config import ClipSpec
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.demux.source import Source
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.nvdec.driver import RefusedError
from raypipe.decode.nvdec.support import surface_format
from raypipe.decode.packed.media import PackedMedia
from raypipe.sample import METADATA_COLUMNS

SURVEY_COLUMNS = {
    **METADATA_COLUMNS,
    "source_codec": str,
    "source_transfer": str,
    "source_bit_depth": int,
    "source_interlaced": bool,
    "source_has_audio": bool,
    "source_bytes": int,
    "source_nvdec_fallback": str,
    "source_error": str,
}
Facts = dict[str, Any]


def survey_file(spec: ClipSpec, source: Source) -> Facts:
    """Return those of `SURVEY_COLUMNS` that apply to a file, or raise `DecodeError`."""
    with MediaFile(
        source,
        audio=True,
        video_stream=spec.video_stream,
        audio_stream=spec.audio_stream,
        keep_truncated=spec.keep_truncated,
    ) as media:
        facts: Facts = {"source_has_audio": media.has_audio, "source_bytes": media.size_bytes}
        if not media.video and media.audio:
            return facts | {"source_duration": media.audio_seconds()}
        track = media.require_video()
        return {
            **facts,
            **video_facts(track),
            "source_transfer": track.transfer_name,
            "source_bit_depth": track.bit_depth,
            "source_interlaced": track.interlaced,
            "source_nvdec_fallback": _why_not_nvdec(track),
        }


def video_facts(track: VideoTrack) -> Facts:
    timeline, (height, width) = track.index.timeline, track.native_shape
    return {
        "source_fps": len(timeline) / timeline.duration,
        "source_frames": len(timeline),
        "source_duration": timeline.duration,
        "source_height": height,
        "source_width": width,
        "source_codec": track.codec,
    }


def source_metadata(media: MediaFile | PackedMedia, with_video: bool) -> Facts:
    """Return what `ClipSpec.metadata` adds about the file that a sample comes from."""
    if not with_video:
        estimate = media.table.source.estimated_seconds if isinstance(media, PackedMedia) else None
        return {"source_duration": estimate or media.audio_seconds() or media.video_seconds}
    if isinstance(media, PackedMedia):
        return {name: getattr(media.table.video, name) for name in METADATA_COLUMNS}
    facts = video_facts(media.require_video())
    return {name: facts[name] for name in METADATA_COLUMNS}


def _why_not_nvdec(track: VideoTrack) -> str:
    try:
        surface_format(track, gpu=None)
    except RefusedError as refusal:
        return str(refusal)
    return ""
