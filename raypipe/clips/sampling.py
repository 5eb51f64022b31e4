"""Samplers: pure functions from a timeline and a generator to frame numbers."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raypipe import limits
from raypipe.config import ClipSpec
from raypipe.config.view import NamedView, View
from raypipe.decode.demux.index import FrameIndex, nearest
from raypipe.decode.demux.timeline import Timeline
from raypipe.decode.plan import BLACK
from raypipe.decode.tolerance import cheapest_frames
from raypipe.errors import DecodeError, OutOfRangeError
from raypipe.sample import ClipRequest, Row
from raypipe.transforms.seeding import generator_for
from raypipe.transforms.user_code import running_user_code

Indices = NDArray[np.int64]
_MIN_HELD_SECONDS = 1


class Span(NamedTuple):
    """Seconds on the video's clock."""

    start: float
    end: float


class Selection(NamedTuple):
    """The frames that a sampler has chosen."""

    indices: Indices
    """Frame numbers, (windows, T)."""
    valid: NDArray[np.bool_]
    """False for padding, (windows, T)."""
    windows: list[Span] | None
    """What each window covers, all equally long. None for the samplers that have no window."""
    span: Span
    """The row's span, within the video."""
    has_substitutes: bool = False
    """Whether a pack lacks some of the chosen frames, so that its nearest ones were taken."""


def has_span(row: Mapping[str, Any]) -> bool:
    return row.get("start") is not None or row.get("end") is not None


def row_span(row: Mapping[str, Any], length: float, unit: str = "s") -> Span:
    """Return a row's `start` and `end`, within `length`. Negative values count from the end."""
    start = float(row.get("start") or 0)
    end = math.inf if row.get("end") is None else float(row["end"])
    first, last = (edge + length if edge < 0 else edge for edge in (start, end))
    span = Span(first, min(last, length))
    if not 0 <= span.start < span.end:
        cause = f"its span, {start:g} to {end:g}, holds none of its {length:g} {unit}"
        raise OutOfRangeError.of(row["path"], cause)
    return span


def span_seconds(spec: ClipSpec, row: Mapping[str, Any], timeline: Timeline) -> Span:
    if spec.span_unit == "seconds":
        return row_span(row, timeline.duration)
    first, stop = row_span(row, len(timeline), "frames")
    return Span(float(timeline.timestamps[int(first)]), timeline.end_of(math.ceil(stop) - 1))


def listed_numbers(row: Mapping[str, Any], column: str) -> NDArray[np.float64]:
    """Parse a row's `times` or `indices`: a list, or text such as "1 2.5" or "[1, 2.5]"."""
    value = row.get(column)
    parts = value
    if isinstance(value, str):
        text = value.strip("[]() ")
        # Commas are decimal where something else parts the numbers, as in "0,5 1,5".
        if re.search(r"\d,\d", text) and re.search(r"\d\s*[;|]\s*\d|\d\s+\d", text):
            text = text.replace(",", ".")
        parts = re.split(r"[\s,;|]+", text)
    try:
        numbers = np.atleast_1d(np.asarray(parts, np.float64))
    except (TypeError, ValueError):
        numbers = np.empty(0)
    usable = numbers.ndim == 1 and numbers.size and np.isfinite(numbers).all()
    if not usable or (column == "indices" and (numbers % 1).any()):
        kind = "whole numbers" if column == "indices" else "numbers"
        raise ValueError(f"the {column} sampler needs a column {column!r} of {kind}, not {value!r}")
    return numbers


def timeline_for(spec: ClipSpec, row: Row, timeline: Timeline, audio_seconds: float) -> Timeline:
    """Fit a video's timeline to the times that a row names."""
    times = listed_numbers(row, "times").tolist() if spec.has_sampler("times") else []
    if spec.span_unit == "seconds":
        times += [float(row[edge]) for edge in ("start", "end") if row.get(edge) is not None]
    if not times:
        return timeline
    timeline = timeline.allowing_for(times)
    # A player holds the last frame while the audio goes on. But audio often outlasts the video by
    # a packet or two, and a span that merely reaches into those is cut to the video.
    starts_after_video = (
        spec.has_sampler("times") or float(row.get("start") or 0) >= timeline.duration
    )
    is_held = audio_seconds > timeline.duration + (0 if starts_after_video else _MIN_HELD_SECONDS)
    if is_held and min(times) >= 0 and max(times) >= timeline.duration:
        return replace(timeline, duration=audio_seconds)
    return timeline


