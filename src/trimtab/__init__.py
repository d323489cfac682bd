"""Fine-tune language models: know first whether the job fits, and get one result on any layout.

The names in `__all__` are public, here and in `trimtab.compat`. The other submodules are internal,
and may change in any release.
"""

import os
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trimtab.config import Config
from trimtab.config.stored import job_file
from trimtab.errors import DoesNotFitError, InputError, TrimtabError
from trimtab.importers.jobs import Job, read_job
from trimtab.job.paths import check_data_paths, check_model_paths
from trimtab.results import Plan, TrainResult
from trimtab.starting import starting
from trimtab.terminal import note

if TYPE_CHECKING:
    from trimtab.compat.distributed import init_distributed
    from trimtab.compat.start import add_config_arguments, initialize
    from trimtab.job.learner import Learner

__version__ = "0.2.0"
__all__ = [
    "Config",
    "DoesNotFitError",
    "InputError",
    "Learner",
    "Plan",
    "TrainResult",
    "TrimtabError",
    "add_config_arguments",
    "evaluate",
    "generate",
    "init_distributed",
    "initialize",
    "plan",
    "train",
]
_HOMES = {
    "Learner": "job.learner",
    "add_config_arguments": "compat.start",
    "init_distributed": "compat.distributed",
    "initialize": "compat.start",
}


def __getattr__(name: str) -> Any:
    """What needs torch loads on first use."""
    if name == "compat":
        return import_module("trimtab.compat")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"trimtab.{_HOMES[name]}"), name)


def train(
    job: Job = None, *, callback: Callable[[dict[str, Any]], object] | None = None, **overrides: Any
) -> TrainResult:
    """Plan and run a job: the path of a job file, trimtab's or another trainer's, a mapping or a Config.

    An override is a section, as in `optim={"lr": 1e-4}`, or a dotted key, as in `**{"optim.lr": 1e-4}`.
    `callback` gets each new line of metrics.jsonl, in this process.
    """
    if not (callback is None or callable(callback)):
        raise InputError(f"callback is a {type(callback).__name__}. Give a function of one line of metrics.")
    config, imported = read_job(job, overrides)
    note(imported.findings if imported else [])
    check_model_paths(config)
    check_data_paths(config)
    with starting():  # that takes seconds, so mistakes are told first
        from trimtab.job.train import run_training

    return run_training(config, callback)


def evaluate(job: Job = None, adapter: str | os.PathLike[str] | None = None, **overrides: Any) -> Any:
    """What `trimtab eval --json` prints: the loss and the scores on data.eval, or else on data.path.

    `job` may be a run's folder or a checkpoint's, for that job with those weights. `adapter` gives weights alone.
    Under torchrun, all ranks but the first get None.
    """
    file = job_file(job) if isinstance(job, str | os.PathLike) else None
    if file and isinstance(job, str | os.PathLike):
        job, adapter = file, adapter or job
    of_training = {"output.best": None, "output.patience": 0}
    config, imported = read_job(job, overrides | of_training, stored=bool(file))
    note(imported.findings if imported else [])
    if adapter is None:  # a run may bring its own model
        check_model_paths(config)
    check_data_paths(config)
    with starting():
        from trimtab.job.evaluate import evaluate

    return evaluate(config, None if adapter is None else os.fspath(adapter))


def generate(
    run_or_model: str | os.PathLike[str],
    data: Any,
    out: str | os.PathLike[str] | None = None,
    **overrides: Any,
) -> list[dict[str, Any]]:
    """Each row of `data`, which is a path or rows, with `response` added. With `out`, that file is written or resumed.

    Under torchrun, all but the first rank get an empty list.
    """
    with starting():
        from trimtab.job.generate import generated, rows_in

    with generated(os.fspath(run_or_model), data, Path(out).expanduser() if out else None, overrides) as file:
        return rows_in(file) if file else []


def plan(job: Job = None, hardware: str | None = None, *, compare: bool = False, **overrides: Any) -> Plan:
    """Whether a job fits `hardware`, such as "8x910B", or else this machine, and how long it takes.

    With `compare`, `options` has other counts of a card that is named without one or, on a CPU, common cards that
    would do. Reads no weights.
    """
    config, imported = read_job(job, overrides, optional=["data.path"])
    try:
        check_model_paths(config)
    except InputError:
        note(imported.findings if imported else [])
        raise
    with starting():
        from trimtab.device.cards import parse_hardware
        from trimtab.job.plan import plan_job

    if imported is None:
        return plan_job(config, hardware, compare)
    if hardware:  # it replaces the devices that the job was written for, which may change its batch
        devices = {"parallel.devices": parse_hardware(hardware)[0]}
        config, imported = read_job(job, devices | overrides, optional=["data.path"])
    findings = imported.findings if imported else []
    try:
        answer = plan_job(config, hardware, compare)
    except TrimtabError:
        note(findings)  # they may well explain it
        raise
    return replace(answer, findings=findings + answer.findings)
