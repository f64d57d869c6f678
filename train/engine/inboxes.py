"""The receiving side of `remote_send`: the tensors that wait on this worker, and the room that they may take.

A sender asks for room before it sends. So that small sends need no round trip, each may also run a little ahead without
asking. Every answer tells it how far, as a ceiling on the total bytes that it has sent unasked.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from farcall import rpc
from farcall.rpc import hooks

from .incarnations import Incarnation, info_of, is_alive, name_of, own_incarnation

ALLOWANCE = 4 << 20  # The bytes that a sender may have on their way without asking.


class Gap(NamedTuple):
    """Stands for a tensor that did not make it."""

    reason: str
    kind: type[Exception]


Item = hooks.Handover[Tensor] | Gap


class Label(NamedTuple):
    """What travels beside a tensor."""

    number: int  # Calls can overtake each other, so they are numbered for each pair of incarnations.
    tag: Hashable
    size: int
    ticket: int | None  # Of its request for room, if it made one.


@dataclass
class _RoomRequest:
    tag: Hashable
    size: int
    sent_unasked: int
    answer: rpc.Future[int]


class _SenderInbox:
    def __init__(self, sender: Incarnation) -> None:
        self.sender = sender
        self.lost = False
        self.next = 0
        self.early: dict[int, tuple[Label, Item]] = {}
        self.ready: dict[Hashable, deque[tuple[Label, Item]]] = {}
        self.size = 0  # Of the tensors in `early` and `ready`, and those that `granted` has room for.
        self.arrived_unasked = 0
        self.asking: dict[int, _RoomRequest] = {}  # By ticket.
        self.granted: dict[int, _RoomRequest] = {}


@dataclass(eq=False)
class _PendingReceive:
    inbox: _SenderInbox
    tag: Hashable
    item: Item | None = None


class TensorInboxes:
    """Call `answer_requests` after `put`, `ask` and `withdraw`, since each of them may let a sender go on."""

    def __init__(self) -> None:
        self.me = own_incarnation()
        self.lock = threading.RLock()
        self._limit = hooks.options().max_unreceived_bytes
        self._inboxes: dict[str, _SenderInbox] = {}  # Only the latest incarnation's.
        self._receives: set[_PendingReceive] = set()
        self._changed = hooks.Signal("a tensor in remote_recv")
        self._closed = False
        hooks.watch_losses(self._on_loss)

    def _inbox(self, name: str, incarnation: int | None) -> _SenderInbox:
        """A newer incarnation replaces the inbox, and the tensors of its predecessor are dropped."""
        inbox = self._inboxes.get(name) or _SenderInbox((name, -1))
        if incarnation is not None and (name, incarnation) > inbox.sender:
            inbox = _SenderInbox((name, incarnation))
            self._inboxes[name] = inbox
        return inbox

    def _free_bytes(self) -> int:
        return self._limit - sum(inbox.size for inbox in self._inboxes.values())

    def _ceiling(self, inbox: _SenderInbox) -> int:
        return inbox.arrived_unasked + min(ALLOWANCE, self._free_bytes())

    @hooks.locked
    def put(self, sender: Incarnation, label: Label, item: Item) -> int:
        """Returns the sender's ceiling."""
        inbox = self._inbox(*sender)
        if inbox.sender == sender and label.number >= inbox.next and label.number not in inbox.early:
            if label.ticket is None:
                inbox.arrived_unasked += label.size
            else:
                self._forget_request(inbox, label.ticket)
            inbox.size += label.size
            inbox.early[label.number] = (label, item)
            while inbox.next in inbox.early:
                label, item = inbox.early.pop(inbox.next)
                inbox.ready.setdefault(label.tag, deque()).append((label, item))
                inbox.next += 1
            self._changed.notify()
        return self._ceiling(inbox)

    @hooks.locked
    def ask(self, sender: Incarnation, ticket: int, tag: Hashable, size: int, sent_unasked: int) -> rpc.Future[int]:
        """The future gives the sender's ceiling, once there is room for this tensor."""
        request = _RoomRequest(tag, size, sent_unasked, rpc.Future())
        # The sender may have given up, and its message about that may have overtaken this call.
        call = rpc.current_call()
        if is_alive(sender) and not (call is not None and call.cancelled):
            self._inbox(*sender).asking[ticket] = request
        return request.answer

    @hooks.locked
    def withdraw(self, sender: Incarnation, ticket: int) -> None:
        inbox = self._inboxes.get(name_of(sender))
        if inbox is not None and inbox.sender == sender:
            self._forget_request(inbox, ticket)

    def _forget_request(self, inbox: _SenderInbox, ticket: int) -> None:
        inbox.asking.pop(ticket, None)
        granted = inbox.granted.pop(ticket, None)
        if granted is not None:
            inbox.size -= granted.size

    def answer_requests(self) -> None:
        """Grant the room that there is. This sends replies, so it must not be called under the lock."""
        if any(inbox.asking for inbox in list(self._inboxes.values())):
            for request, ceiling in self._grant():
                request.answer.set_result(ceiling)

    @hooks.locked
    def _grant(self) -> list[tuple[_RoomRequest, int]]:
        answers = []
        free = self._free_bytes()
        for inbox in self._inboxes.values():
            for ticket, request in list(inbox.asking.items()):
                on_the_way = max(request.sent_unasked - inbox.arrived_unasked, 0)
                if on_the_way + request.size <= free or self._is_awaited(inbox, request.tag):
                    inbox.granted[ticket] = inbox.asking.pop(ticket)
                    inbox.size += request.size
                    free -= request.size
                    answers.append((request, self._ceiling(inbox)))
        return answers

    def _is_awaited(self, inbox: _SenderInbox, tag: Hashable) -> bool:
        """Whether more receives wait for this tag than there are tensors that have arrived or have been given room."""
        receives = sum(each.inbox is inbox and each.tag == tag for each in self._receives.copy())
        coming = sum(request.tag == tag for request in inbox.granted.values())
        return receives > coming + len(inbox.ready.get(tag, ()))

    def take(self, name: str, tag: Hashable, seconds: float) -> Item:
        receive = _PendingReceive(self._current_inbox(name), tag)
        with hooks.Deferred():
            self._receives.add(receive)
            try:
                self.answer_requests()
                self._changed.wait_until(lambda: self._try_take(receive), seconds)
            finally:
                self._receives.discard(receive)
            self.answer_requests()
        if receive.item is None:
            raise rpc.RpcTimeoutError(
                f"remote_recv got no tensor with tag {tag!r} from {name!r} in {seconds:g} s; the tags "
                f"waiting are {list(receive.inbox.ready)[:16]}. Check the sender's tag, or pass a larger `timeout`."
            )
        return receive.item

    @hooks.locked
    def _current_inbox(self, name: str) -> _SenderInbox:
        return self._inbox(name, hooks.incarnation(name))

    @hooks.locked
    def _try_take(self, receive: _PendingReceive) -> bool:
        inbox = receive.inbox
        tag = receive.tag
        name = name_of(inbox.sender)
        if tag in inbox.ready:
            label, receive.item = inbox.ready[tag].popleft()
            if not inbox.ready[tag]:
                del inbox.ready[tag]
            inbox.size -= label.size
            self._receives.discard(receive)  # Under the lock, so that `_is_awaited` never counts it without its tensor.
        elif self._closed:
            raise rpc.RpcError(f"This worker shut down while remote_recv waited for {name!r}.")
        elif not is_alive(inbox.sender):
            raise rpc.WorkerLostError(
                f"Worker {name!r} was lost, and remote_recv has no tensor from it with tag {tag!r}. "
                "Use rpc.wait_for_worker to wait for its replacement.",
                worker=info_of(name),
            )
        return receive.item is not None

    def _on_loss(self, info: rpc.WorkerInfo) -> None:
        self._trim_if_lost(info.name)
        self.answer_requests()
        self._changed.notify()

    @hooks.locked
    def _trim_if_lost(self, name: str) -> None:
        """Keep only the tensors that can still be received."""
        inbox = self._inboxes.get(name)
        if inbox is not None and not is_alive(inbox.sender):
            inbox.early.clear()
            inbox.asking.clear()
            inbox.granted.clear()
            if inbox.lost:  # This loss is of a successor that sent nothing.
                inbox.ready.clear()
            inbox.lost = True
            inbox.size = sum(label.size for queue in inbox.ready.values() for label, _ in queue)
            if not inbox.ready:  # In an elastic job the name may never return.
                del self._inboxes[name]

    def close(self) -> None:
        self._closed = True
        self._changed.notify()
