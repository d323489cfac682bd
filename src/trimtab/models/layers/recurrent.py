"""What the recurrent layers have in common: state that follows each token's own ancestors, across packs too."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.activations import ACT2FN

from trimtab.kernels.reference.recurrent_step import convolution_step, recurrence_step
from trimtab.kv_cache import CacheAccess
from trimtab.lora.linear import Linear
from trimtab.lora.operands import Gate
from trimtab.lora.projection import project, project_gated
from trimtab.models.layers.base import Context
from trimtab.models.layers.parts import placed, summed
from trimtab.models.layers.prefixes import borrowed_state, lend_state
from trimtab.region import Region, share
from trimtab.segments import Segments


class Recurrent(nn.Module):
    """Takes over a module's children and parameters. A tensor group cuts it by heads, over all of the tokens."""

    out_proj: Linear

    def __init__(self, original: Any, context: Context) -> None:
        super().__init__()
        for name, child in original.named_children():
            self.add_module(name, child)
        for name, parameter in original.named_parameters(recurse=False):
            self.register_parameter(name, parameter)
        self.context, self.kernels, self.group = context, context.kernels, context.tensor

    def own(self, *widths: int) -> list[range]:
        """This rank's share of each of some widths that lie side by side."""
        runs, start = [], 0
        for width in widths:
            own = share(width, self.group.size, self.group.rank)
            runs.append(range(start + own.start, start + own.stop))
            start += width
        return runs

    def keep(self, module: Any, *widths: int) -> None:
        """Hold this rank's share of the rows of the module's own parameters."""
        names = [name for name, _ in module.named_parameters(recurse=False)]
        module.regions = dict.fromkeys(names, Region(tuple(self.own(*widths))))

    def projected(self, hidden_states: Tensor, *linears: Linear) -> tuple[Tensor, ...]:
        rows = hidden_states.squeeze(0).to(self.context.dtype)
        return project(rows, [linear.operands() for linear in linears], self.kernels, self.group)

    def scanned(self, kernel: Callable[..., Any], *inputs: Tensor) -> Tensor:
        """The outputs of one of the recurrences in `Kernels`."""
        exchange, heads = self.context.exchange, inputs[2].shape[1]
        return exchange.to_tokens(self._scanned(kernel, [exchange.to_heads(x, heads) for x in inputs]), heads)

    def _scanned(self, kernel: Callable[..., Any], inputs: Sequence[Tensor]) -> Tensor:
        spans = self.context.pack.spans
        if spans.cache:
            _, key, value, *_ = inputs
            delta = kernel is self.kernels.delta_rule
            return spans.cache.advanced(
                spans.cache.cache.states(self, key.device, value.shape[1], key.shape[2], value.shape[2]),
                lambda rows, state, segments: kernel(*(x[rows] for x in inputs), state, segments),
                lambda rows, states: recurrence_step(delta, states, *(x[rows] for x in inputs)),
            )
        output, final = kernel(*inputs, borrowed_state(self, spans), spans.segments)
        return lend_state(self, spans, output, lambda _: final)

    def needed(self, *tensors: Tensor) -> list[Tensor]:
        """The rows whose outputs are read."""
        last = self.context.last
        return [x.index_select(0, last.outputs) if last else x for x in tensors]

    def output(self, hidden_states: Tensor, gate: Tensor, mixed: Tensor, activate: Gate) -> Tensor:
        """The output projection of `activate(gate, mixed)`, whose rows are the needed ones."""
        term = project_gated(gate, mixed, activate, self.out_proj.operands(with_bias=False), self.kernels)
        output, last = summed(term, self.out_proj, self.group), self.context.last
        return (placed(output, last.outputs, hidden_states[0], self.group) if last else output).unsqueeze(0)


def convolved(conv: Any, x: Tensor, activation: str | None, context: Context) -> Tensor:
    """A causal depthwise `nn.Conv1d` over the pack's rows, then the activation of that name."""
    spans, taps = context.pack.spans, conv.weight.squeeze(1).T.float()
    bias = taps.new_zeros((1, x.shape[1])) if conv.bias is None else conv.bias[None].float()
    silu, convolve = activation == "silu", context.kernels.convolve
    exchange, channels = context.exchange, x.shape[1]
    x, taps, bias = exchange.to_heads(x, channels), exchange.own_columns(taps), exchange.own_columns(bias)
    if spans.cache:
        output = _convolved_in_cache(conv, spans.cache, convolve, x, taps, bias, silu)
    else:
        if (before := borrowed_state(conv, spans)) is None:
            before = taps.new_zeros((len(taps) - 1, x.shape[1]))
        output = convolve(x, before, taps, bias, spans.segments, silu)
        output = lend_state(conv, spans, output, lambda count: _last_rows(before, x, count))
    output = exchange.to_tokens(output, channels)
    return output if activation in (None, "silu") else ACT2FN[activation](output)


def _convolved_in_cache(
    conv: Any,
    access: CacheAccess,
    convolve: Callable[..., Tensor],
    x: Tensor,
    taps: Tensor,
    bias: Tensor,
    silu: bool,
) -> Tensor:
    def scan(rows: slice, before: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
        output = convolve(x[rows], before[0], taps, bias, segments, silu)
        return output, _last_rows(before[0], x[rows], len(output))[None]

    states = access.cache.states(conv, x.device, len(taps) - 1, x.shape[1])
    return access.advanced(
        states, scan, lambda rows, before: convolution_step(x[rows], before, taps, bias, silu)
    )


def _last_rows(before: Tensor, x: Tensor, count: int) -> Tensor:
    """What a convolution still needs after the first `count` rows of x."""
    return torch.cat([before[count:], x[max(0, count - len(before)) : count].float()])


def step_sizes(raw: Tensor, bias: Tensor) -> Tensor:
    return functional.softplus(raw.float() + bias.float())
