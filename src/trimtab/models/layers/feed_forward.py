"""The dense feed-forward, whole or cut by columns across a tensor group."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.activations import SiLUActivation

from trimtab.lora.linear import Linear
from trimtab.lora.projection import project, project_gated
from trimtab.models.layers.base import Context, LayerType
from trimtab.models.layers.parts import placed, shifted, summed, taken
from trimtab.region import share

TILE_ELEMENTS = 2**27  # of the feed-forward's widest activation; more tokens than that run in several tiles


@dataclass(frozen=True)
class Variant:
    """The names that a class of transformers' gives its parts."""

    inputs: tuple[str, ...] = ("gate_proj", "up_proj")  # or one matrix with both
    output: str = "down_proj"
    activation: str | None = "act_fn"  # with None, it is SiLU
    gated: bool = True


def _classes(prefixes: str, variant: Variant) -> dict[str, Variant]:
    return {f"{prefix}MLP": variant for prefix in prefixes.split()}


_LIKE_LLAMA = (
    "Llama Qwen2 Qwen3 Qwen3Moe Qwen3Next Qwen3_5 Qwen3_5Moe Qwen3VLText Qwen3VLMoeText Mistral Ministral3 Mistral4 "
    "Granite Olmo2 Olmo3 SmolLM3 Gemma2 Gemma3 Glm4Moe Glm4MoeLite DeepseekV3 Gemma4Text Gemma4UnifiedText "
    "Qwen4Text Qwen4MoeText"
)
VARIANTS = {
    **_classes(_LIKE_LLAMA, Variant()),
    **_classes("Llama4Text", Variant(activation="activation_fn")),
    **_classes("Phi3 Glm4 Glm4vText", Variant(("gate_up_proj",), activation="activation_fn")),
    **_classes("Lfm2 Lfm2Moe Lfm3", Variant(("w1", "w3"), "w2", activation=None)),
    **_classes("GraniteMoeHybrid", Variant(("input_linear",), "output_linear", "activation")),
    **_classes("NemotronH", Variant(("up_proj",), gated=False)),
}


class FeedForward(nn.Module):
    def __init__(self, original: Any, context: Context, variant: Variant | None = None) -> None:
        super().__init__()
        self.variant = variant = variant or VARIANTS[type(original).__name__]
        for name in (*variant.inputs, variant.output):
            self.add_module(name, getattr(original, name))
        self.linears: list[Linear] = [getattr(self, name) for name in (*variant.inputs, variant.output)]
        kernels, group = context.kernels, context.tensor
        self.context, self.kernels, self.group, self.recompute = context, kernels, group, False
        activation = getattr(original, variant.activation) if variant.activation else nn.SiLU()
        self.activate: Callable[..., Tensor]
        if not variant.gated:
            self.activate = activation.forward
        elif isinstance(activation, nn.SiLU | SiLUActivation):
            self.activate = kernels.swiglu
        else:
            self.activate = partial(_gated, activation)

        *inputs, down = self.linears
        width = down.in_features
        self.tile_rows = max(1, TILE_ELEMENTS // width)  # each rank's tile holds 1 / size of the width
        if group.size > 1:
            own = share(width, group.size, group.rank)
            for linear in inputs:
                linear.keep_outputs(*(shifted(own, start) for start in range(0, linear.out_features, width)))
            down.keep_inputs(own)

    def forward(self, hidden_states: Tensor) -> Tensor:
        every, last = hidden_states.squeeze(0), self.context.last
        output = self.on_rows(taken(every, last.outputs, self.group) if last else every)
        return (placed(output, last.outputs, every, self.group) if last else output).unsqueeze(0)

    def on_rows(self, rows: Tensor) -> Tensor:
        """For (tokens, width), with no row left out."""
        run = partial(checkpoint, self._tile, use_reentrant=False) if self.recompute else self._tile
        tiles = -(-rows.shape[0] // self.tile_rows)
        return run(rows) if tiles == 1 else torch.cat([run(tile) for tile in rows.chunk(tiles)])

    def _tile(self, rows: Tensor) -> Tensor:
        *inputs, down = self.linears
        outputs = project(rows, [linear.operands() for linear in inputs], self.kernels, self.group)
        operands = down.operands(with_bias=False)
        if self.variant.gated:
            gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, dim=1)
            term = project_gated(gate, up, self.activate, operands, self.kernels)
        else:
            (term,) = project(self.activate(*outputs), [operands], self.kernels)
        return summed(term, down, self.group)


def _gated(activation: nn.Module, gate: Tensor, up: Tensor) -> Tensor:
    return activation(gate) * up


TYPES = (LayerType("feed-forward", VARIANTS, FeedForward, tensor_parallel=True),)
