"""Answers requests. The public methods prepare an answer, whatever user code raises, and `_end` gives it."""

from __future__ import annotations

import logging
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from farcall.backends.base import Backend, Part, SendError
from farcall.backends.datapath.buffers import NoMemoryError, private_copies
from farcall.rpc import streams, timing
from farcall.rpc.codec import encoder, failures
from farcall.rpc.codec.cargo import Load
from farcall.rpc.codec.decoder import Undelivered
from farcall.rpc.codec.encoder import NOTHING, PICKLE_APART_FROM, Encoded
from farcall.rpc.errors import ClosedError, RpcCancelledError, RpcError, RpcTimeoutError
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.frames import FAILURE, REPLY, RESULT
from farcall.rpc.protocol.states import ANSWERED, DEFERRED
from farcall.rpc.runtime import modes
from farcall.rpc.runtime.clock import Clock
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.waits import local

from .call import Outcome
from .courier import Courier
from .loopback import Loopback
from .packer import Packer, pack_baggage
from .peer import Peer
from .references import References
from .request import CANCELLED, DISMISSED, Request
from .status import Status
from .updates import Reading, UpdateTimeoutError

log = logging.getLogger("farcall")

# The kind of frame, its body, its baggage, and what goes into the slot if the request makes a value.
Answer = tuple[int, Encoded, bytes | None, Outcome]
_NO_RESULT: Answer = (RESULT, NOTHING, None, (None, None, None))


