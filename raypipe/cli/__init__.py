"""The `raypipe` command. Exit status 0: finished. 1: failed. 2: bad usage."""

import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from raypipe.cli.arguments import parse_arguments
from raypipe.errors import ConfigError, GpuError, JobError, printable


class _Terminated(KeyboardInterrupt):
    """SIGTERM, as from a scheduler that pre-empts the machine."""


def _terminate(*_: object) -> NoReturn:
    raise _Terminated


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_arguments(sys.argv[1:] if arguments is None else arguments)
    if os.getcwd() not in sys.path:  # so that a `module:name` setting finds a file there
        sys.path.append(os.getcwd())
    # The import comes only now, so that --help is instant. `doctor` has to run without pyarrow.
    module = import_module(f"{__name__}.{'doctor' if options.command == 'doctor' else 'commands'}")

    previous = signal.signal(signal.SIGTERM, _terminate)
    try:
        status: int = getattr(module, options.command)(options)
    except (ConfigError, JobError, GpuError, OSError) as error:
        # Only the traceback of a bug in a worker has more than one line.
        lines = str(error).split("\n") if "\nTraceback" in str(error) else [str(error)]
        print("raypipe:", "\n".join(map(printable, lines)), file=sys.stderr)
        status = 2 if isinstance(error, ConfigError) else 1
    except KeyboardInterrupt as interruption:
        hint = (
            "; run the same command to go on" if options.command in ("run", "pack", "demo") else ""
        )
        print(f"raypipe: interrupted{hint}", file=sys.stderr)
        status = 128 + (signal.SIGTERM if isinstance(interruption, _Terminated) else signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, previous)
    return status
