"""A script's own state as JSON, which runs no code when it is read."""

import base64
from argparse import Namespace
from collections import Counter, OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from trimtab.errors import InputError

_SEQUENCES = {"list": list, "tuple": tuple, "set": set}
_MAPPINGS = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}


def encoded(value: Any, name: str) -> Any:
    """Whatever is not a JSON scalar becomes a pair of its kind and its content."""
    kind = type(value).__name__
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.number | np.bool_):
        return value.item()
    if isinstance(value, Path):
        return ["Path", str(value)]
    if type(value) is Tensor:
        content = safetensors.torch.save({"": value.detach().cpu().contiguous()})
        return ["Tensor", base64.b64encode(content).decode()]
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return ["ndarray", encoded(torch.from_numpy(value.copy()), name)]
    if type(value) is Namespace:
        return [kind, encoded(vars(value), name)]
    if type(value) in _SEQUENCES.values():
        return [kind, [encoded(item, f"{name}[{index}]") for index, item in enumerate(value)]]
    if type(value) in _MAPPINGS.values():
        return [
            kind,
            [[encoded(key, name), encoded(item, f"{name}[{key!r}]")] for key, item in value.items()],
        ]
    raise InputError(
        f"{name} is a {kind}, which only a pickle could hold. "
        "Give numbers, text, tensors and arrays, in lists, tuples and dicts."
    )


def decoded(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    kind, content = value
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](map(decoded, content))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]({decoded(key): decoded(item) for key, item in content})
    if kind == "Tensor":
        return safetensors.torch.load(base64.b64decode(content))[""]
    if kind == "ndarray":
        return decoded(content).numpy()
    return Path(content) if kind == "Path" else Namespace(**decoded(content))
