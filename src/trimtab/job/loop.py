"""The training loop of one rank."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal, NoReturn, Protocol

import torch

from trimtab.batching import Work
from trimtab.batching.order import batches, step_count
from trimtab.config.schedules import learning_rate, waits_on_overflow
from trimtab.data import Corpus, Examples
from trimtab.engine import guards
from trimtab.engine.checkpoints import save_checkpoint
from trimtab.engine.engine import Pass
from trimtab.engine.progress import Step
from trimtab.engine.updater import read_back
from trimtab.errors import Stopped, TrimtabError
from trimtab.job.best_step import BestStep
from trimtab.job.scoring import Scoring
from trimtab.models.layers.routing import imbalance
from trimtab.models.weights import derived_seed
from trimtab.objectives.base import Objective
from trimtab.report.replies import replies_file
from trimtab.scores.functions import UserCodeError

Record = dict[str, Any]
MOST_IDLE_STEPS = 20  # with which a run may begin
MOST_TIME_SAVING = 0.05  # of a run, when checkpoints go by the clock


class Surroundings(Protocol):
    def doing(self, activity: str, pace: Literal["usual", "slow"] = "usual") -> None: ...

    def show(self, status: str) -> None:
        """Tell the user how far a long evaluation is."""

    def record(self, record: Record) -> None: ...

    def hold(self, record: Record) -> None:
        """Show an evaluation's line now, and keep it to record with the next evaluation's."""

    def note(self, findings: list[str]) -> None: ...

    def flush(self) -> None:
        """Put the records on the disk, before a checkpoint that counts on them."""

    def stop_signal(self) -> int: ...

    def failure(self) -> str:
        """Why the run must not go on, though nothing is wrong with its weights; or else empty."""


class Loop:
    def __init__(
        self,
        objective: Objective,
        corpus: Corpus,
        surroundings: Surroundings,
        checkpoints: Path,
        evaluations: list[Record],
        scoring: Scoring | None,
    ) -> None:
        """`evaluations` are the lines of those up to the step that the run resumes after."""
        config, engine = objective.config, objective.engine
        self.objective, self.config, self.engine, self.corpus = objective, config, engine, corpus
        self.surroundings, self.checkpoints, self.scoring = surroundings, checkpoints, scoring
        self.progress, self.scale = engine.progress, engine.progress.scale
        self.total = step_count(config, len(corpus.train))
        self.best = BestStep(config, engine, checkpoints, evaluations)
        self._saved_step = self.progress.step
        self._save_at = self._next_save(0)

    def run(self) -> None:
        output, progress = self.config.output, self.progress
        self._evaluate()
        clock = time.perf_counter()
        order = batches(self.config, self.corpus, progress.step)
        for rows in self.objective.in_turn(map(self.corpus.train.select, order)):
            if self.best.out_of_patience:
                self._end_early()
                break
            self._stop_if_asked()
            record = self._step(rows)
            peak, overdue = self._most(self.engine.device.peak_bytes(), time.monotonic() > self._save_at)
            self.surroundings.record(record | {"seconds": time.perf_counter() - clock, "peak_bytes": peak})
            last = progress.step == self.total
            guards.stop_if_persistent(progress, last)
            # The last one lets a finished run take more steps.
            if (
                overdue
                or self._due(output.save_every)
                or (last and (output.save_every or output.save_minutes))
            ):
                self._save()
            self._evaluate()
            clock = time.perf_counter()
        self._stop_if_asked()
        if progress.failures:
            skipped = f"{progress.failures} of {self.total} steps"
            self.surroundings.note(
                [f"Not finite, and so not applied: {skipped}. metrics.jsonl has their rows."]
            )

    def peak_bytes(self) -> int:
        """Of the fullest rank."""
        return self._most(self.engine.device.peak_bytes())[0]

    def _step(self, rows: Examples) -> Record:
        progress, optim = self.progress, self.config.optim
        rate = learning_rate(
            optim, progress.updates if waits_on_overflow(optim) else progress.step, self.total
        )
        number = progress.step + 1
        self.surroundings.doing(f"taking step {number}")
        used_scale = self.scale.value
        with (
            self._user_code(),
            self._profiled() if number == self.config.output.profile_step else nullcontext(),
        ):
            taken = self.objective.step(rows, rate, derived_seed(self.config.train.seed, number))
        if taken.idle and not progress.updates and number >= min(MOST_IDLE_STEPS, self.total):
            raise TrimtabError(taken.idle)
        step, examples, work = taken.update, taken.examples, taken.done.work if taken.done else Work()
        progress.step = number
        return {
            "step": number,
            "loss": step and step.loss,
            "grad_norm": step and step.norm,
            "lr": rate,
            "examples": len(rows),
            "tokens": int(examples.lengths.sum()),
            "supervised_tokens": int(examples.supervised.sum()),
            "computed_tokens": work.tokens,
            "shared_tokens": work.shared,
            "attended_pairs": work.pairs,
            **taken.figures,
            **(self._routing(taken.done) if taken.done else {}),
            **({"loss_scale": used_scale, "skipped": False} if self.scale.half else {}),
            **(self._check(step, examples) if step else {}),
        }

    def _routing(self, done: Pass) -> Record:
        """Read once the step has ended, when the device has nothing left to do."""
        if (routing := self.engine.routing) is None:
            return {}
        record = {"expert_imbalance": imbalance(read_back(routing.take_usage(self.engine.mesh.world)))}
        return record if done.balance is None else record | {"balance_loss": read_back(done.balance).item()}

    @contextmanager
    def _profiled(self) -> Iterator[None]:
        activities = None
        if obstacle := self.engine.device.profiling_obstacle():
            activities = [torch.profiler.ProfilerActivity.CPU]
            self.surroundings.note([f"The profile shows only the host's side, since {obstacle}."])
        with torch.profiler.profile(activities=activities, record_shapes=True) as profiler:
            yield
        (folder := self.checkpoints.with_name("profile")).mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"rank-{self.engine.mesh.rank}.json"))

    def _check(self, step: Step, rows: Examples) -> Record:
        progress = self.progress
        if step.applied:
            guards.count_dead(progress, rows, step.loss, step.norm)
            if progress.updates == 1:
                self.surroundings.note(guards.without_gradient(self.engine))
            return {}
        if not step.failed:
            return {"skipped": True}
        cause = guards.not_finite(self.engine, rows, step.loss)
        self.surroundings.note([f"Step {progress.step} was not applied: {cause}"])
        return {"skipped": True, "rows": [*map(rows.origin, range(len(rows)))]}

    def _evaluate(self) -> None:
        step, every = self.progress.step, self.config.output.eval_every
        per_epoch = math.ceil(len(self.corpus.train) / self.config.train.batch_size)
        if step not in (0, self.total) and not self._due(per_epoch if every == "epoch" else every):
            return
        # Programs count on line N of metrics.jsonl being step N where nothing asks for evaluations on the way.
        waits = not (step or every or (self.scoring and self.scoring.questions) or self.config.output.best)
        done = {line["eval_set"] for line in self.best.lines if line["step"] == step}
        for number, (name, examples) in enumerate(self.corpus.evals.items(), 1):
            if name not in done:
                self.surroundings.doing(f"evaluating {name} after step {step}")
                with self._user_code():
                    figures = self.objective.evaluate(self._stoppable_batches(examples))
                line = {"step": step, "eval_set": name} | figures | self._scores(name, number)
                self.best.lines.append(line)
                (self.surroundings.hold if waits else self.surroundings.record)(line)
        if self.best.step() == step > self._saved_step:
            self._save()

    def _scores(self, name: str, number: int) -> Record:
        if not (self.scoring and name in self.scoring.questions):
            return {}
        step = self.progress.step
        self.surroundings.doing(f"replying to {name} after step {step}")
        replies = self.scoring.replies(
            self.engine, name, self.surroundings.stop_signal, self.surroundings.show
        )
        self._stop_if_asked()  # then they were cut short
        self.surroundings.doing(f"scoring {name} after step {step}", "slow")
        file = replies_file(self.checkpoints.parent, step, number)
        with self._user_code():
            return {"scores": self.scoring.scores(self.engine, name, replies, file)}

    @contextmanager
    def _user_code(self) -> Iterator[None]:
        try:
            yield
        except UserCodeError as error:
            self._fail(str(error))

    def _end_early(self) -> None:
        output, step = self.config.output, self.progress.step
        if step > self._saved_step and (output.save_every or output.save_minutes):
            self._save()  # for a run that goes on with more patience
        self.surroundings.note(
            [
                f"The run ends after step {step} of {self.total}, as {output.best} has stopped improving "
                f"(output.patience={output.patience})."
            ]
        )

    def _stoppable_batches(self, examples: Examples) -> Iterator[Examples]:
        for rows in examples.in_batches(self.config.train.batch_size):
            self._stop_if_asked()
            yield rows

    def _save(self) -> None:
        progress, start = self.progress, time.monotonic()
        self.surroundings.doing(f"saving a checkpoint after step {progress.step}", "slow")
        self.surroundings.flush()
        save_checkpoint(self.engine, self.checkpoints, self.config.output.keep, self.best.needed_by)
        self._saved_step, self._save_at = progress.step, self._next_save(time.monotonic() - start)

    def _next_save(self, last_took: float) -> float:
        interval = 60 * self.config.output.save_minutes or math.inf
        return time.monotonic() + max(interval, last_took / MOST_TIME_SAVING)

    def _stop_if_asked(self) -> None:
        number, failed = self._most(self.surroundings.stop_signal(), bool(self.surroundings.failure()))
        if failed:
            self._fail(self.engine.mesh.host.all_gather_objects(self.surroundings.failure())[0])
        if number:
            raise Stopped(number, f"Stopped {self._secured()}. Run the same command to go on.")

    def _fail(self, cause: str) -> NoReturn:
        raise TrimtabError(f"{cause}\nThe run stopped {self._secured()}. Correct that, and run it again.")

    def _secured(self) -> str:
        """Save what the run has done, and say how far that is."""
        step = self.progress.step
        if step > self._saved_step:
            self._save()
            self._most(0)  # rank 0 has removed the old ones
        return f"after step {step}, with a checkpoint" if step else "before the first step"

    def _most(self, *own: int) -> list[int]:
        """The largest of each over all ranks, so that they act alike."""
        return self.engine.mesh.host.max_(torch.tensor(own, dtype=torch.int64)).tolist()

    def _due(self, interval: int) -> bool:
        return interval > 0 and self.progress.step % interval == 0
