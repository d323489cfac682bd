"""Resolving every `auto`: the cheapest layout, by the cost model, whose trace fits."""

import heapq
import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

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
        for frames in self._rounds(config):
            if found := self._cheapest(config, frames):
                return found
        return None

    def leanest(self, config: Config) -> Layout:
        """What to show when nothing fits. Offload that was not asked for would hide where the memory goes."""
        frames = next(self._rounds(config))
        return min((self._recomputes(config, frame)[-1] for frame in frames), key=self._leanness)

    def outcome(self, config: Config, layout: Layout) -> Outcome:
        stages = [self.footprints.stage(layout, stage) for stage in range(layout.stages)]
        host = self.footprints.host_bytes(layout, stages)
        room = all(stage.process_bytes <= self.hardware.budget for stage in stages)
        return Outcome(layout, stages, host, room and self._host_fits(config, layout, host))

    def _ends_fit(self, layout: Layout) -> bool:
        """The first stage or the last is nearly always the fullest."""
        ends = dict.fromkeys((0, layout.stages - 1))
        return all(
            self.footprints.stage(layout, stage).process_bytes <= self.hardware.budget for stage in ends
        )

    def _cheapest(self, config: Config, frames: Sequence[Layout]) -> Layout | None:
        """Best first: a frame is queued at the cost of the least recompute that its floor allows."""
        queue = []
        for number, frame in enumerate(frames):
            options = self._recomputes(config, frame)
            least = bisect_left(options, True, key=lambda layout: self._might_fit(config, layout))
            if least < len(options):
                queue.append((self.costs.seconds(options[least]), number, options[least:]))
        heapq.heapify(queue)
        best: Layout | None = None
        best_seconds = math.inf
        failed: list[Layout] = []
        limit = self.footprints.operations + EFFORT
        while self.footprints.operations < limit:
            while queue and any(_needs_more(queue[0][2][-1], other) for other in failed):
                heapq.heappop(queue)
            if not queue or queue[0][0] >= best_seconds:
                return best
            options = heapq.heappop(queue)[2]
            found = self._least_recompute(config, options)
            if found is None:
                failed.append(options[-1])
            elif (seconds := self._seconds(config, found)) < best_seconds:
                best, best_seconds = found, seconds
        if best is None and queue:
            return self._least_recompute(
                config, min(queue, key=lambda entry: self._leanness(entry[2][-1]))[2]
            )
        return best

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

    def _recomputes(self, config: Config, frame: Layout) -> list[Layout]:
        """From the least recompute to the most."""
        setting, group = config.train.recompute, config.train.recompute_group
        choices: list[str | int] = [setting]
        if setting == "auto":
            choices = ["none", *range(group, max(frame.stage_layers), group), "full"]
        return [replace(frame, recompute=choice, recompute_group=group) for choice in choices]

    def _rounds(self, config: Config) -> Iterator[list[Layout]]:
        layouts = allowed_layouts(config, self.blueprint, self.costs.size, self.hardware)
        rounds: Sequence[Sequence[tuple[str, ...]]] = [[()], OFFLOADS]
        if config.parallel.offload != "auto":
            rounds = [[tuple(dict.fromkeys(config.parallel.offload))]]
        for offloads in rounds[: 1 if self.hardware.is_cpu else None]:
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
        tensors = int(self._floor(layout))
        process = tensors + sum(self.hardware.allowances(layout, tensors).values())
        return process <= self.hardware.budget and self._host_fits(config, layout, self._host_floor(layout))

    def _floor(self, layout: Layout) -> float:
        return max(self.costs.floor(layout, stage)[0] for stage in {0, layout.stages - 1})

    def _host_floor(self, layout: Layout) -> float:
        """Of the first node."""
        ranks = Counter(rank // (layout.data * layout.tensor) for rank in range(self.hardware.per_node))
        place = 0 if self.hardware.is_cpu else 1
        own = 0 if self.hardware.is_cpu else WORKER_HOST_BYTES
        return sum((self.costs.floor(layout, stage)[place] + own) * count for stage, count in ranks.items())

    def _host_fits(self, config: Config, layout: Layout, needed: float) -> bool:
        if config.parallel.offload == "auto" and layout.offload:
            return needed <= self.hardware.assumed_host_budget
        return self.hardware.host_budget is None or needed <= self.hardware.host_budget

    def _leanness(self, layout: Layout) -> tuple[float, int, float]:
        """Floors within a few percent count as equal, so that nothing slow is chosen for a trifle."""
        floor = self._floor(layout) + self.costs.gathered(layout)
        return round(floor / self.hardware.budget * 25), layout.micro_tokens, self.costs.seconds(layout)


def _needs_more(layout: Layout, failed: Layout) -> bool:
    return (
        replace(layout, micro_tokens=failed.micro_tokens) == failed
        and layout.micro_tokens >= failed.micro_tokens
    )
