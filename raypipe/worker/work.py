"""The kinds of work that a child process can do. Each answers requests in order."""

import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self

from raypipe.clips.chunks import count_chunks
from raypipe.clips.finishing import Clip
from raypipe.clips.loader import ClipLoader
from raypipe.clips.ordered_map import ordered_map
from raypipe.clips.survey import survey_file
from raypipe.config import ClipSpec, Job, PackSpec
from raypipe.config.base import DecoderChoice
from raypipe.decode.decoder import Decoder, Frames, choose_decoder
from raypipe.decode.demux.source import Source
from raypipe.decode.forwarder import Forwarder
from raypipe.errors import DecodeError
from raypipe.packing.packer import Packer
from raypipe.sample import ClipRequest, Row, plain_row
from raypipe.shards.records import Record, RecordFormat, encode_sample
from raypipe.worker.messages import Answer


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

    def prepare(self, decoder: DecoderChoice) -> None:
        device = "cpu" if decoder == "cpu" else self.device
        self._loader = ClipLoader(
            self.spec, decoder, device, arrays="numpy", raw_frames=self.raw_frames
        )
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
            seconds, loader.seconds = loader.seconds, defaultdict(float)
            seconds["write"] = time.perf_counter() - start
            yield Answer(outcome, dict(seconds), dict(loader.warnings.given))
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

    def prepare(self, decoder: DecoderChoice) -> None:
        self._loader = ClipLoader(self.spec, "cpu", arrays="numpy")
        self._loader.prepare_audio()

    def answers(self, requests: Iterator[ClipRequest]) -> Iterator[Answer]:
        loader = self._loader
        for _, clip in loader.plan_each(requests, self.forwarder):
            outcome = clip if isinstance(clip, DecodeError) else PlannedRecord.of(clip)
            seconds, loader.seconds = loader.seconds, defaultdict(float)
            yield Answer(outcome, dict(seconds), dict(loader.warnings.given))


@dataclass
class PackClips:
    """Answers with a record that names each row's packed file, which the receiver has to remove."""

    spec: ClipSpec
    pack: PackSpec
    scratch_folder: str | None
    """Where those files go. The default is the node's temporary folder."""

    def prepare(self, decoder: DecoderChoice) -> None:
        chosen = Decoder(None) if self.spec.frames == 0 else choose_decoder(decoder, "cpu")
        self._packer, self._why_not_nvdec = (
            Packer(self.spec, self.pack, chosen),
            chosen.why_not_nvdec,
        )

    def answers(self, requests: Iterator[ClipRequest]) -> Iterator[Answer]:
        opened = ordered_map(lambda request: Source(request.row["path"]), requests, max_in_flight=2)
        for request, source in opened:
            outcome: Record | DecodeError
            try:
                outcome = self._pack(request.row, source.result())
            except DecodeError as error:
                outcome = error
            seconds, self._packer.seconds = self._packer.seconds, defaultdict(float)
            yield Answer(outcome, dict(seconds))

    def _pack(self, row: Row, source: Source) -> Record:
        descriptor, path = tempfile.mkstemp(".mp4", "raypipe-", self.scratch_folder)
        os.close(descriptor)
        with ExitStack() as stack:
            stack.callback(os.unlink, path)
            facts = self._packer(row, source, path)
            stack.pop_all()
        facts["fallback_reason"] = facts["fallback_reason"] or self._why_not_nvdec
        return facts | {"row": plain_row(row), "media": path}


@dataclass
class CountChunks:
    """Answers with the number of chunks that each row is to be split into."""

    spec: ClipSpec
    chunk_seconds: float
    is_auto: bool

    def prepare(self, decoder: DecoderChoice) -> None:
        pass

    def answers(self, requests: Iterator[ClipRequest]) -> Iterator[Answer]:
        for row, _ in requests:
            try:
                yield Answer(count_chunks(self.spec, row, self.chunk_seconds, self.is_auto), {})
            except DecodeError as error:
                yield Answer(error, {})


@dataclass
class Survey:
    """Answers with the facts about each row's file."""

    spec: ClipSpec

    def prepare(self, decoder: DecoderChoice) -> None:
        pass

    def answers(self, requests: Iterator[ClipRequest]) -> Iterator[Answer]:
        for row, _ in requests:
            try:
                yield Answer(survey_file(self.spec, row["path"]), {})
            except DecodeError as error:
                yield Answer(error, {})


Work = LoadClips | PlanClips | PackClips | CountChunks | Survey
