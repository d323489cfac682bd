"""`trimtab data`."""

from typing import Annotated, Any

import typer
from rich.console import Console
from rich.text import Text

from trimtab.cli.arguments import Json, Words, job_of, show_answer
from trimtab.job.paths import check_data_paths, check_model_paths
from trimtab.starting import starting
from trimtab.terminal import note, printable

_BAR_WIDTH = 40


def data(
    words: Words = None,
    show: Annotated[int, typer.Option(min=0, metavar="N", help="How many examples to print.")] = 3,
    as_json: Json = False,
) -> None:
    """Show what a job would train on. Supervised text stands in [[ ]], and in colour on a terminal."""
    config = job_of(words)
    check_model_paths(config)
    check_data_paths(config)
    with starting():
        from trimtab.job.inspect_data import inspect_data

    answer, examples = inspect_data(config, show)
    if as_json:
        show_answer(answer)
    else:
        console = Console(soft_wrap=True)
        for row, stretches in zip(answer["rows"], examples, strict=True):
            side = f", {row['side']}" if "side" in row else ""
            console.print(_literal(f"--- {row['origin']}{side}: {len(row['input_ids']):,} tokens", "bold"))
            marked = [
                _literal(f"[[{text}]]", "green") if is_on else _literal(text) for text, is_on in stretches
            ]
            console.print(Text().join(marked), end="\n\n")
        console.print(_literal("\n".join([*_histogram(answer["histogram"]), "", *_figures(answer)])))
    note(answer["findings"])  # last, where they are seen


def _literal(text: str, style: str = "") -> Text:
    """A Text is never read as markup."""
    return Text(printable(text), style)


def _histogram(bins: list[dict[str, int]]) -> list[str]:
    most = max(each["examples"] for each in bins)
    return [f"{'tokens':>17} {'examples':>10}"] + [
        f"{low:>7,} - {high:>7,} {count:>10,} {'#' * -(-_BAR_WIDTH * count // most)}".rstrip()
        for low, high, count in (each.values() for each in bins)
    ]


def _figures(answer: dict[str, Any]) -> list[str]:
    def counts(each: dict[str, Any]) -> str:
        return "{examples:,} examples, {tokens:,} tokens, {supervised_tokens:,} supervised tokens".format(
            **each
        )

    totals = f"{counts(answer)}, {answer['truncated']:,} truncated, {answer['skipped']:,} skipped"
    sources = (
        f"Source {name}, {each['share']:.1%}: {counts(each)}" for name, each in answer["sources"].items()
    )
    return [
        totals,
        *sources,
        *(f"Evaluation set {name}: {counts(each)}" for name, each in answer["evals"].items()),
    ]
