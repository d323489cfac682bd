"""OpenAI and ShareGPT turns, brought to the one form that chat templates take."""

import ast
import json
import re
import warnings
from typing import Any

from trimtab.data.json_text import Spelled, check_nesting, parse_json
from trimtab.data.problems import NO_MEDIA, BadRow, shown
from trimtab.errors import nearest

Message = dict[str, Any]

IMAGE_MARKER = "<image>"
MAX_MESSAGES = 10_000
_LONGEST_LITERAL = 2**20  # Python's parser takes far more memory than JSON's
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "ipython"), "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_CONSUMED = ("role", "from", "content", "value", "tool_calls", "function_call", *_REASONING)


def as_text(value: Any, name: str) -> str:
    """Numbers and truth values pass as text, because exporters write the answer "42" as 42."""
    if isinstance(value, str):
        return check_unicode(value, name)
    if isinstance(value, int | float):
        return value.text if isinstance(value, Spelled) else json.dumps(value)
    raise BadRow(f"{name} is {shown(value)}, not text. Write it as a string.")


def check_unicode(text: str, name: str) -> str:
    try:
        if not text.isascii():
            text.encode()
    except UnicodeEncodeError as error:
        raise BadRow(
            f"{name} holds \\u{ord(text[error.start]):04x}, half of a character (often a cut emoji). Remove it."
        ) from None
    return text


def unpacked(value: Any, name: str) -> Any:
    """Tables keep nested values as text: JSON, or Python's spelling if pandas wrote them."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except ValueError:
        pass
    try:
        with warnings.catch_warnings(action="error"):
            literal = ast.literal_eval(value[:_LONGEST_LITERAL].strip())  # literals only: nothing is run
        check_nesting(literal := json.loads(json.dumps(literal)))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise BadRow(f"{name} is {shown(value)}, which is not valid JSON. Correct it.") from None
    return literal


def read_messages(turns: Any, name: str) -> list[Message]:
    turns = unpacked(turns, name)
    if not isinstance(turns, list) or not turns:
        raise BadRow(f'{name} is {shown(turns)}. Give a list of {{"role": ..., "content": ...}} objects.')
    if len(turns) > MAX_MESSAGES:
        raise BadRow(f"{name} has {len(turns):,} turns, over the limit of {MAX_MESSAGES:,}. Split the chat.")
    return [_message(turn, f"turn {number} of {name}") for number, turn in enumerate(turns, 1)]


def read_tools(tools: Any) -> list[dict[str, Any]] | None:
    tools = unpacked(tools, "tools")
    if not tools:
        return None
    tools = [unpacked(tool, "a tool") for tool in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"tools is {shown(tools)}. Give a list of JSON schemas of functions.")
    bare = ["name" in tool and "function" not in tool for tool in tools]
    return [
        {"type": "function", "function": tool} if is_bare else tool
        for tool, is_bare in zip(tools, bare, strict=True)
    ]


def _message(turn: Any, name: str) -> Message:
    speaker = turn.get("role") or turn.get("from") if isinstance(turn, dict) else None
    if not isinstance(speaker, str):
        raise BadRow(f'{name} is {shown(turn)}, without a role. Write {{"role": ..., "content": ...}}.')
    speaker = speaker.strip().lower()
    if speaker not in _ROLES:
        raise BadRow(
            f"{name} has the role {shown(speaker)}. Use system, user, assistant or tool "
            f"(the nearest is {_ROLES[nearest(speaker, _ROLES)]})."
        )
    content = turn["content"] if turn.get("content") is not None else turn.get("value")
    calls = turn.get("tool_calls") or turn.get("function_call")
    if not calls and "content" not in turn and "value" not in turn:
        raise BadRow(f"{name} has the keys {shown(list(turn))}. Put its text under content.")
    if speaker == "function_call":
        content, calls = None, content

    role = _ROLES[speaker]
    thoughts = [turn[key] for key in _REASONING if turn.get(key)]
    if role == "assistant" and isinstance(content, list):
        thoughts += [part.get("thinking") or part.get("text") for part in content if _is_thought(part)]
        content = [part for part in content if not _is_thought(part)]
    if turn.get("weight") not in (None, 0, 1):
        raise BadRow(f"{name} has the weight {shown(turn['weight'])}. Use 1, or 0 to leave it unlearned.")
    message: Message = {"role": role, "content": _content(content, role, name)}
    message |= {key: value for key, value in turn.items() if key not in _CONSUMED and value is not None}
    if reasoning := next(filter(None, thoughts), None):
        message["reasoning_content"] = as_text(reasoning, f"the reasoning of {name}")
    if calls := unpacked(calls, f"the tool call of {name}"):
        message["tool_calls"] = [
            _call(call, name) for call in (calls if isinstance(calls, list) else [calls])
        ]
    return message


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("thinking", "reasoning")


def _content(content: Any, role: str, name: str) -> str:
    if content is None:
        return ""
    is_parts = isinstance(content, list) and all(
        isinstance(part, dict) and re.search("text|image|audio|video", str(part.get("type")))
        for part in content
    )
    if role == "tool" and isinstance(content, dict | list) and not (is_parts and content):
        return json.dumps(content, ensure_ascii=False)
    if isinstance(content, list):
        return "".join(_part(part, name) for part in content)
    return as_text(content, f"the content of {name}")


def _part(part: Any, name: str) -> str:
    if not isinstance(part, dict):
        return as_text(part, f"a part of {name}")
    kind = part.get("type", "text")
    if kind not in ("text", "input_text", "output_text"):
        raise BadRow(f"{name} has a part of type {shown(kind)}; {NO_MEDIA}. Keep only text parts.")
    return as_text(part.get("text"), f"a text part of {name}")


def _call(call: Any, name: str) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f'{name} has the tool call {shown(call)}. Write {{"name": ..., "arguments": {{...}}}}.')
    # Templates encode the arguments themselves, and would quote a string a second time.
    given = function.get("arguments", function.get("parameters"))
    arguments = unpacked(given, f"the arguments value of the tool call in {name}")
    if not isinstance(arguments, dict | None):
        raise BadRow(f"{name} calls a tool with the arguments {shown(arguments)}. Give a JSON object.")
    identity = {"id": call["id"]} if call.get("id") is not None else {}
    return {
        **identity,
        "type": "function",
        "function": {"name": function["name"], "arguments": arguments or {}},
    }
