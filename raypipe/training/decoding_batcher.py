"""Executes plans on the trainer's own GPU. docs/contributing.md says who owns each buffer."""

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from raypipe.arrays import map_arrays
from raypipe.clips.finishing import Clip, Finisher
from raypipe.clips.loader import CpuRequest
from raypipe.config import ClipSpec
from raypipe.decode.decoder import Frames, warn_of_fallback
from raypipe.decode.nvdec import backend
from raypipe.decode.nvdec.backend import GpuPixels
from raypipe.decode.nvdec.driver import DamageError, RefusedError
from raypipe.decode.nvdec.engines import engine_threads
from raypipe.decode.nvdec.streams import SideStream
from raypipe.decode.plan import DecodePlan, OutputArray
from raypipe.errors import DecodeError, GpuError, cuda_errors_as_gpu_errors, printable
from raypipe.failures import BatchEntry, FailureCounter, RowSource
from raypipe.sample import ClipRequest, Sample, view_key
from raypipe.training.batcher import Batcher, Collated
from raypipe.training.trainer_gpu import TrainerGpu


class _Refusal(NamedTuple):
    """A `RefusedError` without its traceback, which would keep the decoder and the batch alive."""

    reason: str
    is_damage: bool


class DecodingBatcher(Batcher):
    """Makes batches of `Clip`s that other processes have planned.

    The engines' threads write each clip's frames into the batch's uint8 `video`, on their decoders'
    streams. A thread of this batcher then augments them in place and uploads the other arrays, on
    the batcher's stream. The trainer's stream waits for that one.
    """

    def __init__(
        self, spec: ClipSpec, source: RowSource, failures: FailureCounter | None, gpu: TrainerGpu
    ) -> None:
        self._gpu = gpu.forwarder.trainer_gpu
        self._timeout_seconds = gpu.timeout_seconds
        self._engines = engine_threads(self._gpu, gpu.engines)
        super().__init__(spec, source, failures, threads=self.max_started(batch_size=1))
        self._stream = SideStream(self._gpu)
        self._is_warm = False
        raw = spec.with_raw_frames()
        self._finisher = Finisher(raw, str(self._stream.device), tensors=False)
        self._uses_torch = self._finisher.prepare() is not None
        # A sampler of the user's own has already run, in the process that made the plan.
        self._has_user_code = any(not name.endswith("sampler") for name in spec.user_code)

    def max_started(self, batch_size: int) -> int:
        """Return how many batches may be on the GPU at once.

        One is being taken, one is complete, and the rest hold a clip for each engine.
        """
        return 2 + math.ceil(self._engines.count / batch_size)

    @cuda_errors_as_gpu_errors()
    def _prepare(
        self, entries: list[BatchEntry], device: torch.device
    ) -> Collated | list[BatchEntry]:
        if self._has_user_code:
            # The user's code draws from the global generators, which are seeded for each clip. On
            # this thread, that would race with the trainer's own draws, such as its dropout.
            return self._recover(entries, self._decode(entries))
        with self._stream.current():
            videos = self._allocate_videos(entries)
            decoded = self._decode(entries, videos)
            if any(isinstance(each, _Refusal) for each in decoded.values()):
                videos = []  # A decoder that gave up may still be writing to its part of them.
            collated = self._finish_batch(self._recover(entries, decoded), videos)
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
            return self._finish_batch(prepared, [])

    def _allocate_videos(self, entries: list[BatchEntry]) -> list[torch.Tensor]:
        """Return uint8 (N, frames, 3, H, W) for each view, or none if the clips need padding."""
        clips = [entry.outcome for entry in entries if isinstance(entry.outcome, Clip)]
        shapes = {tuple(map(_shape_of, clip.video.outputs)) for clip in clips if clip.video}
        if len(shapes) != 1:
            return []
        return [
            torch.empty((len(entries), *shape), dtype=torch.uint8, device=self._stream.device)
            for shape in shapes.pop()
        ]

    def _decode(
        self, entries: list[BatchEntry], videos: Sequence[torch.Tensor] = (), alone: bool = False
    ) -> dict[int, Frames | _Refusal]:
        """Execute the plans among the entries, and return the results by the entries' places."""
        # The memory may have had an earlier use on this stream, which the decoders must wait for.
        is_free = self._stream.record_event() if videos else None
        tasks = {}
        plans = {}
        for at, entry in enumerate(entries):
            plan = entry.outcome.video if isinstance(entry.outcome, Clip) else None
            if entry.request and isinstance(plan, DecodePlan):
                name = printable(f"clip {entry.request.row['key']} ({entry.request.row['path']})")
                into = [GpuPixels(video[at], is_free) for video in videos]
                work = functools.partial(_execute, name, plan, self._gpu, into)
                tasks[at] = self._engines.submit(name, work, alone=alone)
                plans[at] = plan
        self._engines.wait(tasks.values(), self._timeout_seconds)
        results = {at: task.result() for at, task in tasks.items()}
        if not self._is_warm:
            self._warm_up([plans[at] for at in plans if isinstance(results[at], Frames)])
        return results

    def _warm_up(self, executed: list[DecodePlan]) -> None:
        """Give every engine a decoder for the usual kind of file, before training has begun.

        Otherwise the last would be made whenever all engines are first busy at once. By then the
        model may have taken the memory.
        """
        plans = [plan for plan in executed if plan.runs]
        if kinds := [(plan.track.codec, plan.track.pixel_format) for plan in plans]:
            usual = plans[kinds.index(statistics.mode(kinds))]
            work = functools.partial(backend.make_decoders, usual, self._gpu, self._engines.count)
            task = self._engines.submit(printable(usual.track.name), work, alone=True)
            self._engines.wait([task], self._timeout_seconds)
            task.result()
            self._is_warm = True

    def _recover(
        self, entries: list[BatchEntry], decoded: dict[int, Frames | _Refusal]
    ) -> list[BatchEntry]:
        """Put the frames in place of the plans. The CPU decoder judges what NVDEC has refused."""
        damaged = {at for at, e in decoded.items() if isinstance(e, _Refusal) and e.is_damage}
        if damaged and self._engines.count > 1:
            # A report of damage does not name its decoder, so it has counted against all that were
            # at work. Which clips go to the CPU must not depend on that timing.
            suspects = [
                entry if at in damaged else BatchEntry() for at, entry in enumerate(entries)
            ]
            decoded = decoded | self._decode(suspects, alone=True)
        refused = [entries[at].request for at in decoded if isinstance(decoded[at], _Refusal)]
        requests: list[ClipRequest] = [CpuRequest(*request) for request in refused if request]
        reloaded = iter(self._source.load(requests) if requests else ())
        entries = list(entries)
        for at, result in decoded.items():
            if isinstance(result, Frames):
                outcome = entries[at].outcome._replace(video=result)
            else:
                outcome = _with_fallback_reason(next(reloaded), result.reason)
            entries[at] = entries[at]._replace(outcome=outcome)
        return entries

    def _finish_batch(self, entries: list[BatchEntry], videos: list[torch.Tensor]) -> Collated:
        """Finish and join the clips, on the current stream. Their frames may lie in `videos`."""
        entries = list(entries)
        for at, entry in enumerate(entries):
            places = [video[at] for video in videos]
            if entry.request and isinstance(entry.outcome, Clip):
                sample = self._finish(entry.request, entry.outcome, places)
                entries[at] = entry._replace(outcome=sample)
            else:
                for place in places:
                    place.zero_()
        # Without the user's code, all that is done to raw frames is done in place.
        filled = dict(zip(self._spec.all_views, videos, strict=False))
        keys = [view_key("video", name) for name in filled]
        collated = self._collate(entries, self._stream.device, left_out=keys)
        for key, (name, video) in zip(keys, filled.items(), strict=True):
            shape = next(shape for shape in collated.raw_shapes[name] if shape)
            collated.batch[key] = video.view(len(entries), *shape)
        return collated

    def _finish(
        self, request: ClipRequest, clip: Clip, places: Sequence[torch.Tensor] = ()
    ) -> Sample | DecodeError:
        assert isinstance(clip.video, Frames)
        if clip.video.decoder == "cpu":
            clip = clip._replace(video=self._upload(clip.video, places))
        if self._uses_torch:  # Arrays from Ray's object store are read-only, as no tensor can be.
            views = {name: map_arrays(np.copy, arrays) for name, arrays in clip.views.items()}
            clip = clip._replace(views=views, audio=map_arrays(np.copy, clip.audio))
        try:
            return self._finisher(request, clip)
        except DecodeError as error:
            return error

    def _upload(self, frames: Frames, places: Sequence[torch.Tensor]) -> Frames:
        """Bring the CPU decoder's frames to where NVDEC would have left them."""
        if frames.fallback_reason:
            warn_of_fallback(frames.fallback_reason)
        device = self._stream.device
        outputs = []
        for at, array in enumerate(frames.outputs):
            assert isinstance(array, np.ndarray)
            staged = torch.empty(array.shape, dtype=torch.uint8, pin_memory=device.type == "cuda")
            staged.numpy()[...] = array
            place = places[at] if places else torch.empty_like(staged, device=device)
            outputs.append(GpuPixels(place.copy_(staged, non_blocking=True), None))
        return frames._replace(outputs=outputs)

    def _load_samples(self, requests: list[ClipRequest]) -> list[Sample | DecodeError]:
        clips = self._source.load([CpuRequest(*request) for request in requests])
        return [
            clip if isinstance(clip, DecodeError) else self._finish(request, clip)
            for request, clip in zip(requests, clips, strict=True)
        ]


def _with_fallback_reason(outcome: Clip | DecodeError, reason: str) -> Clip | DecodeError:
    if isinstance(outcome, DecodeError):
        return outcome
    assert isinstance(outcome.video, Frames)
    return outcome._replace(video=outcome.video._replace(fallback_reason=reason))


def _shape_of(output: OutputArray | np.ndarray | GpuPixels) -> tuple[int, ...]:
    return output.tensor.shape if isinstance(output, GpuPixels) else output.shape


def _execute(name: str, plan: DecodePlan, gpu: int, into: list[GpuPixels]) -> Frames | _Refusal:
    try:
        outputs = backend.decode_frames(plan, gpu, into=into)
    except RefusedError as refusal:
        return _Refusal(str(refusal), isinstance(refusal, DamageError))
    except GpuError as error:
        raise GpuError(f"{error} (on {name})") from error
    return Frames(outputs, [None] * len(outputs), "nvdec")
