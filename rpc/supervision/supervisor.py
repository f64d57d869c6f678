"""Starts workers on this machine, and starts them again when they die."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import multiprocessing
import os
import socket
from collections.abc import Callable
from multiprocessing.connection import wait
from time import monotonic

from farcall.backends import forks
from farcall.backends.interrupts import Allowed, Deferred
from farcall.rpc import timing
from farcall.rpc.codec import failures
from farcall.rpc.options import to_seconds
from farcall.rpc.startup.launch import Launch
from farcall.rpc.startup.store import locate

from . import child
from .child import Assignment, ChildTask
from .endings import Endings
from .incarnation import GUARD_ADVICE, History, Incarnation
from .notice_exchange import NoticeExchange
from .orphan_reaper import OrphanReaper, hang_up_all, kill_marked
from .output import WorkerOutput
from .pickling import PickledTask
from .prompts import Prompts

log = logging.getLogger("farcall")


def check_not_importing() -> None:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise SystemExit(GUARD_ADVICE)


def check_restarts(max_restarts: int) -> None:
    if not isinstance(max_restarts, int) or max_restarts < 0:
        raise ValueError(f"`max_restarts` is how often each worker may be restarted, 0 or more, not {max_restarts!r}.")


class Supervisor:
    """Call `step` while `is_active`, then `wind_down`, and in any case `close`.

    One thread does that, and must outlast the workers. Any thread or signal handler may call `finish` and `abort`.
    """

    def __init__(
        self,
        assignments: list[Assignment],
        task: ChildTask,
        max_restarts: int | None,
        is_wanted_back: Callable[[Incarnation], bool],
    ) -> None:
        """With `max_restarts` None there are none, but the job is not told so: something else may restart a worker."""
        key = task.options._key()
        launch = Launch(os.urandom(12).hex(), restarts_left=-1 if max_restarts is None else max_restarts, key=key)
        # Each worker is here as its latest incarnation, which may have yet to start.
        self.workers = [Incarnation(each._replace(launch=launch), History(PickledTask(task))) for each in assignments]
        self.is_finishing = False
        self._is_aborted = False
        self._deadline = timing.NEVER
        self._options = task.options
        self._is_wanted_back = is_wanted_back
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._reaper = OrphanReaper()
        self.endings = Endings(launch.launcher)
        self.prompts = Prompts(key.secret)
        self._output = WorkerOutput(self.prompts.show)
        self._notices = NoticeExchange(locate(task.options.init_method), key.secret, launch.launcher, self._wake)

    def finish(self, seconds: float = timing.NEVER) -> None:
        """Have the workers call `shutdown`, and restart none. The steps end after that long at the latest."""
        self._deadline = min(self._deadline, monotonic() + seconds)
        self.is_finishing = True
        self._wake()

    def abort(self) -> None:
        """End the steps, and the wait for exits."""
        self._is_aborted = True
        self._wake()

    def _wake(self) -> None:
        with contextlib.suppress(OSError):
            self._wake_writer.send(b"\0")

    def running(self) -> list[Incarnation]:
        return [each for each in self.workers if not each.is_last]

    def is_active(self) -> bool:
        return bool(self.running()) and not self._is_aborted and monotonic() < self._deadline

    def step(self) -> list[tuple[Incarnation, BaseException]]:
        """Wait for news, and act on it. Returns the workers that have now failed for good, with their errors."""
        running = self.running()
        for worker in running:
            if worker.began == timing.NEVER and worker.due <= monotonic():
                self._start(worker)
        pauses = [each.due - monotonic() for each in running if each.began == timing.NEVER]
        self.listen(min([timing.SPAWN_POLL, *pauses]))
        for worker in running:
            if worker.is_over:
                self._conclude(worker)
            else:
                worker.let_exit()
        failed = [(each, each.error) for each in running if each.is_last and each.error is not None]
        if self.is_finishing:
            self._allow_shutdowns()
        return failed

    def listen(self, longest: float) -> None:
        channels = [each.channel for each in self.workers if each.channel is not None and not each.is_over]
        if self._wake_reader in wait([self._wake_reader, *channels], max(longest, 0)):
            self._wake_reader.recv(4096)
        self._kill_the_lost()
        for worker in self.workers:
            was_over = worker.is_over
            worker.listen()
            if worker.is_over and not was_over:
                self.endings.add(worker.name, worker.assignment.launch.restarts, worker.death)
            self._kill_if_stuck_in_imports(worker)

    def _start(self, worker: Incarnation) -> None:
        with Deferred():  # Or `close` might not know of a process that has started.
            self._reaper.watch(worker.mark)
            try:
                worker.start(self._output, self.endings)
            except Exception as error:
                if not worker.assignment.launch.restarts:
                    raise
                worker.kill(f"it could not be started: {failures.describe(error)}")

    def _kill_the_lost(self) -> None:
        """A worker that is cut off reports all others as lost, so a loss counts only if this host was cut off."""
        while self._notices.losses:
            loss = self._notices.losses.popleft()
            for worker in self.running():
                if worker.name != loss.name or worker.assignment.launch.restarts != loss.restarts:
                    continue
                if loss.is_eviction:
                    worker.kill(loss.reason)
                elif worker.assignment.world_size is None and self._notices.cut_off_at > worker.began:
                    worker.kill(f"the job lost it while its host was cut off: {loss.reason}")

    def _kill_if_stuck_in_imports(self, worker: Incarnation) -> None:
        """The job cannot evict a worker that hangs before it has joined, so that is done here."""
        if worker.assignment.launch.restarts and worker.stage < child.STARTED:
            unresponsive = to_seconds(self._options.unresponsive_timeout or 0, "unresponsive_timeout") or timing.NEVER
            limit = to_seconds(self._options.init_timeout, "init_timeout") or timing.NEVER
            took = monotonic() - worker.began
            if took > min(limit, unresponsive + timing.SLOWER_START_UP * worker.history.import_time):
                worker.kill(f"it was still importing the program after {took:.0f} s")

    def _conclude(self, worker: Incarnation) -> None:
        may_restart = worker.assignment.launch.restarts_left > 0 and not worker.has_bad_script
        if self.is_finishing or self._is_aborted or not (may_restart and self._is_wanted_back(worker)):
            if worker.death:
                _clean_up(worker)
            self._give_up(worker)
        elif worker.is_exiting:  # The next one may read the checkpoint that this one is writing.
            worker.let_exit()
        else:
            self._plan_restart(worker)

    def _plan_restart(self, worker: Incarnation) -> None:
        history = worker.history
        if monotonic() - worker.began >= timing.HEALTHY_UPTIME:
            history.pause = timing.FIRST_RESTART_PAUSE
        launch = worker.assignment.launch
        launch = dataclasses.replace(launch, restarts=launch.restarts + 1, restarts_left=launch.restarts_left - 1)
        how = "has left the job" if worker.error is None else "failed"
        log.warning(
            "Worker %s %s. Restart %d of %d follows in %g s.%s",
            worker.assignment.title,
            f"died ({worker.death})" if worker.death else how,
            launch.restarts,
            launch.restarts + launch.restarts_left,
            history.pause,
            "" if worker.error is None or worker.death else f" {failures.summary(worker.error)}",
        )
        _clean_up(worker)
        assignment = worker.assignment._replace(launch=launch)
        if worker.stage >= child.READY:
            assignment = assignment._replace(was_still_starting=worker.stage < child.DONE)
        self.workers[self.workers.index(worker)] = Incarnation(assignment, history, monotonic() + history.pause)
        history.pause = min(2 * history.pause, timing.LONGEST_RESTART_PAUSE)

    def _allow_shutdowns(self) -> None:
        for worker in self.running():
            if worker.stage >= child.JOINED:
                worker.allow_shutdown()
            else:
                self._give_up(worker)
                worker.kill("the job is over")

    def _give_up(self, worker: Incarnation) -> None:
        """Tell the job not to wait for its return, unless a scheduler may be about to move it."""
        worker.is_last = True
        if worker.assignment.world_size is not None or worker.error is not None:
            self._notices.post_end(worker.name)

    def _terminate(self, workers: list[Incarnation]) -> None:
        """Give up all workers, ask these to end, and wait a little for that."""
        for worker in self.running():
            self._give_up(worker)
        for worker in workers:
            worker.terminate()
        deadline = monotonic() + timing.SPAWN_TERMINATE
        with Allowed():
            for worker in workers:
                worker.wait(deadline - monotonic())

    def wind_down(self) -> None:
        """End the workers that are still at work, and wait for those that are exiting, for as long as they take."""
        if self._is_aborted:
            return
        self.listen(0)
        busy = [each for each in self.workers if not (each.is_over or each.is_exiting)]
        self._terminate(busy)
        for worker in busy:
            worker.kill("the job is over")
        while not self._is_aborted:
            exiting = [each for each in self.workers if each.is_exiting]
            if not exiting:
                return
            for worker in exiting:
                worker.listen()
                worker.let_exit()
            exiting[0].wait(timing.SPAWN_POLL)

    def close(self, spare_subprocesses: bool = False) -> None:
        """With `spare_subprocesses`, those of workers that have ended by themselves are left running."""
        with Deferred():
            spared = [each for each in self.workers if spare_subprocesses and each.has_reported and each.error is None]
            try:
                self._terminate(self.workers)
            finally:
                for worker in self.workers:
                    worker.close()
                kill_marked([each.mark for each in self.workers if each not in spared])
                self._output.close()
                self.endings.close()
                self._notices.close()
                self._reaper.close()
                self._wake_reader.close()
                self._wake_writer.close()


def _clean_up(worker: Incarnation) -> None:
    kill_marked([worker.mark])
    worker.close()


forks.in_child.append(hang_up_all)
