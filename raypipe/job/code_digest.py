"""A digest of what the user's code does, which comments, docstrings and layout do not change.

It is made of bytecode, as a function from a notebook or a prompt may have no source. It follows the
names that the code uses, into the user's other functions, classes and modules. Installed packages
and data files are not looked into.
"""

import argparse
import dis
import functools
import importlib.util
import inspect
import os
import random
import site
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from raypipe.job.fingerprint import contents_of, digest_of, fingerprint

_WITHOUT_EFFECT = ("NOP", "EXTENDED_ARG")
_WAYS_TO_ALL_ATTRIBUTES = {"vars", "__dict__", "asdict", "model_dump"}
_Variable = tuple[str, str]
"""The name of a module or a class, and a name within it."""


def code_digests(code: Any) -> dict[str, str]:
    """Hash a function, a class, a callable object or a partial.

    Returns:
        The digest of its instructions under "", and that of each variable that it uses by name.
    """
    # A variable that the code itself assigns, such as a model loaded on first use, is its state.
    # The first walk finds those, and the second passes over them.
    walk = _Walk(code, ignored=_Walk(code, ignored=set()).assigned)
    digests = {"": digest_of(walk.instructions)}
    for (_, name), value in walk.variables.items():
        digests[name] = digest_of([digests.get(name, ""), fingerprint(walk.used_part_of(value))])
    return digests


class _Walk:
    """Collects all of the user's code that can be reached from one value."""

    def __init__(self, start: Any, ignored: set[_Variable]) -> None:
        self.instructions: list[str] = []
        self.variables: dict[_Variable, Any] = {}
        """The global variables and class attributes that are used."""
        self.assigned: set[_Variable] = set()
        self._ignored = ignored
        self._names: dict[str, None] = {}
        """Every name and text in the code, any of which may select an attribute."""
        self._modules: list[ModuleType] = []
        self._imported: set[str] = set()
        self._seen: dict[int, Any] = {}
        self._visit(start)
        # For `helpers.scale(x)`, the bytecode tells only that some `scale` is used.
        while unseen := self._unseen_in_modules():
            for (module, name), value in unseen.items():
                self._note(module, name, value)

    def used_part_of(self, value: Any) -> Any:
        """A script's settings also hold what its transform never reads, such as its flags."""
        kind = type(value)
        holds_settings = isinstance(value, argparse.Namespace | SimpleNamespace) or (
            _is_users_module(kind.__module__) and not callable(value)
        )
        if not holds_settings or not hasattr(value, "__dict__") or isinstance(value, dict | list):
            return value
        if self._names.keys() & _WAYS_TO_ALL_ATTRIBUTES:
            return vars(value)
        return {name: each for name, each in vars(value).items() if name in self._names}

    def _unseen_in_modules(self) -> dict[_Variable, Any]:
        return {
            (module.__name__, name): value
            for module in self._modules
            for name, value in vars(module).items()
            if name in self._names
            and not name.startswith("__")
            and (module.__name__, name) not in self.variables.keys() | self._ignored
        }

    def _visit(self, value: Any) -> None:
        if isinstance(value, str | bytes | int | float) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, ModuleType):
            self._modules += [value] if _is_users_module(value.__name__) else []
            return
        if inspect.isclass(value):
            for kind in value.__mro__:
                self._visit_class(kind)
            return
        if isinstance(value, FunctionType) and _is_users(value.__code__.co_filename):
            self._visit_function(value)
        self._visit(type(value))
        # These lead from a method, a property or a decorator to the function within.
        for name in ("__func__", "__wrapped__", "fget", "func"):
            if inspect.getattr_static(value, name, None) is not None:
                self._visit(getattr(value, name, None))
        for each in contents_of(value) or ():
            self._visit(each)

    def _visit_class(self, kind: type) -> None:
        if not _is_users_module(kind.__module__):
            return
        for name, member in sorted(vars(kind).items()):
            is_pythons_own = name.startswith(("__", "_abc_")) and not callable(member)
            if not is_pythons_own:
                self._note(kind.__qualname__, name, member)

    def _visit_function(self, function: FunctionType) -> None:
        known = function.__globals__
        for opname, argument in self._read(function.__code__, known.get("__package__")):
            if opname == "STORE_GLOBAL":
                self.assigned.add((function.__module__, argument))
            elif opname in ("LOAD_GLOBAL", "LOAD_NAME") and argument in known:
                self._note(function.__module__, argument, known[argument])

    def _note(self, owner: str, name: str, value: Any) -> None:
        if (owner, name) in self._ignored:
            return
        if _differs_in_each_process(value):
            value = None
        self.variables[owner, name] = value
        self._visit(value)

    def _read(self, code: CodeType, package: str | None) -> list[tuple[str, Any]]:
        found = list(_instructions_of(code))
        for at, (opname, argument) in enumerate(found):
            self.instructions.append(f"{opname} {fingerprint(argument)}")
            if isinstance(argument, str):
                self._names[argument] = None
            if opname == "IMPORT_NAME":
                (_, level), (_, members) = found[at - 2 : at]
                for member in ("", *(members or ())):
                    name = "." * level + ".".join(filter(None, [argument, member]))
                    self._read_module(name, package)
        return found

    def _read_module(self, relative_name: str, package: str | None) -> None:
        """Hash all of a module that a function imports for itself, which may not have run yet."""
        with suppress(ImportError, ValueError):  # It is no module, but a name within one.
            name = importlib.util.resolve_name(relative_name, package)
            if name in self._imported or not _is_users_package(name.partition(".")[0]):
                return
            self._imported.add(name)
            spec = importlib.util.find_spec(name)
            code = getattr(spec and spec.loader, "get_code", lambda name: None)(name)
            if spec and code:
                self._read(code, spec.parent)


