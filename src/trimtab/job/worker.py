"""What each rank does with a job that is planned."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import torch

from trimtab.config import Config
from trimtab.data import Corpus, Examples
from trimtab.device import Device, heap, open_device
from trimtab.errors import DoesNotFitError, RankError, TrimtabError
from trimtab.job.prepare import saved_blueprint, training_blueprint
from trimtab.job.progress import Follower, leading
from trimtab.job.quiet import quiet_libraries
from trimtab.job.reporting import amend, write_card
from trimtab.job.run_folder import RunFolder, RunRecord
from trimtab.job.samples import Sampling
from trimtab.launch.failures import LostTouchError
from trimtab.launch.ranks import LONGEST_WAIT, Rank, process_group
from trimtab.launch.stopping import deferring_stops
from trimtab.launch.workers import run_workers
from trimtab.models.blueprint import Blueprint
from trimtab.models.weights import StartingWeights
from trimtab.ops.verify import trusted_kernels
from trimtab.parallel.layout import Layout
from trimtab.parallel.mesh import Mesh
from trimtab.results import StageMemory
from trimtab.terminal import meanwhile, note
from trimtab.training.build import build
from trimtab.training.checkpoints import Checkpoint, Position
from trimtab.training.engine import Engine
from trimtab.training.loop import Loop
from trimtab.training.passes import Passes
from trimtab.training.precision import DTYPES
from trimtab.training.saving import save_result

Result = TypeVar("Result")


@dataclass(frozen=True)
class Launch:
    """`config` has every `auto` resolved."""

    config: Config
    layout: Layout
    heap_ceiling: int | None  # see `heap.controlled`

    @property
    def on_cpu(self) -> bool:
        return self.config.parallel.device == "cpu"

    def run(self, work: Callable[[Rank], Result], outside: Rank | None) -> Result:
        parallel = self.config.parallel
        if outside or (self.layout.devices == 1 and not parallel.restarts):
            return work(outside or Rank())
        return run_workers(work, self.layout.devices, parallel.timeout)

    @contextmanager
    def engine(self, rank: Rank, blueprint: Blueprint, training: bool) -> Iterator[Engine]:
        config, layout = self.config, self.layout
        rank.pulse.doing("opening its device", "brisk")
        device = open_device(config.parallel.device, rank.local_number)
        with ExitStack() as stack:
            stack.enter_context(_explained(rank, device))
            stack.enter_context(torch.random.fork_rng(devices=[]))  # a caller's generator is not ours to seed
            if self.on_cpu:
                stack.enter_context(heap.controlled(self.heap_ceiling))
            rank.pulse.doing("trying a first collective", "brisk")
            if Mesh.needs_groups(layout):
                stack.enter_context(process_group(rank, device.backend))
            mesh = Mesh(layout, device.torch_device.type, LONGEST_WAIT.total_seconds(), blueprint.trains_tied)
            mesh.probe(device.torch_device)
            rank.pulse.doing("checking the device's kernels", "slow")
            dtype = DTYPES[config.model.dtype]
            kernels, replaced = trusted_kernels(device, dtype)
            note(replaced if rank.local_number == 0 else [])
            rank.pulse.doing("loading the weights", "slow")
            weights = StartingWeights(blueprint, config.train.seed)
            optim = config.optim if training else None
            engine = build(blueprint, mesh, layout.cut(mesh.stage), device, kernels, dtype, weights, optim)
            del weights
            yield engine


@dataclass(frozen=True)
class _Work:
    launch: Launch
    blueprint: Blueprint | None  # the launcher's, which a worker in a fresh interpreter makes again

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"blueprint": None}


@dataclass(frozen=True)
class Training(_Work):
    corpus: Corpus
    folder: RunFolder
    record: RunRecord
    checkpoint: Checkpoint | None
    planned: list[StageMemory]

    @quiet_libraries()
    def __call__(self, rank: Rank) -> int:
        """Returns the most memory that any rank held."""
        config, folder, checkpoint = self.launch.config, self.folder, self.checkpoint
        with ExitStack() as stack:
            with _explained(rank):
                stack.enter_context(rank.pulse.logging_to(folder.log(rank.number), diverted=rank.count > 1))
            blueprint = self.blueprint or training_blueprint(config)
            engine = stack.enter_context(self.launch.engine(rank, blueprint, training=True))
            if checkpoint:
                rank.pulse.doing(f"loading the checkpoint {checkpoint.name}", "slow")
                checkpoint.restore(engine, folder.checkpoints)
            position = Position.of(config, checkpoint)
            done, leads = position.step, rank.number == 0
            evaluated = {line.get("eval_set", "") for line in folder.records() if line["step"] == done}

            started = time.monotonic()
            request = stack.enter_context(deferring_stops(announce=leads))
            follower = Follower(rank.pulse, request, self.record.steps)
            loop = Loop(config, engine, self.corpus, follower, folder.checkpoints, position)
            with leading(follower, folder, done, config.output.tensorboard) if leads else nullcontext():
                loop.run(engine.mesh.host.objects(evaluated)[0])
                follower.flush()
            self._save(rank, engine, blueprint)
            peak = loop.peak_bytes()
            if leads:
                amend(folder, peak_bytes=peak)
            if config.output.samples:
                rank.pulse.doing("writing sample replies", "slow")
                sampling = Sampling(config, blueprint, self.corpus, self.planned)
                with meanwhile("Writing sample replies for the report") if leads else nullcontext():
                    taken = sampling.take(engine, time.monotonic() - started, follower.stop_signal)
                if leads:
                    amend(folder, **{"no_samples" if isinstance(taken, str) else "samples": taken})
            # A rank that leaves on a stop signal gets the others killed, so none may before rank 0 has written.
            engine.mesh.host.objects(None)
            return peak

    def _save(self, rank: Rank, engine: Engine, blueprint: Blueprint) -> None:
        folder, source = self.folder, blueprint.source
        rank.pulse.doing(f"saving {folder.weights.name}", "slow")
        card = partial(write_card, folder, sees_images=bool(source.vision), converted=source.is_converted)
        save_result(engine, blueprint, folder.weights, DTYPES[self.launch.config.model.dtype], card)
        if rank.number == 0:
            folder.write_record(replace(self.record, finished=True))


@dataclass(frozen=True)
class Evaluation(_Work):
    sets: dict[str, Examples]

    @quiet_libraries()
    def __call__(self, rank: Rank) -> dict[str, float]:
        config = self.launch.config
        blueprint = self.blueprint or saved_blueprint(config)
        losses = {}
        with self.launch.engine(rank, blueprint, training=False) as engine:
            for name, examples in self.sets.items():
                rank.pulse.doing(f"evaluating {name}")
                losses[name] = Passes(engine, examples).mean_loss(config.train.batch_size)
        return losses


@contextmanager
def _explained(rank: Rank, device: Device | None = None) -> Iterator[None]:
    """Turn the failures that have a known cause into messages."""
    try:
        yield
    except TrimtabError:
        raise
    except Exception as error:
        report, cause = rank.pulse.report, str(error).strip().partition("\n")[0]
        who = f"Rank {rank.number} ({device.torch_device if device else 'cpu'} on {os.uname().nodename})"
        if device and device.is_out_of_memory(error):
            raise DoesNotFitError(f"{who} ran out of memory while {report.activity}: {cause}") from error
        failed = f"{who} failed while {report.activity}: {cause}"
        if device and (advice := device.explain(error)):
            raise RankError(f"{failed}\n{advice}{report.see_log}") from error
        if isinstance(error, torch.distributed.DistError) or "gloo" in cause.lower():
            raise LostTouchError(
                f"{failed}\nIt lost touch with another rank. Check the network between the nodes, and run "
                f"`trimtab doctor` on each.{report.see_log}"
            ) from error
        if isinstance(error, OSError) and error.strerror:
            raise TrimtabError(
                f"{failed}. Check the disk's space and permissions. Any checkpoints are whole, and the same "
                "command resumes from the newest."
            ) from error
        raise
