"""transformers' TrainingArguments, which TRL and LLaMA-Factory both extend."""

import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trimtab.config.importers.deepspeed import ACCUMULATION, MICRO, TOTAL, import_deepspeed, the_section
from trimtab.config.importers.sheet import Sheet, flattened, is_off
from trimtab.config.sources import dataset_paths
from trimtab.config.yaml_files import read_mapping
from trimtab.errors import InputError

DTYPES = {"auto": None, "bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}
DTYPES |= {f"torch.{name}": short for name, short in DTYPES.items() if short}
_EXACT_ADAMW = """
    adamw_torch adamw_hf adamw_torch_fused adamw_torch_xla adamw_torch_npu_fused adamw_apex_fused
"""
_OTHER_ADAMW = """
    paged_adamw_32bit paged_adamw_8bit adamw_8bit adamw_bnb_8bit adamw_torch_8bit adamw_torch_4bit
    adamw_anyprecision
"""
_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
_NO_EFFECT = """
    logging_* log_* report_to run_name project trackio_* disable_tqdm debug skip_memory_metrics include_* tf32
    dataloader_* ddp_* torch_compile* torchdynamo use_liger* liger_kernel_config* use_cache torch_empty_cache_steps
    *_checkpointing_kwargs* per_device_eval_batch_size per_gpu_eval_batch_size eval_accumulation_steps eval_delay
    eval_on_start eval_do_concat_batches eval_use_gather_object batch_eval_metrics prediction_loss_only *_full_eval
    save_only_model save_safetensors save_on_each_node enable_jit_checkpoint overwrite_output_dir hub_*
    push_to_hub_* metric_for_best_model greater_is_better ignore_data_skip restore_callback_states_from_checkpoint
    full_determinism data_seed accelerator_config* remove_unused_columns label_names length_column_name do_eval
    local_rank average_tokens_across_devices fp16_opt_level fp16_backend half_precision_backend past_index
    ray_scope fsdp_* auto_find_batch_size _n_gpu cache_dir token do_train
"""
_LACKING = {
    "label_smoothing_factor": "trimtab's loss has no label smoothing",
    "neftune_noise_alpha": "trimtab adds no noise to embeddings",
    "load_best_model_at_end": "trimtab saves the last step's weights, not the best",
    "optim_args optim_target_modules adafactor": "trimtab's optimizer is plain AdamW",
    "dataloader_drop_last": "trimtab keeps an epoch's short last step",
    "do_predict predict_with_generate": "trimtab generates no predictions while it trains",
    "parallelism_config": "trimtab's layout is set by parallel.tensor and parallel.pipeline",
}
_NOTED = {
    "group_by_length": "trimtab computes no padding, so examples are shuffled and not sorted by length",
    "push_to_hub": "trimtab uploads nothing; the result is in output.dir",
}


def open_sheet(arguments: Mapping[str, Any], overrides: Mapping[str, Any] | None) -> Sheet:
    rest = {name: value for name, value in arguments.items() if name != "deepspeed"}
    return Sheet(flattened(rest) | {name: arguments[name] for name in arguments.keys() - rest}, overrides)


def read_training(sheet: Sheet, default_rate: float, folder: Path | None) -> None:
    """Call it last, since a DeepSpeed config overrules the rest. `folder` holds the job's file."""
    micro = sheet.get("per_device_train_batch_size", int, 8)
    accumulation = sheet.get("gradient_accumulation_steps", int, 1)
    total = micro * accumulation * (sheet.devices() or 1)
    sheet.put("train.batch_size", total, "per_device_train_batch_size", "gradient_accumulation_steps")
    if not sheet.devices() and "train.batch_size" not in sheet.overrides:
        sheet.note(
            f"The job does not say how many devices it ran on, so a step takes one device's {micro} x "
            f"{accumulation} examples. Add parallel.devices=N to multiply that."
        )
    if sheet.get("max_steps", int, -1) > 0 and "train.epochs" not in sheet.overrides:
        sheet.copy("max_steps", "train.steps", int)
        sheet.ignore(["num_train_epochs"])
    else:
        sheet.copy("num_train_epochs", "train.epochs", float, 3.0)
    sheet.copy("seed", "train.seed", int, 42)
    _packing(sheet)
    _optimizer(sheet, default_rate)
    _schedule(sheet)
    _hardware(sheet)
    _output(sheet)
    if not is_off(sheet.given.get("deepspeed")):
        _deepspeed(sheet, {TOTAL: total, MICRO: micro, ACCUMULATION: accumulation}, folder)
    sampling = sheet.get("train_sampling_strategy", str, "random")
    if sampling == "sequential":
        sheet.put("data.shuffle", False, "train_sampling_strategy")
    elif sampling != "random":
        sheet.note(f"train_sampling_strategy: {_NOTED['group_by_length']}.", "train_sampling_strategy")
    for name, text in _NOTED.items():
        if sheet.get(name, bool):
            sheet.note(f"{name}: {text}.", name)
    sheet.refuse_if_on(_LACKING)
    sheet.ignore(_NO_EFFECT.split())


def locate(path: str, folder: Path | None) -> Path:
    """A relative path is from the working directory, as it was for the original, or else beside the job."""
    places = [Path(os.path.expanduser(path)), *([folder / path] if folder else [])]
    return next((place for place in places if os.path.exists(place)), places[0])


def dataset(
    sheet: Sheet, origin: str, key: str, name: str, subset: Any = None, split: Any = None
) -> list[str]:
    """The paths for `key` of the data set that the job gives under `origin`."""
    try:
        return dataset_paths(name, subset and str(subset), split and str(split))
    except InputError as error:
        if key not in sheet.overrides:
            sheet.refuse(origin, f"{error}. Give the data as {key}.")
        return []


def _packing(sheet: Sheet) -> None:
    cause = "a step of trimtab's counts examples, not packed sequences"
    for name in [name for name in ("packing", "neat_packing") if sheet.get(name, bool)]:
        if sheet.setting("train.steps") and "train.batch_size" not in sheet.overrides:
            sheet.refuse(
                name,
                f"{cause}, so max_steps would cover less data. Remove it, or set train.batch_size to the examples "
                "that a step held.",
            )
        else:
            sheet.note(f"{name}: {cause}. Raise train.batch_size for as many tokens in a step.", name)


def _optimizer(sheet: Sheet, default_rate: float) -> None:
    name = sheet.get("optim", str, "adamw_torch")
    if name in _OTHER_ADAMW.split():
        sheet.note(
            f"optim: {name} becomes trimtab's AdamW, with fp32 state, which runs on any device.", "optim"
        )
    elif name not in _EXACT_ADAMW.split():
        sheet.refuse("optim", f"trimtab's optimizer is AdamW, not {name:.80}. Use adamw_torch.")
    sheet.copy("learning_rate", "optim.lr", float, default_rate)
    sheet.copy("weight_decay", "optim.weight_decay", float, 0.0)
    betas = [sheet.get("adam_beta1", float, 0.9), sheet.get("adam_beta2", float, 0.999)]
    sheet.put("optim.betas", betas, "adam_beta1", "adam_beta2")
    sheet.copy("adam_epsilon", "optim.eps", float, 1e-8)
    sheet.put("optim.clip", max(0.0, sheet.get("max_grad_norm", float, 1.0)), "max_grad_norm")


def _warmup(sheet: Sheet) -> int | float:
    steps, ratio = sheet.get("warmup_steps", float, 0), sheet.get("warmup_ratio", float, 0)
    return int(steps) if steps >= 1 else steps or ratio or 0


def _schedule(sheet: Sheet) -> None:
    name, warmup = sheet.get("lr_scheduler_type", str, "linear"), _warmup(sheet)
    sheet.put("optim.schedule", sheet.choose("lr_scheduler_type", _SCHEDULES, "linear"), "lr_scheduler_type")
    if name == "constant" and warmup:
        sheet.note(
            "transformers' `constant` schedule ignores the warm-up that this job asks for, and so does the "
            f"import. For a warm-up, add optim.warmup={warmup}.",
            "warmup_steps",
            "warmup_ratio",
        )
    else:
        sheet.put("optim.warmup", warmup, "warmup_steps", "warmup_ratio")
    if name == "cosine_with_min_lr":
        floor, ratio = "lr_scheduler_kwargs.min_lr", "lr_scheduler_kwargs.min_lr_rate"
        share = sheet.get(ratio, float, 0) * sheet.result.settings.get("optim.lr", 0)
        sheet.put("optim.min_lr", sheet.get(floor, float, share), floor, ratio)


def _hardware(sheet: Sheet) -> None:
    brain, half = sheet.get("bf16", bool), sheet.get("fp16", bool)
    if brain and half:
        sheet.refuse("fp16", "bf16 is true as well. Choose one.")
    if brain or half or (brain is False and "model.dtype" not in sheet.result.settings):
        sheet.put("model.dtype", "bf16" if brain else "fp16" if half else "fp32", "bf16", "fp16")
    for name in ("gradient_checkpointing", "activation_checkpointing"):
        if sheet.get(name, bool):
            sheet.put("train.recompute", "full", name)
    for name in ("use_cpu", "no_cuda"):
        if sheet.get(name, bool):
            sheet.put("parallel.device", "cpu", name)
    if not is_off(fsdp := sheet.given.get("fsdp")):
        stage = 2 if "shard_grad_op" in str(fsdp) else 0 if "no_shard" in str(fsdp) else 3
        sheet.put("parallel.zero", stage, "fsdp")
        sheet.put("parallel.offload", ["weights", "optimizer"] if "offload" in str(fsdp) else None, "fsdp")


def _output(sheet: Sheet) -> None:
    sheet.copy("output_dir", "output.dir", str)
    if re.search(r"\b(tensorboard|all)\b", str(sheet.given.get("report_to"))):
        sheet.tensorboard("report_to")
    if sheet.get("save_total_limit", int, 0) > 0:
        sheet.copy("save_total_limit", "output.keep", int)
    evaluation = sheet.spelling("eval_strategy", "evaluation_strategy")
    for key, strategy, default, interval in (
        ("output.save_every", "save_strategy", "steps", "save_steps"),
        ("output.eval_every", evaluation, "no", "eval_steps"),
    ):
        # YAML reads `no` as false.
        when = "no" if sheet.given.get(strategy) is False else sheet.get(strategy, str, default)
        every = sheet.get(interval, float, 500)
        if 0 < every < 1:
            every = math.ceil(every * sheet.result.settings.get("train.steps", 0))
        if when == "no" or (when == "steps" and every):
            sheet.put(key, 0 if when == "no" else int(every), strategy, interval)
        else:
            sheet.note(f"{strategy}: trimtab takes a number of steps here. Set {key}.", strategy, interval)
    if not is_off(sheet.given.get("resume_from_checkpoint")):
        if str(sheet.given["resume_from_checkpoint"]).lower() != "true":
            sheet.refuse(
                "resume_from_checkpoint",
                "trimtab resumes only its own checkpoints. Remove it, and start from those weights with "
                "lora.init_from or model.path.",
            )
        sheet.ignore(["resume_from_checkpoint"])


def _deepspeed(sheet: Sheet, batch: dict[str, int], folder: Path | None) -> None:
    config = sheet.given["deepspeed"]
    if not isinstance(config, Mapping):
        path = locate(sheet.get("deepspeed", str, ""), folder)
        if not os.path.exists(path):
            sheet.refuse("deepspeed", f"there is no file {path}. Correct the path, or remove it.")
            return
        config = read_mapping(path)
    settings = sheet.result.settings
    trainer = {
        **batch,
        "gradient_clipping": settings["optim.clip"],
        **{
            f"optimizer.params.{n}": settings.get(f"optim.{n}")
            for n in ("lr", "betas", "eps", "weight_decay")
        },
        "scheduler.params.warmup_max_lr": settings.get("optim.lr"),
        "scheduler.params.warmup_num_steps": _warmup(sheet),
        "fp16.enabled": sheet.get("fp16", bool, False),
        "bf16.enabled": settings.get("model.dtype") == "bf16",
    }
    sheet.put("parallel.zero", 0, "deepspeed")
    sheet.absorb(import_deepspeed(the_section(config)[1], sheet.devices(), trainer), "deepspeed.")
