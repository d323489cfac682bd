"""What decides a run's result, so that one run is never continued as another."""

import hashlib
from collections.abc import Mapping
from typing import Any

import torch

from trimtab.checkpoint.reader import WeightFiles
from trimtab.config import Config, flatten
from trimtab.data import Corpus
from trimtab.data.cache import digest_of
from trimtab.lora.peft_format import STEM
from trimtab.models.blueprint import Blueprint

Recipe = dict[str, Any]

# How a job runs, how long, and where its files are. Files count by what they hold.
_INCIDENTAL = (
    "parallel.",
    "output.",
    "data.",
    "model.path",
    "model.tokenizer",
    "model.trust_remote_code",
    "lora.init_from",
    "train.steps",
    "train.epochs",
    "train.micro_tokens",
    "train.recompute",
    "train.share_prefixes",
)
_PROVENANCE = ("transformers_version", "_name_or_path")
_DIGESTS = ("the training data", "the tokenizer", "the base model", "the adapter in lora.init_from")


def recipe_of(config: Config, corpus: Corpus) -> Recipe:
    """All but the model's own files."""
    unused = ("lora.",) if config.train.method == "full" else ()
    settings = {
        key: value for key, value in flatten(config).items() if not key.startswith(_INCIDENTAL + unused)
    }
    # The fingerprint covers the last two as well, and could not name them.
    named = {f"data.{key}": getattr(config.data, key) for key in ("shuffle", "columns", "train_on")}
    return settings | named | {"the training data": corpus.fingerprint}


def model_recipe(blueprint: Blueprint) -> Recipe:
    """Reads a little of every weight."""
    tokenizer, start = blueprint.tokenizer(), blueprint.start
    fields = {key: value for key, value in blueprint.source.fields.items() if key not in _PROVENANCE}
    return {
        "the base model": digest_of(fields, _sampled(blueprint.stored.files)),
        "the tokenizer": tokenizer and digest_of(tokenizer.get_vocab(), tokenizer.chat_template),
        "the adapter in lora.init_from": start and _sampled(WeightFiles(start.folder, STEM)),
    }


def differences(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """Keys that a later release adds are absent from older records, and do not count."""
    return [
        f"{key} is another{', or is cut or held out otherwise' * (key == _DIGESTS[0])}"
        if key in _DIGESTS
        else f"{key} was {was}, and is {now[key]}"
        for key, was in earlier.items()
        if now.get(key, was) != was
    ]


def _sampled(files: WeightFiles) -> str:
    """Three rows of each matrix, and each vector whole: any further training changes those."""
    digest = hashlib.sha256()
    for name in sorted(files.names):
        shape = files.shape(name)
        digest.update(f"{name}{shape}".encode())
        count = shape[0] if shape else 1
        spans = (
            [range(row, row + 1) for row in (0, count // 2, count - 1)] if len(shape) > 1 else [range(count)]
        )
        for rows in spans if count else ():
            for _, chunk in files.reader(name).chunks(rows):
                digest.update(chunk.reshape(-1)[:4096].to(torch.float32).numpy().tobytes())
    return digest.hexdigest()[:16]
