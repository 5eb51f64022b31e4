"""`Packer`: a manifest row in, a packed MP4 file out for each of its files."""

import heapq
import itertools
import math
import os
import tempfile
from array import array
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple, cast

import av
import numpy as np

from raypipe import heartbeat
from raypipe.arrays import as_numpy
from raypipe.clips.audio import whole_span
from raypipe.clips.file_cache import FileCache
from raypipe.clips.opening import OpenRow, RowSources, open_row
from raypipe.clips.pack_limits import span_of
from raypipe.clips.row_files import RowFile
from raypipe.clips.sampling import select_frames
from raypipe.clips.stretches import heard_seconds
from raypipe.clips.survey import source_metadata, video_facts
from raypipe.clips.timing import timing
from raypipe.config import ClipSpec, PackSpec
from raypipe.config.pack import clip_of_pack, clip_settings_of_pack
from raypipe.decode.cpu import Pixels
from raypipe.decode.decoder import Decoder
from raypipe.decode.demux.bitstream import open_bitstream
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.demux.packets import demux
from raypipe.decode.demux.source import Source
from raypipe.decode.demux.video_track import VideoTrack
from raypipe.decode.geometry import Framing
from raypipe.decode.packed.media import PackedMedia
from raypipe.decode.packed.table import ClipTable, SourceFacts, VideoFacts
from raypipe.decode.plan import OutputArray, plan_decode
from raypipe.errors import ConfigError, DecodeError, raise_if_out_of_memory
from raypipe.packing.audio import add_audio
from raypipe.packing.choice import FrameChoice, frames_of_span, selected_frames
from raypipe.packing.ready_audio import append_ready_audio
from raypipe.packing.video import (
    SourceFrames,
    VideoEncoder,
    packed_shape,
    psnr_db,
)
from raypipe.sample import ClipRequest, Row
from raypipe.storage.output_names import MAIN_SUFFIX

# The same input then gives the same bytes, and MP3 at a low rate is let in.
_MUXER_OPTIONS = {"fflags": "+bitexact", "strict": "experimental"}
_SETTINGS_IN_TABLE = {"short_side", "crf", "key_frame_interval", "max_fps", "audio"}


class _Part(NamedTuple):
    """What goes into one of a row's packed files."""

    file: RowFile
    media: MediaFile
    choice: FrameChoice | None
    sound: MediaFile | None
    """It has the same source as `media`, but may hold another stretch."""
    may_be_empty: bool


