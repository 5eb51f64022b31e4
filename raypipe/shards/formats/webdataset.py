"""WebDataset shards: `KEY.json`, and `KEY.NAME.npy` for each array or `KEY.video.N.jpg`."""

import base64
import io
import itertools
import json
import tarfile
from collections.abc import Iterator
from typing import IO, Any

from raypipe.sample import EXTRAS_COLUMN, Row
from raypipe.shards.records import ARRAY_NAMES, Record
from raypipe.storage.folder import Folder
from raypipe.storage.random_access import RandomAccessFile

_EXTRA = "extra."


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

    def __init__(self, file: IO[bytes], schema: None) -> None:
        self._tar = tarfile.TarFile(fileobj=file, mode="w", encoding="utf-8", copybufsize=1 << 24)

    def add(self, record: Record) -> None:
        for suffix, data in members_of(record):
            member = tarfile.TarInfo(f"{record['key']}.{suffix}")
            member.size = len(data)
            self._tar.addfile(member, io.BytesIO(data))

    def close(self) -> None:
        self._tar.close()


def _key_of(member: tarfile.TarInfo) -> str:
    return member.name.partition(".")[0]


def read(file: IO[bytes]) -> Iterator[Record]:
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
        for _, members in itertools.groupby(tar, _key_of):
            record: Record = {}
            arrays: dict[str, Any] = {}
            for member in members:
                suffix = member.name.partition(".")[2]
                contents = tar.extractfile(member)
                assert contents is not None
                if suffix == "json":
                    record |= json.load(contents)
                elif suffix.startswith(_EXTRA):
                    extra = suffix.removeprefix(_EXTRA), contents.read()
                    record.setdefault(EXTRAS_COLUMN, []).append(extra)
                elif suffix.endswith(".jpg"):
                    arrays.setdefault(suffix.partition(".")[0], []).append(contents.read())
                else:
                    arrays[suffix.removesuffix(".npy")] = contents.read()
            yield record | arrays | {ARRAY_NAMES: list(arrays)}


def _members_by_sample(file: RandomAccessFile) -> list[list[tarfile.TarInfo]]:
    """Read only the headers. Each sample's first member is `KEY.json`."""
    with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
        return [list(members) for _, members in itertools.groupby(tar, _key_of)]


def locate(file: RandomAccessFile) -> list[tuple[int, int]]:
    """Return each sample's range of bytes."""
    samples = _members_by_sample(file)
    return [(each[0].offset, each[-1].offset_data + each[-1].size) for each in samples]


def read_one(file: RandomAccessFile, start: int, stop: int) -> Record:
    # The padding completes the last member's block, and ends the tar.
    return next(read(io.BytesIO(file.read_at(start, stop - start) + bytes(2 * tarfile.BLOCKSIZE))))


def list_rows(folder: Folder, name: str) -> list[Row]:
    with folder.open_ranges(name) as file:
        firsts = [members[0] for members in _members_by_sample(file)]
        return [json.loads(file.read_at(each.offset_data, each.size)) for each in firsts]
