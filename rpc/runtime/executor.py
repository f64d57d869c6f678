"""The threads that poll the backend and run what it delivers.

The thread that polled runs the tasks itself, since passing a task to another thread costs more than a small call.
Meanwhile nobody polls. So a thread that expects to take long first hands off polling, which wakes another. If it takes
long without warning, the timer thread does that for it.

The number of functions that run at once is limited. By default, threads that seem to be blocked stop counting. A limit
that the program gave is strict, and `ThreadLimit` keeps it. If that limit is one, all functions run on one *pinned*
thread. While that waits, they *overflow* to the other threads until the queues are empty.
"""

from __future__ import annotations

import logging
import threading
from collections import deque
from collections.abc import Callable
from time import monotonic
from typing import Any, Final

from torch import cuda, init_num_threads

from farcall.backends.base import Backend
from farcall.backends.interrupts import CriticalSection, Deferred
from farcall.rpc import streams, timing

from . import modes
from .exits import has_child_processes
from .pool_thread import PoolThread, Task
from .stalls import Stall, Triage
from .thread_limit import ThreadLimit
from .threads import NoRoomForThreadError, has_room_for_thread, start_thread
from .timer_thread import TimerThread
from .waits import ThreadState, this_thread

log = logging.getLogger("farcall")

_SPARE_THREADS: Final = 2  # Beyond the hard limit, for polling and for urgent tasks.
_PLAIN_TASK_EVERY: Final = 8  # Nested tasks go first, but must not starve the others.


