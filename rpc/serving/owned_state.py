"""What a queue and a `Latest` have in common: state on the worker that made it, and a handle that can be sent."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any, Self, TypeVar

from farcall.rpc import hooks, timing
from farcall.rpc.core import current
from farcall.rpc.core.calls.caller import program_line
from farcall.rpc.core.calls.request import current_request, this_request
from farcall.rpc.core.shutdown_phases import CALLED, GATHERED
from farcall.rpc.errors import ClosedError, WorkerLostError
from farcall.rpc.observe import inspection
from farcall.rpc.protocol import frames
from farcall.rpc.runtime.futures import Future
from farcall.rpc.worker_info import WorkerInfo
from farcall.rref.handle import RRef
from farcall.rref.proxy import Mode

from .held_calls import HeldCalls

H = TypeVar("H", bound="StateHandle")
_WAITS = "put", "watch", "locate"  # The methods whose answer may take any time.


class OwnedState:
    """Other workers call its methods as bookkeeping, so they wait for no window and no thread."""

    def __init__(self, kind: str) -> None:
        agent = current.agent()
        file, line = program_line()
        self.source = f"{file}:{line}" if line else file
        self.close_reason = ""  # Empty while it is open.
        # A worker that only serves may call `shutdown` first, and what it makes for others must not depend on that.
        is_programs = current_request.get() is None and agent.shutdown_phases.phase < CALLED
        self.closes_at = CALLED if is_programs else GATHERED
        self.lock = threading.RLock()
        self._readers = HeldCalls(self.lock)
        self._writers = HeldCalls(self.lock)
        self._leaving_workers: set[int] = set()  # They are leaving the job, and so must not wait here.
        self._description = f"{kind} on {agent.me.name!r}"

    def _hold(self, calls: HeldCalls, key: object, seconds: float, value: object = None) -> Future[Any]:
        self._check_open()
        self._check_caller_stays()
        return calls.hold(key, seconds, value)

    def _check_caller_stays(self) -> None:
        if this_request().peer.uid in self._leaving_workers:
            raise _leaving_error()

    @hooks.locked
    def close(self, reason: str = "it was closed") -> None:
        self.close_reason = self.close_reason or reason
        self._readers.end_all(self._closed_error())
        self._writers.end_all(self._closed_error())

    @hooks.locked
    def end_callers_waits(self) -> None:
        worker = this_request().peer.uid
        self._leaving_workers.add(worker)
        self._readers.end_all(_leaving_error(), worker)
        self._writers.end_all(_leaving_error(), worker)

    def describe(self) -> dict[str, Any] | None:
        """For `farcall status`."""
        return None

    def _check_open(self) -> None:
        if self.close_reason:
            raise self._closed_error()

    def _closed_error(self) -> ClosedError:
        return ClosedError(f"This {self._description} has ended: {self.close_reason}.")


class _OwnedStates:
    """Closes this worker's states when it shuts down, and lists them for `farcall status`."""

    def __init__(self) -> None:
        self._phases = current.agent().shutdown_phases
        self._by_id: weakref.WeakValueDictionary[int, OwnedState] = weakref.WeakValueDictionary()
        for phase in (CALLED, GATHERED):
            self._phases.at(phase, self._close_all_due)
        inspection.inspector().sections["queues"] = self._describe

    def add(self, state: OwnedState) -> None:
        self._by_id[id(state)] = state
        self._close_if_due(state)

    def _alive(self) -> list[OwnedState]:
        states = [reference() for reference in self._by_id.valuerefs()]  # A snapshot, since other threads add more.
        return [state for state in states if state is not None]

    def _close_if_due(self, state: OwnedState) -> None:
        if state.closes_at <= self._phases.phase:
            state.close("its owner is shutting down")

    def _close_all_due(self) -> None:
        for state in self._alive():
            self._close_if_due(state)

    def _describe(self) -> list[dict[str, Any]]:
        descriptions = [state.describe() for state in self._alive()]
        return [each for each in descriptions if each is not None]


