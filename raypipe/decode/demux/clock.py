"""The one mapping from the container's time to the player's time, for all of a file's streams.

A file can be made of parts, each with a clock of its own: recordings that were joined end to end,
or a broadcast whose clock was reset. A player shows each part straight after the one before it.

    container's time    100 ---- 102 | 0 ------ 2 | 3600 ---- 3602
    player's time       100 ---- 102 | 102 -- 104 | 104 ------ 106

The parts are found in one stream, the lead, which is the video if there is one. Each part has one
shift, and every stream gets that same shift, so video and audio cannot drift apart.

    Step in the lead's timestamps    MPEG-TS and MPEG-PS           Other containers
    Back by more than 0.5 s          a new part                    a new part
    Back by less                     a new part, beyond jitter     kept: the later frame wins
    Forward by more than 10 s        a new part, if audio stops    kept: the frame is held
"""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from raypipe.decode.demux.packets import PacketStore

Floats = NDArray[np.float64]
RESTART_SECONDS = 0.5
# For MPEG streams, these are the limits that the ffmpeg command uses.
_JITTER_SECONDS, _JUMP_SECONDS = 0.1, 10
_MIN_BREAK_SECONDS = 0.005
_MAX_PACKETS_APART = 200  # how far from the lead's join another stream's may lie


class Part(NamedTuple):
    """A stretch of the file whose timestamps run on."""

    position: int
    """Its first packet in the lead stream."""
    file_offset: int
    shift_seconds: float
    """What is added to its timestamps."""
    start_seconds: float
    """Where it takes over, on the player's clock."""


WHOLE_FILE = [Part(0, 0, 0.0, -np.inf)]
"""The clock of nearly every file."""


def find_parts(
    lead: PacketStore,
    *,
    is_mpeg: bool = False,
    key_frames: Collection[int] = (),
    hidden: Collection[int] = (),
    audio: Sequence[PacketStore] = (),
) -> list[Part]:
    """Divide a file into parts.

    Args:
        lead: The packets of the video, or else of the audio.
        is_mpeg: Whether the container allows its clock to jump.
        key_frames: The lead's positions at which decoding can start.
        hidden: The lead's positions that are not shown.
        audio: Every audio stream beside a video, to tell a held frame from a jump.
    """
    pts, dts = (np.array(each, np.float64) * lead.tick_seconds for each in (lead.pts, lead.dts))
    if is_mpeg:
        # For a part that stores no decoding times, FFmpeg derives them from the previous part's.
        is_key = np.isin(np.arange(len(dts)), list(key_frames))
        dts = np.where((dts > pts) | is_key & (pts - dts > _JUMP_SECONDS), pts, dts)
    dts = without_outliers(pts if np.isnan(dts).all() else dts, RESTART_SECONDS)
    guessed = guessed_positions(lead) if is_mpeg and key_frames else []
    dts[[*hidden, *guessed]] = np.nan
    known = np.flatnonzero(~np.isnan(dts))
    lengths = np.array(lead.durations) * lead.tick_seconds
    skipped_seconds = np.cumsum(lengths * np.isin(np.arange(len(dts)), guessed))
    steps = np.diff((dts - skipped_seconds)[known])
    # Among guesses, a key frame's own stamp can be off by a frame, and is no sign of a join.
    exact_keys = [] if guessed else list(key_frames)
    is_join = steps < -RESTART_SECONDS
    if is_mpeg:
        is_join |= (steps < -_JITTER_SECONDS) | (steps <= 0) & np.isin(known[1:], exact_keys)
        for at in np.flatnonzero(steps > _JUMP_SECONDS):
            before, after = known[at], known[at + 1]
            offsets = _file_offsets(lead)[[before, after]]
            is_join[at] = not _audio_goes_on(audio, offsets, dts[[before, after]])
    if not is_join.any():
        return WHOLE_FILE

    usual_seconds = np.median(steps[~is_join]) if not is_join.all() else 0
    lengths = np.where(lengths > 0, lengths, usual_seconds)
    pts = np.where(np.isnan(pts) | np.isnan(dts), dts, pts)
    parts, offsets = list(WHOLE_FILE), _file_offsets(lead)
    for at in np.flatnonzero(is_join):
        last, first, previous = known[at], known[at + 1], parts[-1]
        if (
            first in key_frames and not guessed
        ):  # The part's first frame follows the last one that was shown.
            end, start = np.nanmax((pts + lengths)[previous.position : first]), pts[first]
        else:  # There is no exact end to follow, so decoding just goes on.
            end, start = dts[last] + lengths[last] * (first - last), dts[first]
        if abs(end - start) < _MIN_BREAK_SECONDS:  # Only the decoding times have stepped.
            continue
        shift = float(previous.shift_seconds + end - start)
        parts.append(Part(int(first), int(offsets[first]), shift, float(pts[first] + shift)))
    return parts