def select_frames(
    spec: ClipSpec, request: ClipRequest, index: FrameIndex, audio_seconds: float = 0
) -> dict[str, Selection]:
    """Choose each view's frames, within the row's span.

    `audio_seconds` is when the file's audio ends. The last frame stays on screen until then.
    """
    row = request.row
    timeline = timeline_for(spec, row, index.timeline, audio_seconds)
    span = span_seconds(spec, row, timeline)
    selections: dict[str, Selection] = {}
    for name, view in spec.all_views.items():
        if isinstance(view, NamedView) and view.same_frames_as:
            shared, kept = selections[view.same_frames_as], np.s_[:, :: view.every_nth_frame]
            selections[name] = shared._replace(
                indices=shared.indices[kept], valid=shared.valid[kept]
            )
        else:
            generator = generator_for(spec.seed, request.epoch, request.seed_key, view=name)
            selections[name] = _select(view, row, index, timeline, span, generator)
    frames = (selections[name].indices.size * view.crops for name, view in spec.all_views.items())
    limits.check_frames(row["path"], sum(frames))
    return selections


def _select(
    view: View,
    row: Row,
    index: FrameIndex,
    timeline: Timeline,
    span: Span,
    generator: np.random.Generator,
) -> Selection:
    """Apply a view's sampler, tolerance and padding rule."""
    # Samplers see only the span, and count from its first frame.
    path, (first, part) = row["path"], timeline.span(*span)

    def moved(pick: Indices, last: int) -> Indices:
        if not view.tolerance_seconds:
            return pick
        frames = cheapest_frames(index, view.tolerance_seconds, first + pick, first, first + last)
        return frames - first

    windows = None
    if view.sampler == "window":
        picks, spans = _windows(view, part, generator, moved)
        windows = [Span(span.start + each.start, span.start + each.end) for each in spans]
    elif view.sampler in ("times", "indices"):
        before = index.frames_before if view.sampler == "indices" else 0
        picks = [_listed(view.sampler, row, timeline, span) - before - first]
    else:
        picks = [_pick(view, row, part, generator)]
    for pick in picks:
        if (outside := pick[(pick < 0) | (pick >= len(part))]).size:
            low = index.frames_before + first
            cause = f"frame {low + outside[0]} is outside {low} to {low + len(part) - 1}"
            raise OutOfRangeError.of(path, cause)
    if windows is None:
        picks = [moved(picks[0][: view.frames], len(part) - 1)]

    step, remainder = view.count_rule
    # A clip with too few frames for the least count that the rule allows is padded up to it.
    count = view.frames or max(len(picks[0]), remainder or step)
    limits.check_frames(path, count * len(picks))
    indices = np.stack([_pad(path, first + pick[:count], count, view.pad) for pick in picks])
    valid = np.arange(count) < np.array([[len(pick)] for pick in picks])
    if index.held is None:
        return Selection(indices, valid, windows, span)
    within = index.held[(index.held >= first) & (index.held < first + len(part))]
    held = within if within.size else index.held
    taken = np.where(indices == BLACK, BLACK, held[nearest(held, indices)])
    return Selection(taken, valid, windows, span, bool((taken != indices).any()))


def _pick(view: View, row: Row, part: Timeline, generator: np.random.Generator) -> Indices:
    """Run one of the samplers that give a single list of frames within `part`."""
    path = row["path"]
    if callable(view.sampler):
        with running_user_code("sampler", view.sampler, row):
            pick = np.asarray(view.sampler(part, generator))
            if pick.ndim != 1 or (pick.size and pick.dtype.kind not in "iu"):
                raise TypeError(f"a sampler must return a sequence of integers, not {pick!r}")
        if not pick.size:
            raise OutOfRangeError.of(path, "the sampler chose no frame")
        return pick.astype(np.int64)
    if view.sampler == "linspace":
        count = view.frames or _limited_count(view, part, _whole_periods(view, part))
        limits.check_frames(path, count)
        return np.linspace(0, len(part) - 1, count).round().astype(np.int64)
    if view.fps is not None:
        at_rate = part.count_at_rate(view.fps)
        count = min(at_rate, view.frames) if view.frames else _limited_count(view, part, at_rate)
        limits.check_frames(path, count)
        if count > at_rate or at_rate > (view.max_frames or at_rate):
            return _uniform(part, count)
        return part.indices_at(np.arange(count) / view.fps)
    assert view.frames
    if view.sampler == "uniform":
        return _uniform(part, view.frames)
    return _segments(len(part), view.frames, view.position == "random", generator)


