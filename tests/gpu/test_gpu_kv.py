"""CUDA tensors in `rpc.kv`."""

import pytest
import torch
from support import eventually

from farcall import rpc
from farcall.tools.testing import die

pytestmark = pytest.mark.cuda


@pytest.mark.farcall_ranks(2)
def test_a_cuda_value_outlives_the_worker_that_held_it():
    if rpc.get_rank() == 0:
        rpc.kv.set("key", torch.full((3,), 7, device="cuda:0"))
        die()
    eventually(lambda: len(rpc.workers()) == 1, 60)
    value = rpc.kv.get("key")
    assert str(value.device) == "cuda:0"
    assert value.tolist() == [7, 7, 7]
