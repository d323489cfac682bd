"""Keeping other libraries' advice out of a job's output."""

import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from transformers.utils import logging as transformers_logging

from trimtab.terminal import can_redraw

_LEVELS = {
    "transformers": logging.ERROR,
    "huggingface_hub": logging.ERROR,
    "torch._subclasses.fake_tensor": logging.CRITICAL,  # it logs what it goes on to raise
}


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Python's -W option and PYTHONWARNINGS bring the warnings back. Download bars stay on a terminal."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        if not sys.warnoptions:
            warnings.simplefilter("ignore")
            for name, level in _LEVELS.items():
                logger = logging.getLogger(name)
                stack.callback(logger.setLevel, logger.level)
                logger.setLevel(level)
        if not can_redraw() and transformers_logging.is_progress_bar_enabled():
            transformers_logging.disable_progress_bar()
            stack.callback(transformers_logging.enable_progress_bar)
        yield
