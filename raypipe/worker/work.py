"""The kinds of work that a child process can do. Each answers requests in order."""

import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from raypipe.clips.chunks import Length, measure_length
from raypipe.clips.loader import ClipLoader
from raypipe.clips.opening import RowSources
from raypipe.clips.ordered_map import ordered_map
from raypipe.clips.row_files import files_of
from raypipe.clips.source_notes import SourceNotes
from raypipe.clips.survey import Facts, survey_file
from raypipe.config import ClipSpec, Job, PackSpec
from raypipe.decode.demux.source import Source
from raypipe.decode.forwarder import Forwarder
from raypipe.errors import DecodeError
from raypipe.packing.packer import Packer
from raypipe.sample import ClipRequest, Row, plain_row
from raypipe.shards.records import Record, RecordFormat, encode_sample
from raypipe.storage.health import StoreHealth
from raypipe.worker.decoder_setup import DecoderSetup
from raypipe.worker.messages import Answer

# More threads than this would only wait for the GIL, or for a pack take more decoders' memory.
_MAX_CORES = 4


def _take_seconds(loader: ClipLoader) -> dict[str, float]:
    """Return the time spent on each stage since the last call."""
    seconds = loader.seconds
    loader.seconds = defaultdict(float)
    return dict(seconds)


@dataclass
class LoadClips:
    """Answers with each clip's sample. With `stored_as`, that is already encoded for a shard."""

    spec: ClipSpec
    device: str = "cpu"
    stored_as: RecordFormat | None = None
    raw_frames: bool = False
    """As `ClipLoader` takes it."""
    keeps_packs_on_nvdec: bool = False
    """Whether `auto` gives NVDEC a pack's clips, for an output that was begun in that way."""

    @classmethod
    def of(cls, job: Job, stored_as: RecordFormat | None = None) -> Self:
        return cls(job.clip, job.device, stored_as)

    def prepare(self, decoder: DecoderSetup, store_health: StoreHealth) -> None:
        if self.spec.frames == 0:
            decoder = DecoderSetup()
        device = "cpu" if decoder.choice == "cpu" else self.device
        connected = decoder.connect(device)
        chosen = connected.decoder
        if self.keeps_packs_on_nvdec:
            chosen = chosen._replace(takes_packs=True)
        self._threads = max(connected.decoders, min(connected.cores, _MAX_CORES))
        if not all(
            view.frames and (view.size or view.buckets) for view in self.spec.all_views.values()
        ):
            # Such a sample can be gigabytes, so as few as will do are in work at once.
            self._threads = decoder.engines_per_worker if chosen.gpu is not None else 1
        self._loader = ClipLoader(
            self.spec, "cpu", device, arrays="numpy", raw_frames=self.raw_frames
        )
        self._loader.use_decoder(chosen)
        self._loader.store_health = store_health
        if self.stored_as:
            self._loader.source_notes = SourceNotes()
        self._why_not_nvdec = self._loader.prepare()

    def answers(self, requests: Iterator[ClipRequest]) -> Iterator[Answer]:
        loader = self._loader
        for request, outcome in loader.load_each(requests, self._threads):
            start = time.perf_counter()
            if not isinstance(outcome, DecodeError):
                outcome["fallback_reason"] = outcome["fallback_reason"] or self._why_not_nvdec
                if self.stored_as:
                    outcome = encode_sample(outcome, request.row, self.stored_as)
            seconds = _take_seconds(loader)
            seconds["write"] = time.perf_counter() - start
            note = loader.source_notes and loader.source_notes.take(request.row["key"])
            yield Answer(outcome, seconds, dict(loader.warnings.given), note)
            del outcome  # It may be hundreds of megabytes, and the next clip is about to load.


@dataclass
class PlanClips:
    """Answers with a `Clip` for each row, which a trainer is to decode and finish."""

    spec: ClipSpec
    forwarder: Forwarder

    def prepare(self, decoder: DecoderSetup, store_health: StoreHealth) -> None:
        self._loader = ClipLoader(self.spec, "cpu", arrays="numpy")
        self._loader.store_health = store_health
        self._loader.prepare_audio()

    def answers(self, requests: Iterator[ClipRequest]) -> Iterator[Answer]:
        loader = self._loader
        for _, outcome in loader.plan_each(requests, self.forwarder):
            yield Answer(outcome, _take_seconds(loader), dict(loader.warnings.given))


@dataclass
class PackClips:
    """Answers with a record that names a row's packed files, which the receiver has to remove."""

    spec: ClipSpec
    pack: PackSpec
    scratch_folder: str | None
    """Where those files go. The default is the node's temporary folder."""

    def prepare(self, decoder: DecoderSetup, store_health: StoreHealth) -> None:
        if self.spec.frames == 0:
            decoder = DecoderSetup()
        connected = decoder.connect()
        self._packer = Packer(self.spec, self.pack, connected.decoder)
        self._why_not_nvdec = connected.decoder.why_not_nvdec
        # Encoding takes a core for each clip, and a GPU's workers may have several each.
        self._threads = min(connected.cores, _MAX_CORES * decoder.engines_per_worker)
        self._store_health = store_health

    def answers(self, requests: Iterator[ClipRequest]) -> Iterator[Answer]:
        cores = threading.Semaphore(self._threads)
        notes = SourceNotes()

        def pack_row(request: ClipRequest) -> Answer:
            seconds: defaultdict[str, float] = defaultdict(float)
            outcome: Record | DecodeError
            try:
                sources = RowSources.open(self._packer.spec, request.row, self._store_health)
                notes.add(request.row["key"], sources)
                with cores:
                    outcome = self._pack(request.row, sources, seconds)
            except DecodeError as error:
                outcome = error
            return Answer(outcome, dict(seconds), source_note=notes.take(request.row["key"]))

        # The one further thread fetches the next file.
        for _, answer in ordered_map(pack_row, requests, max_in_flight=self._threads + 1):
            yield answer.result()

    def _pack(self, row: Row, sources: RowSources, seconds: defaultdict[str, float]) -> Record:
        record = self._packer(row, sources, self.scratch_folder, seconds)
        record["fallback_reason"] = record["fallback_reason"] or self._why_not_nvdec
        return record | {"row": plain_row(row)}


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

    def prepare(self, decoder: DecoderSetup, store_health: StoreHealth) -> None:
        self._store_health = store_health

    def answers(self, requests: Iterator[ClipRequest]) -> Iterator[Answer]:
        for request in requests:
            survey = FileSurvey(self._contents(request.row), self._length(request.row))
            yield Answer(survey, {})

    def _contents(self, row: Row) -> Facts | DecodeError | None:
        if not row["wants_contents"]:
            return None
        try:
            return survey_file(self.spec, self._open(row["path"]))
        except DecodeError as error:
            return error

    def _length(self, row: Row) -> Length | None:
        if self.long_above_seconds is None:
            return None
        try:
            first = files_of(self.spec, row)[0]
            return measure_length(first, self._open(first.path), self.long_above_seconds)
        except DecodeError:
            return None  # Its rows stay whole, and fail when they are loaded.

    def _open(self, path: str) -> Source:
        return Source(path, store_health=self._store_health)


Work = LoadClips | PlanClips | PackClips | SurveyFiles
