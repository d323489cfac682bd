"""The keys. A field's description is what errors say it takes, and what the settings page prints."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from trimtab.config.data import DataConfig
from trimtab.config.values import (
    Auto,
    Count,
    Flag,
    Fraction,
    Number,
    Positive,
    Section,
    Size,
    Text,
    Texts,
    Whole,
    listed,
    names,
)

Offload = Literal["weights", "optimizer", "activations"]
Schedule = Literal[
    "cosine",
    "linear",
    "constant",
    "megatron-cosine",
    "megatron-linear",
    "megatron-constant",
    "megatron-inverse-sqrt",
    "deepspeed-cosine",
    "deepspeed-linear",
    "deepspeed-constant",
]


def _targets(value: Any) -> Any:
    return "all-linear" if value in ("all-linear", ["all-linear"]) else names(value)


def _offloads(value: Any) -> Any:
    return () if value == "none" else value if value == "auto" else names(value)


class ModelConfig(Section):
    path: Text = Field(description="a folder or a Hub name")
    tokenizer: Text | None = Field(
        None,
        description="a folder or Hub name with the tokenizer, and the config.json if model.path has none",
    )
    config: dict[str, Any] | None = Field(
        None, description="a whole config.json as a mapping, used if model.path has none or does not exist"
    )
    dtype: Literal["auto", "fp32", "bf16", "fp16"] = Field("auto", description="auto, fp32, bf16 or fp16")
    quantize: Literal["none", "nf4", "fp4"] = Field("none", description="none, nf4 or fp4")
    double_quant: Flag = Field(False, description="true or false: store the 4-bit scales in 8 bits")
    overrides: dict[str, Any] = Field({}, description="a mapping of fields of the model's config.json")
    trust_remote_code: Flag = Field(False, description="true or false: run code that comes with the model")


class LoraConfig(Section):
    rank: Count = Field(16, description="a whole number from 1")
    alpha: Positive = Field(32.0, description="a number above 0; the update is scaled by alpha / rank")
    rslora: Flag = Field(False, description="true or false: scale by alpha / sqrt(rank) instead")
    dropout: Fraction = Field(0.0, description="a number from 0 to below 1")
    targets: Annotated[Literal["all-linear"] | Texts, BeforeValidator(_targets)] = Field(
        "all-linear", description="all-linear, or a list of module names such as [q_proj,v_proj]"
    )
    layers: Annotated[tuple[Whole, ...], BeforeValidator(listed), Field(min_length=1)] | None = Field(
        None, description="a list of layer numbers, from 0"
    )
    also_train: Annotated[tuple[Text, ...], BeforeValidator(names)] = Field(
        (), description="a list of modules to train whole, such as [lm_head]"
    )
    projector: Literal["frozen", "lora", "whole"] = Field(
        "frozen", description="frozen, lora or whole: how a vision-language model's projector trains"
    )
    tower: Literal["frozen", "lora", "whole"] = Field(
        "frozen", description="frozen, lora or whole: how a vision-language model's vision tower trains"
    )
    init_from: Text | None = Field(
        None, description="a PEFT adapter folder to start from; it sets rank, alpha and targets"
    )


class TrainConfig(Section):
    method: Literal["lora", "full"] = Field("lora", description="lora or full")
    batch_size: Count = Field(16, description="examples per optimizer step, over all devices (1 or more)")
    epochs: Positive = Field(1.0, description="a number above 0")
    steps: Count | None = Field(None, description="a whole number from 1; it wins over epochs")
    seed: Whole = Field(0, description="a whole number from 0")
    micro_tokens: Auto | Count = Field(
        "auto", description="auto, or tokens per forward pass; a longer example runs alone"
    )
    recompute: Literal["auto", "none", "selective", "full"] | Whole = Field(
        "auto", description="auto, none, selective, full, or how many of each stage's first layers"
    )
    recompute_group: Count = Field(1, description="how many layers are recomputed as one (1 or more)")
    share_prefixes: Flag = Field(
        True, description="true or false: compute once what the examples of a step start with alike"
    )


class OptimConfig(Section):
    lr: Number = Field(2e-4, description="a number from 0, such as 2e-4")
    weight_decay: Number = Field(0.0, description="a number from 0; by default not for biases and norms")
    decay_all: Flag = Field(False, description="true or false: decay biases and norms too, as DeepSpeed does")
    lora_plus: Positive = Field(1.0, description="LoRA+: how many times the rate the B matrices get, above 0")
    betas: tuple[Fraction, Fraction] = Field((0.9, 0.999), description="two numbers from 0 to below 1")
    eps: Positive = Field(1e-8, description="a number above 0")
    clip: Number = Field(1.0, description="the largest gradient norm; 0 is off")
    schedule: Schedule = Field(
        "cosine",
        description="cosine, linear or constant; any of them after megatron- or deepspeed-; or megatron-inverse-sqrt",
    )
    warmup: Whole | Fraction = Field(0, description="a number of steps, or a fraction below 1")
    warmup_from: Number = Field(0.0, description="the rate that the warm-up starts at, from 0")
    warmup_shape: Literal["linear", "log"] = Field("linear", description="linear or log")
    decay_steps: Count | None = Field(
        None, description="the step at which the schedule ends, warm-up included; by default the run's last"
    )
    min_lr: Number = Field(0.0, description="the rate that the schedule ends at, from 0")
    loss_scale: Positive = Field(65536.0, description="fp16's first loss scale, above 0")
    loss_scale_window: Whole = Field(
        1000, description="the clean steps after which the scale doubles; 0 keeps the scale fixed"
    )
    loss_scale_hysteresis: Count = Field(
        1, description="the overflows since it last doubled from which the scale halves (1 or more)"
    )
    min_loss_scale: Positive = Field(1.0, description="the lowest that the loss scale falls, above 0")


class ParallelConfig(Section):
    device: Literal["auto", "cpu", "cuda", "npu"] = Field("auto", description="auto, cpu, cuda or npu")
    devices: Auto | Count = Field("auto", description="auto, or a count over all nodes")
    tensor: Auto | Count = Field("auto", description="auto, or a degree from 1")
    pipeline: Auto | Count | Annotated[tuple[Count, ...], Field(min_length=1)] = Field(
        "auto", description="auto, a number of stages, or a list of each stage's layer count"
    )
    zero: Auto | Annotated[Whole, Field(le=3)] = Field("auto", description="auto, 0, 1, 2 or 3")
    shard_within: Literal["all", "node"] | Count = Field(
        "all", description="all, node, or how many data-parallel ranks ZeRO shards over; the rest replicate"
    )
    offload: Annotated[Auto | tuple[Offload, ...], BeforeValidator(_offloads)] = Field(
        "auto", description="auto, none, or a list of weights, optimizer and activations"
    )
    memory: Size = Field(None, description="the budget per device, with a unit, such as 3GiB")
    host_memory: Size = Field(None, description="the budget for each node's host memory, such as 512GiB")
    must_fit: Flag = Field(True, description="true or false (start even if the plan does not fit)")
    timeout: Annotated[Positive, Field(le=10**6)] = Field(
        300.0, description="the seconds that a rank may stay silent, up to a million"
    )
    restarts: Whole = Field(0, description="how often to restart from the last checkpoint when a rank fails")


class OutputConfig(Section):
    dir: Text | None = Field(None, description="a folder; by default one under runs/, named after the job")
    save_every: Whole = Field(0, description="steps between checkpoints; 0 leaves it to save_minutes")
    save_minutes: Number = Field(10.0, description="minutes between checkpoints; 0 is off")
    keep: Count = Field(2, description="how many checkpoints to keep (1 or more)")
    profile_step: Whole = Field(0, description="a step of which to write a profiler trace; 0 is none")
    eval_every: Whole = Field(0, description="steps between evaluations; 0 is at the end only")
    samples: Annotated[Whole, Field(le=32)] = Field(
        3, description="how many prompts the report shows replies to, up to 32; 0 is none"
    )
    sample_tokens: Annotated[Count, Field(le=1024)] = Field(
        32, description="the most tokens in a sample reply, from 1 to 1024"
    )
    tensorboard: Flag = Field(False, description="true or false: write events to the run's tensorboard/")


class Config(Section):
    """A whole job. Frozen; only `model.path` and `data.path` are required."""

    model: ModelConfig
    data: DataConfig
    lora: LoraConfig = LoraConfig.model_validate({})
    train: TrainConfig = TrainConfig.model_validate({})
    optim: OptimConfig = OptimConfig.model_validate({})
    parallel: ParallelConfig = ParallelConfig.model_validate({})
    output: OutputConfig = OutputConfig.model_validate({})
