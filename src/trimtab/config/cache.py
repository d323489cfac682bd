"""Where trimtab keeps what it can make again."""

import os
from pathlib import Path

from trimtab.errors import InputError


def cache_folder() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "trimtab")
    return Path(os.environ.get("TRIMTAB_CACHE") or usual).expanduser().absolute()


def unwritable_cache(error: OSError) -> InputError:
    return InputError(
        f"Cannot write to the cache in {cache_folder()}: {error.strerror}. "
        "Make room there, or set TRIMTAB_CACHE to another folder."
    )
