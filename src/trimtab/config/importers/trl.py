"""TRL's supervised jobs, in today's spellings and those of 2023."""

import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from trimtab.config.importers.model_files import local_config
from trimtab.config.importers.sheet import Imported, Sheet, is_off
from trimtab.config.importers.trainer import DTYPES, dataset, open_sheet, read_training
from trimtab.config.values import listed

_PEFT, _BITS, _INIT = "peft_config.", "quantization_config.", "model_init_kwargs."
# What PEFT adapts when it is given no targets, where that is not q_proj and v_proj.
_DEFAULT_TARGETS = {
    "gpt2": ["c_attn"],
    "gpt_bigcode": ["c_attn"],
    "bloom": ["query_key_value"],
    "gpt_neox": ["query_key_value"],
    "falcon": ["query_key_value"],
    "chatglm": ["query_key_value"],
    "mpt": ["Wqkv"],
    "codegen": ["qkv_proj"],
    "nemotron_h": ["q_proj", "k_proj", "v_proj", "o_proj"],
    "phi": ["q_proj", "v_proj", "fc1", "fc2"],
}
_NO_EFFECT = """
    *attn_implementation *device_map* *use_cache *low_cpu_mem_usage *bnb_4bit_quant_storage dataset_num_proc
    dataset_batch_size *streaming packing_strategy eval_packing padding_free pad_to_multiple_of pad_token
    num_of_sequences chars_per_token shuffle_dataset ignore_bias_buffers env.* dataset_kwargs.skip_prepare_dataset
    quantization_config.quant_method quantization_config.llm_int8_* quantization_config._load_in_*
    peft_config.runtime_config* peft_config.peft_version peft_config.megatron_core peft_config.qalora_group_size
    peft_config.base_model_name_or_path peft_config.inference_mode peft_config.fan_in_fan_out
    peft_config.layers_pattern peft_config.auto_mapping* peft_config.revision
"""
_LACKING = {
    "*use_dora": "trimtab has no DoRA",
    "load_in_8bit *.load_in_8bit": "trimtab's quantised weights have 4 bits, so use load_in_4bit",
    "*target_parameters": "trimtab adapts linear layers, not bare parameters",
    "*rank_pattern* *alpha_pattern*": "all of trimtab's adapters have one rank and one alpha",
    "chat_template_path": "trimtab uses the tokenizer as it is, so save a changed one and name "
    "it as model.tokenizer",
    "router_aux_loss_coef": "trimtab's loss has no router balance term",
    "*llm_int8_skip_modules": "trimtab quantises every linear layer of the blocks",
}
_ONLY = {
    "loss_type": ("nll", "chunked_nll"),
    "truncation_mode": ("keep_start",),
    "model_revision": ("main",),
    "lora_task_type": ("CAUSAL_LM",),
    "peft_config.task_type": ("CAUSAL_LM",),
    "peft_config.peft_type": ("LORA",),
    "peft_config.bias": ("none",),
}


def import_trl(
    arguments: Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    folder: Path | None = None,
    columns: Collection[str] | None = None,
) -> Imported:
    """`arguments` are the fields of SFTConfig or TrainingArguments, ModelConfig and ScriptArguments, as in TRL's
    YAML; `peft_config` and `quantization_config` may hold a LoraConfig's and a BitsAndBytesConfig's.

    `overrides` are dotted keys that will be laid over the result; `parallel.devices` multiplies the batch.
    `columns` are the data's, which decide what TRL supervises.
    """
    sheet = open_sheet(arguments, overrides)
    _model(sheet)
    _lora(sheet)
    _data(sheet, columns)
    if sheet.get("activation_offloading", bool):
        sheet.put("parallel.offload", ["activations"], "activation_offloading")
    for name, allowed in _ONLY.items():
        sheet.choose(name, dict.fromkeys(allowed))
    read_training(sheet, 2e-5, folder)
    sheet.refuse_if_on(_LACKING)
    sheet.ignore(_NO_EFFECT.split())
    return sheet.finish("TRL job")


def _model(sheet: Sheet) -> None:
    sheet.copy(sheet.spelling("model_name_or_path", "model_name"), "model.path", str)
    trust = sheet.spelling("trust_remote_code", f"{_INIT}trust_remote_code")
    sheet.put("model.trust_remote_code", sheet.get(trust, bool) or None, trust)
    dtype = sheet.spelling("dtype", "torch_dtype", f"{_INIT}dtype", f"{_INIT}torch_dtype")
    sheet.put("model.dtype", sheet.choose(dtype, DTYPES), dtype)

    inside = _BITS if sheet.matching(f"{_BITS}*") else ""
    switch = sheet.spelling(f"{inside}load_in_4bit", "use_4bit")
    kind, compute = f"{inside}bnb_4bit_quant_type", f"{inside}bnb_4bit_compute_dtype"
    double = sheet.spelling(f"{inside}bnb_4bit_use_double_quant", "use_bnb_nested_quant", "use_nested_quant")
    sheet.ignore([kind, compute])
    if sheet.get(switch, bool):
        sheet.put("model.quantize", sheet.get(kind, str, "fp4" if inside else "nf4"), switch, kind)
        sheet.copy(double, "model.double_quant", bool)
        sheet.put("model.dtype", sheet.choose(compute, DTYPES), compute)


