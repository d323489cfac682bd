"""A worker's part: from a batch of records to tokens."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.config import DataConfig
from trimtab.data.account import Account, Spot
from trimtab.data.columns import Columns
from trimtab.data.encode import Encoder
from trimtab.data.examples import Example, Kind, flattened
from trimtab.data.formats.json_rows import syntax_problem
from trimtab.data.formats.text import passages
from trimtab.data.gallery import Picture, Stamp
from trimtab.data.image_rows import ImageRows
from trimtab.data.json_text import parse_json
from trimtab.data.problems import BadRow, MissingTokenizer, UnknownColumns
from trimtab.data.processors import Processor
from trimtab.data.records import Passage, Record, place
from trimtab.data.rows import Chat, read_row
from trimtab.data.turns import Rendered
from trimtab.errors import InputError

_Piece = Example | Rendered | Passage


@dataclass(frozen=True)
class Batch:
    records: list[tuple[int, Record]]  # each with its file's number
    bytes_read: int


@dataclass(frozen=True)
class Tokenised:
    tokens: NDArray[np.int32]
    index: NDArray[Any]
    account: Account
    bytes_read: int
    pictures: list[tuple[int, Picture]] = field(default_factory=list)  # each with its example's start
    watched: dict[str, Stamp] = field(default_factory=dict)


class BatchTokeniser:
    def __init__(
        self,
        config: DataConfig,
        files: list[Path],
        encoder: Encoder | None,
        vocab_size: int,
        processor: Processor | None = None,
    ) -> None:
        self._processor = processor
        self._config, self._files, self._encoder, self._vocab_size = config, files, encoder, vocab_size

    def __call__(self, batch: Batch) -> Tokenised:
        columns, account = Columns(self._config.columns), Account(rows=len(batch.records))
        images = ImageRows(self._processor, self._config, columns) if self._processor else None
        pieces: list[_Piece] = []
        origins = []
        for file, record in batch.records:
            spot = file, record.row, record.line
            try:
                prepared, notes = self._prepare(record, columns, spot, images)
            except BadRow as error:
                if self._config.on_error == "stop":
                    hint = (
                        ""
                        if isinstance(error, UnknownColumns)
                        else " (data.on_error=skip leaves bad rows out.)"
                    )
                    raise InputError(f"{self._place(spot)}: {error}{hint}") from None
                account.skip(spot, str(error))
                continue
            for note in sorted(notes):
                account.note(spot, note)
            pieces += prepared
            origins += [(*spot, _kind(record, piece, number)) for number, piece in enumerate(prepared)]

        texts = [piece for piece in pieces if not isinstance(piece, Example)]
        encoded = iter(self._encoder.encode(texts) if self._encoder else ())
        examples = [each if isinstance(each, Example) else next(encoded) for each in pieces]
        tokens, index = flattened(examples)
        index[["file", "row", "line", "kind"]] = origins
        account.columns = columns.met
        starts = zip(index["start"].tolist(), examples, strict=True)
        pictures = [(start, picture) for start, example in starts for picture in example.pictures]
        return Tokenised(tokens, index, account, batch.bytes_read, pictures, images.watched if images else {})

    def _prepare(
        self, record: Record, columns: Columns, spot: Spot, images: ImageRows | None
    ) -> tuple[list[Any], set[str]]:
        if record.problem:
            raise BadRow(record.problem)
        row: Any = _parsed(record.value) if isinstance(record.value, str) else record.value
        row, sources = images.take(row, self._files[spot[0]]) if images else (row, [])
        if not isinstance(row, Passage):
            row = read_row(row, columns, self._vocab_size)
        if row is None:
            return [], {"there is no text, so the row is left out"}
        if isinstance(row, Example):
            if sources:
                raise BadRow("the row has both input_ids and images. Give it as messages.")
            return [row], set()
        if self._encoder is None:
            raise MissingTokenizer(
                f"{self._place(spot)} holds text, but the model has no tokenizer. Name one as model.tokenizer, "
                "or give rows of input_ids."
            )
        if images and (sources or isinstance(row, Chat)):
            return images.examples(row, sources, self._encoder)
        if isinstance(row, Chat):
            return self._encoder.render(row)
        if images and isinstance(row, Passage) and row.opens:
            return [row], {"no image has the file's name, so it is trained as plain text"}
        return [row] if isinstance(row, Passage) else list(passages([row])), set()

    def _place(self, spot: Spot) -> str:
        return place(self._files[spot[0]], *spot[1:])


def _parsed(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError as error:
        raise BadRow(f"{syntax_problem(error)}. Write one whole JSON object on each line.") from None


def _kind(record: Record, piece: _Piece, number: int) -> int:
    if record.is_document:
        return Kind.DOCUMENT
    if isinstance(piece, Passage):
        return Kind.DOCUMENT if piece.opens else Kind.CONTINUATION
    return Kind.TURN if number else Kind.ROW
