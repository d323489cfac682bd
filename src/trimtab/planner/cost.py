"""The cost model that ranks layouts, and a floor on memory that spares tracing the hopeless ones.

Neither decides whether a job fits: only a trace does. docs/planning.md explains the terms.
"""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

import torch

from trimtab.models.blueprint import Blueprint
from trimtab.parallel.layout import Layout
from trimtab.planner.hardware import Hardware
from trimtab.planner.workload import Workload

EFFICIENCY = 0.5  # of a device's peak arithmetic
LATENCY_SECONDS = 5e-5  # of one collective
PASS_TOKENS = {"cpu": 48, "cuda": 256, "npu": 256}  # a pass costs as much as this many more tokens


@dataclass(frozen=True)
class ModelSize:
    layer: float  # parameters, on average
    head: int
    hidden: int
    attention_width: int
    attention_kept: int  # elements that each token keeps for backward in a layer; 0 where that is not known
    feed_forward_kept: int
    frozen_layer_bytes: float
    frozen_end_bytes: int  # of the embedding, and of the head
    tied: bool
    trained: int
    trains_base: bool
    itemsize: int
    first_trained_layer: int

    @classmethod
    def of(cls, blueprint: Blueprint, dtype: torch.dtype, training: bool) -> "ModelSize":
        skeleton, config, count = blueprint.skeleton, blueprint.config, blueprint.layer_count
        embedding, head = skeleton.get_input_embeddings().weight, skeleton.get_output_embeddings()
        layers = dict(skeleton.get_submodule(blueprint.layers_name).named_parameters(blueprint.layers_name))
        frozen = 0.0
        for name, weight in layers.items():
            four_bit = name.removesuffix(".weight") in blueprint.quantized
            if not (training and blueprint.trains_whole(name)):
                frozen += weight.numel() * (0.5 if four_bit else dtype.itemsize)
        hidden = width = embedding.shape[1]
        attention = feed_forward = 0
        if blueprint.family.path == "fused" and training:
            size = skeleton.get_submodule(blueprint.layers_name)[0].self_attn.head_dim
            width = config.num_attention_heads * size
            attention = hidden + 2 * width + 2 * config.num_key_value_heads * size
            feed_forward = hidden + 2 * config.intermediate_size
        trains_base = training and blueprint.selection is None
        ends_frozen = not trains_base and not (blueprint.selection and blueprint.selection.whole)
        return cls(
            layer=sum(weight.numel() for weight in layers.values()) / count,
            head=embedding.numel(),
            hidden=hidden,
            attention_width=width,
            attention_kept=attention,
            feed_forward_kept=feed_forward,
            frozen_layer_bytes=frozen / count,
            frozen_end_bytes=embedding.numel() * dtype.itemsize * ends_frozen,
            tied=head is None or head.weight is embedding,
            trained=blueprint.trainable_parameters() * training,
            trains_base=trains_base,
            itemsize=dtype.itemsize,
            first_trained_layer=blueprint.first_trained_stage((1,) * count),
        )


class Floor(NamedTuple):
    """Bytes that a rank must hold, whatever else it does."""

    device: float
    host: float


