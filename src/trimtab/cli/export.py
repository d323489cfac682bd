"""`trimtab export`."""

from pathlib import Path
from typing import Annotated

import typer

from trimtab.errors import InputError
from trimtab.starting import starting
from trimtab.terminal import meanwhile, note, say

_FORMATS = ("gguf", "ollama", "vllm")


def export(
    run: Annotated[str, typer.Argument(metavar="RUN", help="A run, a checkpoint, an adapter or a model.")],
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new file for gguf, and else a new folder.")],
    form: Annotated[
        str, typer.Option("--format", metavar="|".join(_FORMATS), help="vllm is for SGLang too.")
    ],
    quantize: Annotated[
        str | None, typer.Option(metavar="TYPE", help="Of a GGUF file, such as q8_0 or q4_k_m. Default: f16.")
    ] = None,
) -> None:
    """Write a result as llama.cpp, Ollama, vLLM or SGLang takes it, and print the command that serves it."""
    if form not in _FORMATS:
        raise InputError(
            f"--format: {form:.80} is not known. Give {', '.join(_FORMATS)}; vllm is for SGLang too."
        )
    with starting():
        from trimtab.export import serving
        from trimtab.job.quiet import quiet_libraries

    with quiet_libraries(), meanwhile("Exporting"):
        result = serving.export(run, out, form, quantize)
    note(result.findings)
    say(f"Saved {out}. To serve it, run{' either of' * (len(result.commands) > 1)}:")
    print("\n".join(result.commands))
