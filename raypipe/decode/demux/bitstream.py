"""What the first bytes of a compressed picture say about it.

Containers do not mark which pictures nothing predicts from, and their key-frame marks can be
wrong. A packet that does not parse is never left out and never started from.
"""

import re
from collections.abc import Iterator

from raypipe.decode.demux import sps

# Traits of a packet. Plain integers, as they are combined once per packet.
ENTRY = 1  # decoding can start here
CLOSED = 2  # of an entry: its leading pictures need nothing earlier; of a leading picture: the same
DROPPABLE = 4  # nothing predicts from it
BIDIRECTIONAL = 8  # a B picture, so display order may differ from decode order
IRREGULAR = 16  # may not hold exactly one shown picture
DAMAGED = 32  # should hold a picture, and none can be found

START_CODE = b"\0\0\1"
_FIND_START_CODE = re.compile(START_CODE).search
_MAX_MPEG_HEADER_BYTES = 256
_PREFERRED_TRANSFER_MESSAGE = 147
_NO_PREFERRED_TRANSFER = b"\x93\x01\x02\x80"  # That message, its size, "unspecified" and the end.
_SEI_NUMBER = re.compile(rb"\xff*[^\xff]").match


def _start_codes(data: memoryview, needed_bytes: int) -> Iterator[tuple[int, int]]:
    """(where each start code begins, where what follows it does), if that much follows."""
    found = _FIND_START_CODE(data)
    while found and found.end() + needed_bytes <= len(data):
        yield found.span()
        found = _FIND_START_CODE(data, found.end())


class Bitstream:
    """Reads one stream's packets in decode order. This base trusts the container's marks."""

    def __init__(self, extradata: bytes, one_picture_per_packet: bool = True) -> None:
        self.headers = b""
        """The stream headers now in force, framed so that they can go in front of a packet."""
        self.formats: set[object] = set()
        """One member for each picture format met. With more than one, the size may change."""
        self.one_picture_per_packet = one_picture_per_packet
        self.preferred_transfer: int | None = None
        """Broadcast HLG states an ordinary transfer function in its header, and its own here."""
        self.transfer_reset = b""
        """If any picture prefers a transfer function: a framed message that takes that back."""
        self.new_extradata(extradata)

    def copy(self) -> "Bitstream":
        """Return a reader that knows the same headers, and learns of further ones by itself."""
        other = object.__new__(type(self))
        for name, value in vars(self).items():
            setattr(other, name, value.copy() if isinstance(value, set | dict) else value)
        return other

    def new_extradata(self, extradata: bytes) -> None:
        """Take note of headers that the container carries outside the packets."""

    def traits(self, data: memoryview, marked_key: bool) -> int:
        return ENTRY if marked_key else 0

    def for_hardware(self, data: bytes) -> bytes:
        """A packet as NVDEC's parser takes it."""
        return data

    def is_monochrome(self) -> bool:
        """Whether the stream has no colour, where FFmpeg's pixel format does not show that."""
        return False


