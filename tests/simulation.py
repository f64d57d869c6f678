"""A seeded simulation of references, membership, service names and shutdown, with crashes and evictions.

    python tests/simulation.py --seeds 100000
    python tests/simulation.py --count-messages 1000

The network delivers in any order, repeats batches and fails to send them. The promises are checked after every step.
"""

import argparse
import itertools
import random
from collections import Counter, deque

import torch.distributed as dist

from farcall.rpc.protocol.control import Control, PeerLost, WatchPeer
from farcall.rpc.protocol.directory import CLAIM, RELEASE, UPDATE
from farcall.rpc.protocol.messages import ServiceEntry
from farcall.rpc.protocol.records import Record
from farcall.rpc.protocol.rendezvous import Rendezvous
from farcall.rpc.protocol.termination import CLOSING, FINISHED, GATHERING, RELEASING, SERVING
from farcall.rref.ledger import RefTicket, make_id


class BrokenPromiseError(AssertionError):
    pass


def promise(kept, text):
    if not kept:
        raise BrokenPromiseError(text)


def record_of(uid, size):
    return Record(f"worker{uid}", 0, f"inc{uid}", size, "DIRECT", "127.0.0.1", 1)


class Worker:
    """A model of an agent around the real control machine."""

    def __init__(self, world, uid, others, lost):
        self.world = world
        self.uid = uid
        self.control = Control(uid, others, lost, {each: f"inc{each}" for each in (*others, *lost)})
        self.ledger = self.control.ledger
        self.serving = False
        self.shutting_down = False
        self.released = False
        self.handles = []  # (ref, owner)
        self.calls = {}  # number: (callee, the reference that it creates, the handles that it keeps)
        self.early = []
        self.handlers = []
        self.fetches = []
        self.values = {}  # ref: "made" or "failed"
        self.served = set()  # The fetches that have their slot filled, and keep it even if the ledger lets it go.
        self.count = 0
        self.pins = itertools.count(1)
        self.name_requests = {}  # number: (kind, entry, who was serving then)

    def send(self, to, kind, *payload):
        self.world.send(self.uid, to, kind, payload)

    def follow(self):
        instructions = self.control.instructions
        self.control.instructions = []
        for each in instructions:
            if isinstance(each, WatchPeer):
                self.world.link(self.uid, each.peer)
            elif isinstance(each, PeerLost):
                self.calls = {number: call for number, call in self.calls.items() if call[0] != each.peer}
                if each.evicted_by == self.uid:
                    self.send(each.peer, "dismissal")
        self.follow_name_requests()
        for ref, _ in self.ledger.failed:
            self.values.setdefault(ref, "failed")
        self.ledger.failed.clear()
        self.ledger.freed.clear()
        self.served |= {each for each in self.fetches if each[2] in self.values}
        held_here = {ref for ref, owner in self.handles if owner == self.uid}
        for ref in [ref for ref in self.values if ref not in self.ledger.owned and ref not in held_here]:
            if self.values.pop(ref) == "made":
                self.world.destroyed.add(ref)
        if not self.serving and (self.control.rejection or not self.control.awaited):
            if self.control.rejection:
                self.world.end(self.uid)
                return
            self.serving = True
            for frame in self.early:
                self.receive(*frame)
        if self.control.termination.stage == FINISHED:
            self.world.finished.add(self.uid)
            self.world.end(self.uid)

    def follow_name_requests(self):
        directory = self.control.directory
        world = self.world
        while number := next((each for each in self.name_requests if each not in directory.requests), 0):
            kind, entry, witnesses = self.name_requests.pop(number)
            found = directory.entries.get(entry.name)
            if kind == CLAIM and found == entry:
                self.request_name_change(UPDATE, entry._replace(ref=1))
            elif kind == UPDATE and entry.id not in world.closing:
                promise(found == entry, "a name was taken from a service that was being built")
                world.events["service"] += 1
                world.services[entry] = witnesses | world.serving()
            elif kind == RELEASE:
                promise(found is None or found.id != entry.id, "a closed service kept its name")

    def request_name_change(self, kind, entry):
        self.name_requests[self.control.request_name_change(kind, entry)] = kind, entry, self.world.serving()

    def change_names(self):
        name = self.world.rng.choice("ab")
        entry = self.control.directory.entries.get(name)
        if entry is not None and not entry.is_new:
            self.world.closing.add(entry.id)
            self.request_name_change(RELEASE, entry)
        else:
            self.count += 1
            self.request_name_change(
                CLAIM, ServiceEntry(name, make_id(self.uid, self.count), f"worker{self.uid}", self.uid)
            )

    def tickets(self, to):
        rng = self.world.rng
        chosen = rng.sample(self.handles, min(len(self.handles), rng.choice((0, 1, 1, 2))))
        tickets = [RefTicket(ref, owner, next(self.pins)) for ref, owner in chosen]
        for ticket in tickets:
            self.ledger.send(ticket, to)
        return tickets

    def call(self, kind):
        world = self.world
        self.count += 1
        number = self.count
        to = world.rng.choice([*sorted(self.control.live), None])
        ref = None
        kept = []
        if kind == "fetch":
            kept = [handle for handle in self.handles if handle[1] in self.control.live][-1:]
            ref, to = kept[0] if kept else (None, None)
        if to is None:
            return
        tickets = [] if kind == "fetch" else self.tickets(to)
        if kind == "create":
            ref = make_id(self.uid, number)
            self.ledger.begin_creation(ref, to)
            self.handles.append((ref, to))
        if world.rng.random() < 0.05:  # It could not be sent.
            for ticket in tickets:
                self.ledger.unpin(ticket.pin)
            if kind == "create":
                self.ledger.abort_creation(ref, "not sent")
                self.ledger.end_creation(ref)
            return
        self.calls[number] = (to, ref if kind == "create" else None, kept)
        self.send(to, kind, number, ref, tickets)

    def make_own(self):
        self.count += 1
        ref = make_id(self.uid, self.count)
        self.handles.append((ref, self.uid))
        self.values[ref] = "made"

    def drop(self):
        kept = [handle for call in self.calls.values() for handle in call[2]]
        droppable = [index for index, handle in enumerate(self.handles) if handle not in kept]
        if droppable:
            ref, owner = self.handles.pop(self.world.rng.choice(droppable))
            if owner != self.uid:
                self.ledger.drop_handle(ref)

    def time_out_a_creation(self):
        for _, ref, _ in list(self.calls.values())[:1]:
            self.ledger.abort_creation(ref, "timed out")

    def receive(self, sender, kind, payload):
        if kind == "batch":
            self.control.receive(sender, payload[0])
        elif kind == "dismissal":
            self.world.end(self.uid, is_silent=True)
        elif not self.serving:
            self.early.append((sender, kind, payload))
        elif sender in self.control.live:
            number, ref, tickets = payload
            for ticket in tickets:
                self.ledger.receive(ticket, sender)
                self.handles.append(ticket[:2])
            self.count += 1
            if kind == "reply":
                self.ledger.end_creation(self.calls.pop(number, (None, None))[1])
            elif kind == "fetch":
                if ref not in self.values:
                    self.ledger.expect_briefly(ref)
                self.fetches.append((sender, number, ref))
            else:
                if kind == "create":
                    self.ledger.created(ref)
                    self.values.setdefault(ref, "made")
                self.handlers.append((sender, number))

    def work(self):
        if self.handlers:
            if self.world.rng.random() < 0.3:
                self.call("call")  # Nested work that nobody waits for.
            sender, number = self.handlers.pop()
            if sender in self.control.live:
                self.send(sender, "reply", number, None, self.tickets(sender))
        for fetch in self.ready_fetches():
            self.fetches.remove(fetch)
            self.send(fetch[0], "reply", fetch[1], None, [])

    def ready_fetches(self):
        return [each for each in self.fetches if each in self.served or each[0] not in self.control.live]

    def flush(self):
        for peer, batch in self.control.mailbox.take():
            if self.world.rng.random() < self.world.fault_rate:
                self.control.mailbox.retry(peer, batch)
            else:
                self.send(peer, "batch", batch)

    def shut_down(self):
        self.shutting_down = True
        self.control.termination.begin(False, self.control.coordinator)

    def can_report(self):
        idle = not (self.calls or self.handlers or self.name_requests) or self.control.termination.stage in (
            GATHERING,
            CLOSING,
        )
        return self.shutting_down and self.control.termination.polls and idle and self.control.settled()

    def report(self):
        if self.control.termination.stage >= RELEASING and not self.released:
            self.released = True
            handles = self.handles
            self.handles = []
            for ref, _ in handles:
                self.ledger.drop_handle(ref)
        if self.can_report():
            self.control.termination.report(self.count + self.control.activity)

    def due_steps(self):
        """What the worker would do by itself."""
        due = [self.flush] if self.control.mailbox.due else []
        due += [self.work] if self.handlers or self.ready_fetches() else []
        return due + ([self.report] if self.can_report() else [])


