"""Files to examples, by way of the cache."""

import json
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.config import DataConfig
from trimtab.data.account import Account
from trimtab.data.cache import cached, code_digest, digest_of
from trimtab.data.encode import Encoder
from trimtab.data.examples import INDEX, Examples, Kind, MappedTokens
from trimtab.data.formats import content_digest, read_file
from trimtab.data.gallery import Gallery, GalleryWriter, cached_with_images
from trimtab.data.processors import Processor
from trimtab.data.progress import following
from trimtab.data.records import Passage, Record
from trimtab.data.tokenising import Batch, BatchTokeniser
from trimtab.data.workers import mapped, usable_cores
from trimtab.errors import InputError

BATCH_ROWS, BATCH_CHARACTERS = 512, 2**18
# Every other key counts, so that one which is added later cannot be forgotten.
_NOT_READING = {
    "path",
    "eval",
    "split",
    "max_length",
    "long_text",
    "shuffle",
    "on_error",
    "workers",
    "fetch_urls",
    "cache_features",
}


@dataclass(frozen=True)
class ReadSet:
    examples: Examples
    files: list[Path]
    account: Account
    fingerprint: str  # of the files' content and of how they are read; not of the tokenizer


class Reader:
    def __init__(
        self, config: DataConfig, tokenizer: Any, vocab_size: int, processor: Processor | None = None
    ) -> None:
        self._config, self._vocab_size, self._processor = config, vocab_size, processor
        self._encoder = None if tokenizer is None else Encoder(tokenizer, config.train_on, vocab_size)
        identity = self._encoder and self._encoder.identity()
        images = processor and (processor.identity, config.fetch_urls)
        self._method = digest_of(code_digest(), identity, vocab_size, config.on_error, images)

    def read(self, *sources: list[Path]) -> ReadSet:
        """Each source is the files of one path."""
        files = [file for source in sources for file in source]
        opens = [number == 0 for source in sources for number in range(len(source))]
        fingerprint = self._fingerprint(files, opens)

        def write(folder: Path) -> None:
            self._write(files, opens, folder)
            if self._fingerprint(files, opens) != fingerprint:
                raise InputError(f"The data in {files[0].parent} changed while it was read. Try again.")

        key = digest_of(fingerprint, self._method)
        entry = cached_with_images(key, files, write) if self._processor else cached(key, write)
        gallery = Gallery(entry, self._processor, self._config.cache_features) if self._processor else None
        index, bos = np.fromfile(entry / "index", INDEX), self._encoder.bos if self._encoder else None
        account = Account(**json.loads((entry / "account.json").read_text()))
        return ReadSet(
            Examples(MappedTokens(entry / "tokens"), index, files, bos, gallery),
            files,
            account,
            digest_of(fingerprint, gallery.fingerprint) if gallery else fingerprint,
        )

    def _fingerprint(self, files: list[Path], opens: Sequence[bool]) -> str:
        settings = self._config.model_dump(exclude=_NOT_READING, exclude_defaults=True)
        settings |= {"sources": opens} if self._config.max_rows else {}
        return digest_of([content_digest(file) for file in files], settings)

    def _write(self, files: list[Path], opens: Sequence[bool], folder: Path) -> None:
        config, account, indices, written = self._config, Account(), [np.zeros(0, INDEX)], 0
        work = BatchTokeniser(config, files, self._encoder, self._vocab_size, self._processor)
        gallery = GalleryWriter(folder)
        workers = config.workers or usable_cores()
        with (
            (folder / "tokens").open("wb") as tokens,
            following(sum(file.stat().st_size for file in files)) as report,
            closing(self._batches(files, opens, account)) as batches,
            closing(mapped(work, batches, workers)) as results,
        ):
            for done in results:
                gallery.add(done.pictures, done.watched, written)
                done.index["start"] += written
                written += len(done.tokens)
                tokens.write(done.tokens.tobytes())
                indices.append(done.index)
                account.add(done.account)
                report(done.bytes_read, account.rows)
        if not written:
            if account.skipped:
                raise InputError(f"Every row was skipped. The first: {account.listed_skips(files)[0]}")
            raise InputError(f"{files[0]} has no rows. Give a file with at least one example.")
        gallery.finish()
        _joined(np.concatenate(indices)).tofile(folder / "index")
        (folder / "account.json").write_text(json.dumps(asdict(account)))

    def _batches(
        self, files: list[Path], opens: Sequence[bool], account: Account
    ) -> Generator[Batch, None, None]:
        """`opens` says of each file whether it is the first of its source."""
        records: list[tuple[int, Record]] = []
        size = before = taken = 0
        most = self._config.max_rows or math.inf
        for number, path in enumerate(files):
            taken = 0 if opens[number] else taken
            notes: list[str] = []
            record = None
            with closing(read_file(path, self._config, notes)) as found:
                for record, position in found:
                    if taken == most:
                        notes.append(
                            f"rows after the first {most:,} of its source are left out (data.max_rows)"
                        )
                        break
                    taken += not isinstance(record.value, Passage) or record.value.closes
                    records.append((number, record))
                    size += record.size
                    if record.problem and self._config.on_error == "stop":
                        yield Batch(records, before)
                        return
                    if len(records) == BATCH_ROWS or size >= BATCH_CHARACTERS:
                        yield Batch(records, before + position())
                        records, size = [], 0
            before += path.stat().st_size
            for note in notes if record else ["it has no rows"]:
                account.note_file(number, note)
        if records:
            yield Batch(records, before)


def _joined(index: NDArray[Any]) -> NDArray[Any]:
    """With the passages of each long document as one example."""
    firsts = np.flatnonzero(index["kind"] != Kind.CONTINUATION)
    if len(firsts) == len(index):
        return index
    joined = index[firsts]
    for name in ("length", "digest"):
        joined[name] = np.add.reduceat(index[name], firsts)
    is_document = joined["kind"] == Kind.DOCUMENT
    joined["supervised"][is_document] = joined["length"][is_document] - 1
    return joined
