"""One worker's share of one backward pass: runs torch's engine on the local graph.

Sends whose graphs meet no other send's run as soon as their gradients are here. All others run together, in one run of
the engine, where each send's node waits for its gradient. That cannot deadlock: the engine runs every other ready node
first, and then waits for the highest-numbered send, whose gradient depends only on sends with still higher numbers.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from functools import partial

import torch
from torch import Tensor

from farcall.rpc import hooks

from . import ddp, torch_private
from .graph import Graph, Node, Origin, Starts, supply, walk
from .torch_private import LEAF

Gradients = dict[int, Tensor | None]  # By the number of the send.

_ABOVE_SENDS = 1 << 48  # Of the nodes that are ready, the engine takes the one with the highest sequence number.


class Pass:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.lock = graph.lock
        self._changed = hooks.Signal("gradients from other workers")
        self.held: Gradients = {}
        self._error: BaseException | None = None
        self._numbers: set[int] = set()
        self._seen: set[Node] = set()
        self._leaves: list[Node] = []
        self._engine_run = -1

    def explore(self, numbers: Iterable[int]) -> list[Origin]:
        """Enter these sends, and those held, for `run`. Returns the sends that they newly lead to."""
        known = len(self._leaves)
        for number, top in self._enter(numbers).items():
            torch_private.set_priority(top, number)
            for node in walk(top, self._seen):
                if type(node) is LEAF:
                    if node.variable.requires_grad:  # It may have been frozen since the forward pass.
                        self._leaves.append(node)
                elif torch_private.priority_of(node) < _ABOVE_SENDS:
                    torch_private.set_priority(node, torch_private.priority_of(node) + _ABOVE_SENDS)
        origins = [self._graph.origin_of(leaf.variable) for leaf in self._leaves[known:]]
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
        if self._error is None:
            self._error = error
        self._changed.notify()

    def _take(self, number: int) -> Tensor | None:
        self._engine_run = torch_private.current_engine_run()
        self._changed.wait_until(lambda: number in self.held or self._error is not None)
        if self._error is not None:
            raise self._error  # It unwinds the engine, which passes it on.
        return self.held.pop(number)

    def _is_running(self) -> bool:
        """Hooks also fire in other passes through the same leaf."""
        return bool(torch_private.current_engine_run() == self._engine_run)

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
                    self._graph.differentiate(starts, tensors, retain_graph)

    def _run_with_reducers(
        self, starts: Starts, reduced: set[Tensor], retain_graph: bool, undo: contextlib.ExitStack
    ) -> None:
        """DDP's parameters borrow `.grad` for the run. The gradients of all others are taken before they get there."""

        def divert(tensor: Tensor, gradients: tuple[Tensor | None]) -> tuple[None] | None:
            if not self._is_running():
                return None
            self._graph.keep([tensor], gradients)
            return (None,)

        for leaf in self._leaves:
            if leaf.variable not in reduced:
                undo.enter_context(leaf.register_prehook(partial(divert, leaf.variable)))
        for parameter in reduced:
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = self._graph.gradients.pop(parameter, None)  # What `no_sync` left is reduced too.
        outputs, seeds = zip(*starts, strict=True)
        with hooks.Allowed():
            torch.autograd.backward(outputs, seeds, retain_graph)
        self._graph.keep(reduced, [parameter.grad for parameter in reduced])