def _sei_messages(payload: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the type and the body of each message in an SEI unit without its header."""
    payload = payload.replace(b"\0\0\3", b"\0\0")
    offset = 0
    while (kind := _SEI_NUMBER(payload, offset)) and (size := _SEI_NUMBER(payload, kind.end())):
        offset = size.end() + sum(size[0])
        yield sum(kind[0]), payload[size.end() : offset]


class _NalStream(Bitstream):
    """H.264 and HEVC, with start codes (MPEG-TS, AVI) or length prefixes (MP4, Matroska, FLV)."""

    _sei_header: bytes

    def __init__(self, extradata: bytes) -> None:
        self._length_bytes = 0
        self._parameter_sets: dict[bytes, int] = {}
        super().__init__(extradata)

    def _units(self, data: memoryview | bytes, whole: bool = False) -> Iterator[tuple[int, int]]:
        """(start, end) of each unit. Unless `whole`, a slice's end is not searched for."""
        size = len(data)
        if width := self._length_bytes:
            start = width
            while start + 2 <= size:
                end = start + int.from_bytes(data[start - width : start])
                if not start < end <= size:
                    return
                yield start, end
                start = end + width
            return
        found = _FIND_START_CODE(data)
        while found and (start := found.end()) + 2 <= size:
            found = None
            if whole or not self._is_slice(data[start]):
                found = _FIND_START_CODE(data, start)
            yield start, found.start() if found else size

    def _is_slice(self, first_byte: int) -> bool:
        raise NotImplementedError

    def _framed(self, unit: bytes) -> bytes:
        width = self._length_bytes
        return (len(unit).to_bytes(width) if width else START_CODE) + unit

    def _remember(self, unit: bytes, rank: int) -> None:
        """Replaying all parameter sets, by kind and then by age, leaves the newest of each id."""
        unit = unit.rstrip(b"\0")
        self._parameter_sets.pop(unit, None)
        self._parameter_sets[unit] = rank
        width = self._length_bytes
        headers = b"".join(
            self._framed(each)
            for each in sorted(self._parameter_sets, key=self._parameter_sets.__getitem__)
            if not width or len(each) < 1 << 8 * width
        )
        if headers != self.headers:
            self.headers = headers

    def _read_arrays(self, record: bytes, offset: int, count: int) -> int:
        """Read `count` units with 16-bit lengths from an avcC or hvcC record."""
        for _ in range(count):
            end = offset + 2 + int.from_bytes(record[offset : offset + 2])
            if len(unit := record[offset + 2 : end]) >= 2:
                self._note_header(unit)
            offset = end
        return offset

    def _note_header(self, unit: bytes) -> bool:
        """Remember a unit that later pictures depend on. False if it is not one."""
        raise NotImplementedError

    def _note_preferred_transfer(self, unit: bytes) -> None:
        for kind, body in _sei_messages(unit[len(self._sei_header) :]):
            if kind != _PREFERRED_TRANSFER_MESSAGE or not body:
                continue
            if len(self.formats) <= 1:  # A later format may be another recording's.
                self.preferred_transfer = body[0]
            self.transfer_reset = self._framed(self._sei_header + _NO_PREFERRED_TRANSFER)

    def _slice_traits(self, head: bytes, marked_key: bool) -> int:
        raise NotImplementedError

    def traits(self, data: memoryview, marked_key: bool) -> int:
        carries_headers, end = False, 0
        for start, end in self._units(data):
            if self._is_slice(data[start]):
                traits = self._slice_traits(bytes(data[start : start + 2]), marked_key)
                return traits & ~DROPPABLE if carries_headers else traits
            unit = bytes(data[start:end])
            carries_headers |= self._note_header(unit)
            if marked_key and unit.startswith(self._sei_header):
                self._note_preferred_transfer(unit)
        return IRREGULAR if end >= len(data) - 4 else DAMAGED

    def for_hardware(self, data: bytes) -> bytes:
        if not self._length_bytes:
            return data
        units = self._units(data, whole=True)
        return b"".join([b"\0" + START_CODE + data[start:end] for start, end in units])


def _h264_slice_type(first_byte: int) -> int | None:
    """0 for P, 1 for B, 2 for I. The header opens with two Exp-Golomb codes, the first one 0."""
    rest = f"{first_byte:08b}"[1:]
    zeros = rest.find("1")
    if first_byte < 0x80 or not 0 <= zeros <= 3:
        return None
    return (int(rest[zeros : 2 * zeros + 1], 2) - 1) % 5


_H264_SLICE_TYPES = [_h264_slice_type(first_byte) for first_byte in range(256)]


class _H264(_NalStream):
    _sei_header = b"\x06"

    def new_extradata(self, extradata: bytes) -> None:
        if extradata[:1] == b"\1" and len(extradata) >= 7:
            self._length_bytes = (extradata[4] & 3) + 1
            offset = self._read_arrays(extradata, 6, extradata[5] & 31)
            self._read_arrays(extradata, offset + 1, int.from_bytes(extradata[offset : offset + 1]))
        else:
            self.traits(memoryview(extradata), False)

    def is_monochrome(self) -> bool:
        found = {isinstance(each, bytes) and sps.is_monochrome(each) for each in self.formats}
        return found == {True}

    def _is_slice(self, first_byte: int) -> bool:
        return 1 <= first_byte & 31 <= 5

    def _note_header(self, unit: bytes) -> bool:
        kind = unit[0] & 31
        if kind == 7:
            self.formats.add(unit[1:].rstrip(b"\0"))
        # libavcodec works around old x264 bugs only if it has seen x264's version message.
        if kind in (7, 8) or (kind == 6 and b"x264 - core" in unit and len(self.formats) == 1):
            self._remember(unit, rank=kind if kind != 6 else 9)
            return True
        return False

    def _slice_traits(self, head: bytes, marked_key: bool) -> int:
        if head[0] & 31 == 5:
            return ENTRY | CLOSED
        slice_type = _H264_SLICE_TYPES[head[1]]
        direction = BIDIRECTIONAL if slice_type == 1 else 0
        if not head[0] & 0x60:
            return DROPPABLE | direction
        # Intra-refresh streams mark P pictures as key frames, but need several to recover.
        return ENTRY if marked_key and slice_type == 2 else direction


class _Hevc(_NalStream):
    _sei_header = b"\x4e\x01"
    _top_layer = 0

    def new_extradata(self, extradata: bytes) -> None:
        if len(extradata) >= 23 and not extradata.startswith((START_CODE, b"\0" + START_CODE)):
            self._length_bytes = (extradata[21] & 3) + 1
            offset = 23
            for _ in range(extradata[22]):
                count = int.from_bytes(extradata[offset + 1 : offset + 3])
                offset = self._read_arrays(extradata, offset + 3, count)
        else:
            self.traits(memoryview(extradata), False)

    def _is_slice(self, first_byte: int) -> bool:
        return first_byte >> 1 < 32

    def _note_header(self, unit: bytes) -> bool:
        kind = unit[0] >> 1
        if kind == 33 and len(unit) > 2:
            self.formats.add(unit.rstrip(b"\0"))
            self._top_layer = max(self._top_layer, unit[2] >> 1 & 7)
        if 32 <= kind <= 34:
            self._remember(unit, rank=kind)
        return 32 <= kind <= 34

    def _slice_traits(self, head: bytes, marked_key: bool) -> int:
        kind, layer = head[0] >> 1, (head[1] & 7) - 1
        if 16 <= kind <= 21:
            return ENTRY
        # A "sub-layer non-reference" picture may still serve higher temporal layers.
        droppable = kind <= 14 and kind % 2 == 0 and layer >= self._top_layer
        decodable_leading = kind in (6, 7)
        return (DROPPABLE if droppable else 0) | (CLOSED if decodable_leading else 0)


class _Mpeg12(Bitstream):
    def new_extradata(self, extradata: bytes) -> None:
        self.traits(memoryview(extradata + START_CODE + b"\0\0\0"), False)

    def traits(self, data: memoryview, marked_key: bool) -> int:
        closed, sequence_start = 0, None
        for start, offset in _start_codes(data, 3):
            code = data[offset]
            if code == 0xB3:
                sequence_start = start
                self.formats.add(bytes(data[offset + 1 : offset + 5]))
            elif code in (0xB8, 0x00) and sequence_start is not None:
                self.headers, sequence_start = bytes(data[sequence_start:start]), None
            if code == 0xB8 and offset + 5 <= len(data):
                closed = CLOSED if data[offset + 4] & 0x40 else 0
            elif code == 0x00:
                kind = data[offset + 2] >> 3 & 7
                return {1: ENTRY | closed, 3: DROPPABLE | BIDIRECTIONAL}.get(kind, 0)
        return IRREGULAR if len(data) <= _MAX_MPEG_HEADER_BYTES else DAMAGED


class _Mpeg4(Bitstream):
    _MAX_PLACEHOLDER_BYTES = 19  # a picture marked "not coded", for which nothing is shown

    def new_extradata(self, extradata: bytes) -> None:
        self.traits(memoryview(extradata + START_CODE + b"\xb6\0"), False)

    def traits(self, data: memoryview, marked_key: bool) -> int:
        has_headers = False
        for start, offset in _start_codes(data, 2):
            code = data[offset]
            if 0x20 <= code <= 0x2F:
                has_headers = True
                end = _FIND_START_CODE(data, offset)
                self.formats.add(bytes(data[offset : end.start() if end else len(data)]))
            elif code in (0xB3, 0xB6) and has_headers:
                self.headers, has_headers = bytes(data[:start]), False
            if code == 0xB6:
                traits = {0: ENTRY, 2: DROPPABLE | BIDIRECTIONAL}.get(data[offset + 1] >> 6, 0)
                return traits | IRREGULAR if len(data) <= self._MAX_PLACEHOLDER_BYTES else traits
        return IRREGULAR if len(data) <= _MAX_MPEG_HEADER_BYTES else DAMAGED


class _Vp8(Bitstream):
    def traits(self, data: memoryview, marked_key: bool) -> int:
        traits = 0 if data[0] & 0x10 else IRREGULAR  # a reference picture that is never shown
        if data[0] & 1:
            return traits
        self.formats.add(bytes(data[6:10]))
        return traits | ENTRY


class _Vp9(Bitstream):
    def traits(self, data: memoryview, marked_key: bool) -> int:
        bits = f"{int.from_bytes(bytes(data[:12]).ljust(12)):096b}"
        profile = int(bits[3] + bits[2], 2)
        at = 5 if profile == 3 else 4
        repeats_a_picture, is_inter, is_shown = (bit == "1" for bit in bits[at : at + 3])
        if repeats_a_picture:
            return 0
        is_superframe = data[-1] & 0xE0 == 0xC0
        traits = 0 if is_shown or is_superframe else IRREGULAR
        if is_inter:
            return traits
        colour_start = at + 28
        at = colour_start + 1 if profile >= 2 else colour_start
        is_rgb = bits[at : at + 3] == "111"
        at += 3 + (profile % 2 if is_rgb else 1 + 3 * (profile % 2))
        self.formats.add((profile, bits[colour_start : at + 32]))  # colour, width and height
        return traits | ENTRY


class _Av1(Bitstream):
    def new_extradata(self, extradata: bytes) -> None:
        self._find_sequence_header(memoryview(extradata)[4:])

    def _find_sequence_header(self, data: memoryview) -> None:
        offset = 0
        while offset + 2 < len(data) and data[offset] & 2:  # units that carry their own size
            start, size = offset, 0
            offset += 2 if data[offset] & 4 else 1
            for index, byte in enumerate(data[offset : offset + 8]):
                size |= (byte & 0x7F) << 7 * index
                offset += 1
                if byte < 0x80:
                    break
            if data[start] >> 3 & 15 == 1:
                self.headers = bytes(data[start : offset + size])
                return
            offset += size

    def traits(self, data: memoryview, marked_key: bool) -> int:
        if marked_key:
            self._find_sequence_header(data)
            self.formats.add(self.headers)
        return ENTRY if marked_key else 0


_READERS: dict[str, type[Bitstream]] = {
    "h264": _H264,
    "hevc": _Hevc,
    "mpeg1video": _Mpeg12,
    "mpeg2video": _Mpeg12,
    "mpeg4": _Mpeg4,
    "vp8": _Vp8,
    "vp9": _Vp9,
    "av1": _Av1,
}


def open_bitstream(codec: str, extradata: bytes, intra_only: bool) -> Bitstream:
    if codec in _READERS:
        return _READERS[codec](extradata)
    return Bitstream(extradata, one_picture_per_packet=intra_only)
