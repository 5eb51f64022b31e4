"""Stands in for the decoder in a process that only plans, as another process has the GPU."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

from raypipe import limits
from raypipe.decode.decoder import Decoder, Frames
from raypipe.decode.demux.packets import CopiedPackets
from raypipe.decode.nvdec.driver import RefusedError
from raypipe.decode.nvdec.support import CapabilityTable, surface_for_plan
from raypipe.decode.plan import DecodePlan


class Forwarder(NamedTuple):
    """Passes on the plans that a trainer's NVDEC takes, and decodes the others on the CPU.

    It can be pickled, and never touches CUDA.
    """

    trainer_gpu: int
    table: CapabilityTable
    concurrency_limit: AbstractContextManager[object] = nullcontext()

    def decode(self, plan: DecodePlan) -> DecodePlan | Frames:
        """Return a plan that needs no open file and that only NVDEC can execute, or the frames."""
        try:
            surface_for_plan(plan, self.trainer_gpu, self.table)
            return _with_hardware_packets(plan)
        except RefusedError as refusal:
            reason = str(refusal)
        return Decoder(None).decode(plan)._replace(fallback_reason=reason)


def _with_hardware_packets(plan: DecodePlan) -> DecodePlan:
    """Convert the packets for NVDEC here, as the trainer would hold the GIL to do so."""
    packets, size_bytes = {}, 0
    for position, data in plan.track.hardware_packets(plan.needed_positions()):
        packets[position] = data
        size_bytes += len(data)
        if size_bytes > limits.MAX_PLAN_BYTES:
            raise RefusedError("its packets are too large to send to the trainer")
    track = plan.track.copy_with_packets(CopiedPackets({}), for_hardware=CopiedPackets(packets))
    return replace(plan, track=track)
