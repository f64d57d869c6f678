"""Starts workers on this machine, and starts them again when they die."""

from __future__ import annotations

import contextlib
import logging
import multiprocessing
import os
import socket
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from time import monotonic
from typing import Any

from farcall.rpc import timing
from farcall.rpc.codec import failures
from farcall.rpc.errors import WorkerLostError
from farcall.rpc.options import to_seconds
from farcall.rpc.startup.store import Location
from farcall.rpc.worker_info import WorkerInfo

from . import child
from .child import Post, Task
from .incarnation import Incarnation
from .noticeboard import Noticeboard
from .orphan_reaper import OrphanReaper, kill_marked, new_mark
from .pickling import PickledTask

log = logging.getLogger("farcall")

_GUARD = 'A script must start workers under `if __name__ == "__main__":`, since each of them imports it.'


def check_not_importing() -> None:
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise SystemExit(_GUARD)


def checked_restarts(max_restarts: int) -> int:
    if not isinstance(max_restarts, int) or max_restarts < 0:
        raise ValueError(f"`max_restarts` is how often each worker may be restarted, 0 or more, not {max_restarts!r}.")
    return max_restarts


@dataclass
class Worker:
    """One name, through all its lives."""

    name: str
    rank: int | str
    environment: dict[str, str] = field(default_factory=dict)
    life: Incarnation | None = None  # None between two.
    restarts: int = 0
    due: float = 0.0  # For the next life.
    pause: float = timing.FIRST_RESTART_PAUSE
    start_up: float = timing.NEVER  # How long its first life took to import the program.
    was_still_starting: bool = False
    furthest: int = -1  # The latest stage that any life has reached.
    is_over: bool = False
    has_died: bool = False  # For good.
    result: Any = None
    error: BaseException | None = None

    @property
    def stage(self) -> int:
        return -1 if self.life is None else self.life.stage


