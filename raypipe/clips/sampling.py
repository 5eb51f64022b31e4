"""Samplers: pure functions from a timeline and a generator to frame numbers."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raypipe import limits
from raypipe.clips import instants
from raypipe.clips.instants import Matcher
from raypipe.clips.spans import IndexedFile, Span, listed_numbers, span_seconds, timeline_for
from raypipe.config import ClipSpec
from raypipe.config.view import NamedView, View
from raypipe.decode.demux.index import nearest
from raypipe.decode.demux.timeline import Timeline
from raypipe.decode.plan import BLACK
from raypipe.decode.tolerance import cheapest_frames
from raypipe.errors import DecodeError, OutOfRangeError
from raypipe.sample import ClipRequest, Row
from raypipe.transforms.seeding import generator_for
from raypipe.transforms.user_code import running_user_code

Indices = NDArray[np.int64]


class Selection(NamedTuple):
    """The frames that a sampler has chosen. All times here are on the row's clock."""

    indices: Indices
    """Frame numbers, (windows, T)."""
    valid: NDArray[np.bool_]
    """False for padding, (windows, T)."""
    instants: NDArray[np.float64]
    """The time that each frame stands for, and at which another camera shows it, (windows, T)."""
    windows: list[Span] | None
    """What each window covers, all equally long. None for the samplers that have no window."""
    span: Span
    """The row's span, within the video."""
    offset_seconds: float
    """That of the file whose frames these are."""
    has_substitutes: bool = False
    """Whether a pack lacks some of the chosen frames, so that its nearest ones were taken."""


def select_frames(
    spec: ClipSpec, request: ClipRequest, videos: Mapping[str, IndexedFile]
) -> dict[str, Selection]:
    """Choose each view's frames, within the row's span. `videos` has each view's file."""
    selections: dict[str, Selection] = {}
    for name, view in spec.all_views.items():
        video = videos[name]
        if isinstance(view, NamedView) and view.same_frames_as:
            shared = _every_nth(selections[view.same_frames_as], view.every_nth_frame)
            if videos[view.same_frames_as] is not video:
                shared = _at_same_instants(view, video, shared, videos[view.same_frames_as])
            selections[name] = shared
        else:
            selections[name] = _select(view, video, spec.seed, request, name)
    frames = (selections[name].indices.size * view.crops for name, view in spec.all_views.items())
    limits.check_frames(request.row["path"], sum(frames))
    return selections


def _every_nth(selection: Selection, step: int) -> Selection:
    return selection._replace(
        indices=selection.indices[:, ::step],
        valid=selection.valid[:, ::step],
        instants=selection.instants[:, ::step],
    )


def _select(
    view: View, video: IndexedFile, seed: int, request: ClipRequest, name: str
) -> Selection:
    """Apply a view's sampler, tolerance and padding rule."""
    file, index = video.file, video.frames
    offset = file.offset_seconds
    timeline = timeline_for(video)
    span = span_seconds(file, timeline)
    # Samplers see only the span, and count from its first frame.
    first, part, match = instants.part_for_samplers(view, file, timeline, span)

    def moved(pick: Indices, last: int) -> Indices:
        is_fixed = view.sampler == "times" and index.held is not None  # A pack may hold no others.
        if is_fixed or not view.tolerance_seconds:
            return pick
        frames = cheapest_frames(index, view.tolerance_seconds, first + pick, first, first + last)
        return frames - first

    windows = None
    if view.sampler == "times":
        seconds = listed_numbers(file.row, "times") + offset
        is_inside = instants.times_inside(view, file, timeline, span, seconds)[: view.frames]
        picks = [instants.frames_at(view, file, timeline, span, seconds) - first]
    elif view.sampler == "indices":
        numbers = listed_numbers(file.row, "indices").clip(-1, 2**62).astype(np.int64)
        picks = [numbers - index.frames_before - first]
    else:
        generator = generator_for(seed, request.epoch, request.seed_key, view=name)
        if view.sampler == "window":
            picks, spans = _windows(view, part, match, generator, moved)
            windows = [each.shifted(span.start - offset) for each in spans]
        else:
            picks = [_pick(view, file.row, part, match, generator)]
    for pick in picks:
        if (outside := pick[(pick < 0) | (pick >= len(part))]).size:
            low = index.frames_before + first
            cause = f"frame {low + outside[0]} is outside {low} to {low + len(part) - 1}"
            raise OutOfRangeError.of(file.path, cause)
    exact_pick = picks[0][: view.frames]
    if windows is None:
        picks = [moved(exact_pick, len(part) - 1)]

    step, remainder = view.count_rule
    # A clip with too few frames for the least count that the rule allows is padded up to it.
    count = view.frames or max(len(picks[0]), remainder or step)
    limits.check_frames(file.path, count * len(picks))
    indices = np.stack([_pad(file.path, first + pick[:count], count, view.pad) for pick in picks])
    valid = np.arange(count) < np.array([[len(pick)] for pick in picks])
    indices, has_substitutes = _among_held(video, indices, range(first, first + len(part)))

    shown_at = np.maximum(timeline.timestamps[indices], span.start)
    if view.sampler == "times":
        valid[0, : len(is_inside)] &= is_inside
        # A frame stands for its listed time, unless a tolerance or a pack has given another one.
        listed = _pad(file.path, np.arange(len(exact_pick)), count, view.pad)
        is_exact = indices == first + exact_pick[listed]
        shown_at = np.where(is_exact, seconds[listed], shown_at)
    row_span = span.shifted(-offset)
    return Selection(indices, valid, shown_at - offset, windows, row_span, offset, has_substitutes)


