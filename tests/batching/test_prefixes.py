"""Shared prefixes are computed once, and give the loss and gradients of separate rows."""

import random
import re
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import assert_same, job, needs, outcome, reference, write_adapter
from tiny import VOCAB, write_model, write_rows

import trimtab
from trimtab.batch import Packing, finishing_order, rows_of
from trimtab.batching.packing import packs
from trimtab.batching.partition import in_order, partition
from trimtab.batching.prefix_tree import PrefixTree
from trimtab.data.examples import Example, Examples
from trimtab.kernels.reference.attention import span_attention
from trimtab.parallel.pipeline import Pipeline
from trimtab.planner.pack_sizes import PackSize
from trimtab.planner.workload import KEY_COST, Batches

SHARING = Packing("prefixes")


def tree_rows():
    """Three steps of four: a fork below a fork; duplicates and a row inside another; two trees, and a tail."""
    rng = random.Random(0)
    a, b, c, d, e, f, g = ([rng.randrange(VOCAB) for _ in range(size)] for size in (14, 9, 7, 8, 6, 11, 5))
    chats = [(a + b + c, 20), (a + b + d, 10), (a + e, 14), (a + f, 17)]
    chats += [(a + b, 3), (a + b, 12), (a + b + g, 25), (a + d, 5)]
    chats += [(f + c, 8), (f + e, 11), (b + a, 2), (b + d, 9)]
    rows = [{"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]} for ids, prompt in chats]
    rows[10]["labels"][-4:] = [-100] * 4
    return rows


ROWS = tree_rows()


def needed(row):
    return tuple(row["input_ids"][: max(i for i, label in enumerate(row["labels"]) if label != -100)])


def distinct(rows):
    return len({ids[: end + 1] for ids in map(needed, rows) for end in range(len(ids))})


def train(model, tmp_path, adapter=None, **changes):
    data = write_rows(tmp_path / "rows.jsonl", ROWS)
    changes |= {"lora__init_from": adapter} if adapter else {"train__method": "full"}
    result = trimtab.train(job(model, data, tmp_path / "run", data__eval=data, **changes))
    assert_same(outcome(result.dir), reference(model, ROWS, adapter))
    return result


@pytest.mark.parametrize(
    ("family", "micro_tokens", "recompute"),
    [
        ("llama", 1000, "none"),
        ("llama", 16, "none"),
        ("llama", 30, "full"),
        ("qwen2", 16, "selective"),
        ("qwen3", 16, 1),
        ("mistral", 1000, "full"),
        *((family, 24, "none") for family in ("gemma2", "gemma3_text", "phi3", "glm4", "granite", "olmo2")),
        *((family, 24, "full") for family in ("gpt2", "cohere", "mixtral", "qwen3_moe")),
    ],
)
@pytest.mark.usefixtures("untraced")
@pytest.mark.thinned(2)
def test_a_tree_trains_as_its_rows_do_and_costs_its_distinct_tokens(
    family, micro_tokens, recompute, tmp_path
):
    model = write_model(tmp_path / "model", family)
    result = train(model, tmp_path, train__micro_tokens=micro_tokens, train__recompute=recompute)
    computed = [line["computed_tokens"] for line in result.metrics if "loss" in line]
    assert computed == [distinct(ROWS[start : start + 4]) for start in (0, 4, 8)]


@pytest.mark.parametrize(
    ("degrees", "recompute", "lora"),
    [
        ((2, 2, 1, 0), "none", True),
        ((3, 1, 3, 0), "full", True),
        ((2, 1, 1, 3), "full", False),
        ((8, 2, 2, 2), 1, True),
    ],
    ids=str,
)
@pytest.mark.thinned(2)
def test_trunks_under_every_layout(degrees, recompute, lora, tmp_path):
    needs(degrees[0])
    model = write_model(tmp_path / "model", "qwen2", num_hidden_layers=3)
    adapter = lora and write_adapter(tmp_path / "start", model, target_modules="all-linear")
    layout = dict(
        zip(
            ("parallel__devices", "parallel__tensor", "parallel__pipeline", "parallel__zero"),
            degrees,
            strict=True,
        )
    )
    result = train(model, tmp_path, adapter, train__micro_tokens=16, train__recompute=recompute, **layout)
    assert result.metrics[0]["shared_tokens"] >= 14


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.usefixtures("untraced")
def test_trunks_without_the_cpu_kernels(family, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_CPU_KERNELS", "0")
    result = train(write_model(tmp_path / "model", family), tmp_path, train__micro_tokens=16)
    assert result.metrics[0]["shared_tokens"] >= 14


def test_layers_whose_keys_need_no_gradient(tmp_path):
    model = write_model(tmp_path / "model")
    adapter = write_adapter(tmp_path / "start", model, target_modules=["v_proj"], layers_to_transform=[1])
    train(model, tmp_path, adapter, train__micro_tokens=16)


@pytest.mark.parametrize("why", ["asked", "longrope", "unproven"])
@pytest.mark.usefixtures("untraced")
def test_where_nothing_is_shared(why, tmp_path, capsys):
    factors = {"short_factor": [1.0, 1.5], "long_factor": [3.0, 5.0], "partial_rotary_factor": 0.5}
    long_rope = {
        "original_max_position_embeddings": 22,
        "rope_parameters": {"rope_type": "longrope", "rope_theta": 1e4, **factors},
    }
    family, fields = {"asked": ("llama", {}), "longrope": ("phi3", long_rope), "unproven": ("opt", {})}[why]
    result = train(
        write_model(tmp_path / "model", family, **fields), tmp_path, train__share_prefixes=why != "asked"
    )
    assert not any(line.get("shared_tokens") for line in result.metrics)
    assert bool(re.search("note: .*refixes", capsys.readouterr().err)) == (why != "asked")


sequences = st.lists(st.tuples(st.integers(0, 1), st.booleans()), min_size=2, max_size=14)


@settings(max_examples=200)
@given(st.lists(sequences, min_size=1, max_size=14), st.integers(1, 3), st.integers(1, 40), st.integers(1, 3))
def test_any_forest_shows_each_target_exactly_its_own_context(rows, ranks, micro_tokens, multiple):
    ids = [[token for token, _ in row] for row in rows]
    labels = [[(token + len(row)) % 2 if learned else -100 for token, learned in row] for row in rows]
    examples = Examples.of(Example(np.array(a), np.array(b)) for a, b in zip(ids, labels, strict=True))
    partitioned = partition(PrefixTree.of(examples, range(len(rows)), SHARING), ranks, micro_tokens, SHARING)

    seen = Counter()
    for forest in partitioned:
        held = {}
        for pack, placed in zip(packs(examples, forest, 1.0, multiple), in_order(forest), strict=True):
            if (size := PackSize.of(*placed)).tokens and multiple == 1:
                assert (size.longest, size.borrowed) == (
                    max(pack.spans.lengths),
                    sum(pack.spans.key_lengths) - len(pack),
                )
                assert not pack.last_layer or size.queries >= len(pack.last_layer.queries)
            if last := pack.last_layer:
                for kept in (last.queries.tolist(), last.outputs.tolist()):
                    assert len(kept) % multiple == 0 and kept == sorted({*kept, *pack.rows.tolist()})
            keys = [
                token for trunk in pack.spans.ancestors for token in held.get(trunk, [])
            ] + pack.tokens.tolist()
            if pack.spans.trunk:
                held[pack.spans.trunk] = pack.tokens.tolist()[: pack.spans.trunk.tokens]
            contexts = [
                tuple(keys[key] for key in rows_of(runs)[: total - length + row + 1])
                for length, total, runs in zip(
                    pack.spans.lengths, pack.spans.key_lengths, pack.spans.keys, strict=True
                )
                for row in range(length)
            ]
            assert [len(context) - 1 for context in contexts] == pack.positions.tolist() and len(
                pack
            ) % multiple == 0
            for row, target, weight in zip(
                pack.rows.tolist(), pack.targets.tolist(), pack.weights.tolist(), strict=True
            ):
                seen[contexts[row], target] += weight
    pairs = zip(ids, labels, strict=True)
    assert seen == Counter(
        (tuple(a[:at]), b[at]) for a, b in pairs for at in range(1, len(a)) if b[at] != -100
    )
    assert (
        len({tuple(finishing_order([depth for _, depth in in_order(forest)])) for forest in partitioned}) == 1
    )
    assert all(
        batch.tokens <= max(micro_tokens, 14) for forest in partitioned for batch, _ in in_order(forest)
    )


@given(st.lists(st.integers(2, 60), min_size=1, max_size=30), st.integers(1, 5), st.integers(1, 100))
def test_ranks_get_equal_work_in_micro_batches_that_fit(lengths, ranks, micro_tokens):
    examples = Examples.of(Example(*[np.full(length, index)] * 2) for index, length in enumerate(lengths))
    partitioned = partition(
        PrefixTree.of(examples, range(len(lengths)), SHARING), ranks, micro_tokens, SHARING
    )
    assert all(
        len(batch.tree) < 2 or batch.tokens <= micro_tokens for forest in partitioned for batch in forest
    )
    loads = [sum(batch.tokens for batch in forest) for forest in partitioned]
    assert len(loads) == ranks and max(loads) - min(loads) <= max(lengths)


def examples_of(rows):
    """From pairs of ids and how many of the last are learned."""
    return Examples.of(
        Example(np.array(ids), np.array([-100] * (len(ids) - count) + ids[-count:])) for ids, count in rows
    )


def packs_of(rows, micro_tokens, packing=SHARING):
    examples = examples_of(rows)
    (forest,) = partition(PrefixTree.of(examples, range(len(rows)), packing), 1, micro_tokens, packing)
    return list(packs(examples, forest, 1.0))


def test_a_chat_that_is_given_once_for_each_turn_needs_no_copies_of_its_keys():
    turns = [(list(range(end)), 5) for end in range(10, 201, 10)]
    (pack,) = packs_of(turns, 256, Packing("prefixes", KEY_COST))
    assert pack.spans.key_lengths == (199,)


@pytest.mark.parametrize("option", [{"window": 50}, {"softcap": 30.0}, {"dropout": 0.1}], ids=str)
def test_a_cpu_keeps_no_copy_of_a_prefix_for_each_branch(option):
    (pack,) = packs_of([([0] * 100 + [branch] * 4, 3) for branch in range(1, 21)], 1000)
    inputs, kept = [torch.randn(len(pack), 2, 8, requires_grad=True) for _ in range(3)], {}

    def keep(tensor):
        if tensor.is_floating_point():
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        span_attention(*inputs, pack.spans, 0.3, **option)
    assert sum(kept.values()) <= 4 * inputs[0].nbytes


@pytest.mark.parametrize("stages", [2, 4])
@pytest.mark.parametrize("depths", [[0], [0] * 6, [0, 1, 1], [0, 1, 2, 2, 1, 0, 0, 1, 1, 1]], ids=str)
@pytest.mark.parametrize("first_trained", [0, 1])
def test_both_ends_of_a_link_make_the_same_exchanges(stages, depths, first_trained):
    """NCCL and HCCL buffer nothing, so an exchange ends only when the neighbour makes its mirror image."""
    made = [[] for _ in range(stages)]

    class Recording(Pipeline):
        def _exchange(self, offset, send, expect):
            peer = self.mesh.stage + offset
            if not 0 <= peer < stages or (send is None and expect is None):
                return None
            made[self.mesh.stage].append((peer, send is not None, expect is not None))
            return None if expect is None else torch.zeros(())

    def forward(index, received):
        return torch.ones((), requires_grad=True) + (0 if received is None else received)

    for stage in range(stages):
        mesh = SimpleNamespace(stage=stage, layout=SimpleNamespace(stages=stages))
        blanks = [SimpleNamespace(depth=depth, release=lambda: None) for depth in depths]
        Recording(mesh, 1, torch.float32, "cpu", first_trained).train(blanks, forward, lambda last: None)

    def meets(stage):
        if not (made[stage] and made[stage + 1]):
            return False
        peer, sends, receives = made[stage][0]
        return peer == stage + 1 and made[peer][0] == (stage, receives, sends)

    while any(made):
        ready = next(filter(meets, range(stages - 1)), None)
        assert ready is not None, made
        del made[ready][0], made[ready + 1][0]


@pytest.mark.parametrize("in_flight", [1, 3])
def test_the_plan_covers_batches_that_it_did_not_deal(in_flight):
    alike = [([0] * 60 + [row], 1) for row in range(4)]
    unlike = [([row] * 50, 49) for row in range(1, 5)]
    examples = examples_of(alike + unlike)
    seen, unseen = (Batches.of(examples, [np.arange(at, at + 4)], SHARING, at > 0) for at in (0, 4))
    planned, real = (each.worst(1, 64, in_flight)[0] for each in (seen, unseen))
    assert len(planned) >= len(real)
    for field in ("tokens", "supervised", "queries"):
        assert min(getattr(size, field) for size in planned) >= max(getattr(size, field) for size in real)


def test_the_plan_covers_the_branches_with_the_most_keys_and_the_most_targets():
    few = [([0] * 50 + [row] * 50, 1) for row in range(1, 4)]
    many = [([0] * 49 + [row] * 3, 2) for row in range(1, 31)]
    batches = Batches.of(
        examples_of(few + many), [np.arange(3), np.arange(3, 33)], Packing("prefixes", KEY_COST)
    )
    planned, real = (
        [size for step in steps for size in step if size.held]
        for steps in (batches.worst(1, 128, 1), batches.partitioned(1, 128))
    )
    assert max(size.borrowed for size in planned) == max(size.borrowed for size in real)
    assert max(planned).supervised == max(size.supervised for size in real)
