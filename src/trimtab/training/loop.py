"""The training loop of one rank."""

import math
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import torch

from trimtab.config import Config
from trimtab.config.schedules import learning_rate, waits_on_overflow
from trimtab.data import Corpus
from trimtab.data.order import batches, step_count
from trimtab.errors import Stopped
from trimtab.models.weights import derived_seed
from trimtab.training import guards
from trimtab.training.checkpoints import Position, save_checkpoint
from trimtab.training.engine import Engine
from trimtab.training.passes import Passes, Work

Record = dict[str, Any]
MOST_TIME_SAVING = 0.05  # of a run, when checkpoints go by the clock


class Surroundings(Protocol):
    def doing(self, activity: str, pace: Literal["usual", "slow"] = "usual") -> None: ...

    def record(self, record: Record) -> None: ...

    def note(self, findings: list[str]) -> None: ...

    def flush(self) -> None:
        """Put the records on the disk, before a checkpoint that counts on them."""

    def stop_signal(self) -> int: ...


class Loop:
    def __init__(
        self,
        config: Config,
        engine: Engine,
        corpus: Corpus,
        surroundings: Surroundings,
        checkpoints: Path,
        position: Position,
    ) -> None:
        self.config, self.engine, self.corpus = config, engine, corpus
        self.surroundings, self.checkpoints = surroundings, checkpoints
        self.position, self.scale = position, position.scale
        self.total = step_count(config, len(corpus.train))
        self._passes = Passes(engine, corpus.train)
        self._saved_step = self.position.step
        self._save_at = self._next_save(0)

    def run(self, evaluated: Collection[str]) -> None:
        """`evaluated` names the sets that have their loss already for the step that the run resumes after."""
        output, position = self.config.output, self.position
        self._evaluate(evaluated)
        clock = time.perf_counter()
        for chosen in batches(self.config, len(self.corpus.train), position.step):
            self._stop_if_asked()
            record = self._step(chosen)
            peak, overdue = self._most(self.engine.device.peak_bytes(), time.monotonic() > self._save_at)
            self.surroundings.record(record | {"seconds": time.perf_counter() - clock, "peak_bytes": peak})
            last = position.step == self.total
            guards.stop_if_persistent(position, last)
            # The last one lets a finished run take more steps.
            if (
                overdue
                or self._due(output.save_every)
                or (last and (output.save_every or output.save_minutes))
            ):
                self._save()
            self._evaluate(())
            clock = time.perf_counter()
        self._stop_if_asked()
        if position.failures:
            skipped = f"{position.failures} of {self.total} steps"
            self.surroundings.note(
                [f"Not finite, and so not applied: {skipped}. metrics.jsonl has their rows."]
            )

    def peak_bytes(self) -> int:
        """Of the fullest rank."""
        return self._most(self.engine.device.peak_bytes())[0]

    def _step(self, chosen: np.ndarray) -> Record:
        examples, position = self.corpus.train, self.position
        optim = self.config.optim
        rate = learning_rate(
            optim, position.updates if waits_on_overflow(optim) else position.step, self.total
        )
        position.step += 1
        self.surroundings.doing(f"taking step {position.step}")
        supervised, used_scale = int(examples.supervised[chosen].sum()), self.scale.value
        loss, norm, work, outcome = 0.0, 0.0, Work(), {}
        if supervised:
            seed = derived_seed(self.config.train.seed, position.step)
            with self._profiled() if position.step == self.config.output.profile_step else nullcontext():
                loss, norm, work = self._passes.train(chosen, rate, seed, used_scale)
            outcome = self._count(chosen, loss, norm)
        return {
            "step": position.step,
            "loss": loss,
            "grad_norm": norm,
            "lr": rate,
            "examples": len(chosen),
            "tokens": int(examples.lengths[chosen].sum()),
            "supervised_tokens": supervised,
            "computed_tokens": work.tokens,
            "shared_tokens": work.shared,
            "attended_pairs": work.pairs,
            **({"loss_scale": used_scale, "skipped": False} if self.scale.half else {}),
            **outcome,
        }

    @contextmanager
    def _profiled(self) -> Iterator[None]:
        with torch.profiler.profile(record_shapes=True) as profiler:
            yield
        (folder := self.checkpoints.with_name("profile")).mkdir(exist_ok=True)
        profiler.export_chrome_trace(str(folder / f"rank-{self.engine.mesh.rank}.json"))

    def _count(self, chosen: np.ndarray, loss: float, norm: float) -> Record:
        """Take stock of a step, which the engine has applied only if both figures are finite."""
        position = self.position
        if math.isfinite(loss + norm):
            self.scale.update(position.step, True)
            position.updates += 1
            position.failures_in_a_row = 0
            if position.updates == 1:
                self.surroundings.note(guards.without_gradient(self.engine))
            return {}
        if math.isfinite(loss) and self.scale.forgives:  # which a lower scale may cure
            self.scale.update(position.step, False)
            return {"skipped": True}
        position.failures += 1
        position.failures_in_a_row += 1
        cause = guards.not_finite(self._passes, chosen, loss)
        self.surroundings.note([f"Step {position.step} was not applied: {cause}"])
        return {"skipped": True, "rows": [self.corpus.train.origin(int(index)) for index in chosen]}

    def _evaluate(self, done: Collection[str]) -> None:
        step = self.position.step
        if step == self.total or (step and self._due(self.config.output.eval_every)):
            for name, examples in self.corpus.evals.items():
                if name not in done:
                    self.surroundings.doing(f"evaluating {name} after step {step}")
                    passes = Passes(self.engine, examples)
                    loss = passes.mean_loss(self.config.train.batch_size, self._stop_if_asked)
                    self.surroundings.record({"step": step, "eval_set": name, "eval_loss": loss})

    def _save(self) -> None:
        position, start = self.position, time.monotonic()
        self.surroundings.doing(f"saving a checkpoint after step {position.step}", "slow")
        self.surroundings.flush()
        save_checkpoint(self.engine, self.checkpoints, position, self.config.output.keep)
        self._saved_step, self._save_at = position.step, self._next_save(time.monotonic() - start)

    def _next_save(self, last_took: float) -> float:
        interval = 60 * self.config.output.save_minutes or math.inf
        return time.monotonic() + max(interval, last_took / MOST_TIME_SAVING)

    def _stop_if_asked(self) -> None:
        step = self.position.step
        if number := self._most(self.surroundings.stop_signal())[0]:
            if step > self._saved_step:
                self._save()
                self._most(0)  # rank 0 has removed the old ones
            saved = f"after step {step}, with a checkpoint" if step else "before the first step"
            raise Stopped(number, f"Stopped {saved}. Run the same command to go on.")

    def _most(self, *own: int) -> list[int]:
        """The largest of each over all ranks, so that they act alike."""
        return self.engine.mesh.host.max_(torch.tensor(own, dtype=torch.int64)).tolist()

    def _due(self, interval: int) -> bool:
        return interval > 0 and self.position.step % interval == 0
