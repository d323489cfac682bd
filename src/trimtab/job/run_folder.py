"""A run's folder: choosing it, holding it, and what it records."""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from trimtab.checkpoint import durable
from trimtab.config import Config, dump_yaml, updated
from trimtab.data.cache import digest_of
from trimtab.errors import InputError
from trimtab.results import TrainResult
from trimtab.terminal import note

FORMAT = 1
_OUTPUTS = ("adapter", "model", "checkpoints", "config.yaml", "metrics.jsonl", "report.html", "report.json")


@dataclass(frozen=True)
class RunRecord:
    """run.json."""

    recipe: dict[str, Any]
    steps: int
    plan: dict[str, Any]  # what each `auto` became
    finished: bool = False


@dataclass(frozen=True)
class RunFolder:
    path: Path
    method: str = "lora"

    @classmethod
    def of(cls, config: Config, recipe: dict[str, Any], steps: int) -> "RunFolder":
        """Without output.dir, the name follows from the job, so that the same command finds its run again."""
        if config.output.dir:
            return cls(Path(config.output.dir).expanduser().absolute(), config.train.method)
        model = re.sub(r"[^\w.-]", "_", Path(config.model.path).name)[:60]
        digest = digest_of(recipe, steps, config.model.path, config.lora.init_from)
        return cls(Path("runs", f"{model}-{digest[:8]}").absolute(), config.train.method)

    @property
    def weights(self) -> Path:
        return self.path / ("adapter" if self.method == "lora" else "model")

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def job_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def notes(self) -> Path:
        return self.path / "report.json"

    @property
    def report(self) -> Path:
        return self.path / "report.html"

    @property
    def tensorboard(self) -> Path:
        return self.path / "tensorboard"

    def log(self, rank: int) -> Path:
        return self.path / "logs" / f"rank-{rank}.log"

    def earlier_run(self) -> RunRecord | None:
        """None too for a run that never took a step, and so has nothing to lose."""
        with self._accessible():
            if not self.record_file.exists():
                if any((self.path / name).exists() for name in _OUTPUTS):
                    raise InputError(
                        f"output.dir: {self.path} holds files that a run would replace. Choose another."
                    )
                return None
            record, stepped = self.record(), self.metrics.exists() and self.metrics.stat().st_size
            return record if stepped or record.finished or self.checkpoints.exists() else None

    def record(self) -> RunRecord:
        with self._accessible():
            try:
                stored = json.loads(self.record_file.read_bytes())
                if stored.pop("format") > FORMAT:
                    raise InputError(
                        f"output.dir: {self.path} is from a newer trimtab. Upgrade, or choose another."
                    )
                return TypeAdapter(RunRecord).validate_python(stored)
            except (ValueError, KeyError, TypeError, AttributeError):
                raise InputError(
                    f"output.dir: {self.record_file} is damaged. Choose another folder."
                ) from None

    def has_finished(self) -> bool:
        with suppress(InputError):
            return self.record().finished
        return False

    def is_locked(self) -> bool:
        try:
            with (self.path / ".lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The kernel ends the lock with the last process that holds it, however that ends."""
        with self._accessible():
            self.path.mkdir(parents=True, exist_ok=True)
            file = (self.path / ".lock").open("a+b", buffering=0)
        with file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                file.seek(0)
                holder = file.read(200).decode(errors="replace") or "another process"
                raise InputError(
                    f"output.dir: another run is using {self.path} ({holder}). Wait for it, or choose another."
                ) from None
            except OSError:
                note([f"{self.path} is on a file system without locks. Do not start a second run in it."])
            with suppress(OSError):
                file.truncate(0)
                file.write(f"process {os.getpid()} on {os.uname().nodename}".encode())
            yield

    def write_record(self, record: RunRecord) -> None:
        durable.write_text(
            self.record_file, json.dumps({"format": FORMAT, **asdict(record)}, indent=1) + "\n"
        )

    def begin(self, config: Config, record: RunRecord, step: int) -> None:
        """Record the job, and clear away the steps after `step` and whatever a crash left half written."""
        scraps = [*self.path.glob(f".{self.weights.name}.*"), *self.checkpoints.glob(f".*{durable.SCRAP}")]
        for scrap in scraps:
            shutil.rmtree(scrap, ignore_errors=True)
        kept = "".join(json.dumps(line) + "\n" for line in self.records() if line["step"] <= step)
        with self._accessible():
            self.write_record(record)
            durable.write_text(self.job_file, dump_yaml(updated(config, {"output.dir": None})))
            durable.write_text(self.metrics, kept)

    def records(self) -> list[dict[str, Any]]:
        """Without any line that a crash cut short, or filled with zeros."""
        found = []
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else []:
            with suppress(ValueError, KeyError, TypeError):
                if type((record := json.loads(line))["step"]) is int:
                    found.append(record)
        return found

    def result(self) -> TrainResult:
        records = self.records()
        steps = [record for record in records if "loss" in record]
        learned = [step for step in steps if step["supervised_tokens"] and not step.get("skipped")]
        return TrainResult(
            dir=self.path,
            weights=self.weights,
            steps=steps[-1]["step"] if steps else 0,
            loss=learned[-1]["loss"] if learned else None,
            eval_losses={
                record["eval_set"]: record["eval_loss"] for record in records if "eval_set" in record
            },
            metrics=records,
        )

    @contextmanager
    def _accessible(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(
                f"output.dir: cannot use {self.path}: {error.strerror}. Correct that, or choose another."
            ) from None
