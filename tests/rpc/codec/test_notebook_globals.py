"""A function from a notebook sees the globals as they are at the call, and keeps its own state on the worker."""

import collections
import contextlib
import gc
import sys
import textwrap
import threading
import weakref

import pytest
import torch
from support import eventually, set_event, until_started, wait_event

from farcall import rpc
from farcall.rpc.codec import versions, watching
from farcall.rpc.codec.encoder import Encoder
from farcall.rpc.codec.pickling_thread import this_thread
from farcall.train import RemoteModule

PRELUDE = "import collections, dataclasses, functools, numpy as np, torch\n"


@pytest.fixture(autouse=True)
def fresh_notebook(monkeypatch):
    scope = vars(sys.modules["__main__"])
    monkeypatch.delitem(scope, "__file__", raising=False)  # pytest's script has one, and a notebook does not.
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
        class Counter:
            total = 0
            def add(self): Counter.total += 1; return Counter.total, config["step"]
        @functools.cache
        def load(): return []
        def work(own=[]):
            global count
            count += 1
            for each in (log, own, load()): each.append(1)
            return count, len(log), len(own), len(load()), model.bias.data.add_(1).item(), *Counter().add()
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


def test_a_global_that_the_notebook_has_dropped_is_freed(farcall_job):
    scope = run("batches = [torch.zeros(1)]\ndef count(): return len(batches)")
    batch = weakref.ref(scope["batches"][0])
    call("count")
    run("del batches")
    assert eventually(lambda: gc.collect() is not None and batch() is None)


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


def late_call(function, change):
    """The result of a call whose function is fetched only after `change` has run."""
    future = rpc.rpc_async(1, apply, (Delay(), function))
    until_started(1, "go on")
    run(change)
    rpc.rpc_sync(1, set_event, ("go on",))
    return future.wait()


@pytest.mark.parametrize("change", ["config['lr'] = 2; scale.mul_(2); grid += 1", "config = scale = None; del grid"])
def test_a_change_after_the_call_is_not_seen(farcall_job, change):
    scope = run("""
        config, scale, grid = {"lr": 1}, torch.ones(1), np.ones(1)
        def read(): return config["lr"], scale.item(), grid.item()
    """)
    assert late_call(scope["read"], change) == (1, 1, 1)


def test_a_late_call_does_not_bring_an_old_value_back(farcall_job):
    scope = run("config = {'lr': 1}\ndef early(): return config['lr']\ndef read(): return config['lr']")
    future = rpc.rpc_async(1, apply, (Delay(), scope["early"]))
    until_started(1, "go on")
    run("config['lr'] = 2")
    call("read")
    rpc.rpc_sync(1, set_event, ("go on",))
    future.wait()
    assert call("read") == 2


def read_after_pause(scope):
    """Defines `slow`, which waits on the worker and then reads the global `config`."""
    scope["wait_event"] = wait_event
    run("def slow(event): wait_event(event); return config['lr']")
    return scope["slow"]


def test_overlapping_calls_each_see_their_own_globals(farcall_job):
    scope = run("config = {}")
    slow = read_after_pause(scope)
    futures = []
    for rate in range(4):
        scope["config"]["lr"] = rate
        futures.append(rpc.rpc_async(1, slow, (f"rate {rate}",)))
    for rate in range(4):
        until_started(1, f"rate {rate}")
    for rate in range(4):
        rpc.rpc_sync(1, set_event, (f"rate {rate}",))
    assert rpc.wait_all(futures) == [0, 1, 2, 3]


def test_overlapping_calls_share_the_globals_that_did_not_change(farcall_job):
    scope = run("config, log = {}, []\ndef note(): log.append(config['lr']); return sorted(log)")
    futures = []
    for rate in range(20):
        scope["config"]["lr"] = rate
        futures.append(rpc.rpc_async(1, scope["note"]))
    rpc.wait_all(futures)
    assert call("note") == [*range(20), 19]


def test_a_call_sees_what_it_assigns_to_a_global_that_was_replaced(farcall_job):
    scope = run("""
        rate = 1
        def assign():
            global rate
            wait_event("go on")
            rate = 5
            return rate
        def read(): return rate
    """)
    scope["wait_event"] = wait_event
    future = rpc.rpc_async(1, scope["assign"])
    until_started(1, "go on")
    run("rate = 2")
    call("read")
    rpc.rpc_sync(1, set_event, ("go on",))
    assert future.wait() == 5


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_stream_keeps_the_globals_of_its_call(farcall_job, kind):
    scope = run(f"rate = 1\n{kind} rates():\n  while True: yield rate\ndef read(): return rate")
    with rpc.stream(1, scope["rates"], prefetch=1) as rates:
        next(rates)
        run("rate = 2")
        call("read")
        assert [next(rates) for _ in range(4)] == [1, 1, 1, 1]


