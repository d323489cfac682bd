"""Writes weights in Hugging Face's layout, a tensor at a time."""

import json
import math
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import torch
from torch import Tensor

from trimtab import durable
from trimtab.checkpoint.chunks import CHUNK_ELEMENTS, bounded_runs, chunk_rows
from trimtab.checkpoint.tensor_file import DTYPES
from trimtab.errors import TrimtabError

Entry = tuple[str, tuple[int, ...], torch.dtype]


def write_tensors(
    folder: Path,
    stem: str,
    entries: Sequence[Entry],
    produce: Callable[[str], Tensor],
    shard_bytes: int | None = 4 * 2**30,
) -> None:
    """Write `{stem}.safetensors`, or shards and an index. `produce` is called once per entry, in order."""
    shards = [entries[run] for run in bounded_runs([*map(_size, entries)], shard_bytes or math.inf)] or [[]]
    names = [f"{stem}-{n:05d}-of-{len(shards):05d}.safetensors" for n in range(1, len(shards) + 1)]
    folder.mkdir(parents=True, exist_ok=True)
    for name, shard in zip(names if len(shards) > 1 else [f"{stem}.safetensors"], shards, strict=True):
        _write_file(folder / name, shard, produce)
    if len(shards) > 1:
        index = {
            "metadata": {"total_size": sum(map(_size, entries))},
            "weight_map": {
                entry[0]: name for name, part in zip(names, shards, strict=True) for entry in part
            },
        }
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


@contextmanager
def replacing(folder: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `folder`, and of all it holds, if the block succeeds."""
    try:
        with durable.replacing(folder.resolve()) as draft:
            draft.mkdir(parents=True)
            yield draft
    except OSError as error:
        if error.errno is None or isinstance(error, ConnectionError | TimeoutError):
            raise
        raise TrimtabError(f"Cannot write {folder}: {error}. Free some space, or write elsewhere.") from error


def remove_other_weights(folder: Path, kept: Collection[str]) -> None:
    """Of an earlier result there, which transformers would load in the place of the new one, or on top of it."""
    patterns = ("model*.safetensors*", "adapter_model.safetensors", "adapter_config.json", "trimtab.json")
    for file in [file for pattern in patterns for file in folder.glob(pattern) if file.name not in kept]:
        file.unlink()


def _size(entry: Entry) -> int:
    return math.prod(entry[1]) * entry[2].itemsize


def _write_file(path: Path, entries: Sequence[Entry], produce: Callable[[str], Tensor]) -> None:
    type_names = {dtype: name for name, dtype in DTYPES.items()}
    header: dict[str, dict] = {"__metadata__": {"format": "pt"}}
    end = 0
    # Widest types first, so that each tensor is aligned for readers that map the file.
    for entry in sorted(entries, key=lambda entry: -entry[2].itemsize):
        name, shape, dtype = entry
        start, end = end, end + _size(entry)
        header[name] = {"dtype": type_names[dtype], "shape": list(shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    with open(path, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, shape, dtype in entries:
            tensor = produce(name).detach()
            if tensor.shape != tuple(shape):
                raise ValueError(f"{name} was declared with shape {shape}, and has {tuple(tensor.shape)}")
            file.seek(8 + len(text) + header[name]["data_offsets"][0])
            _write_values(file, tensor, dtype)
            del tensor  # or it would live until the next one is whole
        file.flush()
        os.fsync(file.fileno())


def _write_values(file: BinaryIO, tensor: Tensor, dtype: torch.dtype) -> None:
    """Convert in chunks: the tensor may be on a device, strided or of another dtype."""
    if not tensor.numel():
        return
    rows = torch.atleast_1d(tensor)
    width = math.prod(rows.shape[1:])
    for chunk in rows.split(chunk_rows(width)):
        if width > CHUNK_ELEMENTS:
            _write_values(file, chunk[0], dtype)
        else:
            host = torch.empty(chunk.shape, dtype=dtype, device="cpu").copy_(chunk.cpu())
            file.write(host.view(-1).view(torch.uint8).numpy().data)
