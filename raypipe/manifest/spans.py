"""Which columns give a row's span, and their values in seconds.

Only plainly named columns are used unasked. Any other that looks like a time gets a warning, as
ignoring it would silently take the whole file.
"""

import ast
import functools
import itertools
import json
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from raypipe.errors import warn
from raypipe.manifest.numbers import decimal_mark, parse_seconds
from raypipe.manifest.table import (
    END_NAMES,
    START_NAMES,
    ManifestProblem,
    Table,
    check_size,
    find_column,
)

TIME_ROLES = ("start", "end", "duration", "start_ms", "end_ms", "duration_ms")
_UNITS = ("", "seconds", "sec", "time")
_OTHER_START_NAMES = tuple(f"begin{unit}" for unit in _UNITS)
_OTHER_END_NAMES = tuple(f"{word}{unit}" for word in ("stop", "finish") for unit in _UNITS)
_WORDS_BY_ROLE = {
    "start": {
        *("start", "begin", "beginning", "onset", "from", "first", "seek", "in", "inpoint"),
        *("t0", "tmin", "tstart", "st", "ss"),
    },
    "end": {
        *("end", "ending", "stop", "finish", "offset", "to", "until", "last", "out", "outpoint"),
        *("t1", "tmax", "tend", "tstop", "et", "te"),
    },
    "duration": {"duration", "dur", "length", "len"},
}
_MOMENTS = {"time", "timestamp", "seconds", "sec", "secs", "t", "ts"}
_RANGES = {*_MOMENTS, "times", "timestamps", "segment", "span", "range", "interval", "window"}
_TWO_TIMES = re.compile(r"[\[(]?[\d:.]+s?\s*(,|-|to)\s*[\d:.]+s?[\])]?")
_JOINED_WORDS = re.compile(r"(start|begin|end|stop)(?=ms|s$|sec|time|frame)|(time)(?=start|end)")
_MILLISECONDS = {"ms", "msec", "msecs", "millis", "milliseconds"}
_PROBED_ROWS = 50


def plain_edges(columns: Collection[str], has_youtube_ids: bool) -> dict[str, str | None]:
    """Return the columns whose names plainly say that they are the start and the end."""
    if has_youtube_ids:  # The usual columns then refer to the upload, not to the file cut from it.
        start, end = find_column(columns, ("start",)), find_column(columns, ("end",))
    else:  # Kinetics' `time_start` and `time_end` do so even beside a path.
        start, end = find_column(columns, START_NAMES[:-1]), find_column(columns, END_NAMES[:-1])
    # "stop" or "begin" alone could mean anything, but not as one half of a pair.
    pair = (
        start or find_column(columns, _OTHER_START_NAMES),
        end or find_column(columns, _OTHER_END_NAMES),
    )
    return dict(zip(("start", "end"), pair if all(pair) else (start, end), strict=True))


def unused_times(table: Table, roles: dict[str, str]) -> dict[str, str]:
    """Return the columns that look like a missing part of the span, by their likely role."""
    used = roles.keys() & {"start", "end"}
    guessed: dict[str, str] = {}
    for name, cells in table.columns.items() if len(used) < 2 else ():
        role = None if name in roles.values() else _guess_role(name)
        if role and role not in used and _holds_times(cells[:_PROBED_ROWS]):
            guessed.setdefault(role, name)
    has_start = "start" in used or "start" in guessed
    if "end" in guessed and not has_start and "offset" in _words(guessed["end"]):
        guessed["start"], has_start = guessed.pop("end"), True  # With no onset, it is a start.
    if "end" in used or "end" in guessed or not has_start:
        guessed.pop("duration", None)  # It is then the length of the file, or of a known span.
    return guessed


def warn_of_unused_times(table: Table, roles: dict[str, str]) -> None:
    """Warn once if columns that look like times play no part, or only half a span does."""
    used = {role: roles[role] for role in ("start", "end") if role in roles}
    if len(used) == 2 or "spans" in roles:
        return
    if guessed := unused_times(table, roles):
        chosen = used | {_with_unit(role, name): name for role, name in guessed.items()}
        line = ", ".join(f"{role}: {as_yaml(name)}" for role, name in chosen.items())
        in_frames = any({"frame", "frames"} & _words(name) for name in guessed.values())
        unit = ", with clip.span_unit: frames" if in_frames else ""
        names = " and ".join(map(repr, guessed.values()))
        warn(f"the times in {names} are not used; to use them, set read.columns: {{{line}}}{unit}")
    elif used:
        (role, name), other = next(iter(used.items())), "end" if "start" in used else "start"
        warn(
            f"{name!r} is only half a span, so each clip runs to its file's {other}; if that is "
            f"meant, set read.columns: {{{role}: {as_yaml(name)}, {other}: null}}"
        )
    elif ranges := [name for name, cells in table.columns.items() if _holds_range(name, cells[0])]:
        warn(f"the times in {ranges[0]!r} are not used; to use them, split it into start and end")


def _holds_range(name: str, cell: Any) -> bool:
    if name == "times":  # The sampler of that name reads it.
        return False
    return bool(_words(name) & _RANGES and _TWO_TIMES.fullmatch(str(cell)))


