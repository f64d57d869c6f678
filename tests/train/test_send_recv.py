"""`remote_send` and `remote_recv`."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import at_every_point, ctrl_c, eventually

from farcall import rpc
from farcall.rpc import hooks
from farcall.train import autograd, remote_recv, remote_send, send_recv
from farcall.train.engine.inboxes import TensorInboxes


def send_to_worker0(*values):
    for value in values:
        remote_send(torch.tensor(value), "worker0")
    remote_send(torch.tensor(0), "worker0", tag="done")


@pytest.mark.farcall_ranks(2, faults={"messages_to_reorder": ["PYTHON_CALL"]})
def test_each_tag_keeps_its_order_and_the_sender_may_reuse_the_tensor():
    if rpc.get_rank() == 0:
        buffer = torch.zeros(10_000)
        for index in range(40):
            remote_send(buffer.fill_(index), 1, tag=index % 2)
        remote_send(torch.eye(2, dtype=torch.int8), 1, tag="other")
    else:
        assert torch.equal(remote_recv(0, "other"), torch.eye(2, dtype=torch.int8))
        for tag in (1, 0):
            assert [remote_recv(0, tag).unique().item() for _ in range(20)] == list(range(tag, 40, 2))


@pytest.mark.farcall_ranks(2)
def test_the_context_travels_with_the_tensor():
    if rpc.get_rank() == 1:
        remote_send(remote_recv(0), 0)
        with autograd.context():
            remote_send(remote_recv(0).mul_(3), 0)
        return
    x = torch.tensor([1.0, 2.0], requires_grad=True)
    for factor in (2, 18):
        with autograd.context() as context_id:
            remote_send(x, 1)
            autograd.backward(context_id, [remote_recv(1).square().sum()])
            assert torch.equal(autograd.get_gradients(context_id)[x], factor * x)


class Unreadable:
    def __reduce__(self):
        return int, ("not a number",)


def test_failures_cost_no_later_tensor(farcall_job):
    with pytest.raises(rpc.RpcTimeoutError, match="tag 0 from 'worker0'"):
        remote_recv("worker0", timeout=0.01)
    with pytest.raises(TypeError, match="takes a tensor"):
        remote_send([1], "worker0")

    class Tagged(torch.Tensor):
        def clone(self):
            return self

    unsendable = torch.ones(1).as_subclass(Tagged)
    unreadable = torch.ones(1).as_subclass(Tagged)
    unsendable.extra = rpc.Future()
    unreadable.extra = Unreadable()
    with pytest.raises(rpc.SerializationError):
        remote_send(unsendable, "worker0")
    remote_send(unreadable, "worker0")
    remote_send(torch.tensor(5), "worker0")
    with pytest.raises(rpc.RpcError, match="did not arrive"):
        remote_recv("worker0")
    assert remote_recv("worker0", device="cpu").item() == 5


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupted_send_costs_no_later_tensor(farcall_job):
    remote_send(torch.tensor(1), "worker1", tag="first")
    assert at_every_point(lambda: remote_send(torch.tensor(1), "worker1", tag="first"), ctrl_c) > 10
    remote_send(torch.tensor(2), "worker1")
    assert rpc.rpc_sync("worker1", remote_recv, ("worker0",), {"timeout": 10}).item() == 2


def test_a_lost_worker_s_tensors_are_received_and_then_its_loss(farcall_job):
    rpc.rpc_sync("worker1", send_to_worker0, (1, 2))
    remote_recv("worker1", "done")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(remote_recv, "worker1", "never")
        farcall_job.kill("worker1")
        assert isinstance(waiting.exception(), rpc.WorkerLostError)
    assert [remote_recv("worker1").item() for _ in range(2)] == [1, 2]
    with pytest.raises(rpc.WorkerLostError, match="worker1"):
        remote_recv("worker1")
    with pytest.raises(rpc.WorkerLostError, match="worker1"):
        remote_send(torch.ones(1), "worker1")


def test_a_replacement_starts_afresh_in_both_directions(farcall_job):
    remote_send(torch.tensor(1), "worker1")
    rpc.rpc_sync("worker1", send_to_worker0, (1, 2))
    remote_recv("worker1", "done")
    farcall_job.restart("worker1")
    remote_send(torch.tensor(3), "worker1")
    assert rpc.rpc_sync("worker1", remote_recv, ("worker0",)).item() == 3
    rpc.rpc_sync("worker1", send_to_worker0, (4,))
    assert remote_recv("worker1").item() == 4


def test_a_lost_worker_s_empty_inbox_is_forgotten(farcall_job):
    rpc.rpc_sync("worker1", send_to_worker0)
    remote_recv("worker1", "done")
    farcall_job.kill("worker1")
    eventually(lambda: not hooks.state(TensorInboxes)._inboxes)
    with pytest.raises(rpc.WorkerLostError, match="worker1"):
        remote_recv("worker1")


def test_receiving_into_a_tensor_is_named():
    with pytest.raises(TypeError, match=r"tensor = remote_recv\(source\)"):
        remote_recv(torch.ones(1), 1)


MIB = 1 << 20
small_limit = pytest.mark.farcall(world_size=3, max_unreceived_bytes=20 * MIB)


def fill(size, fitting, to="worker0"):
    """Send that many tensors, and return the error of the next."""
    tensor = torch.zeros(size, dtype=torch.uint8)
    for _ in range(fitting):
        remote_send(tensor, to)
    with pytest.raises(rpc.RpcTimeoutError) as caught:
        remote_send(tensor, to, timeout=0.5)
    return str(caught.value)


@small_limit
@pytest.mark.parametrize(("size", "fitting"), [(MIB, 19), (6 * MIB, 3), (21 * MIB, 0)])
def test_a_sender_stops_at_the_limit_and_names_it(farcall_job, size, fitting):
    assert "max_unreceived_bytes" in fill(size, fitting, "worker1")


@small_limit
def test_an_answer_that_comes_late_does_not_give_the_same_room_twice(farcall_job, monkeypatch):
    on_answer = send_recv._TensorOutbox._on_answer
    answers = []
    monkeypatch.setattr(send_recv._TensorOutbox, "_on_answer", lambda *args: answers.append(args))
    remote_send(torch.zeros(MIB, dtype=torch.uint8), "worker1")
    eventually(lambda: answers)
    remote_send(torch.zeros(18 * MIB, dtype=torch.uint8), "worker1")
    on_answer(*answers[0])
    assert "max_unreceived_bytes" in fill(MIB, 0, "worker1")


@small_limit
def test_the_limit_is_for_all_senders_together(farcall_job):
    rpc.rpc_sync("worker1", fill, (6 * MIB, 3))
    assert "max_unreceived_bytes" in rpc.rpc_sync("worker2", fill, (6 * MIB, 0))


def send_large(tag):
    remote_send(torch.zeros(6 * MIB, dtype=torch.uint8), "worker0", tag)


def waiting_senders():
    return sum(len(inbox.asking) for inbox in list(hooks.state(TensorInboxes)._inboxes.values()))


def start_blocked_send():
    rpc.rpc_sync("worker1", fill, (6 * MIB, 3))
    eventually(lambda: waiting_senders() == 0)
    blocked = rpc.rpc_async("worker1", send_large, (0,))
    eventually(waiting_senders)
    return blocked


@small_limit
def test_a_waiting_sender_goes_on_once_there_is_room(farcall_job):
    blocked = start_blocked_send()
    remote_recv("worker1")
    blocked.wait()


@small_limit
def test_a_tensor_that_a_receiver_waits_for_passes_the_limit_and_a_blocked_send(farcall_job):
    blocked = start_blocked_send()
    wanted = rpc.rpc_async("worker1", send_large, ("wanted",))
    remote_recv("worker1", "wanted", timeout=10)
    assert waiting_senders() == 1
    for _ in range(4):
        remote_recv("worker1")
    rpc.wait_all([blocked, wanted])


def send_what_cannot_be_pickled():
    class Tagged(torch.Tensor):
        def clone(self):
            return self

    tensor = torch.zeros(18 * MIB, dtype=torch.uint8).as_subclass(Tagged)
    tensor.extra = rpc.Future()
    remote_send(tensor, "worker0")


@small_limit
def test_a_send_that_fails_gives_its_room_back(farcall_job):
    with pytest.raises(rpc.SerializationError):
        rpc.rpc_sync("worker1", send_what_cannot_be_pickled)
    rpc.rpc_sync("worker2", send_large, (0,), timeout=10)


@small_limit
def test_a_waiting_sender_hears_of_the_receiver_s_loss(farcall_job):
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(remote_send, torch.zeros(21 * MIB, dtype=torch.uint8), "worker1")
        eventually(lambda: rpc.rpc_sync("worker1", waiting_senders))
        farcall_job.kill("worker1")
        assert isinstance(sending.exception(), rpc.WorkerLostError)


def test_sparse_and_expanded_tensors_are_sent(farcall_job):
    for tensor in (torch.eye(3).to_sparse(), torch.ones(1).expand(3)):
        remote_send(tensor, "worker0")
        assert torch.equal(remote_recv("worker0").mul_(2).to_dense(), 2 * tensor.to_dense())


class InterruptedTensor(torch.Tensor):
    def __reduce_ex__(self, protocol):
        signal.raise_signal(signal.SIGUSR1)


def test_a_handler_that_sends_and_raises_costs_no_later_tensor(farcall_job):
    def send_and_raise(*_):
        remote_send(torch.tensor(1), "worker1")
        raise TimeoutError

    previous = signal.signal(signal.SIGUSR1, send_and_raise)
    try:
        with pytest.raises(TimeoutError):
            remote_send(torch.ones(1).as_subclass(InterruptedTensor), "worker1", tag="other")
    finally:
        signal.signal(signal.SIGUSR1, previous)
    remote_send(torch.tensor(2), "worker1")
    assert [rpc.rpc_sync("worker1", remote_recv, ("worker0",), {"timeout": 10}).item() for _ in range(2)] == [1, 2]
