"""The rates of imported flags, against megatron-core's scheduler."""

from itertools import product

import pytest
import torch
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from trimtab.config.schedules import learning_rate
from trimtab.importers.jobs import Flags, read_job

BATCH = 4
WARMUPS = {"fraction": (0.0, 0.01, 0.33), "iters": (1, 6)}


@pytest.mark.parametrize("style", ["linear", "cosine", "constant", "inverse-square-root"])
@pytest.mark.parametrize("unit", WARMUPS)
def test_rates(style, unit):
    for warmup, steps, decay, start in product(WARMUPS[unit], (20, 500), (None, 15), (0.0, 1e-6)):
        # Megatron counts in examples, as its training script has it.
        decay_examples = (decay or steps) * BATCH
        warmup_examples = warmup * (decay_examples if unit == "fraction" else BATCH)
        words = f"--lr 5e-5 --min-lr 1.25e-6 --lr-decay-style {style} --lr-warmup-{unit} {warmup}"
        words += f" --lr-warmup-init {start} --global-batch-size {BATCH} --train-iters {steps}"
        words += f" --lr-decay-iters {decay}" * bool(decay)
        if style == "inverse-square-root" and warmup_examples < 1:
            continue  # refused: the rate would then depend on the batch size
        optim = read_job(Flags(words.split()), {"model.path": "none"}, optional=["data.path"])[0].optim

        optimizer = torch.optim.AdamW([torch.zeros(1)])
        scheduler = OptimizerParamScheduler(
            optimizer, start, 5e-5, 1.25e-6, warmup_examples, decay_examples, style, 0, 0, 1, "constant"
        )
        for done in range(steps):
            theirs = optimizer.param_groups[0]["lr"]
            assert learning_rate(optim, done, steps) == pytest.approx(theirs, rel=1e-12, abs=0), words
            scheduler.step(BATCH)
