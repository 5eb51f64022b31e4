"""What a job tells its user while it runs: a progress bar or log lines, and a slow decoder."""

import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import Self

from tqdm import tqdm

from raypipe.errors import WarnOnce
from raypipe.shards.receipts import Receipt
from raypipe.worker.executor import Counts
from raypipe.worker.worker import fallback_topic

_CLIPS_TO_JUDGE_BY = 100
_REFRESH_SECONDS = 0.5
_LOG_LINE_SECONDS = 30
_FIGURES = " {n:,}/{total:,} clips, {rate_noinv_fmt}{postfix}, {remaining} left"


class _Lines:
    """Turns a bar's redrawing into lines."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


class Progress:
    """Shows the finished tasks' clips, plus those that `unfinished` reports from the others."""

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

    def finish_task(self, number: int, done: int, failed: int) -> None:
        self._finished[number] = (done, failed)

    def say(self, message: str) -> None:
        if not self._bar.disable:
            self._bar.write(message, file=sys.stderr)

    def _show(self, counts: Counts) -> None:
        all_done = sum(done for done, _ in counts.values())
        all_failed = sum(failed for _, failed in counts.values())
        self._bar.set_postfix_str(f"{all_failed:,} failed", refresh=False)
        self._bar.update(all_done - self._bar.n)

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


class FallbackWatch:
    """Warns if NVDEC leaves most of a job's `clips` to the CPU."""

    def __init__(self, clips: int, warn_once: WarnOnce) -> None:
        self._enough_clips = min(_CLIPS_TO_JUDGE_BY, clips / 2)
        self._warn_once = warn_once
        self._on_nvdec = 0
        self._fallbacks = Counter[str]()

    def count(self, receipt: Receipt) -> None:
        """Add a shard. The clips of a hybrid pool's CPU actors were never offered to NVDEC."""
        self._on_nvdec += receipt.decoders.get("nvdec", 0)
        self._fallbacks.update(receipt.fallbacks)
        fell_back = self._fallbacks.total()
        offered = fell_back + self._on_nvdec
        if fell_back > self._on_nvdec and offered >= self._enough_clips:
            ((reason, _),) = self._fallbacks.most_common(1)
            message = f"most files fall back to the CPU: {fell_back:,} of {offered:,} so far"
            self._warn_once({fallback_topic(reason): f"{message}, mainly as {reason}"})
