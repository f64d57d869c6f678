from hypothesis import given, settings
from hypothesis import strategies as st

from farcall.rpc.protocol.window import LARGE, Window

LIMIT = 16 * LARGE


def test_room_is_bounded_and_giving_it_back_twice_frees_it_once():
    window = Window(3000)
    assert [window.take(call, 1000) for call in "abcd"] == [True, True, True, False]
    window.give_back("a")
    window.give_back("a")
    assert [window.take(call, 1000) for call in "de"] == [True, False]


def test_a_call_larger_than_the_window_passes_alone_and_small_calls_pass_it():
    window = Window(LIMIT)
    assert window.take("huge", 10 * LIMIT)
    assert not window.take("large", LARGE)
    assert [window.take(number, LARGE - 1) for number in range(3)] == [True, True, False]


def test_later_calls_do_not_pass_one_that_waits():
    window = Window(LIMIT)
    assert window.take("first", LARGE)
    assert not window.take("huge", LIMIT)
    window.line_up("huge", LIMIT)
    assert not window.take("later", LARGE)
    assert window.take("small", 10)
    window.give_back("first")
    assert window.first_in_line() == ["huge"]
    assert window.take("huge", LIMIT)


def test_one_that_leaves_the_line_lets_the_next_try():
    window = Window(LIMIT)
    window.take("first", LARGE)
    window.line_up("huge", LIMIT)
    window.line_up("next", LARGE)
    window.leave_line("huge", LIMIT)
    assert window.first_in_line() == ["next"]
    assert window.take("next", LARGE)


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.lists(st.sampled_from([1, LARGE - 1, LARGE, 7 * LARGE, 2 * LIMIT]), max_size=40), st.randoms())
def test_every_call_gets_room_in_the_order_of_its_kind(sizes, rng):
    window = Window(LIMIT)
    open_calls = []
    admitted = []
    calls = [type("Call", (), {"number": number, "size": size})() for number, size in enumerate(sizes)]
    for call in calls:
        window.line_up(call, call.size)
    while len(admitted) < len(calls):
        ready = [call for call in window.first_in_line() if window.take(call, call.size)]
        if ready:
            for call in ready:
                window.leave_line(call, call.size)
            open_calls += ready
            admitted += ready
        else:
            window.give_back(open_calls.pop(rng.randrange(len(open_calls))))
    for is_large in (False, True):
        assert [each for each in admitted if (each.size >= LARGE) == is_large] == [
            each for each in calls if (each.size >= LARGE) == is_large
        ]
