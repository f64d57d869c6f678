"""Many agents in one process, which holds only if an agent keeps all of its state to itself."""

import threading
from unittest import mock

import pytest
import torch

from farcall import rpc
from farcall.backends.testing.memory import Hub, MemoryBackend
from farcall.rpc.core.agent import Agent
from farcall.rpc.observe.values import Values
from farcall.rpc.protocol.records import Record
from farcall.rpc.protocol.rendezvous import Admission
from farcall.rpc.startup.lifecycle import Session
from farcall.rpc.startup.progress import StartProgress
from farcall.rpc.startup.shutdown import ShutdownPlan
from farcall.rpc.timing import NEVER


def on_each(sessions, action):
    threads = [threading.Thread(target=action, args=(session,)) for session in sessions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@pytest.fixture
def sessions():
    hub = Hub()
    size = 12
    backends = {uid: MemoryBackend(hub) for uid in range(1, size + 1)}
    members = {
        uid: Record(f"w{uid - 1}", uid - 1, str(uid), size, "", "", each.contact.port) for uid, each in backends.items()
    }
    options = rpc.DirectRpcBackendOptions()
    registry = mock.Mock()
    agents = [
        Agent(each, Admission("job", uid, members, {}), options, mock.Mock(), registry.ask_if_ended)
        for uid, each in backends.items()
    ]
    started = [Session(agent, registry, StartProgress(agent.me.name, 0)) for agent in agents]
    on_each(started, Session.start)
    yield started
    on_each(started, Session.close)


def relay(ref):
    rank = rpc.get_rank()
    return ref.to_here() + rank if rank == 11 else rpc.rpc_sync(rank + 1, relay, (ref,))


def test_a_reference_passes_along_twelve_agents_which_then_agree_to_stop(sessions):
    first = sessions[0].agent
    ones = first.caller.call("remote", 1, torch.ones, (2,), None, -1)
    assert first.caller.sync(2, relay, (ones,)).tolist() == [12, 12]
    del ones
    leaks = []

    def finish(session):
        values = Values(session.agent.control_plane, session.agent.membership, session.agent.references)
        leaks.append(session.finish(ShutdownPlan(NEVER, True, lambda: True, values.leak_error)))

    on_each(sessions, finish)
    assert leaks == [None] * 12
