"""One worker. It builds the parts and joins them, starts them and closes them. No part knows of it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from farcall.backends.base import Backend, DeviceMap, Identity
from farcall.rpc import devices
from farcall.rpc.codec.fetching import PackedDefinition, Wanted
from farcall.rpc.errors import RpcError
from farcall.rpc.options import RpcBackendOptions
from farcall.rpc.protocol.control import Control
from farcall.rpc.protocol.rendezvous import Admission
from farcall.rpc.runtime.event_loop import EventLoop
from farcall.rpc.runtime.executor import Executor
from farcall.rpc.runtime.futures import Future, finishes_a_future
from farcall.rpc.runtime.outcome import Outcome
from farcall.rpc.runtime.pool_thread import Task
from farcall.rpc.runtime.timer_thread import TimerThread
from farcall.rpc.worker_info import WorkerInfo

from .calls import cuda_ipc
from .calls.bookkeeping import serve_definition
from .calls.call_table import CallTable
from .calls.callee import Callee
from .calls.caller import Caller
from .calls.dispatcher import Dispatcher
from .calls.invoker import Invoker
from .calls.outgoing import Outgoing
from .calls.packer import Packer
from .calls.replier import Replier
from .calls.startup_queue import StartupQueue
from .calls.transports import Transports
from .cluster.control_plane import ControlPlane
from .cluster.evictions import Evictions
from .cluster.membership import Membership
from .cluster.peer import Peer
from .cluster.restarts import AskIfEnded, PendingRestarts
from .extensions import Extensions
from .handles import Handles, StreamMethod
from .shutdown_phases import ShutdownPhases
from .status import NOT_INITIALIZED, Status
from .values.references import References


class _PoolThreadLocal(threading.local):
    agent: Agent | None = None  # The one whose pool the thread is in.


this_thread = _PoolThreadLocal()


def _between_gpus(maps: dict[str, DeviceMap]) -> dict[str, DeviceMap]:
    kept = {name: devices.between_gpus(each) for name, each in maps.items()}
    return {name: each for name, each in kept.items() if each}


def _maps_to(name: str, admission: Admission) -> dict[str, DeviceMap]:
    maps = {member.name: member.device_map_to(name) for member in admission.members.values()}
    return {sender: each for sender, each in maps.items() if each}


class UpperLayers(NamedTuple):
    """What the core calls in the layers that it cannot import."""

    stream_method: StreamMethod
    answer_tool: Callable[[Any, bytes], None]  # For a question from outside the job, such as `farcall status`.


class Agent:
    def __init__(
        self,
        backend: Backend,
        admission: Admission,
        options: RpcBackendOptions,
        upper: UpperLayers,
        ask_if_ended: AskIfEnded,
        on_evicted: Callable[[str], None] | None = None,
        startup_queue: StartupQueue | None = None,
    ) -> None:
        self.backend = backend
        self.admission = admission
        self.options = options
        self.uid = admission.uid
        self.record = admission.record
        self._plan = devices.plan(self.record.declared(), _maps_to(self.record.name, admission))
        self.status = Status()
        self.extensions = Extensions()
        self.shutdown_phases = ShutdownPhases()
        self._build_runtime()
        self._build_cluster(ask_if_ended, on_evicted)
        self._build_call_path(upper, startup_queue)

    def _build_runtime(self) -> None:
        self.timer = TimerThread()
        self.event_loop = EventLoop()
        self.executor = Executor(
            self.backend,
            self.timer,
            self.options.num_worker_threads,
            self.options.max_threads,
            self._adopt_thread,
            self._refuse,
            self.options._limits_threads(),
        )

    def _build_cluster(self, ask_if_ended: AskIfEnded, on_evicted: Callable[[str], None] | None) -> None:
        admission = self.admission
        incarnations = {uid: each.incarnation for uid, each in (admission.members | admission.former).items()}
        self.control = Control(self.uid, set(admission.members) - {self.uid}, admission.former, incarnations)
        plane = ControlPlane(self.control, self.status, self.timer, self.backend.post)
        self.control_plane = plane
        self.membership = Membership(admission, self.backend, plane, self.executor, self._ask_for_definition)
        self.me = self.membership.me
        self.evictions = Evictions(plane, self.membership, self.backend, self.timer, on_evicted)
        self.restarts = PendingRestarts(admission, plane, self.membership, ask_if_ended)
        self.references = References(plane, self.membership, self.executor, self.timer, self._runtime)

    def _build_call_path(self, upper: UpperLayers, startup_queue: StartupQueue | None) -> None:
        name = self.record.name
        status = self.status
        backend = self.backend
        executor = self.executor
        timer = self.timer
        plane = self.control_plane
        members = self.membership
        references = self.references
        self.packer = Packer(backend.copies_parts, references)
        transports = Transports(name, backend, executor, timer, self._deliver_here, self._start_call)
        self._transports = transports
        members.watchers.append(cuda_ipc.release)
        self.replier = Replier(name, status, self.packer, references, transports, executor, timer)
        self.callee = Callee(
            status,
            members.live,
            references,
            Invoker(status, self.replier, self.event_loop, executor),
            self.replier,
            self._start_call,
            executor,
            self.extensions,
            self._plan.devices if self.options.call_streams else (),
            startup_queue,
        )
        table = CallTable(self.options.window_bytes, references, plane, executor, timer)
        self.call_table = table
        self.dispatcher = Dispatcher(
            status, plane, members, self.evictions, table, self.callee, executor, timer, upper.answer_tool
        )
        timeout = self.options.rpc_timeout
        self.caller = Caller(
            timeout, status, members, table, self.packer, references, transports, self.dispatcher, backend, timer
        )
        self.handles = Handles(
            status, plane, members, references, self.caller, table.new_id, executor, upper.stream_method
        )

    # Some parts need one that is built after them. They are given these methods, which are all the cycles there are.

    def _runtime(self) -> Handles:
        return self.handles

    def _refuse(self, task: Task) -> bool:
        return self.callee.refuse(task)

    def _deliver_here(self, message: Outgoing) -> None:
        self.dispatcher.on_frame(self.uid, message.head, message.parts, None)

    def _start_call(self, to: Peer, function: object, args: object, kwargs: object, timeout: float) -> Future[Any]:
        return self.caller.start(to, function, args, kwargs, timeout)

    def _ask_for_definition(self, peer: Peer, wanted: Wanted) -> PackedDefinition:
        packed: PackedDefinition = self.caller.sync(peer, serve_definition, (wanted,))
        return packed

    def _adopt_thread(self) -> None:
        this_thread.agent = self

    # torch's agent has these, and programs call them.

    def get_worker_info(self, to: object = None) -> WorkerInfo:
        return self.me.info if to is None else self.membership.find(to).info

    def get_worker_infos(self) -> list[WorkerInfo]:
        return self.membership.workers()

    def _get_device_map(self, to: object) -> dict[torch.device, torch.device]:
        return dict(self.membership.find(to).request_terms.device_map)

    def start(self) -> None:
        """Begin to talk. Calls are kept until the dispatcher is told to serve."""
        identity = Identity(
            uid=self.uid,
            name=self.record.name,
            job=self.admission.job,
            devices=self._plan.devices,
            device_maps=_between_gpus(self._plan.request_maps),
            reverse_maps=_between_gpus(self._plan.reply_maps),
            is_elastic=not self.record.world_size,
            incarnation=self.record.incarnation,
        )
        self.backend.start(identity, self.dispatcher)
        self.control_plane.run(self._greet)
        self.executor.start()
        self.timer.start()

    def _greet(self) -> None:
        self.membership.introduce()
        if self.admission.is_founder:
            self.control.found()
        else:
            self.control.join(self.record, self.admission.presumed_dead)
        self.evictions.start()

    def close(self) -> None:
        """It waits for no other worker, and leaves running functions to run. Signals must be deferred."""
        self.status.closed = NOT_INITIALIZED
        self.control_plane.changed.notify()
        self.timer.stop()
        self._transports.cuda_sender.close()
        self.control_plane.send_messages()
        self.executor.stop()
        self.backend.close()
        self.call_table.fail_all(list(self.membership.live.values()), NOT_INITIALIZED)
        cuda_ipc.release_all(list(self.membership.addressed.values()))  # No watcher hears of a loss in a shutdown.
        self.callee.close()
        self.references.close(NOT_INITIALIZED)
        self.event_loop.close()
        try:
            self.extensions.close()  # These may wait, and so be interrupted.
        finally:
            self.executor.join()
            for task in self.executor.abandon_queued():
                if finishes_a_future(task.action):
                    task.action(task.argument)

    def disown(self, reason: str) -> None:
        """In a forked child, where the agent's threads are gone and its locks may be held."""
        self.status.closed = reason
        self.status.is_forked_child = True
        self.executor.is_stopped = True
        self.control_plane.disown()
        self.backend.disown()
        for call in self.call_table.awaited():
            if call.future is not None and not call.future.done():
                call.future._outcome = Outcome(None, RpcError(reason))
                call.future._source = None
