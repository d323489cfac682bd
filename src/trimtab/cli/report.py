"""`trimtab report`."""

from pathlib import Path
from typing import Annotated

import typer

from trimtab.terminal import say


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN [RUN ...]", help="Folders that train wrote.")],
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Default: RUN/report.html, or comparison.html for several runs."),
    ] = None,
) -> None:
    """Write a page about a run, even a live or crashed one, or compare several."""
    from trimtab.job.reporting import write_report

    page, found = write_report(runs, out)
    for run in found:
        say(f"{run.path}: {run.state}, at step {run.step:,} of {run.steps:,}")
    say(f"Saved {page}")
