"""Resolving every `auto`: the cheapest layout, by the cost model, whose trace fits."""

import math
from bisect import bisect_left
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple

from trimtab.config import Config
from trimtab.models.blueprint import Blueprint
from trimtab.parallel.layout import Layout
from trimtab.planner.cost import Costs, ModelSize
from trimtab.planner.footprint import Footprints
from trimtab.planner.hardware import WORKER_HOST_BYTES, Hardware
from trimtab.planner.layouts import allowed_layouts
from trimtab.planner.replay import Memo
from trimtab.planner.workload import Workload
from trimtab.results import StageMemory
from trimtab.training.precision import DTYPES, resolve_dtype

# Larger micro-batches than these are no faster, and only take memory.
MOST_MICRO_TOKENS = {"cpu": 1024, "cuda": 16384, "npu": 16384}
FEWEST_MICRO_TOKENS = 128
OFFLOADS = (
    ("activations",),
    ("optimizer",),
    ("optimizer", "activations"),
    ("weights", "optimizer", "activations"),
)
EFFORT = 60_000  # operations traced before a search settles for the best so far, or for the leanest


@dataclass(frozen=True)
class Outcome:
    layout: Layout
    stages: list[StageMemory]
    host_bytes: int
    fits: bool

    @property
    def fullest(self) -> StageMemory:
        return max(self.stages, key=lambda stage: stage.process_bytes)


class _Candidate(NamedTuple):
    """A layout in all but its recompute. They sort cheapest first."""

    least_seconds: float
    number: int  # settles ties
    recomputes: list[Layout]  # from the least that its floor allows to the most

    @property
    def leanest(self) -> Layout:
        return self.recomputes[-1]


