"""Runs the rendezvous against a real store, with a time limit, progress in the log, and Ctrl-C."""

from __future__ import annotations

import dataclasses
import logging
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterable
from queue import Empty, Queue, SimpleQueue

import torch.distributed as dist

from farcall.backends.net import network
from farcall.rpc import timing
from farcall.rpc.errors import RpcError, RpcTimeoutError
from farcall.rpc.keys import Key
from farcall.rpc.protocol import notices, strangers
from farcall.rpc.protocol.records import Death, Departure, Record
from farcall.rpc.protocol.rendezvous import Admission, Rendezvous

from . import mixed_jobs, store
from .store import Location, OpenStore

log = logging.getLogger("farcall")

_MOST_QUESTIONS = 1024  # That wait for a silent store.
_past_jobs: set[str] = set()
os.register_at_fork(after_in_child=_past_jobs.clear)


Chore = Callable[[Rendezvous], object]


class _AbandonedError(Exception):
    pass


def ranks_text(ranks: Iterable[int]) -> str:
    listed = list(map(str, ranks))
    more = f" and {len(listed) - 32} more" if len(listed) > 32 else ""
    return f"rank{'s' * (len(listed) > 1)} {', '.join(listed[:32])}{more}"


class Registry:
    """Store calls block in C++, where neither Ctrl-C nor a deadline reaches, so a thread of its own makes them all."""

    def __init__(
        self, location: Location, record: Record, key: Key, deadline: float, check: Callable[[], None]
    ) -> None:
        """`check` is called between looks at the store, and raises if waiting has become useless."""
        self._check = check
        self._location, self._record, self._key, self._deadline = location, record, key, deadline
        self._hosts = self._goes_with_rank_0 = self._is_standalone = False
        self._opened: OpenStore | None = None
        self._rendezvous: Rendezvous | None = None
        self._abandoned = threading.Event()
        self._next_report = time.monotonic() + timing.PROGRESS_REPORT
        self._outcome: Queue[Admission | Exception] = Queue()
        self._chores: SimpleQueue[Chore | None] = SimpleQueue()  # None closes.
        self._is_store_gone = False
        self._thread = threading.Thread(target=self._run, name="farcall-registry", daemon=True)

    def join(self) -> Admission:
        self._thread.start()
        patience = self._deadline - time.monotonic() + timing.STORE_THREAD_OVERRUN
        try:
            outcome = self._outcome.get(timeout=None if patience > threading.TIMEOUT_MAX else max(patience, 0))
        except Empty:
            raise self._timed_out(self._absent_store()) from None
        if isinstance(outcome, Admission):
            return outcome
        raise outcome

    def _absent_store(self) -> str:
        return (
            f"the store at {self._location}, which does not answer. Its host, rank 0, has not started or is gone, and "
            "no `farcall store` is there. No worker can join without it. Check rank 0's output, the "
            "address and the firewall"
        )

    def _timed_out(self, waiting_for: str) -> RpcTimeoutError:
        return RpcTimeoutError(f"init_rpc on {self._record.name!r} ran past init_timeout, waiting for {waiting_for}.")

    def _run(self) -> None:
        try:
            self._outcome.put(self._enter())
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # They would keep the store, and so its port, open.
            self._outcome.put(error)
        for chore in iter(self._chores.get, None):
            if self._rendezvous is not None:
                self._do(chore, self._rendezvous)
        self._opened = self._rendezvous = None

    def _do(self, chore: Chore, rendezvous: Rendezvous) -> None:
        """Without a store nobody can join, so a chore that fails does no harm. One that is no worker's may return."""
        for is_retry in (False, True):
            try:
                if self._is_store_gone and self._is_standalone and store.is_standalone(self._location):
                    self._opened = OpenStore(self._location, host=False)
                    rendezvous.store, self._is_store_gone = self._opened.store, False
                if not self._is_store_gone:
                    chore(rendezvous)
                return
            except dist.DistError:
                self._is_store_gone = True
                if is_retry or self._abandoned.is_set():
                    return

    def _enter(self) -> Admission:
        record = self._record
        is_launched = record.launcher or record.is_launcher
        if record.rank == 0 and not (record.takes_any_rank or is_launched or store.outlives_rank_0(self._location)):
            self._hosts = not store.is_standalone(self._location)
        while True:
            try:
                return self._enter_once()
            except strangers.KeyMismatchError as error:
                mend = "delete its rendezvous file" if self._location.path else "restart the store"
                stale = "" if self._goes_with_rank_0 else f" If those workers are from an earlier run, {mend}."
                raise RpcError(f"{error} {self._key.origin}{stale}") from None
            except dist.DistError as error:
                self._opened = self._rendezvous = None
                # After an earlier job, this may have been its store, which rank 0 is about to replace.
                if self._location.path or not _past_jobs:
                    cause = str(error).splitlines()[0]
                    gone = "cannot be used" if self._location.path else "went away during start-up: its host is gone"
                    raise RpcError(f"The store at {self._location} {gone} ({cause}). Start the job again.") from None
            self._pause(timing.LONGEST_STORE_PAUSE)

    def _enter_once(self) -> Admission:
        pause = timing.FIRST_STORE_PAUSE
        while not self._hosts and not self._location.is_up():
            self._pause(pause := min(pause * 1.5, timing.LONGEST_STORE_PAUSE))
        self._opened = OpenStore(self._location, self._hosts)
        self._is_standalone = self._opened.is_standalone()
        # Whoever comes first begins an elastic job, so one host with the wrong key could lock all others out.
        if not self._record.world_size and (owner := self._opened.owner_with_other_key(self._key.secret)):
            error = strangers.mismatch(self._record.title, self._record.trusts_network, [owner])
            raise RpcError(f"{error} {self._key.origin}")
        self._goes_with_rank_0 = not (store.outlives_rank_0(self._location) or self._is_standalone)
        if self._goes_with_rank_0 and self._record.takes_any_rank:  # Rank 0 may have yet to register.
            self._record = dataclasses.replace(self._record, rank=1)
        self._rendezvous = Rendezvous(
            self._opened.store,
            self._record,
            self._key.secret,
            lambda record: network.is_alive(record.contact, self._record.host, timing.MEMBER_PROBE),
            _past_jobs,
            hosts_store=self._hosts,
            in_file=bool(self._location.path),
            never_rejoins=store.starts_with_all_others(self._location),
            goes_with_rank_0=self._goes_with_rank_0,
        )
        pause = timing.FIRST_STORE_PAUSE
        lookout = mixed_jobs.Lookout(self._opened, self._record.rank, self._rendezvous.missing_ranks)
        for _ in self._rendezvous.steps():
            if on_torch := lookout.look():
                if self._hosts:  # The others should see it too, before the store goes.
                    self._abandoned.wait(2 * timing.LOOK_FOR_TORCH)
                raise RpcError(self._mixed_job_text(on_torch))
            self._pause(pause := min(pause * 1.25, timing.LONGEST_STORE_PAUSE))
        admission = self._rendezvous.admission
        assert admission is not None
        if self._record.life and not self._record.world_size and admission.uid == 1:
            log.warning(
                "The store at %s knew nothing of %r, which has begun a new job.", self._location, self._record.name
            )
        if not self._record.world_size and admission.uid == 1:  # It waits for nobody, and so may have missed its job.
            if others := mixed_jobs.ranks_on_torch(self._opened.store.list_keys(), self._record.rank):
                log.warning("%s", self._mixed_job_text(sorted(others)))
        return admission

    def _mixed_job_text(self, on_torch: list[int]) -> str:
        stale = " If they do now, the file is from an earlier run; delete it." if self._location.path else ""
        return (
            f"In the job at {self._location}, {self._record.name!r} runs farcall, but {ranks_text(on_torch)} "
            f"run{'s' * (len(on_torch) == 1)} torch.distributed.rpc. {mixed_jobs.ADVICE}{stale}"
        )

    def _pause(self, seconds: float) -> None:
        self._check()
        now = time.monotonic()
        if now >= min(self._next_report, self._deadline):
            if self._rendezvous is None:
                waiting_for = self._absent_store()
            else:
                missing = ranks_text(self._rendezvous.missing_ranks())
                waiting_for = f"{missing} to join at {self._location}. Check their address and their key"
                if self._rendezvous.has_seen_strangers:
                    waiting_for += ". The last workers there had another key, and may have given up because of that"
                if self._hosts:
                    waiting_for += (
                        ". If they are in a job whose rank 0 died, its store is gone, and it cannot be rejoined"
                    )
                elif _past_jobs:
                    waiting_for += ". This process was in an earlier job; only a new process can rejoin that one"
            if now >= self._deadline:
                raise self._timed_out(waiting_for)
            log.warning("%r is waiting for %s.", self._record.name, waiting_for)
            self._next_report = now + timing.PROGRESS_REPORT
        if self._abandoned.wait(seconds):
            raise _AbandonedError

    def write(self, entry: Departure | Death) -> None:
        self._chores.put(lambda rendezvous: rendezvous.write(entry))

    def tell_launcher(self, lost: Record, reason: str, is_eviction: bool) -> None:
        expiry = time.monotonic() + timing.CUT_OFF

        def post(rendezvous: Rendezvous) -> None:
            rendezvous.store.num_keys()  # It takes long if this host is the one that is cut off.
            if time.monotonic() < expiry or not rendezvous.is_doubted():
                notices.post_loss(rendezvous.store, self._key.secret, lost, reason, is_eviction)

        self._chores.put(post)

    def ask_if_ended(self, lost: Record, if_so: Callable[[], None]) -> None:
        """Without a store no worker can return."""
        if self._is_store_gone and not self._is_standalone:
            if_so()
        elif self._chores.qsize() < _MOST_QUESTIONS:
            self._chores.put(lambda each: if_so() if notices.has_ended(each.store, self._key.secret, lost) else None)

    def rank_0_is_gone(self) -> None:
        """Stop writing if the store went with it, since torch would log the failure."""
        self._is_store_gone = self._is_store_gone or (self._goes_with_rank_0 and not self._hosts)

    def close(self) -> None:
        """Write this worker's departure and let go of the store, unless that is stuck."""
        if not self._abandoned.is_set():
            self._abandoned.set()
            self.write(Departure(self._record.incarnation))
            self._chores.put(None)
            if self._thread.is_alive():
                self._thread.join(timing.STORE_LAST_WRITE)

    def disown(self) -> None:
        if self._opened is not None:
            self._opened.disown()
