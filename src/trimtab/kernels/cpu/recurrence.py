"""The C++ convolution and recurrences as fields of `Kernels`. As in native.py, tensors are made and checked here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from trimtab.kernels.cpu.library import Library
from trimtab.kernels.cpu.native import as_rows, covered
from trimtab.segments import Segments

CHUNK = 32  # as in recurrence.cpp
TAPS = 4  # as in convolution.cpp


def kernels(library: Library) -> dict[str, Callable[..., Any]]:
    return {
        "convolve": partial(_convolve, library),
        "delta_rule": partial(_recur, library, True),
        "state_space": partial(_recur, library, False),
    }


def _convolve(
    library: Library, x: Tensor, before: Tensor, taps: Tensor, bias: Tensor, segments: Segments, silu: bool
) -> Tensor:
    if len(taps) > TAPS or not covered(x):
        return NotImplemented
    width, channels = taps.shape
    _expect([x], (sum(segments.lengths), channels))
    _expect([before], (width - 1, channels), torch.float32)
    _expect([bias, taps[:1]], (1, channels), torch.float32)
    outside, taps = (functional.pad(rows, (0, 0, TAPS - len(rows), 0)) for rows in (before, taps))
    previous = segments.previous_rows(TAPS - 1)
    return _Convolve.apply(
        library, int(silu), as_rows(x), as_rows(outside), as_rows(taps), as_rows(bias), previous
    )


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, library: Library, silu: int, *operands: Tensor) -> Tensor:
        output = operands[0].new_empty(operands[0].shape)
        library.call("convolve", (*operands, silu), output)
        ctx.save_for_backward(*operands)
        ctx.library, ctx.silu = library, silu
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, _, taps, _, _ = operands = ctx.saved_tensors
        width, channels = taps.shape
        of_rows = taps.new_empty((width + len(x), channels))
        of_rows[:width].zero_()
        sums = taps.new_zeros((width + 1, channels)) if any(ctx.needs_input_grad[4:]) else None
        ctx.library.call("convolve_backward", (*operands, ctx.silu), as_rows(grad), of_rows, sums)
        of_weights = (None, None) if sums is None else sums.split(width)
        return None, None, of_rows[width:], of_rows[:width].clone(), *of_weights, None


def _recur(
    library: Library,
    delta: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    strength: Tensor,
    initial: Tensor | None,
    segments: Segments,
) -> tuple[Tensor, ...]:
    tokens, heads, value_size = sum(segments.lengths), *value.shape[1:]
    if heads % key.shape[1] or not covered(query, key, value):
        return NotImplemented
    _expect([query, key], (tokens, *key.shape[1:]))
    _expect([value], (tokens, heads, value_size))
    _expect([log_decay, strength], (tokens, heads), torch.float32)
    _expect([] if initial is None else [initial], (1, heads, key.shape[2], value_size), torch.float32)
    return _Recur.apply(library, int(delta), segments, query, key, value, log_decay, strength, initial)


class _Recur(torch.autograd.Function):
    """Keeps no states: backward computes them again."""

    @staticmethod
    def forward(
        ctx: Any, library: Library, delta: int, segments: Segments, *inputs: Any
    ) -> tuple[Tensor, Tensor]:
        _, key, value, log_decay, *_ = inputs
        output = value.new_empty(value.shape)
        final = log_decay.new_empty((1, value.shape[1], key.shape[2], value.shape[2]))
        operands = _operands(*inputs, output, final)
        library.call("recur", (*operands, *_layout(library, segments, key, value, keeps=False), delta))
        ctx.save_for_backward(*inputs)
        ctx.settings = library, delta, segments
        return output, final

    @staticmethod
    def backward(ctx: Any, grad: Tensor, of_final: Tensor) -> tuple[Tensor | None, ...]:
        library, delta, segments = ctx.settings
        query, key, value, log_decay, strength, initial = inputs = ctx.saved_tensors
        (tokens, key_heads, size), heads = key.shape, value.shape[1]
        by_head = [x.new_empty((tokens, heads, size)) for x in (query, key)]
        others = [x.new_empty(x.shape) for x in (value, log_decay, strength)]
        others.append(None if initial is None else initial.new_zeros(initial.shape))
        library.call(
            "recur_backward",
            (*_operands(*inputs, None, None), *_layout(library, segments, key, value, keeps=True), delta),
            _operands(*by_head, *others, grad, of_final),
        )
        if heads > key_heads:
            by_head = [x.unflatten(1, (key_heads, -1)).sum(2) for x in by_head]
        return None, None, None, *by_head, *others


def _operands(*tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(x if x is None else as_rows(x.flatten(0, 2) if x.ndim == 4 else x) for x in tensors)


def _layout(library: Library, segments: Segments, key: Tensor, value: Tensor, keeps: bool) -> tuple[Any, ...]:
    """The segments' table, each thread's memory for states as recurrence.cpp pads them, and a state's sizes."""
    counts = segments.chunk_counts(CHUNK)
    columns = segments.starts, segments.lengths, segments.parents, np.cumsum(counts) - counts
    table = segments.tensor("table", lambda: np.stack(columns, axis=1))
    sizes = key.shape[2], value.shape[2]
    keys, values = (size + -size % 16 for size in sizes)
    rows = len(counts) * keys + keeps * int(counts.sum()) * (keys + CHUNK)
    threads = min(library.threads(), value.shape[1])
    return table, value.new_empty((threads, rows * (values + 16)), dtype=torch.float32), *sizes


def _expect(tensors: list[Tensor], shape: tuple[int, ...], dtype: torch.dtype | None = None) -> None:
    for x in tensors:
        if x.shape != shape or x.dtype != (dtype or x.dtype):
            raise ValueError(f"expected {dtype or x.dtype} {list(shape)}, not {x.dtype} {list(x.shape)}")
