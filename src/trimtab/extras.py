"""Libraries that training can do without, and the extra in pyproject.toml that brings each."""

from importlib import import_module
from typing import Any

from trimtab.errors import InputError

# By module: the package, and its extra.
EXTRAS = {
    "bitsandbytes": ("bitsandbytes", "cuda"),
    "charset_normalizer": ("charset-normalizer", "data"),
    "openpyxl": ("openpyxl", "data"),
    "pyarrow": ("pyarrow", "data"),
    "peft": ("peft", "peft"),
    "PIL": ("pillow", "vision"),
    "tensorboard": ("tensorboard", "tensorboard"),
}


def optional(module: str, need: str) -> Any:
    """The module. Without it, an error that starts with `need`, such as "Reading images"."""
    top = module.partition(".")[0]
    try:
        return import_module(module)
    except ImportError as error:
        is_absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
        state = "is not installed" if is_absent else f"does not load ({error})"
        raise InputError(f"{need} needs {EXTRAS[top][0]}, which {state}. {how_to_install(top)}") from None


def how_to_install(module: str) -> str:
    """Never as `trimtab[extra]`: the name is not ours on PyPI."""
    package, extra = EXTRAS[module]
    return (
        f"It comes with the `{extra}` extra. In trimtab's folder, run: pip install '.[{extra}]'\n"
        f"Or, from anywhere: pip install --upgrade {package}"
    )
