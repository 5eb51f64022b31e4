"""`_origins/`: for each shard, what its samples were made from. Only a later run reads this."""

from typing import NamedTuple, Self

from raypipe.storage.checksums import DamagedError, from_checked_json, to_checked_json
from raypipe.storage.folder import Folder
from raypipe.storage.output_names import shard_stem

ORIGINS_FOLDER = "_origins"


class Origin(NamedTuple):
    """What one sample was made from."""

    row_key: str
    """The key of the manifest's row. A long video's chunks all have that video's."""
    columns: str
    """A digest of that row's cells, apart from its key and its paths."""
    file_name: str
    stamp: str
    digest: str
    """With `file_name` and `stamp`, the `SourceNote` of the row's files."""


class Origins(NamedTuple):
    shard_sha256: str
    code: dict[str, str]
    """A digest of each of the user's functions, by the name of its setting."""
    samples: dict[str, Origin]
    """By key. A row that the transform dropped is among them, and one that failed is not."""

    @classmethod
    def read(cls, folder: Folder, shard: int) -> Self | None:
        """Return a shard's origins, or None if their file is absent or damaged."""
        try:
            stored = from_checked_json(folder.read(_name(shard)))
        except (FileNotFoundError, DamagedError):
            return None
        samples = {key: Origin._make(each) for key, each in stored["samples"].items()}
        return cls(stored["shard_sha256"], stored["code"], samples)

    def write(self, folder: Folder, shard: int) -> None:
        folder.write(_name(shard), to_checked_json(self._asdict()))


def _name(shard: int) -> str:
    return f"{ORIGINS_FOLDER}/{shard_stem(shard)}.json"
