"""A short cut for chats of bare text, which are most chats.

A chat's examples take two renderings for each reply. But chats with the same roles usually differ only in their
messages' text. So the examples are made once, from a chat of placeholders, and a chat whose one rendering is that
chat's, filled in, has those examples, filled in.
"""

import re
from dataclasses import dataclass, replace
from typing import Any

from trimtab.data.chat.messages import THINK_END, THINK_START, Message
from trimtab.data.chat.replies import args_for
from trimtab.data.chat.rows import Chat
from trimtab.data.chat.template import Template
from trimtab.data.chat.turns import Rendered, render_turns, supervised_messages
from trimtab.data.problems import BadRow

_MOST_PATTERNS, _MOST_MESSAGES = 256, 32
_TEXTS = ("content", "reasoning_content")
_BARE_KEYS = {"role", "weight", *_TEXTS}
_PLACEHOLDER = re.compile(r"Placeholder(\d+)Text")


class _Form:
    """A text with placeholders, cut at some places in it."""

    def __init__(self, text: str, cuts: list[int]) -> None:
        self._cuts = sorted({0, *cuts, len(text)})
        pieces = (text[start:stop] for start, stop in zip(self._cuts, self._cuts[1:], strict=False))
        self._pieces = [
            _PLACEHOLDER.sub(r"{\1}", each.replace("{", "{{").replace("}", "}}")) for each in pieces
        ]

    def filled(self, texts: list[str]) -> tuple[str, dict[int, int]]:
        """The text, and where each cut has moved to."""
        text, moved = "", {0: 0}
        for piece, cut in zip(self._pieces, self._cuts[1:], strict=True):
            text += piece.format(*texts)
            moved[cut] = len(text)
        return text, moved


@dataclass(frozen=True)
class _Pattern:
    args: dict[str, Any]
    whole: _Form
    examples: list[tuple[Rendered, _Form]]
    notes: set[str]


class SpanCache:
    def __init__(self, template: Template, train_on: str) -> None:
        self._template, self._train_on = template, train_on
        self._known: dict[tuple[Any, ...], _Pattern | None] = {}

    def render(self, chat: Chat) -> tuple[list[Rendered], set[str]]:
        """What `render_turns` gives."""
        if not chat.tools and all(map(_is_bare, chat.messages)) and (pattern := self._pattern(chat)):
            texts = [message[key] for message in chat.messages for key in _TEXTS if key in message]
            if self._template.render(chat.messages, **pattern.args) == pattern.whole.filled(texts)[0]:
                return [_filled(*each, texts) for each in pattern.examples], pattern.notes.copy()
        return render_turns(self._template, chat, self._train_on)

    def _pattern(self, chat: Chat) -> _Pattern | None:
        if len(chat.messages) > _MOST_MESSAGES:
            return None
        turns = ((each["role"], each.get("weight"), "reasoning_content" in each) for each in chat.messages)
        key = chat.prompt_messages, repr(chat.args), *turns
        if key not in self._known and len(self._known) < _MOST_PATTERNS:
            self._known[key] = self._make(chat)
        return self._known.get(key)

    def _make(self, chat: Chat) -> _Pattern | None:
        placeholders = (f"Placeholder{number}Text" for number in range(len(_TEXTS) * _MOST_MESSAGES))
        messages = [
            each | {key: next(placeholders) for key in _TEXTS if key in each} for each in chat.messages
        ]
        wanted = supervised_messages(chat, self._train_on)
        args = args_for(self._template, chat, messages[wanted[-1]]) if wanted else chat.args
        try:
            examples, notes = render_turns(self._template, replace(chat, messages=messages), self._train_on)
            whole = self._template.render(messages, **args)
        except BadRow:
            return None
        if _PLACEHOLDER.search(f"{self._template.system}{self._template.args}{args}"):
            return None
        forms = [_Form(each.text, [each.seam, *sum(each.spans or (), ())]) for each in examples]
        return _Pattern(args, _Form(whole, []), list(zip(examples, forms, strict=True)), notes)


def _filled(example: Rendered, form: _Form, texts: list[str]) -> Rendered:
    text, moved = form.filled(texts)
    spans = example.spans and [(moved[start], moved[stop]) for start, stop in example.spans]
    return Rendered(text, spans, moved[example.seam])


def _is_bare(message: Message) -> bool:
    """Nothing but a role and texts, with nothing in them that templates trim or look for."""
    return message.keys() <= _BARE_KEYS and all(
        text == text.strip() != "" and THINK_START not in text and THINK_END not in text
        for text in (message["content"], message.get("reasoning_content", "."))
    )
