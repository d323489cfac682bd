"""A model that a script holds in memory. `train` reads files, so they must hold the very same weights."""

import hashlib
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModelForCausalLM

from trimtab import durable
from trimtab.checkpoint.manifest import checksum
from trimtab.checkpoint.reader import WeightFiles
from trimtab.config import Config, updated
from trimtab.errors import InputError, TrimtabError
from trimtab.extras import optional
from trimtab.job.quiet import quiet_libraries
from trimtab.lora.peft_format import read_adapter
from trimtab.models.source import ModelSource
from trimtab.models.stored import StoredModel
from trimtab.models.wrapper import Spellings, auto_class, is_saved_alone, is_wrapper
from trimtab.terminal import note

# Scripts set these as a matter of course, and none changes what training computes.
_INCIDENTAL = """
    _name_or_path architectures dtype transformers_version use_cache pretraining_tp pad_token_id bos_token_id
    eos_token_id
"""


def check_held(model: Any, config: Config) -> list[str]:
    """trimtab builds the model afresh from its config, so it must be no more than that and its weights."""
    base = _base(model)
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError("model: some of its weights are not in memory. Give the model's name instead.")
    if config.train.method == "full" and (
        getattr(model, "is_quantized", False) or not any(each.requires_grad for each in model.parameters())
    ):
        raise InputError(
            "model: its weights are quantised or all frozen, so it needs a LoraConfig. Give one."
        )
    if base is not model and len(model.peft_config) > 1:
        raise InputError(
            "model: it has several adapters, and trimtab trains one. Merge or delete the others."
        )
    loader = auto_class(base.config)
    try:
        with torch.device("meta"):
            trust = config.model.trust_remote_code
            usual = loader.from_config(
                type(base.config).from_dict(_fields(base.config)), trust_remote_code=trust
            )
    except ValueError as error:
        raise InputError(f"model: transformers cannot build it as a causal language model: {error}") from None
    own = dict(base.named_modules(remove_duplicate=False))
    for name, module in usual.named_modules():
        held = own.get(name)
        if base is not model:  # PEFT wraps a module once for each of its adapted parameters
            held = (
                held.get_base_layer()
                if held is not None and hasattr(held, "get_base_layer")
                else getattr(held, "original_module", held)
            )
        kinds = type(held).__name__.removesuffix("4bit"), type(module).__name__
        if kinds[0] != kinds[1] and (base is model or held is not None):
            raise InputError(
                f"model: {name or 'it'} is a {type(held).__module__}.{kinds[0]}, where transformers has a {kinds[1]}, "
                "and trimtab would train the latter. For a model of your own, use trimtab.initialize."
            )
    if all(weight.device.type == "cpu" for weight in model.parameters()):
        return []
    return [
        "The model that was given keeps its device memory while trimtab trains a copy. Give its name instead."
    ]


@quiet_libraries()
def on_disk(model: Any, tokenizer: Any, config: Config) -> dict[str, Any]:
    """The settings that name these objects' files and frozen parts. Files that are lacking go into the run's folder."""
    settings: dict[str, Any] = {}
    if model is not None:
        check_held(model, config)
        base, state = _base(model), _base_state(model)
        source = _source(config)
        if not (source and _holds(source, base, state)):
            path = _kept(config, "base", lambda to: base.save_pretrained(to, state_dict=state))
            settings["model.path"] = path
            why = "No files of the model's name hold its weights and config as they are"
            note([f"{why}, so the base is {path}."])
            tokenizer = source.tokenizer() if tokenizer is None and source else tokenizer
        if config.train.method == "full" and (frozen := [f"^{re.escape(name)}" for name in _frozen(model)]):
            settings["train.freeze"] = [*config.train.freeze, *frozen]
        if base is not model:
            settings["lora.init_from"] = _kept(config, "start", lambda to: _save_adapter(model, to))
    if tokenizer is not None:
        settings["model.tokenizer"] = _kept(config, "tokenizer", tokenizer.save_pretrained)
    return settings


@quiet_libraries()
def reference_on_disk(model: Any, config: Config) -> str:
    """Its own name if those files hold it as it is, or else a copy in the run's folder."""
    named = model.name_or_path and _source(updated(config, {"model.path": model.name_or_path}))
    if named and not config.model.overrides and _holds(named, model, model.state_dict()):
        return model.name_or_path
    return _kept(config, "reference", model.save_pretrained)


