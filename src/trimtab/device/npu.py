"""Huawei Ascend NPUs, through torch_npu."""

import os
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trimtab.device import faults
from trimtab.device.accelerator import Accelerator, allocator_is_configured, one_line
from trimtab.device.base import SpanLayout, Traits
from trimtab.device.differentiable import Rotation
from trimtab.device.monitor import hides_all
from trimtab.errors import TrimtabError

PRODUCT = "Ascend NPU"
VISIBLE_DEVICES = "ASCEND_RT_VISIBLE_DEVICES"
MONITOR = "npu-smi info"

# The 310s and the first 910s. A plain "910B" is one of those; 910B1 to 910B4 are the Atlas A2.
_EARLY_CHIP = re.compile(r"Ascend(310|910(Premium|Pro)?[AB]?$)")

# Limits of npu_fusion_attention.
_MASK_SIDE = 2048
_MOST_SPANS = 1024
_MOST_TOKENS = 2**20
_CAUSAL_MODE, _BAND_MODE = 3, 4


def traits_of(chip: str) -> Traits:
    """By the name that torch_npu gives the chip, such as Ascend910B2."""
    modern = not _EARLY_CHIP.search(chip)
    return Traits(
        kind="npu",
        bf16=modern,
        auto_dtype="bf16" if modern else "fp16",
        fused_attention=modern,
        fused_adamw=False,
        logit_elements=2**27 if modern else 2**26,
        bad_scatter_sizes=(3, 5, 6, 7),
    )


def explain(text: str) -> str | None:
    return faults.advice(text, faults.ASCEND)


def hardware_present(root: Path = Path("/")) -> bool:
    """Whether the system has an NPU for us, whatever torch makes of it."""
    return any(root.glob("dev/davinci[0-9]*"))


def count_devices() -> int:
    """0 if there is no NPU or the user hid them all. Raises if there is one that torch cannot use."""
    present = hardware_present()
    if hides_all(VISIBLE_DEVICES) or not (present or sys.modules.get("torch_npu")):
        return 0
    release = torch.__version__.split("+")[0]
    try:
        import torch_npu

        count = torch_npu.npu.device_count() if torch_npu.npu.is_available() else 0
    except Exception as error:
        if not present:
            return 0
        if isinstance(error, ModuleNotFoundError) and error.name == "torch_npu":
            raise TrimtabError(
                "This machine has an Ascend NPU, but torch_npu is not installed.\n"
                f"Install CANN, then run: pip install 'torch_npu=={release}.*'"
            ) from error
        raise TrimtabError(
            f"This machine has an Ascend NPU, but torch_npu does not load: {one_line(error)}\n"
            "Install CANN and source its set_env.sh (under /usr/local/Ascend). torch_npu must be version "
            f"{release}, like torch, and torch must be a CPU build."
        ) from error
    if present and not count:
        listed = os.environ.get(VISIBLE_DEVICES)
        raise TrimtabError(
            f"This machine has an Ascend NPU, but torch_npu finds none.\nCheck that {MONITOR} works"
            + (f" and lists {VISIBLE_DEVICES}={listed}" if listed else "")
            + ", that the driver suits this CANN, and that this user may open /dev/davinci*."
        )
    return count


