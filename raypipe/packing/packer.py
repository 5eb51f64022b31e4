"""`Packer`: a manifest row in, a packed MP4 file out."""

import heapq
import math
from array import array
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from operator import itemgetter
from typing import Any

import av
import numpy as np

from raypipe import heartbeat
from raypipe.arrays import as_numpy
from raypipe.clips.audio import whole_span
from raypipe.clips.opening import FileCache
from raypipe.clips.pack_limits import span_of
from raypipe.clips.sampling import has_span
from raypipe.clips.survey import source_metadata, video_facts
from raypipe.clips.timing import timing
from raypipe.config import ClipSpec, PackSpec
from raypipe.config.pack import clip_settings_of_pack
from raypipe.decode.cpu import Pixels
from raypipe.decode.decoder import Decoder
from raypipe.decode.demux.bitstream import open_bitstream
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.demux.packets import demux
from raypipe.decode.demux.seeking import stated_seconds
from raypipe.decode.demux.source import Source
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing
from raypipe.decode.packed.media import PackedMedia
from raypipe.decode.packed.table import ClipTable, SourceFacts, VideoFacts
from raypipe.decode.plan import OutputArray, plan_decode
from raypipe.errors import DecodeError, raise_if_out_of_memory
from raypipe.packing.audio import add_audio
from raypipe.packing.video import (
    FrameChoice,
    SourceFrames,
    VideoEncoder,
    choose_frames,
    packed_shape,
    psnr_db,
)
from raypipe.sample import Row

# The same input then gives the same bytes, and MP3 at a low rate is let in.
_MUXER_OPTIONS = {"fflags": "+bitexact", "strict": "experimental"}


class Packer:
    """Packs rows, on any thread. Frames and sound stream through, so memory stays bounded."""

    def __init__(self, clip: ClipSpec, pack: PackSpec, decoder: Decoder) -> None:
        self._spec = ClipSpec(audio="waveform", **clip_settings_of_pack(clip))
        self._pack, self._decoder = pack, decoder
        self._files = FileCache(self._spec)

    def __call__(
        self, row: Row, source: Source, path: str, seconds: defaultdict[str, float]
    ) -> dict[str, Any]:
        """Write a row's packed file, and return the facts about it.

        This takes over `source`, and adds the time of each stage to `seconds`.
        """
        with ExitStack() as stack:
            with timing(seconds, "read"):
                if ClipTable.read(source):
                    source.close()
                    raise DecodeError("unsupported", source.name, "it is packed; pack its source")
                media = stack.enter_context(self._files.open(row, source))
                assert isinstance(media, MediaFile)
                choice = None
                if self._spec.frames:
                    self._check_bit_depth(media.require_video())
                    choice = choose_frames(self._spec, self._pack, row, media)
            decoding_before = seconds["decode"]
            try:
                with timing(seconds, "encode"):
                    return self._write(row, media, choice, path, seconds)
            except av.FFmpegError as error:
                raise_if_out_of_memory(error)
                if isinstance(error, OSError):  # such as a full disk
                    raise OSError(error.errno, error.strerror, path) from None
                cause = f"it cannot be encoded for a pack: {error.strerror}"
                raise DecodeError("unsupported", media.name, cause) from None
            finally:
                seconds["encode"] -= seconds["decode"] - decoding_before

    def _check_bit_depth(self, track: VideoTrack) -> None:
        if track.is_deep_grey and not self._pack.cut_to_8_bits:
            cause = f"it is {track.bit_depth}-bit grey video, and a pack holds only 8 lossy bits"
            remedy = "read it with clip.bit_depth: 16, or set pack.cut_to_8_bits"
            raise DecodeError("unsupported", track.name, f"{cause}; {remedy}")

    def _write(
        self,
        row: Row,
        media: MediaFile,
        choice: FrameChoice | None,
        path: str,
        seconds: defaultdict[str, float],
    ) -> dict[str, Any]:
        start, end = whole_span(self._spec, row, media)
        end = math.inf if row.get("end") is None else end
        track, origin = media.video, media.origin_seconds
        frames = encoder = None
        with av.open(path, "w", "mp4", container_options=_MUXER_OPTIONS) as container:
            streams, zero = [], origin + start
            if track and choice:
                shape = packed_shape(track.native_shape, self._pack.short_side)
                times = np.append(track.index.timeline.timestamps[choice.held], choice.end_seconds)
                frames = SourceFrames(track, choice.held, shape, self._decoder)
                encoder, zero = VideoEncoder(container, self._pack, shape, times), origin + times[0]
                streams.append(encoder.packets(frames, seconds))
            audio = add_audio(container, self._pack, media, zero, (origin + start, origin + end))
            streams += [audio.packets()] if audio else []
            if not streams:
                raise DecodeError("out-of-range", media.name, "it has no audio to pack")
            for _, packet in heapq.merge(*streams, key=itemgetter(0)):
                container.mux(packet)
            audio_facts = audio.facts if audio else None

        arrays, video = _list_packets(path)
        if audio:
            arrays["audio_starts"] = np.array(audio.starts)
        source = self._source_facts(row, media)
        settings = self._pack.model_dump(exclude={"channels", "cut_to_8_bits", "tone_map"})
        if track and choice and track.needs_tone_mapping:
            settings["tone_map"] = self._spec.tone_map
        table = ClipTable(settings, source, None, audio_facts, arrays)
        if choice and video:
            table = _with_video(table, media, choice, *video)
        _check_counts(media.name, arrays)
        with open(path, "ab") as file:
            file.write(table.to_box())
        return _describe(row, media, choice, zero - origin) | {
            "psnr_db": _measure_loss(path, encoder.checked) if encoder else None,
            "decoder": frames.decoder_name if frames else "cpu",
            "fallback_reason": frames.fallback_reason if frames else "",
        }

    def _source_facts(self, row: Row, media: MediaFile) -> SourceFacts:
        return SourceFacts(
            span=span_of(self._spec, row),
            video_stream=self._spec.video_stream,
            audio_stream=self._spec.audio_stream,
            has_audio=media.has_audio,
            truncated=media.truncated,
            origin_seconds=media.origin_seconds,
            video_seconds=media.video_seconds,
            audio_seconds=media.audio_seconds(),
            estimated_seconds=None if media.is_whole else _estimated_seconds(media),
        )


