"""Tables, JSON and errors. Names come from anywhere, so all text is escaped on its way out."""

from __future__ import annotations

import json
import math
import re
import sys

Row = dict[str, object]
Rows = list[Row]

_CLEAR_SCREEN = "\x1b[H\x1b[J"
# Everything that could be a URI's password, however that is spelled.
_SECRET = re.compile(r"(?<=://).*(?=@)|(?<=pass=).*|(?<=password=).*", re.DOTALL | re.IGNORECASE)


def _inert(text: str) -> str:
    """The text on one line, with nothing that a terminal would obey or could not encode."""
    text = "".join(it if it.isprintable() else ascii(it)[1:-1] for it in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _cell(value: object) -> str:
    match value:
        case None:
            return "-"
        case bool():
            return "yes" if value else "no"
        case float():
            return "never" if value == math.inf else f"{value:.1f}"
        case list():
            return "; ".join(map(_cell, value))
    return _inert(str(value))


def _table(rows: Rows) -> str:
    if not rows:
        return "(none)"
    columns = []
    for name in rows[0]:
        heading = name.replace("_per_second", "/s").replace("_percent", "%").upper()
        cells = [heading, *(_cell(row[name]) for row in rows)]
        is_text = any(isinstance(row[name], str | list | bool) for row in rows)
        pad, width = str.ljust if is_text else str.rjust, max(map(len, cells))
        columns.append([pad(cell, width) for cell in cells])
    return "\n".join("  ".join(line).rstrip() for line in zip(*columns, strict=True))


def show(rows: Rows, *, as_json: bool, redraw: bool) -> None:
    if as_json:
        # JSON has no infinity.
        rows = [{name: None if it == math.inf else it for name, it in row.items()} for row in rows]
        text = json.dumps(rows)
    elif redraw:
        text = _CLEAR_SCREEN + _table(rows) if sys.stdout.isatty() else _table(rows) + "\n"
    else:
        text = _table(rows)
    print(text, flush=True)


def complain(error: Exception) -> None:
    print("tidegate:", _inert(_SECRET.sub("***", str(error))), file=sys.stderr)
