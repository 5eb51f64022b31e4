"""What all settings share: the base model, small value types and one-line error messages."""

import difflib
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from raypipe.errors import ConfigError, printable

DecoderChoice = Literal["auto", "nvdec", "cpu"]
Fit = Literal["crop", "stretch"]
Interpolation = Literal["bilinear", "bicubic"]
Size = int | tuple[int, int] | None
MAX_SIDE_PIXELS = 16384
MAX_COUNT = 10**9
_MAX_LISTED_CHARACTERS = 400


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or all of them."""
    names = list(known)
    close = difflib.get_close_matches(word.lower().removeprefix("num_"), names, n=1)
    return f"did you mean {close[0]!r}?" if close else f"choose from {some_of(names)}"


def some_of(names: Iterable[str]) -> str:
    """List names for a message, but only as many as fit a few lines."""
    text = ", ".join(names)
    return text if len(text) <= _MAX_LISTED_CHARACTERS else f"{text[:_MAX_LISTED_CHARACTERS]}..."


def means_none(value: Any) -> bool:
    """However "none" was spelt: in Python, in YAML or on the command line."""
    return str(value).strip().lower() in ("none", "false", "no", "off")


class SettingError(ValidationError, ConfigError):
    """A bad setting, told in one line. Programs catch it as either of its two bases."""

    def __str__(self) -> str:
        return printable(one_line(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def __init__(self, /, **data: Any) -> None:
        try:
            super().__init__(**data)
        except ValidationError as error:
            problems: list[Any] = error.errors()
            raise SettingError.from_exception_data(error.title, problems) from None

    # Without this mark, pydantic would build nested settings through __init__ too, and so would
    # run their validators twice.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Copy as pydantic does, but refuse a misspelt name, which would change nothing."""
        self._check_names(update or ())
        return super().model_copy(update=update, deep=deep)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, values: Any) -> Any:
        cls._check_names(values if isinstance(values, dict) else ())
        return values

    @classmethod
    def _check_names(cls, names: Iterable[Any]) -> None:
        for name in names:
            if name not in cls.model_fields:
                # The right name at the wrong level is the commonest slip.
                nested = (f"did you mean {path!r}?" for path in cls._paths_to(name))
                hint = next(nested, suggestion(str(name), cls.model_fields))
                raise ConfigError(f"unknown setting {name!r}; {hint}")

    @classmethod
    def _paths_to(cls, setting: Any) -> Iterator[str]:
        """Yield each place of a setting, such as `clip.augment.flip`."""
        if setting in cls.model_fields:
            yield setting
        for name, field in cls.model_fields.items():
            if isinstance(field.default, Settings):
                yield from (f"{name}.{path}" for path in field.default._paths_to(setting))


def one_line(error: ValidationError) -> str:
    """The first problem, as `setting: cause`."""
    first = error.errors()[0]
    if first["type"] == "value_error":
        cause = first["msg"].removeprefix("Value error, ")
    elif first["type"] == "missing":
        cause = "is required"
    else:
        cause = f"{first['msg'].removeprefix('Input ')}, not {first['input']!r:.100}"
    setting = ".".join(map(str, first["loc"]))
    return f"{setting}: {cause}" if setting else cause


def parse_size(size: Any) -> Size:
    """N, (height, width) or None, from those or from "224", "180x320" or "native"."""
    if size is None or (isinstance(size, str) and size.strip().lower() in ("native", "none")):
        return None
    parts = re.split("[x\u00d7]", size.lower()) if isinstance(size, str) else size
    texts = [str(part).strip() for part in (parts if isinstance(parts, list | tuple) else [parts])]
    sides = [int(text) if text.isdecimal() and len(text) < 10 else 0 for text in texts]
    if len(sides) not in (1, 2) or not all(0 < side <= MAX_SIDE_PIXELS for side in sides):
        raise ValueError(
            f"should be N, HxW or native, with sides from 1 to {MAX_SIDE_PIXELS}, not {size!r:.100}"
        )
    return sides[0] if len(sides) == 1 else (sides[0], sides[1])


def _not_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {value}")
    return value


def empty_is_default(value: Any) -> Any:
    """A YAML section with nothing under it."""
    return {} if value is None else value


Count = Annotated[int, Field(ge=0), BeforeValidator(_not_bool)]
PositiveCount = Annotated[int, Field(ge=1, le=MAX_COUNT), BeforeValidator(_not_bool)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_not_bool)]
