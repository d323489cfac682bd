"""`trimtab completion`. The scripts in shells/ ask `trimtab complete` at each Tab, so they never go out of date."""

from importlib.resources import files
from itertools import pairwise
from typing import Annotated, Any, NamedTuple

import typer

from trimtab.cli.help import is_argument
from trimtab.config.load import PATH_KEYS
from trimtab.config.validation import fields, kinds_of
from trimtab.errors import InputError

SHELLS = ("bash", "zsh", "fish")
_PATH_METAVARS = ("FILE", "DIR", "MODEL")


class Offer(NamedTuple):
    """`words` have their descriptions. After `=`, they stand for the value alone, as do the files."""

    words: dict[str, str]
    files: bool = False


def completion(shell: Annotated[str, typer.Argument(metavar="|".join(SHELLS), help="Your shell.")]) -> None:
    """Print a script that completes commands, options, files, settings and their values."""
    if shell not in SHELLS:
        raise InputError(f"There is no completion for {shell}. Give one of {', '.join(SHELLS)}.")
    print(files(__package__).joinpath("shells", f"trimtab.{shell}").read_text("utf-8"), end="")


def complete(context: typer.Context, words: list[str]) -> None:
    """For the last of the words after `trimtab`: a line that says whether files fit, then one for each offer."""
    offer = _offer(context.find_root(), words[:-1], words[-1])
    begun = words[-1].split("=", 1)[-1]
    print("files" if offer.files else "words")
    for word, description in offer.words.items():
        if word.startswith(begun):
            print(f"{word}\t{description}")


def _offer(root: Any, before: list[str], current: str) -> Offer:
    commands = root.command.commands
    if not before:
        names = root.command.list_commands(root)
        summaries = {name: commands[name].get_short_help_str() for name in names}
        return _options(root.command) if current.startswith("-") else Offer(summaries)
    if (command := commands.get(before[0])) is None:
        return Offer({})
    takes_value = {
        name: each
        for each in command.params
        if not is_argument(each) and not each.is_flag
        for name in each.opts
    }
    given = [
        word
        for previous, word in pairwise(before)
        if previous not in takes_value and not word.startswith("-")
    ]
    if given and command.context_settings.get("allow_interspersed_args") is False:
        return Offer({}, files=True)  # the rest is a script's own
    name, equals, _ = current.partition("=")
    if option := takes_value.get(name if equals else before[-1]):
        return _choices(option.metavar or "")
    if current.startswith("-"):
        return Offer({}) if equals else _options(command)

    arguments = [*filter(is_argument, command.params)]
    if not arguments or (len(given) >= len(arguments) and arguments[-1].nargs == 1):
        return _options(command)
    metavar = arguments[min(len(given), len(arguments) - 1)].metavar or ""
    if "key=value" in metavar:
        takes_job = not given and not metavar.startswith("[key=value")
        return _values(name) if equals else Offer(_keys(current), files=takes_job)
    return _choices(metavar) if "|" in metavar else Offer({}, files=True)


def _options(command: Any) -> Offer:
    options = {
        name: each.help or "" for each in command.params if not is_argument(each) for name in each.opts
    }
    return Offer(options | {"--help": "Show this command's options and examples."})


def _choices(metavar: str) -> Offer:
    return Offer(dict.fromkeys(metavar.split("|") if "|" in metavar else (), ""), metavar in _PATH_METAVARS)


def _keys(begun: str) -> dict[str, str]:
    """Sections first, since all the keys would fill a screen."""
    if "." in begun:
        return {f"{key}=": field.description or "" for key, field in fields().items()}
    return {key.partition(".")[0] + ".": "" for key in fields()}


def _values(key: str) -> Offer:
    kinds = kinds_of(fields()[key].annotation) if key in fields() else []
    words = [word for kind in kinds for word in (("true", "false") if kind is bool else [kind])]
    takes_files = key in (*PATH_KEYS, "data.eval")
    return Offer({str(word): "" for word in words if isinstance(word, str | int)}, takes_files)