def _at_same_instants(
    view: View, video: IndexedFile, shared: Selection, shared_video: IndexedFile
) -> Selection:
    """Find the frames of another file at the instants that a selection shows."""
    file = video.file
    timeline = timeline_for(video)
    if view.sampler != "times":  # The instants are as inexact as the other file's timestamps.
        timeline = timeline.with_more_slack(shared_video.frames.timeline.slack_seconds)
    span = span_seconds(file, timeline)
    is_black = shared.indices == BLACK
    # A black frame has no instant, so it is given one that is sure to be in the stretch.
    seconds = np.where(is_black, shared.instants[:, :1], shared.instants) + file.offset_seconds
    indices = instants.frames_at(view, file, timeline, span, seconds)

    valid = shared.valid.copy()
    if view.sampler == "times":
        valid[valid] = instants.times_inside(view, file, timeline, span, seconds[valid])
    else:  # Where a camera starts late or stops early, its frames are padding.
        later = seconds + timeline.slack_seconds
        is_outside = (later < 0) | (later >= timeline.duration)
        if is_outside.all() or (view.pad == "error" and is_outside.any()):
            raise instants.outside_error(file, span, seconds[is_outside][0])
        valid &= ~is_outside
        if view.pad == "black":
            is_black |= is_outside
    first, part = timeline.span(*span)
    indices = np.where(is_black, BLACK, indices)
    indices, has_substitutes = _among_held(video, indices, range(first, first + len(part)))
    return shared._replace(
        indices=indices,
        valid=valid,
        offset_seconds=file.offset_seconds,
        has_substitutes=has_substitutes,
    )


def _among_held(video: IndexedFile, indices: Indices, in_span: range) -> tuple[Indices, bool]:
    """Replace the frames that a pack lacks by its nearest, and tell whether there were any."""
    held = video.frames.held
    if held is None:
        return indices, False
    within = held[(held >= in_span.start) & (held < in_span.stop)]
    if within.size:
        held = within
    taken = np.where(indices == BLACK, BLACK, held[nearest(held, indices)])
    return taken, bool((taken != indices).any())


def _pick(
    view: View, row: Row, part: Timeline, match: Matcher, generator: np.random.Generator
) -> Indices:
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
            return _uniform(part, match, count)
        return match(np.arange(count) / view.fps)
    assert view.frames
    if view.sampler == "uniform":
        return _uniform(part, match, view.frames)
    return _segments(len(part), view.frames, view.position == "random", generator)


def _uniform(part: Timeline, match: Matcher, count: int) -> Indices:
    return match((np.arange(count) + 0.5) / count * part.duration)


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
    match: Matcher,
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
            match(times[start] + np.arange(count) / view.fps)
            for start, count in zip(starts, counts, strict=True)
        ]
        seconds = view.frames / view.fps
    return picks, [Span(float(times[at]), float(times[at] + seconds)) for at in starts]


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
