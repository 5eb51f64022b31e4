"""What a pack can give of what a spec and a row ask for. It is lossy, and says where."""

import math
from collections.abc import Iterable
from typing import Any

from raypipe.audio import features_for
from raypipe.clips.instants import lacking_frames_error
from raypipe.clips.row_files import RowFile
from raypipe.clips.sampling import Selection
from raypipe.clips.spans import has_span
from raypipe.clips.stretches import heard_seconds
from raypipe.config import ClipSpec
from raypipe.config.view import View
from raypipe.decode.geometry import Shape
from raypipe.decode.packed.table import ClipTable, VideoFacts
from raypipe.errors import ConfigError, DecodeError, OutOfRangeError
from raypipe.transforms.sizes import frame_size

_ROUNDING_PIXELS = 2


def span_of(file: RowFile) -> list[Any] | None:
    """Return a row's span as a table records it, which is on the file's clock."""
    row, offset = file.row, file.offset_seconds
    if not (has_span(row) or offset):
        return None
    start, end = (None if row.get(edge) is None else float(row[edge]) for edge in ("start", "end"))
    if offset and (start or 0) >= 0:
        start = max(0, (start or 0) + offset)
    if end is not None and end >= 0:
        end = max(0, end + offset)
    return [start, end, file.spec.span_unit]


def check_pack(file: RowFile, table: ClipTable, name: str) -> None:
    """Raise `ConfigError` if no sample can come of this spec, or `DecodeError` for this row."""
    spec = file.spec
    source, wants_video = table.source, spec.frames != 0
    views = spec.all_views.values()
    if any(view.motion_vectors for view in views):
        cause = "a pack is encoded anew, so it lacks the source's motion vectors"
        raise ConfigError(f"motion_vectors: {cause}; read the originals")
    if spec.bit_depth != 8:
        raise ConfigError("bit_depth: a pack holds only 8 bits; read the originals")
    if wants_video and not spec.tone_map and table.settings.get("tone_map"):
        cause = f"{name} was tone-mapped when it was packed"
        raise ConfigError(f"clip.tone_map: {cause}; pack with pack.tone_map: false")
    if spec.audio is not None and table.settings["audio"] is None:
        cause = table.settings.get("why_no_audio", "the pack was made with pack.audio: none")
        raise ConfigError(f"{cause}; set clip.audio to none too")
    needs_next_frames = any(view.flow and view.flow_to == "next_frame" for view in views)
    if needs_next_frames and table.video and not table.video.has_every_frame:
        cause = "the times sampler" if table.holds_listed_frames else "pack.max_fps"
        raise ConfigError(f"flow_to: next_frame needs every frame, and {cause} left some out")
    if table.holds_listed_frames:
        _check_listed(spec, table)
    for setting, is_read in [("video_stream", wants_video), ("audio_stream", spec.audio)]:
        if is_read and getattr(spec, setting) not in (None, packed := getattr(source, setting)):
            made = "the default stream" if packed is None else f"{setting}: {packed}"
            raise ConfigError(f"clip.{setting}: the pack holds only what it was made with, {made}")
    if source.truncated and not spec.keep_truncated:
        raise DecodeError("truncated", name, "its source stops early; set keep_truncated")
    if source.span and not _lies_within(span_of(file), source.span):
        start, end, unit = source.span
        held = f"{start or 0:g} to {'the end' if end is None else f'{end:g}'}, in {unit}"
        raise OutOfRangeError.of(name, f"the pack holds only its span from {held}")


def _check_listed(spec: ClipSpec, table: ClipTable) -> None:
    made = "the pack was made with the times sampler, so it holds only"
    remedy = "pack without that sampler, to have the rows' whole spans"
    if spec.frames != 0 and not spec.takes_only_times:
        raise ConfigError(f"{made} the frames at those times; {remedy}")
    held_seconds = table.settings.get("audio_seconds") or math.inf
    if spec.audio is not None and heard_seconds(spec) > held_seconds:
        raise ConfigError(f"{made} the {held_seconds:.0f} s that its clip.audio took; {remedy}")


def check_holds_frames(file: RowFile, table: ClipTable, selections: Iterable[Selection]) -> None:
    """Raise `DecodeError` for other times than the listed ones, as the nearest may be far off."""
    if table.holds_listed_frames and any(each.has_substitutes for each in selections):
        raise lacking_frames_error(file)


def _lies_within(asked: list[Any] | None, packed: list[Any]) -> bool:
    if asked is None or asked == packed:
        return asked is not None
    (start, end), (low, high) = (
        (each[0] or 0, math.inf if each[1] is None else each[1]) for each in (asked, packed)
    )
    return bool(asked[2] == packed[2] and 0 <= low <= start and 0 <= end <= high)


def pack_warnings(
    spec: ClipSpec, table: ClipTable, selections: Iterable[Selection]
) -> dict[str, str]:
    """Return, by topic, where this sample has less detail than the source would have given."""
    warnings, settings = {}, table.settings
    video, views = table.video, spec.all_views.values()
    if spec.metadata and table.source.estimated_seconds:
        warnings["pack length"] = (
            "source_fps, source_frames and source_duration are estimates, as only spans of the "
            "source were read; to have them counted, pack with clip.metadata: true"
        )
    if spec.count_frames and video and not video.is_counted:
        warnings["pack frames"] = (
            "frame_indices follow from the frame rate, as the pack was made without "
            "clip.count_frames; to have them counted, pack with it"
        )
    if video and any(_asks_for_more_pixels(view, video) for view in views):
        warnings["pack size"] = (
            f"the frames are asked for at a larger size than the pack holds, as it was made with "
            f"pack.short_side: {settings['short_side']}; they lack the source's detail"
        )
    if video and spec.tone_map and settings.get("tone_map") is False:
        warnings["pack tones"] = (
            "the pack holds HDR video washed out, as it was made with tone_map: false; to have it "
            "tone-mapped, pack it again"
        )
    if any(selection.has_substitutes for selection in selections):
        warnings["pack rate"] = (
            f"the pack lacks some of the chosen frames, as it was made with pack.max_fps: "
            f"{settings['max_fps']:g}; the nearest ones are given, with their own numbers and times"
        )
    if spec.audio is not None and (audio := table.audio):
        wanted, made = features_for(spec.audio).input, f"pack.audio: {settings['audio']}"
        if audio.sample_rate_hz < min(wanted.sample_rate_hz, audio.source_rate_hz):
            warnings["pack audio rate"] = (
                f"the audio is asked for at {wanted.sample_rate_hz} Hz, and the pack holds "
                f"{audio.sample_rate_hz} Hz, as it was made with {made}"
            )
        if audio.is_mixed and wanted.channels in ("first", "stereo"):
            warnings["pack channels"] = (
                f"channels: {wanted.channels} is asked for, and the pack holds only a mix of the "
                f"channels, as it was made with {made}"
            )
    return warnings


def _asks_for_more_pixels(view: View, video: VideoFacts) -> bool:
    if video.source_height < video.height + _ROUNDING_PIXELS:  # It was not scaled down.
        return False
    height, width = frame_size(view, Shape(video.source_height, video.source_width))
    sides = view.augment.random_crop and view.augment.random_crop.short_side
    is_zoomed = (sides[1] if sides else view.short_side or 0) > min(video.height, video.width)
    return is_zoomed or max(height - video.height, width - video.width) >= _ROUNDING_PIXELS
