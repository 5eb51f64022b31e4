"""Users' own code as a setting: samplers, transforms and flow models."""

import functools
import inspect
import pkgutil
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer


def find_callable(value: Any) -> Any:
    """Return a callable, given itself or "module:name"."""
    if callable(value):
        return value
    if ":" not in str(value):
        raise ValueError(f"should be a callable or 'module:name', not {value!r}")
    try:
        found = pkgutil.resolve_name(value)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {value!r}: {error}") from error
    if not callable(found):
        raise ValueError(f"{value!r} is not a function")
    return found


def short_name(value: Any) -> str:
    """Return "module:name" of a function or a class, or of an object's class."""
    while isinstance(value, functools.partial):
        value = value.func
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{getattr(named, '__module__', '')}:{named.__qualname__}"


def name_of(value: Any) -> str:
    """Return what a job records of a setting's value, which is the same in every process."""
    if isinstance(value, str):
        return value
    if hasattr(value, "__qualname__"):
        return short_name(value)
    name = short_name(type(value))
    # Objects such as torchvision's transforms differ only in their arguments.
    described = " ".join(re.sub(r" at 0x[0-9a-f]+", "", repr(value)).split())
    return name if described.startswith("<") else f"{name} {described}"


def build(value: Callable[..., Any]) -> Callable[..., Any]:
    """Call a class, or a function that needs no argument, to get the real thing."""
    if inspect.isclass(value) or _needs_no_argument(value):
        built: Callable[..., Any] = value()
        return built
    return value


def _needs_no_argument(value: Callable[..., Any]) -> bool:
    if not inspect.isfunction(value) and not isinstance(value, functools.partial):
        return False
    try:
        parameters = inspect.signature(value).parameters.values()
    except ValueError:  # Built-in functions such as `torch.flip` have no signature.
        return False
    return all(
        each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in parameters
    )


Plugin = Annotated[
    Callable[..., Any], BeforeValidator(find_callable), PlainSerializer(name_of, when_used="json")
]