class World:
    def __init__(self, seed, size=None, fault_rate=0.1):
        self.rng = random.Random(seed)
        self.size = size or self.rng.randint(2, 5)
        self.fault_rate = fault_rate
        self.slowness = self.rng.choice((0, 0, 0.9))  # Functions may take far longer than messages.
        founders = set(range(1, self.size + 1))
        self.workers = {uid: Worker(self, uid, founders - {uid}, ()) for uid in sorted(founders)}
        self.registered = set(founders)
        self.replaced = set()
        self.network = []
        self.links = set()
        self.destroyed = set()
        self.finished = set()
        self.events = Counter()
        self.services = {}  # Each entry that was granted, with the workers that were alive while it was asked for.
        self.closing = set()  # The ids that some worker has asked to release.
        self.stuck = {}
        self.evicted = set()
        for worker in list(self.workers.values()):
            worker.control.found()
            worker.follow()

    def serving(self):
        return {uid for uid, worker in self.workers.items() if worker.serving}

    def link(self, one, other):
        if (one, other) not in self.links:
            self.links |= {(one, other), (other, one)}
            if other not in self.workers and other not in self.stuck:
                self.network.append((other, one, "closed", ()))

    def send(self, sender, to, kind, payload):
        self.link(sender, to)
        self.events[kind] += 1
        self.network += [(sender, to, kind, payload)] * (1 + (kind == "batch" and self.rng.random() < self.fault_rate))

    def end(self, uid, is_silent=False):
        """Its process is gone, or stuck. What it sent may or may not arrive, before or after word of that."""
        worker = self.workers.pop(uid)
        if is_silent:
            self.stuck[uid] = worker
            return
        if uid in self.finished:
            worker.flush()
        elif self.fault_rate:
            self.network = [message for message in self.network if message[0] != uid or self.rng.random() < 0.7]
        self.network += [(uid, other, "closed", ()) for other in self.workers if (uid, other) in self.links]

    def crash(self):
        if len(self.workers) > 1:
            self.events["crash"] += 1
            self.end(self.rng.choice(list(self.workers)))

    def evict(self):
        """The victim is stuck, or else goes on until it hears."""
        serving = [worker for worker in self.workers.values() if worker.serving]
        if len(serving) > 1:
            evictor, victim = self.rng.sample(serving, 2)
            if victim.uid in evictor.control.live and evictor.control.termination.stage < RELEASING:
                self.events["eviction"] += 1
                self.evicted.add(victim.uid)
                if self.rng.random() < 0.7:
                    self.end(victim.uid, is_silent=True)
                evictor.control.evict(victim.uid, "it is stuck")
                evictor.follow()

    def notice_the_stuck(self):
        """What timers do: a joiner goes on without them, and a watcher evicts one whose evictor died unheard."""
        for worker in self.workers.values():
            control = worker.control
            watched = control.live if control.coordinator == worker.uid else {control.coordinator}
            if not worker.serving and (silent := control.awaited & self.stuck.keys()) and worker.uid > self.size:
                control.excuse(silent)
                worker.follow()
                return True
            for uid in sorted(watched & self.stuck.keys())[:1]:
                control.evict(uid, "it does not answer")
                worker.follow()
                return True
        for uid in sorted(self.evicted & self.workers.keys()):  # Its dismissal may have died with its evictor.
            if all(uid in each.control.lost for each in self.workers.values() if each.uid not in self.evicted):
                self.end(uid)  # The others drop their connections to it.
                return True
        return False

    def rejoin(self):
        dead = sorted(self.registered - set(self.workers) - set(self.stuck))
        if dead:
            self.events["rejoin"] += 1
            former = self.rng.choice(dead)
            self.replaced.add(former)
            self.registered.remove(former)
            uid = len(self.registered) + len(self.replaced) + 1
            worker = Worker(self, uid, self.registered, self.replaced)
            self.workers[uid] = worker
            self.registered.add(uid)
            worker.control.join(record_of(uid, self.size))
            worker.follow()

    def deliver(self, message):
        sender, to, kind, payload = message
        worker = self.workers.get(to)
        if worker:
            if kind == "closed":
                worker.control.lose(sender, "its connection closed")
            else:
                worker.receive(sender, kind, payload)
            worker.follow()

    def advance(self):
        """One step that needs no program. Returns False if there is none."""
        due_steps = [(worker, step) for worker in self.workers.values() for step in worker.due_steps()]
        choices = len(due_steps) + len(self.network)
        if not choices:
            return self.notice_the_stuck()
        choice = self.rng.randrange(choices)
        if choice < len(due_steps):
            if due_steps[choice][1].__name__ == "work" and self.rng.random() < self.slowness:
                return True
            due_steps[choice][1]()
            due_steps[choice][0].follow()
        else:
            self.deliver(self.network.pop(choice - len(due_steps)))
        self.check()
        return True

    def act(self, crash_rate):
        """One step of some worker's program, or of fate."""
        roll = self.rng.random()
        active = [worker for worker in self.workers.values() if worker.serving and not worker.shutting_down]
        if roll < crash_rate:
            self.crash()
        elif roll < 2 * crash_rate:
            self.rejoin()
        elif roll < 2.4 * crash_rate:
            self.evict()
        elif active:
            worker = self.rng.choice(active)
            action = self.rng.choice(("create", "call", "call", "call", "fetch", "own", "drop", "drop", "drop", "late"))
            others = {"own": worker.make_own, "drop": worker.drop, "late": worker.time_out_a_creation}
            if self.rng.random() < 0.15:
                worker.change_names()
            others.get(action, lambda: worker.call(action))()
            worker.follow()
        self.check()

    def check(self):
        members = self.workers.keys() - self.evicted
        serving = [worker for uid, worker in self.workers.items() if worker.serving and uid in members]
        stages = [worker.control.termination.stage for worker in serving]
        if max(stages, default=SERVING) > SERVING:
            promise(all(worker.shutting_down for worker in serving), "shutdown went on without a live worker")
            for worker in serving:
                awaited = [call for call in worker.calls.values() if call[0] in members]
                promise(not awaited, "shutdown went on while a call was unfinished")
            return
        held = {ref for worker in serving for ref, owner in worker.handles if owner in members}
        for sender, to, kind, payload in self.network:
            if kind not in ("batch", "closed", "dismissal") and sender in members and to in members:
                held |= {ticket.ref for ticket in payload[2] if ticket.owner in members}
        promise(held.isdisjoint(self.destroyed), "a value was freed while held or on its way")

    def settle(self):
        for _ in range(100_000):
            if not self.advance():
                return
        promise(False, "the protocols never came to rest")

    def check_names(self, directory):
        """At rest. A name is promised to outlive any one of the workers that were there while it was asked for."""
        first = next(iter(self.workers.values())).control.directory
        promise(directory.entries == first.entries, "workers disagree on the names")
        promise(not directory.requests, "a request for a name was never granted")
        promise(not any(each.is_new for each in directory.entries.values()), "a dead worker's claim kept a name")
        for entry, witnesses in self.services.items():
            if entry.id not in self.closing and len(witnesses - (self.workers.keys() - self.evicted)) <= 1 < len(
                witnesses
            ):
                promise(directory.entries.get(entry.name) == entry, "a service lost its name")

    def check_all_freed(self):
        self.settle()
        for worker in self.workers.values():
            promise(worker.serving, "a start or a join never ended")
            promise(not worker.calls and not worker.fetches, "a call never ended")
            promise(worker.control.live == set(self.workers) - {worker.uid}, "workers disagree on who is alive")
            self.check_names(worker.control.directory)
            while worker.handles:
                worker.drop()
            worker.follow()
        self.settle()
        for worker in self.workers.values():
            left = (worker.values, worker.ledger.owned, worker.ledger.held, worker.ledger.pins)
            promise(not any(left), "a value was never freed")


