"""Keeps an output that raypipe 0.1 or 0.2 began on the pixels and the sound of those releases.

They did not tone-map, mixed stereo even where it cancels, and packed deep grey video as 8 bits.
Their packs had more reference frames, and no ready audio. They took no sound from an
`audio_path`.
"""

from dataclasses import replace
from typing import Any, TypeVar

from raypipe.arrays import is_array
from raypipe.audio import features_for
from raypipe.config import Job
from raypipe.config.audio import AudioSetting, Preset
from raypipe.config.base import Settings
from raypipe.errors import ConfigError, warn
from raypipe.manifest import Manifest
from raypipe.manifest.table import AUDIO_PATH
from raypipe.sample import UnreadPath
from raypipe.shards.layout import ShardLayout

_Settings = TypeVar("_Settings", bound=Settings)
_CLIP = {"tone_map": False}
_PACK = {
    "cut_to_8_bits": True,
    "channels": "mix",
    "crf": 22.0,
    "x264_preset": "veryfast",
    "key_frame_interval": 24,
    "reference_interval": 8,
    "ready_audio": None,
}


def has_released_defaults(layout: ShardLayout) -> bool:
    return "tone_map" not in layout.settings["clip"]


def names_audio_files(job: Job, manifest: Manifest) -> bool:
    """Whether those releases read the manifest otherwise, as they knew no `audio_path`."""
    return AUDIO_PATH in manifest.columns or AUDIO_PATH in job.read.columns


def with_own_sound(job: Job, manifest: Manifest) -> Manifest:
    """Return rows that keep their videos' sound. They were read without `separate_audio`.

    Raises:
        ConfigError: The job asks for the separate files, or adds rows that would lack their sound.
    """
    cells = manifest.columns.get(AUDIO_PATH)
    if job.clip.audio is None or cells is None:
        return manifest
    files = f"the files in the column {AUDIO_PATH}"
    cause = f"an earlier release began {job.output}, and did not read {files}"
    remedy = "to get that sound, use another folder, or --overwrite"
    wants_files = job.read.columns.get(AUDIO_PATH, job.append)
    if wants_files or not all(isinstance(cell, str | None) for cell in cells):
        raise ConfigError(f"{cause}. Its shards can still be read; {remedy}")
    warn(f"{cause}, so its rows keep their videos' own sound; {remedy}")
    unread = [cell and UnreadPath(cell) for cell in cells]
    return replace(manifest, columns=manifest.columns | {AUDIO_PATH: unread})


def refuse_array_cells(job: Job, manifest: Manifest) -> None:
    """Raise `ConfigError` if a released pack holds as text what would now be added as lists."""
    for name, cells in manifest.columns.items():
        if any(is_array(cell) and cell.ndim > 1 for cell in cells):
            raise ConfigError(
                f"an earlier release began {job.output}, and stored arrays such as those of the "
                f"column {name!r} as text. It can still be read; use another folder, or --overwrite"
            )


def with_released_defaults(job: Job) -> Job:
    """Return the job with those defaults. What the user has set stays, and may then be refused."""
    clip = _with_defaults(job.clip, _CLIP)
    clip = clip.model_copy(update={"audio": _with_plain_mix(clip.audio)})
    return job.model_copy(update={"clip": clip, "pack": _with_defaults(job.pack, _PACK)})


def settings_spelt_out(layout: ShardLayout) -> dict[str, Any]:
    """Return a layout's settings as `with_released_defaults` would have had them recorded."""
    if not has_released_defaults(layout):
        return layout.settings
    clip = layout.settings["clip"] | _CLIP
    if layout.is_pack:
        return layout.settings | {"clip": clip, "pack": _PACK | layout.settings["pack"]}
    audio = clip["audio"]
    if isinstance(audio, dict) and audio["channels"] is None:
        audio = Preset(**audio)
    if isinstance(audio, str | Preset):
        audio = _with_plain_mix(audio)  # type: ignore[arg-type]
    clip["audio"] = audio.model_dump(mode="json") if isinstance(audio, Preset) else audio
    return layout.settings | {"clip": clip}


def _with_defaults(settings: _Settings, defaults: dict[str, Any]) -> _Settings:
    unset = defaults.keys() - settings.model_fields_set
    return settings.model_copy(update={name: defaults[name] for name in unset})


def _with_plain_mix(audio: AudioSetting) -> AudioSetting:
    if audio is None or features_for(audio).input.channels != "auto":
        return audio
    if isinstance(audio, str):
        return Preset(kind=audio, channels="mix")
    if audio.channels is None:
        return audio.model_copy(update={"channels": "mix"})
    return _with_defaults(audio, {"channels": "mix"})
