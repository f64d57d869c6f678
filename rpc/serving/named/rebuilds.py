"""Builds a returning worker's services again, in the order in which they were first built.

A constructor may depend on what an earlier one did to the process, such as seeding torch. So each waits until those
before it have succeeded or failed for good. There are two exceptions, without which it could wait for ever: a service
that a running constructor asks for goes first, and constructors that first ran side by side may do so again.

A service that is ready is not announced at once, since its calls could draw the next constructor's random numbers.

A service that the program makes meanwhile is built after all of them, unless `on_start` or a called function makes it.
A constructor from a notebook sees the globals that it first had, and the methods then see the present ones.
"""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial

from farcall.rpc import hooks, timing
from farcall.rpc.codec import failures
from farcall.rpc.codec.shared_globals import Bindings
from farcall.rpc.core import current
from farcall.rpc.core.calls.request import current_request
from farcall.rpc.core.shutdown_phases import DRAINED
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol.directory import UPDATE
from farcall.rpc.protocol.messages import ServiceEntry
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving.steps import ServingContext

from .names import Names

log = logging.getLogger("farcall")

_LONGEST_FAILURE = 2000  # Characters. Every worker gets the text.
_RETRIES_WITHOUT_LAUNCHER = 2  # Where farcall does not restart the worker, it has no count of restarts to go by.

# It is set while a constructor is being run again.
_rebuilding: ContextVar[Rebuilds | None] = ContextVar("farcall_rebuilding", default=None)


@dataclass
class _Rebuild:
    entry: ServiceEntry
    retries_left: int
    pause: float  # Before the next try.
    has_started: bool = False


