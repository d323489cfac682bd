"""A run as the page and the card see it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from trimtab.report.notes import Notes

Record = dict[str, Any]
Points = list[tuple[int, float | None]]  # by step; None where a figure was not finite
State = Literal["finished", "running", "stopped", "failed", "interrupted"]
LARGEST = 1e100  # so that sums of figures are finite too


@dataclass(frozen=True)
class Run:
    path: Path
    state: State
    steps: int  # that it is to take
    settings: dict[str, Any]  # by dotted key
    records: list[Record]
    notes: Notes | None

    @cached_property
    def taken(self) -> list[Record]:
        return [record for record in self.records if "loss" in record]

    @property
    def step(self) -> int:
        return self.taken[-1]["step"] if self.taken else 0

    @cached_property
    def losses(self) -> Points:
        return self.series("loss")

    @cached_property
    def evaluations(self) -> dict[str, Points]:
        sets: dict[str, Points] = {}
        for record in self.records:
            if "eval_loss" in record:
                point = record["step"], _figure(record["eval_loss"])
                sets.setdefault(str(record.get("eval_set", "eval")), []).append(point)
        return sets

    @cached_property
    def skipped(self) -> list[Record]:
        return [record for record in self.taken if record.get("skipped")]

    @property
    def speeds(self) -> Points:
        steps = (
            (each["step"], _figure(each.get("tokens")), _figure(each.get("seconds"))) for each in self.taken
        )
        return [(step, _figure(tokens / seconds)) for step, tokens, seconds in steps if tokens and seconds]

    @cached_property
    def seconds(self) -> float:
        return self._over_steps(sum, "seconds")

    @cached_property
    def tokens(self) -> int:
        return int(self._over_steps(sum, "tokens"))

    @cached_property
    def peak_bytes(self) -> int:
        return max(int(self._over_steps(max, "peak_bytes")), self.notes.peak_bytes if self.notes else 0)

    @cached_property
    def loss_span(self) -> tuple[float, float] | None:
        """The first step's loss and the last's, of those that were finite."""
        finite = [loss for _, loss in self.losses if loss is not None]
        return (finite[0], finite[-1]) if finite else None

    def series(self, key: str) -> Points:
        """A step with nothing to learn records zeros, which are no measurement."""
        learned = (record for record in self.taken if record.get("supervised_tokens") != 0)
        return [(record["step"], _figure(record[key])) for record in learned if key in record]

    def _over_steps(self, combine: Callable[[Iterable[float]], float], key: str) -> float:
        return combine([0, *(_figure(record.get(key)) or 0 for record in self.taken)])


def _figure(value: Any) -> float | None:
    return value if type(value) in (int, float) and abs(value) < LARGEST else None
