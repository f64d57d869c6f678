"""Runs the rendezvous against a real store, with a time limit, progress in the log, and Ctrl-C."""

from __future__ import annotations

import dataclasses
import logging
import threading
import time
import traceback
from collections.abc import Callable
from queue import SimpleQueue

import torch.distributed as dist

from farcall.backends import forks
from farcall.backends.interrupts import Allowed
from farcall.backends.net import network
from farcall.rpc import timing
from farcall.rpc.errors import RpcError
from farcall.rpc.keys import Key
from farcall.rpc.protocol import notices, strangers
from farcall.rpc.protocol.records import Death, Departure, Record
from farcall.rpc.protocol.rendezvous import Admission, Rendezvous
from farcall.rpc.runtime.waits import Notifier

from . import mixed_jobs, store
from .progress import StartProgress
from .store import Location, OpenStore

log = logging.getLogger("farcall")

_MOST_QUESTIONS = 1024  # So that they do not pile up while the store is silent.
_past_jobs: set[str] = set()
forks.in_child.append(_past_jobs.clear)

StoreRequest = Callable[[Rendezvous], object]


class _AbandonedError(Exception):
    """Ends the rendezvous once the registry has been closed."""


def _clear_frames(error: BaseException | None) -> None:
    """Their variables would keep the store, and so its port, open until some later garbage collection."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _ranks_text(ranks: list[int]) -> str:
    noun = "ranks" if len(ranks) > 1 else "rank"
    more = f" and {len(ranks) - 32} more" if len(ranks) > 32 else ""
    return f"{noun} {', '.join(map(str, ranks[:32]))}{more}"


class Registry:
    """Store calls block in C++, where neither Ctrl-C nor a deadline reaches, so a thread of its own makes them all."""

    def __init__(self, location: Location, record: Record, key: Key, progress: StartProgress) -> None:
        self.location = location
        self._record = record
        self.key = key
        self._progress = progress
        self._hosts_store = False
        self._goes_with_rank_0 = False  # Whether the store ends when rank 0 does.
        self._is_standalone = False  # Whether it is a `StandaloneStore`.
        self._is_store_gone = False
        self._rendezvous: Rendezvous | None = None
        self._closed = threading.Event()
        self._outcome: Admission | BaseException | None = None
        self._changed = Notifier("the other workers to join")
        self._requests: SimpleQueue[StoreRequest | None] = SimpleQueue()  # None ends the thread.
        self._thread = threading.Thread(target=self._run, name="farcall-registry", daemon=True)

    def join(self) -> Admission:
        self._thread.start()
        # The thread keeps the deadline itself, and can say more about the cause, unless the store has blocked it.
        self._changed.wait_until(lambda: self._outcome, self._progress.deadline + timing.STORE_ANSWER)
        if self._outcome is None:
            raise self._progress.timeout_error(self._absent_store())
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def _absent_store(self) -> str:
        return (
            f"the store at {self.location}, which does not answer. Its host, rank 0, has not started or is gone, and "
            "no `farcall store` is there. No worker can join without it. Check rank 0's output, the "
            "address and the firewall"
        )

    def _run(self) -> None:
        try:
            self._outcome = self._enter()
        except BaseException as error:
            _clear_frames(error)
            self._outcome = error
        self._changed.notify()
        for request in iter(self._requests.get, None):
            if self._rendezvous is not None:
                self._carry_out(request, self._rendezvous)
        self._rendezvous = None  # It has the only reference to the store.

    def _carry_out(self, request: StoreRequest, rendezvous: Rendezvous) -> None:
        """Without a store nobody can join, so a failure does no harm. A standalone store may have been restarted."""
        for _attempt in range(2):
            try:
                if self._is_store_gone and self._is_standalone and store.is_standalone(self.location):
                    rendezvous.store = OpenStore(self.location, host=False).store
                    self._is_store_gone = False
                if not self._is_store_gone:
                    request(rendezvous)
                return
            except dist.DistError:
                self._is_store_gone = True
                if self._closed.is_set():
                    return

    def _enter(self) -> Admission:
        record = self._record
        is_launched = record.launcher or record.is_launcher
        if record.rank == 0 and not (record.takes_any_rank or is_launched or store.outlives_rank_0(self.location)):
            self._hosts_store = not store.is_standalone(self.location)
        while True:
            try:
                return self._enter_once()
            except strangers.KeyMismatchError as error:
                mend = "delete its rendezvous file" if self.location.path else "restart the store"
                stale = "" if self._goes_with_rank_0 else f" If those workers are from an earlier run, {mend}."
                raise RpcError(f"{error} {self.key.origin}{stale}") from None
            except dist.DistError as error:
                self._rendezvous = None
                # After an earlier job, this may have been its store, which rank 0 is about to replace.
                if self.location.path or not _past_jobs:
                    cause = str(error).splitlines()[0]
                    gone = "cannot be used" if self.location.path else "went away during start-up: its host is gone"
                    raise RpcError(f"The store at {self.location} {gone} ({cause}). Start the job again.") from None
            self._pause(timing.LONGEST_POLL_PAUSE)

    def _enter_once(self) -> Admission:
        pauses = timing.poll_pauses()
        while not self._hosts_store and not self.location.is_up():
            self._pause(next(pauses))
        opened = OpenStore(self.location, self._hosts_store)
        self._is_standalone = opened.is_standalone()
        # Whoever comes first begins an elastic job, so one host with the wrong key could lock all others out.
        owner = None if self._record.world_size else opened.owner_with_other_key(self.key.secret)
        if owner is not None:
            error = strangers.mismatch(self._record.title, self._record.trusts_network, [owner])
            raise RpcError(f"{error} {self.key.origin}")
        self._goes_with_rank_0 = not (store.outlives_rank_0(self.location) or self._is_standalone)
        # Rank 0 may have yet to register: it serves the store, or is the program that launched workers are there for.
        if self._record.takes_any_rank and (self._goes_with_rank_0 or self._record.launcher):
            self._record = dataclasses.replace(self._record, rank=1)
        self._rendezvous = Rendezvous(
            opened.store,
            self._record,
            self.key.secret,
            lambda record: network.is_alive(record.contact, self._record.host, timing.MEMBER_PROBE),
            _past_jobs,
            hosts_store=self._hosts_store,
            in_file=bool(self.location.path),
            never_rejoins=store.starts_with_all_others(self.location),
            goes_with_rank_0=self._goes_with_rank_0,
        )
        pauses = timing.poll_pauses()
        detector = mixed_jobs.MixedJobDetector(opened, self._record.rank, self._rendezvous.missing_ranks)
        for _ in self._rendezvous.steps():
            on_torch = detector.poll()
            if on_torch:
                if self._hosts_store:  # The others should see it too, before the store goes.
                    self._closed.wait(2 * timing.LOOK_FOR_TORCH)
                raise RpcError(self._mixed_job_text(on_torch))
            self._pause(next(pauses))
        admission = self._rendezvous.admission
        assert admission is not None
        if not self._record.world_size and admission.uid == 1:
            self._warn_if_job_was_missed(opened)
        return admission

    def _warn_if_job_was_missed(self, opened: OpenStore) -> None:
        """The first worker of an elastic job waits for nobody, so it may have been meant for another job."""
        if self._record.restarts:
            log.warning(
                "The store at %s knew nothing of %r, which has begun a new job.", self.location, self._record.name
            )
        on_torch = mixed_jobs.ranks_on_torch(opened.store.list_keys(), self._record.rank)
        if on_torch:
            log.warning("%s", self._mixed_job_text(sorted(on_torch)))

    def _mixed_job_text(self, on_torch: list[int]) -> str:
        verb = "runs" if len(on_torch) == 1 else "run"
        stale = " If they do now, the file is from an earlier run; delete it." if self.location.path else ""
        return (
            f"In the job at {self.location}, {self._record.name!r} runs farcall, but {_ranks_text(on_torch)} "
            f"{verb} torch.distributed.rpc. {mixed_jobs.ADVICE}{stale}"
        )

    def _pause(self, seconds: float) -> None:
        self._progress.check(self._describe_awaited)
        if self._closed.wait(seconds):
            raise _AbandonedError

    def _describe_awaited(self) -> str:
        if self._rendezvous is None:
            return self._absent_store()
        missing = _ranks_text(self._rendezvous.missing_ranks())
        text = f"{missing} to join at {self.location}. Check their address and their key"
        if self._rendezvous.has_seen_strangers:
            text += ". The last workers there had another key, and may have given up because of that"
        if self._hosts_store:
            text += ". If they are in a job whose rank 0 died, its store is gone, and it cannot be rejoined"
        elif _past_jobs:
            text += ". This process was in an earlier job; only a new process can rejoin that one"
        return text

    def write(self, entry: Departure | Death) -> None:
        self._requests.put(lambda rendezvous: rendezvous.write(entry))

    def tell_launcher(self, lost: Record, reason: str, is_eviction: bool) -> None:
        expiry = time.monotonic() + timing.CUT_OFF

        def post(rendezvous: Rendezvous) -> None:
            rendezvous.store.num_keys()  # It takes long if this host is the one that is cut off.
            if time.monotonic() < expiry or not rendezvous.is_doubted():
                notices.post_loss(rendezvous.store, self.key.secret, lost, reason, is_eviction)

        self._requests.put(post)

    def ask_if_ended(self, lost: Record, if_so: Callable[[], None]) -> None:
        """Call `if_so`, on any thread, if the lost worker is not going to be restarted."""

        def ask(rendezvous: Rendezvous) -> None:
            if notices.has_ended(rendezvous.store, self.key.secret, lost):
                if_so()

        if self._is_store_gone and not self._is_standalone:  # Without a store no worker can return.
            if_so()
        elif self._requests.qsize() < _MOST_QUESTIONS:
            self._requests.put(ask)

    def rank_0_is_gone(self) -> None:
        """Stop writing if the store went with it, since torch would log the failure."""
        if self._goes_with_rank_0 and not self._hosts_store:
            self._is_store_gone = True

    def close(self) -> None:
        """Write this worker's departure and let go of the store, unless that is stuck."""
        if self._closed.is_set():
            return
        self._closed.set()
        self.write(Departure(self._record.incarnation))
        self._requests.put(None)
        if self._thread.is_alive():
            with Allowed():
                self._thread.join(timing.STORE_ANSWER)
