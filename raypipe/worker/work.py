"""The kinds of work that a child process can do. Each answers requests in order."""

import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from raypipe.clips.chunks import Length, measure_length
from raypipe.clips.finishing import Clip
from raypipe.clips.loader import ClipLoader
from raypipe.clips.ordered_map import ordered_map
from raypipe.clips.survey import Facts, survey_file
from raypipe.config import ClipSpec, Job, PackSpec
from raypipe.config.base import DecoderChoice
from raypipe.decode.decoder import Decoder, Frames, choose_decoder
from raypipe.decode.demux.source import Source
from raypipe.decode.forwarder import Forwarder
from raypipe.errors import DecodeError
from raypipe.packing.packer import Packer
from raypipe.sample import ClipRequest, Row, plain_row
from raypipe.shards.records import Record, RecordFormat, encode_sample
from raypipe.storage.health import StoreHealth
from raypipe.worker.messages import Answer


def _take_seconds(timed: ClipLoader | Packer) -> dict[str, float]:
    """Return the time spent on each stage since the last call."""
    seconds = timed.seconds
    timed.seconds = defaultdict(float)
    return dict(seconds)


@dataclass
class LoadClips:
    """Answers with each clip's sample. With `stored_as`, that is already encoded for a shard."""

    spec: ClipSpec
    device: str = "cpu"
    nvdec_threads: int = 1
    stored_as: RecordFormat | None = None
    raw_frames: bool = False
    """As `ClipLoader` takes it."""

    @classmethod
    def of(cls, job: Job, stored_as: RecordFormat | None = None) -> Self:
        return cls(job.clip, job.device, job.decoders_per_actor, stored_as)

    def prepare(self, decoder: DecoderChoice, store_health: StoreHealth) -> None:
        device = "cpu" if decoder == "cpu" else self.device
        self._loader = ClipLoader(
            self.spec, decoder, device, arrays="numpy", raw_frames=self.raw_frames
        )
        self._loader.store_health = store_health
        self._why_not_nvdec = self._loader.prepare()

    def answers(self, requests: Iterator[ClipRequest]) -> Iterator[Answer]:
        loader = self._loader
        threads = self.nvdec_threads if loader.uses_nvdec() else 1
        for request, outcome in loader.load_each(requests, threads):
            start = time.perf_counter()
            if not isinstance(outcome, DecodeError):
                outcome["fallback_reason"] = outcome["fallback_reason"] or self._why_not_nvdec
                if self.stored_as:
                    outcome = encode_sample(outcome, request.row, self.stored_as)
            seconds = _take_seconds(loader)
            seconds["write"] = time.perf_counter() - start
            yield Answer(outcome, seconds, dict(loader.warnings.given))
            del outcome  # It may be hundreds of megabytes, and the next clip is about to load.


class PlannedRecord(dict[str, Any]):
    """A `clip`, with the `decoder` and the `fallback_reason` that Ray's metrics count."""

    @classmethod
    def of(cls, clip: Clip) -> Self:
        if isinstance(clip.video, Frames):
            return cls(clip=clip, decoder="cpu", fallback_reason=clip.video.fallback_reason)
        return cls(clip=clip, decoder="nvdec", fallback_reason="")


@dataclass
class PlanClips:
    """Answers with a `PlannedRecord` for each clip, which a trainer is to decode and finish."""

    spec: ClipSpec
    forwarder: Forwarder

    def prepare(self, decoder: DecoderChoice, store_health: StoreHealth) -> None:
        self._loader = ClipLoader(self.spec, "cpu", arrays="numpy")
        self._loader.store_health = store_health
        self._loader.prepare_audio()

    def answers(self, requests: Iterator[ClipRequest]) -> Iterator[Answer]:
        loader = self._loader
        for _, clip in loader.plan_each(requests, self.forwarder):
            outcome = clip if isinstance(clip, DecodeError) else PlannedRecord.of(clip)
            yield Answer(outcome, _take_seconds(loader), dict(loader.warnings.given))


@dataclass
class PackClips:
    """Answers with a record that names each row's packed file, which the receiver has to remove."""

    spec: ClipSpec
    pack: PackSpec
    scratch_folder: str | None
    """Where those files go. The default is the node's temporary folder."""

    def prepare(self, decoder: DecoderChoice, store_health: StoreHealth) -> None:
        chosen = Decoder(None) if self.spec.frames == 0 else choose_decoder(decoder, "cpu")
        self._packer = Packer(self.spec, self.pack, chosen)
        self._why_not_nvdec = chosen.why_not_nvdec
        self._store_health = store_health

    def answers(self, requests: Iterator[ClipRequest]) -> Iterator[Answer]:
        def open_source(request: ClipRequest) -> Source:
            return Source(request.row["path"], store_health=self._store_health)

        for request, source in ordered_map(open_source, requests, max_in_flight=2):
            outcome: Record | DecodeError
            try:
                outcome = self._pack(request.row, source.result())
            except DecodeError as error:
                outcome = error
            yield Answer(outcome, _take_seconds(self._packer))

    def _pack(self, row: Row, source: Source) -> Record:
        descriptor, path = tempfile.mkstemp(".mp4", "raypipe-", self.scratch_folder)
        os.close(descriptor)
        with ExitStack() as stack:
            stack.callback(os.unlink, path)
            facts = self._packer(row, source, path)
            stack.pop_all()
        facts["fallback_reason"] = facts["fallback_reason"] or self._why_not_nvdec
        return facts | {"row": plain_row(row), "media": path}


class FileSurvey(NamedTuple):
    """What a survey has found out about one file."""

    contents: Facts | DecodeError | None = None
    """What the file holds, or why it is broken. It is None if that was not asked for."""
    length: Length | None = None
    """It is None if it was not asked for, or if the file is short or cannot be read."""


@dataclass
class SurveyFiles:
    """Answers with a `FileSurvey` of each row's file. A row says whether it `wants_contents`."""

    spec: ClipSpec
    long_above_seconds: float | None = None
    """If this is set, the files that are longer get their length measured."""

    def prepare(self, decoder: DecoderChoice, store_health: StoreHealth) -> None:
        self._store_health = store_health

    def answers(self, requests: Iterator[ClipRequest]) -> Iterator[Answer]:
        for request in requests:
            survey = FileSurvey(self._contents(request.row), self._length(request.row))
            yield Answer(survey, {})

    def _contents(self, row: Row) -> Facts | DecodeError | None:
        if not row["wants_contents"]:
            return None
        try:
            return survey_file(self.spec, self._open(row))
        except DecodeError as error:
            return error

    def _length(self, row: Row) -> Length | None:
        if self.long_above_seconds is None:
            return None
        try:
            return measure_length(self.spec, row, self._open(row), self.long_above_seconds)
        except DecodeError:
            return None  # Its rows stay whole, and fail when they are loaded.

    def _open(self, row: Row) -> Source:
        return Source(row["path"], store_health=self._store_health)


Work = LoadClips | PlanClips | PackClips | SurveyFiles
