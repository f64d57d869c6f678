"""Tensors from one worker to another, in order. A send is a call that leaves the tensor in the receiver's inbox.

Calls can overtake each other, so they are numbered for each pair of incarnations.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable
from datetime import timedelta
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from farcall import rpc
from farcall.rpc import hooks

from .engine import contexts, graph
from .engine.blocks import Carrying
from .engine.lives import Life, info_of, is_alive, own_life

Worker = str | int | rpc.WorkerInfo


class _Gap(NamedTuple):
    """Stands for a tensor that did not make it."""

    reason: str
    kind: type[Exception] = rpc.RpcError


Item = hooks.Handover[Tensor] | _Gap


class _Outbox:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.sent = 0


class _Inbox:
    def __init__(self, incarnation: int) -> None:
        self.incarnation = incarnation
        self.lost = False
        self.next = 0
        self.early: dict[int, tuple[Hashable, Item]] = {}
        self.ready: dict[Hashable, deque[Item]] = {}


class _Post:
    def __init__(self) -> None:
        self.me = own_life()
        self.outboxes: dict[Life, _Outbox] = {}
        self._inboxes: dict[str, _Inbox] = {}  # Only the latest incarnation's.
        self.lock = threading.RLock()
        self._changed = hooks.Signal("a tensor in remote_recv")
        self._closed = False
        hooks.watch_losses(self._on_loss)

    def _inbox(self, name: str, incarnation: int | None) -> _Inbox:
        inbox = self._inboxes.get(name) or _Inbox(-1)
        if incarnation is not None and incarnation > inbox.incarnation:
            inbox = self._inboxes[name] = _Inbox(incarnation)
        return inbox

    @hooks.locked
    def put(self, sender: Life, number: int, tag: Hashable, item: Item) -> None:
        inbox = self._inbox(*sender)
        if inbox.incarnation == sender[1] and number >= inbox.next:
            inbox.early.setdefault(number, (tag, item))
            while inbox.next in inbox.early:
                tag, item = inbox.early.pop(inbox.next)
                inbox.ready.setdefault(tag, deque()).append(item)
                inbox.next += 1
            self._changed.notify()

    def take(self, name: str, tag: Hashable, seconds: float) -> Item:
        inbox = self._current_inbox(name)
        taken: list[Item] = []
        if not self._changed.wait_until(lambda: self._try_take(inbox, name, tag, taken), seconds or None):
            raise rpc.RpcTimeoutError(
                f"remote_recv got no tensor with tag {tag!r} from {name!r} in {seconds:g} s; the tags "
                f"waiting are {list(inbox.ready)[:16]}. Check the sender's tag, or pass a larger `timeout`."
            )
        return taken[0]

    @hooks.locked
    def _current_inbox(self, name: str) -> _Inbox:
        return self._inbox(name, hooks.incarnation(name))

    @hooks.locked
    def _try_take(self, inbox: _Inbox, name: str, tag: Hashable, taken: list[Item]) -> bool:
        if (queue := inbox.ready.get(tag)) is not None:
            if len(queue) == 1:
                del inbox.ready[tag]
            taken.append(queue.popleft())
        elif self._closed:
            raise rpc.RpcError(f"This worker shut down while remote_recv waited for {name!r}.")
        elif not is_alive((name, inbox.incarnation)):
            raise rpc.WorkerLostError(
                f"Worker {name!r} was lost, and remote_recv has no tensor from it with tag {tag!r}. "
                "Use rpc.wait_for_worker to wait for its replacement.",
                worker=info_of(name),
            )
        return bool(taken)

    @hooks.locked
    def _on_loss(self, info: rpc.WorkerInfo) -> None:
        for life in list(self.outboxes):
            if life[0] == info.name and not is_alive(life):
                self.outboxes.pop(life, None)
        if (inbox := self._inboxes.get(info.name)) and not is_alive((info.name, inbox.incarnation)):
            inbox.early.clear()
            if inbox.lost:  # This loss is of a successor that sent nothing.
                inbox.ready.clear()
            inbox.lost = True
            if not inbox.ready:  # In an elastic job the name may never return.
                del self._inboxes[info.name]
        self._changed.notify()

    def close(self) -> None:
        self._closed = True
        self._changed.notify()


def _put(sender: Life, receiver: Life, number: int, tag: Hashable, item: Tensor | _Gap) -> None:
    if (post := hooks.state(_Post)).me == receiver:
        post.put(sender, number, tag, item if isinstance(item, _Gap) else hooks.Handover(item))


def _fill_gap(sender: Life, receiver: Life, number: int, tag: Hashable, future: torch.futures.Future[None]) -> None:
    """Later tensors must not wait for one that failed, nor take its place."""
    try:
        future.wait()
    except Exception as error:
        if is_alive(receiver):
            kind = torch.OutOfMemoryError if isinstance(error, torch.OutOfMemoryError) else rpc.RpcError
            hooks.notify(receiver[0], _put, sender, receiver, number, tag, _Gap(str(error), kind))


def _context_for(tensor: Tensor) -> hooks.Baggage | None:
    """That of the nearest received tensor that this one was computed from, or else the current one."""
    current, live = contexts.current(), hooks.state(contexts.Contexts).live
    if tensor.grad_fn is not None and len(live) > (current is not None):
        for node in graph.walk(tensor.grad_fn, set()):
            origin = graph.marked_origin(node.variable) if type(node) is graph.LEAF else None
            if origin is not None and (context := live.get(origin.context)) is not None:
                return context
    return current and hooks.baggage.get()


def _check_tag(tag: object) -> None:
    if not isinstance(tag, int | str):
        raise TypeError(f"A tag is an int or a string, not {tag!r}.")


def _plain(tensor: Tensor) -> Tensor:
    """Neither a leaf that requires grad nor a parameter. It takes no room on a GPU, and the call makes the copy."""
    if not (tensor.is_cuda and tensor.layout == torch.strided):
        return tensor.clone()
    return tensor.view_as(tensor) if torch.is_grad_enabled() else tensor.detach()


def remote_send(tensor: Tensor, to: Worker, tag: int | str = 0) -> None:
    """Send a copy of the tensor, without waiting for its `remote_recv`."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"remote_send takes a tensor, not a {type(tensor).__name__}. Use rpc.kv for other values.")
    _check_tag(tag)
    post, name = hooks.state(_Post), rpc.get_worker_info(to).name
    if (incarnation := hooks.incarnation(name)) is None:
        raise rpc.WorkerLostError(
            f"Worker {name!r} was lost, so remote_send sent nothing. Use rpc.wait_for_worker to wait for its return.",
            worker=info_of(name),
        )
    receiver, copy = (name, incarnation), _plain(tensor)
    outbox = post.outboxes.get(receiver) or post.outboxes.setdefault(receiver, _Outbox())
    with Carrying(_context_for(copy)):
        _send_next(outbox, post.me, receiver, tag, copy)


@hooks.locked
def _send_next(outbox: _Outbox, sender: Life, receiver: Life, tag: Hashable, tensor: Tensor) -> None:
    address = (sender, receiver, outbox.sent, tag)
    try:
        outbox.sent += 1
        future = rpc.rpc_async(receiver[0], _put, (*address, tensor), timeout=0)
    except (rpc.RpcError, torch.OutOfMemoryError):  # Nothing has left, so there need be no gap.
        outbox.sent -= 1
        raise
    except BaseException:  # It may have left, and then the receiver would drop the next one with its number.
        hooks.notify(receiver[0], _put, *address, _Gap("Its remote_send was interrupted."))
        raise
    future.add_done_callback(partial(_fill_gap, *address))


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
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout or 0
    if not seconds >= 0:
        raise ValueError(f"`timeout` is a number of seconds, or None for no limit, not {timeout!r}.")
    target = None if device is None else torch.device(device)  # A bad one must not cost a tensor.
    name = rpc.get_worker_info(source).name
    item = hooks.state(_Post).take(name, tag, seconds)
    if isinstance(item, _Gap):
        raise item.kind(f"A tensor that {name!r} sent with tag {tag!r} did not arrive. {item.reason}")
    return item.take() if target is None else item.take().to(target)
