"""The same calls, to be made on decord2 and on raypipe's layer. Each gives plain values."""

from importlib import import_module

import numpy as np


def plain(array):
    facts = type(array).__name__, tuple(array.shape), str(array.dtype), repr(array.ctx)
    return facts, array.asnumpy()


def raised_by(call):
    try:
        call()
    except (IndexError, StopIteration) as error:
        return type(error).__name__
    return None


def video(module, path, size):
    decord = import_module(module)
    reader = decord.VideoReader(path, ctx=decord.cpu(0), num_threads=1, **size)
    arrays = [reader.next(), reader[5], reader.next(), reader[-1], reader[10:40:7]]
    arrays += [reader.get_batch(np.array([60, 2, 2, -3])), reader.next()]
    for move, amount in ((reader.seek_accurate, 33), (reader.skip_frames, 3), (reader.seek, 0)):
        move(amount)
        arrays.append(reader.next())
    errors = [
        raised_by(call) for call in (lambda: reader[len(reader)], lambda: reader[-1], reader.next)
    ]
    times = [reader.get_frame_timestamp(at) for at in (3, [1, 2], range(3))]
    facts = len(reader), round(reader.get_avg_fps(), 4), reader.get_key_indices(), errors
    return list(map(plain, arrays)), times, facts


def audio(module, path, options):
    reader = import_module(module).AudioReader(path, **options)
    return (
        len(reader),
        reader.duration(),
        [plain(reader[at]) for at in (7, slice(5, 50), slice(None))],
    )


def both(module, path):
    sounds, frames = import_module(module).AVReader(path, sample_rate=16000)[30:45]
    return [sound.asnumpy() for sound in sounds], frames.asnumpy()
