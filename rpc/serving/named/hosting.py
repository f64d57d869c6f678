"""Builds the services of this worker, follows the table of names, and ends them."""

from __future__ import annotations

import contextlib
import threading
from functools import partial
from time import monotonic
from typing import Any

from farcall.rpc import hooks, streams, timing
from farcall.rpc.core import current
from farcall.rpc.core.calls.bookkeeping import unlogged
from farcall.rpc.core.calls.request import WANTED, current_request
from farcall.rpc.core.shutdown_phases import DRAINED
from farcall.rpc.core.values.slot import Slot
from farcall.rpc.errors import RpcCancelledError, RpcError
from farcall.rpc.observe import inspection
from farcall.rpc.protocol.control import NamesChanged, PeerJoined, PeerLost
from farcall.rpc.protocol.directory import CLAIM, RELEASE, UPDATE
from farcall.rpc.protocol.notes import Entry, Version
from farcall.rpc.protocol.states import NEEDS_TURN
from farcall.rpc.runtime.futures import Future
from farcall.rpc.serving.functions import async_execution
from farcall.rpc.serving.steps import Backstage
from farcall.rref.ledger import make_id

from .names import Names
from .rebuilds import Rebuilds
from .recipes import Recipe, Recipes, build


def taken_error(entry: Entry) -> RpcError:
    return RpcError(
        f"The service name {entry.name!r} is taken, by one on {entry.worker!r}. "
        "Pass exist_ok=True to get its handle, or close it first."
    )