def _lora(sheet: Sheet) -> None:
    nested, switch = bool(sheet.matching(f"{_PEFT}*")), sheet.get("use_peft", bool)
    flat = [name for name in sheet.matching("lora_*") if name in sheet]
    if not nested and not switch and (switch is False or not flat):
        sheet.put("train.method", "full", "use_peft")
        sheet.ignore(["lora_*", "use_rslora", "use_dora"])
        return
    if not nested and not switch:
        sheet.note(
            f"{flat[0]} is set and use_peft is not, so TRL fine-tunes every weight. The job is imported as "
            "LoRA; for what TRL does, add train.method=full."
        )
    sheet.put("train.method", "lora", "use_peft")
    own, shared = (_PEFT, _PEFT) if nested else ("lora_", "")
    sheet.copy(f"{own}r", "lora.rank", int, 8 if nested else 16)
    sheet.copy(f"{shared}lora_alpha", "lora.alpha", float, 8.0 if nested else 32.0)
    sheet.copy(f"{shared}lora_dropout", "lora.dropout", float, 0.0 if nested else 0.05)
    sheet.put("lora.rslora", sheet.get(f"{shared}use_rslora", bool) or None, f"{shared}use_rslora")
    sheet.copy(f"{own}modules_to_save", "lora.also_train", list)
    sheet.put("lora.layers", sheet.given.get(f"{_PEFT}layers_to_transform"), f"{_PEFT}layers_to_transform")
    if not sheet.copy(f"{own}target_modules", "lora.targets", list):
        found = local_config(sheet.setting("model.path"))
        targets = _DEFAULT_TARGETS.get(str(found and found[1].get("model_type")), ["q_proj", "v_proj"])
        sheet.put("lora.targets", targets)
        sheet.note(f"No target modules are given, so as in PEFT only {' and '.join(targets)} are adapted.")
    if sheet.given.get(start := f"{_PEFT}init_lora_weights", True) is not True:
        sheet.refuse(start, "trimtab starts adapters as PEFT does by default. Remove it.")
    sheet.ignore([start])


def _data(sheet: Sheet, columns: Collection[str] | None) -> None:
    name, subset = sheet.copy("dataset_name", "data.path", str), sheet.get("dataset_config", str)
    split = sheet.get("dataset_train_split", str, "train")
    held_out = sheet.get("dataset_test_split", str, "test")
    strategy = sheet.spelling("eval_strategy", "evaluation_strategy")
    evaluates = sheet.given.get(strategy) not in (None, False, "no")
    if name and "data.path" not in sheet.overrides:
        paths = dataset(sheet, "dataset_name", "data.path", name, subset, split)
        sheet.put("data.path", paths, "dataset_name", "dataset_config", "dataset_train_split")
        if evaluates and "test_split_size" not in sheet:
            paths = dataset(sheet, "dataset_test_split", "data.eval", name, subset, held_out)
            sheet.put("data.eval", paths, "dataset_test_split")
    _mixture(sheet)
    sheet.copy("test_split_size", "data.eval", float)
    if (column := sheet.get("dataset_text_field", str, "text")) != "text":
        sheet.put("data.columns", {"text": column}, "dataset_text_field")
    length = sheet.spelling("max_seq_length", "max_length")
    unlimited = sheet.given.get("max_length", 0) is None
    sheet.copy(length, "data.max_length", int, "auto" if unlimited else 1024)
    # Of TRL's ways to pack, all but the default keep a long text's remainder.
    wraps = sheet.given.get("packing") and sheet.given.get("packing_strategy") not in (None, "bfd")
    if not (unlimited or wraps):
        sheet.put("data.long_text", "cut", length)

    columns = _first_columns(sheet.setting("data.path")) if columns is None else columns
    if sheet.get("eos_token", str) not in (None, "<EOS_TOKEN>"):  # `to_dict` hides it as if it were a secret
        if columns and column in columns and not {"messages", "completion"} & {*columns}:
            sheet.refuse(
                "eos_token", "plain text ends with the tokenizer's own. Set it there, and remove this."
            )
        else:
            sheet.note("eos_token: a reply ends with the chat template's own token.", "eos_token")
    paired = columns is not None and "completion" in columns
    replies = sheet.get("completion_only_loss", bool, paired) or sheet.get("assistant_only_loss", bool)
    sheet.put(
        "data.train_on", "assistant" if replies else "all", "completion_only_loss", "assistant_only_loss"
    )
    if paired:
        sheet.note(
            "A prompt and a completion that are plain strings go through the chat template, unlike in TRL."
        )
    elif not replies and (columns is None or "messages" in columns):
        sheet.note(
            "As in TRL, a chat is learned whole, the user's turns too. To learn only replies, as TRL does for "
            "rows of prompt and completion, add data.train_on=assistant."
        )


def _mixture(sheet: Sheet) -> None:
    entries = sheet.given.get("datasets")
    paths: list[str] = []
    if is_off(entries):
        return
    for entry in entries if isinstance(entries, list) else [None]:
        rest = {k: v for k, v in entry.items() if not is_off(v)} if isinstance(entry, Mapping) else {}
        path, subset, files, split = (
            rest.pop(name, None) for name in ("path", "name", "data_files", "split")
        )
        local = path in ("json", "csv", "parquet", "text")
        if not path or rest or local != isinstance(files, str | list):
            if "data.path" not in sheet.overrides:
                sheet.refuse("datasets", "trimtab takes whole splits or files. Give them as data.path=[A,B].")
            break
        paths += listed(files) if files else dataset(sheet, "datasets", "data.path", str(path), subset, split)
    sheet.put("data.path", paths, "datasets")


def _first_columns(path: Any) -> list[str] | None:
    """The quoted keys at the start of a local JSON file, or of a folder's first."""
    try:
        place = Path(path[0] if isinstance(path, list | tuple) else path).expanduser()
        with (min(place.glob("*.json*")) if place.is_dir() else place).open("rb") as file:
            start = file.read(2**18).decode(errors="replace")
    except (OSError, ValueError, TypeError, IndexError, RuntimeError):
        return None
    return re.findall(r'(?<!\\)"(\w+)"\s*:', start) or None