def guessed_positions(packets: PacketStore) -> list[int]:
    """List the packets of an MPEG stream whose timestamps are only FFmpeg's guess.

    Small frames share one of the container's units, and only the first of them gets a stamp and an
    offset. For the others, FFmpeg's guess can be several frames early.
    """
    return np.flatnonzero(np.array(packets.offsets) < 0).tolist()


def without_outliers(stamps: Floats, limit: float) -> Floats:
    """Return stamps with NaN for each that lies far from two neighbours which agree."""
    stamps = stamps.copy()
    before, own, after = stamps[:-2], stamps[1:-1], stamps[2:]
    neighbours_agree = (after > before) & (after - before < limit)
    own[neighbours_agree & ((own < before - limit) | (own > after + limit))] = np.nan
    return stamps


def place(parts: Sequence[Part], packets: PacketStore) -> tuple[Floats, list[int]]:
    """Put an audio stream on the player's clock.

    Returns when each packet starts, and the position at which each of the parts begins.
    """
    starts = _start_seconds(packets)
    if len(parts) == 1:
        return starts, [0]
    lengths = _length_ticks(packets) * packets.tick_seconds
    # This is how far the clock jumps before each packet, and after the last.
    jumps = np.abs(np.concatenate([[0], np.diff(starts) - lengths[:-1], [0]]))
    # Streams are not interleaved exactly, so a join's place in the file only says where to look.
    places = np.searchsorted(_file_offsets(packets), [part.file_offset for part in parts[1:]])
    middles = [0, *((a + b + 1) // 2 for a, b in pairwise(places)), len(starts)]
    shifts, firsts = np.zeros(len(starts)), [0]
    for at, (previous, part) in enumerate(pairwise(parts)):
        step, near = part.shift_seconds - previous.shift_seconds, places[at]
        low = max(middles[at], near - _MAX_PACKETS_APART)
        nearby = np.arange(low, min(middles[at + 1], near + _MAX_PACKETS_APART) + 1)
        breaks = nearby[jumps[nearby] > abs(step) / 2]
        breaks = breaks if breaks.size else nearby[jumps[nearby] > _MIN_BREAK_SECONDS]
        if near == 0:  # The stream begins only in this part, or in a later one.
            first, has_jumped = 0, True
        elif breaks.size or abs(step) <= RESTART_SECONDS:
            first, has_jumped = int(min(breaks, key=lambda b: abs(b - near), default=near)), True
        else:  # This stream's clock runs on, though the lead's has jumped.
            rising = np.maximum.accumulate(starts + shifts)
            first, has_jumped = int(np.searchsorted(rising, part.start_seconds)), False
        firsts.append(max(firsts[-1], first))
        if has_jumped:
            shifts[firsts[-1] :] += step
    return starts + shifts, firsts


def _start_seconds(packets: PacketStore) -> Floats:
    """Return each packet's time on the container's clock. One with no stamp follows on."""
    ticks, lengths = np.array(packets.pts, np.float64), _length_ticks(packets)
    for at in np.flatnonzero(np.isnan(ticks)):
        ticks[at] = ticks[at - 1] + lengths[at - 1] if at else 0
    return ticks * packets.tick_seconds


def _length_ticks(packets: PacketStore) -> Floats:
    """Return how long each packet lasts. FFmpeg does not say for a stream that begins late."""
    lengths, ticks = np.array(packets.durations, np.float64), np.array(packets.pts, np.float64)
    stamped = np.flatnonzero(~np.isnan(ticks))
    if not lengths.all() and len(stamped) > 1:
        lengths[lengths == 0] = max(0, np.median(np.diff(ticks[stamped]) / np.diff(stamped)))
    return lengths


def _file_offsets(packets: PacketStore) -> NDArray[np.int64]:
    """Return where each packet lies. Those of unknown place were read with the one before."""
    return np.maximum.accumulate(np.array(packets.offsets, np.int64))


def _audio_goes_on(audio: Sequence[PacketStore], offsets: NDArray[np.int64], gap: Floats) -> bool:
    """Whether audio fills a gap between two video packets, given their offsets and times."""
    for packets in audio:
        between = _start_seconds(packets)[slice(*np.searchsorted(_file_offsets(packets), offsets))]
        if np.diff(np.sort(np.concatenate([gap, between.clip(*gap)]))).max() <= _JUMP_SECONDS:
            return True
    return False
