"""Turns the bytes of a manifest or a job file into text."""

import re

from raypipe.errors import warn

# Given every encoding to choose from, chardet guesses wrongly on short files.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NON_ASCII = re.compile(r"[^\0-\x7f]")
_CELL = re.compile(r'[^\n,;\t|"]+')


def decode_text(data: bytes, encoding: str | None, remedy: str) -> str:
    """Decode a file, and end every line with "\\n".

    Args:
        data: The whole file.
        encoding: Its encoding, or None for UTF-8, UTF-16, UTF-32 or Windows-1252.
        remedy: What the user can do if the encoding was guessed wrongly.

    Raises:
        ValueError: The bytes are not text in that encoding.
    """
    import chardet

    found = encoding or chardet.detect(
        data, max_bytes=max(1, len(data)), include_encodings=_ENCODINGS
    ).get("encoding")
    try:
        text = data.decode(found or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line} is not valid {found or 'text'}; {remedy}") from None
    if "\0" in text:
        raise ValueError("it is not a text file")
    text = text.replace("\ufeff", "").rstrip("\x1a")
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    # Almost any bytes are valid Windows-1252, so Cyrillic or Chinese would turn to nonsense.
    if not encoding and found == "Windows-1252" and (odd := _NON_ASCII.search(text)):
        cell = _CELL.findall(text, max(0, odd.start() - 40), odd.end() + 40)
        example = next(each for each in cell if not each.isascii())
        warn(f"reading {example!r} as Windows-1252; if it is wrong, {remedy}")
    return text
