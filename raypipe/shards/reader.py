"""`read_shards`: the samples of output folders, in any format."""

import os
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple

from numpy.typing import NDArray

from raypipe.arrays import as_tensor, map_arrays
from raypipe.errors import ConfigError, JobError, warn
from raypipe.sample import Sample
from raypipe.shards.formats import BY_EXTENSION, Format
from raypipe.shards.layout import ShardLayout
from raypipe.shards.output import SHARD_NAME, Output
from raypipe.shards.records import Record, decode_record
from raypipe.storage import locations
from raypipe.storage.folder import Folder, open_folder

Outputs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
"""A job's folder, a folder of shards copied from one, or a single shard; or a list of those."""


class Shard(NamedTuple):
    folder: Folder
    name: str
    clip_settings: dict[str, Any]
    """The job's `clip`, as `_job.json` has it. It is empty for a shard away from its folder."""

    @property
    def format(self) -> Format:
        return BY_EXTENSION[self.name.rpartition(".")[2]]

    def samples(self) -> Iterator[Sample]:
        """Yield the samples, with numpy arrays."""
        return map(decode_record, read_records(self.folder, self.name))


def read_records(folder: Folder, name: str) -> Iterator[Record]:
    with folder.open(name) as file:
        yield from Shard(folder, name, {}).format.read(file)


def read_shards(out: Outputs, arrays: Literal["torch", "numpy"] = "torch") -> Iterator[Sample]:
    """Read the samples that `run` has stored, in the manifest's order. It needs no Ray.

    Appended rows follow the earlier ones. An unfinished job gives what it has, with a warning.

    Args:
        out: A job's folder, a folder of shards copied from one, or a single shard. A list of
            those is read one after another.
        arrays: Whether arrays come as torch tensors or as numpy arrays.

    Yields:
        Each sample as `ClipLoader` gave it, on the CPU. By default `video` is uint8 (T, 3, H, W)
        and `audio` is float32 (bins, frames).

    Raises:
        ConfigError: `out` holds no shards, is a pack, or was written by a newer raypipe.
        JobError: A shard is missing, has the wrong size, or has failed `raypipe verify`.

    Example:
        ```python
        from raypipe import read_shards

        for sample in read_shards("shards"):
            print(sample["key"], sample["video"].shape)
        ```
    """
    if arrays not in ("torch", "numpy"):
        raise ConfigError(f"arrays should be 'torch' or 'numpy', not {arrays!r}")
    shards = find_shards(out)
    samples = (sample for shard in shards for sample in shard.samples())
    return map(with_tensors, samples) if arrays == "torch" else samples


def with_tensors(sample: Sample) -> Sample:
    return map_arrays(_as_tensor_if_numeric, sample)


def find_shards(out: Outputs) -> list[Shard]:
    if not (outputs := [out] if isinstance(out, str | os.PathLike) else list(out)):
        raise ConfigError("the list of outputs is empty")
    return [shard for each in outputs for shard in _shards_in(each)]


def _shards_in(out: str | os.PathLike[str]) -> list[Shard]:
    location = locations.absolute(os.fspath(out))
    if SHARD_NAME.fullmatch(name := locations.split_options(location)[0].rpartition("/")[2]):
        return [Shard(open_folder(locations.parent(location)), name, {})]
    folder = open_folder(location)
    if (layout := ShardLayout.read(folder)) is None:
        found = filter(None, map(SHARD_NAME.fullmatch, folder.list()))
        if not (names := [each[0] for each in sorted(found, key=lambda each: int(each[1]))]):
            raise ConfigError(f"{folder} holds no shards")
        return [Shard(folder, name, {}) for name in names]
    if layout.is_pack:
        remedy = "give it as the manifest to `ClipDataset`, `stream` or `run`"
        raise ConfigError(f"{folder} is a pack, which holds videos and not samples; {remedy}")
    output = Output(folder, layout)
    for shard, cause in output.damaged.items():
        name = layout.shard_name(shard)
        raise JobError(f"{folder}/{name}: {cause}; run the job again to rebuild it")
    if output.pending_rows:
        warn(f"{folder} lacks {output.pending_rows} of its {layout.total_rows} rows")
    clip = layout.settings.get("clip", {})
    return [Shard(folder, layout.shard_name(shard), clip) for shard in sorted(output.finished)]


def _as_tensor_if_numeric(array: NDArray[Any]) -> Any:
    return as_tensor(array) if array.dtype.kind in "biufc" else array
