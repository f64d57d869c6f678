"""Takes requests in, and sees each through its queues to a thread. No user code runs before it has one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any

import torch

from farcall.backends.base import Part
from farcall.rpc import streams
from farcall.rpc.codec import cargo, failures
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.frames import INTERNAL, METHOD, PROMPT, SETTING_UP
from farcall.rpc.protocol.notes import Withdraw
from farcall.rpc.protocol.states import NEEDS_TIME, NEEDS_TURN, NEEDS_VALUE, QUEUED, RUNNING
from farcall.rpc.runtime import context, gate
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.runner import Task
from farcall.rpc.runtime.waits import local
from farcall.rpc.timing import BRIEF_FUNCTION, COMPETITION, NEVER, QUICK_FUNCTION

from .extensions import Extensions
from .hold import Hold
from .invoker import Invoker
from .lateness import Lateness
from .peer import Peer, forget_oldest
from .references import References
from .replier import Replier
from .request import CANCELLED, WITHDRAWN, Request, current_request
from .status import Status

_REMEMBERED_WITHDRAWALS = 1 << 16


class Callee:
    def __init__(
        self,
        status: Status,
        peers: Mapping[int, Peer],
        references: References,
        invoker: Invoker,
        replier: Replier,
        lateness: Lateness,
        executor: Executor,
        extensions: Extensions,
        own_streams_on: Sequence[torch.device],
    ) -> None:
        """Each call gets a stream of its own on the GPUs in `own_streams_on`."""
        self._own_streams_on = own_streams_on
        self._status, self._peers, self._references, self._extensions = status, peers, references, extensions
        self._invoker, self._replier, self._lateness, self._executor = invoker, replier, lateness, executor
        self.received = 0
        self.held: Hold | None = None
        self.on_withdrawal: list[Callable[[Peer], None]] = []  # Some of that peer's calls may now never come.
        self._last_caller: Peer | None = None
        self._competing_until = 0.0
        executor.refuse = self._refuse

    def on_request(self, peer: Peer, head: bytes, parts: Sequence[Part], route: Any) -> None:
        """Runs where the frame arrived, so it must not block."""
        request = Request(peer, head, peer.with_landed(head, parts) if peer.landings else parts, route)
        self.received += 1
        if request.extras and not self._take_extras(request):
            self._replier.dismiss(request)
            return
        peer.serving[request.id] = request
        if peer.withdrawn and request.id in peer.withdrawn:
            request.interest = max(request.interest, WITHDRAWN)
        if self._replier.on_answered is not None:
            request.times = []
        if request.kind >= METHOD:
            request.target = slot = self._references.slot_for(request.ref, peer, request.id)
            if slot is None:
                self._replier.dismiss(request)
                return
            if not slot.is_filled or slot.admitter is not None:
                request.state = NEEDS_VALUE
                slot.when_filled(partial(self._admit, request))
                return
        request.state = QUEUED
        self._submit(request)

    def fail_unread(self, peer: Peer, head: bytes, route: Any, error: BaseException) -> None:
        """`on_request` has raised, at any point."""
        call_id = frames.number_of(head)
        if (request := peer.serving.get(call_id)) is None:
            request = Request(peer, head, (), route)
        self.withdraw(peer, Withdraw(call_id, False, request.after))  # So that later calls to its object do not wait.
        self._replier.fail(request, error)

    def _take_extras(self, request: Request) -> bool:
        """Returns False if its sender is lost, or has recalled it."""
        tickets, request.arrival, origin = frames.unpack_extras(request.extras)
        peer = request.peer
        if origin is not None:
            accepted = self._references.accept_creation(origin, tickets, peer, request.id)
            if accepted is None:
                return False
            request.creates, request.handles = accepted
            if not request.creates.is_filled:
                request.creates.causes = (request,)
        elif tickets:
            if (handles := self._references.receive(tickets, peer, request.id)) is None:
                return False
            request.handles = handles
        return True

    def _admit(self, request: Request) -> None:
        """The value that the request is about now exists, or never will."""
        if (slot := request.target) is None or request.state is not NEEDS_VALUE:
            return
        if slot.admitter is None or self._status.closed:
            self.enqueue(request)
        elif request.move(NEEDS_TURN):
            self._extensions.get(slot.admitter).admit(request, slot)

    def enqueue(self, request: Request) -> None:
        """Twice does no harm, since only one task can move it to RUNNING."""
        request.move(QUEUED)
        self._submit(request)

    def _submit(self, request: Request) -> None:
        pool = self._executor
        if self._status.closed:
            if (turn := request.turn) is not None:
                turn.end()
        elif request.flags & PROMPT:
            pool.submit(pool.urgent, self._run, request)
        elif self.held is None or request.depth == SETTING_UP or not self.held.keep(partial(self._submit, request)):
            pool.submit(pool.nested if request.depth else pool.plain, self._run, request)

    def _run(self, request: Request) -> None:
        if not request.move(RUNNING):
            return
        request.began = began = monotonic()
        request.strand = local.strand
        if began > request.due or request.interest or request.peer.lost:
            if request.interest or began > request.deadline or (request.peer.lost and request.creates is None):
                self._invoker.turn_down(request)
                return
            if began > request.due:
                self._lateness.check(request, self.enqueue)
                return
        tally, pool = request.tally, self._executor
        if tally.usual_run > QUICK_FUNCTION:
            if request.peer is not self._last_caller or pool.plain or pool.nested:
                self._last_caller, self._competing_until = request.peer, began + COMPETITION
            if tally.usual_run > BRIEF_FUNCTION or began < self._competing_until:
                pool.step_aside()
        if request.times is not None:
            request.times.append(began)
        token = current_request.set(request)
        try:
            if self._own_streams_on and not request.flags & INTERNAL:
                self._invoke_on_own_streams(request)
            elif request.turn is None and request.arrival is None:
                self._invoker.invoke(request)
            else:
                self._invoke_in_own_context(request)
        finally:
            current_request.reset(token)
        ran = monotonic() - began
        tally.usual_run = ran if tally.usual_run == NEVER else (3 * tally.usual_run + ran) / 4
        pool.has_served = True

    def _invoke_on_own_streams(self, request: Request) -> None:
        try:
            own = [streams.for_call(gpu) for gpu in self._own_streams_on]
        except RuntimeError as error:
            kind, text = cargo.trouble(error, self._replier.name) or (RpcError, failures.describe(error))
            self._replier.raised(request, kind(f"{request.name} got no CUDA stream {self._replier.place}: {text}"))
        else:
            with streams.Using(own):
                self._invoke_in_own_context(request)

    def _invoke_in_own_context(self, request: Request) -> None:
        baggage, turns = context.baggage.set(None), gate.held.set(() if request.turn is None else (request.turn,))
        try:
            self._invoker.invoke(request)
        finally:
            context.baggage.reset(baggage)
            gate.held.reset(turns)

    def _refuse(self, task: Task) -> bool:
        if not isinstance(request := task[1], Request):
            return False
        if request.move(RUNNING):
            limit = self._executor.hard_limit
            cause = (
                "max_threads allows are blocked. Raise that option"
                if limit == self._executor.max_threads
                else "the system allows are blocked. Free memory, raise `ulimit -v`, `ulimit -d` or `ulimit -u`"
            )
            error = RpcError(
                f"{request.name} was refused {self._replier.place}: all {limit} threads that {cause}, "
                "or wait without a thread through `async def` or async_execution."
            )
            self._replier.fail(request, error)
        return True

    def withdraw(self, peer: Peer, note: Withdraw) -> None:
        """The caller has stopped waiting."""
        peer.withdrawn[note.call_id] = note.after  # First, in case the request is arriving on another thread.
        forget_oldest(peer.withdrawn, _REMEMBERED_WITHDRAWALS)
        if (request := peer.serving.get(note.call_id)) is not None:
            self._lose_interest(request, CANCELLED if note.cancel else WITHDRAWN)
        for listener in self.on_withdrawal:
            listener(peer)

    def abandon(self, peer: Peer) -> None:
        """The caller is lost."""
        for request in list(peer.serving.values()):
            if request.creates is None:  # Else it may have passed the reference on.
                self._lose_interest(request, CANCELLED)
        for listener in self.on_withdrawal:
            listener(peer)

    def _lose_interest(self, request: Request, interest: int) -> None:
        request.interest = max(request.interest, interest)
        self._invoker.stop_if_unwanted(request)
        if (on_unwanted := request.on_unwanted) is not None:
            on_unwanted()

    def unanswered(self) -> list[Request]:
        return [each for peer in list(self._peers.values()) for each in list(peer.serving.values())]

    def close(self) -> None:
        """Calls that will never start must not keep their turns. A holder goes last, or it would begin the next."""
        unstarted = [each for each in self.unanswered() if each.state in (NEEDS_TURN, NEEDS_TIME, QUEUED)]
        turns = [turn for each in unstarted if (turn := each.turn) is not None]
        for turn in sorted(turns, key=lambda each: each.gate.holder is each):
            turn.end()
