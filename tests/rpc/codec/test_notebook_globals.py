"""A function from a notebook sees the globals as they are at the call, and keeps its own state on the worker."""

import sys
import textwrap

import pytest
from support import set_event, until_started, wait_event

from farcall import rpc

PRELUDE = "import collections, dataclasses, functools, numpy as np, torch\n"


@pytest.fixture(autouse=True)
def fresh_notebook():
    scope = vars(sys.modules["__main__"])
    before = set(scope)
    yield
    for name in set(scope) - before:
        del scope[name]


def run(source):
    scope = vars(sys.modules["__main__"])
    exec(PRELUDE + textwrap.dedent(source), scope)
    return scope


def call(name, *args):
    return rpc.rpc_sync(1, vars(sys.modules["__main__"])[name], args)


CHANGES = [
    ("x = {'lr': [1.0]}", "x['lr'][0]", "x['lr'][0] = 0.1"),
    ("x = {1}", "sorted(x)", "x.add(2)"),
    ("x = torch.zeros(100_000)", "x.sum().item()", "x.numpy()[-1] = 1"),
    ("x = torch.zeros(4, 4)[:, 1]", "x.tolist()", "x.data[3] = 1"),
    ("x = torch.zeros(2, 3)", "x.shape", "x.t_()"),
    ("x = torch.eye(2).to_sparse()", "x.sum().item()", "x._values().mul_(2)"),
    ("x = np.zeros((4, 4))[::2]", "x.tolist()", "x[1, 1] = 1"),
    ("x = np.array([{}])", "x.tolist()", "x[0]['a'] = 1"),
    ("x = bytearray(2)", "x", "x[0] = 1"),
    ("x = torch.nn.Dropout()", "x.training", "x.eval()"),
    ("x = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(2, 2))", "x.bias.tolist()", "x.bias.data += 1"),
    ("x = torch.Generator()", "x.initial_seed()", "x.manual_seed(5)"),
    ("class X: rate = 1", "X.rate", "X.rate = 2"),
    ("class X: rate = 1\nclass Y(X): pass\nx = Y()", "x.rate", "X.rate = 2"),
    ("y = [1]\nclass X:\n  def get(self): return y[0]\nx = X()", "x.get()", "y[0] = 2"),
    ("y = [1]\nx = {'get': lambda: y[0]}", "x['get']()", "y[0] = 2"),
    ("y = [1]\n@torch.no_grad()\ndef x(): return y[0]", "x()", "y[0] = 2"),
    ("y = [1]\ndef x(given=y): return given[0]", "x()", "y[0] = 2"),
    ("def x(): pass\nx.rate = 1", "x.rate", "x.rate = 2"),
]


def test_a_change_in_place_is_seen(farcall_job):
    for before, expression, change in CHANGES:
        scope = run(f"{before}\ndef read(): return {expression}")
        assert call("read") == scope["read"](), before
        run(change)
        assert call("read") == scope["read"](), change


def test_a_change_that_is_undone_is_seen_twice(farcall_job):
    run("class Config: rate = 1\ntable = [1]\ndef first(): return Config.rate, table\ndef second(): return first()")
    call("first")
    run("Config.rate = table[0] = 2")
    call("second")
    run("Config.rate = table[0] = 1")
    assert call("first") == (1, [1])


def test_a_global_that_is_defined_later_is_seen(farcall_job):
    run("def read(): return late")
    with pytest.raises(NameError):
        call("read")
    run("late = 1")
    assert call("read") == 1


def test_what_the_worker_keeps_stays_when_another_global_changes(farcall_job):
    run("""
        config, log, count, model = {"step": 0}, [], 0, torch.nn.Linear(1, 1)
        model.bias.data.zero_()
        class Tally:
            total = 0
            def add(self): Tally.total += 1; return Tally.total, config["step"]
        @functools.cache
        def load(): return []
        def work(own=[]):
            global count
            count += 1
            for each in (log, own, load()): each.append(1)
            return count, len(log), len(own), len(load()), model.bias.data.add_(1).item(), *Tally().add()
    """)
    call("work")
    run("config['step'] = 7")
    assert call("work") == (2, 2, 2, 2, 2, 2, 7)


def test_a_changed_global_replaces_the_workers_copy(farcall_job):
    run("log = []\ndef note(): log.append('worker'); return log")
    call("note")
    run("log.append('home')")
    assert call("note") == ["home", "worker"]


class Arrival:
    count = 0

    def __reduce__(self):
        return arrive, ()


def arrive():
    Arrival.count += 1
    return Arrival()


def test_an_unchanged_global_is_sent_once(farcall_job):
    scope = run("config = {'step': 0}\ndef count(): return config, data.count")
    scope["data"] = Arrival()
    for step in (0, 0, 1, 2):
        scope["config"]["step"] = step
        assert call("count") == ({"step": step}, 1)


def test_a_global_with_farcalls_own_objects_counts_as_unchanged(farcall_job):
    run("""
        from farcall import rpc
        from farcall.train import RemoteModule
        @rpc.serial
        class Store: pass
        kept = [rpc.RRef(1), RemoteModule("worker1/cpu", torch.nn.Linear, (1, 1)), rpc.Queue(), Store()]
        def grow(): kept.append(1); return len(kept)
    """)
    assert [call("grow") for _ in range(3)] == [5, 6, 7]
    run("kept.clear()")
    call("grow")  # The worker's copy holds the references until it is replaced.


def test_a_changed_optimizer_still_steps_the_workers_model(farcall_job):
    run("""
        model = torch.nn.Linear(1, 1)
        model.bias.data.zero_()
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        def step():
            model.bias.grad = -torch.ones(1)
            optimizer.step()
            return model.bias.item()
    """)
    call("step")
    run("optimizer.param_groups[0]['lr'] = 10.0")
    assert call("step") == 11


def test_a_sentinel_stays_one_object(farcall_job):
    run("UNSET = object()\ndef first(): return UNSET is None\ndef second(given=UNSET): return given is UNSET")
    call("first")
    assert call("second")


class Delay:
    """Holds its message up on arrival, before the function that follows it is fetched."""

    def __reduce__(self):
        return wait_event, ("go on",)


def apply(_, function):
    return function()


@pytest.mark.parametrize("change", ["config['lr'] = 2; scale.mul_(2); grid += 1", "config = scale = None; del grid"])
def test_a_change_after_the_call_is_not_seen(farcall_job, change):
    scope = run("""
        config, scale, grid = {"lr": 1}, torch.ones(1), np.ones(1)
        def read(): return config["lr"], scale.item(), grid.item()
    """)
    future = rpc.rpc_async(1, apply, (Delay(), scope["read"]))
    until_started(1, "go on")
    run(change)
    rpc.rpc_sync(1, set_event, ("go on",))
    assert future.wait() == (1, 1, 1)


def test_a_late_call_does_not_bring_an_old_value_back(farcall_job):
    scope = run("config = {'lr': 1}\ndef early(): return config['lr']\ndef read(): return config['lr']")
    future = rpc.rpc_async(1, apply, (Delay(), scope["early"]))
    until_started(1, "go on")
    run("config['lr'] = 2")
    call("read")
    rpc.rpc_sync(1, set_event, ("go on",))
    future.wait()
    assert call("read") == 2
