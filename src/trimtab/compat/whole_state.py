"""The engine's weights as one state dict, for use outside trimtab."""

from contextlib import suppress
from pathlib import Path
from typing import cast

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from trimtab.checkpoint import durable
from trimtab.errors import TrimtabError
from trimtab.training.core import Core


def whole_state(model: nn.Module, core: Core, dtype: torch.dtype, keep: bool = True) -> dict[str, Tensor]:
    """The state dict on the host, gathered a tensor at a time. Tied weights stay one tensor."""
    made: dict[int, Tensor] = {}
    state = model.state_dict(keep_vars=True)
    for value in state.values():
        if isinstance(value, Tensor) and id(value) not in made:
            whole = value.detach().to(dtype) if value.requires_grad else value.detach()
            if isinstance(whole, DTensor):
                whole = cast(DTensor, whole.to(core.device.torch_device)).full_tensor()
            made[id(value)] = whole.to("cpu", copy=True) if keep else torch.empty(0)
    return {name: made.get(id(value), value) for name, value in state.items()}


def write_state(state: dict[str, Tensor], path: Path) -> None:
    draft = durable.draft_of(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":  # which holds a tied weight once
            first = {id(tensor): name for name, tensor in reversed(state.items())}
            safetensors.torch.save_file(
                {name: state[name] for name in first.values()}, draft, {"format": "pt"}
            )
        else:
            torch.save(state, draft)
        durable.commit(draft, path)
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:  # each writer has its own
        with suppress(OSError):
            draft.unlink()
        cause = getattr(error, "strerror", None) or error
        raise TrimtabError(f"Cannot write {path}: {cause}. Free some space, or write elsewhere.") from error