def run(seed, crashes=True):
    """Returns what happened, or raises BrokenPromiseError."""
    world = World(seed)
    crash_rate = world.rng.choice((0.0, 0.03, 0.08)) if crashes else 0.0
    eagerness = world.rng.choice((0.15, 0.3, 0.5))
    for _ in range(world.rng.randint(40, 200)):
        if world.rng.random() < eagerness or not world.advance():
            world.act(crash_rate)
    if world.rng.random() < 0.5:
        world.check_all_freed()
    for step in range(100_000):
        waiting = [worker for worker in world.workers.values() if worker.serving and not worker.shutting_down]
        if step < 300 and world.rng.random() < 0.15:
            world.act(crash_rate)
        elif not world.advance() or world.rng.random() < 0.1:
            if waiting:
                worker = world.rng.choice(waiting)
                worker.shut_down()
                worker.follow()
            elif not world.advance() and not any(
                each.serving and not each.shutting_down for each in world.workers.values()
            ):
                break
    promise(not world.workers, "shutdown never ended")
    return world.events


class CountingStore:
    def __init__(self):
        self._store = dist.HashStore()
        self.requests = 0

    def __getattr__(self, name):
        self.requests += 1
        return getattr(self._store, name)


def count_store_requests(size):
    """Every worker arrives within one polling interval of the first."""
    store = CountingStore()
    joining = deque()
    for rank in range(size):
        record = Record(f"worker{rank}", rank, f"inc{rank}", size, "DIRECT", "127.0.0.1", 1)
        rendezvous = Rendezvous(store, record, b"", lambda _: True, set(), hosts_store=rank == 0, in_file=False)
        joining.append((rendezvous, rendezvous.steps()))
    while joining:
        entry = joining.popleft()
        rendezvous, steps = entry
        if next(steps, "done") != "done":
            joining.append(entry)
        else:
            promise(len(rendezvous.admission.members) == size, "a worker started without the others")
    return store.requests


def count_messages(size):
    """The batches sent between workers at start-up and at shutdown."""
    world = World(0, size, fault_rate=0.0)

    def run_to_rest():
        before = world.events["batch"]
        while due_steps := [(worker, step) for worker in world.workers.values() for step in worker.due_steps()]:
            for worker, step in due_steps:
                if worker.uid in world.workers:
                    step()
                    worker.follow()
            while world.network:
                messages = world.network
                world.network = []
                for message in messages:
                    world.deliver(message)
        return world.events["batch"] - before

    start = run_to_rest()
    promise(all(worker.serving for worker in world.workers.values()), "start-up never ended")
    for worker in world.workers.values():
        worker.shut_down()
    shutdown = run_to_rest()
    promise(len(world.finished) == size, "shutdown never ended")
    return {"start-up": start, "shutdown": shutdown}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, default=1000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count-messages", type=int, metavar="WORKERS")
    args = parser.parse_args()
    if args.count_messages:
        print(count_messages(args.count_messages) | {"store requests": count_store_requests(args.count_messages)})
        return
    events = Counter()
    for seed in range(args.first, args.first + args.seeds):
        try:
            events += run(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    print(f"{args.seeds} seeds kept every promise: {dict(events)}")


if __name__ == "__main__":
    main()
