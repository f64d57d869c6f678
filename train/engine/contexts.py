"""Autograd contexts: how one spreads with calls, and how it is released on every worker that it reached.

A worker passes a release on to all that it sent the context to. A loss may break that chain, so then every holder
reports to the creator.
"""

from __future__ import annotations

import threading
from typing import NamedTuple

import torch
from torch import Tensor

from farcall import _private_names, rpc
from farcall.rpc import hooks

from . import torch_private
from .blocks import is_outside_on_purpose
from .graph import Graph, Origin
from .incarnations import Incarnation, info_of, is_alive, name_of, own_incarnation, try_notify
from .passes import Pass

_COUNT_BITS = 42

PassId = tuple[Incarnation, int]  # The worker that called `backward`, and its count.


class OpenContexts(NamedTuple):
    """A snapshot of one creator's contexts. It keeps a late message from reviving a context that was released."""

    version: int
    last: int
    still_open: frozenset[int]


class Context:
    def __init__(self, context_id: int, creator: Incarnation, me: Incarnation) -> None:
        _private_names.require(torch_private.AUTOGRAD)
        self.id = context_id
        self.creator = creator
        self.me = me
        self.lock = threading.RLock()
        self.released = False
        self.failure = ""  # Why its gradients are incomplete, if they are.
        self.graph = Graph(context_id, self.lock)
        self.passes: dict[PassId, Pass] = {}
        self.reached: set[str] = set()

    def pack(self, to: rpc.WorkerInfo, tensors: list[Tensor]) -> _ContextHeader | None:
        return self.send(to, tensors if torch.is_grad_enabled() else None)

    @hooks.locked
    def send(self, to: rpc.WorkerInfo, tensors: list[Tensor] | None) -> _ContextHeader | None:
        """With None, neither this message nor any that follows from it is linked into the graph."""
        if self.released:
            return None
        self.reached.add(to.name)
        first = None if tensors is None else self.graph.send(tensors)
        return _ContextHeader(self.id, self.creator, self.me, first, self.graph.clock, self.failure)

    @hooks.locked
    def catch_up(self, clock: int) -> Graph:
        self.graph.clock = max(self.graph.clock, clock)
        return self.graph

    def check_live(self) -> None:
        if self.released:
            raise _missing(self.id)

    @hooks.locked
    def copy_of_gradients(self) -> dict[Tensor, Tensor]:
        self.check_live()
        return dict(self.graph.gradients)

    @hooks.locked
    def clear_gradients(self, parameters: list[Tensor], set_to_none: bool) -> None:
        gradients = self.graph.gradients
        for parameter in parameters:
            gradient = gradients.pop(parameter, None)
            if gradient is not None and not set_to_none:
                gradients[parameter] = torch.zeros_like(gradient)

    @hooks.locked
    def pass_for(self, pass_id: PassId) -> Pass:
        self.check_live()
        if pass_id not in self.passes:
            self.passes[pass_id] = Pass(self.graph)
        return self.passes[pass_id]

    def fail(self, what: str, error: BaseException) -> None:
        """From now on no worker steps with this context.

        The news goes to all that hold the context, and also travels with its calls, so that no step can overtake it.
        """
        self.spread_failure(f"{what} failed on {name_of(self.me)!r} with {type(error).__name__}")

    @hooks.locked
    def spread_failure(self, failure: str) -> None:
        if self.failure or self.released:
            return
        self.failure = failure
        for name in (self.reached | {name_of(self.creator)}) - {name_of(self.me)}:
            try_notify(name, _spread_failure, self.id, failure)

    def check_complete(self) -> None:
        if self.failure:
            raise rpc.RpcError(
                f"Autograd context {self.id} may hold only part of its gradients, since {self.failure}. Run the "
                "forward and backward passes again, in a new context."
            )

    @hooks.locked
    def release(self) -> None:
        """Callbacks may hold this object for long, so it is emptied."""
        self.released = True
        self.graph = Graph(self.id, self.lock)
        for each in list(self.passes.values()):
            each.abort(_missing(self.id))
        self.passes = {}


