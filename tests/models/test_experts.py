"""Stacked experts compute what transformers' own do, with PEFT's adapters and bitsandbytes' 4 bits."""

from copy import deepcopy
from dataclasses import replace
from importlib import import_module

import pytest
import torch
from bitsandbytes import functional as bnb
from peft import LoraConfig, inject_adapter_in_model
from tiny import skip_as_newer
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import CONFIG_MAPPING, AutoConfig

from trimtab.checkpoint.regions import TensorReader
from trimtab.device.collectives import ALONE
from trimtab.device.cpu import Cpu
from trimtab.kernels import Kernels, vendor_grouped
from trimtab.kernels.cuda import load_grouped_mm
from trimtab.kernels.dispatch import Dispatcher
from trimtab.kernels.verify import trusted_kernels
from trimtab.lora.four_bit import restore_stack
from trimtab.models.layers import experts as layer
from trimtab.models.layers.base import Context
from trimtab.models.layers.experts import Experts
from trimtab.models.slots import Slot

TYPES = (
    "mixtral olmoe qwen2_moe qwen3_moe qwen3_next qwen3_5_moe qwen3_vl_moe qwen4_moe deepseek_v3 glm4_moe "
    "glm4_moe_lite glm4v_moe mistral4 lfm2_moe gpt_oss nemotron_h granitemoehybrid gemma4 llama4"
)
CLASSES = dict(zip(TYPES.split(), layer._CLASSES, strict=True))
UNLIKE = ["qwen3_moe", "gpt_oss", "nemotron_h"]
COUNT, WIDTH, TOKENS = 5, 36, 23


def original_of(family):
    if family not in CONFIG_MAPPING:
        skip_as_newer(family)
    torch.manual_seed(0)
    config = AutoConfig.for_model(family).get_text_config()
    sizes = dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), COUNT)
    sizes |= {"hidden_size": WIDTH, "intermediate_size": 20, "moe_intermediate_size": 20, "swiglu_limit": 0.5}
    for key, value in (sizes | {"_experts_implementation": "eager"}).items():
        setattr(config, key, value)
    module = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), CLASSES[family])(
        config
    )
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.2)
    return module


def ours(original, kernels=None, held=None):
    module = Experts(deepcopy(original), Context(None, kernels or Kernels(), torch.float32, ALONE), held)
    for name, whole in list(module.named_parameters()) if held else ():
        setattr(module, name, nn.Parameter(whole[held.start : held.stop]))
    return module


def outcome(call, parameters=()):
    """The output, and all gradients. No token chooses expert 2."""
    torch.manual_seed(1)
    rows, weights = torch.randn(TOKENS, WIDTH).requires_grad_(), torch.rand(TOKENS, 2).requires_grad_()
    chosen = torch.tensor([0, 1, 3, 4])[torch.rand(TOKENS, 4).topk(2).indices]
    output = call(rows, chosen, weights)
    return [output, *torch.autograd.grad(output, [rows, weights, *parameters], torch.randn(TOKENS, WIDTH))]


def as_llama4_calls(module):
    def call(rows, chosen, weights):
        scores = torch.zeros(TOKENS, COUNT).scatter(1, chosen, weights)
        return module((scores.T[:, :, None] * rows).flatten(0, 1)).view(COUNT, TOKENS, -1).sum(0)

    return call


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=1e-4)


@pytest.fixture(scope="module", params=["portable", "native", "vendor"])
def kernels(request):
    chosen, warnings = trusted_kernels(Cpu(), torch.float32)
    assert not [warning for warning in warnings if "grouped" in warning]
    if request.param == "vendor":
        loaders = vendor_grouped.loaders(load_grouped_mm).items()
        chosen = Kernels(
            **{name: Dispatcher.unchecked(load, getattr(Kernels(), name)) for name, load in loaders}
        )
    return Kernels() if request.param == "portable" else chosen


@pytest.mark.parametrize("family", CLASSES)
def test_trained_whole(family):
    original = original_of(family)
    module = ours(original)
    expected = outcome(as_llama4_calls(original) if family == "llama4" else original, original.parameters())
    assert_close(outcome(module, module.parameters()), expected)
    if family == "llama4":
        assert_close(outcome(as_llama4_calls(module), module.parameters()), expected)


