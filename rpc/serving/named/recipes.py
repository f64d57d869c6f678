"""What a service is built from, and who keeps that: its worker, and the two oldest others."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from farcall.rpc import hooks, timing
from farcall.rpc.codec import definitions, failures, shared_globals, versions
from farcall.rpc.codec.decoder import Sender, decoding_error
from farcall.rpc.codec.parcels import Parcel
from farcall.rpc.codec.shared_globals import Bindings
from farcall.rpc.core import current
from farcall.rpc.core.calls.bookkeeping import serve_definition
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol.notes import Entry, Version
from farcall.rpc.runtime import waits
from farcall.rpc.serving.completion import as_completed, wait
from farcall.rpc.serving.steps import Backstage

from .names import Names

_OTHER_KEEPERS = 2
_Opened = tuple[Callable[..., Any], Any, Any]  # The class, the arguments and the keywords.


class Recipe(NamedTuple):
    parcel: Parcel  # The class, the arguments and the keywords.
    creator: int
    # By version, what the service's worker lacks of the creator's `__main__`, for when the creator cannot give it.
    definitions: dict[int, definitions.Packed]


class _Kept(NamedTuple):
    recipe: Recipe
    service: Entry
    version: Version  # Of a table that has the service. This worker's own may be behind that.


class _Recording:
    """Notes the definitions that are fetched through it."""

    def __init__(self, sender: Sender) -> None:
        self._sender, self.shared_globals = sender, sender.shared_globals
        self.versions: set[int] = set()

    def fetch(self, name: str, version: int, bindings: Bindings) -> Any:
        self.versions.add(version)
        return self._sender.fetch(name, version, bindings)


def build(name: str, recipe: Recipe, is_first_time: bool) -> object:
    """A constructor from a notebook sees the globals as they were when the service was made."""
    bindings: Bindings = {}
    make, args, kwargs = _open_recipe(name, recipe, is_first_time, bindings)
    token = shared_globals.of_call.set(bindings)
    try:
        return make(*args, **kwargs)
    finally:
        shared_globals.of_call.reset(token)


def _open_recipe(name: str, recipe: Recipe, is_first_time: bool, bindings: Bindings) -> _Opened:
    agent = current.agent()
    creator = agent.membership.peer_of(recipe.creator)
    if is_first_time:
        sender = _Recording(creator.definitions)
        opened = _open(name, recipe, sender, bindings)
        for version in sender.versions:
            wanted = definitions.Wanted(version, definitions.present_names(), {})
            recipe.definitions[version] = agent.caller.sync(creator, serve_definition, (wanted,))
        return opened
    # The creator's definitions come first, since they share their globals with all else that it sends. But once a class
    # has changed there, they would build another service than the first time.
    if not creator.gone:
        try:
            if not recipe.definitions or agent.caller.sync(creator, _are_current, (list(recipe.definitions),)):
                return _open(name, recipe, creator.definitions, bindings)
        except Exception:  # After many changes it no longer has these versions.
            if not recipe.definitions:
                raise
    stored = definitions.Fetched(lambda wanted: recipe.definitions[wanted.version], waits.blocked_on)
    return _open(name, recipe, stored, bindings)


@hooks.bookkeeping
def _are_current(numbers: list[int]) -> bool:
    return all(versions.definitions.at(version).watched().are_classes_current() for version in numbers)


def _open(name: str, recipe: Recipe, sender: Sender, bindings: Bindings) -> _Opened:
    try:
        opened: _Opened = recipe.parcel.open(sender, bindings)
    except Exception as cause:
        me = current.agent().me.name
        what = f"the class or the arguments of service {name!r} on {me!r}"
        raise failures.caused(decoding_error(cause, what, len(recipe.parcel.data), me), cause) from cause
    return opened


class Recipes:
    def __init__(self) -> None:
        agent = current.agent()
        self._caller, self._membership = agent.caller, agent.membership
        self._names = hooks.state(Names)
        self._stage = hooks.state(Backstage)
        self._by_id: dict[int, _Kept] = {}
        self.lock = threading.RLock()
        self._wanted: dict[int, Entry] = {}  # The services whose recipes are yet to be fetched.
        self._is_fetching = False

    def keepers(self, entry: Entry) -> list[Peer]:
        others = [each for each in list(self._membership.live.values()) if each.name != entry.worker and not each.gone]
        return sorted(others, key=lambda peer: peer.uid)[:_OTHER_KEEPERS]

    def get(self, service: int) -> Recipe | None:
        kept = self._by_id.get(service)
        return None if kept is None else kept.recipe

    def keep(self, service: Entry, recipe: Recipe, version: Version) -> None:
        self._by_id[service.id] = _Kept(recipe, service, version)
        self.drop_if_closed(service.id)

    def share(self, service: Entry, recipe: Recipe, version: Version) -> None:
        self.keep(service, recipe, version)
        calls = [self._caller.start(peer, _keep, (service, recipe, version)) for peer in self.keepers(service)]
        wait(calls, len(calls), timing.SERVICE_HELPER)

    def obtain(self, service: Entry) -> Recipe | None:
        """From whoever has it. All are asked at once, so that a stuck worker does not matter."""
        recipe = self.get(service.id)
        if recipe is not None:
            return recipe
        peers = [peer for peer in list(self._membership.live.values()) if not peer.is_self]
        asked = {self._caller.start(peer, _has, (service.id,)): peer for peer in peers}
        try:
            for answer in as_completed(list(asked)):
                with contextlib.suppress(RpcError):
                    if answer.wait():
                        recipe = self._caller.sync(asked[answer], _give, (service.id,))
                if recipe is not None:
                    self.keep(service, recipe, self._names.directory.version)
                    break
        finally:
            for answer in asked:
                answer.cancel()
        return recipe

    @hooks.locked
    def obtain_soon(self, service: Entry) -> None:
        """One thread fetches them all in turn, since a thread for each could use up the pool."""
        self._wanted[service.id] = service
        if not self._is_fetching:
            self._is_fetching = True
            self._stage.soon(self._fetch_wanted)

    def _fetch_wanted(self) -> None:
        for service in iter(self._next_wanted, None):
            with contextlib.suppress(Exception):  # A rebuild asks again, and the other recipes are still wanted.
                if self._names.latest(service) is not None:
                    self.obtain(service)

    @hooks.locked
    def _next_wanted(self) -> Entry | None:
        self._is_fetching = bool(self._wanted)
        return self._wanted.popitem()[1] if self._wanted else None

    def drop_if_closed(self, service: int) -> None:
        kept = self._by_id.get(service)
        if kept is None or self._names.directory.version < kept.version:
            return
        if self._names.latest(kept.service) is None:
            self._by_id.pop(service, None)

    def drop_closed(self) -> None:
        for service in list(self._by_id):
            self.drop_if_closed(service)

    def close(self) -> None:
        self._by_id = {}


@hooks.bookkeeping
def _keep(service: Entry, recipe: Recipe, version: Version) -> None:
    hooks.state(Recipes).keep(service, recipe, version)


@hooks.bookkeeping
def _has(service: int) -> bool:
    return hooks.state(Recipes).get(service) is not None


@hooks.bookkeeping
def _give(service: int) -> Recipe | None:
    return hooks.state(Recipes).get(service)