def test_a_replaced_global_goes_with_the_last_call_that_reads_it(farcall_job):
    scope = run("""
        import weakref
        seen, config = [], {"lr": torch.zeros(1)}
        def watch(): seen.append(weakref.ref(config["lr"]))
        def is_freed(): return config and seen[0]() is None
    """)
    call("watch")
    future = rpc.rpc_async(1, read_after_pause(scope), ("go on",))
    until_started(1, "go on")
    run("config['lr'] = 1")
    assert not call("is_freed")
    rpc.rpc_sync(1, set_event, ("go on",))
    future.wait()
    assert eventually(lambda: call("is_freed"))


@pytest.mark.parametrize("make", ["rpc.remote(1, Actor)", "rpc.remote(1, factory)", "rpc.service('actor', 1, Actor)"])
def test_a_method_sees_the_globals_as_they_are_at_its_call(farcall_job, make):
    scope = run(f"""
        from farcall import rpc
        config = {{"lr": 1}}
        def scale(x): return x
        class Actor:
            def __init__(self): self.first = config["lr"]
            def read(self): return self.first, scale(config["lr"])
        def factory(): return Actor()
        actor = {make}
        config["lr"] = 2
        def scale(x): return 10 * x
    """)
    assert scope.pop("actor").rpc_sync().read() == (1, 20)


def test_a_method_does_not_send_what_only_the_constructor_uses(farcall_job):
    scope = run("data = 1\nclass Actor:\n  def __init__(self): self.data = data\n  def read(self): return self.data")
    actor = rpc.remote(1, scope["Actor"])
    actor.rpc_sync().read()
    scope["data"] = threading.Lock()
    assert actor.rpc_sync().read() == 1


def test_a_change_after_the_call_is_not_seen_in_globals_that_hold_farcalls_objects(farcall_job):
    scope = run("""
        from farcall import rpc
        @rpc.serial
        class Store: pass
        store, config = Store(), {"lr": 1, "server": rpc.RRef(7)}
        store.size = 1
        def read(): return config["lr"], config.pop("server").to_here(), store.size
    """)
    assert late_call(scope["read"], "config['lr'] = store.size = 2") == (1, 7, 1)


@pytest.mark.parametrize("change", ["model.bias.data += 5", "optimizer.param_groups[0]['lr'] = 9"])
def test_an_optimizer_steps_its_model_when_either_changes_after_the_call(farcall_job, change):
    scope = run("""
        model = torch.nn.Linear(1, 1)
        model.bias.data.zero_()
        optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
        def step():
            model.bias.grad = -torch.ones(1)
            optimizer.step()
            return model.bias.item()
    """)
    assert late_call(scope["step"], change) == 1


def test_a_call_fails_if_a_global_that_is_too_large_to_keep_has_changed(farcall_job):
    scope = run("data = torch.zeros(10_000_000)\ndef read(): return data[0].item()")
    with pytest.raises(rpc.SerializationError, match=r"'data' of 'worker0' changed after the call.*as an argument"):
        late_call(scope["read"], "data[0] = 1")


class Meddler:
    """Changes a global of the notebook as it is pickled for a receiver, as the program's own thread might."""

    def __reduce__(self):
        if isinstance(this_thread.encoder, Encoder):
            vars(sys.modules["__main__"])["config"]["lr"] = 2
        return int, ()


def test_a_change_while_the_globals_are_sent_is_not_seen(farcall_job):
    scope = run("config = {'lr': 1}\ndef read(): return meddler + config['lr']")
    scope["meddler"] = Meddler()
    assert rpc.rpc_async(1, scope["read"]).wait() == 1


def test_torch_can_compile_a_function_that_reads_globals(farcall_job):
    run("""
        scale = 2
        def double(x): return x * scale + len(x)
        def compiled(): return torch.compile(double, backend="eager", fullgraph=True)(torch.ones(1)).item()
    """)
    assert call("compiled") == 3
    run("scale = 4")
    assert call("compiled") == 5


