"""Answers requests. The public methods prepare an answer, whatever user code raises, and `_end` is the one way out."""

from __future__ import annotations

import logging
import pickle
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from farcall.backends import interrupts
from farcall.backends.base import Backend, Frame, Part, SendError
from farcall.backends.datapath.buffers import NoMemoryError
from farcall.backends.interrupts import CriticalSection
from farcall.rpc import streams, timing
from farcall.rpc.codec import encoder, failures, shared_globals
from farcall.rpc.codec.decoder import Undelivered
from farcall.rpc.codec.message import NOTHING, Encoded
from farcall.rpc.core.status import Status
from farcall.rpc.core.values.references import References
from farcall.rpc.errors import ClosedError, RpcCancelledError, RpcError, RpcTimeoutError
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.states import ANSWERED, RUNNING
from farcall.rpc.runtime import modes
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.outcome import NO_RESULT, Outcome
from farcall.rpc.runtime.timer_thread import TimerThread
from farcall.rpc.runtime.waits import state_lock

from . import packer
from .outgoing import Outgoing
from .packer import Packer
from .request import CANCELLED, DISMISSED, Request
from .transports import Transports
from .updates import GuardedRead, UpdateTimeoutError

log = logging.getLogger("farcall")


class _OutgoingReply(Outgoing):
    def __init__(self, replier: Replier, request: Request, head: bytes, parts: Sequence[Part]) -> None:
        super().__init__(request.peer, head, parts)
        self._replier = replier
        self._route: Any = request.route

    def send_through(self, backend: Backend) -> Frame | None:
        backend.reply(self.peer.uid, self._route, self.head, self.parts, self.more)
        return None

    def on_send_error(self, error: SendError) -> None:
        self._replier.on_send_error(self, error)