def _words(name: str) -> set[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return set(re.findall(r"[a-z]+\d*", _JOINED_WORDS.sub(r"\1\2 ", spaced)))


def _guess_role(name: str) -> str | None:
    words = _words(name)
    for role, role_words in _WORDS_BY_ROLE.items():
        if words & role_words:
            return role
    return "start" if words and words - _MILLISECONDS <= _MOMENTS and words & _MOMENTS else None


def _with_unit(role: str, name: str) -> str:
    return f"{role}_ms" if _words(name) & _MILLISECONDS else role


def as_yaml(name: str) -> str:
    return name if re.fullmatch(r"\w+", name) else json.dumps(name)


def _holds_times(cells: list[Any]) -> bool:
    try:
        return any([parse_seconds(_without_ms(cell), ".") is not None for cell in cells])  # noqa: C419
    except ValueError:
        return False


def _without_ms(cell: Any) -> Any:
    return cell.lower().removesuffix("ms") if isinstance(cell, str) else cell


def read_spans(table: Table, roles: dict[str, str]) -> dict[str, list[float | None]]:
    """Return the `start` and `end` columns in seconds, as far as the roles give them."""
    names = {role: roles[role] for role in TIME_ROLES if role in roles}
    cells = itertools.chain.from_iterable(table.columns[name] for name in names.values())
    mark = decimal_mark(cells, table.separator)
    times = {
        role.removesuffix("_ms"): table.convert(
            name, functools.partial(_seconds, role, mark, table)
        )
        for role, name in names.items()
    }
    _refuse_half_known_spans(table, names, times)
    if durations := times.pop("duration", None):
        starts = times.get("start") or [None] * len(table)
        times["end"] = [
            None if duration is None else round((start or 0) + duration, 9)
            for start, duration in zip(starts, durations, strict=True)
        ]
    return times


def _refuse_half_known_spans(
    table: Table, names: dict[str, str], times: dict[str, list[float | None]]
) -> None:
    """An empty cell means the file's edge, while `n/a` beside a time says that it is unknown."""
    for role, name in names.items():
        own = times[role.removesuffix("_ms")]
        for at in (at for at, seconds in enumerate(own) if seconds is None):
            cell = table.columns[name][at]
            is_text = isinstance(cell, str) and cell.strip()
            if is_text and any(each[at] is not None for each in times.values()):
                raise ManifestProblem(
                    f"{table.unit} {table.lines[at]}: {name}: {cell!r:.20} leaves half of the span "
                    "unknown; remove the row, or empty the cell to mean the edge of the file"
                )


def _seconds(role: str, mark: str | None, table: Table, cell: Any) -> float | None:
    is_in_ms = role.endswith("_ms")
    if is_in_ms and re.search(r":|(?<!m)s$", str(cell)):
        raise ValueError(f"{cell!r} is not a number of milliseconds")
    number = parse_seconds(_without_ms(cell) if is_in_ms else cell, mark)
    if number and number < 0 and not table.counts_from_end:
        raise ValueError("it is negative; leave it empty for none")
    return number / 1000 if number and is_in_ms else number


def spans_column(table: Table) -> str | None:
    """Return the column that lists several [start, end] pairs for each file, if there is one."""
    name = find_column(table.columns, ("spans", "clips"))
    if find_column(table.columns, ("videoid",)) and find_column(table.columns, ("url",)):
        name = name or find_column(table.columns, ("timestamp",))  # as Panda-70M calls it
    first = next(filter(None, table.columns[name]), "") if name else ""
    return name if str(first).replace(" ", "").startswith("[[") else None


def one_row_per_span(table: Table, roles: dict[str, str]) -> Table:
    """Repeat each row for its listed spans, and point the roles `start` and `end` at those.

    A column that has one element for each span, such as a list of captions, is dealt out too.
    """
    listed = table.convert(roles["spans"], _pairs)
    check_size(sum(map(len, listed)), len(table.columns))
    longer = table.take([at for at, pairs in enumerate(listed) for _ in pairs])
    counts = [0 if pairs == [[None, None]] else len(pairs) for pairs in listed]
    for name, cells in table.columns.items():
        is_own = name in (roles["spans"], "times", "indices")
        if not is_own and (elements := _parallel_elements(name, cells, counts)):
            longer.columns[name] = elements
    for at, edge in enumerate(("start", "end")):
        roles[edge] = f"{roles['spans']} {edge}"
        longer.columns[roles[edge]] = [pair[at] for pairs in listed for pair in pairs]
    return longer


def _parallel_elements(name: str, cells: list[Any], counts: list[int]) -> list[Any] | None:
    """Return an element for each span, or None unless every row lists as many as it has spans."""
    if not as_list(next(filter(None, cells), None)):
        return None
    lists = list(map(as_list, cells))
    fitting = [len(each) == count for each, count in zip(lists, counts, strict=True) if each]
    if all(fitting) and all(
        each is not None for each, cell in zip(lists, cells, strict=True) if cell
    ):
        filled = (each or [None] * max(1, count) for each, count in zip(lists, counts, strict=True))
        return list(itertools.chain.from_iterable(filled))
    if sum(fitting) >= len(fitting) / 2:
        warn(f"{name!r} does not always list one value for each span, so each span gets all of it")
    return None


def as_list(cell: Any) -> list[Any] | None:
    """Read a list, or text that holds one as JSON or as Python prints it."""
    if isinstance(cell, str) and cell.startswith("["):
        for parse in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return list(parse(cell))
    return cell if isinstance(cell, list) else None


def _pairs(cell: Any) -> list[Any]:
    pairs = cell or []
    if cell and isinstance(cell, str):
        is_too_deep = re.search(r"\[\s*\[\s*\[|\{|\[[^\]]*\[[^\]]*\[", cell)
        pairs = None if is_too_deep else json.loads(cell.replace("'", '"'))
    if not isinstance(pairs, list) or not all(isinstance(p, list) and len(p) == 2 for p in pairs):
        raise ValueError(f"{cell!r:.80} is not a list of [start, end] pairs")
    return pairs or [[None, None]]
