"""Which of a script's commands is ms-swift's, and its words as arguments."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from trimtab.config.yaml_files import read_mapping
from trimtab.errors import InputError
from trimtab.importers.megatron.flags import mentions_in
from trimtab.importers.megatron.launch import only_job
from trimtab.importers.shell import Command
from trimtab.importers.trainer import locate
from trimtab.importers.unknowns import is_unknown, question, spelled, unknowns_in

VISIBLE = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES")
IMAGE_VARIABLES = """
    MIN_PIXELS IMAGE_MIN_TOKEN_NUM IMAGE_FACTOR MAX_RATIO MAX_NUM INPUT_SIZE MAX_SLICE_NUMS MAX_PARTITION HD_NUM
    NUM_CROPS BASE_SIZE IMAGE_SIZE CROP_MODE DOWNSAMPLE_MODE
"""
# Those that bear on text or images. Others tune libraries, or videos and audio, which no job here has.
VARIABLES = (
    *("NPROC_PER_NODE", "NNODES", "USE_HF", "MAX_PIXELS", "IMAGE_MAX_TOKEN_NUM", "ROOT_IMAGE_DIR"),
    *("REASONING_EFFORT", "THINKING_MODE", *VISIBLE, *IMAGE_VARIABLES.split()),
)
_MODULE = re.compile(r"(?:.*/)?swift[/.]cli[/.](_megatron[/.])?(sft|pt|rlhf)(?:\.py)?")
_TEXTS = ("system", "response_prefix", "model_name", "model_author")
_PROGRAMS, _STAGES = ("swift", "megatron"), ("sft", "pt", "rlhf")


class Call(NamedTuple):
    launcher: list[str]  # the words in front, such as torchrun's
    is_megatron: bool
    stage: str
    words: list[str]


def call_in(words: Sequence[str]) -> Call | None:
    for index, (word, following) in enumerate(zip(words, [*words[1:], ""], strict=False)):
        if (program := word.rpartition("/")[2]) in _PROGRAMS and following in _STAGES:
            return Call([*words[:index]], program == "megatron", following, [*words[index + 2 :]])
        if module := _MODULE.fullmatch(word):
            return Call([*words[:index]], bool(module[1]), module[2], [*words[index + 1 :]])
    return None


def swift_command(commands: Sequence[Command], script: str) -> Command | None:
    """None for another trainer's script."""
    found = {(*call.words,): each for each in commands if (call := call_in(each.words))}
    if not found and (other := next((each for each in commands if each.words[0] in _PROGRAMS), None)):
        raise InputError(
            f"{script} runs `{spelled(' '.join(other.words[:2])):.80}`, which trains nothing. Give a script with "
            "sft, pt or rlhf."
        )
    return only_job([*found.values()], script)


def arguments_in(words: Sequence[str], folder: Path | None) -> dict[str, Any]:
    """A first word that is no flag names a YAML or JSON file. As in argparse, a name's last mention wins."""
    arguments: dict[str, Any] = {}
    mentions = mentions_in(words)
    # An unknown word that no flag needs as its value may be a whole group of flags.
    spare = [word for name, values in mentions for word in values[bool(name) :] if word == unknowns_in(word)]
    if asked := question(spare):
        raise InputError(f"The command may have more flags: {asked}")
    for word in mentions[0][1]:
        if is_unknown(word) or not word.endswith((".yaml", ".yml", ".json")):
            raise InputError(f"{spelled(word)!r:.80} belongs to no flag. Remove it, or give it two dashes.")
        arguments |= read_mapping(locate(word, folder))
    for name, values in mentions[1:]:
        arguments[name.replace("-", "_")] = values[0] if len(values) == 1 else values or True
    return arguments


def decoded(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """With truth values and JSON objects in the place of their text."""
    values = dict(arguments)
    for name, value in values.items():
        if isinstance(value, str) and name not in _TEXTS:
            if value.lower() in ("true", "false"):
                values[name] = value.lower() == "true"
            elif value.lstrip().startswith("{"):
                with suppress(ValueError, RecursionError):  # then it is refused as text
                    values[name] = json.loads(value)
    return values
