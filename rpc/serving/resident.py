"""What a queue and a `Latest` have in common: state on the worker that made it, and a handle that can be sent."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any, Self, TypeVar

from farcall.rpc import hooks, timing
from farcall.rpc.core import current
from farcall.rpc.core.calls.caller import program_line
from farcall.rpc.core.calls.request import current_request
from farcall.rpc.core.shutdown_phases import CALLED, GATHERED
from farcall.rpc.errors import ClosedError, WorkerLostError
from farcall.rpc.observe import inspection
from farcall.rpc.protocol import frames
from farcall.rpc.runtime.futures import Future
from farcall.rpc.worker_info import WorkerInfo
from farcall.rref.handle import RRef

H = TypeVar("H", bound="Handle")
_WAITS = "put", "watch"  # The methods whose answer may take any time.


class Resident:
    """The state. Other workers call its methods as bookkeeping, so they wait for no window and no thread."""

    def __init__(self, kind: str) -> None:
        agent = current.agent()
        file, line = program_line()
        self.kind, self.source = kind, f"{file}:{line}" if line else file
        self.closed = ""  # Why.
        # A worker that only serves may call `shutdown` first, and what it makes for others must not depend on that.
        is_programs = current_request.get() is None and agent.shutdown_phases.phase < CALLED
        self.closes_at = CALLED if is_programs else GATHERED
        self.owner = agent.me.name
        self.dismissed: set[int] = set()  # The workers that are leaving the job, and so must not wait here.

    def settle_in(self) -> None:
        """Call when it is complete."""
        hooks.state(_Residents).add(self)

    def close(self, how: str = "it was closed") -> None:
        raise NotImplementedError

    def dismiss(self, worker: int) -> None:
        raise NotImplementedError

    def describe(self) -> dict[str, Any] | None:
        """For `farcall status`."""
        return None

    def closed_error(self) -> ClosedError:
        return ClosedError(f"This {self.kind} on {self.owner!r} has ended: {self.closed}.")


class _Residents:
    def __init__(self) -> None:
        self._phases = current.agent().shutdown_phases
        self._all: dict[int, weakref.ref[Resident]] = {}
        for moment in (CALLED, GATHERED):
            self._phases.at(moment, self._on_ending)
        inspection.inspector().sections["queues"] = self._describe

    def add(self, resident: Resident) -> None:
        table, key = self._all, id(resident)
        table[key] = weakref.ref(resident, lambda _: table.pop(key, None))
        self._close_if_due(resident)

    def _alive(self) -> list[Resident]:
        return [resident for known in self._all.copy().values() if (resident := known()) is not None]

    def _close_if_due(self, resident: Resident) -> None:
        if resident.closes_at <= self._phases.phase:
            resident.close("its owner is shutting down")

    def _on_ending(self) -> None:
        for resident in self._alive():
            self._close_if_due(resident)

    def _describe(self) -> list[dict[str, Any]]:
        return [described for each in self._alive() if (described := each.describe()) is not None]


def leaving_error() -> ClosedError:
    return ClosedError("The wait has ended, since this worker is leaving the job.")


class _Visits:
    """A worker that leaves an elastic job waits for its calls. Only their owners know the outcomes, and end them."""

    def __init__(self) -> None:
        agent = current.agent()
        self._call_table, self._phases, self._me = agent.call_table, agent.shutdown_phases, agent.uid
        self._is_elastic = not agent.record.world_size
        agent.shutdown_phases.at(GATHERED, self._end_all)

    def end_if_leaving(self, ref: RRef[Any]) -> None:
        if self._is_elastic and self._phases.phase >= GATHERED:
            call(ref, "dismiss", self._me)

    def _end_all(self) -> None:
        waits = [each for each in self._call_table.awaited() if each.flags & frames.INTERNAL and each.name in _WAITS]
        for ref in {id(target): target for each in waits if (target := each.target) is not None}.values():
            self.end_if_leaving(ref)


class Handle:
    """The state lives while any worker has a handle."""

    _ref: RRef[Any]

    def _found(self, resident: Resident) -> None:
        self._ref = RRef(resident)
        resident.settle_in()

    def _call(self, method: str, *args: object, timeout: float = 0) -> Future[Any]:
        return call(self._ref, method, *args, timeout=timeout)

    def owner(self) -> WorkerInfo:
        info: WorkerInfo = self._ref.owner()
        return info

    def close(self) -> None:
        """End the waits with `ClosedError`, and refuse anything new. What is there can still be taken."""
        try:
            self._call("close", timeout=-1).wait()
        except (ClosedError, WorkerLostError):
            pass

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Handle) and self._ref == other._ref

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
    if (agent := current.agent_or_none()) is None or agent.handles is not ref._home:
        raise ClosedError(f"This belongs to a job that this process is no longer in. {current.absence}")


def call(ref: RRef[Any], method: str, *args: object, timeout: float = 0) -> Future[Any]:
    check_in_job(ref)
    body, label = (args, None) if args else None, b":" + method.encode()
    future: Future[Any] = current.agent().handles.call(
        ref, "rpc_async", frames.METHOD, frames.BOOKKEEPING, label, body, timeout
    )
    if method in _WAITS:
        hooks.state(_Visits).end_if_leaving(ref)
    return future


def time_left(deadline: float) -> tuple[float, float]:
    """For a wait that the owner times: the seconds to give it, and the timeout of the call."""
    left = max(deadline - monotonic(), 0)
    return left, 0 if left == timing.NEVER else left + timing.OWNERS_GRACE