def test_an_object_sees_the_globals_of_the_classes_that_it_holds(farcall_job):
    scope = run("""
        from farcall.train import RemoteModule
        scale = 1
        class Inner(torch.nn.Module):
            def forward(self, x): return x * scale
        class Outer(torch.nn.Module):
            def __init__(self): super().__init__(); self.inner = Inner()
            def forward(self, x): return self.inner(x)
        model = RemoteModule("worker1", Outer)
        scale = 2
    """)
    assert scope.pop("model")(1) == 2


def test_a_method_of_another_object_pays_no_heed_to_a_notebooks_class(farcall_job):
    scope = run("data = 1\nclass Actor:\n  def copy(self): return data")
    rpc.remote(1, scope["Actor"]).rpc_sync().copy()
    scope["data"] = threading.Lock()
    assert rpc.remote(1, dict).rpc_sync().copy() == {}


@pytest.mark.farcall(world_size=3)
def test_a_function_that_a_worker_passes_on_has_the_globals_of_the_call(farcall_job):
    scope = run("from farcall import rpc\ndef read(): return rate\ndef ask(): return rpc.rpc_sync(2, read)")
    for scope["rate"] in range(3):
        assert call("ask") == scope["rate"]


def test_a_callback_sees_the_globals_of_its_call(farcall_job):
    scope = run("""
        from farcall import rpc
        rate = 1
        def read(): return rate
        def later(): return rpc.rpc_async(1, wait_event, ("go on",)).then(lambda _: rate).wait()
    """)
    scope["wait_event"] = wait_event
    future = rpc.rpc_async(1, scope["later"])
    until_started(1, "go on")
    run("rate = 2")
    call("read")
    rpc.rpc_sync(1, set_event, ("go on",))
    assert future.wait() == 1


def test_calls_with_different_globals_are_not_batched_together(farcall_job):
    scope = run("from farcall import rpc\n@rpc.batched(4, 0.05)\ndef scaled(xs): return [x * rate for x in xs]")
    futures = [rpc.rpc_async(1, scope["scaled"], (1,)) for scope["rate"] in range(4)]
    assert rpc.wait_all(futures) == [0, 1, 2, 3]


def test_a_sweep_may_be_longer_than_the_versions_that_are_kept(farcall_job, monkeypatch):
    monkeypatch.setattr(versions.definitions, "_replaced", collections.deque(maxlen=1))
    scope = run("def read(): return rate")
    futures = [rpc.rpc_async(1, apply, (Delay(), scope["read"])) for scope["rate"] in range(4)]
    rpc.rpc_sync(1, set_event, ("go on",))
    assert rpc.wait_all(futures) == [0, 1, 2, 3]


def test_a_late_fetch_keeps_what_two_globals_share(farcall_job):
    scope = run("""
        class Stats: count = 0
        stats = Stats()
        config = {"lr": 0, "stats": stats}
        def bump(): config["stats"].count += 1; return stats.count
    """)
    call("bump")
    run("config['lr'] = 1")
    assert late_call(scope["bump"], "config['lr'] = 2; stats.count = 50") == 2


def test_a_late_fetch_follows_the_helpers_of_its_call(farcall_job):
    scope = run("rate = 1\ndef helper(): return rate\ndef read(): return helper()")
    call("read")
    run("rate = 2")
    assert late_call(scope["read"], "def helper(): return -1") == 2


def test_a_snapshot_that_was_pushed_out_is_taken_again(farcall_job, monkeypatch):
    monkeypatch.setattr(watching, "SNAPSHOT_BYTES", 10_000)
    scope = run("seed = [1]\ndef read(): return seed[0]\ndef other(): return step")
    rpc.rpc_sync(0, scope["read"])
    for scope["step"] in range(20):
        call("other")
    assert late_call(scope["read"], "seed[0] = 2") == 1


def sweep(function, change):
    """The results of three overlapping calls, each made after `change` has run with another `number`."""
    futures = []
    for number in range(3):
        run(f"number = {number}\n{change}")
        futures.append(rpc.rpc_async(1, function, (f"call {number}",)))
    for number in range(3):
        until_started(1, f"call {number}")
    for number in range(3):
        rpc.rpc_sync(1, set_event, (f"call {number}",))
    return rpc.wait_all(futures)


