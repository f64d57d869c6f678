"""How a worker enters the registry, given a store. It never sleeps itself, so a simulation can run a thousand."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass
from typing import Any

from farcall.rpc import devices
from farcall.rpc.errors import RpcError

from . import records, strangers
from .records import Record, Roster

CURRENT_LOG_KEY = "farcall/current"
_POLLS_BETWEEN_READS = 20
_BYTES_A_POLL = 2000  # A long log is read less often, so that waiting for a late worker costs no more than this.
_POLLS_TO_LINGER = 60


@dataclass
class Admission:
    """The job as a worker finds it. `members` and `former` are by uid, and `members` includes the worker."""

    job: str
    uid: int
    members: dict[int, Record]
    former: dict[int, Record]
    presumed_dead: Set[int] = frozenset()  # Among the members.

    @property
    def record(self) -> Record:
        return self.members[self.uid]

    @property
    def is_founder(self) -> bool:
        return self.uid <= self.record.world_size


def read_log(store: Any, key: str) -> bytes:
    return bytes(store.get(key)) if store.check([key]) else b""


@dataclass(eq=False, repr=False)  # A repr would show the secret.
class Rendezvous:
    """Iterate over `steps`, pausing after each, and then take `admission`.

    A store can outlive a job, so each job has a generation of its own in it, which begins when the last one's workers
    are all gone. torchrun's count of restarts cannot name it, since each node counts for itself.
    """

    store: Any
    record: Record
    secret: bytes
    is_alive: Callable[[Record], bool]  # Probes a worker's port.
    past_jobs: set[str]  # This process has been in these jobs, and never returns to one that has a fixed size.
    hosts_store: bool
    in_file: bool
    never_rejoins: bool = False  # The same holds for any job that is there already, so no port need be probed.
    goes_with_rank_0: bool = False  # The store ends when the process of rank 0 does.

    def __post_init__(self) -> None:
        self._key = ""  # The store's key for the log of the generation that this worker is trying.
        self._next_key = ""
        self._published_at = ""  # The key of the log that has this worker's record.
        self._job = ""
        self._parse = records.parser(self.secret)
        self._log = b""
        self.admission: Admission | None = None
        self.has_seen_strangers = False  # In the generation before this one.

    def _read(self) -> Roster:
        self._log = read_log(self.store, self._key)
        return Roster.replay(self._log, self._parse, self.record.incarnation)

    def missing_ranks(self) -> list[int]:
        present = self._read().members
        return [rank for rank in range(self.record.world_size) if rank not in present]

    def steps(self) -> Iterator[None]:
        latest_started = read_log(self.store, CURRENT_LOG_KEY).rpartition(b"/")[2]
        for generation in itertools.count(int(latest_started) if latest_started.isdigit() else 0):
            self._key = f"farcall/job/{generation}"
            self._next_key = f"farcall/job/{generation + 1}"
            if self.hosts_store:
                self.store.set(f"{self._key}/hosted", "")
            while True:
                roster = self._read()
                if self._is_over(roster):
                    break
                if not self._publish(roster):
                    yield
                    continue
                yield from self._wait()
                if self.admission is not None:
                    self.store.set(CURRENT_LOG_KEY, self._key)
                    return
                if self.store.check([self._next_key]):
                    break
            self.has_seen_strangers = bool(roster.strangers)

    def _is_over(self, roster: Roster) -> bool:
        """Whether this worker should pass on to the next generation."""
        if roster.first is not None and roster.first.world_size and roster.job in self.past_jobs:
            return True
        if not roster.have_strangers_left:  # They are not probed, since anyone may have written their addresses.
            return self._may_skip_failed_start()
        if roster.strangers and (roster.first is None or roster.started):
            return True
        if roster.first is None:
            return False
        if self.record.restarts:  # Its launcher knows that the job goes on, even if no worker is alive just now.
            return False
        if self.never_rejoins and roster.first.world_size and (roster.started or self.record.rank in roster.members):
            return self.record.incarnation not in roster.seen
        if roster.has_failed and not roster.started and self.goes_with_rank_0:
            return self._may_skip_failed_start()
        candidates = roster.possibly_alive()
        if any(map(self.is_alive, candidates)):
            return False
        # A file outlasts a killed job. A worker that left in order wrote its departure before it stopped listening, so
        # one that is still in the log on a second reading was killed.
        if self.in_file and any(each in candidates for each in self._read().possibly_alive()):
            return True
        return bool(roster.first.world_size or self.record.world_size)

    def _may_skip_failed_start(self) -> bool:
        """Until rank 0 begins again, a latecomer to its store should get the error that the others left with."""
        had_the_error = any(job.encode() in self._log for job in self.past_jobs)  # Perhaps under another key.
        # An elastic worker that moved on by itself would begin a new job, and so hide the one that runs.
        return (had_the_error and self.record.world_size > 0) or bool(self.store.check([f"{self._next_key}/hosted"]))

    def _publish(self, roster: Roster) -> bool:
        """Returns False if this worker meant to begin the job, and another has written to the log first."""
        rivals = roster.rivals(self.record)
        presumed_dead = roster.presumed_dead()
        dead = [each.incarnation for each in rivals if each.incarnation in presumed_dead or not self.is_alive(each)]
        self.record = dataclasses.replace(self.record, replaces=dead, job=roster.job)
        if roster.started and not roster.has_failed:
            objection = roster.objection(self.record)
            if objection:
                raise RpcError(objection)
            may_carry = self.record.backend == "TENSORPIPE" and (self.record.carrier or self.record.trusts_network)
            if may_carry and self.record.device_maps:
                known = {each.name: each.declared() for each in (*roster.former.values(), *roster.members.values())}
                devices.check_ready_for(self.record.name, self.record.declared(), known)
            self._check_devices([each for each in roster.members.values() if each.incarnation not in dead])
        line = records.to_line(self.record, self.secret)
        if roster.first is not None:
            self.store.append(self._key, line)
        elif line not in self.store.compare_set(self._key, self._log, self._log + line):
            return False
        self._published_at = self._key
        self._job = roster.job or self.record.incarnation
        if not self.store.check([CURRENT_LOG_KEY]):
            self.store.set(CURRENT_LOG_KEY, self._key)
        self.store.add(f"{self._key}/arrived", 1)
        return True

    def _check_devices(self, others: list[Record]) -> None:
        workers = {record.name: record.declared() for record in (*others, self.record)}
        devices.check(workers, complete=len(workers) == self.record.world_size)

    def _wait(self) -> Iterator[None]:
        """The log grows with the job, so it is read only when a counter says that something has happened."""
        polls_to_go = 0
        known = -1  # The counter at the last reading.
        while True:
            arrived = self.store.add(f"{self._key}/arrived", 0)
            due = polls_to_go <= 0
            if not (due or polls_to_go % _POLLS_BETWEEN_READS):  # Whoever has found a conflict says so here.
                due = self.store.add(f"{self._key}/told", 0) > 0
            if due or (arrived != known and arrived >= self.record.world_size):
                known = arrived
                roster = self._read()
                polls_to_go = max(_POLLS_BETWEEN_READS, len(self._log) // _BYTES_A_POLL)
                if self.record.incarnation not in roster.seen:  # The last job's file was deleted under this one.
                    return
                if roster.started or roster.has_failed:
                    yield from self._conclude(roster)
                    return
                if due and self.store.check([self._next_key]):  # Others found this generation dead and moved on.
                    return
            polls_to_go -= 1
            yield

    def _conclude(self, roster: Roster) -> Iterator[None]:
        me = self.record.incarnation
        try:
            if roster.strangers:
                raise strangers.mismatch(self.record.title, self.record.trusts_network, [*roster.strangers.values()])
            problem = roster.failure or roster.refused.get(me)
            if problem:
                raise RpcError(problem)
            if me not in roster.uids:
                raise RpcError(f"Another process took the place of {self.record}, which it could not reach.")
            self._check_devices(list(roster.members.values()))
        except (RpcError, ValueError):
            is_founder = me in roster.uids and roster.uids[me] <= self.record.world_size
            if roster.has_failed or is_founder:
                self.past_jobs.add(roster.job)
                with contextlib.suppress(RuntimeError):  # The store may go meanwhile.
                    yield from self._linger(roster)
            raise
        self.past_jobs.add(roster.job)
        members = {roster.uids[record.incarnation]: record for record in roster.members.values()}
        former = {roster.uids[each]: record for each, record in roster.former.items() if each in roster.uids}
        presumed_dead = {roster.uids[each] for each in roster.presumed_dead()}
        self.admission = Admission(roster.job, roster.uids[me], members, former, presumed_dead)

    def _linger(self, roster: Roster) -> Iterator[None]:
        """Keep the store up and the start open for a moment, so that the other workers get the same error."""
        told = self.store.add(f"{self._key}/told", 1)
        is_needed = self.hosts_store or self.in_file or (roster.strangers and not self.goes_with_rank_0)
        if not is_needed:
            return
        for _ in range(_POLLS_TO_LINGER):
            if told >= max(self.store.add(f"{self._key}/arrived", 0), self.record.world_size):
                return
            yield
            told = self.store.add(f"{self._key}/told", 0)

    def is_doubted(self) -> bool:
        return Roster.replay(read_log(self.store, self._key), self._parse).is_doubted(self.record.incarnation)

    def write(self, entry: records.Departure | records.Death) -> None:
        if self._published_at:
            line = records.to_line(dataclasses.replace(entry, job=self._job), self.secret)
            self.store.append(self._published_at, line)
