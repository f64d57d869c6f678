"""One worker's part of a context's graph.

Each tensor that leaves is a *send*, numbered by a Lamport clock: whatever was computed from it, on any worker, has a
higher number. Each tensor that arrives ends the local graph in a leaf, whose `Origin` names the send.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .lives import Life

Node = Any
LEAF: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]
_ORIGIN = "_farcall_origin"

supply: ContextVar[Callable[[int], Tensor | None]] = ContextVar("farcall_supply")


class Origin(NamedTuple):
    context: int
    sender: Life
    number: int


class _Sent(torch.autograd.Function):
    """Its output is a stub that holds the graph without the data.

    The stub is on the CPU, so the engine runs this node on the thread that started it, where `supply` is set.
    """

    @staticmethod
    def forward(node: Any, tensor: Tensor, number: int) -> Tensor:
        node.number, node.device = number, tensor.device
        return torch.empty((), dtype=torch.float32, device="cpu")

    @staticmethod
    def backward(node: Any, *_: Any) -> tuple[Tensor | None, None]:
        gradient = supply.get()(node.number)
        return None if gradient is None else gradient.to(node.device), None


class _Received(torch.autograd.Function):
    """The same memory, but neither a leaf nor a view of one, so that it may be changed in place."""

    @staticmethod
    def forward(node: Any, leaf: Tensor) -> Tensor:
        node.set_materialize_grads(False)
        return leaf.detach()

    @staticmethod
    def backward(node: Any, *gradients: Any) -> Any:
        return gradients[0]


def _recorded(function: Any, *args: object) -> Any:
    if torch.is_grad_enabled():
        return function.apply(*args)
    with torch.inference_mode(False), torch.enable_grad():
        return function.apply(*args)


def walk(start: Node, seen: set[Node]) -> Iterator[Node]:
    """The nodes below `start` that are not in `seen`, nearest first. They are added to it."""
    queue = [start]
    for node in queue:
        for below, _ in node.next_functions:
            if below is not None and below not in seen:
                seen.add(below)
                queue.append(below)
                yield below


def marked_origin(leaf: Tensor) -> Origin | None:
    origin: Origin | None = getattr(leaf, _ORIGIN, None)
    return origin


class Graph:
    """Its context's lock guards the clock, the stubs and the index."""

    def __init__(self) -> None:
        self.clock = 0
        self.stubs: dict[int, Tensor] = {}
        self._parameters: dict[Tensor, Origin] = {}
        self._unindexed: list[int] = []
        self._first_above: dict[Node, int] = {}
        self._leaves: dict[int, list[Node]] = {}  # Those that this send was the first to reach.
        self._partners: dict[int, set[int]] = {}  # Sends whose graphs meet.

    def send(self, tensor: Tensor) -> int:
        self.clock = number = self.clock + 1
        self.stubs[number] = _recorded(_Sent, tensor, number)
        self._unindexed.append(number)
        return number

    def receive(self, leaf: Tensor, origin: Origin) -> Tensor:
        if isinstance(leaf, torch.nn.Parameter):
            # It must stay a leaf, and may outlive the context as a parameter of this worker's own.
            self._parameters[leaf] = origin
            return leaf
        if leaf.is_inference():
            return leaf
        setattr(leaf, _ORIGIN, origin)
        received: Tensor = _recorded(_Received, leaf)
        return received

    def origin_of(self, leaf: Tensor) -> Origin | None:
        return self._parameters.get(leaf) or marked_origin(leaf)

    def leaves_if_apart(self, numbers: Collection[int]) -> list[Node] | None:
        """The leaves below these sends, or None if some other send can reach a node below them."""
        self._index(self._unindexed)
        self._unindexed.clear()
        if any(partner not in numbers for number in numbers for partner in self._partners.get(number, ())):
            return None
        return [leaf for number in numbers for leaf in self._leaves[number]]

    def _index(self, numbers: Iterable[int]) -> None:
        """Visits each node once in the context's life."""
        first_above = self._first_above
        for number in numbers:
            leaves = self._leaves[number] = []
            queue: list[Node] = [self.stubs[number].grad_fn]
            for node in queue:
                for below, _ in node.next_functions if node is not None else ():
                    if below is None:
                        continue
                    if (other := first_above.get(below)) is None:
                        first_above[below] = number
                        (leaves if type(below) is LEAF else queue).append(below)
                    elif other != number:
                        self._partners.setdefault(number, set()).add(other)
                        self._partners.setdefault(other, set()).add(number)
