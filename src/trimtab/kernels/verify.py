"""Compare a device's own kernels with the portable ops, on that device, before a job relies on them."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trimtab.device import Device
from trimtab.kernels import Kernel, Kernels, Loaders, candidates, cpu, cuda, npu, portable_kernels
from trimtab.kernels.dispatch import PORTABLE, Dispatcher
from trimtab.kernels.trials import TRIALS, Samples, Trial

BACK_ENDS: dict[str, Callable[..., Loaders]] = {"cpu": cpu.offered, "cuda": cuda.offered, "npu": npu.offered}

# Of the largest error, over the largest value. A wrong argument costs ten times the loosest.
TOLERANCE = {torch.float32: 2e-4, torch.float16: 5e-3, torch.bfloat16: 3e-2}
_OVERWRITTEN = {"matmul": 2, "cross_entropy": 0}  # the only arguments that are there to be changed


@dataclass(frozen=True)
class Verdict:
    name: str  # a field of Kernels
    candidate: str
    label: str  # the name, with the candidate's if the back end gave it one
    kernel: Kernel | None = None  # if it is trusted
    fault: str = ""  # if it is not: what follows "The kernel"


def trusted_kernels(
    device: Device, dtype: torch.dtype, unused: Collection[str] = ()
) -> tuple[Kernels, list[str]]:
    """The kernels to run with, and a warning for each of the device's that gave way to the next choice.

    Operations and candidates in `unused` are left out with no trial, which may have to compile.
    """
    kernels = portable_kernels(device.traits.fused_attention)
    warnings, verdicts = missing_kernels(device), judge_kernels(device, dtype, unused)
    for name in dict.fromkeys(verdict.name for verdict in verdicts):
        own = [verdict for verdict in verdicts if verdict.name == name]
        trusted = {verdict.candidate: verdict.kernel for verdict in own if verdict.kernel}
        chosen, instead = (
            getattr(kernels, name),
            f"{next(iter(trusted))} kernel" if trusted else "portable op",
        )
        warnings += [
            f"The {verdict.label} kernel of {device.name} {verdict.fault}. The {instead} runs instead."
            for verdict in own
            if verdict.fault
        ]
        # torch's fused attention may call the very kernel that just failed.
        if name == "attention" and len(trusted) < len(own) and _fault(name, chosen, device, dtype):
            chosen = portable_kernels(fused_attention=False).attention
        kernels = replace(kernels, **{name: Dispatcher(trusted | {PORTABLE: chosen}) if trusted else chosen})
    return kernels, warnings


def offered(device: Device, dtype: torch.dtype) -> Loaders:
    return BACK_ENDS[device.traits.kind](device, dtype)


def missing_kernels(device: Device) -> list[str]:
    """Warnings about kernels that a better equipped machine would offer."""
    return cpu.missing() if device.traits.kind == "cpu" else []


def judge_kernels(device: Device, dtype: torch.dtype, unused: Collection[str] = ()) -> list[Verdict]:
    verdicts = []
    for name, offer in offered(device, dtype).items():
        for candidate, load in candidates(offer, device.traits.kind).items():
            if name in unused or candidate in unused:
                continue
            verdict = Verdict(name, candidate, name if callable(offer) else f"{name} ({candidate})")
            try:
                with torch.inference_mode(False):  # a loader's tensors may be saved for backward
                    kernel = load()
            except Exception as error:
                verdicts.append(replace(verdict, fault=f"is missing ({summary(error)})"))
            else:
                fault = _fault(name, kernel, device, dtype)
                verdicts.append(replace(verdict, kernel=None if fault else kernel, fault=fault))
    return verdicts


class _WrongResultError(Exception):
    pass


def _fault(name: str, kernel: Kernel, device: Device, dtype: torch.dtype) -> str:
    """Empty if the kernel is right in every trial that it accepts."""
    # Unfused and in fp32, so that the reference shares neither code nor rounding with the kernel.
    reference = getattr(portable_kernels(fused_attention=False), name)
    accepted = False
    try:
        with torch.inference_mode(False), torch.enable_grad():
            for trial in TRIALS[name](Samples(device.torch_device, dtype)):
                changes = _OVERWRITTEN.get(name) if len(trial) > 2 else None
                if actual := _outcome(kernel, trial, changes):
                    _compare(actual, _outcome(reference, tuple(map(_widened, trial)), changes), dtype)
                    accepted = True
    except _WrongResultError as wrong:
        return str(wrong)
    except Exception as error:
        return f"failed ({summary(error)})"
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
    if isinstance(result, tuple):  # a recurrence's outputs and its last state
        result = torch.cat([part.flatten().to(result[0].dtype) for part in result])
    outcome = {"result": result.detach()}
    if changes:
        outcome["sum in place"] = arguments[changes]
    if leaves := {i: x for i, x in enumerate(trial) if isinstance(x, Tensor) and x.requires_grad}:
        incoming = Samples(result.device, result.dtype, seed=1).normal(*result.shape)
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
        if not error <= TOLERANCE[dtype]:  # NaN too
            raise _WrongResultError(f"disagrees with the portable op (its {name} is off by {error:.2%})")


def _widened(argument: Any) -> Any:
    if isinstance(argument, Tensor) and argument.is_floating_point():
        return argument.detach().float().requires_grad_(argument.requires_grad)
    return torch.float32 if isinstance(argument, torch.dtype) else argument


def summary(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
