"""The device, kernels and weight files that a trace runs against. Fake CPU tensors stand for any device's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from trimtab.batch import Block, Spans
from trimtab.checkpoint.chunks import chunk_rows
from trimtab.device.base import Device
from trimtab.device.cpu import Cpu
from trimtab.models.slots import Slot
from trimtab.ops.attention import blocked_attention
from trimtab.ops.cpu_flash import cpu_flash
from trimtab.ops.four_bit import Reader
from trimtab.ops.kernels import Kernels, portable_kernels
from trimtab.ops.verify import with_fallback
from trimtab.planner.hardware import Hardware
from trimtab.planner.ledger import HOST, Ledger


class CpuFakes(FakeTensorMode):
    """Where a CUDA build finds no card, torch's own mode makes one up. Autograd then starts a thread for it, and no
    worker that is forked afterwards can run a backward pass."""

    @property
    def avoid_device_init(self) -> bool:
        return False


class PlannedDevice(Device):
    def __init__(self, hardware: Hardware, ledger: Ledger) -> None:
        self.traits, self.name, self.backend = hardware.card.traits, hardware.card.name, "fake"
        self.torch_device = torch.device("cpu")
        self._hardware, self._ledger = hardware, ledger

    def stash(self, tensor: Tensor) -> Callable[[], Tensor]:
        if self._hardware.is_cpu:
            return super().stash(tensor)
        host = tensor.clone()
        self._ledger.label([host], HOST)
        return host.clone

    def seed(self, seed: int) -> None:
        """Planning leaves the process's generator alone."""

    def free_bytes(self) -> int:
        return self._hardware.budget

    def peak_bytes(self) -> int:
        raise NotImplementedError("the ledger holds a trace's peak")


def planned_kernels(hardware: Hardware, dtype: torch.dtype) -> Kernels:
    """On an accelerator, the portable norm, rotation and activation bound the fused ones from above."""
    traits = hardware.card.traits
    kernels = portable_kernels(traits.fused_attention)
    if hardware.is_cpu:
        own = Cpu().kernels(dtype)
        return replace(kernels, **{name: with_fallback(own[name](), getattr(kernels, name)) for name in own})
    return replace(kernels, attention=_flash) if traits.fused_attention else kernels


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Spans,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
) -> Tensor:
    """Keeps what a vendor's variable-length kernel keeps, which depends on neither spans nor window."""
    if softcap:
        return blocked_attention(query, key, value, spans, scale, window, softcap, dropout)
    key, value = spans.gathered(key), spans.gathered(value)
    return cpu_flash(
        query,
        key,
        value,
        [Block(range(len(query)), range(len(key)), True)],
        scale,
        query.dtype,
        spreads=False,
    )


@dataclass(frozen=True)
class BlankWeights:
    ledger: Ledger
    dtype: torch.dtype

    def reader(self, slot: Slot) -> Reader:
        if len(slot.shape) > 2:  # experts are stored singly, and stacked whole on the host
            self.ledger.label([torch.empty((2, *slot.shape), dtype=self.dtype)], HOST)
        return _FirstChunk(self, slot.four_bit.shape if slot.four_bit else slot.shape)


@dataclass(frozen=True)
class _FirstChunk:
    """The first chunk is the largest, and each is dropped before the next, so one shows the cost of all."""

    weights: BlankWeights
    shape: tuple[int, ...]

    def chunks(
        self, rows: range, columns: range | None = None, multiple: int = 1
    ) -> Iterator[tuple[range, Tensor]]:
        rest = self.shape[1:] if columns is None else (len(columns),)
        if run := rows[: chunk_rows(math.prod(rest), multiple)]:
            chunk = torch.empty((len(run), *rest), dtype=self.weights.dtype)
            self.weights.ledger.label([chunk], HOST)
            yield run, chunk
