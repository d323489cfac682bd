"""The seconds in which a command imports torch and transformers."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from trimtab.terminal import meanwhile


@contextmanager
def starting() -> Iterator[None]:
    """The imports make a million objects and next to no garbage, so looking for it would only add a tenth."""
    collects, is_first = gc.isenabled(), "transformers" not in sys.modules
    gc.disable()
    try:
        with meanwhile("Loading torch and transformers"):
            yield
    finally:
        if is_first and not gc.get_freeze_count():  # what a launcher has frozen must stay so
            gc.freeze()
            gc.unfreeze()  # which leaves them in the oldest generation, unexamined
        if collects:
            gc.enable()