class Executor:
    """`lock` guards parking, and taking a task from its queue.

    Whether to wake a thread is decided without the lock, on a view that may be a moment old. A needless waking does no
    harm, and a missed one is made up for by the next tick.
    """

    def __init__(
        self,
        backend: Backend,
        timer: TimerThread,
        soft_limit: int,
        hard_limit: int,
        on_new_thread: Callable[[], object],
        refuse: Callable[[Task], bool],
        is_strict: bool,
    ) -> None:
        """`refuse` ends a task that cannot have a thread, or returns False if the task has to stay."""
        self._backend = backend
        self._timer = timer
        self._on_new_thread = on_new_thread
        self._refuse = refuse
        self.lock = threading.RLock()
        self.is_stopped = False

        self.urgent: deque[Task] = deque()  # Replies and bookkeeping, which no limit holds up.
        self.nested: deque[Task] = deque()  # Work that other calls wait for.
        self.plain: deque[Task] = deque()
        self._batched: deque[Task] = deque()
        self._is_batch_queued = False
        self._taken = 0
        self._finished = 0
        self._finished_at_tick = 0

        self.threads: set[PoolThread] = set()
        self._parked: list[PoolThread] = []
        self._available: set[ThreadState] = set()  # Those that will look for work in a moment.
        self._counted: dict[PoolThread, None] = {}  # Those that count against the soft limit, oldest first.
        self._pinned: PoolThread | None = None
        self._only: PoolThread | None = None  # The pinned thread, except during an overflow.

        self._soft_limit = soft_limit
        self.max_threads = max(hard_limit, soft_limit)
        self.hard_limit = self.max_threads  # Or fewer, while the system has no more to give.
        self._reserve = max(self.hard_limit // 8, 1)
        self._strict = ThreadLimit(soft_limit, self._counted) if is_strict else None
        self._try_threads_at = timing.NEVER
        self._stall: Stall | None = None
        self._next_triage = 0.0

        self._poll_lock = threading.Lock()
        self._polls = 0
        self._polls_at_tick = 0
        self._is_poll_due = False
        self.has_served = False  # Since the last poll. Another call is then likely to follow.
        timer.tickers.append(self._tick)

    def start(self) -> None:
        self._wake_a_thread()

    def submit(self, queue: deque[Task], action: Callable[[Any], object], argument: object) -> None:
        with Deferred():
            queue.append(Task(action, argument))
            if not self._available and not self._is_between_tasks(this_thread()):
                self._wake_if_needed()
            self._timer.wake_if_asleep()

    def submit_batched(self, action: Callable[[Any], object], argument: object) -> None:
        """Like an urgent task, for tiny actions that come by thousands. One task runs all that have gathered."""
        self._batched.append(Task(action, argument))
        self._queue_batch()

    def _queue_batch(self) -> None:
        if not self._is_batch_queued:
            self._is_batch_queued = True
            self.submit(self.urgent, self._run_batch, None)

    def _run_batch(self, _: None) -> None:
        self._is_batch_queued = False  # First, so that an action that is added meanwhile is either run or queued.
        while True:
            try:
                task = self._batched.popleft()
            except IndexError:
                return
            if self._batched:  # If this action blocks, another thread must take the rest.
                self._queue_batch()
            task.action(task.argument)

    def _is_between_tasks(self, thread: ThreadState) -> bool:
        """Such a thread is polling, and looks at the queues next."""
        return isinstance(thread, PoolThread) and thread.task is None and thread in self.threads

    def has_functions_queued(self) -> bool:
        return bool(self.plain or self.nested)

    def has_other_work(self) -> bool:
        """For a thread that runs a function: whether any other is running, or any task is queued."""
        others = len(self._counted) - (this_thread() in self._counted)
        return others > 0 or bool(self.urgent) or self.has_functions_queued()

    def has_more(self) -> bool:
        """Whether the calling thread will shortly run another task, and flush after it."""
        return bool(self.urgent or self.has_functions_queued()) and this_thread() in self._available

    def hand_off_polling(self) -> None:
        """The calling thread is about to take long."""
        self._available.discard(this_thread())
        self._backend.flush()
        self._wake_if_needed()

    # The limits.

    def _before_waiting(self, thread: PoolThread, keep_place: bool) -> None:
        """A waiting thread stops counting against the limit, while half of all threads are left for nested calls."""
        if not keep_place and len(self.threads) < self.hard_limit // 2:
            if self._strict is None:
                self._counted.pop(thread, None)
            else:
                self._strict.set_aside(thread)
        self.hand_off_polling()

    def _busy_threads(self) -> list[PoolThread]:
        return [thread for thread in self.threads.copy() if thread.task is not None]

    def _may_run_function(self, thread: PoolThread | None) -> bool:
        """Whether the thread, or with None any new one, may take a task that the limits apply to."""
        if len(self._counted) >= self._soft_limit or (self._strict is not None and not self._strict.has_room()):
            return False
        only = self._only
        if only is not None:
            return only is thread
        return len(self.threads) <= self.hard_limit or len(self._busy_threads()) < self.hard_limit

    # Waking threads.

    def _wake_if_needed(self) -> None:
        """See to it that some thread runs what can run, and that one polls."""
        only = self._only
        if only is not None and self.has_functions_queued():
            self._wake_pinned(only)
        if self._available:
            return
        is_unattended = not self._poll_lock.locked()
        if self.urgent or is_unattended or (self.has_functions_queued() and self._may_run_function(None)):
            self._wake_a_thread()

    def _wake_pinned(self, pinned: PoolThread) -> bool:
        """Tasks are queued for it. Returns whether it was parked, and now comes to run them and then to poll."""
        if pinned.task is not None:
            if self.nested and pinned.waiting_on is not None and pinned.has_own_call_open():
                self._only = None
            return False
        with CriticalSection(self.lock):
            is_parked = pinned in self._parked
            if is_parked:
                self._unpark(pinned)
        if not is_parked and pinned not in self._available:
            self._backend.wake()
        return is_parked

    def _end_overflow_if_drained(self) -> None:
        if self._only is not self._pinned and not self.has_functions_queued():
            self._only = self._pinned

    def _unpark(self, thread: PoolThread) -> None:
        self._parked.remove(thread)
        thread.since = monotonic()
        self._available.add(thread)
        thread.wakeup.wake()

    def _wake_a_thread(self) -> None:
        with CriticalSection(self.lock):
            if self.is_stopped:
                return
            if self._parked:
                self._unpark(self._parked[-1])
                return
            if len(self.threads) >= self.hard_limit + _SPARE_THREADS:
                self._backend.wake()
                return
            thread = self._add_thread()
        try:
            start_thread(thread.thread, is_vital=len(self.threads) <= 2)  # One to run and one to poll.
        except RuntimeError as error:
            self.threads.discard(thread)
            self._available.discard(thread)
            self._lower_hard_limit(is_short_of_memory=isinstance(error, NoRoomForThreadError))

    def _add_thread(self) -> PoolThread:
        thread = PoolThread(self._work, self._before_waiting, None if self._strict is None else self._strict.resume)
        if self._strict is not None and self._soft_limit == 1 and self._pinned is None:
            self._pinned = thread
            self._only = thread
        self.threads.add(thread)
        self._available.add(thread)
        return thread

    def _lower_hard_limit(self, is_short_of_memory: bool) -> None:
        self.hard_limit = max(len(self.threads) - _SPARE_THREADS, 1)
        self._try_threads_at = 0.0 if is_short_of_memory else monotonic() + timing.RETRY_THREADS

    # A thread's life.

    def _work(self, me: PoolThread) -> None:
        me.attach()
        self._on_new_thread()
        thread_modes = modes.ThreadModes()
        with thread_modes:
            while not self.is_stopped:
                try:
                    if self._run_next_task(me, thread_modes):
                        self._poll_if_due()
                    elif not self._wait_for_work(me):
                        break
                except BaseException:  # A thread that ended here would leave the worker deaf.
                    log.exception("farcall's executor failed; please report this.")

    def _run_next_task(self, me: PoolThread, thread_modes: modes.ThreadModes) -> bool:
        """Returns False if there is none that this thread may run."""
        if self.urgent:
            self._run_from(self.urgent, me)
            me.has_default_modes = False  # Urgent tasks seldom run user code and come by thousands, so nobody checks.
            return True
        if not (self.has_functions_queued() and self._may_run_function(me)):
            return False
        if self._strict is None:
            self._counted[me] = None
        elif not self._strict.begin(me):
            return False
        try:
            self._run_function(me, thread_modes)
        finally:
            self._finished += 1
            if self._strict is None:
                self._counted.pop(me, None)
            else:
                self._strict.leave(me)
        return True

    def _run_function(self, me: PoolThread, thread_modes: modes.ThreadModes) -> None:
        if not me.has_default_modes and not modes.are_default():
            thread_modes.reset(keep_function_modes=True)
        init_num_threads()  # `torch.set_num_threads` reaches only the thread that calls it.
        self._taken += 1
        is_plain_due = self._taken % _PLAIN_TASK_EVERY == 0
        try:
            self._run_from(self.plain if not self.nested or (self.plain and is_plain_due) else self.nested, me)
        finally:
            if not modes.are_default():
                thread_modes.reset(keep_function_modes=True)
            if cuda.is_initialized():
                streams.switch_to(())
            me.has_default_modes = True

    def _run_from(self, queue: deque[Task], me: PoolThread) -> None:
        with CriticalSection(self.lock):  # So that a shutdown finds the task in its queue or on its thread.
            if not queue:
                return
            task = queue.popleft()
            me.task = task
        me.since = monotonic()
        self._available.add(me)
        self._end_overflow_if_drained()
        try:
            task.action(task.argument)
        finally:
            # Destructors run while the thread still has its task, so that it is replaced after a tick if one blocks.
            task.release()
            if me.pending:  # Calls that this task left open say nothing about what the next one waits for.
                me.pending = {}
            me.task = None
            self._end_overflow_if_drained()

    def _wait_for_work(self, me: PoolThread) -> bool:
        """Poll, or park if another thread does that. Returns False if the thread should end."""
        self._available.discard(me)
        self._backend.flush()
        is_relieved = False
        if self.has_functions_queued():
            only = self._only
            is_relieved = only is not None and only is not me and self._wake_pinned(only)
            if self._may_run_function(me):
                return True
        if self.urgent or (not is_relieved and self._poll(may_sleep=True)):
            return True
        return self._park(me)

    def _poll_if_due(self) -> None:
        """A long run of tasks must not keep the worker from hearing."""
        if self._is_poll_due:
            self._is_poll_due = False
            self._poll(may_sleep=False)

    def _poll(self, may_sleep: bool) -> bool:
        """Returns False if another thread is polling."""
        if not self._poll_lock.acquire(False):
            return False
        try:
            self._polls += 1
            if not may_sleep:
                self._backend.wake()
            expect_more = self.has_served and may_sleep and not self._counted
            self.has_served = False
            if not self.is_stopped:
                self._backend.poll(expect_more)
        finally:
            self._poll_lock.release()
        if self.urgent or self.has_functions_queued():
            self._timer.wake_if_asleep()
        return True

    def _park(self, me: PoolThread) -> bool:
        """Returns False if the thread should end."""
        with CriticalSection(self.lock):
            if self.is_stopped or (me is self._only and self.has_functions_queued() and self._may_run_function(me)):
                return True
            self._parked.append(me)
        while not me.wakeup.sleep(timing.IDLE_THREAD):
            if me is not self._pinned and not has_child_processes() and self._retire(me):
                return False
        return True

    def _retire(self, me: PoolThread) -> bool:
        """Returns False if the thread has just been woken."""
        with CriticalSection(self.lock):
            if me not in self._parked:
                return False
            self._parked.remove(me)
            self.threads.discard(me)
            return True

    # What the timer thread does.

    def _tick(self, now: float) -> float:
        if not has_room_for_thread():  # By the time that one is refused, none may be left to poll.
            self._lower_hard_limit(is_short_of_memory=True)
        elif now >= self._try_threads_at:
            self._try_threads_at = timing.NEVER
            self.hard_limit = self.max_threads
        has_overdue = self._give_up_on_overdue_threads(now)
        has_polled = self._polls != self._polls_at_tick
        self._polls_at_tick = self._polls
        is_unattended = not self._poll_lock.locked()
        if is_unattended and not has_polled:
            self._is_poll_due = True
        self._watch_for_stall(now)
        self._backend.flush()
        has_tasks = bool(self.urgent) or self.has_functions_queued()
        if has_tasks or has_overdue or not has_polled:
            self._wake_if_needed()
        needs_next_tick = has_polled or is_unattended or has_tasks or bool(self._available)
        return now if needs_next_tick else timing.NEVER

    def _give_up_on_overdue_threads(self, now: float) -> bool:
        """Returns whether any thread that counted as available has taken too long.

        One that has no task may only be waiting for the GIL, as its replacement would too, so it gets more time.
        """
        has_overdue = False
        for thread in self.threads.copy():
            patience = timing.LONG_STALL if thread.task is None else timing.TICK
            if thread in self._available and now - thread.since > patience:
                self._available.discard(thread)
                has_overdue = True
        return has_overdue

    def _watch_for_stall(self, now: float) -> None:
        if not self.has_functions_queued() or self._finished != self._finished_at_tick:
            self._finished_at_tick = self._finished
            self._stall = None
        elif self._stall is None:
            self._stall = Stall(now, list(self._counted))
        elif self._stall.is_due(now, is_brief=self._strict is not None):
            self._relieve(self._stall, now)
            self._stall.begin_period(now, list(self._counted))

    def _relieve(self, stall: Stall, now: float) -> None:
        """Threads may be blocked where farcall cannot see, so one at a time they stop counting."""
        only = self._only
        if only is not None and only.task is not None:
            self._relieve_pinned(only, stall, now)
            return
        busy = self._busy_threads()
        free = self.hard_limit - len(busy)
        waiters = [thread for thread in busy if thread.waits_for_value()] if free <= self._reserve else []
        if free <= 0 or waiters:
            self._triage(stall, Triage(busy, waiters), free, now)
        elif self._strict is not None:
            self._strict.set_aside_one_that_waits(stall.usage)
        else:
            for thread in list(self._counted)[:1]:
                self._counted.pop(thread, None)

    def _relieve_pinned(self, pinned: PoolThread, stall: Stall, now: float) -> None:
        """A wait that is for no call of its own gets longer, since functions may need this very thread."""
        assert self._strict is not None
        self._strict.set_aside_one_that_waits(stall.usage)
        stalled_for = now - max(stall.began, pinned.since)
        if pinned not in self._counted and (pinned.has_own_call_open() or stalled_for >= timing.LONG_STALL):
            self._only = None

    def _triage(self, stall: Stall, triage: Triage, free: int, now: float) -> None:
        """The last threads go to the calls that may set the others free. With none left, hopeless calls are refused."""
        if now < self._next_triage:
            return
        if free > 0:
            for task in self._take_out(lambda task, _: triage.may_help(task), free):
                self.urgent.append(Task(self._run_from_reserve, task))
        else:
            hopeless = self._take_out(lambda task, nested: stall.gives_up_on(task, triage.may_wait(task, nested), now))
            self.nested.extend([task for task in hopeless if not self._refuse(task)])
        self._next_triage = timing.next_scan(now)

    def _run_from_reserve(self, task: Task) -> None:
        me = this_thread()
        assert isinstance(me, PoolThread)
        init_num_threads()
        try:
            if self._strict is not None:
                self.hand_off_polling()
                self._strict.wait_for_place(me)
            with modes.UsingModes():
                task.action(task.argument)
        finally:
            if self._strict is not None:
                self._strict.leave(me)

    def _take_out(self, is_chosen: Callable[[Task, bool], bool], most: int = -1) -> list[Task]:
        """`is_chosen` is also told whether the task is nested. A `most` of -1 is no limit."""
        taken: list[Task] = []
        with CriticalSection(self.lock):
            for queue in (self.nested, self.plain):
                for _ in range(len(queue)):
                    task = queue.popleft()
                    if len(taken) != most and is_chosen(task, queue is self.nested):
                        taken.append(task)
                    else:
                        queue.append(task)
        return taken

    # Shutting down.

    def queued(self) -> int:
        return len(self.urgent) + len(self.nested) + len(self.plain)

    def running(self) -> list[object]:
        """The tasks' arguments. A task that `queued` did not count a moment ago is either among these or over."""
        with CriticalSection(self.lock):
            tasks = [thread.task for thread in self.threads.copy()]
        return [task.argument for task in tasks if task is not None]

    def stop(self) -> None:
        """When this returns, no thread polls or ever will. Tasks that are running are left to run."""
        with CriticalSection(self.lock):
            self.is_stopped = True
            while self._parked:
                self._parked.pop().wakeup.wake()
        if self._strict is not None:
            self._strict.close()
        self._backend.wake()
        self._poll_lock.acquire()

    def abandon_queued(self) -> list[Task]:
        tasks: list[Task] = []
        with CriticalSection(self.lock):
            for queue in (self._batched, self.urgent, self.nested, self.plain):
                while queue:
                    tasks.append(queue.popleft())
        return tasks

    def join(self) -> None:
        deadline = monotonic() + timing.CLOSING_FUNCTIONS
        for thread in self.threads.copy():
            if thread is not this_thread() and thread.thread.is_alive():
                thread.thread.join(timing.CLOSING_THREADS if thread.task is None else max(deadline - monotonic(), 0.0))
