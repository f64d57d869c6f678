"""What happens to services, and what a new incarnation knows, when a worker returns."""

import contextvars
import os
import sys
import threading

import pytest
import torch
from support import PATIENCE, eventually, set_event, until_started, wait_event

from farcall import rpc
from farcall.rpc.codec import versions
from farcall.rpc.serving.named.hosting import ServiceHost
from farcall.train import autograd

built = []


def lose(job, name):
    job.kill(name)
    eventually(lambda: name not in [each.name for each in rpc.workers()])


def renew(job, name):
    lose(job, name)
    job.restart(name)


def crash(name):
    with pytest.raises(rpc.WorkerLostError):
        rpc.rpc_sync(name, os._exit, (1,))


class Seeded:
    def __init__(self, faults=None):
        """It fails once for each file in the folder `faults`."""
        for fault in faults.iterdir() if faults else ():
            fault.unlink()
            raise FileNotFoundError("the volume is not there yet")
        torch.manual_seed(len(built))
        rpc.rpc_sync(0, int)  # Any other constructor that is running gets its chance to come between.
        self.drawn = torch.rand(1).item(), len(built)
        built.append(None)

    def read(self):
        return self.drawn


def read_all(services):
    return rpc.wait_all([each.rpc_async().read() for each in services])


def add_faults(folder, count):
    for number in range(count):
        (folder / str(number)).touch()


def test_services_are_rebuilt_in_their_order_after_every_restart(farcall_job):
    services = [rpc.service(name, "worker1", Seeded) for name in "qwertyuiop"]
    readings = [read_all(services)]
    for _ in range(2):
        renew(farcall_job, "worker1")
        readings.append(read_all(services))
    assert readings[1:] == [readings[0]] * 2


has_seeded = threading.Event()
has_sampled = threading.Event()


class Sampler:
    def sample(self):
        has_seeded.wait()
        torch.rand(1)
        has_sampled.set()


class SlowSeeded(Seeded):
    def __init__(self):
        torch.manual_seed(0)
        has_seeded.set()
        has_sampled.wait(0.5)  # It should run out.
        self.drawn = torch.rand(1).item()


def test_a_waiting_call_does_not_draw_a_later_constructors_numbers(farcall_job):
    sampler = rpc.service("sampler", "worker1", Sampler)
    seeded = rpc.service("seeded", "worker1", SlowSeeded)
    first = seeded.rpc_sync().read()
    lose(farcall_job, "worker1")
    sampling = sampler.rpc_async().sample()
    farcall_job.restart("worker1")
    sampling.wait()
    assert seeded.rpc_sync().read() == first


def read_service(name):
    return rpc.lookup(name).rpc_sync(timeout=0.5).read()


class Indirect(Seeded):
    def __init__(self):
        self.drawn = rpc.rpc_sync(0, read_service, ("first",))


def test_a_constructor_may_call_an_earlier_service_through_another_worker():
    with rpc.start_workers(["server"], max_restarts=1):
        first = rpc.service("first", "server", Seeded)
        second = rpc.service("second", "server", Indirect)
        crash("server")
        assert second.rpc_sync().read() == first.rpc_sync().read()


def test_a_failed_rebuild_is_tried_again_before_later_ones(farcall_job, tmp_path):
    services = [rpc.service("first", "worker1", Seeded, (tmp_path,)), rpc.service("second", "worker1", Seeded)]
    before = read_all(services)
    add_faults(tmp_path, 1)
    renew(farcall_job, "worker1")
    assert read_all(services) == before


def test_a_new_service_is_built_after_the_old_ones(farcall_job, tmp_path):
    rpc.service("old", "worker1", Seeded, (tmp_path,))
    add_faults(tmp_path, 1)
    renew(farcall_job, "worker1")
    assert rpc.service("new", "worker1", Seeded).rpc_sync().read()[1] == 1


class Doubler:
    def double(self, tensor):
        return 2 * tensor


def postponed_doubling(job, tensor):
    service = rpc.service("doubler", "worker1", Doubler)
    lose(job, "worker1")
    return service.rpc_async().double(tensor)


