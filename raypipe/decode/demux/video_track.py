"""A demuxed video stream: its packets, its format and its index."""

import copy
import math
import re
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from fractions import Fraction
from functools import cached_property, reduce
from operator import itemgetter, or_
from typing import NamedTuple

import av
import numpy as np
from av.video.stream import VideoStream

from raypipe import limits
from raypipe.decode.demux.bitstream import BIDIRECTIONAL, DAMAGED, ENTRY, IRREGULAR, open_bitstream
from raypipe.decode.demux.clock import Part, find_parts, guessed_positions
from raypipe.decode.demux.declared import display_matrix, dolby_only_profile
from raypipe.decode.demux.index import (
    FrameIndex,
    TimestampError,
    index_from_survey,
    index_from_timestamps,
    is_rising,
)
from raypipe.decode.demux.orientation import Orientation, frame_orientation
from raypipe.decode.demux.packets import Packet, PacketStore, new_packet
from raypipe.decode.demux.source import Source
from raypipe.decode.demux.sps import usual_format
from raypipe.decode.geometry import Framing, Shape, displayed_shape
from raypipe.decode.matrices import BT2020_MATRIX
from raypipe.decode.tone_mapping import (
    TRANSFER_NAMES,
    UNTAGGED,
    ToneMapping,
    tone_mapping_for,
)
from raypipe.errors import DecodeError, raise_if_out_of_memory

_FULL_RANGE = 2
_FINE_TICK = Fraction(1, 1000)
_PROGRESSIVE = (0, 1)  # field orders: unknown, progressive
_LEFT_SITED = ("h264", "hevc", "mpeg2video", "mpeg4")
_NO_DISPLAY_TIMES = ("avi", "asf")
_GREY_FORMAT = re.compile(r"(gray|ya)(8|(9|1\d)[bl]e)?")


class DecoderOptions(NamedTuple):
    """How a track is to be decoded. It cannot be changed once a frame has been decoded."""

    motion_vectors: bool = False
    deblock_below_side: float = math.inf
    """Frames whose short side is at least this are decoded without the loop filter."""
    tone_map: bool = True
    bit_depth: int = 8
    """That of the RGB frames, 8 or 16."""


