"""Reads raypipe's docstrings from its source, and turns them into Markdown."""

import functools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import griffe

REPOSITORY = Path(__file__).parents[1]


@functools.cache
def _package() -> griffe.Module:
    return griffe.load("raypipe", search_paths=[REPOSITORY], docstring_parser="google")


def source_of(value: Any) -> Any:
    """Return griffe's view of a function or a class, which has its attributes' docstrings too."""
    return _package()[f"{value.__module__}.{value.__qualname__}".removeprefix("raypipe.")]


def _title_of(page: str, anchor: str | None) -> str:
    """Return the heading that a link leads to, or else the page's own."""
    if page == "settings" and anchor:
        return "its settings"
    text = (REPOSITORY / "docs" / f"{page}.md").read_text("utf-8")
    headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
    return next((e for e in headings if e.lower().replace(" ", "-") == anchor), headings[0])


def with_links(text: str) -> str:
    """Turn each `docs/page.md#heading` into a link that is named after its heading or page."""

    def link(found: re.Match[str]) -> str:
        return f"[{_title_of(found[2], found[3])}]({found[1]})"

    return re.sub(r"(?<![(\[`/])docs/(([\w-]+)\.md(?:#([\w-]+))?)", link, text)


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    cells = ([" ".join(cell.split()).replace("|", r"\|") for cell in line] for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def to_markdown(docstring: griffe.Docstring) -> str:
    """Return a Google-style docstring as paragraphs, tables and examples."""
    sections = docstring.parse(
        "google", warn_missing_types=False, returns_multiple_items=False, returns_named_value=False
    )
    return with_links("\n\n".join(map(_section, sections)))


def _section(section: griffe.DocstringSection) -> str:
    kind, value = section.kind.value, section.value
    if kind == "text":
        return value
    if kind in ("parameters", "attributes"):
        heading = "Argument" if kind == "parameters" else "Attribute"
        return table([heading, "Meaning"], ([f"`{e.name}`", e.description] for e in value))
    if kind == "raises":
        return table(["Raises", "When"], ([f"`{e.annotation}`", e.description] for e in value))
    if kind in ("returns", "yields"):
        return f"**{kind.capitalize()}:** {value[0].description}"
    if kind == "admonition":
        label = "" if section.title == "Example" else f"**{section.title}:** "
        return label + value.description
    raise ValueError(f"a docstring has a section of the kind {kind!r}, which has no Markdown form")
