"""From bytes to lines of text."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import TextIO

from trimtab.charsets import encoding_of
from trimtab.data.problems import shown
from trimtab.data.reading.records import MAX_ROW_CHARACTERS, OpenFile
from trimtab.errors import InputError

_BLOCK = 2**20
# From just before a byte beyond ASCII to the end of its cell. No separator is part of a longer character.
_PHRASE = re.compile(rb'(?:\b\w.{0,9})?[\x80-\xff][^",\r\n]*[",\r\n]?')
_PHRASES_ASKED = 100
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
    """By the first phrases that are not ASCII, however far in."""
    file.stream.seek(0)
    pieces = iter(partial(file.stream.readline, MAX_ROW_CHARACTERS), b"")
    found = (match[0] for piece in pieces if not piece.isascii() for match in _PHRASE.finditer(piece))
    sample = b"\n".join(islice(found, _PHRASES_ASKED))
    wide = re.sub(r"[\0-\x7f]+", "", sample.decode(errors="surrogateescape"))
    if 2 * len(_UNDECODED.findall(wide)) <= len(wide):  # the damaged rows of a UTF-8 file are bad rows
        return "utf-8"
    if (encoding := encoding_of(sample)) != "utf-8":  # data is trained on unseen
        start = shown(sample.decode(encoding, "replace").splitlines()[0].rstrip('",'))
        file.notes.append(
            f"it is not UTF-8, so it was read as {encoding}, which gives {start}. "
            "If that is garbled, set data.encoding"
        )
    return encoding
