"""A layout's memory, from traces of stages with most of their alike layers left out.

At any one point of a step, memory is a linear function of how many alike layers there are. So traces with 3
and 4 of them give each point's bytes for any number, and the fullest point is chosen only after that: it may
be another point in the deep model than in the shallow ones.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np
import torch

from trimtab.config import OptimConfig
from trimtab.models.blueprint import Blueprint
from trimtab.parallel.layout import Layout, StageCut
from trimtab.planner.hardware import WORKER_HOST_BYTES, Hardware
from trimtab.planner.images import image_allowance
from trimtab.planner.ledger import KINDS
from trimtab.planner.pack_sizes import Step
from trimtab.planner.replay import Memo
from trimtab.planner.trace import Trace, trace
from trimtab.planner.workload import Workload
from trimtab.results import StageMemory

SHORT = 3  # a first, a middle and a last layer


@dataclass(frozen=True)
class Run:
    """Consecutive units that are alike."""

    units: Sequence[Sequence[int]]
    recomputed: bool


@dataclass(frozen=True)
class Footprints:
    blueprint: Blueprint
    hardware: Hardware
    dtype: torch.dtype
    optim: OptimConfig | None
    workload: Workload
    layer_bytes: float
    memo: Memo = field(compare=False)
    shorten: bool = True
    _traces: dict[Hashable, Trace] = field(default_factory=dict, init=False, compare=False)

    @property
    def operations(self) -> int:
        """Traced so far: a measure of effort that is the same on every machine."""
        return sum(traced.operations for traced in self._traces.values())

    def stage(self, layout: Layout, stage: int) -> StageMemory:
        cut = layout.cut(stage)
        runs = self._runs(cut)
        long = [i for i, run in enumerate(runs) if self._is_long(run)]
        base = [SHORT if index in long else len(run.units) for index, run in enumerate(runs)]
        start, failure = self._points(layout, stage, runs, base)
        points = dict(start)
        for index in long:
            more, _ = self._points(
                layout, stage, runs, [count + (i == index) for i, count in enumerate(base)]
            )
            left_out = len(runs[index].units) - SHORT
            growth = {point: more[point] - start[point] for point in start.keys() & more.keys()}
            points = {
                point: points[point] + growth[point] * left_out for point in points.keys() & growth.keys()
            }

        points = {point: points[point] for point in start if point in points}  # in the step's order
        fullest = max(points.values(), key=lambda held: held[:-1].sum())[:-1]
        phases: dict[str, int] = {}
        for (phase, *_), held in points.items():
            phases[phase] = max(phases.get(phase, 0), int(held[:-1].sum()))
        images = image_allowance(self.blueprint, self.workload, layout, stage, self.dtype, bool(self.optim))
        return StageMemory(
            layers=len(cut.layers),
            breakdown=dict(zip(KINDS, _without_negatives(fullest), strict=True)),
            allowances=self.hardware.allowances(layout, int(fullest.sum())) | self._prefetch(layout) | images,
            phases=phases,
            offloaded_bytes=int(max(held[-1] for held in points.values())),
            untraced=failure,
        )

    def host_bytes(self, layout: Layout, stages: Sequence[StageMemory]) -> int:
        """Of the fullest node."""
        hardware = self.hardware
        if hardware.is_cpu:  # forked workers share the interpreter and libraries with their launcher
            shared = hardware.card.context_bytes
            each = [stage.process_bytes - shared for stage in stages]
        else:
            shared, each = 0, [stage.offloaded_bytes + WORKER_HOST_BYTES for stage in stages]
        ranks = np.repeat(each, layout.data * layout.tensor)
        nodes = np.add.reduceat(ranks, range(0, len(ranks), hardware.per_node))
        return shared + int(nodes.max())

    def _prefetch(self, layout: Layout) -> dict[str, int]:
        """An accelerator gathers the next unit during backward. A CPU does not, so no trace shows it."""
        if self.hardware.is_cpu or not layout.fetches_weights:
            return {}
        return {"prefetch": int(self.layer_bytes * layout.recompute_group / layout.tensor)}

    def _is_long(self, run: Run) -> bool:
        """Only the backbones of packed families are known to run any subset of their layers."""
        return self.shorten and self.blueprint.family.packs and len(run.units) > SHORT

    @cached_property
    def _layer_kinds(self) -> list[int]:
        """A number for each layer, the same for layers that take the same memory."""
        blueprint = self.blueprint
        adapted = {f"{name}.weight" for name in (blueprint.selection.adapted if blueprint.selection else ())}
        # Windowed and full attention keep different tensors, but only where no vendor kernel runs both.
        window = getattr(blueprint.config, "sliding_window", None) or np.inf
        windows_differ = self.hardware.is_cpu and window < self.workload.longest
        attention = getattr(blueprint.config, "layer_types", None) if windows_differ else None
        seen: dict[Hashable, int] = {}
        kinds = []
        for index, layer in enumerate(blueprint.skeleton.get_submodule(blueprint.layers_name)):
            named = layer.named_parameters(f"{blueprint.layers_name}.{index}")
            weights = tuple(
                (each.shape, name in adapted, blueprint.trains_whole(name)) for name, each in named
            )
            kinds.append(seen.setdefault((weights, attention and attention[index]), len(seen)))
        return kinds

    def _runs(self, cut: StageCut) -> list[Run]:
        alike = groupby(cut.groups(), lambda group: (group[1], [self._layer_kinds[i] for i in group[0]]))
        return [Run([unit for unit, _ in groups], recomputed) for (recomputed, _), groups in alike]

    def _points(
        self, layout: Layout, stage: int, runs: Sequence[Run], counts: Sequence[int]
    ) -> tuple[dict[Any, np.ndarray], str | None]:
        """Bytes by point of the step. A unit is named by its distance from either end of its run."""
        kept = [(run.recomputed, unit) for run, n in zip(runs, counts, strict=True) for unit in run.units[:n]]
        cut = replace(
            layout.cut(stage),
            layers=tuple(layer for _, unit in kept for layer in unit),
            recomputed=sum(len(unit) for recomputed, unit in kept if recomputed),
        )
        traced = self._trace(layout, stage, cut)
        names: dict[int | None, list[Any]] = {None: [None]}
        for index, (run, count) in enumerate(zip(runs, counts, strict=True)):
            for place in range(count):
                ends = [(index, at) for at in (place, place - count) if -2 <= at < 2]
                names[len(names) - 1] = ends if self._is_long(run) else [(index, place)]
        points = {
            (phase, number, name): held
            for (phase, number, unit), held in traced.peaks.items()
            for name in names[unit]
        }
        return points, traced.failure

    def _trace(self, layout: Layout, stage: int, cut: StageCut) -> Trace:
        workload, deal = self.workload, (layout.data, layout.micro_tokens)
        packs = workload.train.worst(*deal, layout.stages - stage)
        evaluated = [
            each.worst(*deal, 1) for each in workload.evals or ([] if self.optim else [workload.train])
        ]
        eval_packs: list[Step] = [(max(max(steps[0]) for steps in evaluated),)] if evaluated else []
        eval_packs += [step for steps in evaluated for step in steps[1:]]
        layers = tuple(self._layer_kinds[index] for index in cut.layers), cut.recomputed
        key = (
            replace(layout, recompute=cut.selective, micro_tokens=1),
            stage,
            layers,
            packs,
            tuple(eval_packs),
        )
        if key not in self._traces:
            self._traces[key] = trace(
                self.blueprint,
                self.hardware,
                self.dtype,
                self.optim,
                layout,
                stage,
                cut,
                packs,
                eval_packs,
                self.memo,
            )
        return self._traces[key]


def _without_negatives(held: np.ndarray) -> list[int]:
    """Temporaries may shrink as layers are added; the total stands, so the largest kind takes the difference."""
    parts = np.maximum(held, 0)
    parts[parts.argmax()] -= parts.sum() - held.sum()
    return [int(part) for part in parts]
