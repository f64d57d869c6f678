from hypothesis import given, settings
from hypothesis import strategies as st

from farcall.rref.mailbox import ControlMailbox


@settings(derandomize=True, max_examples=100, deadline=None, database=None)
@given(st.lists(st.integers(1, 3), min_size=1, max_size=8), st.randoms(use_true_random=False))
def test_mailbox_delivers_once_and_in_order(sizes, rng):
    sender = ControlMailbox()
    receiver = ControlMailbox()
    batches = []
    posted = []
    for size in sizes:
        for _ in range(size):
            posted.append(("message", len(posted)))
            sender.post(2, posted[-1])
        batches += [batch for _, batch in sender.take()] * rng.randint(1, 2)
    rng.shuffle(batches)
    assert [message for batch in batches for message in receiver.receive(1, batch)] == posted
    assert not sender.settled()
    sender.receive(2, receiver.take()[0][1])
    assert sender.settled()
