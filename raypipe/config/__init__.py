"""Settings. All are frozen, and unknown keys are refused."""

from raypipe.config.audio import KaldiFbank, MelSpectrogram, Preset, Waveform
from raypipe.config.augment import Augment
from raypipe.config.clip import ClipSpec
from raypipe.config.dataset import DatasetEntry
from raypipe.config.job import Job, ManifestOptions
from raypipe.config.pack import PackSpec

__all__ = [
    "Augment",
    "ClipSpec",
    "DatasetEntry",
    "Job",
    "KaldiFbank",
    "ManifestOptions",
    "MelSpectrogram",
    "PackSpec",
    "Preset",
    "Waveform",
]