class _WithoutGradients(NamedTuple):
    """The baggage of a function that was called with gradients off. It is in the context, and adds nothing to it."""

    context: Context

    def pack(self, to: rpc.WorkerInfo, tensors: list[Tensor]) -> _ContextHeader | None:
        header = self.context.send(to, None)
        if header is None:
            return None
        return header._replace(computed=frozenset(index for index, each in enumerate(tensors) if not each.is_leaf))


class _ContextHeader(NamedTuple):
    """What a message carries of its context."""

    context: int
    creator: Incarnation
    sender: Incarnation
    first: int | None  # The number of its first send, or None if it is not linked into the graph.
    clock: int
    failure: str
    computed: frozenset[int] = frozenset()  # The tensors that would not require grad, had gradients been off.

    def unpack(self, sender: rpc.WorkerInfo) -> tuple[hooks.Baggage | None, hooks.Adopt | None]:
        context = hooks.state(Contexts).join(self)
        if context is None:
            return None, None
        if self.failure:
            context.spread_failure(self.failure)
        first = self.first
        if first is None:
            return _WithoutGradients(context), lambda index, leaf: leaf.detach() if index in self.computed else leaf
        graph = context.catch_up(self.clock)
        return context, lambda index, leaf: graph.receive(leaf, Origin(self.context, self.sender, first + index))


class _MissedContexts(NamedTuple):
    """The contexts that were open when a call was made without one, as by another thread.

    Their backward passes must not stop in silence at its tensors. The call takes them to the callee too, so that the
    same holds for the calls that its function makes.
    """

    contexts: list[Context]

    def pack(self, to: rpc.WorkerInfo, tensors: list[Tensor]) -> _MissedHeaders:
        headers = [context.send(to, None) for context in self.contexts]
        return _MissedHeaders([each for each in headers if each is not None])

    def adopt_result(self, call: str, index: int, tensor: Tensor) -> Tensor:
        return self.note(f"the result of {call}", tensor)

    def note(self, what: str, tensor: Tensor) -> Tensor:
        for context in self.contexts:
            context.graph.note_unlinked(tensor, what)
        return tensor


class _MissedHeaders(NamedTuple):
    headers: list[_ContextHeader]

    def unpack(self, sender: rpc.WorkerInfo) -> tuple[None, hooks.Adopt]:
        contexts = hooks.state(Contexts)
        missed = _MissedContexts([each for each in map(contexts.join, self.headers) if each is not None])
        what = f"an argument of a function on {name_of(contexts.me)!r}"
        return None, lambda index, leaf: missed.note(f"{what} from {sender.name!r}", leaf)


def _missing(context_id: int) -> rpc.RpcError:
    return rpc.RpcError(
        f"Could not find autograd context with id: {context_id}. It has ended, its creator was lost, or no call "
        "has brought it to this worker. Use the id inside its `with autograd.context()` block."
    )


