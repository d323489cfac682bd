"""Compare a device's own kernels with the portable ops, on that device, before a job relies on them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trimtab.batch import Spans
from trimtab.device import Device
from trimtab.ops.kernels import Kernels, portable_kernels

Kernel = Callable[..., Tensor]
Trial = tuple[Any, ...]  # a call's arguments; gradients are compared for the tensors that require them

# Of the largest error, over the largest value. A wrong argument costs ten times the loosest.
_TOLERANCE = {torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}


@dataclass(frozen=True)
class Verdict:
    name: str  # a field of Kernels
    kernel: Kernel | None = None  # if it is trusted
    fault: str = ""  # if it is not: what follows "The kernel"


def trusted_kernels(device: Device, dtype: torch.dtype) -> tuple[Kernels, list[str]]:
    """The kernels to run with, and a warning for each of the device's that gave way to the portable op."""
    kernels = portable_kernels(device.traits.fused_attention)
    warnings = device.missing_kernels()
    for verdict in judge_kernels(device, dtype):
        chosen = getattr(kernels, verdict.name)
        if verdict.kernel:
            chosen = with_fallback(verdict.kernel, chosen)
        else:
            warnings.append(
                f"The {verdict.name} kernel of {device.name} {verdict.fault}. The portable op runs instead."
            )
            # torch's fused attention may call the very kernel that just failed.
            if verdict.name == "attention" and _fault("attention", chosen, device, dtype):
                chosen = portable_kernels(fused_attention=False).attention
        kernels = replace(kernels, **{verdict.name: chosen})
    return kernels, warnings


def judge_kernels(device: Device, dtype: torch.dtype) -> list[Verdict]:
    verdicts = []
    for name, load in device.kernels(dtype).items():
        try:
            with torch.inference_mode(False):  # a loader's tensors may be saved for backward
                kernel = load()
        except Exception as error:
            verdicts.append(Verdict(name, fault=f"is missing ({_summary(error)})"))
        else:
            fault = _fault(name, kernel, device, dtype)
            verdicts.append(Verdict(name, None if fault else kernel, fault))
    return verdicts


def with_fallback(kernel: Kernel, portable: Kernel) -> Kernel:
    def call(*args: Any, **kwargs: Any) -> Tensor:
        result = kernel(*args, **kwargs)
        return portable(*args, **kwargs) if result is NotImplemented else result

    return call


class _WrongResultError(Exception):
    pass


def _fault(name: str, kernel: Kernel, device: Device, dtype: torch.dtype) -> str:
    """Empty if the kernel is right in every trial that it accepts."""
    # Unfused and in fp32, so that the reference shares neither code nor rounding with the kernel.
    reference = getattr(portable_kernels(fused_attention=False), name)
    accepted = False
    try:
        with torch.inference_mode(False), torch.enable_grad():
            for trial in _TRIALS[name](_Samples(device.torch_device, dtype)):
                # Of all arguments, only matmul's `into` is there to be changed.
                changes = 2 if name == "matmul" and len(trial) > 2 else None
                if actual := _outcome(kernel, trial, changes):
                    _compare(actual, _outcome(reference, tuple(map(_widened, trial)), changes), dtype)
                    accepted = True
    except _WrongResultError as wrong:
        return str(wrong)
    except Exception as error:
        return f"failed ({_summary(error)})"
    return "" if accepted else "declined every trial"


def _outcome(kernel: Kernel, trial: Trial, changes: int | None) -> dict[str, Tensor]:
    """The result and the gradients, by name. Empty if the kernel declines."""
    arguments = list(trial)
    if changes is not None:
        arguments[changes] = trial[changes].clone()
    # Pairs of a tensor and its values before the call.
    watched = [(x, x.detach().clone()) for x in trial if isinstance(x, Tensor)]
    result = kernel(*arguments)
    if result is NotImplemented:
        return {}
    outcome = {"result": result.detach()}
    if changes is not None:
        outcome["sum in place"] = arguments[changes]
    if leaves := {i: x for i, x in enumerate(trial) if isinstance(x, Tensor) and x.requires_grad}:
        incoming = _Samples(result.device, result.dtype, seed=1).normal(*result.shape)
        watched.append((incoming, incoming.clone()))
        gradients = torch.autograd.grad(result, list(leaves.values()), incoming)
        outcome |= {f"gradient of argument {i + 1}": grad for i, grad in zip(leaves, gradients, strict=True)}
    if not all(torch.equal(now.detach().cpu(), before.cpu()) for now, before in watched):
        raise _WrongResultError("overwrites its inputs")
    return outcome


