"""Which tool a job file is for."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from trimtab.config.importers.deepspeed import find_sections, import_nested
from trimtab.config.importers.llama_factory import import_llama_factory, is_llama_factory
from trimtab.config.importers.megatron import import_megatron, training_command
from trimtab.config.importers.sheet import Imported, Sheet
from trimtab.config.importers.shell import read_script
from trimtab.config.importers.trl import import_trl
from trimtab.config.validation import nearest_key
from trimtab.config.yaml_files import parse_mapping, read_bytes
from trimtab.errors import InputError

_SCRIPT = re.compile(
    r"\A\W{0,9}#!|^[^#:\n]*(?:torchrun|--num-layers|--train-iters|train_gpt\.py)", re.MULTILINE
)
_DATA_SUFFIXES = {
    *(".jsonl", ".ndjson", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".feather"),
    *(".gz", ".idx", ".bin"),
}
_TRAINER_KEYS = {"model_name_or_path", "per_device_train_batch_size", "use_peft", "finetuning_type"}
# A program's own file may have these too.
_LIKELY_KEYS = {"model_name", "dataset_name", "num_train_epochs", "lora_r"}


def import_file(
    path: Path, flags: Sequence[str], overrides: Mapping[str, Any]
) -> tuple[Imported | Mapping[str, Any], set[str]]:
    """Another tool's job, or trimtab's own as it is; and the overrides that were a script's variables."""
    suffix = path.suffix.lower()
    if suffix in _DATA_SUFFIXES:
        raise InputError(f"{path} is data, not a job file. Write data.path={shlex.quote(str(path))}.")
    if os.path.isdir(path):
        job, folder = path / "config.yaml", shlex.quote(str(path))
        fix = (
            f"Give {shlex.quote(str(job))}"
            if os.path.isfile(job)
            else f"Write model.path={folder} or data.path={folder}"
        )
        raise InputError(f"{path} is a folder, not a job file. {fix}.")
    content = read_bytes(path)
    text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8", "replace")
    if suffix in (".sh", ".bash") or (suffix not in (".yaml", ".yml", ".json") and _SCRIPT.search(text)):
        variables = {name: str(value) for name, value in overrides.items() if "." not in name}
        script = read_script(text.removeprefix("\ufeff"), str(path), variables, os.environ)
        command = training_command(script.commands, str(path))
        imported = import_megatron([*command.words, *flags], overrides, command.folder)
        imported.notes[:0] = script.notes
        return imported, script.used
    if not text.strip():
        raise InputError(f"The job file {path} is empty. Write it again, or leave it out.")
    if flags:
        key = nearest_key(flags[0].partition("=")[0].lstrip("-").replace("-", "_"))
        raise InputError(
            f"{flags[0]} is no option of this command, and {path} is no script. "
            f"Write key=value; the nearest key is {key}."
        )
    return _import_mapping(parse_mapping(path, content), overrides, path.parent), set()


def _import_mapping(
    document: Mapping[Any, Any], overrides: Mapping[str, Any], folder: Path
) -> Imported | Mapping[str, Any]:
    is_ours = isinstance(document.get("model"), Mapping) or any("." in str(key) for key in document)
    has_deepspeed = any(find_sections(document))
    if not is_ours and document.keys() & (_TRAINER_KEYS if has_deepspeed else _TRAINER_KEYS | _LIKELY_KEYS):
        arguments = {str(name): value for name, value in document.items()}
        importer = import_llama_factory if is_llama_factory(document) else import_trl
        return importer(arguments, overrides, folder)
    if has_deepspeed:
        return import_nested(document, Sheet({}, overrides).devices())
    return document
