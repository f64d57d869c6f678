"""Whatever user code raises on a call's way, the call is answered and the worker lives."""

import logging

import pytest
from support import echo, eventually

from farcall import rpc

pytestmark = pytest.mark.farcall(rpc_timeout=10)


def explode(*_):
    raise GeneratorExit("not even an Exception")


def lacks(_, name):
    raise KeyError(name)


class Strict(type):
    __getattr__ = lacks


class AnswersAnything(Exception):
    def __getattr__(self, name):
        return None


class AnswersNothing(Exception):
    __getattr__ = lacks


class Unprintable(Exception):
    __str__ = explode
    __repr__ = explode


class Falsy(Exception):
    def __bool__(self):
        return False


class Frozen(Exception):
    __setattr__ = explode


class Unreducible(Exception):
    __reduce__ = explode


class OddNotes(Exception):
    def __init__(self):
        self.__notes__ = 5


class OfStrictClass(Exception, metaclass=Strict):
    pass


ERRORS = [AnswersAnything, AnswersNothing, Unprintable, Falsy, Frozen, Unreducible, OddNotes, OfStrictClass]


def throw(kind):
    raise kind


async def throw_later(kind):
    raise kind


@rpc.functions.async_execution
def throw_through_a_future(kind):
    future = rpc.Future()
    future.set_exception(kind())
    return future


@rpc.batched(1, 1)
def throw_in_a_batch(kinds):
    raise kinds[0]


def kind_raised_by(wait):
    try:
        wait()
    except Exception as error:
        return type(error)


def test_an_odd_exception_arrives_as_itself_by_every_way(farcall_job):
    for kind in ERRORS:
        waits = [
            rpc.rpc_async(1, function, (kind,)).wait
            for function in (throw, throw_later, throw_through_a_future, throw_in_a_batch)
        ]
        waits += [lambda kind=kind: rpc.rpc_sync(1, throw, (kind,)), rpc.remote(1, throw, (kind,)).to_here]
        waits += [rpc.rpc_async(1, echo).then(lambda _, kind=kind: throw(kind)).wait]
        waits += [lambda kind=kind: rpc.wait_all([rpc.rpc_async(1, throw, (kind,))])]
        assert list(map(kind_raised_by, waits)) == [kind] * len(waits)
        del waits


class Settings(metaclass=Strict):
    def get(self):
        return 1


class Secretive:
    __getattr__ = lacks

    def __call__(self):
        return 2

    def __reduce__(self):
        return Secretive, ()


def test_an_odd_value_can_be_called_and_reported(farcall_job):
    values = [rpc.remote(1, Settings), rpc.remote(1, Secretive), rpc.remote(1, Falsy)]
    assert values[0].rpc_sync().get() == 1
    assert rpc.rpc_sync(1, Secretive()) == 2
    with pytest.raises(KeyError, match="missing"):
        values[1].rpc_sync().missing()
    rpc.wait(values, count=len(values))
    assert sorted(each.type for each in rpc.rref_report()) == ["Falsy", "Secretive", "Settings"]


class FailsToPickle:
    __reduce__ = explode


class FailsToLoad:
    def __reduce__(self):
        return explode, ()


class FailsOddly:
    def __reduce__(self):
        raise Unprintable


def test_pickling_that_raises_anything_costs_one_call(farcall_job):
    for call in (rpc.rpc_sync, lambda *args: rpc.rpc_async(*args).wait(), lambda *args: rpc.remote(*args).to_here()):
        for kind in (FailsToPickle, FailsToLoad, FailsOddly):
            with pytest.raises(rpc.SerializationError, match="result of"):
                call(1, kind)
        with pytest.raises(rpc.SerializationError, match="unpickle the call"):
            call(1, echo, (FailsToLoad(),))
    assert eventually(lambda: rpc.stats()["pending_calls"] == 0)


def test_a_broken_log_filter_costs_no_answer(farcall_job):
    rpc.rpc_sync(1, lambda: logging.getLogger("farcall").addFilter(explode))
    with pytest.raises(ZeroDivisionError):
        rpc.rpc_sync(1, divmod, (1, 0))
