"""A digest of the arguments that the user's code holds, so that `Dim(8)` differs from `Dim(1)`."""

import functools
import hashlib
import inspect
import re
import sys
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

import numpy as np

from raypipe.arrays import as_numpy, is_array
from raypipe.config.plugins import short_name


def fingerprint(code: Any) -> str:
    """Hash an object's attributes, a partial's arguments, or a function's defaults and closure.

    A pickle would not do, as its bytes differ from run to run. `code_digest` hashes the code.
    """
    return digest_of(_describe(code, {}))


def digest_of(pieces: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece.encode(errors="replace") + b"\0")
    return digest.hexdigest()[:16]


def _describe(value: Any, seen: dict[int, Any]) -> Iterator[str]:
    """Yield texts that depend on a value's contents, and not on the process that holds it."""
    if inspect.isclass(value) or inspect.ismodule(value):
        yield value.__name__
    elif is_array(value) and hasattr(value, "dtype"):
        array = np.ascontiguousarray(as_numpy(value))
        data = repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
        yield f"{array.dtype} {array.shape} {hashlib.sha256(data).hexdigest()}"
    elif isinstance(value, set | frozenset):  # whose order differs from run to run
        yield from sorted(map(fingerprint, value))
    elif (contents := contents_of(value)) is None:
        yield re.sub(r" at 0x[0-9a-f]+", "", repr(value))
    elif id(value) not in seen:  # An object may hold itself.
        yield f"{short_name(value)} {len(contents)}"
        for each in contents:
            yield from _describe(each, seen | {id(value): value})


def contents_of(value: Any) -> list[Any] | None:
    """Return the values that an object holds, or None if its `repr` is all there is to it."""
    if isinstance(value, OrderedDict):  # such as the layers of a torch module
        return list(value.items())
    if isinstance(value, Mapping):
        return sorted(value.items(), key=lambda pair: str(pair[0]))
    if type(value).__module__.startswith(("pandas", "pyarrow")):  # whose `repr` leaves rows out
        for method in ("to_dict", "to_pylist"):
            if hasattr(value, method):
                return [getattr(value, method)()]
    if isinstance(value, list | tuple):
        return list(value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__self__]
    if inspect.isfunction(value):
        captured = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                captured.append(cell.cell_contents)
        return [value.__defaults__, value.__kwdefaults__, captured]
    # The standard library's objects, such as loggers and locks, hold the state of this process.
    package = type(value).__module__.partition(".")[0]
    if package in sys.stdlib_module_names and not isinstance(value, SimpleNamespace):
        return None
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    state = {name: getattr(value, name, None) for name in slots} | getattr(value, "__dict__", {})
    return [state] if state else None
