"""From YAML, mappings and `key=value` to a Config, and back."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from trimtab.config.importers.files import import_file
from trimtab.config.importers.megatron import import_megatron
from trimtab.config.importers.sheet import Imported
from trimtab.config.schema import Config
from trimtab.config.yaml_files import parse_value, to_yaml
from trimtab.errors import InputError, nearest


@dataclass(frozen=True)
class Flags:
    """Megatron's flags on the command line, alone or after a script's own."""

    words: Sequence[str]
    script: str | None = None


Job = str | os.PathLike[str] | Mapping[str, Any] | Config | Flags | None

NO_DATA = "(not given)"
_MAPPING_KEYS = ("model.overrides", "model.config", "data.columns")
_PATH_KEYS = ("model.path", "model.tokenizer", "data.path", "lora.init_from", "output.dir")


def fields() -> dict[str, FieldInfo]:
    """Every dotted key with its definition."""
    return {
        f"{section}.{name}": field
        for section, holder in Config.model_fields.items()
        for name, field in getattr(holder.annotation, "model_fields", {}).items()
    }


def load_config(
    job: Job = None, overrides: Mapping[str, Any] | None = None, needs_data: bool = True
) -> Config:
    """The job with `overrides` laid over it. Keys may be dotted or nested. All mistakes are told at once."""
    return read_job(job, overrides, () if needs_data else ("data.path",))[0]


def read_job(
    job: Job, overrides: Mapping[str, Any] | None = None, optional: Iterable[str] = ()
) -> tuple[Config, Imported | None]:
    """The config, and the account of the import if the job was another tool's. Required keys that are `optional`
    get NO_DATA."""
    changes = _dotted(overrides or {})
    source, variables = _opened(job, changes)
    imported = source if isinstance(source, Imported) else None
    settings = _dotted(source.settings if isinstance(source, Imported) else source)
    for key, value in changes.items():
        merge = key.startswith("model.") and isinstance(value, dict) and isinstance(settings.get(key), dict)
        if key not in variables:
            settings[key] = {**settings[key], **value} if merge else value
    if settings.get("output.dir") is None and (run := _run_folder(job)):
        settings["output.dir"] = run
    for key in optional:
        settings.setdefault(key, NO_DATA)
    origins = {
        key: names for key, names in (imported.origins if imported else {}).items() if key not in changes
    }
    return _validated(settings, origins), imported


def _opened(job: Job, overrides: Mapping[str, Any]) -> tuple[Imported | Mapping[str, Any], set[str]]:
    if isinstance(job, Config):
        return job.model_dump(exclude_unset=True), set()
    if isinstance(job, Flags):
        if job.script:
            return import_file(Path(job.script), job.words, overrides)
        return import_megatron(job.words, overrides), set()
    if isinstance(job, str | os.PathLike):
        return import_file(Path(job), (), overrides)
    if job is not None and not isinstance(job, Mapping):
        raise InputError(f"A job is a path, a mapping or a Config, not {type(job).__name__}.")
    return job or {}, set()


def _run_folder(job: Job) -> Path | None:
    """A run's config.yaml names no folder, so that it goes on where it lies, even after a move."""
    if not isinstance(job, str | os.PathLike):
        return None
    file = Path(job).absolute()
    return file.parent if file.name == "config.yaml" and file.with_name("run.json").is_file() else None


def _validated(settings: Mapping[str, Any], origins: Mapping[str, list[str]]) -> Config:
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


def updated(config: Config, changes: Mapping[str, Any]) -> Config:
    """A copy with some dotted keys changed."""
    return load_config(config, changes)


def flatten(config: Config) -> dict[str, Any]:
    return _dotted(config.model_dump(mode="json"))


def dump_yaml(config: Config) -> str:
    return to_yaml(config.model_dump(mode="json"))


def parse_overrides(words: Iterable[str]) -> dict[str, Any]:
    """`key=value` words, whose values are YAML."""
    overrides = {}
    for word in words:
        key, equals, text = word.partition("=")
        if not equals:
            raise InputError(f"{word!r} is not key=value. Only the first argument may be a job file.")
        if "." not in key and key not in Config.model_fields:
            overrides[key] = text  # a script's variable
            continue
        if key in _PATH_KEYS and not text.startswith(("[", '"', "'")) and text != "null":
            overrides[key] = text  # a path may hold `*`, `#` or `: `, which mean something to YAML
            continue
        overrides[key] = parse_value(key, text)
    return overrides


def _dotted(settings: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if key in Config.model_fields and (value is None or isinstance(value, Mapping)):
            entries = [(f"{key}.{name}", inner) for name, inner in (value or {}).items()]
        else:
            entries = [(str(key), value)]
        for name, inner in entries:
            holder = next((holder for holder in _MAPPING_KEYS if name.startswith(holder + ".")), None)
            if holder:
                earlier = flat.get(holder)
                flat[holder] = {
                    **(earlier if isinstance(earlier, dict) else {}),
                    name.removeprefix(holder + "."): inner,
                }
            else:
                flat[name] = inner
    return flat


def _unknown(key: str, known: Mapping[str, FieldInfo]) -> str:
    if key in Config.model_fields:
        first = next(name for name in known if name.startswith(key + "."))
        return f"{key} is a section, and takes no value. Did you mean {first}?"
    last = key.rpartition(".")[2]
    familiar = {"learning_rate": "lr", "r": "rank", "target_modules": "targets", "max_steps": "steps"}
    same_ending = [name for name in known if name.endswith("." + familiar.get(last, last))]
    return f"Unknown key {key}. Did you mean {nearest(key, same_ending or known)}?"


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
