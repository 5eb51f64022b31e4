"""WebDataset shards: `KEY.json`, and `KEY.NAME.npy` for each array or `KEY.video.N.jpg`."""

import base64
import io
import itertools
import json
import tarfile
from collections.abc import Iterator
from typing import IO, Any, cast

from raypipe.arrays import as_lists
from raypipe.manifest.keys import member_stem
from raypipe.sample import EXTRAS_COLUMN, Row
from raypipe.shards.formats import tar_seals
from raypipe.shards.records import ARRAY_NAMES, Record
from raypipe.storage.checksums import DamagedError, Seekable, read_at
from raypipe.storage.folder import Folder

_EXTRA = "extra."
seal_of = tar_seals.seal_of


def as_text(value: Any) -> str:
    """Write out what JSON lacks and a Parquet manifest can hold, such as dates and bytes."""
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def members_of(record: Record) -> Iterator[tuple[str, bytes]]:
    values = dict(record)
    arrays = {name: values.pop(name) for name in values.pop(ARRAY_NAMES)}
    extras = values.pop(EXTRAS_COLUMN, ())
    yield "json", json.dumps(values, default=as_text, sort_keys=True).encode()
    for name, array in arrays.items():
        if isinstance(array, list):
            yield from ((f"{name}.{at:05d}.jpg", data) for at, data in enumerate(array))
        else:
            yield f"{name}.npy", array
    yield from ((f"{_EXTRA}{name}", data) for name, data in extras)


class Writer:
    """Adds each record's members to a tar. They have no time and no owner, so its bytes repeat."""

    def __init__(self, file: IO[bytes], schema: None, is_checked: bool) -> None:
        self._file = file
        self._is_checked = is_checked
        self._sizes_and_checksums: list[tuple[int, str]] = []
        self._is_closed = False
        self.seal = ""

    def add(self, record: Record) -> None:
        if self._is_checked:  # An earlier release's output goes on with the text of a row's arrays.
            record = {name: as_lists(value) for name, value in record.items()}
        pieces: list[bytes] = []
        stem = member_stem(record["key"], self._is_checked)
        for suffix, data in members_of(record):
            member = tarfile.TarInfo(f"{stem}.{suffix}")
            member.size = len(data)
            if self._is_checked and not pieces:
                member.pax_headers = {"comment": tar_seals.Label().to_text()}
            padding = bytes(-len(data) % tarfile.BLOCKSIZE)
            pieces += [member.tobuf(tarfile.PAX_FORMAT, "utf-8"), data, padding]
        self._file.writelines(pieces)
        if self._is_checked:
            size_bytes = sum(map(len, pieces))
            self._sizes_and_checksums.append((size_bytes, tar_seals.checksum_of(pieces)))

    def close(self) -> None:
        if self._is_closed:
            return
        self._is_closed = True
        self._file.write(tar_seals.end_of_tar(self._file.tell()))
        if self._sizes_and_checksums:
            self.seal = tar_seals.write_labels(self._file, self._sizes_and_checksums)


def read(file: Seekable, seal: str) -> Iterator[Record]:
    for start, stop in locate(file, seal):
        yield read_one(file, seal, start, stop)


def locate(file: Seekable, seal: str) -> Iterator[tuple[int, int]]:
    """Yield each sample's range of bytes, reading only headers."""
    if seal:
        yield from tar_seals.ranges_of_samples(file, seal)
        return
    stop = 0
    for _, group in itertools.groupby(_members(file), lambda each: each.name.partition(".")[0]):
        members = list(group)
        if any(member.pax_headers.keys() - {"path"} for member in members):  # It has labels.
            raise DamagedError("the header of its first sample is damaged")
        last = members[-1]
        stop = last.offset_data + last.size + -last.size % tarfile.BLOCKSIZE
        yield members[0].offset, stop
    tar_seals.check_end(file, stop)


def _members(file: Seekable) -> Iterator[tarfile.TarInfo]:
    file.seek(0)
    try:
        with tarfile.open(fileobj=cast(IO[bytes], file), mode="r:", encoding="utf-8") as tar:
            yield from tar
            # Otherwise the members before a damaged header would pass for a whole sample.
            if any(read_at(file, tar.offset, tarfile.BLOCKSIZE) or b"cut"):
                raise DamagedError(f"it is cut short or damaged after byte {tar.offset:,}")
    except tarfile.TarError as error:
        raise DamagedError(f"it is cut short or damaged ({error})") from None


def read_one(file: Seekable, seal: str, start: int, stop: int) -> Record:
    data = read_at(file, start, stop - start)
    if seal:
        tar_seals.check_sample(data, seal)
    record: Record = {}
    arrays: dict[str, Any] = {}
    try:
        with tarfile.open(fileobj=io.BytesIO(data), mode="r:", encoding="utf-8") as tar:
            members = tar.getmembers()
        for member in members:
            suffix = member.name.partition(".")[2]
            contents = data[member.offset_data : member.offset_data + member.size]
            if suffix == "json":
                record |= json.loads(contents)
            elif suffix.startswith(_EXTRA):
                record.setdefault(EXTRAS_COLUMN, []).append((suffix.removeprefix(_EXTRA), contents))
            elif suffix.endswith(".jpg"):
                arrays.setdefault(suffix.partition(".")[0], []).append(contents)
            else:
                arrays[suffix.removesuffix(".npy")] = contents
    except (tarfile.TarError, ValueError) as error:  # Only a shard without a seal gets this far.
        raise DamagedError(f"it is damaged after byte {start:,} ({error})") from None
    return record | arrays | {ARRAY_NAMES: list(arrays)}


def list_rows(folder: Folder, name: str) -> list[Row]:
    with folder.open_ranges(name) as file:
        members = [each for each in _members(file) if each.name.partition(".")[2] == "json"]
        return [json.loads(read_at(file, each.offset_data, each.size)) for each in members]
