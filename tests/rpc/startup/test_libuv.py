"""The store, with and without libuv."""

import pytest
import torch.distributed as dist

from farcall.rpc.startup import store


def uses_libuv(torch_has_it=True):
    """Whether farcall's store asked for it. From 2.16 torch has no other kind, so the store itself cannot say."""
    real = dist.TCPStore
    granted = set()

    def tcp_store(*args, use_libuv, **options):
        if use_libuv and not torch_has_it:
            raise dist.DistStoreError("use_libuv was requested but PyTorch was built without libuv support")
        granted.add(use_libuv)
        return real(*args, use_libuv=use_libuv, **options)

    dist.TCPStore = tcp_store
    served = store.StandaloneStore("127.0.0.1", 0)
    assert store.OpenStore(served.location, host=False).is_standalone()
    served.close()
    (is_libuv,) = granted
    return is_libuv


def uses_libuv_on_a_torch_that_lacks_it():
    return uses_libuv(torch_has_it=False)


@pytest.mark.parametrize(("setting", "expected"), [("1", True), ("0", False)])
def test_the_store_obeys_the_variable(processes, setting, expected):
    assert processes.start(uses_libuv, USE_LIBUV=setting).result() is expected


def test_the_store_works_on_a_torch_without_libuv(processes):
    assert processes.start(uses_libuv_on_a_torch_that_lacks_it).result() is False
