import socket
import sys

import psutil
import pytest
from support import run_script

from farcall import rpc
from farcall.backends.net.interfaces import interfaces


def test_a_job_runs_without_fcntl_and_so_without_ioctls(tmp_path):
    source = """
        import sys

        sys.modules["fcntl"] = sys.modules["termios"] = None

        import torch
        from farcall import rpc

        if __name__ == "__main__":
            with rpc.start_workers(["other"]):
                (weights := rpc.Latest()).publish(torch.ones(1 << 20))
                print(rpc.rpc_sync("other", lambda: weights.get()[1]).sum(), rpc.hooks.advertised_address())
    """
    done = run_script(tmp_path, source, TP_SOCKET_IFNAME="lo")
    assert done.stdout == "tensor(1048576.) 127.0.0.1\n", done.stderr


def test_a_free_threaded_python_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "abiflags", "t")
    with pytest.raises(NotImplementedError, match="free-threaded Python"):
        rpc.init_rpc("alone", rank=0, world_size=1, init_method="tcp://127.0.0.1:1")


def test_the_interfaces_are_those_that_psutil_finds():
    families = socket.AF_INET, socket.AF_INET6
    expected = {
        name: {each.address for each in addresses if each.family in families and "%" not in each.address}
        for name, addresses in psutil.net_if_addrs().items()
    }
    assert {name: set(addresses) for name, addresses in interfaces().items()} == expected
