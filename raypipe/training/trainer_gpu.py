"""Whether a trainer can decode on its own GPU, which only its own process can tell."""

import functools
from typing import NamedTuple

from raypipe.config import ClipSpec
from raypipe.config.base import DecoderChoice
from raypipe.decode.decoder import find_decoder
from raypipe.decode.forwarder import Forwarder
from raypipe.decode.nvdec.support import capability_table
from raypipe.errors import warn

_say_once = functools.cache(warn)


class TrainerOptions(NamedTuple):
    """The settings of a `Job` that apply to decoding in the trainer."""

    decoder: DecoderChoice
    engines_per_gpu: int | None
    timeout_seconds: float


class TrainerGpu(NamedTuple):
    """A GPU that a trainer decodes on."""

    number: int
    forwarder: Forwarder
    """For the processes that plan."""
    engines_per_gpu: int | None
    timeout_seconds: float


def find_trainer_gpu(
    spec: ClipSpec, options: TrainerOptions, device: str, planners: str
) -> TrainerGpu | None:
    """Return the GPU, or say once why the `planners` have to decode too, and return None.

    Call this on the trainer's own thread. With `decoder="nvdec"`, no NVDEC raises `GpuError`.
    """
    reason = _why_not_on_gpu(spec, options.decoder)
    if not reason:
        decoder = find_decoder(options.decoder, device)
        if decoder.gpu is not None:
            forwarder = Forwarder(decoder._replace(table=capability_table(decoder.gpu)))
            return TrainerGpu(
                decoder.gpu, forwarder, options.engines_per_gpu, options.timeout_seconds
            )
        reason = decoder.why_not_nvdec
    _say_once(f"decoding in the {planners} and not in the trainer: {reason}")
    return None


def _why_not_on_gpu(spec: ClipSpec, decoder: DecoderChoice) -> str:
    views = spec.all_views.values()
    if decoder == "cpu":
        return "decoder is cpu"
    if not views:
        return "the spec takes no frames"
    if any(view.motion_vectors for view in views):
        return "motion vectors come from libavcodec"
    if any(view.flow == "dis" for view in views):
        return "the flow model dis runs on the CPU"
    return ""


def current_device() -> str:
    """Return this thread's GPU, or the CPU if torch has no CUDA."""
    import torch

    return f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else "cpu"
