"""Builds the services of this worker, follows the table of names, and ends them."""

from __future__ import annotations

import contextlib
import logging
import threading
from functools import partial
from time import monotonic
from typing import Any

from farcall.rpc import hooks, streams, timing
from farcall.rpc.codec.encoder import WithMethods
from farcall.rpc.codec.shared_globals import Bindings
from farcall.rpc.core import current
from farcall.rpc.core.calls.bookkeeping import internal
from farcall.rpc.core.calls.request import WANTED, current_request
from farcall.rpc.core.shutdown_phases import DRAINED
from farcall.rpc.core.values.slot import Slot
from farcall.rpc.errors import RpcCancelledError, RpcError, SerializationError, WorkerLostError
from farcall.rpc.observe import inspection
from farcall.rpc.protocol.control import NamesChanged, PeerJoined, PeerLost
from farcall.rpc.protocol.directory import CLAIM, RELEASE, UPDATE
from farcall.rpc.protocol.messages import ServiceEntry
from farcall.rpc.protocol.states import NEEDS_TICKET
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving.functions import async_execution
from farcall.rpc.serving.steps import ServingContext
from farcall.rref.ledger import make_id

from .names import KnownService, Names
from .rebuilds import Rebuilds
from .recipes import Recipe, Recipes, build
from .service_calls import ServiceCalls

log = logging.getLogger("farcall")


def taken_error(entry: ServiceEntry) -> RpcError:
    return RpcError(
        f"The service name {entry.name!r} is taken, by one on {entry.worker!r}. "
        "Pass exist_ok=True to get its handle, or close it first."
    )


class ServiceHost:
    """Every worker has one from its start, since it may have services to rebuild, or recipes to store."""

    def __init__(self) -> None:
        agent = current.agent()
        self.lock = threading.RLock()
        self._me = agent.me
        self._callee = agent.callee
        self._replier = agent.replier
        self._references = agent.references
        self._new_id = agent.call_table.new_id
        self._phases = agent.shutdown_phases
        self._names = hooks.state(Names)
        self._recipes = hooks.state(Recipes)
        self._serving = hooks.state(ServingContext)
        self._refs: dict[int, int] = {}  # Of the objects here, by the id of their service.
        self.rebuilds = Rebuilds(self._build_again, _try_to_rebuild)
        self.is_expected_back = False  # If so, its services keep their names when it leaves an elastic job.
        agent.control_plane.subscribe(NamesChanged, self._on_names_changed)
        agent.control_plane.subscribe(PeerJoined, self._on_members_changed)
        agent.control_plane.subscribe(PeerLost, self._on_members_changed)
        agent.shutdown_phases.at(DRAINED, self._end_all)
        inspection.inspector().sections["services"] = self._describe

    def _on_names_changed(self, change: NamesChanged) -> None:
        if change.services:
            self._serving.soon(partial(self._review, change.services))

    def _on_members_changed(self, _: object) -> None:
        self._serving.soon(self._review_all)

    def _review_all(self) -> None:
        """After a change of members, this worker may have to store more recipes."""
        self._recipes.drop_closed()
        self._review(self._names.all())

    def _review(self, services: list[ServiceEntry]) -> None:
        """Bring this worker in line with what the table now says of these services."""
        if self._phases.phase < DRAINED:
            self.rebuilds.review(services)
        for service in services:
            entry = self._names.latest(service)
            if entry is None:
                self._recipes.drop_if_closed(service.id)
                self.end(service.id)
            elif self._lacks_recipe_of(entry):
                self._recipes.obtain_soon(entry)

    def _lacks_recipe_of(self, entry: ServiceEntry) -> bool:
        if entry.is_new or self._phases.phase >= DRAINED or self._recipes.get(entry.id) is not None:
            return False
        return self._me in self._recipes.replicas(entry)

    def _stamp(self) -> int:
        """A number that is greater than any that this worker has drawn before, even before a restart."""
        return make_id(self._me.uid, self._new_id())

    def create(self, claim: ServiceEntry, recipe: Recipe, exist_ok: bool) -> KnownService:
        names = self._names
        name = claim.name
        while True:
            names.propose(CLAIM, claim)
            holder = names.get(name)
            if holder == claim:
                break
            _check_wanted(name)
            if holder is not None and not exist_ok:
                raise taken_error(holder)
            names.wait_until(f"service {name!r}", lambda: not names.is_being_built(name))
            existing = names.find(name)
            if existing is not None:
                return existing
        try:
            _check_wanted(name)  # If the caller gave up before the claim was made, nobody else will release the name.
            began = self._stamp()
            entry = self._serve(claim, build(name, recipe, is_first_time=True, bindings={}))
            entry = entry._replace(began=began, ended=self._stamp())
            if names.latest(entry) is not None:
                self._recipes.replicate(entry, recipe, names.directory.version)
        except BaseException:
            names.propose(RELEASE, claim)
            raise
        names.propose(UPDATE, entry)
        return KnownService(entry, names.directory.version)

    def _serve(self, entry: ServiceEntry, value: object) -> ServiceEntry:
        slot = Slot((f"service {entry.name!r}", 0))
        slot.fill(value, None, streams.mark())
        ref = self._references.add_named(self._new_id(), slot)
        self._refs[entry.id] = ref
        if self._names.latest(entry) is None:  # It was closed meanwhile, or its caller gave up.
            self.end(entry.id)
        return entry._replace(host_uid=self._me.uid, ref=ref, failure="")

    def _build_again(self, entry: ServiceEntry, bindings: Bindings) -> ServiceEntry:
        recipe = self._recipes.obtain(entry)
        if recipe is None:
            raise RpcError("Every worker that kept its class and arguments is lost.")
        value = build(entry.name, recipe, is_first_time=False, bindings=bindings)
        if recipe.definitions:
            _catch_up_with_creator(entry, recipe)
        return self._serve(entry, value)

    @hooks.locked
    def end(self, service: int) -> Slot | None:
        """The object goes when the caller drops the result, so its destructor does not run under the lock."""
        ref = self._refs.pop(service, None)
        if ref is None:
            return None
        slot = self._references.remove_named(ref)
        assert slot.error is not None
        for request in self._callee.unanswered():  # One may be waiting behind a call that will now never reach it.
            if request.target is slot and request.state == NEEDS_TICKET and request.lock_ticket is None:
                self._replier.fail(request, slot.error)
        return slot

    def _end_all(self) -> None:
        if not (self._me.record.world_size or self.is_expected_back):
            deadline = monotonic() + timing.LEAVING_FAREWELLS
            for entry in self._names.all():
                if entry.worker == self._me.name:
                    self._names.propose(RELEASE, entry, deadline)
        self.close()

    def close(self) -> None:
        for service in list(self._refs):
            self.end(service)
        self._recipes.close()

    def _describe(self) -> list[dict[str, Any]]:
        return [{"name": each.name, "worker": each.worker, "state": self._state_of(each)} for each in self._names.all()]

    def _state_of(self, entry: ServiceEntry) -> str:
        agent = current.agent()
        if not agent.membership.peer_of(entry.host_uid).gone:
            if entry.is_new:
                return "being built"
            return f"failed: {entry.failure}" if entry.failure else "serving"
        latest = agent.membership.addressed.get(entry.worker)
        if latest is not None and not latest.gone:
            return f"being built again, after {entry.failure}" if entry.failure else "being built again"
        return "lost for good" if agent.restarts.is_gone_for_good(entry.worker) else "waiting for its worker"


