"""Where actors decode: one for each NVDEC engine, or else one for each core.

These are pure functions, which `run` and `stream` share.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

Placement = Literal["cpu", "gpu", "engine", "hybrid"]
"""How an actor of a pool finds its GPU.

cpu: It has none.
gpu: Ray has assigned it one.
engine: Ray has only counted the node's engines, so it takes its turn in `place_actors`.
hybrid: The same, but the actors beyond the node's engines decode on the CPU.
"""


class Hardware(NamedTuple):
    """A node, or one rank's share of it."""

    gpus: Sequence[str]
    """As CUDA_VISIBLE_DEVICES names them."""
    engines_per_gpu: int
    cores: int


def actors_per_gpu(engines_per_gpu: int, decoders_per_actor: int) -> int:
    return math.ceil(engines_per_gpu / decoders_per_actor)


def place_actors(
    hardware: Hardware, decoders_per_actor: int = 1, hybrid: bool = False
) -> list[str | None]:
    """Return the GPU of each actor that the hardware has room for, or None for one on the CPU.

    The GPUs take turns, so fewer actors are spread evenly too. With `hybrid`, two GPUs of two
    engines and six cores give ["0", "1", "0", "1", None, None].
    """
    actors: list[str | None] = list(hardware.gpus)
    actors *= actors_per_gpu(hardware.engines_per_gpu, decoders_per_actor)
    if hybrid or not actors:
        actors += [None] * (hardware.cores - len(actors))
    return actors


def share_of_rank(
    node: Hardware, own_gpus: Sequence[str], local_rank: int, local_ranks: int
) -> Hardware:
    """Return the part of a node on which one of its ranks decodes.

    A rank that Ray has given GPUs keeps to those. Otherwise the node's GPUs are dealt out, and
    ranks that get the same one divide its engines.
    """
    cores = max(1, node.cores // local_ranks)
    if not node.gpus:
        return Hardware([], 0, cores)
    if own_gpus:
        return Hardware(own_gpus, node.engines_per_gpu, cores)
    gpus = node.gpus[local_rank % len(node.gpus) :: local_ranks]
    ranks_per_gpu = math.ceil(local_ranks / len(node.gpus))
    return Hardware(gpus, max(1, node.engines_per_gpu // ranks_per_gpu), cores)
