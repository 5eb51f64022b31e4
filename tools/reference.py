"""Rewrites the manual's two generated pages: `python -m tools.reference`."""

from tools import api_page, settings_page
from tools.docstrings import REPOSITORY

_NOTICE = "<!-- `make docs` generates this page. Edit the docstrings, and not this file. -->"


def pages() -> dict[str, str]:
    """Return the text of each page, by its path in the repository."""
    texts = {"docs/api.md": api_page.page(), "docs/settings.md": settings_page.page()}
    return {path: f"{_NOTICE}\n\n{text}\n" for path, text in texts.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        (REPOSITORY / path).write_text(text, "utf-8")
