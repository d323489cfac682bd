"""The CPU: its matmuls, and memory as the operating system counts it."""

import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trimtab.device.base import Device, Traits
from trimtab.device.host import free_host_bytes, peak_resident_bytes
from trimtab.device.native.kernels import DTYPES, FEW_ROWS, Native
from trimtab.device.native.library import SWITCH, Library, open_library

# auto is fp32 even where bf16 is faster, so that a default job's result does not depend on the CPU's make.
TRAITS = Traits(
    kind="cpu", bf16=True, auto_dtype="fp32", fused_attention=True, fused_adamw=True, logit_elements=2**23
)
WIDENED_ELEMENTS = 2**22  # of the right operand, converted at a time
CACHED_ELEMENTS = 2**18
THIN = 64  # a product with a side this short is bound by memory, and gains nothing from oneDNN

Matmul = Callable[..., Tensor]


class Cpu(Device):
    traits = TRAITS
    backend = "gloo"

    def __init__(self) -> None:
        self.torch_device = torch.device("cpu")
        self._description = _description()
        models = [line for line in self._description.splitlines() if line.startswith("model name")]
        self.name = models[0].partition(":")[2].strip() if models else platform.machine()

    def multiplies(self, dtype: torch.dtype) -> bool:
        """Whether this CPU has instructions for products in `dtype`. Emulation is 9 to 38 times slower."""
        if dtype == torch.float32:
            return True
        if not torch.backends.mkldnn.is_available():
            return False
        flags = set(self._description.split())
        if dtype == torch.bfloat16:
            return bool(flags & {"avx512_bf16", "bf16"}) and torch.ops.mkldnn._is_mkldnn_bf16_supported()
        return "avx512_fp16" in flags and torch.ops.mkldnn._is_mkldnn_fp16_supported()

    def kernels(self, dtype: torch.dtype) -> dict[str, Callable[[], Callable[..., Any]]]:
        amd = "AuthenticAMD" in self._description
        # torch sends fp32 to MKL, which leaves AVX-512 unused on AMD's CPUs and runs at half oneDNN's speed.
        prefer_onednn = (
            amd
            and torch.backends.mkldnn.is_available()
            and torch.backends.cpu.get_cpu_capability() == "AVX512"
        )
        offered: dict[str, Callable[..., Any]] = {}
        if emulated := not self.multiplies(dtype):
            offered["matmul"] = widened(onednn_matmul if prefer_onednn else torch.mm)
        elif dtype == torch.float32 and prefer_onednn:
            offered["matmul"] = onednn_matmul
        if dtype in DTYPES and isinstance(library := open_library(), Library):
            names = ["rms_norm", "rotate", "swiglu", "attention"]
            # Most single fp32 products stay with torch's library, which is as fast, and so does native bf16.
            names += ["matmul", "products"] if emulated else ["products"] if dtype == torch.float32 else []
            offered |= {name: getattr(Native(library), name) for name in names}
            if amd and dtype == torch.float32:
                offered.setdefault("matmul", where_wide(Native(library).matmul))
        return {name: partial(offered.__getitem__, name) for name in offered}

    def missing_kernels(self) -> list[str]:
        if isinstance(why := open_library(), Library) or not why:
            return []
        return [
            f"The CPU kernels are off, so steps are slower: {why}. Install g++ or clang, or name one in CXX. "
            f"{SWITCH}=0 goes without them quietly."
        ]

    def limits(self) -> list[str]:
        return self.missing_kernels()

    def free_bytes(self) -> int:
        return free_host_bytes()

    def peak_bytes(self) -> int:
        return peak_resident_bytes()

    def is_out_of_memory(self, error: BaseException) -> bool:
        return super().is_out_of_memory(error) or "can't allocate memory" in str(error)


def onednn_matmul(left: Tensor, right: Tensor, into: Tensor | None = None) -> Tensor:
    dense = right.is_contiguous() or right.T.is_contiguous()
    if min(*left.shape, right.shape[1]) <= THIN or not (dense and left.is_contiguous()):
        return left @ right if into is None else into.addmm_(left, right)
    product = torch.ops.mkldnn._linear_pointwise(left, right.T, None, "none", [], "")
    return product if into is None else into.add_(product)


def where_wide(multiply: Matmul) -> Matmul:
    """`multiply` for few rows against a wide weight, as in the head. On AMD's CPUs, MKL is slow at those."""

    def matmul(left: Tensor, right: Tensor, into: Tensor | None = None) -> Tensor:
        if FEW_ROWS <= len(left) < right.shape[1] and left.stride(1) == right.stride(0) == 1:
            return multiply(left, right, into)
        return left @ right if into is None else into.addmm_(left, right)

    return matmul


def widened(multiply: Matmul) -> Matmul:
    """Half-precision operands multiplied in fp32, as hardware would: only the result is rounded."""

    def matmul(left: Tensor, right: Tensor, into: Tensor | None = None) -> Tensor:
        inner, width = right.shape
        if into is not None and inner <= THIN and into.numel():
            # An adapter's term. In runs of rows that stay in the cache, it costs one pass over `into`, not four.
            rows, wide = max(1, CACHED_ELEMENTS // width), right.float()
            for place, part in zip(into.split(rows), left.float().split(rows), strict=True):
                place.copy_(place.float().addmm_(part, wide))
            return into
        if right.numel() <= WIDENED_ELEMENTS:
            product = multiply(left.float(), right.float())
        elif inner > width:
            product = left.new_zeros((left.shape[0], width), dtype=torch.float32)
            rows = max(WIDENED_ELEMENTS // width, 256)
            for part, other in zip(left.split(rows, 1), right.split(rows), strict=True):
                product += multiply(part.float(), other.float())
        else:
            product, wide = left.new_empty((left.shape[0], width)), left.float()
            columns = max(WIDENED_ELEMENTS // inner, 256)
            for place, other in zip(product.split(columns, 1), right.split(columns, 1), strict=True):
                place.copy_(multiply(wide, other.float()))
        return product.to(left.dtype) if into is None else into.add_(product.to(into.dtype))

    return matmul


def _description() -> str:
    """The first processor's entry in /proc/cpuinfo; empty where there is none."""
    try:
        return Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return ""
