"""Dealing a step's examples to ranks and micro-batches. It needs their outline only, and runs on the host.

Examples that start alike stay together. Where their tree is too large for one micro-batch, its common prefix
becomes a trunk: a micro-batch of its own, whose keys and values the ones below it read.
"""

import heapq
import math
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest

import numpy as np

from trimtab.batch import Packing
from trimtab.data.outline import Entry, Outline

MOST_LEVELS = 64  # of branching that are followed; below that, examples are dealt singly
MOST_PASS_TOKENS = 256  # a trunk must save more than its own pass costs


@dataclass(frozen=True)
class MicroBatch:
    """The tokens of some examples from position `start`, up to `stop` in a trunk. With no examples, a filler."""

    outline: Outline = Outline()  # noqa: RUF009 (frozen)
    start: int = 0
    stop: int | None = None
    children: tuple["MicroBatch", ...] = ()

    def parts(self) -> Iterator[tuple[Entry, range]]:
        """Each example, with the positions that no earlier one has computed."""
        for entry in self.outline:
            end = min(entry.length, self.stop or entry.length)
            yield entry, range(min(max(self.start, entry.shared), end), end)

    def spans(self) -> list[range]:
        """The positions of each span. An example that goes on where the one before ends extends its span."""
        spans: list[range] = []
        for _, new in self.parts():
            if new:
                start = spans.pop().start if spans and spans[-1].stop == new.start else new.start
                spans.append(range(start, new.stop))
        return spans

    @property
    def tokens(self) -> int:
        return sum(len(positions) for _, positions in self.parts())

    @property
    def borrowed_keys(self) -> int:
        return sum(span.start for span in self.spans())


Forest = Sequence[MicroBatch]


def deal(outline: Outline, ranks: int, micro_tokens: int, packing: Packing) -> list[Forest]:
    """Even shares of tokens, in forests of one shape, so that every rank makes the same passes in one order."""
    dealers = [_Dealer(share, micro_tokens, packing) for share in _shares(outline, ranks)]
    divided = [dealer.divide(range(len(dealer.outline)), 0, MOST_LEVELS) for dealer in dealers]
    count = max(
        1,
        *(len(d.tight(loose, 0)) + len(trunks) for d, (trunks, loose) in zip(dealers, divided, strict=True)),
    )
    return _alike(
        [
            trunks + dealer.filled(loose, 0, count - len(trunks))
            for dealer, (trunks, loose) in zip(dealers, divided, strict=True)
        ]
    )


def in_order(forest: Forest, depth: int = 0) -> Iterator[tuple[MicroBatch, int]]:
    """As they run forward, with their depths."""
    for batch in forest:
        yield batch, depth
        yield from in_order(batch.children, depth + 1)