class Host:
    """Every worker has one from its start, since it may be returning to its services, or have to keep a recipe."""

    def __init__(self) -> None:
        agent = current.agent()
        self.lock = threading.RLock()
        self._me, self._callee, self._replier = agent.me, agent.callee, agent.replier
        self._references, self._new_id, self._phases = agent.references, agent.call_table.new_id, agent.shutdown_phases
        self._names, self._recipes, self._stage = hooks.state(Names), hooks.state(Recipes), hooks.state(Backstage)
        self._refs: dict[int, int] = {}  # Of the objects here, by the id of their service.
        self._rebuilds = hooks.state(Rebuilds)
        self._rebuilds.build = self._build_again
        self.is_expected_back = False  # If so, its services keep their names when it leaves an elastic job.
        agent.control_plane.subscribe(NamesChanged, self._on_names_changed)
        agent.control_plane.subscribe(PeerJoined, self._on_members_changed)
        agent.control_plane.subscribe(PeerLost, self._on_members_changed)
        agent.shutdown_phases.at(DRAINED, self._end_all)
        inspection.inspector().sections["services"] = self._describe

    def _on_names_changed(self, news: NamesChanged) -> None:
        if news.services:
            self._stage.soon(partial(self._review, news.services))

    def _on_members_changed(self, _: object) -> None:
        self._stage.soon(self._review_all)

    def _review_all(self) -> None:
        """This worker may now be one of those that keep a recipe."""
        self._recipes.drop_closed()
        self._review(self._names.all())

    def _review(self, services: list[Entry]) -> None:
        """Bring this worker in line with what the table now says of these services."""
        if self._phases.phase < DRAINED:
            self._rebuilds.review(services)
        for service in services:
            entry = self._names.latest(service)
            if entry is None:
                self._recipes.drop_if_closed(service.id)
                self.end(service.id)
            elif self._lacks_recipe_of(entry):
                self._recipes.obtain_soon(entry)

    def _lacks_recipe_of(self, entry: Entry) -> bool:
        if entry.is_new or self._phases.phase >= DRAINED or self._recipes.get(entry.id) is not None:
            return False
        return self._me in self._recipes.keepers(entry)

    def _stamp(self) -> int:
        """A number that is greater than any that this worker has drawn before, in this life or an earlier one."""
        return make_id(self._me.uid, self._new_id())

    def create(self, claim: Entry, recipe: Recipe, exist_ok: bool) -> tuple[Entry, Version]:
        names = self._names
        name = claim.name
        while names.wish(CLAIM, claim) and (found := names.get(name)) != claim:
            _check_wanted(name)
            if found is not None and not exist_ok:
                raise taken_error(found)
            names.wait_until(f"service {name!r}", lambda: (now := names.get(name)) is None or not now.is_new)
            version, found = names.directory.version, names.get(name)
            if found is not None and not found.is_new:
                return found, version
        try:
            _check_wanted(name)  # The caller's word that it gave up may have come before the claim.
            began = self._stamp()
            entry = self._build(claim, recipe, is_first_time=True)
            entry = entry._replace(began=began, ended=self._stamp())
            if names.latest(entry) is not None:
                self._recipes.share(entry, recipe, names.directory.version)
        except BaseException:
            names.wish(RELEASE, claim)
            raise
        names.wish(UPDATE, entry)
        return entry, names.directory.version

    def _build(self, entry: Entry, recipe: Recipe, is_first_time: bool) -> Entry:
        value = build(entry.name, recipe, is_first_time)
        slot = Slot((f"service {entry.name!r}", 0))
        slot.fill(value, None, streams.mark())
        ref = self._references.add_named(self._new_id(), slot)
        self._refs[entry.id] = ref
        if self._names.latest(entry) is None:  # It was closed meanwhile, or its caller gave up.
            self.end(entry.id)
        return entry._replace(life=self._me.uid, ref=ref, failure="")

    def _build_again(self, entry: Entry) -> Entry:
        recipe = self._recipes.obtain(entry)
        if recipe is None:
            raise RpcError("Every worker that kept its class and arguments is lost.")
        return self._build(entry, recipe, is_first_time=False)

    @hooks.locked
    def end(self, service: int) -> Slot | None:
        """The object goes when the caller drops the result, so its destructor does not run under the lock."""
        if (ref := self._refs.pop(service, None)) is None:
            return None
        slot = self._references.remove_named(ref)
        assert slot.error is not None
        for request in self._callee.unanswered():  # One may be waiting behind a call that will now never reach it.
            if request.target is slot and request.state == NEEDS_TURN and request.lock_ticket is None:
                self._replier.fail(request, slot.error)
        return slot

    def _end_all(self) -> None:
        if not (self._me.record.world_size or self.is_expected_back):
            deadline = monotonic() + timing.LEAVING_FAREWELLS
            for entry in [each for each in self._names.all() if each.worker == self._me.name]:
                self._names.wish(RELEASE, entry, deadline)
        self.close()

    def close(self) -> None:
        for service in list(self._refs):
            self.end(service)
        self._recipes.close()

    def _describe(self) -> list[dict[str, Any]]:
        return [{"name": each.name, "worker": each.worker, "state": self._state_of(each)} for each in self._names.all()]

    def _state_of(self, entry: Entry) -> str:
        agent = current.agent()
        if not agent.membership.peer_of(entry.life).gone:
            return "being built" if entry.is_new else f"failed: {entry.failure}" if entry.failure else "serving"
        if (latest := agent.membership.addressed.get(entry.worker)) is not None and not latest.gone:
            return f"being built again, after {entry.failure}" if entry.failure else "being built again"
        return "lost for good" if agent.restarts.is_gone_for_good(entry.worker) else "waiting for its worker"


def _check_wanted(name: str) -> None:
    request = current_request.get()
    if request is not None and request.interest != WANTED:
        raise RpcCancelledError(f"The making of service {name!r} was given up.")


@hooks.bookkeeping
@async_execution
def wait_for_rebuilds(name: str) -> Future[None]:
    """Ends when the constructor of a new service with this name would not run beside that of an older one."""
    return hooks.state(Rebuilds).turn_of_new(name)


@unlogged
def create_service(claim: Entry, recipe: Recipe, exist_ok: bool) -> tuple[Entry, Version]:
    return hooks.state(Host).create(claim, recipe, exist_ok)


def abandon_service(claim: Entry) -> None:
    """The caller of `create_service` has stopped waiting. The object goes with its name, or as soon as it is built."""
    with contextlib.suppress(RpcError):  # This worker has shut down.
        hooks.state(Names).release_soon(claim)


@hooks.bookkeeping
def end_service(service: int) -> None:
    hooks.state(Host).end(service)
