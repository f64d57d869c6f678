"""Functions and classes in `__main__`: the receiver's own if it has the name, else fetched."""

import sys

import pytest

from farcall import rpc


def define(source):
    scope = vars(sys.modules["__main__"])
    exec(source, scope)
    return scope


def define_there(source):
    define(source)


def test_a_name_that_both_have_uses_the_callees_globals(farcall_job):
    source = "import threading\nlock = threading.Lock()\nhits = []\n"
    source += "def hit():\n  with lock: hits.append(1)\n  return len(hits)"
    rpc.rpc_sync("worker1", define_there, (source,))
    scope = define(source)
    assert [rpc.rpc_sync("worker1", scope["hit"]) for _ in range(2)] == [1, 2]
    assert rpc.rpc_sync("worker1", define("indirect = lambda: hit()")["indirect"]) == 3
    assert scope["hits"] == []


def test_a_missing_name_is_fetched_and_fetched_again_when_redefined(farcall_job):
    scope = define(
        "k = 1\ndef even(n): return k if n == 0 else odd(n - 1)\ndef odd(n): return 0 if n == 0 else even(n - 1)"
    )
    assert rpc.rpc_sync("worker1", scope["even"], (4,)) == 1
    for change, expected in [("k = 2", 2), ("def odd(n): return 3", 3), ("def even(n): return 4", 4)]:
        assert rpc.rpc_sync("worker1", define(change)["even"], (4,)) == expected


def test_a_fetched_class_comes_back_as_itself(farcall_job):
    scope = define("unit = 1\nclass Point:\n  def size(self): return unit")
    point = rpc.rpc_sync("worker1", scope["Point"])
    scope["unit"] = 5
    assert type(point) is scope["Point"]
    assert point.size() == 5


def make_stranger():
    return define("class Stranger:\n  value = 7")["Stranger"]()


def test_a_results_missing_class_is_fetched(farcall_job):
    assert rpc.rpc_sync("worker1", make_stranger).value == 7
    assert rpc.rpc_async("worker1", make_stranger).wait().value == 7


def test_fetched_functions_share_their_globals(farcall_job):
    scope = define("shelf = {}\ndef put(key): shelf[key] = 1\ndef keys(): return list(shelf)")
    rpc.rpc_sync("worker1", scope["put"], ("a",))
    assert rpc.rpc_sync("worker1", scope["keys"]) == ["a"]
    assert rpc.rpc_sync("worker1", define("shelf = {'b': 1}")["keys"]) == ["b"]


def test_a_cached_function_is_fetched(farcall_job):
    scope = define("import functools\n@functools.cache\ndef fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)")
    assert rpc.rpc_sync("worker1", scope["fib"], (60,)) == 1548008755920


def test_a_global_that_cannot_be_sent_is_named(farcall_job):
    scope = define("import threading\nguard = threading.Lock()\ndef guarded(): return guard.locked()")
    with pytest.raises(rpc.SerializationError, match="'worker1' has no guarded.*'guard'.*module that both import"):
        rpc.rpc_sync("worker1", scope["guarded"])
