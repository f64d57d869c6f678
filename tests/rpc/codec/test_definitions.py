"""Local classes, cached functions and registered reducers."""

import abc
import array
import collections
import copyreg
import dataclasses
import enum
import functools
import gc
import random
import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from support import echo, round_trip

from farcall import rpc

runs = []


def test_a_local_class_that_comes_back_is_left_alone(farcall_job):
    seen = []

    class Probe:
        registry = shared = {}  # noqa: RUF012
        level = 1

        def note(self):
            seen.append(runs)

    def tamper(probe):
        type(probe).level = 99
        return probe

    shared = Probe.shared
    note = Probe.note
    assert type(rpc.rpc_sync(1, tamper, (Probe(),))) is Probe
    Probe().note()
    assert seen == [runs]
    assert Probe.level == 1
    assert Probe.note == note
    assert Probe.registry is shared
    assert seen[0] is runs


@dataclasses.dataclass
class Settings:
    rate: float


@pytest.mark.farcall(world_size=3)
def test_elsewhere_a_local_class_changes_only_with_its_senders_definition(farcall_job):
    step = 1
    table = {"a": 0}
    weights = torch.zeros(2)
    settings = Settings(0)

    class Color(enum.Enum):
        RED = 1

    class Counter(abc.ABC):  # noqa: B024
        count = 0
        scale = 0

        def bump(self):
            type(self).count += 1
            return self.count, self.scale + step + table["a"] + int(weights.sum()) + settings.rate, Color.RED.value

    def bump(to=1):
        return rpc.rpc_sync(to, Counter().bump)[:2]

    # A worker's collector frees a class that nothing there uses.
    instances = [rpc.rpc_sync(to, rpc.RRef, (Counter(),)) for to in (1, 2)]
    assert bump() == (1, 1)
    rpc.rpc_sync(instances[0].owner(), gc.collect)
    assert bump() == (2, 1)
    assert bump() == (3, 1)
    Counter.scale = 10
    assert bump() == (1, 11)
    assert bump() == (2, 11)
    step = 2
    assert bump() == (1, 12)
    changes = [lambda: table.update(a=1), lambda: weights.data[0].add_(1), lambda: vars(settings).update(rate=1)]
    for total, change in enumerate(changes, 13):
        change()
        assert bump() == (1, total)
    assert bump(2) == (1, 15)
    assert rpc.rpc_sync(2, lambda kept: kept.count, (Counter(),)) == 1


@pytest.mark.farcall(world_size=3)
def test_an_older_version_that_another_worker_passes_on_changes_nothing(farcall_job):
    class Model:
        version = 1

    old = rpc.remote(1, Model)
    old.to_here()
    Model.version = 2
    kept = rpc.remote(2, Model)
    kept.to_here()
    assert rpc.rpc_sync(2, lambda ref: ref.to_here().version, (old,)) == 2


@functools.cache
def squared(number):
    return number * number


def test_cached_functions_and_methods_go_wherever_plain_ones_do(farcall_job):
    @functools.lru_cache(maxsize=7)
    def fibonacci(number):
        return number if number < 2 else fibonacci(number - 1) + fibonacci(number - 2)

    class Table:
        @functools.cache  # noqa: B019
        def look_up(self, key):
            return fibonacci(key)

    assert rpc.rpc_sync(1, squared, (3,)) == 9
    assert rpc.rpc_sync(1, echo, (squared,)) is squared
    assert rpc.rpc_sync(1, fibonacci, (60,)) == 1548008755920
    assert round_trip(fibonacci).cache_info().maxsize == 7
    assert rpc.rpc_sync(1, Table().look_up, (10,)) == 55
    assert rpc.remote(1, Table).rpc_sync().look_up(10) == 55


def test_a_cached_method_of_a_serial_object_waits_for_its_other_methods():
    inside = threading.Event()
    go_on = threading.Event()

    @rpc.serial
    class Store:
        value = "half"

        def update(self):
            inside.set()
            go_on.wait()
            self.value = "whole"

        @functools.cache  # noqa: B019
        def read(self):
            return self.value

    store = Store()
    updating = threading.Thread(target=store.update)
    updating.start()
    inside.wait()
    timer = threading.Timer(0.05, go_on.set)
    timer.start()
    assert store.read() == "whole"
    assert store.read.cache_info().misses == 1
    updating.join()
    timer.join()


