"""`ClipLoader`: a manifest row in, a sample out. No Ray inside."""

import functools
import os
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from raypipe import limits, pulse
from raypipe.audio import AudioFeatures, features_for
from raypipe.columns import COMPUTED_COLUMNS, Row, Sample, displaced_name
from raypipe.config import ClipSpec
from raypipe.config.base import DecoderChoice
from raypipe.decode.frames import FrameDecoder
from raypipe.decode.geometry import output_shape
from raypipe.decode.media import MediaFile
from raypipe.decode.source import Source
from raypipe.errors import DecodeError
from raypipe.manifest.keys import default_key
from raypipe.sampling import (
    BLACK,
    Selection,
    Span,
    generator_for,
    row_span,
    select_frames,
    span_seconds,
)

RowLike = str | os.PathLike[str] | Mapping[str, Any]
_SLOWEST_BYTES_PER_SECOND = 2e6  # of features and encoding, on a badly overloaded machine


class ClipLoader:
    """Loads the sample that `spec` describes. Picklable, and opens nothing until it is called.

    A sample depends on the spec, the row and the epoch alone. Its `video` and `audio` are on
    `device`; the other tensors are on the CPU. docs/output.md lists the keys and shapes.
    """

    def __init__(
        self,
        spec: ClipSpec | None = None,
        decoder: DecoderChoice = "auto",
        device: str | torch.device = "cpu",
    ) -> None:
        self.spec = ClipSpec() if spec is None else spec
        self._decode = FrameDecoder(decoder, device)
        self.seconds: defaultdict[str, float] = defaultdict(float)
        """Time spent so far to `read`, to `decode` and on `audio`."""

    def uses_nvdec(self) -> bool:
        """Whether NVDEC takes the files it can. Raises `GpuError` if it must and cannot."""
        return self.spec.frames != 0 and self._decode.uses_nvdec()

    def __call__(self, row: RowLike, epoch: int = 0) -> Sample:
        """Load one path, URL or manifest row. A bad file raises `DecodeError`."""
        row = _as_row(row)
        with ThreadPoolExecutor(1, "raypipe") as helpers:
            return self._begin(row, epoch, functools.partial(Source, row["path"]), helpers)()

    def map(self, rows: Iterable[RowLike], epoch: int = 0) -> Iterator[Sample | DecodeError]:
        """One result per row, in order. A bad file's error is yielded, not raised.

        Each file is fetched while the one before it decodes. On NVDEC, a clip's audio may also
        finish while the next clip decodes, so that the engine never waits for it.
        """
        lookahead = int(self.uses_nvdec())
        begun: deque[Callable[[], Sample] | DecodeError] = deque()
        with ThreadPoolExecutor(3, "raypipe") as helpers:
            fetches = ((row, helpers.submit(Source, row["path"])) for row in map(_as_row, rows))
            upcoming = next(fetches, None)
            while upcoming:
                (row, fetch), upcoming = upcoming, next(fetches, None)
                try:
                    begun.append(self._begin(row, epoch, fetch.result, helpers))
                except DecodeError as error:
                    begun.append(error)
                while len(begun) > (lookahead if upcoming else 0):
                    yield _outcome(begun.popleft())

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            elapsed = time.perf_counter() - start
            self.seconds[stage] += elapsed

    def _begin(
        self, row: Row, epoch: int, source: Callable[[], Source], helpers: ThreadPoolExecutor
    ) -> Callable[[], Sample]:
        """Decode the pictures. The function returned waits for the audio and gives the sample."""
        spec, on_nvdec = self.spec, self.uses_nvdec()
        with ExitStack() as stack:
            with self._timing("read"):
                media = MediaFile(
                    source(),
                    audio=spec.audio is not None,
                    video_stream=spec.video_stream,
                    keep_truncated=spec.keep_truncated,
                )
                stack.callback(media.close)
                selection = None
                if spec.frames != 0:
                    timeline = media.require_video().index.timeline
                    generator = generator_for(spec.seed, epoch, row["key"])
                    selection = select_frames(spec, row, timeline, generator)

            features = features_for(spec.audio) if spec.audio is not None else None
            spans = self._audio_spans(row, media, selection) if features else []
            self._check_size(media, selection, features, spans)
            compute_audio = functools.partial(self._audio, media, row, features, spans)
            if on_nvdec and features:
                audio: Future[Sample] = helpers.submit(compute_audio)
                stack.callback(audio.exception)  # the file must outlive its reader
                compute_audio = functools.partial(audio.result)
            with self._timing("decode"):
                pictures = self._pictures(media, selection)
            resources = stack.pop_all()

        def finish() -> Sample:
            with resources:
                return {**row, **pictures, **compute_audio(), "truncated": media.truncated}

        return finish

    def _check_size(
        self,
        media: MediaFile,
        selection: Selection | None,
        features: AudioFeatures | None,
        spans: list[Span],
    ) -> None:
        size_bytes = 0.0
        if selection:
            height, width = output_shape(self.spec.size, media.require_video().native_shape)
            size_bytes += selection.indices.size * 3 * height * width
        if features:
            size_bytes += 4 * len(spans) * _sample_count(features, spans[0])
        limits.check_bytes(media.name, size_bytes)
        pulse.allow(size_bytes / _SLOWEST_BYTES_PER_SECOND)

    def _without_single_window(self, values: torch.Tensor) -> torch.Tensor:
        return values if self.spec.windows > 1 else values[0]

    def _pictures(self, media: MediaFile, selection: Selection | None) -> Sample:
        if selection is None:
            return {"decoder": "cpu", "fallback_reason": ""}
        track, indices = media.require_video(), selection.indices
        frames = self._decode(track, indices.ravel().tolist(), self.spec.size, self.spec.fit)
        seconds = np.where(indices == BLACK, BLACK, track.index.timeline.timestamps[indices])
        arrays = {
            "video": frames.pixels.unflatten(0, indices.shape),
            "timestamps": torch.from_numpy(seconds),
            "frame_indices": torch.from_numpy(indices),
            "frame_valid": torch.from_numpy(selection.valid),
        }
        return {
            **{name: self._without_single_window(values) for name, values in arrays.items()},
            "decoder": frames.decoder,
            "fallback_reason": frames.fallback_reason,
        }

    def _audio_spans(self, row: Row, media: MediaFile, selection: Selection | None) -> list[Span]:
        if selection and selection.windows:
            return selection.windows
        has_span = row.get("start") is not None or row.get("end") is not None
        picture_seconds = media.video.duration_seconds if media.video else 0.0
        if has_span and self.spec.span_unit == "frames":
            return [span_seconds(self.spec, row, media.require_video().index.timeline)]
        if not (media.video or media.audio):
            raise DecodeError("unreadable", media.name, "it has neither sound nor video")
        sound_seconds = media.audio.end_seconds - media.origin_seconds if media.audio else 0.0
        if not has_span:
            return [Span(0, sound_seconds if sound_seconds > 0 else picture_seconds)]
        counts_from_end = any(float(row.get(name) or 0) < 0 for name in ("start", "end"))
        if counts_from_end and media.video:
            return [row_span(row, picture_seconds)]
        return [row_span(row, max(picture_seconds, sound_seconds))]

    def _audio(
        self, media: MediaFile, row: Row, features: AudioFeatures | None, spans: list[Span]
    ) -> Sample:
        if features is None:
            return {"has_audio": media.has_audio}
        with self._timing("audio"):
            rate, count = features.input.sample_rate_hz, _sample_count(features, spans[0])
            clips = []
            for span in spans:
                waveform = np.zeros(count, np.float32)
                if media.audio:
                    waveform = media.audio.read(
                        media.origin_seconds + span.start, count, features.input
                    )
                if self.spec.sampler == "window" and row.get("end") is not None:
                    # A padded window reaches past the row's span, where it must hear nothing.
                    end = span_seconds(self.spec, row, media.require_video().index.timeline).end
                    waveform[round((end - span.start) * rate) :] = 0
                clips.append(features(torch.from_numpy(waveform)))
            audio = self._without_single_window(torch.stack(clips))
            limits.check_bytes(media.name, audio.nbytes)
            return {"audio": audio.to(self._decode.device), "has_audio": media.has_audio}


def _sample_count(features: AudioFeatures, span: Span) -> int:
    count = round((span.end - span.start) * features.input.sample_rate_hz)
    return max(1, int(min(count, features.max_samples)))


def _outcome(begun: Callable[[], Sample] | DecodeError) -> Sample | DecodeError:
    try:
        return begun if isinstance(begun, DecodeError) else begun()
    except DecodeError as error:
        return error


def _as_row(row: RowLike) -> Row:
    given = row if isinstance(row, Mapping) else {"path": row}
    if not isinstance(given.get("path"), str | os.PathLike):
        raise TypeError("expected a path, a URL, or a row with a `path`")
    path = os.fspath(given["path"])
    columns = {
        displaced_name(name, given) if name in COMPUTED_COLUMNS else name: value
        for name, value in given.items()
    }
    for edge in ("start", "end"):
        if columns.get(edge) != columns.get(edge):  # NaN, which is how pandas says "none"
            del columns[edge]
    key = given.get("key")
    if key is None:
        key = default_key(os.path.basename(path), columns.get("start"), columns.get("end"))
    return {**columns, "key": key, "path": path}
