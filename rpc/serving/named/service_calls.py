"""Takes a call through a service's handle to the object's present life, or keeps it until there is one."""

from __future__ import annotations

import threading
from collections import deque
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from farcall.rpc import hooks, timing
from farcall.rpc.codec import encoder, versions
from farcall.rpc.core import current
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.errors import ClosedError, RpcError, RpcTimeoutError, WorkerLostError
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.control import NamesChanged, PeerLost
from farcall.rpc.protocol.notes import Entry, Version
from farcall.rpc.runtime import context
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving.steps import Backstage, DeadlineTimer, Waiter
from farcall.rref.handle import RRef
from farcall.rref.proxy import Mode

from . import rebuilds
from .names import Names


class Sighting(NamedTuple):
    """A service as some worker saw it. Its table may have been ahead of this one's."""

    entry: Entry
    version: Version


class Route(NamedTuple):
    peer: Peer
    target: RRef[Any]  # Only its id is used. The ledger does not know of it.


class _Postponed(Waiter[Any]):
    def __init__(self, service: Sighting, method: str, body: hooks.Handover[Any], seconds: float) -> None:
        super().__init__(f"the return of service {service.entry.name!r}", self._cancel_sent)
        self.service, self.method, self.seconds = service, method, seconds
        self.body: hooks.Handover[Any] | None = body
        self.deadline = monotonic() + seconds if seconds else timing.NEVER
        self._sent: Future[Any] | None = None

    def _cancel_sent(self) -> None:
        if (sent := self._sent) is not None:
            sent.cancel()

    def follow(self, sent: Future[Any]) -> None:
        self._sent, self.body = sent, None
        sent._listen(lambda: self._stage.soon(self._pass_on))
        if self.future.done():
            sent.cancel()

    def _pass_on(self) -> None:
        if (sent := self._sent) is not None:
            self._sent = None
            try:
                self.finish(sent.value())
            except BaseException as error:
                self.fail(error)


