"""What would make a job fit that does not. Each offer is traced; none is ever applied."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from trimtab.config import Config, flatten, updated
from trimtab.models.blueprint import Blueprint
from trimtab.parallel.layout import Layout
from trimtab.planner.search import Outcome, Search
from trimtab.results import Alternative

HOW_KEYS = (
    ("train.micro_tokens",),
    ("train.recompute",),
    ("parallel.zero",),
    ("parallel.tensor", "parallel.pipeline", "parallel.zero"),
    ("parallel.offload",),
)
MOST_OFFERS = 3  # of those that keep the result
SHORTEST = 16
LENGTH_TRIES = 6


class _Offer(NamedTuple):
    seconds: float  # by the cost model
    alternative: Alternative


def layout_settings(layout: Layout) -> dict[str, Any]:
    return {
        "train.micro_tokens": layout.micro_tokens,
        "train.recompute": layout.recompute,
        "parallel.devices": layout.devices,
        "parallel.tensor": layout.tensor,
        "parallel.pipeline": layout.stages,
        "parallel.zero": layout.zero,
        "parallel.offload": list(layout.offload),
    }


def alternatives(config: Config, search: Search, shown: Outcome) -> tuple[list[Alternative], int | None]:
    """Changes that keep the result, cheapest first, then those that alter it; and the longest length that fits."""
    if sum(search.hardware.allowances(shown.layout, 0).values()) >= search.hardware.budget:
        return [], None
    found = _same_result(config, search)
    freed = () if found else _fixed_keys(config, HOW_KEYS)  # both kinds of change at once are a last resort
    for change in _result_changes(config, search):
        changed = updated(config, change)
        blueprint = Blueprint(changed.model, changed.lora if changed.train.method == "lora" else None)
        other = search.varied(changed, blueprint, search.workload)
        offer = _offer(changed, other, ()) or (_offer(changed, other, freed) if freed else None)
        if offer:
            how = offer.alternative
            found.append(Alternative(change | how.settings, True, how.process_bytes))
            if "train.method" in change:  # 4 bits on top of that would be a greater change
                break
    longest = _longest(config, search, shown)
    if longest:
        found.append(Alternative({"data.max_length": longest[0]}, True, longest[1]))
    return found, longest[0] if longest else None


def _same_result(config: Config, search: Search) -> list[Alternative]:
    everything = _offer(config, search, _fixed_keys(config, HOW_KEYS))
    if everything is None:
        return []
    singles = dict.fromkeys(keys for group in HOW_KEYS if (keys := _fixed_keys(config, (group,))))
    offers = [offer for keys in singles if (offer := _offer(config, search, keys))] + [everything]
    offers.sort(key=lambda offer: (offer.seconds, len(offer.alternative.settings)))
    distinct = {offer.alternative.arguments: offer.alternative for offer in offers}
    return list(distinct.values())[:MOST_OFFERS]


def _fixed_keys(config: Config, groups: tuple[tuple[str, ...], ...]) -> tuple[str, ...]:
    settings = flatten(config)
    return tuple(dict.fromkeys(key for group in groups for key in group if settings[key] != "auto"))


def _offer(config: Config, search: Search, freed: tuple[str, ...]) -> _Offer | None:
    """The best layout with some of the user's keys left to the planner."""
    loose = updated(config, dict.fromkeys(freed, "auto"))
    layout = search.best(loose)
    if layout is None:
        return None
    given, chosen = flatten(config), layout_settings(layout)
    settings = {key: chosen[key] for key in freed if chosen[key] != given[key]}
    held = search.outcome(loose, layout).fullest.process_bytes
    return _Offer(search.costs.seconds(layout), Alternative(settings, False, held))


def _result_changes(config: Config, search: Search) -> Iterator[dict[str, Any]]:
    lora = {"train.method": "lora"} if config.train.method == "full" else {}
    if search.dtype == "fp32":
        yield {"model.dtype": "bf16" if search.hardware.card.traits.bf16 else "fp16"}
    if lora:
        yield lora
    if not search.blueprint.quantization:
        yield lora | {"model.quantize": "nf4"}


def _longest(config: Config, search: Search, shown: Outcome) -> tuple[int, int] | None:
    """Memory is close to linear in the length, so interpolation closes in within a few traces."""

    def at(length: int) -> Outcome:
        shorter = search.varied(config, search.blueprint, search.workload.cut(length))
        return shorter.outcome(config, shown.layout)

    state = sum(shown.fullest.breakdown[kind] for kind in ("weights", "optimizer"))
    if (
        state > search.hardware.budget
        or search.workload.longest <= SHORTEST
        or not (short := at(SHORTEST)).fits
    ):
        return None
    low, low_bytes = SHORTEST, short.fullest.process_bytes
    high, high_bytes = search.workload.longest, shown.fullest.process_bytes
    for attempt in range(LENGTH_TRIES):
        if high - low <= max(1, low // 100):
            break
        # One try halves the interval, in case interpolation is creeping in from one side.
        linear = high_bytes > max(low_bytes, search.hardware.budget) and attempt != LENGTH_TRIES // 2
        share = (search.hardware.budget - low_bytes) / (high_bytes - low_bytes) if linear else 0.5
        length = min(max(low + int((high - low) * share), low + max(1, low // 100)), high - 1)
        outcome = at(length)
        if outcome.fits:
            low, low_bytes = length, outcome.fullest.process_bytes
        else:
            high, high_bytes = length, outcome.fullest.process_bytes
    return low, low_bytes
