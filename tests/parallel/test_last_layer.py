"""A tensor group computes the last layer only for the rows that the loss reads, wherever they lie."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from oracle import assert_same, job, needs, reference, run
from tests.parallel.test_parallel import layout
from tiny import write_model, write_rows

import trimtab
from trimtab.batch import Packing
from trimtab.batching import micro_batches
from trimtab.data import Example, Examples
from trimtab.models.layers import attention, feed_forward, parts
from trimtab.parallel.layout import Layout
from trimtab.planner import trace


def example(prompt, reply):
    return {"input_ids": [*prompt, *reply], "labels": [-100] * len(prompt) + [*reply]}


@pytest.fixture
def passes(tmp_path, monkeypatch):
    """For each rank and pack of a model with two layers: the rows of each attention and feed-forward in turn."""

    def counted(term, linear, group):
        with (tmp_path / f"rows-{os.getpid()}").open("a") as file:
            print(len(term), file=file)
        return parts.summed(term, linear, group)

    for module in (attention, feed_forward):
        monkeypatch.setattr(module, "summed", counted)
    return lambda: [
        torch.tensor([*map(int, path.read_text().split())]).view(-1, 4).tolist()
        for path in tmp_path.glob("rows-*")
    ]


@pytest.mark.parametrize(
    ("rows", "micro_tokens", "expected"),
    [
        pytest.param([example(range(1, 29), range(5))], 64, [[32, 32, 6, 6]], id="an odd number on one rank"),
        pytest.param(
            [example(range(1, 21), range(3)), example(range(30, 38), range(4))],
            64,
            [[34, 34, 8, 8]],  # the filler has a query
            id="on both ranks",
        ),
        pytest.param(
            [example([*range(1, 41), *range(first, first + 10)], range(3)) for first in (41, 51)],
            12,
            [[40, 40, 2, 2], [12, 12, 4, 4], [12, 12, 4, 4]],
            id="none in a shared prefix",
        ),
    ],
)
@pytest.mark.usefixtures("untraced")
def test_it_has_fewer_rows_and_the_same_result(rows, micro_tokens, expected, passes, tmp_path):
    needs(2)
    model = write_model(tmp_path / "model", num_hidden_layers=2, max_position_embeddings=64)
    settings = layout(2, tensor=2, train__method="full", train__micro_tokens=micro_tokens)
    actual = run(model, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run", **settings)
    assert passes() == [expected, expected]
    assert_same(actual, reference(model, rows))


@pytest.mark.parametrize("reply", [31, 401])
@pytest.mark.thinned(2)
def test_the_plan_counts_what_the_real_pack_takes(reply, tmp_path, monkeypatch):
    """Torch's profiler misses what gloo's threads free, so the real pack is traced too."""
    shape = {"hidden_size": 256, "intermediate_size": 1024, "max_position_embeddings": 512}
    model = write_model(tmp_path / "model", num_hidden_layers=2, **shape)
    row = example([3] * (501 - reply), [7] * reply)
    config = job(model, write_rows(tmp_path / "rows.jsonl", [row]), tmp_path / "run", **layout(2, tensor=2))
    examples = Examples.of([Example(np.array(row["input_ids"]), np.array(row["labels"]))])
    cut = Layout((2,), tensor=2, micro_tokens=512, packing=Packing("prefixes"))
    (real,), _ = micro_batches(examples, 1.0, cut, 0)

    def peak_with(pack):
        monkeypatch.setattr(trace, "blank_packs", lambda step, *_: [pack] * len(step))
        return trimtab.plan(config).peak_bytes

    planned = trimtab.plan(config).peak_bytes
    assert planned == pytest.approx(peak_with(real), rel=0.005)
    assert planned != pytest.approx(peak_with(replace(real, last_layer=None)), rel=0.005)
