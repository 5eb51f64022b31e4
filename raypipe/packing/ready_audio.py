"""Adds ready audio to a packed file. `decode/packed/ready_audio.py` says what that is."""

import math
import struct
from typing import IO

import numpy as np

from raypipe.config import PackSpec
from raypipe.config.audio import AudioInput, Channels
from raypipe.decode.demux.audio_track import AudioTrack
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.packed import ready_audio
from raypipe.decode.packed.ready_audio import BLOCK_SAMPLES, RATE_HZ
from raypipe.decode.packed.table import AudioFacts, ReadyAudioFacts
from raypipe.errors import DecodeError
from raypipe.packing.audio import held_span

_BOX_HEADER = struct.Struct(">I4sQ")  # The size has 64 bits, as 37 hours of sound exceed 32.
# Each piece is placed by its own timestamps, which may be rounded, and so may begin with a click.
# Pieces of ten minutes spare nearly all clips that, and still bound the memory.
_PIECE_SAMPLES = 24_000 * BLOCK_SAMPLES
_ENCODED_SAMPLES = 1200 * BLOCK_SAMPLES
_TAIL_SECONDS = 0.1  # The last packet may decode to more than its stated length.
_MAX_PACKET_SECONDS = 1
_MAX_GAP_SECONDS = 60


def append_ready_audio(
    file: IO[bytes], pack: PackSpec, media: MediaFile, span: tuple[float, float], held: AudioFacts
) -> tuple[ReadyAudioFacts, ...]:
    """Write a `free` box for each copy of a span's sound, and return the facts about them.

    `held` describes the audio stream that the file already has.
    """
    assert media.audio
    start, end = held_span(media.audio, span)
    if _is_mostly_gaps(media.audio, start, end):
        return ()
    # The samples fall where those of a read from the source would.
    origin = media.origin_seconds
    start = origin + math.floor((start - origin) * RATE_HZ) / RATE_HZ
    samples = math.ceil((end + _TAIL_SECONDS - start) * RATE_HZ)
    copies = []
    for channels in _copies_to_make(pack, media.audio, held):
        box_offset = file.tell()
        facts = ReadyAudioFacts(channels, start, samples, box_offset + _BOX_HEADER.size)
        media.reset()  # AAC's noise generator then gives what it would in a read of the source.
        try:
            _write_box(file, media.audio, facts)
        except DecodeError:
            # The frames, and the sound away from the damage, can still be read, as in the source.
            file.truncate(box_offset)
            break
        copies.append(facts)
    return tuple(copies)


def _is_mostly_gaps(track: AudioTrack, start: float, end: float) -> bool:
    """A stray timestamp can make a clip last for hours, and a copy would hold all the silence."""
    edges = np.sort(np.append(track.packet_seconds.clip(start, end), end))
    sound_seconds = float(np.minimum(np.diff(edges), _MAX_PACKET_SECONDS).sum())
    return end - start - sound_seconds > max(sound_seconds, _MAX_GAP_SECONDS)


def _copies_to_make(pack: PackSpec, track: AudioTrack, held: AudioFacts) -> list[list[Channels]]:
    """Return, for each copy, the settings of `channels` that it serves."""
    # Sound at a rate this low is quick to decode, and a copy would be far larger than it.
    if pack.ready_audio is None or pack.audio != "copy" or track.sample_rate_hz <= RATE_HZ:
        return []
    if held.layout == "mono" and track.channels == 1:
        return [["auto", "mix", "first"]]
    if pack.ready_audio == "mono" or held.is_mixed:
        return [["auto"]]
    if pack.ready_audio == "first":
        return [["first"]]
    return [["auto"], ["first"]]


def _write_box(file: IO[bytes], track: AudioTrack, facts: ReadyAudioFacts) -> None:
    form = AudioInput(sample_rate_hz=RATE_HZ, channels=facts.channels[0])
    size_bytes = _BOX_HEADER.size + ready_audio.count_bytes(facts.samples)
    file.write(_BOX_HEADER.pack(1, b"free", size_bytes))
    for first in range(0, facts.samples, _PIECE_SAMPLES):
        count = min(_PIECE_SAMPLES, facts.samples - first)
        waveform = track.read(facts.start_seconds + first / RATE_HZ, count, form)
        for at in range(0, count, _ENCODED_SAMPLES):
            file.write(ready_audio.encode(waveform[at : at + _ENCODED_SAMPLES]))
