"""Completing a step's gradients across ranks, in fp32, and measuring them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from trimtab.checkpoint.chunks import bounded_runs
from trimtab.device.collectives import Group
from trimtab.models.slots import Slot
from trimtab.parallel.mesh import Mesh
from trimtab.parallel.sharding import local_part

BUCKET_ELEMENTS = 2**22


def take_gradients(slots: Sequence[Slot], mesh: Mesh, device: torch.device) -> dict[Slot, Tensor]:
    """Each slot's finished local gradient. The parameters are left with none."""
    grads = {}
    for slot in slots:
        parameter = slot.tensor
        grads[slot] = torch.zeros_like(slot.local) if parameter.grad is None else local_part(parameter.grad)
        parameter.grad = None
    # A sum's rounding depends on its place in the bucket. So copies stay equal only if they share no bucket with
    # tensors whose sizes differ between their ranks.
    alike: dict[tuple[Group, ...], list[Tensor]] = {}
    for slot, grad in grads.items():
        alike.setdefault(tuple(slot.summed_over(mesh)), []).append(grad)
    for group in dict.fromkeys((mesh.tensor, mesh.data, mesh.expert_data, mesh.ends)):
        for groups, terms in alike.items():
            if group.size > 1 and group in groups:
                _sum(terms, group, device)
    return grads


def squared_norm(grads: dict[Slot, Tensor], mesh: Mesh, device: torch.device) -> Tensor:
    """This rank's term of the whole gradient's squared norm."""
    total = torch.zeros((), device=device)
    owned = [grad for slot, grad in grads.items() if grad.numel() and slot.is_owned(mesh)]
    for place in {grad.device for grad in owned}:
        norms = torch._foreach_norm([grad for grad in owned if grad.device == place])
        total += torch.stack(norms).square().sum().to(device)
    return total


def _sum(grads: list[Tensor], group: Group, device: torch.device) -> None:
    grads = [grad for grad in grads if grad.numel()]
    for run in bounded_runs([grad.numel() for grad in grads], BUCKET_ELEMENTS):
        bucket = grads[run]
        if len(bucket) == 1 and bucket[0].device == device and bucket[0].is_contiguous():
            group.sum_(bucket[0])
            continue
        flat = group.sum_(torch.cat([grad.reshape(-1).to(device) for grad in bucket]))
        for grad, part in zip(bucket, flat.split([grad.numel() for grad in bucket]), strict=True):
            grad.copy_(part.view(grad.shape))
