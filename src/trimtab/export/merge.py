"""Adds an adapter to its base model, a tensor at a time, and writes a plain transformers model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trimtab.checkpoint.megatron import is_megatron
from trimtab.checkpoint.reader import WeightFiles
from trimtab.checkpoint.writer import Entry, replacing, write_tensors
from trimtab.errors import InputError
from trimtab.export.folder import check_new, main_dtype, write_model, write_settings
from trimtab.export.probe import probe_ids, streamed_logits
from trimtab.export.saved import find_saved
from trimtab.export.trained import TrainedWeights
from trimtab.models.blueprint import Blueprint
from trimtab.models.source import ModelSource
from trimtab.models.stored import StoredModel
from trimtab.training.precision import DTYPES


@dataclass(frozen=True)
class MergeResult:
    folder: Path
    findings: list[str]
    logit_gap: float | None  # for a 4-bit run: the largest difference from the trained model on a short text


def merge(run: Path, out: Path) -> MergeResult:
    """Write the model of a LoRA run's folder, or of a PEFT adapter's, into the new or empty folder `out`."""
    run, out = Path(run).expanduser(), Path(out).expanduser()
    if not run.is_dir():
        raise InputError(f"{run} is not a folder. Give a run's folder, or a PEFT adapter's.")
    saved = find_saved(run)
    if saved.adapter is None and is_megatron(run):
        return _merge_checkpoint(ModelSource(saved.model), out)
    if saved.adapter is None:
        raise InputError(f"{saved.model.path} is a whole model, and needs no merge. Load it as it is.")
    check_new(out)

    blueprint = Blueprint(saved.model, None)
    source = blueprint.source
    tokenizer = saved.tokenizer(source)
    base = StoredModel(blueprint.skeleton, source.weights())
    run_dtype = DTYPES.get(saved.model.dtype, torch.float32)
    weights = TrainedWeights(blueprint, base, saved.adapter, run_dtype)

    findings = []
    dtype = main_dtype(base.files)
    narrowed = bool(weights.quantized) and dtype.itemsize > 2
    if narrowed:
        dtype = torch.float16 if run_dtype == torch.float16 else torch.bfloat16
    untied = any(len(base.tied(name)) > 1 for name in weights.trained)
    if untied:
        findings.append("Training untied the embedding and the head, so both are written.")
    names = _names_by_key(base, weights, untied)
    dropped = _dropped_keys(blueprint, base, names) | (set() if untied else _tied_copies(base))
    entries = [_entry(base, key, names.get(key), dtype, narrowed) for key in [*base.files.names, *names]]
    entries = [entry for entry in dict.fromkeys(entries) if entry[0] not in dropped]
    dtypes = {key: written for key, _, written in entries}

    def produce(key: str) -> Tensor:
        if key not in names:
            return base.files.read(key)
        return _checked(key, weights.read(names[key]), dtypes[key])

    gap = None
    with replacing(out) as folder:
        write_tensors(folder, "model", entries, produce)
        findings += write_settings(folder, source, tokenizer, dtype, untied)
        if weights.quantized:
            gap, finding = _logit_gap(blueprint, weights, folder, tokenizer)
            findings.append(finding)
    return MergeResult(out, findings, gap)


def _merge_checkpoint(source: ModelSource, out: Path) -> MergeResult:
    """A Megatron checkpoint may hold both a model and its adapter."""
    if source.lora() is None:
        raise InputError(
            f"{source.settings.path} holds no adapter, and needs no merge. Use `trimtab convert`."
        )
    check_new(out)
    with replacing(out) as folder:
        findings = write_model(folder, source, source.weights())
    return MergeResult(out, source.findings() + findings, None)


def _names_by_key(base: StoredModel, weights: TrainedWeights, untied: bool) -> dict[str, str]:
    """The keys to write with new values, and their names in the model."""
    changed = weights.trained | weights.quantized
    if untied:
        tied = (name for name in base.tensors if name not in base.keys and len(base.tied(name)) > 1)
        changed = changed | set(tied)
    names = {}
    for name in sorted(changed):
        # A tied twin or a fused tensor has no key yet, and goes under the name that it has in memory.
        key = base.keys.get(name, name)
        if base.loaded_as(key) != (name, None) or not (base.key(name) or base.part_keys(name)):
            raise InputError(
                f"The weights in {base.files.folder} do not hold {name} in a form that trimtab can write. "
                "Check that they are whole; if they are, merge this adapter with PEFT."
            )
        names[key] = name
    return names


def _dropped_keys(blueprint: Blueprint, base: StoredModel, names: dict[str, str]) -> set[str]:
    """The parts of tensors that are now written fused, and the layers that overrides cut off."""
    dropped = {key for name in names.values() for key in base.part_keys(name)}
    if blueprint.source.settings.overrides:
        for key in base.files.names:
            name = base.loaded_as(key)[0]
            for spelling in (name, f"{blueprint.skeleton.base_model_prefix}.{name}"):
                if (blueprint.layer_of(spelling) or 0) >= blueprint.layer_count:
                    dropped.add(key)
    return dropped


def _tied_copies(base: StoredModel) -> set[str]:
    """torch.save lists a tied weight under each of its names, and safetensors holds it once."""
    first: dict[int, str] = {}
    copies = set()
    for name, tensor in base.tensors.items():
        if key := base.keys.get(name):
            kept = first.setdefault(id(tensor), key)
            if key != kept and base.files.is_alias(key, kept):
                copies.add(key)
    return copies


def _entry(base: StoredModel, key: str, name: str | None, dtype: torch.dtype, narrowed: bool) -> Entry:
    """Tensors keep their own dtype, since some models hold a few in fp32 on purpose."""
    shape = base.files.shape(key) if name is None else tuple(base.tensors[name].shape)
    if key not in base.files or base.files.is_quantized(key):
        return key, shape, dtype
    own = base.files.dtype(key)
    if shape != base.files.shape(key):
        raise InputError(
            f"{key} in {base.files.folder} has shape {base.files.shape(key)}, and should have {shape}. "
            "Check that the weights belong to this model."
        )
    return key, shape, dtype if narrowed and own.is_floating_point else own


def _checked(key: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.numel() and tensor.is_floating_point():
        extremes = torch.stack(tensor.aminmax())
        if not extremes.to(dtype).isfinite().all():
            raise InputError(
                f"The merged {key} is not finite in {dtype}, so training probably diverged. "
                "Train again with a lower optim.lr."
            )
    return tensor


def _logit_gap(
    blueprint: Blueprint, weights: TrainedWeights, folder: Path, tokenizer: Any
) -> tuple[float | None, str]:
    made = "The adapter was added to the 4-bit values that it was trained on, and written in 16 bits."
    skeleton, ids = blueprint.skeleton, probe_ids(tokenizer, blueprint.vocabulary)
    if blueprint.family.attention_softcap:  # torch's fused attention would leave the cap out
        skeleton.set_attn_implementation("eager")
    try:
        trained = streamed_logits(skeleton, weights.read, ids)
        merged = streamed_logits(skeleton, StoredModel(skeleton, WeightFiles(folder)).read, ids)
        gap = float((merged - trained).abs().max())
    except Exception as error:  # a model's own code may fail in any way here, and its weights are good
        return None, f"{made} The logit gap could not be measured on this model ({error})."
    return gap, (
        f"{made} On a short text, logits differ from the trained model's by at most {gap:.3g} "
        f"(the largest logit is {float(trained.abs().max()):.3g})."
    )
