"""Which of a script's commands trains, and what its launcher says."""

import re
from collections.abc import Sequence
from typing import Any

from trimtab.errors import InputError
from trimtab.importers.megatron.flags import is_flag
from trimtab.importers.shell import Command
from trimtab.importers.translation import Translation
from trimtab.importers.unknowns import is_unknown, spelled

# From the surest sign to the weakest. Scripts also convert weights and prepare data, with some of the same flags.
_SIGNS = (
    r"--(train-iters|train-samples|lr)(=.*)?",
    r"(.*/)?(pre|post)train_\w+\.py",
    r"--(micro|global)-batch-size(=.*)?",
)


def only_job(commands: Sequence[Command], script: str) -> Command | None:
    if len(commands) > 1:
        lines = ", ".join(dict.fromkeys(str(each.line) for each in commands[:10]))
        raise InputError(
            f"{script} may start {len(commands)} different jobs (line {lines}), and a job file holds one. "
            "Keep one, or set the variable that chooses with NAME=VALUE."
        )
    return commands[0] if commands else None


def training_command(commands: Sequence[Command], script: str) -> Command:
    for sign in map(re.compile, _SIGNS):
        found = {(*each.words,): each for each in commands if any(map(sign.fullmatch, each.words))}
        if command := only_job([*found.values()], script):
            program = next((word for word in command.words if word.endswith(".py")), "")
            if re.match("inference|evaluat|generat", program.rpartition("/")[2]):
                raise InputError(
                    f"{script} starts {spelled(program)}, which trains nothing. Give a tuning script."
                )
            return command
    raise InputError(
        f"{script} has no command with Megatron's flags, such as --train-iters. If it starts another script, or "
        "TRL or LLaMA-Factory with a YAML file, give that file."
    )


def split_command(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The launcher's words, up to the program's name, and the program's."""
    for index, word in enumerate(words):
        if word.endswith(".py") and not is_flag(word):
            return list(words[:index]), list(words[index + 1 :])
    start = next((index for index, word in enumerate(words) if is_flag(word)), len(words))
    return list(words[:start]), list(words[start:])


def launcher_flags(words: Sequence[str]) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for word, following in zip(words, [*words[1:], "--end"], strict=False):
        if is_flag(word):
            name, equals, value = word.partition("=")
            flags[name.replace("_", "-")] = value if equals else is_flag(following) or following
    return flags


def read_launcher(translation: Translation, words: Sequence[str]) -> None:
    """torchrun's, DeepSpeed's or msrun's count of processes. Their other flags only find the nodes."""
    flags = launcher_flags(words)
    translation.ignore([*flags, "--master-*", "--node-rank", "--rdzv-*", "--standalone"])
    each = translation.spelling("--nproc-per-node", "--num-gpus", "--num-accelerators", "--worker-num")
    nodes = translation.spelling("--nnodes", "--num-nodes")
    translation.account("parallel.devices", [each, nodes])
    if "parallel.devices" in translation.overrides or translation.given.get(each) in ("auto", "gpu", "npu"):
        return
    if each in translation:
        count = translation.get(each, int, 1) * (
            1 if each == "--worker-num" else translation.get(nodes, int, 1)
        )
        translation.put("parallel.devices", count, each, nodes)
    elif hidden := [spelled(word) for word in words if is_unknown(word)]:
        translation.note(
            f"The launcher's {hidden[-1]} is not known, so every device is used. Set parallel.devices."
        )
