"""The `trimtab` command."""

import gc
import sys
from typing import Any

from trimtab.cli.commands import app
from trimtab.errors import InputError, Stopped, TrimtabError
from trimtab.launch.stopping import die_with_torchrun, handling
from trimtab.terminal import forgive_encodings, say


def main() -> None:
    gc.set_threshold(100_000)  # building and tracing a model make many objects, and little garbage
    die_with_torchrun()
    forgive_encodings()
    try:
        with handling(_stop):
            app(prog_name="trimtab")
    except Stopped as stop:
        sys.exit(stop.exit_status)
    except TrimtabError as error:
        if not error.told:
            say(f"error: {error}")
        sys.exit(error.exit_status)
    except UnicodeEncodeError as error:
        if (encoding := sys.getfilesystemencoding()) == "utf-8":
            raise
        say(f"error: this locale's {encoding} cannot spell {error.object!r:.200}. Set PYTHONUTF8=1.")
        sys.exit(InputError.exit_status)
    except RuntimeError as error:
        if "Failed to load the backend extension" not in str(error):
            raise
        say(
            f"error: torch cannot start, because an accelerator's plug-in does not load: {error.__cause__}\n"
            "For Ascend, source CANN's set_env.sh, and run `trimtab doctor`. To go without the plug-in, set "
            "TORCH_DEVICE_BACKEND_AUTOLOAD=0 and parallel.device=cpu."
        )
        sys.exit(1)


def _stop(number: int, _: Any) -> None:
    """Unwind, so that workers are ended and half-written folders removed."""
    raise SystemExit(128 + number)
