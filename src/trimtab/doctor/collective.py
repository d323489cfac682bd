"""A real collective, since an empty process table does not prove that one can start, and who breaks it."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

from trimtab.device import Device
from trimtab.doctor.check import Check
from trimtab.doctor.trial import Trial, run_trial
from trimtab.errors import TrimtabError
from trimtab.launch.ranks import Rank, process_group
from trimtab.ops.group import Group

_ELEMENTS = 2**20  # enough to leave the path that libraries keep for small messages
_MOST_HANGS = 5  # among the pairs, since each takes the whole time limit
_LOOK = {
    "cpu": "Check that the loopback interface is up and that the host has memory to spare.",
    "cuda": "NCCL_DEBUG=INFO shows where it stops. If NCCL_P2P_DISABLE=1 cures it, turn off the IOMMU or ACS.",
    "npu": "End any earlier job, wait 10 seconds and retry; then reboot. CANN logs under ~/ascend/log.",
}
_LEAVE_OUT = {
    "cuda": "Until then, leave {} out of CUDA_VISIBLE_DEVICES.",
    "npu": "Until then, leave {} out of ASCEND_RT_VISIBLE_DEVICES.",
}

Attempt = Callable[[Sequence[int]], Trial]


def check_collective(kind: str, indices: list[int], limit: float) -> Check:
    if len(indices) < 2:
        return Check("collective", True, "Not tried: it takes two working devices.")
    attempt = partial(run_trial, kind, work=partial(_sum, limit), limit=limit, together=True)
    whole = attempt(indices)
    if whole.passed:
        return Check("collective", True, f"A sum over {len(indices)} ranks was right on each.")
    culprits, proof = _narrow(whole, attempt)
    # A culprit's own trial has no other culprit's errors in it.
    cause, remedy = _cause(kind, next(iter(culprits.values()), whole), limit)
    remedies = [remedy or _LOOK[kind]]
    if culprits:
        names = ", ".join(f"{kind}:{index}" for index in culprits)
        proof = f"The fault is with {names}: {proof}"
        remedies += [_LEAVE_OUT[kind].format(names)] if kind in _LEAVE_OUT else []
    detail = f"A sum over {len(indices)} ranks failed. {proof}\n{cause}"
    return Check("collective", False, detail, " ".join(remedies))


def _sum(limit: float, device: Device, rank: Rank) -> None:
    with process_group(rank, device.backend, 2 * limit):  # the trial's limit comes first
        parts = torch.full((_ELEMENTS,), rank.number + 1.0).to(device.torch_device)
        total = Group(rank.number, rank.count).sum_(parts).cpu()
    expected = rank.count * (rank.count + 1) // 2
    if len(wrong := total[total != expected]):
        raise TrimtabError(
            f"The sum was {wrong[0]:g}, not {expected}.\n"
            "Do not train on these devices. Reinstall the driver and the collective library, and if that "
            "does not help, have the hardware checked."
        )


def _narrow(whole: Trial, attempt: Attempt) -> tuple[dict[int, Trial], str]:
    """The devices at fault, each with a trial that it failed, and what shows it."""
    indices, suspects = list(whole.outcomes), _suspects(whole)
    others = [index for index in indices if index not in suspects]
    if suspects and len(others) > 1 and attempt(others).passed:
        return dict.fromkeys(suspects, whole), f"the other {len(others)} pass together."
    if len(indices) == 2:
        return {}, "It takes a third device to prove which is at fault."
    return _by_pairs(indices, attempt)


def _suspects(trial: Trial) -> list[int]:
    """Those that failed on their own account, earliest first, or else those that never opened their device."""
    outcomes = trial.outcomes
    failed = [index for index, outcome in outcomes.items() if outcome.error and not outcome.knock_on]
    stuck = [index for index, outcome in outcomes.items() if trial.timed_out and not outcome.opened]
    return sorted(failed, key=lambda index: outcomes[index].at) or stuck


def _by_pairs(indices: list[int], attempt: Attempt) -> tuple[dict[int, Trial], str]:
    """Neighbours first, since they are the likeliest to share a link. Then each of the rest with a good one."""
    trials: dict[tuple[int, ...], Trial] = {}

    def tried(*pair: int) -> Trial | None:
        pair = tuple(sorted(pair))
        if pair not in trials and sum(trial.timed_out for trial in trials.values()) < _MOST_HANGS:
            trials[pair] = attempt(pair)
        return trials.get(pair)

    def good() -> set[int]:
        return {index for pair, trial in trials.items() if trial.passed for index in pair}

    for pair in zip(indices[::2], indices[1::2], strict=False):
        tried(*pair)
    for other in indices[:2]:
        if not good():
            tried(other, indices[-1])
    if not good():
        return {}, f"So did each of the {len(trials)} pairs tried, so no single device is at fault."
    culprits, untried = {}, 0
    for index in indices:
        if index not in good():
            trial = tried(index, min(good(), key=lambda other: (abs(other - index), other)))
            untried += trial is None
            if trial and not trial.passed:
                culprits[index] = trial
    if untried:
        return (
            culprits,
            f"{len(good())} pass in pairs, and {untried} were left untried after {_MOST_HANGS} hangs.",
        )
    if culprits:
        return culprits, f"the other {len(good())} pass in pairs."
    return {}, "Every device passes in a pair, so the fault needs a larger group, or comes and goes."


def _cause(kind: str, trial: Trial, limit: float) -> tuple[str, str]:
    """With its remedy, if one is known."""
    blamed = _suspects(trial) or [index for index, outcome in trial.outcomes.items() if outcome.error]
    if not blamed:
        return f"It did not end in {limit:g} s. If the machine is merely slow, raise --timeout.", ""
    name, outcome = f"{kind}:{blamed[0]}", trial.outcomes[blamed[0]]
    if outcome.error:
        return f"{name} said: {outcome.error}", outcome.remedy
    return f"{name} did not open in {limit:g} s.", ""
