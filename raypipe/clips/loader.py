"""`ClipLoader`: a manifest row in, a sample out. `_read_clip` is the route that a clip takes."""

import threading
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sized
from concurrent.futures import Future
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from raypipe import heartbeat, limits
from raypipe.arrays import as_numpy, map_arrays
from raypipe.audio import features_for
from raypipe.clips.audio import AudioPlan, audio_warnings, compute_audio, plan_audio, valid_lengths
from raypipe.clips.columns import reader_for, value_columns
from raypipe.clips.file_cache import FileCache
from raypipe.clips.finishing import Clip, ClipVideo, Finisher
from raypipe.clips.opening import OpenFile, OpenRow, RowSources, open_row
from raypipe.clips.ordered_map import ordered_map
from raypipe.clips.pack_limits import check_holds_frames, pack_warnings
from raypipe.clips.row_files import RowFile, file_columns
from raypipe.clips.sampling import Selection, select_frames
from raypipe.clips.source_notes import SourceNotes
from raypipe.clips.survey import source_metadata
from raypipe.clips.timing import timing
from raypipe.clips.video import Arrays, VideoPlan, plan_video
from raypipe.config import ClipSpec, ManifestOptions
from raypipe.config.base import DecoderChoice
from raypipe.decode.decoder import Decoder, check_decoder_name, choose_decoder
from raypipe.decode.demux.source import Source
from raypipe.decode.forwarder import Forwarder
from raypipe.decode.packed.media import PackedMedia
from raypipe.errors import ConfigError, DecodeError, WarnOnce, cuda_errors_as_gpu_errors
from raypipe.failures import blank_like, first_sample
from raypipe.manifest.keys import KeyWatch
from raypipe.manifest.python_rows import (
    RowLike,
    has_key,
    request_for,
    unused_times_warning,
)
from raypipe.sample import ClipRequest, Row, Sample, as_file_path
from raypipe.storage.health import StoreHealth
from raypipe.synthetic import clip_bytes

if TYPE_CHECKING:
    import torch

_SLOWEST_BYTES_PER_SECOND = 2e6  # of features and encoding, on a badly overloaded machine


class CpuRequest(ClipRequest):
    """Asks `plan_each` for a clip's frames, as the trainer's NVDEC has failed on its plan."""


