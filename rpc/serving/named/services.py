"""`service`, `lookup`, and the handle that they give."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from farcall.backends.interrupts import Deferred
from farcall.rpc import hooks, timing
from farcall.rpc.codec import versions
from farcall.rpc.codec.parcels import Parcel
from farcall.rpc.constants import UNSET_RPC_TIMEOUT
from farcall.rpc.core import current
from farcall.rpc.core.calls.caller import as_arguments
from farcall.rpc.core.calls.request import current_request
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.core.shutdown_phases import GATHERED
from farcall.rpc.errors import ClosedError, RpcError, RpcTimeoutError
from farcall.rpc.options import Seconds
from farcall.rpc.protocol.directory import RELEASE
from farcall.rpc.protocol.messages import ServiceEntry
from farcall.rpc.runtime import waits
from farcall.rpc.runtime.compiling import hidden_from_dynamo
from farcall.rpc.serving.steps import ServingContext, deadline_after, left_until
from farcall.rpc.serving.streams import streaming
from farcall.rpc.worker_info import WorkerInfo
from farcall.rref.handle import DEFAULT_PREFETCH
from farcall.rref.ledger import make_id
from farcall.rref.proxy import How, Proxy, SyncProxy

from . import hosting, rebuilds
from .names import KnownService, Names
from .recipes import Recipe
from .service_calls import ServiceCalls

T = TypeVar("T")
_LONGEST_NAME = 256
_MOST_LISTED = 32


class Service(Generic[T]):
    """A handle to a named object. It stays valid when the object is rebuilt, and can be sent to other workers."""

    def __init__(self, sighting: KnownService) -> None:
        self._known = sighting
        self._calls = hooks.state(ServiceCalls)

    @property
    def name(self) -> str:
        return self._known.entry.name

    def owner_name(self) -> str:
        return self._known.entry.worker

    @hidden_from_dynamo
    def _call_method(self, how: How, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], option: Any) -> Any:
        if how != "stream":
            return self._calls.call(self._known, how, name, (args, kwargs), option)
        route, _ = self._calls.wait_for_route(self._known, name, UNSET_RPC_TIMEOUT)
        body = self._calls.body_for(self._known, (args, kwargs))
        return streaming.Stream(self._calls.send(route, "remote", name, body, 0), route.target._id, option)

    def rpc_sync(self, timeout: Seconds = UNSET_RPC_TIMEOUT) -> Any:
        """A proxy whose methods run on the object, and return their result."""
        return SyncProxy(self, "rpc_sync", timeout)

    def rpc_async(self, timeout: Seconds = UNSET_RPC_TIMEOUT) -> Any:
        """Like `rpc_sync`, but the methods return futures."""
        return Proxy(self, "rpc_async", timeout)

    def remote(self, timeout: Seconds = UNSET_RPC_TIMEOUT) -> Any:
        """Like `rpc_sync`, but the methods return references, which are lost when the worker restarts."""
        return Proxy(self, "remote", timeout)

    def stream(self, *, prefetch: int = DEFAULT_PREFETCH) -> Any:
        """A proxy whose methods are generators, and return a `Stream`."""
        return Proxy(self, "stream", streaming.checked_prefetch(prefetch))

    def close(self) -> None:
        """End the service and free its name. Later calls raise `ClosedError`."""
        with contextlib.suppress(ClosedError):
            self._calls.names.check_open()
            entry = self._calls.entry_of(self._known)
            if entry is None:
                return
            agent = current.agent()
            if not self._calls.names.propose(RELEASE, entry, timing.deadline_in(agent.caller.default_timeout)):
                raise _no_coordinator_error(f"Service {self.name!r} is not closed yet")
            with contextlib.suppress(RpcError):  # If it is only slow, it will see that the name is gone.
                host = agent.membership.peer_of(entry.host_uid)
                agent.caller.sync(host, hosting.end_service, (entry.id,), None, timing.SERVICE_HELPER)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Service) and self._calls is other._calls and self._known.entry.id == other._known.entry.id
        )

    def __hash__(self) -> int:
        return self._known.entry.id

    if not TYPE_CHECKING:  # Type checkers should still reject such a name.

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"A handle has no {name!r}. For a method, write handle.rpc_sync().{name}(...).")

    def __reduce__(self) -> tuple[Any, ...]:
        if not hooks.is_sending():
            raise TypeError(
                f"A service's handle can only be sent in a call. Store its name, {self.name!r}, for lookup."
            )
        self._calls.names.check_open()
        return Service, (self._known,)

    def __copy__(self) -> Service[T]:
        return self

    def __deepcopy__(self, memo: object) -> Service[T]:
        return self

    def __repr__(self) -> str:
        return f"Service({self.name!r}, on={self.owner_name()!r})"


def _no_coordinator_error(what: str) -> RpcTimeoutError:
    return RpcTimeoutError(f"{what}: some worker does not answer. Find it with `farcall status`, and evict it.")


def _check_name(name: str) -> None:
    if not isinstance(name, str):
        raise TypeError(f"A service's name is a string, not {name!r}.")
    if not 0 < len(name) <= _LONGEST_NAME:
        raise ValueError(f"A service's name has 1 to {_LONGEST_NAME} characters, not {len(name)}.")


def service(
    name: str,
    to: str | int | WorkerInfo,
    cls: Callable[..., T],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    exist_ok: bool = False,
    timeout: Seconds = UNSET_RPC_TIMEOUT,
) -> Service[T]:
    """Build `cls(*args, **kwargs)` on worker `to`, under a name, and again whenever that worker returns.

    A name that is taken raises `RpcError`, or with `exist_ok` gives that service's handle. If that service is lost for
    good, `exist_ok` makes a new one in its place. After a timeout no service is left.
    """
    _check_name(name)
    if not callable(cls):
        raise TypeError(f"Write rpc.service(name, worker, cls, args), with a class or a function, not {cls!r}.")
    body = cls, () if args is None else as_arguments(args), dict(kwargs or {})
    agent = current.agent()
    names = hooks.state(Names)
    seconds = agent.caller.seconds(timeout)
    names.catch_up()
    known = names.find(name)
    if known is not None:
        if not exist_ok:
            raise hosting.taken_error(known.entry)
        if not hooks.state(ServiceCalls).is_lost_for_good(known):
            return Service(known)
    deadline = timing.deadline_in(seconds)
    host = agent.membership.find(to)
    if host.gone:
        raise host.lost_error(f"Service {name!r} cannot be made there.")
    mark = versions.definitions.mark
    encoded = hooks.state(ServingContext).encode(body, f"the arguments of service {name!r}", host.request_terms)
    named = versions.definitions.named_since(mark)
    parcel = Parcel.of(encoded)
    # The proposal has the lost service's id. So if several workers replace it at once, none removes another's new one.
    if known is not None and not names.propose(RELEASE, known.entry, deadline):
        raise _no_coordinator_error(f"The lost service {name!r} is not replaced yet")
    try:
        made = _create(name, host, Recipe(parcel, agent.uid, {}), exist_ok, deadline)
    except RpcTimeoutError as error:
        error.add_note(f"Service {name!r} was not made. If its constructor needs longer, pass a larger `timeout`.")
        raise
    methods = versions.methods_in(named, cls)
    if methods is not None:
        hooks.state(ServiceCalls).methods[made.entry.id] = methods
    return Service(made)


def _create(name: str, host: Peer, recipe: Recipe, exist_ok: bool, deadline: float) -> KnownService:
    agent = current.agent()
    # A rebuild may be waiting for `on_start` or for a called function, so those must not wait for it in turn.
    if current_request.get() is None and not waits.this_thread().depth:
        agent.caller.sync(host, hosting.wait_for_rebuilds, (name,), None, left_until(deadline))
    claim = ServiceEntry(name, make_id(agent.uid, agent.call_table.new_id()), host.name, host.uid)
    args = (claim, recipe, exist_ok)
    try:
        made: KnownService = agent.caller.sync(host, hosting.create_service, args, None, left_until(deadline))
    except BaseException:
        # After a timeout or Ctrl-C the host may be at any point of its work. It releases a claim that it makes later.
        # This worker releases one that is made already, so that the name is free for a second try at once.
        with Deferred(), contextlib.suppress(RpcError):
            hooks.notify(host.info, hosting.abandon_service, claim)
            hooks.state(Names).propose_soon(RELEASE, claim)
        raise
    return made


def lookup(name: str, timeout: Seconds | None = None) -> Service[Any]:
    """The handle of the service with this name, once it exists. A `timeout` of None is no limit; 0 does not wait."""
    _check_name(name)
    deadline = deadline_after(timeout)
    names = hooks.state(Names)
    shutdown = current.agent().shutdown_phases
    names.catch_up()
    rebuilds.before_waiting_for(name)

    def will_never_exist() -> bool:
        return shutdown.phase >= GATHERED and names.get(name) is None

    while True:
        found = names.find(name)
        if found is not None:
            return Service(found)
        if will_never_exist():
            raise ClosedError(f"There is no service {name!r}, and the job is shutting down.")
        if not names.wait_until(f"service {name!r}", lambda: names.find(name) or will_never_exist(), deadline):
            others = sorted(each.name for each in names.all() if not each.is_new)[:_MOST_LISTED]
            raise RpcTimeoutError(f"No service {name!r} was made in time. Call rpc.service; the job has {others}.")