class Replier:
    def __init__(
        self,
        name: str,
        status: Status,
        packer: Packer,
        references: References,
        backend: Backend,
        loopback: Loopback,
        courier: Courier,
        executor: Executor,
        clock: Clock,
    ) -> None:
        self.name, self.place = name, f"on worker {name!r}"
        self._status, self._packer, self._references = status, packer, references
        self._backend, self._loopback, self._executor, self._clock = backend, loopback, executor, clock
        self._courier = courier
        self._updates = packer.updates
        self.on_answered: Callable[[Request, BaseException | None], None] | None = None
        # Replies that only say that a value was made. Programs seldom wait for one, so they go out on the next tick.
        self._receipts: deque[tuple[Peer, Any, bytes]] = deque()
        clock.tickers.append(self._tick)

    def succeed(self, request: Request, result: object, reading: Reading | None = None) -> None:
        if self._updates.sources and reading is None and result is not None:
            # The reading lasts until the backend has taken the parts, so that parameters are copied only once.
            self._updates.read(partial(self.succeed, request, result), request.deadline)
            return
        if request.times is not None:
            request.times.append(monotonic())
        try:
            if result is None or request.state is ANSWERED:
                answer = _NO_RESULT
            elif request.creates is not None:
                answer = (RESULT, NOTHING, None, (result, None, streams.mark()))
            elif request.baggage is None or modes.are_default():
                answer = self._encode(request, result, reading)
            else:
                with modes.Using():
                    answer = self._encode(request, result, reading)
        except UpdateTimeoutError as cause:
            text = f"RPC ran for more than set timeout: the result of {request.name} was not sent, as {cause}."
            self.fail(request, RpcTimeoutError(text))
        except BaseException as cause:
            what = f"the result of {request.name} {self.place}"
            self.raised(request, failures.caused(encoder.encoding_error(cause, what, self.name), cause))
            if type(cause) is KeyboardInterrupt and local.strand.is_interruptible:
                raise
        else:
            self._end(request, answer)

    def _encode(self, request: Request, result: object, reading: Reading | None) -> Answer:
        peer, baggage = request.peer, request.baggage
        if reading is None:
            encoded = self._packer.encode(result, peer.reply_terms, baggage is not None)
        else:
            encoded = self._packer.encode_guarded(result, peer.reply_terms, baggage is not None, reading)
        return RESULT, encoded, None if baggage is None else pack_baggage(baggage, peer, encoded), _NO_RESULT[3]

    def raised(self, request: Request, error: BaseException) -> None:
        """User code has raised this."""
        if not issubclass(type(error), Exception):
            replacement = RpcError(
                f"{request.name} {self.place} ended with {failures.describe(error)}. The worker keeps serving; "
                "return a value or raise an Exception instead."
            )
            error = failures.caused(replacement, error)
        stored = failures.stored(error, self.place)
        unwanted = request.interest >= CANCELLED or self._status.closed or request.state is ANSWERED
        if not (request.flags & frames.INTERNAL or unwanted or type(error) is ClosedError):  # That is how loops end.
            with failures.whatever_it_raises():  # Logging's filters and handlers are user code too.
                log.error("%r, called by %r, failed. %s", request.name, request.peer.name, failures.last_note(stored))
        self.fail(request, stored)

    def fail(self, request: Request, error: BaseException) -> None:
        encoded = self._packer.encode_failure(error, request.peer.reply_terms)
        arrival = None
        if (baggage := request.baggage) is not None:
            with failures.whatever_it_raises():  # The call's own error matters more.
                arrival = pack_baggage(baggage, request.peer, encoded)
        self._end(request, (FAILURE, encoded, arrival, (None, error, None)))

    def dismiss(self, request: Request) -> None:
        """Nobody will read the reply, but it frees the caller's window and connection."""
        request.interest = DISMISSED
        self.fail(request, RpcCancelledError(f"The call of {request.name} was given up."))

    def _end(self, request: Request, answer: Answer) -> None:
        """Of all who try to end a request, the first does. No user code runs here."""
        kind, encoded, baggage, made = answer
        if request.state is DEFERRED and local.strand.is_interruptible and not self._status.closed:
            # The program has finished the future, and Ctrl-C must not strike between here and the sending.
            try:
                answer = (kind, encoder.copied(encoded), baggage, made)
            except NoMemoryError as error:
                answer = (RESULT, (self._undelivered(error), *NOTHING[1:]), None, made)
            self._executor.submit(self._executor.urgent, partial(self._end, request), answer)
            return
        if not request.move(ANSWERED):
            return
        peer, tally, creates, turn = request.peer, request.tally, request.creates, request.turn
        data, parts, size, handles, _ = encoded
        extras, flags = b"", 0
        if handles or baggage:
            tickets = self._references.pin(handles, peer, -request.id) if handles else ()
            extras = frames.pack_extras(tickets, baggage, None)
        if creates is not None:
            creates.fill(*made)
        if turn is not None and not parts:
            turn.end()
            turn = None
        peer.serving.pop(request.id, None)
        # Counted before the reply leaves, so that a caller who has it finds the call in the stats and the trace.
        if size:
            tally.bytes_out += size
            if kind == FAILURE:
                tally.errors += 1
            if len(data) >= PICKLE_APART_FROM:
                data, parts, flags = b"", [*parts, encoder.apart(data)], frames.PICKLE_APART
        head = REPLY.pack(kind, flags, request.id, len(extras)) + extras + data
        tally.count(monotonic() - request.arrived)
        if (on_answered := self.on_answered) is not None:
            on_answered(request, made[1])
        if creates is not None and request.is_small and kind == RESULT:
            self._receipts.append((peer, request.route, head))
            if self._clock.asleep:
                self._clock.ring()
        else:
            self._send(peer, request.route, head, parts, self._executor.has_more())
        if turn is not None:  # The next method may change the parts, which the backend has only now taken.
            turn.end()
        request.route = request.target = request.creates = request.baggage = None
        request.turn = request.running = request.future = None

    def _send(self, peer: Peer, route: Any, head: bytes, parts: Sequence[Part], more: bool) -> None:
        try:
            try:
                if parts and Load in map(type, parts):
                    self._courier.take(peer, head, parts, partial(self._send_for_courier, peer, route))
                elif peer.is_self:
                    self._loopback.send(head, parts)
                else:
                    self._backend.reply(peer.uid, route, head, parts, more)
            except SendError as error:
                if type(error) is NoMemoryError:
                    raise
                again = partial(self._send, peer, route, head, private_copies(parts), False)
                self._clock.later(timing.RESEND_REPLY, again)
        except NoMemoryError as error:
            self._send(peer, route, frames.with_pickle(head, self._undelivered(error)), (), False)

    def _send_for_courier(self, peer: Peer, route: Any, head: bytes, parts: Sequence[Part]) -> bool:
        self._send(peer, route, head, parts, False)
        return True

    def _undelivered(self, error: NoMemoryError) -> bytes:
        return pickle.dumps(Undelivered(error.size, self.name))

    def _tick(self, now: float) -> float:
        if not self._receipts:
            return timing.NEVER
        self.send_receipts()
        return now

    def send_receipts(self) -> None:
        for _ in range(len(self._receipts)):
            self._send(*self._receipts.popleft(), (), True)
        self._backend.flush()
