"""A bug of farcall's, as it handles a frame, costs that frame's call and is not blamed on the peer."""

import operator

import pytest
from support import echo

from farcall import rpc

pytestmark = pytest.mark.farcall(rpc_timeout=10, check_leaks=False)


def fail_once(part, method):
    target = operator.attrgetter(part)(rpc.api._get_current_rpc_agent())

    def fail(*_):
        delattr(target, method)
        raise ZeroDivisionError

    setattr(target, method, fail)


@rpc.serial
class Counter:
    def read(self, _=None):
        return 1


@pytest.mark.parametrize("place", [("control.ledger", "receive"), ("extensions", "get")])
def test_a_request_that_cannot_be_handled_fails_alone(farcall_job, place):
    counter = rpc.remote(1, Counter)
    counter.rpc_sync().read()
    rpc.rpc_sync(1, fail_once, place)
    first = counter.rpc_async().read(rpc.remote(1, int))
    second = counter.rpc_async().read()
    with pytest.raises(rpc.RpcError, match="farcall itself failed on 'worker1'.*ZeroDivisionError"):
        first.wait()
    assert second.wait() == 1


def test_a_reply_that_cannot_be_handled_fails_alone(farcall_job):
    fail_once("control.ledger", "receive")
    with pytest.raises(rpc.RpcError, match="farcall itself failed as it read the reply"):
        rpc.rpc_async(1, rpc.RRef, (1,)).wait()
    assert rpc.rpc_sync(1, echo, (1,)) == 1
