"""What a service is built from, its *recipe*. The service's worker stores it, and so do the two oldest others."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from farcall.rpc import hooks, timing
from farcall.rpc.codec import failures, fetching, shared_globals
from farcall.rpc.codec.decoder import Sender, decoding_error
from farcall.rpc.codec.parcels import Parcel
from farcall.rpc.codec.shared_globals import Bindings
from farcall.rpc.core import current
from farcall.rpc.core.calls.bookkeeping import serve_definition
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol.messages import ServiceEntry, Version
from farcall.rpc.serving.completion import as_completed, wait
from farcall.rpc.serving.steps import Backlog

from .names import Names

_REPLICAS = 2


class Recipe(NamedTuple):
    parcel: Parcel  # The class, the arguments and the keywords.
    creator: int
    # The definitions from the creator's `__main__` that the first build fetched, by version. A rebuild may need them.
    definitions: dict[int, fetching.PackedDefinition]


class _StoredRecipe(NamedTuple):
    recipe: Recipe
    service: ServiceEntry
    version: Version  # Of a table of names that lists the service. This worker's own table may be older.


class _RecordingSender:
    """Records the definitions that are fetched through it."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender
        self.shared_globals = sender.shared_globals
        self.versions: set[int] = set()

    def fetch(self, name: str, version: int, bindings: Bindings) -> Any:
        self.versions.add(version)
        return self._sender.fetch(name, version, bindings)


class _RecallingSender:
    """Falls back on the stored definitions when the creator is gone, or no longer has their versions.

    The creator is asked first, since it leaves out what this worker has, and so keeps shared objects shared.
    """

    def __init__(self, creator: Peer, fetched: fetching.Fetched, recipe: Recipe) -> None:
        self._creator = creator
        self._fetched = fetched
        self._stored = recipe.definitions
        self.shared_globals = fetched.shared_globals

    def fetch(self, name: str, version: int, bindings: Bindings) -> Any:
        if not self._creator.gone:
            with contextlib.suppress(RpcError):
                return self._fetched.fetch(name, version, bindings)
        return self._fetched.unpack_stored(name, version, self._stored[version], bindings)


def build(name: str, recipe: Recipe, is_first_time: bool, bindings: Bindings) -> object:
    """A constructor from a notebook sees the globals as they were when the service was made. `bindings` gets those."""
    construct = _open_recipe(name, recipe, is_first_time, bindings)
    return shared_globals.run_with(bindings, construct)


def _open_recipe(name: str, recipe: Recipe, is_first_time: bool, bindings: Bindings) -> Callable[[], object]:
    agent = current.agent()
    creator = agent.membership.peer_of(recipe.creator)
    if is_first_time:
        sender = _RecordingSender(creator.definitions)
        construct = _open(name, recipe, sender, bindings)
        for version in sender.versions:
            wanted = fetching.Wanted(version, fetching.present_names(), {})
            recipe.definitions[version] = agent.caller.sync(creator, serve_definition, (wanted,))
        return construct
    if not recipe.definitions:
        return _open(name, recipe, creator.definitions, bindings)
    fetched = hooks.state(Recipes).fetched_from.setdefault(creator.uid, creator.definitions)
    return _open(name, recipe, _RecallingSender(creator, fetched, recipe), bindings)


def _open(name: str, recipe: Recipe, sender: Sender, bindings: Bindings) -> Callable[[], object]:
    try:
        make, args, kwargs = recipe.parcel.open(sender, bindings)
    except Exception as cause:
        me = current.agent().me.name
        what = f"the class or the arguments of service {name!r} on {me!r}"
        raise failures.caused(decoding_error(cause, what, len(recipe.parcel.data), me), cause) from cause
    return lambda: make(*args, **kwargs)


class Recipes:
    def __init__(self) -> None:
        agent = current.agent()
        self._caller = agent.caller
        self._membership = agent.membership
        self._names = hooks.state(Names)
        self._by_id: dict[int, _StoredRecipe] = {}
        self._fetches = Backlog()
        # By the creator's uid. A lost creator has no lasting `Peer`, and its services must still share their globals.
        self.fetched_from: dict[int, fetching.Fetched] = {}

    def replicas(self, entry: ServiceEntry) -> list[Peer]:
        others = [each for each in list(self._membership.live.values()) if each.name != entry.worker and not each.gone]
        return sorted(others, key=lambda peer: peer.uid)[:_REPLICAS]

    def get(self, service: int) -> Recipe | None:
        stored = self._by_id.get(service)
        return None if stored is None else stored.recipe

    def store(self, service: ServiceEntry, recipe: Recipe, version: Version) -> None:
        self._by_id[service.id] = _StoredRecipe(recipe, service, version)
        self.drop_if_closed(service.id)

    def replicate(self, service: ServiceEntry, recipe: Recipe, version: Version) -> None:
        self.store(service, recipe, version)
        calls = [self._caller.start(peer, _store, (service, recipe, version)) for peer in self.replicas(service)]
        wait(calls, len(calls), timing.SERVICE_HELPER)

    def obtain(self, service: ServiceEntry) -> Recipe | None:
        """Fetch the recipe if it is not here. All workers are asked at once, so that a stuck one does not matter."""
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
                    self.store(service, recipe, self._names.directory.version)
                    break
        finally:
            for answer in asked:
                answer.cancel()
        return recipe

    def obtain_soon(self, service: ServiceEntry) -> None:
        """One thread fetches them one by one, since a thread for each could use up the pool."""
        self._fetches.add(partial(self._obtain_if_open, service))

    def _obtain_if_open(self, service: ServiceEntry) -> None:
        with contextlib.suppress(Exception):  # A rebuild asks again.
            if self._names.latest(service) is not None:
                self.obtain(service)

    def drop_if_closed(self, service: int) -> None:
        stored = self._by_id.get(service)
        if stored is None or self._names.directory.version < stored.version:
            return
        if self._names.latest(stored.service) is None:
            self._by_id.pop(service, None)

    def drop_closed(self) -> None:
        for service in list(self._by_id):
            self.drop_if_closed(service)

    def close(self) -> None:
        self._by_id = {}


@hooks.bookkeeping
def _store(service: ServiceEntry, recipe: Recipe, version: Version) -> None:
    hooks.state(Recipes).store(service, recipe, version)


@hooks.bookkeeping
def _has(service: int) -> bool:
    return hooks.state(Recipes).get(service) is not None


@hooks.bookkeeping
def _give(service: int) -> Recipe | None:
    return hooks.state(Recipes).get(service)