class Contexts:
    def __init__(self) -> None:
        self.me = own_incarnation()
        self.live: dict[int, Context] = {}
        self.lock = threading.RLock()
        self._name, number = self.me
        self._last = number << _COUNT_BITS
        self._own: set[int] = set()
        self._version = 0
        self._snapshots: dict[Incarnation, OpenContexts] = {}
        hooks.watch_losses(self._on_loss)
        hooks.watch_unlinked(self._unlinked)

    def _unlinked(self) -> _MissedContexts | None:
        if not self.live or not torch.is_grad_enabled() or is_outside_on_purpose.get():
            return None
        return _MissedContexts(list(self.live.values()))

    def claim(self, parameters: list[Tensor]) -> None:
        """These are this worker's own, however they came here."""
        for context in list(self.live.values()):
            context.graph.forget_unlinked(parameters)

    @hooks.locked
    def open(self) -> Context:
        self._last += 1
        context = Context(self._last, self.me, self.me)
        self._own.add(context.id)
        self.live[context.id] = context
        return context

    def end(self, context: Context) -> None:
        self.release(context.id, self.me, self._snapshot(without=context.id), self._name)

    @hooks.locked
    def _snapshot(self, without: int) -> OpenContexts:
        self._own.discard(without)
        self._version += 1
        return OpenContexts(self._version, self._last, frozenset(self._own))

    def join(self, header: _ContextHeader) -> Context | None:
        context = self.live.get(header.context)
        if context is not None or header.creator == self.me:
            return context
        context = self._add(header)
        if context is None:
            return None
        # Checked after the table has it, since a worker counts as gone before `_on_loss` goes through the table.
        if not is_alive(header.creator) or (header.sender != header.creator and not is_alive(header.sender)):
            self._recover(context)
        return None if context.released else context

    @hooks.locked
    def _add(self, header: _ContextHeader) -> Context | None:
        if self._was_released(header.context, header.creator):
            return None
        return self.live.setdefault(header.context, Context(header.context, header.creator, self.me))

    def _was_released(self, context_id: int, creator: Incarnation) -> bool:
        snapshot = self._snapshots.get(creator)
        return snapshot is not None and context_id <= snapshot.last and context_id not in snapshot.still_open

    def gradients_in(self, context_id: int, creator: Incarnation) -> dict[Tensor, Tensor]:
        """For a call that does not carry the context. A worker that it never reached has none."""
        context = self.live.get(context_id)
        if context is not None:
            context.check_complete()
            return context.copy_of_gradients()
        if creator == self.me or self._was_released(context_id, creator) or not is_alive(creator):
            raise _missing(context_id)
        return {}

    def release(self, context_id: int, creator: Incarnation, snapshot: OpenContexts, told_by: str) -> None:
        context = self._remove(context_id, creator, snapshot)
        if context is not None:
            context.release()
            for name in context.reached - {told_by, name_of(creator), self._name}:
                try_notify(name, _release, context_id, creator, tuple(snapshot), self._name)

    @hooks.locked
    def _remove(self, context_id: int, creator: Incarnation, snapshot: OpenContexts) -> Context | None:
        known = self._snapshots.get(creator)
        if known is None or known.version < snapshot.version:
            self._snapshots[creator] = snapshot
        return self.live.pop(context_id, None)

    @hooks.locked
    def add_holder(self, context_id: int, holder: str) -> None:
        if context_id in self._own:
            self.live[context_id].reached.add(holder)
        else:
            try_notify(holder, _release, context_id, self.me, tuple(self._snapshot(without=context_id)), self._name)

    def _recover(self, context: Context) -> None:
        """A worker that was to pass on this context's release may have been lost."""
        if not is_alive(context.creator):
            self.live.pop(context.id, None)
            context.release()
        elif context.creator != self.me:
            try_notify(name_of(context.creator), _add_holder, context.id, self._name)

    def _on_loss(self, info: rpc.WorkerInfo) -> None:
        for context in list(self.live.values()):
            self._recover(context)
            for (driver, _), each in context.passes.copy().items():
                if not is_alive(driver):
                    text = f"Worker {name_of(driver)!r}, which ran this backward pass, was lost."
                    each.abort(rpc.WorkerLostError(text, worker=info_of(name_of(driver))))
        for creator in list(self._snapshots):
            if name_of(creator) == info.name and not is_alive(creator):
                self._snapshots.pop(creator, None)

    def close(self) -> None:
        for context in list(self.live.values()):
            context.release()
        self.live.clear()


def _release(context_id: int, creator: Incarnation, snapshot: tuple[int, int, frozenset[int]], told_by: str) -> None:
    hooks.state(Contexts).release(context_id, creator, OpenContexts(*snapshot), told_by)


def _spread_failure(context_id: int, failure: str) -> None:
    context = hooks.state(Contexts).live.get(context_id)
    if context is not None:
        context.spread_failure(failure)


def _add_holder(context_id: int, holder: str) -> None:
    hooks.state(Contexts).add_holder(context_id, holder)


def find(context_id: int) -> Context:
    context = hooks.state(Contexts).live.get(context_id)
    if context is None:
        raise _missing(context_id)
    return context


def current() -> Context | None:
    baggage = hooks.baggage.get()
    context = baggage.context if isinstance(baggage, _WithoutGradients) else baggage
    return context if isinstance(context, Context) and not context.released else None
