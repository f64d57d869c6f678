"""A call as its caller sees it."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic
from typing import Any, Protocol

from farcall.backends.base import Part
from farcall.rpc.codec import names
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.states import PREPARING, Stateful
from farcall.rpc.protocol.window import Window
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.futures import Future, Source
from farcall.rpc.runtime.waits import Signal, Waitable, local
from farcall.rpc.streams import Marks
from farcall.rpc.timing import NEVER
from farcall.rref.handle import RRef
from farcall.rref.proxy import Mode

from .peer import Peer
from .request import current_request

# The kind of frame, the pickle, the parts, the references and the baggage.
Reply = tuple[int, bytes | memoryview, Sequence[Part], Sequence[RRef[Any]], bytes | None]
Outcome = tuple[Any, BaseException | None, Marks | None]


class Owner(Protocol):
    """The part that makes calls."""

    def hurry(self, call: Call, future: Future[Any]) -> None: ...
    def cancel(self, call: Call) -> bool: ...


class Creation:
    """What becomes of a `remote` call. Its handle keeps this, and few programs ask for its future."""

    __slots__ = ("_futures", "call", "error", "is_given_up", "ref")

    def __init__(self, call: Call) -> None:
        self.call: Call | None = call  # Until it has ended.
        self.ref = 0
        self.error: BaseException | None = None
        self.is_given_up = False  # The error is the caller's own, and the owner may have made the value all the same.
        self._futures: list[Future[None]] = []  # The first counts.

    def finish(self, error: BaseException | None, pool: Executor | None) -> None:
        if self.call is not None:
            self.error, self.call = error, None
        for future in self._futures[:1]:
            future._finish(None, self.error, pool)

    def future(self) -> Future[None]:
        if not self._futures:
            future: Future[None] = Future()
            future._signal.causes = () if (call := self.call) is None else (call,)
            self._futures.append(future)
        if self.call is None:
            self._futures[0]._finish(None, self.error, None)
        return self._futures[0]


class Call(Source, Stateful):
    """Its outcome goes to `future` or `creation`, or else stays in `outcome` for the thread that waits."""

    __slots__ = (
        "after", "creation", "deadline", "definitions", "encoded_at", "flags", "future", "id", "interrupted", "kind",
        "label", "mode", "outcome", "owner", "parent", "peer", "reply", "signal", "size", "started", "strand", "tally",
        "target", "timeout", "window",
    )  # fmt: skip
    is_call = True

    def __init__(
        self,
        owner: Owner,
        mode: Mode,
        peer: Peer,
        kind: int,
        flags: int,
        label: bytes,
        target: RRef[Any] | None,
        timeout: float,
    ) -> None:
        self.state = PREPARING
        self.owner, self.mode, self.peer = owner, mode, peer
        self.kind, self.flags, self.label = kind, flags, label
        self.target = target  # It keeps the value alive until the callee is done with it.
        self.id = self.after = 0  # The second is of the call before it to the same value.
        self.size = 0  # Of its arguments in bytes, once they are encoded.
        self.tally = peer.called[label]
        self.strand, self.parent = local.strand, current_request.get()  # Who made it, and while serving what.
        self.started = now = monotonic()
        self.timeout, self.deadline = timeout, now + timeout if timeout else NEVER
        self.interrupted: Waitable | None = None  # The call that its thread was making, if a handler makes this one.
        self.encoded_at = 0.0  # Only while someone observes.
        self.definitions: list[names.Definition] = []  # From a notebook. The callee may yet have to fetch them.
        self.future: Future[Any] | None = None
        self.creation: Creation | None = None
        self.window: Window[Call] | None = None
        self.signal: Signal | None = None  # Once its thread sleeps, for room or for the outcome.
        self.reply: Reply | None = None
        self.outcome: Outcome | None = None

    @property
    def name(self) -> str:
        return names.display(self.label)

    @property
    def is_value(self) -> bool:  # type: ignore[override]
        return self.kind == frames.FETCH

    def describe(self) -> str:
        return f"{'room to send ' if self.state == PREPARING else ''}{self.name} on {self.peer.name!r}"

    def is_heeded(self) -> bool:
        return (future := self.future) is not None and future._is_heeded()

    def wake(self) -> None:
        if (signal := self.signal) is not None:
            signal.notify()

    def hurry(self, future: Future[Any]) -> None:
        self.owner.hurry(self, future)

    def cancel(self) -> bool:
        return self.owner.cancel(self)

    def timeout_error(self, doing: str = "") -> RpcTimeoutError:
        return RpcTimeoutError(
            f"RPC ran for more than set timeout ({self.timeout * 1000:g} ms): {self.name} on {self.peer.name!r} "
            f"{doing or 'did not answer, and may still be running'}. Pass a larger `timeout`, or 0 for none."
        )

    def lost_error(self) -> RpcError:
        return self.peer.lost_error(f"The call of {self.name} ran at most once and has no result.")
