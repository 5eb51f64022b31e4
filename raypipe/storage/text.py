"""Text files as editors and spreadsheets save them."""

import codecs

_MARKS = (  # UTF-32 first: its little-endian mark begins with UTF-16's
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes) -> str:
    """Decode UTF-8, UTF-16, UTF-32 or Windows-1252, and end every line with "\\n".

    Raises ValueError, naming the line, if the bytes are none of these or a mix of them.
    """
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    if encoding is None and (head := data[:1000]).count(0) > len(head) // 4:
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        problem = ValueError(f"line {line} is not valid {error.encoding}; save the file as UTF-8")
        # Valid multi-byte UTF-8 beside the bad bytes means that any one choice garbles some text.
        if encoding or not data.decode("utf-8", "ignore").isascii():
            raise problem from None
        try:
            text = data.decode("cp1252")
        except UnicodeDecodeError:
            raise problem from None
    if "\0" in text:
        raise ValueError("it is not a text file")
    text = text.replace("\ufeff", "").rstrip("\x1a")
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
