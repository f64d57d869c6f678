"""Brings an agent up and takes it down. These run on the program's thread, so Ctrl-C ends their waits."""

from __future__ import annotations

import logging
import os
import socket
import threading
import time
import warnings

import torch

from farcall.backends.base import Settings
from farcall.backends.net import network
from farcall.rpc import devices, keys
from farcall.rpc.core.agent import Agent
from farcall.rpc.errors import RRefLeakError
from farcall.rpc.options import RpcBackendOptions, to_seconds
from farcall.rpc.protocol.records import Record, pack_maps
from farcall.rpc.protocol.rendezvous import Admission
from farcall.rpc.runtime.waits import this_thread
from farcall.rpc.timing import NEVER

from . import backend_registry, placement, store
from .backend_registry import BackendType
from .entrance import LossRecorder, wait_for_answers
from .launch import Launch
from .registry import Registry
from .shutdown import Plan, Shutdown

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
        return int(getattr(torch.cuda, "_device_count_nvml", lambda: -1)())


def _check_uncounted_gpus(admission: Admission) -> None:
    """Against the others' maps to this worker, which they could not check."""
    me = admission.record
    if me.gpu_count >= 0:
        return
    for other in admission.members.values():
        device_map = other.device_map_to(me.name)
        if devices.names_gpu(device_map.values(), ()):
            sender = devices.Declared(-1, [], {me.name: device_map})
            receiver = me.declared()._replace(gpu_count=torch.cuda.device_count())
            devices.check({other.name: sender, me.name: receiver}, complete=False)


def enter(
    name: str,
    kind: BackendType,
    rank: int | str,
    world_size: int | None,
    options: RpcBackendOptions,
    launch: Launch,
) -> Session:
    """Listen, and find the other workers. The session is not yet started."""
    deadline = time.monotonic() + (to_seconds(options.init_timeout, "init_timeout") or NEVER)
    takes_any_rank = isinstance(rank, str) and rank == "auto"
    if takes_any_rank and world_size not in (None, -1):
        raise ValueError('rank="auto" is for an elastic job. Leave out `world_size`, or give each worker its rank.')
    rank, size = (
        (launch.lowest_rank, 0) if takes_any_rank else placement.rank_and_size(options.init_method, rank, world_size)
    )
    location = store.locate(options.init_method)
    key = launch.key or options._key()
    may_serve = rank == 0 and not takes_any_rank
    store.wait_for_route(location, name, may_serve, deadline, launch.check)
    settings = _settings(location, options, key, has_one_user=is_spawned or launch.is_launcher)
    backend = kind.value.init_backend_handler(settings, options)
    registry = None
    try:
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
            life=launch.life,
            restarts_left=launch.restarts_left,
            is_launcher=launch.is_launcher,
            hostname=socket.gethostname(),
            trusts_network=settings.trusts_network,
            store_port=location.port,
        )
        registry = Registry(location, record, key, deadline, launch.check)
        admission = registry.join()
        _check_uncounted_gpus(admission)
        agent = Agent(backend, admission, options, launch.hold)
        agent.restarts.ask_if_ended, agent.evictions.tell_launcher = registry.ask_if_ended, launch.on_evicted
        return Session(agent, registry, deadline)
    except BaseException:
        if registry is not None:
            registry.close()
        backend.close()
        raise


class Session:
    """An agent from its start to its end."""

    def __init__(self, agent: Agent, registry: Registry | None = None, deadline: float = NEVER) -> None:
        self.agent, self._registry, self._deadline = agent, registry, deadline

    def start(self) -> None:
        agent = self.agent
        agent.start()
        wait_for_answers(agent.control_plane, agent.membership, agent.admission.is_founder, self._deadline)
        if self._registry is not None:
            agent.control_plane.run(
                LossRecorder(self._registry, agent.admission, agent.control_plane, agent.membership).start
            )
        agent.dispatcher.serve()

    def finish(self, plan: Plan) -> RRefLeakError | None:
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
        self._close_registry()  # Before anyone can finish and look for the store of a new job.
        self.agent.backend.quiesce()

    def _close_registry(self) -> None:
        if self._registry is not None:
            self._registry.close()

    def close(self) -> None:
        if not this_thread().may_wait():  # The threads that must stop may be waiting for the work that was interrupted.
            threading.Thread(target=self.close, name="farcall-close").start()
        elif not self.agent.status.closed:
            self._close_registry()
            self.agent.close()

    def disown(self, reason: str) -> None:
        """In a forked child."""
        self.agent.disown(reason)
        if self._registry is not None:
            self._registry.disown()
