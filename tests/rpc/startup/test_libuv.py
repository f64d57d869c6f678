"""The store, with and without libuv."""

import pytest
import torch.distributed as dist

from farcall.rpc.startup import store


def uses_libuv():
    served = store.StandaloneStore("127.0.0.1", 0)
    assert store.OpenStore(served.location, host=False).is_standalone()
    is_libuv = served._store.libuvBackend
    served.close()
    return is_libuv


def uses_libuv_on_a_torch_that_lacks_it():
    real = dist.TCPStore

    def without_libuv(*args, use_libuv=True, **options):
        if use_libuv:
            raise dist.DistStoreError("use_libuv was requested but PyTorch was built without libuv support")
        return real(*args, use_libuv=False, **options)

    dist.TCPStore = without_libuv
    return uses_libuv()


@pytest.mark.parametrize(("setting", "expected"), [("1", True), ("0", False)])
def test_the_store_obeys_the_variable(processes, setting, expected):
    assert processes.start(uses_libuv, USE_LIBUV=setting).result() is expected


def test_the_store_works_on_a_torch_without_libuv(processes):
    assert processes.start(uses_libuv_on_a_torch_that_lacks_it).result() is False
