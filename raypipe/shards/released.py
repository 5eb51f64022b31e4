"""Resumes the jobs of raypipe 0.1.0, which hashed a manifest's links with their secrets."""

from collections.abc import Mapping
from dataclasses import replace

from raypipe.config import Job
from raypipe.manifest import Manifest
from raypipe.manifest.identity import released_hash_of
from raypipe.shards.layout import JOB_FILE, ShardLayout
from raypipe.shards.output import FAILURES_FILE, Output, own_files
from raypipe.shards.receipts import Receipt
from raypipe.storage.folder import Folder


def as_begun(job: Job, folder: Folder, layout: ShardLayout, manifest: Manifest) -> ShardLayout:
    """Return the layout with the folder's own hash, if 0.1.0 made that of this very manifest."""
    earlier = None if job.overwrite else ShardLayout.read(folder)
    if earlier is None or earlier.manifest_sha256 == layout.manifest_sha256:
        return layout
    has_shards = set(own_files(folder)) - {JOB_FILE, FAILURES_FILE}
    if has_shards and earlier.manifest_sha256 == released_hash_of(manifest):
        return replace(layout, manifest_sha256=earlier.manifest_sha256)
    return layout


def reusable_receipts(output: Output, manifest: Manifest) -> Mapping[int, Receipt]:
    """Return the receipts of the shards whose samples a retry of the failed rows may keep.

    Where 0.1.0 put a password into the keys, its samples match no row, and are made again.
    """
    has_other_keys = "key" in manifest.as_released
    if has_other_keys and output.layout.manifest_sha256 == released_hash_of(manifest):
        return {}
    return output.finished
