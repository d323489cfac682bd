"""The device, kernels and weight files that a trace runs against. Fake CPU tensors stand for any device's."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from trimtab.batch import Block, Spans
from trimtab.checkpoint.chunks import Reader, chunk_rows
from trimtab.device.base import Device
from trimtab.device.cpu import Cpu
from trimtab.kernels import Kernels, cpu, cuda, portable_kernels, vendor_grouped
from trimtab.kernels.cuda.launch import Launch, launch
from trimtab.kernels.dispatch import Dispatcher
from trimtab.kernels.reference.attention import blocked_attention, of_one_size
from trimtab.kernels.reference.cpu_flash import cpu_flash
from trimtab.kernels.reference.sink_keys import with_sink_keys
from trimtab.models.slots import Slot
from trimtab.planner.hardware import Hardware
from trimtab.planner.ledger import HOST, Ledger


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

    def is_set(self, flag: Tensor) -> bool:
        return False

    def seed(self, seed: int) -> None:
        """Planning leaves the process's generator alone."""

    def free_bytes(self) -> int:
        return self._hardware.budget

    def peak_bytes(self) -> int:
        raise NotImplementedError("the ledger holds a trace's peak")


def planned_kernels(hardware: Hardware, dtype: torch.dtype, launch: Launch = launch) -> Kernels:
    """The wrappers that a run would use. A GPU's optional libraries allocate no more than what they replace."""
    traits = hardware.card.traits
    kernels = portable_kernels(traits.fused_attention)
    if hardware.is_cpu:
        own = cpu.offered(Cpu(), dtype, hardware.threads)
    elif traits.kind == "cuda":
        own = cuda.offered_with(traits.capability, dtype, launch=launch)
    else:  # the portable norm, rotation and activation bound Ascend's from above
        own = vendor_grouped.loaders(lambda: _grouped_mm)
        own |= {"attention": lambda: _flash} if traits.fused_attention else {}
    chosen: dict[str, Any] = {name: Dispatcher.unchecked(own[name], getattr(kernels, name)) for name in own}
    return replace(kernels, **chosen)


def _grouped_mm(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    return left.new_empty((*(ends.shape if right.ndim == 2 else ()), len(left), right.shape[-1]))


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    spans: Spans,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    dropout: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Keeps what Ascend's variable-length kernel keeps, which depends on neither spans nor window."""
    if softcap or spans.bidirectional:
        return blocked_attention(query, key, value, spans, scale, window, softcap, dropout, sinks)
    if sinks is not None:
        return with_sink_keys(_flash, query, key, value, spans, scale, window, sinks)
    if padded := of_one_size(query, key, value):
        return _flash(*padded, spans, scale)[..., : value.shape[2]]
    if query.shape[2] > 256:  # too large for flash attention, and the kernel in its place has no groups
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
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
        return _FirstChunk(self, slot.four_bit.shape if slot.four_bit else slot.shape)


@dataclass(frozen=True)
class _FirstChunk:
    """The first chunk is the largest, and each is dropped before the next, so one shows the cost of all."""

    weights: BlankWeights
    shape: tuple[int, ...]

    def chunks(
        self, rows: range, columns: range | None = None, multiple: int = 1
    ) -> Iterator[tuple[range, Tensor]]:
        rest = self.shape[1:] if columns is None else (len(columns), *self.shape[2:])
        if run := rows[: chunk_rows(math.prod(rest), multiple)]:
            chunk = torch.empty((len(run), *rest), dtype=self.weights.dtype)
            self.weights.ledger.label([chunk], HOST)
            yield run, chunk
