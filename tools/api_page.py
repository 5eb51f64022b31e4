"""Writes docs/api.md from the docstrings of the public names."""

import inspect
import pkgutil
from collections.abc import Iterator
from typing import Any

import griffe

from raypipe.config.base import Settings
from tools.docstrings import source_of, to_markdown

_OPENING = """# API reference

These names are public, and programs that use them keep working in later releases. Other modules may
move. [Which entry point to use](entry-points.md) compares them, and [output](output.md#a-sample)
lists a sample's keys. The examples read a video `match.mp4`, a folder `videos` with a list
`videos/list.csv`, and the output `shards` of a job."""

# A name with no module is imported from `raypipe` itself.
GROUPS = {
    "Reading videos": ["VideoReader", "raypipe.decode.reader:Frame", "ClipLoader"],
    "Manifests": ["read_manifest", "list_classes", "mix"],
    "Jobs": ["run", "pack", "Report", "PackReport", "connect"],
    "Training": [
        "stream",
        "raypipe.distributed.streaming.stream:ClipStream",
        "raypipe.training.rank:RankBatches",
        *("ClipDataset", "ClipSampler", "DecodingLoader", "collate"),
        *("for_transformers", "collate_for_transformers", "without_ignored"),
    ],
    "Ray Data": ["read_clips", "read_dataset"],
    "Reading shards": ["read_shards", "ShardDataset"],
    "Settings": [
        *("Job", "ClipSpec", "Augment", "ManifestOptions", "PackSpec"),
        "raypipe.config:DatasetEntry",
        *("raypipe.config:Preset", "raypipe.config:Waveform"),
        *("raypipe.config:KaldiFbank", "raypipe.config:MelSpectrogram"),
    ],
    "Errors": [
        *("DecodeError", "OutOfRangeError", "DroppedError", "ConfigError"),
        *("JobError", "FailureBudgetError", "GpuError", "StorageError"),
    ],
    "Generated clips": ["raypipe.synthetic:write_clip"],
    "The decord layer": [
        "raypipe.compat.decord:VideoReader",
        "raypipe.compat.decord:AudioReader",
        "raypipe.compat.decord:AVReader",
    ],
}
RETURNED_TYPES = {"Frame", "ClipStream", "RankBatches"}
"""Users get these from other calls, and never build them."""
# raypipe's own modules and Ray call these members, and users do not.
_INTERNAL = {
    "ClipLoader": {"load", "load_each", "plan_each", "prepare", "prepare_audio", "blank"},
    "ClipDataset": {"draw_for", "raises", "request", "store_health", "update_world_size"},
    "ClipStream": {"streaming_split"},
}
_SPECIAL_METHODS = ("__call__", "__getitem__", "__iter__", "__len__")


def resolve(name: str) -> Any:
    return pkgutil.resolve_name(name if ":" in name else f"raypipe:{name}")


def members_of(value: Any) -> Iterator[Any]:
    """Yield the methods and properties of a class that its users call."""
    source = source_of(value)
    for name, member in source.members.items():
        if name in _INTERNAL.get(source.name, ()):
            continue
        if issubclass(value, Settings | Exception):
            is_public = name.startswith("from_")
        elif name.startswith("_"):
            is_public = name in _SPECIAL_METHODS and member.docstring is not None
        else:
            is_public = member.is_function or "property" in member.labels
        if is_public:
            yield member


def parameters_of(source: Any) -> list[griffe.Parameter]:
    return [each for each in source.parameters if each.name not in ("self", "cls")]


def _signature(name: str, source: Any) -> str:
    """Return a call with its defaults. The docstring gives the types in words."""
    stars = {"variadic positional": "*", "variadic keyword": "**"}
    parts = []
    for each in parameters_of(source):
        kind = each.kind.value
        if kind == "keyword-only" and not any(part.startswith("*") for part in parts):
            parts.append("*")
        default = "" if each.default is None or kind in stars else f"={each.default}"
        parts.append(f"{stars.get(kind, '')}{each.name}{default}")
    return f"{name}({', '.join(parts)})"


def _call_of(name: str, value: Any) -> str:
    """Return the line under an entry's heading, which says how to reach it."""
    full_name = name.replace(":", ".") if ":" in name else f"raypipe.{name}"
    if inspect.isclass(value) and issubclass(value, Settings):
        link = f"settings.md#{value.__name__.lower()}"
        return f"`{full_name}(**settings)` takes [these settings]({link})."
    if inspect.isclass(value) and issubclass(value, Exception):
        bases = [
            each
            for each in value.__mro__[1:]
            if each not in Exception.__mro__ and not each.__name__.startswith("_")
        ]
        kinds = ", ".join(f"`{each.__name__}`" for each in bases or [Exception])
        return f"`{full_name}` inherits from {kinds}."
    if value.__name__ in RETURNED_TYPES:
        return ""
    if "dataclass" in source_of(value).labels:
        return f"`{full_name}`"
    return f"`{_signature(full_name, source_of(value))}`"


def _entry(name: str) -> Iterator[str]:
    value = resolve(name)
    title = f"decord.{value.__name__}" if "decord" in name else value.__name__
    yield f"### {title}"
    yield _call_of(name, value)
    yield to_markdown(source_of(value).docstring)
    for member in members_of(value) if inspect.isclass(value) else ():
        own_name = f"{value.__name__}.{member.name}"
        yield f"#### `{_signature(own_name, member) if member.is_function else own_name}`"
        yield to_markdown(member.docstring)


def page() -> str:
    parts = [_OPENING]
    for title, names in GROUPS.items():
        parts.append(f"## {title}")
        for name in names:
            parts += filter(None, _entry(name))
    return "\n\n".join(parts)
