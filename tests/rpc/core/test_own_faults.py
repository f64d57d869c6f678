"""A bug of farcall's, as it handles a frame, costs that frame's call and is not blamed on the peer."""

import pytest
from support import echo, eventually, owned_count

from farcall import rpc

pytestmark = pytest.mark.farcall(rpc_timeout=10)


def fail_once(part, method):
    target = getattr(rpc.api._get_current_rpc_agent(), part)

    def fail(*_):
        delattr(target, method)
        raise ZeroDivisionError

    setattr(target, method, fail)


@rpc.serial
class Counter:
    def read(self):
        return 1


@pytest.mark.parametrize("method", ["on_request", "_submit"])
def test_a_request_that_cannot_be_handled_fails_alone(farcall_job, method):
    counter = rpc.remote(1, Counter)
    counter.rpc_sync().read()
    rpc.rpc_sync(1, fail_once, ("callee", method))
    first, second = counter.rpc_async().read(), counter.rpc_async().read()
    with pytest.raises(rpc.RpcError, match="farcall itself failed on 'worker1'.*ZeroDivisionError"):
        first.wait()
    assert second.wait() == 1


def test_a_reply_that_cannot_be_handled_fails_alone_and_leaks_nothing(farcall_job):
    fail_once("references", "receive")
    with pytest.raises(rpc.RpcError, match="farcall itself failed as it read the reply"):
        rpc.rpc_async(1, rpc.RRef, (1,)).wait()
    assert rpc.rpc_sync(1, echo, (1,)) == 1
    assert eventually(lambda: rpc.rpc_sync(1, owned_count) == 0)
