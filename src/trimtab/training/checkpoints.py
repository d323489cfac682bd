"""A run's checkpoints: what they hold, which to resume from, and which to keep."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.checkpoint import durable, sharded
from trimtab.checkpoint.manifest import DamagedError, Manifest
from trimtab.config import Config
from trimtab.training.engine import Engine
from trimtab.training.precision import LossScale

_SCALE_KEYS = {"loss_scale": "value", "clean_steps": "clean_steps", "overflows": "overflows"}  # as stored


@dataclass
class Position:
    """The data's order, the rate and every dropout mask follow from the step's number and the seed."""

    scale: LossScale
    step: int = 0
    updates: int = 0  # fewer than `step` if some were skipped
    failures: int = 0  # steps that were not finite, fp16's ordinary overflows aside
    failures_in_a_row: int = 0

    @classmethod
    def of(cls, config: Config, checkpoint: "Checkpoint | None") -> "Position":
        half = config.model.dtype == "fp16"
        scale = LossScale(half, config.optim.loss_scale if half else 1.0, rules=config.optim)
        counts = dict(checkpoint.manifest.state) if checkpoint else {}
        for key in counts.keys() & _SCALE_KEYS:
            setattr(scale, _SCALE_KEYS[key], counts.pop(key))
        return cls(scale, **counts)

    def stored(self) -> dict[str, Any]:
        counts = {name: count for name, count in vars(self).items() if name != "scale"}
        return counts | {key: getattr(self.scale, name) for key, name in _SCALE_KEYS.items()}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    manifest: Manifest

    @property
    def step(self) -> int:
        return self.manifest.state["step"]

    def restore(self, engine: Engine, folder: Path) -> None:
        sharded.load(folder / self.name, self.manifest, engine.parts(only_owned=False))
        engine.resume_after(self.manifest.state["updates"])


def newest_checkpoint(folder: Path, findings: list[str]) -> Checkpoint | None:
    """The latest whole one. A damaged one is set aside, so that it never counts among those to keep."""
    for path in reversed(checkpoint_paths(folder)):
        try:
            return Checkpoint(path.name, Manifest.verified(path))
        except DamagedError as damage:
            aside = path.with_suffix(".damaged")
            if aside.exists():
                durable.remove(aside)
            findings.append(
                f"The checkpoint {path} is damaged: {damage}. It is now {path.rename(aside).name}."
            )
    return None


def save_checkpoint(engine: Engine, folder: Path, position: Position, keep: int) -> None:
    """Every rank must call it."""
    parts = engine.parts(only_owned=True)
    sharded.save(folder / f"step-{position.step:08d}", parts, position.stored(), engine.mesh.host)
    if engine.mesh.rank == 0:
        for old in checkpoint_paths(folder)[:-keep]:
            durable.remove(old)


def checkpoint_paths(folder: Path) -> list[Path]:
    return sorted(folder.glob("step-" + "[0-9]" * 8))
