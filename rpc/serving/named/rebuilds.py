"""Builds a returning worker's services again, in the order in which they were first built.

A constructor may depend on what an earlier one did to the process, such as seeding torch. So each waits until those
before it have succeeded or failed for good. There are two exceptions, without which it could wait for ever: a service
that a running constructor asks for goes first, and constructors that first ran side by side may do so again.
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
from farcall.rpc.core import current
from farcall.rpc.core.calls.bookkeeping import unlogged
from farcall.rpc.core.shutdown_phases import DRAINED
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol.directory import UPDATE
from farcall.rpc.protocol.notes import Entry
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving.steps import Backstage

from .names import Names

log = logging.getLogger("farcall")

_LONGEST_FAILURE = 2000  # Characters. Every worker gets the text.
_RETRIES_WITHOUT_LAUNCHER = 2  # Where farcall does not restart the worker, it has no count of restarts to go by.

_is_rebuilding: ContextVar[bool] = ContextVar("farcall_rebuilding", default=False)


@dataclass
class _Rebuild:
    entry: Entry
    retries_left: int
    pause: float  # Before the next try.
    has_started: bool = False
    call: Future[None] | None = None  # The present try.


class Rebuilds:
    build: Callable[[Entry], Entry]  # Runs a service's constructor, and returns its new entry. The host sets it.

    def __init__(self) -> None:
        agent = current.agent()
        self.lock = threading.RLock()
        self._me = agent.me
        self._caller = agent.caller
        self._phases = agent.shutdown_phases
        self._place = agent.replier.place
        self._names = hooks.state(Names)
        self._stage = hooks.state(Backstage)
        self._seen: set[int] = set()  # The services from earlier lives that were ever in `_unfinished`.
        self._unfinished: OrderedDict[int, _Rebuild] = OrderedDict()  # By the service's id, in the order of building.
        self._first: _Rebuild | None = None
        self._has_read_table = False
        self._needed: set[str] = set()  # The names that constructors have asked for.
        self._newcomers: list[tuple[str, Future[None]]] = []  # New services that wait for the rebuilds, by name.

    @hooks.locked
    def review(self, services: list[Entry]) -> None:
        """Act on what the table now says of these services."""
        for service in services:
            if self._names.latest(service) is None:
                self._unfinished.pop(service.id, None)
        if any(map(self._is_due, services)):
            self._read_table()
        self._advance()

    def _is_due(self, entry: Entry) -> bool:
        is_from_earlier_life = entry.worker == self._me.name and entry.life < self._me.uid
        return is_from_earlier_life and not entry.is_new and entry.id not in self._seen

    def _read_table(self) -> None:
        """All are taken at once, since reviews run on several threads and may come in any order."""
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
            self._stage.later(timing.REBUILD_ALONE, partial(self._start_companions, first))
        self._first = first
        if first is None:
            self._needed.clear()
            self._let_newcomers_in()

    @hooks.locked
    def _start_companions(self, first: _Rebuild) -> None:
        """Constructors that overlapped at first have no order, and the slow one may be waiting for another."""
        if first is self._first:
            for rebuild in self._unfinished.values():
                if rebuild.entry.began < first.entry.ended:
                    self._start(rebuild)

    @hooks.locked
    def hurry(self, name: str) -> None:
        """A constructor is about to wait for this service."""
        self._needed.add(name)
        self._let_newcomers_in()
        entry = self._names.get(name)
        if entry is not None and entry.id in self._unfinished:
            self._start(self._unfinished[entry.id])

    @hooks.locked
    def turn_of_new(self, name: str) -> Future[None]:
        if not self._has_read_table:  # The question may have overtaken the first review.
            self._read_table()
        turn: Future[None] = Future()
        self._newcomers.append((name, turn))
        self._advance()
        self._let_newcomers_in()
        return turn

    def _let_newcomers_in(self) -> None:
        still_waiting = []
        for name, turn in self._newcomers:
            if self._unfinished and name not in self._needed:
                still_waiting.append((name, turn))
            else:
                turn._finish(None, None, self._stage.pool)
        self._newcomers = still_waiting

    def _start(self, rebuild: _Rebuild) -> None:
        if not rebuild.has_started:
            rebuild.has_started = True
            self._stage.soon(partial(self._submit, rebuild))

    def _submit(self, rebuild: _Rebuild) -> None:
        """Each try is a call to this worker, so that it waits for `on_start` and for a thread as any function does."""
        if self._phases.phase >= DRAINED:
            return
        with contextlib.suppress(RpcError):  # This worker has shut down.
            call = self._caller.start(self._me, _try_to_rebuild, (rebuild.entry.id,), None, 0)
            rebuild.call = call
            call._listen(partial(self._stage.soon, partial(self._after_try, rebuild, call)))

    @hooks.locked
    def _after_try(self, rebuild: _Rebuild, call: Future[None]) -> None:
        """A service that is still unfinished has failed, or its call was refused for lack of a thread."""
        if rebuild.call is not call:  # A listener may be called twice.
            return
        rebuild.call = None
        if rebuild.entry.id in self._unfinished:
            self._stage.later(rebuild.pause, partial(self._submit, rebuild))
            rebuild.pause = min(2 * rebuild.pause, timing.LONGEST_RESTART_PAUSE)

    def try_once(self, service: int) -> None:
        rebuild = self._unfinished.get(service)
        if rebuild is None:  # It has been closed.
            return
        entry = rebuild.entry
        token = _is_rebuilding.set(True)
        try:
            entry = self.build(entry)
        except BaseException as error:
            entry = self._note_failure(rebuild, error)
        finally:
            _is_rebuilding.reset(token)
        self._names.wish(UPDATE, entry)
        if entry.life == self._me.uid:
            self._finish(service)

    def _note_failure(self, rebuild: _Rebuild, error: BaseException) -> Entry:
        """Returns the service's new entry. Calls keep waiting for as long as that names an earlier life."""
        entry = rebuild.entry._replace(ref=0, failure=failures.describe(error)[:_LONGEST_FAILURE])
        summary = failures.summary(failures.stored(error, self._place))
        if not rebuild.retries_left:
            log.error("Service %r could not be built again. %s", entry.name, summary)
            return entry._replace(life=self._me.uid)
        rebuild.retries_left -= 1
        log.warning(
            "Service %r could not be built again. The next try is in %g s. %s", entry.name, rebuild.pause, summary
        )
        return entry

    @hooks.locked
    def _finish(self, service: int) -> None:
        self._unfinished.pop(service, None)
        self._advance()


def note_need(name: str) -> None:
    """Call before waiting for a service. If a constructor that is being run again waits, that service goes first."""
    if _is_rebuilding.get():
        hooks.state(Rebuilds).hurry(name)


@unlogged
def _try_to_rebuild(service: int) -> None:
    hooks.state(Rebuilds).try_once(service)