@pytest.mark.parametrize(
    "body",
    [
        "return globals().get('rate')",
        "return pool().submit(lambda: rate).result()",
        "seen = []; thread = Thread(target=lambda: seen.append(rate)); thread.start(); thread.join(); return seen[0]",
    ],
)
def test_threads_and_look_ups_see_the_globals_of_their_call(farcall_job, body):
    scope = run(f"""
        from concurrent.futures import ThreadPoolExecutor
        from threading import Thread
        from support import wait_event
        @functools.cache
        def pool(): return ThreadPoolExecutor(1)
        def read(event): wait_event(event); {body}
        def close(): pool().shutdown()
    """)
    assert sweep(scope["read"], "rate = number") == [0, 1, 2]
    call("close")


MODES = "import enum\nfrom support import wait_event\nclass Mode(enum.Enum): FIT = 1; TEST = 2\n"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ("Mode.FIT.rate = number", [0, 1, 2]),
        ("Mode.rate = 'default'\nif number: Mode.FIT.rate = number", ["default", 1, 2]),
        ("Mode.FIT.rate = number\nif number == 2: del Mode.FIT.rate", [0, 1, None]),
        ("if number == 2: Mode.FIT.rate = number", [None, None, 2]),
    ],
)
def test_overlapping_calls_each_see_their_own_attributes_of_an_enums_member(farcall_job, change, expected):
    scope = run(f"{MODES}def read(event): wait_event(event); return getattr(Mode.FIT, 'rate', None)")
    assert sweep(scope["read"], change) == expected


def test_a_change_to_an_enums_member_after_the_call_is_not_seen(farcall_job):
    scope = run(f"{MODES}Mode.FIT.rate = [1]\ndef read(): return Mode.FIT.rate")
    assert late_call(scope["read"], "Mode.FIT.rate[0] = 2") == [1]


def test_overlapping_calls_each_cache_their_own_property_of_an_enums_member(farcall_job):
    scope = run(f"{MODES}def read(event): wait_event(event); return Mode.FIT.double")
    run("Mode.double = functools.cached_property(lambda self: 2 * self.rate)\nMode.double.attrname = 'double'")
    assert sweep(scope["read"], "Mode.FIT.rate = number") == [0, 2, 4]


def test_a_member_whose_value_changes_in_place_stays_itself(farcall_job):
    scope = run("import enum\nclass Preset(enum.Enum): A = {'lr': 1}; B = {'lr': 2}")
    run("def read(member): return member.name, member.value, Preset.A.value")
    call("read", scope["Preset"].A)
    run("Preset.A.value['lr'] = 2")
    assert call("read", scope["Preset"].A) == ("A", {"lr": 2}, {"lr": 2})


def test_combining_flags_is_no_change(farcall_job):
    run("import enum\nclass Access(enum.Flag): READ = 1; WRITE = 2; seen = enum.nonmember([])")
    run("def count(): Access.seen.append(0); return len(Access.seen)")
    call("count")
    run("Access.READ | Access.WRITE")
    assert call("count") == 2


RELAYING = """
from farcall import rpc
from support import wait_event
class Kept: count = 0; seen = []
def add(event=None):
    if event: wait_event(event)
    Kept.count += 1; Kept.seen.append(0); return Kept.count
def read(): return len(Kept.seen)
def relay(to, count=None):
    if count: Kept.count = count
    return rpc.rpc_sync(to, read)
"""


@pytest.mark.farcall(world_size=3)
def test_an_assignment_outlasts_a_relayed_version(farcall_job):
    scope = run(RELAYING)
    call("add")
    held = rpc.rpc_async(1, scope["add"], ("go on",))
    until_started(1, "go on")
    rpc.rpc_sync(2, scope["relay"], (1, 100))
    call("add")
    rpc.rpc_sync(1, set_event, ("go on",))
    assert held.wait() == 3
    assert call("add") == 4


@pytest.mark.farcall(world_size=4)
def test_a_workers_own_data_is_not_relayed_as_the_notebooks(farcall_job):
    scope = run(RELAYING)
    call("add")
    rpc.rpc_sync(2, scope["relay"], (1, 100))
    assert call("relay", 3) == 1
    assert rpc.rpc_sync(3, scope["read"]) == 0


def test_an_enum_is_plain_again_when_its_calls_have_ended(farcall_job):
    scope = run(f"{MODES}def read(event): wait_event(event); return Mode.FIT\ndef has(): return 'rate' in vars(Mode)")
    sweep(scope["read"], "Mode.FIT.rate = number")
    eventually(lambda: not call("has"))


