"""Changing the tensors inside a model's arguments, however they are nested."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from torch import Tensor


def with_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A copy in containers of the same classes. One that holds no tensor that changes is not copied."""
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, Mapping):
        items = dict(value.items())
    elif isinstance(value, list | tuple):
        items = dict(enumerate(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        items = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    else:
        return value
    changed = {key: new for key, old in items.items() if (new := with_tensors(change, old)) is not old}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(list((items | changed).values()))
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        return items | changed
    value = copy.copy(value)
    for key, new in changed.items():
        if isinstance(value, MutableMapping | list):
            value[key] = new
        else:
            object.__setattr__(value, key, new)  # it may be frozen
    return value
