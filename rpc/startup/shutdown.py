"""A graceful shutdown: serves until this worker, or the whole job, has nothing left to do. Ctrl-C ends its waits."""

from __future__ import annotations

import gc
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from farcall.rpc import timing
from farcall.rpc.core.calls.call import Call
from farcall.rpc.core.calls.call_table import CallTable
from farcall.rpc.core.calls.callee import Callee
from farcall.rpc.core.calls.request import WANTED, Request
from farcall.rpc.core.cluster.control_plane import ControlPlane
from farcall.rpc.core.cluster.membership import Membership
from farcall.rpc.core.cluster.restarts import PendingRestarts
from farcall.rpc.core.shutdown_phases import CALLED, DRAINED, GATHERED, ShutdownPhases
from farcall.rpc.core.status import Status
from farcall.rpc.errors import RpcTimeoutError, RRefLeakError
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.states import AWAITING, DEFERRED, ENDED, GIVEN_UP
from farcall.rpc.protocol.termination import CLOSING, FINISHED, GATHERING, RELEASING, SERVING
from farcall.rpc.runtime.event_loop import EventLoop
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.waits import Notifier, this_thread

log = logging.getLogger("farcall")

_WAITING = Notifier("shutdown")
_MOST_LISTED = 6
_UNCOUNTED = GATHERING, CLOSING  # The stages in which a worker need not be idle.


@dataclass(frozen=True)
class Plan:
    deadline: float
    check_leaks: bool
    release: Callable[[], bool]  # Drops this worker's references. PendingRestarts whether what survives that is a leak.
    find_leaks: Callable[[], RRefLeakError | None]