def test_a_thread_that_outlives_its_call_sees_the_latest_globals(farcall_job):
    run("""
        from multiprocessing.pool import ThreadPool
        rate = 1
        @functools.cache
        def pool(): return ThreadPool(1)
        def read(): return pool().apply(lambda: rate)
        def close(): pool().close(); pool().join()
    """)
    call("read")
    run("rate = 2")
    assert eventually(lambda: call("read") == 2)
    call("close")


SETTINGS = [
    ("class Config: rate = -1", "Config.rate", "Config.rate = number"),
    ("class Config: pass", "getattr(Config, 'rate', 0)", "if number: Config.rate = number"),
    ("class Config: _rates = []", "Config._rates[-1]", "Config._rates.append(number)"),
    ("@dataclasses.dataclass\nclass Config: rate: int = -1", "Config.rate", "Config.rate = number"),
    ("class Config:\n  def __init__(self): self.own = self.rate", "Config().own", "Config.rate = number"),
    ("class Base: pass\nclass Config(Base): pass\nconfig = Config()", "config.rate", "Base.rate = number"),
    ("class Base: rate = 2\nclass Config(Base): rate = 0", "Config.rate", "Config.rate += number > 0"),
    (
        "class Base: rate = 2\nclass Config(Base): pass",
        "Config.rate",
        "Config.rate = number\nif number == 2: del Config.rate",
    ),
    ("class Model: pass", "Model()()", "Model.__call__ = lambda self, rate=number: rate"),
    ("class Model: pass", "Model.rate()", "Model.rate = classmethod(lambda cls, rate=number: rate)"),
    ("class Model: pass", "Model().rate", "Model.rate = property(lambda self, rate=number: rate)"),
    ("import enum\nclass Mode(enum.Enum): FIT = 1", "Mode.FIT.rate", "Mode.rate = number"),
    ("config = {}\ndef rate(given=config): return given['rate']", "rate()", "config['rate'] = number"),
    ("@torch.no_grad()\ndef helper(): pass", "helper.rate", "helper.rate = number"),
    ("def helper(): pass", "helper.rate", "helper.rate = number"),
    ("rates = []\nlast = (lambda rates: lambda: rates[-1])(rates)", "last()", "rates.append(number)"),
]


@pytest.mark.parametrize(("source", "expression", "change"), SETTINGS)
def test_overlapping_calls_each_see_their_own_attributes_and_defaults(farcall_job, source, expression, change):
    scope = run(f"from support import wait_event\n{source}\ndef read(event): wait_event(event); return {expression}")
    assert sweep(scope["read"], change) == [0, 1, 2]


@pytest.mark.parametrize(("source", "expression", "change"), SETTINGS)
def test_a_late_call_sees_the_attributes_and_defaults_that_it_was_made_with(farcall_job, source, expression, change):
    scope = run(f"{source}\ndef read(): return {expression}\nnumber = 0\n{change}")
    future = rpc.rpc_async(1, apply, (Delay(), scope["read"]))
    until_started(1, "go on")
    run(f"number = 1\n{change}")
    assert call("read") == 1
    rpc.rpc_sync(1, set_event, ("go on",))
    assert future.wait() == 0
    assert call("read") == 1


def test_overlapping_calls_each_see_their_own_version_of_a_local_class(farcall_job):
    class Config:
        pass

    def read(event):
        wait_event(event)
        return Config.rate

    vars(sys.modules["__main__"])["Local"] = Config
    assert sweep(read, "Local.rate = number") == [0, 1, 2]


def test_a_class_is_plain_again_when_the_calls_no_longer_overlap(farcall_job):
    scope = run("""
        from support import wait_event
        class Config: pass
        def read(event): wait_event(event); return vars(Config)["rate"]
        def kind(): return type(vars(Config)["rate"])
    """)
    assert sweep(scope["read"], "Config.rate = number") == [0, 1, 2]
    assert eventually(lambda: call("kind") is int)


def test_vars_of_a_class_gives_the_calls_values(farcall_job):
    scope = run("""
        from support import wait_event
        class Config: pass
        def read(event):
            wait_event(event)
            rate = vars(Config)["rate"]
            return rate, isinstance(rate, int) and bool(rate), rate == 2, f"{rate}"
    """)
    results = sweep(scope["read"], "Config.rate = number")
    assert results == [(0, False, False, "0"), (1, True, False, "1"), (2, True, True, "2")]


