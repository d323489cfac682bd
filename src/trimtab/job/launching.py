"""From a job to a launch: plan it, refuse it if it cannot fit, and resolve every `auto`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from trimtab.config import Config, updated
from trimtab.data.files import anchored
from trimtab.errors import DoesNotFitError
from trimtab.job.plan_view import describe, remedies, verdict
from trimtab.job.probe import measure_card
from trimtab.job.worker import Launch
from trimtab.launch.ranks import Rank
from trimtab.models.blueprint import Blueprint
from trimtab.parallel.layout import Layout
from trimtab.planner.answer import make_plan
from trimtab.planner.hardware import find_hardware
from trimtab.planner.search import Search
from trimtab.planner.workload import Workload
from trimtab.results import Alternative, Plan
from trimtab.terminal import note, say


def plan_launch(
    config: Config,
    blueprint: Blueprint,
    workload: Workload,
    outside: Rank | None,
    training: bool,
    preferred: dict[str, Any] | None = None,
) -> tuple[Launch, Plan]:
    """`preferred` settings are taken if they are for these devices, and fit."""
    hardware = find_hardware(
        config, measure_card, ranks=(outside.count, outside.local_count) if outside else None
    )
    search = Search(config, blueprint, hardware, workload, training)
    devices = {"parallel.device": hardware.card.traits.kind, "parallel.devices": hardware.count}
    if (
        preferred
        and devices.items() <= preferred.items()
        and search.best(as_before := updated(config, preferred))
    ):
        config = as_before
    plan, layout = make_plan(config, search, [], offer=config.parallel.must_fit)
    note(plan.findings)
    if not plan.fits and config.parallel.must_fit:
        raise DoesNotFitError(
            "\n".join(
                [describe(plan), "", *remedies(plan), "To start it anyway, set parallel.must_fit=false."]
            )
        )
    say(verdict(plan))
    _ = blueprint.stored  # fetched once, and found whole, before any worker starts
    note(blueprint.source.findings())
    resolved = updated(config, plan.settings | settled(config, blueprint))
    return Launch(resolved, layout, hardware.heap_ceiling(plan.peak_bytes, plan.process_bytes)), plan


@contextmanager
def with_advice(launch: Launch, plan: Plan) -> Iterator[None]:
    """Running out of memory in spite of the plan comes with that plan, and the next settings to try."""
    try:
        yield
    except DoesNotFitError as error:
        steps = _leaner(launch.config, launch.layout, plan)
        lines = [str(error), "", "The plan was:", describe(plan)]
        lines += ["", "Check what else is using the device. Then try, in this order:"]
        lines += [f"  {Alternative(step, False, 0).arguments}" for step in steps]
        raise type(error)("\n".join(lines)) from error


def _leaner(config: Config, layout: Layout, plan: Plan) -> list[dict[str, Any]]:
    on_cpu = config.parallel.device == "cpu"
    open_to: list[tuple[bool, dict[str, Any]]] = [
        (layout.micro_tokens > 128, {"train.micro_tokens": layout.micro_tokens // 2}),
        (layout.recompute != "full", {"train.recompute": "full"}),
        (layout.data > 1 and layout.zero < 3, {"parallel.zero": 3}),
        (
            not on_cpu and "activations" not in layout.offload,
            {"parallel.offload": [*layout.offload, "activations"]},
        ),
        (True, {"parallel.memory": f"{max(1, int(plan.process_bytes * 0.85) >> 20)}MiB"}),
    ]
    return [step for possible, step in open_to if possible]


def settled(config: Config, blueprint: Blueprint) -> dict[str, Any]:
    """What files decided, and paths that hold from any working directory."""
    settings: dict[str, Any] = {
        "model.path": blueprint.source.name,
        "model.tokenizer": blueprint.source.tokenizer_name,
        "data.path": [*map(anchored, config.data.path)],
    }
    if isinstance(config.data.eval, tuple):
        settings["data.eval"] = [*map(anchored, config.data.eval)]
    if blueprint.quantization:
        settings["model.quantize"], settings["model.double_quant"] = blueprint.quantization
    if blueprint.start:
        start = blueprint.start
        settings |= {
            "lora.init_from": str(Path(start.folder).expanduser().absolute()),
            "lora.rank": start.rank,
            "lora.alpha": start.alpha,
            "lora.rslora": start.rslora,
        }
    return settings