class Shutdown:
    def __init__(
        self,
        plan: Plan,
        status: Status,
        control_plane: ControlPlane,
        membership: Membership,
        call_table: CallTable,
        callee: Callee,
        executor: Executor,
        event_loop: EventLoop,
        ending: ShutdownPhases,
        returns: PendingRestarts,
    ) -> None:
        self._phases, self._restarts = ending, returns
        self._plan, self._status, self._control_plane, self._control, self._membership = (
            plan,
            status,
            control_plane,
            control_plane.control,
            membership,
        )
        self._call_table, self._callee, self._executor, self._event_loop = call_table, callee, executor, event_loop
        self._report_at = timing.NEVER
        self._orphaned = (-1, 0.0)  # Since when only orphans have run, and how many calls had come by then.

    def together(self, before_closing: Callable[[], None]) -> RRefLeakError | None:
        """Serve until every worker of a fixed-size job is here and idle."""
        plan, control, termination = self._plan, self._control, self._control.termination
        self._phases.reach(CALLED)
        self._control_plane.run(lambda: termination.begin(plan.check_leaks, control.coordinator))
        prepared, strict, leaks, collected_at = GATHERING, False, None, -1
        while (stage := termination.stage) != FINISHED and not self._status.closed:
            if stage >= SERVING:
                self._phases.reach(GATHERED)
            if prepared < RELEASING <= stage:
                self._phases.reach(DRAINED)
                strict = termination.check_leaks or plan.release()
            if prepared < CLOSING <= stage:
                leaks = plan.find_leaks() if strict else None
                before_closing()
            prepared = stage
            self._wait(lambda: termination.polls or termination.stage != stage, timing.NEVER)
            self._poll_until(lambda: termination.stage != stage or self._can_report())
            if stage == RELEASING and termination.check_leaks and collected_at != self._work_done():
                collected_at = self._work_done()
                gc.collect()
            if self._can_report():
                self._control_plane.run(self._report, stage)
        return plan.find_leaks() if prepared < CLOSING and strict else leaks

    def _can_report(self) -> bool:
        termination = self._control.termination
        return bool(termination.polls) and self._has_no_news() and (termination.stage in _UNCOUNTED or self._is_idle())

    def _has_no_news(self) -> bool:
        """Whether nothing is under way that could change the job."""
        stage = self._control.termination.stage
        if stage < RELEASING and self._restarts.awaited():
            return False
        return stage == GATHERING or self._control.settled()

    def _report(self, stage: int) -> None:
        if self._control.termination.stage == stage and self._has_no_news():
            self._control.termination.report(self._work_done())

    def alone(self) -> RRefLeakError | None:
        """Leave an elastic job: finish this worker's calls, refuse new ones, and finish those that have come."""
        plan, control = self._plan, self._control
        self._phases.reach(GATHERED)
        # Only those made so far: while calls keep coming, their handlers may keep making more.
        made = self._calls_to_finish()
        self._poll_until(lambda: all(call.state in (GIVEN_UP, ENDED) for call in made))
        if plan.check_leaks:
            gc.collect()
        self._control_plane.run(control.leave)
        patience = time.monotonic() + timing.LEAVING_FUTURES
        self._poll_until(lambda: self._is_idle() and (time.monotonic() > patience or not self._owes_answers()))
        self._phases.reach(DRAINED)
        if not plan.check_leaks:
            plan.release()
        patience = time.monotonic() + timing.LEAVING_FAREWELLS
        self._poll_until(lambda: (not control.awaited and self._is_settled()) or time.monotonic() > patience)
        self._poll_until(self._is_idle)
        return plan.find_leaks() if plan.check_leaks else None

    def _is_settled(self) -> bool:
        return self._control.settled() and not self._control_plane.has_inbox()

    def _calls_to_finish(self) -> list[Call]:
        """Less one that a signal handler has interrupted on this very thread, and that therefore cannot end."""
        interrupted = this_thread().making
        return [call for call in self._call_table.awaited() if call is not interrupted]

    def _is_idle(self) -> bool:
        """Whether nothing runs here that shutdown must wait for. A task is never in none of the places looked at."""
        if self._executor.queued() or self._calls_to_finish():
            return False
        running = [task.argument for task in self._executor.running()]
        if not all(isinstance(each, Request) and each.peer.lost for each in running):
            return False
        if running or self._event_loop.is_busy():
            if any(each.state == AWAITING and each.interest == WANTED for each in self._callee.unanswered()):
                return False
            if self._orphaned[0] != self._callee.received:
                self._orphaned = (self._callee.received, time.monotonic())
            if time.monotonic() - self._orphaned[1] < timing.ORPHANS:
                return False
        return not (self._calls_to_finish() or self._executor.queued())

    def _owes_answers(self) -> bool:
        return any(each.state == DEFERRED and not each.flags & frames.INTERNAL for each in self._callee.unanswered())

    def _work_done(self) -> int:
        return self._call_table.last_id + self._callee.received + self._control.activity

    def _poll_until(self, condition: Callable[[], object]) -> None:
        """For what no signal announces, since that would cost every call something."""
        pause = timing.FIRST_IDLE_PAUSE
        while not self._wait(condition, time.monotonic() + pause):
            self._report_progress()
            pause = min(pause * 1.2, timing.LONGEST_IDLE_PAUSE)

    def _report_progress(self) -> None:
        """A worker that only serves is in `shutdown` all along, so nothing is said until all are."""
        now = time.monotonic()
        if self._phases.phase < GATHERED:
            return
        self._report_at = min(self._report_at, now + timing.PROGRESS_REPORT)
        if now >= self._report_at:
            self._report_at = now + timing.PROGRESS_REPORT
            if awaited := self._awaited():
                log.warning("shutdown on %r is waiting for %s.", self._membership.me.name, awaited)

    def _awaited(self) -> str:
        running = [task.argument for task in self._executor.running() if isinstance(task.argument, Request)]
        running += [each for each in self._callee.unanswered() if each.state == AWAITING]
        awaited = [call.describe() for call in self._call_table.awaited()]
        for request in running:
            unwanted = "" if request.interest == WANTED else ", whose caller has given up"
            awaited.append(f"{request.describe()} here{unwanted}")
        awaited += [f"the restart of {name!r}" for name in self._restarts.awaited()]
        more = f"; and {len(awaited) - _MOST_LISTED} more" if len(awaited) > _MOST_LISTED else ""
        return "; ".join(awaited[:_MOST_LISTED]) + more

    def _wait(self, condition: Callable[[], object], until: float) -> bool:
        deadline = self._plan.deadline
        if self._control_plane.changed.wait_until(
            lambda: self._status.closed or condition(), min(until, deadline), on=_WAITING
        ):
            return True
        if time.monotonic() >= deadline:
            raise self._timeout_error()
        return False

    def _timeout_error(self) -> RpcTimeoutError:
        me = self._membership.me
        unreported = self._membership.names_of(self._control.termination.unreported - {me.uid})
        return RpcTimeoutError(
            f"RPC ran for more than set timeout: shutdown on {me.name!r} was waiting for "
            f"{self._awaited() or unreported or 'the other workers'}, and has closed this worker. "
            "Pass a larger `timeout`, or 0 for none."
        )
