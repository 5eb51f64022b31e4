"""A packed clip's ready audio: the sound at the presets' rate, which needs no decoder.

It is a row of blocks, each with 16-bit values and the size of their step. Unlike in plain PCM,
loud sound does not clip, and quiet sound keeps its detail.
"""

import numpy as np

from raypipe.audio.lengths import Floats, fit_length
from raypipe.decode.demux.source import Source
from raypipe.decode.packed.table import ReadyAudioFacts
from raypipe.errors import DecodeError

RATE_HZ = 16_000
BLOCK_SAMPLES = 400
_BLOCK = np.dtype([("step", "<f4"), ("values", "<i2", BLOCK_SAMPLES)])
_LARGEST_VALUE = 32_767
_SMALLEST_STEP = np.float32(1e-30)
_BLOCKS_AT_ONCE = 1200


def count_blocks(samples: int) -> int:
    return -(-samples // BLOCK_SAMPLES)


def count_bytes(samples: int) -> int:
    return count_blocks(samples) * _BLOCK.itemsize


def encode(waveform: Floats) -> bytes:
    """Return the blocks for a mono waveform. The last is filled up with silence."""
    blocks = np.empty(count_blocks(len(waveform)), _BLOCK)
    rows = fit_length(waveform, len(blocks) * BLOCK_SAMPLES).reshape(-1, BLOCK_SAMPLES)
    steps = np.maximum(np.abs(rows).max(axis=1) / _LARGEST_VALUE, _SMALLEST_STEP)
    blocks["step"] = steps
    blocks["values"] = np.round(rows / steps[:, None])
    return blocks.tobytes()


def read(source: Source, facts: ReadyAudioFacts, start_seconds: float, samples: int) -> Floats:
    """Return float32 (samples,) from a time on. Where the file holds nothing, it is 0."""
    first_sample = round((start_seconds - facts.start_seconds) * RATE_HZ)
    first_block, skipped = divmod(first_sample, BLOCK_SAMPLES)
    rows = np.zeros((count_blocks(skipped + samples), BLOCK_SAMPLES), np.float32)
    stop_block = min(first_block + len(rows), count_blocks(facts.samples))
    for block in range(max(first_block, 0), stop_block, _BLOCKS_AT_ONCE):
        count = min(_BLOCKS_AT_ONCE, stop_block - block)
        data = source.read_at(facts.offset + block * _BLOCK.itemsize, count * _BLOCK.itemsize)
        if len(data) < count * _BLOCK.itemsize:
            raise DecodeError("unreadable", source.name, "its ready audio stops early")
        blocks = np.frombuffer(data, _BLOCK)
        at = block - first_block
        np.multiply(blocks["values"], blocks["step"][:, None], out=rows[at : at + count])
    return rows.reshape(-1)[skipped : skipped + samples]
