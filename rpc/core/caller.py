"""Makes calls: encodes them, waits for room, sends them and, for `rpc_sync`, waits for the reply.

All of it runs on the program's thread, and takes no lock. Ctrl-C may end it anywhere, and a signal handler or a
destructor may enter it again anywhere.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Sequence
from functools import partial
from time import monotonic
from typing import Any

import torch
from torch.autograd import profiler

from farcall.backends.base import Backend, Frame, Part, SendError
from farcall.backends.datapath.buffers import NoMemoryError
from farcall.rpc.codec import encoder, failures, names
from farcall.rpc.codec.cargo import Load
from farcall.rpc.codec.decoder import MAKE_ROOM
from farcall.rpc.codec.encoder import PICKLE_APART_FROM
from farcall.rpc.errors import RpcError
from farcall.rpc.options import RpcBackendOptions, to_seconds
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.frames import INTERNAL, MAX_DEPTH, PROMPT, REPLY, REQUEST, Origin
from farcall.rpc.protocol.states import REPLIED, SENT
from farcall.rpc.protocol.window import CALL_OVERHEAD, LARGE, Window
from farcall.rpc.runtime import context
from farcall.rpc.runtime.compiling import never_compiled
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.runner import Runner
from farcall.rpc.runtime.waits import Signal, local
from farcall.rpc.timing import BURST_GAP
from farcall.rref.handle import RRef
from farcall.rref.ledger import make_id
from farcall.rref.proxy import Mode

from .call import Call, Creation, Outcome
from .courier import Courier
from .loopback import Loopback
from .membership import Membership
from .open_calls import OpenCalls
from .packer import Packer, pack_baggage
from .peer import Peer
from .references import References, Tickets
from .request import current_request
from .status import Status
from .updates import UpdateTimeoutError

_BLOCKED_LOOP = "did not answer while the wait blocked this worker's event loop; in `async def`, await rpc_async"
_NO_ROOM = "was never sent, as earlier calls to that worker fill window_bytes"
_BURST_FROM = 2
_OWN_FRAMES = 5  # From `program_line` up to `Caller.call`.


class Caller:
    def __init__(
        self,
        options: RpcBackendOptions,
        status: Status,
        membership: Membership,
        open_calls: OpenCalls,
        packer: Packer,
        references: References,
        backend: Backend,
        loopback: Loopback,
        courier: Courier,
        executor: Executor,
    ) -> None:
        self.default_timeout, self._window_bytes = options.rpc_timeout, options.window_bytes
        self._status, self._me, self._find = status, membership.me, membership.find
        self._addressed = membership.addressed
        self._open, self._packer, self._references = open_calls, packer, references
        self._backend, self._loopback, self._courier, self._executor = backend, loopback, courier, executor
        courier.call = self.start

    def seconds(self, timeout: Any) -> float:
        """0 means no limit."""
        return self.default_timeout if timeout == -1 or timeout is None else to_seconds(timeout, "timeout")

    def sync(self, to: object, function: Any, args: Any = None, kwargs: Any = None, timeout: Any = -1) -> Any:
        return self.call("rpc_sync", to, function, args, kwargs, timeout)

    def start(self, to: object, function: Any, args: Any = None, kwargs: Any = None, timeout: Any = -1) -> Future[Any]:
        future: Future[Any] = self.call("rpc_async", to, function, args, kwargs, timeout)
        return future

    @never_compiled
    def call(self, mode: Mode, to: object, function: Any, args: Any, kwargs: Any, timeout: Any) -> Any:
        """Returns the result, a future or a reference, as the mode says."""
        peer = (type(to) is str and self._addressed.get(to)) or (to if type(to) is Peer else self._find(to))
        if type(args) is not tuple:
            args = () if args is None else as_arguments(args)
        if kwargs is not None and type(kwargs) is not dict:
            kwargs = dict(kwargs)
        body: Any = (args, kwargs) if args or kwargs else None
        if named := names.label_of(function):
            return self.make(mode, peer, frames.NAMED, named[1], named[0], body, timeout, None, function)
        if issubclass(type(function), str):
            return self.make(mode, peer, frames.NAMED, 0, names.registered_label(function), body, timeout)
        if not callable(function):
            raise TypeError(f"function should be callable, or a name given to rpc.register, not {function!r}.")
        label = names.carried_label(function)
        return self.make(mode, peer, frames.CARRIED, 0, label, (function, args, kwargs), timeout)

    @never_compiled
    def make(
        self,
        mode: Mode,
        peer: Peer,
        kind: int,
        flags: int,
        label: bytes,
        body: object,
        timeout: Any,
        target: RRef[Any] | None = None,
        function: object = None,
    ) -> Any:
        if self._status.closed:
            raise RpcError(self._status.closed)
        call = Call(
            self,
            mode,
            peer,
            kind,
            flags,
            label,
            target,
            self.default_timeout if timeout == -1 else self.seconds(timeout),
        )
        carry_out = self._send_and_wait if mode == "rpc_sync" else self._send
        strand = call.strand
        call.interrupted = outer = strand.making
        outer_named = names.this_thread.named
        named = call.definitions = names.watched_in(label)
        try:
            names.this_thread.named = named
            strand.making = call
            if profiler._is_profiler_enabled:
                with profiler.record_function(f"{mode}#{call.name}({self._me.name} -> {peer.name})"):
                    returned, error = carry_out(call, body)
            else:
                returned, error = carry_out(call, body)
        except BaseException:
            self._open.abandon(call)
            raise
        finally:
            strand.making, call.interrupted = outer, None
            names.this_thread.named = outer_named
        if named and mode == "remote":
            returned._methods = names.methods_in(named, function)
        if error is None:
            return returned
        try:
            failures.throw(error)
        finally:
            del error  # Or this frame and the exception would keep each other, and the arguments, alive.

    def _frame(self, call: Call, body: object) -> tuple[bytes, Sequence[Part], Any, RRef[Any] | None] | None:
        """Take the call from PREPARING to SENT, or end it and return None. An encoding error is raised."""
        peer, flags = call.peer, call.flags
        baggage = None if flags & INTERNAL else context.baggage.get()
        encoded, arrival = encoder.NOTHING, None
        try:
            if body is not None:
                in_context = baggage is not None and torch.is_grad_enabled()
                encoded = self._packer.encode(body, peer.request_terms, in_context, call.deadline)
            if baggage is not None:
                arrival = pack_baggage(baggage, peer, encoded)
        except UpdateTimeoutError as error:
            raise call.timeout_error(f"was never sent, as {error}") from None
        except Exception as error:
            raise encoder.encoding_error(error, f"the call of {call.name} on {peer.name!r}", self._me.name) from error
        data, parts, size, handles, _ = encoded
        depth = call.strand.depth if (parent := call.parent) is None else parent.depth + (parent.depth < MAX_DEPTH)
        left, has_room = call.timeout, True
        # A thread has one synchronous call at a time, so a small one needs no window.
        if (size >= LARGE or call.mode != "rpc_sync") and depth < MAX_DEPTH and not flags & PROMPT:
            if (window := peer.windows.get(depth)) is None:
                window = peer.windows.setdefault(depth, Window(self._window_bytes))
            call.window = window
            if not window.take(call, size + CALL_OVERHEAD):
                has_room = self._wait_for_room(call, window, size + CALL_OVERHEAD)
                left = left and max(call.deadline - monotonic(), 1e-9)
        self._open.add(call)
        handle = origin = None
        if call.creation is not None:
            call.creation.ref = ref = make_id(self._me.uid, call.id)
            handle = self._references.begin_creation(ref, peer, origin := program_line(_OWN_FRAMES))
            handle._creation, flags = call.creation, flags | frames.CREATES
        call.state = SENT
        # Checked after that, since a loss or a shutdown sets its flag before it goes through the calls.
        if peer.gone or self._status.closed or not has_room:
            self._open.fail_unsent(call, self._why_unsent(call))
            return None if handle is None else (b"", (), (), handle)
        tickets: Tickets = ()
        extras = b""
        if handles or arrival or origin:
            tickets = self._references.pin(handles, peer, call.id) if handles else ()
            extras = frames.pack_extras(tickets, arrival, origin)
        if size:
            call.size = size
            call.tally.bytes_out += size
            if len(data) >= PICKLE_APART_FROM:
                data, parts, flags = b"", [*parts, encoder.apart(data)], flags | frames.PICKLE_APART
        label, ref = call.label, 0 if (target := call.target) is None else target._id
        head = REQUEST.pack(
            call.kind, flags, call.id, len(extras), len(label), depth, left, call.deadline, ref, call.after
        )
        if self._open.on_ended is not None:
            call.encoded_at = monotonic()
        return head + label + extras + data, parts, tickets, handle

    def _why_unsent(self, call: Call) -> RpcError:
        if call.peer.gone:
            return call.lost_error()
        return RpcError(self._status.closed) if self._status.closed else call.timeout_error(_NO_ROOM)

    def _wait_for_room(self, call: Call, window: Window[Call], size: int) -> bool:
        """Returns False if the deadline came first. A call goes without room if its thread must not wait."""
        strand = call.strand
        # The call that a signal handler or a destructor has interrupted may hold the very room that this one needs.
        if strand.runs_event_loop or call.interrupted is not None or not strand.may_wait():
            return True
        self._backend.flush()
        call.signal = signal = Signal("room in the window")
        window.line_up(call, size)
        try:
            return signal.wait_until(
                lambda: call.peer.gone or self._status.closed or window.take(call, size), call.deadline, on=call
            )
        finally:
            window.leave_line(call)
            for waiting in window.first_in_line():
                waiting.wake()

    def _send_failed(self, call: Call, tickets: Any, error: SendError) -> None:
        self._references.unpin(tickets)
        if monotonic() >= call.deadline:
            self._open.fail_unsent(call, call.timeout_error(f"was never sent, as {error}"))
        else:
            why = f" by {self._me.name!r}: {error}. {MAKE_ROOM}" if type(error) is NoMemoryError else f": {error}."
            self._open.fail_unsent(call, RpcError(f"The call of {call.name} on {call.peer.name!r} was not sent{why}"))

    def _send_for_courier(self, call: Call, tickets: Any, head: bytes, parts: Sequence[Part]) -> bool:
        try:
            if call.peer.is_self:
                self._loopback.send(head, parts)
            else:
                self._backend.request(call.peer.uid, head, parts, False)
        except SendError as error:
            self._send_failed(call, tickets, error)
            return False
        return True

    def _send(self, call: Call, body: object) -> tuple[Any, None]:
        """Returns the call's future or reference."""
        future: Future[Any] | None = None
        if call.mode == "remote":
            call.creation = Creation(call)
        else:
            call.future = future = Future()
            future._source = call
        call.strand.errands[call] = call.started
        if (frame := self._frame(call, body)) is None:
            return future, None
        head, parts, tickets, handle = frame
        peer = call.peer
        if not head:
            return handle, None
        self._open.watch_deadline(call)
        peer.burst = burst = peer.burst + 1 if call.started - peer.last_called < BURST_GAP else 0
        try:
            if parts and Load in map(type, parts):
                self._courier.take(peer, head, parts, partial(self._send_for_courier, call, tickets))
            elif peer.is_self:
                self._loopback.send(head, parts)
            else:
                has_left = self._backend.request(peer.uid, head, parts, more := burst >= _BURST_FROM)
                if more and not (has_left or self._executor.flush_due):
                    self._executor.flush_soon()
        except SendError as error:
            self._send_failed(call, tickets, error)
        peer.last_called = monotonic()
        return (future if handle is None else handle), None

    def _send_and_wait(self, call: Call, body: object) -> tuple[Any, BaseException | None]:
        strand, peer = call.strand, call.peer
        if not strand.may_wait():
            raise RpcError(
                f"Cannot wait for {call.name} on {peer.name!r} here: a __del__ method or a signal handler has "
                "interrupted farcall's own work. Use rpc_async there, and do not wait for it."
            )
        if (frame := self._frame(call, body)) is not None:
            outer = strand.waiting_on
            try:
                strand.waiting_on = call  # The backend may wait for the reply itself.
                if type(strand) is Runner:
                    strand.before_waiting()
                if frame[1] and Load in map(type, frame[1]):
                    self._courier.take(peer, frame[0], frame[1], partial(self._send_for_courier, call, frame[2]))
                elif peer.is_self:
                    self._loopback.send(frame[0], frame[1])
                elif reply := self._backend.exchange(peer.uid, frame[0], frame[1], call.deadline):
                    if not (peer.repeats and peer.has_sent_before(reply[0])):
                        self._open.on_reply(peer, reply[0], reply[1])
            except SendError as error:
                self._send_failed(call, frame[2], error)
            finally:
                strand.waiting_on = outer
                if type(strand) is Runner:
                    strand.after_waiting()
            frame = reply = None
        if call.state is REPLIED:
            self._open.complete(call)
        outcome, call.outcome = call.outcome or self._wait_for_outcome(call), None
        return outcome[:2]

    def _wait_for_outcome(self, call: Call) -> Outcome:
        call.signal = signal = Signal("a reply")
        if not signal.wait_until(lambda: call.state is not SENT, call.deadline, on=call):
            self._open.give_up(call, call.timeout_error(_BLOCKED_LOOP if call.strand.runs_event_loop else ""))
        if call.state is REPLIED:
            self._open.complete(call)
        signal.wait_until(lambda: call.outcome is not None, on=call)  # Another thread may be ending the call.
        assert call.outcome is not None
        return call.outcome

    def hurry(self, call: Call, future: Future[Any]) -> None:
        """Read the reply on this thread if it comes soon. That is unlikely while later calls are open."""
        self._backend.flush()
        calls, strand, peer = self._open, local.strand, call.peer
        peer.burst = 0
        if type(strand) is Runner or not ((is_only := len(calls.by_id) == 1) or call.id == calls.last_id):
            return
        replies: list[Frame] = []
        signal, stop, outer = future._signal, bytearray(1), strand.waiting_on
        if strand.pass_on is not None or peer.repeats or not strand.may_wait():
            return
        listener, pass_on = partial(stop.__setitem__, 0, 1), partial(calls.take_over, call, replies)
        try:
            strand.waiting_on, strand.pass_on, signal.listeners[listener] = signal, pass_on, None
            can_look = future.done() or self._backend.expect(peer.uid, REPLY.pack(0, 0, call.id, 0), replies, stop)
            signal.listeners.pop(listener, None)
            if replies:
                calls.read_own_reply(call, replies)
            elif is_only and not can_look:
                peer.spinner.spin(lambda _: future.done())
        except BaseException:
            pass_on()
            signal.listeners.pop(listener, None)
            raise
        finally:
            strand.waiting_on, strand.pass_on = outer, None

    def cancel(self, call: Call) -> bool:
        return self._open.cancel(call)


def program_line(own_frames: int) -> Origin:
    """The nearest line of the program, as opposed to farcall. It is only ever shown to people.

    The first `own_frames` are known to be farcall's, and looking at a frame is slow.
    """
    frame = sys._getframe(own_frames)
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith("farcall."):
        frame = frame.f_back
    if frame.f_code is threading.Thread.run.__code__ and (request := current_request.get()) is not None:
        return f"a call of {request.name} from {request.peer.name}", 0
    return frame.f_code.co_filename, frame.f_lineno


def as_arguments(args: Any) -> tuple[Any, ...]:
    if isinstance(args, str | bytes | dict | torch.Tensor) or not hasattr(args, "__iter__"):
        raise TypeError(f"`args` must be a tuple, not a {type(args).__name__}. For one argument write args=(x,).")
    return tuple(args)
