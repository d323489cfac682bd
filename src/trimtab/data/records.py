"""What a file's reader is given and what it yields, and the limits on one row."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from trimtab.config import DataConfig
from trimtab.data.problems import BadRow

MAX_ROW_CHARACTERS = 2**25
MAX_NESTING = 100
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARACTERS:,} characters. Split it into several rows."
TOO_DEEP = f"the row is nested more than {MAX_NESTING} levels deep. Flatten it."


@dataclass(frozen=True)
class OpenFile:
    path: Path
    stream: BinaryIO  # seekable, and unpacked if the file is gzipped
    config: DataConfig
    notes: list[str] = field(default_factory=list)  # what was guessed or left out, as clauses


class Record(NamedTuple):
    """`row` and `line` count from 1, and are 0 where the format has none."""

    value: Any  # a dict of columns, a `Passage`, or the text of a JSON object, which a worker parses
    row: int = 0
    line: int = 0
    size: int = 0  # roughly, in characters
    problem: str | None = None
    is_document: bool = False  # a row of tokens that is split, not cut, if it is too long


class Passage(NamedTuple):
    """A document, or a part of one that is too long to tokenise at once."""

    text: str
    opens: bool = True
    closes: bool = True


def place(path: Path | str, row: int, line: int) -> str:
    if row and line:
        return f"{path}, row {row} (line {line})"
    return f"{path}, row {row}" if row else f"{path}, line {line}"


class Spelled(float):
    """A JSON number that remembers how it was written, since the answer 3.50 is not the answer 3.5."""

    text: str

    def __init__(self, text: str) -> None:
        self.text = text


def _constant(name: str) -> float | None:
    return None if name == "NaN" else float(name)  # pandas writes NaN for an empty cell


# Not strict, because editors leave raw tabs in strings.
JSON = json.JSONDecoder(parse_constant=_constant, parse_float=Spelled, strict=False)


def parse_json(text: str) -> Any:
    """Raises ValueError for bad syntax."""
    try:
        value = JSON.decode(text)
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_nesting(value)
    return value


def check_nesting(value: Any) -> None:
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        items = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in items if isinstance(item, dict | list)]):
            return
    raise BadRow(TOO_DEEP)