class Rebuilds:
    def __init__(
        self, build: Callable[[ServiceEntry, Bindings], ServiceEntry], remote_try_once: Callable[[int], None]
    ) -> None:
        """`build` runs a constructor, and returns the new entry. A call of `remote_try_once` leads to `try_once`."""
        agent = current.agent()
        self._build = build
        self._remote_try_once = remote_try_once
        self.lock = threading.RLock()
        self._me = agent.me
        self._caller = agent.caller
        self._phases = agent.shutdown_phases
        self._place = agent.replier.place
        self._names = hooks.state(Names)
        self._serving = hooks.state(ServingContext)
        self._seen: set[int] = set()  # The services from earlier incarnations that were ever in `_unfinished`.
        self._unfinished: OrderedDict[int, _Rebuild] = OrderedDict()  # By the service's id, in the order of building.
        self._first: _Rebuild | None = None
        self._has_read_table = False
        self._unannounced: dict[str, ServiceEntry] = {}  # The services that are ready, by name.
        self._needed: set[str] = set()  # The names that constructors have asked for.
        # The notebook globals of the constructors so far. A later one must find what these have set up in them.
        self._bindings: list[Bindings] = []
        # The names of the new services that wait for the rebuilds. An entry may be removed without the lock.
        self._new_services: dict[Future[None], str] = {}

    @hooks.locked
    def review(self, services: list[ServiceEntry]) -> None:
        """Act on what the table now says of these services."""
        for service in services:
            if self._names.latest(service) is None:
                self._unfinished.pop(service.id, None)
        if any(map(self._is_due, services)):
            self._read_table()
        self._advance()

    def _is_due(self, entry: ServiceEntry) -> bool:
        was_built_earlier = entry.worker == self._me.name and entry.host_uid < self._me.uid
        return was_built_earlier and not entry.is_new and entry.id not in self._seen

    def _read_table(self) -> None:
        """Queue every service that is due, and not only those under review, since reviews may come in any order."""
        self._has_read_table = True
        restarts_left = self._me.record.restarts_left
        retries = restarts_left if restarts_left >= 0 else _RETRIES_WITHOUT_LAUNCHER
        for entry in sorted(filter(self._is_due, self._names.all()), key=lambda each: each.ended):
            self._seen.add(entry.id)
            self._unfinished[entry.id] = _Rebuild(entry, retries, timing.FIRST_REBUILD_PAUSE)

    def _advance(self) -> None:
        first = next(iter(self._unfinished.values()), None)
        if first is not None and first is not self._first:
            self._start(first)
            self._serving.later(timing.REBUILD_ALONE, partial(self._start_overlapping, first))
        self._first = first
        if first is None:
            self._needed.clear()
            self._bindings.clear()
            self._announce_all()
            self._release_new_services()

    @hooks.locked
    def _start_overlapping(self, first: _Rebuild) -> None:
        """Start the constructors that first ran beside this slow one, since it may be waiting for one of them."""
        if first is self._first:
            for rebuild in self._unfinished.values():
                if rebuild.entry.began < first.entry.ended:
                    self._start(rebuild)

    @hooks.locked
    def prioritize(self, name: str) -> None:
        """A constructor is about to wait for this service."""
        self._needed.add(name)
        self._announce(name)
        self._release_new_services()
        entry = self._names.get(name)
        if entry is not None and entry.id in self._unfinished:
            self._start(self._unfinished[entry.id])

    @hooks.locked
    def queue_new_service(self, name: str) -> Future[None]:
        """The future ends when the new service may be built. The current call is the one that waits for it."""
        if not self._has_read_table:  # The call may have overtaken the first review.
            self._read_table()
        may_build: Future[None] = Future()
        self._new_services[may_build] = name
        request = current_request.get()
        assert request is not None
        request.when_unwanted(partial(self._new_services.pop, may_build, None))
        self._advance()
        self._release_new_services()
        return may_build

    def _release_new_services(self) -> None:
        for may_build, name in self._new_services.copy().items():
            if not self._unfinished or name in self._needed:
                self._new_services.pop(may_build, None)
                may_build._finish(None, None, self._serving.pool)

    def _start(self, rebuild: _Rebuild) -> None:
        if not rebuild.has_started:
            rebuild.has_started = True
            self._serving.soon(partial(self._submit, rebuild))

    def _submit(self, rebuild: _Rebuild) -> None:
        """Each try is a call to this worker, so that it waits for `on_start` and for a thread as any function does."""
        if self._phases.phase >= DRAINED:
            return
        with contextlib.suppress(RpcError):  # This worker has shut down.
            call = self._caller.start(self._me, self._remote_try_once, (rebuild.entry.id,), None, 0)
            call._listen(partial(self._serving.soon, partial(self._after_try, rebuild)))

    @hooks.locked
    def _after_try(self, rebuild: _Rebuild) -> None:
        """A service that is still unfinished has failed, or its call was refused for lack of a thread."""
        if rebuild.entry.id in self._unfinished:
            self._serving.later(rebuild.pause, partial(self._submit, rebuild))
            rebuild.pause = min(2 * rebuild.pause, timing.LONGEST_RESTART_PAUSE)

    def try_once(self, service: int) -> None:
        rebuild = self._unfinished.get(service)
        if rebuild is None:  # It has been closed.
            return
        entry = rebuild.entry
        bindings: Bindings = {}
        self._bindings.append(bindings)
        token = _rebuilding.set(self)
        try:
            entry = self._build(entry, bindings)
        except BaseException as error:
            entry = self._record_failure(rebuild, error)
        finally:
            _rebuilding.reset(token)
        self._record_try(entry)

    @hooks.locked
    def _record_try(self, entry: ServiceEntry) -> None:
        self._unannounced[entry.name] = entry
        if entry.failure:  # The next try may be long in coming.
            self._announce_all()
        elif entry.name in self._needed:
            self._announce(entry.name)
        elif len(self._unannounced) == 1:
            self._serving.later(timing.REBUILD_UNDISTURBED, self._announce_all)
        if entry.host_uid == self._me.uid:
            self._unfinished.pop(entry.id, None)
            self._advance()

    @hooks.locked
    def _announce_all(self) -> None:
        for name in list(self._unannounced):
            self._announce(name)

    def _announce(self, name: str) -> None:
        if name in self._unannounced:
            self._names.propose_soon(UPDATE, self._unannounced.pop(name))

    def _record_failure(self, rebuild: _Rebuild, error: BaseException) -> ServiceEntry:
        """Returns the service's new entry. Calls keep waiting for as long as that names an earlier incarnation."""
        entry = rebuild.entry._replace(ref=0, failure=failures.describe(error)[:_LONGEST_FAILURE])
        summary = failures.summary(failures.stored(error, self._place))
        if self._unannounced:  # It may have needed one of those through another worker, so this try does not count.
            rebuild.retries_left += 1
        if not rebuild.retries_left:
            log.error("Service %r could not be built again. %s", entry.name, summary)
            return entry._replace(host_uid=self._me.uid)
        rebuild.retries_left -= 1
        log.warning(
            "Service %r could not be built again. The next try is in %g s. %s", entry.name, rebuild.pause, summary
        )
        return entry


def before_waiting_for(name: str) -> None:
    """If it is a constructor that waits for this service in a rebuild, the service goes first."""
    rebuilds = _rebuilding.get()
    if rebuilds is not None:
        rebuilds.prioritize(name)
