"""Takes requests in, and sees each through its queues to a thread. No user code runs before it has one."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any, Final

import torch

from farcall.backends.base import Part
from farcall.rpc import streams, timing
from farcall.rpc.codec import device_buffers, failures
from farcall.rpc.core.cluster.peer import Peer, forget_oldest
from farcall.rpc.core.extensions import Extensions
from farcall.rpc.core.status import Status
from farcall.rpc.core.values.references import References
from farcall.rpc.errors import RpcError
from farcall.rpc.protocol import frames
from farcall.rpc.protocol.messages import Withdraw
from farcall.rpc.protocol.states import NEEDS_TICKET, NEEDS_TIME, NEEDS_VALUE, QUEUED, RUNNING
from farcall.rpc.runtime import context, fifo_lock
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.pool_thread import Task
from farcall.rpc.runtime.waits import this_thread

from .deadline_check import DeadlineCheck
from .invoker import Invoker
from .replier import Replier
from .request import CANCELLED, WANTED, WITHDRAWN, Request, current_request
from .startup_queue import StartupQueue

_REMEMBERED_WITHDRAWALS: Final = 1 << 16


class Callee:
    def __init__(
        self,
        status: Status,
        peers: Mapping[int, Peer],
        references: References,
        invoker: Invoker,
        replier: Replier,
        start_call: Callable[..., Any],
        executor: Executor,
        extensions: Extensions,
        own_streams_on: Sequence[torch.device],
        startup_queue: StartupQueue | None,
    ) -> None:
        """Each call gets a stream of its own on the GPUs in `own_streams_on`."""
        self._status = status
        self._peers = peers
        self._references = references
        self._invoker = invoker
        self._replier = replier
        self._executor = executor
        self._extensions = extensions
        self._own_streams_on = own_streams_on
        self._startup_queue = startup_queue
        self.received = 0  # Shutdown only asks whether this has changed, so a lost update does no harm.
        self.on_withdrawal: list[Callable[[Peer], None]] = []  # Some of that peer's calls may now never come.
        self._last_caller: Peer | None = None
        self._deadline_check = DeadlineCheck(start_call, self.enqueue)

    def on_request(self, peer: Peer, head: bytes, parts: Sequence[Part], route: Any) -> None:
        """Runs where the frame arrived, so it must not block."""
        request = Request(peer, head, parts, route)
        self.received += 1
        if request.extras and not self._take_extras(request):
            self._replier.dismiss(request)
            return
        peer.serving[request.id] = request
        if request.id in peer.withdrawn:  # The news may overtake the request.
            request.interest = max(request.interest, WITHDRAWN)
        if self._replier.on_answered is not None:
            request.times = []
        if request.kind >= frames.METHOD:
            slot = self._references.slot_for(request.ref)
            request.target = slot
            if not slot.is_filled or slot.admitter is not None:
                request.move(NEEDS_VALUE)
                slot.when_filled(partial(self._admit, request))
                return
        self.enqueue(request)

    def fail_unread(self, peer: Peer, head: bytes, route: Any, error: BaseException) -> None:
        """`on_request` has raised."""
        call_id = frames.number_of(head)
        request: Request = peer.serving.get(call_id) or Request(peer, head, (), route)
        # Later calls to its object must not wait for it.
        self.withdraw(peer, Withdraw(call_id, False, request.previous_id))
        self._replier.fail(request, error)

    def _take_extras(self, request: Request) -> bool:
        """Returns False if its sender is lost."""
        extras = frames.unpack_extras(request.extras)
        request.packed_baggage = extras.baggage
        request.methods = extras.methods
        if extras.tickets:
            handles = self._references.receive(extras.tickets, request.peer)
            if handles is None:
                return False
            request.handles = handles
        if extras.origin is not None:
            slot = self._references.accept_creation(extras.origin, request.peer, request.id)
            if slot is None:
                return False
            request.creates = slot
            if not slot.is_filled:
                slot.causes = (request,)
        return True

    def _admit(self, request: Request) -> None:
        """The value that the request is about now exists, or never will."""
        slot = request.target
        if slot is None:  # It has been answered meanwhile.
            return
        if slot.admitter is None or self._status.closed:
            self.enqueue(request)
        elif request.move(NEEDS_TICKET):
            self._extensions.get(slot.admitter).admit(request, slot)

    def enqueue(self, request: Request) -> None:
        """The request now needs only a thread."""
        request.move(QUEUED)
        self._submit(request)

    def _submit(self, request: Request) -> None:
        pool = self._executor
        if self._status.closed:
            ticket = request.lock_ticket
            if ticket is not None:
                ticket.end()
        elif request.flags & frames.PROMPT:
            pool.submit(pool.urgent, self._run, request)
        elif not self._is_held_for_startup(request):
            pool.submit(pool.nested if request.depth else pool.plain, self._run, request)

    def _is_held_for_startup(self, request: Request) -> bool:
        queue = self._startup_queue
        if queue is None or queue.is_over or request.depth == frames.SETTING_UP:
            return False
        return queue.keep(partial(self._submit, request))

    def _run(self, request: Request) -> None:
        if not request.move(RUNNING):
            return
        request.began = monotonic()
        request.thread = this_thread()
        if request.kind == frames.METHOD:
            request.stats = request.peer.served.of_method(request.class_name(), request.label)
        is_orphaned = request.peer.lost and request.creates is None
        if request.interest != WANTED or request.began > request.deadline or is_orphaned:
            self._invoker.turn_down(request)
            return
        if request.began > request.likely_deadline:
            self._deadline_check.check(request)
            return
        if self._may_hold_others_up(request):
            self._executor.hand_off_polling()
        request.note_time()
        token = current_request.set(request)
        try:
            if self._own_streams_on and not request.flags & frames.INTERNAL:
                self._invoke_on_own_streams(request)
            else:
                self._invoke(request)
        finally:
            current_request.reset(token)
        request.stats.note_run(monotonic() - request.began)
        self._executor.has_served = True

    def _may_hold_others_up(self, request: Request) -> bool:
        """Whether another thread should poll while this one runs the function. `rpc/timing.py` explains the limits.

        If the last call came from another worker, that one's next may be waiting unread.
        """
        is_other_caller = request.peer is not self._last_caller
        self._last_caller = request.peer
        usual_run = request.stats.usual_run
        if usual_run <= timing.QUICK_FUNCTION:
            return False
        return usual_run > timing.TICK or is_other_caller or self._executor.has_other_work()

    def _invoke_on_own_streams(self, request: Request) -> None:
        try:
            own = [streams.for_call(gpu) for gpu in self._own_streams_on]
        except RuntimeError as error:
            kind, text = device_buffers.gpu_failure(error, self._replier.name) or (RpcError, failures.describe(error))
            self._replier.raised(request, kind(f"{request.name} got no CUDA stream {self._replier.place}: {text}"))
            return
        with streams.UsingStreams(own):
            self._invoke(request)

    def _invoke(self, request: Request) -> None:
        """What the request puts in the thread's context must not reach the thread's next task."""
        ticket = request.lock_ticket
        if ticket is None and request.packed_baggage is None:
            self._invoker.invoke(request)
            return
        outer_baggage = context.baggage.set(None)
        outer_tickets = fifo_lock.held.set(() if ticket is None else (ticket,))
        try:
            self._invoker.invoke(request)
        finally:
            context.baggage.reset(outer_baggage)
            fifo_lock.held.reset(outer_tickets)

    def refuse(self, task: Task) -> bool:
        """No thread will come free for the task. Returns False if it is no request, and has to stay."""
        request = task.argument
        if not isinstance(request, Request):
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

    def withdraw(self, peer: Peer, message: Withdraw) -> None:
        """The caller has stopped waiting."""
        peer.withdrawn[message.call_id] = message.previous_id  # First, in case the request is arriving just now.
        forget_oldest(peer.withdrawn, _REMEMBERED_WITHDRAWALS)
        request = peer.serving.get(message.call_id)
        if request is not None:
            self._lose_interest(request, CANCELLED if message.cancel else WITHDRAWN)
        for listener in self.on_withdrawal:
            listener(peer)

    def on_caller_lost(self, peer: Peer) -> None:
        for request in peer.serving.copy().values():
            if request.creates is None:  # Otherwise the caller may have passed the reference on.
                self._lose_interest(request, CANCELLED)
        for listener in self.on_withdrawal:
            listener(peer)

    def _lose_interest(self, request: Request, interest: int) -> None:
        request.interest = max(request.interest, interest)
        self._invoker.stop_if_unwanted(request)
        on_unwanted = request.on_unwanted
        if on_unwanted is not None:
            on_unwanted()

    def unanswered(self) -> list[Request]:
        return [each for peer in list(self._peers.values()) for each in peer.serving.copy().values()]

    def close(self) -> None:
        """Calls that will never start must give up their tickets. A holder goes last, or it would begin the next."""
        unstarted = [each.lock_ticket for each in self.unanswered() if each.state in (NEEDS_TICKET, NEEDS_TIME, QUEUED)]
        tickets = [ticket for ticket in unstarted if ticket is not None]
        for ticket in sorted(tickets, key=lambda each: each.lock.holder is each):
            ticket.end()
