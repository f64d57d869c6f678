"""One worker. It builds the parts and joins them, starts them and closes them. No part knows of it."""

from __future__ import annotations

import threading

import torch

from farcall.backends.base import Backend, DeviceMap, Identity
from farcall.rpc import devices
from farcall.rpc.codec.definitions import Packed, Wanted
from farcall.rpc.errors import RpcError
from farcall.rpc.options import RpcBackendOptions
from farcall.rpc.protocol.control import Control
from farcall.rpc.protocol.rendezvous import Admission
from farcall.rpc.runtime.clock import Clock
from farcall.rpc.runtime.event_loop import EventLoop
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.futures import finishes_a_future
from farcall.rpc.worker_info import WorkerInfo

from .bookkeeping import serve_definition
from .callee import Callee
from .caller import Caller
from .courier import Courier
from .desk import Desk
from .ending import Ending
from .evictions import Evictions
from .extensions import Extensions
from .handles import Handles
from .invoker import Invoker
from .lateness import Lateness
from .loopback import Loopback
from .membership import Membership
from .open_calls import OpenCalls
from .packer import Packer
from .peer import Peer
from .receiver import Receiver
from .references import References
from .replier import Replier
from .returns import Returns
from .status import NOT_INITIALIZED, Status


class _ThisThread(threading.local):
    agent: Agent | None = None  # On a runner, the one that it serves.


this_thread = _ThisThread()


def _maps_to(name: str, admission: Admission) -> dict[str, DeviceMap]:
    return {each.name: found for each in admission.members.values() if (found := each.device_map_to(name))}


class Agent:
    def __init__(self, backend: Backend, admission: Admission, options: RpcBackendOptions) -> None:
        self.backend, self.admission = backend, admission
        self.options = options
        self.uid, self.record = uid, record = admission.uid, admission.record
        self._plan = devices.plan(record.declared(), _maps_to(record.name, admission))

        self.status = status = Status()
        self.extensions, self.ending = Extensions(), Ending()
        self.clock = clock = Clock()
        self.event_loop = EventLoop()
        self.executor = executor = Executor(
            backend,
            clock,
            options.num_worker_threads,
            options.max_threads,
            self._adopt_thread,
            options._limits_threads(),
        )
        loopback = Loopback(executor)
        self._courier = courier = Courier(record.name, backend, clock)

        incarnations = {known: each.incarnation for known, each in (admission.members | admission.former).items()}
        self.control = Control(uid, set(admission.members) - {uid}, admission.former, incarnations)
        self.desk = desk = Desk(self.control, status, clock, backend.post)
        self.membership = members = Membership(admission, backend, desk, executor, self._ask_for_definition)
        self.me = members.me
        self.evictions = Evictions(desk, members, backend, clock)
        self.returns = Returns(admission, desk, members)
        self.references = references = References(desk, clock, executor, members.peer_of)
        self.packer = packer = Packer(backend.copies_parts, references.check_sendable)

        self.open_calls = calls = OpenCalls(references, desk, executor, clock)
        self.caller = Caller(options, status, members, calls, packer, references, backend, loopback, courier, executor)
        self.handles = Handles(status, desk, members, references, self.caller, calls.new_id, executor)

        replier = Replier(record.name, status, packer, references, backend, loopback, courier, executor, clock)
        self.replier = replier
        invoker = Invoker(status, replier, self.event_loop, executor)
        lateness = Lateness(self.caller)
        gpus = self._plan.devices if options.call_streams else ()
        self.callee = Callee(
            status, members.live, references, invoker, replier, lateness, executor, self.extensions, gpus
        )
        self.receiver = Receiver(status, desk, members, self.evictions, calls, self.callee, loopback, executor, clock)

    def _adopt_thread(self) -> None:
        this_thread.agent = self

    def _ask_for_definition(self, peer: Peer, wanted: Wanted) -> Packed:
        packed: Packed = self.caller.sync(peer, serve_definition, (wanted,))
        return packed

    # torch's agent has these, and programs call them.

    def get_worker_info(self, to: object = None) -> WorkerInfo:
        return self.me.info if to is None else self.membership.find(to).info

    def get_worker_infos(self) -> list[WorkerInfo]:
        return self.membership.workers()

    def _get_device_map(self, to: object) -> dict[torch.device, torch.device]:
        return dict(self.membership.find(to).request_terms.device_map)

    def start(self) -> None:
        """Begin to talk. Calls are kept until the receiver is told to serve."""
        requests, replies = [
            {name: kept for name, each in side.items() if (kept := devices.between_gpus(each))}
            for side in (self._plan.request_maps, self._plan.reply_maps)
        ]
        identity = Identity(
            uid=self.uid,
            name=self.record.name,
            job=self.admission.job,
            devices=self._plan.devices,
            device_maps=requests,
            reverse_maps=replies,
            is_elastic=not self.record.world_size,
            incarnation=self.record.incarnation,
        )
        self.backend.start(identity, self.receiver)
        self.desk.run(self._greet)
        self.executor.start()
        self.clock.start()

    def _greet(self) -> None:
        self.membership.introduce()
        if self.admission.is_founder:
            self.control.found()
        else:
            self.control.join(self.record, self.admission.presumed_dead)
        self.evictions.start()

    def close(self) -> None:
        """Local and prompt. Functions that are running are left to run."""
        self.status.closed = reason = NOT_INITIALIZED
        self.desk.changed.notify()
        self.clock.stop()
        self._courier.close()
        self.replier.send_receipts()
        self.desk.send_notes()
        self.executor.stop()
        self.backend.close()
        self.open_calls.fail_all(list(self.membership.live.values()), reason)
        self.callee.close()
        self.references.close(reason)
        self.event_loop.close()
        self.extensions.close()
        self.executor.join()
        for action, argument in self.executor.abandon_queued():
            if finishes_a_future(action):
                action(argument)

    def disown(self, reason: str) -> None:
        """In a forked child, where the agent's threads are gone and its locks may be held."""
        self.status.closed, self.status.is_forked_child, self.executor.is_stopped = reason, True, True
        self.desk.disown()
        self.backend.disown()
        for call in self.open_calls.awaited():
            if (future := call.future) is not None and not future.done():
                future._outcome, future._source = (None, RpcError(reason), None), None
