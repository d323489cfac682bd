"""Which column of a row holds what: by its usual name, or as data.columns says."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from trimtab.data.problems import NO_MEDIA, BadRow, UnknownColumns, shown
from trimtab.errors import InputError, nearest

# Each shape's required fields with their usual columns. The first that fits wins, so a row that
# carries its own rendering under `text` is still read as a chat.
_SHAPES = (
    {"input_ids": "input_ids"},
    {"messages": "messages"},
    {"messages": "conversations"},
    {"prompt": "instruction", "completion": "output"},
    {"prompt": "prompt", "completion": "completion"},
    {"prompt": "question", "completion": "answer"},
    {"text": "text"},
)
_REQUIRED = ("input_ids", "messages", "prompt", "completion", "text")
_OPTIONAL = ("input", "system", "history", "tools", "labels")
_MASKS = ("attention_mask", "completion_mask", "assistant_masks")
_MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_SYNONYMS = {
    "question": "prompt",
    "answer": "completion",
    "instruction": "prompt",
    "query": "input",
    "output": "completion",
    "response": "completion",
    "conversations": "messages",
    "image": "images",
}
_LIKELY = {
    "prompt": ("prompt", "instruction", "question", "query", "problem", "input", "user", "source"),
    "completion": ("completion", "output", "answer", "response", "solution", "reply", "assistant", "target"),
    "input": ("input", "context"),
    "system": ("system", "system_prompt"),
}


def plain_name(column: str) -> str:
    """Letter case and spaces do not tell columns apart."""
    return "_".join(column.casefold().split())


class Columns:
    """Picks rows' fields, and remembers the columns that it has met."""

    def __init__(self, mapping: Mapping[str, str] | None) -> None:
        self._given = {_SYNONYMS.get(field, field): column for field, column in (mapping or {}).items()}
        fields = (*_REQUIRED, *_OPTIONAL, "images")
        for field, column in self._given.items():
            if field not in fields:
                hint = f"{{{column}: {field}}}" if column in fields else nearest(field, fields)
                raise InputError(
                    f"data.columns: {field} is not a field; did you mean {hint}? "
                    f"The fields are {', '.join(fields)}."
                )
        self._mapped = {field for field in self._given if field in _REQUIRED}
        if not any(self._mapped <= usual.keys() for usual in _SHAPES):
            raise InputError(
                f"data.columns: {' and '.join(sorted(self._mapped))} belong to different shapes. "
                "Map prompt and completion, or one of messages, text and input_ids."
            )
        self._mapping = {field: plain_name(column) for field, column in self._given.items()}
        self.images = self._mapping.get("images")
        mapped = {field: self._mapping[field] for field in self._mapped}
        self._mapped_shapes = [usual | mapped for usual in _SHAPES if self._mapped <= usual.keys()]
        self._names: dict[tuple[str, ...], dict[str, str]] = {}
        self.met: dict[str, bool] = {}  # each column, and whether it was read in any row

    def known(self, names: Iterable[str]) -> set[str]:
        """The names that would be read, if they make up a shape."""
        present = set(map(plain_name, names))
        shapes = (*self._mapped_shapes, *_SHAPES)
        required = next((each for each in shapes if present.issuperset(each.values())), None)
        return present & set(self._columns(required).values()) if required else set()

    def pick(self, row: Mapping[str, Any]) -> dict[str, tuple[Any, str]]:
        """By field, each value that is not null, with its column."""
        names = self._plain_names(tuple(row))
        values = {name: row[column] for name, column in names.items()}
        if media := next((name for name in (*_MEDIA, self.images) if name and values.get(name)), None):
            raise BadRow(
                f"the row has {names[media]}; {NO_MEDIA}. Remove that column to train on the text alone."
            )
        picked = {}
        for field, name in self._columns(self._required(values, row)).items():
            if name in names:
                self.met[names[name]] = True
                if values[name] is not None:
                    picked[field] = values[name], names[name]
        return picked

    def check_all_met(self, met: Iterable[str]) -> None:
        names = {plain_name(column): column for column in met}
        for column in self._given.values():
            if names and plain_name(column) not in names:
                raise InputError(
                    f"data.columns: no row has a column {column}; did you mean {nearest(column, names.values())}?"
                )

    def _plain_names(self, columns: tuple[str, ...]) -> dict[str, str]:
        if columns not in self._names:
            names = {plain_name(column): column for column in columns}
            exact = [column for column in columns if column in names or column in self._given.values()]
            self._names[columns] = names | {plain_name(column): column for column in exact}
            self.met = dict.fromkeys(columns, False) | self.met
        return self._names[columns]

    def _columns(self, required: dict[str, str]) -> dict[str, str]:
        if "text" in required:
            return required
        if "input_ids" in required:
            usual = ["labels", *_MASKS]
        else:
            usual = ["system", "tools"]
            if "prompt" in required:
                usual.append("history")
            if required.get("prompt") == "instruction":  # only Alpaca's input continues the prompt
                usual.append("input")
        optional = {field: field for field in usual if field not in required.values()}
        return (
            optional | {field: name for field, name in self._mapping.items() if field in _OPTIONAL} | required
        )

    def _required(self, values: Mapping[str, Any], row: Mapping[str, Any]) -> dict[str, str]:
        # A row with none of the mapped columns is detected, so that files of several shapes can be mixed.
        is_mapped = any(self._mapping[field] in values for field in self._mapped)
        incomplete = None
        for columns in self._mapped_shapes if is_mapped else _SHAPES:
            found = [values.get(name) for name in columns.values()]
            # A table of several shapes leaves the cells of the others empty.
            if not any(map(_has_content, found)) and (found[0] is None or "text" not in columns):
                continue
            empty = [name for name, value in zip(columns.values(), found, strict=True) if value is None]
            if not empty and not (incomplete and "text" in columns):
                return columns
            if empty and empty[0] in values:
                incomplete = empty[0]
        if incomplete:
            raise BadRow(f"{incomplete} is null. Fill it in, or remove the row.")
        if known := self.known(row):
            raise BadRow(f"the row is empty in {', '.join(sorted(known))}. Fill it in, or remove it.")
        if all(value is None for value in row.values()):
            raise BadRow("the row is empty. Remove it.")
        raise (BadRow if any(self.met.values()) else UnknownColumns)(self._unknown(row))

    def _unknown(self, row: Mapping[str, Any]) -> str:
        filled = {column: value for column, value in row.items() if value is not None}
        names = ", ".join(map(_yaml, list(filled)[:12]))
        if absent := [
            self._given[field]
            for field in sorted(self._mapped)
            if self._mapping[field] not in map(plain_name, row)
        ]:
            return f"data.columns names {absent[0]}, but the row has {names}. Correct one of them."
        guess = _guess(filled)
        if "prompt" in guess and "completion" not in guess:
            return f"the row has {names} and no reply. Add one, as output (Alpaca) or completion."
        if guess:
            value = ", ".join(f"{field}: {_yaml(column)}" for field, column in guess.items())
            lacking = [
                column
                for usual in _SHAPES
                if filled.keys() & usual.values()
                for column in usual.values()
                if column not in filled
            ]
            fix = f"Add {lacking[0]}, or name" if lacking else "Name"
            return f"the columns {names} match no known shape. {fix} them, as in data.columns='{{{value}}}'."
        for column, value in filled.items():
            if isinstance(value, list) and value and isinstance(value[0], dict):
                return f"the rows seem to be nested under {column}. Save that list as the whole file."
        return f"the columns {names} match no known shape. Name the ones with text in data.columns."


