"""The C++ kernels as the fields of `Kernels`. Every tensor is allocated here, where a plan sees it."""

from bisect import bisect
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from trimtab.batch import Spans
from trimtab.device.collectives import Group
from trimtab.kernels.cpu.library import Library
from trimtab.kernels.differentiable import AddRmsNorm, RmsNorm, Rotation, SwiGlu
from trimtab.kernels.reference.cpu_flash import sink_gradient

DTYPES = {torch.float32, torch.bfloat16}
DEPTH = 640  # as in products.cpp: a longer inner dimension is summed in parts
FEW_ROWS = 8  # do not repay laying the right operand out, which a layer's weight does not need
MOST_RANKS = 32  # with more, a factor's gradient is as fast in torch's library
NO_WINDOW = 2**31 - 1


@dataclass(frozen=True)
class Native:
    """C++ trusts the shapes that it is given, so they are checked here."""

    library: Library

    def matmul(self, left: Tensor, right: Tensor, into: Tensor | None = None) -> Tensor:
        if into is not None and into.stride(1) != 1:
            return into.add_(self._sum((left, right)))
        return self._sum((left, right), into)

    def thin_outer(self, left: Tensor, right: Tensor) -> Tensor:
        """`left @ right` where that is the gradient of an adapter's factor."""
        (rank, rows), (depth, columns) = left.shape, right.shape
        is_thin = 0 < rank <= MOST_RANKS and rank % 8 == columns % 16 == 0 < columns and rank < rows == depth
        if not (
            is_thin and left.stride(0) == right.stride(1) == 1 and left.dtype == right.dtype == torch.float32
        ):
            return NotImplemented
        self.library.call("thin_outer", left.T, right, result := right.new_empty((rank, columns)))
        return result

    def products(self, *operands: Tensor) -> Tensor:
        if (
            operands[0].dtype == torch.float32
            and operands[0].shape[0] < FEW_ROWS
            and operands[1].stride(0) != 1
        ):
            return NotImplemented
        return self._sum(operands)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x.ndim < 2 or weight.shape != x.shape[-1:] or not covered(x, weight):
            return NotImplemented
        if not torch.is_grad_enabled():  # autograd's bookkeeping would take longer than a few rows do
            return self._norm(x.flatten(0, -2), weight.contiguous(), float(eps))[0].view(x.shape)
        return RmsNorm.apply(self._norm, self._norm_backward, x, weight.contiguous(), float(eps))

    def add_rms_norm(self, x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, ...]:
        alike = (x.shape, x.dtype) == (residual.shape, residual.dtype)
        if x.ndim < 2 or weight.shape != x.shape[-1:] or not (alike and covered(x, weight)):
            return NotImplemented
        if not torch.is_grad_enabled():
            normed, _, total = self._norm(
                x.flatten(0, -2), weight.contiguous(), float(eps), residual.flatten(0, -2)
            )
            return normed.view(x.shape), total.view(x.shape)
        return AddRmsNorm.apply(self._norm, self._norm_backward, x, residual, weight.contiguous(), float(eps))

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        tokens, _, size = x.shape
        if size % 2 or not cos.shape == sin.shape == (tokens, size) or not covered(x, cos, sin):
            return NotImplemented
        return Rotation.apply(self._turn, x, cos, sin) if torch.is_grad_enabled() else self._turn(x, cos, sin)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if gate.ndim != 2 or gate.shape != up.shape or not covered(gate, up):
            return NotImplemented
        if not torch.is_grad_enabled():
            return self._gate(gate, up)
        return SwiGlu.apply(self._gate, self._gate_backward, gate, up)

    def swiglu_backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, ...]:
        if gate.ndim != 2 or not grad.shape == gate.shape == up.shape or not covered(grad, gate, up):
            return NotImplemented
        output = gate.new_empty(gate.shape)
        return *self._gate_backward(grad, gate, up, output), output

    def cross_entropy(
        self,
        logits: Tensor,
        targets: Tensor,
        weights: Tensor | None,
        multiplier: float,
        softcap: float | None,
        first_id: int = 0,
        group: Group | None = None,
    ) -> tuple[Tensor, Tensor]:
        fits = targets.shape == logits.shape[:1] and (weights is None or weights.shape == targets.shape)
        if softcap or group or not (fits and covered(logits) and logits.stride(1) == 1):
            return NotImplemented
        logprobs = logits.new_empty(len(logits), dtype=torch.float32)
        by_row = targets.long().contiguous(), None if weights is None else weights.float().contiguous()
        self.library.call("cross_entropy", logits, *by_row, logprobs, float(multiplier))
        return logits[:0] if weights is None else logits, logprobs

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        spans: Spans,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        dropout: float = 0.0,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if softcap or dropout or not covered(query, key, value):
            return NotImplemented
        if not _fit(query, key, value, spans) or (sinks is not None and sinks.shape != query.shape[1:2]):
            raise ValueError(f"queries {list(query.shape)}, keys {list(key.shape)} and spans do not match")
        window = int(min(window or NO_WINDOW, NO_WINDOW))
        ahead = torch.tensor(spans.ahead) if spans.bidirectional else None
        sinks = None if sinks is None else sinks.float().contiguous()
        layout = (
            spans.offsets,
            spans.key_offsets,
            spans.key_rows,
            ahead,
            query.shape[2],
            value.shape[2],
            window,
        )
        if not (
            torch.is_grad_enabled()
            and any(x is not None and x.requires_grad for x in (query, key, value, sinks))
        ):
            output = query.new_empty((*query.shape[:2], value.shape[2]))
            operands = (*map(as_rows, (query, key, value, output)), None, sinks, *layout)
            self.library.call("attention", operands, float(scale))
            return output
        return _Attention.apply(self.library, query, key, value, sinks, layout, float(scale))

    def _sum(self, operands: tuple[Tensor, ...], into: Tensor | None = None) -> Tensor:
        shape, inner, terms = (operands[0].shape[0], operands[1].shape[1]), 0, []
        result = operands[0].new_empty(shape) if into is None else into
        fits = result.shape == shape and covered(result, *operands)
        for left, right in zip(operands[::2], operands[1::2], strict=True):
            (rows, length), (depth, columns) = left.shape, right.shape
            if length != depth or (rows, columns) != shape or not fits:
                raise ValueError(f"cannot multiply {[(each.dtype, *each.shape) for each in operands]}")
            terms += [as_rows(left), right if 1 in right.stride() else right.contiguous()]
            inner += depth
        if not inner:
            return result.zero_() if into is None else into
        would_round = result.dtype != torch.float32 and inner > DEPTH
        partial = result.new_empty(shape, dtype=torch.float32) if would_round else result
        adds, count = int(into is not None), len(terms) // 2
        self.library.call("sum_products", (result, partial, adds, count), tuple(terms))
        return result

    def _norm(
        self, x: Tensor, weight: Tensor, eps: float, residual: Tensor | None = None
    ) -> tuple[Tensor, ...]:
        output, inverse = x.new_empty(x.shape), x.new_empty((len(x), 1), dtype=torch.float32)
        added, total = (None, None) if residual is None else (as_rows(residual), x.new_empty(x.shape))
        self.library.call("rms_norm", as_rows(x), added, total, weight, output, inverse, eps)
        return (output, inverse) if total is None else (output, inverse, total)

    def _norm_backward(
        self,
        grad: Tensor,
        x: Tensor,
        inverse: Tensor,
        weight: Tensor,
        trained: bool,
        of_total: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        of_weight = (x * inverse).mul_(grad).sum(0).to(weight.dtype) if trained else None
        of_x, besides = x.new_empty(x.shape), None if of_total is None else as_rows(of_total)
        self.library.call("rms_norm_backward", as_rows(grad), as_rows(x), weight, inverse, besides, of_x)
        return of_x, of_weight

    def _turn(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        output = x.new_empty(x.shape)
        self.library.call("rotate", *map(as_rows, (x, cos, sin, output)))
        return output

    def _gate(self, gate: Tensor, up: Tensor) -> Tensor:
        output = gate.new_empty(gate.shape)
        self.library.call("swiglu", as_rows(gate), as_rows(up), output)
        return output

    def _gate_backward(
        self, grad: Tensor, gate: Tensor, up: Tensor, output: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        results = gate.new_empty(gate.shape), up.new_empty(up.shape)
        self.library.call("swiglu_backward", *map(as_rows, (grad, gate, up)), *results, output)
        return results


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        library: Library,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        layout: Any,
        scale: float,
    ) -> Tensor:
        output = query.new_empty((*query.shape[:2], value.shape[2]))
        log_sums = query.new_empty(query.shape[:2], dtype=torch.float32)
        library.call(
            "attention", (*map(as_rows, (query, key, value, output)), log_sums, sinks, *layout), scale
        )
        ctx.save_for_backward(query, key, value, output, log_sums, sinks)
        ctx.settings = library, layout, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        library, layout, scale = ctx.settings
        *saved, sinks = ctx.saved_tensors
        query, key, value, output, log_sums = saved
        of_sinks = sink_gradient(sinks, grad, output, log_sums) if ctx.needs_input_grad[4] else None
        results = [x.new_empty(x.shape) for x in (query, key, value)]
        sums = key.shape[1] + library.threads() - 1, len(key) * (key.shape[2] + value.shape[2])
        partial = key.new_empty(sums, dtype=torch.float32)
        gradients = tuple(map(as_rows, (grad, *results)))
        library.call("attention_backward", (*map(as_rows, saved), sinks, *layout), gradients, partial, scale)
        return None, *results, of_sinks, None, None


def covered(*tensors: Tensor) -> bool:
    return {tensor.dtype for tensor in tensors} <= DTYPES


def _fit(query: Tensor, key: Tensor, value: Tensor, spans: Spans) -> bool:
    ends = list(accumulate(spans.lengths))
    (queries, heads, size), (keys, key_heads, key_size) = query.shape, key.shape
    return (
        (queries, size) == (sum(spans.lengths), key_size)
        and heads % key_heads == 0
        and key.shape[:2] == value.shape[:2]
        and all(run.stop <= ends[bisect(ends, run.start, hi=len(ends) - 1)] for run in spans.bidirectional)
        and all(own <= seen for own, seen in zip(spans.lengths, spans.key_lengths, strict=True))
        and spans.key_end <= keys
    )


def as_rows(x: Tensor) -> Tensor:
    """As a matrix in which a row's elements are adjacent."""
    x = x.flatten(1) if x.ndim > 2 else x
    return x if x.stride(1) == 1 else x.contiguous()
