"""Gradients across workers, checked against the same graph in one process."""

import random
import threading
import time
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from farcall import rpc
from farcall.rpc import hooks
from farcall.train import autograd
from farcall.train.engine import contexts, graph

WORKERS = ["worker0", "worker1", "worker2"]
three_workers = pytest.mark.farcall(world_size=3)

runs = Counter()
kept = {}
entered = threading.Event()
proceed = threading.Event()


def leaf(*values):
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def gradient(context_id, tensor):
    return autograd.get_gradients(context_id)[tensor].tolist()


def on(worker, function, *args):
    return rpc.rpc_sync(worker, function, args)


def live_contexts():
    return list(hooks.state(contexts.Contexts).live)


def wait_until_no_contexts():
    """A release has no reply to wait for."""
    deadline = time.monotonic() + 10
    while live_contexts() and time.monotonic() < deadline:
        time.sleep(0.002)
    return live_contexts()


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(node, tensor, name):
        node.label = name
        return tensor.clone()

    @staticmethod
    def backward(node, gradient):
        runs[node.label] += 1
        return gradient, None


def take_runs():
    taken = dict(runs)
    runs.clear()
    return taken


# A program is a list of steps. Each adds to a list of values, which starts as the arguments.


def random_program(rng, inputs, depth):
    steps = []
    count = inputs
    for _ in range(rng.randint(2, 6)):
        kind = rng.choice(["weigh", "add", "multiply", *(["sync", "async", "remote"] if depth else [])])
        if kind in ("weigh", "add", "multiply"):
            steps.append((kind, rng.randrange(count), rng.randrange(count), rng.getrandbits(60)))
            count += 1
        else:
            arguments = [rng.randrange(count) for _ in range(rng.randint(1, 3))]
            inner = random_program(rng, len(arguments), depth - 1)
            steps.append((kind, rng.choice(WORKERS), arguments, inner))
            count += len(inner[1])
    return steps, [rng.randrange(count // 2, count) for _ in range(rng.randint(1, 2))]


def own_weights():
    return kept.setdefault("weights", {name: leaf(0.5 + rank, -0.7) for rank, name in enumerate(WORKERS)})


def evaluate(program, values, worker, distributed):
    steps, outputs = program
    values = list(values)
    for kind, first, second, detail in steps:
        if kind == "weigh":
            values.append(Counted.apply(values[first] * own_weights()[worker], detail).tanh())
        elif kind in ("add", "multiply"):
            operation = torch.add if kind == "add" else torch.mul
            values.append(Counted.apply(operation(values[first], values[second]), detail).sin())
        else:
            args = (detail, [values[index] for index in second], first, distributed)
            if not distributed:
                values += evaluate(*args)
            elif kind == "sync":
                values += rpc.rpc_sync(first, evaluate, args)
            elif kind == "async":
                values += rpc.rpc_async(first, evaluate, args).wait()
            else:
                values += rpc.remote(first, evaluate, args).to_here()
    return [values[index] for index in outputs]


def treat_all_tensors_as_large():
    graph._COPY_BYTES = 0


def outcome(context_id):
    found = autograd.get_gradients(context_id) if context_id in live_contexts() else {}
    return found.get(own_weights()[rpc.get_worker_info().name]), take_runs()


@three_workers
def test_random_graphs_have_the_gradients_of_one_process_and_run_each_node_once(farcall_job):
    for seed in range(100):
        if seed == 50:
            on("worker1", treat_all_tensors_as_large)
        program = random_program(random.Random(seed), 2, depth=2)
        inputs = [leaf(0.3, -1.1), leaf(0.9, 0.2)]
        take_runs()
        loss = sum(evaluate(program, inputs, "worker0", False)).sum()
        expected = torch.autograd.grad(loss, [*inputs, *own_weights().values()], allow_unused=True)
        expected_runs = take_runs()
        with autograd.context() as context_id:
            autograd.backward(context_id, [sum(evaluate(program, inputs, "worker0", True)).sum()])
            weights, counts = zip(*[on(worker, outcome, context_id) for worker in WORKERS], strict=True)
            found = [*map(autograd.get_gradients(context_id).get, inputs), *weights]
        torch.testing.assert_close(found, list(expected), msg=lambda text, seed=seed: f"seed {seed}: {text}")
        assert sum(map(Counter, counts), Counter()) == expected_runs, seed
    assert [on(worker, wait_until_no_contexts) for worker in WORKERS] == [[], [], []]


def counted_sine(tensor, name):
    return Counted.apply(tensor, name).sin() / 50


@three_workers
def test_a_deep_chain_of_skip_connections_runs_each_node_once(farcall_job):
    def chain(call):
        value = x
        for layer in range(150):
            value = Counted.apply(value + call(WORKERS[1 + layer % 2], counted_sine, value, layer), -1 - layer)
        return value.sum()

    x = leaf(0.1, 0.2)
    (expected,) = torch.autograd.grad(chain(lambda _, function, *args: function(*args)), x)
    take_runs()
    with autograd.context() as context_id:
        autograd.backward(context_id, [chain(on)])
        assert gradient(context_id, x) == pytest.approx(expected.tolist())
    assert sum((Counter(on(worker, take_runs)) for worker in WORKERS), Counter()) == Counter(range(-150, 150))


def test_a_plain_chain_takes_one_call_for_its_backward_pass(farcall_job, monkeypatch):
    x = leaf(1, 2)
    calls = []
    call = rpc.rpc_sync
    with autograd.context() as context_id:
        loss = on("worker1", torch.square, x * 3).sum()
        monkeypatch.setattr(rpc, "rpc_sync", lambda *args: calls.append(args) or call(*args))
        monkeypatch.delattr(rpc, "rpc_async")
        autograd.backward(context_id, [loss])
        monkeypatch.undo()
        assert gradient(context_id, x) == [18, 36]
    assert len(calls) == 1


def test_an_unused_result_keeps_its_graph_for_a_later_pass(farcall_job):
    x = leaf(1, 2)
    with autograd.context() as context_id:
        first = on("worker1", torch.square, x)
        second = on("worker1", torch.pow, x, 3)
        autograd.backward(context_id, [first.sum()])
        assert gradient(context_id, x) == [2, 4]
        autograd.backward(context_id, [second.sum()])
        assert gradient(context_id, x) == [5, 16]
    assert x.grad is None


def test_the_graph_is_freed_unless_retained(farcall_job):
    x = leaf(1, 2)
    with autograd.context() as context_id:
        loss = on("worker1", torch.square, x).sum()
        autograd.backward(context_id, [loss], retain_graph=True)
        autograd.backward(context_id, [loss])
        assert gradient(context_id, x) == [4, 8]
        with pytest.raises(RuntimeError, match="a second time"):
            autograd.backward(context_id, [loss])


@pytest.mark.parametrize("repeats", [1, 10_000])
def test_sent_and_received_tensors_may_change_in_place(farcall_job, repeats):
    x = leaf(*[-1, 2] * repeats)
    with autograd.context() as context_id:
        sent = x * 2
        received = on("worker1", torch.relu_, sent)
        sent.mul_(100)
        autograd.backward(context_id, [received.mul_(3).sum(), sent.sum()])
        assert gradient(context_id, x) == [200, 206] * repeats


def test_a_leaf_frozen_after_the_forward_pass_gets_no_gradient(farcall_job):
    for skip in (0, 1):
        x = leaf(2)
        frozen = leaf(3)
        with autograd.context() as context_id:
            result = on("worker1", torch.mul, x, frozen)
            frozen.requires_grad_(False)
            autograd.backward(context_id, [result + x if skip else result])
            assert [each.item() for each in autograd.get_gradients(context_id).values()] == [3 + skip]


def test_hooks_fire_once_with_the_whole_gradient(farcall_job):
    x = leaf(1)
    seen = []
    x.register_hook(lambda gradient: gradient.clamp(max=100))
    with autograd.context() as context_id:
        shared = x * 10
        received = on("worker1", torch.mul, shared, 2)
        for tensor in (shared, received):
            tensor.register_hook(lambda gradient: seen.append(gradient.item()))
        autograd.backward(context_id, [(received * 3 + on("worker1", torch.mul, shared, 4) + x).sum()])
        assert gradient(context_id, x) == [100]
    assert seen == [3, 10]


def keep_and_apply(module, tensor):
    assert all(type(each) is nn.Parameter and each.is_leaf for each in module.parameters())
    kept["module"] = module
    return module(tensor)


def apply_kept(tensor):
    return kept["module"](tensor)


def kept_bias_gradient(context_id):
    return gradient(context_id, kept["module"].bias)


def test_a_module_sent_in_a_context_returns_gradients_and_outlives_it(farcall_job):
    module = nn.Linear(2, 1).double()
    x = leaf(3, 4)
    with autograd.context() as context_id:
        autograd.backward(context_id, [on("worker1", keep_and_apply, module, x).sum() + module(x).sum()])
        assert gradient(context_id, module.weight) == [[6, 8]]
    with autograd.context() as context_id:
        autograd.backward(context_id, [on("worker1", apply_kept, x).sum()])
        assert on("worker1", kept_bias_gradient, context_id) == [1]
        assert list(autograd.get_gradients(context_id)) == [x]


@rpc.functions.async_execution
def square_elsewhere(tensor):
    future = rpc.rpc_async("worker2", torch.square, (tensor,))
    return future.then(lambda done: {"result": (on("worker0", torch.neg, done.wait()),)})


async def double_elsewhere(tensor):
    return await rpc.remote("worker2", torch.mul, (tensor, 2))


@three_workers
def test_gradients_flow_through_callbacks_and_coroutines(farcall_job):
    x = leaf(1, 2)
    with autograd.context() as context_id:
        (negated,) = on("worker1", square_elsewhere, x)["result"]
        rpc.remote("worker2", torch.sum, (on("worker1", double_elsewhere, negated),)).backward(context_id)
        assert gradient(context_id, x) == [-4, -8]


def weigh(tensor):
    return tensor * own_weights()["worker1"]


def weight_gradient(context_id):
    return gradient(context_id, own_weights()["worker1"])


def test_concurrent_contexts_over_shared_parameters_stay_apart(farcall_job):
    shared = leaf(1, 1)
    together = threading.Barrier(4)

    def train(scale):
        for repeat in range(10):
            with autograd.context() as context_id:
                hidden = shared * scale
                loss = (on("worker1", weigh, hidden) + (hidden * 0 if repeat % 2 else 0)).sum()
                together.wait(20)
                autograd.backward(context_id, [loss])
                assert on("worker1", weight_gradient, context_id) == [scale, scale]
                assert gradient(context_id, shared) == pytest.approx([1.5 * scale, -0.7 * scale])

    on("worker1", own_weights)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(train, [1, 2, 3, 4]))


class Broken(torch.autograd.Function):
    @staticmethod
    def forward(node, tensor, how):
        node.how = how
        return tensor.clone()

    @staticmethod
    def backward(node, gradient):
        if node.how == "raise":
            raise KeyError("broken backward")
        if node.how == "wait":
            on("worker0", enter)
            proceed.wait(30)
        return None, None


def broken(tensor, how):
    return Broken.apply(tensor, how)


def enter():
    entered.set()


@three_workers
@pytest.mark.parametrize("skip", [False, True])
def test_a_remote_error_arrives_as_itself_and_the_context_is_released(farcall_job, skip):
    x = leaf(1)
    with pytest.raises(KeyError, match="broken backward"), autograd.context() as context_id:
        result = on("worker1", on, "worker2", broken, x, "raise")
        autograd.backward(context_id, [(result + x if skip else result).sum()])
    assert [on(worker, wait_until_no_contexts) for worker in WORKERS] == [[], [], []]


def test_a_gradient_of_none_does_not_hang_the_pass(farcall_job):
    x = leaf(1)
    with autograd.context() as context_id:
        hidden = x * 2
        autograd.backward(context_id, [(on("worker1", broken, hidden, "none") + hidden).sum()])
        assert gradient(context_id, x) == [2]


@three_workers
def test_a_loss_in_the_middle_of_a_pass_raises_and_frees_the_workers_beyond(farcall_job):
    x = leaf(1)
    entered.clear()
    with ThreadPoolExecutor(1) as pool, autograd.context() as context_id:
        result = on("worker1", relay_then_break, x) + x
        killed = pool.submit(lambda: entered.wait(30) and farcall_job.kill("worker1"))
        with pytest.raises(rpc.WorkerLostError, match="worker1"):
            autograd.backward(context_id, [result.sum()])
        killed.result()
    assert on("worker2", wait_until_no_contexts) == []


def relay_then_break(tensor):
    return broken(on("worker2", torch.neg, tensor), "wait")


def test_a_replacement_is_not_taken_for_the_worker_that_had_the_graph(farcall_job):
    x = leaf(1)
    with autograd.context() as context_id:
        result = on("worker1", torch.square, x)
        farcall_job.restart("worker1")
        on("worker1", torch.neg, x)
        with pytest.raises(rpc.WorkerLostError, match="worker1"):
            autograd.backward(context_id, [result.sum()])


def open_a_context_for_good():
    autograd.context().__enter__()
    return on("worker2", live_contexts)


@three_workers
def test_a_context_is_released_when_its_creator_is_lost(farcall_job):
    assert len(on("worker1", open_a_context_for_good)) == 1
    farcall_job.kill("worker1")
    assert on("worker2", wait_until_no_contexts) == []


@pytest.mark.farcall(faults={"messages_to_delay": {"PYTHON_CALL": 0.2}})
def test_a_call_that_arrives_after_the_release_does_not_bring_the_context_back(farcall_job):
    with autograd.context():
        late = rpc.rpc_async("worker1", live_contexts)
    assert late.wait() == []


def test_a_released_context_holds_no_tensors(farcall_job):
    with autograd.context() as context_id:
        x = leaf(1)
        autograd.backward(context_id, [(on("worker1", torch.square, x) + x).sum()])
        freed = threading.Semaphore(0)
        weakref.finalize(x, freed.release)
        weakref.finalize(autograd.get_gradients(context_id)[x], freed.release)
    del x
    assert freed.acquire(timeout=10)
    assert freed.acquire(timeout=10)


def test_mistakes_are_named(farcall_job):
    with autograd.context():
        stale = on("worker1", torch.square, leaf(1, 2))
    with autograd.context() as context_id:
        with pytest.raises(rpc.RpcError, match=r"Call detach\(\)"):
            autograd.backward(context_id, [stale.sum()])
        with pytest.raises(RuntimeError, match="is not a scalar"):
            autograd.backward(context_id, [stale])
        with pytest.raises(TypeError, match=r"\[loss\]"):
            autograd.backward(context_id, stale.sum())
    with pytest.raises(rpc.RpcError, match=f"Could not find autograd context with id: {context_id}"):
        autograd.get_gradients(context_id)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_calls_work_in_a_context_while_gradients_are_off(farcall_job, mode):
    x = leaf(3)
    with autograd.context(), mode():
        assert on("worker1", torch.square, x).tolist() == [9]


def has_gradients_and_calls_on(tensor):
    return torch.is_grad_enabled(), rpc.rpc_sync(0, torch.mul, (tensor, leaf(2)))


def sends():
    return sum(len(each.graph._stubs) for each in hooks.state(contexts.Contexts).live.values())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_with_gradients_off_links_nothing(farcall_job, mode):
    x = leaf(3)
    with autograd.context() as context_id:
        with mode():
            had_gradients, product = rpc.rpc_sync(1, has_gradients_and_calls_on, (x,))
            fetched = rpc.remote(1, torch.square, (x,)).to_here()
        assert not fetched.requires_grad
        assert had_gradients
        assert sends() == 0
        assert rpc.rpc_sync(1, sends) == 0
        autograd.backward(context_id, [x * product * fetched])
        assert gradient(context_id, x) == [54]
        assert len(autograd.get_gradients(context_id)) == 1


@rpc.functions.async_execution
def square_and_finish_with_gradients_off(tensor):
    result = tensor.square()
    future = rpc.Future()
    threading.Timer(0.01, torch.no_grad()(future.set_result), (result,)).start()
    return future


def test_a_reply_is_linked_whatever_mode_it_is_sent_in(farcall_job):
    x = leaf(3)
    with autograd.context() as context_id:
        autograd.backward(context_id, [rpc.rpc_sync(1, square_and_finish_with_gradients_off, (x,))])
        assert gradient(context_id, x) == [6]


def test_a_pass_that_waits_for_gradients_runs_all_nodes_on_its_own_thread(farcall_job):
    x = leaf(1)
    seen = []
    with autograd.context() as context_id:
        hidden = x * 2
        hidden.register_hook(lambda _: seen.append(torch.autograd.is_multithreading_enabled()))
        autograd.backward(context_id, [on("worker1", torch.square, hidden) + hidden])
    assert seen == [False]
    assert torch.autograd.is_multithreading_enabled()


def test_swapped_backward_arguments_are_named():
    with pytest.raises(TypeError, match="id comes first"):
        autograd.backward([leaf(1)], 7)
