"""Kernels for CPUs. Those in C++ are for x86, and are compiled on first use."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from trimtab.device.cpu import Cpu
from trimtab.kernels import Loaders, matmul
from trimtab.kernels.cpu import recurrence
from trimtab.kernels.cpu.adapted import adapted, adapted_backward
from trimtab.kernels.cpu.grouped import grouped_products, widened_outer
from trimtab.kernels.cpu.library import SWITCH, Library, open_library
from trimtab.kernels.cpu.native import DTYPES, Native
from trimtab.kernels.cpu.products import onednn_matmul, routed, widened


def offered(device: Cpu, dtype: torch.dtype, planned_threads: int | None = None) -> Loaders:
    amd = device.is_amd
    # torch sends fp32 to MKL, which leaves AVX-512 unused on AMD's CPUs and runs at half oneDNN's speed.
    prefer_onednn = (
        amd and torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
    )
    offered: dict[str, Callable[..., Any]] = {}
    if emulated := not device.multiplies(dtype):
        offered["matmul"] = widened(onednn_matmul if prefer_onednn else torch.mm)
        offered["grouped_outer"] = widened_outer
    elif dtype == torch.float32 and prefer_onednn:
        offered["matmul"] = onednn_matmul
    if dtype in DTYPES and isinstance(library := open_library(), Library):
        library = library.planned_for(planned_threads)
        names = ["rms_norm", "add_rms_norm", "rotate", "swiglu", "swiglu_backward", "attention"]
        # With native bf16 it does not lower the true peak, and a plan that counts on it is 5% too low.
        names += ["cross_entropy"] if emulated or dtype == torch.float32 else []
        # Products in native bf16 stay with torch's library.
        names += ["matmul", "products"] if emulated else ["products"] if dtype == torch.float32 else []
        offered |= {name: getattr(Native(library), name) for name in names}
        offered |= recurrence.kernels(library)
        if emulated or dtype == torch.float32:
            offered["grouped_products"] = partial(grouped_products, library)
        if dtype == torch.float32:
            offered["matmul"] = routed(Native(library), amd, offered.get("matmul", matmul))
            offered |= {each.__name__: partial(each, library) for each in (adapted, adapted_backward)}
    return {name: partial(offered.__getitem__, name) for name in offered}


def missing() -> list[str]:
    if isinstance(why := open_library(), Library) or not why:
        return []
    return [
        f"The CPU kernels are off, so steps are slower: {why}. Install g++ or clang, or name one in CXX. "
        f"{SWITCH}=0 goes without them quietly."
    ]
