"""A short cut for chats of bare text, which are most chats.

Finding a chat's replies takes three renderings or more. But chats with the same roles usually differ only in their
messages' text. So the replies are found once, in a chat of placeholders, and a chat whose one rendering is that
stencil filled in has its replies at the same places.
"""

import re
from dataclasses import dataclass, replace
from itertools import accumulate

from trimtab.data.marks import THINK_END, THINK_START
from trimtab.data.messages import Message
from trimtab.data.problems import BadRow
from trimtab.data.rows import Chat
from trimtab.data.template import Template
from trimtab.data.turns import Rendered, render_turns

_MOST_STENCILS, _MOST_MESSAGES = 256, 32
_PLACEHOLDER = re.compile(r"(Stencil\d+Text)")


@dataclass(frozen=True)
class _Stencil:
    parts: list[str]  # the template's own text, alternating with the place of each message
    replies: list[tuple[int, int]]  # a supervised part, and how much of the next part is supervised with it
    notes: set[str]


class Stencils:
    def __init__(self, template: Template, train_on: str, eos_token: str | None) -> None:
        self._template, self._train_on, self._eos_token = template, train_on, eos_token
        self._known: dict[tuple[int | str, ...], _Stencil | None] = {}

    def render(self, chat: Chat) -> tuple[list[Rendered], set[str]]:
        """What `render_turns` gives."""
        if not chat.tools and all(map(_is_bare, chat.messages)) and (stencil := self._stencil(chat)):
            parts = stencil.parts.copy()
            parts[1::2] = [message["content"] for message in chat.messages]
            if (text := self._template.render(chat.messages)) == "".join(parts):
                ends = list(accumulate(map(len, parts)))
                spans = [(ends[part - 1], ends[part] + tail) for part, tail in stencil.replies]
                return [Rendered(text, None if self._train_on == "all" else spans)], stencil.notes.copy()
        return render_turns(self._template, chat, self._train_on, self._eos_token)

    def _stencil(self, chat: Chat) -> _Stencil | None:
        if len(chat.messages) > _MOST_MESSAGES:
            return None
        key = chat.prompt_messages, *(message["role"] for message in chat.messages)
        if key not in self._known and len(self._known) < _MOST_STENCILS:
            self._known[key] = self._make(chat)
        return self._known.get(key)

    def _make(self, chat: Chat) -> _Stencil | None:
        """None unless such a chat is one example, which is the template's text and holds each message once."""
        messages = [{**message, "content": f"Stencil{n}Text"} for n, message in enumerate(chat.messages)]
        try:
            examples, notes = render_turns(
                self._template, replace(chat, messages=messages), self._train_on, self._eos_token
            )
            text = self._template.render(messages)
        except BadRow:
            return None
        parts = _PLACEHOLDER.split(text)
        contents = [each["content"] for each in messages]
        if [each.text for each in examples] != [text] or parts[1::2] != contents:
            return None
        ends = list(accumulate(map(len, parts)))
        starting_at = {ends[part - 1]: part for part in range(1, len(parts), 2)}
        spans = examples[0].spans or []
        if any(start not in starting_at for start, _ in spans):
            return None
        return _Stencil(
            parts, [(starting_at[start], stop - ends[starting_at[start]]) for start, stop in spans], notes
        )


def _is_bare(message: Message) -> bool:
    """Nothing but a role and a text, with nothing in it that templates trim or look for."""
    text = message["content"]
    return (
        len(message) == 2 and text == text.strip() != "" and THINK_START not in text and THINK_END not in text
    )