class Npu(Accelerator):
    backend = "hccl"

    def __init__(self, index: int = 0) -> None:
        import torch_npu

        super().__init__(torch_npu.npu, "npu", index)
        self._ops = torch_npu
        self.traits = traits_of(self.name)
        self._early = bool(_EARLY_CHIP.search(self.name))
        # Every pack has another size, and the JIT would compile each operator again for each.
        torch_npu.npu.set_compile_mode(jit_compile=False)
        if not self._early and not allocator_is_configured("PYTORCH_NPU_ALLOC_CONF"):
            with suppress(AttributeError, RuntimeError):  # it only lessens fragmentation
                torch_npu.npu.memory._set_allocator_settings("expandable_segments:True")

    def kernels(self, dtype: torch.dtype) -> dict[str, Callable[[], Callable[..., Any]]]:
        if self._early:
            return {}
        return {
            "rms_norm": lambda: partial(_rms_norm, self._ops.npu_rms_norm),
            "rotate": lambda: partial(_rotate, self._ops.npu_rotary_mul),
            "swiglu": lambda: partial(_swiglu, self._ops.npu_swiglu),
            "attention": lambda: partial(_attention, self._ops.npu_fusion_attention, self._causal_mask()),
        }

    def _causal_mask(self) -> Tensor:
        """One size serves every length. True hides; without a mask the kernel is not causal in any mode."""
        return torch.ones(_MASK_SIDE, _MASK_SIDE, dtype=torch.bool).triu(1).to(self.torch_device)

    def saturated(self) -> bool:
        status = self._runtime.utils
        if status.is_support_inf_nan() or not status.get_npu_overflow_flag():
            return False
        status.clear_npu_overflow_flag()
        return True

    def limits(self) -> list[str]:
        limits = ["HCCL has no reduce-scatter in groups of 3, 5, 6 or 7 cards."]
        if self._early:
            limits += [
                "No bf16: model.dtype=auto means fp16, with a loss scale.",
                "No fused attention, norm, RoPE or SwiGLU: the slower, portable ops run instead.",
            ]
        if "310" in self.name:
            limits.append("Made for inference: CANN may lack operators that training needs.")
        return limits

    def is_out_of_memory(self, error: BaseException) -> bool:
        return super().is_out_of_memory(error) or any(
            sign in str(error) for sign in faults.NPU_OUT_OF_MEMORY.signs
        )

    def explain(self, error: BaseException) -> str | None:
        return explain(str(error))


def _rms_norm(kernel: Callable[..., Any], x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # The kernel takes one dtype, and rounding an fp32 weight would change the model.
    if weight.dtype != x.dtype or not x.numel():
        return NotImplemented
    return kernel(x, weight, epsilon=eps)[0]


def _swiglu(kernel: Callable[..., Tensor], gate: Tensor, up: Tensor) -> Tensor:
    return kernel(torch.cat([gate, up], dim=-1), dim=-1) if gate.numel() else NotImplemented


def _rotate(kernel: Callable[..., Tensor], x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    tokens, heads, size = x.shape
    if cos.dtype != x.dtype or not tokens or heads >= 1000 or size >= 896:
        return NotImplemented

    def turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        # Only the four-dimensional layouts are in every release. Autograd forbids changing a view made here.
        return kernel(x[None], cos[None, :, None], sin[None, :, None])[0].detach()

    return Rotation.apply(turn, x, cos, sin)


def _attention(
    kernel: Callable[..., Any],
    mask: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: SpanLayout,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    _, heads, size = query.shape
    alike = query.dtype == key.dtype == value.dtype and key.shape == value.shape
    # Dropout is declined because the start-up check cannot compare random results.
    if softcap or dropout or not alike or sum(spans.key_lengths) > _MOST_TOKENS or heads > 256 or size > 768:
        return NotImplemented
    reach = {"sparse_mode": _CAUSAL_MODE}
    if window and window < max(spans.key_lengths):
        reach = {"sparse_mode": _BAND_MODE, "pre_tockens": window - 1, "next_tockens": 0}

    def attend(q: Tensor, k: Tensor, v: Tensor, call: slice) -> Tensor:
        return kernel(
            q,
            k,
            v,
            heads,
            "TND",
            atten_mask=mask,
            scale=scale,
            actual_seq_qlen=list(accumulate(spans.lengths[call])),
            actual_seq_kvlen=list(accumulate(spans.key_lengths[call])),
            **reach,
        )[0]

    key, value = spans.gathered(key), spans.gathered(value)  # both modes align queries with the last keys
    calls = [slice(start, start + _MOST_SPANS) for start in range(0, len(spans.lengths), _MOST_SPANS)]
    if len(calls) == 1:
        return attend(query, key, value, calls[0])
    sized = (query, spans.lengths), (key, spans.key_lengths), (value, spans.key_lengths)
    parts = [x.split([sum(lengths[call]) for call in calls]) for x, lengths in sized]
    return torch.cat([attend(*call) for call in zip(*parts, calls, strict=True)])
