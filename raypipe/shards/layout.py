"""`_job.json`: which rows go into which shard, and everything that decides their bytes."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from raypipe.config import Job
from raypipe.config.pack import clip_settings_of_pack
from raypipe.errors import ConfigError
from raypipe.manifest import Manifest
from raypipe.manifest.identity import hash_of
from raypipe.manifest.pack_index import NEWEST_FORMAT_VERSION, PACK_FORMAT_VERSION
from raypipe.shards.fingerprint import fingerprint
from raypipe.shards.formats import FORMATS, PACK, Format
from raypipe.shards.records import FORMAT_VERSION
from raypipe.storage.folder import Folder

JOB_FILE = "_job.json"
_ARGUMENTS = "user_code_arguments"
_MAX_SHARD_ROWS = 256
_MAX_SHARD_CHUNKS = 32
_MIN_SHARDS = 64


def default_shard_size(rows: int) -> int:
    """Small manifests get small shards, so that every actor has work.

    The cluster's size plays no part, so a job can resume on any other.
    """
    return min(_MAX_SHARD_ROWS, max(1, rows // _MIN_SHARDS))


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
    appended: tuple["ShardLayout", ...] = ()

    @classmethod
    def of(cls, job: Job, manifest: Manifest, chunk_seconds: float | None = None) -> Self:
        names = {"clip", "format", "frame_format", "audio_dtype"}
        names |= {"jpeg_quality"} if job.frame_format == "jpeg" else set()
        names |= {"array_format"} if job.array_format == "arrow" else set()
        settings = job.model_dump(mode="json", include=names)
        settings["shard_size"] = job.shard_size or default_shard_size(len(manifest))
        settings["split_seconds"] = chunk_seconds
        if digests := {name: fingerprint(each) for name, each in job.clip.user_code.items()}:
            settings[_ARGUMENTS] = digests
        return cls(len(manifest), hash_of(manifest), settings, _version_for(settings))

    @classmethod
    def of_pack(cls, job: Job, manifest: Manifest) -> Self:
        clip = clip_settings_of_pack(job.clip)
        settings: dict[str, Any] = {
            "format": "pack",
            "pack": job.pack.model_dump(mode="json"),
            "clip": clip,
        }
        settings["shard_size"] = job.shard_size or default_shard_size(len(manifest))
        return cls(len(manifest), hash_of(manifest), settings, _version_for(settings))

    @property
    def is_pack(self) -> bool:
        return bool(self.settings["format"] == "pack")

    @property
    def has_typed_columns(self) -> bool:
        return self.settings.get("array_format") == "arrow"

    def with_part(self, part: "ShardLayout") -> Self:
        """Return the layout with a further part, whose shards follow all the others."""
        placed = replace(part, first_shard=self.shard_count)
        return replace(self, appended=(*self.appended, placed))

    def with_chunks(self, chunks: Sequence[Sequence[int]], shard_size: int | None) -> Self:
        """Return the layout once these videos are split. `shard_size` is the job's setting."""
        if not chunks:
            return self
        rows = self.rows + sum(count - 1 for _, count in chunks)
        shard_size = shard_size or min(default_shard_size(rows), _MAX_SHARD_CHUNKS)
        settings = self.settings | {"shard_size": shard_size}
        return replace(self, rows=rows, settings=settings, chunks=[list(each) for each in chunks])

    @property
    def manifest_rows(self) -> int:
        return self.rows - sum(count - 1 for _, count in self.chunks)

    @classmethod
    def read(cls, folder: Folder) -> Self | None:
        """Read a folder's layout, or return None if it holds no job."""
        try:
            stored = json.loads(folder.read(JOB_FILE))
            if stored["format_version"] > NEWEST_FORMAT_VERSION:
                raise ConfigError(f"{folder} was written by a newer raypipe; upgrade to read it")
            appended = tuple(map(cls._from_stored, stored.pop("appended", ())))
            return replace(cls._from_stored(stored), appended=appended)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise ConfigError(f"{folder}: {JOB_FILE} is damaged ({error})") from None

    @classmethod
    def _from_stored(cls, stored: dict[str, Any]) -> Self:
        stored["format_version"] = _version_for(stored["settings"])
        return cls(chunks=stored.pop("windows", []), **stored)

    def _to_stored(self) -> dict[str, Any]:
        names = ("rows", "manifest_sha256", "settings", "format_version")
        optional = {"windows": self.chunks, "first_shard": self.first_shard}
        stored = {name: getattr(self, name) for name in names}
        return stored | {name: value for name, value in optional.items() if value}

    def to_json(self) -> bytes:
        stored = self._to_stored()
        if self.appended:  # The version makes an older reader refuse, and not miss these rows.
            appended = [part._to_stored() for part in self.appended]
            stored |= {"format_version": NEWEST_FORMAT_VERSION, "appended": appended}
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
        return f"shard-{shard:05d}.{self.format.extension}"

    def differences_from(self, earlier: Self) -> list[str]:
        """Say why this is not the earlier job, in its settings or in its rows."""
        found = self.different_settings(earlier)
        if self.is_pack != earlier.is_pack:
            return found
        before, now = earlier.manifest_rows, self.manifest_rows
        if now != before:
            return [*found, f"the manifest had {before:,} rows and now has {now:,}"]
        if (size := self.settings["shard_size"]) != earlier.settings["shard_size"]:
            found.append(f"shard_size was {earlier.settings['shard_size']} and is now {size}")
        if self.manifest_sha256 != earlier.manifest_sha256:
            found.append("the manifest's rows, or the root or `read` settings for them, differ")
        return found

    def different_settings(self, earlier: Self) -> list[str]:
        """Say why this job's samples would not be like the earlier one's."""
        if self.is_pack != earlier.is_pack:
            return ["it is a pack" if earlier.is_pack else "it holds samples, and is not a pack"]
        # A setting that is newer than the earlier run counts as having had its default there.
        defaults = Job(manifest="any").model_dump(mode="json", include={"clip", "pack"})
        old, new = (
            {"array_format": "npy", **each.settings, "shard_size": None} for each in (earlier, self)
        )
        # Older releases recorded no arguments, so their jobs are taken on trust.
        old_arguments, new_arguments = old.pop(_ARGUMENTS, {}), new.pop(_ARGUMENTS, {})
        return list(_differences(old, new, defaults, "")) or [
            f"clip.{name} holds other arguments or weights"
            for name, digest in old_arguments.items()
            if new_arguments.get(name) != digest
        ]


def _version_for(settings: dict[str, Any]) -> int:
    """Return the oldest format that has these settings, so that older readers still work."""
    if settings.get("array_format") == "arrow":
        return NEWEST_FORMAT_VERSION
    return PACK_FORMAT_VERSION if settings["format"] == "pack" else FORMAT_VERSION


def _differences(
    old: dict[str, Any], new: dict[str, Any], defaults: dict[str, Any], prefix: str
) -> Iterator[str]:
    for name in {**old, **new}:
        before, after = old.get(name, defaults.get(name)), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            inner = defaults[name] if isinstance(defaults.get(name), dict) else {}
            yield from _differences(before, after, inner, f"{prefix}{name}.")
        elif before != after:
            yield f"{prefix}{name} was {json.dumps(before)} and is now {json.dumps(after)}"
