"""Being one of the ranks that torchrun or a scheduler started. With no launcher to watch them, each watches all."""

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from trimtab.errors import RankError, Stopped
from trimtab.launch.failures import Ending, LostTouchError, described, memory_kills, post, posted
from trimtab.launch.meeting import meet
from trimtab.launch.pulse import Report, period, read_reports
from trimtab.launch.ranks import POLL_SECONDS, Rank
from trimtab.launch.stalls import Judge
from trimtab.launch.stopping import die_with_torchrun, handling
from trimtab.terminal import say

LEAST_MEETING_SECONDS = 600  # nodes start, and import torch from a shared disk, at different times
GRACE_BEATS = 5


@contextmanager
def outside_rank(timeout: float) -> Iterator[Rank | None]:
    """This process's place, if it was started as one of several. A failure is told once on each node."""
    if int(os.environ.get("WORLD_SIZE", "1")) < 2 or "RANK" not in os.environ:
        yield None
        return
    die_with_torchrun()
    rank = meet(max(timeout, LEAST_MEETING_SECONDS))
    watch = _Watch(rank, rank.store.clone(), Judge(rank.count, timeout))
    try:
        with rank.pulse.beating(rank.store, rank.number, timeout), watch.running():
            try:
                yield rank
            except Stopped as stop:
                stop.told = rank.local_number > 0
                raise
            except (SystemExit, KeyboardInterrupt) as error:  # a signal that came before the first step
                report = rank.pulse.report
                number = signal.SIGTERM if isinstance(error, SystemExit) else signal.SIGINT
                watch.settle(
                    Stopped(number, f"{report.name(rank.number)} was stopped while {report.activity}.")
                )
                raise
            except Exception as error:
                ending = watch.settle(error)
                ending.told = True
                raise ending from error
    finally:
        if rank.number == 0 and not watch.telling.locked():  # it may hold the store
            watch.outlast_the_others()


@dataclass
class _Watch:
    """One thread reads the store and another judges, since a read may never return."""

    rank: Rank
    store: Any
    judge: Judge
    reports: list[Report] = field(default_factory=list)
    ending: Ending | None = None
    store_is_lost: bool = False
    kills_before: int | None = field(default_factory=memory_kills)
    ended: threading.Event = field(default_factory=threading.Event)
    telling: threading.Lock = field(default_factory=threading.Lock)

    @contextmanager
    def running(self) -> Iterator[None]:
        self.reports = self._reports()
        threads = [threading.Thread(target=task, daemon=True) for task in (self._read, self._judge)]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self.ended.set()
            for thread in threads:
                thread.join(self._grace)

    def settle(self, error: BaseException) -> Ending:
        """Tell the job's first failure, which need not be this rank's."""
        with handling(_only_ctrl_c):  # torchrun sends SIGTERM as soon as one of its ranks has died
            if isinstance(error, LostTouchError | dist.DistError | Stopped):
                error = self._vanished() or error
            self.telling.acquire()
            return self._tell(described(error, self.rank.number, self.rank.pulse.report))

    def outlast_the_others(self) -> None:
        with self._asking():
            if not self.store_is_lost:
                self._wait_until(lambda: not any(map(self._lives, self._at_work())))

    def _read(self) -> None:
        with self._asking():
            while not self.ended.wait(self._period):
                self.ending = self.ending or posted(self.store)
                self.reports = self._reports()

    def _judge(self) -> None:
        stall = None
        while not (self.ending or stall or self.ended.wait(self._period)):
            stall = self.judge.stall(self.reports)
        if stall and self.judge.silent[self.rank.number] > self._grace:  # its own beats do not come back
            self.store_is_lost = True
            stall = self._lost_store()
        ending = self.ending or stall
        # The working thread may be about to end by itself. If it does not, it is stuck.
        if (
            ending
            and not self.ended.wait(0 if stall else self._period)
            and self.telling.acquire(blocking=False)
        ):
            os._exit(self._tell(ending).exit_status)

    def _vanished(self) -> RankError | None:
        """The death of a rank, or of the store, if a beat fails to come."""
        with self._asking():
            earlier = self._reports()

            def silent() -> list[int]:
                return [
                    number for number, now in self._at_work().items() if now.beats == earlier[number].beats
                ]

            self._wait_until(lambda: not silent())
            return next((self._death(number, earlier[number]) for number in silent()), None)
        return self._lost_store()

    def _death(self, number: int, report: Report) -> RankError:
        why = (
            "The kernel's out-of-memory killer acted on this node."
            if memory_kills() != self.kills_before
            else "Its launcher has the exit status; -9 is most often the kernel's out-of-memory killer."
        )
        return RankError(f"{report.name(number)} died while {report.activity}. {why}{report.see_log}")

    def _lost_store(self) -> RankError:
        return RankError(
            f"The ranks' store at {os.environ.get('MASTER_ADDR')} stopped answering while "
            f"{self.rank.pulse.report.activity}. Rank 0 or its launcher holds it, and has died or is frozen: "
            f"look at that node.{self.reports[0].see_log}"
        )

    def _tell(self, ending: Ending) -> Ending:
        """A node's first rank speaks, or if it does not, any one other."""
        rank, ending = self.rank, self.ending or ending
        speaks = rank.local_number == 0 or rank.number == 1  # with no store to ask, rank 0 is taken for dead
        with self._asking():
            if not self.store_is_lost:
                post(self.store, ending, rank.number, rank.pulse.report)
                ending = posted(self.store) or ending
                first = rank.number - rank.local_number
                if rank.number != first and self._lives(first):
                    self._wait_until(lambda: self.store.check([f"told{first}"]))
                speaks = self.store.add(f"told{first}", 1) == 1
        rank.pulse.write(str(ending))
        rank.pulse.last_words(ending)
        if speaks:
            say(str(ending) if isinstance(ending, Stopped) else f"error: {ending}")
        rank.pulse.report.done = True
        self.outlast_the_others()  # or torchrun would cut them short, and close the store
        return ending

    def _lives(self, number: int) -> bool:
        return self.judge.silent[number] < self._grace / 2

    def _reports(self) -> list[Report]:
        return read_reports(self.store, self.rank.count)

    def _at_work(self) -> dict[int, Report]:
        return {number: report for number, report in enumerate(self._reports()) if not report.done}

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + self._grace
        while not condition() and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS)

    @contextmanager
    def _asking(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            self.store_is_lost = True

    @property
    def _period(self) -> float:
        return period(self.judge.timeout)

    @property
    def _grace(self) -> float:
        return GRACE_BEATS * self._period


def _only_ctrl_c(number: int, _: Any) -> None:
    if number == signal.SIGINT:
        raise KeyboardInterrupt
