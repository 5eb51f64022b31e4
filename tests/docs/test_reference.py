"""The generated pages are current, and the docstrings behind them are whole."""

import inspect
from typing import Literal, get_args, get_origin

import pytest

import raypipe
from raypipe.config.base import Settings
from tests.support.jobs import REPOSITORY
from tools import api_page, reference, settings_page
from tools.docstrings import source_of

NAMES = [name for names in api_page.GROUPS.values() for name in names]


def within(annotation):
    yield annotation
    for each in get_args(annotation):
        yield from within(each)


def test_the_pages_are_those_that_make_docs_writes():
    for path, text in reference.pages().items():
        assert (REPOSITORY / path).read_text("utf-8") == text, "run `make docs`"


def test_every_public_name_is_in_the_reference():
    public = [getattr(each, name) for each in (raypipe, raypipe.config) for name in each.__all__]
    assert set(public) <= set(map(api_page.resolve, NAMES))


@pytest.mark.parametrize("name", NAMES)
def test_docstrings_name_each_argument_and_give_an_example(name):
    value = api_page.resolve(name)
    source, is_class = source_of(value), inspect.isclass(value)
    is_built_by_users = not (
        value.__name__ in api_page.RETURNED_TYPES
        or "dataclass" in source.labels
        or (is_class and issubclass(value, Exception))
    )
    calls = [each for each in api_page.members_of(value) if each.is_function] if is_class else []
    if is_built_by_users:
        assert "```python" in source.docstring.value
        if not (is_class and issubclass(value, Settings)):
            calls.append(source)
    assert source.docstring
    for call in calls:
        sections = call.docstring.parse("google", warnings=False)
        told = [e.name.lstrip("*") for s in sections if s.kind == "parameters" for e in s.value]
        assert told == [each.name for each in api_page.parameters_of(call)], call.path


def test_every_setting_is_on_the_page_with_all_its_choices():
    listed = [model for model, _ in settings_page.SECTIONS]
    for model in listed:
        for name, field in model.model_fields.items():
            description = settings_page.description_of(model, name)
            for part in within(field.annotation):
                # The roles that `columns` takes have a table of their own in manifests.md.
                if get_origin(part) is Literal and name != "columns":
                    assert all(f"`{each}`" in description for each in get_args(part)), name
                if inspect.isclass(part) and issubclass(part, Settings):
                    assert part in listed
