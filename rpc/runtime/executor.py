"""The threads that poll the backend and run what it delivers.

The thread that polled runs the tasks itself, since a hand-off costs more than a small call. Meanwhile nobody polls. So
a thread that expects to take long first steps aside, which rouses another, or the clock does so for it.

The number of functions that run at once is limited. By default, threads that seem to be blocked stop counting. A limit
that the program gave is strict, and `ThreadLimit` keeps it. If that is one, the first runner is the *home* of all
functions. Others serve them only after a *spill*, while the home waits, which lasts until the queues are empty.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

from torch import cuda, init_num_threads

from farcall.backends.locks import locked
from farcall.rpc import streams, timing

from . import modes
from .clock import Clock
from .runner import Runner, Task, has_child_processes
from .stalls import Stall, Triage
from .thread_limit import ThreadLimit, Usage
from .threads import NoRoomForThreadError, has_room_for_thread, start_thread
from .waits import local

log = logging.getLogger("farcall")

_TAKING: Task = (id, None)
_SPARE_THREADS = 2  # Beyond the hard limit, for polling and for urgent tasks.


class Polled(Protocol):
    """What the executor uses of a backend."""

    def poll(self, expect_more: bool = False) -> None: ...
    def wake(self) -> None: ...
    def flush(self) -> None: ...


class Executor:
    """The deques and sets are changed by single operations, which the GIL keeps whole. `lock` guards parking."""

    def __init__(
        self,
        backend: Polled,
        clock: Clock,
        soft_limit: int,
        hard_limit: int,
        on_new_thread: Callable[[], object] = lambda: None,
        is_strict: bool = False,
    ) -> None:
        self._backend, self._clock, self._on_new_thread = backend, clock, on_new_thread
        self._soft_limit, self.max_threads = soft_limit, max(hard_limit, soft_limit)
        self.hard_limit = self.max_threads  # Or fewer, while the system has no more to give.
        self._try_threads_at = timing.NEVER
        self._reserve = max(self.hard_limit // 8, 1)
        self.urgent: deque[Task] = deque()  # Replies and bookkeeping, which no limit holds up.
        self.nested: deque[Task] = deque()  # Work that other calls wait for.
        self.plain: deque[Task] = deque()
        self.refuse: Callable[[Task], bool] = lambda task: False  # Ends a task that cannot have a thread, if it can.
        self.runners: set[Runner] = set()
        self.lock = threading.RLock()
        self._poll_lock = threading.Lock()
        self._parked: list[Runner] = []
        self._prompt: set[Runner] = set()  # Those that will look for work in a moment.
        self._counted: dict[Runner, None] = {}  # Those that count against the soft limit, oldest first.
        self._strict = ThreadLimit(soft_limit, self._counted) if is_strict else None
        self._home: Runner | None = None
        self._only: Runner | None = None  # The home, except during a spill.
        self._polls = self._polls_at_tick = self._taken = self._finished = self._finished_at_tick = 0
        self.has_served = self.flush_due = self.is_stopped = self._poll_due = False
        self._stall: Stall | None = None
        self._searched_at = 0.0
        clock.tickers.append(self._tick)

    def start(self) -> None:
        self._rouse()

    def submit(self, queue: deque[Task], action: Callable[[Any], object], argument: object) -> None:
        queue.append((action, argument))
        if not self._prompt:
            strand = local.strand
            if strand.is_interruptible:  # Ctrl-C must not strike in the middle of rousing a thread.
                self._backend.wake()
            elif strand not in self.runners or strand.task is not None:
                self._cover()
        if self._clock.asleep:
            self._clock.ring()

    def flush_soon(self) -> None:
        """Frames were held back, and their sender may never come by again."""
        self.flush_due = True
        self._backend.wake()

    def has_more(self) -> bool:
        """Whether the calling thread will shortly run another task, and flush after it."""
        return local.strand in self._prompt if self.plain or self.urgent or self.nested else False

    def step_aside(self) -> None:
        """The calling runner is about to take long."""
        self._prompt.discard(local.strand)
        self._backend.flush()
        self._cover()

    def _before_waiting(self, runner: Runner, keep_place: bool) -> None:
        if not keep_place and len(self.runners) < self.hard_limit // 2:
            self._set_aside(runner)
        self.step_aside()

    def _set_aside(self, runner: Runner) -> None:
        if self._strict is None:
            self._counted.pop(runner, None)
        else:
            self._strict.set_aside(runner)

    def _is_below_hard_limit(self) -> bool:
        return sum(runner.task is not None for runner in list(self.runners)) < self.hard_limit

    def _may_serve(self, runner: Runner | None) -> bool:
        """Whether a runner may take a task that the limits apply to."""
        if len(self._counted) >= self._soft_limit or (self._strict is not None and not self._strict.has_room()):
            return False
        if (only := self._only) is not None:
            return only is runner
        return len(self.runners) <= self.hard_limit or self._is_below_hard_limit()

    def _cover(self) -> None:
        """See to it that some thread runs what can run, and that one polls."""
        if self._only is not None and (self.plain or self.nested):
            self._call_home(self._only)
        if not self._prompt and (
            self.urgent or not self._poll_lock.locked() or ((self.plain or self.nested) and self._may_serve(None))
        ):
            self._rouse()

    def _call_home(self, home: Runner) -> bool:
        """Tasks are queued for the home. Returns whether it was parked, and now comes to run them and then to poll."""
        if home.task is not None:
            if self.nested and home.waiting_on is not None and home.has_own_call_open():
                self._only = None
            return False
        with self.lock:
            if is_parked := home in self._parked:
                self._unpark(home)
        if not is_parked and home not in self._prompt:
            self._backend.wake()
        return is_parked

    def _end_spill_if_drained(self) -> None:
        if not (self.plain or self.nested):
            self._only = self._home

    def _unpark(self, runner: Runner) -> None:
        self._parked.remove(runner)
        runner.since = monotonic()
        self._prompt.add(runner)
        runner.alarm.release()

    def _rouse(self) -> None:
        if (runner := self._unpark_or_add()) is None:
            return
        try:
            start_thread(runner.thread, is_vital=len(self.runners) <= 2)  # One to run and one to poll.
        except RuntimeError as error:
            self.runners.discard(runner)
            self._prompt.discard(runner)
            self._make_do(is_short_of_memory=isinstance(error, NoRoomForThreadError))

    def _make_do(self, is_short_of_memory: bool) -> None:
        self.hard_limit = max(len(self.runners) - _SPARE_THREADS, 1)
        self._try_threads_at = 0.0 if is_short_of_memory else monotonic() + timing.RETRY_THREADS

    @locked
    def _unpark_or_add(self) -> Runner | None:
        if self.is_stopped:
            return None
        if self._parked:
            self._unpark(self._parked[-1])
            return None
        if len(self.runners) >= self.hard_limit + _SPARE_THREADS:
            self._backend.wake()
            return None
        runner = Runner(self._work, self._before_waiting, None if self._strict is None else self._strict.resume)
        if self._strict is not None and self._soft_limit == 1 and self._home is None:
            self._home = self._only = runner
        self.runners.add(runner)
        self._prompt.add(runner)
        return runner

    def _work(self, me: Runner) -> None:
        me.attach()
        self._on_new_thread()
        with (thread_modes := modes.ThreadModes()):
            while not self.is_stopped:
                try:
                    self._run_tasks(me, thread_modes)
                    self._prompt.discard(me)
                    self.flush_due = False
                    self._backend.flush()
                    relieved = False
                    if self.plain or self.nested:
                        relieved = (only := self._only) is not None and only is not me and self._call_home(only)
                        if self._may_serve(me):
                            continue
                    if not self.urgent and (relieved or not self._poll()) and not self._park(me):
                        break
                except BaseException:  # A runner that ended here would leave the worker deaf.
                    log.exception("farcall's executor failed; please report this.")
        self.runners.discard(me)

    def _run_tasks(self, me: Runner, thread_modes: modes.ThreadModes) -> None:
        urgent, nested, plain, counted = self.urgent, self.nested, self.plain, self._counted
        while not self.is_stopped:
            if urgent:
                queue = urgent
            elif (plain or nested) and self._may_serve(me):
                self._taken += 1
                queue = nested if nested and (not plain or self._taken & 7) else plain
                if self._strict is None:
                    counted[me] = None
                elif not self._strict.begin(me):
                    return
                if not me.has_default_modes and not modes.are_default():
                    thread_modes.reset(keep_function_modes=True)
                init_num_threads()  # `torch.set_num_threads` reaches only the thread that calls it.
            else:
                return
            self._prompt.add(me)
            me.since = monotonic()
            me.task = _TAKING  # So that a look at `queued` and `running` never finds the task in neither.
            try:
                try:
                    me.task = queue.popleft()
                except IndexError:
                    continue
                if self._only is not self._home:
                    self._end_spill_if_drained()
                me.task[0](me.task[1])
            finally:
                me.task = None
                if me.errands:  # Nobody asks about those of an earlier task.
                    me.errands = {}
                if self._only is not self._home:
                    self._end_spill_if_drained()
                if queue is not urgent:
                    if self._strict is None:
                        counted.pop(me, None)
                    else:
                        self._strict.leave(me)
                    self._finished += 1
                    if not modes.are_default():
                        thread_modes.reset(keep_function_modes=True)
                    if cuda._initialized:
                        streams.switch_to(())
                me.has_default_modes = queue is not urgent  # Urgent tasks seldom run user code, and come by thousands.
            if self._poll_due:
                self._poll_due = False
                self._poll(wait=False)

    def _poll(self, wait: bool = True) -> bool:
        if not self._poll_lock.acquire(False):
            return False
        try:
            self._polls += 1
            if not wait:
                self._backend.wake()
            if not self.is_stopped:
                expect_more, self.has_served = self.has_served and wait and not self._counted, False
                self._backend.poll(expect_more)
        finally:
            self._poll_lock.release()
        if self._clock.asleep and (self.urgent or self.plain or self.nested):
            self._clock.ring()
        return True

    def _park(self, me: Runner) -> bool:
        """Returns False if the thread should end."""
        with self.lock:
            if self.is_stopped or (me is self._only and (self.plain or self.nested) and self._may_serve(me)):
                return True
            self._parked.append(me)
        if me.alarm.acquire(timeout=timing.IDLE_RUNNER):
            return True
        if me is not self._home and not has_child_processes():
            with self.lock:
                if me in self._parked:
                    self._parked.remove(me)
                    self.runners.discard(me)
                    return False
        return me.alarm.acquire()

    def _tick(self, now: float) -> float:
        if not has_room_for_thread():  # By the time that one is refused, none may be left to poll.
            self._make_do(is_short_of_memory=True)
        elif now >= self._try_threads_at:
            self._try_threads_at = timing.NEVER
            self.hard_limit = self.max_threads
        overdue = False
        for runner in list(self._prompt):
            if now - runner.since > (timing.OVERDUE_WAKING if runner.task is None else timing.OVERDUE_IN_TASK):
                self._prompt.discard(runner)
                overdue = True
        polled, self._polls_at_tick = self._polls != self._polls_at_tick, self._polls
        unattended = not self._poll_lock.locked()
        if unattended and not polled:
            self._poll_due = True
        queued = bool(self.plain or self.nested)
        if not queued or self._finished != self._finished_at_tick:
            self._finished_at_tick, self._stall = self._finished, None
        elif self._stall is None:
            self._stall = Stall(now)
        elif self._stall.is_due(now, is_brief=self._strict is not None):
            self._relieve(self._stall, now)
        self._backend.flush()
        if self.urgent or queued or overdue or not polled:
            self._cover()
        return now if polled or unattended or queued or self.urgent or self._prompt else timing.NEVER

    def _relieve_home(self, home: Runner, usage: Usage, stalled_for: float) -> None:
        """A wait that is for no call of its own gets longer, since functions may need the home's very thread."""
        assert self._strict is not None
        self._strict.set_aside_one_that_waits(usage)
        if home not in self._counted and (home.has_own_call_open() or stalled_for >= timing.HOME_STALL):
            self._only = None

    def _relieve(self, stall: Stall, now: float) -> None:
        """Threads may be blocked where farcall cannot see, so one at a time they stop counting."""
        busy = [runner for runner in list(self.runners) if runner.task is not None]
        usage = stall.usage_since_last_asked(busy if self._strict is not None else [])
        if self._only is not None and self._only.task is not None:
            self._relieve_home(self._only, usage, now - max(stall.began, self._only.since))
            return
        free = self.hard_limit - len(busy)
        waiters = [runner for runner in busy if runner.waits_for_value()] if free <= self._reserve else []
        if free > 0 and not waiters:
            if self._strict is not None:
                self._strict.set_aside_one_that_waits(usage)
            else:
                for runner in list(self._counted)[:1]:
                    self._counted.pop(runner, None)
            return
        if now - self._searched_at < self.queued() * timing.QUEUE_SEARCH_PER_CALL:
            return
        self._searched_at, triage = now, Triage(busy, waiters)
        if free > 0:  # The last threads are not for calls that would only wait for values too.
            for task in self._take_out(lambda task, _: triage.may_help(task), most=free):
                self.urgent.append((self._run_from_reserve, task))
        else:
            for task in self._take_out(
                lambda task, nested: stall.gives_up_on(task, triage.may_wait(task, nested), now)
            ):
                if not self.refuse(task):
                    self.nested.append(task)

    def _run_from_reserve(self, task: Task) -> None:
        me = local.strand
        assert isinstance(me, Runner)
        init_num_threads()
        try:
            if self._strict is not None:
                self.step_aside()
                self._strict.wait_for_place(me)
            with modes.Using():
                task[0](task[1])
        finally:
            if self._strict is not None:
                self._strict.leave(me)

    def _take_out(self, is_chosen: Callable[[Task, bool], bool], most: int | None = None) -> list[Task]:
        taken: list[Task] = []
        for queue in (self.nested, self.plain):
            for _ in range(len(queue)):
                try:
                    task = queue.popleft()
                except IndexError:
                    break
                (taken if len(taken) != most and is_chosen(task, queue is self.nested) else queue).append(task)
        return taken

    def queued(self) -> int:
        return len(self.urgent) + len(self.nested) + len(self.plain)

    def running(self) -> list[Task]:
        return [task for runner in list(self.runners) if (task := runner.task) is not None]

    def stop(self) -> None:
        """When this returns, no thread polls or ever will. Tasks that are running are left to run."""
        self._release_parked()
        if self._strict is not None:
            self._strict.close()
        self._backend.wake()
        self._poll_lock.acquire()

    @locked
    def _release_parked(self) -> None:
        self.is_stopped = True
        while self._parked:
            self._parked.pop().alarm.release()

    def abandon_queued(self) -> list[Task]:
        tasks: list[Task] = []
        for queue in (self.urgent, self.nested, self.plain):
            with contextlib.suppress(IndexError):
                while True:
                    tasks.append(queue.popleft())
        return tasks

    def join(self) -> None:
        deadline = monotonic() + timing.CLOSING_FUNCTIONS
        for runner in list(self.runners):
            if runner is not local.strand and runner.thread.is_alive():
                runner.thread.join(max(deadline - monotonic(), 0) if runner.task else timing.CLOSING_RUNNERS)
