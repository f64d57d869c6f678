"""Tensors from one worker to another, in order. A send is a call that leaves the tensor in the receiver's inbox."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor

from farcall import rpc
from farcall.rpc import hooks

from .engine import contexts, graph, torch_private
from .engine.blocks import Carrying
from .engine.inboxes import ALLOWANCE, Gap, Label, TensorInboxes
from .engine.incarnations import Incarnation, info_of, is_alive, name_of, own_incarnation, try_notify

Worker = str | int | rpc.WorkerInfo

_TENSOR_OVERHEAD = 1024  # About what a waiting tensor takes beside its elements.
_tickets = itertools.count()


@dataclass
class _Ceiling:
    """How many bytes may be sent unasked, in all. Answers raise it without a lock, since any recent one will do.

    Each grant of room begins a new one, because the answers to earlier sends may still count that room as free.
    """

    size: int


class _TensorOutbox:
    def __init__(self, sender: Incarnation, receiver: Incarnation) -> None:
        self.sender = sender
        self.receiver = receiver
        self.lock = threading.RLock()
        self.sent = 0
        self.sent_unasked = 0  # In bytes.
        self.ceiling = _Ceiling(min(ALLOWANCE, hooks.options().max_unreceived_bytes))

    @hooks.locked
    def send_unasked(self, tag: Hashable, tensor: Tensor, size: int) -> bool:
        """Returns False if the tensor does not fit under the ceiling."""
        if self.sent_unasked + size > self.ceiling.size:
            return False
        self._send_next(tag, tensor, size, None)
        return True

    def ask_and_send(self, tag: Hashable, tensor: Tensor, size: int, seconds: float) -> None:
        """It waits without the lock, since another thread may have the tensor that the receiver is waiting for."""
        name = name_of(self.receiver)
        ticket = next(_tickets)
        request = (self.sender, self.receiver, ticket, tag, size, self.sent_unasked)
        try:
            try:
                self.ceiling = _Ceiling(rpc.rpc_sync(name, _ask_for_room, request, timeout=seconds))
            except rpc.RpcTimeoutError:
                raise rpc.RpcTimeoutError(
                    f"remote_send sent nothing, since {name!r} gave no room for {size} bytes with tag {tag!r} in "
                    f"{seconds:g} s. Either the tensors that wait there fill its max_unreceived_bytes, or it does not "
                    "answer. Have it call remote_recv, raise that option there, or pass a larger `timeout`."
                ) from None
            self._send_next(tag, tensor, size, ticket)
        except BaseException:
            try_notify(name, _give_room_back, self.sender, ticket)
            raise

    @hooks.locked
    def _send_next(self, tag: Hashable, tensor: Tensor, size: int, ticket: int | None) -> None:
        label = Label(self.sent, tag, size, ticket)
        arguments = (self.sender, self.receiver, tuple(label), tensor)
        unasked = size if ticket is None else 0
        ceiling = self.ceiling
        self.sent += 1
        self.sent_unasked += unasked
        try:
            future = rpc.rpc_async(name_of(self.receiver), _put, arguments, timeout=0)
        except BaseException:  # With signals deferred, a call that raises has sent nothing.
            if self.sent == label.number + 1:
                self.sent -= 1
                self.sent_unasked -= unasked
            else:  # A signal's handler has sent a later tensor meanwhile.
                self._send_gap(label, Gap("its send was interrupted", rpc.RpcError))
            raise
        future.add_done_callback(partial(self._on_answer, label, ceiling))

    def _on_answer(self, label: Label, ceiling: _Ceiling, future: torch.futures.Future[int]) -> None:
        try:
            ceiling.size = max(ceiling.size, future.wait())
        except Exception as error:
            kind = torch.OutOfMemoryError if isinstance(error, torch.OutOfMemoryError) else rpc.RpcError
            self._send_gap(label, Gap(str(error), kind))

    def _send_gap(self, label: Label, gap: Gap) -> None:
        """Later tensors must not wait for one that failed, nor take its place."""
        if is_alive(self.receiver):
            hooks.notify(name_of(self.receiver), _put, self.sender, self.receiver, tuple(label), gap)


class _Outboxes:
    def __init__(self) -> None:
        self._me = own_incarnation()
        self._outboxes: dict[Incarnation, _TensorOutbox] = {}
        hooks.watch_losses(self._on_loss)

    def to(self, receiver: Incarnation) -> _TensorOutbox:
        return self._outboxes.get(receiver) or self._outboxes.setdefault(receiver, _TensorOutbox(self._me, receiver))

    def _on_loss(self, info: rpc.WorkerInfo) -> None:
        for receiver in list(self._outboxes):
            if not is_alive(receiver):
                self._outboxes.pop(receiver, None)


@hooks.prompt
def _put(sender: Incarnation, receiver: Incarnation, label: tuple[Any, ...], item: Tensor | Gap) -> int:
    """Returns the sender's ceiling. The label comes as a plain tuple, which is quicker to send."""
    inboxes = hooks.state(TensorInboxes)
    if inboxes.me != receiver:
        return 0
    ceiling = inboxes.put(sender, Label(*label), item if isinstance(item, Gap) else hooks.Handover(item))
    inboxes.answer_requests()
    return ceiling


