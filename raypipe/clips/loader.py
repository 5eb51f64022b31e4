"""`ClipLoader`: a manifest row in, a sample out. No Ray inside."""

import functools
import io
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from raypipe import heartbeat, limits
from raypipe.arrays import Array, is_array, with_numpy
from raypipe.audio import features_for
from raypipe.clips.audio import audio_spans, compute_audio, sample_count
from raypipe.clips.opening import Opener
from raypipe.clips.sampling import Selection, generator_for, select_frames
from raypipe.clips.video import Pictures, decode_pictures, picture_bytes
from raypipe.config import ClipSpec
from raypipe.config.base import DecoderChoice
from raypipe.decode.decoder import FrameDecoder
from raypipe.decode.demux.media import MediaFile
from raypipe.decode.demux.source import Source
from raypipe.decode.tolerance import cheapest_frames
from raypipe.errors import ConfigError, DecodeError
from raypipe.manifest.keys import default_key
from raypipe.sample import COMPUTED_COLUMNS, Row, Sample, displaced_name
from raypipe.synthetic import write_clip

if TYPE_CHECKING:
    import torch

    from raypipe.transforms.pipeline import Finisher

RowLike = str | os.PathLike[str] | Mapping[str, Any]
_SLOWEST_BYTES_PER_SECOND = 2e6  # of features and encoding, on a badly overloaded machine
_Begun = Callable[[], Sample] | DecodeError
_Opened = tuple[MediaFile, Selection | None]
_building_lock = threading.Lock()


