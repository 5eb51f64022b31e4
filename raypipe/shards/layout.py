"""`_job.json`: which rows go into which shard, and everything that decides their bytes."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from raypipe.config import Job
from raypipe.config.pack import clip_settings_of_pack
from raypipe.errors import ConfigError
from raypipe.manifest import Manifest
from raypipe.manifest.identity import hash_of
from raypipe.manifest.pack_index import PACK_FORMAT_VERSION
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
    """What a job records of itself, so that a later run can tell whether it is the same job."""

    rows: int
    manifest_sha256: str
    settings: dict[str, Any]
    format_version: int = FORMAT_VERSION
    chunks: list[list[int]] = field(default_factory=list)
    """[row of the manifest, how many chunks] for each video that is split. `rows` counts these.

    The file calls them `windows`.
    """

    @classmethod
    def of(cls, job: Job, manifest: Manifest, chunk_seconds: float | None = None) -> Self:
        names = {"clip", "format", "frame_format", "audio_dtype"}
        names |= {"jpeg_quality"} if job.frame_format == "jpeg" else set()
        settings = job.model_dump(mode="json", include=names)
        settings["shard_size"] = job.shard_size or default_shard_size(len(manifest))
        settings["split_seconds"] = chunk_seconds
        if digests := {name: fingerprint(each) for name, each in job.clip.user_code.items()}:
            settings[_ARGUMENTS] = digests
        return cls(len(manifest), hash_of(manifest), settings)

    @classmethod
    def of_pack(cls, job: Job, manifest: Manifest) -> Self:
        clip = clip_settings_of_pack(job.clip)
        settings: dict[str, Any] = {
            "format": "pack",
            "pack": job.pack.model_dump(mode="json"),
            "clip": clip,
        }
        settings["shard_size"] = job.shard_size or default_shard_size(len(manifest))
        return cls(len(manifest), hash_of(manifest), settings, PACK_FORMAT_VERSION)

    @property
    def is_pack(self) -> bool:
        return bool(self.settings["format"] == "pack")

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
            if stored["format_version"] > PACK_FORMAT_VERSION:
                raise ConfigError(f"{folder} was written by a newer raypipe; upgrade to read it")
            return cls(chunks=stored.pop("windows", []), **stored)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise ConfigError(f"{folder}: {JOB_FILE} is damaged ({error})") from None

    def to_json(self) -> bytes:
        stored = asdict(self)
        if chunks := stored.pop("chunks"):
            stored["windows"] = chunks
        return json.dumps(stored, indent=1, sort_keys=True).encode() + b"\n"

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.to_json()).hexdigest()[:16]

    @property
    def shard_count(self) -> int:
        return len(range(0, self.rows, self.settings["shard_size"]))

    @property
    def format(self) -> Format:
        return PACK if self.is_pack else FORMATS[self.settings["format"]]

    def rows_of(self, shard: int) -> range:
        size = self.settings["shard_size"]
        return range(shard * size, min((shard + 1) * size, self.rows))

    def shard_name(self, shard: int) -> str:
        return f"shard-{shard:05d}.{self.format.extension}"

    def differences_from(self, earlier: Self) -> list[str]:
        if self.is_pack != earlier.is_pack:
            return ["it is a pack" if earlier.is_pack else "it holds samples, and is not a pack"]
        # A setting that is newer than the earlier run counts as having had its default there.
        defaults = Job(manifest="any").model_dump(mode="json", include={"clip", "pack"})
        old, new = dict(earlier.settings), dict(self.settings)
        # Older releases recorded no arguments, so their jobs are taken on trust.
        old_arguments, new_arguments = old.pop(_ARGUMENTS, {}), new.pop(_ARGUMENTS, {})
        found = list(_differences(old, new, defaults, "")) or [
            f"clip.{name} holds other arguments or weights"
            for name, digest in old_arguments.items()
            if new_arguments.get(name) != digest
        ]
        before, now = earlier.manifest_rows, self.manifest_rows
        if now != before:
            found = [each for each in found if not each.startswith("shard_size")]
            found.append(f"the manifest had {before:,} rows and now has {now:,}")
        elif self.manifest_sha256 != earlier.manifest_sha256:
            found.append("the manifest's rows, or the root or `read` settings for them, differ")
        return found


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