class Packer:
    """Packs rows, on any thread. Frames and sound stream through, so memory stays bounded."""

    def __init__(self, clip: ClipSpec, pack: PackSpec, decoder: Decoder) -> None:
        self.spec = clip_of_pack(clip_settings_of_pack(clip))
        self._pack, self._decoder = pack, decoder
        self._files = FileCache()

    def __call__(
        self, row: Row, sources: RowSources, folder: str | None, seconds: defaultdict[str, float]
    ) -> dict[str, Any]:
        """Write a packed file for each of a row's files, and return the record that names them.

        This takes over `sources`, and adds the time of each stage to `seconds`. The files are
        temporary ones in `folder`.
        """
        written = []
        with ExitStack() as open_files, ExitStack() as unless_done:
            with timing(seconds, "read"):
                _check_can_be_packed(sources)
                parts = self._parts_of(
                    row, open_files.enter_context(open_row(sources, self._files))
                )
            for part in parts:
                descriptor, path = tempfile.mkstemp(".mp4", "raypipe-", folder)
                os.close(descriptor)
                unless_done.callback(os.unlink, path)
                written.append(self._encode(part, path, seconds) | {"media": path})
            unless_done.pop_all()
        return _joined([part.file for part in parts], written)

    def _parts_of(self, row: Row, opened: OpenRow) -> list[_Part]:
        by_view = opened.indexed_by_view()
        selections = {}
        if self.spec.takes_only_times:
            selections = select_frames(self.spec, ClipRequest(row), by_view)
        sound_columns = opened.sound.file.columns if opened.sound else None
        sound = cast(MediaFile, opened.sound.media) if opened.sound else None
        parts = []
        for video in opened.videos:
            self._check_bit_depth(video.media.require_video())
            if selections:
                own = [selections[name] for name in video.file.spec.all_views]
                choice = selected_frames(video.indexed(), own)
            else:
                choice = frames_of_span(video.indexed(), self._pack.max_fps)
            own_sound = sound if video.file.columns == sound_columns else None
            parts.append(_Part(video.file, cast(MediaFile, video.media), choice, own_sound, False))
        if opened.sound and sound and (opened.has_separate_sound or not parts):
            parts.append(_Part(opened.sound.file, sound, None, sound, may_be_empty=bool(parts)))
        return parts

    def _encode(self, part: _Part, path: str, seconds: defaultdict[str, float]) -> dict[str, Any]:
        decoding_before = seconds["decode"]
        try:
            with timing(seconds, "encode"):
                return self._write(part, path, seconds)
        except av.FFmpegError as error:
            raise_if_out_of_memory(error)
            if isinstance(error, OSError):  # such as a full disk
                raise OSError(error.errno, error.strerror, path) from None
            cause = f"it cannot be encoded for a pack: {error.strerror}"
            raise DecodeError("unsupported", part.media.name, cause) from None
        finally:
            seconds["encode"] -= seconds["decode"] - decoding_before

    def _check_bit_depth(self, track: VideoTrack) -> None:
        if track.is_deep_grey and not self._pack.cut_to_8_bits:
            cause = f"it is {track.bit_depth}-bit grey video, and a pack holds only 8 lossy bits"
            remedy = "read it with clip.bit_depth: 16, or set pack.cut_to_8_bits"
            raise DecodeError("unsupported", track.name, f"{cause}; {remedy}")

    def _write(self, part: _Part, path: str, seconds: defaultdict[str, float]) -> dict[str, Any]:
        file, media, choice, sound, _ = part
        start, end = whole_span(file, sound or media)
        if file.row.get("end") is None:
            end = math.inf
        end = min(end, start + self._max_audio_seconds)
        track, origin = media.video, media.origin_seconds
        heard = origin + start, origin + end
        frames = encoder = audio = None
        with av.open(path, "w", "mp4", container_options=_MUXER_OPTIONS) as container:
            streams, zero = [], origin + max(0, start)
            if track and choice:
                shape = packed_shape(track.native_shape, self._pack.short_side)
                times = np.append(track.index.timeline.timestamps[choice.held], choice.end_seconds)
                frames = SourceFrames(track, choice.held, shape, self._decoder)
                encoder, zero = VideoEncoder(container, self._pack, shape, times), origin + times[0]
                streams.append(encoder.packets(frames, seconds))
            if sound:
                audio = add_audio(container, self._pack, sound, zero, heard)
            streams += [audio.packets()] if audio else []
            if not (streams or part.may_be_empty):
                raise DecodeError("out-of-range", media.name, "it has no audio to pack")
            for _, packet in heapq.merge(*streams, key=itemgetter(0)):
                container.mux(packet)
            audio_facts = audio.facts if audio else None

        arrays, video = _list_packets(path) if streams else ({}, None)
        if audio:
            arrays["audio_starts"] = np.array(audio.starts)
        source = self._source_facts(part)
        settings = self._pack.model_dump(include=_SETTINGS_IN_TABLE)
        if track and choice and track.needs_tone_mapping:
            settings["tone_map"] = self.spec.tone_map
        settings |= self._limits_of(part)
        table = ClipTable(settings, source, None, audio_facts, arrays)
        if choice and video:
            table = _with_video(table, media, choice, *video)
        _check_counts(media.name, arrays)
        with open(path, "ab") as packed:
            if sound and audio_facts:
                ready = append_ready_audio(packed, self._pack, sound, heard, audio_facts)
                table = replace(table, ready_audio=ready)
            packed.write(table.to_box())
        return _describe(file, media, choice, zero - origin) | {
            "psnr_db": _measure_loss(path, encoder.checked) if encoder else None,
            "decoder": frames.decoder_name if frames else "cpu",
            "fallback_reason": frames.fallback_reason if frames else "",
        }

    @property
    def _max_audio_seconds(self) -> float:
        return math.inf if self.spec.audio is None else heard_seconds(self.spec)

    def _limits_of(self, part: _Part) -> dict[str, Any]:
        """Return what a table has to say of the frames and the sound that are left out."""
        limits: dict[str, Any] = {}
        if self.spec.takes_only_times:
            limits["listed"] = True
        if self._max_audio_seconds < math.inf:
            limits["audio_seconds"] = self._max_audio_seconds
        if self.spec.audio is None:
            limits |= {"audio": None, "why_no_audio": "the pack was made with clip.audio: none"}
        elif part.sound is None:
            limits |= {"audio": None, "why_no_audio": "the pack took the sound from another file"}
        return limits

    def _source_facts(self, part: _Part) -> SourceFacts:
        media = part.media
        sound = part.sound or media
        return SourceFacts(
            span=span_of(part.file),
            video_stream=part.file.spec.video_stream,
            audio_stream=self.spec.audio_stream,
            has_audio=sound.has_audio,
            truncated=media.truncated,
            origin_seconds=media.origin_seconds,
            video_seconds=media.video_seconds,
            audio_seconds=sound.audio_seconds(),
            estimated_seconds=media.estimated_seconds,
        )


