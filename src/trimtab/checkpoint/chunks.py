"""Working in bounded pieces: a few rows of a tensor, or a few tensors, at a time."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from torch import Tensor

CHUNK_ELEMENTS = 2**22


def chunk_rows(width: int, multiple: int = 1, elements: int = CHUNK_ELEMENTS) -> int:
    """The rows in a chunk of about `elements`, when each row has `width`."""
    return max(1, elements // max(1, width) // multiple) * multiple


def row_runs(rows: range, width: int, multiple: int, elements: int) -> Iterator[range]:
    step = chunk_rows(width, multiple, elements)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def bounded_runs(sizes: Sequence[int], limit: float) -> Iterator[slice]:
    """Consecutive items whose sizes sum to at most `limit`; a larger item goes alone."""
    start = total = 0
    for index, size in enumerate(sizes):
        if total + size > limit and index > start:
            yield slice(start, index)
            start, total = index, 0
        total += size
    if sizes:
        yield slice(start, len(sizes))


class Reader(Protocol):
    """Reads one whole tensor, a part at a time."""

    def chunks(
        self, rows: range, columns: range | None = None, multiple: int = 1
    ) -> Iterator[tuple[range, Tensor]]:
        """Consecutive runs of `rows` as host tensors, each but the last a multiple of `multiple` rows."""