@quiet_libraries()
def with_result(model: Any, weights: Path) -> Any:
    """As after TRL's training, the object that the script holds has the trained weights."""
    if not (weights / "adapter_config.json").exists():
        stored = StoredModel(model, WeightFiles(weights))
        for name, tensor in stored.tensors.items():
            tensor.detach().copy_(stored.read(name))
        return model
    peft = optional("peft", f"The adapter is in {weights}. Putting it on a model in Python")
    if _base(model) is model:
        return peft.PeftModel.from_pretrained(model, weights, is_trainable=True)
    peft.set_peft_model_state_dict(
        model, peft.load_peft_weights(str(weights), "cpu"), str(model.active_adapter)
    )
    return model


@quiet_libraries()
def loaded(config: Config, weights: Path | None) -> Any:
    source = ModelSource(config.model)
    changed = {"config": source.config} if config.model.overrides else {}
    loader = AutoModelForCausalLM if weights and _trained_alone(source, weights) else source.auto_class
    model = loader.from_pretrained(
        source.folder(), trust_remote_code=config.model.trust_remote_code, **changed
    )
    return with_result(model, weights) if weights else model


def _trained_alone(source: ModelSource, weights: Path) -> bool:
    """Whether a result is for a wrapper's language model by itself, as the first release trained some."""
    if not (weights / "adapter_config.json").exists():
        return is_saved_alone(AutoConfig.from_pretrained(weights)) if is_wrapper(source.skeleton()) else False
    own = Spellings(source.skeleton()).own
    return any(own(name) != name and name.startswith("model.") for name in read_adapter(weights).modules)


def _base(model: Any) -> Any:
    return model.get_base_model() if hasattr(model, "active_peft_config") else model


def _frozen(module: nn.Module, prefix: str = "") -> Iterator[str]:
    """The largest parts in which no weight takes a gradient."""
    yield from (
        prefix + name for name, each in module.named_parameters(recurse=False) if not each.requires_grad
    )
    for name, child in module.named_children():
        if {each.requires_grad for each in child.parameters()} == {False}:
            yield prefix + name
        else:
            yield from _frozen(child, f"{prefix}{name}.")


def _base_state(model: Any) -> dict[str, Tensor]:
    return {
        name.replace(".base_layer", "").replace(".original_module.", "."): tensor
        for name, tensor in _base(model).state_dict().items()
        if ".lora_" not in name and ".modules_to_save." not in name
    }


def _save_adapter(model: Any, folder: Path) -> None:
    model.save_pretrained(folder / "saved", save_embedding_layers=False)
    for file in (folder / "saved").rglob("adapter_*"):  # one that is not named "default" has a subfolder
        file.rename(folder / file.name)
    shutil.rmtree(folder / "saved")


def _source(config: Config) -> ModelSource | None:
    try:
        return ModelSource(config.model)
    except TrimtabError:
        return None


def _holds(source: ModelSource, model: Any, state: dict[str, Tensor]) -> bool:
    if getattr(model, "is_quantized", False) or source.stored_quantization:
        return False
    fields = [
        {k: v for k, v in _fields(each).items() if k not in _INCIDENTAL.split()}
        for each in (source.config, model.config)
    ]
    try:
        stored = StoredModel(source.skeleton(), source.weights())
        return (
            fields[0] == fields[1]
            and state.keys() == stored.tensors.keys()
            and all(
                torch.equal(stored.read(name).float(), held.to("cpu", torch.float32))
                for name, held in state.items()
            )
        )
    except TrimtabError:
        return False


def _fields(config: Any) -> dict[str, Any]:
    return {name: value for name, value in config.to_dict().items() if name != "quantization_config"}


def _kept(config: Config, kind: str, write: Callable[[Path], Any]) -> str:
    """Named after its content, so that it never replaces what an earlier run in that folder began from."""
    run = Path(config.output.dir or ".").expanduser().absolute()
    try:
        run.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=run, prefix=f".{kind}.") as drafts:
            (draft := Path(drafts, kind)).mkdir()
            write(draft)
            sums = sorted(checksum(file) for file in draft.rglob("*") if file.is_file())
            folder = run / f"{kind}-{hashlib.sha256(''.join(sums).encode()).hexdigest()[:8]}"
            if not folder.exists():
                durable.commit(draft, folder, displace=False)
            return str(folder)
    except OSError as error:
        raise InputError(
            f"output_dir: cannot write in {run}: {error.strerror}. Correct that, or choose another."
        ) from None