@pytest.mark.parametrize("family", UNLIKE)
def test_adapted_as_in_peft(family, kernels, monkeypatch):
    monkeypatch.setattr(layer, "TILE_ELEMENTS", 1000)
    parent = nn.ModuleDict({"experts": original_of(family).requires_grad_(False)})
    module, frozen = ours(parent.experts, kernels), outcome(parent.experts)
    targets = [f"experts.{name}" for name in module.shapes]
    inject_adapter_in_model(
        LoraConfig(r=3, lora_alpha=6, target_modules=[], target_parameters=targets), parent
    )
    theirs, own = [], []
    for wrapper in (parent.experts.base_layer, parent.experts):
        name, down, up = wrapper.parameter_name, wrapper.lora_A.default.weight, wrapper.lora_B.default.weight
        nn.init.normal_(up, std=0.1)
        module.adapt(name, 3, 2.0)
        setattr(module, f"{name}_lora_A", nn.Parameter(down.view(COUNT, 3, -1)))
        setattr(module, f"{name}_lora_B", nn.Parameter(up.view(-1, 3, COUNT).permute(2, 0, 1).contiguous()))
        theirs += [down, up]
        own += [getattr(module, f"{name}_lora_{factor}") for factor in "AB"]

    actual, expected = outcome(module, own), outcome(parent.experts, theirs)
    assert all(grad[1].any() and not grad[2].any() for grad in actual[3:])
    actual[3::2] = [grad.flatten(0, 1) for grad in actual[3::2]]
    actual[4::2] = [grad.permute(1, 2, 0).flatten(1) for grad in actual[4::2]]
    assert_close(actual, expected)
    module.adapter_on = False
    assert_close(outcome(module), frozen)


@pytest.mark.parametrize("family", UNLIKE)
def test_the_holders_terms_add_up(family, kernels):
    original = original_of(family)
    parts = [ours(original, kernels, held) for held in (range(2), range(2, 3), range(3, COUNT))]
    terms = [*zip(*(outcome(part, part.parameters()) for part in parts), strict=True)]
    assert_close([*map(sum, terms[:3]), *map(torch.cat, terms[3:])], outcome(original, original.parameters()))


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("family", UNLIKE)
def test_in_4_bits_as_in_bitsandbytes_and_two_experts_at_a_time(family, double, kernels, monkeypatch):
    sizes = []

    def dequantize(codes, *rest):
        sizes.append(2 * codes.numel())
        return kernels.dequantize(codes, *rest)

    original = original_of(family).requires_grad_(False)
    module = ours(original, replace(kernels, dequantize=dequantize))
    most = 2 * getattr(original, module.first)[0].numel()
    monkeypatch.setattr(layer, "CONVERTED_BYTES", 4 * most)
    for name in module.shapes:
        stack, four_bit = getattr(original, name), module.quantize(name, "nf4", double)
        slot = Slot(name, (), [(module, name)], stack.shape, None, stack.dtype, False, four_bit=four_bit)
        slot.allocate(stack.device)
        four_bit.fill(TensorReader(stack), range(COUNT), slot.stored())
        restored = restore_stack(
            TensorReader(stack), "nf4", double, stack.shape, module.transposed, stack.dtype
        )
        for matrix in stack.mT if module.transposed else stack:
            codes, state = bnb.quantize_4bit(
                matrix.contiguous(), quant_type="nf4", compress_statistics=double
            )
            matrix.copy_(bnb.dequantize_4bit(codes, state))
        torch.testing.assert_close(restored, stack, atol=1e-6, rtol=0)
    assert_close(outcome(module), outcome(original))
    assert max(sizes) == most


def test_backward_keeps_the_input_and_one_wide_activation_and_recompute_stops_before_the_last_product():
    widths, kept = [], []

    def grouped_products(ends, *operands):
        widths.append(operands[1].shape[1:])
        return Kernels().grouped_products(ends, *operands)

    module = ours(original_of("qwen3_moe"), Kernels(grouped_products=grouped_products))
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
        module(torch.randn(TOKENS, WIDTH), torch.randint(COUNT, (TOKENS, 2)), torch.rand(TOKENS, 2))
    assert [x.shape for x in kept] == [(TOKENS, WIDTH), (2 * TOKENS, 40), (2 * TOKENS, 1)]
    widths.clear()
    outcome(lambda *inputs: checkpoint(module, *inputs, use_reentrant=False))
    assert (widths.count((WIDTH, 40)), widths.count((20, WIDTH))) == (2, 1)
