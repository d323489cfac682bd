"""From bytes to lines of text."""

import codecs
import io
import json
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from itertools import filterfalse, islice
from typing import TextIO

from trimtab.charsets import encoding_of
from trimtab.data.problems import shown
from trimtab.data.reading.records import MAX_ROW_CHARACTERS, OpenFile
from trimtab.errors import InputError

_BLOCK = 2**20
_CELL = re.compile(rb'[^"\r\n]+')
_CELLS_ASKED = 100
_FIRST_WIDE_WORD = re.compile(r"(?:\b\w.{0,9})?[^\0-\x7f].*")
_UNDECODED = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of bytes outside the encoding
_BINARY = {
    b"PK\x03\x04": "a zip archive or a workbook",
    b"PAR1": "Parquet",
    b"\xd0\xcf\x11\xe0": "an old workbook",
}


def open_text(file: OpenFile) -> TextIO:
    """Every kind of line end is read as a newline."""
    start = file.stream.read(4)
    if start in _BINARY:
        raise InputError(f"{file.path} is {_BINARY[start]}, not text. Unpack it, or correct its suffix.")
    marked = json.detect_encoding(start)  # a file's own mark outranks data.encoding, which is for all files
    encoding = marked if marked != "utf-8" else file.config.encoding or _guessed(file)
    file.stream.seek(0)
    return io.TextIOWrapper(file.stream, encoding, errors="surrogateescape")


def undecoded(text: str, source: TextIO) -> str | None:
    """The problem with a row that holds bytes outside the file's encoding."""
    if text.isascii() or not _UNDECODED.search(text):
        return None
    name = codecs.lookup(source.encoding).name.removesuffix("-sig").upper()
    return f"the text is not {name}. Save the file as UTF-8, or set data.encoding to its encoding."


def lines(text: TextIO) -> Iterator[str]:
    """A line over the limit comes cut, one character too long; its rest is passed over only if asked."""
    while line := text.readline(MAX_ROW_CHARACTERS + 1):
        yield line
        while line and not line.endswith("\n"):
            line = text.readline(_BLOCK)


def _guessed(file: OpenFile) -> str:
    """What chardet says of most of the first cells beyond ASCII. Asked of them all at once, it would let one damaged
    row garble the others."""
    file.stream.seek(0)
    pieces = filterfalse(bytes.isascii, iter(partial(file.stream.readline, MAX_ROW_CHARACTERS), b""))
    cells = (match[0] for piece in pieces for match in _CELL.finditer(piece))
    asked = list(islice(filterfalse(bytes.isascii, cells), _CELLS_ASKED))
    votes = Counter({"utf-8": 0})  # the first wins a tie
    votes.update(map(encoding_of, asked))
    if (encoding := max(votes, key=votes.__getitem__)) != "utf-8":  # data is trained on unseen
        start = "".join(_FIRST_WIDE_WORD.findall(asked[0].decode(encoding, "replace")))
        file.notes.append(
            f"it is not UTF-8, so it was read as {encoding}, which gives {shown(start)}. "
            "If that is garbled, set data.encoding"
        )
    return encoding
