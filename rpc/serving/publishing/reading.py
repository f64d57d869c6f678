"""One `get`: waits for a version, and finds its bytes on this host."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Any

from farcall.backends.datapath.buffers import private_copies
from farcall.rpc import hooks, timing
from farcall.rpc.core import current
from farcall.rpc.core.calls.bookkeeping import read_clock
from farcall.rpc.errors import RpcCancelledError, RpcError, RpcTimeoutError, WorkerLostError
from farcall.rpc.serving.owned_state import call, call_timeout, check_in_job, seconds_until
from farcall.rpc.serving.steps import Steps, outcome_of, pause
from farcall.rref.handle import RRef

from .assembler import Found, ValueAssembler, assembler_for
from .messages import Announcement, Located, LocateRequest
from .roles import Roles
from .versions import VersionMemory

WHAT = "a published value"


class Reading:
    def __init__(self, ref: RRef[Any], newer_than: int, deadline: float, target: object, publishers: int) -> None:
        self._ref = ref
        self._newer_than = newer_than
        self._deadline = deadline
        self._target = hooks.Handover(target)  # Kernels that the caller has queued may still read it.
        self._has_target = target is not None
        self._publishers = publishers
        self._least = 0  # The version that was the newest when there first was one to take.
        self._unmapped: object = None  # What could not be mapped at the last attempt.
        self._is_alone = False  # Whether it cannot map what other processes on this host have.
        self._decided = threading.Lock()  # It is taken once: by a cancellation, or before the target is written.

    def may_give_up(self) -> bool:
        return self._decided.acquire(blocking=False)

    def steps(self) -> Steps[Found]:
        try:
            found = yield from self._read()
        except RpcError:
            check_in_job(self._ref)
            raise
        if self._has_target:
            hooks.state(VersionMemory).give_back()
        return found

    def _read(self) -> Steps[Found]:
        announcement = yield from self._watch()
        self._least = announcement.version
        allowance = 2 * timing.RELAY + announcement.size() * timing.TRANSFER_PER_BYTE
        self._deadline = max(self._deadline, monotonic()) + allowance
        while True:
            outcome = yield from self._attempt(announcement)
            if not isinstance(outcome, Announcement):
                return outcome
            announcement = outcome

    def _watch(self) -> Steps[Announcement]:
        announcement: Announcement | None = yield from self._ask(
            "watch", self._newer_than, seconds_until(self._deadline)
        )
        if announcement is not None:
            return announcement
        steps = (yield from self._ask("describe_steps")) if self._publishers > 1 else None
        advice = f"{steps} Have them all publish the same `step`." if steps else "Pass a larger `timeout`."
        raise RpcTimeoutError(
            f"No version above {self._newer_than} came from {self._ref.owner_name()!r} in time. {advice}"
        )

    def _ask(self, method: str, *args: object) -> Steps[Any]:
        """The result is None if the owner does not answer in time."""
        with contextlib.suppress(RpcTimeoutError):
            return (yield from outcome_of(call(self._ref, method, *args, timeout=call_timeout(self._deadline))))

    def _attempt(self, announcement: Announcement) -> Steps[Found | Announcement]:
        """Returns an announcement if it must begin again with that."""
        assembler = assembler_for(announcement, self._target.take())
        if announcement.parts is not None or not assembler.needs_bytes():
            return self._deliver(assembler.from_relay, [part.data for part in announcement.parts or ()])
        if assembler.is_on_this_host() and not self._is_alone:
            return (yield from self._map_publishers(announcement, assembler))
        located = yield from self._locate(assembler)
        if isinstance(located, Announcement):
            return located
        if located.announcement is not None:
            assembler = assembler_for(located.announcement, self._target.take())
        parts = self._map_relay(located, assembler.version)
        if parts is not None:
            return self._deliver(assembler.from_relay, parts)
        yield from self._after_failed_mapping((located.relay, assembler.version), [located.worker])
        return announcement

    def _deliver(self, assemble: Callable[[Any], Found], parts: object) -> Found:
        if not self._decided.acquire(blocking=False):
            raise RpcCancelledError(f"The wait for {WHAT} was cancelled.")
        return assemble(parts)

    def _locate(self, assembler: ValueAssembler) -> Steps[Located | Announcement]:
        request = LocateRequest(*assembler.swarm(), self._least, assembler.version, self._is_alone)
        while True:
            seconds = min(seconds_until(self._deadline), timing.RELAY / 2)
            if not seconds:  # A slow host may never have the newest, but it has one that an earlier `get` began.
                request = request._replace(least=self._newer_than + 1)
            answer: Located | Announcement | None = yield from self._ask("locate", request, seconds)
            if answer is not None:
                return answer
            if not seconds:
                raise RpcTimeoutError(
                    f"Version {assembler.version} from {self._ref.owner_name()!r} is still on its way to this host. "
                    "Call `get` again, or pass a larger `timeout`."
                )

    def _map_publishers(self, announcement: Announcement, assembler: ValueAssembler) -> Steps[Found | Announcement]:
        memory = hooks.state(VersionMemory)
        mapped = [memory.read(each.location) for each in announcement.contributions]
        if None not in mapped:
            return self._deliver(assembler.from_publishers, mapped)
        if announcement.shards is not None:
            yield from self._after_failed_mapping(
                assembler.version, [each.worker for each in announcement.contributions]
            )
        newest: Announcement | None = yield from self._ask("fetch")
        return newest or (yield from self._watch())

    def _map_relay(self, located: Located, version: int) -> Any:
        parts = hooks.state(VersionMemory).read(located.location)
        if parts is not None or located.worker != current.agent().me.uid:
            return parts
        relay = hooks.state(Roles).find(*located.relay)
        stored = None if relay is None else relay.stored(version)
        return None if stored is None else private_copies([part.data for part in stored.parts])

    def _after_failed_mapping(self, what: object, holders: Iterable[int]) -> Steps[None]:
        """The version may have been replaced, or a holder lost. If the same fails again, it is out of reach."""
        self._is_alone |= what == self._unmapped
        self._unmapped = what
        agent = current.agent()
        try:
            for worker in holders:
                with contextlib.suppress(RpcTimeoutError):
                    yield from outcome_of(
                        agent.caller.start(agent.membership.peer_of(worker), read_clock, timeout=timing.RELAY)
                    )
        except WorkerLostError:
            self._unmapped = None
            yield from pause(WHAT, timing.TICK)  # For the owner to hear of it too.
