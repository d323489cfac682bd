"""This rank's place in a layout, and its process groups. A single process is the mesh of size one."""

from datetime import timedelta
from uuid import uuid4

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from trimtab.ops.group import ALONE, Group
from trimtab.parallel.layout import Layout


class Mesh:
    """The default process group must exist already if `needs_groups(layout)`.

    `tied` says that the first and last stage train one embedding between them. `casts` asks for FSDP's meshes
    in any layout, for a model that relies on FSDP to give it half-precision copies of its weights.
    """

    def __init__(
        self,
        layout: Layout,
        device_type: str,
        timeout: float,
        tied: bool,
        host_backend: str = "gloo",
        casts: bool = False,
    ) -> None:
        self.layout, self.device_type = layout, device_type
        self._timeout = timedelta(seconds=timeout)
        self.rank = dist.get_rank() if layout.devices > 1 else 0
        shards = layout.shards if layout.zero else 1
        grid = np.arange(layout.devices).reshape(layout.stages, layout.data // shards, shards, layout.tensor)
        self._grid = grid
        self.stage, self.replica, _, tensor_rank = (int(i) for i in np.unravel_index(self.rank, grid.shape))

        self._created: list[Group] = []
        self.world = Group(self.rank, layout.devices, dist.group.WORLD)
        self.host = self._group(grid.reshape(1, -1), host_backend)  # for tensors and objects on the host
        self.tensor = self._along(grid, 3)
        self.data = self._along(grid.reshape(layout.stages, layout.data, layout.tensor), 1)
        self.pipeline = self._along(grid, 0)
        self.ends = self._along(grid[[0, -1]], 0) if layout.stages > 2 and tied else self.pipeline

        # FSDP's meshes: `alone` shards nothing, and serves to offload.
        self.sharded: DeviceMesh | None = None
        self.alone: DeviceMesh | None = None
        if casts or (layout.zero and layout.data > 1) or layout.offloads_state:
            self.alone = self._device_mesh([self._group(grid.reshape(-1, 1), always=True)])
            self.sharded = self._fsdp_mesh(torch.tensor(grid[self.stage, :, :, tensor_rank].tolist()))

    @staticmethod
    def needs_groups(layout: Layout) -> bool:
        return layout.devices > 1 or layout.offloads_state

    def neighbour(self, offset: int) -> int:
        """The global rank at the same place in the stage `offset` further on."""
        return self.rank + offset * self.layout.data * self.layout.tensor

    def probe(self, device: torch.device) -> None:
        """Try a real collective on every axis. NCCL also needs one before sends within a group."""
        for group in (self.world, *(group for group in self._created if group is not self.host)):
            if group.size > 1 and (total := group.sum_(torch.ones(1, device=device)).item()) != group.size:
                raise RuntimeError(f"a sum of ones over {group.size} ranks came to {total}")

    def _fsdp_mesh(self, ranks: torch.Tensor) -> DeviceMesh:
        replicas, shards = ranks.shape
        shard_group = self.data if replicas == 1 and shards > 1 else self._along(self._grid, 2, always=True)
        if replicas == 1:
            return self._device_mesh([shard_group])
        return self._device_mesh(
            [self.data if shards == 1 else self._along(self._grid, 1), shard_group], ranks
        )

    def _device_mesh(self, groups: list[Group], ranks: torch.Tensor | None = None) -> DeviceMesh:
        # DTensor caches by mesh, and would take an earlier job's or a trace's dead groups for an equal one's.
        names = tuple(uuid4().hex for _ in groups)
        handles = groups[0].handle if ranks is None else [group.handle for group in groups]
        return DeviceMesh.from_group(handles, self.device_type, ranks, mesh_dim_names=names)

    def _along(self, grid: np.ndarray, axis: int, always: bool = False) -> Group:
        return self._group(np.moveaxis(grid, axis, -1).reshape(-1, grid.shape[axis]), always=always)

    def _group(self, members: np.ndarray, backend: str | None = None, always: bool = False) -> Group:
        """Every rank must create every group, and in the same order; each keeps the one that it is in."""
        own = ALONE
        if members.shape[1] > 1 or always:
            for ranks in members.tolist():
                handle = dist.new_group(ranks, timeout=self._timeout, backend=backend)
                if self.rank in ranks:
                    own = Group(ranks.index(self.rank), len(ranks), handle)
        self._created.append(own)
        return own
