"""Takes a call through a service's handle to the object, or holds the call until the object has been rebuilt."""

from __future__ import annotations

import threading
from collections import deque
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import torch

from farcall.backends.interrupts import Deferred
from farcall.rpc import hooks, timing
from farcall.rpc.codec import encoder, versions
from farcall.rpc.core import current
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.errors import ClosedError, RpcError, RpcTimeoutError, WorkerLostError
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.control import NamesChanged
from farcall.rpc.protocol.messages import ServiceEntry
from farcall.rpc.runtime import context
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving.steps import DeadlineTimer, ServingContext, Waiter, left_until, outcome_of
from farcall.rref.handle import RRef
from farcall.rref.proxy import Mode

from . import rebuilds
from .names import KnownService, Names


class Route(NamedTuple):
    peer: Peer
    target: RRef[Any]  # Only its id is used. The ledger does not know of it.


class _Postponed(NamedTuple):
    service: KnownService
    method: str
    body: hooks.Handover[Any]
    seconds: float
    deadline: float
    waiter: Waiter[Any]
    was_unlinked: bool  # If not, contexts that open while it waits must not take it for a call that missed them.


class ServiceCalls:
    def __init__(self) -> None:
        agent = current.agent()
        self.lock = threading.RLock()
        self._caller = agent.caller
        self._membership = agent.membership
        self._restarts = agent.restarts
        self._handles = agent.handles
        self._changed = agent.control_plane.changed
        self.names = hooks.state(Names)
        self._serving = hooks.state(ServingContext)
        self._timer = DeadlineTimer(self._review_all)
        # By the service's id. A call stays here until it has been sent, so that no later one overtakes it.
        self._queues: dict[int, deque[_Postponed]] = {}
        # Calls on their way into `_queues`. A caller may be a destructor, so it must not take the lock.
        self._incoming: deque[_Postponed] = deque()
        self.methods: dict[int, versions.Definition] = {}  # Of the services made here from a notebook's code.
        agent.control_plane.subscribe(NamesChanged, self._on_names_changed)

    def _on_names_changed(self, change: NamesChanged) -> None:
        for service in change.services:
            if self.names.latest(service) is None:
                self.methods.pop(service.id, None)
        if self._queues and change.services:
            self._serving.soon(partial(self._review, [each.id for each in change.services]))

    def entry_of(self, service: KnownService) -> ServiceEntry | None:
        """None once it is closed."""
        if self.names.directory.version < service.version:
            return service.entry
        return self.names.latest(service.entry)

    def _route_to(self, service: KnownService) -> Route | None:
        """None while there is reason to wait."""
        self.names.check_open()
        entry = self.entry_of(service)
        if entry is None:
            raise ClosedError(f"Service {service.entry.name!r} has been closed. Make it again with rpc.service.")
        peer = self._membership.live.get(entry.host_uid)
        if peer is not None and not peer.gone:
            if not entry.failure:
                return Route(peer, RRef._unbound()._bind(self._handles, entry.ref, entry.host_uid, None))
            raise self._lost_error(
                entry, f"building it again failed ({entry.failure}). Make it anew with exist_ok=True"
            )
        if self._restarts.is_gone_for_good(entry.worker):
            raise self._lost_error(
                entry,
                "that will not be restarted any more. Raise max_restarts, or make it elsewhere with exist_ok=True",
            )
        return None

    def is_lost_for_good(self, service: KnownService) -> bool:
        """If the worker is away, this waits a moment for its launcher to say whether it will be restarted."""
        worker = service.entry.worker
        deadline = monotonic() + timing.LAUNCHERS_ANSWER
        self.names.wait_until(f"the launcher of {worker!r}", lambda: worker not in self._restarts.awaited(), deadline)
        try:
            self._route_to(service)
        except (WorkerLostError, ClosedError):
            return True
        return False

    def _lost_error(self, entry: ServiceEntry, why: str) -> WorkerLostError:
        text = f"Service {entry.name!r} was lost with worker {entry.worker!r}, and {why}."
        return WorkerLostError(text, worker=self._membership.peer_of(entry.host_uid).info)

    def _open_route_to(self, service: KnownService) -> Route | None:
        """Like `_route_to`, but also None while earlier calls to the service are postponed."""
        # `_incoming` is read first, since a call leaves it only after its service is in `_queues`.
        if self._incoming and any(each.service.entry.id == service.entry.id for each in self._incoming.copy()):
            return None
        return None if service.entry.id in self._queues else self._route_to(service)

    def call(self, service: KnownService, mode: Mode, method: str, body: object, timeout: Any) -> Any:
        route = self._open_route_to(service)
        if route is None:
            # A reference needs its owner, and gradients need the very tensors, so those calls wait on their thread.
            if mode == "rpc_async" and context.baggage.get() is None:
                return self._postpone(service, method, body, self._caller.seconds(timeout))
            route, timeout = self.wait_for_route(service, method, timeout)
        return self.send(route, mode, method, self.body_for(service, body), timeout)

    def body_for(self, service: KnownService, arguments: Any) -> object:
        methods = self.methods.get(service.entry.id)
        if methods is not None:
            return encoder.WithMethods(arguments, methods.renewed())
        return arguments if any(arguments) else None

    def send(self, route: Route, mode: Mode, method: str, body: Any, timeout: Any) -> Any:
        return self._caller.call_value(
            mode, route.peer, route.target, frames.METHOD, 0, b":" + method.encode(), body, timeout
        )

    def wait_for_route(self, service: KnownService, method: str, timeout: Any) -> tuple[Route, float]:
        """Also returns what is left of the timeout."""
        seconds = self._caller.seconds(timeout)
        deadline = timing.deadline_in(seconds)
        while True:
            route = self._open_route_to(service)
            if route is not None:
                return route, left_until(deadline)
            if monotonic() >= deadline:
                raise self._timeout_error(service, method, seconds)
            rebuilds.before_waiting_for(service.entry.name)
            # The launcher is asked only when the route is looked up, so the wait is cut into short ones.
            next_check = min(deadline, monotonic() + timing.ASK_LAUNCHER)
            self.names.wait_until(f"service {service.entry.name!r}", lambda: self._open_route_to(service), next_check)

    def _postpone(self, service: KnownService, method: str, body: object, seconds: float) -> Future[Any]:
        copy = self._serving.copy(self._serving.encode(body, f"the call of {method} on service {service.entry.name!r}"))
        kept = hooks.Handover(self.body_for(service, copy))
        was_unlinked = self._caller.would_be_unlinked()
        with Deferred():
            waiter: Waiter[Any] = Waiter(f"the return of service {service.entry.name!r}")
            deadline = timing.deadline_in(seconds)
            self._incoming.append(_Postponed(service, method, kept, seconds, deadline, waiter, was_unlinked))
            self._serving.soon(self._enqueue_incoming)
        rebuilds.before_waiting_for(service.entry.name)
        return waiter.future

    @hooks.locked
    def _enqueue_incoming(self) -> None:
        while self._incoming:
            call = self._incoming[0]
            service = call.service.entry.id
            queue = self._queues.setdefault(service, deque())
            queue.append(self._incoming.popleft())
            self._timer.fire_by(min(call.deadline, monotonic() + timing.ASK_LAUNCHER))
            if len(queue) == 1:
                self._review([service])

    @hooks.locked
    def _review_all(self) -> None:
        self._review(list(self._queues))

    @hooks.locked
    def _review(self, services: list[int]) -> None:
        for service in services:
            queue = self._queues.get(service)
            if queue is None:
                continue
            waiting: deque[_Postponed] = deque()
            for call in queue:
                if self._keeps_waiting(call, is_first=not waiting):
                    waiting.append(call)
            if waiting:
                self._queues[service] = waiting
                self._timer.fire_by(min(monotonic() + timing.ASK_LAUNCHER, *(each.deadline for each in waiting)))
            else:
                del self._queues[service]
                self._changed.notify()

    def _keeps_waiting(self, call: _Postponed, is_first: bool) -> bool:
        try:
            if call.waiter.future.done():
                return False
            if call.deadline <= monotonic():
                raise self._timeout_error(call.service, call.method, call.seconds)
            route = self._route_to(call.service) if is_first else None
            if route is None:
                return True
            with torch.set_grad_enabled(call.was_unlinked):
                sent = self.send(route, "rpc_async", call.method, call.body.take(), left_until(call.deadline))
            steps = outcome_of(sent)
            call.waiter.follow(steps, next(steps))
        except RpcError as error:
            call.waiter.fail(error)
        return False

    def _timeout_error(self, service: KnownService, method: str, seconds: float) -> RpcTimeoutError:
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