def _catch_up_with_creator(entry: ServiceEntry, recipe: Recipe) -> None:
    """The constructor has brought a notebook's globals as they first were. Other workers' calls bring no later ones."""
    agent = current.agent()
    creator = agent.membership.peer_of(recipe.creator)
    if creator.gone:
        return
    try:
        agent.caller.sync(creator, _present_globals, (entry.id,))
    except WorkerLostError:
        pass
    except SerializationError as error:  # Raising would lose the service. The notebook's next call brings its globals.
        log.warning("Service %r has its first globals until the notebook calls it. %s", entry.name, error)


@hooks.bookkeeping
def _present_globals(service: int) -> object:
    """Unpickling the reply fetches them."""
    methods = hooks.state(ServiceCalls).methods.get(service)
    return None if methods is None else WithMethods(None, methods.renewed())


def _check_wanted(name: str) -> None:
    request = current_request.get()
    if request is not None and request.interest != WANTED:
        raise RpcCancelledError(f"The making of service {name!r} was given up.")


@hooks.bookkeeping
@async_execution
def wait_for_rebuilds(name: str) -> Future[None]:
    """Ends when the constructor of a new service with this name would not run beside that of an older one."""
    return hooks.state(ServiceHost).rebuilds.queue_new_service(name)


@internal
def _try_to_rebuild(service: int) -> None:
    hooks.state(ServiceHost).rebuilds.try_once(service)


@internal
def create_service(claim: ServiceEntry, recipe: Recipe, exist_ok: bool) -> KnownService:
    return hooks.state(ServiceHost).create(claim, recipe, exist_ok)


def abandon_service(claim: ServiceEntry) -> None:
    """The caller of `create_service` has stopped waiting. The object goes with its name, or as soon as it is built."""
    with contextlib.suppress(RpcError):  # This worker has shut down.
        hooks.state(Names).propose_soon(RELEASE, claim)


@hooks.bookkeeping
def end_service(service: int) -> None:
    hooks.state(ServiceHost).end(service)
