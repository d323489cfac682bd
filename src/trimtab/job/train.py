"""`trimtab train`: check, plan, launch and report."""

import shlex
import signal
import time
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

from trimtab.config import Config, format_size, updated
from trimtab.data import Corpus, Examples
from trimtab.data.order import step_count
from trimtab.errors import InputError, RankError, Stopped
from trimtab.job.agree import check_nodes_agree, decided_once
from trimtab.job.chat_tokens import untrained_chat_tokens
from trimtab.job.launching import plan_launch, settled, with_advice
from trimtab.job.prepare import check_writable_name, read_corpus, training_blueprint
from trimtab.job.quiet import quiet_libraries
from trimtab.job.recipe import Recipe, model_recipe, recipe_of
from trimtab.job.reporting import amend, cause_of, read_run, report_end, reporting
from trimtab.job.resuming import earlier_layout, refuse_another_job, rewind
from trimtab.job.run_folder import RunFolder, RunRecord
from trimtab.job.summary import speed_summary
from trimtab.job.worker import Launch, Training
from trimtab.launch.outside import outside_rank
from trimtab.launch.ranks import Rank
from trimtab.models.blueprint import Blueprint
from trimtab.models.families import what_is_off
from trimtab.planner.workload import Workload
from trimtab.report import tensorboard
from trimtab.report.notes import DataSet, Memory, Notes
from trimtab.results import Plan, TrainResult
from trimtab.terminal import note, say
from trimtab.training.checkpoints import Checkpoint, checkpoint_paths

RELEASE_SECONDS = 10  # for a driver to let go of a dead job's devices


@dataclass
class _Job:
    config: Config
    blueprint: Blueprint
    corpus: Corpus

    @cached_property
    def steps(self) -> int:
        return step_count(self.config, len(self.corpus.train))

    @cached_property
    def folder(self) -> RunFolder:
        return RunFolder.of(self.config, self._settings, self.steps)

    def recipe(self, dtype: str) -> Recipe:
        """With `dtype` for an `auto`."""
        given = self.config.model.dtype
        return self._settings | self._model | {"model.dtype": dtype if given == "auto" else given}

    @cached_property
    def _settings(self) -> Recipe:
        return recipe_of(self.config, self.corpus)

    @cached_property
    def _model(self) -> Recipe:
        return model_recipe(self.blueprint)


@dataclass(frozen=True)
class _Start:
    launch: Launch
    plan: Plan
    record: RunRecord
    checkpoint: Checkpoint | None


@quiet_libraries()
def run_training(config: Config) -> TrainResult:
    try:
        with outside_rank(config.parallel.timeout) as outside, ExitStack() as held:
            if outside:
                outside.pulse.doing("reading the data", "slow")
            if config.output.tensorboard:
                tensorboard.check_installed()
            blueprint = training_blueprint(config)
            job = _Job(updated(config, settled(config, blueprint)), blueprint, read_corpus(config, blueprint))
            if start := decided_once(outside, lambda: _decide(job, outside, held)):
                if outside:
                    check_nodes_agree(outside, job.folder, job.recipe(start.launch.config.model.dtype))
                _run(job, start, outside)
        return job.folder.result()
    except Stopped as stop:
        if not stop.told:
            say(str(stop))
        number = stop.signal
    signal.raise_signal(number)  # for whatever handled it before, which for Ctrl-C raises KeyboardInterrupt
    raise SystemExit(128 + number)


