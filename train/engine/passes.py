"""One worker's share of one backward pass: runs torch's engine on the local graph.

Sends whose graphs meet no other send's run as soon as their gradients are here. All others run together, in one run of
the engine, where each send's node waits for its gradient. That cannot deadlock: the engine runs every other ready node
first, and then waits for the highest-numbered send, whose gradient depends only on sends with still higher numbers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward

from farcall import rpc
from farcall.rpc import hooks

from . import ddp
from .contexts import Context, PassId, missing
from .graph import LEAF, Node, Origin, marked_origin, supply, walk
from .incarnations import name_of

Gradients = dict[int, Tensor | None]  # By the number of the send.
Starts = list[tuple[Tensor, Tensor]]  # The outputs that the engine starts from, each with its gradient.

_ABOVE_SENDS = 1 << 48  # Of the nodes that are ready, the engine takes the one with the highest sequence number.


class Pass:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._graph = context.graph
        self.lock = context.lock
        self._changed = hooks.Signal("gradients from other workers")
        self.held: Gradients = {}
        self.error: BaseException | None = None
        self._numbers: set[int] = set()
        self._seen: set[Node] = set()
        self._leaves: list[Node] = []
        self._engine_run = -1

    def explore(self, numbers: Iterable[int]) -> list[Origin]:
        """Enter these sends, and those held, for `run`. Returns the sends that they newly lead to."""
        known = len(self._leaves)
        for number, top in self._enter(numbers).items():
            top._set_sequence_nr(number)
            for node in walk(top, self._seen):
                if type(node) is LEAF:
                    if node.variable.requires_grad:  # It may have been frozen since the forward pass.
                        self._leaves.append(node)
                elif node._sequence_nr() < _ABOVE_SENDS:
                    node._set_sequence_nr(node._sequence_nr() + _ABOVE_SENDS)
        origins = [_origin_of(self._context, leaf.variable) for leaf in self._leaves[known:]]
        return [origin for origin in origins if origin is not None]

    @hooks.locked
    def _enter(self, numbers: Iterable[int]) -> dict[int, Node]:
        fresh = set(numbers) - self._numbers
        if not self._numbers:
            fresh.update(self.held)
        self._numbers |= fresh
        return {number: self._graph.awaiting_node(number) for number in fresh}

    @hooks.on_default_streams
    @hooks.locked
    def give(self, gradients: Gradients) -> None:
        self.held.update(gradients)
        self._changed.notify()

    @hooks.locked
    def abort(self, error: BaseException) -> None:
        if self.error is None:
            self.error = error
        self._changed.notify()

    def _take(self, number: int) -> Tensor | None:
        self._engine_run = torch._C._current_graph_task_id()
        self._changed.wait_until(lambda: number in self.held or self.error is not None)
        if self.error is not None:
            raise AbortedError
        return self.held.pop(number)

    def _is_running(self) -> bool:
        """Hooks also fire in other passes through the same leaf."""
        return torch._C._current_graph_task_id() == self._engine_run

    def run(self, retain_graph: bool, emit: Callable[[Origin, Tensor | None], None]) -> None:
        """Run what was explored. `emit` gets the gradient of each received tensor as soon as it is complete."""

        def on_gradient(origin: Origin, gradient: Tensor | None) -> None:
            if self._is_running():
                emit(origin, gradient)

        if not self._leaves:
            return
        starts = [self._graph.start(number, None) for number in self._numbers]
        tensors = [leaf.variable for leaf in self._leaves]
        with hooks.Deferred(), contextlib.ExitStack() as undo:
            for tensor in tensors:
                origin = self._graph.origin_of(tensor)
                if origin is not None:
                    undo.enter_context(tensor.register_hook(partial(on_gradient, origin)))
            undo.callback(supply.reset, supply.set(self._take))
            # With a thread for each GPU, this one would go on to wait while nodes that it must run were yet to come.
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))
            reduced = ddp.parameters_beside(self._leaves)
            if reduced:
                self._run_with_reducers(starts, reduced, retain_graph, undo)
            else:
                with hooks.Allowed():
                    _keep(self._context, tensors, _differentiate(starts, tensors, retain_graph))

    def _run_with_reducers(
        self, starts: Starts, reduced: set[Tensor], retain_graph: bool, undo: contextlib.ExitStack
    ) -> None:
        """DDP's parameters borrow `.grad` for the run. The gradients of all others are taken before they get there."""

        def divert(tensor: Tensor, gradients: tuple[Tensor | None]) -> tuple[None] | None:
            if not self._is_running():
                return None
            _keep(self._context, [tensor], gradients)
            return (None,)

        for leaf in self._leaves:
            if leaf.variable not in reduced:
                undo.enter_context(leaf.register_prehook(partial(divert, leaf.variable)))
        for parameter in reduced:
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = self._context.gradients.pop(parameter, None)  # What `no_sync` left is reduced too.
        outputs, seeds = zip(*starts, strict=True)
        with hooks.Allowed():
            torch.autograd.backward(outputs, seeds, retain_graph)
        _keep(self._context, reduced, [parameter.grad for parameter in reduced])


