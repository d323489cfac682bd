"""ModelLink's LoRA flags, and the mistakes in them that it lets pass."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from trimtab.config.importers.megatron.shape import parameter_count
from trimtab.config.importers.sheet import Sheet
from trimtab.config.sizes import format_size

_TARGETS = "--lora-target-modules"
_QKV, _OUTPUT = ("q_proj", "k_proj", "v_proj"), ("o_proj",)
_GATE_UP, _DOWN = ("gate_proj", "up_proj"), ("down_proj",)
_MCORE = {"linear_qkv": _QKV, "linear_proj": _OUTPUT, "linear_fc1": _GATE_UP, "linear_fc2": _DOWN}
_LEGACY = {"query_key_value": _QKV, "dense": _OUTPUT, "dense_h_to_4h": _GATE_UP, "dense_4h_to_h": _DOWN}
_WHOLE = {"word_embeddings": "embed_tokens", "output_layer": "lm_head"}


def read_lora(sheet: Sheet, model: Mapping[str, Any]) -> None:
    """`model` has the fields of its config, as far as they are known."""
    asked = [name for name in (*sheet.matching("--lora-*"), "--qlora") if name in sheet and name != _TARGETS]
    targeted = _TARGETS in sheet and sheet.given[_TARGETS] is not True
    sheet.ignore([_TARGETS])
    if not asked and not targeted:
        sheet.put("train.method", "full")
        return
    sheet.put("train.method", "lora")
    if "--qlora" in sheet:
        sheet.put("model.quantize", "nf4", "--qlora")
    sheet.copy("--lora-dropout", "lora.dropout", float)
    whole = sheet.get("--lora-modules-to-save", list, [])
    sheet.put("lora.also_train", [_WHOLE.get(name, name) for name in whole] or None, "--lora-modules-to-save")
    if start := sheet.setting("lora.init_from"):
        sheet.note(
            f"lora.init_from takes the rank, alpha and targets from {start}." + _conversion(str(start))
        )
        sheet.ignore(["--lora-r", "--lora-alpha"])
        return
    sheet.copy("--lora-r", "lora.rank", int, 16)
    sheet.copy("--lora-alpha", "lora.alpha", float, 32.0)
    if targeted and "lora.targets" not in sheet.overrides:
        _targets(sheet, bool(model.get("num_experts")))
    elif not targeted:
        sheet.put("lora.targets", "all-linear")
        sheet.note(
            f"The script has {', '.join(asked)} but no {_TARGETS}, so ModelLink ignores them and fine-tunes every "
            f"weight{_full_need(sheet, model)}. The job is imported as LoRA on all linear layers; for what "
            "ModelLink does, add train.method=full."
        )


def _conversion(folder: str) -> str:
    places = (os.path.join(folder, inside, "adapter_config.json") for inside in ("", "adapter"))
    if any(map(os.path.isfile, places)):
        return ""
    return (
        f" It must be in PEFT's format first: run `trimtab convert {shlex.quote(folder)} OUT`, and add "
        "lora.init_from=OUT."
    )


def _full_need(sheet: Sheet, model: Mapping[str, Any]) -> str:
    """Half weights and fp32 gradients take 6 bytes a weight; an fp32 copy and two moments take 12 more."""
    count = parameter_count(model)
    if not count:
        return ", at 18 bytes each"
    cards = max(
        1,
        sheet.get("--tensor-model-parallel-size", int, 1)
        * sheet.get("--pipeline-model-parallel-size", int, 1),
    )
    replicas = max(1, (sheet.devices() or 1) // cards) if "--use-distributed-optimizer" in sheet else 1
    need = format_size(count / cards * (6 + 12 / replicas))
    return (
        f": {count / 1e9:.3g} billion of them, which with gradients and optimizer state need {need} on each card "
        "before any activation"
    )


def _targets(sheet: Sheet, has_experts: bool) -> None:
    names = list(dict.fromkeys(sheet.get(_TARGETS, list, [])))
    known = _LEGACY | _MCORE
    leaves = {name: name.rpartition(".")[2] for name in names}
    matched = [name for name in names if leaves[name] in known]
    for name in names:
        if name in matched:
            continue
        if name in _WHOLE or name.startswith("linear_"):
            sheet.refuse(
                _TARGETS, f"trimtab has no adapter for {name:.80}. Set lora.targets and lora.also_train."
            )
        else:
            sheet.note(
                f"{_TARGETS}: {name} matches no module of a Megatron model, so it never had an effect."
            )
    if "--use-mcore-models" in sheet and (old := [name for name in matched if name in _LEGACY]):
        sheet.note(
            f"{_TARGETS}: with --use-mcore-models, the legacy names {', '.join(old)} match nothing. They are "
            "imported as the layers that they mean."
        )
    if has_experts and (inner := [name for name in matched if known[leaves[name]] in (_GATE_UP, _DOWN)]):
        sheet.note(f"{_TARGETS}: trimtab puts no adapter on experts, so {', '.join(inner)} are left out.")
        matched = [name for name in matched if name not in inner]
    groups = {name: known[leaves[name]] for name in matched}
    if names and not groups:
        sheet.refuse(
            _TARGETS, f"none of these gets an adapter. Use {', '.join(_MCORE)}, or set lora.targets."
        )
    if fused := [f"{name} as {', '.join(parts)}" for name, parts in groups.items() if len(parts) > 1]:
        sheet.note(
            f"A fused projection becomes separate adapters ({'; '.join(fused)}). Each has its own A where "
            "Megatron's share one, so a few more parameters are trained."
        )
    targets = list(dict.fromkeys(part for parts in groups.values() for part in parts))
    sheet.put("lora.targets", "all-linear" if len(targets) == 7 else targets, _TARGETS)
