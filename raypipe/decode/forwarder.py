"""Stands in for the decoder in a process that only plans, as a trainer is to decode."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from raypipe.decode.decoder import Decoder, Frames
from raypipe.decode.nvdec.driver import RefusedError
from raypipe.decode.nvdec.plan import NvdecPlan
from raypipe.decode.plan import DecodePlan


class Forwarder(NamedTuple):
    """Passes on the plans that a trainer's NVDEC takes, and decodes the others on the CPU.

    It can be pickled, and never touches CUDA.
    """

    trainers_decoder: Decoder
    """It has its GPU's `table`."""
    concurrency_limit: AbstractContextManager[object] = nullcontext()

    def decode(self, plan: DecodePlan) -> NvdecPlan | Frames:
        """Return a plan that needs no open file, or else the frames."""
        reason = ""
        try:
            nvdec_plan = self.trainers_decoder.nvdec_plan(plan)
            if nvdec_plan is not None:
                return nvdec_plan.detached()
        except RefusedError as refusal:
            reason = str(refusal)
        return Decoder(None).decode(plan)._replace(fallback_reason=reason)
