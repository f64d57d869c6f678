"""One `get`: waits for a version, and finds its bytes on this host."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from time import monotonic
from typing import Any

from farcall.backends.datapath.buffers import private_copies
from farcall.rpc import hooks, timing
from farcall.rpc.core import current
from farcall.rpc.core.calls.bookkeeping import read_clock
from farcall.rpc.errors import RpcError, RpcTimeoutError, WorkerLostError
from farcall.rpc.serving.owned_state import call, call_timeout, check_in_job, seconds_until
from farcall.rpc.serving.steps import Steps, outcome_of, pause
from farcall.rref.handle import RRef

from .assembler import Assembler, assembler_for
from .messages import Announcement, Located
from .roles import Roles
from .versions import VersionMemory

WHAT = "a published value"
Found = tuple[int, Any]


class Reading:
    def __init__(self, ref: RRef[Any], newer_than: int, deadline: float, target: object) -> None:
        self._ref = ref
        self._newer_than = newer_than
        self._deadline = deadline
        self._target = hooks.Handover(target)  # Kernels that the caller has queued may still read it.
        self._has_target = target is not None
        self._least = 0  # The version that was the newest when there first was one to take.
        self._unmapped: object = None  # The locations that could not be mapped at the last attempt.
        self._is_alone = False  # Whether it cannot map what other processes on this host have.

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
            is_last_attempt = monotonic() >= self._deadline
            if is_last_attempt:  # A slow host may never have the newest, but it has one that an earlier `get` began.
                self._least = self._newer_than + 1
            found = yield from self._attempt(announcement)
            if found is not None:
                return found
            if is_last_attempt:
                raise RpcTimeoutError(
                    f"Version {announcement.version} from {self._ref.owner_name()!r} is still on its way to this host. "
                    "Call `get` again, or pass a larger `timeout`."
                )
            announcement = yield from self._watch()

    def _watch(self) -> Steps[Announcement]:
        announcement: Announcement | None = None
        with contextlib.suppress(RpcTimeoutError):
            announcement = yield from self._ask("watch", self._newer_than, seconds_until(self._deadline))
        if announcement is None:
            owner = self._ref.owner_name()
            raise RpcTimeoutError(
                f"No version above {self._newer_than} came from {owner!r} in time. Pass a larger `timeout`."
            )
        return announcement

    def _ask(self, method: str, *args: object) -> Steps[Any]:
        return outcome_of(call(self._ref, method, *args, timeout=call_timeout(self._deadline)))

    def _attempt(self, announcement: Announcement) -> Steps[Found | None]:
        assembler = assembler_for(announcement, self._target.take())
        if announcement.parts is not None:
            return assembler.version, assembler.from_relay([part.data for part in announcement.parts])
        if not assembler.needs_bytes():
            return assembler.version, assembler.from_relay([])
        if assembler.is_on_this_host() and not self._is_alone:
            return (yield from self._map_publishers(announcement, assembler))
        seconds = min(seconds_until(self._deadline), timing.RELAY / 2)
        located: Located | None = yield from self._ask(
            "locate", *assembler.swarm(), self._least, self._is_alone, seconds
        )
        if located is None:
            return None
        parts = self._map_relay(located)
        if parts is None:
            yield from self._after_failed_mapping((located.relay, located.announcement.version), [located.worker])
            return None
        if located.announcement.version != announcement.version:
            assembler = assembler_for(located.announcement, self._target.take())
        return assembler.version, assembler.from_relay(parts)

    def _map_publishers(self, announcement: Announcement, assembler: Assembler) -> Steps[Found | None]:
        memory = hooks.state(VersionMemory)
        mapped = [memory.read(each.location) for each in announcement.contributions]
        parts = [each for each in mapped if each is not None]
        if len(parts) == len(mapped):
            return assembler.version, assembler.from_publishers(parts)
        if announcement.shards is None:
            return (yield from self._attempt((yield from self._ask("fetch"))))
        yield from self._after_failed_mapping(
            announcement.version, [each.worker for each in announcement.contributions]
        )
        return None

    def _map_relay(self, located: Located) -> Any:
        parts = hooks.state(VersionMemory).read(located.location)
        if parts is not None or located.worker != current.agent().me.uid:
            return parts
        relay = hooks.state(Roles).find(*located.relay)
        stored = None if relay is None else relay.stored(located.announcement.version)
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
