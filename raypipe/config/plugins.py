"""Users' own code as a setting: samplers, transforms and flow models."""

import functools
import inspect
import pkgutil
import re
from collections.abc import Callable
from typing import Annotated, Any

from pydantic import BeforeValidator, PlainSerializer


def find_callable(value: Any) -> Any:
    """A callable, from itself or from "module:name"."""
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


def name_of(value: Any) -> str:
    """What a job records of it, the same in every process."""
    if isinstance(value, str):
        return value
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}:{value.__qualname__}"
    name = f"{type(value).__module__}:{type(value).__qualname__}"
    # Objects such as torchvision's transforms differ only in their arguments.
    described = " ".join(re.sub(r" at 0x[0-9a-f]+", "", repr(value)).split())
    return name if described.startswith("<") else f"{name} {described}"


def build(value: Callable[..., Any]) -> Callable[..., Any]:
    """Calls a class, or a function that needs no argument, to get the real thing."""
    is_factory = inspect.isclass(value)
    if inspect.isfunction(value) or isinstance(value, functools.partial):
        is_factory = all(
            each.default is not each.empty or each.kind is each.VAR_KEYWORD
            for each in inspect.signature(value).parameters.values()
        )
    built: Callable[..., Any] = value() if is_factory else value
    return built


Plugin = Annotated[
    Callable[..., Any], BeforeValidator(find_callable), PlainSerializer(name_of, when_used="json")
]
