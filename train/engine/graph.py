"""One worker's part of a context's graph, and the gradients of its leaves.

Each tensor that leaves is a *send*, numbered by a Lamport clock: whatever was computed from it, on any worker, has a
higher number. Each tensor that arrives ends the local graph in a leaf, whose `Origin` names the send.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from farcall import rpc
from farcall.rpc import hooks

from . import torch_private
from .incarnations import Incarnation, name_of
from .torch_private import LEAF

Node = Any
Starts = list[tuple[Tensor, Tensor]]  # The outputs that the engine starts from, each with its gradient.
_ORIGIN = "_farcall_origin"
_COPY_BYTES = 64 << 10  # Up to this size, a copy is cheaper than a node written in Python.
_DUMMY_GRADIENT = torch.zeros((), dtype=torch.float32, device="cpu")

supply: ContextVar[Callable[[int], Tensor | None]] = ContextVar("farcall_supply")


class Origin(NamedTuple):
    context: int
    sender: Incarnation
    number: int


class _AwaitGradient(torch.autograd.Function):
    """Its output holds the graph without the data. Its backward takes the gradient from `supply`, which may wait.

    The output is on the CPU, so the engine runs this node on the thread that started it, where `supply` is set.
    """

    @staticmethod
    def forward(node: Any, tensor: Tensor, number: int) -> Tensor:
        node.number = number
        node.device = tensor.device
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


def _recorded(function: Callable[..., Tensor], *args: object) -> Tensor:
    """Call it with gradients on."""
    if torch.is_grad_enabled():
        return function(*args)
    with torch.inference_mode(False), torch.enable_grad():
        return function(*args)


def _is_small(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and tensor.is_cpu and tensor.nbytes <= _COPY_BYTES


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
    """Its context's lock guards the clock, the stubs, the index and the gradients."""

    def __init__(self, context_id: int, lock: threading.RLock) -> None:
        self._context_id = context_id
        self.lock = lock
        self.gradients: dict[Tensor, Tensor] = {}
        self.clock = 0
        # For each send, a tensor whose node only that send leads to: a copy, or the output of `_AwaitGradient`.
        self._stubs: dict[int, Tensor] = {}
        self._awaiting: set[int] = set()
        self._parameters: dict[Tensor, Origin] = {}
        self._unlinked: WeakTensorKeyDictionary | None = None  # Tensors of calls without the context, described.
        self._unindexed: list[int] = []
        self._first_above: dict[Node, int] = {}
        self._leaves: dict[int, list[Node]] = {}  # Those that this send was the first to reach.
        self._partners: dict[int, set[int]] = {}  # Sends whose graphs meet.

    def send(self, tensors: list[Tensor]) -> int:
        """Returns the number of the first. The others have those that follow."""
        first = self.clock + 1
        for tensor in tensors:
            self._unindexed.append(self.add_root(tensor))
        return first

    def add_root(self, tensor: Tensor) -> int:
        """A send that only one pass knows of, and that therefore stays out of the index."""
        self.clock += 1
        number = self.clock
        if _is_small(tensor):
            self._stubs[number] = _recorded(tensor.clone)
        else:
            self._stubs[number] = tensor
            self.awaiting_node(number)
        return number

    def remove_root(self, number: int) -> None:
        self._stubs.pop(number, None)
        self._awaiting.discard(number)

    def awaiting_node(self, number: int) -> Node:
        """Make the send take its gradient from `supply`."""
        if number not in self._awaiting:
            self._stubs[number] = _recorded(_AwaitGradient.apply, self._stubs[number], number)
            self._awaiting.add(number)
        return self._stubs[number].grad_fn

    def start(self, number: int, gradient: Tensor | None) -> tuple[Tensor, Tensor]:
        """What to give the engine, as an output and its gradient, to run from this send."""
        if gradient is None or number in self._awaiting:
            self.awaiting_node(number)
            return self._stubs[number], _DUMMY_GRADIENT
        return self._stubs[number], gradient.cpu()

    def receive(self, leaf: Tensor, origin: Origin) -> Tensor:
        if isinstance(leaf, torch.nn.Parameter):
            # It must stay a leaf, and may outlive the context as a parameter of this worker's own.
            self._parameters[leaf] = origin
            return leaf
        if leaf.is_inference():
            return leaf
        setattr(leaf, _ORIGIN, origin)
        if _is_small(leaf) and not torch_private.is_tied(leaf):
            return _recorded(leaf.clone)
        return _recorded(_Received.apply, leaf)

    @hooks.locked
    def note_unlinked(self, tensor: Tensor, what: str) -> None:
        if self._unlinked is None:
            self._unlinked = WeakTensorKeyDictionary()
        self._unlinked[tensor] = what

    @hooks.locked
    def forget_unlinked(self, tensors: list[Tensor]) -> None:
        if self._unlinked is not None:
            for tensor in tensors:
                self._unlinked.pop(tensor, None)

    def origin_of(self, leaf: Tensor) -> Origin | None:
        if self._unlinked is not None and leaf in self._unlinked:
            raise rpc.RpcError(
                f"The backward pass in autograd context {self._context_id} cannot go on through a tensor of shape "
                f"{tuple(leaf.shape)}. It is {self._unlinked[leaf]}, which was called without the context, as from "
                "another thread. Use rpc_async, or run that thread's work in a copy_context() made inside the block. "
                "If the gradient should stop there, as at a copy of a model, make that call under torch.no_grad()."
            )
        if self._parameters and leaf in self._parameters:  # Even an empty dict would hash the tensor, which is slow.
            return self._parameters[leaf]
        origin = marked_origin(leaf)
        if origin is not None and origin.context != self._context_id:
            raise rpc.RpcError(
                f"The backward pass in autograd context {self._context_id} reached a tensor that "
                f"{name_of(origin.sender)!r} sent in context {origin.context}. Call detach() on a received tensor to "
                "use it in another context."
            )
        return origin

    def differentiate(self, starts: Starts, leaves: list[Tensor], retain_graph: bool) -> Sequence[Tensor | None]:
        """`torch.autograd.grad` with `allow_unused`, less its checks in Python, which cost as much as a small graph."""
        outputs, seeds = zip(*starts, strict=True)
        found: Sequence[Tensor | None] = torch_private.run_engine(
            outputs, seeds, retain_graph, False, tuple(leaves), True, accumulate_grad=False
        )
        self.keep(leaves, found)
        return found

    @hooks.locked
    def keep(self, leaves: Iterable[Tensor], gradients: Iterable[Tensor | None]) -> None:
        for leaf, gradient in zip(leaves, gradients, strict=True):
            if gradient is None:
                continue
            if gradient.is_cuda:  # It was made on the forward pass's stream.
                hooks.protect(gradient)
            if marked_origin(leaf) is not None:
                continue
            earlier = self.gradients.get(leaf)
            if earlier is not None:  # torch adds a sparse tensor to a dense one, but not the other way round.
                total = gradient + earlier if earlier.layout != torch.strided else earlier + gradient
            elif gradient.layout == leaf.layout == torch.strided and gradient.stride() != leaf.stride():
                total = torch.empty_like(leaf).copy_(gradient)  # Fused optimizers need the parameter's strides.
            else:
                total = gradient.clone()  # The engine may give one tensor to several leaves.
            self.gradients[leaf] = total

    def leaves_if_apart(self, numbers: Collection[int]) -> list[Node] | None:
        """The leaves below these sends, or None if some other send can reach a node below them."""
        for number in self._unindexed:
            self._index(number)
        self._unindexed.clear()
        partners = self._partners
        if partners and any(partner not in numbers for number in numbers for partner in partners.get(number, ())):
            return None
        leaves = [leaf for number in numbers for leaf in self._leaves.get(number, ())]
        queue: list[Node] = [self._stubs[number].grad_fn for number in numbers if number not in self._leaves]
        seen: set[Node] = set()
        for node in queue:
            for below, _ in node.next_functions:
                if below is None or below in seen:
                    continue
                seen.add(below)
                other = self._first_above.get(below)
                if other is None:
                    found = leaves if type(below) is LEAF else queue
                    found.append(below)
                elif other not in numbers:
                    return None
        return leaves

    def _index(self, number: int) -> None:
        """It stops at the nodes that earlier sends reach, so each node is visited once in a context."""
        first_above = self._first_above
        leaves = self._leaves.setdefault(number, [])
        top = self._stubs[number].grad_fn  # None if it was sent in inference mode.
        queue: list[Node] = [] if top is None else [top]
        for node in queue:
            for below, _ in node.next_functions:
                if below is None:
                    continue
                other = first_above.get(below)
                if other is None:
                    first_above[below] = number
                    found = leaves if type(below) is LEAF else queue
                    found.append(below)
                elif other != number:
                    self._partners.setdefault(number, set()).add(other)
                    self._partners.setdefault(other, set()).add(number)
