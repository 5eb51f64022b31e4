"""Executes plans on the trainer's own GPU. docs/contributing.md says who owns each buffer."""

import functools
import math
import statistics

import numpy as np
import torch

from raypipe.arrays import map_arrays
from raypipe.clips.finishing import Clip, ClipVideo, Finisher
from raypipe.clips.loader import CpuRequest
from raypipe.config import ClipSpec
from raypipe.decode.decoder import Frames, warn_of_fallback
from raypipe.decode.nvdec import backend
from raypipe.decode.nvdec.backend import GpuPixels
from raypipe.decode.nvdec.driver import RefusedError
from raypipe.decode.nvdec.engines import engine_threads
from raypipe.decode.nvdec.plan import NvdecPlan
from raypipe.decode.nvdec.streams import SideStream
from raypipe.errors import DecodeError, GpuError, cuda_errors_as_gpu_errors, printable
from raypipe.failures import BatchEntry, FailureCounter, RowSource
from raypipe.manifest.column_types import ColumnTypes
from raypipe.sample import ClipRequest, Sample
from raypipe.training.batcher import Batcher, Collated
from raypipe.training.trainer_gpu import TrainerGpu


class DecodingBatcher(Batcher):
    """Makes batches of `Clip`s that other processes have planned.

    The engines' threads turn each clip's plan into frames, on their decoders' streams. A thread of
    this batcher then makes samples of the clips, collates them and uploads the other arrays, on the
    batcher's stream. The trainer's stream waits for that one.
    """

    def __init__(
        self,
        spec: ClipSpec,
        source: RowSource,
        failures: FailureCounter | None,
        column_types: ColumnTypes,
        gpu: TrainerGpu,
    ) -> None:
        self._timeout_seconds = gpu.timeout_seconds
        self._engines = engine_threads(gpu.number, gpu.engines_per_gpu)
        super().__init__(
            spec, source, failures, column_types, threads=self.max_started(batch_size=1)
        )
        self._stream = SideStream(gpu.number)
        self._is_warm = False
        raw = spec.with_raw_frames()
        self._finisher = Finisher(raw, str(self._stream.device), tensors=False)
        self._uses_torch = self._finisher.prepare() is not None
        # A sampler of the user's own has already run, in the process that made the plan.
        self._has_user_code = any(not name.endswith("sampler") for name in spec.user_code)

    def max_started(self, batch_size: int) -> int:
        """Return how many batches may be on the GPU at once.

        One is being taken, one is complete, and the rest hold a clip for each decoder.
        """
        return 2 + math.ceil(self._engines.count / batch_size)

    @cuda_errors_as_gpu_errors()
    def _prepare(
        self, entries: list[BatchEntry], device: torch.device
    ) -> Collated | list[BatchEntry]:
        entries = self._decode(entries)
        if self._has_user_code:
            # The user's code draws from the global generators, which are seeded for each clip. On
            # this thread, that would race with the trainer's own draws, such as its dropout.
            return entries
        with self._stream.current():
            collated = self._finish_batch(entries)
            upload = functools.partial(
                torch.Tensor.to, device=self._stream.device, non_blocking=True
            )
            batch = map_arrays(upload, collated.batch)
            return collated._replace(batch=batch, ready=self._stream.record_event())

    def _complete(self, prepared: Collated | list[BatchEntry], device: torch.device) -> Collated:
        if isinstance(prepared, Collated):
            return prepared
        # This is the loop's own thread. Its autocast would change what the user's code computes.
        with torch.autocast("cuda", enabled=False), torch.autocast("cpu", enabled=False):
            return self._finish_batch(prepared)

    def _decode(self, entries: list[BatchEntry]) -> list[BatchEntry]:
        """Put frames in place of the plans. The CPU decoder judges what NVDEC has refused."""
        tasks = {}
        for at, (_, request, clip) in enumerate(entries):
            for number, video in enumerate(clip.videos if isinstance(clip, Clip) else ()):
                if request and isinstance(video.frames, NvdecPlan):
                    name = printable(f"clip {request.row['key']} ({video.frames.name})")
                    work = functools.partial(_execute, name, video.frames)
                    tasks[at, number] = self._engines.submit(name, work)
        self._engines.wait(tasks.values(), self._timeout_seconds)

        decoded = list(entries)
        executed_plans = []
        refusals: dict[int, str] = {}
        for (at, number), task in tasks.items():
            result = task.result()
            if not isinstance(result, Frames):
                refusals[at] = result
                continue
            clip = decoded[at].outcome
            videos = list(clip.videos)
            executed_plans.append(videos[number].frames)
            videos[number] = videos[number]._replace(frames=result)
            decoded[at] = decoded[at]._replace(outcome=clip._replace(videos=videos))
        for at, reason in refusals.items():
            request = entries[at].request
            assert request is not None
            decoded[at] = entries[at]._replace(outcome=self._decoded_on_cpu(request, reason))
        if not self._is_warm:
            self._warm_up([plan for plan in executed_plans if plan.runs])
        return decoded

    def _decoded_on_cpu(self, request: ClipRequest, fallback_reason: str) -> Clip | DecodeError:
        outcome: Clip | DecodeError = self._source.load([CpuRequest(*request)])[0]
        if isinstance(outcome, DecodeError):
            return outcome
        videos = []
        for views, frames in outcome.videos:
            assert isinstance(frames, Frames)
            videos.append(ClipVideo(views, frames._replace(fallback_reason=fallback_reason)))
        return outcome._replace(videos=videos)

    def _warm_up(self, plans: list[NvdecPlan]) -> None:
        """Give every thread a decoder for the usual kind of file, before training has begun.

        Otherwise the last would be made whenever all are first busy at once. By then the model may
        have taken the memory.
        """
        if not plans:
            return
        usual_surface = statistics.mode(plan.surface for plan in plans)
        usual = next(plan for plan in plans if plan.surface == usual_surface)
        work = functools.partial(backend.make_decoders, usual, self._engines.count)
        task = self._engines.submit(printable(usual.name), work)
        self._engines.wait([task], self._timeout_seconds)
        task.result()
        self._is_warm = True

    def _finish_batch(self, entries: list[BatchEntry]) -> Collated:
        """Make samples of the clips and join them, on the current stream."""
        finished = []
        for entry in entries:
            if entry.request and isinstance(entry.outcome, Clip):
                entry = entry._replace(outcome=self._finish(entry.request, entry.outcome))
            finished.append(entry)
        return self._collate(finished, self._stream.device)

    def _finish(self, request: ClipRequest, clip: Clip) -> Sample | DecodeError:
        videos = []
        for views, frames in clip.videos:
            assert isinstance(frames, Frames)
            if frames.decoder == "cpu":
                frames = self._upload(frames)
            # Arrays from Ray's object store are read-only, as no tensor can be.
            if self._uses_torch:
                views = {name: map_arrays(np.copy, arrays) for name, arrays in views.items()}
            videos.append(ClipVideo(views, frames))
        clip = clip._replace(videos=videos)
        if self._uses_torch:
            clip = clip._replace(audio=map_arrays(np.copy, clip.audio))
        try:
            return self._finisher(request, clip)
        except DecodeError as error:
            return error

    def _upload(self, frames: Frames) -> Frames:
        """Bring the CPU decoder's frames to where NVDEC would have left them."""
        if frames.fallback_reason:
            warn_of_fallback(frames.fallback_reason)
        device = self._stream.device
        outputs = []
        for array in frames.outputs:
            assert isinstance(array, np.ndarray)
            dtype = torch.uint8 if array.dtype == np.uint8 else torch.uint16
            staged = torch.empty(array.shape, dtype=dtype, pin_memory=device.type == "cuda")
            staged.numpy()[...] = array
            outputs.append(GpuPixels(staged.to(device, non_blocking=True), None))
        return frames._replace(outputs=outputs)

    def _load_samples(self, requests: list[ClipRequest]) -> list[Sample | DecodeError]:
        clips = self._source.load([CpuRequest(*request) for request in requests])
        return [
            clip if isinstance(clip, DecodeError) else self._finish(request, clip)
            for request, clip in zip(requests, clips, strict=True)
        ]


def _execute(name: str, plan: NvdecPlan) -> Frames | str:
    """Return the frames, or why NVDEC has refused. An error would keep its decoder alive."""
    try:
        return Frames.of_nvdec(backend.decode_frames(plan))
    except RefusedError as refusal:
        return str(refusal)
    except GpuError as error:
        raise GpuError(f"{error} (on {name})") from error
