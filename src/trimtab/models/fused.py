"""The attention, feed-forward and norm modules of the fused path, whole or cut across a tensor group.

They take the place of transformers' own inside its decoder layers, and keep its parameter names. Between
them, activations are (1, tokens, width), and hold this rank's share of the tokens.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trimtab.batch import LastLayer, Spans
from trimtab.lora.linear import Linear
from trimtab.lora.projection import project, project_gated
from trimtab.models.families import Family
from trimtab.ops.group import ALONE, Group
from trimtab.ops.kernels import Kernels
from trimtab.ops.prefixes import with_prefix
from trimtab.ops.region import Region, share

TILE_ELEMENTS = 2**27  # of the feed-forward's widest activation; more tokens than that run in several tiles


def fuse_layer(layer: Any, config: Any, family: Family, kernels: Kernels, group: Group) -> None:
    """The layer's linears must be trimtab's already."""
    for parent in (layer, layer.self_attn):
        for name, child in list(parent.named_children()):
            if type(child).__name__.endswith("RMSNorm"):
                setattr(parent, name, RmsNorm(child, family, kernels))
    layer.self_attn = Attention(layer.self_attn, config, family, kernels, group)
    layer.mlp = FeedForward(layer.mlp, config, kernels, group)


class RmsNorm(nn.Module):
    def __init__(self, original: Any, family: Family, kernels: Kernels) -> None:
        super().__init__()
        self.weight = original.weight
        self.width = original.weight.shape[0]
        self.eps = original.eps if hasattr(original, "eps") else original.variance_epsilon
        self.offset, self.kernels = family.norm_offset, kernels
        self.group = ALONE
        self.regions: dict[str, Region] = {}

    def keep(self, columns: range, group: Group) -> None:
        """Normalise over a width that the ranks of `group` share."""
        self.group, self.regions = group, {"weight": Region((columns,))}

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight.to(x.dtype)
        if self.offset:
            weight = weight.float() + self.offset
        if self.group.size == 1:
            return self.kernels.rms_norm(x, weight, self.eps)
        wide = x.float()
        mean = self.group.total(wide.square().sum(-1, keepdim=True)) / self.width
        return (wide * torch.rsqrt(mean + self.eps) * weight).to(x.dtype)


class Attention(nn.Module):
    o_proj: Linear
    kv_columns: Tensor | None

    def __init__(self, original: Any, config: Any, family: Family, kernels: Kernels, group: Group) -> None:
        super().__init__()
        for name, child in original.named_children():
            self.add_module(name, child)
        self.family, self.kernels, self.group = family, kernels, group
        self.head_size, self.scale = original.head_dim, original.scaling
        self.dropout = original.attention_dropout
        self.window = getattr(config if family.config_window else original, "sliding_window", None)
        self.softcap = config.attn_logit_softcapping if family.attention_softcap else None
        names = ["qkv_proj"] if hasattr(self, "qkv_proj") else ["q_proj", "k_proj", "v_proj"]
        self.inputs: list[Linear] = [getattr(self, name) for name in names]
        self.norms: list[RmsNorm] = [getattr(self, n) for n in ("q_norm", "k_norm") if hasattr(self, n)]

        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        q_width, kv_width = heads * self.head_size, kv_heads * self.head_size
        q, kv = share(q_width, group.size, group.rank), share(kv_width, group.size, group.rank)
        self.widths = [len(q), len(kv), len(kv)]
        self.kv_padded = len(share(kv_width, group.size, 0))
        columns = _kv_columns(heads, kv_heads, self.head_size, group) if kv_heads % group.size else None
        self.register_buffer("kv_columns", columns, persistent=False)
        if group.size == 1:
            return
        if len(self.inputs) == 1:
            self.inputs[0].keep_outputs(q, _shifted(kv, q_width), _shifted(kv, q_width + kv_width))
        else:
            for linear, rows in zip(self.inputs, (q, kv, kv), strict=True):
                linear.keep_outputs(rows)
        self.o_proj.keep_inputs(q)
        if family.norm_over_heads:
            self.norms[0].keep(q, group)
            self.norms[1].keep(kv, group)

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        spans: Spans,
        last: LastLayer | None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        rows = hidden_states.squeeze(0)
        query, key, value = self._projected(rows, last)
        if self.family.norm_over_heads:
            query, key = self.norms[0](query), self.norms[1](key)
        if self.kv_columns is not None:
            key, value = self._whole_heads(key, self.kv_columns), self._whole_heads(value, self.kv_columns)
        query, key, value = (x.unflatten(1, (-1, self.head_size)) for x in (query, key, value))
        if self.norms and not self.family.norm_over_heads:
            query, key = self.norms[0](query), self.norms[1](key)
        cos, sin = (table[0].to(query.dtype) for table in position_embeddings)  # OLMo 2's are fp32
        key = self._rotated(key, cos, sin)
        if last:
            spans, cos, sin = last.spans, cos.index_select(0, last.queries), sin.index_select(0, last.queries)
        query = self._rotated(query, cos, sin)
        key, value = with_prefix(self, key, value, spans)
        dropout = self.dropout if self.training else 0.0
        mixed = self.kernels.attention(
            query, key, value, spans, self.scale, self.window, self.softcap, dropout
        )
        (output,) = project(mixed.flatten(1), [self.o_proj.operands(with_bias=False)], self.kernels)
        output = _summed(output, self.o_proj, self.group)
        return (_placed(output, last.queries, rows) if last else output).unsqueeze(0), None

    def _projected(self, rows: Tensor, last: LastLayer | None) -> Sequence[Tensor]:
        operands, kernels = [linear.operands() for linear in self.inputs], self.kernels
        if last and len(operands) == 3:
            return *project(rows.index_select(0, last.queries), operands[:1], kernels), *project(
                rows, operands[1:], kernels
            )
        outputs = project(rows, operands, kernels, self.group)
        query, key, value = outputs if len(outputs) == 3 else outputs[0].split(self.widths, dim=1)
        return query.index_select(0, last.queries) if last else query, key, value

    def _rotated(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        size = cos.shape[1]
        turning, still = (x, None) if size == x.shape[2] else x.split([size, x.shape[2] - size], dim=2)
        if self.family.interleaved_rope:
            # Queries and keys are reordered alike and meet only in a dot product, so the order can stay.
            turning = turning.unflatten(2, (-1, 2)).transpose(2, 3).flatten(2)
        turned = self.kernels.rotate(turning, cos, sin)
        return turned if still is None else torch.cat([turned, still], dim=2)

    def _whole_heads(self, part: Tensor, columns: Tensor) -> Tensor:
        """Where ranks cut through key and value heads, exchange the pieces, so that no weight has copies."""
        pieces = self.group.gather(functional.pad(part, (0, self.kv_padded - part.shape[1])))
        return pieces.unflatten(0, (self.group.size, -1)).transpose(0, 1).flatten(1).index_select(1, columns)


class FeedForward(nn.Module):
    down_proj: Linear

    def __init__(self, original: Any, config: Any, kernels: Kernels, group: Group) -> None:
        super().__init__()
        names = ["gate_up_proj"] if hasattr(original, "gate_up_proj") else ["gate_proj", "up_proj"]
        for name in (*names, "down_proj"):
            self.add_module(name, getattr(original, name))
        self.inputs: list[Linear] = [getattr(self, name) for name in names]
        self.kernels, self.group, self.recompute = kernels, group, False
        self.needed: Tensor | None = (
            None  # the only rows whose output counts; a layer passes its module no more
        )
        activation = original.act_fn if hasattr(original, "act_fn") else original.activation_fn
        silu = getattr(config, "hidden_activation", None) or config.hidden_act
        self.activate = kernels.swiglu if silu == "silu" else partial(_gated, activation)

        width = config.intermediate_size
        self.tile_rows = max(1, TILE_ELEMENTS // width)  # each rank's tile holds 1 / size of the width
        if group.size > 1:
            own = share(width, group.size, group.rank)
            for linear in self.inputs:
                linear.keep_outputs(*([own] if len(names) == 2 else [own, _shifted(own, width)]))
            self.down_proj.keep_inputs(own)

    def forward(self, hidden_states: Tensor) -> Tensor:
        every = hidden_states.squeeze(0)
        rows = every if self.needed is None else every.index_select(0, self.needed)
        run = partial(checkpoint, self._tile, use_reentrant=False) if self.recompute else self._tile
        tiles = -(-rows.shape[0] // self.tile_rows)
        output = run(rows) if tiles == 1 else torch.cat([run(tile) for tile in rows.chunk(tiles)])
        return (output if self.needed is None else _placed(output, self.needed, every)).unsqueeze(0)

    def _tile(self, rows: Tensor) -> Tensor:
        outputs = project(rows, [linear.operands() for linear in self.inputs], self.kernels, self.group)
        gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, dim=1)
        down = self.down_proj.operands(with_bias=False)
        return _summed(project_gated(gate, up, self.activate, down, self.kernels), self.down_proj, self.group)


def _placed(part: Tensor, places: Tensor, like: Tensor) -> Tensor:
    """With zeros in the rows that nothing reads."""
    return part.new_zeros(like.shape).index_put_((places,), part)


def _gated(activation: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


def _summed(term: Tensor, linear: Linear, group: Group) -> Tensor:
    """Finish a row-parallel layer. Its bias comes after the sum, so that it is added once."""
    output = group.scatter(term)
    return output if linear.bias is None else output + linear.bias.to(output.dtype)


def _shifted(run: range, offset: int) -> range:
    return range(run.start + offset, run.stop + offset)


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
