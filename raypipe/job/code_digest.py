"""A digest of what the user's code does, which comments, docstrings and layout do not change.

It is made of bytecode, as a function from a notebook or a prompt may have no source. It follows the
names that the code uses, into the user's other functions, classes and modules. Installed packages
and data files are not looked into.
"""

import dis
import functools
import importlib.util
import inspect
import site
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from raypipe.job.fingerprint import contents_of, digest_of, fingerprint

_WITHOUT_EFFECT = ("NOP", "EXTENDED_ARG")
_NOT_SET = object()


def code_digest(code: Any) -> str:
    """Hash a function, a class, a callable object or a partial."""
    # A variable that the code itself assigns, such as a model loaded on first use, is its state.
    # The first walk finds those, and the second passes over them.
    first_walk = _Walk(ignored=set())
    first_walk.visit(code)
    walk = _Walk(ignored=first_walk.assigned)
    walk.visit(code)
    values = [f"{name} {fingerprint(value)}" for (_, name), value in walk.variables.items()]
    return digest_of([*walk.instructions, *values])


class _Walk:
    def __init__(self, ignored: set[tuple[str, str]]) -> None:
        self._ignored = ignored
        self.instructions: list[str] = []
        self.variables: dict[tuple[str, str], Any] = {}
        """The global variables and class attributes that are used, by their owner and name."""
        self.assigned: set[tuple[str, str]] = set()
        self._seen: dict[int, Any] = {}

    def visit(self, value: Any) -> None:
        if isinstance(value, str | bytes | int | float | ModuleType) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if inspect.isclass(value):
            for kind in value.__mro__:
                self._visit_class(kind)
            return
        if isinstance(value, FunctionType) and _is_users(value.__code__.co_filename):
            self._visit_function(value)
        self.visit(type(value))
        # These lead from a method, a property or a decorator to the function within.
        for name in ("__func__", "__wrapped__", "fget", "func"):
            if inspect.getattr_static(value, name, None) is not None:
                self.visit(getattr(value, name, None))
        for each in contents_of(value) or ():
            self.visit(each)

    def _visit_class(self, kind: type) -> None:
        if not _is_users_module(sys.modules.get(kind.__module__), kind.__module__):
            return
        for name, member in sorted(vars(kind).items()):
            is_pythons_own = name.startswith(("__", "_abc_")) and not callable(member)
            if not is_pythons_own:
                self._note(kind.__qualname__, name, member)

    def _visit_function(self, function: FunctionType) -> None:
        names: dict[str, None] = {}
        modules = []
        for opname, argument in self._read(function.__code__):
            if opname == "STORE_GLOBAL":
                self.assigned.add((function.__module__, argument))
            elif opname in ("LOAD_GLOBAL", "LOAD_NAME") and argument in function.__globals__:
                value = function.__globals__[argument]
                self._note(function.__module__, argument, value)
                modules += [value] if inspect.ismodule(value) else []
            elif opname in ("LOAD_ATTR", "LOAD_METHOD"):
                names[argument] = None
            elif opname == "IMPORT_NAME":
                self._visit_source_of(argument)
        # For `helpers.scale(x)`, the bytecode tells only that some `scale` is used.
        for module in modules:
            if not _is_users_module(module, module.__name__):
                continue
            for name in names:
                value = vars(module).get(name, _NOT_SET)
                if inspect.ismodule(value):
                    modules += [] if value in modules else [value]
                elif value is not _NOT_SET:
                    self._note(module.__name__, name, value)

    def _visit_source_of(self, module_name: str) -> None:
        """Hash all of a module that a function imports for itself, without running it."""
        top = module_name and importlib.util.find_spec(module_name.partition(".")[0])
        if not (top and top.name != "raypipe" and top.has_location and _is_users(top.origin)):
            return
        spec = importlib.util.find_spec(module_name)
        code = getattr(spec and spec.loader, "get_code", lambda name: None)(module_name)
        if code:
            self._read(code)

    def _note(self, owner: str, name: str, value: Any) -> None:
        if (owner, name) not in self._ignored:
            self.variables[owner, name] = value
            self.visit(value)

    def _read(self, code: CodeType) -> list[tuple[str, Any]]:
        found = list(_instructions_of(code))
        self.instructions += [f"{opname} {fingerprint(argument)}" for opname, argument in found]
        return found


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


def _is_users_module(module: ModuleType | None, name: str) -> bool:
    if name.partition(".")[0] in ("raypipe", *sys.stdlib_module_names):
        return False
    return _is_users(getattr(module, "__file__", None))


def _is_users(file: str | None) -> bool:
    """Code with no file has been typed at a prompt, or into a notebook."""
    return file is None or not file.startswith(_library_folders())


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders += [each for each in sys.path if each.endswith(("site-packages", "dist-packages"))]
    return ("<frozen ", *(f"{each}/" for each in [*folders, Path(__file__).parents[1]]))
