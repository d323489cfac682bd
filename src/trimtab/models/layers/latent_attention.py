"""Latent attention, in which queries, keys and values are each made through a narrow projection.

In a tensor group, every rank holds the narrow projections whole and applies them to its own tokens. So only their
outputs are gathered, and each rank widens those into its own heads.
"""

from typing import Any

import torch
from torch import Tensor

from trimtab.lora.linear import Linear
from trimtab.lora.projection import project
from trimtab.models.layers.attention import AttentionBase, Tables, Variant, heads_obstacle
from trimtab.models.layers.base import Context, LayerType
from trimtab.models.layers.norm import RmsNorm
from trimtab.region import share

# By class: whether its queries sharpen with their position.
_SHARPENS = {"DeepseekV3Attention": False, "Glm4MoeLiteAttention": False, "Mistral4Attention": True}


class LatentAttention(AttentionBase):
    kv_a_proj_with_mqa: Linear
    kv_a_layernorm: RmsNorm

    def __init__(self, original: Any, context: Context) -> None:
        sharpens, group = _SHARPENS[type(original).__name__], context.tensor
        super().__init__(
            original, context, Variant(interleaved_rope=context.config.rope_interleave, sharpens=sharpens)
        )
        self.narrowing_queries = self.children_named("q_a_proj", "q_a_layernorm")  # some models have none
        self.widening: list[Linear] = self.children_named("q_proj", "q_b_proj", "kv_b_proj")
        self.heads = original.num_heads // group.size
        self.still, self.turning = (
            original.qk_nope_head_dim,
            original.qk_rope_head_dim,
        )  # parts of a query or key
        if group.size > 1:
            for linear in self.widening:
                linear.keep_outputs(share(linear.out_features, group.size, group.rank))
            self.output.keep_inputs(share(self.output.in_features, group.size, group.rank))

    def forward(self, hidden_states: Tensor, position_embeddings: Tables, **_: Any) -> tuple[Tensor, None]:
        rows = hidden_states.squeeze(0)
        query = self._queries(self.asking_share(rows), position_embeddings)
        key, value = self.context.all_keys(
            self, *self._keys_and_values(rows, position_embeddings), self.heads
        )
        return self.finished(self.attended(query, key, value), rows)

    def _queries(self, rows: Tensor, tables: Tables) -> Tensor:
        for step in self.narrowing_queries:
            rows = step(rows)
        still, turning = self._widened(rows, self.widening[0])
        return torch.cat([still, self.rotated(turning, tables, is_query=True)], dim=2)

    def _keys_and_values(self, rows: Tensor, tables: Tables) -> tuple[Tensor, Tensor]:
        latent, turning = self.kv_a_proj_with_mqa(rows).tensor_split([-self.turning], dim=1)
        still, value = self._widened(self.kv_a_layernorm(latent), self.widening[1])
        turned = self.rotated(
            self.group.all_gather(turning.contiguous()).unsqueeze(1), tables
        )  # one for all heads
        # The values are copied, or they would keep the keys' first copy alive.
        return torch.cat([still, turned.expand(-1, self.heads, -1)], dim=2), value.contiguous()

    def _widened(self, latent: Tensor, linear: Linear) -> tuple[Tensor, ...]:
        """Of each head, the part that is not rotated, and the rest."""
        (wide,) = project(latent, [linear.operands()], self.kernels, self.group)
        heads = wide.unflatten(1, (self.heads, -1))
        return heads.split([self.still, heads.shape[2] - self.still], dim=2)


TYPES = (
    LayerType("mixer", _SHARPENS, LatentAttention, tensor_parallel=True, tensor_obstacle=heads_obstacle),
)
