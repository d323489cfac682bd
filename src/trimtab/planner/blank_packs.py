"""Packs of given sizes for a trace: as much memory as real ones take, in fewer operations."""

from dataclasses import replace

import torch

from trimtab.batch import LastLayer, Pack, Runs, Spans, Trunk
from trimtab.data.packing import padded
from trimtab.planner.pack_sizes import PackSize, Step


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
    # An accelerator copies every borrowed key. A CPU copies none, and one block shows what borrowing costs it.
    if (missing := size.borrowed - held * len(own)) > 0 and len(own) >= (2 if on_cpu else 1):
        whole, rest = divmod(min(missing, longest) if on_cpu else missing, held + tokens)
        more = [range(held + tokens)] * whole + ([range(rest)] if rest else [])
        keys[-1] = (*more, *keys[-1])

    def spans(lengths: list[int]) -> Spans:
        return replace(Spans.of(lengths, keys=keys), ancestors=ancestors, trunk=trunk)

    def indices(count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.int64)

    last = None
    if multiple == 1 and size.supervised < tokens:
        lengths = [max(1, min(len(run), size.queries - (run.start - held))) for run in own]
        last = LastLayer(spans(lengths), indices(sum(lengths)), indices(max(1, size.supervised)))
    rows, targets, weights = indices(size.supervised), indices(size.supervised), torch.zeros(size.supervised)
    return Pack(indices(tokens), indices(tokens), spans([*map(len, own)]), rows, targets, weights, last)
