"""`read_shards`: the samples of output folders, in any format."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Self

from numpy.typing import NDArray

from raypipe.arrays import as_tensor, map_arrays
from raypipe.errors import ConfigError, JobError, warn
from raypipe.manifest.column_types import ColumnTypes, joined
from raypipe.sample import Sample
from raypipe.shards.formats import BY_EXTENSION, Format
from raypipe.shards.layout import ShardLayout
from raypipe.shards.output import SHARD_NAME, Output
from raypipe.shards.receipts import Receipt, checksum
from raypipe.shards.records import Record, decode_record
from raypipe.storage import locations
from raypipe.storage.checksums import DamagedError, Seekable
from raypipe.storage.folder import Folder, open_folder
from raypipe.storage.output_names import mark_name, receipt_name
from raypipe.storage.random_access import Listed

Outputs = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
"""A job's folder, a folder of shards copied from one, or a single shard; or a list of those."""


class Shard(NamedTuple):
    """One file of samples. Every way to read it gives what was written, or raises `JobError`."""

    folder: Folder
    name: str
    clip_settings: dict[str, Any]
    """The job's `clip`, as `_job.json` has it. It is empty for a shard away from its folder."""
    seal: str | None = None
    """The checksum that it should hold of itself, or None if only the shard can tell."""
    sha256: str = ""
    """What its receipt says, for a shard of format versions 1 to 3, which has no seal."""
    listed: Listed | None = None
    """For such a shard, the version that `locate` has seen."""
    column_types: ColumnTypes | None = None
    """Those of the manifest that it was made from, if `_job.json` has them."""

    @classmethod
    def of(cls, folder: Folder, name: str, clip: dict[str, Any], receipt: Receipt) -> Self:
        return cls(folder, name, clip, receipt.seal or "", "" if receipt.seal else receipt.sha256)

    @property
    def format(self) -> Format:
        return BY_EXTENSION[self.name.rpartition(".")[2]]

    def records(self) -> Iterator[Record]:
        with self._naming_damage(), self.folder.open(self.name) as file:
            if self.sha256 and checksum(file) != self.sha256:
                raise DamagedError("its checksum differs")
            yield from self.format.read(file, self._seal_for(file))

    def samples(self) -> Iterator[Sample]:
        """Yield the samples, with numpy arrays."""
        return map(decode_record, self.records())

    def locate(self) -> tuple[Self, list[tuple[int, int]]]:
        """Return each sample's place, and a shard whose `read_one` takes only this very file."""
        with self._naming_damage(), self.folder.open_ranges(self.name) as file:
            seal = self._seal_for(file)
            located = self._replace(seal=seal, listed=None if seal else Listed(file.version))
            return located, list(self.format.locate(file, seal))

    def read_one(self, place: tuple[int, int]) -> Sample:
        """Return a sample with numpy arrays. Call this on the shard that `locate` gave."""
        with self._naming_damage(), self.folder.open_ranges(self.name) as file:
            try:
                return decode_record(self.format.read_one(file, self.seal or "", *place))
            finally:  # If the file has been replaced, that is the cause of any other error.
                if self.listed:
                    file.check_unchanged(self.listed)

    def _seal_for(self, file: Seekable) -> str:
        return self.format.seal_of(file) if self.seal is None else self.seal

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise JobError(f"{self.folder}/{self.name}: it is gone") from None
        except DamagedError as error:
            remedy = "copy it again, or run `raypipe verify` and then its job to rebuild it"
            raise JobError(f"{self.folder}/{self.name}: {error}; {remedy}") from None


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
        JobError: A shard is missing, damaged or replaced. Reading a sample raises this too.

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
    if named := SHARD_NAME.fullmatch(locations.split_options(location)[0].rpartition("/")[2]):
        return [_single_shard(open_folder(locations.parent(location)), named[0], int(named[1]))]
    folder = open_folder(location)
    if (layout := ShardLayout.read(folder)) is None:
        found = filter(None, map(SHARD_NAME.fullmatch, folder.list()))
        if not (names := [each[0] for each in sorted(found, key=lambda each: int(each[1]))]):
            raise ConfigError(f"{folder} holds no shards")
        return [Shard(folder, name, {}) for name in names]
    if layout.is_pack:
        raise _is_a_pack(folder)
    output = Output(folder, layout)
    for shard, cause in output.damaged.items():
        raise _damage(folder, layout.shard_name(shard), cause)
    clip = layout.settings.get("clip", {})
    shards = []
    absent_rows = 0
    for shard in range(layout.shard_count):
        name = layout.shard_name(shard)
        if shard in output.finished:
            shards.append(Shard.of(folder, name, clip, output.finished[shard]))
        elif layout.is_checked and output.has_file_of(shard):  # It was copied without its receipt.
            shards.append(Shard(folder, name, clip))
        else:
            absent_rows += len(layout.part_of(shard).rows_of(shard))
    if absent_rows:
        warn(f"{folder} lacks {absent_rows} of its {layout.total_rows} rows")
    types = joined(part.column_types for part in layout.parts)
    return [shard._replace(column_types=types) for shard in shards]


def _single_shard(folder: Folder, name: str, number: int) -> Shard:
    """Return a shard that was named by itself. It may still lie in its job's folder."""
    if _read_if_there(folder, mark_name(number)) is not None:
        raise _damage(folder, name, "it failed verification")
    data = _read_if_there(folder, receipt_name(number))
    if data is None:
        return Shard(folder, name, {})
    receipt = Receipt.from_json(data)
    if receipt is None:
        raise _damage(folder, name, "its receipt is damaged")
    if receipt.pack:
        raise _is_a_pack(folder)
    return Shard.of(folder, name, {}, receipt)


def _read_if_there(folder: Folder, name: str) -> bytes | None:
    try:
        return folder.read(name)
    except (FileNotFoundError, PermissionError):  # A bucket may let us read only the shard.
        return None


def _damage(folder: Folder, name: str, cause: str) -> JobError:
    return JobError(f"{folder}/{name}: {cause}; run the job again to rebuild it")


def _is_a_pack(folder: Folder) -> ConfigError:
    remedy = "give it as the manifest to `ClipDataset`, `stream` or `run`"
    return ConfigError(f"{folder} is a pack, which holds videos and not samples; {remedy}")


def _as_tensor_if_numeric(array: NDArray[Any]) -> Any:
    return as_tensor(array) if array.dtype.kind in "biufc" else array
