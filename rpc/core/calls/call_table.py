"""The calls that this worker has made and that are not over. `add` enters a call, and `end` takes it out.

`give_up` tells the program of a timeout or a cancellation, and `end` of any other outcome.
A reply, a timeout, a cancellation and a worker's loss may race to end a call, on different threads. Each moves the
call's state under `state_lock`, and the first decides the outcome.

    From        A reply              A timeout    `cancel`     The callee's loss
    SENT        REPLIED or ENDED     GIVEN_UP     GIVEN_UP     ENDED
    REPLIED     ENDED once decoded   nothing      ENDED        nothing
    GIVEN_UP    ENDED                nothing      nothing      ENDED

A call that is *given up* has told the program its error, but the callee still owes a reply. So it stays here, with its
room in the window and its target, until that reply comes and is dropped.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from time import monotonic
from typing import Any

from farcall.backends.base import Part
from farcall.backends.datapath.buffers import size_of
from farcall.backends.interrupts import CriticalSection
from farcall.rpc import timing
from farcall.rpc.codec import failures
from farcall.rpc.core.cluster.control_plane import ControlPlane
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.core.status import Status
from farcall.rpc.core.values.references import References
from farcall.rpc.errors import RpcCancelledError, RpcError
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.messages import Withdraw
from farcall.rpc.protocol.states import ENDED, GIVEN_UP, PREPARING, REPLIED, SENT
from farcall.rpc.protocol.window import Window
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.outcome import NO_RESULT, Outcome
from farcall.rpc.runtime.timer_thread import TimerThread
from farcall.rpc.runtime.waits import Notifier, state_lock
from farcall.rref.handle import RRef

from . import packer, results
from .call import Call, Reply


def _count(call: Call, outcome: Outcome) -> None:
    stats = call.peer.called.of_method(call.class_name, call.label)
    stats.count(monotonic() - call.started, call.reply_size, call.size, outcome.error is not None)


class CallTable:
    def __init__(
        self,
        window_bytes: int,
        references: References,
        control_plane: ControlPlane,
        executor: Executor,
        timer: TimerThread,
    ) -> None:
        self._window_bytes = window_bytes
        self._references = references
        self._control_plane = control_plane
        self._executor = executor
        self._timer = timer
        self.by_id: dict[int, Call] = {}
        self.last_id = 0
        self.on_ended: Callable[[Call, BaseException | None], None] | None = None  # For a trace.
        self._last_call_to: dict[int, int] = {}  # The latest unanswered call to each value.
        self._next_deadline = timing.NEVER
        self._next_scan = 0.0
        timer.tickers.append(self._tick)

    def new_id(self) -> int:
        """Other things than calls are numbered from this sequence too."""
        with CriticalSection(state_lock):
            self.last_id += 1
            return self.last_id

    def awaited(self) -> list[Call]:
        """Those that the program is still to get an outcome of."""
        return [call for call in self.by_id.copy().values() if call.state != GIVEN_UP]

    # Room in the window. There is one for each depth of nesting, so that a call never waits behind its own callers.

    def take_room(self, call: Call, size: int) -> bool:
        with CriticalSection(state_lock):
            if call.depth not in call.peer.windows:
                call.peer.windows[call.depth] = Window(self._window_bytes)
            window: Window[Call] = call.peer.windows[call.depth]
            call.window = window
            return window.take(call, size)

    def wait_for_room(self, call: Call, size: int, status: Status) -> bool:
        """After `take_room` has failed. Returns False at the deadline, and True if the call has room or is doomed."""
        window = call.window
        assert window is not None
        call.notifier = Notifier("room in the window")
        with CriticalSection(state_lock):
            window.line_up(call, size)
        try:
            return call.notifier.wait_until(
                lambda: call.peer.gone or status.closed or self.take_room(call, size), call.deadline, on=call
            )
        finally:
            with CriticalSection(state_lock):
                window.leave_line(call, size)
            self._wake_first_in_line(window)

    def _wake_first_in_line(self, window: Window[Call]) -> None:
        for waiting in window.first_in_line():
            waiting.wake()

    # From sending to the reply.

    def add(self, call: Call) -> None:
        """Give the call its id. From here on other threads can end it."""
        with CriticalSection(state_lock):
            self.last_id += 1
            call.id = self.last_id
            call.state = SENT
            self.by_id[call.id] = call
            if call.target is not None:
                call.previous_id = self._last_call_to.get(call.target._id, 0)
                self._last_call_to[call.target._id] = call.id
            # A synchronous call is timed by its own thread, in `Backend.exchange` and `Caller._sleep_until_ended`.
            is_next_due = call.mode != "rpc_sync" and call.deadline < self._next_deadline
            if is_next_due:
                self._next_deadline = call.deadline
        if is_next_due:
            self._timer.wake()

    def on_reply(self, peer: Peer, head: bytes, parts: Sequence[Part]) -> None:
        """Runs on whichever thread has read the reply, so it must not block or run user code."""
        kind, flags, call_id, extras_size = frames.REPLY.unpack_from(head)
        start: int = frames.REPLY_BYTES + extras_size
        handles: Sequence[RRef[Any]] | None = ()
        baggage = None
        class_name = ""
        if extras_size:
            extras = frames.unpack_extras(head[frames.REPLY_BYTES : start])
            baggage = extras.baggage
            class_name = extras.class_name
            if extras.tickets:  # Also for a late reply, whose handles are dropped at once and so release their values.
                handles = self._references.receive(extras.tickets, peer)
        call = self.by_id.get(call_id)
        if call is None or handles is None:
            return
        if class_name and call.target is not None:
            call.class_name = class_name
            peer.remember_class(call.target._id, class_name)
        if kind == frames.RESULT and call.target is not None and call.target._creation is not None:
            call.target._creation.has_been_used = True
        reply = Reply(kind == frames.FAILURE, head[start:], parts, handles, baggage)
        call.reply_size = len(reply.data) + (size_of(parts) if parts else 0)
        if flags & frames.PICKLE_APART:
            reply.data, reply.parts = packer.split_pickle(parts)
        outcome = results.decode_if_simple(reply)
        if outcome is not None:
            self.end(call, outcome)
        else:
            self._keep_for_decoding(call, reply)

    def _keep_for_decoding(self, call: Call, reply: Reply) -> None:
        with CriticalSection(state_lock):
            is_awaited = call.state == SENT
            if is_awaited:
                call.state = REPLIED
                call.reply = reply
        if not is_awaited:
            self.end(call, NO_RESULT)  # The reply is late, and only frees what the call still holds.
            return
        self._release(call)
        if call.mode == "rpc_sync":
            call.wake()
        else:
            self._executor.submit(self._executor.urgent, self.decode_reply, call)

    def decode_reply(self, call: Call) -> None:
        """This runs user code, on the thread that waits for a synchronous call and on a pool thread for any other."""
        reply = call.reply
        if reply is not None:
            self.end(call, results.decode(call, reply))

    def end(self, call: Call, outcome: Outcome) -> bool:
        """Take the call out of the table. Returns whether this was its outcome, which it is not if it had one."""
        with CriticalSection(state_lock):
            was = call.state
            if was == ENDED:
                return False
            call.state = ENDED
            del self.by_id[call.id]
            if was != GIVEN_UP:
                _count(call, outcome)
        # An error that ends a SENT call has arisen here, since `decode_if_simple` takes none of the callee's.
        if was == SENT and outcome.error is not None:
            self._abort_creation(call, outcome.error)
        if was != REPLIED:  # `_keep_for_decoding` has released a call that is REPLIED.
            self._release(call)
        if was == GIVEN_UP:
            return False
        self._hand_over(call, outcome)
        return True

    def _abort_creation(self, call: Call, error: BaseException) -> None:
        """For a `remote` call, tell the owner of an error that it cannot know of."""
        if call.creation is not None:
            call.creation.has_failed_on_caller = True
            self._references.abort_creation(call.creation.ref, failures.describe(error))

    def _release(self, call: Call) -> None:
        """The callee is done with the call."""
        window = call.window
        if window is not None:
            with CriticalSection(state_lock):
                window.give_back(call)
            self._wake_first_in_line(window)
        if call.target is not None:
            self._forget_call_to(call.target._id, call)
            call.target = None
        if call.creation is not None:
            self._references.end_creation(call.creation.ref)

    def _forget_call_to(self, ref: int, call: Call) -> None:
        with CriticalSection(state_lock):
            if self._last_call_to.get(ref) != call.id:
                return
            previous = self.by_id.get(call.previous_id)
            if previous is not None and previous.target is not None:
                self._last_call_to[ref] = previous.id  # This one never left, or was refused. The next must still wait.
            else:
                del self._last_call_to[ref]

    def _hand_over(self, call: Call, outcome: Outcome) -> None:
        on_ended = self.on_ended
        if on_ended is not None:
            on_ended(call, outcome.error)
        call.reply = None
        call.parent = None
        if call.creation is not None:
            call.creation.finish(outcome.error, self._executor)
        elif call.future is not None:
            call.future._finish_with(outcome, self._executor)
            call.future = None
        else:
            call.outcome = outcome
            call.wake()
        call.thread.pending.pop(call, None)

    # The ways to end a call without its reply.

    def give_up(self, call: Call, error: BaseException, cancel: bool = False) -> bool:
        """End the program's wait. The callee is told, so that it does not start the call."""
        outcome = Outcome(None, error)
        with CriticalSection(state_lock):
            if call.state != SENT:
                return False
            call.state = GIVEN_UP
            _count(call, outcome)
        self._abort_creation(call, error)
        self._hand_over(call, outcome)
        self._control_plane.post(call.peer.uid, Withdraw(call.id, cancel, call.previous_id))
        return True

    def cancel(self, call: Call) -> bool:
        error = RpcCancelledError(f"The call of {call.describe()} was cancelled.")
        return self.give_up(call, error, cancel=True) or (
            call.state == REPLIED and self.end(call, Outcome(None, error))
        )

    def fail_unsent(self, call: Call, error: BaseException) -> None:
        self.end(call, Outcome(None, error))
        # A later call may name this one as the one before it.
        self._control_plane.post(call.peer.uid, Withdraw(call.id, False, call.previous_id))

    def fail_half_made(self, call: Call) -> None:
        """Its thread has raised an error in the middle of making it."""
        if call.state == PREPARING:
            self._release(call)
        else:
            self.fail_unsent(call, RpcError(f"The call of {call.describe()} failed as it was being sent."))

    def fail_unread(self, head: bytes, cause: Exception) -> None:
        """`on_reply` has raised."""
        call = self.by_id.get(-frames.number_of(head))
        if call is not None:
            error = RpcError(
                f"farcall itself failed as it read the reply of {call.describe()} ({cause!r}). The function has run, "
                "and this worker's log has the traceback."
            )
            self.end(call, Outcome(None, error))

    def fail_calls_to(self, peer: Peer) -> None:
        for window in peer.windows.copy().values():
            self._wake_first_in_line(window)  # Each wakes the next as it leaves the line.
        for call in self.by_id.copy().values():
            if call.peer is peer and call.state != REPLIED:
                self.end(call, Outcome(None, call.lost_error()))

    def release_given_up(self) -> None:
        """At shutdown. Their replies may still be on the way, and what they hold meanwhile would count as leaked."""
        for call in self.by_id.copy().values():
            if call.state == GIVEN_UP:
                self.end(call, NO_RESULT)

    def fail_all(self, peers: list[Peer], reason: str) -> None:
        for peer in peers:
            for window in peer.windows.copy().values():
                self._wake_first_in_line(window)
        for call in self.by_id.copy().values():
            text = f"This worker shut down before {call.describe()} answered. {reason}"
            self.end(call, Outcome(None, RpcError(text)))

    def _tick(self, now: float) -> float:
        """One scan of all calls is cheaper than a heap, as long as it is done rarely."""
        if now >= self._next_deadline and now >= self._next_scan:
            with CriticalSection(state_lock):
                self._next_deadline = timing.NEVER  # First, since a destructor may make a call during the scan.
                calls = [call for call in self.by_id.copy().values() if call.state == SENT and call.mode != "rpc_sync"]
                soonest = min([call.deadline for call in calls if call.deadline > now], default=timing.NEVER)
                self._next_deadline = min(self._next_deadline, soonest)
            overdue = [call for call in calls if call.deadline <= now]
            if overdue:
                self._executor.submit(self._executor.urgent, self._time_out, overdue)
            self._next_scan = timing.next_scan(now)
        return max(self._next_deadline, self._next_scan)

    def _time_out(self, calls: list[Call]) -> None:
        for call in calls:
            self.give_up(call, call.timeout_error())
