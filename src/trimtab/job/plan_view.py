"""A plan, written for a person."""

from trimtab.config import format_size
from trimtab.results import Alternative, Plan, StageMemory

BAR_WIDTH = 48
MARKS = {"weights": "W", "gradients": "G", "optimizer": "O", "activations": "A", "temporaries": "T"}
ESTIMATED, FREE = "~", "."


def describe(plan: Plan) -> str:
    steps = "" if plan.steps is None else f", {plan.steps:,} step{'s' * (plan.steps != 1)}"
    lines = [
        verdict(plan),
        f"{plan.trainable_parameters:,} trainable parameters{steps}.",
        "",
        *_bars(plan),
        "",
    ]
    lines += [
        f"  {MARKS[kind]} {kind:<12}{format_size(size):>13}" + ("" if size else "  none at the peak")
        for kind, size in plan.breakdown.items()
    ]
    lines += [
        f"  {ESTIMATED} {name:<12}{format_size(size):>13}  estimate" for name, size in plan.allowances.items()
    ]
    host_budget = f" of {format_size(plan.host_budget_bytes)}" if plan.host_budget_bytes else ""
    lines += [
        f"    {'total':<12}{format_size(plan.process_bytes):>13}  ({format_size(plan.peak_bytes)} of tensors)",
        "",
        _why(plan),
        f"Host memory: {format_size(plan.host_bytes)}{host_budget} on a node.",
        f"Settings: {Alternative(plan.settings, False, 0).arguments}",
    ]
    return "\n".join(lines)


def verdict(plan: Plan) -> str:
    needs = f"{format_size(plan.process_bytes)} of {format_size(plan.budget_bytes)} on the fullest device"
    if plan.fits:
        return f"Fits on {plan.hardware}: {needs}."
    if plan.process_bytes <= plan.budget_bytes:
        return f"Does not fit on {plan.hardware}: it needs {format_size(plan.host_bytes)} of host memory."
    return f"Does not fit on {plan.hardware}: it needs {needs}."


def remedies(plan: Plan) -> list[str]:
    lines = []
    for changes_result, title in (
        (False, "These fit, with the same result:"),
        (True, "These fit, but change the result:"),
    ):
        if offers := [offer for offer in plan.alternatives if offer.changes_result == changes_result]:
            lines += [
                title,
                *(f"  {offer.arguments}  # {format_size(offer.process_bytes)}" for offer in offers),
            ]
    if plan.longest_sequence:
        lines.append(
            f"The longest sequence that fits as it stands has about {plan.longest_sequence:,} tokens."
        )
    elif plan.process_bytes > plan.budget_bytes:
        lines.append("As it stands, no sequence is short enough to fit.")
    return lines if plan.alternatives else [*lines, "No change of settings fits. Use more or larger devices."]


def _bars(plan: Plan) -> list[str]:
    """One bar for each stage's devices. A `|` marks the budget."""
    scale = BAR_WIDTH / max(plan.budget_bytes, plan.process_bytes)
    limit = round(plan.budget_bytes * scale)
    lines = []
    for number, stage in enumerate(plan.stages):
        bar, held = "", 0
        for mark, size in (
            *zip(MARKS.values(), stage.breakdown.values(), strict=True),
            (ESTIMATED, sum(stage.allowances.values())),
        ):
            held += size
            bar = bar.ljust(round(held * scale), mark)
        bar = bar.ljust(limit, FREE).ljust(BAR_WIDTH)
        name = f"stage {number:<2} ({stage.layers} layers)" if len(plan.stages) > 1 else "each device"
        lines.append(f"  {name}  {bar[:limit]}|{bar[limit:]} {format_size(stage.process_bytes)}")
    return lines


def _why(plan: Plan) -> str:
    stage: StageMemory = max(plan.stages, key=lambda each: each.process_bytes)
    phase = max(stage.phases, key=lambda name: stage.phases[name])
    kind = max(stage.breakdown, key=lambda name: stage.breakdown[name])
    share = stage.breakdown[kind] / stage.peak_bytes
    others = ", ".join(f"{name} {format_size(size)}" for name, size in stage.phases.items() if name != phase)
    return (
        f"The peak comes while {phase}, and {share:.0%} of it is {kind}."
        + f" Other peaks: {others}." * bool(others)
    )
