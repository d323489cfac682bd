"""What a device supplies to the rest of trimtab."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Traits:
    """What a kind of device can do. The planner reads these for hardware that is not present."""

    kind: str  # cpu, cuda or npu
    bf16: bool  # whether bf16 may be used at all
    auto_dtype: str  # what model.dtype=auto means
    fused_attention: bool  # torch's scaled_dot_product_attention runs here without a length-squared buffer
    fused_adamw: bool
    logit_elements: int  # how many logits the head computes at once
    bad_scatter_sizes: tuple[int, ...] = ()  # group sizes at which reduce-scatter does not work


class SpanLayout(Protocol):
    """What an attention kernel reads of `batch.Spans`."""

    @property
    def lengths(self) -> tuple[int, ...]: ...

    @property
    def offsets(self) -> Tensor: ...

    @property
    def keys(self) -> tuple[tuple[range, ...], ...]: ...

    @property
    def key_lengths(self) -> tuple[int, ...]: ...

    @property
    def key_offsets(self) -> Tensor: ...

    @property
    def key_rows(self) -> Tensor | None: ...

    def gathered(self, keys: Tensor) -> Tensor: ...


class Device(ABC):
    """One process's device. Creating it makes it the process's current one."""

    traits: Traits
    name: str  # the product, such as "NVIDIA H100"
    torch_device: torch.device
    backend: str  # of torch.distributed
    pins_memory = False

    def kernels(self, dtype: torch.dtype) -> dict[str, Callable[[], Callable[..., Any]]]:
        """Loaders of faster versions of `ops.kernels.Kernels`' fields, by field name.

        A loader may raise, if its kernel is missing. A kernel may return NotImplemented for arguments that
        it does not cover, and the portable op then takes that call.
        """
        return {}

    def missing_kernels(self) -> list[str]:
        """Warnings about kernels that `kernels` would offer on a better equipped machine."""
        return []

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy a host tensor to the device, without making the host wait."""
        return tensor.to(self.torch_device)

    def stash(self, tensor: Tensor) -> Callable[[], Tensor]:
        """Move a tensor to the host. The result brings it back, and holds no device memory until then."""
        host = tensor.to("cpu")
        return lambda: host.to(self.torch_device)

    def seed(self, seed: int) -> None:
        """Seed the generator that dropout draws from."""
        torch.default_generator.manual_seed(seed)

    @abstractmethod
    def free_bytes(self) -> int:
        """The memory that a job could still take."""

    @abstractmethod
    def peak_bytes(self) -> int:
        """The most memory held so far: tensors on an accelerator, the resident size on a CPU."""

    def saturated(self) -> bool:
        """Whether fp16 overflowed since the last call, on a chip that clamps where others give infinity."""
        return False

    def uuid(self) -> str:
        """As the vendor's monitor prints it, where that may order the cards in another way than torch."""
        return ""

    def limits(self) -> list[str]:
        """What this device cannot do, a sentence each."""
        return []

    def is_out_of_memory(self, error: BaseException) -> bool:
        return isinstance(error, MemoryError | torch.OutOfMemoryError)

    def explain(self, error: BaseException) -> str | None:
        """The cause and remedy of a vendor's error that is known."""
        return None
