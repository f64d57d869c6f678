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

from .lives import Life, info_of, is_alive, own_life

ALLOWANCE = 4 << 20  # The bytes that a sender may have on their way without asking.


class Gap(NamedTuple):
    """Stands for a tensor that did not make it."""

    reason: str
    kind: type[Exception] = rpc.RpcError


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


class _Inbox:
    def __init__(self, incarnation: int) -> None:
        self.incarnation = incarnation
        self.lost = False
        self.next = 0
        self.early: dict[int, tuple[Label, Item]] = {}
        self.ready: dict[Hashable, deque[tuple[Label, Item]]] = {}
        self.size = 0  # Of the tensors in `early` and `ready`, and those that `granted` has room for.
        self.arrived_unasked = 0
        self.asking: dict[int, _RoomRequest] = {}  # By ticket.
        self.granted: dict[int, _RoomRequest] = {}


class Inboxes:
    def __init__(self) -> None:
        self.me = own_life()
        self.lock = threading.RLock()
        self._limit = hooks.options().max_unreceived_bytes
        self._inboxes: dict[str, _Inbox] = {}  # Only the latest incarnation's.
        self._receivers: dict[object, tuple[str, Hashable]] = {}  # The sender and the tag that each waits for.
        self._changed = hooks.Signal("a tensor in remote_recv")
        self._closed = False
        hooks.watch_losses(self._on_loss)

    def _inbox(self, name: str, incarnation: int | None) -> _Inbox:
        inbox = self._inboxes.get(name) or _Inbox(-1)
        if incarnation is not None and incarnation > inbox.incarnation:
            inbox = self._inboxes[name] = _Inbox(incarnation)
            self._answer_soon()  # The tensors of its predecessor are gone.
        return inbox

    def _free_bytes(self) -> int:
        return self._limit - sum(inbox.size for inbox in self._inboxes.values())

    def _ceiling(self, inbox: _Inbox) -> int:
        return inbox.arrived_unasked + min(ALLOWANCE, self._free_bytes())

    @hooks.locked
    def put(self, sender: Life, label: Label, item: Item) -> int:
        """Returns the sender's ceiling."""
        inbox = self._inbox(*sender)
        if inbox.incarnation == sender[1] and label.number >= inbox.next and label.number not in inbox.early:
            if label.ticket is None:
                inbox.arrived_unasked += label.size
            else:
                self._forget_request(inbox, label.ticket)
            inbox.size += label.size
            inbox.early[label.number] = (label, item)
            while inbox.next in inbox.early:
                entry = inbox.early.pop(inbox.next)
                inbox.ready.setdefault(entry[0].tag, deque()).append(entry)
                inbox.next += 1
            self._changed.notify()
        return self._ceiling(inbox)

    def ask(self, sender: Life, ticket: int, tag: Hashable, size: int, sent_unasked: int) -> rpc.Future[int]:
        """The future gives the sender's ceiling, once there is room for this tensor."""
        request = _RoomRequest(tag, size, sent_unasked, rpc.Future())
        self._add_request(sender, ticket, request)
        self._answer_requests()
        return request.answer

    @hooks.locked
    def _add_request(self, sender: Life, ticket: int, request: _RoomRequest) -> None:
        # The sender may have given up, and its note of that may have overtaken this call.
        call = rpc.current_call()
        if is_alive(sender) and not (call is not None and call.cancelled):
            self._inbox(*sender).asking[ticket] = request

    @hooks.locked
    def withdraw(self, sender: Life, ticket: int) -> None:
        inbox = self._inboxes.get(sender[0])
        if inbox is not None and inbox.incarnation == sender[1]:
            self._forget_request(inbox, ticket)
            self._answer_soon()

    def _forget_request(self, inbox: _Inbox, ticket: int) -> None:
        inbox.asking.pop(ticket, None)
        granted = inbox.granted.pop(ticket, None)
        if granted is not None:
            inbox.size -= granted.size

    def _answer_soon(self) -> None:
        """On another thread, since Ctrl-C must not strike between granting room and saying so."""
        if not self._closed and any(inbox.asking for inbox in list(self._inboxes.values())):
            hooks.call_later(0, self._answer_requests)

    def _answer_requests(self) -> None:
        for request, ceiling in self._grant():
            request.answer.set_result(ceiling)

    @hooks.locked
    def _grant(self) -> list[tuple[_RoomRequest, int]]:
        answers = []
        free = self._free_bytes()
        for name, inbox in self._inboxes.items():
            for ticket, request in list(inbox.asking.items()):
                on_the_way = max(request.sent_unasked - inbox.arrived_unasked, 0)
                if on_the_way + request.size <= free or self._is_awaited(name, inbox, request.tag):
                    inbox.granted[ticket] = inbox.asking.pop(ticket)
                    inbox.size += request.size
                    free -= request.size
                    answers.append((request, self._ceiling(inbox)))
        return answers

    def _is_awaited(self, name: str, inbox: _Inbox, tag: Hashable) -> bool:
        """Whether a receiver waits that neither a tensor which is here, nor one which has room, will satisfy."""
        receivers = list(self._receivers.values()).count((name, tag))
        coming = sum(request.tag == tag for request in inbox.granted.values())
        return receivers > coming + len(inbox.ready.get(tag, ()))

    def take(self, name: str, tag: Hashable, seconds: float) -> Item:
        inbox = self._current_inbox(name)
        taken: list[Item] = []
        receiver = object()
        try:
            self._receivers[receiver] = (name, tag)
            if tag not in inbox.ready:
                self._answer_soon()
            self._changed.wait_until(lambda: self._try_take(inbox, name, tag, receiver, taken), seconds or None)
        finally:
            self._receivers.pop(receiver, None)
        if not taken:
            raise rpc.RpcTimeoutError(
                f"remote_recv got no tensor with tag {tag!r} from {name!r} in {seconds:g} s; the tags "
                f"waiting are {list(inbox.ready)[:16]}. Check the sender's tag, or pass a larger `timeout`."
            )
        return taken[0]

    @hooks.locked
    def _current_inbox(self, name: str) -> _Inbox:
        return self._inbox(name, hooks.incarnation(name))

    @hooks.locked
    def _try_take(self, inbox: _Inbox, name: str, tag: Hashable, receiver: object, taken: list[Item]) -> bool:
        if (queue := inbox.ready.get(tag)) is not None:
            self._answer_soon()  # It needs the lock, and so finds the room that is freed below.
            is_last = len(queue) == 1
            # No function is called from here on until the tensor is taken, so Ctrl-C cannot upset the count.
            label, item = queue[0]
            del queue[0], self._receivers[receiver]
            if is_last:
                del inbox.ready[tag]
            inbox.size -= label.size
            taken.append(item)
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
        if (inbox := self._inboxes.get(info.name)) and not is_alive((info.name, inbox.incarnation)):
            inbox.early.clear()
            inbox.asking.clear()
            inbox.granted.clear()
            if inbox.lost:  # This loss is of a successor that sent nothing.
                inbox.ready.clear()
            inbox.lost = True
            inbox.size = sum(label.size for queue in inbox.ready.values() for label, _ in queue)
            if not inbox.ready:  # In an elastic job the name may never return.
                del self._inboxes[info.name]
        self._answer_soon()
        self._changed.notify()

    def close(self) -> None:
        self._closed = True
        self._changed.notify()
