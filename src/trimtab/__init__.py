"""Fine-tune language models: know first whether the job fits, and get one result on any layout.

The names in `__all__` are public, here and in `trimtab.compat`. The other submodules are internal,
and may change in any release.
"""

from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any

from trimtab.config import Config, Job, read_job
from trimtab.errors import DoesNotFitError, InputError, TrimtabError
from trimtab.results import Plan, TrainResult
from trimtab.terminal import STARTING, meanwhile, note

if TYPE_CHECKING:
    from trimtab.compat.distributed import init_distributed
    from trimtab.compat.start import add_config_arguments, initialize

__version__ = "0.1.0"
__all__ = [
    "Config",
    "DoesNotFitError",
    "InputError",
    "Plan",
    "TrainResult",
    "TrimtabError",
    "add_config_arguments",
    "init_distributed",
    "initialize",
    "plan",
    "train",
]
_HOMES = {"add_config_arguments": "start", "initialize": "start", "init_distributed": "distributed"}


def __getattr__(name: str) -> Any:
    """What needs torch loads on first use."""
    if name == "compat":
        return import_module("trimtab.compat")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"trimtab.compat.{_HOMES[name]}"), name)


def train(job: Job = None, **overrides: Any) -> TrainResult:
    """Plan and run a job: the path of a job file, trimtab's or another trainer's, a mapping or a Config.

    An override is a section, as in `optim={"lr": 1e-4}`, or a dotted key, as in `**{"optim.lr": 1e-4}`.
    """
    config, imported = read_job(job, overrides)
    note(imported.findings if imported else [])
    with meanwhile(STARTING):  # that takes seconds, so mistakes are told first
        from trimtab.job.train import run_training

    return run_training(config)


def plan(job: Job = None, hardware: str | None = None, **overrides: Any) -> Plan:
    """Whether a job fits `hardware`, such as "8x910B", or else this machine. Reads no weights."""
    config, imported = read_job(job, overrides, optional=["data.path"])
    with meanwhile(STARTING):
        from trimtab.device.cards import parse_hardware
        from trimtab.job.plan import plan_job

    if imported is None:
        return plan_job(config, hardware)
    if hardware:  # it replaces the devices that the job was written for, which may change its batch
        devices = {"parallel.devices": parse_hardware(hardware)[0]}
        config, imported = read_job(job, devices | overrides, optional=["data.path"])
    findings = imported.findings if imported else []
    try:
        answer = plan_job(config, hardware)
    except TrimtabError:
        note(findings)  # they may well explain it
        raise
    return replace(answer, findings=findings + answer.findings)
