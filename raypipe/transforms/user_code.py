"""Calls the user's own code, so that what goes wrong there is never blamed on a video."""

from collections.abc import Iterator
from contextlib import contextmanager

from raypipe import heartbeat
from raypipe.config.plugins import short_name
from raypipe.errors import DecodeError, printable
from raypipe.errors.redaction import public_path
from raypipe.sample import Row


@contextmanager
def running_user_code(setting: str, code: object, row: Row | None = None) -> Iterator[None]:
    """Mark the block as the code that a setting names, at work on a row or else being built.

    An exception gains a note that names both, and keeps its type unless that would mislead. A
    supervisor learns the same from the heartbeat, in case the code hangs or crashes.
    """
    name = f"the {setting} {short_name(code)}"
    where = printable(f"on clip {row['key']} ({row['path']})") if row else "while it was built"
    try:
        with heartbeat.in_user_code(name):
            yield
    except SystemExit as error:
        raise RuntimeError(f"{name} called sys.exit({error.code!r}) {where}") from error
    except Exception as error:
        # These would pass for the end of the data, and for a failure of this clip's file.
        own_path = public_path(row["path"]) if row else None
        is_other_file = isinstance(error, DecodeError) and error.path != own_path
        if isinstance(error, StopIteration):  # contextlib would unwrap one given as the cause.
            raise RuntimeError(f"{name} raised {error!r} {where}") from None
        if is_other_file:
            raise RuntimeError(f"{name} raised {error!r} {where}") from error
        error.add_note(f"in {name}, {where}")
        raise
