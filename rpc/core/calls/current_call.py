"""`CurrentCall`, a program's view of a request."""

from __future__ import annotations

from time import monotonic

from farcall.rpc.timing import NEVER
from farcall.rpc.worker_info import WorkerInfo

from .request import WANTED, Request


class CurrentCall:
    """What a running function can learn about the call that it serves."""

    def __init__(self, request: Request) -> None:
        self._request = request

    @property
    def caller(self) -> WorkerInfo:
        return self._request.peer.info

    @property
    def deadline(self) -> float | None:
        """The latest that the caller stops waiting, on this worker's `time.monotonic()`. None if it never does."""
        return None if self._request.deadline == NEVER else self._request.deadline

    @property
    def cancelled(self) -> bool:
        """Whether nobody waits for the result any more: the caller cancelled, timed out or was lost."""
        request = self._request
        return request.interest != WANTED or monotonic() > request.deadline
