"""From YAML, mappings and `key=value` to a Config, and back."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trimtab.config.importers.files import import_file
from trimtab.config.importers.megatron import import_megatron
from trimtab.config.importers.sheet import Imported
from trimtab.config.schema import Config
from trimtab.config.validation import fields, validated
from trimtab.config.yaml_files import parse_value, to_yaml
from trimtab.errors import InputError


@dataclass(frozen=True)
class Flags:
    """Megatron's flags on the command line, alone or after a script's own."""

    words: Sequence[str]
    script: str | None = None


Job = str | os.PathLike[str] | Mapping[str, Any] | Config | Flags | None

NO_DATA = "(not given)"
_MAPPING_KEYS = ("model.overrides", "model.config", "data.columns")
_PATH_KEYS = ("model.path", "model.tokenizer", "data.path", "lora.init_from", "output.dir")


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
    return validated(settings, origins), imported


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
        if not equals and word in fields():
            raise InputError(f"{word} has no value. Write {word}=VALUE, with no space.")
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
