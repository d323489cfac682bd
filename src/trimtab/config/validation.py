"""From dotted keys to a Config, or to an error that tells every mistake with its fix."""

from collections.abc import Mapping
from functools import cache
from typing import Any, get_args

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from trimtab.config.objective import VARIANTS, defaults_of
from trimtab.config.schema import Config, OutputConfig
from trimtab.config.scores import BUILT_IN, LOSS, score_name
from trimtab.config.values import unquoted
from trimtab.errors import InputError, close_match, did_you_mean

# Other trainers' names, which spelling alone would lead to no key or to a wrong one.
_FAMILIAR = {
    "learning_rate": "optim.lr",
    "r": "lora.rank",
    "lora_r": "lora.rank",
    "target_modules": "lora.targets",
    "max_steps": "train.steps",
    "num_train_epochs": "train.epochs",
    "warmup_steps": "optim.warmup",
    "warmup_ratio": "optim.warmup",
    "max_grad_norm": "optim.clip",
    "save_steps": "output.save_every",
    "eval_steps": "output.eval_every",
    "gradient_checkpointing": "train.recompute",
}


@cache
def fields() -> dict[str, FieldInfo]:
    """Every dotted key with its definition."""
    return {
        f"{section}.{name}": field
        for section, holder in Config.model_fields.items()
        for name, field in getattr(holder.annotation, "model_fields", {}).items()
    }


def respelled(key: str, value: Any) -> Any:
    """A word in any letter case, or a quoted number, as `key` takes it. Names and paths stay as they are."""
    if type(value) in (list, tuple):
        return type(value)(_respelled(key, each) for each in value)
    return _respelled(key, value)


def _respelled(key: str, value: Any) -> Any:
    if key not in fields() or not isinstance(value, str):
        return value
    kinds = kinds_of(fields()[key].annotation)
    if value.lower() in kinds:
        return value.lower()
    return value if str in kinds else unquoted(value.lower())


def validated(settings: Mapping[str, Any], origins: Mapping[str, list[str]]) -> Config:
    """`origins` has, for the keys of an imported job, the other tool's names for them."""
    known, settings = fields(), {**defaults_of(settings), **settings}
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
    if match := close_key(key):
        return f"Unknown key {key}. Did you mean {match}?"
    section = key.partition(".")[0]
    if names := [name.partition(".")[2] for name in known if name.startswith(section + ".")]:
        return f"Unknown key {key}. The keys under {section} are {', '.join(names)}."
    return f"Unknown key {key}. docs/settings.md lists the keys."


def close_key(key: str) -> str:
    """The key that was likely meant; empty if none is close. A shared section is no likeness."""
    section, _, name = key.lower().replace("-", "_").rpartition(".")
    if (dotted := name.replace("_", ".", 1)) in fields():  # as in lora_rank
        return dotted
    if name in _FAMILIAR:
        return _FAMILIAR[name]
    start = close_match(section, Config.model_fields) + "." if section else ""
    near = {known.partition(".")[2]: known for known in fields() if known.startswith(start)}
    elsewhere = next((known for known in fields() if known.endswith("." + name)), "")
    return near.get(name) or elsewhere or near.get(close_match(name, near), "")


def _wrong(key: str, settings: Mapping[str, Any], field: FieldInfo) -> str:
    if key not in settings:
        return f"{key} is required: {field.description}."
    value = settings[key]
    words = [kind for kind in kinds_of(field.annotation) if isinstance(kind, str)]
    words += BUILT_IN * (key in ("output.scores", "objective.rewards"))
    given = value if isinstance(value, list | tuple) else [value]
    misspelt = next((word for word in given if isinstance(word, str) and word not in words), None)
    hint = did_you_mean(misspelt, words) if misspelt else ""
    if key == "objective.name" and (meant := VARIANTS.get(str(value).lower())):
        hint = f" Did you mean {meant}?"
    return f"{key} cannot be {value!r:.200}. It takes {field.description}.{hint}"


def kinds_of(annotation: Any) -> list[Any]:
    """The plain types and the literal words that an annotation is made of."""
    return [kind for argument in get_args(annotation) for kind in kinds_of(argument)] or [annotation]


def _contradictions(config: Config) -> list[str]:
    full, objective = config.train.method == "full", config.objective
    unread = ", ".join(f"objective.{key}" for key in objective.unread)
    unread += " (its penalty is objective.kl)" * (objective.name == "grpo" and "beta" in objective.unread)
    checks = {
        "data.path and data.mix are both set. Keep one, or make the path a source of the mix.": (
            config.data.path and config.data.mix
        ),
        "A reward or a function in output.scores would not see a source's own rewrite. Give it as data.rewrite.": (
            any(source.rewrite for source in config.data.mix or ())
            and (objective.rows == "prompts" or not {*config.output.scores} <= {*BUILT_IN})
        ),
        "data.path is an empty list. Give at least one file, or data.mix.": not (
            config.data.path or config.data.mix
        ),
        f"objective.name={objective.name} has no use for {unread}. Remove it, or name another objective.": unread,
        f"objective.label_smoothing has no meaning with objective.loss={objective.loss}. Remove it.": (
            objective.label_smoothing and objective.loss in ("ipo", "hinge")
        ),
        f"objective.name={objective.name} needs to know where a reply starts. Remove data.train_on=all.": (
            objective.rows != "examples" and config.data.train_on == "all"
        ),
        "objective.name=distill needs objective.teacher: a model or a run's folder.": (
            objective.name == "distill" and not objective.teacher
        ),
        "objective.name=grpo needs objective.rewards, such as [number] or [rewards.py:correct].": (
            objective.name == "grpo" and not objective.rewards
        ),
        "objective.rewards has two of one name, and only one would count. Give each function a name of its own.": (
            len({*map(score_name, objective.rewards)}) < len(objective.rewards)
        ),
        "objective.name=grpo learns from replies that differ, and greedy ones do not. Raise sample.temperature.": (
            objective.name == "grpo" and not config.sample.temperature
        ),
        "objective.name=grpo has no use for objective.reference without a penalty. Set objective.kl.": (
            objective.name == "grpo" and objective.reference and not objective.kl
        ),
        "model.quantize freezes the weights, so train.method=full cannot train them. "
        "Use train.method=lora, or model.quantize=none.": full and config.model.quantize != "none",
        "lora.init_from has no meaning with train.method=full. "
        "Run `trimtab merge` first, and give its result as model.path.": full and config.lora.init_from,
        "train.unfreeze lists exceptions to train.freeze. To train these alone, add train.freeze=all.": (
            config.train.unfreeze and not config.train.freeze
        ),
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
    return [problem for problem, found in checks.items() if found] + _of_scores(config.output)


def _of_scores(output: OutputConfig) -> list[str]:
    names, best = [LOSS, *map(score_name, output.scores)], output.best
    twice = next((name for name in names if names.count(name) > 1), None)
    checks = {
        f"output.best={best} is neither {LOSS} nor in output.scores. Add it there.{did_you_mean(best or '', names)}": (
            best and best not in names
        ),
        f"output.scores has two figures that are named {twice}. Give each function a name of its own.": twice,
        f"output.patience needs a figure to watch. Set output.best={LOSS}, or to a score's name.": (
            output.patience and not best
        ),
    }
    return [problem for problem, found in checks.items() if found]
