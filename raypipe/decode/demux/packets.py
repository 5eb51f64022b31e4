"""One stream's packets, by position in decode order."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import chain, dropwhile
from typing import Any, TypeAlias

import av
from av.container import InputContainer
from av.stream import Stream

from raypipe import heartbeat
from raypipe.decode.demux.source import Source
from raypipe.errors import DecodeError

Packet: TypeAlias = "av.Packet[Any]"  # generic only to type checkers

KEPT_BYTES = 128 << 20
KEPT_PACKETS = 8192
"""A stream up to both sizes is read once and held. Later packets are read again on demand."""
_SEEK_MARGIN_SECONDS = 1
_MAX_PACKETS_READ_PAST = 256
MPEG_STREAMS = ("mpegts", "mpeg")
"""The containers that can be cut anywhere, and joined end to end."""
_MPEG_CLOCK_TICKS = 1 << 33  # Their clock wraps round to 0 after this, which is 26.5 hours.


def demux(container: InputContainer, streams: list[Stream]) -> Iterator[Packet]:
    """Yield the packets of these streams that hold data."""
    for packet in container.demux(streams) if streams else ():
        if packet.size:
            yield packet
        elif packet.pts is None and packet.dts is None and packet.pos is None:
            return  # PyAV's end marks, among which it fails if a stream has appeared mid-file


def new_packet(data: bytes) -> Packet:
    """Return a packet that FFmpeg has allocated, as its decoders read a little past the end."""
    packet: Packet = av.Packet(len(data))
    packet.update(data)
    return packet


class PacketStore:
    """Holds every packet's facts, and as many of the packets as the limits allow."""

    def __init__(self, source: Source, stream: Stream, hold: bool = True) -> None:
        """Without `hold`, only the facts are kept."""
        self.tick_seconds = float(stream.time_base or 1 / 25)
        self._max_kept = KEPT_PACKETS if hold else 0
        self._clock_wraps = stream.container.format.name in MPEG_STREAMS
        self._last_stamp: int | None = None
        self.pts: list[int | None] = []
        self.dts: list[int | None] = []
        self.durations = array("q")
        self.offsets = array("q")
        """Where each packet lies in the file, or -1 if that is unknown."""
        self.sizes = array("q")
        self._kept: list[Packet] = []
        self._total_bytes = 0
        self.source, self.stream_index = source, stream.index
        self._container: InputContainer | None = None

    def __len__(self) -> int:
        return len(self.pts)

    def add(self, packet: Packet) -> None:
        pts, dts = packet.pts, packet.dts
        if self._clock_wraps:
            dts, pts = self._unwrapped(dts), self._unwrapped(pts)
        self.pts.append(pts)
        # Sharing one number object saves megabytes in an hour of audio.
        self.dts.append(pts if dts == pts else dts)
        self.durations.append(packet.duration or 0)
        offset, size = packet.pos, packet.size
        self.offsets.append(-1 if offset is None else offset)
        self.sizes.append(size)
        self._total_bytes += size
        if self._total_bytes <= KEPT_BYTES and len(self._kept) < self._max_kept:
            self._kept.append(packet)

    def _unwrapped(self, stamp: int | None) -> int | None:
        """Count on across the clock's wrap. FFmpeg does so only in a file's first recording."""
        if stamp is None:
            return None
        if self._last_stamp is not None:
            stamp += round((self._last_stamp - stamp) / _MPEG_CLOCK_TICKS) * _MPEG_CLOCK_TICKS
        self._last_stamp = stamp
        return stamp

    def keep(self, count: int) -> None:
        """Forget all but the first `count` packets."""
        for column in (self.pts, self.dts, self.durations, self.offsets, self.sizes, self._kept):
            del column[count:]

    def fetch(self, positions: Sequence[int]) -> Iterator[tuple[int, Packet]]:
        """Yield (position, packet) for rising positions. Only one fetch may run at a time."""
        reread: Iterator[tuple[int, Packet]] | None = None
        at = -1
        for position in positions:
            heartbeat.beat()
            if position < len(self._kept):
                yield position, self._kept[position]
                continue
            if reread is None or position - at > _MAX_PACKETS_READ_PAST:
                reread = self._read_from(position)
            at, packet = next(found for found in reread if found[0] >= position)
            yield position, packet

    def _read_from(self, first: int) -> Iterator[tuple[int, Packet]]:
        """Seek where that leads to the very packets that were indexed; else count from the top."""
        try:
            position = first
            for packet in self._seek(first):
                if position == len(self) or packet.size != self.sizes[position]:
                    break
                yield position, packet
                position += 1
            self.close()
            # The packets that were indexed need not begin at the top of the file.
            ours = dropwhile(lambda each: 0 <= (each.pos or -1) < self.offsets[0], self._demux())
            for counted, packet in enumerate(ours):
                if counted >= len(self) or packet.size != self.sizes[counted]:
                    break
                if counted >= position:
                    yield counted, packet
        except av.InvalidDataError:
            pass
        raise DecodeError("unreadable", self.source.name, "the file changed while it was open")

    def _seek(self, position: int) -> Iterator[Packet]:
        pts, offset, size = self.pts[position], self.offsets[position], self.sizes[position]
        if pts is None or offset < 0:
            return iter(())
        container = self._open()
        stream = container.streams[self.stream_index]
        try:
            container.seek(pts - int(_SEEK_MARGIN_SECONDS / (stream.time_base or 1)), stream=stream)
        except (av.error.PermissionError, av.ArgumentError, av.InvalidDataError, av.EOFError):
            return iter(())  # FFmpeg's ways of saying that this file cannot seek
        packets = self._demux()
        for packet in packets:
            if (packet.pos, packet.size, packet.pts) == (offset, size, pts):
                return chain([packet], packets)
            if (packet.pos or 0) > offset:
                break
        return iter(())

    def _open(self) -> InputContainer:
        # Not the container that was indexed: a seek there would flush the other stream's decoder.
        self._container = self._container or self.source.open_container()
        return self._container

    def _demux(self) -> Iterator[Packet]:
        container = self._open()
        return demux(container, [container.streams[self.stream_index]])

    def close(self) -> None:
        if self._container:
            self._container.close()
            self._container = None
