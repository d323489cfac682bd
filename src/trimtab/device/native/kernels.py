"""The C++ kernels as `ops.kernels.Kernels`' fields. Every tensor is allocated here, where a plan sees it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from trimtab.device.base import SpanLayout
from trimtab.device.differentiable import RmsNorm, Rotation, SwiGlu
from trimtab.device.native.library import Library

DTYPES = (torch.float32, torch.bfloat16)
DEPTH = 640  # as in products.cpp: a longer inner dimension is summed in parts
FEW_ROWS = 8  # do not repay laying the right operand out
NO_WINDOW = 2**31 - 1


@dataclass(frozen=True)
class Native:
    """C++ trusts the shapes that it is given, so they are checked here."""

    library: Library

    def matmul(self, left: Tensor, right: Tensor, into: Tensor | None = None) -> Tensor:
        if into is not None and into.stride(1) != 1:
            return into.add_(self._sum((left, right)))
        return self._sum((left, right), into)

    def products(self, *operands: Tensor) -> Tensor:
        if operands[0].dtype == torch.float32 and len(operands[0]) < FEW_ROWS:
            return NotImplemented
        return self._sum(operands)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        if x.ndim < 2 or weight.shape != x.shape[-1:] or not _covered(x, weight):
            return NotImplemented
        return RmsNorm.apply(self._norm, self._norm_backward, x, weight.contiguous(), float(eps))

    def rotate(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        tokens, _, size = x.shape
        if size % 2 or not cos.shape == sin.shape == (tokens, size) or not _covered(x, cos, sin):
            return NotImplemented
        return Rotation.apply(self._turn, x, cos, sin)

    def swiglu(self, gate: Tensor, up: Tensor) -> Tensor:
        if gate.ndim != 2 or gate.shape != up.shape or not _covered(gate, up):
            return NotImplemented
        return SwiGlu.apply(self._gate, self._gate_backward, gate, up)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        spans: SpanLayout,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        if softcap or dropout or key.shape != value.shape or not _covered(query, key, value):
            return NotImplemented
        if not _fit(query, key, spans):
            raise ValueError(f"queries {list(query.shape)}, keys {list(key.shape)} and spans do not match")
        window = int(min(window or NO_WINDOW, NO_WINDOW))
        layout = spans.offsets, spans.key_offsets, spans.key_rows, query.shape[2], window
        return _Attention.apply(self.library, query, key, value, layout, float(scale))

    def _sum(self, operands: tuple[Tensor, ...], into: Tensor | None = None) -> Tensor:
        shape, inner, terms = (operands[0].shape[0], operands[1].shape[1]), 0, []
        result = operands[0].new_empty(shape) if into is None else into
        for left, right in zip(operands[::2], operands[1::2], strict=True):
            (rows, length), (depth, columns) = left.shape, right.shape
            if length != depth or (rows, columns) != result.shape or not _covered(left, right, result):
                raise ValueError(f"cannot multiply {[(each.dtype, *each.shape) for each in operands]}")
            terms += [_rows(left), right if 1 in right.stride() else right.contiguous()]
            inner += depth
        if not inner:
            return result.zero_() if into is None else into
        would_round = result.dtype != torch.float32 and inner > DEPTH
        partial = result.new_empty(shape, dtype=torch.float32) if would_round else result
        adds, count = int(into is not None), len(terms) // 2
        self.library.call("sum_products", (result, partial, adds, count), tuple(terms))
        return result

    def _norm(self, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        output, inverse = x.new_empty(x.shape), x.new_empty((len(x), 1), dtype=torch.float32)
        self.library.call("rms_norm", _rows(x), weight, output, inverse, eps)
        return output, inverse

    def _norm_backward(
        self, grad: Tensor, x: Tensor, inverse: Tensor, weight: Tensor, trained: bool
    ) -> tuple[Tensor, Tensor | None]:
        of_weight = (x * inverse).mul_(grad).sum(0).to(weight.dtype) if trained else None
        of_x = x.new_empty(x.shape)
        self.library.call("rms_norm_backward", _rows(grad), _rows(x), weight, inverse, of_x)
        return of_x, of_weight

    def _turn(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        output = x.new_empty(x.shape)
        self.library.call("rotate", *map(_rows, (x, cos, sin, output)))
        return output

    def _gate(self, gate: Tensor, up: Tensor) -> Tensor:
        output = gate.new_empty(gate.shape)
        self.library.call("swiglu", _rows(gate), _rows(up), output)
        return output

    def _gate_backward(self, grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
        results = gate.new_empty(gate.shape), up.new_empty(up.shape)
        self.library.call("swiglu_backward", *map(_rows, (grad, gate, up)), *results)
        return results


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, library: Library, query: Tensor, key: Tensor, value: Tensor, layout: Any, scale: float
    ) -> Tensor:
        output, log_sums = query.new_empty(query.shape), query.new_empty(query.shape[:2], dtype=torch.float32)
        library.call("attention", (*map(_rows, (query, key, value, output)), log_sums, *layout), scale)
        ctx.save_for_backward(query, key, value, output, log_sums)
        ctx.settings = library, layout, scale
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        library, layout, scale = ctx.settings
        query, key, value, _, _ = saved = ctx.saved_tensors
        results = [x.new_empty(x.shape) for x in (query, key, value)]
        partial = key.new_empty(2 * len(key) * query.shape[1] * query.shape[2], dtype=torch.float32)
        gradients = tuple(map(_rows, (grad, *results)))
        library.call("attention_backward", (*map(_rows, saved), *layout), gradients, partial, scale)
        return None, *results, None, None


def _covered(*tensors: Tensor) -> bool:
    return all(tensor.dtype in DTYPES for tensor in tensors)


def _fit(query: Tensor, key: Tensor, spans: SpanLayout) -> bool:
    (queries, heads, size), (keys, key_heads, key_size) = query.shape, key.shape
    return (
        (queries, size) == (sum(spans.lengths), key_size)
        and heads % key_heads == 0
        and all(own <= seen for own, seen in zip(spans.lengths, spans.key_lengths, strict=True))
        and all(run.stop <= keys for runs in spans.keys for run in runs)
    )


def _rows(x: Tensor) -> Tensor:
    """As a matrix in which a row's elements are adjacent."""
    x = x.flatten(1) if x.ndim > 2 else x
    return x if x.stride(1) == 1 else x.contiguous()
