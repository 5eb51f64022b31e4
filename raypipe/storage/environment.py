"""Time limits that are set in environment variables."""

import os
from contextlib import suppress

from raypipe.errors import ConfigError


def seconds_from(variable: str, default: float) -> float:
    """Read a variable, or raise `ConfigError`. A plain `ValueError` would pass for a bad URL."""
    text = os.environ.get(variable) or default
    with suppress(ValueError):
        if (seconds := float(text)) >= 0:
            return seconds
    raise ConfigError(f"{variable} should be a number of seconds, not {text!r}")
