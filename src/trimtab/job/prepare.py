"""The checks that come before any weight is read."""

import sys
from pathlib import Path

from trimtab.config import Config
from trimtab.data import Corpus, load_corpus
from trimtab.data.processors import processor_for
from trimtab.errors import InputError
from trimtab.models.blueprint import Blueprint


def training_blueprint(config: Config) -> Blueprint:
    blueprint = Blueprint(config.model, config.lora if config.train.method == "lora" else None)
    if blueprint.quantization and blueprint.selection is None:
        raise InputError(
            f"{config.model.path} is stored in 4 bits, which train.method=full cannot train. "
            "Use train.method=lora, or the model's 16-bit weights."
        )
    return blueprint


def saved_blueprint(config: Config) -> Blueprint:
    """The model as its files have it, with no new adapter."""
    return Blueprint(config.model, config.lora if config.lora.init_from else None)


def check_writable_name(folder: Path) -> None:
    """The tokenizers library writes every path in UTF-8, which would fail only at the run's end."""
    name = str(folder.absolute())
    if name.encode(sys.getfilesystemencoding(), "backslashreplace") != name.encode(errors="replace"):
        raise InputError(
            f"output.dir: {name} is not named in UTF-8 in this locale, so no tokenizer could be saved there. "
            "Set PYTHONUTF8=1, or choose a folder with an ASCII path."
        )


def read_corpus(config: Config, blueprint: Blueprint) -> Corpus:
    source, tokenizer, most = blueprint.source, blueprint.tokenizer(), config.data.max_image_tokens
    if most and not blueprint.vision:
        raise InputError(
            f"data.max_image_tokens: {source.config.model_type} is read as text alone. Remove it."
        )
    processor = (
        processor_for(source.config, source.processor_folder, tokenizer, most) if source.vision else None
    )
    return load_corpus(
        config.data,
        tokenizer,
        vocab_size=blueprint.vocabulary,
        context=source.context,
        seed=config.train.seed,
        processor=processor,
    )