class ServiceCalls:
    def __init__(self) -> None:
        agent = current.agent()
        self.lock = threading.RLock()
        self._caller, self._membership, self._restarts = agent.caller, agent.membership, agent.restarts
        self._home, self._changed = agent.handles, agent.control_plane.changed
        self.names, self._stage, self._timer = (
            hooks.state(Names),
            hooks.state(Backstage),
            DeadlineTimer(self._review_all),
        )
        # A call stays here until it has been sent, so that no later one to its service overtakes it.
        self._lines: dict[int, deque[_Postponed]] = {}  # By the service's id.
        self.methods: dict[
            int, versions.Definition
        ] = {}  # For the services that were made here from a notebook's code.
        self._arrivals: deque[_Postponed] = deque()  # The calling thread takes no lock.
        agent.control_plane.subscribe(NamesChanged, self._on_names_changed)
        agent.control_plane.subscribe(PeerLost, self._on_loss)

    def _on_names_changed(self, news: NamesChanged) -> None:
        if self._lines and news.services:
            self._stage.soon(partial(self._review, [each.id for each in news.services]))

    def _on_loss(self, _: PeerLost) -> None:
        if self._lines:
            self._stage.soon(self._review_all)

    def entry_of(self, service: Sighting) -> Entry | None:
        """None once it is closed."""
        if self.names.directory.version < service.version:
            return service.entry
        return self.names.latest(service.entry)

    def _route_to(self, service: Sighting) -> Route | None:
        """None while there is reason to wait."""
        self.names.check_open()
        if (entry := self.entry_of(service)) is None:
            raise ClosedError(f"Service {service.entry.name!r} has been closed. Make it again with rpc.service.")
        if (peer := self._membership.live.get(entry.life)) is not None and not peer.gone:
            if not entry.failure:
                return Route(peer, RRef._unbound()._bind(self._home, entry.ref, entry.life, None))
            raise self._lost_error(
                entry, f"building it again failed ({entry.failure}). Make it anew with exist_ok=True"
            )
        if self._restarts.is_gone_for_good(entry.worker):
            raise self._lost_error(
                entry,
                "that will not be restarted any more. Raise max_restarts, or make it elsewhere with exist_ok=True",
            )
        return None

    def is_lost_for_good(self, service: Sighting) -> bool:
        """If its worker is away, this takes a moment, in which the launcher may say that it has given that up."""
        entry = service.entry

        def is_worker_absent() -> bool:
            return entry.worker in self._restarts.awaited()

        self.names.wait_until(
            f"the launcher of {entry.worker!r}", lambda: not is_worker_absent(), monotonic() + timing.LAUNCHERS_ANSWER
        )
        try:
            self._route_to(service)
        except (WorkerLostError, ClosedError):
            return True
        return False

    def _lost_error(self, entry: Entry, why: str) -> WorkerLostError:
        text = f"Service {entry.name!r} was lost with worker {entry.worker!r}, and {why}."
        return WorkerLostError(text, worker=self._membership.peer_of(entry.life).info)

    def _open_route_to(self, service: Sighting) -> Route | None:
        is_behind_others = self._arrivals and any(
            each.service.entry.id == service.entry.id for each in self._arrivals.copy()
        )
        return None if is_behind_others or service.entry.id in self._lines else self._route_to(service)

    def call(self, service: Sighting, mode: Mode, method: str, body: object, timeout: Any) -> Any:
        if (route := self._open_route_to(service)) is None:
            # A reference needs its owner, and gradients need the very tensors, so those calls wait on their thread.
            if mode == "rpc_async" and context.baggage.get() is None:
                return self._postpone(service, method, body, self._caller.seconds(timeout))
            route, timeout = self.wait_for_route(service, method, timeout)
        return self.send(route, mode, method, self.body_for(service, body), timeout)

    def body_for(self, service: Sighting, arguments: Any) -> object:
        methods = self.methods.get(service.entry.id)
        if methods is not None:
            return encoder.WithMethods(arguments, methods)
        return arguments if any(arguments) else None

    def send(self, route: Route, mode: Mode, method: str, body: Any, timeout: Any) -> Any:
        return self._caller.call_value(
            mode, route.peer, route.target, frames.METHOD, 0, b":" + method.encode(), body, timeout
        )

    def wait_for_route(self, service: Sighting, method: str, timeout: Any) -> tuple[Route, float]:
        """Also returns what is left of the timeout."""
        seconds = self._caller.seconds(timeout)
        deadline, what = monotonic() + seconds if seconds else timing.NEVER, f"service {service.entry.name!r}"
        while (route := self._open_route_to(service)) is None:
            if (now := monotonic()) >= deadline:
                raise self._timeout_error(service, method, seconds)
            rebuilds.note_need(service.entry.name)
            self.names.wait_until(what, lambda: self._open_route_to(service), min(deadline, now + timing.ASK_LAUNCHER))
        return route, left_until(deadline)

    def _postpone(self, service: Sighting, method: str, body: object, seconds: float) -> Future[Any]:
        copy = self._stage.copy(self._stage.encode(body, f"the call of {method} on service {service.entry.name!r}"))
        call = _Postponed(service, method, hooks.Handover(self.body_for(service, copy)), seconds)
        self._arrivals.append(call)
        self._stage.soon(self._admit_arrivals)
        rebuilds.note_need(service.entry.name)
        return call.future

    @hooks.locked
    def _admit_arrivals(self) -> None:
        while self._arrivals:
            call = self._arrivals[0]
            service = call.service.entry.id
            line = self._lines.setdefault(service, deque())
            line.append(self._arrivals.popleft())
            self._timer.fire_by(min(call.deadline, monotonic() + timing.ASK_LAUNCHER))
            if len(line) == 1:
                self._review([service])

    @hooks.locked
    def _review_all(self) -> None:
        self._review(list(self._lines))

    @hooks.locked
    def _review(self, services: list[int]) -> None:
        for service in services:
            line = self._lines.get(service)
            if line is None:
                continue
            waiting: deque[_Postponed] = deque()
            for call in line:
                if self._keeps_waiting(call, is_first=not waiting):
                    waiting.append(call)
            if waiting:
                self._lines[service] = waiting
                self._timer.fire_by(min(monotonic() + timing.ASK_LAUNCHER, *(each.deadline for each in waiting)))
            else:
                del self._lines[service]
                self._changed.notify()

    def _keeps_waiting(self, call: _Postponed, is_first: bool) -> bool:
        try:
            if call.future.done() or call.body is None:
                return False
            if call.deadline <= monotonic():
                raise self._timeout_error(call.service, call.method, call.seconds)
            route = self._route_to(call.service) if is_first else None
            if route is None:
                return True
            call.follow(self.send(route, "rpc_async", call.method, call.body.take(), left_until(call.deadline)))
        except RpcError as error:
            call.fail(error)
        return False

    def _timeout_error(self, service: Sighting, method: str, seconds: float) -> RpcTimeoutError:
        entry = self.entry_of(service) or service.entry
        worker = self._membership.addressed.get(entry.worker)
        if worker is None or worker.gone:
            advice = "Start that worker, or pass a larger `timeout`."
        elif entry.failure:
            advice = f"Its constructor failed ({entry.failure}), and is being tried again. Pass a larger `timeout`."
        else:
            advice = "That worker is back, and builds its services in order. `farcall status` shows how far it is."
        return RpcTimeoutError(
            f"RPC ran for more than set timeout ({seconds * 1000:g} ms): {method} was never sent, as service "
            f"{entry.name!r} has not been built again since {entry.worker!r} was lost. {advice}"
        )


def left_until(deadline: float) -> float:
    """As the timeout of a call, where 0 is no limit."""
    return 0 if deadline == timing.NEVER else max(deadline - monotonic(), 1e-6)