class ClipLoader:
    """Loads the sample that `spec` describes. Picklable, and opens nothing until it is called.

    A sample depends on the spec, the row and the epoch alone. Its pictures, audio and motion are
    on `device`; the other tensors are on the CPU. docs/output.md lists the keys and shapes.
    With `arrays="numpy"`, torch is loaded only if the spec or the decoder needs it.
    """

    def __init__(
        self,
        spec: ClipSpec | None = None,
        decoder: DecoderChoice = "auto",
        device: "str | torch.device" = "cpu",
        *,
        arrays: Literal["torch", "numpy"] = "torch",
    ) -> None:
        self.spec = ClipSpec() if spec is None else spec
        self._decode = FrameDecoder(decoder, device)
        self._opener = Opener(self.spec)
        if arrays not in ("torch", "numpy"):
            raise ConfigError(f"arrays should be 'torch' or 'numpy', not {arrays!r}")
        self._arrays = arrays
        self._finisher: Finisher | None = None
        self.seconds: defaultdict[str, float] = defaultdict(float)
        """Time spent so far to `read`, to `decode`, on `audio`, and to `augment`, flow included."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_finisher": None}

    def uses_nvdec(self) -> bool:
        """Whether NVDEC takes the files it can. Raises `GpuError` if it must and cannot."""
        return self.spec.frames != 0 and self._decode.uses_nvdec()

    def prepare(self) -> str:
        """Look for the GPU, and load what the spec needs, now instead of at the first clip.

        Gives the reason, if `auto` has taken the CPU.
        """
        self.uses_nvdec()
        self._get_finisher()
        if self.spec.audio is not None:  # some load torch, which no clip's deadline should cover
            features_for(self.spec.audio)(np.zeros(1, np.float32))
        return self._decode.why_not_nvdec

    def _get_finisher(self) -> "Finisher | None":
        spec = self.spec
        if self._arrays == "torch" or spec.changes_values or spec.transform is not None:
            from raypipe.transforms.pipeline import Finisher  # which loads torch

            with _building_lock:
                self._finisher = self._finisher or Finisher(spec, self._decode.device)
        return self._finisher

    def __call__(self, row: RowLike, epoch: int = 0) -> Sample:
        """Load one path, URL or manifest row. A bad file raises `DecodeError`."""
        row = as_row(row)
        return self._load(row, epoch, row["path"])

    def _load(self, row: Row, epoch: int, file: str | bytes) -> Sample:
        with ThreadPoolExecutor(1, "raypipe") as helpers:
            opening = functools.partial(self._open, row, epoch, lambda: Source(file))
            return self._begin(row, epoch, opening, helpers, keep_open=False)()

    def map(
        self, rows: Iterable[RowLike], epoch: int = 0, threads: int = 1
    ) -> Iterator[Sample | DecodeError]:
        """One result per row, in order. A bad file's error is yielded, not raised.

        Each file is fetched while the one before it decodes. On NVDEC, a clip's audio may also
        finish while the next clip decodes, so that the engine never waits for it. With `threads`,
        that many clips decode at once, each on a decoder of its own.
        """
        lookahead = threads if threads > 1 or self.uses_nvdec() else 0
        with (
            ThreadPoolExecutor(2 * threads + 1, "raypipe") as helpers,
            ThreadPoolExecutor(threads, "raypipe-decoder") as decoders,
        ):

            def begin(row: Row, opened: Callable[[], _Opened]) -> _Begun:
                try:
                    return self._begin(row, epoch, opened, helpers, keep_open=True)
                except DecodeError as error:
                    return error

            begun: deque[Callable[[], _Begun]] = deque()
            fetches = ((row, helpers.submit(Source, row["path"])) for row in map(as_row, rows))
            upcoming = next(fetches, None)
            while upcoming:
                (row, fetch), upcoming = upcoming, next(fetches, None)
                if lookahead:
                    # Demuxing too is kept off the decoders' threads.
                    opened = helpers.submit(self._open, row, epoch, fetch.result)
                    begun.append(decoders.submit(begin, row, opened.result).result)
                else:
                    opening = functools.partial(self._open, row, epoch, fetch.result)
                    begun.append(functools.partial(begin, row, opening))
                while len(begun) > (lookahead + bool(lookahead) if upcoming else 0):
                    yield _outcome(begun.popleft()())

    def blank(self, example: Row) -> Sample:
        """A sample of zeros, to stand where a clip has failed.

        Where the spec leaves a shape open, it is that of a short generated clip. Empty if a
        user's sampler cannot work with that clip. A `transform` sees the columns of `example`.
        """
        write_clip(file := io.BytesIO(), seconds=0.4, height=64, width=64)
        relaxed = self.spec.model_copy(update={"pad": "repeat", "video_stream": None})
        loader = ClipLoader(relaxed, "cpu", self._decode.device, arrays=self._arrays)
        loader._finisher = self._get_finisher()
        row = as_row(example)
        row |= dict.fromkeys(row.keys() & {"start", "end"})
        row |= {name: [0] for name in ("times", "indices") if name == relaxed.sampler}
        try:
            sample = loader._load(row, 0, file.getvalue())
        except DecodeError:
            return {}
        for array in filter(is_array, sample.values()):
            array[...] = 0
        # The example's own columns must not pass for another row's.
        sample |= {name: _nothing_like(sample[name]) for name in row.keys() & sample.keys()}
        return sample | {"has_audio": False, "decoder": ""}

    @contextmanager
    def _timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            elapsed = time.perf_counter() - start
            self.seconds[stage] += elapsed

    def _open(self, row: Row, epoch: int, source: Callable[[], Source]) -> _Opened:
        spec = self.spec
        with self._timing("read"), ExitStack() as stack:
            media = self._opener.open(row, source())
            stack.callback(media.close)
            selection = None
            if spec.frames != 0:
                index = media.require_video().index
                tolerance = spec.tolerance_seconds
                move = functools.partial(cheapest_frames, index, tolerance) if tolerance else None
                generator = generator_for(spec.seed, epoch, row["key"])
                selection = select_frames(spec, row, index.timeline, generator, move)
            stack.pop_all()
        return media, selection

    def _begin(
        self,
        row: Row,
        epoch: int,
        opened: Callable[[], _Opened],
        helpers: ThreadPoolExecutor,
        keep_open: bool,
    ) -> Callable[[], Sample]:
        """Decode the pictures. The function returned waits for the audio and gives the sample."""
        spec, on_nvdec = self.spec, self.uses_nvdec()
        media, selection = opened()
        with ExitStack() as stack:

            @stack.push
            def let_go(failure: type[BaseException] | None, *_: object) -> None:
                if keep_open and not failure:
                    self._opener.release(row, media)
                else:
                    media.close()

            size_bytes = picture_bytes(spec, media.require_video(), selection) if selection else 0
            sound: Callable[[], Array] | None = None
            if spec.audio is not None:
                features, spans = features_for(spec.audio), audio_spans(spec, row, media, selection)
                size_bytes += 4 * len(spans) * sample_count(spec, features, spans[0])
                sound = self._timing("audio")(
                    functools.partial(compute_audio, spec, row, media, features, spans)
                )
            limits.check_bytes(media.name, size_bytes)
            heartbeat.allow(size_bytes / _SLOWEST_BYTES_PER_SECOND)
            if on_nvdec and sound:
                audio: Future[Array] = helpers.submit(sound)
                stack.callback(audio.exception)  # the file must outlive its reader
                sound = audio.result
            pictures = None
            if selection:
                generator = generator_for(spec.seed, epoch, row["key"], "framing")
                with self._timing("decode"):
                    track = media.require_video()
                    pictures = decode_pictures(spec, self._decode, track, selection, generator)
            resources = stack.pop_all()

        def finish() -> Sample:
            with resources:
                audio = sound() if sound else None
            with self._timing("augment"):
                return self._assemble(row, epoch, media, pictures, audio)

        return finish

    def _assemble(
        self,
        row: Row,
        epoch: int,
        media: MediaFile,
        pictures: Pictures | None,
        audio: "Array | None",
    ) -> Sample:
        arrays = dict(pictures.arrays) if pictures else {}
        if audio is not None:
            arrays["audio"] = audio
        finisher = self._get_finisher()
        if finisher and self.spec.changes_values:
            finisher.finish_arrays(arrays, pictures, epoch, row["key"])
        facts = {"frames_counted": True, "decoder": "cpu", "fallback_reason": ""}
        sample = {
            **row,
            **{
                name: each if self.spec.windows > 1 else each[0, ...]
                for name, each in arrays.items()
            },
            **(pictures.values if pictures else facts),
            "has_audio": media.has_audio,
            "truncated": media.truncated,
        }
        sample = finisher.finish_sample(sample, epoch) if finisher else sample
        return with_numpy(sample) if self._arrays == "numpy" else sample


def _nothing_like(value: Any) -> Any:
    return type(value)() if type(value) in (bool, int, float, str, list, dict) else value


def _outcome(begun: _Begun) -> Sample | DecodeError:
    try:
        return begun if isinstance(begun, DecodeError) else begun()
    except DecodeError as error:
        return error


def as_row(row: RowLike) -> Row:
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
