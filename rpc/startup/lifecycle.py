"""Brings an agent up and takes it down. `api.py` calls these with signals deferred, so only their waits raise."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
import sys
import threading
import time
import warnings

import torch

from farcall import _private_names
from farcall.backends.base import Settings
from farcall.backends.interrupts import Allowed, Deferred
from farcall.backends.net import network
from farcall.rpc import devices, keys, timing, torch_private
from farcall.rpc.core.agent import Agent, UpperLayers
from farcall.rpc.errors import RpcError, RRefLeakError
from farcall.rpc.options import RpcBackendOptions, to_seconds
from farcall.rpc.protocol.records import Record, pack_maps
from farcall.rpc.protocol.rendezvous import Admission
from farcall.rpc.runtime.waits import this_thread

from . import backend_registry, placement, store
from .backend_registry import BackendType
from .launch import Launch
from .loss_recorder import LossRecorder
from .progress import StartProgress
from .registry import Registry
from .shutdown import Shutdown, ShutdownPlan

log = logging.getLogger("farcall")

is_spawned = False  # Whether this process was started as one of a job on one machine, which belongs to one user.


def _settings(location: store.Location, options: RpcBackendOptions, key: keys.Key, has_one_user: bool) -> Settings:
    bind, advertised = store.listening_addresses(location)
    return Settings(
        bind_host=bind,
        advertised_host=advertised,
        secret=key.secret,
        silence_timeout=to_seconds(options.silence_timeout, "silence_timeout"),
        max_message_bytes=options.max_message_bytes,
        max_parts=options.max_tensors + 1,
        is_private=has_one_user and not key.secret and network.is_loopback(bind) and network.has_local_sockets(),
        trusts_network=keys.trusts_network(options.trust_network),
        is_secret_given=key.is_given,
    )


def _gpu_count(options: RpcBackendOptions) -> int:
    """Negative if counting would load the driver in what may be a CPU job, after which its forks could not use CUDA."""
    if not torch.backends.cuda.is_built():
        return 0
    if torch.cuda.is_initialized() or devices.names_gpu(options.devices, options.device_maps.values()):
        return torch.cuda.device_count()
    with warnings.catch_warnings(action="ignore"):  # NVML does not load the driver. It fails under MIG.
        return torch_private.count_gpus_by_nvml()


def _check_uncounted_gpus(admission: Admission) -> None:
    """The others could not check their device maps to this worker if it had not counted its GPUs, so it does that."""
    me = admission.record
    if me.gpu_count >= 0:
        return
    for other in admission.members.values():
        device_map = other.device_map_to(me.name)
        if devices.names_gpu(device_map.values(), ()):
            sender = devices.Declared(-1, [], {me.name: device_map})
            receiver = me.declared()._replace(gpu_count=torch.cuda.device_count())
            devices.check({other.name: sender, me.name: receiver}, complete=False)


def _check_platform() -> None:
    _private_names.require(torch_private.CALLS)
    # farcall counts on the GIL for single operations, and on values being freed as soon as their last reference goes.
    if "t" in sys.abiflags:
        raise NotImplementedError(
            "farcall does not run on a free-threaded Python. Use an ordinary build, with the GIL."
        )


def open_session(
    name: str,
    kind: BackendType,
    rank: int | str,
    world_size: int | None,
    options: RpcBackendOptions,
    launch: Launch,
    upper: UpperLayers,
) -> Session:
    """Listen, and find the other workers. The session is not yet started."""
    _check_platform()
    progress = StartProgress(name, to_seconds(options.init_timeout, "init_timeout"), launch.check)
    takes_any_rank = isinstance(rank, str) and rank == "auto"
    if not takes_any_rank:
        rank, size = placement.rank_and_size(options.init_method, rank, world_size)
    elif world_size in (None, -1):
        rank = 0
        size = 0
    else:
        raise ValueError('rank="auto" is for an elastic job. Leave out `world_size`, or give each worker its rank.')
    with Allowed():  # Looking up a name may take long, and there is nothing to undo yet.
        location = store.locate(options.init_method)
        key = launch.key or options._key()
        store.wait_for_route(location, progress, may_serve=rank == 0 and not takes_any_rank)
        settings = _settings(location, options, key, has_one_user=is_spawned or launch.is_launcher)
    with contextlib.ExitStack() as undo:
        backend = kind.value.init_backend_handler(settings, options)
        undo.callback(backend.close)
        if not key.secret and not network.is_loopback(settings.bind_host):
            log.warning(
                "%r listens on %s with trust_network and no secret, so anyone who can reach it can run code here. "
                "On a shared network set FARCALL_SECRET.",
                name,
                settings.bind_host or "every interface",
            )
        record = Record(
            name=name,
            rank=rank,
            incarnation=os.urandom(12).hex(),
            world_size=size,
            backend=backend_registry._family(kind),
            host=backend.contact.host,
            port=backend.contact.port,
            local=backend.contact.local,
            carrier=backend.contact.carrier,
            max_message_bytes=options.max_message_bytes,
            max_tensors=options.max_tensors,
            repeats=backend.may_repeat,
            gpu_count=_gpu_count(options),
            devices=list(map(str, options.devices)),
            device_maps=pack_maps(options.device_maps),
            clock_origin=time.time() - time.monotonic(),
            takes_any_rank=takes_any_rank,
            unresponsive_timeout=to_seconds(options.unresponsive_timeout or 0, "unresponsive_timeout"),
            launcher=launch.launcher,
            restarts=launch.restarts,
            restarts_left=launch.restarts_left,
            is_launcher=launch.is_launcher,
            hostname=socket.gethostname(),
            trusts_network=settings.trusts_network,
            store_port=location.port,
        )
        registry = Registry(location, record, key, progress)
        undo.callback(registry.close)
        admission = registry.join()
        _check_uncounted_gpus(admission)
        agent = Agent(
            backend, admission, options, upper, registry.ask_if_ended, launch.on_evicted, launch.startup_queue
        )
        agent.membership.find_cause = launch.find_cause
        undo.pop_all()
    return Session(agent, registry, progress)


class Session:
    """An agent from its start to its end."""

    def __init__(self, agent: Agent, registry: Registry, progress: StartProgress) -> None:
        self.agent = agent
        self.registry = registry
        self._progress = progress
        self.finishing = threading.Lock()  # The first graceful shutdown takes it, and keeps it.

    def start(self) -> None:
        agent = self.agent
        agent.start()
        self._wait_for_answers()
        loss_recorder = LossRecorder(self.registry, agent.admission, agent.control_plane, agent.membership)
        agent.control_plane.run(loss_recorder.start)
        agent.dispatcher.serve()

    def _wait_for_answers(self) -> None:
        control = self.agent.control
        plane = self.agent.control_plane

        def is_over() -> bool:
            return bool(control.rejection or not control.awaited)

        def describe_awaited() -> str:
            names = self.agent.membership.names_of(plane.run(lambda: set(control.awaited)))
            return f"{names} to answer. Check firewalls, and TP_SOCKET_IFNAME"

        while not plane.run(is_over):  # Without the lock, this thread could see the middle of a step.
            next_check = min(self._progress.deadline, time.monotonic() + timing.BUSY_MEMBER)
            if not plane.changed.wait_until(is_over, next_check):
                self._progress.check(describe_awaited)
                if not self.agent.admission.is_founder:
                    self._excuse_busy_members()
        if control.rejection:
            raise RpcError(f"{self.agent.me.name!r} cannot join the job: {control.rejection}. Start a new job.")

    def _excuse_busy_members(self) -> None:
        """A joiner does not wait for a member that is alive and says nothing."""
        agent = self.agent
        for uid in agent.control_plane.run(lambda: set(agent.control.awaited)):
            peer = agent.membership.live.get(uid)
            timeout = min(self._progress.deadline - time.monotonic(), timing.BUSY_MEMBER)
            if peer is not None and timeout > 0:
                with Allowed():
                    is_alive = network.is_alive(peer.record.contact, agent.record.host, timeout)
                if is_alive:
                    agent.control_plane.run(agent.control.excuse, [uid])

    def finish(self, plan: ShutdownPlan) -> RRefLeakError | None:
        agent = self.agent
        shutdown = Shutdown(
            plan,
            agent.status,
            agent.control_plane,
            agent.membership,
            agent.call_table,
            agent.callee,
            agent.executor,
            agent.event_loop,
            agent.shutdown_phases,
            agent.restarts,
        )
        return shutdown.together(self._before_closing) if agent.record.world_size else shutdown.alone()

    def _before_closing(self) -> None:
        with Deferred():
            self.registry.close()  # The store must be gone before any worker finishes and looks for a new job's.
            self.agent.backend.quiesce()

    def close(self) -> None:
        """Ctrl-C can end a wait here, and everything is closed all the same."""
        if not this_thread().may_wait():  # A destructor has interrupted work that the agent's threads may wait for.
            threading.Thread(target=self.close, name="farcall-close").start()
            return
        try:
            self.registry.close()
        finally:
            self.agent.close()

    def disown(self, reason: str) -> None:
        """In a forked child."""
        self.agent.disown(reason)
