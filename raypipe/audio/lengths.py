"""Cutting, padding and normalising, which all audio features share."""

import numpy as np
from numpy.typing import NDArray

from raypipe.config import KaldiFbank, MelSpectrogram

Floats = NDArray[np.float32]


def fit_length(values: Floats, length: int) -> Floats:
    """Cut the last axis, or pad it with 0."""
    if (lacking := length - values.shape[-1]) <= 0:
        return values[..., :length]
    return np.concatenate([values, np.zeros((*values.shape[:-1], lacking), values.dtype)], axis=-1)


def at_least(waveform: Floats, samples: int) -> Floats:
    return fit_length(waveform, max(samples, len(waveform)))


def normalised(features: Floats, settings: KaldiFbank | MelSpectrogram) -> Floats:
    """Bring features to the settings' length, mean and deviation, in contiguous memory."""
    fitted = fit_length(features, settings.frames or features.shape[-1])
    centred: Floats = np.subtract(fitted, np.float32(settings.mean), order="C")
    centred /= np.float32(settings.std)
    return centred
