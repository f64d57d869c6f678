"""`Latest`."""

from __future__ import annotations

import contextlib
import operator
from time import monotonic
from typing import Any, Generic

from farcall.rpc import timing
from farcall.rpc.codec import failures
from farcall.rpc.codec.decoder import Incoming, decoding_error
from farcall.rpc.core import current
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.generics import T
from farcall.rpc.options import Seconds
from farcall.rpc.runtime import modes
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving import resident
from farcall.rpc.serving.steps import Steps, check_may_wait, deadline_after, outcome_of, run_here, run_in_background

from . import versions
from .latest_state import LatestState, News, relay_edition
from .versions import PublishedVersion

_WHAT = "a published value"


class Latest(resident.Handle, Generic[T]):
    """The newest of the values that are published to it. It lives on the worker that made it, and can be sent."""

    def __init__(self) -> None:
        self._found(LatestState())

    def publish(self, value: T) -> int:
        """Take a copy of the value, and return its version, which counts from 1. No reader holds this up."""
        resident.check_in_job(self._ref)
        if self._ref.is_owner():
            return int(self._ref._slot.value.publish(value))
        return int(self._call("publish", value, timeout=-1).wait())

    def get(self, newer_than: int = 0, timeout: Seconds | None = None) -> tuple[int, T]:
        """The newest version and its value, which is the reader's own, once that version is above `newer_than`.

        A `timeout` of None is no limit, and 0 does not wait. When it passes, `RpcTimeoutError` is raised.
        """
        check_may_wait(_WHAT)
        return run_here(self._get(newer_than, deadline_after(timeout)))

    def get_async(self, newer_than: int = 0, timeout: Seconds | None = None) -> Future[tuple[int, T]]:
        """Like `get`, but returns a future."""
        return run_in_background(_WHAT, self._get(newer_than, deadline_after(timeout)))

    def _get(self, newer_than: int, deadline: float) -> Steps[tuple[int, T]]:
        if not hasattr(newer_than, "__index__"):
            raise TypeError(f"`newer_than` is a version, not {newer_than!r}. Pass seconds as `timeout=`.")
        newer_than, (seconds, call_timeout) = max(operator.index(newer_than), 0), resident.time_left(deadline)
        news: News | None = None
        try:
            with contextlib.suppress(RpcTimeoutError):
                news = yield from outcome_of(self._call("watch", newer_than, seconds, timeout=call_timeout))
            if news is not None:
                return (yield from self._collect(news, deadline))
        except RpcError:
            resident.check_in_job(self._ref)
            raise
        raise RpcTimeoutError(
            f"No version above {newer_than} came from {self._ref.owner_name()!r} in time. Pass a larger `timeout`."
        )

    def _collect(self, news: News, deadline: float) -> Steps[tuple[int, T]]:
        edition, failed_relay, transfer = news.edition, 0, news.size * timing.RELAY_PER_BYTE
        deadline = max(deadline, monotonic()) + transfer
        if news.relay:
            agent = current.agent()
            relay = agent.membership.peer_of(news.relay)
            patience = resident.time_left(deadline)[1] if relay.is_self else timing.RELAY + transfer
            asking = agent.caller.start(relay, relay_edition, (self._ref, news.version), None, patience)
            try:
                edition = yield from outcome_of(asking)
            except RpcError:
                failed_relay = news.relay
        parts = None if edition is None or edition.posting is None else versions.read(edition.posting)
        if edition is None or (edition.posting is not None and parts is None):
            edition = yield from outcome_of(self._call("fetch", failed_relay, timeout=resident.time_left(deadline)[1]))
            assert edition is not None
        if edition.parts is not None:
            parts = [part.data for part in edition.parts]
        return edition.version, edition.on_gpu if parts is None else self._decode(edition, parts)

    def _decode(self, edition: PublishedVersion, parts: list[memoryview]) -> Any:
        agent = current.agent()
        owner = agent.handles.owner_peer(self._ref)
        try:
            with modes.Using():
                return Incoming(owner.definitions, parts[:-1], edition.handles, None).decode(parts[-1])
        except Exception as cause:
            what, size = f"version {edition.version} from {owner.name!r}", sum(map(len, parts))
            raise failures.caused(decoding_error(cause, what, size, agent.me.name), cause) from cause
