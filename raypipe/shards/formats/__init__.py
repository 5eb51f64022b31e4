"""The shard formats. Each is a module with a writer and a reader, and an entry in `FORMATS`."""

from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, Protocol

from raypipe.manifest import Manifest, pack_index
from raypipe.shards.formats import pack, parquet, webdataset
from raypipe.shards.records import Record, RecordFormat


class RecordWriter(Protocol):
    def add(self, record: Record) -> None: ...
    def close(self) -> None: ...


class Format(NamedTuple):
    extension: str
    writer: Callable[[IO[bytes], Any], RecordWriter]
    """Takes an open file, and what `schema_for` gave."""
    read: Callable[[IO[bytes]], Iterator[Record]]
    schema_for: Callable[[Manifest, RecordFormat], Any] = lambda manifest, record_format: None
    """Works out, once for a job, what all its shards have to agree on."""


FORMATS = {
    "parquet": Format("parquet", parquet.Writer, parquet.read, parquet.schema_for),
    "webdataset": Format("tar", webdataset.Writer, webdataset.read),
}
BY_EXTENSION = {each.extension: each for each in FORMATS.values()}
"""The formats that hold samples. A pack holds videos, and is read as a manifest."""
PACK = Format("tar", pack.Writer, webdataset.read, lambda rows, _: pack_index.schema_for(rows))
