"""The bytes of one media file, wherever they are, and FFmpeg's view of them."""

import errno
import functools
import io
import os
import stat
import struct
import threading
from typing import IO

import av
from av.container import InputContainer

from raypipe import heartbeat
from raypipe.decode.demux.sps import usual_format
from raypipe.errors import ConfigError, DecodeError, raise_if_out_of_memory
from raypipe.errors.redaction import public_path
from raypipe.storage import checksums, lfs, locations, remote, web
from raypipe.storage.archives.kinds import looks_like_archive
from raypipe.storage.health import StoreHealth
from raypipe.storage.lookup import check_pack_has_shard, place_of
from raypipe.storage.stamps import local_stamp, remote_stamp

SourceLike = str | os.PathLike[str] | bytes | bytearray | memoryview | IO[bytes]

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
# With no protocol allowed, a playlist or concat script posing as a video opens nothing else.
_OPEN_OPTIONS = {"protocol_whitelist": "none"}
_DIGESTED_BLOCKS = 8  # Outputs hold digests, so this is part of their format.


class Source:
    """Random access to a file that is opened once. Safe to read from several threads.

    What is wrong with this one file raises `DecodeError`. A failing disk or network does not.

    Args:
        source: A path, a URL, bytes or a file object.
        bytes_name: What messages call a source of bytes.
        store_health: Tells a URL that always fails from a store that is down. Without it, the
            store is taken to be down.

    Attributes:
        stamp: What `storage/stamps.py` describes, as it was when the file was opened.
    """

    def __init__(
        self,
        source: SourceLike,
        bytes_name: str = "<bytes>",
        *,
        store_health: StoreHealth | None = None,
    ) -> None:
        self._lock = threading.Lock()
        self._descriptor: int | None = None
        self._owned = True
        self.stamp = ""
        self._file: IO[bytes]
        if isinstance(source, str | os.PathLike):
            self.name = public_path(str(path := os.fspath(source)))
            with heartbeat.waiting_for_storage():
                self._file = self._open(path, store_health or StoreHealth())
        elif isinstance(source, bytes | bytearray | memoryview):
            self.name, self._file = bytes_name, io.BytesIO(source)
        elif hasattr(source, "read"):
            self.name = public_path(str(getattr(source, "name", "<file object>")))
            can_seek = hasattr(source, "seek") and getattr(source, "seekable", lambda: True)()
            self._owned = not can_seek
            self._file = io.BytesIO(source.read()) if self._owned else source
        else:
            raise TypeError(f"expected a path, URL, bytes or file object, not {source!r}")
        # Slicing bytes that are already in memory is several times as fast as reading them.
        file = self._file
        self._data = file.getvalue() if self._owned and isinstance(file, io.BytesIO) else None
        self._file.seek(0, os.SEEK_END)
        self.size_bytes = self._file.tell()
        self.identity: object = None
        """For a path or URL, this stays equal until the file changes. For bytes it is None."""
        if isinstance(source, str | os.PathLike):
            changed_ns = os.fstat(self._descriptor).st_mtime_ns if self._descriptor else None
            # Two links that differ only in a token may lead to two files, so `name` will not do.
            self.identity = (str(path), self.size_bytes, changed_ns, getattr(source, "place", None))
        if not self.size_bytes:
            self.close()
            raise DecodeError("empty", self.name, "the file is empty")
        head = self.read_at(0, 512)
        if lfs.is_lfs_pointer(head):
            self.close()
            raise DecodeError("unreadable", self.name, lfs.POINTER_CAUSE)
        # FFmpeg would play all the MPEG streams in a tar as one video.
        if looks_like_archive(head):
            self.close()
            cause = "it is an archive, not a video; give it as the manifest, or as the root"
            raise DecodeError("unreadable", self.name, cause)

    def _open(self, location: str, store_health: StoreHealth) -> IO[bytes]:
        try:
            return self._open_location(location, store_health)
        except DecodeError as error:
            if error.kind == "missing":
                check_pack_has_shard(location)
            raise

    def _open_location(self, location: str, store_health: StoreHealth) -> IO[bytes]:
        try:
            if place := place_of(location):
                self.stamp = place.stamp
                return place.open(self.name)
            if (path := locations.local_path(location)) is None:
                retrying = store_health.request_video
                file, version = remote.open_with_version(str(location), retrying=retrying)
                self.stamp = remote_stamp(file.seek(0, os.SEEK_END), version)
                return file
            # Without O_NONBLOCK, opening a named pipe would wait for a writer for ever.
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except ConfigError:
            raise
        except web.TooLargeError as error:
            raise DecodeError("too-large", self.name, str(error)) from None
        except ValueError as error:
            raise DecodeError("missing", self.name, f"not a valid location: {error}") from None
        except PermissionError as error:
            status = f" ({error.strerror})" if locations.is_web(location) else ""
            raise DecodeError("unreadable", self.name, f"permission denied{status}") from None
        except OSError as error:
            if error.errno not in _ABSENT:
                raise
            raise DecodeError("missing", self.name, "no such file") from None
        facts = os.fstat(descriptor)
        self.stamp = local_stamp(facts)
        if not stat.S_ISREG(facts.st_mode):
            os.close(descriptor)
            raise DecodeError("unreadable", self.name, "it is a folder or a device, not a file")
        if hasattr(os, "posix_fadvise"):  # lets the disk work while an earlier clip decodes
            os.posix_fadvise(descriptor, 0, remote.WHOLE_FILE_BYTES, os.POSIX_FADV_WILLNEED)
        self._descriptor = descriptor
        return open(descriptor, "rb", buffering=0)

    def read_at(self, offset: int, count: int) -> bytes:
        """Return up to `count` bytes from `offset`."""
        if not 0 <= offset < self.size_bytes:
            return b""
        if self._data is not None:
            heartbeat.beat()
            return self._data[offset : offset + count]
        with heartbeat.waiting_for_storage():
            if self._descriptor is not None:  # pread keeps no offset for a forked process to share
                return os.pread(self._descriptor, count, offset)
            with self._lock:
                self._file.seek(offset)
                return self._file.read(count)

    @functools.cached_property
    def mp4_boxes(self) -> list[tuple[int, int, bytes]]:
        """The start, end and kind of an MP4 file's outermost boxes."""
        boxes = []
        offset = 0
        while len(header := self.read_at(offset, 16)) >= 8:
            size, kind = struct.unpack_from(">I4s", header)
            if size == 1:  # The real size follows, in 64 bits.
                size = int.from_bytes(header[8:].ljust(8, b"\xff"))
            if size < 8:
                break
            boxes.append((offset, offset + size, kind))
            offset += size
        return boxes

    def digest(self) -> str:
        """Return the size and a checksum, which are the same for every copy of the file.

        Of a large file, only blocks from its beginning to its end are read, as a row may need just
        a second of an hour. Editing a video changes its size, or the index at one of its ends.
        """
        if self.size_bytes <= remote.WHOLE_FILE_BYTES:
            return f"{self.size_bytes} {checksums.crc32(self.read_at(0, self.size_bytes))}"
        last = (self.size_bytes - 1) // checksums.BLOCK_BYTES
        spread = [at * (last - 1) // (_DIGESTED_BLOCKS - 2) for at in range(_DIGESTED_BLOCKS - 1)]
        read = getattr(self._file, "read_uncached", self.read_at)
        blocks = []
        for number in [*spread, last]:
            with heartbeat.waiting_for_storage():
                blocks.append(read(number * checksums.BLOCK_BYTES, checksums.BLOCK_BYTES))
        return f"{self.size_bytes} {checksums.crc32(*blocks)}"

    def open_container(self, quickly: bool = True, audio: bool = True) -> InputContainer:
        """Open a demuxer with a read position of its own.

        With `quickly`, an MP4's H.264 streams may have no `pix_fmt`; `sps` then tells the format.
        Without `audio` as well, its audio streams are listed but not looked into.
        """
        if quickly and self.read_at(4, 4) == b"ftyp":
            allowed = {"codec_whitelist": _trial_decoders(audio)}
            container = self._open_container(_OPEN_OPTIONS | allowed)
            if all(map(_needs_no_decoding, container.streams.video)):
                return container
            container.close()
        return self._open_container(_OPEN_OPTIONS)

    def _open_container(self, options: dict[str, str]) -> InputContainer:
        try:
            return av.open(
                _Cursor(self),
                "r",
                container_options=options,
                metadata_errors="replace",
                buffer_size=1 << 16,
            )
        except av.FFmpegError as error:
            raise_if_out_of_memory(error)
            web_page = self.read_at(0, 256).lstrip().lower().startswith((b"<!doctype", b"<html"))
            cause = "it is a web page" if web_page else error.strerror
            raise DecodeError("unreadable", self.name, f"cannot open as media: {cause}") from None

    def close(self) -> None:
        self._descriptor = self._data = None
        if self._owned:
            self._file.close()


@functools.cache
def _trial_decoders(audio: bool) -> str:
    """List the decoders with which FFmpeg may try a stream's beginning when it opens a file."""
    names = (name for name in av.codecs_available if "264" not in name)
    return ",".join(sorted(name for name in names if audio or "aac" not in name))


def _needs_no_decoding(stream: av.VideoStream) -> bool:
    context = stream.codec_context
    if context is None or context.codec.canonical_name != "h264":
        return True
    found = usual_format(context.extradata or b"")
    return found is not None and found.shape == (context.height, context.width)


class _Cursor:
    """The file object that FFmpeg reads."""

    def __init__(self, source: Source) -> None:
        self._source, self._offset = source, 0
        # FFmpeg takes the extension as a hint. The rest might read as a protocol or a pattern.
        extension = os.path.splitext(source.name)[1]
        self.name = "media" + (extension if extension[1:].isalnum() else "")

    def read(self, count: int) -> bytes:
        data = self._source.read_at(self._offset, count)
        self._offset += len(data)
        return data

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        target = offset + (0, self._offset, self._source.size_bytes)[whence]
        if not 0 <= target < 1 << 62:
            return -errno.EINVAL
        self._offset = target
        return target

    def tell(self) -> int:
        return self._offset
