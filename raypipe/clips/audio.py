"""A sample's audio: which spans it covers, and their features."""

import numpy as np

from raypipe import limits
from raypipe.arrays import Array, stack
from raypipe.audio import AudioFeatures
from raypipe.clips.sampling import Selection, Span, has_span, row_span, span_seconds
from raypipe.config import ClipSpec
from raypipe.decode.demux.media import MediaFile
from raypipe.errors import DecodeError
from raypipe.sample import Row


def audio_spans(
    spec: ClipSpec, row: Row, media: MediaFile, selection: Selection | None
) -> list[Span]:
    if selection and selection.windows:
        return selection.windows
    picture_seconds = media.video.duration_seconds if media.video else 0.0
    if has_span(row) and spec.span_unit == "frames":
        return [span_seconds(spec, row, media.require_video().index.timeline)]
    if not (media.video or media.audio):
        raise DecodeError("unreadable", media.name, "it has neither sound nor video")
    sound_seconds = media.audio.end_seconds - media.origin_seconds if media.audio else 0.0
    if not has_span(row):
        return [Span(0, sound_seconds if sound_seconds > 0 else picture_seconds)]
    counts_from_end = any(float(row.get(name) or 0) < 0 for name in ("start", "end"))
    if counts_from_end and media.video:
        return [row_span(row, picture_seconds)]
    return [row_span(row, max(picture_seconds, sound_seconds))]


def sample_count(spec: ClipSpec, features: AudioFeatures, span: Span) -> int:
    rate = features.input.sample_rate_hz
    if spec.sampler == "window":  # the same for every window, so that they stack
        count = round((span.end - span.start) * rate)
    else:  # spans that meet share no sample and lose none
        count = round(span.end * rate) - round(span.start * rate)
    return max(1, int(min(count, features.max_samples)))


def compute_audio(
    spec: ClipSpec, row: Row, media: MediaFile, features: AudioFeatures, spans: list[Span]
) -> Array:
    """float32 (spans, ...), on the CPU."""
    rate, count = features.input.sample_rate_hz, sample_count(spec, features, spans[0])
    clips = []
    for span in spans:
        if media.audio:
            start = media.origin_seconds + round(span.start * rate) / rate
            waveform = media.audio.read(start, count, features.input)
        else:
            waveform = np.zeros(count, np.float32)
        if spec.sampler == "window" and row.get("end") is not None:
            # A padded window reaches past the row's span, where it must hear nothing.
            end = span_seconds(spec, row, media.require_video().index.timeline).end
            waveform[round((end - span.start) * rate) :] = 0
        clips.append(features(waveform))
    audio = stack(clips)
    limits.check_bytes(media.name, audio.nbytes)
    return audio
