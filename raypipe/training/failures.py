"""Tells the user of clips that were flagged, as a training loop might never look at `ok`."""

from raypipe.errors import warn

_MAX_WARNINGS = 10


class FailureLog:
    """Counts flagged clips, and warns of the first few."""

    def __init__(self) -> None:
        self.count = 0

    def add(self, error: str) -> None:
        """Take a sample's `error`. A clip that the user's transform dropped is no failure."""
        if error.startswith("dropped:"):
            return
        self.count += 1
        if self.count <= _MAX_WARNINGS:
            warn(f"a clip is flagged as not `ok`: {error}")
