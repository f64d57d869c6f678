"""The control plane alone, on a network that only collects."""

import queue

import pytest
from support import PATIENCE

from farcall.rpc.core.cluster.control_plane import ControlPlane
from farcall.rpc.core.status import Status
from farcall.rpc.protocol import messages
from farcall.rpc.protocol.control import Control, PeerLost
from farcall.rpc.runtime.timer_thread import TimerThread


@pytest.fixture
def sent():
    return queue.SimpleQueue()


@pytest.fixture
def control_plane(sent):
    clock = TimerThread()
    made = ControlPlane(
        Control(1, {2}, (), {}), Status(), clock, lambda uid, head: sent.put((uid, messages.from_frame(head).messages))
    )
    clock.start()
    yield made
    clock.stop()


def test_what_was_told_comes_first(control_plane):
    told = []
    for number in range(3):
        control_plane.tell(told.append, number)
    assert control_plane.run(told.copy) == [0, 1, 2]
    with pytest.raises(ZeroDivisionError):
        control_plane.run(divmod, 1, 0)


def test_what_is_told_in_a_step_waits_for_its_end(control_plane):
    told = []
    assert control_plane.run(lambda: control_plane.tell(told.append, 1) or control_plane.run(len, told)) == 0
    assert control_plane.run(len, told) == 1


def test_notes_leave_and_instructions_reach_their_subscribers(control_plane, sent):
    lost = []
    control_plane.subscribe(PeerLost, lost.append)
    note = messages.Withdraw(1, True, 0)
    control_plane.post(2, note)
    assert sent.get(timeout=PATIENCE) == (2, [note])
    control_plane.run(control_plane.control.lose, 2, "a test says so")
    assert lost == [PeerLost(2, "a test says so", True)]
