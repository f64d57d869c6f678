"""The interface that every backend implements."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:  # The `farcall` command talks to workers too, and torch would take it seconds to import.
    import torch

PROTOCOL_VERSION = 13  # Workers refuse each other unless it is equal. Raise it with any change to what they send.
OBSERVER = 0  # The uid of a tool that looks at a job. Workers count from 1.

# Host memory travels as a flat, writable view of bytes. Only a backend that `carries_devices` is given tensors.
Part: TypeAlias = "memoryview | torch.Tensor"
# A delivered GPU tensor has this attribute if a stream is still writing it. The value is that stream.
ARRIVING_ON = "_farcall_arriving_on"
Frame: TypeAlias = tuple[bytes, Sequence[Part]]
DeviceMap: TypeAlias = dict["torch.device", "torch.device"]


class SendError(Exception):
    """The frame did not leave this worker, and no part of it will."""


@dataclass(frozen=True)
class Contact:
    """Where a worker listens. `local` names a Unix socket in the abstract namespace, or is empty."""

    host: str
    port: int
    local: str = ""
    carrier: str = ""  # Which frames the worker sends through TensorPipe, if any.
    incarnation: str = ""  # Random for each start. The registry fills it in, and a backend's own contact lacks it.


@dataclass(frozen=True)
class Settings:
    """What a backend must know before it listens."""

    bind_host: str = "127.0.0.1"
    advertised_host: str = "127.0.0.1"
    secret: bytes = field(default=b"", repr=False)  # The job's key. Only a job that trusts its network may have none.
    silence_timeout: float = 30.0
    max_message_bytes: int = 64 << 30
    max_parts: int = 1 << 20
    is_private: bool = False  # Only processes of this user, on this host, may be talked to.
    trusts_network: bool = False
    is_secret_given: bool = False  # The user set the key, and so expects every port to ask for it.


@dataclass(frozen=True)
class Identity:
    """Who this worker is. A uid is never used twice in a job, so it also names the incarnation."""

    uid: int
    name: str
    job: str
    devices: Sequence[torch.device] = ()
    device_maps: dict[str, DeviceMap] = field(default_factory=dict)
    reverse_maps: dict[str, DeviceMap] = field(default_factory=dict)
    is_elastic: bool = False
    incarnation: str = ""


class Receiver(Protocol):
    """Called on the polling thread or on a backend's own, so it must not block."""

    def on_frame(self, peer: int, head: bytes, parts: Sequence[Part], route: Any) -> None:
        """Take a frame. The parts are the receiver's own. A request's reply is sent through `route`."""

    def on_no_memory(self, peer: int, head: bytes, size: int, route: Any) -> None:
        """Take a frame whose parts, of `size` bytes, had to be dropped."""

    def on_lost(self, peer: int, reason: str) -> None:
        """Learn that a linked peer is gone for good."""

    def on_denied(self, reason: str) -> None:
        """Learn that a live peer will not have this worker. `on_lost` follows."""


class Backend(ABC):
    """Delivers each frame once, in no promised order, or reports the peer lost.

    The sending methods never block and may be called from any thread; a frame for a lost peer is dropped. `more=True`
    lets the backend hold a frame back to merge it with the next, until `flush`. That is called soon after, and before
    each `poll`. No signal's handler runs inside a backend's method.

    Bytes 2 to 9 of a request's head are its *tag*, which is the call's id. No two of a worker's unanswered requests
    share one, and the reply's head repeats it.
    """

    contact: Contact
    # True, by the end of `start`, if it takes finished GPU tensors and delivers them where the device map says.
    carries_devices = False
    # True if it also takes a frame whose GPU tensors are only in the map for the other direction.
    carries_against_maps = False
    # True if it never reads host memory after a sending method has ended. Else it is given copies.
    copies_parts = False
    may_repeat = False  # True if a frame can arrive twice.

    @abstractmethod
    def start(self, identity: Identity, receiver: Receiver) -> None:
        """Begin to accept peers, including those that have connected since `contact` was published."""

    @abstractmethod
    def add_peer(self, peer: int, name: str, contact: Contact, reverse_map: DeviceMap) -> None:
        """Make a peer reachable. No connection opens until it is used."""

    @abstractmethod
    def link(self, peer: int) -> None:
        """Start to watch a peer, so that its death is reported. Sending does this too."""

    @abstractmethod
    def drop_peer(self, peer: int) -> None:
        """Cut a peer off for good."""

    @abstractmethod
    def post(self, peer: int, head: bytes) -> None:
        """Send a small frame that has no reply."""

    @abstractmethod
    def request(self, peer: int, head: bytes, parts: Sequence[Part], more: bool) -> None:
        """Send a frame to which the peer will `reply` once."""

    def exchange(self, peer: int, head: bytes, parts: Sequence[Part], deadline: float) -> Frame | None:
        """Send a request for a thread that has nothing to do but wait, until `deadline` on the monotonic clock.

        Returns the reply if the backend could read it on this thread, or None if it goes to `on_frame`. It may wait for
        the parts to leave, and raise SendError at the deadline.
        """
        self.request(peer, head, parts, False)
        return None

    def poll_for_reply(self, peer: int, head: bytes, is_over: bytearray) -> Frame | None:
        """Spin for the reply to the request with this head, for a moment or until `is_over[0]` is set.

        A reply that is returned does not go to `on_frame`.
        """
        return None

    @abstractmethod
    def reply(self, peer: int, route: Any, head: bytes, parts: Sequence[Part], more: bool) -> None:
        """Answer the request that came with `route`."""

    @abstractmethod
    def flush(self) -> None:
        """Send what was held back."""

    @abstractmethod
    def poll(self, expect_more: bool = False) -> None:
        """Wait for something to happen and deliver it, one thread at a time. `expect_more` invites a short spin."""

    @abstractmethod
    def wake(self) -> None:
        """Make the current or the next `poll` return."""

    def quiesce(self) -> None:  # noqa: B027
        """Prepare for the peers to close. Every worker does this before any closes in a graceful shutdown."""

    @abstractmethod
    def close(self) -> None:
        """Release everything. No thread may be in `poll`."""

    def disown(self) -> None:  # noqa: B027
        """In a forked child: let go of the parent's connections without disturbing them."""
