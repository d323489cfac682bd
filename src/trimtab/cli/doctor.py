"""`trimtab doctor`."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from trimtab.cli.arguments import Json, show_answer
from trimtab.doctor.check import Check
from trimtab.errors import InputError

_LONGEST = 3600


def doctor(
    devices: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many to try; by default, all.")
    ] = None,
    log: Annotated[
        Path | None,
        typer.Option(
            exists=True, dir_okay=False, metavar="FILE", help="Explain this log of a failed job instead."
        ),
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long a device or a collective may take.")
    ] = 60,
    as_json: Json = False,
) -> None:
    """Check this machine's versions, devices and collectives, or explain a failed job's log."""
    if not 0 < timeout <= _LONGEST:
        raise InputError(f"--timeout is {timeout:g}. Give seconds, above 0 and up to {_LONGEST}.")
    checks = []
    for check in _checks(devices, log, timeout):
        checks.append(check)
        if not as_json:
            show_answer(_shown(check))
    ok = all(check.ok for check in checks)
    if as_json:
        show_answer({"ok": ok, "checks": [*map(asdict, checks)]})
    raise typer.Exit(0 if ok else 1)


def _checks(devices: int | None, log: Path | None, timeout: float) -> Iterator[Check]:
    if log:
        from trimtab.doctor.log import explain_log

        yield explain_log(log)
    if devices or not log:  # a log is mostly read on another machine than the one that failed
        from trimtab.doctor.machine import examine

        yield from examine(devices, timeout)


def _shown(check: Check) -> str:
    text = f"{'ok  ' if check.ok else 'FAIL'}  {check.name}: {check.detail}"
    return (f"{text}\nRemedy: {check.remedy}" if check.remedy else text).replace("\n", "\n      ")
