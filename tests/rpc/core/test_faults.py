import collections

import pytest
from support import echo
from test_references import is_freed

from farcall import rpc
from farcall.rpc.protocol import message_types

runs = collections.Counter()
CONTROL = ["RREF_FORK_REQUEST", "RREF_CHILD_ACCEPT", "RREF_USER_ACCEPT", "RREF_USER_DELETE", "SHUTDOWN", "MEMBERSHIP"]
ALL = sorted(message_types.NAMES)


def run_once(key):
    runs[key] += 1
    return key


def all_runs():
    return dict(runs)


@pytest.mark.parametrize(
    "",
    [
        pytest.param(marks=pytest.mark.farcall(world_size=3, faults=faults), id=name)
        for name, faults in {
            "failed": {"messages_to_fail": [*CONTROL, "PYTHON_RET"], "num_fail_sends": 2},
            "shuffled": {"messages_to_repeat": ALL, "messages_to_reorder": ALL, "seed": 1},
        }.items()
    ],
)
def test_calls_run_once_and_references_hold_under_faults(farcall_job):
    reads = [rpc.rpc_async(2, rpc.RRef.to_here, (rpc.remote(1, run_once, (key,)),)) for key in range(30)]
    assert rpc.wait_all(reads) == list(range(30))
    assert is_freed(1)
    assert rpc.rpc_sync(1, all_runs) == dict.fromkeys(range(30), 1)


@pytest.mark.farcall(faults={"messages_to_fail": ["SCRIPT_CALL", "PYTHON_REMOTE_CALL"], "num_fail_sends": 1})
def test_a_call_that_fails_to_send_is_never_retried(farcall_job):
    with pytest.raises(rpc.RpcError, match="not sent: Send attempt failed intentionally"):
        rpc.rpc_sync(1, run_once, (rpc.RRef(1),))
    with pytest.raises(rpc.RpcError, match="RRef creation.*not sent"):
        rpc.remote(1, run_once, (1,)).to_here()
    assert rpc.rpc_sync(1, all_runs) == {}


@pytest.mark.farcall(faults={"messages_to_delay": {"PYTHON_REMOTE_CALL": 0.2}})
def test_a_delayed_creation(farcall_job):
    ref = rpc.remote(1, echo, (1,))
    with pytest.raises(rpc.RpcTimeoutError):
        ref.to_here(0.01)
    assert ref.to_here() == 1
