"""The calls that a worker has made and that are not over, and the one function that ends them.

The program's thread takes no lock here. If Ctrl-C stops it half way, `abandon` runs every step again on a runner.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pickle import loads
from time import monotonic
from typing import Any

from torch import is_inference_mode_enabled

from farcall.backends.base import Frame, Part
from farcall.backends.datapath.buffers import size_of
from farcall.rpc import streams
from farcall.rpc.codec import failures
from farcall.rpc.codec.decoder import MEMOIZED, SELF_CONTAINED, Incoming, decoding_error
from farcall.rpc.errors import RpcCancelledError, RpcError
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.frames import REPLY
from farcall.rpc.protocol.notes import Withdraw
from farcall.rpc.protocol.states import ENDED, GIVEN_UP, REPLIED, SENT
from farcall.rpc.runtime import modes
from farcall.rpc.runtime.clock import Clock
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.waits import local
from farcall.rpc.timing import DEADLINE_SCAN_PER_CALL, NEVER
from farcall.rref.handle import RRef

from . import packer
from .call import Call, Outcome, Reply
from .desk import Desk
from .peer import Peer
from .references import References

_EXTRAS_START = REPLY.size
_NO_RESULT: Outcome = (None, None, None)


class OpenCalls:
    def __init__(self, references: References, desk: Desk, executor: Executor, clock: Clock) -> None:
        self._references, self._desk, self._executor, self._clock = references, desk, executor, clock
        self.by_id: dict[int, Call] = {}
        self.last_id = 0
        self.on_ended: Callable[[Call, BaseException | None], None] | None = None
        self._last_to: dict[int, int] = {}  # The latest unanswered call to each value.
        self._next_deadline = NEVER
        self._next_scan = 0.0
        clock.tickers.append(self._tick)

    def new_id(self) -> int:
        self.last_id = number = self.last_id + 1
        return number

    def add(self, call: Call) -> None:
        """No call is made in here, so calls to one value are chained in the order of their ids."""
        self.last_id = call.id = number = self.last_id + 1
        self.by_id[number] = call
        if call.target is not None:
            ref, last_to = call.target._id, self._last_to
            call.after, last_to[ref] = last_to[ref] if ref in last_to else 0, number

    def watch_deadline(self, call: Call) -> None:
        """For a call that no thread waits for."""
        if call.deadline < self._next_deadline:  # Not `min`, a call in which another thread could store a sooner one.
            self._next_deadline = call.deadline
            self._clock.ring()

    def awaited(self) -> list[Call]:
        """Those that the program is still to get an outcome of."""
        return [call for call in list(self.by_id.values()) if call.state != GIVEN_UP]

    def end(self, call: Call, outcome: Outcome, state: str = ENDED) -> bool:
        """Give the call its outcome, unless it has one. Returns whether this was it.

        `state` is GIVEN_UP while the callee has yet to answer, since the call keeps its room and its target until then.
        """
        if (was := call.move(state)) is None:
            return False
        if state is ENDED:
            self.by_id.pop(call.id, None)
        if was is not REPLIED:  # A reply has released it already.
            if was is not GIVEN_UP and outcome[1] is not None:
                self._abort_creation(call, outcome[1])
            if state is ENDED and (call.window is not None or call.target is not None or call.creation is not None):
                self._release(call)
            if was is GIVEN_UP:
                return False
        if outcome[1] is not None:
            call.tally.errors += 1
        call.tally.count(monotonic() - call.started)
        if (on_ended := self.on_ended) is not None:
            on_ended(call, outcome[1])
        self._hand_over(call, outcome)
        return True

    def _abort_creation(self, call: Call, error: BaseException) -> None:
        if (creation := call.creation) is not None and creation.ref:
            creation.is_given_up = True
            self._references.abort_creation(creation.ref, failures.describe(error))

    def _hand_over(self, call: Call, outcome: Outcome) -> None:
        call.reply = call.parent = None
        if call.mode == "rpc_sync":
            call.outcome = outcome
            if call.signal is not None:
                call.signal.notify()
            return
        if call.creation is not None:
            call.creation.finish(outcome[1], self._executor)
        elif (future := call.future) is not None:
            future._finish(outcome[0], outcome[1], self._executor, outcome[2])
            call.future = None
        call.strand.errands.pop(call, None)

    def _release(self, call: Call) -> None:
        """The callee is done with the call. Doing this twice does no harm."""
        if (window := call.window) is not None:
            for waiting in window.give_back(call):
                waiting.wake()
        if (target := call.target) is not None:
            ref, last_to = target._id, self._last_to
            if ref in last_to and last_to[ref] == call.id:
                if call.after in self.by_id and self.by_id[call.after].target is not None:
                    last_to[ref] = call.after  # This one never left, or was refused. The next must still wait.
                else:
                    del last_to[ref]
            call.target = None
        if call.creation is not None:
            self._references.end_creation(call.creation.ref)

    def give_up(self, call: Call, error: BaseException, cancel: bool = False) -> bool:
        """End the program's wait. The callee is told, so that it does not start the call."""
        if gave_up := self.end(call, (None, error, None), GIVEN_UP):
            self._desk.post(call.peer.uid, Withdraw(call.id, cancel, call.after))
        return gave_up

    def fail_unsent(self, call: Call, error: BaseException) -> None:
        self.end(call, (None, error, None))
        if call.id:  # A later call may name this one as the one before it.
            self._desk.post(call.peer.uid, Withdraw(call.id, False, call.after))

    def cancel(self, call: Call) -> bool:
        error = RpcCancelledError(f"The call of {call.name} on {call.peer.name!r} was cancelled.")
        try:
            return self.give_up(call, error, cancel=True) or (
                call.state is REPLIED and self.end(call, (None, error, None))
            )
        except BaseException:
            self.abandon(call)
            raise

    def abandon(self, call: Call) -> None:
        """Ctrl-C came at some point of the call, so its request may or may not have left, and its reply may be lost."""
        if call.id:
            self._desk.post(call.peer.uid, Withdraw(call.id, True, call.after))
        if call.id or call.window is not None:
            self._executor.submit(self._executor.urgent, self._clear_away, call)
        else:  # Nothing knows of it yet, as after an encoding error.
            self._clear_away(call)

    def _clear_away(self, call: Call) -> None:
        outcome = (None, RpcError(f"The call of {call.name} on {call.peer.name!r} was interrupted."), None)
        if call.id:
            self._references.recall(call.peer, call.id)
            self._abort_creation(call, outcome[1])
        if call.window is not None:
            call.window.leave_line(call)
        if not self.end(call, outcome):
            self.by_id.pop(call.id, None)
            self._hand_over(call, outcome)
        self._release(call)
        call.outcome = None

    def on_reply(self, peer: Peer, head: bytes, parts: Sequence[Part]) -> None:
        if peer.landings:
            parts = peer.with_landed(head, parts)
        kind, flags, call_id, extras_size = REPLY.unpack_from(head)
        start = _EXTRAS_START + extras_size
        handles: Sequence[RRef[Any]] | None = ()
        arrival = None
        if extras_size:
            tickets, arrival, _ = frames.unpack_extras(head[_EXTRAS_START:start])
            if tickets:  # Also for a late reply, whose handles are dropped at once and so release their values.
                handles = self._references.receive(tickets, peer, -call_id)
        if handles is None or (call := self.by_id.get(call_id)) is None:
            return
        data: bytes | memoryview = head[start:]
        if flags & frames.PICKLE_APART:
            data, parts = packer.split_pickle(parts)
        elif arrival is None and (outcome := _load_at_once(call, data, parts)):
            self.end(call, outcome)  # A future leaves its callbacks to the executor.
            return
        call.reply = (kind, data, parts, handles, arrival)
        if not call.move(REPLIED):
            call.reply = None
            if call.state is GIVEN_UP:
                self.end(call, _NO_RESULT)
            return
        if call.window is not None or call.target is not None or call.creation is not None:
            self._release(call)
        if call.mode == "rpc_sync":
            if call.signal is not None:
                call.signal.notify()
        else:
            self._executor.submit(self._executor.urgent, self.complete, call)

    def fail_unread(self, head: bytes, cause: Exception) -> None:
        """`on_reply` has raised, at any point. What the reply refers to is released as after an interruption."""
        if (call := self.by_id.get(-frames.number_of(head))) is not None:
            self._references.recall(call.peer, call.id)
            error = RpcError(
                f"farcall itself failed as it read the reply of {call.describe()} ({cause!r}). The function has run, "
                "and this worker's log has the traceback."
            )
            self.end(call, (None, error, None))

    def read_own_reply(self, call: Call, replies: list[Frame]) -> None:
        """On the thread that waits for the call's future. If that is interrupted, `take_over` has the call go on.

        So a reply may be read twice, and one with user code or references in it is left to a runner.
        """
        for head, _ in replies[:1]:
            has_extras = REPLY.unpack_from(head)[3]
            if has_extras or (outcome := _load_at_once(call, head[_EXTRAS_START:], ())) is None:
                self.take_over(call, replies)
                return
            call.outcome = outcome
            self.end(call, outcome)
            call.outcome = None

    def take_over(self, call: Call, replies: list[Frame]) -> None:
        """Have a runner go on from wherever `read_own_reply` is. Twice does no harm, nor does that going on too."""
        if replies:
            self._executor.submit(self._executor.urgent, partial(self._go_on, call), replies)

    def _go_on(self, call: Call, replies: list[Frame]) -> None:
        taken, replies[:] = replies[:], ()
        if taken and call.state in (SENT, GIVEN_UP):
            try:
                self.on_reply(call.peer, taken[0][0], ())
            except Exception as error:
                self.fail_unread(taken[0][0], error)
                raise
        elif taken and (outcome := call.outcome) is not None:
            self._release(call)
            self.by_id.pop(call.id, None)
            self._hand_over(call, outcome)
        call.outcome = None

    def complete(self, call: Call) -> None:
        """Decode the reply, which runs user code, and end the call with it."""
        if (reply := call.reply) is not None:
            self.end(call, _decode(call, reply))

    def _tick(self, now: float) -> float:
        """One scan of all calls is cheaper than a heap, as long as it is done rarely."""
        if now >= self._next_deadline and now >= self._next_scan:
            self._next_deadline = NEVER
            calls = [call for call in list(self.by_id.values()) if call.state is SENT and call.mode != "rpc_sync"]
            if overdue := [call for call in calls if call.deadline <= now]:
                self._executor.submit(self._executor.urgent, self._time_out, overdue)
            soonest = min((call.deadline for call in calls if call.deadline > now), default=NEVER)
            if soonest < self._next_deadline:
                self._next_deadline = soonest
            self._next_scan = now + len(calls) * DEADLINE_SCAN_PER_CALL
        return max(self._next_deadline, self._next_scan)

    def _time_out(self, calls: list[Call]) -> None:
        for call in calls:
            self.give_up(call, call.timeout_error())

    def fail_calls_to(self, peer: Peer) -> None:
        self._wake_waiters_for_room(peer)
        for call in list(self.by_id.values()):
            if call.peer is peer and call.state in (SENT, GIVEN_UP):
                self.end(call, (None, call.lost_error(), None))

    def fail_all(self, peers: list[Peer], reason: str) -> None:
        for peer in peers:
            self._wake_waiters_for_room(peer)
        for call in list(self.by_id.values()):
            text = f"This worker shut down before {call.name} on {call.peer.name!r} answered. {reason}"
            if call.state in (SENT, REPLIED, GIVEN_UP):
                self.end(call, (None, RpcError(text), None))

    @staticmethod
    def _wake_waiters_for_room(peer: Peer) -> None:
        """Each wakes the next as it leaves the line."""
        for window in list(peer.windows.values()):
            for call in window.first_in_line():
                call.wake()


