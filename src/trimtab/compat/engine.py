"""DeepSpeed's engine in shape, and the core that `train` steps with in substance."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from trimtab.compat import checkpoints
from trimtab.compat.distributed import local_rank
from trimtab.compat.nested import with_tensors
from trimtab.compat.plain import decoded, encoded
from trimtab.compat.settings import THRESHOLD, Settings
from trimtab.compat.whole_state import whole_state, write_state
from trimtab.errors import InputError
from trimtab.parallel.in_place import InPlaceSharding
from trimtab.report.tensorboard import Board
from trimtab.terminal import note
from trimtab.training.core import Core
from trimtab.training.precision import DTYPES, LossScale

Folder = str | os.PathLike[str]
_ONE_UNIT = f"To gather the model as one unit, set {THRESHOLD} above any block's size, such as 1e12."


@dataclass
class Progress:
    seed: int  # with `passes` and the rank, it decides every dropout mask
    passes: int = 0
    global_steps: int = 0
    global_samples: int = 0
    skipped_steps: int = 0
    micro_steps: int = 0
    updates: int = 0  # that the moments have seen


class Engine(nn.Module):
    """Attributes that it lacks are the progress's, such as `global_steps`, or else the module's."""

    def __init__(
        self, module: nn.Module, core: Core, settings: Settings, optimizer: Optimizer | None, scheduler: Any
    ) -> None:
        super().__init__()
        assert isinstance(core.sharding, InPlaceSharding)
        self._progress = Progress(core.mesh.host.objects(torch.initial_seed())[0])
        self.module, self.optimizer, self.lr_scheduler = module, optimizer, scheduler
        self.device, self.dtype = core.device.torch_device, DTYPES[settings.job.model.dtype]
        self.global_rank, self.world_size = core.mesh.rank, core.mesh.world.size
        self.local_rank = local_rank(self.global_rank)
        self._core, self._sharding, self._settings = core, core.sharding, settings
        optim, half = settings.job.optim, self.dtype == torch.float16
        self._scale = LossScale(half, optim.loss_scale if half else 1.0, rules=optim)
        self._loss: Tensor | None = None  # of the passes since the last update
        self._reduced = self._applied = False
        self._boundary: bool | None = None
        self._norm: float | None = None
        self._board: Board | None = None
        with self._sharding.released():
            self._sharded = [slot for slot in core.slots if slot.trained and isinstance(slot.tensor, DTensor)]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or name == "module":
                raise
            return getattr(self._progress if name in vars(self._progress) else self.module, name)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """The module's result. Tensors at any depth go to the device, and real ones take the engine's dtype."""
        args, kwargs = with_tensors(self._brought, (args, kwargs))
        try:
            with self._own_dropout() if self.module.training else nullcontext():
                return self.module(*args, **kwargs)
        except RuntimeError as error:
            if "DTensor" not in str(error):
                raise
            raise InputError(
                f"The model uses a block's weight outside that block's forward, where it is sharded. {_ONE_UNIT}"
            ) from error

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Add the gradients of this micro-batch's mean loss. Returns the loss over the accumulation steps."""
        if self.optimizer is None:
            raise InputError(
                "This engine only evaluates. To train, name an optimizer in the config, or give one."
            )
        if not isinstance(loss, Tensor) or loss.numel() != 1 or not loss.requires_grad:
            raise InputError("engine.backward takes the loss: one number, in a tensor that needs a gradient.")
        share = loss.float().reshape(()) / (self.gradient_accumulation_steps() if scale_wrt_gas else 1)
        scaled, self._reduced = share * self._scale.value, self.is_gradient_accumulation_boundary()
        self._sharding.before_backward(self._reduced)
        self._sharding.backward(scaled, retain_graph)
        self._loss = scaled.detach() if self._loss is None else self._loss + scaled.detach()
        for slot in self._sharded if self._reduced else ():
            if not isinstance(slot.tensor, DTensor) and slot.tensor.grad is not None:
                raise InputError(f"The model uses {slot.name} before its block runs. {_ONE_UNIT}")
        return share.detach()

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Call it after every micro-batch. It updates the weights at the end of each accumulation."""
        self._applied = False
        if self.is_gradient_accumulation_boundary():
            self._update()
            if self._applied and self.lr_scheduler is not None:
                self.lr_scheduler.step(**lr_kwargs or {})
        self._progress.micro_steps += 1

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: Any = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Every rank must call it. Rank 0's `client_state` and buffers are the ones kept."""
        groups = self.optimizer.param_groups if self.optimizer else []
        state = {
            "progress": asdict(self._progress),
            "scale": [self._scale.value, self._scale.clean_steps, self._scale.overflows] * self._scale.half,
            "groups": encoded([{**group, "params": None} for group in groups], "optimizer"),
            "scheduler": self.lr_scheduler and encoded(self.lr_scheduler.state_dict(), "lr_scheduler"),
            "client": encoded(client_state or {}, "client_state"),
            "frozen": not exclude_frozen_parameters,
        }
        if self._loss is not None:
            self._note("A checkpoint inside an accumulation does not hold its gradients so far.")
        tag = f"global_step{self._progress.global_steps}" if tag is None else str(tag)
        with self._sharding.released():
            checkpoints.save(
                self._core, Path(save_dir), tag, state, save_latest, not exclude_frozen_parameters
            )
        return True

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: Any = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """The checkpoint's path and its `client_state`; two Nones if `load_dir` names no latest one."""
        if self._loss is not None:
            raise InputError("load_checkpoint comes inside an accumulation. Call it after an update.")
        if not (found := checkpoints.find(self._core, Path(load_dir), None if tag is None else str(tag))):
            self._note(f"{load_dir} has no file `{checkpoints.LATEST}`, so no checkpoint is loaded.")
            return None, None
        folder, manifest = found
        state, moments = manifest.state, load_optimizer_states and not load_module_only
        with self._sharding.released():
            checkpoints.load(self._core, folder, manifest, moments, load_module_strict)
        if not load_module_only:
            self._resume(state, moments, load_lr_scheduler_states)
        return str(folder), decoded(state["client"])

    def module_state_dict(self) -> dict[str, Tensor]:
        """Whole tensors on the host, in the engine's dtype. At stage 3 every rank must call it."""
        return whole_state(self.module, self._core, self.dtype)

    def save_16bit_model(
        self,
        save_dir: Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Rank 0 writes `module_state_dict()`, as safetensors if the name ends so."""
        state = whole_state(self.module, self._core, self.dtype, keep=self.global_rank == 0)
        weights = self.module.named_parameters(remove_duplicate=False)
        left_out = {
            name for name, weight in weights if exclude_frozen_parameters and not weight.requires_grad
        }
        if self.global_rank == 0:
            kept = {name: tensor for name, tensor in state.items() if name not in left_out}
            write_state(kept, Path(save_dir, save_filename))
        return True

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the coming `step` updates the weights."""
        if self._boundary is not None:
            return self._boundary
        return (self._progress.micro_steps + 1) % self.gradient_accumulation_steps() == 0

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        self._boundary = is_boundary

    def get_lr(self) -> list[float]:
        """Each group's rate for the coming update."""
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_global_grad_norm(self) -> float | None:
        """The last update's, before clipping."""
        return self._norm

    def was_step_applied(self) -> bool:
        return self._applied

    def train_batch_size(self) -> int:
        return self._settings.batch.total

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._settings.batch.micro

    def gradient_accumulation_steps(self) -> int:
        return self._settings.batch.accumulation

    def zero_optimization_stage(self) -> int:
        return int(self._settings.job.parallel.zero)

    def fp16_enabled(self) -> bool:
        return self.dtype == torch.float16

    def bfloat16_enabled(self) -> bool:
        return self.dtype == torch.bfloat16

    @property
    def loss_scale(self) -> float:
        return self._scale.value

    def _update(self) -> None:
        progress = self._progress
        if self._loss is None or not self._reduced:
            raise InputError(
                "engine.step() is to update the weights, so call engine.backward(loss) before it."
            )
        self._check_alike()
        with self._sharding.released():
            figures = self._core.update(self._loss, 1.0, self._scale.value * self.world_size)
        loss, self._norm = _read_back(figures)
        self._loss, self._reduced, self._applied = None, False, math.isfinite(loss + self._norm)
        progress.global_steps += 1
        progress.global_samples += self.train_batch_size()
        progress.updates += self._applied
        progress.skipped_steps += not self._applied
        if self.global_rank == 0 and (folder := self._settings.tensorboard):
            self._board = self._board or Board(folder, progress.global_samples)
            scalars = {"train_loss": loss, "lr": self.get_lr()[0]}
            scalars |= {"loss_scale": self._scale.value} if self._scale.half else {}
            self._board.add(progress.global_samples, {f"Train/Samples/{k}": v for k, v in scalars.items()})
        self._scale.update(progress.global_steps, self._applied)

    def _check_alike(self) -> None:
        """Either of these would go on training, and wrongly."""
        for slot in self._core.slots:
            if not slot.buffer and slot.tensor.requires_grad != slot.trained:
                raise InputError(f"{slot.name} was frozen or unfrozen after initialize. Do that before it.")
        if self._sharding.mesh.sharded is not None:
            own = hash(tuple(self._sharding.calls))
            self._sharding.calls.clear()
            most, least = self._core.mesh.host.max_(torch.tensor([own, ~own])).tolist()
            if most != ~least:
                raise InputError(f"The ranks ran different blocks of the model in this step. {_ONE_UNIT}")

    def _resume(self, state: dict[str, Any], moments: bool, schedule: bool) -> None:
        updates, self._progress = self._progress.updates, Progress(**state["progress"])
        self._progress.micro_steps = self._progress.global_steps * self.gradient_accumulation_steps()
        if not moments:
            self._progress.updates = updates
        elif self._scale.half and state["scale"]:
            self._scale.value, self._scale.clean_steps, self._scale.overflows = state["scale"]
        self._core.resume_after(self._progress.updates)
        if self.optimizer and schedule and self.lr_scheduler is not None and state["scheduler"]:
            # Many schedulers take each rate from the one before it.
            for group, saved in zip(self.optimizer.param_groups, decoded(state["groups"]), strict=False):
                group.update(lr=saved["lr"], betas=saved["betas"])
            self.lr_scheduler.load_state_dict(decoded(state["scheduler"]))

    def _brought(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device, self.dtype if tensor.is_floating_point() else None)

    @contextmanager
    def _own_dropout(self) -> Iterator[None]:
        """Ranks draw different masks though they were seeded alike, and the script's generators stay as they were."""
        indices = [] if self.device.type == "cpu" else [self.device.index]
        self._progress.passes += 1
        with torch.random.fork_rng(indices, device_type=self.device.type):
            self._core.device.seed(abs(hash((self._progress.seed, self._progress.passes, self.global_rank))))
            yield

    def _note(self, text: str) -> None:
        note([text] if self.global_rank == 0 else [])


def _read_back(figures: Tensor) -> list[float]:
    """The launcher knows this name for a wait."""
    return figures.tolist()