def _list_packets(path: str) -> tuple[dict[str, Any], tuple[int, int, bytes] | None]:
    """Read the new file back. Returns its packets' arrays, and the video's size and extradata."""
    lists: defaultdict[str, array[int]] = defaultdict(lambda: array("q"))
    video = None
    with av.open(path, container_options={"ignore_editlist": "1"}) as container:
        for stream in container.streams.video:
            video = stream.height, stream.width, stream.codec_context.extradata or b""
        bitstream = open_bitstream("h264", video[2] if video else b"", intra_only=False)
        for packet in demux(container, list(container.streams)):
            heartbeat.beat()
            lists[f"{packet.stream.type}_offsets"].append(packet.pos or 0)
            lists[f"{packet.stream.type}_sizes"].append(packet.size)
            if packet.stream.type == "video":
                lists["video_ranks"].append(packet.pts or 0)
                lists["video_traits"].append(
                    bitstream.traits(memoryview(packet), packet.is_keyframe)
                )
    arrays = {name: np.array(values) for name, values in lists.items()}
    if video:
        arrays["video_ranks"] = arrays["video_ranks"].argsort().argsort()
    return arrays, video


def _with_video(
    table: ClipTable, media: MediaFile, choice: FrameChoice, height: int, width: int, header: bytes
) -> ClipTable:
    track, listed = media.require_video(), choice.listed
    timeline = track.index.timeline
    table.arrays["timestamps"] = timeline.timestamps[listed.start : listed.stop]
    table.arrays["held"] = choice.held - listed.start
    facts = VideoFacts(
        height=height,
        width=width,
        **_source_metadata(media),
        frames_before=track.index.frames_before + listed.start,
        is_counted=track.index.is_counted,
        slack_seconds=timeline.slack_seconds,
        has_every_frame=choice.has_every_frame,
        extradata=header.hex(),
    )
    return replace(table, video=facts)


def _estimated_seconds(media: MediaFile) -> float:
    return stated_seconds(media.container) or max(media.video_seconds, media.audio_seconds())


def _source_metadata(media: MediaFile) -> dict[str, Any]:
    """Return the source's rate, length and size. If only a span was read, estimate the length."""
    facts = source_metadata(media, with_video=True)
    if media.is_whole:
        return facts
    timeline = media.require_video().index.timeline
    fps = len(timeline) / float(timeline.duration - timeline.timestamps[0])
    seconds = _estimated_seconds(media)
    estimates = {"source_frames": round(seconds * fps), "source_duration": seconds}
    return facts | estimates | {"source_fps": fps}


def _check_counts(name: str, arrays: dict[str, Any]) -> None:
    """A packet that the muxer had dropped would give all later ones the wrong frame or time."""
    for stored, meant in [("video_sizes", "held"), ("audio_sizes", "audio_starts")]:
        if len(arrays.get(stored, ())) != len(arrays.get(meant, ())):
            raise DecodeError("unsupported", name, "an MP4 file cannot hold all its packets")


def _measure_loss(path: str, exact: dict[int, Pixels]) -> float:
    """Read some frames back as a sample would, and compare them with what was encoded."""
    with closing(Source(path)) as source:
        table = ClipTable.read(source)
        assert table
        track = PackedMedia(source, table, audio=False).require_video()
        numbers = table.arrays["held"][list(exact)].tolist()
        output = OutputArray.of(numbers, Framing(track.stored_shape, "stretch", track.orientation))
        lossy = Decoder(None).decode(plan_decode(track, output)).pixels()
    return round(psnr_db(np.stack(list(exact.values())), as_numpy(lossy)), 2)


def _describe(
    row: Row, media: MediaFile, choice: FrameChoice | None, first_seconds: float
) -> dict[str, Any]:
    """Return what the pack's index and the clip's JSON file say of its source."""
    facts: dict[str, Any] = {"source_has_audio": media.has_audio, "first_seconds": first_seconds}
    facts["source_bytes"] = media.size_bytes
    if not (choice and (track := media.video)):
        return facts
    facts |= video_facts(track) | {"first_frame": track.index.frames_before + int(choice.held[0])}
    if not media.is_whole:  # Only a stretch was read, so the whole file's length is unknown.
        fps = _source_metadata(media)["source_fps"]
        facts |= {"source_fps": fps, "source_frames": None, "source_duration": None}
    if has_span(row):  # The span's share of the source is what the pack's size compares with.
        positions = track.index.positions[choice.held[0] : choice.held[-1] + 1]
        facts["source_bytes"] = int(np.array(track.packets.sizes)[positions].sum())
        if audio := media.audio:
            starts = audio.packet_seconds - media.origin_seconds
            is_heard = (starts >= first_seconds) & (starts < choice.end_seconds)
            facts["source_bytes"] += int(np.array(audio.packets.sizes)[is_heard].sum())
    return facts
