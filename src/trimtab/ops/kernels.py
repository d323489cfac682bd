"""The operations that a device may replace, with their portable versions as defaults."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain

from torch import Tensor

from trimtab.ops import attention, elementwise, four_bit


def matmul(left: Tensor, right: Tensor, into: Tensor | None = None) -> Tensor:
    """`left @ right` for matrices of one dtype and any strides, added to `into` if that is given."""
    return left @ right if into is None else into.addmm_(left, right)


def products(*operands: Tensor) -> Tensor:
    """`a @ b + c @ d + ...`"""
    total = operands[0] @ operands[1]
    for left, right in zip(operands[2::2], operands[3::2], strict=True):
        total.addmm_(left, right)
    return total


@dataclass(frozen=True)
class Kernels:
    """`matmul`, `products` and `dequantize` run inside autograd functions; the others must be differentiable."""

    matmul: Callable[..., Tensor] = matmul
    products: Callable[..., Tensor] = products
    dequantize: Callable[..., Tensor] = four_bit.dequantize
    rms_norm: Callable[..., Tensor] = elementwise.rms_norm
    rotate: Callable[..., Tensor] = elementwise.rotate
    swiglu: Callable[..., Tensor] = elementwise.swiglu
    attention: Callable[..., Tensor] = attention.span_attention

    def summed(self, terms: Iterable[tuple[Tensor, Tensor]]) -> Tensor:
        """The sum of the pairs' products. Without a kernel for that, a pair is dropped before the next is made."""
        if self.products is not products:
            operands = list(chain.from_iterable(terms))
            return (self.products if len(operands) > 2 else self.matmul)(*operands)
        total = None
        for term in terms:
            total = self.matmul(*term) if total is None else self.matmul(*term, total)
            del term
        assert total is not None
        return total


def portable_kernels(fused_attention: bool) -> Kernels:
    return Kernels(attention=attention.span_attention if fused_attention else attention.blocked_attention)