def _leaving_error() -> ClosedError:
    return ClosedError("The wait has ended, since this worker is leaving the job.")


class _RemoteWaits:
    """A worker that leaves an elastic job waits for its calls, so it asks the owners to end those that are waits.

    It cannot simply cancel them, because only the owner knows whether a put's item was added.
    """

    def __init__(self) -> None:
        self._agent = current.agent()
        self.beginning: dict[int, RRef[Any]] = {}  # By thread, the targets of calls that may not be in the table yet.
        self._agent.shutdown_phases.at(GATHERED, self._end_all)

    def end_if_leaving(self, ref: RRef[Any]) -> None:
        is_elastic = not self._agent.record.world_size
        if is_elastic and self._agent.shutdown_phases.phase >= GATHERED:
            call(ref, "end_callers_waits")

    def _end_all(self) -> None:
        calls = self._agent.call_table.awaited()
        targets = [each.target for each in calls if each.flags & frames.INTERNAL and each.name in _WAITS]
        targets += self.beginning.copy().values()
        for ref in {id(target): target for target in targets if target is not None}.values():
            self.end_if_leaving(ref)


class StateHandle:
    """The state lives while any worker has a handle."""

    def __init__(self, state: OwnedState) -> None:
        self._ref: RRef[Any] = RRef(state)
        hooks.state(_OwnedStates).add(state)

    def owner(self) -> WorkerInfo:
        """The worker that made it."""
        info: WorkerInfo = self._ref.owner()
        return info

    def close(self) -> None:
        """End the waits with `ClosedError`, and refuse anything new. What is there can still be taken."""
        with contextlib.suppress(ClosedError, WorkerLostError):
            call(self._ref, "close", timeout=-1).wait()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StateHandle) and self._ref == other._ref

    def __hash__(self) -> int:
        return hash(self._ref)

    def __reduce__(self) -> tuple[Callable[..., Self], tuple[Any, ...]]:
        return _rebuilt, (type(self), self._ref)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(owner={self._ref.owner_name()!r})"


def _rebuilt(kind: type[H], ref: RRef[Any]) -> H:
    handle = kind.__new__(kind)
    handle._ref = ref
    return handle


def check_in_job(ref: RRef[Any]) -> None:
    agent = current.agent_or_none()
    if agent is None or agent.handles is not ref._runtime:
        raise ClosedError(f"This belongs to a job that this process is no longer in. {current.absence}")


def call(ref: RRef[Any], method: str, *args: object, timeout: float = 0) -> Future[Any]:
    """The future must not reach the program."""
    check_in_job(ref)
    future: Future[Any] = _call("rpc_async", ref, method, args, timeout)
    future._is_private = True
    if method in _WAITS:
        hooks.state(_RemoteWaits).end_if_leaving(ref)
    return future


def call_and_wait(ref: RRef[Any], method: str, *args: object, timeout: float = 0) -> Any:
    """For one of `_WAITS`. It costs far less than a future does."""
    check_in_job(ref)
    waits = hooks.state(_RemoteWaits)
    thread = threading.get_ident()
    try:
        waits.beginning[thread] = ref  # Before the look, so that a shutdown that begins now sees it.
        waits.end_if_leaving(ref)
        return _call("rpc_sync", ref, method, args, timeout)
    finally:
        waits.beginning.pop(thread, None)


def _call(mode: Mode, ref: RRef[Any], method: str, args: tuple[object, ...], timeout: float) -> Any:
    label = b":" + method.encode()
    body = (args, None) if args else None
    return current.agent().handles.call(ref, mode, frames.METHOD, frames.BOOKKEEPING, label, body, timeout)


def seconds_until(deadline: float) -> float:
    return max(deadline - monotonic(), 0)


def call_timeout(deadline: float) -> float:
    """For a call whose wait the owner times. It leaves the owner time to say how that ended."""
    return 0 if deadline == timing.NEVER else seconds_until(deadline) + timing.OWNERS_GRACE
