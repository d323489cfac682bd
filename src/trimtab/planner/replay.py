"""A fast lane for fake tensors: an operation on shapes seen before only needs its result's shape again.

torch's own cache of fake results takes about 300 microseconds an operation, which a search cannot afford.
"""

from collections.abc import Hashable
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode, in_kernel_invocation_manager

_CPU, _META = torch.device("cpu"), torch.device("meta")
_PLAIN = (int, bool, type(None), str, torch.dtype, torch.device, torch.layout, torch.memory_format)
_GROUPED_MM, _UNSAFE_VIEW = torch.ops.aten._grouped_mm.default, torch.ops.aten._unsafe_view.default


class _Way(Enum):
    ASK_TORCH = auto()
    OVERWRITE = auto()  # only the first argument's values change, and a fake has none


class _Fresh(NamedTuple):
    """Results that each have a storage of their own."""

    container: type | None  # None for a lone tensor
    layouts: list[tuple[torch.Size, tuple[int, ...], torch.dtype]]


Memo = dict[Hashable, _Way | _Fresh]


class _UnusualError(Exception):
    pass


class Replay:
    """Gives what `func(*args, **kwargs)` returns under `mode`. Whatever is out of the ordinary goes to torch."""

    def __init__(self, mode: FakeTensorMode, memo: Memo) -> None:
        self._mode, self._memo = mode, memo
        self._attributes = vars(FakeTensor(mode, torch.empty(0, device=_META), _CPU))

    def __call__(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (func.is_view or func is _UNSAFE_VIEW) and _is_ordinary(args[0]):
            with in_kernel_invocation_manager(self._mode):
                views = func(*args, **kwargs)
                return self._fake(views) if isinstance(views, Tensor) else [*map(self._fake, views)]
        if func.namespace == "c10d":  # a collective returns its own arguments
            with in_kernel_invocation_manager(self._mode):
                return func(*args, **kwargs)
        if func is _GROUPED_MM and (product := _grouped_product(*args, **kwargs)) is not None:
            return product
        try:
            key = func, _signature(args), _signature(tuple(kwargs.items()))
        except _UnusualError:
            return func(*args, **kwargs)

        recipe = self._memo.get(key)
        if recipe is None and _only_overwrites(func):
            recipe = self._memo[key] = _Way.OVERWRITE
        if recipe is _Way.OVERWRITE:
            return args[0] if func._schema.returns else None
        if isinstance(recipe, _Fresh):
            return self._made(recipe)
        result = func(*args, **kwargs)
        if recipe is None:
            self._memo[key] = _recipe(func, args, result)
        return result

    def _made(self, recipe: _Fresh) -> Any:
        with torch._C._DisableTorchDispatch():
            results = [
                self._fake(torch.empty_strided(shape, stride, dtype=dtype, device=_META))
                for shape, stride, dtype in recipe.layouts
            ]
        return recipe.container(results) if recipe.container else results[0]

    def _fake(self, meta: Tensor) -> Tensor:
        """`FakeTensor(mode, meta, cpu)`, whose checks and setters would take a fifth of a trace's time."""
        fake = Tensor._make_subclass(FakeTensor, meta, dispatch_device=True, device_for_backend_keys=_CPU)
        vars(fake).update(self._attributes)
        return fake


def _grouped_product(
    left: Tensor, right: Tensor, offs: Tensor | None = None, *_: Any, **__: Any
) -> Tensor | None:
    """For experts. torch's fake version takes only bf16."""
    if offs is None or left.ndim != 2:
        return None
    groups = offs.shape if right.ndim == 2 else ()
    return left.new_empty((*groups, left.shape[0], right.shape[-1]))


def _is_ordinary(value: Any) -> bool:
    return type(value) is FakeTensor and value.fake_device == _CPU and value.constant is None


def _signature(value: Any) -> Hashable:
    kind = type(value)
    if kind is tuple or kind is list:
        return tuple(map(_signature, value))
    if kind is float:
        return (value,)  # apart from the equal int, since it may give another dtype
    if _is_ordinary(value):
        return value.shape, value.stride(), value.dtype
    if isinstance(value, _PLAIN):
        return value
    raise _UnusualError


def _only_overwrites(func: Any) -> bool:
    in_place = func.namespace == "aten" and func._schema.name.endswith("_") and func._schema.is_mutable
    return in_place and torch.Tag.inplace_view not in func.tags and len(func._schema.returns) < 2


def _recipe(func: Any, args: tuple[Any, ...], result: Any) -> _Way | _Fresh:
    container = type(result) if type(result) in (tuple, list) else None
    results = result if container else (result,)
    if func._schema.is_mutable or not all(map(_is_ordinary, results)):
        return _Way.ASK_TORCH
    given = {each.untyped_storage()._cdata for each in args if isinstance(each, Tensor)}
    for each in results:
        storage = each.untyped_storage()
        if storage._cdata in given or storage.nbytes() != each.nbytes:
            return _Way.ASK_TORCH
    return _Fresh(container, [(each.shape, each.stride(), each.dtype) for each in results])
