"""Writing the folder of a model in Hugging Face's layout."""

import json
import math
import shutil
from pathlib import Path
from typing import Any

import torch

from trimtab.checkpoint.reader import WeightFiles
from trimtab.checkpoint.writer import write_tensors
from trimtab.data.chat import end_token_ids
from trimtab.errors import InputError
from trimtab.models.source import ModelSource

_COPIED_FILES = ("generation_config.json", "*processor_config.json", "LICENSE*", "NOTICE*")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def check_new(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder. Name a new one, or remove it.")


def main_dtype(files: WeightFiles) -> torch.dtype:
    floats = (name for name in files.names if files.dtype(name).is_floating_point)
    return files.dtype(max(floats, key=lambda name: math.prod(files.shape(name))))


def write_model(folder: Path, source: ModelSource, files: WeightFiles) -> list[str]:
    """Write the weights as they are read, with the config and the tokenizer, and return findings."""
    names = list(files.names)
    if source.config.tie_word_embeddings and _HEAD in files:  # a pipeline's last stage has its own copy
        _check_tie(files)
        names.remove(_HEAD)
    findings = write_settings(folder, source, source.tokenizer(), main_dtype(files))
    write_tensors(
        folder, "model", [(name, files.shape(name), files.dtype(name)) for name in names], files.read
    )
    return findings


def write_settings(
    folder: Path, source: ModelSource, tokenizer: Any, dtype: torch.dtype, untied: bool = False
) -> list[str]:
    """Write the config, the generation config and the tokenizer, and return findings."""
    code = ("*.py",) if source.settings.trust_remote_code and not source.is_converted else ()
    base_folder = source.folder(weights=False)
    for pattern in _COPIED_FILES + code:
        for file in filter(Path.is_file, base_folder.glob(pattern)):
            shutil.copyfile(file, folder / file.name)
    # Before the dtype is set, since building a skeleton resets it.
    source.config.architectures = source.config.architectures or [type(source.skeleton()).__name__]
    for config in (source.config, source.config.get_text_config()):
        config.dtype = dtype
        if untied:
            config.tie_word_embeddings = False
    source.config.save_pretrained(folder)
    if tokenizer is None:
        return ["No tokenizer was found, so none is written."]
    tokenizer.save_pretrained(folder)
    return _add_end_tokens(folder / "generation_config.json", source.config, tokenizer)


def _check_tie(files: WeightFiles) -> None:
    rows = range(files.shape(_HEAD)[0])
    pairs = zip(files.reader(_EMBEDDING).chunks(rows), files.reader(_HEAD).chunks(rows), strict=True)
    if not all(torch.equal(embedding, head) for (_, embedding), (_, head) in pairs):
        raise InputError(
            f"The config ties the head to the embedding, but {files.folder} holds different values. "
            "Set model.overrides={tie_word_embeddings: false}."
        )


def _add_end_tokens(file: Path, config: Any, tokenizer: Any) -> list[str]:
    """A base model's settings may not stop at the token that its template ends a turn with."""
    try:
        settings = json.loads(file.read_bytes()) if file.is_file() else {}
        learned = end_token_ids(tokenizer)
    except (InputError, ValueError) as error:
        return [f"{file.name} is left as it was: {error}"]
    ends = settings.get("eos_token_id", getattr(config.get_text_config(), "eos_token_id", None))
    ends = [ends] if isinstance(ends, int) else list(ends or ())
    if not (added := [token for token in learned if token not in ends]):
        return []
    file.write_text(json.dumps(settings | {"eos_token_id": ends + added}, indent=2) + "\n")
    return [f"{file.name} now also stops at {', '.join(tokenizer.convert_ids_to_tokens(added))}."]
