"""Writes docs/settings.md from the docstrings of the settings' fields."""

import json
from typing import Any

from pydantic.fields import FieldInfo

from raypipe.cli.arguments import PACK_FLAGS, RUN_FLAGS
from raypipe.config import DatasetEntry, audio, augment
from raypipe.config.base import Settings
from raypipe.config.clip import ClipSpec
from raypipe.config.job import Job, ManifestOptions
from raypipe.config.pack import PackSpec
from raypipe.config.view import NamedView, View
from tools.docstrings import source_of, table, with_links

_OPENING = """# Settings

Each table lists the keys of one section of a [job file](jobs.md#job-files), which are also the
arguments of one Python class. On the command line, `--set clip.stride=4` sets any of them, and the
common ones have flags. [Limits](jobs.md#limits) apply to their sizes."""

SECTIONS: list[tuple[type[Settings], str]] = [
    (Job, "These are the top-level keys of a job file."),
    (ClipSpec, "Under `clip:`, beside all the settings of a [view](#view)."),
    (View, "Under `clip:`, or under one of its `views`."),
    (NamedView, "A view under `clip.views` also takes these."),
    (augment.Augment, "Under `clip.augment`. `true` in place of a section takes its defaults."),
    (augment.RandomResizedCrop, "Under `clip.augment.random_resized_crop`."),
    (augment.RandomCrop, "Under `clip.augment.random_crop`."),
    (augment.ColorJitter, "Under `clip.augment.color_jitter`."),
    (augment.Normalize, "Under `clip.augment.normalize`. The defaults are ImageNet's."),
    (augment.Masks, "Under `clip.augment.time_mask` or `frequency_mask`."),
    (audio.Preset, "Under `clip.audio`, to adjust a [preset](audio.md#presets)."),
    (audio.Waveform, "Under `clip.audio`, for the audio's samples themselves."),
    (audio.KaldiFbank, "Under `clip.audio`, beside the settings of a [waveform](#waveform)."),
    (audio.MelSpectrogram, "Under `clip.audio`, beside the settings of a [waveform](#waveform)."),
    (ManifestOptions, "Under `read:`."),
    (
        DatasetEntry,
        "Under `read.dataset`, for [a dataset of your own](datasets.md#your-own-entry).",
    ),
    (PackSpec, "Under `pack:`."),
]
# These classes leave out the settings that the table of another class has.
_LISTED_ELSEWHERE = {
    ClipSpec: View,
    NamedView: View,
    audio.KaldiFbank: audio.AudioInput,
    audio.MelSpectrogram: audio.AudioInput,
}
_PREFIXES = {Job: "", ClipSpec: "clip.", View: "clip.", PackSpec: "pack."}
_FLAGS = {setting: flag for flag, setting, _, _ in RUN_FLAGS + PACK_FLAGS}
_FLAGS |= {"manifest": "MANIFEST", "output": "OUT"}


def description_of(model: type[Settings], setting: str) -> str:
    """Return the docstring that follows the field, in the class that defines it."""
    owner = next(each for each in model.__mro__ if setting in vars(each).get("__annotations__", ()))
    docstring = source_of(owner)[setting].docstring
    if docstring is None:
        raise ValueError(f"{owner.__name__}.{setting} has no docstring")
    return docstring.value


def _as_yaml(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_as_yaml, value))}]"
    if isinstance(value, float):
        return f"{value:g}"
    return value if isinstance(value, str) else json.dumps(value)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    is_empty = default in (None, {}) or isinstance(default, Settings)
    return "" if is_empty else f"`{_as_yaml(default)}`"


def _table_of(model: type[Settings]) -> str:
    elsewhere = _LISTED_ELSEWHERE.get(model, Settings).model_fields
    rows = []
    for name, field in model.model_fields.items():
        if name in elsewhere:
            continue
        flag = model in _PREFIXES and _FLAGS.get(_PREFIXES[model] + name)
        setting = f"`{name}` (`{flag}`)" if flag else f"`{name}`"
        rows.append([setting, _default(field), with_links(description_of(model, name))])
    return table(["Setting", "Default", "Meaning"], rows)


def page() -> str:
    parts = [f"## {model.__name__}\n\n{place}\n\n{_table_of(model)}" for model, place in SECTIONS]
    return "\n\n".join([_OPENING, *parts])