def _compare(actual: dict[str, Tensor], expected: dict[str, Tensor], dtype: torch.dtype) -> None:
    result, shape = actual["result"], expected["result"].shape
    if (result.dtype, result.shape) != (dtype, shape):
        raise _WrongResultError(f"returns {result.dtype} {list(result.shape)}, not {dtype} {list(shape)}")
    for name, truth in expected.items():
        error = ((actual[name].cpu().float() - truth.cpu()).abs().max() / truth.cpu().abs().max()).item()
        if not error <= _TOLERANCE[dtype]:  # NaN too
            raise _WrongResultError(f"disagrees with the portable op (its {name} is off by {error:.2%})")


def _widened(argument: Any) -> Any:
    if isinstance(argument, Tensor) and argument.is_floating_point():
        return argument.detach().float().requires_grad_(argument.requires_grad)
    return torch.float32 if isinstance(argument, torch.dtype) else argument


def _summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


class _Samples:
    """Random tensors from a generator of their own, so that the job's random numbers stay as they are."""

    def __init__(self, device: torch.device, dtype: torch.dtype, seed: int = 0) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, spread: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        values = torch.randn(shape, generator=self.generator) * spread
        return values.to(dtype or self.dtype).to(self.device)

    def leaf(self, *shape: int, spread: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        return self.normal(*shape, spread=spread, dtype=dtype).requires_grad_()


def _matmul_trials(draw: _Samples) -> Iterator[Trial]:
    # Every side is above 64, below which a kernel may leave the product to torch.
    yield draw.normal(67, 96), draw.normal(80, 96).t()
    yield draw.normal(96, 67).t(), draw.normal(96, 80)
    yield draw.normal(67, 96), draw.normal(96, 80), draw.normal(67, 80, spread=10)


def _products_trials(draw: _Samples) -> Iterator[Trial]:
    yield draw.normal(19, 700), draw.normal(70, 700).t(), draw.normal(19, 5, spread=10), draw.normal(5, 70)


def _dequantize_trials(draw: _Samples) -> Iterator[Trial]:
    every_byte = torch.randperm(384, generator=draw.generator).remainder(256).to(torch.uint8).view(6, 64)
    for kind in ("nf4", "fp4"):
        yield every_byte.to(draw.device), draw.normal(6, 2, dtype=torch.float32).abs(), kind, draw.dtype


def _rms_norm_trials(draw: _Samples) -> Iterator[Trial]:
    # eps is as large as the mean square, or a kernel that ignored it would pass.
    yield draw.leaf(19, 128, spread=0.1), draw.leaf(128), 1e-2
    yield draw.leaf(19, 3, 64, spread=300), draw.normal(64), 1e-6  # these squares overflow in fp16
    if draw.dtype != torch.float32:
        yield draw.leaf(19, 128, spread=0.1), draw.leaf(128, dtype=torch.float32), 1e-2


def _rotate_trials(draw: _Samples) -> Iterator[Trial]:
    angles = draw.normal(19, 32, spread=3, dtype=torch.float32).repeat(1, 2)
    yield draw.leaf(19, 3, 64), angles.cos().to(draw.dtype), angles.sin().to(draw.dtype)


def _swiglu_trials(draw: _Samples) -> Iterator[Trial]:
    yield draw.leaf(19, 96, spread=2), draw.leaf(19, 96)
    yield tuple(half.detach().requires_grad_() for half in draw.normal(23, 192, spread=2).chunk(2, dim=-1))


def _attention_trials(draw: _Samples) -> Iterator[Trial]:
    spans = Spans.of((21, 1, 11), draw.device)
    # No scale is 1 or the usual size ** -0.5. A size of 100 is not a multiple of 8.
    for kv_heads, size, window, softcap in [
        (2, 64, None, None),
        (2, 64, 3, None),
        (6, 100, None, None),
        (2, 64, None, 1.0),
    ]:
        query, key, value = (draw.leaf(33, heads, size) for heads in (6, kv_heads, kv_heads))
        yield query, key, value, spans, 0.2, window, softcap
    # Two spans that go on from parts of a prefix.
    tree = Spans.of((6, 9), draw.device, [(range(18), range(18, 24)), (range(7), range(24, 33))])
    for window in (None, 11):
        yield draw.leaf(15, 6, 64), draw.leaf(33, 2, 64), draw.leaf(33, 2, 64), tree, 0.2, window, None


_TRIALS = {
    "matmul": _matmul_trials,
    "products": _products_trials,
    "dequantize": _dequantize_trials,
    "rms_norm": _rms_norm_trials,
    "rotate": _rotate_trials,
    "swiglu": _swiglu_trials,
    "attention": _attention_trials,
}
