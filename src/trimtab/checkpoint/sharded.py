"""Tensors that are spread over ranks: a safetensors file for each rank, and a manifest.

torch.distributed.checkpoint checks that the ranks' pieces tile each tensor, and cuts them to another layout. Its
own storage is not used, since that keeps its metadata in a pickle and has no checksums.
"""

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from trimtab import durable
from trimtab.checkpoint.manifest import Manifest, checksum, stem
from trimtab.checkpoint.reader import WeightFiles
from trimtab.checkpoint.writer import write_tensors
from trimtab.device.collectives import Group
from trimtab.errors import InputError, TrimtabError
from trimtab.region import Region

Written = tuple[dcp.SavePlan, str | None]  # a rank's pieces, and its file's checksum if it has any


@dataclass(frozen=True)
class Part:
    """This rank's part of a tensor."""

    local: Tensor
    whole: tuple[int, ...]
    region: Region

    @property
    def size(self) -> torch.Size:
        return torch.Size(self.whole or (1,))

    def pieces(self) -> dict[torch.Size, Tensor]:
        """Views of its rectangular pieces, by their offsets in the whole."""
        local, views = torch.atleast_1d(self.local), {}
        for place, whole in self.region.boxes():
            views[torch.Size([span.start for span in whole] + [0] * (local.ndim - len(whole)))] = local[place]
        return {offsets: view for offsets, view in views.items() if view.numel()}


def save(folder: Path, parts: Mapping[str, Part], state: dict[str, Any], ranks: Group) -> None:
    """Each rank writes the parts that it is given, and no other rank's. `folder` appears whole or not at all."""
    draft = durable.draft_of(folder)

    def begin() -> None:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)

    def finish() -> None:
        _manifest(state, written).write(draft)
        durable.commit(draft, folder)

    try:
        _together(ranks, begin if ranks.rank == 0 else None)
        written = _together(ranks, lambda: _write(draft, parts, ranks.rank))
        _together(ranks, finish if ranks.rank == 0 else None)
    except (OSError, TrimtabError) as error:
        shutil.rmtree(draft, ignore_errors=True)
        if isinstance(error, TrimtabError):
            raise
        raise TrimtabError(
            f"Cannot write the checkpoint {folder}: {error.strerror}. The earlier ones are whole. "
            "Free some space, which all but the newest may give, and run the same command to resume."
        ) from error


def load(folder: Path, manifest: Manifest, parts: Mapping[str, Part]) -> None:
    """Fill the parts, whatever layout saved them. Each rank reads its own bytes, and waits for no other."""
    for name, part in parts.items():
        if manifest.shapes.get(name) != list(part.size):
            raise InputError(f"{folder} has no {name} of shape {list(part.size)}: it is another job's.")
    files_of = cache(lambda rank: WeightFiles(folder, stem(rank)))
    for name, part in parts.items():
        own, saved = part.pieces(), manifest.pieces[name]
        rank_of = {torch.Size(offsets): rank for rank, offsets, _ in saved}
        held = [dcp.ChunkStorageMetadata(torch.Size(at), torch.Size(sizes)) for _, at, sizes in saved]
        wanted = [dcp.ChunkStorageMetadata(offsets, piece.shape) for offsets, piece in own.items()]
        whole = dcp.TensorStorageMetadata(TensorProperties(), part.size, held)
        overlaps: list[Any] = create_read_items_for_chunk_list(name, whole, wanted)
        for each in overlaps:
            origin = each.storage_index.offset
            reader = files_of(rank_of[origin]).reader(_key(name, origin))
            target = own[each.dest_index.offset][_box(each.dest_offsets, each.lengths)]
            spans = _box(each.storage_offsets, each.lengths)
            rows, *others = (range(span.start, span.stop) for span in spans)
            inner: Any = (..., *spans[2:])  # a reader cuts only the first two dimensions
            for run, chunk in reader.chunks(rows, others[0] if others else None):
                target[run.start - rows.start :][: len(run)].copy_(chunk[inner])


def is_finite(tensor: Tensor) -> bool:
    """With no temporary of the tensor's size."""
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())


def _together(ranks: Group, task: Callable[[], Any] | None) -> list[Any]:
    """The result of each rank's task. If any fails, every rank raises the error of the first."""
    try:
        own = task() if task else None
    except Exception as error:
        own = error
    results = ranks.all_gather_objects(own)
    for result in results:
        if isinstance(result, Exception):
            raise result
    return results


def _write(draft: Path, parts: Mapping[str, Part], rank: int) -> Written:
    pieces, items = {}, []
    for name, part in parts.items():
        if not is_finite(part.local):
            raise TrimtabError(
                f"{name} is no longer finite, so it was not saved. Start afresh with a lower optim.lr."
            )
        for offsets, piece in part.pieces().items():
            pieces[_key(name, offsets)] = piece
            chunk = dcp.ChunkStorageMetadata(offsets, piece.shape)
            data = TensorWriteData(chunk, TensorProperties(piece.dtype), part.size)
            items.append(dcp.WriteItem(MetadataIndex(name, offsets), WriteItemType.SHARD, tensor_data=data))
    if not pieces:
        return dcp.SavePlan([]), None
    entries = [(key, tuple(piece.shape), piece.dtype) for key, piece in pieces.items()]
    write_tensors(draft, stem(rank), entries, pieces.__getitem__, shard_bytes=None)
    return dcp.SavePlan(items), checksum(draft / f"{stem(rank)}.safetensors")


def _manifest(state: dict[str, Any], written: Sequence[Written]) -> Manifest:
    planner = dcp.DefaultSavePlanner(flatten_state_dict=False)
    plans: list[Any] = planner.create_global_plan([plan for plan, _ in written])[0]  # which checks the tiling
    manifest = Manifest(state, {}, {}, {str(rank): sum_ for rank, (_, sum_) in enumerate(written) if sum_})
    for rank, plan in enumerate(plans):
        for item in plan.items:
            name, chunk = item.index.fqn, item.tensor_data.chunk
            manifest.shapes[name] = list(item.tensor_data.size)
            manifest.pieces.setdefault(name, []).append((rank, list(chunk.offsets), list(chunk.sizes)))
    return manifest


def _box(offsets: Sequence[int], lengths: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + length) for at, length in zip(offsets, lengths, strict=True))


def _key(name: str, offsets: Sequence[int]) -> str:
    return f"{name}@{','.join(map(str, offsets))}"
