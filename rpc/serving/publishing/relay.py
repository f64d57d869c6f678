"""The reader that fetches a `Latest` for its host, and passes the pieces on to other hosts."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from functools import partial

from farcall.rpc import hooks, timing
from farcall.rpc.codec import failures
from farcall.rpc.errors import WorkerLostError
from farcall.rpc.protocol.tracker import RelayOrder, RelayProgress
from farcall.rpc.runtime.futures import Future
from farcall.rpc.runtime.timer_thread import Scheduled
from farcall.rpc.serving.held_calls import HeldCalls
from farcall.rpc.serving.steps import Backlog, done_future

from .fetcher import FetchPlan, PieceFetcher, RelayedCopy
from .pieces import PackedPiece
from .roles import OWNER, LatestId, Roles, call_role
from .versions import StoredVersion, VersionMemory


class Relay:
    """Its own work runs in its backlog, one action at a time. Only `_copies` is read by the threads that serve."""

    def __init__(self, latest: LatestId, number: int) -> None:
        self.lock = threading.RLock()
        self._roles = hooks.state(Roles)
        self._latest = latest
        self._number = number
        self._backlog = Backlog()
        self._questions = HeldCalls(self.lock)
        self._copies: dict[int, RelayedCopy] = {}  # By version. The table is replaced, and never changed.
        self._fetcher: PieceFetcher | None = None
        self._reporting: Future[tuple[RelayOrder, FetchPlan | None] | None] | None = None
        self._has_news = False  # Whether the report that is on its way is out of date.
        self._next_report: Scheduled | None = None
        self._is_closed = False

    @hooks.locked
    def offer(self, version: int, wanted: int) -> Future[int | None]:
        """The pieces that it has, as soon as a wanted one is among them."""
        have = self._pieces_of(version)
        return done_future(have) if have & wanted else self._questions.hold(version, timing.RELAY / 2, wanted)

    def _pieces_of(self, version: int) -> int:
        copy = self._copies.get(version)
        return 0 if copy is None else copy.have

    @hooks.locked
    def _answer_questions(self, version: int) -> None:
        have = self._pieces_of(version)
        for question in self._questions.under(version):
            if have & question.value:
                self._questions.end(question, have)

    def piece(self, version: int, base: int, piece: int) -> PackedPiece | None:
        copies = self._copies
        if version not in copies or not copies[version].have >> piece & 1:
            return None
        former = copies.get(base)
        return copies[version].pack(piece, former if former is not None and former.is_complete() else None)

    def stored(self, version: int) -> StoredVersion | None:
        copy = self._copies.get(version)
        return None if copy is None else copy.stored

    def wake(self) -> None:
        self._run(self._report)

    def close(self) -> None:
        self._is_closed = True
        self._copies = {}
        self._backlog.add(self._stop)

    def _run(self, action: Callable[[], None]) -> None:
        self._backlog.add(partial(self._run_now, action))

    def _run_now(self, action: Callable[[], None]) -> None:
        if self._is_closed:
            return
        try:
            action()
            if self._fetcher is not None:
                self._answer_questions(self._fetcher.copy.plan.version)
                if self._fetcher.is_complete():
                    self._end_fetcher()
                    self._report()
        except Exception as error:
            with contextlib.suppress(RuntimeError):  # This worker may be shutting down.
                self._call_owner("give_up", failures.describe(error))
            self._roles.end(self._latest, self._number)

    def _call_owner(self, method: str, *args: object) -> Future[tuple[RelayOrder, FetchPlan | None] | None]:
        return call_role(self._latest[0], self._latest, OWNER, method, self._number, *args)

    def _report(self) -> None:
        self._has_news = self._reporting is not None
        if self._has_news:
            return
        if self._next_report is not None:
            self._next_report.cancel()
        progress = RelayProgress() if self._fetcher is None else self._fetcher.progress()
        held = sorted(version for version, copy in self._copies.items() if copy.is_complete())
        location = self._copies[held[-1]].stored.location if held else None
        self._reporting = self._call_owner("report", progress._replace(held=held, location=location))
        self._reporting._listen(partial(self._run, self._on_answer))

    def _on_answer(self) -> None:
        assert self._reporting is not None
        reporting = self._reporting
        self._reporting = None
        try:
            answer = reporting.value()
        except WorkerLostError:
            answer = None
        if answer is None:  # The owner is gone, or has no more use for this relay.
            self._roles.end(self._latest, self._number)
        elif self._has_news:
            self._report()
        else:
            self._obey(*answer)

    def _obey(self, order: RelayOrder, plan: FetchPlan | None) -> None:
        if plan is not None or not order.fetch:
            self._end_fetcher()
            for version in self._copies.keys() - order.keep:
                hooks.state(VersionMemory).note_dropped(self._copies[version].stored)
            self._copies = {version: copy for version, copy in self._copies.items() if version in order.keep}
        if plan is not None:
            # The calls that were just cancelled are ahead in the backlog, and keep the dropped versions until then.
            self._run(partial(self._begin, order, plan))
        elif self._fetcher is not None:
            self._go_on(self._fetcher, order)

    def _begin(self, order: RelayOrder, plan: FetchPlan) -> None:
        base = self._copies.get(max(order.keep, default=0))
        self._fetcher = PieceFetcher(self._latest, RelayedCopy(plan), base, self._run)
        self._copies = {**self._copies, plan.version: self._fetcher.copy}
        self._go_on(self._fetcher, order)

    def _go_on(self, fetcher: PieceFetcher, order: RelayOrder) -> None:
        fetcher.obey(order)
        self._next_report = self._backlog.later(order.pause, self._run_now, self._report)

    def _end_fetcher(self) -> None:
        if self._fetcher is not None:
            self._fetcher.stop()
            self._fetcher = None

    @hooks.locked
    def _stop(self) -> None:
        self._end_fetcher()
        self._copies = {}
        self._questions.end_all()
        for pending in (self._reporting, self._next_report):
            if pending is not None:
                pending.cancel()


@hooks.bookkeeping
def wake_relay(latest: LatestId, number: int) -> None:
    """Have it report to the owner. This is also how a reader becomes a relay."""
    roles = hooks.state(Roles)
    if roles.may_relay():
        roles.holder(latest, number, partial(Relay, latest, number)).wake()
