"""Gradients stay on the GPU, whichever way the device map goes."""

import threading

import pytest
import torch
from on_gpu import counted, full, job, keep_busy, kept, on, on_a_side_stream, only_on_standin, value_of
from torch.testing._internal.two_tensor import TwoTensor

from farcall import rpc
from farcall.rpc import streams
from farcall.train import DistributedOptimizer, RemoteModule, autograd
from farcall.train.engine import contexts

pytestmark = pytest.mark.cuda
one_way = {"to": ["worker1"], "devices": [0]}


class Slow(torch.autograd.Function):
    """A reader that does not follow the stream of its backward sees zeros."""

    @staticmethod
    def forward(node, tensor):
        return tensor + 0

    @staticmethod
    def backward(node, gradient):
        late = torch.zeros_like(gradient)
        keep_busy(0.1)
        return late.add_(gradient)


def squared(tensor):
    return Slow.apply(tensor).square()


def back_from_the_caller(x, context):
    autograd.backward(context, [on(1, squared, Slow.apply(x)).sum()])


def back_past_a_skip(x, context):
    hidden = Slow.apply(x)
    autograd.backward(context, [(on(1, squared, hidden) + on(0, squared, hidden) - hidden.square()).sum()])


def back_from_the_callee(x, context):
    rpc.remote(1, lambda got: squared(got).sum(), (x,)).backward(context)


def gradient_by(backward):
    x = full(3).requires_grad_()
    with autograd.context() as context:
        backward(x, context)
        return autograd.get_gradients(context)[x]


WAYS = (back_from_the_caller, back_past_a_skip, back_from_the_callee)


@pytest.mark.parametrize(
    "call_streams", [pytest.param(each, marks=job(call_streams=each, **one_way)) for each in (False, True)]
)
def test_gradients_are_right_on_any_stream(farcall_job, call_streams):
    for backward in WAYS:
        gradient = gradient_by(backward)
        assert value_of(gradient) == 6
        assert gradient.is_cuda
        assert on_a_side_stream(lambda backward: value_of(gradient_by(backward)), backward) == 6


@only_on_standin
@job(backend="tensorpipe", **one_way)
def test_gradients_never_pass_through_the_host(farcall_job):
    gradient_by(back_from_the_caller)  # The trial of the route does use the host.
    for worker in (0, 1):
        cost = counted(lambda: list(map(gradient_by, WAYS)), worker)
        assert cost["bytes_to_host"] == 0


class Scale(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.factor = torch.nn.Parameter(torch.ones(1 << 14))

    def forward(self, tensor):
        return tensor * Slow.apply(self.factor)


class SlowSGD(torch.optim.SGD):
    def step(self):
        keep_busy(0.1)
        super().step()


def losses_of_training():
    first = Scale().cuda()
    second = RemoteModule("worker1/cuda:0", Scale)
    optimizer = DistributedOptimizer(SlowSGD, [rpc.RRef(first.factor), *second.remote_parameters()], lr=0.5)
    losses = []
    for _ in range(3):
        with autograd.context() as context:
            losses.append(second(first(full(1, 1 << 14))))
            autograd.backward(context, [losses[-1].sum()])
            optimizer.step(context)
    return list(map(value_of, losses))


@job(call_streams=True, **one_way)
def test_a_step_follows_the_backward_pass_and_the_next_forward_pass_follows_it(farcall_job):
    assert on_a_side_stream(losses_of_training) == [1, 1 / 4, 1 / 16]


class Late(torch.autograd.Function):
    """Its backward gives a pass that runs on several threads the time to get ahead of it."""

    @staticmethod
    def forward(node, tensor):
        return tensor.clone()

    @staticmethod
    def backward(node, gradient):
        threading.Event().wait(0.1)
        return gradient


def weigh_on_gpu(tensor):
    weight = kept.setdefault("weight", full(3, 1).requires_grad_())
    return Late.apply(tensor.cuda() * weight).cpu()


@pytest.mark.farcall(rpc_timeout=20)
def test_a_graph_on_both_cpu_and_gpu_does_not_hang_the_pass(farcall_job):
    x = torch.ones(1, requires_grad=True)
    with autograd.context() as context:
        autograd.backward(context, [on(1, weigh_on_gpu, on(1, weigh_on_gpu, x))])
        assert autograd.get_gradients(context)[x] == 9


@job()
def test_a_parameter_may_be_a_subclass_that_wraps_others(farcall_job):
    parameter = torch.nn.Parameter(TwoTensor(full(1, 4), full(2, 4)))
    with autograd.context() as context_id:
        autograd.backward(context_id, [parameter.square().sum()])
        gradient = autograd.get_gradients(context_id)[parameter]
    assert (value_of(gradient.a), value_of(gradient.b)) == (2, 4)


@job()
def test_the_memory_of_a_sparse_gradient_is_protected_on_the_stream_that_keeps_it(farcall_job, monkeypatch):
    recorded = []
    monkeypatch.setattr(streams, "record_stream", lambda tensor, _: recorded.append(tensor.data_ptr()))
    gradient = torch.sparse_coo_tensor(
        torch.zeros(1, 1, dtype=torch.long).cuda(), full(3, 1), (4,), check_invariants=False
    )
    leaf = full(1, 4).requires_grad_()
    with autograd.context():
        contexts.current().graph.keep([leaf], [gradient])
    assert {gradient._indices().data_ptr(), gradient._values().data_ptr()} <= set(recorded)