@hooks.bookkeeping
@rpc.functions.async_execution
def _ask_for_room(
    sender: Incarnation, receiver: Incarnation, ticket: int, tag: Hashable, size: int, unasked: int
) -> rpc.Future[int]:
    inboxes = hooks.state(TensorInboxes)
    if inboxes.me != receiver:
        raise _receiver_lost(name_of(receiver))
    answer = inboxes.ask(sender, ticket, tag, size, unasked)
    inboxes.answer_requests()
    return answer


def _receiver_lost(name: str) -> rpc.WorkerLostError:
    return rpc.WorkerLostError(
        f"Worker {name!r} was lost, so remote_send sent nothing. Use rpc.wait_for_worker to wait for its return.",
        worker=info_of(name),
    )


def _give_room_back(sender: Incarnation, ticket: int) -> None:
    inboxes = hooks.state(TensorInboxes)
    inboxes.withdraw(sender, ticket)
    inboxes.answer_requests()


def _context_for(tensor: Tensor) -> hooks.Baggage | None:
    """That of the nearest received tensor that this one was computed from, or else the current one."""
    current = contexts.current()
    live = hooks.state(contexts.Contexts).live
    has_other_contexts = len(live) > (0 if current is None else 1)
    if tensor.grad_fn is not None and has_other_contexts:
        for node in graph.walk(tensor.grad_fn, set()):
            origin = graph.marked_origin(node.variable) if type(node) is torch_private.LEAF else None
            context = None if origin is None else live.get(origin.context)
            if context is not None:
                return context
    return None if current is None else hooks.baggage.get()


def _check_tag(tag: object) -> None:
    if not isinstance(tag, int | str):
        raise TypeError(f"A tag is an int or a string, not {tag!r}.")


def _plain(tensor: Tensor) -> Tensor:
    """The same data, as neither a leaf that requires grad nor a parameter.

    If it can be, it is a view. The call then makes the only copy, and never in the middle of an optimizer step.
    """
    is_ordinary = type(tensor) in (Tensor, torch.nn.Parameter) and not (tensor.is_nested or tensor.is_quantized)
    if tensor.layout != torch.strided or not (tensor.is_cuda or (is_ordinary and 0 not in tensor.stride())):
        return tensor.clone()
    return tensor.view_as(tensor) if torch.is_grad_enabled() else tensor.detach()


def _size_of(tensor: Tensor) -> int:
    """About the memory that it takes on the receiver."""
    pieces = hooks.dense_pieces(tensor.detach()) or (tensor,)
    size = 0 if tensor.is_meta else sum(each.numel() * each.element_size() for each in pieces)
    return size + _TENSOR_OVERHEAD


def remote_send(tensor: Tensor, to: Worker, tag: int | str = 0, timeout: float | timedelta | None = None) -> None:
    """Send a copy of the tensor, without waiting for its `remote_recv`.

    It does wait while the receiver is at its `max_unreceived_bytes`, for `timeout` at most. None means the default RPC
    timeout, and 0 no limit.

    A `tag` is an int or a string. A tensor that a `remote_recv` is waiting for always passes. If Ctrl-C interrupts a
    send, the tensor either arrives or was never sent.
    """
    if not isinstance(tensor, Tensor):
        raise TypeError(f"remote_send takes a tensor, not a {type(tensor).__name__}. Use rpc.kv for other values.")
    _check_tag(tag)
    seconds = rpc.get_rpc_timeout() if timeout is None else _seconds(timeout)
    name = rpc.get_worker_info(to).name
    incarnation = hooks.incarnation(name)
    if incarnation is None:
        raise _receiver_lost(name)
    outbox = hooks.state(_Outboxes).to((name, incarnation))
    plain = _plain(tensor)
    size = _size_of(plain)
    with Carrying(_context_for(plain)):
        if not outbox.send_unasked(tag, plain, size):
            outbox.ask_and_send(tag, plain, size, seconds)


def _seconds(timeout: float | timedelta) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    if not seconds >= 0:
        raise ValueError(f"`timeout` is a number of seconds, or 0 for no limit, not {timeout!r}.")
    return seconds


def remote_recv(
    source: Worker,
    tag: int | str = 0,
    device: torch.device | str | int | None = None,
    timeout: float | timedelta | None = None,
) -> Tensor:
    """The next tensor that `source` sent with this tag. A `timeout` of None or 0 means no limit."""
    if isinstance(source, Tensor):
        raise TypeError("remote_recv returns a new tensor and does not fill one. Write tensor = remote_recv(source).")
    _check_tag(tag)
    seconds = _seconds(timeout or 0)
    target = None if device is None else torch.device(device)  # A bad device must raise before a tensor is taken.
    name = rpc.get_worker_info(source).name
    item = hooks.state(TensorInboxes).take(name, tag, seconds)
    if isinstance(item, Gap):
        raise item.kind(f"A tensor that {name!r} sent with tag {tag!r} did not arrive. {item.reason}")
    return item.take() if target is None else item.take().to(target)
