"""A wrapper over any backend that fails, delays, repeats or reorders chosen kinds of frame.

A frame that is on time takes the route that it would take without the wrapper.
"""

from __future__ import annotations

import random
import threading
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import attrgetter
from typing import Any

from farcall.backends import timing
from farcall.backends.base import Backend, Frame, Part, SendError
from farcall.backends.datapath.buffers import private_copies
from farcall.backends.locks import critical
from farcall.backends.net.poller import Poller


@dataclass(frozen=True)
class Faults:
    """Each frame of a kind in `fail` fails `num_fail_sends` times before it passes."""

    fail: Collection[str] = ()
    num_fail_sends: int = 0
    delay: Mapping[str, float] = field(default_factory=dict)
    repeat: Collection[str] = ()
    reorder: Collection[str] = ()
    seed: int = 0


# A frame's kinds, and a key that is the same each time that frame is tried again.
Classifier = Callable[[bytes], tuple[Collection[str], object]]
Send = Callable[[Sequence[Part]], None]


def _of_inner(name: str) -> Any:
    return property(attrgetter(f"_inner.{name}"))


class FaultyBackend(Backend):
    carries_devices = _of_inner("carries_devices")
    start = _of_inner("start")
    add_peer = _of_inner("add_peer")
    link = _of_inner("link")
    drop_peer = _of_inner("drop_peer")
    poll_for_reply = _of_inner("poll_for_reply")
    flush = _of_inner("flush")
    poll = _of_inner("poll")
    wake = _of_inner("wake")
    quiesce = _of_inner("quiesce")

    def __init__(self, inner: Backend, faults: Faults, classify: Classifier) -> None:
        self._inner = inner
        self._faults = faults
        self._classify = classify
        self.contact = inner.contact
        self.carries_against_maps = inner.carries_against_maps
        self.copies_parts = inner.copies_parts
        self.may_repeat = bool(faults.repeat)
        self._random = random.Random(faults.seed)
        self._failures: Counter[object] = Counter()
        self.lock = threading.RLock()  # Guards `_random` and `_failures`.
        self._is_closed = False
        self._timers = Poller()
        self._sender = threading.Thread(target=self._send_when_due, name="farcall-faults", daemon=True)
        self._sender.start()

    def _inject(self, peer: int, head: bytes, parts: Sequence[Part], send: Send, repeat: Send) -> list[float]:
        """Schedule the delayed copies, and return each copy's delay. If the first is 0, the caller sends that one."""
        delays = self._delays_for(peer, *self._classify(head))
        if len(delays) > 1 and not all(type(part) is memoryview for part in parts):
            del delays[1:]  # A GPU tensor cannot be sent twice.
        for delay, each in zip(delays, (send, repeat), strict=False):
            if delay:
                self._timers.soon(partial(self._timers.later, delay, partial(each, private_copies(parts))))
        return delays

    @critical
    def _delays_for(self, peer: int, kinds: Collection[str], key: object) -> list[float]:
        """One for each copy that is to be sent."""
        faults = self._faults
        failing = [kind for kind in kinds if kind in faults.fail]
        if failing:
            if self._failures[peer, key] < faults.num_fail_sends:
                self._failures[peer, key] += 1
                raise SendError(f"Send attempt failed intentionally for {failing[0]}")
            del self._failures[peer, key]
        delays = [max((faults.delay.get(kind, 0.0) for kind in kinds), default=0.0)]
        if any(kind in faults.reorder for kind in kinds):
            delays[0] += self._random.uniform(0, timing.REORDER)
        if any(kind in faults.repeat for kind in kinds):
            delays.append(delays[0] + self._random.uniform(0, timing.REORDER))
        return delays

    def _send_when_due(self) -> None:
        while not self._is_closed:
            self._timers.handle(self._timers.wait())

    def post(self, peer: int, head: bytes) -> None:
        def send(_: object) -> None:
            self._inner.post(peer, head)

        if not self._inject(peer, head, (), send, send)[0]:
            send(())

    def request(self, peer: int, head: bytes, parts: Sequence[Part], more: bool) -> None:
        later = partial(self._request, peer, head)
        if not self._inject(peer, head, parts, later, later)[0]:
            self._inner.request(peer, head, parts, more)

    def _request(self, peer: int, head: bytes, parts: Sequence[Part]) -> None:
        self._inner.request(peer, head, parts, False)

    def exchange(self, peer: int, head: bytes, parts: Sequence[Part], deadline: float) -> Frame | None:
        later = partial(self._request, peer, head)
        delays = self._inject(peer, head, parts, later, later)
        if delays == [0]:
            return self._inner.exchange(peer, head, parts, deadline)
        if not delays[0]:  # The callee may answer the repeat instead, so the reply must go to `on_frame`.
            later(parts)
        return None

    def reply(self, peer: int, route: Any, head: bytes, parts: Sequence[Part], more: bool) -> None:
        def send(through: Any, kept: Sequence[Part]) -> None:
            self._inner.reply(peer, through, head, kept, False)

        # A route takes only one reply, so the repeat goes without it.
        if not self._inject(peer, head, parts, partial(send, route), partial(send, None))[0]:
            self._inner.reply(peer, route, head, parts, more)

    def close(self) -> None:
        self._is_closed = True
        self._timers.wake()
        self._sender.join()
        self._timers.close()
        self._inner.close()

    def disown(self) -> None:
        self._timers.close()
        self._inner.disown()