class Search:
    """One model, precision, data and hardware. Traces are kept, so asking with other `auto`s is cheap."""

    def __init__(
        self,
        config: Config,
        blueprint: Blueprint,
        hardware: Hardware,
        workload: Workload,
        training: bool = True,
        memo: Memo | None = None,
    ) -> None:
        workload = workload.on(hardware.is_cpu)
        self.blueprint, self.hardware, self.workload = blueprint, hardware, workload
        self.dtype = resolve_dtype(config.model.dtype, hardware.card.traits)
        dtype = DTYPES[self.dtype]
        size = ModelSize.of(blueprint, dtype, training)
        self.costs = Costs(size, hardware, workload)
        layer_bytes = size.frozen_layer_bytes or size.layer * size.itemsize
        optim, memo = config.optim if training else None, {} if memo is None else memo
        self.footprints = Footprints(blueprint, hardware, dtype, optim, workload, layer_bytes, memo)

    def varied(self, config: Config, blueprint: Blueprint, workload: Workload) -> "Search":
        """For a changed job on the same hardware. Most of its operations have shapes that are known here."""
        training = self.footprints.optim is not None
        return Search(config, blueprint, self.hardware, workload, training, self.footprints.memo)

    def best(self, config: Config) -> Layout | None:
        """Offload is a last resort: its speed depends on the host, and so does its room."""
        for layouts in self._rounds(config):
            if found := self._cheapest(config, layouts):
                return found
        return None

    def leanest(self, config: Config) -> Layout:
        """What to show when nothing fits. Offload that was not asked for would hide where the memory goes."""
        layouts = next(self._rounds(config))
        return min((self._recomputes(config, layout)[-1] for layout in layouts), key=self._leanness)

    def outcome(self, config: Config, layout: Layout) -> Outcome:
        stages = [self.footprints.stage(layout, stage) for stage in range(layout.stages)]
        host = self.footprints.host_bytes(layout, stages)
        room = all(stage.process_bytes <= self.hardware.budget for stage in stages)
        return Outcome(layout, stages, host, room and self._host_fits(config, layout, host))

    def _ends_fit(self, layout: Layout) -> bool:
        """The first stage or the last is nearly always the fullest."""
        ends = (self.footprints.stage(layout, stage) for stage in _ends(layout))
        return all(end.process_bytes <= self.hardware.budget for end in ends)

    def _cheapest(self, config: Config, layouts: Sequence[Layout]) -> Layout | None:
        """Best first, until no candidate that is left can be cheaper, or the effort is spent."""
        queue = deque(sorted(self._candidates(config, layouts)))
        best: Layout | None = None
        best_seconds = math.inf
        failed: list[Layout] = []
        limit = self.footprints.operations + EFFORT
        while self.footprints.operations < limit:
            while queue and any(_needs_more(queue[0].leanest, other) for other in failed):
                queue.popleft()
            if not queue or queue[0].least_seconds >= best_seconds:
                return best
            candidate = queue.popleft()
            found = self._least_recompute(config, candidate.recomputes)
            if found is None:
                failed.append(candidate.leanest)
            elif (seconds := self._seconds(config, found)) < best_seconds:
                best, best_seconds = found, seconds
        if best is None and queue:
            last_resort = min(queue, key=lambda candidate: self._leanness(candidate.leanest))
            return self._least_recompute(config, last_resort.recomputes)
        return best

    def _candidates(self, config: Config, layouts: Sequence[Layout]) -> Iterator[_Candidate]:
        for number, layout in enumerate(layouts):
            options = self._recomputes(config, layout)
            least = bisect_left(options, True, key=lambda option: self._might_fit(config, option))
            if least < len(options):
                yield _Candidate(self.costs.seconds(options[least]), number, options[least:])

    def _seconds(self, config: Config, layout: Layout) -> float:
        tensors = self.outcome(config, layout).fullest.peak_bytes
        return self.costs.seconds(layout) * self.hardware.slowdown(tensors)

    def _least_recompute(self, config: Config, options: Sequence[Layout]) -> Layout | None:
        def fits(layout: Layout) -> bool:
            return self._ends_fit(layout) and self.outcome(config, layout).fits

        if options[0].recompute == "none" and fits(options[0]):
            return options[0]
        if not self._ends_fit(options[-1]):
            return None
        least = bisect_left(options, True, hi=len(options) - 1, key=self._ends_fit)
        if fits(options[least]):
            return options[least]
        if not fits(options[-1]):
            return None
        return options[bisect_left(options, True, least + 1, len(options) - 1, key=fits)]

    def _recomputes(self, config: Config, layout: Layout) -> list[Layout]:
        """From the least recompute to the most."""
        setting, group = config.train.recompute, config.train.recompute_group
        choices: list[str | int] = [setting]
        if setting == "auto":
            choices = ["none", *range(group, max(layout.stage_layers), group), "full"]
        return [replace(layout, recompute=choice, recompute_group=group) for choice in choices]

    def _rounds(self, config: Config) -> Iterator[list[Layout]]:
        """The layouts without offload, then those with it. Their recompute is still to be chosen."""
        layouts = allowed_layouts(config, self.blueprint, self.costs.size, self.hardware)
        rounds: list[Sequence[tuple[str, ...]]] = [[()]] if self.hardware.is_cpu else [[()], OFFLOADS]
        if config.parallel.offload != "auto":
            rounds = [[tuple(dict.fromkeys(config.parallel.offload))]]
        for offloads in rounds:
            yield [
                replace(layout, offload=offload, micro_tokens=tokens)
                for layout, offload in product(layouts, offloads)
                for tokens in self._micro_tokens(config, layout)
            ]

    def _micro_tokens(self, config: Config, layout: Layout) -> list[int]:
        if not self.blueprint.family.packs:
            return [1]
        if config.train.micro_tokens != "auto":
            return [config.train.micro_tokens]
        tokens = MOST_MICRO_TOKENS[self.hardware.card.traits.kind]
        choices: dict[object, int] = {}
        batches = self.workload.train
        while tokens >= FEWEST_MICRO_TOKENS:  # of sizes that pack alike, the largest is kept
            packs = (
                tuple(batches.dealt(layout.data, tokens)),
                batches.worst(layout.data, tokens, 1),
            )
            choices.setdefault(packs, tokens)
            tokens //= 2
        return list(choices.values())

    def _might_fit(self, config: Config, layout: Layout) -> bool:
        tensors = int(max(self.costs.floor(layout, stage).device for stage in _ends(layout)))
        process = tensors + sum(self.hardware.allowances(layout, tensors).values())
        return process <= self.hardware.budget and self._host_fits(config, layout, self._host_floor(layout))

    def _host_floor(self, layout: Layout) -> float:
        """Of the first node."""
        ranks = Counter(rank // (layout.data * layout.tensor) for rank in range(self.hardware.per_node))
        floors = [(self.costs.floor(layout, stage), count) for stage, count in ranks.items()]
        if self.hardware.is_cpu:
            return sum(floor.device * count for floor, count in floors)
        return sum((floor.host + WORKER_HOST_BYTES) * count for floor, count in floors)

    def _host_fits(self, config: Config, layout: Layout, needed: float) -> bool:
        if config.parallel.offload == "auto" and layout.offload:
            return needed <= self.hardware.assumed_host_budget
        return self.hardware.host_budget is None or needed <= self.hardware.host_budget

    def _leanness(self, layout: Layout) -> tuple[float, int, float]:
        """Floors within a few percent count as equal, so that nothing slow is chosen for a trifle."""
        costs = self.costs
        floor = max(costs.floor(layout, end).device + costs.gathered(layout, end) for end in _ends(layout))
        return round(floor / self.hardware.budget * 25), layout.micro_tokens, costs.seconds(layout)


def _ends(layout: Layout) -> list[int]:
    return sorted({0, layout.stages - 1})


def _needs_more(layout: Layout, failed: Layout) -> bool:
    return (
        replace(layout, micro_tokens=failed.micro_tokens) == failed
        and layout.micro_tokens >= failed.micro_tokens
    )
