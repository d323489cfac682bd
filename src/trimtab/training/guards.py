"""Checks on a run that would otherwise end without an error, and without having learned."""

import math

import numpy as np

from trimtab.errors import TrimtabError
from trimtab.training.checkpoints import Position
from trimtab.training.engine import Engine
from trimtab.training.passes import Passes

MOST_IN_A_ROW = 3
MOST_FAILURES, MOST_SHARE = 10, 0.1  # a run stops when it is over both
MOST_TRIED_ALONE = 256
MOST_NAMED = 8


def not_finite(passes: Passes, chosen: np.ndarray, loss: float) -> str:
    """Name the rows of a step that failed, narrowed to those that fail alone where some do and others do not."""
    alone = []
    if not math.isfinite(loss) and len(chosen) <= MOST_TRIED_ALONE:
        alone = [index for index in chosen if not math.isfinite(passes.summed_loss(np.array([index])))]
    narrowed = 0 < len(alone) < len(chosen)
    rows = [passes.examples.origin(int(index)) for index in (alone if narrowed else chosen)]
    return (
        f"its {'gradient' if math.isfinite(loss) else 'loss'} is not finite. "
        f"{'The rows that fail by themselves' if narrowed else 'Its rows'}: {_some(rows, '; ')}."
    )


def stop_if_persistent(position: Position, last: bool) -> None:
    fix = f"{position.scale.remedy}, and check those rows and the model's weights."
    if position.failures_in_a_row >= MOST_IN_A_ROW:
        raise TrimtabError(
            f"{MOST_IN_A_ROW} steps in a row were not finite, and none of them was applied. {fix}"
        )
    if position.failures > max(MOST_FAILURES, MOST_SHARE * position.step):
        raise TrimtabError(
            f"{position.failures} of {position.step} steps were not finite, and not applied. {fix}"
        )
    if last and not position.updates:
        if position.failures:
            raise TrimtabError(f"No step was finite, so nothing was learned. {fix}")
        raise TrimtabError(
            "Every step overflowed in fp16, so nothing was learned. "
            "Lower optim.loss_scale, or use model.dtype=bf16 or fp32."
            if position.scale.half
            else "No step had a supervised token, so nothing was learned. Raise train.steps, or check the data."
        )


def without_gradient(engine: Engine) -> list[str]:
    """After the first update, when a first moment is zero exactly where the gradient was.

    A is left out: a new adapter's B is zero, and so A's first gradient is.
    """
    assert engine.optimizer is not None
    moved = {
        slot.name.removesuffix(".lora_B"): bool(moments.first.any())
        for slot, moments in engine.optimizer.state.items()
        if slot.name.endswith(".lora_B")
    }
    everywhere = engine.mesh.host.objects(moved)
    moving = {name for own in everywhere for name, did in own.items() if did}
    idle = [*dict.fromkeys(name for own in everywhere for name in own if name not in moving)]
    if not idle:
        return []
    return [
        f"No gradient reached the adapters on {_some(idle, ', ')} in the first step. Unless later rows differ, "
        "they will learn nothing: check those layers' weights, or leave them out with lora.targets or lora.layers."
    ]


def _some(names: list[str], separator: str) -> str:
    more = len(names) - MOST_NAMED
    return separator.join(names[:MOST_NAMED]) + f" and {more:,} more" * (more > 0)
