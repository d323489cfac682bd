"""From bytes to lines of text."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from trimtab.data.problems import shown
from trimtab.data.records import MAX_ROW_CHARACTERS, OpenFile
from trimtab.errors import InputError
from trimtab.extras import optional

_BLOCK = 2**20
_SAMPLE = 2**16
_UNDECODED = re.compile("[\udc80-\udcff]")  # what `surrogateescape` makes of bytes outside the encoding
_ASSUMED = ("gb18030", "cp1252")
_SUGGESTED = ("cp932", "cp949", "cp950", "cp1251")  # too easily taken for each other to be assumed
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
    encoding: str = json.detect_encoding(start)  # by a byte-order mark, or the zero bytes of UTF-16
    if encoding == "utf-8":
        encoding = file.config.encoding or _detect(file)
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


def _detect(file: OpenFile) -> str:
    line, sample = _beyond_ascii(file.stream)
    as_utf8 = re.sub(r"[\0-\x7f]+", "", sample.decode(errors="surrogateescape"))
    if 2 * len(_UNDECODED.findall(as_utf8)) <= len(as_utf8):  # the damaged lines of a UTF-8 file are bad rows
        return "utf-8"
    likely = _likely_encodings(file, sample)
    if encoding := next((name for name in _ASSUMED if name in likely), None):
        words = re.findall(
            r"(?:\b\w[\w ]{0,9})?[^\0-\x7f].{0,15}", sample[:_SAMPLE].decode(encoding, "replace")
        )
        file.notes.append(
            f"line {line} is not UTF-8, so the file was read as {encoding}, which gives {shown(''.join(words[:1]))}. "
            "If that is garbled, set data.encoding"
        )
        return encoding
    raise InputError(
        f"{file.path}, line {line}: the text is not UTF-8, and its encoding is unclear. Save the file as UTF-8, or "
        f"name the encoding, as in data.encoding={likely[0] if likely else 'cp1252'}."
    )


def _likely_encodings(file: OpenFile, sample: bytes) -> list[str]:
    # Accents and signs stand alone among ASCII, and other scripts come in runs. Short samples need that hint.
    runs = re.findall(rb"[\x80-\xff]+", sample)
    mostly_alone = 2 * sum(len(run) == 1 for run in runs) > sum(map(len, runs))
    if mostly_alone and "\ufffd" not in sample.decode("cp1252", "replace"):
        return ["cp1252"]
    library = optional("charset_normalizer", f"{file.path} is not UTF-8. Without data.encoding, reading it")
    matches = library.from_bytes(sample, cp_isolation=[*_ASSUMED, *_SUGGESTED], threshold=0.5)
    best = matches.best()
    equals = [match for match in matches if match.chaos <= best.chaos and match.coherence >= best.coherence]
    return [name for match in equals for name in match.could_be_from_charset]


def _beyond_ascii(stream: BinaryIO) -> tuple[int, bytes]:
    """The first stretches that say anything about the encoding, however far in, and the line of the very first."""
    stream.seek(0)
    line, sample = 1, bytearray()
    while len(sample) < _SAMPLE and (block := stream.read(_BLOCK)):
        block += stream.readline(_BLOCK)
        if block.isascii():
            line += 0 if sample else block.count(b"\n")
            if b"\n" not in block and stream.tell() > 4 * MAX_ROW_CHARACTERS:
                break  # so that a row far over the limit is refused quickly
            continue
        # Commas and quotes are no part of a longer character in any of these encodings.
        stretches = [each for each in re.split(rb'[\r\n,"]', block) if not each.isascii()]
        line += 0 if sample else block.count(b"\n", 0, block.index(stretches[0]))
        if len(block) == 2 * _BLOCK:  # it may end inside a character
            stretches = stretches[:-1] or stretches
        sample += b"\n".join(stretches) + b"\n"
    return line, bytes(sample)
