"""Following a run: a bar on a terminal, plain lines in a log, and metrics.jsonl always."""

import json
import math
import os
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, BinaryIO

from rich.console import Console
from rich.markup import escape
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from trimtab.checkpoint.retrying import exists
from trimtab.config import format_size
from trimtab.job.run_folder import RunFolder
from trimtab.launch.heartbeat import Heartbeat, Pace
from trimtab.launch.hosting import Hosted
from trimtab.launch.stopping import StopRequest
from trimtab.report.tensorboard import Board
from trimtab.scores.functions import UserCodeError
from trimtab.terminal import Waiting, note, printable, say

RECENT_STEPS = 20


@dataclass
class ProgressReporter:
    """The training loop's surroundings. Only rank 0's has a file, and speaks."""

    heartbeat: Heartbeat
    request: StopRequest
    total: int
    listener: Hosted | None = None  # for a callback
    metrics: BinaryIO | None = None
    board: Board | None = None
    bar: Progress | None = None
    folder: RunFolder | None = None
    held: list[dict[str, Any]] = field(default_factory=list)
    _failure: str = ""
    _waiting: Waiting = field(default_factory=Waiting)
    _recent: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=RECENT_STEPS))

    def doing(self, activity: str, pace: Pace = "usual") -> None:
        self.heartbeat.doing(activity, pace)

    def show(self, status: str) -> None:
        if self.bar:
            with suppress(OSError):
                self.bar.update(self.bar.task_ids[0], description=escape(printable(status)), refresh=True)
        elif self.metrics:
            self._waiting.log(status)

    def stop_signal(self) -> int:
        return self.request.signal

    def failure(self) -> str:
        return self._failure

    def note(self, findings: list[str]) -> None:
        note(findings if self.metrics else [])

    def flush(self) -> None:
        if self.metrics:
            os.fsync(self.metrics.fileno())

    def hold(self, record: dict[str, Any]) -> None:
        if self.folder:
            self.held.append(record)
            self.folder.hold(self.held)
            self._show_record(record)

    def record(self, record: dict[str, Any]) -> None:
        if not self.metrics:
            return
        if "eval_loss" in record and self.held and self.folder:
            held, self.held = self.held, []
            for earlier in held:
                self._tell(self._write(earlier))
            self.flush()
            self.folder.hold([])
        line = self._write(record)  # so that whoever sees a step finds it in the file
        self._show_record(record)
        self._tell(line)

    def _write(self, record: dict[str, Any]) -> bytes:
        assert self.metrics
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
        self.metrics.write(line := json.dumps(finite).encode() + b"\n")
        self.metrics.flush()
        if self.board:
            self.board.add_record(record)
        return line

    def _tell(self, line: bytes) -> None:
        if self.listener and not self._failure:
            self.doing("running the callback", "slow")
            try:
                self.listener.call("tell", json.loads(line))
            except UserCodeError as error:  # the other ranks must hear of it before any stops
                self._failure = str(error)

    def _show_record(self, record: dict[str, Any]) -> None:
        step = f"step {record['step']}/{self.total}"
        if "eval_loss" in record:
            figures = {key: each for key, each in record.items() if isinstance(each, float)} | record.get(
                "scores", {}
            )
            shown = "  ".join(f"{name} {value:.4f}" for name, value in figures.items())
            say(f"{step}  {shown}  ({record['eval_set']})")
        elif self.bar:
            with suppress(OSError):  # the terminal is gone, and the checkpoint is still to be saved
                status = self._status(record)
                self.bar.update(
                    self.bar.task_ids[0], completed=record["step"], description=status, refresh=True
                )
        else:
            say(f"{step}  {self._status(record)}")

    def _status(self, record: dict[str, Any]) -> str:
        self._recent.append((record["tokens"], record["seconds"]))
        tokens, seconds = (sum(column) for column in zip(*self._recent, strict=True))
        left = timedelta(seconds=round((self.total - record["step"]) * seconds / len(self._recent)))
        if record.get("skipped"):
            loss = "not finite, skipped" if "rows" in record else "overflow, skipped"
        else:
            loss = f"loss {record['loss']:.4f}" if record["supervised_tokens"] else "no supervised token"
        loss += "".join(f"  {key} {record[key]:.3f}" for key in ("accuracy", "reward") if key in record)
        return f"{loss}  {tokens / seconds:,.0f} tokens/s  {format_size(record['peak_bytes'])}  {left} left"


@contextmanager
def leading(reporter: ProgressReporter, folder: RunFolder, done: int, tensorboard: bool) -> Iterator[None]:
    with ExitStack() as stack:
        reporter.metrics = stack.enter_context(folder.metrics.open("ab"))
        reporter.folder, reporter.held = folder, folder.held()
        if tensorboard:
            missed = [] if exists(folder.tensorboard) else folder.records()  # it was off until now
            reporter.board = stack.enter_context(closing(Board(folder.tensorboard, done and done + 1)))
            for record in missed:
                reporter.board.add_record(record)
        if sys.stderr.isatty() and (console := Console(stderr=True)).is_interactive:
            columns = MofNCompleteColumn(), BarColumn(bar_width=None), TextColumn("{task.description}")
            reporter.bar = Progress(*columns, console=console, auto_refresh=False, expand=True)
            reporter.bar.add_task("starting", total=reporter.total, completed=done)
            reporter.bar.start()
            console.show_cursor(True)  # a rank that is killed could not give it back
            stack.callback(_close, reporter.bar)
        yield


def _close(bar: Progress) -> None:
    with suppress(OSError):
        bar.stop()