class AbortedError(Exception):
    """Unwinds the engine when the pass has failed elsewhere."""


def passes_of(context: Context) -> dict[PassId, Pass]:
    return cast("dict[PassId, Pass]", context.passes)


@hooks.locked
def pass_in(context: Context, pass_id: PassId) -> Pass:
    if context.released:
        raise missing(context.id)
    if pass_id not in context.passes:
        context.passes[pass_id] = Pass(context)
    return passes_of(context)[pass_id]


class _Subgraph(NamedTuple):
    """Sends whose graphs meet no other send's."""

    gradients: Gradients
    leaves: list[Node]
    starts: Starts


@hooks.locked
def _take_if_apart(context: Context, pass_id: PassId, gradients: Gradients) -> _Subgraph | None:
    if context.released:
        raise missing(context.id)
    earlier = passes_of(context).get(pass_id)
    if earlier is not None:
        earlier.give(gradients)
        gradients = earlier.held
    graph = context.graph
    leaves = graph.leaves_if_apart(gradients)
    if leaves is None or ddp.parameters_beside(leaves):
        if earlier is None:
            pass_in(context, pass_id).give(gradients)
        return None
    context.passes.pop(pass_id, None)
    return _Subgraph(gradients, leaves, [graph.start(number, gradient) for number, gradient in gradients.items()])


def run_if_apart(
    context: Context, pass_id: PassId, gradients: Gradients, retain_graph: bool
) -> list[tuple[Origin, Tensor]] | None:
    """The gradients of the received tensors. On None, nothing ran, and the pass holds `gradients`."""
    subgraph = _take_if_apart(context, pass_id, gradients)
    if subgraph is None:
        return None
    variables = [leaf.variable for leaf in subgraph.leaves]
    tensors = [each for each in variables if each.requires_grad]
    if not tensors:
        return []
    origins = [_origin_of(context, tensor) for tensor in tensors]
    token = supply.set(subgraph.gradients.pop)
    try:
        results = _differentiate(subgraph.starts, tensors, retain_graph)
    finally:
        supply.reset(token)
    _keep(context, tensors, results)
    return [(origin, each) for origin, each in zip(origins, results, strict=True) if origin and each is not None]


def _differentiate(starts: Starts, tensors: list[Tensor], retain_graph: bool) -> Sequence[Tensor | None]:
    """`torch.autograd.grad` with `allow_unused`, less its checks in Python, which cost as much as a small graph."""
    outputs, seeds = zip(*starts, strict=True)
    return _engine_run_backward(outputs, seeds, retain_graph, False, tuple(tensors), True, accumulate_grad=False)


def _origin_of(context: Context, leaf: Tensor) -> Origin | None:
    origin = context.graph.origin_of(leaf)
    if origin is not None and origin.context != context.id:
        raise rpc.RpcError(
            f"The backward pass in autograd context {context.id} reached a tensor that {name_of(origin.sender)!r} sent "
            f"in context {origin.context}. Call detach() on a received tensor to use it in another context."
        )
    return origin


@hooks.locked
def _keep(context: Context, leaves: Iterable[Tensor], gradients: Iterable[Tensor | None]) -> None:
    for leaf, gradient in zip(leaves, gradients, strict=True):
        if gradient is None:
            continue
        if gradient.is_cuda and gradient.layout == torch.strided:  # It was made on the stream of the forward pass.
            gradient.record_stream(torch.cuda.current_stream(gradient.device))
        if marked_origin(leaf) is not None:
            continue
        earlier = context.gradients.get(leaf)
        if earlier is not None:  # torch adds a sparse tensor to a dense one, but not the other way round.
            total = gradient + earlier if earlier.layout != torch.strided else earlier + gradient
        elif gradient.layout == leaf.layout == torch.strided and gradient.stride() != leaf.stride():
            total = torch.empty_like(leaf).copy_(gradient)  # Fused optimizers need the parameter's strides.
        else:
            total = gradient.clone()  # The engine may give one tensor to several leaves.
        context.gradients[leaf] = total