def test_the_result_of_a_call_that_was_postponed_before_a_context_is_a_leaf_in_it(farcall_job):
    future = postponed_doubling(farcall_job, torch.ones(1, requires_grad=True))
    with autograd.context() as context_id:
        farcall_job.restart("worker1")
        result = future.wait()
        autograd.backward(context_id, [result.sum()])
        assert autograd.get_gradients(context_id)[result] == 1


def test_backward_refuses_the_result_of_a_postponed_call_that_missed_the_context(farcall_job):
    with autograd.context() as context_id:
        future = contextvars.Context().run(postponed_doubling, farcall_job, torch.ones(1, requires_grad=True))
        farcall_job.restart("worker1")
        with pytest.raises(rpc.RpcError, match="the result of double"):
            autograd.backward(context_id, [future.wait().sum()])


def block_if_exists(path):
    if path.exists():
        wait_event("go on")


def count_waiting_new_services():
    return len(rpc.hooks.state(ServiceHost).rebuilds._new_services)


def test_a_new_service_that_times_out_behind_a_rebuild_is_forgotten(farcall_job, tmp_path):
    rpc.service("old", "worker1", block_if_exists, (tmp_path / "block",))
    (tmp_path / "block").touch()
    renew(farcall_job, "worker1")
    until_started("worker1", "go on")
    with pytest.raises(rpc.RpcTimeoutError):
        rpc.service("new", "worker1", dict, timeout=0.2)
    eventually(lambda: rpc.rpc_sync("worker1", count_waiting_new_services) == 0, PATIENCE / 2)
    rpc.rpc_sync("worker1", set_event, ("go on",))


def test_closing_a_service_that_keeps_failing_lets_later_ones_go_on(farcall_job, tmp_path):
    first = rpc.service("first", "worker1", Seeded, (tmp_path,))
    second = rpc.service("second", "worker1", Seeded)
    add_faults(tmp_path, 10)
    renew(farcall_job, "worker1")
    first.close()
    assert second.rpc_sync().read()[1] == 0


def test_a_service_fails_for_good_after_a_try_for_each_restart_that_is_left(tmp_path):
    with rpc.start_workers(["a"], max_restarts=2):
        service = rpc.service("seeded", "a", Seeded, (tmp_path,))
        add_faults(tmp_path, 3)
        crash("a")
        with pytest.raises(rpc.WorkerLostError, match="building it again failed.*not there yet"):
            service.rpc_sync().read()
        assert len(list(tmp_path.iterdir())) == 1
        assert rpc.service("seeded", "a", dict, exist_ok=True).rpc_sync().copy() == {}


def replace_table(worker):
    return rpc.service("table", worker, dict, exist_ok=True)


def test_exist_ok_replaces_a_service_whose_worker_is_lost_for_good():
    with rpc.start_workers(["a", "b"]):
        rpc.service("table", "a", dict)
        crash("a")
        rpc.rpc_sync("b", eventually, (lambda: len(rpc.workers()) == 2,))
        first, second = rpc.wait_all([rpc.rpc_async(each, replace_table, (each,)) for each in ("main", "b")])
        assert first == second
        assert first.rpc_sync().copy() == {}


def test_exist_ok_keeps_a_service_whose_worker_may_return(farcall_job):
    table = rpc.service("table", "worker1", dict)
    lose(farcall_job, "worker1")
    assert replace_table("worker0") == table


class Client:
    def __init__(self):
        self.table = rpc.lookup("table").rpc_sync().copy()

    def read(self):
        return self.table


@pytest.mark.parametrize("is_remade_first", [True, False])
def test_a_service_that_a_constructor_asks_for_goes_first(farcall_job, is_remade_first):
    table = rpc.service("table", "worker1", dict)
    client = rpc.service("client", "worker1", Client)
    table.close()
    if not is_remade_first:
        renew(farcall_job, "worker1")
    rpc.service("table", "worker1", dict, ({"remade": True},))
    if is_remade_first:
        renew(farcall_job, "worker1")
    assert client.rpc_sync().read() == {"remade": True}


def test_a_notebooks_class_is_rebuilt_after_its_creator_has_forgotten_it(farcall_job, monkeypatch):
    notebook = sys.modules["__main__"]
    monkeypatch.setattr(notebook, "Forgotten", None, raising=False)
    exec("class Forgotten:\n def read(self): return 'first version'", vars(notebook))
    service = rpc.service("forgotten", "worker1", notebook.Forgotten)
    monkeypatch.setattr(versions, "definitions", versions.Definitions())
    renew(farcall_job, "worker1")
    assert service.rpc_sync().read() == "first version"


