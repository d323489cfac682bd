"""`trimtab generate`."""

from pathlib import Path
from typing import Annotated

import typer

from trimtab.config import parse_overrides
from trimtab.starting import starting
from trimtab.terminal import say


def generate(
    run_or_model: Annotated[
        str,
        typer.Argument(help="A run's folder, a checkpoint's, an adapter's, or a model's folder or Hub name."),
    ],
    file: Annotated[str, typer.Argument(help="Data in any format that training reads. Rows need no reply.")],
    out: Annotated[
        Path, typer.Option(metavar="OUT.jsonl", help="Each row as it came, with `response` added.")
    ],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[key=value ...]", help="Settings, such as sample.temperature=0.7."),
    ] = None,
) -> None:
    """Reply to each row of a file. Running it again goes on after the rows that are done."""
    overrides = parse_overrides(words or [])
    with starting():
        from trimtab.job.generate import generated

    with generated(run_or_model, file, out.expanduser(), overrides) as written:
        if written:
            say(f"Saved {written}")