def test_calls_that_follow_each_other_see_a_plain_class(farcall_job):
    scope = run("class Config: pass\ndef kind(): return type(vars(Config)['rate'])")
    assert {call("kind") for scope["Config"].rate in range(200)} == {int}


def test_an_earlier_call_uses_the_setter_that_it_inherited(farcall_job):
    scope = run("""
        from support import wait_event
        class Base: size = property(lambda self: self.own, lambda self, value: setattr(self, "own", -value))
        class Model(Base): pass
        def read(event): wait_event(event); model = Model(); model.size = 1; return model.size
    """)
    assert sweep(scope["read"], "if number: Model.size = property(lambda _: 7, lambda *_: None)") == [-1, 7, 7]


def test_a_call_to_its_own_worker_sees_the_class_of_its_caller(farcall_job):
    scope = run("""
        from farcall import rpc
        from support import wait_event
        class Config: pass
        def helper(): return Config.rate
        def read(event): wait_event(event); return rpc.rpc_sync(1, helper)
    """)
    assert sweep(scope["read"], "Config.rate = number") == [0, 1, 2]


def test_a_held_object_in_a_changed_global_sees_the_changes_to_its_class(farcall_job):
    run("""
        class Model:
            rate = 1
            def read(self): return scale, self.rate
        scale, model = 1, Model()
        state = {"model": model, "step": 0}
        def hold(): return type(model).__name__
        def read(): return state["model"].read()
    """)
    call("hold")
    call("read")
    run("scale = Model.rate = state['step'] = 2")
    assert call("read") == (2, 2)


@pytest.mark.farcall(world_size=3)
def test_a_class_that_a_worker_has_passed_on_follows_the_notebooks_globals(farcall_job):
    scope = run("""
        from farcall import rpc
        factor = 1
        class Model:
            def read(self): return factor
        def read(): return Model().read()
        def relay(): return rpc.rpc_sync(2, read)
    """)
    call("relay")
    assert [rpc.rpc_sync(2, scope["read"]) for scope["factor"] in range(3)] == [0, 1, 2]


@pytest.mark.farcall(world_size=3)
def test_each_sender_of_a_class_finds_its_own_version_and_a_plain_class(farcall_job):
    scope = run("""
        from farcall import rpc
        class Config: rate = 1
        def read(): return vars(Config)["rate"] + 0
        def relay(): Config.rate = 2; return rpc.rpc_sync(2, read)
    """)
    assert [(rpc.rpc_sync(2, scope["read"]), call("relay")) for _ in range(2)] == [(1, 2)] * 2


@pytest.mark.farcall(world_size=3)
def test_a_class_keeps_its_state_when_another_worker_sends_its_own_version(farcall_job):
    scope = run("""
        from farcall import rpc
        class Log: seen, count = [], 0
        def note(value): Log.seen.append(value); Log.count += 1; return Log.seen, Log.count
        def relay(): note("worker1"); return rpc.rpc_sync(2, note, ("relayed",))
    """)
    rpc.rpc_sync(2, scope["note"], (1,))
    assert call("relay") == (["worker1", "relayed"], 2)
    assert rpc.rpc_sync(2, scope["note"], (2,)) == ([1, 2], 2)


def test_a_sweep_over_functions_can_be_run_again(farcall_job):
    scope = run("class Model: pass\ndef read(): return Model.act()\nact = lambda rate: staticmethod(lambda: rate)")
    for rate in range(12):
        scope["Model"].act = scope["act"](rate)
        call("read")
    gc.collect()
    scope["Model"].act = scope["act"](0)
    assert late_call(scope["read"], "Model.act = None") == 0


def test_a_published_value_keeps_its_definitions(farcall_job):
    scope = run("rate = 1\nclass Policy:\n  def read(self): return rate")
    latest = rpc.Latest()
    latest.publish(scope["Policy"]())
    for _ in range(12):
        run("class Policy: pass")
        rpc.rpc_sync(1, callable, (scope["Policy"],))
    assert rpc.rpc_sync(1, lambda: hasattr(latest.get()[1], "read"))


