"""A micro-batch: a forest of tokens with no padding, and the (row, target, weight) triples that are learned."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trimtab.kv_cache import CacheAccess
from trimtab.segments import EMPTY, TRUNK, Segments

Move = Callable[[Tensor], Tensor]
Runs = tuple[range, ...]
Divergence = Literal["forward", "reverse"]  # forward is KL(teacher, student)


@dataclass(frozen=True)
class Packing:
    """The rules by which examples become packs, besides `micro_tokens`."""

    # tails: tokens that no loss depends on are left out. prefixes: and those that examples share, computed once.
    savings: Literal["nothing", "tails", "prefixes"] = "nothing"
    key_cost: float = 0.0  # in tokens, of a key that a span borrows, where kernels need a copy of it
    held_tokens: int = 2**31  # the longest prefix that may be held for later packs: the plan's
    every_token: bool = False  # the routers' balance loss depends on all tokens, in all layers
    # If weights wait for the log-probabilities: how many examples in a row are one term of the loss, as a pair's are.
    coupled: int = 0
    # What holds a run to its plan where the replies are sampled:
    most_tokens: int = 2**31  # of a pack together with the prefixes above it
    most_targets: int | None = None  # of a pack


class Trunk:
    """A pack whose first `tokens` rows are a prefix for later packs. Each layer leaves its keys or its state here.

    It is no dataclass: FSDP would give a layer a copy of one that holds a tensor with a gradient, as a state is.
    """

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        self.layers: dict[Hashable, list[Tensor]] = {}


class Block(NamedTuple):
    queries: range
    keys: range
    causal: bool


@dataclass(frozen=True)
class Spans:
    """Runs of queries, in order, each with the keys that it sees.

    A span's queries are the last of its keys' tokens. Keys are numbered through the trunks' rows, then the pack's.
    Sizes stay on the host, so that no kernel has to wait for the device to learn one.
    """

    lengths: tuple[int, ...]
    keys: tuple[Runs, ...]
    offsets: Tensor  # int32, on the device: 0, then each span's end
    key_offsets: Tensor  # the same for `gathered` keys
    key_rows: Tensor | None  # None if the keys lie in that order already
    ancestors: tuple[Trunk, ...] = ()
    trunk: Trunk | None = None  # if this pack is one
    # Runs of queries, in order and each within one span, that also see the later keys of their run: an image's.
    bidirectional: Runs = ()
    cache: CacheAccess | None = None  # while sampling, in the place of trunks

    @classmethod
    def of(
        cls, lengths: Sequence[int], device: torch.device | str = "cpu", keys: Sequence[Runs] | None = None
    ) -> "Spans":
        """Without `keys`, each span sees itself alone."""
        ends = [0, *accumulate(lengths)]
        keys = keys or [(range(end - length, end),) for end, length in zip(ends[1:], lengths, strict=True)]
        key_ends = [0, *accumulate(sum(map(len, runs)) for runs in keys)]
        rows = rows_of([run for runs in keys for run in runs])
        in_order = np.array_equal(rows, np.arange(len(rows)))
        offsets, key_offsets = (torch.tensor(each, dtype=torch.int32) for each in (ends, key_ends))
        spans = cls(
            tuple(lengths), tuple(keys), offsets, key_offsets, None if in_order else torch.tensor(rows)
        )
        return spans.moved(lambda tensor: tensor.to(device))

    @cached_property
    def key_lengths(self) -> tuple[int, ...]:
        return tuple(sum(map(len, runs)) for runs in self.keys)

    @cached_property
    def key_end(self) -> int:
        """How many rows the keys must have."""
        return max(run.stop for runs in self.keys for run in runs)

    @cached_property
    def ahead(self) -> np.ndarray:
        """For each query, how many later keys it sees."""
        counts = np.zeros(sum(self.lengths), np.int32)
        for run in self.bidirectional:
            counts[run.start : run.stop] = np.arange(len(run))[::-1]
        return counts

    def gathered(self, keys: Tensor) -> Tensor:
        """Each span's keys, or values, one span after another."""
        return keys if self.key_rows is None else gather(keys, self.key_rows)

    def derived(self, name: Hashable, make: Callable[[], Any]) -> Any:
        """What a kernel works out from the spans, made once for all layers."""
        if name not in (made := vars(self).setdefault("_derived", {})):
            with torch.inference_mode(False):  # a later pass may save its tensors for backward
                made[name] = make()
        return made[name]

    @cached_property
    def blocks(self) -> list[Block]:
        """The same attention with no copy of a key: each span on itself, then each prefix with all who see it."""
        own, start = [], 0
        borrowed: dict[tuple[range, int], range] = {}  # queries, by their keys and by where they end
        for length, (*earlier, last) in zip(self.lengths, self.keys, strict=True):
            queries = range(start, start + length)
            own.append(Block(queries, last[-length:], True))
            for run in filter(None, (*earlier, last[:-length])):
                borrowed[run, queries.stop] = range(borrowed.pop((run, start), queries).start, queries.stop)
            start = queries.stop
        return own + [Block(queries, run, False) for (run, _), queries in borrowed.items()]

    @cached_property
    def segments(self) -> Segments:
        """The same tree for recurrent layers. A span that reads a trunk follows the trunk's last row."""
        held, follows = sum(trunk.tokens for trunk in self.ancestors), []
        for length, (*earlier, last) in zip(self.lengths, self.keys, strict=True):
            before = [run for run in (*earlier, last[:-length]) if run]
            follows.append(max(before[-1][-1] - held, TRUNK) if before else EMPTY)
        return Segments.of(self.lengths, follows, self.offsets.device)

    def moved(self, move: Move) -> "Spans":
        rows = None if self.key_rows is None else move(self.key_rows)
        offsets, key_offsets, cache = (
            move(self.offsets),
            move(self.key_offsets),
            self.cache and self.cache.moved(move),
        )
        return replace(self, offsets=offsets, key_offsets=key_offsets, key_rows=rows, cache=cache)


