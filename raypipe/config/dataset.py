"""`DatasetEntry`: how one dataset's lists are read, and the templates that it is written in."""

import functools
import re
import string
from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from raypipe.config.base import Settings


@functools.lru_cache(256)
def compile_template(template: str) -> re.Pattern[str]:
    """Turn a template such as `{video_id} {start:[0-9.]+}` into an expression with named groups.

    A field takes any text, or what the regular expression after its colon matches. A space stands
    for any run of spaces and tabs.
    """
    pieces = []
    for literal, field, expression, _ in string.Formatter().parse(template):
        pieces.append(r"\s+".join(map(re.escape, literal.split(" "))))
        if field is not None:
            group = f"?P<{field}>" if field else "?:"
            pieces.append(f"({group}{expression or '.+?'})")
    try:
        return re.compile("".join(pieces))
    except re.error as error:
        raise ValueError(f"{template!r} is not a valid template: {error.msg}") from None


def fields_in(text: str, templates: Iterable[str]) -> dict[str, str] | None:
    """Return the fields of the first template that fits the text."""
    for template in templates:
        found = compile_template(template).fullmatch(text)
        if found:
            return found.groupdict()
    return None


def _valid_template(template: str) -> str:
    compile_template(template)
    return template


def _valid_patterns(patterns: tuple[str, ...]) -> tuple[str, ...]:
    for pattern in patterns:
        try:
            list(string.Formatter().parse(pattern))
        except ValueError as error:
            raise ValueError(f"{pattern!r} is not a valid pattern: {error}") from None
    return patterns


def _one_or_several(value: Any) -> Any:
    return (value,) if isinstance(value, str) else value


def _keys_as_text(values: Any) -> Any:
    """YAML reads the key of `1: train` as a number, while a text file's cell is text."""
    if not isinstance(values, dict):
        return values
    return {str(key): value for key, value in values.items()}


Template = Annotated[str, AfterValidator(_valid_template)]
Templates = Annotated[tuple[Template, ...], BeforeValidator(_one_or_several)]
Names = Annotated[tuple[str, ...], BeforeValidator(_one_or_several)]
Patterns = Annotated[Names, AfterValidator(_valid_patterns)]
EntryColumn = Literal["label", "caption", "split", "start", "end"]
EntryColumns = Annotated[tuple[EntryColumn, ...], BeforeValidator(_one_or_several)]


class DatasetEntry(Settings):
    """Says where a dataset's rows are, how its files are named, and what its columns mean.

    Give one as `read.dataset` for a dataset that raypipe does not know by name. Wherever a setting
    takes a list, one text will do too. See docs/datasets.md#your-own-entry.

    Raises:
        ConfigError: A setting is unknown or has a bad value.

    Example:
        ```python
        from raypipe import ManifestOptions, read_manifest
        from raypipe.config import DatasetEntry

        entry = DatasetEntry(lists="list.csv", columns={"caption": "label"})
        rows = read_manifest("videos", options=ManifestOptions(dataset=entry))
        assert rows[0]["caption"] in ("cat", "dog")
        ```
    """

    lists: Templates = ()
    """The names of the lists to read when the manifest is the dataset's folder. A template's fields
    become columns, as in `{split:train|test}.csv`.
    """
    other_lists: Templates = ()
    """The names of further lists, which are read only if the manifest names them."""
    line: Templates = ()
    """For a text file that is no table, what a line holds, as in `{video_id} {start}##{caption}`.
    The first template that fits a line is used.
    """
    rows: str | None = None
    """For nested JSON, the way to the rows, as in `database/{video_id}/annotations/*`. `*` goes
    through a list, and `{name}` through an object, whose keys become the column `name`. A row also
    gets the fields of the objects that it lies in.
    """
    join: tuple[str, str] | None = None
    """The way to a second list in the same JSON, and the field that it shares with the rows, as in
    `[sentences/*, video_id]`. Each of its records gives a row.
    """
    expand: Names = ()
    """Columns that hold lists of equal length. Each position in them gives a row."""
    items: dict[str, Template] = Field(default_factory=dict)
    """Columns of items between semicolons, with what an item holds. Each item gives a row."""
    columns: dict[EntryColumn, Names] = Field(default_factory=dict)
    """Which column is the `label`, `caption`, `split`, `start` and `end`. Of several names, the
    first that the list has is used. `segment.0` is the first element of the column `segment`.
    """
    may_lack: EntryColumns = ()
    """Those of `label`, `caption`, `split`, `start` and `end` that some lists do not have, as a
    test list has no labels.
    """
    skip_without: EntryColumns = ()
    """Leave out the rows that have no value in these of `label`, `caption`, `split`, `start` and
    `end`. A warning counts them.
    """
    values: dict[EntryColumn, Annotated[dict[str, str], BeforeValidator(_keys_as_text)]] = Field(
        default_factory=dict
    )
    """What the codes in `label`, `caption`, `split`, `start` or `end` mean, as in
    `{split: {1: train, 2: test}}`.
    """
    delete_from_label: str = ""
    """Characters to take out of each label."""
    already_cut: bool = False
    """Whether each file is the clip itself, so that any times only say where it was cut from."""
    files: Patterns = ()
    """How the videos may be named, as in `v_{video_id}.mp4`. The first pattern that finds a file is
    used for every row. A file may have another extension than the pattern's.
    """
    folders: Patterns = ("",)
    """The folders under the root in which each video is looked for, as in `videos/{split}`. Files
    of one name in several of them are taken for copies of one video.
    """
    span_if_named_by: dict[str, tuple[str, str]] = Field(default_factory=dict)
    """Other start and end columns, for when the files are named after this column."""
    prefer: str | None = None
    """The default for `read.prefer`."""

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        if self.already_cut and self.columns.keys() & {"start", "end"}:
            raise ValueError("files that are already_cut take no start and no end")
        for column in sorted(self.values.keys() - self.columns.keys()):
            raise ValueError(f"values has {column}, so columns has to say which column that is")
        for pattern in self.files:
            if "{" not in pattern:
                raise ValueError(f"files has {pattern!r}, which names no column in braces")
        if self.join and not self.rows:
            raise ValueError("join needs rows")
        return self
