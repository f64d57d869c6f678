"""Makes calls, on the program's own thread.

`rpc_sync`, `rpc_async` and `remote` all go through `Caller.make`: encode, take room in the window, enter the call in
the table, send. Then `rpc_sync` waits here, and the others return a future or a reference. Signals are deferred, except
in users' code and in waits, so Ctrl-C can come out of `_encode`, `_take_room` and `_wait_for_outcome` only.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any, Final

import torch
from torch.autograd import profiler

from farcall.backends import interrupts
from farcall.backends.base import Backend, Frame, Part, SendError
from farcall.backends.datapath.buffers import NoMemoryError
from farcall.backends.interrupts import CriticalSection, Deferred
from farcall.rpc import timing, torch_private
from farcall.rpc.codec import encoder, failures, names, versions
from farcall.rpc.codec.decoder import MAKE_ROOM
from farcall.rpc.codec.message import NOTHING, Encoded
from farcall.rpc.core.cluster.membership import Membership
from farcall.rpc.core.cluster.peer import Peer
from farcall.rpc.core.status import Status
from farcall.rpc.core.values.references import References
from farcall.rpc.errors import RpcError
from farcall.rpc.options import to_seconds
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.frames import Origin, Tickets
from farcall.rpc.protocol.states import REPLIED
from farcall.rpc.protocol.window import CALL_OVERHEAD, LARGE
from farcall.rpc.runtime import context
from farcall.rpc.runtime.context import Baggage, Unlinked
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.pool_thread import PoolThread
from farcall.rpc.runtime.timer_thread import TimerThread
from farcall.rpc.runtime.waits import Notifier, Waiting, check_may_wait, state_lock, this_thread
from farcall.rref.handle import RRef
from farcall.rref.ledger import make_id
from farcall.rref.proxy import Mode

from . import packer
from .call import Call, Creation
from .call_table import CallTable
from .dispatcher import Dispatcher
from .outgoing import Outgoing
from .packer import Packer
from .request import current_request
from .transports import Transports
from .updates import UpdateTimeoutError

_BLOCKED_LOOP: Final = "did not answer while the wait blocked this worker's event loop; in `async def`, await rpc_async"
_NO_ROOM: Final = "was never sent, as earlier calls to that worker fill window_bytes"
_BURST_FROM: Final = 2


class _OutgoingRequest(Outgoing):
    def __init__(self, caller: Caller, call: Call, head: bytes, parts: Sequence[Part], tickets: Tickets) -> None:
        super().__init__(call.peer, head, parts)
        self._caller = caller
        self._call = call
        self._tickets = tickets

    def send_through(self, backend: Backend) -> Frame | None:
        if self._call.mode == "rpc_sync" and not self.is_detached:
            return backend.exchange(self.peer.uid, self.head, self.parts, self._call.deadline)
        backend.request(self.peer.uid, self.head, self.parts, self.more)
        return None

    def on_send_error(self, error: SendError) -> None:
        self.is_abandoned = True
        self._caller.on_send_error(self._call, self._tickets, error)


def _renew_methods(call: Call, arguments: Sequence[RRef[Any]]) -> None:
    """Give the present globals to the notebook's methods that the callee may run on values of its own.

    An argument counts only if it refers to an instance of a class. Hashing the globals of whatever function has made a
    tensor would slow each call that passes that tensor on.
    """
    instances = [each for each in arguments if each._is_instance and each._owner == call.peer.uid]
    known = {each._methods.name: each._methods for each in instances}
    call.methods = [each.renewed() for each in known.values()]
    if call.target is not None and call.target._methods is not None:
        of_target = call.target._methods.renewed()
        call.methods = [*call.methods, of_target]
        call.definitions = [*call.definitions, of_target]  # What a method returns may use them too.


class Caller:
    def __init__(
        self,
        default_timeout: float,
        status: Status,
        membership: Membership,
        table: CallTable,
        packer: Packer,
        references: References,
        transports: Transports,
        dispatcher: Dispatcher,
        backend: Backend,
        timer: TimerThread,
    ) -> None:
        self.default_timeout = default_timeout
        self._status = status
        self._membership = membership
        self._me = membership.me
        self._table = table
        self._packer = packer
        self._references = references
        self._transports = transports
        self._dispatcher = dispatcher
        self._backend = backend
        self._timer = timer
        self.unlinked_watcher: Callable[[], Unlinked | None] | None = None  # See `hooks.watch_unlinked`.

    def seconds(self, timeout: Any) -> float:
        """0 means no limit."""
        return self.default_timeout if timeout == -1 or timeout is None else to_seconds(timeout, "timeout")

    def sync(self, to: object, function: Any, args: Any = None, kwargs: Any = None, timeout: Any = -1) -> Any:
        return self.call("rpc_sync", to, function, args, kwargs, timeout)

    def start(self, to: object, function: Any, args: Any = None, kwargs: Any = None, timeout: Any = -1) -> Future[Any]:
        future: Future[Any] = self.call("rpc_async", to, function, args, kwargs, timeout)
        return future

    def call(self, mode: Mode, to: object, function: Any, args: Any, kwargs: Any, timeout: Any) -> Any:
        """Call a function. Returns the result, a future or a reference, as the mode says."""
        peer = self._membership.find(to)
        if type(args) is not tuple:
            args = () if args is None else as_arguments(args)
        if kwargs is not None and type(kwargs) is not dict:
            kwargs = dict(kwargs)
        body: object = (args, kwargs) if args or kwargs else None
        kind = frames.NAMED
        flags = 0
        named = names.label_of(function)
        if named is not None:
            label, flags = named
        elif issubclass(type(function), str):
            label = names.registered_label(function)
        elif callable(function):
            kind = frames.CARRIED
            label = names.carried_label(function)
            body = (function, args, kwargs)
        else:
            raise TypeError(f"function should be callable, or a name given to rpc.register, not {function!r}.")
        return self.make(Call(self, mode, peer, kind, flags, label, None, self.seconds(timeout)), body, function)

    def call_value(
        self, mode: Mode, peer: Peer, target: RRef[Any], kind: int, flags: int, label: bytes, body: object, timeout: Any
    ) -> Any:
        """Like `call`, for a method of a value or a fetch of it."""
        return self.make(Call(self, mode, peer, kind, flags, label, target, self.seconds(timeout)), body, None)

    def make(self, call: Call, body: object, function: object) -> Any:
        self._status.check_open()
        if call.mode == "rpc_sync":
            check_may_wait(call)
        with Deferred():
            if not torch_private.is_profiler_on() or call.flags == frames.BOOKKEEPING:
                return self._make(call, body, function)
            with profiler.record_function(f"{call.mode}#{call.name}({self._me.name} -> {call.peer.name})"):
                return self._make(call, body, function)

    def _make(self, call: Call, body: object, function: object) -> Any:
        outer_call = call.thread.making  # If a signal's handler or a destructor is making this one.
        call.thread.making = call
        try:
            returned = self._start(call, body, may_wait=outer_call is None)
            if call.definitions and isinstance(returned, RRef):
                returned._methods = versions.methods_in(call.definitions, function)
                returned._is_instance = returned._methods is not None and isinstance(function, type)
            return self._wait_for_outcome(call) if call.mode == "rpc_sync" else returned
        finally:
            call.thread.making = outer_call

    def _start(self, call: Call, body: object, may_wait: bool) -> Future[Any] | RRef[Any] | None:
        encoded, baggage = self._encode(call, body)
        try:
            has_room = self._take_room(call, encoded.size, may_wait)
            origin = program_line() if call.mode == "remote" else None
            returned = self._add_to_table(call) if origin is None else self._add_creation_to_table(call, origin)
            # This is checked after the call is in the table, since a loss or a shutdown first sets its flag and then
            # ends the calls that it finds there.
            if call.peer.gone or self._status.closed or not has_room:
                self._table.fail_unsent(call, self._why_unsent(call))
            else:
                self._send(call, self._frame(call, encoded, baggage, origin))
            return returned
        except BaseException:
            # The stack or the memory may have run out, so another thread cleans up.
            self._timer.soon(partial(self._table.fail_half_made, call))
            raise

    def _encode(self, call: Call, body: object) -> tuple[Encoded, bytes | None]:
        """The arguments and the baggage. If this raises, there is nothing to undo."""
        baggage = None if call.flags & frames.INTERNAL else context.baggage.get()
        mark = versions.definitions.mark
        encoded = NOTHING
        try:
            if body is not None:
                in_context = baggage is not None and torch.is_grad_enabled()
                encoded = self._packer.encode(body, call.peer.request_terms, in_context, call.deadline)
            if versions.definitions.mark:
                call.definitions = versions.definitions.named_since(mark, call.label)
                if not call.flags & (frames.PROMPT | frames.INTERNAL):  # Those run none of the program's methods.
                    _renew_methods(call, encoded.handles)
            packed_baggage = self._pack_baggage(call, baggage, encoded)
        except UpdateTimeoutError as timeout:
            raise call.timeout_error(f"was never sent, as {timeout}") from None
        except Exception as error:
            if interrupts.is_interruption(error):
                raise
            raise encoder.encoding_error(error, f"the call of {call.describe()}", self._me.name) from error
        return encoded, packed_baggage

    def would_be_unlinked(self) -> bool:
        watcher = self.unlinked_watcher
        return watcher is not None and watcher() is not None

    def _pack_baggage(self, call: Call, baggage: Baggage | None, encoded: Encoded) -> bytes | None:
        packed = None if baggage is None else packer.pack_baggage(baggage, call.peer, encoded)
        watcher = self.unlinked_watcher
        if packed is not None or watcher is None or call.flags & frames.INTERNAL:
            return packed
        call.unlinked = watcher()
        return None if call.unlinked is None else packer.pack_baggage(call.unlinked, call.peer, encoded)

    def _take_room(self, call: Call, size: int, may_wait: bool) -> bool:
        """Returns False if the deadline came first. A call goes without room if its thread must not wait."""
        # A thread has one synchronous call at a time, so a small one needs no window.
        if (size < LARGE and call.mode == "rpc_sync") or call.depth >= frames.MAX_DEPTH or call.flags & frames.PROMPT:
            return True
        if self._table.take_room(call, size + CALL_OVERHEAD):
            return True
        # The call that a signal's handler or a destructor has interrupted may hold the very room that this one needs.
        if not may_wait or call.thread.runs_event_loop or not call.thread.may_wait():
            return True
        self._backend.flush()
        return self._table.wait_for_room(call, size + CALL_OVERHEAD, self._status)

    def _add_to_table(self, call: Call) -> Future[Any] | None:
        """Returns the future of an asynchronous call."""
        future: Future[Any] | None = None
        if call.mode == "rpc_async":
            future = Future()
            future._source = call
            call.future = future
            call.thread.pending[call] = call.started
        self._table.add(call)
        return future

    def _add_creation_to_table(self, call: Call, origin: Origin) -> RRef[Any]:
        call.thread.pending[call] = call.started
        # The reference's id comes from the call's, and the ledger must hear of it before any thread can end the call.
        with CriticalSection(state_lock):
            self._table.add(call)
            call.creation = Creation(call, make_id(self._me.uid, call.id))
            handle = self._references.begin_creation(call.creation.ref, call.peer, origin)
        handle._creation = call.creation
        return handle

    def _why_unsent(self, call: Call) -> RpcError:
        if self._status.closed:  # This comes first, since peers that have shut down with this worker may count as lost.
            return RpcError(self._status.closed)
        if not call.peer.gone:
            return call.timeout_error(_NO_ROOM)
        error = call.peer.lost_error(f"The call of {call.name} was never sent.")
        error.was_sent = False
        return error

    def _frame(self, call: Call, encoded: Encoded, baggage: bytes | None, origin: Origin | None) -> Outgoing:
        tickets = self._references.pin(encoded.handles, call.peer) if encoded.handles else ()
        methods = [(each.name, each.version) for each in call.methods] if call.methods else ()
        extras = frames.pack_extras(tickets, baggage, origin, methods, "")
        data, parts, flags = packer.lay_out(encoded)
        flags |= call.flags if origin is None else call.flags | frames.CREATES
        if call.kind == frames.METHOD and call.target is not None:
            call.class_name = call.peer.class_names.get(call.target._id, "")
            flags |= 0 if call.class_name else frames.WANTS_CLASS
        has_waited_for_room = call.notifier is not None
        left = max(call.deadline - monotonic(), 1e-9) if has_waited_for_room and call.timeout else call.timeout
        target = call.target
        head: bytes = frames.REQUEST.pack(
            call.kind,
            flags,
            call.id,
            len(extras),
            len(call.label),
            call.depth,
            left,
            call.deadline,
            0 if target is None else target._id,
            call.previous_id,
        )
        call.size = encoded.size
        if self._table.on_ended is not None:
            call.encoded_at = monotonic()
        return _OutgoingRequest(self, call, b"".join([head, call.label, extras, data]), parts, tickets)

    def _send(self, call: Call, request: Outgoing) -> None:
        peer = call.peer
        if call.mode == "rpc_sync":
            with Waiting(call):  # The backend may wait for the reply, and read it on this thread.
                reply = self._transports.send(request)
            self._take_in(peer, reply)
            return
        peer.burst = peer.burst + 1 if call.started - peer.last_called < timing.BURST_GAP else 0
        request.more = peer.burst >= _BURST_FROM
        self._transports.send(request)
        peer.last_called = monotonic()
        if request.more:
            self._timer.wake_if_asleep()  # Each tick flushes.

    def _take_in(self, peer: Peer, reply: Frame | None) -> None:
        if reply is not None:
            head, parts = reply
            self._dispatcher.on_frame(peer.uid, head, parts, None)

    def on_send_error(self, call: Call, tickets: Tickets, error: SendError) -> None:
        self._references.unpin(tickets)
        if monotonic() >= call.deadline:
            self._table.fail_unsent(call, call.timeout_error(f"was never sent, as {error}"))
        else:
            why = f" by {self._me.name!r}: {error}. {MAKE_ROOM}" if type(error) is NoMemoryError else f": {error}."
            self._table.fail_unsent(call, RpcError(f"The call of {call.describe()} was not sent{why}"))

    def _wait_for_outcome(self, call: Call) -> Any:
        """Returns the result of a synchronous call, or raises its error."""
        if call.state == REPLIED:
            self._table.decode_reply(call)
        if call.outcome is None:
            self._sleep_until_ended(call)
        outcome = call.outcome
        assert outcome is not None
        call.outcome = None
        if outcome.error is None:
            return outcome.result
        failures.throw(outcome.take_error())

    def _sleep_until_ended(self, call: Call) -> None:
        def can_go_on() -> bool:
            return call.outcome is not None or call.state == REPLIED

        call.notifier = Notifier("a reply")
        try:
            if not call.notifier.wait_until(can_go_on, call.deadline, on=call):
                self._table.give_up(call, call.timeout_error(_BLOCKED_LOOP if call.thread.runs_event_loop else ""))
            # If the timeout has lost its race, the winner may still be at work on another thread.
            while call.outcome is None:
                call.notifier.wait_until(can_go_on, on=call)
                self._table.decode_reply(call)
        except BaseException:
            self._table.cancel(call)
            call.outcome = None
            raise

    def poll_for_reply(self, call: Call) -> None:
        """Read the reply on this thread if it comes soon, which saves waking two others."""
        thread = this_thread()
        future = call.future
        if future is None or not thread.may_wait():
            return
        with Deferred():
            self._backend.flush()
            call.peer.burst = 0
            # A reply is unlikely to come soon while later calls are open, and a pool thread has other duties.
            is_latest = len(self._table.by_id) == 1 or call.id == self._table.last_id
            if not is_latest or isinstance(thread, PoolThread):
                return
            is_over = bytearray(1)
            listener = partial(is_over.__setitem__, 0, 1)
            future._listen(listener)
            with Waiting(future._notifier):
                reply = self._backend.poll_for_reply(call.peer.uid, frames.REPLY.pack(0, 0, call.id, 0), is_over)
                future._stop_listening(listener)
                self._take_in(call.peer, reply)

    def cancel(self, call: Call) -> bool:
        return self._table.cancel(call)


def program_line() -> Origin:
    """The nearest line of the program, as opposed to farcall. It is only ever shown to people."""
    frame = sys._getframe()
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("farcall."):
        frame = frame.f_back
    request = current_request.get()
    if request is not None and frame.f_code is threading.Thread.run.__code__:
        return f"a call of {request.name} from {request.peer.name}", 0
    return frame.f_code.co_filename, frame.f_lineno or 0


def as_arguments(args: Any) -> tuple[Any, ...]:
    if isinstance(args, str | bytes | dict | torch.Tensor) or not hasattr(args, "__iter__"):
        raise TypeError(f"`args` must be a tuple, not {type(args).__name__!r}. For one argument write args=(x,).")
    return tuple(args)
