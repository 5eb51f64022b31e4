"""Makes a job's `ShardLayout` from its settings and rows, and compares it with an earlier one."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from raypipe.clips.chunks import Chunking, Chunks
from raypipe.config import Job
from raypipe.config.pack import clip_settings_of_pack
from raypipe.config.view import NamedView
from raypipe.job.fingerprint import fingerprint
from raypipe.job.released_settings import settings_spelt_out
from raypipe.manifest import Manifest
from raypipe.manifest.column_types import types_in_shards
from raypipe.manifest.identity import hash_in_0_2, hash_of_keys
from raypipe.shards.layout import ShardLayout, unchecked_version_for
from raypipe.worker.executor import default_task_rows

_ARGUMENTS = "user_code_arguments"
_MAX_SHARD_CHUNKS = 32


def layout_of_run(job: Job, manifest: Manifest, chunking: Chunking | None = None) -> ShardLayout:
    """Record the settings that decide a sample's bytes, and no others."""
    names = {"clip", "format", "frame_format", "audio_dtype"}
    if job.frame_format == "jpeg":
        names.add("jpeg_quality")
    if job.array_format == "arrow":
        names.add("array_format")
    settings = job.model_dump(mode="json", include=names)
    settings["split_seconds"] = chunking.seconds if chunking else None
    if user_code := job.clip.user_code:
        settings[_ARGUMENTS] = {name: fingerprint(code) for name, code in user_code.items()}
    return _layout_with(settings, job, manifest)


def layout_of_pack(job: Job, manifest: Manifest) -> ShardLayout:
    settings = {
        "format": "pack",
        "pack": job.pack.model_dump(mode="json", exclude={"tone_map"}),  # It is in the clip's.
        "clip": clip_settings_of_pack(job.clip),
    }
    return _layout_with(settings, job, manifest)


def _layout_with(settings: dict[str, Any], job: Job, manifest: Manifest) -> ShardLayout:
    shard_size = job.shard_size or default_task_rows(len(manifest))
    settings = settings | {"shard_size": shard_size}
    types = types_in_shards(manifest.columns, {*job.clip.value_types, *job.clip.array_names})
    keys_hash = hash_of_keys(manifest.columns["key"])
    return ShardLayout(len(manifest), keys_hash, settings, column_types=types)


def in_format_of(earlier: ShardLayout, layout: ShardLayout, manifest: Manifest) -> ShardLayout:
    """Return the layout of these rows as it has to be, to go on in the earlier one's folder."""
    if earlier.is_checked:
        return layout
    version = unchecked_version_for(layout.settings)
    return replace(
        layout, manifest_sha256=hash_in_0_2(manifest), format_version=version, column_types={}
    )


def with_chunks(layout: ShardLayout, chunks: Chunks, shard_size: int | None) -> ShardLayout:
    """Return the layout once these videos are split. `shard_size` is the job's setting."""
    if not chunks:
        return layout
    rows = layout.rows + sum(count - 1 for _, count in chunks)
    shard_size = shard_size or min(default_task_rows(rows), _MAX_SHARD_CHUNKS)
    settings = layout.settings | {"shard_size": shard_size}
    # Splitting gives rows their spans, so only a batch's own values can tell those columns' types.
    edges = ("start", "end")
    types = {name: each for name, each in layout.column_types.items() if name not in edges}
    listed = [list(each) for each in chunks]
    return replace(layout, rows=rows, settings=settings, chunks=listed, column_types=types)


def differences(layout: ShardLayout, earlier: ShardLayout) -> list[str]:
    """Say why this is not the earlier job, in its settings or in its rows."""
    found = different_settings(layout, earlier)
    if layout.is_pack != earlier.is_pack:
        return found
    if layout.manifest_rows != earlier.manifest_rows:
        rows = f"had {earlier.manifest_rows:,} rows and now has {layout.manifest_rows:,}"
        return [*found, f"the manifest {rows}"]
    shard_size = layout.settings["shard_size"]
    if shard_size != earlier.settings["shard_size"]:
        found.append(f"shard_size was {earlier.settings['shard_size']} and is now {shard_size}")
    if layout.manifest_sha256 != earlier.manifest_sha256:
        found.append("the manifest's rows, or the root or `read` settings for them, differ")
    return found


def different_settings(layout: ShardLayout, earlier: ShardLayout) -> list[str]:
    """Say why this job's samples would not be like the earlier one's."""
    if earlier.is_pack and not layout.is_pack:
        return ["it is a pack"]
    if layout.is_pack and not earlier.is_pack:
        return ["it holds samples, and is not a pack"]
    # A setting that is newer than the earlier run counts as having had its default there.
    defaults = Job(manifest="any").model_dump(mode="json", include={"clip", "pack"})
    views = layout.settings["clip"].get("views") or ()
    view_defaults = NamedView().model_dump(mode="json")
    old = _settings_of_samples(earlier)
    if views and old["clip"].get("views"):
        defaults["clip"]["views"] = dict.fromkeys(views, view_defaults)
    new = _settings_of_samples(layout)
    if found := list(_changed_values(old, new, defaults, prefix="")):
        return found
    # raypipe 0.1.0 recorded no arguments, so its jobs are taken on trust.
    new_arguments = layout.settings.get(_ARGUMENTS, {})
    return [
        f"clip.{name} holds other arguments or weights"
        for name, digest in earlier.settings.get(_ARGUMENTS, {}).items()
        if new_arguments.get(name) != digest
    ]


def _settings_of_samples(layout: ShardLayout) -> dict[str, Any]:
    """Return the settings that all the parts of an output have to share."""
    settings = {"array_format": "npy", **settings_spelt_out(layout)}
    del settings["shard_size"]
    settings.pop(_ARGUMENTS, None)
    return settings


def _changed_values(
    old: dict[str, Any], new: dict[str, Any], defaults: dict[str, Any], prefix: str
) -> Iterator[str]:
    for name in old | new:
        default = defaults.get(name)
        before = old.get(name, default)
        after = new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            inner_defaults = default if isinstance(default, dict) else {}
            yield from _changed_values(before, after, inner_defaults, f"{prefix}{name}.")
        elif before != after:
            yield f"{prefix}{name} was {json.dumps(before)} and is now {json.dumps(after)}"
