"""The shard formats. Each is a module with a writer and readers, and an entry in `FORMATS`."""

from collections.abc import Callable, Iterator
from typing import IO, Any, NamedTuple, Protocol

from raypipe.manifest import Manifest, pack_index
from raypipe.sample import Row
from raypipe.shards.formats import pack, parquet, webdataset
from raypipe.shards.records import Record, RecordFormat
from raypipe.storage.checksums import Seekable
from raypipe.storage.folder import Folder


class RecordWriter(Protocol):
    def add(self, record: Record) -> None: ...
    def close(self) -> None: ...

    seal: str
    """Once it is closed, this is what `seal_of` gives for the file."""


class Format(NamedTuple):
    """The functions that read raise `DamagedError`, and never give other values than were written.

    A shard's seal is a checksum that stands for all of it, and that is quick to look up. Shards of
    format versions 1 to 3 have the seal "", and only their structure can be checked.
    """

    extension: str
    writer: Callable[[IO[bytes], Any, bool], RecordWriter]
    """Takes an open file, what `schema_for` gave, and whether to write checksums."""
    seal_of: Callable[[Seekable], str]
    read: Callable[[Seekable, str], Iterator[Record]]
    """Takes the seal that the shard should have, as the next two do."""
    locate: Callable[[Seekable, str], Iterator[tuple[int, int]]]
    """Gives two numbers for each record, with which `read_one` reads only that one."""
    read_one: Callable[[Seekable, str, int, int], Record]
    list_rows: Callable[[Folder, str], list[Row]]
    """Gives each record's `key`, `path` and any `video_key`, and reads no array."""
    schema_for: Callable[[Manifest, RecordFormat], Any] = lambda manifest, record_format: None
    """Works out, once for a job, what all its shards have to agree on."""


FORMATS = {
    "parquet": Format(
        extension="parquet",
        writer=parquet.Writer,
        seal_of=parquet.seal_of,
        read=parquet.read,
        locate=parquet.locate,
        read_one=parquet.read_one,
        list_rows=parquet.list_rows,
        schema_for=parquet.schema_for,
    ),
    "webdataset": Format(
        extension="tar",
        writer=webdataset.Writer,
        seal_of=webdataset.seal_of,
        read=webdataset.read,
        locate=webdataset.locate,
        read_one=webdataset.read_one,
        list_rows=webdataset.list_rows,
    ),
}
BY_EXTENSION = {each.extension: each for each in FORMATS.values()}
"""The formats that hold samples. A pack holds videos, and is read as a manifest."""
PACK = FORMATS["webdataset"]._replace(
    writer=pack.Writer,
    list_rows=pack.list_rows,
    schema_for=lambda rows, _: pack_index.schema_for(rows),
)
