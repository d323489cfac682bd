"""Each family, on rows that share prefixes and in each layout, trains as it does in transformers and PEFT."""

from itertools import product

import pytest
from oracle import write_adapter
from tests.batching.test_prefixes import ROWS, distinct, train
from tiny import QUIRKS, write_model

from trimtab.config import ModelConfig
from trimtab.errors import InputError
from trimtab.models.families import FAMILIES
from trimtab.models.layers import routed_experts
from trimtab.models.spec import ModelSpec

pytestmark = pytest.mark.usefixtures("untraced")
LAYOUTS = {
    "one": {},
    "tensor": {"devices": 2, "tensor": 2, "pipeline": 1},
    "pipeline": {"devices": 2, "tensor": 1, "pipeline": 2},
    "zero3": {"devices": 2, "tensor": 1, "pipeline": 1, "zero": 3, "experts": 1},
    "experts": {"devices": 2, "experts": 2, "zero": 0},
}
# `make test` runs these, and `make sweep` the rest.
QUICK = {
    ("qwen3_moe", "experts", "lora"),
    ("qwen3_5_text", "one", "lora"),
    ("qwen3_5_moe_text", "tensor", "lora"),
    ("gpt_oss", "one", "full"),
    ("deepseek_v3", "tensor", "full"),
    ("glm4_moe", "one", "lora"),
    ("gemma4_text", "one", "lora"),
    ("nemotron_h", "pipeline", "lora"),
    ("lfm2", "zero3", "full"),
}
CASES = product(sorted(FAMILIES.keys() & QUIRKS.keys() - {"gpt2", "cohere"}), LAYOUTS, ["lora", "full"])


@pytest.mark.parametrize(
    ("family", "layout", "method"),
    [pytest.param(*case, marks=[pytest.mark.sweep] * (case not in QUICK)) for case in CASES],
)
def test_trees_with_trunks(family, layout, method, tmp_path):
    model, adapter = write_model(tmp_path / "model", family), None
    if layout == "experts" and not routed_experts(ModelSpec(ModelConfig(path=model), None).layers):
        pytest.skip("it has no routed experts")
    if method == "lora":
        linears = list(ModelSpec(ModelConfig(path=model), None).linears)
        adapter = write_adapter(tmp_path / "start", model, target_modules=linears)
    degrees = {f"parallel__{key}": value for key, value in LAYOUTS[layout].items()}
    recompute = "full" if (method == "lora") == (layout == "one") else "none"
    if family == "gemma3n_text" and layout in ("tensor", "pipeline"):
        with pytest.raises(InputError, match=f"{layout} parallelism is not proven"):
            train(model, tmp_path, adapter, **degrees)
        return
    result = train(model, tmp_path, adapter, train__micro_tokens=24, train__recompute=recompute, **degrees)
    if layout in ("one", "pipeline"):
        computed = [line["computed_tokens"] for line in result.metrics if "loss" in line]
        assert computed == [distinct(ROWS[start : start + 4]) for start in (0, 4, 8)]
