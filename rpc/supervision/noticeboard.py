"""A launcher's end of the notices. Store calls block, so a thread of its own makes them."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable
from time import monotonic

import torch.distributed as dist

from farcall.backends.wakeup import Wakeup
from farcall.rpc import timing
from farcall.rpc.protocol import notices
from farcall.rpc.startup.store import Location, OpenStore


class Noticeboard:
    def __init__(self, location: Location, secret: bytes, launcher: str, on_news: Callable[[], None]) -> None:
        self._location, self._secret, self._launcher, self._on_news = location, secret, launcher, on_news
        self.losses: deque[notices.Loss] = deque()
        self.cut_off_at = 0.0  # When it last had an answer from the store after a long silence.
        self._ended: deque[str] = deque()
        self._seen: set[bytes] = set()
        self._answered_at = timing.NEVER
        self._alarm, self._is_closed = Wakeup(), False
        self._thread = threading.Thread(target=self._run, name="farcall-noticeboard", daemon=True)
        self._thread.start()

    def post_end(self, name: str) -> None:
        self._ended.append(name)
        self._alarm.wake()

    def _run(self) -> None:
        opened = None
        while True:
            is_last = self._is_closed
            try:
                if opened is None and not is_last and self._location.is_up():
                    opened = OpenStore(self._location, host=False)
                if opened is not None:
                    self._exchange(opened.store)
            except (dist.DistError, OSError):
                opened = None
            if is_last:
                return
            self._alarm.sleep(timing.ASK_LAUNCHER)

    def _exchange(self, store: dist.Store) -> None:
        while self._ended:
            notices.post_end(store, self._secret, self._launcher, self._ended[0])
            self._ended.popleft()
        fresh = notices.losses(store, self._secret, self._launcher, self._seen)
        if (now := monotonic()) - self._answered_at > timing.CUT_OFF:
            self.cut_off_at = now
        self._answered_at = now
        if fresh:
            self.losses += fresh
            self._on_news()

    def close(self) -> None:
        self._is_closed = True
        self._alarm.wake()
        self._thread.join(timing.STORE_LAST_WRITE)
