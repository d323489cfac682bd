"""Attention over a pack, whole or cut by heads across a tensor group."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trimtab.batch import Spans
from trimtab.device.collectives import Group
from trimtab.lora.linear import Linear
from trimtab.lora.projection import project, project_gated
from trimtab.models.layers.base import Context, LayerType
from trimtab.models.layers.norm import RmsNorm
from trimtab.models.layers.parts import placed, shifted, summed, taken
from trimtab.region import Region, share

Tables = tuple[Tensor, Tensor]  # cos and sin, as (1, tokens, size)


@dataclass(frozen=True)
class Variant:
    """How a class of transformers' differs from Llama's attention, besides what its attributes say."""

    config_window: bool = False  # config.sliding_window applies to every layer
    softcap: bool = False
    norms: tuple[str, ...] = ("q_norm", "k_norm")  # if it has them
    norm_over_heads: bool = False  # they span all heads, not each head
    output: str = "o_proj"
    interleaved_rope: bool = False
    half_tables: bool = False  # cos and sin have each angle once
    paired_tables: bool = False  # they have each angle twice in a row
    gate_in_query: bool = False  # after each head's query, q_proj gives a gate for that head's output
    sharpens: bool = False  # queries grow with the logarithm of their position


def _classes(prefixes: str, **differences: Any) -> dict[str, Variant]:
    return {f"{prefix}Attention": Variant(**differences) for prefix in prefixes.split()}


VARIANTS = {
    **_classes("Llama Qwen2 Qwen3 Qwen3Moe Gemma3 Granite GraniteMoeHybrid SmolLM3 Glm4Moe Lfm3 NemotronH"),
    **_classes("Qwen2VL Qwen2_5_VL Qwen3VLText Qwen3VLMoeText"),
    **_classes("Mistral Mixtral Phi3", config_window=True),
    **_classes("Ministral3", config_window=True, sharpens=True),
    **_classes("Gemma2", softcap=True),
    **_classes("Glm4", interleaved_rope=True),
    **_classes("Glm4vText", interleaved_rope=True, paired_tables=True),
    **_classes("GptOss", half_tables=True),
    **_classes("Olmo2 Olmo3", norm_over_heads=True),
    **_classes("Qwen3Next Qwen3_5 Qwen3_5Moe", gate_in_query=True),
    **_classes("Lfm2 Lfm2Moe", norms=("q_layernorm", "k_layernorm"), output="out_proj"),
}
_FLEXIBLE = {"Gemma2Attention", "Gemma3Attention"}  # they cap scores, or let an image's tokens see both ways
FLEX = ("flex",)  # the kernel for that, which is slow to compile
# These keep transformers' module, which calls the stage's attention function.
_STOCK = ("GPT2Attention", "OPTAttention", "CohereAttention")


class AttentionBase(nn.Module):
    """The steps that all kinds of attention share, from where they have heads: (tokens, heads, size).

    In the model's last layer, queries have only the `asking` tokens.
    """

    def __init__(self, original: Any, context: Context, variant: Variant) -> None:
        super().__init__()
        for name, child in original.named_children():
            self.add_module(name, child)
        config = context.config
        self.context, self.variant = context, variant
        self.kernels, self.group = context.kernels, context.tensor
        self.scale, self.dropout = original.scaling, getattr(original, "attention_dropout", 0.0)
        self.window = getattr(config if variant.config_window else original, "sliding_window", None)
        self.softcap = config.attn_logit_softcapping if variant.softcap else None
        self.rotates = getattr(original, "use_rope", True)
        self.sinks = getattr(original, "sinks", None)
        if self.sinks is not None and self.group.size > 1:
            self.regions = {"sinks": Region((share(len(self.sinks), self.group.size, self.group.rank),))}

    @property
    def output(self) -> Linear:
        return getattr(self, self.variant.output)

    @property
    def spans(self) -> Spans:
        return (self.context.last or self.context.pack).spans

    def children_named(self, *names: str) -> list[Any]:
        return [self._modules[name] for name in names if name in self._modules]

    def asking(self, rows: Tensor) -> Tensor:
        """Of the whole tensor group's rows, those whose queries matter."""
        last = self.context.last
        return rows.index_select(0, last.queries) if last else rows

    def asking_share(self, rows: Tensor) -> Tensor:
        """This rank's share of those, from its share of the tokens."""
        last = self.context.last
        return taken(rows, last.queries, self.group) if last else rows

    def rotated(self, x: Tensor, tables: Tables | None, is_query: bool = False) -> Tensor:
        """Turns as many of each head's first elements as the tables cover."""
        if tables is None or not self.rotates:
            return x
        cos, sin = (table[0].to(x.dtype) for table in tables)  # OLMo 2's are fp32
        if is_query:
            cos, sin = self.asking(cos), self.asking(sin)
        if self.variant.paired_tables:
            cos, sin = cos[:, ::2], sin[:, ::2]
        if self.variant.half_tables or self.variant.paired_tables:
            cos, sin = cos.repeat(1, 2), sin.repeat(1, 2)
        size = cos.shape[1]
        turning, still = (x, None) if size == x.shape[2] else x.split([size, x.shape[2] - size], dim=2)
        if self.variant.interleaved_rope:
            # Queries and keys are reordered alike and meet only in a dot product, so the order can stay.
            turning = turning.unflatten(2, (-1, 2)).transpose(2, 3).flatten(2)
        turned = self.kernels.rotate(turning, cos, sin)
        return turned if still is None else torch.cat([turned, still], dim=2)

    def attended(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Keys and values are as `Context.all_keys` gives them."""
        if self.variant.sharpens:
            rope = self.context.config.rope_parameters
            laps = self.asking(self.context.pack.positions) // rope["original_max_position_embeddings"]
            query = query * (1 + rope["llama_4_scaling_beta"] * laps.log1p()).to(query.dtype)[:, None, None]
        dropout = self.dropout if self.training else 0.0
        exchange = self.context.exchange
        sinks = None if self.sinks is None else exchange.own_heads(self.sinks).to(query.dtype)

        def kernel(*inputs: Any) -> Tensor:
            return self.kernels.attention(*inputs, self.scale, self.window, self.softcap, dropout, sinks)

        return exchange.attend(kernel, query, key, value, self.spans)

    def finished(self, mixed: Tensor, rows: Tensor, gate: Tensor | None = None) -> tuple[Tensor, None]:
        """What the module returns, for the input `rows`. A gate has a column for each head, or for each element."""
        operands = self.output.operands(with_bias=False)
        if gate is None:
            (term,) = project(mixed.flatten(1), [operands], self.kernels)
        else:
            term = project_gated(mixed.flatten(1), gate, _gated, operands, self.kernels)
        output, last = summed(term, self.output, self.group), self.context.last
        return (placed(output, last.queries, rows, self.group) if last else output).unsqueeze(0), None


class Attention(AttentionBase):
    """Groups of query heads that share a key and a value head."""

    kv_columns: Tensor | None

    def __init__(self, original: Any, context: Context, variant: Variant | None = None) -> None:
        variant, group = variant or VARIANTS[type(original).__name__], context.tensor
        super().__init__(original, context, variant)
        self.head_size = size = original.head_dim
        self.for_queries: list[Linear] = self.children_named("q_proj", "g_proj")  # g gates each head
        self.for_keys: list[Linear] = self.children_named("k_proj", "v_proj", "qkv_proj")
        self.norms: list[RmsNorm] = self.children_named(*variant.norms)

        heads = self.output.in_features // size
        kv_heads = heads // original.num_key_value_groups
        q, kv = share(heads * size, group.size, group.rank), share(kv_heads * size, group.size, group.rank)
        self.widths = [len(q), len(kv), len(kv)]
        self.kv_padded = len(share(kv_heads * size, group.size, 0))
        columns = _kv_columns(heads, kv_heads, size, group) if kv_heads % group.size else None
        self.register_buffer("kv_columns", columns, persistent=False)
        if group.size == 1:
            return
        if self.for_queries:
            for linear in self.for_queries + self.for_keys:
                linear.keep_outputs(share(linear.out_features, group.size, group.rank))
        else:
            self.for_keys[0].keep_outputs(
                q, shifted(kv, heads * size), shifted(kv, (heads + kv_heads) * size)
            )
        self.output.keep_inputs(q)
        if variant.norm_over_heads:
            self.norms[0].keep(q, group)
            self.norms[1].keep(kv, group)

    def forward(
        self, hidden_states: Tensor, position_embeddings: Tables | None = None, **_: Any
    ) -> tuple[Tensor, None]:
        rows = hidden_states.squeeze(0)
        query, *gates, key, value = self.projected(rows)
        if self.variant.gate_in_query:
            query, gate = query.unflatten(1, (-1, 2, self.head_size)).unbind(2)
            query, gates = query.flatten(1), [gate.flatten(1)]  # copies, or each would keep the other alive
        over_heads = self.variant.norm_over_heads
        if over_heads:
            query, key = self.norms[0](query), self.norms[1](key)
        query, key, value = query.unflatten(1, (-1, self.head_size)), self.kv_heads(key), self.kv_heads(value)
        if self.norms and not over_heads:
            query, key = self.norms[0](query), self.norms[1](key)
        key = self.rotated(key, position_embeddings)
        query = self.rotated(query, position_embeddings, is_query=True)
        key, value = self.context.all_keys(self, key, value, query.shape[1])
        return self.finished(self.attended(query, key, value), rows, *gates)

    def projected(self, rows: Tensor) -> Sequence[Tensor]:
        """The outputs of `for_queries`, then of `for_keys`, as (tokens, this rank's columns)."""
        asks, answers = ([each.operands() for each in side] for side in (self.for_queries, self.for_keys))
        through = partial(project, kernels=self.kernels, group=self.group)
        if not asks:  # one matrix has all three
            query, key, value = through(rows, answers)[0].split(self.widths, dim=1)
            return self.asking(query), key, value
        if self.context.last and answers:
            return *through(self.asking_share(rows), asks), *through(rows, answers)
        return through(self.asking_share(rows), asks + answers)

    def kv_heads(self, part: Tensor) -> Tensor:
        """The key or value heads that this rank's queries need, from its columns of them."""
        if self.kv_columns is not None:
            part = self._whole_heads(part, self.kv_columns)
        return part.unflatten(1, (-1, self.head_size))

    def _whole_heads(self, part: Tensor, columns: Tensor) -> Tensor:
        """Where ranks cut through key and value heads, exchange the pieces, so that no weight has copies."""
        pieces = self.group.all_gather(functional.pad(part, (0, self.kv_padded - part.shape[1])))
        return pieces.unflatten(0, (self.group.size, -1)).transpose(0, 1).flatten(1).index_select(1, columns)


def _gated(mixed: Tensor, gate: Tensor) -> Tensor:
    return (mixed.view(*gate.shape, -1) * gate.sigmoid().unsqueeze(2)).flatten(1)


def _kv_columns(heads: int, kv_heads: int, size: int, group: Group) -> Tensor:
    """Where the heads that this rank's queries need lie among all ranks' padded pieces."""
    pieces = [share(kv_heads * size, group.size, rank) for rank in range(group.size)]
    place = [
        rank * len(pieces[0]) + offset for rank, piece in enumerate(pieces) for offset in range(len(piece))
    ]
    needed = [head // (heads // kv_heads) for head in share(heads, group.size, group.rank)]
    if len({needed.count(head) for head in needed}) == 1:  # equal groups can go on sharing their heads
        needed = sorted(set(needed))
    return torch.tensor([column for head in needed for column in place[head * size : (head + 1) * size]])


def heads_obstacle(original: Any, ranks: int) -> str | None:
    heads = original.config.num_attention_heads
    return f"does not divide the model's {heads} attention heads" if heads % ranks else None


TYPES = (
    LayerType(
        "mixer", VARIANTS.keys() - _FLEXIBLE, Attention, tensor_parallel=True, tensor_obstacle=heads_obstacle
    ),
    LayerType(
        "mixer", _FLEXIBLE, Attention, tensor_parallel=True, tensor_obstacle=heads_obstacle, kernels=FLEX
    ),
    LayerType("mixer", _STOCK),
)
