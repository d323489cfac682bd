"""`trimtab launch`."""

from pathlib import Path
from typing import Annotated

import typer

from trimtab.errors import InputError

AS_TYPED = {"allow_interspersed_args": False}  # whatever follows the script is the script's
MOST_DEVICES = 64


def launch(
    script: Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python file.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[ARG ...]", help="The script's own.")
    ] = None,
    devices: Annotated[
        int | None, typer.Option(min=1, max=MOST_DEVICES, metavar="N", help="By default, every accelerator.")
    ] = None,
    timeout: Annotated[
        float | None,
        typer.Option(metavar="SECONDS", help="End the job when it stands still this long. Default: never."),
    ] = None,
    pass_local_rank: Annotated[
        bool, typer.Option("--pass-local-rank", help="Give the script --local_rank=N, as DeepSpeed does.")
    ] = False,
) -> None:
    """Run your own training script, once on each device of this machine."""
    if timeout is not None and not timeout > 0:
        raise InputError(f"--timeout is {timeout:g}. Give seconds, above 0.")
    from trimtab.launch.script import run_script

    run_script(script, arguments or [], devices, timeout, pass_local_rank)
