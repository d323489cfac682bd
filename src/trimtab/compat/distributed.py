"""The process group of a user's own loop."""

import os
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from trimtab.device import Device, open_device
from trimtab.errors import InputError
from trimtab.launch.first_collective import explained, script_devices, try_collective
from trimtab.launch.ranks import LONGEST_WAIT, on_loopback
from trimtab.launch.stopping import die_with_torchrun

PORT = 29500


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = PORT,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Open this rank's device, make the default process group unless it exists, and try a real collective.

    The arguments are DeepSpeed's. With no launcher, the group has this process alone.
    """
    if dist.is_initialized():
        return try_collective(own_device())
    if dist_init_required is False:
        raise InputError(
            "dist_init_required is False, but there is no process group. Make one, or leave it out."
        )
    rank = int(os.environ.get("RANK", 0)) if rank < 0 else rank
    count = int(os.environ.get("WORLD_SIZE", 1)) if world_size < 0 else world_size
    if count == 1 and auto_mpi_discovery and int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)) > 1:
        raise InputError(
            "trimtab does not take its ranks from MPI. Start the script with trimtab launch or torchrun."
        )
    die_with_torchrun()
    device = own_device(rank)
    meeting: dict[str, Any] = {"store": dist.HashStore()} if count == 1 else {"init_method": init_method}
    if count > 1 and not init_method:
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
    # A script that names nccl is to run on an NPU or a CPU too.
    backend = device.backend if dist_backend in (None, "nccl", "hccl") else dist_backend
    try:
        with on_loopback(on_one_node(count)):
            dist.init_process_group(
                backend, rank=rank, world_size=count, timeout=timeout or LONGEST_WAIT, **meeting
            )
    except ValueError as error:
        raise InputError(
            f"The ranks cannot meet: {error}. Start the script with trimtab launch or torchrun."
        ) from None
    except RuntimeError as error:
        raise explained(error, rank, device, f"joining the other ranks: {error}") from error
    os.environ.setdefault("LOCAL_RANK", str(local_rank(rank)))
    return try_collective(device)


def leave_process_group() -> list[str]:
    """Under a launcher, merely making TrainingArguments makes one."""
    if not dist.is_initialized():
        return []
    dist.destroy_process_group()
    return ["The script's process group is closed, since training makes its own."]


def local_rank(rank: int) -> int:
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    kind, visible = script_devices()
    return rank if kind == "cpu" else rank % visible


def own_device(rank: int | None = None) -> Device:
    return open_device(script_devices()[0], local_rank(dist.get_rank() if rank is None else rank))


def on_one_node(count: int) -> bool:
    return count == int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def patience(device: Device) -> float:
    """The seconds that the default group's collectives wait. torch has no public way to ask."""
    world: Any = dist.group.WORLD
    with suppress(AttributeError, RuntimeError):
        return world._get_backend(device.torch_device).options._timeout.total_seconds()
    return LONGEST_WAIT.total_seconds()
