"""NVIDIA GPUs."""

import inspect
import os
import shutil
import warnings
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from trimtab.device import compiled, faults
from trimtab.device.accelerator import Accelerator, allocator_is_configured, one_line
from trimtab.device.base import SpanLayout, Traits
from trimtab.device.monitor import hides_all
from trimtab.errors import TrimtabError
from trimtab.extras import how_to_install

PRODUCT = "NVIDIA GPU"
VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
MONITOR = "nvidia-smi"

_AMPERE = 8  # the first compute capability with bf16 and flash attention
_BITSANDBYTES_BLOCKS = (64, 128, 256, 512, 1024, 2048, 4096)


def traits_of(capability: int) -> Traits:
    """By the major compute capability. Before Ampere, torch's memory-efficient attention is the fused one."""
    modern = capability >= _AMPERE
    return Traits(
        kind="cuda",
        bf16=modern,
        auto_dtype="bf16" if modern else "fp16",
        fused_attention=True,
        fused_adamw=True,
        logit_elements=2**27 if modern else 2**26,
    )


def explain(text: str) -> str | None:
    return faults.advice(text, faults.NVIDIA)


def hardware_present(root: Path = Path("/")) -> bool:
    """Whether the system has a GPU for us, whatever torch makes of it."""
    if any(root.glob("dev/nvidia[0-9]*")):
        return True
    # Nodes may appear only on first use, and WSL has none. But a container that was given no GPU also sees
    # the host's driver, and only the missing tool tells the two apart.
    driver = any(root.glob("proc/driver/nvidia/gpus/*")) or (root / "dev/dxg").exists()
    return driver and shutil.which(MONITOR) is not None


def count_devices() -> int:
    """0 if there is no GPU or the user hid them all. Raises if there is one that torch cannot use."""
    if hides_all(VISIBLE_DEVICES):
        return 0
    with warnings.catch_warnings(action="ignore"):  # the cause is raised below
        if torch.cuda.is_available():
            return torch.cuda.device_count()
    if not hardware_present():
        return 0
    if not torch.backends.cuda.is_built():
        raise TrimtabError(
            f"This machine has an NVIDIA GPU, but torch {torch.__version__} was built without CUDA.\n"
            "Install a CUDA build: https://pytorch.org/get-started/locally/"
        )
    cause = "torch finds no device"
    try:
        torch.cuda.init()
    except Exception as error:
        cause = one_line(error)
    listed = os.environ.get(VISIBLE_DEVICES)
    advice = explain(cause) or (
        f"Check that {MONITOR} works" + (f" and lists {VISIBLE_DEVICES}={listed}." if listed else ".")
    )
    raise TrimtabError(f"This machine has an NVIDIA GPU, but CUDA does not start: {cause}\n{advice}")


class Cuda(Accelerator):
    backend = "nccl"

    def __init__(self, index: int = 0) -> None:
        if not allocator_is_configured("PYTORCH_CUDA_ALLOC_CONF"):
            # Every pack has another size, which would fragment fixed segments.
            torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
        super().__init__(torch.cuda, "cuda", index)
        self._capability = torch.cuda.get_device_capability(index)[0]
        self.traits = traits_of(self._capability)

    def kernels(self, dtype: torch.dtype) -> dict[str, Callable[[], Callable[..., Any]]]:
        loaders: dict[str, Callable[[], Callable[..., Any]]] = {
            "rms_norm": compiled.load_rms_norm,
            "rotate": compiled.load_rotate,
            "swiglu": compiled.load_swiglu,
        }
        if self._capability >= _AMPERE and dtype != torch.float32:
            loaders["attention"] = load_flash_attention
        if find_spec("bitsandbytes"):
            loaders["dequantize"] = load_dequantize
        return loaders

    def uuid(self) -> str:
        return f"GPU-{torch.cuda.get_device_properties(self.torch_device.index).uuid}"

    def limits(self) -> list[str]:
        limits = []
        if self._capability < _AMPERE:
            limits += [
                "No bf16: model.dtype=auto means fp16, with a loss scale.",
                "No flash attention: each example takes a call of torch's memory-efficient attention.",
            ]
        if not find_spec("bitsandbytes"):
            limits.append(
                f"Without bitsandbytes, 4-bit weights take a slower op. {how_to_install('bitsandbytes')}"
            )
        return limits

    def is_out_of_memory(self, error: BaseException) -> bool:
        return super().is_out_of_memory(error) or any(
            sign in str(error) for sign in faults.GPU_OUT_OF_MEMORY.signs
        )

    def explain(self, error: BaseException) -> str | None:
        return explain(str(error))


def load_flash_attention() -> Callable[..., Tensor]:
    from torch.nn.attention.varlen import varlen_attn

    takes_groups = "enable_gqa" in inspect.signature(varlen_attn).parameters  # from torch 2.12

    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        spans: SpanLayout,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        dropout: float = 0.0,
    ) -> Tensor:
        if softcap or dropout or not _flash_covers(query, key, value):
            return NotImplemented
        key, value = spans.gathered(key), spans.gathered(value)
        options: dict[str, Any] = {}
        if (group := query.shape[1] // key.shape[1]) > 1:
            if takes_groups:
                options["enable_gqa"] = True
            else:
                key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
        longest = max(spans.key_lengths)  # the kernel aligns a span's queries with its last keys
        behind = window - 1 if window and window < longest else -1  # the count leaves out the token itself
        output: Any = varlen_attn(
            _aligned(query),
            _aligned(key),
            _aligned(value),
            spans.offsets,
            spans.key_offsets,
            max(spans.lengths),
            longest,
            scale=scale,
            window_size=(behind, 0),
            **options,
        )
        return output if output.shape == query.shape else output[..., : query.shape[-1]]

    return attention


def _flash_covers(query: Tensor, key: Tensor, value: Tensor) -> bool:
    size = query.shape[-1]
    return (
        query.dtype == key.dtype == value.dtype != torch.float32
        and value.shape[-1] == size
        and (size <= 192 or 224 < size <= 256)  # the sizes between have no backward on some cards
    )


def _aligned(x: Tensor) -> Tensor:
    """The kernel reads a head 8 elements at a time. Zeros add nothing to a score."""
    if missing := -x.shape[-1] % 8:
        return functional.pad(x, (0, missing))
    return x if x.stride(-1) == 1 else x.contiguous()


def load_dequantize() -> Callable[..., Tensor]:
    import bitsandbytes  # noqa: F401  (registers the op)

    def dequantize(codes: Tensor, scales: Tensor, kind: str, dtype: torch.dtype) -> Tensor:
        rows, columns = codes.shape[0], codes.shape[1] * 2
        block, rest = divmod(columns, scales.shape[1])
        # The kernel counts elements in 32 bits.
        if rest or block not in _BITSANDBYTES_BLOCKS or not 0 < rows * columns < 2**31:
            return NotImplemented
        weight = torch.ops.bitsandbytes.dequantize_4bit.default(
            codes.contiguous().view(-1, 1), scales.contiguous().view(-1), block, kind, (rows, columns), dtype
        )
        return weight.view(rows, columns)

    return dequantize