def _uniform(part: Timeline, count: int) -> Indices:
    return part.indices_at((np.arange(count) + 0.5) / count * part.duration)


def _whole_periods(view: View, part: Timeline) -> int:
    """Return the duration times the rate, rounded down, but no more than there are frames."""
    assert view.fps
    return min(len(part), math.floor((part.duration + 2 * part.slack_seconds) * view.fps))


def _limited_count(view: View, part: Timeline, count: int) -> int:
    """Apply `min_frames`, `max_frames` and `frame_count` to a number of frames."""
    (step, remainder), least = view.count_rule, view.min_frames or 1
    least += (remainder - least) % step
    count = max(count, min(least, len(part)))
    count = min(count, view.max_frames or count)
    rounded = count - (count - remainder) % step
    return rounded if rounded > 0 else count


def _segments(frames: int, count: int, random: bool, generator: np.random.Generator) -> Indices:
    if frames <= count:
        return np.arange(frames)
    if not random:
        return (2 * np.arange(count) + 1) * frames // (2 * count)
    edges = np.arange(count + 1) * frames // count
    return generator.integers(edges[:-1], edges[1:])


def _windows(
    view: View,
    part: Timeline,
    generator: np.random.Generator,
    moved: Callable[[Indices, int], Indices],
) -> tuple[list[Indices], list[Span]]:
    assert view.frames
    times, stride = part.timestamps, view.stride or 1
    reach = (view.frames - 1) * stride + 1
    if view.fps is None:
        last_start = max(0, len(part) - reach)
    else:
        last_start = int(part.indices_at(part.duration - view.frames / view.fps))

    step = stride if view.align_to_stride else 1
    if view.position == "random":
        starts = step * np.sort(generator.integers(0, last_start // step + 1, view.windows))
    elif view.windows > 1:
        starts = step * (np.arange(view.windows) * (last_start // step) // (view.windows - 1))
    elif view.fps is None:
        starts = step * np.array([last_start // step // 2])
    else:
        starts = part.indices_at([(part.duration - view.frames / view.fps) / 2])
    starts = moved(starts, last_start)  # Windows move whole, which keeps their stride.

    if view.fps is None:
        picks = [np.arange(start, min(start + reach, len(part)), stride) for start in starts]
        seconds = max(part.end_of(start + reach - 1) - times[start] for start in starts)
        seconds *= max(1, reach / len(part))  # padding frames last as long as the others do
    else:
        counts = [min(view.frames, part.count_at_rate(view.fps, times[at])) for at in starts]
        picks = [
            part.indices_at(times[start] + np.arange(count) / view.fps)
            for start, count in zip(starts, counts, strict=True)
        ]
        seconds = view.frames / view.fps
    return picks, [Span(float(times[at]), float(times[at] + seconds)) for at in starts]


def _listed(column: Any, row: Mapping[str, Any], timeline: Timeline, span: Span) -> Indices:
    numbers = listed_numbers(row, column)
    if column == "indices":
        return numbers.clip(-1, 2**62).astype(np.int64)
    if (outside := numbers[(numbers < span.start) | (numbers >= span.end)]).size:
        cause = f"time {outside[0]:g} s is outside {span.start:g} to {span.end:g} s"
        raise OutOfRangeError.of(row["path"], cause)
    return timeline.indices_at(numbers)


def _pad(path: str, pick: Indices, count: int, rule: str) -> Indices:
    if len(pick) == count:
        return pick
    if rule == "error":
        cause = f"it gives {len(pick)} of the {count} frames asked for, and pad is 'error'"
        raise DecodeError("out-of-range", path, cause)
    if rule == "loop":
        return np.resize(pick, count)
    filler = pick[-1] if rule == "repeat" else BLACK
    return np.concatenate([pick, np.full(count - len(pick), filler)])
