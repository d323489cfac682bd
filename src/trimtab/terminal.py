"""Messages for people. They go to stderr, and text from a user's files stays text."""

import io
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from rich.cells import cell_len

LOG_SECONDS = 15
_NOTE = "note: "
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """With control characters spelled out, so that no file can move the cursor or retitle the window."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def rounded(estimate: float) -> str:
    """To two significant digits."""
    return f"{float(f'{estimate:.2g}'):,.8f}".rstrip("0").rstrip(".")


def duration_range(*seconds: float) -> str:
    """Such as `1.5 to 2.4 h`, or for one figure `40 s`."""
    units = (("days", 86400), ("h", 3600), ("min", 60))
    unit, size = next(((unit, size) for unit, size in units if max(seconds) >= 2 * size), ("s", 1))
    return f"{' to '.join(rounded(each / size) for each in seconds)} {unit}"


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
        say(_NOTE + _wrapped(finding))


@contextmanager
def meanwhile(activity: str) -> Iterator[None]:
    """On a terminal, a line that names a silent wait and is erased after it."""
    _redraw_line(f"{activity}...")
    try:
        yield
    finally:
        _redraw_line("")


class Waiting:
    """The parts of a wait of unknown length. A terminal shows each, and a log gets one now and then."""

    def __init__(self) -> None:
        self._logged_at = time.monotonic()

    def of(self, part: str) -> AbstractContextManager[None]:
        self.log(part)
        return meanwhile(part)

    def log(self, part: str) -> None:
        if not can_redraw() and time.monotonic() - self._logged_at > LOG_SECONDS:
            self._logged_at = time.monotonic()
            say(part)


def _redraw_line(text: str) -> None:
    with suppress(OSError):
        if can_redraw():
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)


def _wrapped(finding: str) -> str:
    """Broken between words to a terminal's width. A log keeps each note on one line."""
    try:
        room = os.get_terminal_size(sys.stderr.fileno()).columns - len(_NOTE)
    except (OSError, ValueError):
        return finding
    if room <= 0 or "\n" in finding:  # the width is unknown, or the note has a layout of its own
        return finding
    first, *words = finding.split(" ")
    lines = [first]
    for word in words:
        if cell_len(longer := f"{lines[-1]} {word}") <= room:
            lines[-1] = longer
        else:
            lines.append(word)
    return ("\n" + " " * len(_NOTE)).join(lines)
