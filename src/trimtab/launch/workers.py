"""Running a function on several ranks of this machine, through torch's elastic process launcher."""

import gc
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, start_processes
from torch.distributed.elastic.multiprocessing.api import SignalException

from trimtab.errors import RankError, Stopped
from trimtab.launch.failures import Ending, death, memory_kills, post, posted
from trimtab.launch.pulse import read_reports
from trimtab.launch.ranks import POLL_SECONDS, Rank
from trimtab.launch.stalls import Judge
from trimtab.launch.stopping import STOP_SIGNALS, deferring_stops, die_with

Result = TypeVar("Result")
LOOPBACK = "127.0.0.1"
ECHO_SECONDS = 2.0  # how long a rank's complaint of a lost peer waits for the cause to show


def run_workers(work: Callable[[Rank], Result], count: int, timeout: float) -> Result:
    """Rank 0's result, or the first failure of any rank. No worker outlives the call, or this process.

    Workers are forked after imports, which takes a fraction of the time of fresh interpreters. A fork inherits
    neither an accelerator's context nor OpenMP's threads in working order, so where either matters, one fresh
    interpreter does the forking.
    """
    threads = max(1, torch.get_num_threads() // count)
    if threads == 1 and not torch.accelerator.is_available():
        return fork_workers(work, count, threads, timeout)
    with tempfile.TemporaryDirectory(prefix="trimtab-") as folder, ExitStack() as stack:
        letter = Path(folder, "work")
        letter.write_bytes(pickle.dumps((work, count, threads, timeout)))
        # -P keeps files in the working directory from being imported in the place of libraries.
        command: list[Any] = [sys.executable, "-P", "-m", "trimtab.launch", letter, str(os.getpid())]
        child = stack.enter_context(subprocess.Popen(command))
        stack.callback(child.kill)
        request = stack.enter_context(deferring_stops(announce=False, forward=child.terminate))
        if status := child.wait():
            if request.signal:
                raise Stopped(request.signal)
            raise RankError(f"The process that starts the workers ended with status {status}.")
        result = pickle.loads(letter.read_bytes())
        if isinstance(result, Ending):
            raise result
        return result


def fork_workers(work: Callable[[Rank], Result], count: int, threads: int, timeout: float) -> Result:
    # The store would listen on every interface if it opened its own socket.
    with socket.create_server((LOOPBACK, 0), backlog=128) as listener:
        port, kills_before = listener.getsockname()[1], memory_kills()
        with _started(count, (work, count, threads, timeout, port, os.getpid())) as workers:
            # Only after the forks: a worker would inherit any lock that the store's thread held just then.
            store = dist.TCPStore(
                LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
            with deferring_stops(announce=False, forward=lambda: _terminate(workers)):
                _supervise(workers, store, Judge(count, timeout), kills_before)
                return pickle.loads(store.get("result0"))


def _supervise(workers: Sequence[BaseProcess], store: Any, judge: Judge, kills_before: int | None) -> None:
    """Return when every worker has its result, or raise the cause of the first failure."""
    results = [f"result{number}" for number in range(len(workers))]
    echo_deadline = None
    while not store.check(results):
        time.sleep(POLL_SECONDS)
        statuses = [worker.exitcode for worker in workers]
        reports = read_reports(store, len(workers))
        if ending := posted(store):
            raise ending
        for number, status in enumerate(statuses):
            if status is not None and not store.check([results[number]]):
                if status == -signal.SIGTERM:  # it was doing nothing worth finishing
                    raise Stopped(signal.SIGTERM)
                raise death(number, reports[number], status, kills_before)
        if echo := posted(store, "echo"):
            echo_deadline = echo_deadline or time.monotonic() + ECHO_SECONDS
            if time.monotonic() > echo_deadline:
                raise echo
        if stall := judge.stall(reports):
            raise stall


def _terminate(workers: Sequence[BaseProcess]) -> None:
    for worker in workers:
        worker.terminate()


def _worker(
    number: int, work: Callable[[Rank], Any], count: int, threads: int, timeout: float, port: int, parent: int
) -> None:
    die_with(parent)
    gc.freeze()  # collecting among the launcher's objects would copy their pages, with every thread held up
    for stop in (*STOP_SIGNALS, signal.SIGQUIT):  # the terminal's signals are the launcher's to pass on
        signal.signal(stop, signal.SIG_IGN if stop in (signal.SIGINT, signal.SIGHUP) else signal.SIG_DFL)
    torch.set_num_threads(threads)
    rank = Rank(number, count, number, count, dist.TCPStore(LOOPBACK, port))
    key = f"result{number}"
    with rank.pulse.beating(rank.store, number, timeout):
        try:
            result = pickle.dumps(work(rank))
        except BaseException as error:
            post(rank.store, error, number, rank.pulse.report)
        else:
            with suppress(OSError):
                sys.stdout.flush()
            rank.store.set(key, result)
            if getattr(work, "exits", False):  # so that a rank that still waits for this one is told
                rank.store.wait([key])
                os._exit(0)
    while True:  # an exit would make errors in the ranks that are still at work
        signal.pause()


@contextmanager
def _started(count: int, arguments: tuple[Any, ...]) -> Iterator[list[BaseProcess]]:
    """Elastic starts the workers. Its own watch would end them in its own way, before their cause is known."""
    sys.stdout.flush()
    sys.stderr.flush()
    others = set(multiprocessing.active_children())
    try:
        with tempfile.TemporaryDirectory(prefix="trimtab-") as logs, _elastic_contained():
            started = start_processes(
                name="trimtab",
                entrypoint=_worker,
                args={number: (number, *arguments) for number in range(count)},
                envs={number: {} for number in range(count)},
                logs_specs=DefaultLogsSpecs(log_dir=logs),
                start_method="fork",
            )
        children = {child.pid: child for child in multiprocessing.active_children()}
        if missing := [number for number, pid in started.pids().items() if pid not in children]:
            raise RankError(f"Rank {missing[0]} was killed as it started.")
        yield [children[started.pids()[number]] for number in range(count)]
    finally:
        ours = set(multiprocessing.active_children()) - others
        for worker in ours:
            worker.kill()
        for worker in ours:
            worker.join(5)  # one that is stuck in a driver cannot even be killed


@contextmanager
def _elastic_contained() -> Iterator[None]:
    """It installs signal handlers for good, and warns of that outside the main thread."""
    handlers = {stop: signal.getsignal(stop) for stop in (*STOP_SIGNALS, signal.SIGQUIT)}
    logger = logging.getLogger("torch.distributed.elastic.multiprocessing.api")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    except SignalException as stop:
        raise Stopped(stop.sigval) from None
    finally:
        logger.setLevel(level)
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)