def _decide(job: _Job, outside: Rank | None, held: ExitStack) -> _Start | None:
    """None if the run has finished already."""
    config, folder, corpus = job.config, job.folder, job.corpus
    if outside and config.parallel.restarts:
        raise InputError(
            "parallel.restarts is for trimtab's own launcher. Give torchrun --max-restarts instead."
        )
    check_writable_name(folder.path)
    if earlier := folder.earlier_run():
        dtype = earlier.recipe["model.dtype"]
        refuse_another_job(folder, earlier, job.recipe(dtype), job.steps)
        if earlier.finished and earlier.steps == job.steps and folder.weights.is_dir():
            say(
                f"This job has finished already: see {folder.weights}. To run it again, set another output.dir."
            )
            return None
        config = updated(config, {"model.dtype": dtype})

    claim = cache(lambda: held.enter_context(folder.locked()))
    if folder.record_file.exists():
        claim()  # before planning, which would only find that a live run has taken the memory
    note(what_is_off(job.blueprint.skeleton) + corpus.findings)
    workload = Workload.of(config, corpus, job.blueprint)
    launch, plan = plan_launch(
        config, job.blueprint, workload, outside, True, earlier_layout(config, earlier)
    )
    launch = replace(launch, config=updated(launch.config, {"output.dir": folder.path}))
    record = RunRecord(job.recipe(launch.config.model.dtype), job.steps, plan.settings)
    note(untrained := untrained_chat_tokens(job.blueprint, corpus.train))
    claim()
    if (now := folder.earlier_run()) and (not earlier or now.recipe != earlier.recipe):
        raise InputError(f"output.dir: another run has just written to {folder.path}. Choose another.")

    say(
        f"Training {plan.trainable_parameters:,} parameters on {len(corpus.train):,} examples "
        f"({int(corpus.train.lengths.sum()):,} tokens) in {launch.config.model.dtype}, into {folder.path}"
    )
    if earlier and earlier.steps < job.steps:
        note([f"The run grows from {earlier.steps} to {job.steps} steps, at the longer schedule's rates."])
    checkpoint = rewind(folder, launch.config, record)
    held.enter_context(reporting(folder, _notes(job, plan, launch.on_cpu, untrained)))
    if outside:  # only its watch knows which rank failed first, and may end this process where it stands
        outside.pulse.last_words = partial(report_end, folder)
    if config.output.tensorboard:
        say(f"To follow it: tensorboard --logdir {shlex.quote(str(folder.tensorboard))}")
    return _Start(launch, plan, record, checkpoint)


def _notes(job: _Job, plan: Plan, on_cpu: bool, more_findings: list[str]) -> Notes:
    def counted(examples: Examples) -> DataSet:
        lengths = examples.lengths
        return DataSet(len(examples), int(lengths.sum()), int(examples.supervised.sum()), int(lengths.max()))

    corpus = job.corpus
    return Notes(
        hardware=plan.hardware,
        trainable_parameters=plan.trainable_parameters,
        memory=Memory(plan.breakdown, plan.allowances, plan.budget_bytes, on_cpu),
        train=counted(corpus.train),
        evals={name: counted(examples) for name, examples in corpus.evals.items()},
        data_findings=corpus.findings + corpus.more_findings + more_findings,
        plan_findings=what_is_off(job.blueprint.skeleton) + plan.findings,
    )


def _run(job: _Job, start: _Start, outside: Rank | None) -> None:
    launch, plan, checkpoint, folder = start.launch, start.plan, start.checkpoint, job.folder
    restarts, leads = launch.config.parallel.restarts, outside is None or outside.number == 0
    for restart in range(1, restarts + 2):
        try:
            with with_advice(launch, plan):
                training = Training(
                    launch, job.blueprint, job.corpus, folder, start.record, checkpoint, plan.stages
                )
                peak = launch.run(training, outside)
            break
        except Exception as error:
            if launch.config.output.samples and folder.has_finished():  # then only the samples are lost
                if leads:
                    peak = read_run(folder).peak_bytes
                    cause = cause_of(error).partition("\n")[0]
                    note([f"The weights are saved, but there are no sample replies: {cause}"])
                    amend(folder, no_samples=cause)
                break
            if not isinstance(error, RankError):
                raise
            if restart > restarts:
                if not outside and (saved := checkpoint_paths(folder.checkpoints)):
                    error.args = (f"{error}\nThe same command resumes from {saved[-1]}.",)
                raise
            say(f"{error}\nRestart {restart} of {restarts}.")
            time.sleep(0 if launch.on_cpu else RELEASE_SECONDS)
            checkpoint = rewind(folder, launch.config, start.record)
    if leads:
        planned = plan.process_bytes if launch.on_cpu else plan.peak_bytes
        say(speed_summary(job.blueprint, [line for line in folder.records() if "loss" in line]))
        say(f"Memory: {format_size(planned)} planned, {format_size(peak)} measured.")
        say(f"Saved {folder.weights}")
