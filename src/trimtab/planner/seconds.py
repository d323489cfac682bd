"""The model of cost: the seconds that a layout takes for a batch. It ranks layouts, and gives a plan its time.

Each term counts operations, bytes or calls, and divides them by one of the `Rates`.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

from trimtab.device.speeds import EDGE_KEYS
from trimtab.kv_cache import CacheSize
from trimtab.parallel.layout import Layout
from trimtab.planner.cost import Costs
from trimtab.planner.rates import Rates
from trimtab.planner.sizes import LayerSize
from trimtab.planner.typical import Load, Typical

ATTENTION_BACKWARD = 2.5  # times its forward pass, whose scores it makes again
FEED_FORWARD_SHARE = 0.8  # of a layer's products
LAST_PRODUCT_SHARE = 0.27  # of them: the one that recompute leaves out
STATE_OPERATIONS = 6 * 128  # for each output of a recurrent layer, with a usual size of state
HIDDEN_TRAFFIC_COST = 0.2  # of its own time, that a transfer takes from the compute that it runs beside
HOST_UPDATE_BYTES_PER_S = 3e10  # of a rank's share of the host's memory, for an offloaded optimizer


@dataclass(frozen=True)
class Seconds:
    costs: Costs
    rates: Rates
    _loads: dict[tuple[int, int, int], Load] = field(default_factory=dict, compare=False)

    @cached_property
    def teacher(self) -> "Seconds | None":
        return Seconds(self.costs.teacher, self.rates) if self.costs.teacher else None

    def training(self, layout: Layout) -> float:
        """One batch forward and backward, and the update."""
        load = self._load(layout, self.costs.workload.typical[0])
        stages = range(layout.stages)
        passes = [self._passes(layout, stage, load, backward=True) for stage in stages]
        update = max(self._update(layout, stage, load.passes) for stage in stages)
        return self._together(layout, passes, load) + update * self.costs.hardware.crowding

    def forward(self, layout: Layout, batches: Typical) -> float:
        """One batch, with no gradient."""
        return self._forward(layout, self._load(layout, batches))

    def sampling(self, layout: Layout, batches: Typical, group: int, reply: float, cache: CacheSize) -> float:
        """A reply for each example of one batch. A prompt is read once for its `group`."""
        prompts = batches.prompts()
        count, prompt = len(prompts) / len(batches.trees), sum(prompts) / max(1, len(prompts))
        own = math.ceil(count / group / layout.batch_shares) * group
        at_once = max(1, min(own, cache.sequences, cache.tokens // (prompt / group + reply)))
        read, seen = own / group * prompt, prompt + reply / 2
        window = self.costs.size.window or math.inf
        passes = max(1, read / layout.micro_tokens)
        pairs = read * prompt / 2, read * min(prompt / 2, window)
        reading = Load(passes, read, own, *pairs, read / passes)
        writing = Load(1, at_once, at_once, at_once * seen, at_once * min(seen, window), at_once)
        layers = self.costs.size.total(range(len(self.costs.size.layers)))
        # With one query a sequence, attention is bound by reading the cache.
        cached = writing.pairs * layers.key_width * self.costs.size.itemsize / layout.tensor
        step = self._forward(layout, writing) + cached / self.rates.speeds.memory
        return self._forward(layout, reading) + math.ceil(own / at_once) * reply * step

    def _load(self, layout: Layout, batches: Typical) -> Load:
        key = id(batches), layout.batch_shares, layout.micro_tokens
        if key not in self._loads:
            packing = self.costs.workload.train.packing
            self._loads[key] = batches.load(*key[1:], packing, self.costs.size.window)
        return self._loads[key]

    def _forward(self, layout: Layout, load: Load) -> float:
        passes = [self._passes(layout, stage, load, backward=False) for stage in range(layout.stages)]
        return self._together(layout, passes, load)

    def _together(self, layout: Layout, stages: list[float], load: Load) -> float:
        """The slowest stage is always busy, but for the time that the others take to fill and drain the pipeline."""
        path = max(stages) + (sum(stages) - max(stages)) * load.largest / max(load.tokens, 1)
        mean = sum(stages) / layout.stages * load.evenness
        return max(mean + self.rates.overheads.idling * (path - mean), mean * self.costs.hardware.crowding)

    def _passes(self, layout: Layout, stage: int, load: Load, backward: bool) -> float:
        """The time that a stage is busy with a batch's micro-batches."""
        size, speeds, overheads = self.costs.size, self.rates.speeds, self.rates.overheads
        cut = layout.cut(stage)
        count, own = len(cut.layers), size.total(cut.layers)
        # As shares of the stage's layers: those that backward reaches, and those made again, whole or in part.
        reached = backward * min(1, max(0, cut.layers[-1] + 1 - size.first_trained_layer) / count)
        whole = min(reached, cut.recomputed / count)
        again = whole + reached * cut.selective * FEED_FORWARD_SHARE

        tokens = load.tokens / layout.context
        products, rest = self._linears(layout, own, tokens, load.passes)
        trained = own.trained / own.parameters * backward
        repeated = again - LAST_PRODUCT_SHARE * reached * (cut.selective or whole / max(reached, 1e-9))
        if layout.experts > 1:  # experts are always made again
            repeated += (reached - whole) * own.routed_active / own.active
        linears = products * (1 + reached + trained + repeated) + rest * (1 + 2 * reached + again)
        if (
            cut.last and size.packs and layout.context == 1
        ):  # its last layer does little for unsupervised rows
            linears *= 1 - FEED_FORWARD_SHARE * max(0, 1 - load.supervised / max(load.tokens, 1)) / count
        pairs = (
            own.attention_width - own.windowed_width
        ) * load.pairs + own.windowed_width * load.windowed_pairs
        pairs += own.attention_width * load.tokens * EDGE_KEYS
        mixing = 4 * pairs + overheads.recurrence * STATE_OPERATIONS * own.recurrent_width * load.tokens
        mixing *= (1 + ATTENTION_BACKWARD * reached + whole) / layout.token_shares / speeds.attention
        busy = linears + mixing + (self._head(layout, load, backward) if cut.last else 0)

        calls = overheads.calls + overheads.adapter_calls * bool(own.adapted_width)
        sharded = layout.shards > 1 or layout.offloads_state
        calls = calls * (1 + 2 * reached + again) + overheads.sharding_calls * sharded * (1 + 2 * reached)
        calling = calls * count * load.passes * speeds.call_seconds
        waiting = self._exchanges(layout, stage, load, reached, whole, again)
        fetching = self._fetching(layout, stage, load.passes, backward)
        if self.costs.hardware.is_cpu:
            return busy + calling + waiting + fetching
        # An accelerator works while its host queues the next calls, and while the next layer's weights arrive.
        busy = max(busy + waiting, calling)
        return max(busy, fetching) + HIDDEN_TRAFFIC_COST * min(busy, fetching)

    def _linears(self, layout: Layout, own: LayerSize, tokens: float, passes: float) -> tuple[float, float]:
        """Forward: the products with the layers' own weights, and everything else that goes by the token."""
        size, speeds, overheads = self.costs.size, self.rates.speeds, self.rates.overheads
        held = own.routed / layout.experts  # a pass reads only those that its tokens choose
        read = 1 - (own.routed - min(held, own.routed_active * tokens / passes)) / own.parameters
        weights = passes * read * (own.parameters * size.itemsize * overheads.weights)
        products = self._products(2 * own.active * tokens, weights)
        products += passes * read * own.quantized * overheads.dequantizing / speeds.memory

        adapted = own.adapted_width * (overheads.adapters + overheads.dropout * size.drops_out)
        routed = own.choices * size.hidden * overheads.routing * layout.experts  # it sorts its group's tokens
        moved = (own.width * overheads.activations + adapted + routed) * (
            4 if size.itemsize == 4 else overheads.half_bytes
        )
        rest = tokens * (moved / speeds.memory + 2 * own.adapters * overheads.thin / speeds.products)
        return products / layout.tensor, rest / layout.tensor

    def _products(self, operations: float, weight_bytes: float) -> float:
        """An accelerator reads weights while it multiplies. A CPU's library copies them into blocks first."""
        multiplying, reading = (
            operations / self.rates.speeds.products,
            weight_bytes / self.rates.speeds.memory,
        )
        return multiplying + reading if self.costs.hardware.is_cpu else math.hypot(multiplying, reading)

    def _head(self, layout: Layout, load: Load, backward: bool) -> float:
        size, speeds = self.costs.size, self.rates.speeds
        rows = (load.supervised if size.packs else load.tokens) / layout.context
        vocabulary = size.head / size.hidden
        chunks = max(
            load.passes, rows * vocabulary / layout.tensor / self.costs.hardware.card.traits.logit_elements
        )
        products = 1 + backward * (1 + (not size.frozen_end_bytes))
        weights = chunks * size.head * size.itemsize * self.rates.overheads.weights
        softmax = rows * vocabulary * self.rates.overheads.logits / speeds.memory
        return (products * self._products(2 * size.head * rows, weights) + softmax) / layout.tensor

    def _exchanges(
        self, layout: Layout, stage: int, load: Load, reached: float, whole: float, again: float
    ) -> float:
        """The traffic of activations, which a rank waits for."""
        size, cut, passes = self.costs.size, layout.cut(stage), load.passes
        count, own = len(cut.layers), size.total(cut.layers)
        tokens = load.tokens / layout.context
        rows = tokens * size.hidden * size.itemsize
        # Each of a layer's two blocks gathers its input and scatters its output. Adapters' thin rows go apart.
        times = 4 * count * (1 + reached * (1.5 if own.trained else 1) + again)
        time = times * self._traffic(rows, layout.tensor, 1, passes * (1 + bool(own.adapted_width) / 2))
        time += (1 + reached + whole) * self._swapping_heads(layout, own, load.tokens, 4 * count * passes)
        if layout.experts > 1:
            mixtures = sum(size.layers[index].routed > 0 for index in cut.layers)
            gathered = rows * layout.experts / layout.tensor
            time += (
                2
                * mixtures
                * (1 + 2 * reached + whole)
                * self._traffic(gathered, layout.experts, layout.tensor, 2 * passes)
            )
        if layout.stages > 1:
            apart = layout.devices // layout.stages >= self.costs.hardware.per_node
            sent = rows / layout.tensor / (self.rates.network if apart else self.rates.link)
            time += (1 + bool(reached)) * (sent + passes * self.rates.collective_seconds)
        if reached and "activations" in layout.offload:  # there and back
            time += 2 * load.tokens * self.costs.kept(layout, stage) / self.rates.host
        return time

    def _swapping_heads(self, layout: Layout, own: LayerSize, tokens: float, messages: float) -> float:
        """Around each mixer, a context group trades its shares of the tokens for shares of the heads, and back."""
        if (ranks := layout.context) == 1:
            return 0
        size, rates = self.costs.size, self.rates
        width = size.own_keys(own, layout) + (2 * own.attention_width + 7 * own.recurrent_width) / ranks
        amount = tokens * width * size.itemsize / layout.tensor
        near, link = self._neighbours(ranks, layout.tensor)
        moving = amount / ranks * ((near - 1) / link + (ranks - near) / rates.network)
        return moving + messages * rates.collective_seconds * math.log2(ranks)

    def _fetching(self, layout: Layout, stage: int, passes: float, backward: bool) -> float:
        """The traffic of weights and gradients that comes with every pass."""
        size, count, time = self.costs.size, layout.stage_layers[stage], 0.0
        for frozen, trained, _, shards, stride in self.costs.weights(layout, stage, guess=True):
            fetched = frozen + trained * (size.itemsize if size.trains_base else 4)
            if layout.zero == 3:
                time += (1 + backward) * self._traffic(fetched, shards, stride, count * (bool(frozen) + 1))
            if layout.zero >= 2 or layout.offloads_state:
                time += backward * self._traffic(4 * trained, shards, stride, count)
            if "weights" in layout.offload:
                time += (1 + backward) * fetched / (shards if layout.zero == 3 else 1) / self.rates.host
            if self.costs.state_on_host(layout):
                time += backward * 4 * trained / shards / self.rates.host
        return passes * time

    def _update(self, layout: Layout, stage: int, passes: float) -> float:
        """Summing the gradients, the optimizer's step, and gathering what it changed."""
        size, count, time = self.costs.size, layout.stage_layers[stage], 0.0
        on_host = self.costs.state_on_host(layout)
        memory = HOST_UPDATE_BYTES_PER_S if on_host else self.rates.speeds.memory
        for _, trained, ranks, shards, stride in self.costs.weights(layout, stage, guess=True):
            summed = self._traffic(4 * trained / shards, ranks // shards, stride * shards, 1)
            time += self.rates.overheads.summing * summed
            if layout.zero == 1 and not layout.offloads_state:
                time += self._traffic(4 * trained, shards, stride, count)
            if layout.zero < 3:
                time += self._traffic(
                    trained * (size.itemsize if size.trains_base else 4), shards, stride, count
                )
            time += trained / shards * (self.rates.overheads.update / memory + 4 * on_host / self.rates.host)
            # Each pass after the first adds its gradient to the sum.
            time += (passes - 1) * 12 * trained / (shards if layout.zero >= 2 else 1) / memory
        return time

    def _traffic(self, amount: float, ranks: int, stride: int, messages: float) -> float:
        """To gather or scatter `amount` bytes among ranks that lie `stride` apart: within nodes, then between them."""
        if ranks == 1:
            return 0
        rates, (near, link) = self.rates, self._neighbours(ranks, stride)
        within, between = amount * (1 - 1 / near) / link, amount / near * (1 - near / ranks) / rates.network
        return within + between + messages * rates.collective_seconds * math.log2(ranks)

    def _neighbours(self, ranks: int, stride: int) -> tuple[int, float]:
        """How many of a group's ranks share a node, and the bytes a second that one can send to the others."""
        hardware = self.costs.hardware
        near = min(ranks, max(1, hardware.per_node // stride))
        share = max(1, near - 1) / (hardware.card.per_node - 1) if hardware.card.pairwise else 1
        return near, self.rates.link * share
