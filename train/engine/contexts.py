"""Autograd contexts: how one spreads with calls, and how it is released on every worker that it reached.

A worker passes a release on to all that it sent the context to. A loss may break that chain, so then every holder
reports to the creator.
"""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from farcall import rpc
from farcall.rpc import hooks

from .graph import Graph, Origin
from .lives import Life, info_of, is_alive, own_life

_COUNT_BITS = 42

PassId = tuple[Life, int]  # The worker that called `backward`, and its count.


class Abortable(Protocol):
    def abort(self, error: BaseException) -> None: ...


class Census(NamedTuple):
    """A creator's contexts at one moment. It tells a late message from a first one, with no list of the released."""

    version: int
    last: int
    still_open: frozenset[int]

    def has_released(self, context_id: int) -> bool:
        return context_id <= self.last and context_id not in self.still_open


class Context:
    def __init__(self, context_id: int, creator: Life, me: Life) -> None:
        self.id, self.creator, self.me = context_id, creator, me
        self.lock = threading.RLock()
        self.released = False
        self.failure = ""  # Why its gradients are incomplete, if they are.
        self.graph = Graph()
        self.gradients: dict[Tensor, Tensor] = {}
        self.passes: dict[PassId, Abortable] = {}
        self.reached: set[str] = set()
        self.unlinked = _Unlinked(self)

    def pack(self, to: rpc.WorkerInfo, tensors: list[Tensor]) -> _Arrival | None:
        return self.send(to, tensors if torch.is_grad_enabled() else None)

    @hooks.locked
    def send(self, to: rpc.WorkerInfo, tensors: list[Tensor] | None) -> _Arrival | None:
        """With None, neither this message nor any that follows from it is linked into the graph."""
        if self.released:
            return None
        self.reached.add(to.name)
        first = None if tensors is None else self.graph.clock + 1
        for tensor in tensors or ():
            self.graph.send(tensor)
        return _Arrival(self.id, self.creator, self.me, first, self.graph.clock, self.failure)

    @hooks.locked
    def catch_up(self, clock: int) -> Graph:
        self.graph.clock = max(self.graph.clock, clock)
        return self.graph

    @hooks.locked
    def copy_of_gradients(self) -> dict[Tensor, Tensor]:
        return dict(self.gradients)

    def fail(self, what: str, error: BaseException) -> None:
        """From now on no worker steps with this context.

        The news goes to all that hold the context, and also travels with its calls, so that no step can overtake it.
        """
        self.spread_failure(f"{what} failed on {self.me[0]!r} with {type(error).__name__}")

    def spread_failure(self, failure: str) -> None:
        if self.failure or self.released:
            return
        self.failure = failure
        for name in (self.reached | {self.creator[0]}) - {self.me[0]}:
            with contextlib.suppress(rpc.RpcError):  # This worker has shut down, or the other is long gone.
                hooks.notify(name, _spread_failure, self.id, failure)

    def check_complete(self) -> None:
        if self.failure:
            raise rpc.RpcError(
                f"Autograd context {self.id} may hold only part of its gradients, since {self.failure}. Run the "
                "forward and backward passes again, in a new context."
            )

    @hooks.locked
    def complete_gradients(self) -> dict[Tensor, Tensor]:
        if self.released:
            raise missing(self.id)
        self.check_complete()
        return dict(self.gradients)

    def release(self) -> set[str]:
        """Returns the workers that it was sent to."""
        for each in self._empty():
            each.abort(missing(self.id))
        return self.reached

    @hooks.locked
    def _empty(self) -> list[Abortable]:
        """Callbacks may hold this object for long."""
        self.released = True
        passes, self.passes, self.graph, self.gradients = self.passes, {}, Graph(), {}
        return list(passes.values())


class _Unlinked:
    """The baggage of a function that was called with gradients off. It is in the context, and adds nothing to it."""

    def __init__(self, context: Context) -> None:
        self.context = weakref.ref(context)

    def pack(self, to: rpc.WorkerInfo, tensors: list[Tensor]) -> _Arrival | None:
        if (context := self.context()) is None or (arrival := context.send(to, None)) is None:
            return None
        return arrival._replace(computed=frozenset(index for index, each in enumerate(tensors) if not each.is_leaf))


class _Arrival(NamedTuple):
    context: int
    creator: Life
    sender: Life
    first: int | None  # The number of its first send.
    clock: int
    failure: str
    computed: frozenset[int] = frozenset()  # The tensors that would not require grad, had gradients been off.

    def unpack(self, sender: rpc.WorkerInfo) -> tuple[hooks.Baggage | None, hooks.Adopt | None]:
        if (context := hooks.state(Contexts).join(self)) is None:
            return None, None
        if self.failure:
            context.spread_failure(self.failure)
        if (first := self.first) is None:
            return context.unlinked, lambda index, leaf: leaf.detach() if index in self.computed else leaf
        graph = context.catch_up(self.clock)
        return context, lambda index, leaf: graph.receive(leaf, Origin(self.context, self.sender, first + index))


def missing(context_id: int) -> rpc.RpcError:
    return rpc.RpcError(
        f"Could not find autograd context with id: {context_id}. It has ended, its creator was lost, or no call "
        "has brought it to this worker. Use the id inside its `with autograd.context()` block."
    )