@dataclass(frozen=True)
class Costs:
    size: ModelSize
    hardware: Hardware
    workload: Workload

    def seconds(self, layout: Layout) -> float:
        """Of a heavy step: compute and traffic on the slowest stage, stretched by the pipeline's bubble."""
        size, card = self.size, self.hardware.card
        runs = self.workload.train.dealt(layout.data, layout.micro_tokens)
        run = max(runs, key=lambda packs: sum(pack.tokens for pack in packs))
        passes, tokens = len(run), sum(pack.tokens for pack in run)
        charged = tokens + passes * PASS_TOKENS[card.traits.kind]
        rate = EFFICIENCY * (card.fp32_flops if size.itemsize == 4 else card.flops) * layout.tensor
        linear = 2 * size.layer * charged / rate
        pairs = sum(pack.tokens * (pack.longest + 2 * pack.held) for pack in run)
        attention = 2 * size.attention_width * pairs / rate
        exchange = 4 * self._traffic(tokens * size.hidden * size.itemsize, layout.tensor, 1, passes)
        products = 3 if size.trains_base else 2  # forward, the input's gradient, and the weight's

        slowest = 0.0
        for stage in range(layout.stages):
            cut = layout.cut(stage)
            count = len(cut.layers)
            again = cut.recomputed * (linear + attention + exchange)
            if cut.selective:  # the feed-forward block alone
                again += count * (0.7 * linear + exchange / 2)
            head = cut.last * products * 2 * size.head * charged / rate
            time = count * (products * linear + 3.5 * attention + 2 * exchange) + again + head
            slowest = max(slowest, time + self._moving(layout, stage, passes, tokens))
        return slowest * (passes + layout.stages - 1) / passes

    def floor(self, layout: Layout, stage: int) -> Floor:
        size, in_flight = self.size, layout.stages - stage
        frozen, trained = self._weights(layout, stage)
        frozen /= layout.shards if layout.zero == 3 else 1
        state = 12 * trained / layout.shards  # weights and two moments
        tokens = self._worst_tokens(layout, stage)
        kept = self._kept(layout, stage) * max(sum(tokens[:in_flight]), *tokens)
        working = 0.0
        if layout.cut(stage).recomputed == layout.stage_layers[stage]:
            layer = size.attention_kept + size.feed_forward_kept  # made again in backward
            working = layer * size.itemsize * tokens[0] / layout.tensor

        offload = () if self.hardware.is_cpu else layout.offload
        state_away = "optimizer" in offload or ("weights" in offload and size.trains_base)
        host = frozen * ("weights" in offload) + state * state_away + kept * ("activations" in offload)
        # In a step's only micro-batch, gradients appear as activations go.
        gradients, activations = state / 3 * (not state_away), kept * ("activations" not in offload) + working
        passing = gradients + activations if len(tokens) > in_flight else max(gradients, activations)
        return Floor(frozen * ("weights" not in offload) + state * (not state_away) + passing, host)

    def gathered(self, layout: Layout, stage: int) -> float:
        """Roughly what the whole copies of sharded or offloaded weights add to the floor."""
        size = self.size
        if layout.fetches_weights:  # the unit that runs, and the next
            return 2 * max(size.layer, size.head) * size.itemsize / layout.tensor
        if layout.shards == 1 and not layout.offloads_state:
            return 0
        # Below ZeRO 3, trained weights stay gathered through a step. ZeRO 1 also sums whole gradients.
        sums = layout.zero == 1 and not layout.offloads_state and len(self._worst_tokens(layout, stage)) > 1
        return self._weights(layout, stage)[1] * ((size.itemsize if size.trains_base else 4) + 4 * sums)

    def _worst_tokens(self, layout: Layout, stage: int) -> list[int]:
        steps = self.workload.train.worst(layout.data, layout.micro_tokens, layout.stages - stage)
        return [pack.tokens for pack in steps[0]]

    def _weights(self, layout: Layout, stage: int) -> tuple[float, float]:
        """Frozen bytes and trained parameters of a rank, before ZeRO."""
        size, count = self.size, layout.stage_layers[stage]
        ends = (stage == 0) + (stage == layout.stages - 1)
        ends = min(ends, 1) if size.tied else ends
        frozen = count * size.frozen_layer_bytes + ends * size.frozen_end_bytes
        if size.trains_base:
            trained = count * size.layer + ends * size.head
        else:  # where adapters are is known only for a single stage
            trained = size.trained if layout.stages == 1 else 0
        return frozen / layout.tensor, trained / layout.tensor

    def _kept(self, layout: Layout, stage: int) -> float:
        """Bytes that each token keeps on a rank between its forward and backward pass."""
        size, cut = self.size, layout.cut(stage)
        whole = size.attention_kept + (size.hidden if cut.selective else size.feed_forward_kept)
        early, late = cut.layers[: cut.recomputed : cut.group], cut.layers[cut.recomputed :]
        # Layers before the first that trains keep nothing.
        units = [len(layers) - bisect_right(layers, size.first_trained_layer) for layers in (early, late)]
        elements = (units[0] * size.hidden + units[1] * whole) * bool(size.attention_kept)
        return elements * size.itemsize / layout.tensor

    def _moving(self, layout: Layout, stage: int, passes: int, tokens: int) -> float:
        """Seconds of data-parallel, pipeline and host traffic, none of it taken to overlap with compute."""
        size, card, count = self.size, self.hardware.card, layout.stage_layers[stage]
        frozen, trained = self._weights(layout, stage)
        trained = 4 * (trained or size.trained / layout.tensor / layout.stages)

        def among_shards(amount: float, times: int) -> float:
            return times * self._traffic(amount, layout.shards, layout.tensor, count)

        replicas = layout.data // layout.shards
        time = 2 * self._traffic(trained / layout.shards, replicas, layout.tensor * layout.shards, 1)
        time += among_shards(trained, passes if layout.zero >= 2 else 1)
        time += among_shards(frozen + trained, 2 * passes) if layout.zero == 3 else among_shards(trained, 1)
        if layout.stages > 1:
            sent = 2 * tokens * size.hidden * size.itemsize / layout.tensor
            time += 2 * self._traffic(sent, 2, layout.devices // 2, passes)
        copied = {
            "weights": 2 * passes * (frozen + trained * size.trains_base),
            "optimizer": (passes + 1 + 4) * trained / layout.shards,  # the host's update costs about 4 copies
            "activations": 2 * tokens * self._kept(layout, stage),
        }
        return time + sum(copied[what] for what in layout.offload) / card.host_bytes_per_s

    def _traffic(self, amount: float, ranks: int, stride: int, messages: int) -> float:
        """Seconds to gather or scatter `amount` bytes among ranks that lie `stride` apart."""
        card = self.hardware.card
        inside = ranks * stride <= self.hardware.per_node
        speed = card.link_bytes_per_s if inside else card.network_bytes_per_s
        return 0 if ranks == 1 else amount * (ranks - 1) / ranks / speed + messages * LATENCY_SECONDS
