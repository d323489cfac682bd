"""A row of any shape becomes a chat, a plain text or a finished example."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.data.columns import Columns
from trimtab.data.examples import IGNORE, Example
from trimtab.data.messages import Message, as_text, read_messages, read_tools, unpacked
from trimtab.data.problems import BadRow, shown

Fields = dict[str, tuple[Any, str]]  # each value, with the column that messages call it by

_PACKED_TURNS = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']\s*:""")


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    prompt_messages: int = 0  # assistant turns among this many first messages are only context


def read_row(row: Any, columns: Columns, vocab_size: int) -> Chat | str | Example | None:
    """None for a blank row."""
    if not isinstance(row, dict):
        raise BadRow(f'the row is {shown(row)}, not an object. Write rows such as {{"text": ...}}.')
    if row and all(map(_is_blank, row.values())):
        return None
    fields = columns.pick(row)
    if "input_ids" in fields:
        return _tokenised(
            {field: each for field, each in fields.items() if not _is_blank(each[0])}, vocab_size
        )
    if "text" in fields:
        text = as_text(*fields["text"])
        return None if _is_blank(text) else text
    return _chat(fields)


def _is_blank(value: Any) -> bool:
    return value is None or (isinstance(value, str) and (not value or value.isspace()))


def _chat(fields: Fields) -> Chat:
    replies: list[Message] = []
    context = 0
    if "messages" in fields:
        messages = read_messages(*fields["messages"])
    else:
        messages = _history(*fields["history"]) if "history" in fields else []
        prompt, column = fields["prompt"]
        # In a table, lists of messages are text. One side alone may be a question or an answer about JSON.
        are_packed = all(_PACKED_TURNS.match(str(fields[each][0])) for each in ("prompt", "completion"))
        messages += _turns(prompt, column, "user", are_packed)
        if "input" in fields and (extra := as_text(*fields["input"])):
            messages[-1]["content"] += "\n" + extra
        replies = _turns(*fields["completion"], "assistant", are_packed)
        context = len(messages) if are_packed or isinstance(prompt, list) else 0
    if "system" in fields and (system := as_text(*fields["system"])) and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
        context += context > 0
    return Chat(messages + replies, read_tools(fields["tools"][0]) if "tools" in fields else None, context)


def _turns(value: Any, column: str, role: str, is_packed: bool) -> list[Message]:
    if is_packed or (isinstance(value, list) and value and isinstance(value[0], dict)):
        return read_messages(value, column)
    return [{"role": role, "content": as_text(value, column)}]


def _history(history: Any, column: str) -> list[Message]:
    pairs = unpacked(history, column) or []
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise BadRow(f"{column} is {shown(history)}. Give a list of [prompt, reply] pairs.")
    return [
        {"role": role, "content": as_text(text, f"a turn of {column}")}
        for pair in pairs
        for role, text in zip(("user", "assistant"), pair, strict=True)
    ]


def _tokenised(fields: Fields, vocab_size: int) -> Example:
    input_ids = _integers(*fields.get("input_ids", ([], "")))
    if "labels" in fields:
        labels = _integers(*fields["labels"], len(input_ids))
    else:
        labels = input_ids
        for name in ("completion_mask", "assistant_masks"):
            if name in fields:
                labels = np.where(_integers(*fields[name], len(input_ids)), labels, IGNORE)
    if "attention_mask" in fields:  # packing has no padding, so it would be attended to
        real = _integers(*fields["attention_mask"], len(input_ids)) != 0
        input_ids, labels = input_ids[real], labels[real]
    if not len(input_ids):
        raise BadRow("the row has no tokens. Remove it.")
    for name, ids in (("input_ids", input_ids), ("labels", labels[labels != IGNORE])):
        if len(outside := ids[(ids < 0) | (ids >= vocab_size)]):
            raise BadRow(
                f"{name} holds {outside[0]}, but the model's ids run from 0 to {vocab_size - 1}. "
                f"Tokenise with this model's tokenizer, and mark unsupervised labels with {IGNORE}."
            )
    return Example(input_ids.astype(np.int32), labels.astype(np.int32))


def _integers(values: Any, name: str, length: int | None = None) -> NDArray[np.int64]:
    is_array = isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "iu"
    values = values.tolist() if isinstance(values, np.ndarray) and not is_array else unpacked(values, name)
    if not is_array and not isinstance(values, list):
        raise BadRow(f"{name} is {shown(values)}. Give a list of whole numbers.")
    if length is not None and len(values) != length:
        raise BadRow(f"{name} has {len(values)} values for {length} input_ids. Give one for each token.")
    for value in () if is_array else values:
        is_whole = type(value) is int or (isinstance(value, float) and value.is_integer())
        if not is_whole or abs(value) >= 2**63:
            raise BadRow(
                f"{name} holds {shown(value)}. Give a flat list of token ids or other whole numbers."
            )
    return np.array(values, np.int64)
