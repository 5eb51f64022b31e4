"""Which decoder a worker's child uses, and how it reaches its GPU."""

from typing import NamedTuple

from raypipe.config.base import DecoderChoice
from raypipe.decode.decoder import Decoder, check_device, decoder_on
from raypipe.decode.nvdec.engines import DECODERS_PER_ENGINE
from raypipe.worker.gpu.client import GpuClient


class DecoderSetup(NamedTuple):
    """What a worker is told about decoding. The default is to do it on the CPU."""

    choice: DecoderChoice = "cpu"
    gpu: str | None = None
    """The only GPU that the child sees, as CUDA_VISIBLE_DEVICES names it."""
    group: str = ""
    """Workers with the same group and GPU share that GPU's process. The default shares none."""
    engines_per_gpu: int | None = None
    engines_per_worker: int = 1
    cores_per_gpu: int = 0
    """The cores that all the GPU's workers have between them."""
    timeout_seconds: float = 60
    """The supervisor sets this to its own."""

    def connect(self, device: str = "cpu") -> "Connected":
        """Start the GPU's process if it is needed and not running. Call this in the child.

        Raises:
            GpuError: NVDEC or a CUDA device is required, and cannot be used.
        """
        if self.choice == "cpu":
            return Connected(Decoder(None))
        check_device(device)
        name = f"{self.group} {self.gpu}"
        client = GpuClient(name, self.engines_per_gpu, self.timeout_seconds)
        welcome = client.welcome
        problem = welcome.why_unavailable
        if self.choice == "auto":
            problem = problem or welcome.why_untrusted
        decoder = decoder_on(0, self.choice, problem)
        if decoder.gpu is None:
            return Connected(decoder)
        return Connected(
            decoder._replace(table=welcome.table, remote=client),
            decoders=DECODERS_PER_ENGINE * self.engines_per_worker,
            cores=max(1, self.cores_per_gpu * self.engines_per_worker // welcome.engines),
        )


class Connected(NamedTuple):
    """A child's decoder, and its share of the machine."""

    decoder: Decoder
    decoders: int = 1
    """How many clips it has to have in decoding at once."""
    cores: int = 1