def test_a_notebooks_class_is_rebuilt_with_the_globals_that_it_first_had(farcall_job, monkeypatch):
    notebook = sys.modules["__main__"]
    monkeypatch.setattr(notebook, "Sized", None, raising=False)
    monkeypatch.setattr(notebook, "layer_sizes", {"width": 1}, raising=False)
    source = "class Sized:\n def __init__(self): self.width = layer_sizes['width']\n def read(self): return self.width"
    exec(source, vars(notebook))
    service = rpc.service("sized", "worker1", notebook.Sized)
    notebook.layer_sizes["width"] = 2
    assert rpc.remote("worker1", notebook.Sized).rpc_sync().read() == 2
    renew(farcall_job, "worker1")
    assert service.rpc_sync().read() == 1


def test_a_rebuilt_services_methods_see_the_notebooks_present_globals(farcall_job, monkeypatch):
    notebook = sys.modules["__main__"]
    monkeypatch.delattr(notebook, "__file__", raising=False)  # A script's globals are not sent again.
    monkeypatch.setattr(notebook, "Tuned", None, raising=False)
    monkeypatch.setattr(notebook, "tuning", {"lr": 1}, raising=False)
    exec("class Tuned:\n def read(self): return tuning['lr']", vars(notebook))
    service = rpc.service("tuned", "worker1", notebook.Tuned)
    notebook.tuning["lr"] = 2
    renew(farcall_job, "worker1")
    assert service.rpc_sync().read() == 2


@pytest.fixture
def notebook(monkeypatch):
    notebook = sys.modules["__main__"]
    monkeypatch.delattr(notebook, "__file__", raising=False)
    monkeypatch.setattr(notebook, "Shared", None, raising=False)
    monkeypatch.setattr(notebook, "shared_rate", 1, raising=False)
    exec("class Shared:\n def read(self): return shared_rate", vars(notebook))
    return notebook


@pytest.mark.farcall(world_size=3)
def test_a_rebuilt_service_has_the_notebooks_present_globals_for_other_callers(farcall_job, notebook):
    service = rpc.service("shared", "worker1", notebook.Shared)
    notebook.shared_rate = 2
    service.rpc_sync().read()
    notebook.shared_rate = 3
    renew(farcall_job, "worker1")
    assert rpc.rpc_sync("worker2", lambda: service.rpc_sync().read()) == 3


def test_a_global_that_cannot_be_sent_during_a_rebuild_does_not_cost_the_service(farcall_job, notebook):
    service = rpc.service("shared", "worker1", notebook.Shared)
    notebook.shared_rate = threading.Lock()
    renew(farcall_job, "worker1")
    assert rpc.rpc_sync("worker1", lambda: service.rpc_sync().read()) == 1
    notebook.shared_rate = 5
    assert service.rpc_sync().read() == 5


def test_a_rebuilt_constructor_finds_what_an_earlier_one_put_in_a_global_that_has_changed(farcall_job, monkeypatch):
    notebook = sys.modules["__main__"]
    monkeypatch.delattr(notebook, "__file__", raising=False)
    for name in ("table", "Writer", "read_table"):
        monkeypatch.setattr(notebook, name, {}, raising=False)
    exec("class Writer:\n def __init__(self): table['x'] = 1", vars(notebook))
    exec("def read_table(): return dict(table)", vars(notebook))
    rpc.service("writer", "worker1", notebook.Writer)
    reader = rpc.service("reader", "worker1", notebook.read_table)
    notebook.table["y"] = 2
    renew(farcall_job, "worker1")
    assert reader.rpc_sync().copy() == {"x": 1}