def room_below(held: int, micro_tokens: int) -> int:
    """A trunk's activations stay in memory, so they count against the micro-batches below it, up to a point."""
    return max(micro_tokens - held, micro_tokens // 2, 1)


def _shares(outline: Outline, ranks: int) -> list[Outline]:
    """Longest first, each to the rank that it leaves with the fewest tokens to compute."""
    if ranks == 1:
        return [outline]
    shared = np.array([entry.shared for entry in outline], dtype=np.int64)
    known = np.zeros((ranks, len(outline)), np.int64)  # how much of each example a rank has already
    loads, places = np.zeros(ranks, np.int64), [list[int]() for _ in range(ranks)]
    for place, entry in sorted(enumerate(outline), key=lambda pair: -pair[1].length):
        totals = loads + entry.length - known[:, place]
        rank = int(totals.argmin())
        loads[rank] = totals[rank]
        places[rank].append(place)
        before, after = (
            np.minimum.accumulate(shared[place:0:-1])[::-1],
            np.minimum.accumulate(shared[place + 1 :]),
        )
        np.maximum(known[rank], np.concatenate([before, [0], after]), out=known[rank])
    return [outline.take(sorted(own)) for own in places]


@dataclass(frozen=True)
class _Dealer:
    """Works on ranges of places in one rank's outline, below trunks that hold `held` tokens."""

    outline: Outline
    micro_tokens: int
    packing: Packing

    def divide(self, tree: range, held: int, levels: int) -> tuple[list[MicroBatch], list[range]]:
        """Into trunks, and subtrees that each go into a micro-batch whole."""
        room = room_below(held, self.micro_tokens)
        if len(tree) < 2 or not levels:
            return [], [range(place, place + 1) for place in tree]
        entries = self.outline.entries
        # An example that is a prefix of the next costs nothing beside it, and is no branch.
        branching = [place for place in tree[1:] if entries[place].shared < entries[place - 1].length]
        fork = min((entries[place].shared for place in branching), default=None)
        if fork is None or (fork > held and self._cost(tree, held) <= room):
            return [], [tree]
        cuts = [tree.start, *(place for place in branching if entries[place].shared == fork), tree.stop]
        branches = [range(start, stop) for start, stop in pairwise(cuts)]

        prefix = fork - held
        repeats = min(len(branches), math.ceil((self._cost(tree, held) - prefix) / max(1, room - prefix))) - 1
        pays = prefix * repeats >= max(1, min(self.micro_tokens // 16, MOST_PASS_TOKENS))
        if not pays or fork > self.packing.held_tokens:
            return self._divide_each(branches, held, levels - 1)
        trunks, loose = self._divide_each(branches, fork, levels - 1)
        below = trunks + self.filled(loose, fork, len(self.tight(loose, fork)))
        return [MicroBatch(self.outline.take(tree), held, fork, tuple(below))], []

    def tight(self, trees: Sequence[range], held: int) -> list[list[range]]:
        """Best fit, largest first."""
        capacity, bins = room_below(held, self.micro_tokens), list[list[range]]()
        rooms: list[tuple[float, int]] = []  # each bin's room and number, in order
        for cost, tree in self._largest_first(trees, held):
            place = bisect_left(rooms, (cost, 0))
            room, number = rooms.pop(place) if place < len(rooms) else (capacity, len(bins))
            if number == len(bins):
                bins.append([])
            bins[number].append(tree)
            insort(rooms, (room - cost, number))
        return bins

    def filled(self, trees: Sequence[range], held: int, count: int) -> list[MicroBatch]:
        """In `count` micro-batches of even size, or else as tightly as they go."""
        bins, loads = [list[range]() for _ in range(count)], [(0.0, number) for number in range(count)]
        fits = True
        for cost, tree in self._largest_first(trees, held):
            load, number = loads[0]
            fits &= not bins[number] or load + cost <= room_below(held, self.micro_tokens)
            bins[number].append(tree)
            heapq.heapreplace(loads, (load + cost, number))
        places = (
            sorted(place for tree in own for place in tree)
            for own in (bins if fits else self.tight(trees, held))
        )
        return [MicroBatch(self.outline.take(own), held) for own in places if own]

    def _divide_each(
        self, trees: Sequence[range], held: int, levels: int
    ) -> tuple[list[MicroBatch], list[range]]:
        divided = [self.divide(tree, held, levels) for tree in trees]
        all_trunks = [trunk for trunks, _ in divided for trunk in trunks]
        return all_trunks, [tree for _, loose in divided for tree in loose]

    def _largest_first(self, trees: Sequence[range], held: int) -> list[tuple[float, range]]:
        return sorted(((self._cost(tree, held), tree) for tree in trees), key=lambda pair: -pair[0])

    def _cost(self, tree: range, held: int) -> float:
        batch = MicroBatch(self.outline.take(tree), held)
        return batch.tokens + self.packing.key_cost * batch.borrowed_keys


def _alike(forests: Sequence[Forest]) -> list[Forest]:
    """With a filler wherever another rank has a micro-batch, at any depth."""
    columns = []
    for column in zip_longest(*forests, fillvalue=MicroBatch()):
        if any(batch.children for batch in column):
            below = zip(column, _alike([batch.children for batch in column]), strict=True)
            column = tuple(replace(batch, children=tuple(children)) for batch, children in below)
        columns.append(column)
    return [[column[rank] for column in columns] or [MicroBatch()] for rank in range(len(forests))]
