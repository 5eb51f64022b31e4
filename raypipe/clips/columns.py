"""The columns of a manifest that a spec reads by name."""

import os
from collections.abc import Callable
from typing import Any

from raypipe.clips.spans import listed_numbers
from raypipe.config import ClipSpec, ManifestOptions
from raypipe.errors import ConfigError
from raypipe.manifest import Manifest, ManifestReader
from raypipe.transforms.boxes import parse_boxes


def value_columns(spec: ClipSpec) -> list[str]:
    """Return those that name no files."""
    return [*spec.listed_columns, *spec.offset_columns, *spec.box_columns]


def reader_for(
    spec: ClipSpec, root: str | os.PathLike[str] | None, options: ManifestOptions, **more: Any
) -> ManifestReader:
    """Return a reader that knows what the spec needs. `more` goes to `ManifestReader`."""
    return ManifestReader(
        root,
        options,
        audio_files=spec.frames == 0,
        file_columns=spec.file_columns,
        spans_in_frames=spec.span_unit == "frames",
        spec_columns=value_columns(spec),
        **more,
    )


def check_has_columns(spec: ClipSpec, manifest: Manifest, name: str) -> None:
    """Raise `ConfigError` if no row has a column that the spec names. `name` is the manifest's."""
    for column in [*spec.file_columns, *spec.offset_columns, *spec.box_columns]:
        if column not in manifest.columns and len(manifest):
            raise ConfigError(f"{name}: no row has the column {column!r} that the settings name")


def check_cells(spec: ClipSpec, manifest: Manifest, name: str) -> None:
    """Raise `ConfigError` for a row whose times, indices or boxes cannot be read."""
    for column in spec.listed_columns:
        _parse_each(manifest, column, name, _parse_listed)
    check_boxes(spec, manifest, name)


def check_boxes(spec: ClipSpec, manifest: Manifest, name: str) -> None:
    """Raise `ConfigError` for a row whose boxes cannot be read."""
    for column in spec.box_columns:
        _parse_each(manifest, column, name, parse_boxes)


def _parse_listed(cell: Any, column: str) -> object:
    return listed_numbers({column: cell}, column)


def _parse_each(
    manifest: Manifest, column: str, name: str, parse: Callable[[Any, str], object]
) -> None:
    cells = manifest.columns.get(column, [None])
    for key, cell in zip(manifest.columns["key"], cells, strict=False):
        try:
            parse(cell, column)
        except ValueError as error:
            raise ConfigError(f"{name}: row {key}: {error}") from None
