"""Posts and reads a launcher's notices in the store. Store calls block, so a thread of its own makes them."""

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


class NoticeExchange:
    def __init__(self, location: Location, secret: bytes, launcher: str, on_news: Callable[[], None]) -> None:
        self._location = location
        self._secret = secret
        self._launcher = launcher
        self._on_news = on_news
        self.losses: deque[notices.Loss] = deque()
        self.cut_off_at = 0.0  # When it last had an answer from the store after a long silence.
        self._ended: deque[str] = deque()
        self._seen: set[bytes] = set()
        self._answered_at = timing.NEVER
        self._wakeup = Wakeup()
        self._is_closed = False
        self._thread = threading.Thread(target=self._run, name="farcall-notices", daemon=True)
        self._thread.start()

    def post_end(self, name: str) -> None:
        self._ended.append(name)
        self._wakeup.wake()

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
            self._wakeup.sleep(timing.ASK_LAUNCHER)

    def _exchange(self, store: dist.Store) -> None:
        while self._ended:
            notices.post_end(store, self._secret, self._launcher, self._ended[0])
            self._ended.popleft()
        fresh = notices.losses(store, self._secret, self._launcher, self._seen)
        now = monotonic()
        if now - self._answered_at > timing.CUT_OFF:
            self.cut_off_at = now
        self._answered_at = now
        if fresh:
            self.losses += fresh
            self._on_news()

    def close(self) -> None:
        self._is_closed = True
        self._wakeup.wake()
        self._thread.join(timing.STORE_ANSWER)
