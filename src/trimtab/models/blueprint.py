"""What is to be trained, settled and checked from the model's config alone, before any weight is read."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.quantizers.quantizers_utils import should_convert_module

from trimtab.config import LoraConfig, ModelConfig
from trimtab.errors import InputError
from trimtab.lora.peft_format import Adapter, read_adapter
from trimtab.lora.targets import Selection, select
from trimtab.models.families import family_of
from trimtab.models.linears import block_linears, layer_list
from trimtab.models.source import ModelSource
from trimtab.models.stored import StoredModel
from trimtab.models.vision import PARTS, VisionParts


class Blueprint:
    """`lora` is None for full fine-tuning, and for a model that is only run."""

    def __init__(self, model: ModelConfig, lora: LoraConfig | None) -> None:
        self.source = ModelSource(model)
        self.quantization = self.source.quantization
        self.skeleton = self.source.skeleton()
        _restore_buffers(self.skeleton, self.skeleton)
        self.config = self.skeleton.config.get_text_config()
        self.family = family_of(self.skeleton)
        self.layers_name, layers = layer_list(self.skeleton)
        self.layer_count = len(layers)
        self.linears = {name: self.layer_of(name) or 0 for name in block_linears(self.skeleton)}
        self.vision = VisionParts(self.skeleton, self.source.vision) if self.source.vision else None

        kept = self.source.unquantized_modules
        self.quantized = {
            name for name in self.linears if self.quantization and should_convert_module(name, kept)
        }

        self.start: Adapter | None = None
        self.selection: Selection | None = None
        if lora is not None:
            self.start = read_adapter(lora.init_from) if lora.init_from else None
            modules = [
                name for name, module in self.skeleton.named_modules() if name and _has_weights(module)
            ]
            self.selection = self._select(lora, modules)

    def _select(self, lora: LoraConfig, modules: Sequence[str]) -> Selection:
        if vision := self.vision:
            lora = lora.model_copy(update={"also_train": (*lora.also_train, *vision.whole(lora))})
            return select(lora, self.linears, modules, self.start, vision.linears, vision.adapted(lora))
        if asked := [part for part in PARTS if getattr(lora, part) != "frozen"]:
            raise InputError(
                f"lora.{asked[0]}: {self.source.config.model_type} is read as text alone. Remove it."
            )
        return select(lora, self.linears, modules, self.start)

    @property
    def trained_parts(self) -> set[str]:
        """Which of a vision-language model's tower and projector training changes."""
        if self.vision is None:
            return set()
        if self.selection is None:
            return set(PARTS)
        whole = (name for name, _ in self.skeleton.named_parameters() if self.trains_whole(name))
        return set(filter(None, map(self.vision.part, (*self.selection.adapted, *whole))))

    @property
    def vocabulary(self) -> int:
        return self.skeleton.get_input_embeddings().weight.shape[0]

    @property
    def trains_tied(self) -> bool:
        """Whether the embedding and the head are one weight, and stay so in training."""
        head = self.skeleton.get_output_embeddings()
        return (
            not self.selection
            and head is not None
            and head.weight is self.skeleton.get_input_embeddings().weight
        )

    def tokenizer(self) -> Any:
        """Loaded once, and only if it is asked for. None if the model has none."""
        return self._tokenizer

    @cached_property
    def _tokenizer(self) -> Any:
        return self.source.tokenizer(self.start.folder if self.start else None)

    @cached_property
    def stored(self) -> StoredModel:
        """The base model's weights: fetched, found whole and matched to the skeleton, but not read."""
        return StoredModel(self.skeleton, self.source.weights())

    def layer_of(self, name: str) -> int | None:
        """The number of the layer that a module or parameter is in."""
        inside = name.removeprefix(self.layers_name + ".")
        return int(inside.partition(".")[0]) if inside != name else None

    def trains_whole(self, name: str) -> bool:
        """Whether training changes the base parameter `name`."""
        return self.selection is None or any(name.startswith(f"{module}.") for module in self.selection.whole)

    def trainable_parameters(self) -> int:
        named = self.skeleton.named_parameters(remove_duplicate=self.selection is None)
        count = sum(parameter.numel() for name, parameter in named if self.trains_whole(name))
        if self.selection:
            shapes = (self.skeleton.get_parameter(f"{name}.weight").shape for name in self.selection.adapted)
            count += self.selection.rank * sum(map(sum, shapes))
        return count

    def first_trained_stage(self, stage_layers: Sequence[int]) -> int:
        if self.selection is None or self.trained_parts:
            return 0
        embedding = self.skeleton.get_input_embeddings()

        def depth(name: str) -> int:
            module = self.skeleton.get_submodule(name)
            if any(inner is embedding for inner in module.modules()) or name == self.layers_name:
                return 0
            layer = self.layer_of(name)
            return self.layer_count - 1 if layer is None else layer

        first = min(map(depth, (*self.selection.adapted, *self.selection.whole)))
        return next(stage for stage in range(len(stage_layers)) if first < sum(stage_layers[: stage + 1]))


def _has_weights(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _restore_buffers(module: nn.Module, owner: Any) -> bool:
    """Compute the buffers that no file holds, such as rotary frequencies, as transformers does on loading.

    A buffer may be filled in by any module above its own. Returns whether `module` has one, at any depth.
    """
    owner = module if isinstance(module, PreTrainedModel) else owner
    computed = [name for name in module._non_persistent_buffers_set if module._buffers.get(name) is not None]
    for name in computed:
        setattr(module, name, torch.zeros_like(getattr(module, name), device="cpu"))
    below = [_restore_buffers(child, owner) for child in module.children()]
    if found := bool(computed) or any(below):
        owner._init_weights(module)
    return found
