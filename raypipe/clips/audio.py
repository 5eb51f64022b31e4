"""A sample's audio: which spans it covers, and their features."""

import math
from typing import NamedTuple

import numpy as np

from raypipe import limits
from raypipe.arrays import Array, stack
from raypipe.audio import AudioFeatures, features_for
from raypipe.clips.opening import Media, OpenFile, OpenRow
from raypipe.clips.row_files import RowFile
from raypipe.clips.sampling import Selection
from raypipe.clips.spans import Span, has_span, row_span, span_seconds
from raypipe.config import ClipSpec
from raypipe.config.audio import preset_name
from raypipe.errors import DecodeError
from raypipe.manifest.table import AUDIO_EXTENSIONS, AUDIO_PATH
from raypipe.sample import Row

_MUCH_LONGER = 1.1
_AUDIO_SUFFIXES = tuple(f".{each}" for each in AUDIO_EXTENSIONS)
# The last is what becomes of an `audio_path` that the user has chosen not to read.
_OTHER_NAMES = ("path", "key", "manifest_key", f"manifest_{AUDIO_PATH}")


class AudioPlan(NamedTuple):
    """Which samples of the audio track go into the features."""

    features: AudioFeatures
    starts_seconds: list[float]
    """Where each window begins."""
    samples: int
    """The length of each, which is the same for all so that they stack."""
    asked_seconds: float
    """How long each window is. The features may take in less than that."""
    end_seconds: float
    """Where the row's span ends. A padded window that reaches past it is silent there."""
    copies: int
    """How often each window appears in the sample, which is once for each crop."""

    @property
    def size_bytes(self) -> int:
        channels = math.prod(self.features.input.channel_shape)
        return 4 * len(self.starts_seconds) * channels * self.samples


def plan_audio(spec: ClipSpec, row: OpenRow, selection: Selection | None) -> AudioPlan:
    """Cover each sampled window, or else the row's whole span. Times are on the sound's clock."""
    assert spec.audio is not None
    assert row.sound is not None
    features = features_for(spec.audio)
    rate, end_seconds = features.input.sample_rate_hz, math.inf
    offset = row.sound.file.offset_seconds
    if selection and selection.windows:
        spans = [window.shifted(offset) for window in selection.windows]
        samples = round((spans[0].end - spans[0].start) * rate)
        if row.sound.file.row.get("end") is not None:
            end_seconds = selection.span.end + offset
        if row.has_separate_sound:
            heard_span(row)  # This refuses a file that has nothing of the row's span.
    else:
        spans = [heard_span(row)]
        # Each end is rounded by itself, so that spans which meet share no sample and lose none.
        samples = round(spans[0].end * rate) - round(spans[0].start * rate)
    needed = max(1, int(min(samples, features.max_samples)))
    starts, copies = [span.start for span in spans], spec.audio_clips // len(spans)
    return AudioPlan(features, starts, needed, samples / rate, end_seconds, copies)


def heard_span(row: OpenRow) -> Span:
    """Return the row's span in the file that its sound comes from."""
    assert row.sound is not None
    file, media = row.sound
    span = whole_span(file, media)
    if not (row.has_separate_sound and has_span(file.row)):
        return span
    # As with a video's own track, sound that stops early is followed by silence.
    first = row.videos[0]
    video_seconds = first.media.video_seconds
    if first.file.spec.takes_only_times:  # The video may have been read only up to the last time.
        video_seconds = first.media.estimated_seconds or video_seconds
    video_end = video_seconds - first.file.offset_seconds + file.offset_seconds
    return row_span(file.row, max(span.end, video_end), offset=file.offset_seconds)


