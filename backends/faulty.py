"""A wrapper over any backend that fails, delays, repeats or reorders chosen kinds of frame."""

from __future__ import annotations

import heapq
import itertools
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from .base import Backend, Contact, DeviceMap, Identity, Part, Receiver, SendError
from .buffers import private_copy

_REORDER_SECONDS = 0.02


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


class FaultyBackend(Backend):
    def __init__(self, inner: Backend, faults: Faults, classify: Classifier) -> None:
        self._inner, self._faults, self._classify = inner, faults, classify
        self.contact, self.carries_devices = inner.contact, inner.carries_devices
        self.may_repeat = bool(faults.repeat)
        self._random = random.Random(faults.seed)
        self._failures: Counter[object] = Counter()
        self._changed = threading.Condition()
        self._delayed: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._closed = False
        self._courier = threading.Thread(target=self._send_when_due, name="farcall-faults", daemon=True)
        self._courier.start()

    def _meddle(self, peer: int, head: bytes, parts: Sequence[Part], send: Callable[[Sequence[Part]], None]) -> None:
        kinds, key = self._classify(head)
        faults = self._faults
        with self._changed:
            if failing := [kind for kind in kinds if kind in faults.fail]:
                if self._failures[peer, key] < faults.num_fail_sends:
                    self._failures[peer, key] += 1
                    raise SendError(f"Send attempt failed intentionally for {failing[0]}")
                del self._failures[peer, key]
            delays = [max((faults.delay.get(kind, 0.0) for kind in kinds), default=0.0)]
            if any(kind in faults.reorder for kind in kinds):
                delays[0] += self._random.uniform(0, _REORDER_SECONDS)
            if any(kind in faults.repeat for kind in kinds):
                delays.append(delays[0] + self._random.uniform(0, _REORDER_SECONDS))
            for delay in filter(None, delays):
                kept = [private_copy(part) if isinstance(part, memoryview) else part for part in parts]
                entry = (time.monotonic() + delay, next(self._order), lambda kept=kept: send(kept))
                heapq.heappush(self._delayed, entry)
                self._changed.notify()
        if not delays[0]:
            send(parts)

    def _send_when_due(self) -> None:
        while True:
            with self._changed:
                while not self._closed and (not self._delayed or self._delayed[0][0] > time.monotonic()):
                    self._changed.wait(self._delayed[0][0] - time.monotonic() if self._delayed else None)
                if self._closed:
                    return
                send = heapq.heappop(self._delayed)[2]
            send()

    def post(self, peer: int, head: bytes) -> None:
        self._meddle(peer, head, (), lambda _: self._inner.post(peer, head))

    def request(self, peer: int, head: bytes, parts: Sequence[Part], more: bool) -> None:
        self._meddle(peer, head, parts, lambda kept: self._inner.request(peer, head, kept, False))

    def reply(self, peer: int, route: Any, head: bytes, parts: Sequence[Part], more: bool) -> None:
        self._meddle(peer, head, parts, lambda kept: self._inner.reply(peer, route, head, kept, False))

    def start(self, identity: Identity, receiver: Receiver) -> None:
        self._inner.start(identity, receiver)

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
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._courier.join()
        self._inner.close()

    def disown(self) -> None:
        self._inner.disown()
