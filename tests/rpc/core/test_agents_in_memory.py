"""Many agents in one process, which holds only if an agent keeps all of its state to itself."""

import threading

import pytest
import torch

from farcall import rpc
from farcall.backends.testing.memory import Hub, MemoryBackend
from farcall.rpc.core.agent import Agent
from farcall.rpc.observe.values import Values
from farcall.rpc.protocol.records import Record
from farcall.rpc.protocol.rendezvous import Admission
from farcall.rpc.startup.lifecycle import Session
from farcall.rpc.startup.shutdown import Plan
from farcall.rpc.timing import NEVER


def on_each(sessions, action):
    threads = [threading.Thread(target=action, args=(session,)) for session in sessions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@pytest.fixture
def sessions():
    hub, size = Hub(), 12
    backends = {uid: MemoryBackend(hub) for uid in range(1, size + 1)}
    members = {
        uid: Record(f"w{uid - 1}", uid - 1, str(uid), size, "", "", each.contact.port) for uid, each in backends.items()
    }
    options = rpc.DirectRpcBackendOptions()
    started = [Session(Agent(each, Admission("job", uid, members, {}), options)) for uid, each in backends.items()]
    on_each(started, Session.start)
    yield started
    on_each(started, Session.close)


def relay(ref):
    rank = rpc.get_rank()
    return ref.to_here() + rank if rank == 11 else rpc.rpc_sync(rank + 1, relay, (ref,))


def test_a_reference_passes_along_twelve_agents_which_then_agree_to_stop(sessions):
    first = sessions[0].agent
    assert first.caller.sync(2, relay, (first.caller.call("remote", 1, torch.ones, (2,), None, -1),)).tolist() == [
        12,
        12,
    ]
    leaks = []

    def finish(session):
        values = Values(session.agent.control_plane, session.agent.membership, session.agent.references)
        leaks.append(session.finish(Plan(NEVER, True, lambda: True, values.leak_error)))

    on_each(sessions, finish)
    assert leaks == [None] * 12
