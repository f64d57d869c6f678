"""`Latest`."""

from __future__ import annotations

import contextlib
from time import monotonic
from typing import Any, Generic

from farcall.rpc import hooks, timing
from farcall.rpc.codec import failures
from farcall.rpc.codec.decoder import Incoming, decoding_error
from farcall.rpc.core import current
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.generics import T
from farcall.rpc.options import Seconds
from farcall.rpc.runtime import modes
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.waits import check_may_wait
from farcall.rpc.serving.owned_state import StateHandle, call, call_timeout, check_in_job, seconds_until
from farcall.rpc.serving.steps import (
    Steps,
    deadline_after,
    outcome_of,
    run_here,
    run_in_background,
    to_count,
)

from .latest_state import WHAT, LatestState, VersionOffer, relay_version
from .versions import PublishedVersion, VersionMemory


class Latest(StateHandle, Generic[T]):
    """The newest of the values that are published to it. It lives on the worker that made it, and can be sent."""

    def __init__(self) -> None:
        super().__init__(LatestState())

    def publish(self, value: T) -> int:
        """Take a copy of the value, and return its version, which counts from 1. No reader holds this up."""
        check_in_job(self._ref)
        if self._ref.is_owner():
            return int(self._ref._slot.value.publish(value))
        return int(call(self._ref, "publish", value, timeout=-1).wait())

    def get(self, newer_than: int = 0, timeout: Seconds | None = None) -> tuple[int, T]:
        """The newest version and its value, which is the reader's own, once that version is above `newer_than`.

        A `timeout` of None is no limit, and 0 does not wait. When it passes, `RpcTimeoutError` is raised.
        """
        check_may_wait(WHAT)
        return run_here(self._get(newer_than, deadline_after(timeout)))

    def get_async(self, newer_than: int = 0, timeout: Seconds | None = None) -> Future[tuple[int, T]]:
        """Like `get`, but returns a future."""
        return run_in_background(WHAT, self._get(newer_than, deadline_after(timeout)))

    def _get(self, newer_than: int, deadline: float) -> Steps[tuple[int, T]]:
        newer_than = max(to_count(newer_than, "`newer_than` is a version, not {!r}. Pass seconds as `timeout=`."), 0)
        offer: VersionOffer | None = None
        try:
            with contextlib.suppress(RpcTimeoutError):
                watch = call(self._ref, "watch", newer_than, seconds_until(deadline), timeout=call_timeout(deadline))
                offer = yield from outcome_of(watch)
            if offer is not None:
                return (yield from self._collect(offer, deadline))
        except RpcError:
            check_in_job(self._ref)
            raise
        raise RpcTimeoutError(
            f"No version above {newer_than} came from {self._ref.owner_name()!r} in time. Pass a larger `timeout`."
        )

    def _collect(self, offer: VersionOffer, deadline: float) -> Steps[tuple[int, T]]:
        """Get the value from this host's shared memory if possible, and otherwise from the owner."""
        transfer_time = offer.size * timing.RELAY_PER_BYTE
        deadline = max(deadline, monotonic()) + transfer_time
        published = offer.published
        failed_relay = 0
        if offer.relay:
            agent = current.agent()
            relay = agent.membership.peer_of(offer.relay)
            timeout = call_timeout(deadline) if relay.is_self else timing.RELAY + transfer_time
            asking = agent.caller.start(relay, relay_version, (self._ref, offer.version), None, timeout)
            try:
                published = yield from outcome_of(asking)
            except RpcError:
                failed_relay = offer.relay
        if published is not None and published.location is not None:
            parts = hooks.state(VersionMemory).read(published.location)
            if parts is not None:
                return published.version, self._decode(published, parts)
            published = None
        if published is None:
            fetch = call(self._ref, "fetch", failed_relay, timeout=call_timeout(deadline))
            published = yield from outcome_of(fetch)
            assert published is not None
        if published.parts is None:
            return published.version, published.on_gpu
        return published.version, self._decode(published, [part.data for part in published.parts])

    def _decode(self, published: PublishedVersion, parts: list[memoryview]) -> Any:
        agent = current.agent()
        owner = agent.handles.owner_peer(self._ref)
        try:
            with modes.UsingModes():
                return Incoming(owner.definitions, parts[:-1], published.handles, None).decode(parts[-1])
        except Exception as cause:
            if hooks.is_interruption(cause):
                raise
            what = f"version {published.version} from {owner.name!r}"
            size = sum(map(len, parts))
            raise failures.caused(decoding_error(cause, what, size, agent.me.name), cause) from cause