def test_an_object_comes_back_with_forgotten_classes_that_refer_to_each_other(farcall_job):
    cell = "class Base: pass\nclass Model(Base): pass\nBase.kinds = [Model]\ndef make(): return Model()"
    scope = run(cell)
    model = rpc.rpc_sync(1, lambda make: rpc.RRef(make()), (scope["make"],))
    old_class = weakref.ref(scope["Model"])
    for _ in range(12):
        run(cell)
        call("make")
    assert eventually(lambda: gc.collect() is not None and old_class() is None)
    returned = model.to_here()
    assert returned.kinds == [type(returned)]


def test_a_fetch_does_not_wait_for_an_object_that_its_class_holds(farcall_job):
    scope = run("""
        from farcall import rpc
        from support import wait_event
        @rpc.serial
        class Trainer:
            def __init__(self): Trainer.current = self
            def train(self): wait_event("go on")
        def read(): return Trainer.rate
    """)
    training = rpc.remote(1, scope["Trainer"]).rpc_async().train()
    until_started(1, "go on")
    run("Trainer.rate = 2")
    assert call("read") == 2
    rpc.rpc_sync(1, set_event, ("go on",))
    training.wait()


def test_a_default_is_kept_once_among_the_snapshots(farcall_job, monkeypatch):
    monkeypatch.setattr(watching, "SNAPSHOT_BYTES", 600_000)
    scope = run("step = 0\ndef helper(table=torch.zeros(100_000)): return step\ndef read(): return helper()")
    assert late_call(scope["read"], "step = 1") == 0


MODEL = "def activate(x): return x * {0}\nclass Model:\n  def __call__(self, x): return self.activate(x) * {0}"


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_an_object_comes_back_with_the_definitions_that_it_was_made_with(farcall_job, is_forgotten):
    scope = run(f"{MODEL.format(2)}\ndef make(): model = Model(); model.activate = activate; return model")
    model = rpc.remote(1, scope["make"])
    model.rpc_sync()(1)
    old_class = weakref.ref(scope["Model"])
    run(MODEL.format(100))
    if is_forgotten:
        model._methods = None
        for kept in (versions.definitions._latest, versions.definitions._replaced, watching.main_globals._states):
            kept.clear()
        assert eventually(lambda: gc.collect() is not None and old_class() is None)
    assert model.to_here()(1) == 4


@pytest.mark.parametrize("use", ["rpc.rpc_sync(1, read)", "rpc.remote(1, Model).rpc_sync().read()"])
def test_the_notebook_lets_go_of_classes_that_it_has_defined_anew(farcall_job, use):
    cell = f"from farcall import rpc\nclass Model:\n  def read(self): pass\ndef read(): Model().read()\n{use}"
    first = weakref.ref(run(cell)["Model"])
    for _ in range(10):
        run(cell)
    assert eventually(lambda: gc.collect() is not None and first() is None)


def test_a_property_can_be_set_while_calls_overlap(farcall_job):
    scope = run("""
        from support import wait_event
        class Model:
            rate = property(lambda self: self.own, lambda self, value: setattr(self, "own", value * self.scale))
        def read(event): wait_event(event); model = Model(); model.rate = 10; return model.rate
    """)
    assert sweep(scope["read"], "Model.scale = number") == [0, 10, 20]


def test_an_attribute_that_equals_that_of_a_base_class_stays_its_own(farcall_job):
    run("class Base: rate = 1\nclass Config(Base): rate = 1\ndef read(): return Config.rate, Base.rate")
    call("read")
    run("Base.rate = 2")
    assert call("read") == (1, 2)


def test_a_call_fails_if_an_attribute_that_is_too_large_to_keep_has_changed(farcall_job):
    scope = run("class Data: rows = torch.zeros(10_000_000)\ndef read(): return Data.rows[0].item()")
    with pytest.raises(rpc.SerializationError, match=r"An attribute or a default of Data .*changed after the call"):
        late_call(scope["read"], "Data.rows[0] = 1")


@pytest.mark.parametrize(
    "source",
    [
        "class Data: rows = data\ndef count(): return step, Data.rows.count",
        "def count(rows=data): return step, rows.count",
        "helper = (lambda rows: lambda: (step, rows.count))(data)\ndef count(): return helper()",
    ],
)
def test_what_an_unchanged_function_or_class_holds_is_sent_once(farcall_job, source):
    vars(sys.modules["__main__"])["data"] = Arrival()
    scope = run(source)
    for scope["step"] in range(3):
        assert call("count") == (scope["step"], 1)