class VideoTrack:
    """One video stream. Give it every packet with `add`. The rest is worked out on first use."""

    is_lossy_copy = False
    """Whether its frames only resemble the source's, so that they may be scaled inexactly."""

    def __init__(self, source: Source, stream: VideoStream, options: DecoderOptions) -> None:
        self.name = source.name
        self.options = options
        context = stream.codec_context
        if context is None:
            raise DecodeError("unsupported", self.name, "FFmpeg has no decoder for its video")
        self._stream, self._context = stream, context
        self._has_display_times = stream.container.format.name not in _NO_DISPLAY_TIMES
        self.tick = stream.time_base or Fraction(1, 25)
        # Copied now, because decoding changes the context.
        self.codec = context.codec.canonical_name
        self.pixel_format = context.pix_fmt or "unknown"
        self.matrix = context.colorspace
        self.full_range = context.color_range == _FULL_RANGE or self.pixel_format[:4] == "yuvj"
        self._stated_transfer = context.color_trc
        self._primaries = context.color_primaries
        self._header_aspect, extradata = Fraction(1), context.extradata or b""
        if self.codec == "h264" and not context.pix_fmt and (header := usual_format(extradata)):
            # FFmpeg has not decoded this stream, so its header is read here.
            self.full_range = self.full_range if header.full_range is None else header.full_range
            self.matrix = self.matrix if header.matrix is None else header.matrix
            if header.transfer != UNTAGGED:
                self._stated_transfer = header.transfer
            if header.primaries != UNTAGGED:
                self._primaries = header.primaries
            self.pixel_format = "yuvj420p" if self.full_range else "yuv420p"
            self._header_aspect = header.pixel_aspect or Fraction(1)
        is_mapped = options.tone_map and tone_mapping_for(self._stated_transfer, self._primaries)
        if is_mapped and self.matrix == UNTAGGED:
            self.matrix = BT2020_MATRIX
        self.interlaced = context.field_order not in _PROGRESSIVE
        self._declared = Shape(context.height, context.width)
        self._declared_aspect = stream.sample_aspect_ratio
        self._reorder_depth = context.reorder_depth
        self._pixel_aspects: dict[Shape, Fraction] = {}

        self.stated_fps = stream.average_rate
        self.packets = PacketStore(source, stream)
        self.pts, self.dts = self.packets.pts, self.packets.dts
        """The packets' timestamps on the player's clock, once `mend_clock` has been called."""
        self.bitstream = open_bitstream(self.codec, extradata, context.codec.intra_only)
        self._headers = [(0, self.bitstream.headers)]
        self._origin_ticks: int | None = None
        self._traits: list[int] = []
        self._hidden: set[int] = set()
        self._marked_corrupt: list[int] = []
        self._guessed: list[int] = []

        context.thread_count = 1  # parallel across files, which wastes nothing
        context.options = {"max_pixels": str(limits.MAX_CODED_PIXELS)}
        if self.codec == "hevc":  # its decoder otherwise passes over damage without a sign
            context.options["err_detect"] = "explode"
        if options.motion_vectors:
            context.options["flags2"] = "+export_mvs"
        if min(self._declared) >= options.deblock_below_side:
            context.options["skip_loop_filter"] = "all"

    def later_stretch(self, head: "VideoTrack") -> "VideoTrack":
        """Return an empty track of this stream, with the same decoder, to begin at a key frame.

        `head` holds the start of the stream, whose clock and headers it takes.
        """
        track = copy.copy(self)
        for name in ("index", "timestamps_are_trusted", "known_damage", "_first_frame"):
            vars(track).pop(name, None)
        track.packets = PacketStore(self.packets.source, self._stream)
        track.pts = track.packets.pts
        track.dts = track.packets.dts
        track.bitstream = head.bitstream.copy()
        track._headers = head._headers[:1]
        track._origin_ticks = head.packets.pts[head.index.positions[0]]
        track._traits = []
        track._hidden = set()
        track._marked_corrupt = []
        return track

    def add(self, packet: Packet) -> None:
        position = len(self.packets)
        self.packets.add(packet)
        if (marked_key := packet.is_keyframe) and packet.has_sidedata("new_extradata"):
            self.bitstream.new_extradata(bytes(packet.get_sidedata("new_extradata")))
        self._traits.append(self.bitstream.traits(memoryview(packet), marked_key))
        if self.bitstream.headers != self._headers[-1][1]:
            self._headers.append((position, self.bitstream.headers))
        if packet.is_discard:
            self._hidden.add(position)
        if packet.is_corrupt:
            self._marked_corrupt.append(position)

    def drop_incomplete_end(self, last_is_partial: bool) -> None:
        """Of a truncated stream, keep the packets up to the first that does not decode."""
        if last_is_partial:
            self._keep(len(self._traits) - 1)
        if entries := [at for at, traits in enumerate(self._traits) if traits & ENTRY][-2:]:
            damaged = set(self._marked_corrupt)
            deque(self.decode(range(entries[0], len(self._traits)), damaged), maxlen=0)
            self._keep(min((at for at in damaged if at >= entries[-1]), default=len(self._traits)))

    def _keep(self, count: int) -> None:
        self.packets.keep(count)
        del self._traits[count:]

    def mend_clock(self, is_mpeg: bool, audio: Sequence[PacketStore]) -> list[Part]:
        """Put each part of the file after the one before it, and return the parts. See `clock`."""
        keys = {at for at, traits in enumerate(self._traits) if traits & ENTRY}
        self._guessed = guessed_positions(self.packets) if is_mpeg else []
        parts = find_parts(
            self.packets, is_mpeg=is_mpeg, key_frames=keys, hidden=self._hidden, audio=audio
        )
        if len(parts) > 1:
            self.pts, self.dts = list(self.pts), list(self.dts)
        ends = [part.position for part in parts[1:]] + [len(self.packets)]
        for part, end in zip(parts[1:], ends[1:], strict=True):
            shift = round(part.shift_seconds / self.packets.tick_seconds)
            for stamps in (self.pts, self.dts):
                own = stamps[part.position : end]
                stamps[part.position : end] = [
                    None if each is None else each + shift for each in own
                ]
            if part.position in keys:
                self._hide_leading_frames(part.position, end)
        return parts

    def _hide_leading_frames(self, key: int, end: int) -> None:
        """Hide what is shown before a part's first key frame. It predicts from frames cut off."""
        for position in range(key + 1, end):
            own, first = self.pts[position], self.pts[key]
            if own is None or first is None or own > first:
                return
            self._hidden.add(position)

    def headers_at(self, position: int) -> bytes:
        """The stream headers that a decoder needs in order to start at this packet."""
        return self._headers[bisect_right(self._headers, position, key=itemgetter(0)) - 1][1]

    @property
    def unhidden_count(self) -> int:
        """The packets that no edit list leaves out."""
        return len(self._traits) - len(self._hidden)

    @property
    def has_left_sited_chroma(self) -> bool:
        """Whether 4:2:0 chroma lies on the even columns, as is usual for the codec."""
        return self.codec in _LEFT_SITED

    @property
    def _transfer(self) -> int:
        preferred = self.bitstream.preferred_transfer
        return preferred if preferred in TRANSFER_NAMES else self._stated_transfer

    @cached_property
    def _dolby_only_profile(self) -> str | None:
        return dolby_only_profile(self._stream, self.codec)

    @property
    def transfer_name(self) -> str:
        """The transfer function that the stream states, such as "bt709", "hlg" or "pq"."""
        if self._dolby_only_profile:
            return "dolby-vision"
        return TRANSFER_NAMES.get(self._transfer, "unknown")

    @property
    def needs_tone_mapping(self) -> bool:
        """Whether it would be washed out without, whatever the options say."""
        if self._dolby_only_profile:
            return True
        return tone_mapping_for(self._transfer, self._primaries) is not None

    @cached_property
    def tone_mapping(self) -> ToneMapping | None:
        """How its colours are to be converted, or None if they stay. May raise `DecodeError`."""
        if not self.options.tone_map:
            return None
        if self._dolby_only_profile:
            cause = f"it is Dolby Vision profile {self._dolby_only_profile}"
            remedy = "convert it to HDR10 first, or set tone_map to false to take wrong colours"
            message = f"{cause}, whose colours cannot be converted; {remedy}"
            raise DecodeError("unsupported", self.name, message)
        return tone_mapping_for(self._transfer, self._primaries)

    def tone_mapping_of(self, frame: av.VideoFrame) -> ToneMapping | None:
        """Return one frame's, as a broadcast or a joined file can change between HDR and not."""
        of_stream = self.tone_mapping  # This refuses a stream whose colours cannot be converted.
        if self.options.tone_map and self.format_changes:
            return tone_mapping_for(frame.color_trc, frame.color_primaries)
        return of_stream

    @cached_property
    def bit_depth(self) -> int:
        """The bits of each of the stream's own values."""
        if self.pixel_format == "unknown":
            return int(self._first_frame.format.components[0].bits)
        return int(av.VideoFormat(self.pixel_format).components[0].bits)

    @cached_property
    def is_grey(self) -> bool:
        """Whether it is coded as whole numbers with no colour."""
        return bool(_GREY_FORMAT.fullmatch(self.pixel_format)) or self.bitstream.is_monochrome()

    @property
    def is_deep_grey(self) -> bool:
        """Whether it is grey video of more than 8 bits, as depth maps are."""
        return self.bit_depth > 8 and self.is_grey

    @property
    def warnings(self) -> dict[str, str]:
        """By topic, what its frames lose that a user would not expect."""
        if not self.is_deep_grey or self.options.bit_depth != 8:
            return {}
        cause = f"{self.name}: its {self.bit_depth}-bit grey values are cut to 8 bits"
        return {"depth is cut": f"{cause}; to keep them, set bit_depth to 16"}

    @property
    def format_changes(self) -> bool:
        return len(self.bitstream.formats) > 1

    @cached_property
    def known_damage(self) -> set[int]:
        """Positions that do not parse, or at which the demuxer lost data.

        MPEG-TS reports the same where whole segments were joined, just ahead of a key frame.
        """
        damaged = {at for at, traits in enumerate(self._traits) if traits & DAMAGED}
        for position in self._marked_corrupt:
            if not any(traits & ENTRY for traits in self._traits[position + 1 : position + 3]):
                damaged.add(position)
        return damaged

    @cached_property
    def timestamps_are_trusted(self) -> bool:
        """Whether sorting by timestamp is sure to give the frames that a decoder would show."""
        pts = [stamp for stamp in self.pts if stamp is not None]
        traits = reduce(or_, set(self._traits), 0)
        if not traits & ENTRY or traits & IRREGULAR or not self.bitstream.one_picture_per_packet:
            return False
        if self.interlaced and self.codec in ("h264", "hevc"):  # a packet may hold one field
            return False
        if len(set(pts)) < len(self.packets):
            return False
        dts_steps = np.diff([stamp for stamp in self.dts if stamp is not None])
        if (dts_steps <= 0).any():
            return False
        # Where clips were joined, a key frame can be due before frames of the previous clip.
        is_key = (np.array(self._traits) & ENTRY).astype(bool)
        if (np.maximum.accumulate(pts) > pts)[is_key].any():
            return False
        reorders = traits & BIDIRECTIONAL or (self.codec == "hevc" and self._reorder_depth)
        # A muxer forces overlapping stamps apart by one tick, and may lose the display order then.
        if reorders and self.tick < _FINE_TICK and (dts_steps == 1).any():
            return False
        return not reorders or (self._has_display_times and not is_rising(pts))

    @cached_property
    def index(self) -> FrameIndex:
        limits.check_frame_size(self.name, *self._declared)
        if self.timestamps_are_trusted:
            index = index_from_timestamps(
                self.pts,
                self.packets.durations,
                self._traits,
                self._hidden,
                self.tick,
                self._origin_ticks,
            )
        else:
            index = self._survey()
        if index is None:
            raise DecodeError("unreadable", self.name, "its video stream shows no picture")
        return index

    @property
    def _extent_seconds(self) -> tuple[float, float]:
        """Where the video starts on the container's clock, and its length, without decoding."""
        if "index" in vars(self) or self.timestamps_are_trusted:
            return self.index.origin_seconds, self.index.timeline.duration
        stamps = self.pts if self._has_display_times else self.dts
        shown = [at for at in range(self._first_entry(), len(stamps)) if at not in self._hidden]
        known = [stamp for at in shown if (stamp := stamps[at]) is not None] or [0]
        if min(known) < known[0] and not self.bitstream.one_picture_per_packet:
            # Only decoding tells whether frames that are due before the first key frame are shown.
            return self.index.origin_seconds, self.index.timeline.duration
        ticks = max(max(known) - known[0] + self.packets.durations[-1], 1)
        return float(known[0] * self.tick), float(ticks * self.tick)

    @property
    def origin_seconds(self) -> float:
        return self._extent_seconds[0]

    @property
    def duration_seconds(self) -> float:
        return self._extent_seconds[1]

    def _first_entry(self) -> int:
        return next((at for at, traits in enumerate(self._traits) if traits & ENTRY), 0)

    def _survey(self) -> FrameIndex | None:
        """Decode everything once, to learn which packets show a frame and in what order."""
        first = self._first_entry()
        shown: list[int] = []
        entries = {first}
        damaged = set(self.known_damage)
        for position, frame in self.decode(range(first, len(self.packets)), damaged):
            if position not in self._hidden:
                shown.append(position)
                if frame.key_frame and self._traits[position] & ENTRY:
                    entries.add(position)
        if len(set(shown)) < len(shown):
            raise DecodeError("unsupported", self.name, "its packets hold several pictures each")
        if not shown:
            return None
        # Errors among the first key frame's leading frames come from starting mid-stream. Any
        # other frame that is lost would shift the number of every later frame.
        settled = sorted(shown)[:2][-1]
        lost = sorted(at for at in damaged - set(shown) - self._hidden if at > settled)
        if lost:
            raise DecodeError("unreadable", self.name, f"video packet {lost[0]} is damaged")
        stamps = self.pts if self._has_display_times else self.dts
        durations = self.packets.durations
        try:
            return index_from_survey(
                stamps, durations, self._traits, shown, sorted(entries), self.tick, self._guessed
            )
        except TimestampError as error:
            raise DecodeError("unreadable", self.name, str(error)) from None

    def decode(self, run: Sequence[int], damaged: set[int]) -> Iterator[tuple[int, av.VideoFrame]]:
        """Run libavcodec. Yields (position, frame) as shown, and adds to `damaged`."""
        self._context.flush_buffers()
        # libavcodec would keep one part's preferred transfer function for all later frames.
        reset = self.bitstream.transfer_reset if self.format_changes else b""
        for position, packet in self.packets.fetch(run):
            if reset and self._traits[position] & ENTRY:
                packet = new_packet(self.headers_at(position) + reset + bytes(packet))
            elif position == run[0] and len(self._headers) > 1:
                packet = new_packet(self.headers_at(position) + bytes(packet))
            elif position in self._hidden:  # libavcodec would withhold it, and its damage report
                packet = new_packet(bytes(packet))
            packet.pts = position
            yield from self._decode_packet(packet, position, damaged)
        yield from self._decode_packet(None, run[-1], damaged)

    def _decode_packet(
        self, packet: "Packet | None", position: int, damaged: set[int]
    ) -> Iterator[tuple[int, av.VideoFrame]]:
        try:
            frames = self._context.decode(packet)
        except av.FFmpegError as error:
            raise_if_out_of_memory(error)
            damaged.add(position)
            return
        if self.format_changes:
            stored = Shape(self._context.height, self._context.width)
            self._pixel_aspects.setdefault(stored, self._context.sample_aspect_ratio or Fraction(1))
        for frame in frames:
            if frame.pts is not None:
                if frame.is_corrupt:
                    damaged.add(frame.pts)
                yield frame.pts, frame

    @cached_property
    def _first_frame(self) -> av.VideoFrame:
        first = int(self.index.positions[0])
        for position, frame in self.decode(self.index.dependencies(first), set()):
            if position == first:
                return frame
        raise DecodeError("unreadable", self.name, "its first picture cannot be decoded")

    @cached_property
    def stored_shape(self) -> Shape:
        """The size of the first frame, as it is coded."""
        if self.format_changes or not all(self._declared):
            return Shape(self._first_frame.height, self._first_frame.width)
        return self._declared

    def pixel_aspect(self, stored: Shape) -> Fraction:
        """The width of a pixel over its height, in this stream's frames of the given size."""
        declared = self._declared_aspect
        if declared and stored == self._declared:
            return declared
        return self._pixel_aspects.get(stored, declared or self._header_aspect)

    @cached_property
    def orientation(self) -> Orientation:
        if self._stream.container.format.name.split(",")[0] not in ("mov", "matroska"):
            return Orientation()
        matrix = display_matrix(self._stream, self.codec)
        if matrix is None:
            return frame_orientation(self._first_frame)
        return Orientation.from_matrix(matrix)

    @property
    def native_shape(self) -> Shape:
        """The size at which a player shows the first frame."""
        stored = self.stored_shape
        return displayed_shape(stored, self.pixel_aspect(stored), self.orientation)

    @property
    def full_shape(self) -> Shape:
        """The size of the frames when none is asked for."""
        return self.native_shape

    def scaled_shape(self, framing: Framing, stored: Shape) -> Shape:
        """Return the size to which a frame of the `stored` size is scaled under a framing."""
        return framing.scaled_shape(stored, self.pixel_aspect(stored))
