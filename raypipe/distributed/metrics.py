"""Clips, failures and stage times, as Ray metrics."""

from collections.abc import Mapping
from typing import Any

from ray.util.metrics import Counter

from raypipe.errors import DecodeError


class Metrics:
    def __init__(self) -> None:
        self._clips = Counter("raypipe_clips", "Clips loaded, by decoder.", ("decoder",))
        self._failures = Counter("raypipe_failures", "Clips that failed, by kind.", ("kind",))
        self._seconds = Counter("raypipe_stage_seconds", "Actors' time, by stage.", ("stage",))

    def count(self, outcome: Mapping[str, Any] | DecodeError) -> None:
        if isinstance(outcome, DecodeError):
            self._failures.inc(tags={"kind": outcome.kind})
        else:
            self._clips.inc(tags={"decoder": outcome["decoder"]})

    def add_seconds(self, seconds: Mapping[str, float]) -> None:
        for stage, amount in seconds.items():
            if amount > 0:
                self._seconds.inc(amount, {"stage": stage})
