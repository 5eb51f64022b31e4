"""Audio features. Everything here takes mono float32 (samples,) from -1 to 1, on the CPU."""

from raypipe.audio.presets import AudioFeatures, features_for

__all__ = ["AudioFeatures", "features_for"]
