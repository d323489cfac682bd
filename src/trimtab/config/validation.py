"""From dotted keys to a Config, or to an error that tells every mistake with its fix."""

import re
from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from trimtab.config.schema import Config
from trimtab.errors import InputError, nearest


def fields() -> dict[str, FieldInfo]:
    """Every dotted key with its definition."""
    return {
        f"{section}.{name}": field
        for section, holder in Config.model_fields.items()
        for name, field in getattr(holder.annotation, "model_fields", {}).items()
    }


def validated(settings: Mapping[str, Any], origins: Mapping[str, list[str]]) -> Config:
    """`origins` has, for the keys of an imported job, the other tool's names for them."""
    known = fields()
    problems = [_unknown(key, known) for key in settings if key not in known]
    nested: dict[str, dict[str, Any]] = {section: {} for section in Config.model_fields}
    for key in settings.keys() & known.keys():
        section, name = key.split(".")
        nested[section][name] = settings[key]
    try:
        config = Config.model_validate(nested)
    except ValidationError as error:
        wrong = dict.fromkeys(".".join(map(str, detail["loc"][:2])) for detail in error.errors())
        problems += [
            _wrong(key, settings, known[key])
            + f" It comes from {', '.join(origins.get(key, ()))}." * bool(origins.get(key))
            for key in wrong
        ]
    else:
        problems += _contradictions(config)
    if problems:
        raise InputError("\n".join(problems))
    return config


def _unknown(key: str, known: Mapping[str, FieldInfo]) -> str:
    if key in Config.model_fields:
        first = next(name for name in known if name.startswith(key + "."))
        return f"{key} is a section, and takes no value. Did you mean {first}?"
    return f"Unknown key {key}. Did you mean {nearest_key(key)}?"


def nearest_key(key: str) -> str:
    known = fields()
    last = key.rpartition(".")[2]
    familiar = {"learning_rate": "lr", "r": "rank", "target_modules": "targets", "max_steps": "steps"}
    same_ending = [name for name in known if name.endswith("." + familiar.get(last, last))]
    return nearest(key, same_ending or known)


def _wrong(key: str, settings: Mapping[str, Any], field: FieldInfo) -> str:
    if key not in settings:
        return f"{key} is required: {field.description}."
    value = settings[key]
    words = _words(field.annotation)
    given = value if isinstance(value, list | tuple) else [value]
    misspelt = next((word for word in given if isinstance(word, str) and word not in words), None)
    hint = f" Did you mean {nearest(misspelt, words)}?" if misspelt and words else ""
    if misspelt and re.fullmatch(r"true|false|[0-9.]+(e-?[0-9]+)?", misspelt):
        hint = " Remove the quotes."
    return f"{key} cannot be {value!r:.200}. It takes {field.description}.{hint}"


def _words(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for argument in get_args(annotation) for word in _words(argument)]


def _contradictions(config: Config) -> list[str]:
    full = config.train.method == "full"
    checks = {
        "model.quantize freezes the weights, so train.method=full cannot train them. "
        "Use train.method=lora, or model.quantize=none.": full and config.model.quantize != "none",
        "lora.init_from has no meaning with train.method=full. "
        "Run `trimtab merge` first, and give its result as model.path.": full and config.lora.init_from,
        "data.split leaves nothing to train on. Raise its first weight, as in [98,2,0].": (
            config.data.split and not config.data.split[0]
        ),
        "optim.lora_plus has no meaning with train.method=full. Remove it.": (
            full and config.optim.lora_plus != 1
        ),
        "optim.schedule=megatron-inverse-sqrt falls from the end of a warm-up. Set optim.warmup.": (
            config.optim.schedule == "megatron-inverse-sqrt" and not config.optim.warmup
        ),
        f"optim.min_lr={config.optim.min_lr} is above optim.lr={config.optim.lr}. Lower it.": (
            config.optim.min_lr > config.optim.lr
        ),
    }
    return [problem for problem, found in checks.items() if found]
