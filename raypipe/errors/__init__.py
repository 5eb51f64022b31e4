"""Error types. A bad file is a `DecodeError`; a bad setting or a bad machine never is."""

import errno
import logging
import mmap
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

from raypipe.errors.redaction import public_path, without_secrets

FailureKind = Literal[
    "missing",
    "empty",
    "unreadable",
    "no-video",
    "truncated",
    "unsupported",
    "too-large",
    "out-of-range",
    "timeout",
    "crashed",
    "ambiguous",
    "dropped",
]


def printable(text: object) -> str:
    """Make a user's text safe to show: with no secret, and nothing that could steer a terminal."""
    public = without_secrets(str(text))
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in public)


def warn(message: str) -> None:
    with _bars_cleared():
        logging.getLogger("raypipe").warning("raypipe: %s", printable(message))


def _bars_cleared() -> AbstractContextManager[None]:
    """In a terminal, a warning would otherwise go on the end of a progress bar's line."""
    on_terminal = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    if not on_terminal or "tqdm" not in sys.modules:
        return nullcontext()
    from tqdm import tqdm

    # A forked process may have been born with tqdm's lock held.
    cleared: AbstractContextManager[None] = tqdm.external_write_mode(sys.stderr, nolock=True)
    return cleared


class WarnOnce:
    """Warns of each topic once. A loader, a job and a stream each have their own."""

    def __init__(self) -> None:
        self.given: dict[str, str] = {}
        """The first message on each topic."""

    def __call__(self, messages: Mapping[str, str]) -> None:
        for topic, message in messages.items():
            if topic not in self.given:
                self.given[topic] = message
                warn(message)


class DecodeError(Exception):
    """One file cannot give what was asked of it. A job records this and goes on.

    A faulty GPU, disk or server never raises it. The arguments are also attributes, and hold no
    password or signature of a link.

    Args:
        kind: What is wrong: "missing", "empty", "unreadable", "no-video", "truncated",
            "unsupported", "too-large", "out-of-range", "ambiguous", "timeout", "crashed" or
            "dropped". docs/decoding.md explains each.
        path: The file's path or URL.
        cause: The reason in words, without the path.

    Example:
        ```python
        from raypipe import DecodeError, VideoReader

        try:
            VideoReader("absent.mp4")
        except DecodeError as error:
            print(error.kind, error.path, error.cause)
        ```
    """

    def __init__(self, kind: FailureKind, path: str, cause: str) -> None:
        # A manifest's path may carry a whole video along, which `str` leaves behind.
        path, cause = public_path(str(path)), without_secrets(cause)
        super().__init__(kind, path, cause)  # pickling rebuilds the error from these
        self.kind, self.path, self.cause = kind, path, cause

    def __str__(self) -> str:
        return printable(f"{self.path}: {self.cause}")


class OutOfRangeError(DecodeError, IndexError):
    """The frame, time or span is not in the file.

    This is the `DecodeError` of kind "out-of-range". It is also an `IndexError`, as Python expects
    of a sequence.

    Args:
        kind: Always "out-of-range".
        path: The file's path or URL.
        cause: What was asked for, and what the file has.
    """

    @classmethod
    def of(cls, path: str, cause: str) -> "OutOfRangeError":
        """Build the error without naming its kind.

        Args:
            path: The file's path or URL.
            cause: What was asked for, and what the file has.

        Returns:
            The error, for the caller to raise.
        """
        return cls("out-of-range", path, cause)


class DroppedError(DecodeError):
    """Your `transform` returned None, so the row has no sample.

    This is the `DecodeError` of kind "dropped". It does not count as a failure for `max_failed`.

    Args:
        kind: Always "dropped".
        path: The file's path or URL.
        cause: The reason in words.
    """

    @classmethod
    def of(cls, path: str) -> "DroppedError":
        """Build the error without naming its kind or its cause.

        Args:
            path: The file's path or URL.

        Returns:
            The error, for the caller to raise.
        """
        return cls("dropped", path, "the transform returned None")


class _Redacted(Exception):
    """Keeps secrets out of its message, as a traceback would print them."""

    def __init__(self, *arguments: object) -> None:
        super().__init__(*(without_secrets(e) if isinstance(e, str) else e for e in arguments))


class ConfigError(_Redacted, ValueError):
    """A setting, job file, manifest or output folder cannot be used.

    The message is one line, and names what to change. It is also a `ValueError`. The `raypipe`
    command exits with status 2 for it.
    """


class GpuError(RuntimeError):
    """The GPU or its driver is absent or faulty, or the GPU is out of memory.

    The file that was being read is not to blame, so no row fails. `raypipe doctor` checks the
    machine. It is also a `RuntimeError`.
    """


class StorageError(_Redacted, OSError):
    """A server or a disk has failed, and retries have not helped.

    No row fails, so a job can be run again once the storage works. It is also an `OSError`.
    """


class JobError(_Redacted, RuntimeError):
    """A job or a stream has stopped, or a job's output is damaged.

    The shards that were written are kept, and running the same job again resumes it. It is also a
    `RuntimeError`.
    """


class FailureBudgetError(JobError):
    """More rows have failed than `max_failed` allows.

    Args:
        message: How many rows failed, and what to do next.
        report: The `Report` that `run` or `pack` would have returned, which is also an attribute.
            It is None if the error comes from anywhere else, such as `stream` or `read_clips`.

    Example:
        ```python
        from raypipe import FailureBudgetError, Job, run

        try:
            report = run(Job(manifest="videos/list.csv", output="shards", max_failed=0.01))
        except FailureBudgetError as error:
            report = error.report
        print(report.failed, "of", report.rows, "rows failed")
        ```
    """

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


@contextmanager
def cuda_errors_as_gpu_errors() -> Iterator[None]:
    """Raise torch's CUDA errors as `GpuError`, so that they are handled like the driver's own."""
    try:
        yield
    except RuntimeError as error:
        # The types are told by name, as this module must not import torch.
        is_cuda_type = type(error).__name__ in ("OutOfMemoryError", "AcceleratorError")
        if is_cuda_type or str(error).startswith("CUDA "):
            message = " ".join([*str(error)[:300].split(), *getattr(error, "__notes__", ())])
            raise GpuError(f"the GPU failed: {message}") from error
        raise


@contextmanager
def naming_full_disk(folder: str) -> Iterator[None]:
    """Add the folder to the error of a full disk. A failed write knows no file name."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise OSError(error.errno, os.strerror(error.errno), folder) from None


def raise_if_out_of_memory(error: Exception) -> None:
    """Raise FFmpeg's error again if the machine is to blame for it, and not the file.

    FFmpeg also reports "out of memory" for an absurd size in a damaged file.
    """
    if isinstance(error, MemoryError):
        try:
            mmap.mmap(-1, 1 << 30).close()
        except OSError:
            raise error from None