def _differs_in_each_process(value: Any) -> bool:
    """Whether this is the environment, a random generator or one of a generator's methods."""
    owner = type(getattr(value, "__self__", value) if callable(value) else value)
    is_generator = issubclass(owner, random.Random | np.random.Generator | np.random.RandomState)
    return value is os.environ or is_generator


def _instructions_of(code: CodeType) -> Iterator[tuple[str, Any]]:
    """Yield each operation with its argument, and those of the functions within."""
    kept: list[dis.Instruction] = []
    number_at_offset = {}
    for instruction in dis.get_instructions(code):
        number_at_offset[instruction.offset] = len(kept)
        if instruction.opname not in _WITHOUT_EFFECT:
            kept.append(instruction)
    yield "ARGUMENTS", code.co_varnames
    for instruction in kept:
        if isinstance(instruction.argval, CodeType):
            yield from _instructions_of(instruction.argval)
        elif instruction.opcode in dis.hasjrel:
            yield instruction.opname, number_at_offset.get(instruction.argval)
        else:
            yield instruction.opname, instruction.argval


def _is_users_module(name: str) -> bool:
    """Tell this of a module that has been imported."""
    if name.partition(".")[0] in ("raypipe", *sys.stdlib_module_names):
        return False
    module = sys.modules.get(name)
    folders = getattr(module, "__dict__", {}).get("__path__", ())
    return _is_users(getattr(module, "__file__", None) or next(iter(folders), None))


def _is_users_package(name: str) -> bool:
    """Tell this of a top-level package or module, without importing it."""
    spec = name not in ("raypipe", *sys.stdlib_module_names) and importlib.util.find_spec(name)
    if not spec:
        return False
    return _is_users(spec.origin or next(iter(spec.submodule_search_locations or ()), None))


def _is_users(file: str | None) -> bool:
    """Code with no file has been typed at a prompt, or into a notebook."""
    return file is None or not file.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders += [each for each in sys.path if each.endswith(("site-packages", "dist-packages"))]
    return ("<frozen ", *(f"{each}/" for each in [*folders, Path(__file__).parents[1]]))