class Contexts:
    def __init__(self) -> None:
        self.me = own_life()
        self.live: dict[int, Context] = {}
        self.lock = threading.RLock()
        self._last = self.me[1] << _COUNT_BITS
        self._own: set[int] = set()
        self._version = 0
        self._censuses: dict[Life, Census] = {}
        self._closed = False
        hooks.watch_losses(self._on_loss)

    def find(self, context_id: int) -> Context:
        if (context := self.live.get(context_id)) is None:
            raise missing(context_id)
        return context

    @hooks.locked
    def open(self, opened: list[Context]) -> None:
        """The list gets the context before any table does, so that it can be ended after Ctrl-C."""
        self._last += 1
        opened.append(context := Context(self._last, self.me, self.me))
        self._own.add(context.id)
        self.live[context.id] = context

    def end(self, context: Context) -> None:
        """Twice does no harm."""
        self._remove(context.id, self.me, census := self._census(without=context.id))
        self._release_onward(context, census, self.me[0])

    @hooks.locked
    def _census(self, without: int) -> Census:
        self._own.discard(without)
        self._version += 1
        return Census(self._version, self._last, frozenset(self._own))

    def join(self, arrival: _Arrival) -> Context | None:
        if (context := self.live.get(arrival.context)) is not None or arrival.creator == self.me:
            return context
        if (context := self._add(arrival)) is None:
            return None
        # Checked after the table has it, since a worker counts as gone before `_on_loss` goes through the table.
        if not is_alive(arrival.creator) or (arrival.sender != arrival.creator and not is_alive(arrival.sender)):
            self._recover(context)
        return None if context.released else context

    @hooks.locked
    def _add(self, arrival: _Arrival) -> Context | None:
        if (census := self._censuses.get(arrival.creator)) and census.has_released(arrival.context):
            return None
        return self.live.setdefault(arrival.context, Context(arrival.context, arrival.creator, self.me))

    def gradients_in(self, context_id: int, creator: Life) -> dict[Tensor, Tensor]:
        """For a call that does not carry the context. A worker that it never reached has none."""
        if (context := self.live.get(context_id)) is not None:
            return context.complete_gradients()
        census = self._censuses.get(creator)
        if creator == self.me or (census and census.has_released(context_id)) or not is_alive(creator):
            raise missing(context_id)
        return {}

    def release(self, context_id: int, creator: Life, census: Census, told_by: str) -> None:
        if (context := self._remove(context_id, creator, census)) is not None:
            self._release_onward(context, census, told_by)

    def _release_onward(self, context: Context, census: Census, told_by: str) -> None:
        for name in context.release() - {told_by, context.creator[0], self.me[0]}:
            self._notify(name, _release, context.id, context.creator, tuple(census), self.me[0])

    @hooks.locked
    def _remove(self, context_id: int, creator: Life, census: Census) -> Context | None:
        if (known := self._censuses.get(creator)) is None or known.version < census.version:
            self._censuses[creator] = census
        return self.live.pop(context_id, None)

    @hooks.locked
    def enlist(self, context_id: int, holder: str) -> None:
        if context_id in self._own:
            self.live[context_id].reached.add(holder)
        else:
            self._notify(holder, _release, context_id, self.me, tuple(self._census(without=context_id)), self.me[0])

    def _notify(self, name: str, function: Callable[..., None], *args: object) -> None:
        try:
            if not self._closed:
                hooks.notify(name, function, *args)
        except rpc.RpcError:  # This worker has shut down, or the other is long gone.
            return

    def _recover(self, context: Context) -> None:
        if not is_alive(context.creator):
            self.live.pop(context.id, None)
            context.release()
        elif context.creator != self.me:
            self._notify(context.creator[0], _enlist, context.id, self.me[0])

    def _on_loss(self, info: rpc.WorkerInfo) -> None:
        for context in list(self.live.values()):
            self._recover(context)
            for (driver, _), each in list(context.passes.items()):
                if not is_alive(driver):
                    text = f"Worker {driver[0]!r}, which ran this backward pass, was lost."
                    each.abort(rpc.WorkerLostError(text, worker=info_of(driver[0])))
        for creator in list(self._censuses):
            if creator[0] == info.name and not is_alive(creator):
                self._censuses.pop(creator, None)

    def close(self) -> None:
        self._closed = True
        live, self.live = self.live, {}
        for context in list(live.values()):
            context.release()


def _release(context_id: int, creator: Life, census: tuple[int, int, frozenset[int]], told_by: str) -> None:
    hooks.state(Contexts).release(context_id, creator, Census(*census), told_by)


def _spread_failure(context_id: int, failure: str) -> None:
    context = hooks.state(Contexts).live.get(context_id)
    if context is not None:
        context.spread_failure(failure)


def _enlist(context_id: int, holder: str) -> None:
    hooks.state(Contexts).enlist(context_id, holder)


def find(context_id: int) -> Context:
    return hooks.state(Contexts).find(context_id)


def current() -> Context | None:
    baggage = hooks.baggage.get()
    context = baggage.context() if isinstance(baggage, _Unlinked) else baggage
    return context if isinstance(context, Context) and not context.released else None
