"""What tone mapping adds to a 720p clip, and how close the result is to the original."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

import av
import numpy as np
from numpy.typing import NDArray

from benchmarks.common import heading, paired_milliseconds, row
from raypipe import ClipLoader, ClipSpec, VideoReader
from tests.support.media.hdr import nits_of, write_hdr

_FRAMES = 250
_CRF = 20
_COMPARED_FRAMES = range(0, _FRAMES, 25)
_CLIPS = {
    "16 uniform frames": {},
    "16 frames, stride 4": {"sampler": "window", "stride": 4},
    "16 frames in a row": {"sampler": "window", "stride": 1},
    "16 uniform frames, unscaled": {"size": None},
}


def pictures_of(path: str) -> Iterator[NDArray[np.uint8]]:
    with av.open(path) as container:
        for frame in itertools.islice(container.decode(video=0), _FRAMES):
            yield frame.to_ndarray(format="rgb24", width=1280, height=720)


def added_time(path: str, settings: dict) -> str:
    ways = {}
    for tone_map in (False, True):
        loader = ClipLoader(ClipSpec(audio=None, tone_map=tone_map, **settings), "cpu")
        ways[tone_map] = functools.partial(loader, {"path": path, "key": "clip"})
        ways[tone_map]()
    milliseconds = paired_milliseconds(ways)
    return f"{milliseconds[True] / milliseconds[False] - 1:+.1%} of {milliseconds[False]:.0f} ms"


def levels_from_original(path: str, original: str, tone_map: bool) -> str:
    pictures = itertools.islice(pictures_of(original), 0, None, _COMPARED_FRAMES.step)
    with VideoReader(path, "cpu", tone_map=tone_map) as reader:
        differences = [
            np.abs(reader[number].numpy() - picture.astype(np.float32)).mean()
            for number, picture in zip(_COMPARED_FRAMES, pictures, strict=False)
        ]
    return f"{np.mean(differences):.1f}"


def distance_from_720p(path: str) -> int:
    with VideoReader(path, "cpu") as reader:
        return abs(reader.height - 720)


def report(paths: list[str], scratch: Path) -> None:
    original = min(paths, key=distance_from_720p)
    converted = {}
    for transfer in ("hlg", "pq"):
        path = scratch / f"{transfer}.mp4"
        write_hdr(path, map(nits_of, pictures_of(original)), transfer, _CRF)
        converted[transfer.upper()] = str(path)

    heading(f"CPU time that tone mapping adds to `{Path(original).stem[:13]}`", *_CLIPS)
    for name, path in (converted | {"The original": original}).items():
        row(name, *(added_time(path, settings) for settings in _CLIPS.values()))

    heading("Mean levels of 255 from the original", "Tone-mapped", "`tone_map=False`")
    for name, path in converted.items():
        row(name, *(levels_from_original(path, original, tone_map) for tone_map in (True, False)))
