"""YAML for job files, with values left as typed."""

import os
from collections.abc import Hashable
from itertools import chain
from typing import Any

import yaml

from raypipe import limits
from raypipe.config.recipes import find_job_file
from raypipe.errors import ConfigError
from raypipe.storage.text import decode_text

_TOO_DEEP = f"it is nested deeper than the limit of {limits.MAX_NESTING} levels"
_TOO_LARGE = f"it is over the limit of {limits.MAX_JOB_FILE_BYTES:,} bytes"


def _refuse_if(condition: bool, problem: str) -> None:
    if condition:
        raise yaml.MarkedYAMLError(problem=problem)


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the settings to convert, and refuses a repeated key.

    YAML's own guesses would read `frames: 010` as 8 and `output: 2024-01-01` as a date.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = 0
        self._extents: dict[int, tuple[int, int]] = {}
        """For each finished node: its characters and its levels, with aliases written out."""

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Refuse what is too deep or too large before building it, as aliases can multiply."""
        self._depth += 1
        _refuse_if(self._depth > limits.MAX_NESTING, _TOO_DEEP)
        node = super().compose_node(parent, index)
        self._depth -= 1
        assert node is not None
        if id(node) not in self._extents:
            _refuse_if(node.end_mark is None, "an alias refers to the value that holds it")
            self._extents[id(node)] = size, levels = self._extent(node)
            _refuse_if(levels > limits.MAX_NESTING, _TOO_DEEP)
            is_too_large = size > 2 * limits.MAX_JOB_FILE_BYTES
            _refuse_if(is_too_large, f"with its aliases written out, {_TOO_LARGE}")
        return node

    def _extent(self, node: yaml.Node) -> tuple[int, int]:
        if isinstance(node, yaml.ScalarNode):
            return 1 + len(node.value), 1
        children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        extents = [self._extents[id(each)] for each in children]
        deepest = max((levels for _, levels in extents), default=0)
        return 1 + sum(size for size, _ in extents), 1 + deepest

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{key.value!r} is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, origin: str) -> Any:
    """Return the value that `text` spells. `origin` begins the message of a `ConfigError`."""
    try:
        documents = [found for found in yaml.load_all(text, _Loader) if found is not None]
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}:" if error.problem_mark else ""
        raise ConfigError(f"{origin}:{line} {error.problem}") from None
    except (yaml.YAMLError, ValueError) as error:  # A tag such as !!int can give a ValueError.
        raise ConfigError(f"{origin}: {str(error).splitlines()[0]}") from None
    if len(documents) > 1:
        raise ConfigError(f"{origin}: it holds {len(documents)} YAML documents, not one")
    return documents[0] if documents else None


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the settings in a job file or a recipe, not yet checked."""
    job_file = find_job_file(os.fspath(path))
    try:
        with job_file.open("rb") as file:
            data = file.read(limits.MAX_JOB_FILE_BYTES + 1)
        if len(data) > limits.MAX_JOB_FILE_BYTES:
            raise ValueError(_TOO_LARGE)
        text = decode_text(data, None, "save the file as UTF-8")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    settings = parse_yaml(text, str(path)) or {}
    if not isinstance(settings, dict):
        raise ConfigError(f"{path}: a job file holds `setting: value` lines")
    return settings
