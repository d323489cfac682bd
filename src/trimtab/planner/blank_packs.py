"""Packs of given sizes for a trace: as much memory as real ones take, in fewer operations."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import torch

from trimtab.batch import Block, LastLayer, Pack, Runs, Spans, Trunk
from trimtab.batching.packing import lengthened, padded
from trimtab.kernels.reference.recurrence import CHUNK
from trimtab.planner.pack_sizes import PackSize, Step
from trimtab.segments import EMPTY, Segments


@dataclass(frozen=True)
class _BlankSpans(Spans):
    spare_chunks: int = 0
    count: int = 0  # of a real pack's spans, on an accelerator

    @cached_property
    def blocks(self) -> list[Block]:
        """The costliest for a GPU: that many spans, and a call in which every query and key of theirs is gathered."""
        if not self.count:
            return super().blocks
        tokens, keys = sum(self.lengths), max(run.stop for runs in self.keys for run in runs)
        count = min(max(2, self.count), tokens)
        own = [range(*edges) for edges in pairwise([*range(0, tokens, tokens // count)[:count], tokens])]
        blocks = [Block(run, range(keys - tokens, keys)[run.start : run.stop], True) for run in own]
        return blocks + [Block(run, range(keys // count), False) for run in own]

    @cached_property
    def segments(self) -> Segments:
        """With as many chunks as a real pack's: each of the last tokens is a segment by itself."""
        if self.trunk and self.trunk.tokens:
            return super().segments
        tokens = sum(self.lengths)
        chunks = math.ceil(tokens / CHUNK) + self.spare_chunks
        single = next((n for n in range(tokens) if n + math.ceil((tokens - n) / CHUNK) >= chunks), tokens - 1)
        return Segments((tokens - single, *[1] * single), (EMPTY,) * (1 + single), self.offsets.device)


def blank_packs(step: Step, multiple: int, on_cpu: bool) -> list[Pack]:
    packs: list[Pack] = []
    above: list[Trunk] = []
    for size in step:
        del above[size.depth :]
        trunk = Trunk(size.tokens * size.trunk)
        ancestors = tuple(each if size.held else Trunk(0) for each in above)
        packs.append(_pack(size, multiple, on_cpu, ancestors, trunk))
        above.append(trunk)
    return packs


def _pack(size: PackSize, multiple: int, on_cpu: bool, ancestors: tuple[Trunk, ...], trunk: Trunk) -> Pack:
    tokens, longest, held = padded(size.tokens, multiple), max(1, size.longest), size.held
    own = [range(held, held + tokens)[start : start + longest] for start in range(0, tokens, longest)]
    keys: list[Runs] = [(range(held), run) if held else (run,) for run in own]
    # An accelerator may copy every borrowed key. A CPU copies none, and one block shows what borrowing costs it.
    if (missing := size.borrowed - held * len(own)) > 0 and len(own) >= (2 if on_cpu else 1):
        whole, rest = divmod(min(missing, longest) if on_cpu else missing, held + tokens)
        more = [range(held + tokens)] * whole + ([range(rest)] if rest else [])
        keys[-1] = (*more, *keys[-1])

    def spans(lengths: list[int]) -> Spans:
        own = replace(Spans.of(lengths, keys=keys), ancestors=ancestors, trunk=trunk)
        count = 0 if on_cpu else max(size.spans, len(lengths))
        if count:  # a kernel's workspace goes by their number
            own = replace(own, offsets=torch.empty(count + 1, dtype=torch.int32))
        return _BlankSpans(**vars(own), spare_chunks=size.spare_chunks, count=count)

    def indices(count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.int64)

    last, outputs = None, padded(min(size.supervised, tokens), multiple)
    if outputs < tokens or size.trunk:  # a fork's row has several targets
        lengths = [max(1, min(len(run), size.queries - (run.start - held))) for run in own]
        lengths = lengthened(lengths, [*map(len, own)], multiple)
        last = LastLayer(spans(lengths), indices(sum(lengths)), indices(outputs))
    rows, targets, weights = indices(size.supervised), indices(size.supervised), torch.zeros(size.supervised)
    pack = Pack(indices(tokens), indices(tokens), spans([*map(len, own)]), rows, targets, weights, last)
    return replace(pack, copies=torch.zeros(tokens), supervised_copies=torch.zeros(tokens))
