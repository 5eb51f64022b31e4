"""The kinds of work that a child process can do. Each answers requests in order."""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from raypipe.clips.chunks import count_chunks
from raypipe.clips.loader import ClipLoader
from raypipe.clips.survey import survey_file
from raypipe.config import ClipSpec, Job
from raypipe.config.base import DecoderChoice
from raypipe.errors import DecodeError
from raypipe.sample import ClipRequest
from raypipe.shards.records import RecordFormat, encode_sample
from raypipe.worker.messages import Answer


@dataclass
class LoadClips:
    """Answers with each clip's sample. With `stored_as`, that is already encoded for a shard."""

    spec: ClipSpec
    device: str = "cpu"
    nvdec_threads: int = 1
    stored_as: RecordFormat | None = None

    @classmethod
    def of(cls, job: Job, stored_as: RecordFormat | None = None) -> Self:
        return cls(job.clip, job.device, job.decoders_per_actor, stored_as)

    def prepare(self, decoder: DecoderChoice) -> None:
        device = "cpu" if decoder == "cpu" else self.device
        self._loader = ClipLoader(self.spec, decoder, device, arrays="numpy")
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


Work = LoadClips | CountChunks | Survey
