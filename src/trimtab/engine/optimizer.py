"""AdamW on each rank's own shards, wherever they live."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim.adam import adam

from trimtab.checkpoint.chunks import bounded_runs
from trimtab.checkpoint.sharded import Part
from trimtab.config import OptimConfig
from trimtab.device import Device
from trimtab.kernels.adamw import judge_adamw
from trimtab.models.slots import Slot
from trimtab.terminal import note

BATCH_ELEMENTS = 2**24  # updated by one call; an unfused update makes a temporary of that size
Kind = tuple[torch.device, float, float]  # what one call shares: the device, the decay and the rate's factor


@dataclass
class Moments:
    first: Tensor
    second: Tensor
    steps: Tensor

    def parts(self, slot: Slot) -> dict[str, Part]:
        """What a checkpoint holds of them, by kind."""
        return {kind: Part(getattr(self, kind), slot.shape, slot.region) for kind in ("first", "second")}


class AdamW:
    """State exists for trained weights alone, and from the start, so the first step's memory is every step's."""

    def __init__(self, slots: Sequence[Slot], config: OptimConfig, device: Device) -> None:
        self.config = config
        self.state: dict[Slot, Moments] = {}
        self._scales = self._fused = device.traits.fused_adamw
        if verdict := judge_adamw(device):
            self._fused = not verdict.fault
            if verdict.fault:
                note([f"The adamw kernel of {device.name} {verdict.fault}. The unfused update runs instead."])
        for slot in slots:
            local = slot.local
            steps = torch.zeros((), device=local.device if self._fuses(local.device) else "cpu")
            self.state[slot] = self._zeros(slot, steps)

    def step(self, grads: dict[Slot, Tensor], rate: float, divisor: Tensor, skip: Tensor) -> None:
        """Update with `grads / divisor`, unless `skip` is 1. Both are tensors, so the host need not wait."""
        for (device, decay, boost), slots in self._batches(grads):
            fused, batch = self._fuses(device), [grads[slot] for slot in slots]
            scales = self._scales or device.type == "cpu"
            if not scales:
                if skip.item():
                    return
                torch._foreach_div_(batch, divisor.to(device))
            moments = [self.state[slot] for slot in slots]
            adam(
                [slot.local for slot in slots],
                batch,
                [each.first for each in moments],
                [each.second for each in moments],
                [],
                [each.steps for each in moments],
                fused=fused,
                foreach=not fused,
                grad_scale=divisor.to(device) if scales else None,
                found_inf=skip.to(device) if scales else None,
                decoupled_weight_decay=True,
                amsgrad=False,
                beta1=self.config.betas[0],
                beta2=self.config.betas[1],
                lr=rate * boost,
                weight_decay=decay,
                eps=self.config.eps,
                maximize=False,
            )

    def resume(self, updates: int) -> None:
        for moments in self.state.values():
            moments.steps.fill_(updates)

    def _zeros(self, slot: Slot, steps: Tensor) -> Moments:
        return Moments(torch.zeros_like(slot.local), torch.zeros_like(slot.local), steps)

    def _fuses(self, device: torch.device) -> bool:
        return self._fused or device.type == "cpu"

    def _kind(self, slot: Slot, grad: Tensor) -> Kind:
        """As in PEFT, LoRA+ raises the rate of B, and of the biases and norms that are trained beside it."""
        config, vector = self.config, len(slot.shape) <= 1
        decay = 0.0 if vector and not config.decay_all else config.weight_decay
        return grad.device, decay, config.lora_plus if vector or slot.name.endswith("lora_B") else 1.0

    def _batches(self, grads: dict[Slot, Tensor]) -> Iterator[tuple[Kind, list[Slot]]]:
        kinds: dict[Kind, list[Slot]] = {}
        for slot, grad in grads.items():
            if grad.numel():
                kinds.setdefault(self._kind(slot, grad), []).append(slot)
        for kind, slots in kinds.items():
            for run in bounded_runs([grads[slot].numel() for slot in slots], BATCH_ELEMENTS):
                yield kind, slots[run]