def _check_can_be_packed(row: RowSources) -> None:
    """An error closes the row's files."""
    with ExitStack() as stack:
        stack.callback(row.close)
        for source in row.sources:
            if ClipTable.read(source):
                raise DecodeError("unsupported", source.name, "it is packed; pack its source")
        columns = [column for file in row.files for column in file.columns]
        for column in columns:
            if columns.count(column) > 1:
                cause = (
                    f"a pack has one clip for the column {column!r}, and it is read at two offsets"
                )
                raise ConfigError(f"{cause}; give each of those views a path_column of its own")
        stack.pop_all()


def _joined(files: list[RowFile], written: list[dict[str, Any]]) -> dict[str, Any]:
    """Return a row's record. `path` names its main file, and the other files follow that."""
    own = (at for at, file in enumerate(files) if "path" in file.columns)
    # If nothing was read from `path`, it gets the file with the least to show by mistake.
    sounds = (at for at, file in enumerate(files) if not file.spec.all_views)
    main = next(itertools.chain(own, sounds), 0)
    record = dict(written[main])
    further_media = {}
    members: dict[str, str] = {}
    for at, file in enumerate(files):
        suffix = MAIN_SUFFIX
        if at != main:
            views = list(file.spec.all_views)
            suffix = f"{views[0]}.mp4" if views else "audio.m4a"
            further_media[suffix] = written[at]["media"]
        members |= {column: suffix for column in file.columns if column != "path"}
    losses = [each["psnr_db"] for each in written if each["psnr_db"] is not None]
    videos = [each for each in written if "first_frame" in each] or written
    return record | {
        "further_media": further_media,
        "members": members,
        "source_bytes": sum(each["source_bytes"] for each in written),
        "psnr_db": min(losses, default=None),
        "decoder": "nvdec" if all(each["decoder"] == "nvdec" for each in videos) else "cpu",
        "fallback_reason": max(each["fallback_reason"] for each in written),
    }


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


def _source_metadata(media: MediaFile) -> dict[str, Any]:
    """Return the source's rate, length and size. If only a span was read, estimate the length."""
    facts = source_metadata(media, with_video=True)
    seconds = media.estimated_seconds
    if seconds is None:
        return facts
    timeline = media.require_video().index.timeline
    fps = len(timeline) / float(timeline.duration - timeline.timestamps[0])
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
    file: RowFile, media: MediaFile, choice: FrameChoice | None, first_seconds: float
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
    # The span's share of the source is what the pack's size compares with.
    if span_of(file) or file.spec.takes_only_times:
        positions = track.index.positions[choice.held[0] : choice.held[-1] + 1]
        facts["source_bytes"] = int(np.array(track.packets.sizes)[positions].sum())
        if audio := media.audio:
            starts = audio.packet_seconds - media.origin_seconds
            is_heard = (starts >= first_seconds) & (starts < choice.end_seconds)
            facts["source_bytes"] += int(np.array(audio.packets.sizes)[is_heard].sum())
    return facts
