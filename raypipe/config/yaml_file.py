"""YAML for job files, with values left as typed."""

import os
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from raypipe.errors import ConfigError
from raypipe.storage.text import decode_text


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the settings to convert, and refuses a repeated key.

    YAML's own guesses would read `frames: 010` as 8 and `output: 2024-01-01` as a date.
    """

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{key.value!r} is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def parse_yaml(text: str, origin: str) -> Any:
    """The value that `text` spells. `origin` begins the message of a `ConfigError`."""
    try:
        documents = [found for found in yaml.load_all(text, _Loader) if found is not None]
    except yaml.MarkedYAMLError as error:
        line = f" line {error.problem_mark.line + 1}:" if error.problem_mark else ""
        raise ConfigError(f"{origin}:{line} {error.problem}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{origin}: {str(error).splitlines()[0]}") from None
    if len(documents) > 1:
        raise ConfigError(f"{origin}: it holds {len(documents)} YAML documents, not one")
    return documents[0] if documents else None


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The settings in a job file, not yet checked."""
    try:
        text = decode_text(Path(path).expanduser().read_bytes(), None, "save the file as UTF-8")
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}") from None
    except ValueError as error:
        raise ConfigError(f"{path}: {error}") from None
    settings = parse_yaml(text, str(path)) or {}
    if not isinstance(settings, dict):
        raise ConfigError(f"{path}: a job file holds `setting: value` lines")
    return settings
