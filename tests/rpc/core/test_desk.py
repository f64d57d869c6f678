"""The desk alone, on a network that only collects."""

import queue
import threading

import pytest
from support import PATIENCE

from farcall.rpc.core.desk import Desk
from farcall.rpc.core.status import Status
from farcall.rpc.protocol import notes
from farcall.rpc.protocol.control import Control, PeerLost
from farcall.rpc.runtime.clock import Clock


@pytest.fixture
def sent():
    return queue.SimpleQueue()


@pytest.fixture
def desk(sent):
    clock = Clock()
    made = Desk(
        Control(1, {2}, (), {}), Status(), clock, lambda uid, head: sent.put((uid, notes.from_frame(head).notes))
    )
    clock.start()
    yield made
    clock.stop()


def test_what_was_told_comes_first_and_the_main_thread_stays_out(desk):
    told = []
    for number in range(3):
        desk.tell(told.append, number)
    assert desk.run(lambda: (told[:], threading.current_thread() is threading.main_thread())) == ([0, 1, 2], False)
    with pytest.raises(ZeroDivisionError):
        desk.run(divmod, 1, 0)


def test_what_is_told_in_a_step_waits_for_its_end(desk):
    told = []
    assert desk.run(lambda: desk.tell(told.append, 1) or desk.run(len, told)) == 0
    assert desk.run(len, told) == 1


def test_notes_leave_and_instructions_reach_their_subscribers(desk, sent):
    lost = []
    desk.subscribe(PeerLost, lost.append)
    desk.post(2, note := notes.Withdraw(1, True, 0))
    assert sent.get(timeout=PATIENCE) == (2, [note])
    desk.run(desk.control.lose, 2, "a test says so")
    assert lost == [PeerLost(2, "a test says so", True)]