def whole_span(file: RowFile, media: Media) -> Span:
    """Return what the row covers of a file's video and audio together, on that file's clock."""
    row, offset = file.row, file.offset_seconds
    if has_span(row) and file.spec.span_unit == "frames":
        return span_seconds(file, media.require_video().index.timeline)
    if not (media.video_seconds or media.has_audio):
        raise DecodeError("unreadable", media.name, "it has neither sound nor video")
    video_seconds, audio_seconds = media.video_seconds, media.audio_seconds()
    if not has_span(row):
        seconds = audio_seconds if audio_seconds > max(0, offset) else video_seconds
        return row_span(row, seconds, offset=offset) if offset else Span(0, seconds)
    counts_from_end = any(float(row.get(name) or 0) < 0 for name in ("start", "end"))
    if counts_from_end and video_seconds:
        return row_span(row, video_seconds, offset=offset)
    return row_span(row, max(video_seconds, audio_seconds), offset=offset)


def audio_warnings(spec: ClipSpec, plan: AudioPlan, sound: OpenFile) -> dict[str, str]:
    """Return, by topic, what a user should know about the features that were just computed."""
    warnings = {}
    media = sound.media
    heard_seconds = plan.samples / plan.features.input.sample_rate_hz
    audible_seconds = min(plan.asked_seconds, media.audio_seconds() - plan.starts_seconds[0])
    if (preset := preset_name(spec.audio)) and audible_seconds > _MUCH_LONGER * heard_seconds:
        is_all_read = sound.file.max_seconds == math.inf
        audible = f"{audible_seconds:.0f} s of audio" if is_all_read else "the audio"
        warnings["audio is cut"] = (
            f"{media.name}: the {preset} preset takes only the first {heard_seconds:.0f} s of "
            f"{audible}; to keep it all, set a job's split_seconds to "
            f"{heard_seconds:.0f}, or give the rows shorter spans"
        )
    if not media.has_audio and (column := _column_of_sound(sound.file.row)):
        warnings["unused sound"] = (
            f"{media.name} has no sound, so its audio is silence; to take the file that the "
            f"column {column!r} names, call that column {AUDIO_PATH}, or set "
            f"read.columns.{AUDIO_PATH} to it"
        )
    if media.audio and media.audio.channels_cancel:
        warnings["channels cancel"] = (
            f"{media.name}: its left and right channels cancel, so their mix is silent; to take "
            "one of them, set `channels: auto` or `first` in the audio settings"
        )
    return warnings


def _column_of_sound(row: Row) -> str | None:
    """Return a column that seems to name a separate audio file, though none has that role."""
    for name, cell in row.items():
        is_name = isinstance(cell, str) and cell.lower().endswith(_AUDIO_SUFFIXES)
        if is_name and name not in _OTHER_NAMES:
            return name
    return None


def compute_audio(plan: AudioPlan, media: Media) -> Array:
    """Decode the audio and compute its features, as float32 (clips, ...) on the CPU."""
    rate = plan.features.input.sample_rate_hz
    windows = []
    for start_seconds in plan.starts_seconds:
        if media.audio:
            start = media.origin_seconds + round(start_seconds * rate) / rate
            waveform = media.audio.read(start, plan.samples, plan.features.input)
        else:
            waveform = np.zeros((*plan.features.input.channel_shape, plan.samples), np.float32)
        if plan.end_seconds < math.inf:
            waveform[..., round((plan.end_seconds - start_seconds) * rate) :] = 0
        windows += [plan.features(waveform)] * plan.copies
        del waveform  # An hour of it is larger than its features, which are about to be copied.
    audio = stack(windows)
    limits.check_bytes(media.name, audio.nbytes)
    return audio


def valid_lengths(plan: AudioPlan, media: Media) -> Array:
    """Return how many of each clip's feature frames come before the sound ends, as int64."""
    rate = plan.features.input.sample_rate_hz
    end_seconds = min(plan.end_seconds, media.audio_seconds()) if media.audio else 0
    heard = [min(plan.samples, round((end_seconds - at) * rate)) for at in plan.starts_seconds]
    return np.repeat([plan.features.frames_in(samples) for samples in heard], plan.copies)
