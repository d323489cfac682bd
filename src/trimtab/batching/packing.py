"""From a rank's micro-batches to the tensors of its passes. All of it runs on the host."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from trimtab.batch import LastLayer, Origins, Pack, Runs, Spans, Trunk, rows_of, runs_between
from trimtab.batching.images import with_images
from trimtab.batching.partition import Forest, MicroBatch
from trimtab.data.examples import IGNORE, Examples
from trimtab.region import share


def packs(
    examples: Examples,
    forest: Forest,
    weights: float | np.ndarray,
    multiple: int = 1,
    ancestors: tuple[Trunk, ...] = (),
) -> Iterator[Pack]:
    """In running order, each with a multiple of `multiple` tokens.

    `weights` has a number for each supervised token of `examples`, or one for all.
    """
    for batch in forest:
        # A rank may have children only because another rank has. They are fillers, and read nothing.
        trunk = Trunk(batch.tokens if batch.stop else 0) if batch.children else None
        above = ancestors if len(batch.tree) else tuple(Trunk(0) for _ in ancestors)
        yield with_images(_pack(examples, batch, weights, multiple, above, trunk), examples, batch)
        if trunk:
            yield from packs(examples, batch.children, weights, multiple, (*ancestors, trunk))


def padded(tokens: int, multiple: int) -> int:
    """A pack with no examples has filler alone, which keeps a rank in step with the others' collectives."""
    return tokens + -tokens % multiple or multiple


def lengthened(lengths: Sequence[int], limits: Sequence[int], multiple: int) -> list[int]:
    """Each within its limit, so that their sum is the next multiple. That of `limits` is one."""
    missing, longer = -sum(lengths) % multiple, []
    for length, limit in zip(lengths, limits, strict=True):
        longer.append(min(length + missing, limit))
        missing -= longer[-1] - length
    return longer


def context_share(pack: Pack, ranks: int, rank: int, rows: np.ndarray | None = None) -> Pack:
    """What one rank of a context-parallel group runs of the group's pack. `rows` stand for those of a fake one."""
    if ranks == 1:
        return pack
    own = share(len(pack), ranks, rank)
    rows = pack.rows.numpy() if rows is None else rows

    def cut(x: Tensor) -> Tensor:
        return x[..., own.start : own.stop].clone()

    def here(rows: np.ndarray) -> np.ndarray:
        return (rows >= own.start) & (rows < own.stop)

    images = (
        replace(each, rows=np.where(here(each.rows), each.rows - own.start, -1)) for each in pack.images
    )
    return replace(
        pack,
        tokens=cut(pack.tokens),
        positions=cut(pack.positions),
        rows=torch.tensor(rows[here(rows)] - own.start),
        last_layer=None,  # the exchanges around a mixer are for equal runs of all the tokens
        images=tuple(image for image in images if image.rows.max() >= 0),
        copies=None if pack.copies is None else cut(pack.copies),
        supervised_copies=None if pack.supervised_copies is None else cut(pack.supervised_copies),
        row_counts=tuple(np.bincount(rows // len(own), minlength=ranks).tolist()),
    )


def _pack(
    examples: Examples,
    batch: MicroBatch,
    weights: float | np.ndarray,
    multiple: int,
    ancestors: tuple[Trunk, ...],
    trunk: Trunk | None,
) -> Pack:
    held = batch.start
    tokens, keys, learned = [], list[Runs](), [np.empty((0, 3), np.int64)]
    firsts = np.cumsum(examples.supervised) - examples.supervised
    positions = batch.spans()
    path: Runs = (range(held),) if held else ()  # the keys of the example before
    end, copies = held, np.zeros(padded(batch.tokens, multiple), np.float32)
    for entry, own in batch.parts():
        if own.stop <= held:
            continue
        example = examples[entry.example]
        path = _extended(runs_between(path, 0, own.start), range(end, end + len(own)))
        if own:
            tokens.append(example.input_ids[own.start : own.stop])
            if own.stop == positions[len(keys)].stop:  # the span's last example
                keys.append(path)
            end += len(own)
        following = example.labels[held + 1 : own.stop + 1]
        (known,) = np.nonzero(following != IGNORE)
        first = firsts[entry.example] + np.count_nonzero(example.labels[1 : held + 1] != IGNORE)
        places = first + np.arange(len(known))
        own_rows = rows_of(path)[held:] - held
        copies[own_rows] += 1
        learned.append(np.stack([own_rows[known], following[known], places], axis=1))
    if filler := padded(end - held, multiple) - (end - held):
        tokens.append(np.zeros(filler, np.int32))
        positions.append(range(filler))
        keys.append((range(end, end + filler),))

    every = np.concatenate(learned)  # a row, a target and a place for each supervised token
    pairs, triples = np.unique(every[:, :2], axis=0, return_inverse=True)
    rows, targets = np.ascontiguousarray(pairs.T)
    origins = Origins(every[:, 2], triples.ravel())
    own_weights = np.broadcast_to(weights, examples.supervised.sum())[origins.tokens]
    spans = replace(Spans.of([*map(len, positions)], keys=keys), ancestors=ancestors, trunk=trunk)
    return Pack(
        tokens=torch.from_numpy(np.concatenate(tokens).astype(np.int64)),
        positions=torch.from_numpy(rows_of(positions)),
        spans=spans,
        rows=torch.from_numpy(rows),
        targets=torch.from_numpy(targets),
        weights=torch.from_numpy(np.bincount(origins.triples, own_weights).astype(np.float32)),
        last_layer=_last_layer(spans, rows, multiple),
        origins=origins,
        copies=torch.from_numpy(copies),
        supervised_copies=torch.from_numpy(
            np.bincount(every[:, 0], minlength=len(copies)).astype(np.float32)
        ),
    )


def _last_layer(spans: Spans, rows: np.ndarray, multiple: int) -> LastLayer | None:
    """Every span keeps a query, so that no tensor is empty and the keys' order stands."""
    ends = list(accumulate(spans.lengths))
    outputs = np.unique(rows) if len(rows) else np.array([ends[-1] - 1])
    if padded(len(outputs), multiple) == ends[-1]:
        return None
    firsts = np.append(outputs, ends[-1])[np.searchsorted(outputs, [0, *ends[:-1]])].tolist()
    needed = [max(1, end - first) for first, end in zip(firsts, ends, strict=True)]
    lengths = lengthened(needed, spans.lengths, multiple)
    queries = [range(end - length, end) for length, end in zip(lengths, ends, strict=True)]
    fewer = replace(Spans.of(lengths, keys=spans.keys), ancestors=spans.ancestors, trunk=spans.trunk)
    unread = np.delete(np.arange(ends[-1]), outputs)
    outputs = np.union1d(outputs, unread[: -len(outputs) % multiple])
    return LastLayer(fewer, torch.from_numpy(rows_of(queries)), torch.from_numpy(outputs))


def _extended(path: Runs, run: range) -> Runs:
    if run and path and path[-1].stop == run.start:
        return (*path[:-1], range(path[-1].start, run.stop))
    return (*path, run) if run else path
