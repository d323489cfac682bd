"""`trimtab data`: what a job would train on."""

from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.config import Config
from trimtab.data import IGNORE, Examples
from trimtab.job.prepare import read_corpus, saved_blueprint
from trimtab.job.quiet import quiet_libraries

Stretch = tuple[str, bool]  # text, and whether it is supervised
_MOST_BINS = 10


@quiet_libraries()
def inspect_data(config: Config, show: int) -> tuple[dict[str, Any], list[list[Stretch]]]:
    """The figures, and the text of the first `show` examples."""
    blueprint = saved_blueprint(config)
    corpus = read_corpus(config, blueprint)
    train = corpus.train
    rows = [
        {
            "input_ids": train[n].input_ids.tolist(),
            "labels": train[n].labels.tolist(),
            "origin": train.origin(n),
        }
        for n in range(min(show, len(train)))
    ]
    answer = _counts(train) | {
        "truncated": corpus.truncated,
        "skipped": corpus.skipped,
        "max_length": corpus.max_length,
        "histogram": _histogram(train.lengths),
        "evals": {name: _counts(examples) for name, examples in corpus.evals.items()},
        "findings": corpus.findings + corpus.more_findings,
        "rows": rows,
    }
    tokenizer = blueprint.tokenizer() if rows else None
    return answer, [_stretches(row, tokenizer) for row in rows]


def _counts(examples: Examples) -> dict[str, Any]:
    return {
        "examples": len(examples),
        "tokens": int(examples.lengths.sum()),
        "supervised_tokens": int(examples.supervised.sum()),
    }


def _histogram(lengths: NDArray[np.int64]) -> list[dict[str, int]]:
    """Bins of equal width, or of doubling width where a few long examples would leave all the rest in one."""
    shortest, longest = int(lengths.min()), int(lengths.max())
    if longest > _MOST_BINS * np.median(lengths):
        tops = [2**power for power in range((shortest - 1).bit_length(), (longest - 1).bit_length())]
    else:
        width = -(-(longest - shortest + 1) // _MOST_BINS)
        tops = list(range(shortest + width - 1, longest, width))
    counts = np.bincount(np.searchsorted(tops, lengths), minlength=len(tops) + 1).tolist()
    bins = zip([shortest, *(top + 1 for top in tops)], [*tops, longest], counts, strict=True)
    return [{"from": low, "to": high, "examples": count} for low, high, count in bins]


def _stretches(row: dict[str, Any], tokenizer: Any) -> list[Stretch]:
    stretches = []
    pairs = zip(row["input_ids"], row["labels"], strict=True)
    for supervised, run in groupby(pairs, lambda pair: pair[1] != IGNORE):
        ids = [token for token, _ in run]
        text = (
            tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            if tokenizer
            else " ".join(map(str, ids)) + " "
        )
        stretches.append((text, supervised))
    return stretches
