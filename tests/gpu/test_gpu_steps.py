"""A copy of parameters on a side stream stays in order with the steps on the default stream."""

import pytest
import torch
from on_gpu import full, job, keep_busy, on, on_a_side_stream, value_of

from farcall import rpc
from farcall.train import DistributedOptimizer, autograd

pytestmark = pytest.mark.cuda


class LateSGD(torch.optim.SGD):
    def step(self):
        keep_busy(self.param_groups[0]["delay"])
        super().step()


def start(delay):
    weight = full(0).requires_grad_()
    torch.cuda.synchronize()
    optimizer = DistributedOptimizer(LateSGD, [{"params": [rpc.RRef(weight)], "delay": delay}], lr=1)
    return weight, lambda: optimizer.step(lambda context: autograd.backward(context, [weight.sum()]))


@job()
def test_a_copy_follows_a_step_whose_kernels_still_run(farcall_job):
    weight, step = start(0.5)
    step()
    assert on_a_side_stream(on, 1, value_of, weight) == -1


@job()
def test_a_step_follows_a_copy_whose_kernels_still_run(farcall_job):
    weight, step = start(0)

    def send_late():
        keep_busy(0.5)
        return rpc.rpc_async(1, value_of, (weight,))

    copy = on_a_side_stream(send_late)
    step()
    assert copy.wait() == 0
