"""An exception arrives as itself, with those that led to it."""

import copyreg
import gc
import sys
import types
import weakref

import pydantic
import pytest
import torch

from farcall import rpc
from farcall.rpc.codec import failures


def fail_twice():
    try:
        try:
            raise KeyError(torch.ones(1000), rpc.RRef("kept"))
        except KeyError:
            raise OSError(2, "gone")  # noqa: B904
    except OSError as error:
        raise ValueError("outer") from error


def raised_by(call):
    with pytest.raises(Exception) as caught:
        call()
    return caught.value.with_traceback(None)


@pytest.mark.parametrize(
    "call",
    [
        lambda: rpc.rpc_sync(1, fail_twice),
        lambda: rpc.rpc_async(1, fail_twice).then(lambda done: done.wait()).wait(),
        lambda: rpc.remote(1, fail_twice).to_here(),
        lambda: rpc.remote(0, fail_twice).to_here(),
        lambda: rpc.rpc_sync(1, rpc.rpc_sync, (0, fail_twice)),
    ],
    ids=["sync", "callback", "remote", "own remote", "nested"],
)
def test_the_cause_and_the_context_arrive_as_objects(farcall_job, call):
    error = raised_by(call)
    cause = error.__cause__
    assert type(cause) is FileNotFoundError
    assert cause.errno == 2
    assert error.__context__ == cause
    assert error.__suppress_context__
    tensor, ref = cause.__context__.args
    assert tensor.sum() == 1000
    assert ref.to_here() == "kept"
    assert cause.__cause__ is None
    assert not cause.__suppress_context__


def fail_from_a_private_module():
    module = types.ModuleType("only_here")
    sys.modules["only_here"] = module
    module.DriverError = type("DriverError", (Exception,), {"__module__": "only_here"})
    raise ValueError("outer") from module.DriverError("inner")


def fail_in_a_group():
    raise ExceptionGroup("both", [raised_by(fail_twice), raised_by(fail_from_a_private_module)])


def test_a_cause_that_cannot_be_loaded_costs_only_itself_also_in_a_group(farcall_job):
    first, second = raised_by(lambda: rpc.rpc_sync(1, fail_in_a_group)).exceptions
    assert type(first.__cause__) is FileNotFoundError
    assert type(second) is ValueError
    assert type(second.__cause__) is rpc.RpcError
    assert "DriverError: inner" in str(second.__cause__)


def fail_in_a_circle():
    chain = [ValueError(number) for number in range(5000)]
    for later, earlier in zip(chain, chain[1:], strict=False):  # noqa: RUF007
        later.__context__ = earlier
        earlier.__cause__ = chain[0]
    raise chain[0]


def test_a_chain_may_be_long_or_a_circle(farcall_job):
    error = raised_by(lambda: rpc.rpc_sync(1, fail_in_a_circle))
    assert error.__context__.args == (1,)
    assert error.__context__.__cause__ is error


def wrap_at_each_hop(hops):
    try:
        return rpc.rpc_sync(1 - rpc.get_rank(), wrap_at_each_hop, (hops - 1,)) if hops else {}["key"]
    except Exception as error:
        raise ValueError(hops) from error


def test_the_text_does_not_double_at_each_hop(farcall_job):
    assert len(raised_by(lambda: rpc.rpc_sync(1, wrap_at_each_hop, (12,))).__notes__[0]) < 5000


def test_a_stored_chain_holds_no_frames():
    def fail(local):
        try:
            {}["key"]
        except KeyError as error:
            raise ValueError from error

    argument = torch.ones(1)
    watched = weakref.ref(argument)
    stored = failures.stored(raised_by(lambda argument=argument: fail(argument)), "here")
    del argument
    gc.collect()
    assert watched() is None
    assert type(stored.__cause__) is KeyError


class Form(pydantic.BaseModel):
    age: int


def validate():
    return Form(age="old")


@pytest.mark.parametrize(
    "wait", [rpc.rpc_sync, lambda *call: rpc.remote(*call).to_here(), lambda *call: rpc.rpc_async(*call).wait()]
)
def test_an_extensions_exception_keeps_its_type(farcall_job, wait):
    error = raised_by(lambda: wait(1, validate))
    assert type(error) is pydantic.ValidationError
    assert error.errors()[0]["loc"] == ("age",)
    assert "Raised on worker 'worker1'" in error.__notes__[0]


class Registered(Exception):
    pass


copyreg.pickle(Registered, lambda error: (Registered, ("reduced",)))


def fail_registered():
    raise Registered("as raised")


def test_an_exceptions_reducer_from_copyreg_is_used(farcall_job):
    assert raised_by(lambda: rpc.rpc_sync(1, fail_registered)).args == ("reduced",)


def fail_while_handling():
    try:
        return 1 / 0
    except ZeroDivisionError:
        return int("x")


def test_the_context_survives_a_call_from_an_except_block(farcall_job):
    for wait in (rpc.rpc_sync, lambda *call: rpc.rpc_async(*call).wait(), lambda *call: rpc.remote(*call).to_here()):
        for worker in (0, 1):
            try:
                raise OSError
            except OSError:
                with pytest.raises(ValueError) as caught:
                    wait(worker, fail_while_handling)
            assert type(caught.value.__context__) is ZeroDivisionError