class Supervisor:
    """One thread calls everything but `wake`, and must outlast the workers."""

    def __init__(
        self,
        workers: Iterable[Worker],
        world_size: int | None,
        task: Task,
        max_restarts: int | None,
        store: Location,
        is_wanted_back: Callable[[Worker], bool],
    ) -> None:
        """With `max_restarts` None there are none, but the job is not told so: something else may restart a worker."""
        self.workers, self._world_size = list(workers), world_size
        self._options = task.options
        self._tasks = {each.name: PickledTask(task) for each in self.workers}
        self._max_restarts, self._is_wanted_back = max_restarts, is_wanted_back
        self._token = os.urandom(12).hex()
        self._key = task.options._key()
        self._bell, self._rope = socket.socketpair()
        self._rope.setblocking(False)
        self._warden = OrphanReaper()
        self._board = Noticeboard(store, self._key.secret, self._token, self.wake)

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._rope.send(b"\0")

    def running(self) -> list[Worker]:
        return [each for each in self.workers if not each.is_over]

    def step(self) -> list[Worker]:
        """Start the lives that are due, and `listen`."""
        for worker in self.running():
            if worker.life is None and worker.due <= monotonic():
                self._begin_life(worker)
        return self.listen(timing.SPAWN_POLL)

    def listen(self, longest: float) -> list[Worker]:
        """Wait for news, and act on it. Returns the workers that have now ended for good."""
        running = self.running()
        lives = [worker.life for worker in running if worker.life is not None]
        pauses = [worker.due - monotonic() for worker in running if worker.life is None]
        channels = [life.channel for life in lives if not life.is_over]
        if len(channels) < len(lives):  # One is to be restarted once it has exited, and has nothing more to say.
            longest = min(longest, timing.SPAWN_NEWS_OF_DEATH)
        if self._bell in wait([self._bell, *channels], max(min([longest, *pauses]), 0)):
            self._bell.recv(4096)
        self._kill_the_lost(lives)
        for life in lives:
            life.listen()
            if not life.is_over:
                life.let_exit()
        for worker in running:
            self._time_start_up(worker)
            worker.furthest = max(worker.furthest, worker.stage)
            if worker.life is not None and worker.life.is_over:
                self._conclude(worker, worker.life)
        return [worker for worker in running if worker.is_over]

    def _begin_life(self, worker: Worker) -> None:
        left = -1 if self._max_restarts is None else self._max_restarts - worker.restarts
        place = worker.name, worker.rank, self._world_size, worker.environment
        post = Post(*place, self._token, worker.restarts, left, new_mark(), worker.was_still_starting, self._key)
        self._warden.watch(post.mark)
        try:
            worker.life = life = Incarnation(post, self._tasks[worker.name])
            life.start()
        except Exception as error:
            if not worker.restarts or worker.life is None:
                raise
            worker.life.kill(f"it could not be started: {failures.describe(error)}")

    def _kill_the_lost(self, lives: list[Incarnation]) -> None:
        """A worker that is itself cut off reports all others as lost. So that counts only if this host was cut off."""
        while self._board.losses:
            loss = self._board.losses.popleft()
            for life in [each for each in lives if (each.post.name, each.post.life) == (loss.name, loss.life)]:
                if loss.is_eviction:
                    life.kill(loss.reason)
                elif self._world_size is None and self._board.cut_off_at > life.began:
                    life.kill(f"the job lost it while its host was cut off: {loss.reason}")

    def _time_start_up(self, worker: Worker) -> None:
        """The job cannot evict a life that hangs before it has joined."""
        if (life := worker.life) is None:
            return
        took, options = monotonic() - life.began, self._options
        if worker.furthest < child.STARTED <= life.stage:
            worker.start_up = took
        elif worker.restarts and life.stage < child.STARTED:
            impatience = to_seconds(options.unresponsive_timeout or 0, "unresponsive_timeout") or timing.NEVER
            limit = to_seconds(options.init_timeout, "init_timeout") or timing.NEVER
            if took > min(limit, impatience + timing.SLOWER_START_UP * worker.start_up):
                life.kill(f"it was still importing the program after {took:.0f} s")

    def _conclude(self, worker: Worker, life: Incarnation) -> None:
        has_bad_script = life.exit_code > 0 and worker.furthest < child.STARTED
        has_restarts = worker.restarts < (self._max_restarts or 0)
        if has_restarts and not has_bad_script and self._is_wanted_back(worker):
            if life.is_exiting:  # The next life may read the checkpoint that this one is writing.
                life.let_exit()
            else:
                self._plan_restart(worker, life)
            return
        worker.result, worker.error, worker.has_died = life.result, life.error, bool(life.death)
        if life.death:
            advice = f"It had not yet joined. {_GUARD}" if has_bad_script else "Its own output may say why."
            used_up = f" All {worker.restarts} restarts are used up." if worker.restarts and not has_restarts else ""
            info = WorkerInfo(worker.name, worker.rank if isinstance(worker.rank, int) else -1)
            worker.error = WorkerLostError(f"{_title(worker)} died ({life.death}).{used_up} {advice}", worker=info)
            _clear_away(life)
        self.give_up(worker)

    def _plan_restart(self, worker: Worker, life: Incarnation) -> None:
        if monotonic() - life.began >= timing.HEALTHY_LIFE:
            worker.pause = timing.FIRST_RESTART_PAUSE
        worker.restarts += 1
        how = f"died ({life.death})" if life.death else "has left the job" if life.error is None else "failed"
        log.warning(
            "%s %s. Restart %d of %d follows in %g s.%s",
            _title(worker),
            how,
            worker.restarts,
            self._max_restarts,
            worker.pause,
            "" if life.error is None else f" {failures.summary(life.error)}",
        )
        _clear_away(life)
        if life.stage >= child.READY:
            worker.was_still_starting = life.stage < child.DONE
        worker.life, worker.due = None, monotonic() + worker.pause
        worker.pause = min(2 * worker.pause, timing.LONGEST_RESTART_PAUSE)

    def give_up(self, worker: Worker) -> None:
        """Tell the job not to wait for its return."""
        worker.is_over = True
        if self._world_size is not None or worker.error is not None:  # Else a scheduler may be about to move it.
            self._board.post_end(worker.name)

    def _lives(self) -> list[Incarnation]:
        return [worker.life for worker in self.workers if worker.life is not None]

    def terminate_the_busy(self) -> None:
        """End the workers that are still at work. Those that are exiting are left to finish."""
        for worker in self.running():
            self.give_up(worker)
        for life in self._lives():
            life.listen()
        busy = [life for life in self._lives() if not (life.is_over or life.is_exiting)]
        for life in busy:
            life.terminate()
        _wait_for_exits(busy, timing.SPAWN_TERMINATE)
        for life in busy:
            life.kill("the job is over")

    def let_exit(self, is_called_off: Callable[[], bool] = lambda: False) -> None:
        """Wait for the workers that are exiting, for as long as they take."""
        while not is_called_off():
            exiting = [life for life in self._lives() if life.is_exiting]
            if not exiting:
                return
            for life in exiting:
                life.listen()
                life.let_exit()
            exiting[0].wait(timing.SPAWN_NEWS_OF_DEATH)

    def close(self, spare_subprocesses: bool = False) -> None:
        """With `spare_subprocesses`, those of workers that have ended by themselves are left running."""
        spared = [life for life in self._lives() if spare_subprocesses and life.has_reported and life.error is None]
        try:
            for worker in self.running():
                self.give_up(worker)
            for life in self._lives():
                life.terminate()
            _wait_for_exits(self._lives(), timing.SPAWN_TERMINATE)
        finally:
            for life in self._lives():
                life.close()
            kill_marked([life.post.mark for life in self._lives() if life not in spared])
            self._board.close()
            self._warden.close()
            self._bell.close()
            self._rope.close()


def _wait_for_exits(lives: list[Incarnation], seconds: float) -> None:
    deadline = monotonic() + seconds
    for life in lives:
        life.wait(deadline - monotonic())


def _clear_away(life: Incarnation) -> None:
    kill_marked([life.post.mark])
    life.close()


def _title(worker: Worker) -> str:
    return f"Worker {worker.name!r}" + (f" (rank {worker.rank})" if isinstance(worker.rank, int) else "")
