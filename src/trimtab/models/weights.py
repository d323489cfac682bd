"""Where each slot's first values come from, and filling a rank's part from there."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from trimtab.checkpoint.chunks import CHUNK_ELEMENTS, row_runs
from trimtab.checkpoint.reader import WeightFiles
from trimtab.errors import InputError
from trimtab.lora.peft_format import STEM, file_key
from trimtab.models.blueprint import Blueprint
from trimtab.models.slots import Slot
from trimtab.ops.four_bit import Reader
from trimtab.ops.region import Region
from trimtab.parallel.sharding import held_rows


class Weights(Protocol):
    def reader(self, slot: Slot) -> Reader: ...


def load(slots: Sequence[Slot], weights: Weights) -> None:
    for slot in slots:
        if slot.four_bit:
            slot.four_bit.fill(weights.reader(slot), held_rows(slot.tensor), slot.stored())
        else:
            fill(slot.local, slot.region, weights.reader(slot))


def fill(local: Tensor, region: Region, reader: Reader) -> None:
    """Read a region alone, a chunk at a time."""
    local = torch.atleast_1d(local)
    for place, rows in region.runs():
        for run, chunk in reader.chunks(rows, region.columns):
            start = place.start + run.start - rows.start
            local[start : start + len(run)].copy_(chunk)


def derived_seed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:7])


class StartingWeights:
    """The base model's files, then `lora.init_from` or new adapters over them."""

    def __init__(self, blueprint: Blueprint, seed: int = 0) -> None:
        self.seed = seed
        self._stored, self.files = blueprint.stored, blueprint.stored.files
        self.adapter = WeightFiles(blueprint.start.folder, STEM) if blueprint.start else None

    def reader(self, slot: Slot) -> Reader:
        transposed = slot.four_bit is not None and bool(slot.module.transposed)
        if self.adapter and (slot.is_adapter or file_key(slot.name) in self.adapter):
            return _checked(self.adapter, file_key(slot.name), slot)
        if slot.is_adapter:
            return TensorReader(self._new_factor(slot))
        if keys := [self._stored.keys[name] for name in slot.sources if name in self._stored.keys]:
            self._check_tie(keys)
            return _checked(self.files, keys[0], slot, transposed)
        tensor = self._stored.read(slot.name)  # its form on disk is another, such as experts not yet stacked
        return TensorReader(tensor.T if transposed else tensor)

    def _new_factor(self, slot: Slot) -> Tensor:
        """PEFT's distribution, drawn whole from the seed and the name, so that no layout changes it."""
        if slot.name.endswith("lora_B"):
            return torch.zeros(slot.shape)
        generator = torch.Generator().manual_seed(derived_seed(self.seed, slot.name))
        bound = slot.shape[1] ** -0.5
        return torch.empty(slot.shape).uniform_(-bound, bound, generator=generator)

    def _check_tie(self, names: Sequence[str]) -> None:
        if len(names) < 2:
            return
        rows = range(min(8, self.files.shape(names[0])[0]))
        first, second = (next(iter(self.files.reader(name).chunks(rows)))[1] for name in names[:2])
        if not torch.equal(first, second):
            raise InputError(
                f"model.path: the config ties {names[1]} to {names[0]}, but the files hold different values. "
                "Set model.overrides={tie_word_embeddings: false}."
            )


def _checked(files: WeightFiles, name: str, slot: Slot, transposed: bool = False) -> Reader:
    expected = slot.four_bit.shape if slot.four_bit else slot.shape
    if files.is_quantized(name) and not slot.four_bit:
        transposed = bool(getattr(slot.module, "transposed", False))
        if transposed:  # stored in 4 bits as (out, in), and now to be trained whole
            return TensorReader(files.read(name).T)
    if (found := files.shape(name, transposed)) != expected:
        raise InputError(
            f"{name} in {files.folder} has shape {list(found)}, and this model needs {list(expected)}. "
            "Check that the files, config.json and model.overrides belong together."
        )
    return files.reader(name, transposed)


@dataclass(frozen=True)
class TensorReader:
    tensor: Tensor

    def chunks(
        self, rows: range, columns: range | None = None, multiple: int = 1
    ) -> Iterator[tuple[range, Tensor]]:
        tensor = torch.atleast_1d(self.tensor)
        tensor = tensor if columns is None else tensor[:, columns.start : columns.stop]
        for run in row_runs(rows, tensor[0].numel(), multiple, CHUNK_ELEMENTS):
            yield run, tensor[run.start : run.stop]
