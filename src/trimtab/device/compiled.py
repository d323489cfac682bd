"""Norm, rotary embedding and gated activation, fused by torch.compile.

Forward and backward are compiled apart, on detached tensors. A graph then serves every grad mode and every
token count, what is saved for backward is ours to choose, and a recomputed pass saves what the first did.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trimtab.device.differentiable import Kernel, RmsNorm, Rotation, SwiGlu

# Dtypes, strides and a single key head each need a graph. Past the limit, new cases run unfused.
_RECOMPILE_LIMIT = 32


def load_rms_norm(backend: str = "inductor") -> Kernel:
    forward, backward = _compile(_norm, backend), _compile(_norm_backward, backend)

    def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return NotImplemented if len(x) < 2 else RmsNorm.apply(forward, backward, x, weight, eps)

    return rms_norm


def load_rotate(backend: str = "inductor") -> Kernel:
    turn = _compile(_turn, backend)

    def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return NotImplemented if len(x) < 2 else Rotation.apply(turn, x, cos, sin)

    return rotate


def load_swiglu(backend: str = "inductor") -> Kernel:
    forward, backward = _compile(_gate, backend), _compile(_gate_backward, backend)

    def swiglu(gate: Tensor, up: Tensor) -> Tensor:
        return NotImplemented if len(gate) < 2 else SwiGlu.apply(forward, backward, gate, up)

    return swiglu


def _compile(function: Callable[..., Any], backend: str) -> Callable[..., Any]:
    """Sizes 0 and 1 would each get graphs of their own, which is why the kernels decline them."""
    options: dict[str, Any] = {"dynamic": True, "backend": backend}
    if "recompile_limit" in inspect.signature(torch.compile).parameters:  # older versions allow 8
        options["recompile_limit"] = _RECOMPILE_LIMIT
    compiled = torch.compile(function, **options)
    return lambda *values: compiled(*(x.detach() if isinstance(x, Tensor) else x for x in values))


def _norm(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    wide = x.float()
    inverse = (wide.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (wide * inverse * weight).to(x.dtype), inverse


def _norm_backward(
    grad: Tensor, x: Tensor, inverse: Tensor, weight: Tensor, trains_weight: bool
) -> tuple[Tensor, Tensor | None]:
    unit, scaled = x * inverse, grad.float() * weight
    grad_x = (scaled - unit * (scaled * unit).mean(-1, keepdim=True)) * inverse
    return grad_x.to(x.dtype), (grad * unit).sum(0).to(weight.dtype) if trains_weight else None


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    wide, half = x.float(), x.shape[-1] // 2
    partners = torch.cat([-wide[..., half:], wide[..., :half]], dim=-1)
    return (wide * cos[:, None] + partners * sin[:, None]).to(x.dtype)


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    wide = gate.float()
    return (wide * wide.sigmoid() * up).to(gate.dtype)


def _gate_backward(grad: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    wide = gate.float()
    share = wide.sigmoid()
    slope = share * (1 + wide * (1 - share))
    return (slope * up * grad).to(gate.dtype), (wide * share * grad).to(up.dtype)
