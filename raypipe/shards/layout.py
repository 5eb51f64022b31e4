"""`_job.json`: which rows go into which shard, and everything that decides their bytes."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from raypipe.errors import ConfigError
from raypipe.shards.formats import FORMATS, PACK, Format
from raypipe.storage.folder import Folder
from raypipe.storage.output_names import (
    FIRST_CHECKED_VERSION,
    FORMAT_VERSION,
    JOB_FILE,
    shard_stem,
)

_APPENDED_VERSION = 3


@dataclass(frozen=True)
class ShardLayout:
    """What a job records of itself, so that a later run can tell whether it is the same job.

    Each `--append` adds a part, which is a layout of its own. The fields describe one part, and the
    first part also holds the others. A part never changes, so its receipts stay valid.
    """

    rows: int
    manifest_sha256: str
    settings: dict[str, Any]
    format_version: int = FORMAT_VERSION
    chunks: list[list[int]] = field(default_factory=list)
    """[row of the manifest, how many chunks] for each video that is split. `rows` counts these.

    The file calls them `windows`.
    """
    first_shard: int = 0
    column_types: dict[str, list[str]] = field(default_factory=dict)
    """As `manifest/column_types.py` describes them. Format versions 1 to 3 have none."""
    appended: tuple["ShardLayout", ...] = ()

    @property
    def is_pack(self) -> bool:
        return bool(self.settings["format"] == "pack")

    @property
    def is_checked(self) -> bool:
        """Whether its shards have checksums within. All the parts of an output agree on this."""
        return self.format_version >= FIRST_CHECKED_VERSION

    @property
    def has_typed_columns(self) -> bool:
        return self.settings.get("array_format") == "arrow"

    def with_part(self, part: "ShardLayout") -> Self:
        """Return the layout with a further part, whose shards follow all the others."""
        placed = replace(part, first_shard=self.shard_count)
        return replace(self, appended=(*self.appended, placed))

    @property
    def manifest_rows(self) -> int:
        return self.rows - sum(count - 1 for _, count in self.chunks)

    @classmethod
    def read(cls, folder: Folder) -> Self | None:
        """Read a folder's layout, or return None if it holds no job."""
        try:
            stored = json.loads(folder.read(JOB_FILE))
            if stored["format_version"] > FORMAT_VERSION:
                raise ConfigError(f"{folder} was written by a newer raypipe; upgrade to read it")
            appended = tuple(map(cls._from_stored, stored.pop("appended", ())))
            layout = replace(cls._from_stored(stored), appended=appended)
            for part in layout.parts:  # These raise if a field is not as it was written.
                part.shard_name(part.shards.stop)
            return layout
        except (FileNotFoundError, NotADirectoryError):
            return None
        except ConfigError:
            raise
        except (ValueError, KeyError, TypeError) as error:
            raise ConfigError(f"{folder}: {JOB_FILE} is damaged ({error})") from None

    @classmethod
    def _from_stored(cls, stored: dict[str, Any]) -> Self:
        if stored["format_version"] < FIRST_CHECKED_VERSION:  # An append may have raised it.
            stored["format_version"] = unchecked_version_for(stored["settings"])
        return cls(chunks=stored.pop("windows", []), **stored)

    def _to_stored(self) -> dict[str, Any]:
        names = ("rows", "manifest_sha256", "settings", "format_version")
        optional = {
            "windows": self.chunks,
            "first_shard": self.first_shard,
            "column_types": self.column_types,
        }
        stored = {name: getattr(self, name) for name in names}
        return stored | {name: value for name, value in optional.items() if value}

    def to_json(self) -> bytes:
        stored = self._to_stored()
        if self.appended:  # The version makes an older reader refuse, and not miss these rows.
            appended = [part._to_stored() for part in self.appended]
            version = max(self.format_version, _APPENDED_VERSION)
            stored |= {"format_version": version, "appended": appended}
        return json.dumps(stored, indent=1, sort_keys=True).encode() + b"\n"

    @cached_property
    def digest(self) -> str:
        """Names this part alone."""
        return hashlib.sha256(replace(self, appended=()).to_json()).hexdigest()[:16]

    @property
    def parts(self) -> list["ShardLayout"]:
        return [self, *self.appended]

    @property
    def shards(self) -> range:
        """The numbers of this part's shards."""
        count = len(range(0, self.rows, self.settings["shard_size"]))
        return range(self.first_shard, self.first_shard + count)

    @property
    def shard_count(self) -> int:
        """The shards of all the parts."""
        return self.parts[-1].shards.stop

    @property
    def total_rows(self) -> int:
        """The rows of all the parts."""
        return sum(part.rows for part in self.parts)

    def part_of(self, shard: int) -> "ShardLayout":
        return next(part for part in self.parts if shard in part.shards)

    @property
    def format(self) -> Format:
        return PACK if self.is_pack else FORMATS[self.settings["format"]]

    def rows_of(self, shard: int) -> range:
        """Return the numbers, among this part's rows, of those in one of its shards."""
        size = self.settings["shard_size"]
        start = (shard - self.first_shard) * size
        return range(start, min(start + size, self.rows))

    def shard_name(self, shard: int) -> str:
        return f"{shard_stem(shard)}.{self.format.extension}"


def unchecked_version_for(settings: dict[str, Any]) -> int:
    """Return the format version that releases 0.1 and 0.2 gave a part with these settings."""
    if settings.get("array_format") == "arrow":
        return 3
    if settings["format"] == "pack":
        return 2
    return 1
