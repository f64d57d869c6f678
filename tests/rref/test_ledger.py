"""Three ledgers, joined in memory. Worker 1 owns the value, 2 holds it, and 3 is sent it."""

from collections import deque

import pytest

from farcall.rref.ledger import Ledger, RefTicket, make_id

REF = make_id(2, 1)


class Job:
    def __init__(self):
        self.messages = deque()
        self.ledgers = [self._ledger(uid) for uid in (1, 2, 3)]
        self.owner, self.sender, self.receiver = self.ledgers
        self.sender.begin_creation(REF, 1)
        self.owner.created(REF)
        self.sender.end_creation(REF)

    def _ledger(self, uid):
        return Ledger(
            uid, {1, 2, 3} - {uid}, set(), set(), lambda to, message: self.messages.append((uid, to, message))
        )

    def settle(self):
        while self.messages:
            sender, to, message = self.messages.popleft()
            self.ledgers[to - 1].handle(sender, message)


@pytest.mark.parametrize("has_arrived", [True, False])
def test_a_value_outlives_its_sender_exactly_if_the_reference_has_arrived(has_arrived):
    job = Job()
    ticket = RefTicket(REF, 1, 1)
    job.sender.send(ticket, 3)
    job.sender.drop_handle(REF)
    if has_arrived:
        job.receiver.receive(ticket, 2)
    else:
        job.sender.unpin(ticket.pin)
    job.settle()
    assert not job.sender.pins
    assert job.owner.freed == ([] if has_arrived else [REF])
