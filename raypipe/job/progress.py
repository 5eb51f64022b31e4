"""What a job tells its user while it runs: its stage, its progress, and a slow decoder."""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, Self, TextIO

from tqdm import tqdm

from raypipe.errors import WarnOnce
from raypipe.shards.receipts import Receipt
from raypipe.worker.executor import Counts, Pool
from raypipe.worker.worker import fallback_topic

_CLIPS_TO_JUDGE_BY = 100
_REFRESH_SECONDS = 0.5
_LOG_LINE_SECONDS = 30
_QUIET_TERMINAL_SECONDS = 1
_QUIET_LOG_SECONDS = 10
_FIGURES = " {n:,}/{total:,} clips, {rate_noinv_fmt}{postfix}, {remaining} left"


class _Lines:
    """Turns a bar's redrawing into lines."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)

    def flush(self) -> None:
        pass


class _StageLine:
    """Names what a job waits for, and says for how long it has.

    In a terminal this is one line, which is redrawn and at last erased. A log gets a line for each
    stage, and another every half minute.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._on_terminal = stream.isatty()
        self._name = ""
        self._written_at = 0.0
        self._line: Any = None

    def show(self, name: str, seconds: float) -> None:
        text = f"{name} ({seconds:.0f} s)" if seconds >= 1 else name
        if not self._on_terminal:
            if name != self._name or time.monotonic() > self._written_at + _LOG_LINE_SECONDS:
                self._name = name
                self._written_at = time.monotonic()
                print(text, file=self._stream, flush=True)
        elif self._line is None:
            self._line = tqdm(
                desc=text, bar_format="{desc}", file=self._stream, leave=False, dynamic_ncols=True
            )
        else:
            self._line.set_description_str(text)

    def close(self) -> None:
        if self._line is not None:
            self._line.close()
            self._line = None
            # If another bar stood above this line, tqdm leaves the cursor where the line ended.
            print(end="\r", file=self._stream, flush=True)


@contextmanager
def _repeating(action: Callable[[], None]) -> Iterator[None]:
    """Call `action` on another thread, twice a second, within the block."""
    stop = threading.Event()

    def repeat() -> None:
        while not stop.wait(_REFRESH_SECONDS):
            action()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@contextmanager
def stage(
    name: str, enabled: bool, at_once: bool = False, stream: TextIO | None = None
) -> Iterator[None]:
    """Show the name of the block's work, if that takes a while or else `at_once`.

    It goes to `stream`, or else to stderr.
    """
    if not enabled:
        yield
        return
    line = _StageLine(stream or sys.stderr)
    began = time.monotonic()
    quiet_seconds = _QUIET_TERMINAL_SECONDS if sys.stderr.isatty() else _QUIET_LOG_SECONDS

    def refresh() -> None:
        seconds = time.monotonic() - began
        if at_once or seconds >= quiet_seconds:
            line.show(name, seconds)

    refresh()
    with closing(line), _repeating(refresh):
        yield


class Progress:
    """Shows the pool's stage until its first clip is done, and from then on its clips.

    Those are the finished tasks' clips, plus what the pool reports of the others.
    """

    def __init__(self, total: int, enabled: bool, pool: Pool) -> None:
        self._total = total
        self._enabled = enabled
        self._pool = pool
        self._finished: dict[int, tuple[int, int]] = {}
        self._stage_line = _StageLine(sys.stderr)
        self._stage = ""
        self._stage_began = time.monotonic()
        self._bar: Any = None
        self._stack = ExitStack()

    def finish_task(self, number: int, done: int, failed: int) -> None:
        self._finished[number] = (done, failed)

    def say(self, message: str) -> None:
        if self._enabled:
            tqdm.write(message, file=sys.stderr)

    def _refresh(self) -> None:
        counts = {**self._pool.unfinished_counts(), **self._finished}
        if counts or self._bar is not None:
            self._show(counts)
            return
        name = self._pool.stage()
        if name != self._stage:
            self._stage = name
            self._stage_began = time.monotonic()
        self._stage_line.show(name, time.monotonic() - self._stage_began)

    def _show(self, counts: Counts) -> None:
        all_done = sum(done for done, _ in counts.values())
        failed = f"{sum(failed for _, failed in counts.values()):,} failed"
        if self._bar is None:
            self._stage_line.close()
            self._bar = _start_bar(self._total, all_done, failed, self._stage_began)
            if all_done < self._total:  # Otherwise closing draws it, and a log needs it only once.
                self._bar.refresh()
        self._bar.set_postfix_str(failed, refresh=False)
        self._bar.update(all_done - self._bar.n)

    def _close(self) -> None:
        self._stage_line.close()
        if self._finished or self._bar is not None:
            self._show(self._finished)
            self._bar.close()

    def __enter__(self) -> Self:
        if self._enabled:
            self._stack.callback(self._close)
            self._stack.enter_context(_repeating(self._refresh))
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()


def _start_bar(total: int, done: int, postfix: str, began: float) -> Any:
    """Return a bar that is not yet drawn.

    Its rate counts from when the work on the clips `began`, and so leaves out the start-up.
    """
    on_terminal = sys.stderr.isatty()
    bar = tqdm(
        total=total,
        initial=done,
        file=sys.stderr if on_terminal else _Lines(),
        unit=" clips",
        bar_format="{percentage:3.0f}%" + ("|{bar}|" if on_terminal else "") + _FIGURES,
        postfix=postfix,
        mininterval=_REFRESH_SECONDS / 2 if on_terminal else _LOG_LINE_SECONDS,
        maxinterval=float("inf"),
        miniters=0,
        smoothing=0,
        dynamic_ncols=on_terminal,
        delay=1,  # It would otherwise be drawn now, before it has a rate.
    )
    bar.delay = bar.initial = 0
    bar.start_t -= time.monotonic() - began
    return bar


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
