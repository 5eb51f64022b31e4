"""The table at the end of a packed MP4 file. docs/packs.md describes its bytes.

It says where each packet lies, and which of the source's frames and times it stands for.
"""

import json
import struct
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from raypipe.config.audio import Channels
from raypipe.decode.demux.source import Source
from raypipe.errors import DecodeError

TABLE_VERSION = 1
_MAGIC = b"raypipe"
_FOOTER = struct.Struct(f">I{len(_MAGIC)}sB")
_MAX_TABLE_BYTES = 1 << 30
_ARRAY_TYPES = {
    "timestamps": "<f8",
    "held": "<i4",
    "video_offsets": "<i8",
    "video_sizes": "<i4",
    "video_ranks": "<i4",
    "video_traits": "u1",
    "audio_offsets": "<i8",
    "audio_sizes": "<i4",
    "audio_starts": "<f8",
}


class VideoFacts(NamedTuple):
    height: int
    width: int
    source_height: int
    source_width: int
    source_fps: float
    source_frames: int
    source_duration: float
    frames_before: int
    """The source's number for the first of `timestamps`."""
    is_counted: bool
    slack_seconds: float
    has_every_frame: bool
    """False if `max_fps` has left some out."""
    extradata: str


class AudioFacts(NamedTuple):
    decoder: str
    sample_rate_hz: int
    layout: str
    source_rate_hz: int
    is_mixed: bool
    """Whether the source's channels were mixed into one."""
    first_sample_seconds: float
    """What decodes before this is only the encoder's lead-in."""
    extradata: str


class ReadyAudioFacts(NamedTuple):
    """Where one mono copy of the sound lies in the file. See `ready_audio`."""

    channels: list[Channels]
    """The settings of `channels` that it serves."""
    start_seconds: float
    samples: int
    offset: int


class SourceFacts(NamedTuple):
    """What loading the row from the source found. Times are on the source's clock."""

    span: list[Any] | None
    """The row's start and end on this clock, and their unit, or None for a whole file."""
    video_stream: int | None
    audio_stream: int | None
    has_audio: bool
    truncated: bool
    origin_seconds: float
    video_seconds: float
    audio_seconds: float
    estimated_seconds: float | None
    """If only a span of the source was read, this is its length by its header."""


@dataclass(frozen=True)
class ClipTable:
    settings: dict[str, Any]
    """The `PackSpec`'s sizes and rates. `tone_map` is there if this clip's colours were mapped."""
    source: SourceFacts
    video: VideoFacts | None
    audio: AudioFacts | None
    arrays: dict[str, NDArray[Any]]
    ready_audio: tuple[ReadyAudioFacts, ...] = ()

    @property
    def holds_listed_frames(self) -> bool:
        """Whether it has only the frames at its row's `times`, and not all those of its span."""
        return bool(self.settings.get("listed"))

    def to_box(self) -> bytes:
        """Return an MP4 `free` box, which every other reader skips."""
        arrays = {name: np.asarray(each, _ARRAY_TYPES[name]) for name, each in self.arrays.items()}
        header = {name: facts and facts._asdict() for name, facts in self._facts().items()}
        if self.ready_audio:
            header["ready_audio"] = [facts._asdict() for facts in self.ready_audio]
        lengths = {name: len(array) for name, array in arrays.items()}
        text = json.dumps(header | {"settings": self.settings, "arrays": lengths}).encode()
        data = zlib.compress(b"".join([text, b"\n", *(each.tobytes() for each in arrays.values())]))
        data += _FOOTER.pack(len(data), _MAGIC, TABLE_VERSION)
        return struct.pack(">I4s", 8 + len(data), b"free") + data

    def _facts(self) -> dict[str, Any]:
        return {"source": self.source, "video": self.video, "audio": self.audio}

    @classmethod
    def read(cls, source: Source) -> Self | None:
        """Return a file's table, or None if it is not from a pack."""
        footer_start = source.size_bytes - _FOOTER.size
        footer = source.read_at(footer_start, _FOOTER.size)
        if footer[4:-1] != _MAGIC:
            return None
        size_bytes, _, version = _FOOTER.unpack(footer)
        if version > TABLE_VERSION:
            cause = "it was packed by a newer raypipe; upgrade to read it"
            raise DecodeError("unsupported", source.name, cause)
        try:
            packed, inflater = (
                source.read_at(footer_start - size_bytes, size_bytes),
                zlib.decompressobj(),
            )
            data = inflater.decompress(packed, _MAX_TABLE_BYTES)
            if not inflater.eof:
                raise ValueError("it stops early")
            return cls._parse(data)
        except (zlib.error, ValueError, KeyError, TypeError):
            raise DecodeError("unreadable", source.name, "its table is damaged") from None

    @classmethod
    def _parse(cls, data: bytes) -> Self:
        offset = data.index(b"\n") + 1
        header, arrays = json.loads(data[:offset]), {}
        for name, length in header["arrays"].items():
            arrays[name] = np.frombuffer(data, _ARRAY_TYPES[name], length, offset)
            offset += arrays[name].nbytes
        video = header["video"] and VideoFacts(**header["video"])
        audio = header["audio"] and AudioFacts(**header["audio"])
        ready = tuple(ReadyAudioFacts(**facts) for facts in header.get("ready_audio", ()))
        return cls(header["settings"], SourceFacts(**header["source"]), video, audio, arrays, ready)
