"""Runs the control machine for a worker's threads, one step at a time, and carries out its instructions.

A thread that needs no answer, or that may be in the middle of a step, leaves its action in an inbox with `tell`. Each
step empties the inbox first. So what was told before a frame left is known before any control message that it causes.
"""

from __future__ import annotations

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any, TypeVar

from farcall.backends.base import SendError
from farcall.backends.interrupts import CriticalSection, Deferred
from farcall.rpc.core.status import Status
from farcall.rpc.protocol import messages
from farcall.rpc.protocol.control import BATCHED, Control, Deliver, Instruction
from farcall.rpc.runtime.timer_thread import TimerThread
from farcall.rpc.runtime.waits import Notifier
from farcall.rpc.timing import NEVER

log = logging.getLogger("farcall")

T = TypeVar("T")
Kind = TypeVar("Kind", bound=Instruction)


class ControlPlane:
    """No user code runs under `lock`, except a destructor that the collector starts."""

    def __init__(
        self, control: Control, status: Status, timer: TimerThread, send: Callable[[int, bytes], None]
    ) -> None:
        self.control = control
        self._status = status
        self._timer = timer
        self._send = send
        self.lock = threading.RLock()
        self._is_in_step = False
        self.changed = Notifier("news of the other workers")
        self._inbox: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._handlers: defaultdict[type, list[Callable[[Any], object]]] = defaultdict(list)
        self._ledger_handlers: list[Callable[[], None]] = []
        timer.tickers.append(self._tick)

    def subscribe(self, kind: type[Kind], handler: Callable[[Kind], object]) -> None:
        """Handlers run under the lock, in the order in which they subscribed."""
        self._handlers[kind].append(handler)

    def subscribe_to_ledger(self, handler: Callable[[], None]) -> None:
        """It is called when the ledger has values that are freed or have failed."""
        self._ledger_handlers.append(handler)

    def tell(self, action: Callable[..., object], *args: object) -> None:
        """Have the action run under the lock, within a tick. It never waits."""
        with Deferred():
            self._inbox.append((action, args))
            self._timer.wake_if_asleep()

    def has_inbox(self) -> bool:
        return bool(self._inbox)

    def post(self, uid: int, message: messages.ControlMessage) -> None:
        """Send a control message, which arrives once and in order unless the worker is lost."""
        self.tell(self.control.post, uid, message)
        if uid == self.control.me or not isinstance(message, BATCHED):
            self._timer.wake()

    def run(self, action: Callable[..., T], *args: object) -> T:
        """Run the action under the lock, after all that was told, and return its result."""
        with CriticalSection(self.lock):
            if self._is_in_step:  # A destructor has interrupted this thread's own step, and wants to read something.
                return action(*args)
            self._is_in_step = True
            try:
                self._empty_inbox()
                return action(*args)
            finally:
                try:
                    self._follow_instructions()
                finally:
                    self._is_in_step = False

    def _empty_inbox(self) -> None:
        while self._inbox:
            action, args = self._inbox.popleft()
            try:
                action(*args)
            except Exception:  # Whoever happens to be here is not to blame.
                log.exception("farcall's bookkeeping failed; please report this.")

    def _follow_instructions(self) -> None:
        control = self.control
        has_news = False
        while control.instructions:
            instructions = control.instructions
            control.instructions = []
            for instruction in [] if self._status.closed else instructions:
                has_news = has_news or not isinstance(instruction, Deliver)
                for handler in self._handlers[type(instruction)]:
                    handler(instruction)
        if control.ledger.failed or control.ledger.freed:
            for ledger_handler in self._ledger_handlers:
                ledger_handler()
        if has_news or control.needs_attention():
            self.changed.notify()
        if control.is_urgent:
            control.is_urgent = False
            self._timer.wake()
        elif control.mailbox.due:
            self._timer.wake_if_asleep()

    def _tick(self, now: float) -> float:
        if not (self._inbox or self.control.mailbox.due):
            return NEVER
        self.send_messages()
        return now

    def send_messages(self) -> None:
        for uid, batch in self.run(self.control.mailbox.take):
            try:
                self._send(uid, messages.to_frame(batch))
            except SendError:
                self.tell(self.control.mailbox.retry, uid, batch)

    def disown(self) -> None:
        """In a forked child, where the thread that held the lock is gone."""
        self.lock = threading.RLock()
        self._is_in_step = False
