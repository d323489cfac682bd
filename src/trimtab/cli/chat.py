"""`trimtab chat`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from typing import Annotated

import typer

from trimtab.starting import starting
from trimtab.terminal import meanwhile, printable, say, typed


def chat(
    run_or_model: Annotated[
        str,
        typer.Argument(help="A run's folder, a checkpoint's, an adapter's, or a model's folder or Hub name."),
    ],
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Answer this and stop.")] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, metavar="N", help="The longest reply.")] = 256,
    device: Annotated[str, typer.Option(metavar="auto|cpu|cuda|npu", help="Where the model runs.")] = "auto",
    image: Annotated[
        list[str] | None, typer.Option(metavar="FILE", help="An image for the first message; repeatable.")
    ] = None,
    temperature: Annotated[float, typer.Option(min=0, max=100, metavar="T", help="0 is greedy.")] = 0.0,
) -> None:
    """Talk to a run, an adapter or a model. End with Ctrl-D."""
    with starting():
        from trimtab.device import open_device
        from trimtab.export.chat import Chat
        from trimtab.job.quiet import quiet_libraries

    messages = [{"role": "system", "content": typed(system)}] if system else []
    with quiet_libraries():
        with meanwhile("Loading the model"):
            model = Chat(run_or_model, open_device(device))
        for text in _typed_lines() if prompt is None else [prompt]:
            messages.append({"role": "user", "content": typed(text)})
            reply = model.reply(
                messages,
                max_new_tokens,
                lambda piece: print(printable(piece), end="", flush=True),
                image or (),
                temperature,
            )
            messages.append({"role": "assistant", "content": reply})
            print()


def _typed_lines() -> Iterator[str]:
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        say("Type a message and press Enter. Ctrl-D ends the chat.")
    if is_terminal and sys.stdout.isatty():
        with suppress(ImportError):
            import_module(
                "readline"
            )  # arrow keys and history, and erasing characters that are two cells wide
    while True:
        if is_terminal and not sys.stdout.isatty():  # `input` would put its prompt among the replies
            print("> ", end="", file=sys.stderr, flush=True)
        try:
            line = input("> " if is_terminal and sys.stdout.isatty() else "")
        except EOFError:
            break
        if line.strip():
            yield line
    if is_terminal:
        say("")
