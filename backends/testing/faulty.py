"""A wrapper over any backend that fails, delays, repeats or reorders chosen kinds of frame.

A frame that is on time takes the route that it would take without the wrapper.
"""

from __future__ import annotations

import heapq
import itertools
import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from farcall.backends import timing
from farcall.backends.base import Backend, Contact, DeviceMap, Frame, Identity, Part, Receiver, SendError
from farcall.backends.datapath.buffers import private_copies
from farcall.backends.locks import critical
from farcall.backends.wakeup import Wakeup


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


class _Delayed(NamedTuple):
    due: float
    order: int
    send: Callable[[], None]


class FaultyBackend(Backend):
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
        self._delayed: deque[_Delayed | None] = deque()  # None stops the thread.
        self._wakeup = Wakeup()
        self._order = itertools.count()
        self._sender = threading.Thread(target=self._send_when_due, name="farcall-faults", daemon=True)
        self._sender.start()

    def _inject(self, peer: int, head: bytes, parts: Sequence[Part], send: Send, repeat: Send) -> list[float]:
        """Schedule the delayed copies, and return each copy's delay. If the first is 0, the caller sends that one."""
        delays = self._delays_for(peer, *self._classify(head))
        if len(delays) > 1 and not all(type(part) is memoryview for part in parts):
            del delays[1:]  # A GPU tensor cannot be sent twice.
        for delay, each in zip(delays, (send, repeat), strict=False):
            if delay:
                send_copy = partial(each, private_copies(parts))
                self._enqueue(_Delayed(time.monotonic() + delay, next(self._order), send_copy))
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

    def _enqueue(self, delayed: _Delayed | None) -> None:
        self._delayed.append(delayed)
        self._wakeup.wake()

    def _send_when_due(self) -> None:
        held: list[_Delayed] = []
        while True:
            self._wakeup.sleep(held[0].due - time.monotonic() if held else timing.LONGEST_SLEEP)
            while self._delayed:
                added = self._delayed.popleft()
                if added is None:
                    return
                heapq.heappush(held, added)
            while held and held[0].due <= time.monotonic():
                heapq.heappop(held).send()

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

    def poll_for_reply(self, peer: int, head: bytes, is_over: bytearray) -> Frame | None:
        return self._inner.poll_for_reply(peer, head, is_over)

    def reply(self, peer: int, route: Any, head: bytes, parts: Sequence[Part], more: bool) -> None:
        def send(through: Any, kept: Sequence[Part]) -> None:
            self._inner.reply(peer, through, head, kept, False)

        # A route takes only one reply, so the repeat goes without it.
        if not self._inject(peer, head, parts, partial(send, route), partial(send, None))[0]:
            self._inner.reply(peer, route, head, parts, more)

    def start(self, identity: Identity, receiver: Receiver) -> None:
        self._inner.start(identity, receiver)
        self.carries_devices = self._inner.carries_devices

    def add_peer(self, peer: int, name: str, contact: Contact, reverse_map: DeviceMap) -> None:
        self._inner.add_peer(peer, name, contact, reverse_map)

    def link(self, peer: int) -> None:
        self._inner.link(peer)

    def drop_peer(self, peer: int) -> None:
        self._inner.drop_peer(peer)

    def flush(self) -> None:
        self._inner.flush()

    def poll(self, expect_more: bool = False) -> None:
        self._inner.poll(expect_more)

    def wake(self) -> None:
        self._inner.wake()

    def quiesce(self) -> None:
        self._inner.quiesce()

    def close(self) -> None:
        self._enqueue(None)
        self._sender.join()
        self._inner.close()

    def disown(self) -> None:
        self._inner.disown()
