"""README.md beside the weights. It is meant to be published, so it holds no local path and none of the data."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from trimtab.report.run import Run

_HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_RECIPE = """
    train.method model.dtype model.quantize lora.rank lora.alpha lora.rslora lora.dropout lora.targets lora.layers
    lora.also_train train.batch_size train.seed optim.lr optim.schedule optim.warmup optim.weight_decay optim.clip
    data.max_length data.max_image_tokens data.train_on
"""
_ASKING = """
chat = [{"role": "user", "content": "Hello!"}]
inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").to(model.device)
output = model.generate(**inputs, max_new_tokens=64, do_sample=False)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))\
"""
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def model_card(run: Run, weights: Path, sees_images: bool, converted: bool) -> str:
    """`converted` says that transformers cannot load the base model's own files. A local base's path is absolute."""
    settings = run.settings
    base, lora = settings["model.path"], settings["train.method"] == "lora"
    on_hub = bool(_HUB_ID.fullmatch(base))
    name = base if on_hub else Path(base).name
    front = {
        **({"base_model": base, "base_model_relation": "adapter" if lora else "finetune"} if on_hub else {}),
        "library_name": "peft" if lora else "transformers",
        "pipeline_tag": "image-text-to-text" if sees_images else "text-generation",
        "tags": ["trimtab", "sft", *["lora"] * lora],
    }
    origin = f"[{base}](https://huggingface.co/{base})" if on_hub else f"a local model, {_plain(name)}"
    lines = [
        f"---\n{yaml.safe_dump(front, sort_keys=False)}---\n",
        f"# {'A LoRA adapter for' if lora else 'A fine-tuned'} {_plain(name)}\n",
        f"Trained with trimtab from {origin}. That model's licence applies to it.\n",
        "## Use\n",
        *_use(run.settings, weights, base if on_hub else f"path/to/{name}", sees_images, converted),
        "## Results\n",
        *_table("Figure", _results(run)),
        "## Recipe\n",
        *_table("Setting", _recipe(run, lora)),
    ]
    return "\n".join(lines)


def _use(settings: dict[str, Any], weights: Path, base: str, sees_images: bool, converted: bool) -> list[str]:
    lora, before = settings["train.method"] == "lora", []
    if lora and (
        converted or settings["model.overrides"] or settings["model.tokenizer"] or settings["model.config"]
    ):
        lora = False
        before = [
            "The base model's own files are not all that this adapter was trained on. So first run "
            "`trimtab merge RUN path/to/this/model`, with the run's folder.\n"
        ]
    loader = "AutoModelForImageTextToText" if sees_images else "AutoModelForCausalLM"
    reader = "AutoProcessor" if sees_images else "AutoTokenizer"
    has_tokenizer = (weights / "tokenizer_config.json").is_file()
    trust = ["trust_remote_code=True"] * settings["model.trust_remote_code"]
    dtype = _DTYPES[settings["model.dtype"]]
    names, options, setup = [loader, *[reader] * has_tokenizer], [f'dtype="{dtype}"', *trust], []
    if lora and settings["model.quantize"] != "none":
        names.append("BitsAndBytesConfig")
        options.append("quantization_config=four_bit")
        setup = [
            "four_bit = BitsAndBytesConfig(",
            "    load_in_4bit=True,",
            f'    bnb_4bit_quant_type="{settings["model.quantize"]}",',
            f"    bnb_4bit_use_double_quant={settings['model.double_quant']},",
            f'    bnb_4bit_compute_dtype="{dtype}",',
            ")",
        ]
    source = json.dumps(base).replace("`", r"\x60") if lora else "folder"
    code = [
        *["from peft import PeftModel"] * lora,
        f"from transformers import {', '.join(names)}\n",
        f'folder = "path/to/this/{"adapter" if lora else "model"}"  # or its name on the Hub',
        *setup,
        f"model = {loader}.from_pretrained({', '.join([source, *options])})",
        *["model = PeftModel.from_pretrained(model, folder)"] * lora,
    ]
    if has_tokenizer:
        name = reader.removeprefix("Auto").lower()
        code.append(f"{name} = {reader}.from_pretrained({', '.join(['folder', *trust])})")
    if has_tokenizer and not sees_images:
        code.append(_ASKING)
    return [*before, "```python", *code, "```\n"]


def _results(run: Run) -> dict[str, str]:
    rows = {"Steps": f"{run.step:,}", "Tokens": f"{run.tokens:,}"}
    if run.notes:
        rows["Examples in the training set"] = f"{run.notes.train.examples:,}"
        rows["Trained parameters"] = f"{run.notes.trainable_parameters:,}"
    if run.loss_span:
        rows["Training loss, first step"], rows["Training loss, last step"] = map(
            "{:.4f}".format, run.loss_span
        )
    for name, points in run.evaluations.items():
        rows[f"Evaluation loss, {_plain(name)}"] = (
            "not finite" if points[-1][1] is None else f"{points[-1][1]:.4f}"
        )
    return rows


def _recipe(run: Run, lora: bool) -> dict[str, str]:
    shown = {key: run.settings.get(key) for key in _RECIPE.split() if lora or not key.startswith("lora.")}
    rows = {
        f"`{key}`": _plain(", ".join(map(str, value)) if isinstance(value, list) else str(value))
        for key, value in shown.items()
        if value not in (None, []) and value is not False
    }
    return rows | ({"`lora.init_from`": "an earlier adapter"} if run.settings["lora.init_from"] else {})


def _table(heading: str, rows: dict[str, str]) -> list[str]:
    return [
        f"| {heading} | Value |",
        "|---|---|",
        *(f"| {key} | {value} |" for key, value in rows.items()),
        "",
    ]


def _plain(text: str) -> str:
    """As Markdown that shows the text and does nothing."""
    line = " ".join(text.encode(errors="replace").decode().split())
    return re.sub(r"[\\`*\[\]<>|&#~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", line)