def _load_at_once(call: Call, data: bytes | memoryview, parts: Sequence[Part]) -> Outcome | None:
    """For a small result that needs no user code and no change of modes, and so no thread of its own."""
    if not data:
        return _NO_RESULT
    if data[-1] != SELF_CONTAINED or parts or is_inference_mode_enabled():
        return None
    try:
        result = loads(data, buffers=MEMOIZED)
    except MemoryError:
        return None
    call.tally.bytes_in += len(data)
    return result, None, None


def _decode(call: Call, reply: Reply) -> Outcome:
    if not reply[1]:
        return _NO_RESULT
    if modes.make_ordinary_tensors():
        return _open(call, reply)
    with modes.Using():
        return _open(call, reply)


def _open(call: Call, reply: Reply) -> Outcome:
    kind, data, parts, handles, arrival = reply
    peer = call.peer
    call.tally.bytes_in += (size := len(data) + size_of(parts) if parts else len(data))
    incoming = Incoming(peer.definitions, parts, handles, None)
    if kind == frames.FAILURE:
        if arrival is not None:
            with failures.whatever_it_raises():  # The call's own error matters more.
                packer.unpack_baggage(arrival, peer)
        return None, packer.decode_failure(incoming, data, peer.name, call.name), None
    try:
        if arrival is not None:
            incoming.adopt = packer.unpack_baggage(arrival, peer)[1]
        incoming.taker_is_unknown = is_for_future = call.mode != "rpc_sync"
        result = incoming.decode(data)
        return result, None, (incoming.marks or streams.mark()) if is_for_future and incoming.unloaded else None
    except BaseException as cause:
        if type(cause) is KeyboardInterrupt and local.strand.is_interruptible:
            raise
        error = decoding_error(cause, f"the result of {call.name} from {peer.name!r}", size, peer.reply_terms.sender)
        error.add_note(failures.summary(failures.stored(cause, "while unpickling")))
        return None, error, None
