"""PEFT's adapter folder: what its config and tensor names mean, and which of its options we refuse."""

import json
import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from trimtab.checkpoint.retrying import content_of
from trimtab.checkpoint.tensor_file import StoredTensor, read_header
from trimtab.config import ModelConfig
from trimtab.config.values import Count, Expression, Fraction, Positive, is_expression
from trimtab.errors import InputError

STEM = "adapter_model"
CONFIG_FILE = "adapter_config.json"
# trimtab's own addition: how training changed the base model, which PEFT's config has no place for.
_TRAINED_ON_FILE = "trimtab.json"
_TRAINED_ON = {"quantize", "double_quant", "quantize_experts", "overrides", "dtype"}

_PREFIX = "base_model.model."
_FACTORS = (".lora_A", ".lora_B")
MAGNITUDE = "lora_magnitude_vector"  # DoRA's length of each row
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"  # the rows themselves, whatever the name says
NESTED = ".base_layer"  # what a wrapper of PEFT's calls the module, or the other wrapper, inside it
# What mixtures once called an expert's layers and the router. PEFT takes such a target for the stacks as well.
_EXPERT_LEAVES = {"gate", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"}
Number = TypeVar("Number", int, float)

# These change nothing once the tensors are saved: labels, choices of modules that the tensors' names repeat,
# and details of options that are off.
_HARMLESS = {
    *("auto_mapping", "inference_mode", "peft_version", "revision", "runtime_config"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("megatron_core", "qalora_group_size", "eva_config"),
}
# Any other option must be off: null, false or empty.
_ALLOWED_VALUES = {
    "bias": ("none", None),
    "task_type": ("CAUSAL_LM", None),
    # The others (PiSSA, OLoRA, LoftQ, CorDA...) rewrite the base weights or change what is trained.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}
_USE_PEFT = "Use a plain LoRA adapter, or merge this one into its model with PEFT and start from the result."


class _Config(BaseModel, strict=True):
    """The options of adapter_config.json that are read, with PEFT's defaults."""

    base_model_name_or_path: str | None = None
    r: Count = 8
    lora_alpha: Positive = 8.0
    lora_dropout: Fraction = 0.0
    use_rslora: bool | None = None
    use_dora: bool | None = None
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    rank_pattern: dict[Expression, Count] | None = None
    alpha_pattern: dict[Expression, Positive] | None = None
    trainable_token_indices: Any = None  # checked against the tensors


@dataclass(frozen=True)
class Adapter:
    """A saved adapter. Names are those of the transformers model."""

    folder: Path
    rank: int
    alpha: float
    dropout: float
    base: str | None
    modules: tuple[str, ...]  # the modules with LoRA, and PEFT's wrappers of those with adapted parameters
    also_train: tuple[str, ...]  # PEFT's modules_to_save
    whole: tuple[str, ...]  # the parameters that are stored whole
    rslora: bool = False
    parameters: tuple[str, ...] = ()  # PEFT's target_parameters
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    tokens: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # the trained rows' ids, by module
    spellings: Mapping[str, str] = field(default_factory=dict)  # of modules, in the file; see `renamed`
    dora: bool = False

    def renamed(self, rename: Callable[[str], str]) -> "Adapter":
        """The adapter for a class that names the same modules otherwise. `rename` takes a parameter's name."""

        def module_of(name: str) -> str:
            return name.rpartition(".")[0]

        modules = {module_of(rename(f"{module}.weight")): module for module in self.modules}
        whole = {rename(name): name for name in self.whole}
        spellings = modules | {module_of(new): module_of(old) for new, old in whole.items()}
        return replace(self, modules=tuple(modules), whole=tuple(whole), spellings=spellings)

    def key(self, name: str) -> str:
        """The file's key for `<module>.lora_A`, `<module>.lora_B` or a parameter that is stored whole."""
        module, dot, leaf = name.rpartition(".")
        return file_key(self.spellings.get(module, module) + dot + leaf)


def matches(name: str, target: str) -> bool:
    """A target is the end of a name. One with more than a name's characters is an expression for all of it."""
    if name == target or name.endswith("." + target):
        return True
    return (
        not set(target).isdisjoint("*+|[(\\") and is_expression(target) and bool(re.fullmatch(target, name))
    )


def patterned(patterns: Mapping[str, Number], name: str, default: Number) -> Number:
    """A name's value in a rank_pattern or an alpha_pattern: that of the first expression that ends it."""
    return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", name)), default)


def lora_scale(rank: int, alpha: float, rslora: bool) -> float:
    return alpha / (math.sqrt(rank) if rslora else rank)


def file_key(parameter_name: str) -> str:
    """PEFT's key for `<module>.lora_A`, `<module>.lora_B` or a parameter that is stored whole."""
    return _PREFIX + parameter_name + (".weight" if parameter_name.endswith(_FACTORS) else "")


def read_adapter(folder: Path | str) -> Adapter:
    """Describe the adapter in a folder or in its adapter/, without reading any tensor."""
    folder = Path(folder).expanduser()
    # One at the top of a run's folder is `save_model`'s copy, which further training leaves behind.
    has_own = (folder / CONFIG_FILE).is_file() and not (folder / "run.json").is_file()
    if not has_own and (folder / "adapter").is_dir():
        folder = folder / "adapter"
    config = _read_config(folder / CONFIG_FILE)
    weights = folder / f"{STEM}.safetensors"
    if not weights.exists() and (folder / f"{STEM}.bin").exists():
        raise InputError(
            f"{folder} has only {STEM}.bin, a pickle that can run code when loaded. If you trust it, load it "
            "in PEFT and call save_pretrained() to get a safetensors file."
        )
    also_train = tuple(config.modules_to_save or ())
    tensors = read_header(weights)
    rows = {key: tensors.pop(key) for key in list(tensors) if key.endswith(TOKEN_ROWS)}
    modules, whole = _sort_tensors(weights, tensors, also_train, bool(config.use_dora))
    base = config.base_model_name_or_path or None
    return Adapter(
        *(folder, config.r, config.lora_alpha, config.lora_dropout, base, modules, also_train, whole),
        rslora=bool(config.use_rslora),
        parameters=tuple(config.target_parameters or ()),
        rank_pattern=config.rank_pattern or {},
        alpha_pattern=config.alpha_pattern or {},
        dora=bool(config.use_dora),
        tokens=_token_ids(folder, config.trainable_token_indices, rows),
    )


def write_adapter_config(
    folder: Path,
    *,
    base: str,
    rank: int,
    alpha: float,
    dropout: float,
    modules: Sequence[str],
    all_modules: Iterable[str],
    also_train: Sequence[str],
    transposed: bool,
    rslora: bool = False,
    parameters: Sequence[str] = (),
    all_parameters: Collection[str] = (),
    rank_pattern: Mapping[str, int] | None = None,
    alpha_pattern: Mapping[str, float] | None = None,
    dora: bool = False,
    tokens: Mapping[str, Sequence[int]] | None = None,
) -> None:
    """Write a config with which PEFT adapts exactly `modules` and `parameters`.

    `all_modules` are the model's, and `all_parameters` its routers' weights and stacks of experts.
    """
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": _plain(alpha),
        "lora_dropout": 0.0 if parameters else dropout,  # PEFT would refuse to load the two together
        "use_rslora": rslora,
        "target_modules": _target_modules(modules, all_modules, _EXPERT_LEAVES if all_parameters else ()),
        "modules_to_save": list(also_train) or None,
        "fan_in_fan_out": transposed,
        "bias": "none",
        "inference_mode": True,
    }
    optional = {  # an older PEFT warns of keys that it does not know
        "use_dora": dora,
        "target_parameters": _endings(parameters, all_parameters, 2),
        "trainable_token_indices": tokens,
        "rank_pattern": rank_pattern,
        "alpha_pattern": {key: _plain(value) for key, value in (alpha_pattern or {}).items()},
    }
    config |= {key: value for key, value in optional.items() if value}
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")


def write_trained_on(folder: Path, model: ModelConfig, dtype: str) -> None:
    """The file is written even for a plain base, so that a copy over an older adapter replaces that one's."""
    settings = model.model_dump(mode="json", include=_TRAINED_ON) | {"dtype": dtype}
    (folder / _TRAINED_ON_FILE).write_text(json.dumps(settings, indent=2) + "\n")


def read_trained_on(folder: Path) -> dict[str, Any]:
    """The `model` settings that the adapter was trained with; none if it does not record them."""
    file = folder / _TRAINED_ON_FILE
    try:
        stored = json.loads(content_of(file) or "{}")
        settings = {key: stored[key] for key in stored.keys() & _TRAINED_ON}
        ModelConfig.model_validate(settings | {"path": "base"})
    except PermissionError:
        raise InputError(f"Cannot read {file}. Correct its permissions.") from None
    except (ValueError, AttributeError):
        raise InputError(f"{file} is damaged. Copy it again from the run's adapter/.") from None
    return settings


def _plain(alpha: float) -> float:
    return int(alpha) if alpha == int(alpha) else alpha  # some servers insist on an integer


def _target_modules(
    modules: Sequence[str], all_modules: Iterable[str], reserved: Collection[str]
) -> list[str] | str:
    """PEFT takes a list as endings of names, and a string as a pattern for whole names."""
    others = set(all_modules) - set(modules)
    targets = _endings([name for name in modules if _ending(name, 1) not in reserved], others, 1)
    targets += _endings([name for name in modules if _ending(name, 1) in reserved], others, 2)
    endings = tuple(f".{target}" for target in targets)
    if any(name.endswith(endings) for name in others):
        return "|".join(name.replace(".", r"\.") for name in modules)
    return sorted(targets)


def _endings(names: Sequence[str], among: Iterable[str], parts: int) -> list[str]:
    """The last `parts` of each name, or the whole of it where another name ends alike."""
    ambiguous = {_ending(name, parts) for name in set(among) - set(names)}
    return sorted({name if _ending(name, parts) in ambiguous else _ending(name, parts) for name in names})


def _ending(name: str, parts: int) -> str:
    return ".".join(name.split(".")[-parts:])


def _read_config(path: Path) -> _Config:
    if not path.is_file() and (whole := path.with_name("model") / "config.json").is_file():
        raise InputError(
            f"The run in {path.parent} trained no adapter. Give model.path={whole.parent} instead."
        )
    if not path.is_file():
        raise InputError(
            f"{path.parent} has no {CONFIG_FILE}. Give a PEFT adapter's or a LoRA run's folder. For an adapter "
            "in a Megatron checkpoint, run `trimtab convert` on it first, and give the result."
        )
    try:
        given = {**json.loads(path.read_bytes())}
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"{path} is not a readable JSON object ({error}). Save the adapter again."
        ) from error
    if (kind := given.pop("peft_type", None)) != "LORA":
        raise InputError(f"{path} has peft_type {kind}, and trimtab reads only LORA. {_USE_PEFT}")
    lacking = [f"{key}={json.dumps(value)}" for key, value in given.items() if not _is_supported(key, value)]
    if lacking:
        raise InputError(f"{path} uses {', '.join(lacking)}, which trimtab does not support. {_USE_PEFT}")

    try:
        config = _Config.model_validate(given)
        if not (config.use_dora and config.target_parameters):
            return config
        key = "use_dora"
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
    raise InputError(f"{path} has the impossible {key}={json.dumps(given[key])}. Correct it.")


def _is_supported(key: str, value: Any) -> bool:
    if key in _ALLOWED_VALUES:
        return value in _ALLOWED_VALUES[key]
    is_off = value is None or value is False or value in ({}, [])
    return is_off or key in _Config.model_fields or key in _HARMLESS


def _token_ids(folder: Path, given: Any, rows: Mapping[str, StoredTensor]) -> dict[str, tuple[int, ...]]:
    """`given` is a list for the embedding, or a mapping from the ends of modules' names to lists."""
    by_ending, found = given if isinstance(given, dict) else {"": given}, {}
    for key, tensor in rows.items():
        module = key.removeprefix(_PREFIX).removesuffix(f".{TOKEN_ROWS}")
        ids = next((ids for ending, ids in by_ending.items() if module.endswith(ending)), None)
        are_ids = isinstance(ids, list) and all(type(each) is int and each >= 0 for each in ids)
        if ids and are_ids and len(tensor.shape) == 2 and tensor.shape[0] == len(ids) == len(set(ids)):
            found[module] = tuple(ids)
    if len(found) != len(rows) or (given and not rows):
        raise InputError(
            f"{folder / CONFIG_FILE} has trainable_token_indices={json.dumps(given):.80}, which are not the rows "
            f"that {STEM}.safetensors holds. Save the adapter again."
        )
    return found


def _sort_tensors(
    file: Path, tensors: dict[str, StoredTensor], also_train: Sequence[str], dora: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The modules with LoRA, and the parameters that are stored whole."""
    modules: dict[str, None] = {}
    whole = []
    for key in tensors:
        name = key.removeprefix(_PREFIX)
        owner = name.rpartition(".")[0]
        if ".lora_embedding_" in name:
            raise InputError(f"{file} has LoRA on an embedding ({key}), which trimtab lacks. {_USE_PEFT}")
        if key != name and owner.endswith(_FACTORS) and key == file_key(owner):
            modules[owner.rpartition(".")[0]] = None
        elif dora and key == file_key(f"{owner}.{MAGNITUDE}"):
            modules[owner] = None
        elif key != name and any(f".{saved}." in f".{name}" for saved in also_train):
            whole.append(name)
        elif key != name and name.endswith(".weight") and ".lora_" not in name:
            # PEFT adds the embeddings and the head by itself, when they are resized or have LoRA.
            raise InputError(
                f"{file} holds the base weight {key}, which is not in modules_to_save. If the model's own is "
                f"the same, save the adapter with save_embedding_layers=False. Otherwise: {_USE_PEFT}"
            )
        else:
            raise InputError(f"{file} holds {key}, which is no part of plain LoRA. {_USE_PEFT}")

    for module in modules:
        if dora and (key := file_key(f"{module}.{MAGNITUDE}")) not in tensors:
            raise InputError(f"{file} lacks {key}, which use_dora needs. Save the adapter again.")
        for factor in _FACTORS:
            key = file_key(module + factor)
            if key not in tensors:
                raise InputError(f"{file} lacks {key}. Save the adapter again.")
            if len(shape := tensors[key].shape) != 2 or not all(shape):
                raise InputError(
                    f"{key} in {file} has shape {shape}, not that of a linear layer's factor. "
                    "Check that it was gathered before it was saved."
                )
    if not modules:
        raise InputError(f"{file} holds no LoRA weights. Save the adapter again.")
    return tuple(modules), tuple(whole)
