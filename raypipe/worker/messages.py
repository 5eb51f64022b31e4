"""What a supervisor and its child say to each other.

    supervisor                          child
    Start            ---------------->  builds the loader
                     <----------------  Ready, or Failed
    Requests         ---------------->  queues them, and works through them in order
                     <----------------  AnswerInBuffer, once for each request, or Failed
    BufferIsFree     ---------------->  may use that buffer again

An `Answer` can be many megabytes, so it is pickled into a buffer, a file in memory that both
processes have open. The messages themselves pass through a socket.
"""

import socket
import traceback
from collections.abc import Mapping
from typing import Any, NamedTuple

from raypipe.errors import ConfigError, GpuError, JobError, StorageError
from raypipe.sample import ClipRequest
from raypipe.storage.health import StoreHealth

ANSWER_BUFFERS = 2
"""The child can work this many answers ahead of its supervisor."""


class Start(NamedTuple):
    work: bytes
    """A pickled `Work`. Only the child unpickles it, so no actor imports the user's code."""
    decoder: Any
    """A `DecoderSetup`, whose module imports this one."""
    store_health: StoreHealth
    sys_path: list[str]
    """The supervisor's, so that the user's modules are found."""
    self_test: bool
    """Whether to decode a generated clip next, and then to say `Ready` a second time."""


class Requests(NamedTuple):
    requests: list[ClipRequest]


class BufferIsFree(NamedTuple):
    pass


class Ready(NamedTuple):
    pass


class AnswerInBuffer(NamedTuple):
    buffer_number: int


class Failed(NamedTuple):
    """The child ends with an error that is not the clip's."""

    error: Exception


class Answer(NamedTuple):
    outcome: Any
    """What the work gives for a row, or a `DecodeError`."""
    seconds: dict[str, float]
    """The time spent since the previous answer, by stage."""
    warnings: Mapping[str, str] = {}
    """All of the loader's warnings so far, by topic. No user sees what the child itself logs."""
    source_note: Any = None
    """For a job, the `SourceNote` of the row's file, if that could be opened."""


def portable(error: BaseException) -> Exception:
    """Convert an error that is not the clip's to one that any process can unpickle.

    A machine's fault keeps its one line. A bug brings its traceback.
    """
    # A note says in which of the user's functions, and on which clip, the error arose.
    notes = "".join(f" ({note})" for note in getattr(error, "__notes__", ()))
    for kind in (ConfigError, GpuError, JobError, StorageError):
        if type(error) is kind:
            return kind(f"{error}{notes}")
    if isinstance(error, OSError | MemoryError | OverflowError) and not notes:
        return JobError(f"on {socket.gethostname()}: {str(error) or type(error).__name__}")
    trace = "".join(traceback.format_exception(error))
    return JobError(f"{type(error).__name__}: {error}{notes}\n{trace}")