def gather(x: Tensor, rows: Tensor) -> Tensor:
    """`index_select`, whose gradient is summed in fp32: a prefix's row has a term from each of its branches."""
    return _Gather.apply(x, rows)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows, x.shape
        return x.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = grad.new_zeros(ctx.shape, dtype=torch.promote_types(grad.dtype, torch.float32))
        return total.index_add_(0, ctx.rows, grad.to(total.dtype)).to(grad.dtype), None


@dataclass(frozen=True)
class LastLayer:
    """Of the other rows, the last layer needs only keys and values.

    Both sets have a few rows more where a tensor group could not share them out equally.
    """

    spans: Spans
    queries: Tensor  # each span's rows from its first supervised one
    outputs: Tensor  # the supervised rows

    def moved(self, move: Move) -> "LastLayer":
        return LastLayer(self.spans.moved(move), move(self.queries), move(self.outputs))


@dataclass(frozen=True, eq=False)
class Image:
    """An image in a pack. It stays on the host, and is read only if its features are not at hand."""

    key: str  # the same for the same pixels
    inputs: Callable[[], dict[str, np.ndarray]]  # the tower's
    rows: np.ndarray  # for each of its features, the pack's row; -1 if another pack has it
    keep: bool  # whether frozen features may be cached
    # If it was read ahead of its pass: what the cache had for it, and the size of that or of its inputs.
    cached: Callable[[], Tensor] | None = None
    bytes_read: int = 0


class Origins(NamedTuple):
    """Whose tokens a pack's triples are. Examples that share a prefix share its triples too. On the host."""

    tokens: np.ndarray  # places among the batch's supervised tokens, which lie example after example
    triples: np.ndarray  # the triple that predicts each of them


class Scores(NamedTuple):
    """What a model's last stage makes of a pack."""

    loss: Tensor  # less the weighted sum of `logprobs`
    logprobs: Tensor  # of each triple's target; with a `Lesson`, less its row's divergence


class Lesson(NamedTuple):
    """What a teacher's last stage makes of a pack. Its logits are left to be made a chunk at a time."""

    hidden: Tensor  # for each triple
    logits: Callable[[Tensor], Tensor]  # from rows of `hidden`, for this rank's part of the vocabulary
    divergence: Divergence


@dataclass(frozen=True)
class Pack:
    """The input of one forward pass. Row `rows[i]` predicts `targets[i]`, and counts `weights[i]` times.

    Triples, unlike shifted labels, allow the row at which examples part ways several targets.
    """

    tokens: Tensor
    positions: Tensor  # (tokens), or (3, tokens) where images have rows and columns
    spans: Spans
    rows: Tensor
    targets: Tensor
    weights: Tensor
    last_layer: LastLayer | None = None
    images: tuple[Image, ...] = ()
    origins: Origins = Origins(*np.empty((2, 0), np.int64))  # noqa: RUF009 (a tuple)
    copies: Tensor | None = None  # for each row, how many examples have it,
    supervised_copies: Tensor | None = None  # and how many of those have a target there
    peer_tokens: int = 0  # of the longest pack that an expert-parallel group runs beside it
    # While sampling, what the head makes of a chunk of the logits at `rows`, given the number of its first.
    draw: Callable[[Tensor, int], Tensor] | None = None
    # In distillation, once the pack is on the device: the teacher's has `teaches`, and the student's the result.
    teaches: Divergence | None = None
    lesson: Lesson | None = None
    weighs_later: bool = False  # once it is on the device: the backward pass starts from `Scores.logprobs`
    # In a context-parallel group, how many of the triples have their row on each rank. The pack then has only this
    # rank's tokens, positions, images, copies and `rows`, and all of the spans, targets and weights.
    row_counts: tuple[int, ...] = ()

    def __len__(self) -> int:
        return self.tokens.shape[0]

    @property
    def depth(self) -> int:
        return len(self.spans.ancestors)

    def moved(self, move: Move) -> "Pack":
        return Pack(
            move(self.tokens),
            move(self.positions),
            self.spans.moved(move),
            move(self.rows),
            move(self.targets),
            move(self.weights),
            self.last_layer and self.last_layer.moved(move),
            self.images,
            self.origins,
            None if self.copies is None else move(self.copies),
            None if self.supervised_copies is None else move(self.supervised_copies),
            self.peer_tokens,
            self.draw,
            row_counts=self.row_counts,
        )

    def release(self) -> None:
        if self.spans.trunk:
            self.spans.trunk.layers.clear()


def rows_of(runs: Sequence[range]) -> np.ndarray:
    return np.concatenate([np.arange(run.start, run.stop) for run in runs])


def runs_between(runs: Runs, start: int, stop: int) -> Runs:
    """A slice of the runs, taken as one sequence."""
    starts = accumulate(map(len, runs), initial=0)
    cut = (run[max(0, start - at) : max(0, stop - at)] for run, at in zip(runs, starts, strict=False))
    return tuple(filter(None, cut))


def finishing_order(depths: Sequence[int]) -> list[tuple[int, int]]:
    """Packs run forward in order, each trunk before the packs below it, and go backward after those.

    Gives each pack's number in the order of the backward passes, with how many forward passes precede it.
    """
    order: list[tuple[int, int]] = []
    unfinished: list[int] = []
    for index, depth in enumerate([*depths, 0]):
        while len(unfinished) > depth:
            order.append((unfinished.pop(), index))
        unfinished.append(index)
    return order
