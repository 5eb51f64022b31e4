"""One progress bar on a terminal, and a line now and then in a log."""

import sys
import threading
from collections.abc import Callable, Mapping
from typing import Self

from tqdm import tqdm

Counts = Mapping[int, tuple[int, int]]
"""Clips done and failed, by shard."""

_REFRESH_SECONDS = 0.5
_LOG_LINE_SECONDS = 30
_FIGURES = " {n:,}/{total:,} clips, {rate_noinv_fmt}{postfix}, {remaining} left"


class Tally:
    """An actor that counts the clips of unfinished shards, and passes on their warnings."""

    def __init__(self) -> None:
        self._counts: dict[int, tuple[int, int]] = {}
        self._warnings: dict[str, str] = {}

    def note(self, shard: int, done: int, failed: int, warnings: Mapping[str, str]) -> None:
        self._counts[shard] = done, failed
        self._warnings.update(warnings)

    def warnings(self) -> Mapping[str, str]:
        return self._warnings

    def counts(self) -> Counts:
        return self._counts


class _Lines:
    """Turns a bar's redrawing into lines."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


class Progress:
    """Shows the finished shards' clips, plus those that `unfinished` reports from the others."""

    def __init__(self, total: int, enabled: bool, unfinished: Callable[[], Counts]) -> None:
        on_terminal = sys.stderr.isatty()
        self._bar = tqdm(
            total=total,
            disable=not enabled,
            file=sys.stderr if on_terminal else _Lines(),
            unit=" clips",
            bar_format="{percentage:3.0f}%" + ("|{bar}|" if on_terminal else "") + _FIGURES,
            postfix="0 failed",
            mininterval=_REFRESH_SECONDS / 2 if on_terminal else _LOG_LINE_SECONDS,
            maxinterval=float("inf"),
            miniters=0,
            smoothing=0,
            dynamic_ncols=on_terminal,
        )
        self._unfinished = unfinished
        self._finished: dict[int, tuple[int, int]] = {}
        self._stop = threading.Event()
        self._refresher = threading.Thread(target=self._keep_refreshing, daemon=True)

    def finish_shard(self, shard: int, done: int, failed: int) -> None:
        self._finished[shard] = done, failed

    def say(self, message: str) -> None:
        if not self._bar.disable:
            self._bar.write(message, file=sys.stderr)

    def _show(self, counts: Counts) -> None:
        self._bar.set_postfix_str(f"{sum(each[1] for each in counts.values()):,} failed", False)
        self._bar.update(sum(each[0] for each in counts.values()) - self._bar.n)

    def _keep_refreshing(self) -> None:
        while not self._stop.wait(_REFRESH_SECONDS):
            self._show({**self._unfinished(), **self._finished})

    def __enter__(self) -> Self:
        self._refresher.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._refresher.join()
        self._show(self._finished)
        self._bar.close()
