"""A mixture of experts: its router, the routed experts, which ranks may share out, and the shared ones."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trimtab.models.layers import experts
from trimtab.models.layers.base import Context, LayerType
from trimtab.models.layers.feed_forward import FeedForward
from trimtab.models.layers.parts import placed, taken
from trimtab.region import share


class RoutedExperts(experts.Experts):
    """This rank's share of a layer's experts, called on its own tokens as if it had them all."""

    layer: int  # in the model

    def __init__(self, original: Any, context: Context) -> None:
        peers = context.experts
        super().__init__(original, context, share(original.num_experts, peers.size, peers.rank))
        self.context, self.peers, self.expert_parallel, self.recompute = context, peers, peers.size > 1, False

    def forward(self, rows: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:  # type: ignore[override]
        context, run = self.context, super().forward
        if context.routing:
            context.routing.count_usage(self.layer, chosen, context.pack)
        if self.expert_parallel:
            return self._with_peers(rows, chosen, weights)
        if self.recompute:
            run = partial(checkpoint, run, use_reentrant=False)
        if context.last is None:
            return run(rows, chosen, weights)
        take = partial(taken, places=context.last.outputs, group=self.group)
        output = run(take(rows), take(chosen.float()).long(), take(weights))  # not every chip sums int64
        return placed(output, context.last.outputs, rows, self.group)

    def _with_peers(self, rows: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Every rank sees the whole group's tokens and adds its experts' terms, so no size depends on the routing.

        All of those tokens might choose this rank's experts. Their activations would undo what sharing out the
        weights saves, so they are made a tile at a time, and again in backward.
        """
        padding = (0, 0, 0, max(0, self.context.pack.peer_tokens // self.group.size - len(rows)))
        no_expert = functional.pad(chosen, padding, value=self.num_experts)
        padded = functional.pad(rows, padding), no_expert, functional.pad(weights, padding)
        elements = self.peers.size * self.group.size * chosen.shape[1] * max(self.shapes[self.first])
        tiles = zip(*(each.split(max(1, experts.TILE_ELEMENTS // elements)) for each in padded), strict=True)
        return torch.cat([checkpoint(self._exchanged, *tile, use_reentrant=False) for tile in tiles])[
            : len(rows)
        ]

    def _exchanged(self, *tile: Tensor) -> Tensor:
        return self.peers.reduce_scatter(super().forward(*map(self.peers.all_gather, tile)))


@dataclass(frozen=True)
class Variant:
    """What a class of transformers' calls its parts, and what it does with them."""

    router: str = "gate"
    shared: str | None = None
    balances: bool = False  # transformers defines a balance loss for it
    returns_weights: bool = False


_SOFTMAX, _DEEPSEEK = Variant(balances=True), Variant(shared="shared_experts")
_QWEN_NEXT = Variant(shared="shared_expert", balances=True)
VARIANTS = {
    **{f"{name}SparseMoeBlock": _SOFTMAX for name in ("Mixtral", "Qwen3Moe", "Qwen3VLMoeText")},
    **{f"{name}SparseMoeBlock": _QWEN_NEXT for name in ("Qwen3Next", "Qwen3_5Moe", "Qwen4MoeText")},
    **{f"{name}MoE": _DEEPSEEK for name in ("DeepseekV3", "Glm4Moe", "Glm4MoeLite", "Mistral4", "NemotronH")},
    "Lfm2MoeSparseMoeBlock": Variant(),
    "GraniteMoeHybridMoE": Variant("router", balances=True),
    "GptOssMLP": Variant("router", balances=True, returns_weights=True),
}
BALANCED = [name for name, variant in VARIANTS.items() if variant.balances]


class Mixture(nn.Module):
    """The router stays transformers' own: each works token by token, and reads nothing back from the device."""

    experts: RoutedExperts
    expert_bias: Tensor | None

    def __init__(self, original: Any, context: Context, variant: Variant | None = None) -> None:
        super().__init__()
        self.context, self.variant = context, variant or VARIANTS[type(original).__name__]
        for name, child in original.named_children():
            build = {"experts": RoutedExperts, self.variant.shared: FeedForward}.get(name)
            self.add_module(name, build(child, context) if build else child)
        self.register_buffer("expert_bias", getattr(original, "expert_bias", None))
        self.jitter = getattr(original, "jitter_noise", 0.0)

    @property
    def recompute(self) -> bool:
        """The router keeps little, and is never made again."""
        return self.experts.recompute

    @recompute.setter
    def recompute(self, on: bool) -> None:
        for part in self.children():
            if isinstance(part, RoutedExperts | FeedForward):
                part.recompute = on

    def forward(self, hidden_states: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        rows, parts = hidden_states.squeeze(0), self._modules
        if self.training and self.jitter:
            rows = rows * torch.empty_like(rows).uniform_(1 - self.jitter, 1 + self.jitter)
        logits, weights, chosen = self._route(rows)
        if routing := self.context.routing:
            weights = routing.balanced(weights, logits, chosen, self.context.pack)
        shared = self._shared(hidden_states)  # first, since a recompute stops short of the last product
        if (narrow := parts.get("fc1_latent_proj")) and (widen := parts.get("fc2_latent_proj")):
            output = widen(self.experts(narrow(rows), chosen, weights))
        else:
            output = self.experts(rows, chosen, weights)
        output = output.unsqueeze(0) if shared is None else output.unsqueeze(0) + shared
        return (output, weights) if self.variant.returns_weights else output

    def _shared(self, hidden_states: Tensor) -> Tensor | None:
        if self.variant.shared is None:
            return None
        output = self.get_submodule(self.variant.shared)(hidden_states)
        gate = self._modules.get("shared_expert_gate")
        return gate(hidden_states).sigmoid() * output if gate else output

    def _route(self, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        router = self.get_submodule(self.variant.router)
        inputs = (rows,) if self.expert_bias is None else (rows, self.expert_bias)
        if hasattr(router, "e_score_correction_bias"):  # DeepSeek's kind casts everything to fp32 itself
            return router(*inputs)
        own = router.named_parameters()  # in fp32 if they are trained
        cast = {name: each.to(rows.dtype) for name, each in own if name in ("weight", "bias")}
        return functional_call(router, cast, inputs, tie_weights=False)


def _too_narrow(original: Any, ranks: int) -> str | None:
    return experts.too_narrow(getattr(original, "experts", original), ranks)


routing_type = partial(
    LayerType, "feed-forward", tensor_parallel=True, tensor_obstacle=_too_narrow, routes=True
)
# Gemma 4 has no block around its router and its experts.
TYPES = (routing_type(VARIANTS, Mixture), routing_type(["Gemma4TextExperts"], RoutedExperts))
