"""A call as its caller sees it."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic
from typing import Any, Protocol

from farcall.backends.base import Part
from farcall.backends.interrupts import CriticalSection
from farcall.rpc.codec import names
from farcall.rpc.codec.versions import Definition
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.states import PREPARING
from farcall.rpc.protocol.window import Window
from farcall.rpc.runtime.context import Unlinked
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.outcome import Outcome
from farcall.rpc.runtime.waits import Notifier, Stateful, state_lock, this_thread
from farcall.rpc.timing import NEVER
from farcall.rref.handle import RRef
from farcall.rref.proxy import Mode

from .request import current_request


class CallOwner(Protocol):
    """What a call's future can ask of the `Caller`."""

    def poll_for_reply(self, call: Call) -> None: ...
    def cancel(self, call: Call) -> bool: ...


class Reply:
    """One that has arrived and is yet to be decoded."""

    def __init__(
        self,
        is_failure: bool,
        data: bytes | memoryview,
        parts: Sequence[Part],
        handles: Sequence[RRef[Any]],
        baggage: bytes | None,
    ) -> None:
        self.is_failure = is_failure
        self.data = data
        self.parts = parts
        self.handles = handles
        self.baggage = baggage


class Creation:
    """What becomes of a `remote` call. Its handle keeps this, and few programs ask for its future."""

    def __init__(self, call: Call, ref: int) -> None:
        self.call: Call | None = call  # Until it has ended.
        self.ref = ref
        self.error: BaseException | None = None
        self.has_failed_on_caller = False  # As by a timeout. The owner may have made the value all the same.
        self.has_been_used = False  # Whether a fetch or a method has succeeded, which shows that it was made.
        self._future: Future[None] | None = None

    def finish(self, error: BaseException | None, pool: Executor) -> None:
        with CriticalSection(state_lock):
            self.error = error
            self.call = None
            future = self._future
        if future is not None:
            future._finish(None, error, pool)

    def future(self) -> Future[None]:
        with CriticalSection(state_lock):
            if self._future is None:
                self._future = Future()
                self._future._notifier.causes = () if self.call is None else (self.call,)
            has_ended = self.call is None
        if has_ended:
            self._future._finish(None, self.error, None)
        return self._future


class Call(Stateful):
    """Its outcome goes to `future` or `creation`, or else stays in `outcome` for the thread that waits."""

    def __init__(
        self,
        owner: CallOwner,
        mode: Mode,
        peer: Peer,
        kind: int,
        flags: int,
        label: bytes,
        target: RRef[Any] | None,
        timeout: float,
    ) -> None:
        super().__init__(PREPARING)
        self._owner = owner
        self.mode = mode
        self.peer = peer
        self.kind = kind  # This and the next two are as in `protocol/frames.py`.
        self.flags = flags
        self.label = label
        self.target = target  # For a method or a fetch. It keeps the value alive until the callee is done with it.
        self.id = 0
        self.previous_id = 0  # The last call to the same value, so that a @serial object can keep their order.

        self.thread = this_thread()
        self.parent = current_request.get()  # What its thread was serving.
        self.depth = self.thread.depth
        if self.parent is not None:
            self.depth = self.parent.depth + 1 if self.parent.depth < frames.MAX_DEPTH else self.parent.depth
        self.started = monotonic()
        self.timeout = timeout  # 0 is no limit.
        self.deadline = self.started + timeout if timeout else NEVER
        self.encoded_at = 0.0  # Only while someone observes.
        self.size = 0  # Of its arguments in bytes, once they are encoded.
        self.reply_size = 0
        self.class_name = ""  # For a method, once this worker knows it.
        self.unlinked: Unlinked | None = None  # See `hooks.watch_unlinked`.

        self.window: Window[Call] | None = None
        self.definitions: Sequence[Definition] = ()  # From a notebook. The callee may yet have to fetch them.
        self.methods: Sequence[Definition] = ()  # Likewise, of the values that it refers to.
        self.notifier: Notifier | None = None  # Once its thread sleeps, for room or for the outcome.
        self.reply: Reply | None = None
        self.future: Future[Any] | None = None
        self.creation: Creation | None = None
        self.outcome: Outcome | None = None

    @property
    def name(self) -> str:
        return names.display(self.label)

    def describe(self) -> str:
        waits_for_room = self.state == PREPARING and self.window is not None
        return f"{'room to send ' if waits_for_room else ''}{self.name} on {self.peer.name!r}"

    def is_call(self) -> bool:
        return True

    def is_value(self) -> bool:
        return self.kind == frames.FETCH

    def is_heeded(self) -> bool:
        future = self.future
        return future is not None and future._is_heeded()

    def poll(self) -> None:
        self._owner.poll_for_reply(self)

    def cancel(self) -> bool:
        return self._owner.cancel(self)

    def wake(self) -> None:
        """Have its thread look again, if that is waiting for it."""
        notifier = self.notifier
        if notifier is not None:
            notifier.notify()

    def timeout_error(self, doing: str = "") -> RpcTimeoutError:
        return RpcTimeoutError(
            f"RPC ran for more than set timeout ({self.timeout * 1000:g} ms): {self.describe()} "
            f"{doing or 'did not answer, and may still be running'}. Pass a larger `timeout`, or 0 for none."
        )

    def lost_error(self) -> RpcError:
        return self.peer.lost_error(f"The call of {self.name} ran at most once and has no result.")
