"""The fused LoRA product: y = x Wᵀ + b + s (x Aᵀ) Bᵀ, for all the layers that share an input.

Backward keeps x and the thin x Aᵀ, and nothing else: a cast or dequantised W is made again when needed, and a
frozen W gets no gradient. Under sequence parallelism x is this rank's tokens; A is applied before the gather,
so the gathered x is never kept, and is gathered a second time only if W itself is trained.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from trimtab.ops.group import ALONE, Group
from trimtab.ops.kernels import Kernels

FOLDING_ROWS = 3  # for each column of x; at 1.7, folding measured no faster
Gate = Callable[[Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Operands:
    matrix: Callable[[], Tensor]  # W, as (out, in) in the compute dtype
    parameters: tuple[Any, Any, Any, Any]  # weight, bias, A and B; any may be None
    outputs: int  # of the whole layer
    transposed: bool
    scale: float
    dropout: float


def project(
    x: Tensor, layers: Sequence[Operands], kernels: Kernels, group: Group = ALONE
) -> tuple[Tensor, ...]:
    """Each layer's output for the rows of x from all ranks of `group`."""
    return _Project.apply(
        _Call(layers, kernels, group, None, group.size == 1 and _folds(x, layers)),
        x,
        None,
        *_parameters(layers),
    )


def project_gated(gate: Tensor, up: Tensor, activate: Gate, layer: Operands, kernels: Kernels) -> Tensor:
    """The layer's output for `activate(gate, up)`, which is computed again in backward rather than kept."""
    call = _Call([layer], kernels, ALONE, activate, _folds(gate, [layer]), later=[])
    return _Later.apply(_Project.apply(call, gate, up, *_parameters([layer]))[0], call)


def _folds(x: Tensor, layers: Sequence[Operands]) -> bool:
    """Whether to add B A to W, which with many rows is a smaller pass than adding to the output and to x's gradient.

    In half precision, that sum would round a small update away.
    """
    plain = x.dtype == torch.float32 and not any(layer.dropout for layer in layers)
    return plain and len(x) > FOLDING_ROWS * x.shape[1]


def _parameters(layers: Sequence[Operands]) -> list[Tensor | None]:
    return [parameter for layer in layers for parameter in layer.parameters]


@dataclass(frozen=True)
class _Call:
    layers: Sequence[Operands]
    kernels: Kernels
    group: Group
    activate: Gate | None
    folded: bool
    later: list[Callable[[], tuple[Tensor, ...]]] | None = None  # see `_Later`

    @property
    def adapted(self) -> list[int]:
        return [index for index, layer in enumerate(self.layers) if layer.parameters[2] is not None]

    @property
    def scale(self) -> float:
        first = self.layers[self.adapted[0]]
        return first.scale / (1 - first.dropout)

    def matrix(self, layer: Operands) -> Tensor:
        _, _, down, up = layer.parameters
        folded = self.folded and up is not None
        return torch.addmm(layer.matrix(), up, down, alpha=layer.scale) if folded else layer.matrix()

    def downs(self, dtype: torch.dtype, separate: bool) -> list[Tensor]:
        """The A matrices: stacked for one product, unless each has a dropout mask of its own."""
        downs = [self.layers[index].parameters[2] for index in self.adapted]
        return [down.to(dtype) for down in (downs if separate else [_joined(downs, 0)])]


def _joined(parts: Sequence[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts), dim)


def _parted(whole: Tensor, count: int, dim: int) -> Sequence[Tensor]:
    return [whole] if count == 1 else whole.chunk(count, dim)


