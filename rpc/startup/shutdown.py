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


@dataclass(frozen=True)
class ShutdownPlan:
    deadline: float
    check_leaks: bool
    release: Callable[[], bool]  # Drops this worker's references, and returns whether what survives that is a leak.
    find_leaks: Callable[[], RRefLeakError | None]


@dataclass(eq=False, repr=False)
class Shutdown:
    _plan: ShutdownPlan
    _status: Status
    _control_plane: ControlPlane
    _membership: Membership
    _call_table: CallTable
    _callee: Callee
    _executor: Executor
    _event_loop: EventLoop
    _phases: ShutdownPhases
    _restarts: PendingRestarts

    def __post_init__(self) -> None:
        self._control = self._control_plane.control
        self._termination = self._control.termination
        self._next_log = timing.NEVER
        self._collected_at = -1  # The value of `_work_done` at the last garbage collection.
        self._orphans_since = 0.0  # Since when all running functions have been ones whose callers are gone.
        self._received_by_then = -1

    def together(self, before_closing: Callable[[], None]) -> RRefLeakError | None:
        """Serve until every worker of a fixed-size job is here and idle."""
        plan = self._plan
        self._phases.reach(CALLED)
        self._control_plane.run(lambda: self._termination.begin(plan.check_leaks, self._control.coordinator))
        previous_stage = GATHERING
        reports_leaks = False
        leaks = None
        stage = self._termination.stage
        while stage != FINISHED and not self._status.closed:
            if stage >= SERVING:
                self._phases.reach(GATHERED)
            if previous_stage < RELEASING <= stage:
                self._phases.reach(DRAINED)
                self._call_table.release_given_up()
                reports_leaks = self._termination.check_leaks
                if not reports_leaks:
                    reports_leaks = plan.release()
            if previous_stage < CLOSING <= stage:
                leaks = plan.find_leaks() if reports_leaks else None
                before_closing()
            self._answer_poll(stage)
            previous_stage = stage
            stage = self._termination.stage
        return plan.find_leaks() if previous_stage < CLOSING and reports_leaks else leaks

    def _answer_poll(self, stage: int) -> None:
        """Wait for the coordinator's next poll, and answer it once this worker is idle. A new stage ends the wait."""
        termination = self._termination
        self._wait(lambda: termination.polls or termination.stage != stage, timing.NEVER)
        self._poll_until(lambda: termination.stage != stage or self._can_report())
        if stage == RELEASING and termination.check_leaks and self._collected_at != self._work_done():
            self._collected_at = self._work_done()
            gc.collect()
        if self._can_report():
            self._control_plane.run(self._report, stage)

    def _can_report(self) -> bool:
        if not (self._termination.polls and self._has_no_news()):
            return False
        return self._termination.stage in (GATHERING, CLOSING) or self._is_idle()

    def _has_no_news(self) -> bool:
        """Whether nothing is under way that could change the job."""
        stage = self._termination.stage
        if stage < RELEASING and self._restarts.awaited():
            return False
        return stage == GATHERING or self._control.settled()

    def _report(self, stage: int) -> None:
        if self._termination.stage == stage and self._has_no_news():
            self._termination.report(self._work_done())

    def alone(self) -> RRefLeakError | None:
        """Leave an elastic job: finish this worker's calls, refuse new ones, and finish those that have come."""
        plan = self._plan
        self._phases.reach(GATHERED)
        # Only the calls made so far are waited for, since the functions that it serves may keep making more.
        made = self._calls_to_finish()
        self._poll_until(lambda: all(call.state in (GIVEN_UP, ENDED) for call in made))
        if plan.check_leaks:
            gc.collect()
        self._control_plane.run(self._control.leave)
        give_up_at = time.monotonic() + timing.LEAVING_FUTURES
        self._poll_until(lambda: self._is_idle() and (time.monotonic() > give_up_at or not self._owes_answers()))
        self._phases.reach(DRAINED)
        if not plan.check_leaks:
            plan.release()
        give_up_at = time.monotonic() + timing.LEAVING_FAREWELLS
        self._poll_until(lambda: self._has_left() or time.monotonic() > give_up_at)
        self._poll_until(self._is_idle)
        return plan.find_leaks() if plan.check_leaks else None

    def _has_left(self) -> bool:
        return not self._control.awaited and self._control.settled() and not self._control_plane.has_inbox()

    def _calls_to_finish(self) -> list[Call]:
        """If a signal's handler is shutting down, the call that it has interrupted cannot end, and is left out."""
        interrupted = this_thread().making
        return [call for call in self._call_table.awaited() if call is not interrupted]

    def _is_idle(self) -> bool:
        """Whether nothing runs here that shutdown must wait for.

        Work is always queued, running or awaited. A running function may add to the other two before it ends, so those
        are checked again afterwards.
        """
        if self._executor.queued() or self._calls_to_finish():
            return False
        running = self._executor.running()
        if not all(isinstance(each, Request) and each.peer.lost for each in running):
            return False
        if running or self._event_loop.is_busy():
            if any(each.state == AWAITING and each.interest == WANTED for each in self._callee.unanswered()):
                return False
            if self._received_by_then != self._callee.received:
                self._received_by_then = self._callee.received
                self._orphans_since = time.monotonic()
            if time.monotonic() - self._orphans_since < timing.ORPHANS:
                return False
        return not (self._calls_to_finish() or self._executor.queued())

    def _owes_answers(self) -> bool:
        return any(each.state == DEFERRED and not each.flags & frames.INTERNAL for each in self._callee.unanswered())

    def _work_done(self) -> int:
        return self._call_table.last_id + self._callee.received + self._control.activity

    def _poll_until(self, condition: Callable[[], object]) -> None:
        """For changes that notify nobody, since a notification would cost every call something."""
        pauses = timing.poll_pauses()
        while not self._wait(condition, time.monotonic() + next(pauses)):
            self._log_progress()

    def _log_progress(self) -> None:
        """A worker that only serves is in `shutdown` all along, so nothing is logged until all workers are."""
        if self._phases.phase < GATHERED:
            return
        now = time.monotonic()
        self._next_log = min(self._next_log, now + timing.PROGRESS_REPORT)
        if now >= self._next_log:
            self._next_log = now + timing.PROGRESS_REPORT
            awaited = self._awaited()
            if awaited:
                log.warning("shutdown on %r is waiting for %s.", self._membership.me.name, awaited)

    def _awaited(self) -> str:
        running = [each for each in self._executor.running() if isinstance(each, Request)]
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
        unreported = self._membership.names_of(self._termination.unreported - {me.uid})
        return RpcTimeoutError(
            f"RPC ran for more than set timeout: shutdown on {me.name!r} was waiting for "
            f"{self._awaited() or unreported or 'the other workers'}, and has closed this worker. "
            "Pass a larger `timeout`, or 0 for none."
        )
