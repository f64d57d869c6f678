"""A request or a reply on its way to a transport."""

from __future__ import annotations

from collections.abc import Sequence

from farcall.backends.base import Backend, Frame, Part, SendError
from farcall.backends.datapath.buffers import private_copies
from farcall.rpc.core.cluster.peer import Peer


class Outgoing:
    def __init__(self, peer: Peer, head: bytes, parts: Sequence[Part]) -> None:
        self.peer = peer
        self.head = head
        self.parts = parts
        self.more = False  # Whether another frame is likely to follow at once, so that this one may be held back.
        self.is_detached = False
        self.is_abandoned = False  # Whether it is certain never to leave.

    def detach(self) -> None:
        """Prepare it to be sent later by another thread, when its sender may have changed the parts."""
        if self.parts and not self.is_detached:
            self.parts = private_copies(self.parts)
        self.more = False
        self.is_detached = True

    def send_through(self, backend: Backend) -> Frame | None:
        """Returns the reply, if this thread has waited for one and could read it."""
        raise NotImplementedError

    def on_send_error(self, error: SendError) -> None:
        raise NotImplementedError