class Replier:
    def __init__(
        self,
        name: str,
        status: Status,
        packer: Packer,
        references: References,
        transports: Transports,
        executor: Executor,
        timer: TimerThread,
    ) -> None:
        self.name = name
        self.place = f"on worker {name!r}"
        self._status = status
        self._packer = packer
        self._references = references
        self._transports = transports
        self._executor = executor
        self._timer = timer
        self.on_answered: Callable[[Request, BaseException | None], None] | None = None  # For a trace.

    def succeed(self, request: Request, result: object) -> None:
        request.note_time()
        if result is None or request.state == ANSWERED:
            self._end(request, NO_RESULT, NOTHING, None)
        elif request.creates is not None:
            self._end(request, Outcome(result, None, streams.mark()), NOTHING, None)
        elif self._packer.updates.is_guarding():
            # The reading lasts until the backend has taken the parts, so that parameters are copied only once.
            self._packer.updates.read(partial(self._send_result, request, result), request.deadline)
        else:
            self._send_result(request, result, None)

    def _send_result(self, request: Request, result: object, reading: GuardedRead | None) -> None:
        try:
            if request.baggage is None or modes.are_default():
                encoded, baggage = self._encode(request, result, reading)
            else:
                with modes.UsingModes():
                    encoded, baggage = self._encode(request, result, reading)
        except UpdateTimeoutError as timeout:
            text = f"RPC ran for more than set timeout: the result of {request.name} was not sent, as {timeout}."
            self.fail(request, RpcTimeoutError(text))
        except BaseException as cause:
            interrupts.pass_on(cause)
            self._fail_to_encode(request, cause)
        else:
            self._end(request, NO_RESULT, encoded, baggage)

    def _encode(self, request: Request, result: object, reading: GuardedRead | None) -> tuple[Encoded, bytes | None]:
        baggage = request.baggage
        encoded = self._packer.encode_in_place(result, request.peer.reply_terms, baggage is not None, reading)
        return encoded, None if baggage is None else packer.pack_baggage(baggage, request.peer, encoded)

    def _fail_to_encode(self, request: Request, cause: BaseException) -> None:
        error = encoder.encoding_error(cause, f"the result of {request.name} {self.place}", self.name)
        error.__cause__ = cause
        self.raised(request, error)

    def raised(self, request: Request, error: BaseException) -> None:
        """User code has raised this."""
        if not issubclass(type(error), Exception):
            replacement = RpcError(
                f"{request.name} {self.place} ended with {failures.describe(error)}. The worker keeps serving; "
                "return a value or raise an Exception instead."
            )
            replacement.__cause__ = error
            error = replacement
        stored = failures.stored(error, self.place)
        # A call that has only timed out is still logged, since nobody else sees its error.
        is_dropped = request.interest >= CANCELLED or bool(self._status.closed) or request.state == ANSWERED
        is_routine = bool(request.flags & frames.INTERNAL) or type(error) is ClosedError  # That is how loops end.
        if not (is_dropped or is_routine):
            with failures.whatever_it_raises():  # Logging's filters and handlers are user code too.
                log.error("%r, called by %r, failed. %s", request.name, request.peer.name, failures.last_note(stored))
        self.fail(request, stored)

    def fail(self, request: Request, error: BaseException) -> None:
        encoded = self._packer.encode_failure(error, request.peer.reply_terms)
        baggage = request.baggage
        packed_baggage = None
        if baggage is not None:
            with failures.whatever_it_raises():  # The call's own error matters more.
                packed_baggage = packer.pack_baggage(baggage, request.peer, encoded)
        self._end(request, Outcome(None, error), encoded, packed_baggage)

    def dismiss(self, request: Request) -> None:
        """Nobody will read the reply, but it frees the caller's window and connection."""
        request.interest = DISMISSED
        self.fail(request, RpcCancelledError(f"The call of {request.name} was given up."))

    def _end(self, request: Request, outcome: Outcome, encoded: Encoded, baggage: bytes | None) -> None:
        """Of all who try to end a request, the first does. No user code runs here.

        `outcome` is what stays on this worker: the error, or the value that a `remote` call has made.
        """
        has_failed = outcome.error is not None
        with CriticalSection(state_lock):
            if request.state == ANSWERED:
                return
            is_on_its_thread = request.state == RUNNING
            request.state = ANSWERED
            # It is counted before the reply leaves, so that a caller who has the reply finds the call in the stats.
            request.count(encoded.size, has_failed)
        if is_on_its_thread and shared_globals.of_call.get() is not None:
            shared_globals.of_call.set(None)  # Or the caller's next call could overlap with this one's globals.
        reply = self._frame(request, frames.FAILURE if has_failed else frames.RESULT, encoded, baggage)
        if request.creates is not None:
            request.creates.fill(outcome.result, outcome.error, outcome.marks)
        request.peer.serving.pop(request.id, None)
        on_answered = self.on_answered
        if on_answered is not None:
            on_answered(request, outcome.error)

        # The next method of a @serial object may change the parts, so it starts only once they have been taken.
        ticket = request.lock_ticket
        if ticket is not None and not reply.parts:
            ticket.end()
        if request.creates is not None and request.is_small and not has_failed:
            # Programs seldom wait to hear that a value was made, so this goes out with the next tick, which flushes.
            # If that tick comes after the deadline, the call times out on the caller although the value was made.
            reply.more = True
            self._timer.soon(partial(self._transports.send, reply))
        else:
            reply.more = self._executor.has_more()
            self._transports.send(reply)
        if ticket is not None:
            ticket.end()
        request.let_go()

    def _frame(self, request: Request, kind: int, encoded: Encoded, baggage: bytes | None) -> Outgoing:
        tickets = self._references.pin(encoded.handles, request.peer) if encoded.handles else ()
        extras = frames.pack_extras(
            tickets, baggage, None, (), request.class_name() if request.flags & frames.WANTS_CLASS else ""
        )
        data, parts, flags = packer.lay_out(encoded)
        head: bytes = frames.REPLY.pack(kind, flags, request.id, len(extras))
        return _OutgoingReply(self, request, b"".join([head, extras, data]), parts)

    def on_send_error(self, reply: Outgoing, error: SendError) -> None:
        """A reply must arrive. So it is tried again, or without memory for it, one that says so goes in its place."""
        if not isinstance(error, NoMemoryError):
            try:
                reply.detach()
            except NoMemoryError as no_memory:
                error = no_memory
            else:
                self._timer.later(timing.TICK, partial(self._transports.send, reply))
                return
        reply.head = frames.with_pickle(reply.head, pickle.dumps(Undelivered(error.size, self.name)))
        reply.parts = ()
        reply.more = False
        self._transports.send(reply)
