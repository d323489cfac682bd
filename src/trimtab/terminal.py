"""Messages for people. They go to stderr, and text from a user's files stays text."""

import io
import os
import re
import sys
from contextlib import suppress

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """With control characters spelled out, so that no file can move the cursor or retitle the window."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def forgive_encodings() -> None:
    """What the locale cannot encode is spelled out, as on stderr, and what it cannot decode goes to `typed`."""
    for stream, errors in ((sys.stdout, "backslashreplace"), (sys.stdin, "surrogateescape")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors=errors)


def typed(text: str) -> str:
    """An argument or a line of input. Bytes that are not of the locale's encoding are taken as UTF-8."""
    return text.encode(errors="surrogateescape").decode(errors="replace")


def can_redraw() -> bool:
    """Whether stderr is a terminal on which a progress bar can move."""
    return sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def say(text: str) -> None:
    try:
        print(printable(text), file=sys.stderr, flush=True)
    except OSError:  # Ctrl-C ends a `tee` too, and the checkpoint is still to be saved
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stderr.fileno())


def say_in_handler(text: str) -> None:
    """A signal may arrive in the middle of a `print`, which cannot be entered twice."""
    with suppress(OSError, ValueError):
        os.write(sys.stderr.fileno(), f"\n{text}\n".encode())


def note(findings: list[str]) -> None:
    for finding in findings:
        say(f"note: {finding}")
