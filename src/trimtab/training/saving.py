"""Writing tensors that are spread over ranks: rank 0 collects and writes one at a time."""

import copy
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from trimtab.checkpoint import durable
from trimtab.checkpoint.reader import WeightFiles
from trimtab.checkpoint.sharded import is_finite
from trimtab.checkpoint.writer import replacing, write_tensors
from trimtab.data.chat import with_template
from trimtab.errors import TrimtabError
from trimtab.lora.peft_format import STEM, file_key, read_adapter, write_adapter_config
from trimtab.models.blueprint import Blueprint
from trimtab.models.slots import Slot
from trimtab.ops.region import Region
from trimtab.parallel.mesh import Mesh
from trimtab.training.engine import Engine
from trimtab.training.gradients import owns

Parts = Mapping[str, tuple[Slot, Tensor]]  # by name in the file: a slot, and its local part


def save_result(
    engine: Engine, blueprint: Blueprint, folder: Path, dtype: torch.dtype, add: Callable[[Path], None]
) -> None:
    """The adapter in PEFT's layout, or the whole model in Hugging Face's. Every rank must call it.

    On the rank that writes, `add` may put more files into the draft.
    """
    selection, writes = blueprint.selection, engine.mesh.rank == 0
    with replacing(folder) if writes else nullcontext(folder) as draft:
        if selection:
            parts = {file_key(slot.name): (slot, slot.local) for slot in engine.slots if slot.trained}
            write_spread(engine.mesh, parts, draft, STEM, shard_bytes=None)
        else:
            parts = {slot.name: (slot, slot.local) for slot in engine.slots}
            write_spread(engine.mesh, parts, draft, "model", trained_dtype=dtype)
        if writes:
            _describe(blueprint, draft, dtype)
            add(draft)
            for path in (*draft.iterdir(), draft):
                durable.flush(path)
        written = folder.resolve().with_name(engine.mesh.host.objects(draft.name)[0])
        check_written(engine.mesh, parts, WeightFiles(written, STEM if selection else "model"))
        if writes and selection:
            read_adapter(str(draft))
    if writes:
        durable.flush(folder.parent)


def check_written(mesh: Mesh, parts: Parts, files: WeightFiles) -> None:
    """Each rank reads its parts back from the disk, and compares. That also finds replicas that drifted apart."""

    def fault(name: str, slot: Slot, local: Tensor) -> str | None:
        if name not in files or files.shape(name) != slot.shape:
            return f"{name} is missing from what was written. Check the disk."
        for place, rows in slot.region.runs():
            for run, chunk in files.reader(name).chunks(rows, slot.region.columns):
                held = torch.atleast_1d(local)[place][run.start - rows.start :][: len(run)]
                if slot.trained and not is_finite(chunk):
                    return (
                        f"{name} is not finite in {chunk.dtype}. Lower optim.lr, or use another model.dtype."
                    )
                if slot.trained and not torch.equal(chunk.view(held.shape), held.to("cpu", chunk.dtype)):
                    return f"{name} reads back unlike what rank {mesh.rank} holds. Check the disk."
        return None

    own = next(filter(None, (fault(name, *part) for name, part in parts.items())), None)
    if found := next(filter(None, mesh.host.objects(own)), None):
        raise TrimtabError(f"The result was not saved: {found} The checkpoints are untouched.")


def write_spread(
    mesh: Mesh,
    parts: Parts,
    folder: Path,
    stem: str,
    shard_bytes: int | None = 4 * 2**30,
    trained_dtype: torch.dtype = torch.float32,
) -> None:
    own = {name: part for name, part in parts.items() if owns(part[0], mesh) and part[1].numel()}
    listing = {
        name: (slot.shape, trained_dtype if slot.trained else slot.dtype, slot.region)
        for name, (slot, _) in own.items()
    }
    listings: list[Any] = [listing] * mesh.host.size
    if mesh.host.size > 1:
        dist.gather_object(listing, listings if mesh.rank == 0 else None, dst=0, group=mesh.host.handle)
    if mesh.rank > 0:
        for name in sorted(own):
            dist.send(own[name][1].to("cpu", listing[name][1]).contiguous(), 0, mesh.host.handle)
        return

    described: dict[str, tuple[tuple[int, ...], torch.dtype]] = {
        name: entry[:2] for listing in listings for name, entry in listing.items()
    }

    def pieces(name: str) -> Iterable[tuple[Region, Tensor]]:
        for rank, listing in enumerate(listings):
            if name in listing:
                shape, dtype, region = listing[name]
                piece = own[name][1] if rank == 0 else torch.empty(region.shape(shape), dtype=dtype)
                if rank:
                    dist.recv(piece, rank, mesh.host.handle)
                yield region, piece

    entries = [(name, *described[name]) for name in sorted(described)]
    write_tensors(folder, stem, entries, lambda name: joined(*described[name], pieces(name)), shard_bytes)


def joined(shape: tuple[int, ...], dtype: torch.dtype, pieces: Iterable[tuple[Region, Tensor]]) -> Tensor:
    """A whole tensor from its pieces; on the host, unless one piece is all of it."""
    whole = None
    for region, piece in pieces:
        if piece.shape == shape:
            return piece
        whole = torch.empty(shape, dtype=dtype) if whole is None else whole
        target = whole if region.columns is None else whole[:, region.columns.start : region.columns.stop]
        for place, rows in region.runs():
            target[rows.start : rows.stop].copy_(piece[place])
        del piece
    assert whole is not None
    return whole


def _save_tokenizer(tokenizer: Any, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # the tokenizers library has no other type, even for a full disk
        if code := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise


def _describe(blueprint: Blueprint, folder: Path, dtype: torch.dtype) -> None:
    source, selection = blueprint.source, blueprint.selection
    if (tokenizer := blueprint.tokenizer()) is not None:
        _save_tokenizer(with_template(tokenizer), folder)
    for file in source.processor_folder.glob("*processor_config.json") if source.vision else ():
        shutil.copyfile(file, folder / file.name)
    if selection:
        modules = dict(blueprint.skeleton.named_modules())
        write_adapter_config(
            folder,
            base=source.name,
            rank=selection.rank,
            alpha=selection.alpha,
            rslora=selection.rslora,
            dropout=selection.dropout,
            modules=selection.adapted,
            all_modules=modules,
            also_train=selection.also_train,
            transposed=any(not isinstance(modules[name], torch.nn.Linear) for name in selection.adapted),
        )
        return
    config = copy.deepcopy(source.config)
    config.dtype, config.architectures = dtype, [type(blueprint.skeleton).__name__]
    config.save_pretrained(folder)
    original = source.folder(weights=False)
    for pattern in ("generation_config.json", *(["*.py"] if source.settings.trust_remote_code else [])):
        for file in original.glob(pattern):
            shutil.copyfile(file, folder / file.name)