SWEPT = """
class Settings: pass
class Swept:
    def __init__(self): self.first = Settings.rate, swept_size
    def read(self): return self.first, (Settings.rate, swept_size)
"""


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_services_of_one_class_are_each_rebuilt_with_their_own_settings(farcall_job, monkeypatch, is_forgotten):
    notebook = sys.modules["__main__"]
    monkeypatch.delattr(notebook, "__file__", raising=False)
    for name in ("Settings", "Swept", "swept_size"):
        monkeypatch.setattr(notebook, name, None, raising=False)
    exec(SWEPT, vars(notebook))
    services = []
    for number in (1, 2):
        notebook.Settings.rate = number
        notebook.swept_size = number
        services.append(rpc.service(f"swept {number}", "worker1", notebook.Swept))
    notebook.Settings.rate = 3
    notebook.swept_size = 3
    if is_forgotten:
        services[0].rpc_sync().read()
        versions.definitions._replaced.clear()
        versions.definitions._latest.clear()
    renew(farcall_job, "worker1")
    assert [each.rpc_sync().read() for each in services] == [((1, 1), (3, 3)), ((2, 2), (3, 3))]


SHARING = """
import torch
shared_model, width = torch.nn.Linear(1, 1), [1]
shared_optimizer = torch.optim.SGD(shared_model.parameters(), lr=1)
class Reader:
    def __init__(self): self.model = shared_model
class Learner:
    def __init__(self): self.model, self.optimizer, self.width = shared_model, shared_optimizer, width[0]
    def steps_its_model(self): return self.optimizer.param_groups[0]["params"][0] is self.model.weight
"""


def test_rebuilt_services_share_what_the_notebooks_globals_share(farcall_job, monkeypatch):
    notebook = sys.modules["__main__"]
    for name in ("torch", "shared_model", "width", "shared_optimizer", "Reader", "Learner"):
        monkeypatch.setattr(notebook, name, None, raising=False)
    exec(SHARING, vars(notebook))
    rpc.service("reader", "worker1", notebook.Reader)
    learner = rpc.service("learner", "worker1", notebook.Learner)
    notebook.width[0] = 2
    renew(farcall_job, "worker1")
    assert learner.rpc_sync().steps_its_model()


both_here = threading.Barrier(2, timeout=PATIENCE)


def meet():
    both_here.wait()
    return {}


def test_constructors_that_need_each_other_run_side_by_side_again(farcall_job):
    services = rpc.wait_all([rpc.rpc_async(0, rpc.service, (name, 1, meet)) for name in "ab"])
    renew(farcall_job, "worker1")
    assert [each.rpc_sync().copy() for each in services] == [{}, {}]


@pytest.mark.farcall(num_worker_threads=2, max_threads=2)
def test_a_rebuild_that_is_refused_a_thread_is_not_dropped(farcall_job, tmp_path):
    service = rpc.service("seeded", "worker1", Seeded, (tmp_path,))
    add_faults(tmp_path, 1)
    renew(farcall_job, "worker1")
    blockers = [rpc.rpc_async(1, wait_event, ("go on",)) for _ in range(2)]
    eventually(lambda: rpc.rpc_sync(1, count_refused_rebuilds), PATIENCE)
    rpc.rpc_sync(1, unblock)
    rpc.wait_all(blockers)
    assert service.rpc_sync().read()[1] == 0


@rpc.hooks.bookkeeping
def count_refused_rebuilds():
    served = rpc.api._get_current_rpc_agent().me.served.summary()
    return sum(stats["errors"] for name, stats in served.items() if "rebuild" in name)


@rpc.hooks.bookkeeping
def unblock():
    set_event("go on")


@pytest.mark.parametrize("lost", ["worker2", 2])
@pytest.mark.farcall(world_size=3)
def test_a_new_incarnation_knows_who_was_lost_before_it(farcall_job, lost):
    lose(farcall_job, "worker2")
    for _ in range(2):  # The first incarnation to return records the loss, and the second only reads of it.
        renew(farcall_job, "worker1")
        with pytest.raises(rpc.WorkerLostError, match="'worker2' is lost"):
            rpc.rpc_sync("worker1", rpc.rpc_sync, (lost, int))


@rpc.serial
class Visited:
    def visit(self):
        pass


def test_a_serial_object_forgets_its_lost_callers(farcall_job):
    visited = rpc.RRef(Visited())
    for _ in range(3):
        renew(farcall_job, "worker1")
        rpc.rpc_sync("worker1", lambda: visited.rpc_sync().visit())
    assert len(visited._slot.orders) == 1
