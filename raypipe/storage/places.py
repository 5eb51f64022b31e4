"""Where a video's bytes are, if they are not a file of their own.

A row's `path` is always text, such as `videos.tar::cats/1.mp4`. Reading a manifest makes it a
`VideoPath`, which also carries the video's place, so that no actor has to look that up.
"""

import hashlib
import io
from typing import IO, Any, NamedTuple, Protocol, Self

from raypipe.errors import DecodeError, FailureKind
from raypipe.sample import FilePath


class Place(Protocol):
    """An archive's `Member`, a Parquet file's `Cell`, `InMemory` or `Unavailable`."""

    @property
    def file(self) -> str:
        """The file that a node has to see in order to read it, or ""."""

    @property
    def stamp(self) -> str:
        """A text that is known without reading the video, and changes when it does, or else ""."""

    def open(self, path: str) -> IO[bytes]:
        """Return the video as a seekable file, or raise a `DecodeError` that names `path`."""


class VideoPath(FilePath):
    """A path that knows its place. Copying it as plain text loses only that short cut."""

    __slots__ = ("name", "place")
    place: Place
    name: str
    """What the video is called, apart from where it is kept. Its key is made of this."""

    @classmethod
    def of(cls, text: str, place: Place, name: str) -> Self:
        path = cls(text)
        path.place, path.name = place, name
        return path

    def __reduce__(self) -> tuple[Any, ...]:
        """The default way to pickle slots takes several times as long."""
        return _video_path, (str(self), self.place, self.name)


def _video_path(text: str, place: Place, name: str) -> VideoPath:
    return VideoPath.of(text, place, name)


class InMemory(NamedTuple):
    data: bytes
    file: str = ""
    stamp: str = ""

    def open(self, path: str) -> IO[bytes]:
        return io.BytesIO(self.data)


class Unavailable(NamedTuple):
    """Stands for a video that is already known to be absent or unreadable."""

    kind: FailureKind
    cause: str
    file: str = ""
    stamp: str = ""

    def open(self, path: str) -> IO[bytes]:
        raise DecodeError(self.kind, path, self.cause)


def path_of_bytes(data: bytes | bytearray | memoryview, name: str | None = None) -> VideoPath:
    """Name a video after its contents, so that different videos get different random draws."""
    digest = hashlib.sha256(data).hexdigest()[:16]
    return VideoPath.of(f"<bytes {digest}>", InMemory(bytes(data)), name or digest)