def _has_content(value: Any) -> bool:
    return value != "" if isinstance(value, str) else value is not None


def _guess(row: Mapping[str, Any]) -> dict[str, str]:
    for column, value in row.items():
        if isinstance(value, list) and value:
            if isinstance(value[0], dict) and ("role" in value[0] or "from" in value[0]):
                return {"messages": column}
            if type(value[0]) is int and re.search("ids|tokens", column.lower()):
                return {"input_ids": column}
    texts = [column for column, value in row.items() if isinstance(value, str | int | float)]
    guess: dict[str, str] = {}
    for field, names in _LIKELY.items():
        likely = [column for name in names for column in texts if plain_name(column) == name]
        if unused := [column for column in likely if column not in guess.values()]:
            guess[field] = unused[0]
    rest = [
        column
        for column in texts
        if isinstance(row[column], str) and column not in guess.values() and column.lower() != "id"
    ]
    worded = [column for column in rest if re.search(r"[^\W\d]", row[column])]
    if len(worded) >= len({"prompt", "completion"} - guess.keys()):
        rest = worded  # without the serial numbers, dates and empty cells
    if not guess and len(rest) == 1:
        return {"text": rest[0]}
    for field in ("prompt", "completion"):
        if field not in guess and rest:
            guess[field] = rest.pop(0)
    return {field: guess[field] for field in _LIKELY if field in guess} if "prompt" in guess else {}


def _yaml(column: str) -> str:
    return column if re.fullmatch(r"[^\W\d][\w-]*", column) else shown(column)
