"""Starts workers on this machine, and starts them again when they die."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import socket
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from time import monotonic
from typing import Any

from farcall.backends import forks
from farcall.backends.interrupts import Allowed, Deferred
from farcall.rpc import timing
from farcall.rpc.codec import failures
from farcall.rpc.errors import WorkerLostError
from farcall.rpc.options import to_seconds
from farcall.rpc.startup.launch import Launch
from farcall.rpc.startup.store import Location
from farcall.rpc.worker_info import WorkerInfo

from . import child
from .child import Assignment, ChildTask
from .incarnation import Incarnation
from .notice_exchange import NoticeExchange
from .orphan_reaper import OrphanReaper, hang_up_all, kill_marked, new_mark
from .pickling import PickledTask

log = logging.getLogger("farcall")

_GUARD = 'A script must start workers under `if __name__ == "__main__":`, since each of them imports it.'


def check_not_importing() -> None:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise SystemExit(_GUARD)


def check_restarts(max_restarts: int) -> None:
    if not isinstance(max_restarts, int) or max_restarts < 0:
        raise ValueError(f"`max_restarts` is how often each worker may be restarted, 0 or more, not {max_restarts!r}.")


@dataclass
class SupervisedWorker:
    """One name, through all its incarnations."""

    name: str
    rank: int | str
    environment: dict[str, str] = field(default_factory=dict)
    incarnation: Incarnation | None = None  # None while it waits for a restart.
    restarts: int = 0
    due: float = 0.0  # When the next incarnation is to start.
    pause: float = timing.FIRST_RESTART_PAUSE
    start_up: float = timing.NEVER  # How long the first incarnation took to import the program.
    was_still_starting: bool = False
    furthest: int = -1  # The latest stage that any incarnation has reached.
    is_over: bool = False
    has_died: bool = False  # And will not be restarted.
    result: Any = None
    error: BaseException | None = None

    @property
    def stage(self) -> int:
        incarnation = self.incarnation  # It is read once, since another thread may be asking.
        return -1 if incarnation is None else incarnation.stage

    @property
    def title(self) -> str:
        return f"Worker {child.title(self.name, self.rank)}"


class Supervisor:
    """One thread calls everything but `wake`, and must outlast the workers."""

    def __init__(
        self,
        workers: list[SupervisedWorker],
        world_size: int | None,
        task: ChildTask,
        max_restarts: int | None,
        store: Location,
        is_wanted_back: Callable[[SupervisedWorker], bool],
    ) -> None:
        """With `max_restarts` None there are none, but the job is not told so: something else may restart a worker."""
        self._workers = workers
        self._world_size = world_size
        self._options = task.options
        self._tasks = {each.name: PickledTask(task) for each in self._workers}
        self._max_restarts = max_restarts
        self._is_wanted_back = is_wanted_back
        self._token = os.urandom(12).hex()
        self._key = task.options._key()
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._reaper = OrphanReaper()
        self._notices = NoticeExchange(store, self._key.secret, self._token, self.wake)

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._wake_writer.send(b"\0")

    def running(self) -> list[SupervisedWorker]:
        return [each for each in self._workers if not each.is_over]

    def step(self) -> list[SupervisedWorker]:
        """Start the incarnations that are due, and `listen`."""
        for worker in self.running():
            if worker.incarnation is None and worker.due <= monotonic():
                self._start_incarnation(worker)
        return self.listen(timing.SPAWN_POLL)

    def listen(self, longest: float) -> list[SupervisedWorker]:
        """Wait for news, and act on it. Returns the workers that have now ended for good."""
        running = self.running()
        incarnations = [worker.incarnation for worker in running if worker.incarnation is not None]
        pauses = [worker.due - monotonic() for worker in running if worker.incarnation is None]
        channels = [each.channel for each in incarnations if not each.is_over]
        if self._wake_reader in wait([self._wake_reader, *channels], max(min([longest, *pauses]), 0)):
            self._wake_reader.recv(4096)
        self._kill_the_lost()
        for incarnation in incarnations:
            incarnation.listen()
            if not incarnation.is_over:
                incarnation.let_exit()
        for worker in running:
            self._time_start_up(worker)
            worker.furthest = max(worker.furthest, worker.stage)
            if worker.incarnation is not None and worker.incarnation.is_over:
                self._conclude(worker, worker.incarnation)
        return [worker for worker in running if worker.is_over]

    def _start_incarnation(self, worker: SupervisedWorker) -> None:
        launch = Launch(
            self._token,
            worker.restarts,
            restarts_left=-1 if self._max_restarts is None else self._max_restarts - worker.restarts,
            key=self._key,
            lowest_rank=1,  # The program that these workers serve may come later, and ask for rank 0.
        )
        mark = new_mark()
        assignment = Assignment(
            worker.name, worker.rank, self._world_size, worker.environment, launch, mark, worker.was_still_starting
        )
        with Deferred():  # Or `close` might not know of a process that has started.
            self._reaper.watch(mark)
            worker.incarnation = Incarnation(assignment, self._tasks[worker.name])
            try:
                worker.incarnation.start()
            except Exception as error:
                if not worker.restarts:
                    raise
                worker.incarnation.kill(f"it could not be started: {failures.describe(error)}")

    def _kill_the_lost(self) -> None:
        """A worker that is cut off reports all others as lost, so a loss counts only if this host was cut off."""
        while self._notices.losses:
            loss = self._notices.losses.popleft()
            for worker in self.running():
                incarnation = worker.incarnation
                if incarnation is None or worker.name != loss.name or worker.restarts != loss.restarts:
                    continue
                if loss.is_eviction:
                    incarnation.kill(loss.reason)
                elif self._world_size is None and self._notices.cut_off_at > incarnation.began:
                    incarnation.kill(f"the job lost it while its host was cut off: {loss.reason}")

    def _time_start_up(self, worker: SupervisedWorker) -> None:
        """The job cannot evict a worker that hangs before it has joined, so that is done here."""
        incarnation = worker.incarnation
        if incarnation is None:
            return
        took = monotonic() - incarnation.began
        if worker.furthest < child.STARTED <= incarnation.stage:
            worker.start_up = took
        elif worker.restarts and incarnation.stage < child.STARTED:
            unresponsive = to_seconds(self._options.unresponsive_timeout or 0, "unresponsive_timeout") or timing.NEVER
            limit = to_seconds(self._options.init_timeout, "init_timeout") or timing.NEVER
            if took > min(limit, unresponsive + timing.SLOWER_START_UP * worker.start_up):
                incarnation.kill(f"it was still importing the program after {took:.0f} s")

    def _conclude(self, worker: SupervisedWorker, incarnation: Incarnation) -> None:
        has_bad_script = incarnation.exit_code > 0 and worker.furthest < child.STARTED
        has_restarts = worker.restarts < (self._max_restarts or 0)
        if has_restarts and not has_bad_script and self._is_wanted_back(worker):
            if incarnation.is_exiting:  # The next one may read the checkpoint that this one is writing.
                incarnation.let_exit()
            else:
                self._plan_restart(worker, incarnation)
            return
        worker.result = incarnation.result
        worker.error = incarnation.error
        if incarnation.death:
            worker.has_died = True
            advice = f"It had not yet joined. {_GUARD}" if has_bad_script else "Its own output may say why."
            used_up = f" All {worker.restarts} restarts are used up." if worker.restarts and not has_restarts else ""
            info = WorkerInfo(worker.name, worker.rank if isinstance(worker.rank, int) else -1)
            worker.error = WorkerLostError(f"{worker.title} died ({incarnation.death}).{used_up} {advice}", worker=info)
            _clean_up(incarnation)
        self.give_up(worker)

    def _plan_restart(self, worker: SupervisedWorker, incarnation: Incarnation) -> None:
        if monotonic() - incarnation.began >= timing.HEALTHY_UPTIME:
            worker.pause = timing.FIRST_RESTART_PAUSE
        worker.restarts += 1
        how = "has left the job" if incarnation.error is None else "failed"
        log.warning(
            "%s %s. Restart %d of %d follows in %g s.%s",
            worker.title,
            f"died ({incarnation.death})" if incarnation.death else how,
            worker.restarts,
            self._max_restarts,
            worker.pause,
            "" if incarnation.error is None else f" {failures.summary(incarnation.error)}",
        )
        _clean_up(incarnation)
        if incarnation.stage >= child.READY:
            worker.was_still_starting = incarnation.stage < child.DONE
        worker.incarnation = None
        worker.due = monotonic() + worker.pause
        worker.pause = min(2 * worker.pause, timing.LONGEST_RESTART_PAUSE)

    def give_up(self, worker: SupervisedWorker) -> None:
        """Tell the job not to wait for its return."""
        worker.is_over = True
        if self._world_size is not None or worker.error is not None:  # Else a scheduler may be about to move it.
            self._notices.post_end(worker.name)

    def _incarnations(self) -> list[Incarnation]:
        return [worker.incarnation for worker in self._workers if worker.incarnation is not None]

    def terminate_the_busy(self) -> None:
        """End the workers that are still at work. Those that are exiting are left to finish."""
        for worker in self.running():
            self.give_up(worker)
        for incarnation in self._incarnations():
            incarnation.listen()
        busy = [each for each in self._incarnations() if not (each.is_over or each.is_exiting)]
        for incarnation in busy:
            incarnation.terminate()
        _wait_for_exits(busy, timing.SPAWN_TERMINATE)
        for incarnation in busy:
            incarnation.kill("the job is over")

    def let_exit(self, is_called_off: Callable[[], bool] = lambda: False) -> None:
        """Wait for the workers that are exiting, for as long as they take."""
        while not is_called_off():
            exiting = [each for each in self._incarnations() if each.is_exiting]
            if not exiting:
                return
            for incarnation in exiting:
                incarnation.listen()
                incarnation.let_exit()
            exiting[0].wait(timing.SPAWN_POLL)

    def close(self, spare_subprocesses: bool = False) -> None:
        """With `spare_subprocesses`, those of workers that have ended by themselves are left running."""
        with Deferred():
            incarnations = self._incarnations()
            spared = [each for each in incarnations if spare_subprocesses and each.has_reported and each.error is None]
            for worker in self.running():
                self.give_up(worker)
            for incarnation in incarnations:
                incarnation.terminate()
            try:
                with Allowed():
                    _wait_for_exits(incarnations, timing.SPAWN_TERMINATE)
            finally:
                for incarnation in incarnations:
                    incarnation.close()
                kill_marked([each.assignment.mark for each in incarnations if each not in spared])
                self._notices.close()
                self._reaper.close()
                self._wake_reader.close()
                self._wake_writer.close()


def _wait_for_exits(incarnations: list[Incarnation], seconds: float) -> None:
    deadline = monotonic() + seconds
    for incarnation in incarnations:
        incarnation.wait(deadline - monotonic())


def _clean_up(incarnation: Incarnation) -> None:
    kill_marked([incarnation.assignment.mark])
    incarnation.close()


forks.in_child.append(hang_up_all)