class ClipLoader:
    """Loads a video's frames and audio features as one sample. It needs no Ray.

    Call it on one video, or give `map` many. Random choices depend only on the spec's seed, the
    row's key and the epoch, so the same call gives the same sample. A loader can be pickled, and
    it opens no file and no GPU until it is used.

    Args:
        spec: What a sample holds. The default is 16 frames at 224x224, and AST's audio features.
        decoder: "nvdec", "cpu", or "auto" to use NVDEC where it works. A file that NVDEC cannot
            decode goes to the CPU with any of them, and with "auto" so does a pack's clip.
        device: The torch device for the frames, audio and motion. Small tensors such as
            `timestamps` stay on the CPU. A CUDA device also chooses the GPU that decodes.
        arrays: "torch" for tensors, or "numpy" for numpy arrays on the CPU. With "numpy", torch is
            imported only if the spec or the decoder needs it.
        raw_frames: Whether to skip the spec's `normalize` and `layout`, so that frames stay uint8
            until you make a batch of them. This has no effect if the spec has a `transform`.

    Attributes:
        spec: The `ClipSpec` in use.
        seconds: The seconds spent so far on each step: "read", "decode", "audio" and "augment".
            The last includes optical flow and your own transforms.

    Raises:
        ConfigError: `decoder` or `arrays` is invalid.

    Example:
        ```python
        from raypipe import ClipLoader, ClipSpec, DecodeError

        loader = ClipLoader(ClipSpec(sampler="window", frames=8, stride=4))
        sample = loader({"path": "match.mp4", "start": 1, "end": 4})
        assert sample["video"].shape == (8, 3, 224, 224)

        for result in loader.map(["a.mp4", "b.mp4"]):
            print(result if isinstance(result, DecodeError) else result["timestamps"])
        ```
    """

    def __init__(
        self,
        spec: ClipSpec | None = None,
        decoder: DecoderChoice = "auto",
        device: "str | torch.device" = "cpu",
        *,
        arrays: Literal["torch", "numpy"] = "torch",
        raw_frames: bool = False,
    ) -> None:
        check_decoder_name(decoder)
        if arrays not in ("torch", "numpy"):
            raise ConfigError(f"arrays should be 'torch' or 'numpy', not {arrays!r}")
        self.spec = ClipSpec() if spec is None else spec
        self._choice = decoder
        self._given_decoder: Decoder | None = None
        self._device = str(device)
        self._arrays = arrays
        self._files = FileCache()
        self._raw_frames = raw_frames
        finished_as = self.spec.with_raw_frames() if raw_frames else self.spec
        self._finisher = Finisher(finished_as, self._device, tensors=arrays == "torch")
        self._keys = KeyWatch()
        self.warnings = WarnOnce()
        # A worker or a dataset replaces this with one that knows its manifest's videos.
        self.store_health = StoreHealth()
        self.source_notes: SourceNotes | None = None  # Only a job's workers set this.
        self.seconds: defaultdict[str, float] = defaultdict(float)

    def __call__(self, row: RowLike, epoch: int = 0) -> Sample:
        """Load one sample.

        Args:
            row: A path, a URL, a video's bytes, or a dict with a `path`. A dict may also have a
                `key`, `start` and `end` in seconds, and other columns, which go into the sample.
            epoch: Selects the random draws. Each epoch has its own frames and crops.

        Returns:
            The sample, as a dict. By default its `video` is uint8 (16, 3, 224, 224) and its
            `audio` is float32 (128, 1024), both on the loader's device.

        Raises:
            DecodeError: The file cannot give this sample. Its `kind` says why.
            DroppedError: The spec's `transform` returned None. This is a `DecodeError` too.
            ConfigError: The spec asks a pack for something that it does not hold, or a column
                has the name of one of a view's arrays.
            GpuError: NVDEC or a CUDA device was asked for and is absent, or the GPU has failed.
            StorageError: The server that holds the file still fails after retries.
        """
        return self.load(self._request(row, epoch))

    def load(self, request: ClipRequest) -> Sample:
        """Do what a call does, for a row that has come from a manifest.

        Args:
            request: A complete row, which has a `key` and a `path`, with its epoch.

        Returns:
            The `Sample`.
        """
        clip = self._read_clip(request, self._choose_decoder(), self._open(request))
        self._files.close_whole_files()  # Only `map` knows that more spans of them may follow.
        return self._finish_sample(request, clip)

    def map(
        self, rows: Iterable[RowLike], epoch: int = 0, threads: int = 1
    ) -> Iterator[Sample | DecodeError]:
        """Load many samples in order, and go on past bad files.

        Each file is fetched while the one before it decodes. On NVDEC, other clips are also
        demuxed and have their audio computed meanwhile, so that the engine never waits for that.

        Args:
            rows: Paths, URLs, videos' bytes or dicts, as for a call. In a list, different files
                with the same name get different keys. From a generator they only get a warning.
            epoch: Selects the random draws.
            threads: How many clips decode at once, each on a decoder of its own. At least 1.

        Yields:
            For each row, its sample, or the `DecodeError` that a call would have raised.

        Raises:
            ConfigError: `threads` is below 1, or as for a call.
            GpuError: As for a call.
            StorageError: As for a call.
        """
        if threads < 1:
            raise ConfigError(f"threads should be at least 1, not {threads}")
        if isinstance(rows, Sized):  # Only all the rows together show which keys clash.
            reader = reader_for(self.spec, None, ManifestOptions())
            manifest = reader.read(rows, may_be_empty=True)
            numbers = range(len(manifest))
            requests = (manifest.request_as_given(number, epoch) for number in numbers)
        else:
            requests = (self._request(row, epoch) for row in rows)
        return (outcome for _, outcome in self.load_each(requests, threads))

    def load_each(
        self, requests: Iterable[ClipRequest], threads: int = 1
    ) -> Iterator[tuple[ClipRequest, Sample | DecodeError]]:
        """Do what `map` does, for rows that each have their own epoch. Workers use this.

        Args:
            requests: Complete rows, which have a `key` and a `path`, each with its epoch.
            threads: How many clips decode at once.

        Yields:
            Each request, in order, with its `Sample` or its `DecodeError`.
        """
        decoder = self._choose_decoder()
        if decoder.remote is None:  # A GPU's process has a limit of its own, for all its clients.
            decoder = decoder._replace(concurrency_limit=threading.Semaphore(threads))
        # One CPU decoder fills its core, so threads could only hide the wait for storage.
        only_fetch_ahead = decoder.gpu is None and threads == 1

        def work_ahead(request: ClipRequest) -> RowSources | Clip:
            """Return the opened files, or the decoded clip where threads speed up decoding too."""
            sources = self._open(request)
            if only_fetch_ahead:
                return sources
            return self._read_clip(request, decoder, sources)

        max_in_flight = 2 if only_fetch_ahead else 2 * threads + 1
        for request, ahead in ordered_map(work_ahead, requests, max_in_flight=max_in_flight):
            yield request, self._outcome(request, decoder, ahead)

    def plan_each(
        self, requests: Iterable[ClipRequest], forwarder: Forwarder
    ) -> Iterator[tuple[ClipRequest, Clip | DecodeError]]:
        """Do the part of `load_each` that needs only a CPU, for a trainer that decodes by itself.

        Args:
            requests: Complete rows, which have a `key` and a `path`, each with its epoch.
            forwarder: Knows which files the trainer's NVDEC takes. The others are decoded here.

        Yields:
            Each request, in order, with its `DecodeError`, or with a clip that holds its audio
            features and either its compressed packets or its frames.
        """
        for request, sources in ordered_map(self._open, requests, max_in_flight=2):
            decoder = Decoder(None) if isinstance(request, CpuRequest) else forwarder
            try:
                yield request, self._read_clip(request, decoder, sources.result())
            except DecodeError as error:
                yield request, error

    def _outcome(
        self, request: ClipRequest, decoder: Decoder, ahead: Future[RowSources | Clip]
    ) -> Sample | DecodeError:
        """Do the rest of a clip's work on the caller's thread, with its CUDA stream."""
        try:
            clip = ahead.result()
            if isinstance(clip, RowSources):
                clip = self._read_clip(request, decoder, clip)
            return self._finish_sample(request, clip)
        except DecodeError as error:
            return error

    def _request(self, given: RowLike, epoch: int) -> ClipRequest:
        """Return the request for a row that comes by itself, with no manifest to check it."""
        request = request_for(given, epoch)
        for column in request.row.keys() & file_columns(self.spec):
            request.row[column] = as_file_path(request.row[column])
        if has_key(given):  # as a manifest's rows have, which were checked when it was read
            return request
        key = request.row["key"]
        path = request.row["path"]
        if other_path := self._keys.other_path(key, path):
            cause = f"{other_path} and {path} share the key {key!r}, and so every draw"
            self.warnings({"shared key": f"{cause}; pass rows with a `key`, or a list to `map`"})
        if warning := unused_times_warning(given, value_columns(self.spec)):
            self.warnings({"unused times": warning})
        return request

    def _open(self, request: ClipRequest) -> RowSources:
        sources = RowSources.open(self.spec, request.row, self.store_health)
        if self.source_notes:
            self.source_notes.add(request.row["key"], sources)
        return sources

    def _read_clip(
        self, request: ClipRequest, decoder: Decoder | Forwarder, sources: RowSources
    ) -> Clip:
        """Open the row's files, select frames, plan, decode, and compute the audio features."""
        spec = self.spec
        audio_plan = None
        videos = []
        audio: Arrays = {}
        with ExitStack() as open_files:
            with timing(self.seconds, "read"):
                row = open_files.enter_context(open_row(sources, self._files))
                selections = select_frames(spec, request, row.indexed_by_view())
                video_plans = [self._plan_video(request, each, selections) for each in row.videos]
                if row.sound:
                    audio_plan = plan_audio(spec, row, selections.get(spec.audio_view or ""))
                _check_size(row.files[0].media.name, *video_plans, audio_plan)
            for plan in video_plans:
                with decoder.concurrency_limit, timing(self.seconds, "decode"):
                    videos.append(ClipVideo(plan.arrays, decoder.decode(plan.decode)))
            if row.sound and audio_plan:
                with timing(self.seconds, "audio"):
                    audio["audio"] = compute_audio(audio_plan, row.sound.media)
                if spec.metadata:
                    audio["audio_valid_length"] = valid_lengths(audio_plan, row.sound.media)
                self.warnings(audio_warnings(spec, audio_plan, row.sound))
            facts = _facts_of(spec, row)
        for file, media in row.files:
            if isinstance(media, PackedMedia):
                own = [selections[name] for name in file.spec.all_views]
                self.warnings(pack_warnings(file.spec, media.table, own))
        is_counted = all(plan.decode.track.index.is_counted for plan in video_plans)
        return Clip(videos, is_counted, audio, facts)

    def _plan_video(
        self, request: ClipRequest, video: OpenFile, selections: dict[str, Selection]
    ) -> VideoPlan:
        """Plan the views that show one file."""
        own = {name: selections[name] for name in video.file.spec.all_views}
        if isinstance(video.media, PackedMedia):
            check_holds_frames(video.file, video.media.table, own.values())
        track = video.media.require_video()
        self.warnings(track.warnings)
        return plan_video(self.spec, request, track, own)

    @cuda_errors_as_gpu_errors()
    def _finish_sample(self, request: ClipRequest, clip: Clip) -> Sample:
        self._finisher.prepare()  # Building the user's code is no part of a clip's time.
        with timing(self.seconds, "augment"):
            sample = self._finisher(request, clip)
            return map_arrays(as_numpy, sample) if self._arrays == "numpy" else sample

    def use_decoder(self, decoder: Decoder) -> None:
        """For raypipe's own workers, which share a GPU's decoders. Your code has no use for it.

        Args:
            decoder: An internal object that reaches the GPU's process.
        """
        self._given_decoder = decoder

    def uses_nvdec(self) -> bool:
        """Tell whether this loader decodes on NVDEC.

        Returns:
            True if NVDEC takes the files that it can. It is False for a spec with no frames.

        Raises:
            GpuError: NVDEC or a CUDA device was asked for, and is absent.
        """
        return self._choose_decoder().gpu is not None

    def prepare(self) -> str:
        """Look for the GPU and load what the spec needs, so that the first clip need not wait.

        Returns:
            Why `decoder="auto"` has taken the CPU, or else "".

        Raises:
            GpuError: NVDEC or a CUDA device was asked for, and is absent.
        """
        reason = self._choose_decoder().why_not_nvdec
        self._finisher.prepare()
        self.prepare_audio()
        return reason

    def prepare_audio(self) -> None:
        """Do the part of `prepare` that `plan_each` needs. Some features load torch."""
        if self.spec.audio is not None:
            features_for(self.spec.audio)(np.zeros(1, np.float32))

    def blank(self, example: Row, real: Iterable[Sample | DecodeError] | None = None) -> Sample:
        """Return a sample of zeros, to stand in a batch where a clip has failed.

        Only your own code knows what keys and shapes it gives, and it is never run on a fake
        clip. With such code, the blank is shaped like the first good sample in `real`. Otherwise,
        or if there is none, it is shaped like the sample of a short generated clip.

        Args:
            example: A row with the columns that the blank should have.
            real: Results of `map`, which are read only as far as needed. The default is to load
                `example` itself.

        Returns:
            A `Sample` whose arrays are zeros, with the dtypes and devices of a real one.
        """
        if self.spec.user_code:
            if real is None:
                real = self.map([example])
            if sample := first_sample(real):
                return blank_like(sample)
        return blank_like(self._sample_of_generated_clip(example))

    def _sample_of_generated_clip(self, example: Row) -> Sample:
        # The generated clip has to satisfy the spec, whatever the example asked of its own file.
        spec = self.spec.without_user_code()
        changes: dict[str, object] = {"pad": "repeat", "video_stream": None, "audio_stream": None}
        changes["audio_offset_column"] = None
        if spec.views:
            one_file = {"pad": "repeat", "path_column": None, "offset_column": None}
            changes["views"] = {
                name: view.model_copy(update=one_file) for name, view in spec.views.items()
            }
        spec = spec.model_copy(update=changes)
        request = request_for(example)
        for edge in request.row.keys() & {"start", "end"}:
            request.row[edge] = None
        for column in spec.listed_columns:
            request.row[column] = [0]

        is_raw = self._raw_frames and self.spec.transform is None
        loader = ClipLoader(spec, "cpu", self._device, arrays=self._arrays, raw_frames=is_raw)
        generated = Source(clip_bytes(0.4, 64, 64))
        sources = RowSources([RowFile(spec, request.row)], [generated], self.store_health)
        clip = loader._read_clip(request, Decoder(None), sources)
        return loader._finish_sample(request, clip)

    def _choose_decoder(self) -> Decoder:
        if self.spec.frames == 0:
            return Decoder(None)
        return self._given_decoder or choose_decoder(self._choice, self._device)


def _facts_of(spec: ClipSpec, row: OpenRow) -> dict[str, Any]:
    """Return a sample's plain values. Its metadata describe the first view's file."""
    first = row.files[0]
    facts = {
        "has_audio": (row.sound or first).media.has_audio,
        "truncated": any(each.media.truncated for each in row.files),
    }
    if spec.metadata:
        facts |= source_metadata(first.media, with_video=bool(row.videos))
    return facts


def _check_size(path: str, *plans: VideoPlan | AudioPlan | None) -> None:
    size_bytes = sum(plan.size_bytes for plan in plans if plan)
    limits.check_bytes(path, size_bytes)
    heartbeat.allow(size_bytes / _SLOWEST_BYTES_PER_SECOND)
