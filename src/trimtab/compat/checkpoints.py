"""The engine's checkpoints: DeepSpeed's folders and `latest` file, around trimtab's own format."""

from pathlib import Path
from typing import Any

import torch

from trimtab.checkpoint import durable, sharded
from trimtab.checkpoint.manifest import NAME, DamagedError, Manifest
from trimtab.errors import InputError, TrimtabError
from trimtab.models.slots import Slot
from trimtab.ops.group import Group
from trimtab.training.core import Core
from trimtab.training.gradients import owns

LATEST = "latest"


def save(core: Core, root: Path, tag: str, state: dict[str, Any], latest: bool, frozen: bool) -> None:
    ranks = core.mesh.host
    if len(tags := set(ranks.objects(tag))) > 1:
        raise InputError(
            f"The ranks gave different tags: {', '.join(sorted(tags))}. Give one on all of them."
        )
    folder = _folder(root, tag)
    _on_leader(ranks, lambda: _refuse_others_files(folder))
    others = {
        f"weight/{slot.name}": _part(slot)
        for slot in _untrained(core)
        if owns(slot, core.mesh) and (frozen or slot.buffer)
    }
    sharded.save(folder, core.parts(only_owned=True) | others, state, ranks)
    _on_leader(ranks, lambda: durable.write_text(root / LATEST, tag) if latest else None)


def find(core: Core, root: Path, tag: str | None) -> tuple[Path, Manifest] | None:
    """Rank 0 checks every byte."""

    def read() -> tuple[Path, Manifest] | None:
        if tag is None and not (root / LATEST).exists():
            return None
        folder = _folder(root, (root / LATEST).read_text(errors="replace").strip() if tag is None else tag)
        if not (folder / NAME).exists():
            raise InputError(
                f"{folder} is no checkpoint of trimtab's engine. Check the tag. To start from one of DeepSpeed's, "
                "load its weights into the model before initialize."
            )
        try:
            manifest = Manifest.verified(folder)
        except DamagedError as damage:
            raise InputError(f"The checkpoint {folder} is damaged: {damage}. Give an earlier tag.") from None
        if "progress" not in manifest.state:
            raise InputError(f"{folder} is a checkpoint of `trimtab train`. Resume it with that command.")
        return folder, manifest

    return _on_leader(core.mesh.host, read)


def load(core: Core, folder: Path, manifest: Manifest, moments: bool, strict: bool) -> None:
    held = manifest.shapes
    if strict:
        own = {f"weight/{slot.name}" for slot in core.slots}
        if extra := sorted(name for name in held if name.startswith("weight/") and name not in own):
            raise InputError(
                f"{folder} has {extra[0]}, which this model lacks. Set load_module_strict=False."
            )
    untrained = {
        f"weight/{slot.name}": (slot, _part(slot))
        for slot in _untrained(core)
        if slot.buffer or manifest.state["frozen"] or f"weight/{slot.name}" in held
    }
    parts = core.parts(only_owned=False) | {name: part for name, (_, part) in untrained.items()}
    wanted = {
        name: part
        for name, part in parts.items()
        if (moments or name.startswith("weight/")) and (name in held or (strict and part.size.numel()))
    }
    sharded.load(folder, manifest, wanted)
    for slot, part in untrained.values():
        if part.local.dtype != slot.local.dtype:
            slot.local.copy_(part.local.view(torch.float32))


def _untrained(core: Core) -> list[Slot]:
    """Frozen weights, and the buffers that a state dict holds."""
    return [
        slot
        for slot in core.slots
        if not slot.trained
        and slot.tensor is not None
        and slot.holders[0][1] not in slot.module._non_persistent_buffers_set
    ]


def _part(slot: Slot) -> sharded.Part:
    """A buffer may rightly be infinite, as a mask is, and weights may not, so a buffer is stored as its bits."""
    local = slot.local
    if slot.buffer and local.is_floating_point():
        local = local.float().view(torch.int32)
    return sharded.Part(local, slot.shape, slot.region)


def _folder(root: Path, tag: str) -> Path:
    if tag in ("", "..", LATEST) or Path(tag).name != tag or "\0" in tag:
        raise InputError(
            f"{tag!r:.100} cannot be a checkpoint's tag. Give one folder's name, other than {LATEST}."
        )
    return root / tag


def _refuse_others_files(folder: Path) -> None:
    for path in folder.iterdir() if folder.exists() else ():
        if path.name != NAME and not path.match("rank-*.safetensors"):
            raise InputError(
                f"A checkpoint replaces its whole folder, and {path} would be lost. Give another tag."
            )


def _on_leader(ranks: Group, task: Any) -> Any:
    """Every rank gets rank 0's result, or its error."""
    result: Any = None
    try:
        result = task() if ranks.rank == 0 else None
    except TrimtabError as error:
        result = error
    except OSError as error:
        result = InputError(
            f"Cannot use {error.filename}: {error.strerror}. Correct that, or choose another folder."
        )
    if isinstance(result := ranks.objects(result)[0], TrimtabError):
        raise result
    return result