def test_a_notebooks_cached_function_can_be_spawned_and_called():
    source = """
import functools
from farcall import rpc

@functools.cache
def double(x): return 2 * x

class Table:
    @functools.lru_cache
    def get(self, x): return double(x)

def main(rank): return rpc.rpc_sync(1 - rank, double, (rank,)) + rpc.rpc_sync(1 - rank, Table().get, (2,))
print(rpc.spawn(main, 2))
"""
    assert subprocess.check_output([sys.executable, "-c", source], text=True, timeout=90) == "[4, 6]\n"


class Packed(torch.Tensor):
    pass


class Handle:
    pass


@pytest.mark.parametrize(
    "value",
    [Handle(), torch.ones(2).as_subclass(Packed), torch.ones(2), torch.nn.Parameter(), np.ones(2)],
    ids=lambda value: type(value).__name__,
)
def test_a_reducer_from_copyreg_is_used(monkeypatch, value):
    monkeypatch.setitem(copyreg.dispatch_table, type(value), lambda _: (str, ("reduced",)))
    assert round_trip([value]) == ["reduced"]


def read(kind, name):
    return repr(getattr(kind, name, None))


def test_every_change_to_a_local_class_arrives(farcall_job):
    class Holder:
        pass

    generator = random.Random(1)
    values = [torch.zeros(2, 3), torch.zeros(3, 2), torch.zeros(3, 2).int(), np.arange(4), np.arange(4).reshape(2, 2)]
    for value in (*values, array.array("i", [1]), array.array("i", [2]), [], {}):
        Holder.value = value
        assert rpc.rpc_sync(1, read, (Holder, "value")) == repr(value)
    del Holder.value
    assert rpc.rpc_sync(1, read, (Holder, "value")) == "None"
    Holder.generator = generator
    for _ in range(2):
        assert rpc.rpc_sync(1, lambda kind: kind.generator.random(), (Holder,)) == generator.random()


def test_using_a_local_class_does_not_change_it(farcall_job):
    class Counter:
        runs = 0  # A global has this name too.
        order = collections.OrderedDict(a=1)  # noqa: RUF012

        @functools.cache  # noqa: B019
        def cached(self, number):
            return number

        @functools.cached_property
        def lazy(self):
            return 0

        def bump(self):
            type(self).runs += 1
            return self.runs + self.lazy

    for number in range(1, 4):
        runs.append(Counter().cached(number))
        assert rpc.rpc_sync(1, Counter().bump) == number
    runs.clear()


def test_a_local_class_that_comes_back_from_spawn_is_left_alone():
    class Probe:
        shared = []  # noqa: RUF012

    shared = Probe.shared
    assert type(rpc.spawn(lambda rank: Probe(), 1)[0]) is Probe
    assert Probe.shared is shared


def test_a_change_to_a_local_enums_member_arrives(farcall_job):
    class Split(enum.Enum):
        TRAIN = 1

    for Split.TRAIN.share in (0.9, 0.5):
        assert rpc.rpc_sync(1, getattr, (Split.TRAIN, "share")) == Split.TRAIN.share


@pytest.mark.parametrize("change", ["table['rate'] = 2", "Config.rate = 2", "helper.__defaults__ = (2,)"])
def test_a_notebooks_local_class_follows_what_its_methods_use(farcall_job, monkeypatch, change):
    source = """
table = {"rate": 1}
class Config: rate = 1
def helper(rate=1): return rate
def make():
    class Local:
        def rate(self): return table["rate"] * Config.rate * helper()
    return Local()
"""
    scope = vars(sys.modules["__main__"])
    monkeypatch.delitem(scope, "__file__", raising=False)  # pytest's script has one, and a notebook does not.
    for name in ("table", "Config", "helper", "make"):
        monkeypatch.setitem(scope, name, None)
    exec(source, scope)
    local = scope["make"]()
    kept = rpc.rpc_sync(1, rpc.RRef, (local,))  # A worker's collector frees a class that nothing there uses.
    assert rpc.rpc_sync(kept.owner(), lambda each: each.rate(), (local,)) == 1
    exec(change, scope)
    assert rpc.rpc_sync(kept.owner(), lambda each: each.rate(), (local,)) == 2
