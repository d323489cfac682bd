"""Megatron's flags as settings."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from trimtab.config.importers.megatron.adapters import read_lora
from trimtab.config.importers.megatron.flags import IDLE_OPTIONS, IDLE_SWITCHES, dashed, parse_flags
from trimtab.config.importers.megatron.launch import launcher_flags, read_launcher, split_command
from trimtab.config.importers.megatron.shape import read_shape
from trimtab.config.importers.model_files import local_config
from trimtab.config.importers.sheet import Imported, Sheet
from trimtab.config.importers.unknowns import is_unknown
from trimtab.config.sources import local

NO_CHECKPOINT = "./no --load was given"
_SCHEDULES = {name: name for name in ("linear", "cosine", "constant")} | {
    "inverse-square-root": "inverse-sqrt"
}
_LACKING = {
    "--rampup-batch-size": "trimtab's batch size is the same at every step",
    "--start-weight-decay --end-weight-decay": "trimtab's weight decay is the same at every step",
    "--noop-layers": "trimtab needs no empty layers, as parallel.pipeline takes a count for each stage",
    "--eod-mask-loss": "trimtab supervises every token of plain text",
    "--is-pairwise-dataset --dpo-*": "trimtab trains on supervised examples, not on preferences",
    "--fp8-* --mtp-* --moe-z-loss-coeff --moe-expert-capacity-factor": "trimtab has no such feature",
    "--exit-interval --exit-duration-in-mins": "a trimtab run ends after train.steps, or at a signal",
}
_NOTED = {
    "prompt-type prompt-type-path enable-thinking map-keys": "indexed data holds its tokens already, and any other "
    "data goes through the tokenizer's own chat template",
    "pack neat-pack": "a step of trimtab's counts examples, and the data's findings say if its rows hold several",
}


def import_megatron(
    words: Sequence[str], overrides: Mapping[str, Any] | None = None, folder: str = "."
) -> Imported:
    """`words` are a whole command, or only the flags. `folder` is where the command would run."""
    launcher, program = split_command(words)
    flags, notes = parse_flags(program)
    sheet = Sheet(launcher_flags(launcher) | flags, overrides)
    sheet.result.notes += notes
    read_launcher(sheet, launcher)
    _files(sheet, folder)
    own = local_config(sheet.setting("model.path"), sheet.setting("model.tokenizer"))
    read_lora(sheet, read_shape(sheet, own))
    _data(sheet, folder)
    _schedule(sheet, _steps(sheet, _layout(sheet)))
    _optimizer(sheet)
    _recompute(sheet)
    _differences(sheet)
    sheet.choose("--stage", {"sft": None})
    sheet.refuse_if_on(_LACKING)
    sheet.ignore(dashed(IDLE_SWITCHES + IDLE_OPTIONS))
    return sheet.finish("Megatron job")


def _inside(folder: str, path: str) -> str:
    return path if folder == "." or is_unknown(folder) or path.startswith("~") else os.path.join(folder, path)


def _files(sheet: Sheet, folder: str) -> None:
    load = sheet.spelling("--pretrained-checkpoint", "--load")
    name = sheet.spelling("--tokenizer-name-or-path", "--tokenizer-model")
    if "model.path" not in sheet.overrides:
        path = _inside(folder, sheet.get(load, str, NO_CHECKPOINT))
        path = path if path.startswith((".", "/", "~")) else f"./{path}"  # never a Hub name
        sheet.put("model.path", path, load)
        if not os.path.isdir(os.path.expanduser(path)):
            sheet.note(
                (f"{load}: there is no folder {path} here." if load in sheet else "There is no --load.")
                + " That does not matter to `plan`. Megatron would train from random weights, and `train` will "
                "not: give model.path=FOLDER."
            )
    if "model.tokenizer" not in sheet.overrides:
        replaced = local_config(sheet.overrides.get("model.path")) is not None
        tokenizer = None if replaced and is_unknown(str(sheet.given.get(name))) else sheet.get(name, str)
        if tokenizer and re.search(r"\.(model|json|tiktoken)$", tokenizer):
            tokenizer = os.path.dirname(tokenizer) or "."
        if tokenizer and (tokenizer.startswith(".") or os.path.isdir(_inside(folder, tokenizer))):
            tokenizer = _inside(folder, tokenizer)
        if tokenizer and (not replaced or os.path.isdir(os.path.expanduser(tokenizer))):
            sheet.put("model.tokenizer", tokenizer, name)
    if "lora.init_from" not in sheet.overrides and (adapter := sheet.get("--lora-load", str)):
        sheet.put("lora.init_from", _inside(folder, adapter), "--lora-load")
    sheet.ignore(["--save", "--lora-load"])
    if "output.dir" not in sheet.overrides and (save := sheet.get("--save", str)):
        sheet.put("output.dir", _inside(folder, save), "--save")
    sheet.copy("--save-interval", "output.save_every", int)
    if "--tensorboard-dir" in sheet:
        sheet.tensorboard("--tensorboard-dir")


def _data(sheet: Sheet, folder: str) -> None:
    name = sheet.spelling("--data-path", "--train-data-path")
    sheet.ignore(["--test-data-path", "--valid-data-path"])
    for flag, key in ((name, "data.path"), ("--valid-data-path", "data.eval")):
        if key in sheet.overrides or flag not in sheet:
            continue
        words = [] if sheet.given[flag] is True else sheet.get(flag, list, [])
        weights = [word for word in words if len(words) > 1 and re.fullmatch(r"[0-9.]+", word)]
        if len(weights) > 1:
            sheet.refuse(flag, f"trimtab takes every example once, with no weights. Give {key}=[A,B].")
        sheet.put(key, [local(_inside(folder, word)) for word in words if word not in weights] or None, flag)
    default = "969,30,1" if "--data-path" in sheet and "data.path" not in sheet.overrides else "1"
    split = sheet.get("--split", str, default)
    if not re.fullmatch(r"([0-9]{1,15}(\.[0-9]*)?[,/]){1,3}", split + ","):
        sheet.refuse("--split", f"it takes up to three weights, such as 98,2,0, not {split!r:.80}.")
    elif any((shares := [float(share) for share in re.split("[,/]", split)])[1:]):
        sheet.put("data.split", shares, "--split")
    sheet.copy("--seq-length", "data.max_length", int)
    if "--no-shuffle" in sheet:
        sheet.put("data.shuffle", False, "--no-shuffle")
    if sheet.get("--eval-iters", int, 100):
        sheet.put(
            "output.eval_every", sheet.get("--eval-interval", int, 1000), "--eval-interval", "--eval-iters"
        )


def _layout(sheet: Sheet) -> int:
    """Returns how many data-parallel ranks Megatron would have."""
    tensor = sheet.copy("--tensor-model-parallel-size", "parallel.tensor", int, 1)
    stages = sheet.copy("--pipeline-model-parallel-size", "parallel.pipeline", int, 1)
    counts = sheet.get("--num-layer-list", list, [])
    if counts and "parallel.pipeline" not in sheet.overrides:
        if len(counts) == stages and all(re.fullmatch("[0-9]{1,9}", count) for count in counts):
            sheet.put(
                "parallel.pipeline", [*map(int, counts)], "--pipeline-model-parallel-size", "--num-layer-list"
            )
        else:
            sheet.refuse("--num-layer-list", f"it takes a count of layers for each of the {stages} stages.")
    if "--use-distributed-optimizer" in sheet:
        sheet.put("parallel.zero", 1, "--use-distributed-optimizer")
    if minutes := sheet.get("--distributed-timeout-minutes", float):
        sheet.put("parallel.timeout", min(60 * minutes, 1e6), "--distributed-timeout-minutes")
    for flag in ("--context-parallel-size", "--expert-model-parallel-size"):
        if sheet.get(flag, int, 1) > 1:
            sheet.note(
                f"{flag}: trimtab has no such parallelism, and uses those devices as data-parallel ranks. The "
                "result is the same, and each device needs more memory.",
                flag,
            )
    degrees = (
        tensor,
        len(stages) if isinstance(stages, list) else stages,
        sheet.get("--context-parallel-size", int, 1),
    )
    replicas = sheet.devices() or 1
    for degree in degrees:
        replicas //= degree if type(degree) is int and degree > 0 else 1
    return max(1, replicas)


def _steps(sheet: Sheet, replicas: int) -> int:
    """Returns the examples in a step."""
    batch = sheet.get("--global-batch-size", int)
    if batch is None and (micro := sheet.get("--micro-batch-size", int)) is not None:
        sheet.put("train.batch_size", batch := micro * replicas, "--micro-batch-size")
    else:
        sheet.put("train.batch_size", batch, "--global-batch-size")
    batch = max(1, batch or 1)
    if "train.epochs" in sheet.overrides:
        sheet.ignore(["--train-iters", "--train-samples"])
    elif not sheet.copy("--train-iters", "train.steps", int) and (
        samples := sheet.get("--train-samples", int)
    ):
        sheet.put("train.steps", samples // batch, "--train-samples")
    sheet.copy("--seed", "train.seed", int, 1234)
    return batch


def _schedule(sheet: Sheet, batch: int) -> None:
    shape = sheet.choose("--lr-decay-style", _SCHEDULES, "linear")
    sheet.put("optim.schedule", f"megatron-{shape}", "--lr-decay-style")
    sheet.copy("--lr", "optim.lr", float)
    sheet.copy("--min-lr", "optim.min_lr", float)
    sheet.copy("--lr-warmup-init", "optim.warmup_from", float)
    for stem, key in (("--lr-decay", "optim.decay_steps"), ("--lr-warmup", "optim.warmup")):
        sheet.copy(f"{stem}-iters", key, int)
        if samples := sheet.get(f"{stem}-samples", int):
            sheet.put(key, samples // batch, f"{stem}-samples")
            if samples % batch:
                sheet.note(f"{stem}-samples is rounded down to {samples // batch} steps of {batch} examples.")
    if "--lr-warmup-fraction" in sheet and sheet.result.settings.get("optim.warmup"):
        sheet.refuse("--lr-warmup-fraction", "the warm-up is also given in steps or samples. Keep one.")
    sheet.copy("--lr-warmup-fraction", "optim.warmup", float)


def _optimizer(sheet: Sheet) -> None:
    sheet.choose("--optimizer", {"adam": None})
    sheet.copy("--weight-decay", "optim.weight_decay", float, 0.01)
    betas = [sheet.get("--adam-beta1", float, 0.9), sheet.get("--adam-beta2", float, 0.999)]
    sheet.put("optim.betas", betas, "--adam-beta1", "--adam-beta2")
    sheet.copy("--adam-eps", "optim.eps", float)
    sheet.copy("--clip-grad", "optim.clip", float)
    if "--bf16" in sheet and "--fp16" in sheet:
        sheet.refuse("--fp16", "--bf16 is given as well. Choose one.")
    dtype = "bf16" if "--bf16" in sheet else "fp16" if "--fp16" in sheet else "fp32"
    sheet.put("model.dtype", dtype, "--bf16", "--fp16")
    if dtype != "fp16":
        return
    if sheet.get("--loss-scale", float):
        sheet.copy("--loss-scale", "optim.loss_scale", float)
        sheet.put("optim.loss_scale_window", 0, "--loss-scale")
        return
    sheet.copy("--initial-loss-scale", "optim.loss_scale", float, 2.0**32)
    sheet.copy("--loss-scale-window", "optim.loss_scale_window", int)
    sheet.copy("--hysteresis", "optim.loss_scale_hysteresis", int, 2)
    sheet.copy("--min-loss-scale", "optim.min_loss_scale", float)


def _recompute(sheet: Sheet) -> None:
    """With no flag, the plan chooses: recompute changes no result."""
    names = granularity, method, layers = dashed(
        "recompute-granularity recompute-method recompute-num-layers"
    )
    kind = sheet.choose(granularity, {"full": "full", "selective": "selective"})
    how, count = sheet.choose(method, {"block": "block", "uniform": "uniform"}), sheet.get(layers, int)
    if kind == "selective" or "--recompute-activations" in sheet:
        sheet.put("train.recompute", "selective", granularity, "--recompute-activations")
    elif kind and how == "block" and count is not None:
        sheet.put("train.recompute", count, *names)
    elif kind:
        sheet.put("train.recompute", "full", granularity, method)
        sheet.put("train.recompute_group", count, layers)
    elif how or count:
        sheet.note(f"Without {granularity}, Megatron recomputes nothing. trimtab's plan chooses.", *names)


def _differences(sheet: Sheet) -> None:
    if dropout := sheet.get("--attention-dropout", float):
        sheet.put("model.overrides", {"attention_dropout": dropout}, "--attention-dropout")
    absent = [flag for flag in ("--attention-dropout", "--hidden-dropout") if flag not in sheet]
    if absent and "--num-layers" in sheet:
        sheet.note(
            f"Without {' and '.join(absent)}, Megatron drops 10%. trimtab keeps the model's own setting."
        )
    if sheet.get("--hidden-dropout", float):
        sheet.refuse("--hidden-dropout", "the model has no such dropout in transformers. Set it to 0.")
    balancing = sheet.get("--moe-router-load-balancing-type", str)
    if balancing == "sinkhorn":
        sheet.refuse("--moe-router-load-balancing-type", "trimtab routes as the model does. Set it to none.")
    if sheet.get("--moe-aux-loss-coeff", float) and balancing != "none":
        sheet.refuse(
            "--moe-aux-loss-coeff",
            "trimtab's loss has no router balance term. To go without, add --moe-aux-loss-coeff 0 to the command.",
        )
    for flags, text in _NOTED.items():
        if given := [flag for flag in dashed(flags) if flag in sheet]:
            sheet.note(f"{', '.join(given)}: {text}.", *given)
    sheet.note(
        "The loss is the mean over all of a step's supervised tokens, where Megatron averages each micro-batch's "
        "mean, and the examples come in another order."
    )
