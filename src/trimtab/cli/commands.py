"""Each command's arguments and printing. Commands import torch only once their settings are found right."""

from pathlib import Path
from typing import Annotated, Any

import typer

import trimtab
from trimtab.cli.arguments import TAKES_FLAGS, Json, Words, job_of, show_answer, split_words
from trimtab.cli.chat import chat
from trimtab.cli.completion import complete, completion
from trimtab.cli.convert import convert
from trimtab.cli.data import data
from trimtab.cli.doctor import doctor
from trimtab.cli.export import export
from trimtab.cli.generate import generate
from trimtab.cli.help import explain
from trimtab.cli.importing import import_job
from trimtab.cli.launch import AS_TYPED, launch
from trimtab.cli.report import report
from trimtab.errors import DoesNotFitError
from trimtab.job.plan_view import describe, options_table, remedies
from trimtab.starting import starting
from trimtab.terminal import meanwhile, note, say

app = typer.Typer(
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"trimtab {trimtab.__version__}")
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Fine-tune language models: know first whether the job fits, and get one result on any layout."""


@app.command(context_settings=TAKES_FLAGS)
def train(words: Words = None) -> None:
    """Plan a job and run it. Running it again resumes from its newest checkpoint."""
    trimtab.train(job_of(words))


@app.command(context_settings=TAKES_FLAGS)
def plan(
    words: Words = None,
    hardware: Annotated[
        str | None,
        typer.Option(
            metavar="CARDS",
            help="Such as 8x910B or 4x24GiB; H100 alone compares counts. Default: this machine.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Say whether a job fits, how it would run, and how long it would take. Needs no weights."""
    job, overrides = split_words(words)
    answer = trimtab.plan(job, hardware, compare=not as_json, **overrides)
    note(answer.findings)
    show_answer(
        answer.to_json()
        if as_json
        else "\n".join(
            [
                describe(answer),
                *([] if answer.fits else ["", *remedies(answer)]),
                *options_table(answer.options),
            ]
        )
    )
    raise typer.Exit(0 if answer.fits else DoesNotFitError.exit_status)


@app.command("eval")
def evaluate(
    words: Words = None,
    adapter: Annotated[
        str | None, typer.Option(metavar="DIR", help="An adapter's folder, a run's, or a checkpoint's.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure the loss and scores on data.eval, or else on data.path. JOB may be a run's folder, or a checkpoint."""
    job, overrides = split_words(words)
    if answer := trimtab.evaluate(job, adapter, **overrides):
        lines = (_evaluated(name, each) for name, each in answer["sets"].items())
        show_answer(answer if as_json else "\n".join(lines))


def _evaluated(name: str, found: dict[str, Any]) -> str:
    figures = (
        f"{key} {value:.{2 if key == 'perplexity' else 4}f}"
        for key, value in found.items()
        if isinstance(value, float)
    )
    scores = "".join(f"; {key} {value:.4f}" for key, value in found.get("scores", {}).items())
    over = (
        f", over {count:,} supervised tokens" if (count := found["supervised_tokens"]) else ""
    )  # or sampled
    return f"{name}: {', '.join(figures)}{over}{scores}"


app.command()(generate)
app.command()(chat)


@app.command()
def merge(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder, or an adapter's.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new folder for the model.")],
    dtype: Annotated[
        str,
        typer.Option(
            metavar="auto|fp32|fp16|bf16", help="Of the weights. fp32 rounds none of the update away."
        ),
    ] = "auto",
) -> None:
    """Add a run's adapter to its base, and write a model that plain transformers loads."""
    with starting():
        from trimtab.export import merge
        from trimtab.job.quiet import quiet_libraries

    with quiet_libraries(), meanwhile("Merging"):
        result = merge.merge(run, out, dtype)
    note(result.findings)
    if result.logit_gap is not None:
        say(f"Largest logit gap to the trained 4-bit model: {result.logit_gap:.4g}")
    say(f"Saved {result.folder}")


app.command()(export)
app.command()(report)
app.command()(data)
app.command()(doctor)
app.command(context_settings=AS_TYPED)(launch)
app.command("import", context_settings=TAKES_FLAGS)(import_job)
app.command()(convert)
app.command()(completion)
app.command(hidden=True)(complete)
explain(app)
