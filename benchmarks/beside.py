"""The standard clip, decoded beside a real training step, in wall-clock time. Needs no Ray.

Over the stand-in driver it takes a few steps of a tiny model, and prints no time.
"""

import itertools
import math
import statistics
import time
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

from benchmarks.common import CORES, heading, row
from benchmarks.gpu import is_standin
from raypipe import ClipDataset, ClipSpec, DecodingLoader, collate
from raypipe.decode.nvdec import driver, session
from raypipe.decode.nvdec.usage import typical_usage, watching_usage
from raypipe.storage.health import StoreHealth
from raypipe.worker.decoder_setup import DecoderSetup
from raypipe.worker.work import LoadClips

_ROWS, _CLASSES = 100_000, 400
# A rank's share of a large node. With a worker for every core, the warm-up alone would overrun.
_MAX_WORKERS = 16


class Setup(NamedTuple):
    device: str
    batch_size: int
    layers: int
    spec: ClipSpec
    seconds: float


class Result(NamedTuple):
    clips_per_second: float
    step_seconds: float
    """The median, from having the batch until the GPU has finished with it."""
    engine_percent: float
    megabytes: float
    decoders: set[str]


class ThroughTheGpusProcess(Dataset):
    """Loads a batch as a stream's actor does, with the decoders in the GPU's own process."""

    def __init__(self, dataset: ClipDataset) -> None:
        self._dataset = dataset
        self._decoder = DecoderSetup("nvdec", group=uuid.uuid4().hex)
        self._work: LoadClips | None = None

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitems__(self, numbers: list[int]) -> list[dict[str, Any]]:
        if self._work is None:
            self._work = LoadClips(self._dataset.spec)
            self._work.prepare(self._decoder, StoreHealth())
        requests = (self._dataset.request(number) for number in numbers)
        samples = [answer.outcome for answer in self._work.answers(requests)]
        for error in (each for each in samples if isinstance(each, Exception)):
            raise error
        return [sample | {"row": number} for sample, number in zip(samples, numbers, strict=True)]


class Trainer:
    """A video transformer of ViT-S's width, on tubelets of 2 x 16 x 16, in bfloat16 with AdamW."""

    def __init__(self, setup: Setup) -> None:
        layer = nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True, norm_first=True)
        self._embed = nn.Conv3d(3, 384, (2, 16, 16), (2, 16, 16))
        self._encoder = nn.TransformerEncoder(layer, setup.layers, enable_nested_tensor=False)
        self._head = nn.Linear(384, _CLASSES)
        model = nn.ModuleList([self._embed, self._encoder, self._head]).to(setup.device)
        self._optimizer, self._device = torch.optim.AdamW(model.parameters()), setup.device

    def step(self, batch: dict[str, Any]) -> None:
        video, _, rows = (
            batch[name].to(self._device, non_blocking=True) for name in ("video", "audio", "row")
        )
        with torch.autocast(self._device, torch.bfloat16, enabled=self._device == "cuda"):
            tokens = self._embed(video.transpose(1, 2) / 255).flatten(2).transpose(1, 2)
            logits = self._head(self._encoder(tokens).mean(dim=1))
            loss = nn.functional.cross_entropy(logits, rows % _CLASSES)
        self._optimizer.zero_grad()
        loss.backward()
        self._optimizer.step()
        loss.item()  # This waits for the trainer's own stream, and not for the decoders'.


def measure(
    source: Iterable[dict[str, Any]], trainer: Trainer | None, setup: Setup, workers: int
) -> Result:
    """Train on whole rounds of the workers, once the batches that they made ahead are used up."""
    batches, steps, decoders = iter(source), [], set()

    def take_step() -> float:
        batch = next(batches)
        decoders.update(batch["decoder"])
        start = time.perf_counter()
        if trainer:
            trainer.step(batch)
        return time.perf_counter() - start

    for _ in range(2 * workers + 4):
        take_step()
    gpu = driver.visible_gpus(1)[0]
    with watching_usage(gpu) as readings:
        began = time.perf_counter()
        while not steps or time.perf_counter() < began + setup.seconds:
            steps += [take_step() for _ in range(workers)]
        rate = len(steps) * setup.batch_size / (time.perf_counter() - began)
    use, used = typical_usage(readings) or (math.nan, math.nan)
    return Result(rate, statistics.median(steps), use, used, decoders)


def compare(paths: list[str], setup: Setup, engines: int) -> Iterator[tuple[str, Result]]:
    """Yield the step alone, and then each way to feed it."""
    rows = [{"key": str(at), "path": paths[at % len(paths)]} for at in range(_ROWS)]
    # A failed clip costs next to nothing, so flagging it would flatter the rates.
    on_cpu = ClipDataset(rows, setup.spec, errors="raise")
    on_nvdec = ThroughTheGpusProcess(on_cpu)
    trainer, size = Trainer(setup), setup.batch_size
    cores = min(max(1, CORES - 1), _MAX_WORKERS)
    batch = collate([on_cpu[0]] * size)
    batch |= {name: batch[name].to(setup.device) for name in ("video", "audio", "row")}
    yield "The step alone", measure(itertools.repeat(batch), trainer, setup, 1)

    options = {"collate_fn": collate, "pin_memory": setup.device == "cuda"}
    loader = DataLoader(on_cpu, size, num_workers=cores, **options)
    yield f"The CPU, {cores} workers", measure(loader, trainer, setup, cores)
    loader = DataLoader(on_nvdec, size, num_workers=engines, **options)
    yield "The GPU's process", measure(loader, trainer, setup, engines)
    del loader
    in_trainer = DecodingLoader(on_cpu, size, decoder="nvdec", num_workers=cores)
    yield "Threads in the trainer", measure(in_trainer, trainer, setup, cores)
    yield "Threads in the trainer, with no step", measure(in_trainer, None, setup, cores)


def report(paths: list[str], scratch: Path) -> None:
    machine = driver.describe_machine()
    session.release_idle_sessions()  # An earlier part's would count as the step's own memory.
    if machine.problem:
        print(f"Left out: {machine.problem}.")
    elif is_standin():
        heading("Over the stand-in driver", "Decoder")
        tiny = Setup("cpu", 1, 1, ClipSpec(frames=2, size=16), seconds=0)
        for name, result in compare(paths[:1], tiny, machine.engines):
            row(name, *result.decoders)
    elif not torch.cuda.is_available():
        print("Left out: torch has no CUDA.")
    else:
        print(f"{torch.cuda.get_device_name()}, {machine.engines} engines")
        columns = ("Clips/s", "Step, ms", "Slowdown", "Engine use, %", "More GPU MB", "Decoders")
        heading("Batches of 16", *columns)
        alone = None
        for name, result in compare(paths, Setup("cuda", 16, 12, ClipSpec(), 8), machine.engines):
            alone = alone or result
            step = [
                f"{1000 * result.step_seconds:.1f}",
                f"{result.step_seconds / alone.step_seconds:.2f}",
            ]
            row(
                name,
                f"{result.clips_per_second:.1f}",
                *(["", ""] if name.endswith("no step") else step),
                f"{result.engine_percent:.0f}",
                f"{result.megabytes - alone.megabytes:.0f}",
                "" if result is alone else " and ".join(sorted(result.decoders)),
            )
