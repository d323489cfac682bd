"""The sizes of a job's data, and the worst micro-batches that they lead to."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from trimtab.batch import Packing
from trimtab.config import Config
from trimtab.data import Corpus, Examples
from trimtab.data.dealing import deal, in_order, room_below
from trimtab.data.order import batches, step_count
from trimtab.data.outline import Entry, Outline
from trimtab.models.blueprint import Blueprint
from trimtab.models.families import rotates_by_length
from trimtab.planner.pack_sizes import PackSize, Step, worst_flat, worst_trees

DEALT_EXAMPLES = 8192  # past this many, a job's packs are bounded rather than all worked out
KEY_COST = 1 / 6  # a key and its value, of what a token keeps in a layer, in a model with no grouped heads


@dataclass(frozen=True)
class Batches:
    """Some of a set's batches: all of them if `complete`, else the heaviest."""

    outlines: Sequence[Outline]
    longest: np.ndarray  # the lengths of a batch of the set's longest examples
    supervised: int  # the most rows with a target that a batch can have
    complete: bool
    packing: Packing
    _dealt: dict[tuple[int, int], list[Step]] = field(default_factory=dict, init=False, compare=False)
    _worst: dict[tuple[int, ...], tuple[Step, ...]] = field(default_factory=dict, init=False, compare=False)

    @classmethod
    def of(
        cls, examples: Examples, every: Sequence[np.ndarray], packing: Packing, complete: bool = True
    ) -> "Batches":
        lengths, keep = examples.lengths, max(4, DEALT_EXAMPLES // len(every[0]))
        longest = np.sort(lengths)[-len(every[0]) :]
        supervised = int(np.sort(examples.supervised)[-len(every[0]) :].sum())
        if len(every) > keep:
            heaviest = sorted(every, key=lambda batch: -int(lengths[batch].sum()))[: keep // 4]
            every, complete = [*heaviest, max(every, key=lambda batch: int(lengths[batch].max()))], False
        outlines = [Outline.of(examples, batch, packing) for batch in every]
        return cls(outlines, longest, supervised, complete, packing)

    def dealt(self, ranks: int, micro_tokens: int) -> list[Step]:
        """The micro-batches of each rank in each batch."""
        if (ranks, micro_tokens) not in self._dealt:
            self._dealt[ranks, micro_tokens] = [
                tuple(PackSize.of(*placed) for placed in in_order(forest))
                for outline in self.outlines
                for forest in deal(outline, ranks, micro_tokens, self.packing)
            ]
        return self._dealt[ranks, micro_tokens]

    def worst(self, ranks: int, micro_tokens: int, in_flight: int) -> tuple[Step, ...]:
        """Short steps, of which one takes as much memory as any real one. The first has no trunk."""
        key = ranks, micro_tokens, in_flight
        if key not in self._worst:
            runs = self.dealt(ranks, micro_tokens)
            steps = [worst_flat(runs, in_flight), *worst_trees(runs, in_flight, self.packing.key_cost)]
            if not self.complete:
                steps = [self._to_the_brim(step, ranks, micro_tokens, in_flight) for step in steps]
            self._worst[key] = tuple(dict.fromkeys(steps))
        return self._worst[key]

    def _to_the_brim(self, step: Step, ranks: int, micro_tokens: int, in_flight: int) -> Step:
        """A batch that was not dealt may share less and supervise more, in more micro-batches."""
        total, longest = int(self.longest.sum()), int(self.longest[-1])
        most = min(total, total // ranks + longest)

        def filled(size: PackSize) -> PackSize:
            room = min(room_below(size.held, micro_tokens), most)
            tokens = size.tokens if size.trunk else max(size.tokens, room, longest - size.held)
            return size._replace(tokens=tokens, supervised=min(self.supervised, tokens), queries=tokens)

        step = tuple(map(filled, step))
        if any(size.trunk for size in step):
            return step
        count = min(in_flight + 1, -(-most // step[0].tokens))
        return step + step[-1:] * (count - len(step))


@dataclass(frozen=True)
class Workload:
    train: Batches
    evals: tuple[Batches, ...]
    steps: int | None  # unknown without data
    max_length: int
    image_tokens: int = 0  # of the largest image

    @classmethod
    def of(cls, config: Config, corpus: Corpus, blueprint: Blueprint) -> "Workload":
        packing = Packing()
        if blueprint.family.packs and not rotates_by_length(blueprint.skeleton):
            packing = Packing("prefixes" if config.train.share_prefixes else "tails")
        count, size = len(corpus.train), config.train.batch_size
        steps = step_count(config, count)
        most = max(2 * -(-count // size), DEALT_EXAMPLES // size)  # later epochs are bounded by the first two
        train = Batches.of(corpus.train, list(islice(batches(config, count), most)), packing, steps <= most)
        evals = tuple(
            Batches.of(each, np.split(np.arange(len(each)), range(size, len(each), size)), packing)
            for each in corpus.evals.values()
        )
        galleries = (each.gallery for each in (corpus.train, *corpus.evals.values()))
        largest = max(gallery.longest if gallery else 0 for gallery in galleries)
        return cls(train, evals, steps, corpus.max_length, min(largest, corpus.max_length))

    @classmethod
    def assumed(cls, config: Config, length: int) -> "Workload":
        """Every example as long as it may be, supervised throughout, and unlike the others."""
        count = config.train.batch_size
        outline = Outline(tuple(Entry(index, length, (range(length),)) for index in range(count)))
        train = Batches([outline], np.full(count, length), count * length, True, Packing())
        return cls(train, (), config.train.steps, length, min(config.data.max_image_tokens or length, length))

    @property
    def sets(self) -> tuple[Batches, ...]:
        return self.train, *self.evals

    @property
    def longest(self) -> int:
        return max(
            (entry.length for each in self.sets for outline in each.outlines for entry in outline), default=1
        )

    def on(self, cpu: bool) -> "Workload":
        """An accelerator's attention kernels need each span's keys side by side, and so a copy of a prefix's."""
        packing = replace(self.train.packing, key_cost=0.0 if cpu else KEY_COST)
        return (
            self
            if packing == self.train.packing
            else self._with([replace(s, packing=packing) for s in self.sets])
        )

    def cut(self, length: int) -> "Workload":
        """Shorter examples pack differently, so only a bound on their packs is safe."""
        shorter = [
            replace(
                each,
                outlines=[o.cut(length) for o in each.outlines],
                longest=np.minimum(each.longest, length),
                complete=False,
            )
            for each in self.sets
        ]
        return replace(self._with(shorter), max_length=length)

    def packing(self, ranks: int, micro_tokens: int) -> Packing:
        """What keeps a run within its plan: no batch holds a longer prefix than one that was looked at."""
        held = (size.held for each in self.sets for run in each.dealt(ranks, micro_tokens) for size in run)
        return replace(self.train.packing, held_tokens=max(held))

    def _with(self, sets: Sequence[Batches]) -> "Workload":
        return replace(self, train=sets[0], evals=tuple(sets[1:]))