@pytest.mark.farcall(world_size=3)
def test_overlapping_calls_each_pass_their_own_globals_on(farcall_job):
    scope = run("""
        from farcall import rpc
        from support import wait_event
        def read(): return rate
        def ask(event): wait_event(event); return rpc.rpc_sync(2, read)
    """)
    assert sweep(scope["ask"], "rate = number") == [0, 1, 2]


@pytest.mark.parametrize(
    ("source", "change"),
    [
        ("class Item:\n  count = 0\n  def __init__(self): Item.count += 1", "Item()"),
        ("@dataclass\nclass Item: number: int = field(default_factory=iter(range(9)).__next__)", "Item()"),
        ("@dataclass\nclass Item:\n  count = 0\n  def __post_init__(self): Item.count += 1", "Item()"),
        ("class Item(enum.IntFlag): A = 1; B = 2", "Item(3)"),
    ],
)
def test_a_class_that_keeps_track_of_its_instances_may_change_after_the_call(farcall_job, source, change):
    run("import enum\nfrom dataclasses import dataclass, field")
    scope = run(f"{source}\ndef name(): return Item.__name__")
    assert late_call(scope["name"], change) == "Item"


def test_a_method_works_after_the_notebook_has_used_a_helper_of_its_constructor(farcall_job):
    scope = run("""
        def table(size, cache={}): return cache.setdefault(size, size)
        class Actor:
            def __init__(self): self.size = table(1)
            def read(self): return self.size
    """)
    actor = rpc.remote(1, scope["Actor"])
    actor.rpc_sync().read()
    scope["table"](5)
    assert rpc.remote(1, scope["Actor"]).rpc_sync().read() == 1
    assert actor.rpc_sync().read() == 1


def test_a_deleted_global_is_gone_except_for_earlier_calls(farcall_job):
    scope = run("config = {'lr': 1}\nlen = None\ndef read(): return config\ndef measure(): return len and len('ab')")
    call("measure")
    future = rpc.rpc_async(1, read_after_pause(scope), ("go on",))
    until_started(1, "go on")
    run("del config, len")
    with pytest.raises(NameError, match="config"):
        call("read")
    rpc.rpc_sync(1, set_event, ("go on",))
    assert future.wait() == 1
    assert call("measure") == 2
    run("config = 3")
    assert call("read") == 3


@pytest.mark.parametrize("expression", ["globals().get('rate')", "eval('rate + 0')"])
def test_a_global_that_is_named_in_a_string_is_seen(farcall_job, expression):
    scope = run(f"def read(): return {expression}, 'lock'")
    scope["lock"] = threading.Lock()
    with contextlib.suppress(NameError):
        call("read")
    for scope["rate"] in (1, 2):
        assert call("read") == (scope["rate"], "lock")


def read_locally(references):
    return [each.local_value().read() for each in references]


READER = "rate = 1\nclass Model(torch.nn.Module):\n  def read(self): return rate\n  def forward(self): return rate"


def test_a_function_that_is_passed_references_runs_their_methods_with_the_present_globals(farcall_job):
    scope = run(READER)
    models = [rpc.remote(1, scope["Model"]) for _ in range(300)]
    assert rpc.rpc_sync(1, read_locally, (models,)) == [1] * 300
    run("rate = 2")
    assert rpc.rpc_sync(1, read_locally, (models,)) == [2] * 300


def test_a_remote_module_sees_the_present_globals_under_no_grad(farcall_job):
    module = RemoteModule("worker1", run(READER)["Model"])
    run("rate = 2")
    with torch.no_grad():
        assert module() == 2


def test_references_to_instances_of_many_classes_all_see_the_present_globals(farcall_job):
    models = [rpc.remote(1, run(READER)["Model"]) for _ in range(260)]
    run("rate = 2")
    assert rpc.rpc_sync(1, read_locally, (models,)) == [2] * 260


def test_a_reference_to_what_a_function_made_is_passed_without_that_functions_globals(farcall_job):
    scope = run("rate = 1\ndef helper(): return rate\ndef make(): return helper()")
    made = rpc.remote(1, scope["make"])
    assert made.to_here() == 1
    scope["rate"] = threading.Lock()
    assert rpc.rpc_sync(1, rpc.RRef.local_value, (made,)) == 1


def test_a_value_does_not_keep_the_methods_of_its_arguments(farcall_job):
    model = rpc.remote(1, run(READER)["Model"])
    assert rpc.remote(1, read_locally, ([model],))._methods is None