class _Later(torch.autograd.Function):
    """Computes what `_Project` put off. Recompute stops at the last tensor that is saved, and so before this."""

    @staticmethod
    def forward(ctx: Any, placeholder: Tensor, call: _Call) -> Tensor:
        assert call.later
        return call.later.pop()()[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, first: Tensor, second: Any, *_: Tensor | None) -> tuple[Tensor, ...]:
        x = call.activate(first, second) if call.activate else first
        adapted, low, masks = call.adapted, None, []
        lows: dict[int, Tensor] = {}
        if adapted:
            if dropout := call.layers[adapted[0]].dropout:
                masks = [torch.empty_like(x, dtype=torch.bool).bernoulli_(1 - dropout) for _ in adapted]
            downs = call.downs(x.dtype, bool(masks))
            parts = [
                call.kernels.matmul(x * masks[i] if masks else x, down.T) for i, down in enumerate(downs)
            ]
            low = call.group.gather(_joined(parts, 1).mul_(call.scale))
            lows = dict(zip(adapted, _parted(low, len(adapted), 1), strict=True))

        ctx.call = replace(call, later=None)
        ctx.needs_x = bool(adapted) or any(ctx.needs_input_grad[3::4])
        ctx.save_for_backward(first if ctx.needs_x or call.activate else None, second, low, *masks)
        if call.later is None:
            return _outputs(call, x, lows)
        call.later.append(partial(_outputs, ctx.call, x, lows))
        return (x.new_empty(()).expand(len(x), call.layers[0].outputs),)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        call: _Call = ctx.call
        first, second, low, *masks = ctx.saved_tensors
        x = first
        if call.activate:
            inputs = [first.detach().requires_grad_(), second.detach().requires_grad_()]
            with torch.enable_grad():
                activated = call.activate(*inputs)
            x = activated.detach()

        results: list[list[Tensor | None]] = [[None] * 4 for _ in call.layers]
        _base_gradients(call, x, grads, ctx.needs_input_grad, results)
        grad_low = None if low is None else _adapter_gradients(call, x, low, masks, grads, results)
        grad_x = grad_second = None
        if any(ctx.needs_input_grad[1:3]):
            grad_x = _input_gradient(call, grads, grad_low, masks)
            if call.activate:
                grad_x, grad_second = torch.autograd.grad(activated, inputs, grad_x)
        return None, grad_x, grad_second, *(result for layer in results for result in layer)


def _outputs(call: _Call, x: Tensor, lows: dict[int, Tensor]) -> tuple[Tensor, ...]:
    gathered, outputs = call.group.gather(x), []
    for index, layer in enumerate(call.layers):
        _, bias, _, up = layer.parameters
        adapter = [] if up is None or call.folded else [(lows[index], up.to(x.dtype).T)]
        output = call.kernels.summed([(gathered, call.matrix(layer).T), *adapter])
        outputs.append(output if bias is None else output.add_(bias.to(x.dtype)))
    return tuple(outputs)


def _base_gradients(
    call: _Call, x: Tensor, grads: Sequence[Tensor], needs: Sequence[bool], results: list[list[Tensor | None]]
) -> None:
    """Fill in the gradients of trained weights and biases."""
    gathered = call.group.gather(x) if any(needs[3::4]) else None
    for index, (layer, grad) in enumerate(zip(call.layers, grads, strict=True)):
        if gathered is not None and needs[3 + 4 * index]:
            left, right = (gathered, grad) if layer.transposed else (grad, gathered)
            results[index][0] = call.kernels.matmul(left.T, right)
        if needs[4 + 4 * index]:
            results[index][1] = grad.sum(0, dtype=torch.float32)


def _adapter_gradients(
    call: _Call,
    x: Tensor,
    low: Tensor,
    masks: Sequence[Tensor],
    grads: Sequence[Tensor],
    results: list[list[Tensor | None]],
) -> Tensor:
    """Fill in the gradients of A and B, and return that of x Aᵀ."""
    adapted, matmul, grad_lows = call.adapted, call.kernels.matmul, []
    for index, own_low in zip(adapted, _parted(low, len(adapted), 1), strict=True):
        results[index][3] = matmul(own_low.T, grads[index]).T.contiguous()  # the faster way round
        grad_lows.append(matmul(grads[index], call.layers[index].parameters[3].to(x.dtype)))
    grad_low = call.group.scatter(_joined(grad_lows, 1)).mul_(call.scale)
    if masks:
        parts = zip(_parted(grad_low, len(masks), 1), masks, strict=True)
        of_downs: Sequence[Tensor] = [matmul(part.T, x * mask) for part, mask in parts]
    else:
        of_downs = _parted(matmul(grad_low.T, x), len(adapted), 0)
    for index, grad in zip(adapted, of_downs, strict=True):
        results[index][2] = grad
    return grad_low


def _input_gradient(
    call: _Call, grads: Sequence[Tensor], grad_low: Tensor | None, masks: Sequence[Tensor]
) -> Tensor:
    thin = []
    if grad_low is not None and not call.folded:
        downs = call.downs(grad_low.dtype, bool(masks))
        thin = list(zip(_parted(grad_low, len(downs), 1), downs, strict=True))
    base = ((grad, call.matrix(layer)) for layer, grad in zip(call.layers, grads, strict=True))
    if call.group.size == 1 and not masks:
        return call.kernels.summed(chain(base, thin))
    grad_x = call.group.scatter(call.kernels.summed(base))  # the adapters' terms are this rank's tokens'
    for index, term in enumerate(thin):
        if masks:
            grad_x += call.kernels.matmul(*term).mul_(masks[index])
        else:
            call.kernels.matmul(*term, grad_x)
    return grad_x
