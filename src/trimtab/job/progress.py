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
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from trimtab.config import format_size
from trimtab.job.run_folder import RunFolder
from trimtab.launch.pulse import Pace, Pulse
from trimtab.launch.stopping import StopRequest
from trimtab.report.tensorboard import Board
from trimtab.terminal import note, say

RECENT_STEPS = 20


@dataclass
class Follower:
    """The training loop's surroundings. Only rank 0's has a file, and speaks."""

    pulse: Pulse
    request: StopRequest
    total: int
    metrics: BinaryIO | None = None
    board: Board | None = None
    bar: Progress | None = None
    _recent: deque[tuple[int, float]] = field(default_factory=lambda: deque(maxlen=RECENT_STEPS))

    def doing(self, activity: str, pace: Pace = "usual") -> None:
        self.pulse.doing(activity, pace)

    def stop_signal(self) -> int:
        return self.request.signal

    def note(self, findings: list[str]) -> None:
        note(findings if self.metrics else [])

    def flush(self) -> None:
        if self.metrics:
            os.fsync(self.metrics.fileno())

    def record(self, record: dict[str, Any]) -> None:
        if not self.metrics:
            return
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()}
        self.metrics.write(json.dumps(finite).encode() + b"\n")
        self.metrics.flush()
        if self.board:
            self.board.add_record(record)
        step = f"step {record['step']}/{self.total}"
        if "eval_loss" in record:
            say(f"{step}  eval_loss {record['eval_loss']:.4f}  ({record['eval_set']})")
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
        skipped = "not finite, skipped" if "rows" in record else "overflow, skipped"
        loss = skipped if record.get("skipped") else f"loss {record['loss']:.4f}"
        return f"{loss}  {tokens / seconds:,.0f} tokens/s  {format_size(record['peak_bytes'])}  {left} left"


@contextmanager
def leading(follower: Follower, folder: RunFolder, done: int, tensorboard: bool) -> Iterator[None]:
    with ExitStack() as stack:
        follower.metrics = stack.enter_context(folder.metrics.open("ab"))
        if tensorboard:
            missed = [] if folder.tensorboard.exists() else folder.records()  # it was off until now
            follower.board = stack.enter_context(closing(Board(folder.tensorboard, done + 1)))
            for record in missed:
                follower.board.add_record(record)
        if sys.stderr.isatty() and (console := Console(stderr=True)).is_interactive:
            columns = MofNCompleteColumn(), BarColumn(bar_width=None), TextColumn("{task.description}")
            follower.bar = Progress(*columns, console=console, auto_refresh=False, expand=True)
            follower.bar.add_task("starting", total=follower.total, completed=done)
            follower.bar.start()
            console.show_cursor(True)  # a rank that is killed could not give it back
            stack.callback(_close, follower.bar)
        yield


def _close(bar: Progress) -> None:
    with suppress(OSError):
        bar.stop()
