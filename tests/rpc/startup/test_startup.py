import contextlib
import gc
import logging
import os
import signal
import socket
import sys
import threading
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist
from support import echo, eventually, free_port, listening_ports, run_script, set_event, wait_event

from farcall import rpc
from farcall.backends.net import network
from farcall.backends.tensorpipe import bindings
from farcall.rpc import timing
from farcall.rpc.startup import store
from farcall.rpc.startup.file_store import FileStore


@pytest.fixture
def url():
    return f"tcp://127.0.0.1:{free_port()}"


@pytest.fixture
def job(processes, farcall_backend):
    processes.environment["FARCALL_BACKEND"] = farcall_backend
    return processes


def ring(rank, size, url, name=None, options=None):
    rpc.init_rpc(name or f"w{rank}", rank=rank, world_size=size, init_method=url, **options or {})
    answer = rpc.rpc_sync((rank + 1) % size, rpc.get_worker_info).id
    rpc.shutdown()
    return answer


def from_environment():
    rpc.init_rpc(f"w{os.environ['RANK']}")
    names = [info.name for info in rpc.workers()]
    listening = {each.laddr.ip for each in psutil.Process().net_connections() if each.status == "LISTEN"}
    rpc.shutdown()
    return names, listening


def is_listening(url):
    return store.locate(url).is_up()


def test_env_rendezvous_on_localhost_listens_only_on_loopback(job):
    shared = {"MASTER_ADDR": "localhost", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    started = [job.start(from_environment, RANK=rank, **shared) for rank in "10"]
    assert [each.result() for each in started] == [(["w0", "w1"], {"127.0.0.1"})] * 2


def test_a_name_that_resolves_to_loopback_listens_everywhere(monkeypatch):
    for name in ("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(store.Location, "best_address", lambda _: "127.0.1.1")
    monkeypatch.setattr(network, "route_to", lambda host, port: "127.0.0.1")
    assert store.listening_addresses(store.Location(host="node7", port=1)) == ("", "node7")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert store.listening_addresses(store.Location(host="node7", port=1)) == ("127.0.0.1", "127.0.0.1")


def test_two_dozen_ranks_start_in_reverse_order(job, url):
    assert job.run(ring, *[(rank, 24, url) for rank in reversed(range(24))]) == [0, *range(23, 0, -1)]


def repeat(rank, url, graceful):
    counts = []
    for _ in range(4):
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, init_method=url, init_timeout=20)
        assert rpc.rpc_sync(1 - rank, echo, (torch.ones(8 << 20),)).sum() == 8 << 20
        with contextlib.suppress(rpc.WorkerLostError):
            rpc.barrier()
        rpc.shutdown(graceful=graceful)
        rpc.shutdown()
        counts.append((psutil.Process().num_fds(), threading.active_count()))
    return (counts[1:] == counts[1:2] * 3 and counts[-1][1] == 1) or counts


@pytest.mark.parametrize(("scheme", "graceful"), [("tcp", True), ("tcp", False), ("file", True)])
def test_init_and_shutdown_repeat_without_leaks(job, url, tmp_path, scheme, graceful):
    url = url if scheme == "tcp" else f"file://{tmp_path}/store"
    assert job.run(repeat, (0, url, graceful), (1, url, graceful)) == [True, True]


def beside_a_process_group(rank, url, group_first):
    def group():
        dist.init_process_group("gloo", init_method=url, rank=rank, world_size=2)

    def farcall():
        rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, init_method=url)

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for start in (group, farcall) if group_first else (farcall, group):
        start()
    total = rpc.rpc_sync(1 - rank, torch.ones, (1,))
    dist.all_reduce(total)
    rpc.shutdown()
    dist.barrier()
    return total.item()


@pytest.mark.parametrize("group_first", [True, False])
def test_shares_a_port_with_a_process_group(job, url, group_first):
    assert job.run(beside_a_process_group, (0, url, group_first), (1, url, group_first)) == [2, 2]


@pytest.mark.parametrize(
    ("second", "phrase"),
    [
        ((1, 3, "w0", {}), "name 'w0' is not unique"),
        ((2, 3, "other", {}), "rank 2 is not unique"),
        ((1, 4, "w1", {}), "world sizes disagree"),
        ((1, 3, "w1", {"backend": "tensorpipe"}), "backends disagree"),
        ((1, 3, "w1", {"secret": "another"}), "keys differ"),
        ((1, 3, "w1", {"trust_network": True}), "trust_network, unlike"),
    ],
)
def test_a_conflict_is_explained_on_every_rank(processes, url, second, phrase):
    processes.environment["FARCALL_BACKEND"] = "direct"
    rank, size, name, options = second
    results = processes.run(ring, (0, 3, url), (rank, size, url, name, options), (2, 3, url))
    assert all(isinstance(each, rpc.RpcError) and phrase in str(each) for each in results), results


def test_workers_with_one_secret_must_agree_on_trusting_the_network(job, url):
    job.environment |= {"FARCALL_SECRET": "ours", "FARCALL_CARRIER": "auto"}
    for error in job.run(ring, (0, 2, url), (1, 2, url, None, {"trust_network": True})):
        assert "has trust_network" in str(error)


def try_two_keys(rank, url):
    gc.disable()  # A store that only the collector closes could go in the middle of the second start.
    with pytest.raises(rpc.RpcError, match="keys differ"):
        ring(rank, 2, url, None, {"secret": f"key of {rank}"})
    assert not [each for each in psutil.Process().net_connections() if each.status == "LISTEN"]
    return ring(rank, 2, url, None, {"secret": "common"})


@pytest.mark.off_carrier
@pytest.mark.parametrize("scheme", ["tcp", "file"])
def test_a_start_can_be_tried_again_with_a_common_key(job, url, tmp_path, scheme):
    job.environment["TP_SOCKET_IFNAME"] = "lo"
    url = url if scheme == "tcp" else f"file://{tmp_path}/store"
    assert job.run(try_two_keys, (0, url), (1, url)) == [1, 0]


def test_a_file_whose_job_is_over_serves_a_job_with_another_key(job, tmp_path):
    url = f"file://{tmp_path}/store"
    for home in "ab":
        job.environment |= {"HOME": str(tmp_path / home), "TP_SOCKET_IFNAME": "lo"}
        assert job.run(ring, (0, 2, url), (1, 2, url)) == [1, 0]


def test_waiting_is_logged_and_a_timeout_names_the_missing(url, caplog, monkeypatch):
    monkeypatch.setattr(timing, "PROGRESS_REPORT", 0.05)
    with pytest.raises(rpc.RpcTimeoutError, match="ranks 1, 2 to join"):
        rpc.init_rpc("w0", rank=0, world_size=3, init_method=url, init_timeout=timedelta(seconds=0.4))
    assert "is waiting for ranks 1, 2" in caplog.text
    assert not is_listening(url)
    with pytest.raises(rpc.RpcTimeoutError, match="rank 0, has not started or is gone"):
        rpc.init_rpc("w1", rank=1, world_size=3, init_method=url, init_timeout=0.1)


def close_a_store_beside_a_fork():
    served = store.StandaloneStore("127.0.0.1", 0)
    reader, writer = os.pipe()
    fork = os.fork()
    if fork == 0:
        os.write(writer, b"!")
        signal.pause()
    try:
        os.read(reader, 1)
        served.close()
        return served.location.is_up()
    finally:
        os.kill(fork, signal.SIGKILL)


def test_a_forked_child_does_not_keep_a_stores_port(processes):
    assert processes.start(close_a_store_beside_a_fork).result() is False


def test_a_port_in_use(processes):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        [error] = processes.run(ring, (0, 2, f"tcp://127.0.0.1:{taken.getsockname()[1]}"))
    assert "already in use" in str(error)
    assert "MASTER_PORT" in str(error)


@pytest.mark.parametrize(
    ("environment", "arguments", "phrase"),
    [
        ({}, {"init_method": "env://"}, "MASTER_ADDR expected"),
        ({"MASTER_ADDR": "localhost", "MASTER_PORT": "x"}, {"init_method": "env://"}, "MASTER_PORT must be"),
        ({"TP_SOCKET_IFNAME": "nope0"}, {}, "interface 'nope0'.*lo"),
        ({"FARCALL_BACKEND": "grpc"}, {}, "FARCALL_BACKEND is 'grpc'.*direct"),
        ({}, {"init_method": "localhost:1"}, "tcp://host:port"),
        ({}, {"init_method": "file:///no/such/folder/store"}, "folder that exists"),
        ({}, {"rank": 1}, "rank must be an integer from 0 to 0"),
        ({}, {"secret": 7}, "`secret` is a string or bytes"),
        ({}, {"trust_network": "no"}, "`trust_network` is True or False"),
        ({"FARCALL_TRUST_NETWORK": "maybe"}, {}, "FARCALL_TRUST_NETWORK is 'maybe'"),
        ({}, {"rpc_timout": 1}, "Did you mean 'rpc_timeout'"),
        ({}, {"rpc_timeout": -3}, "non-negative"),
        ({}, {"num_worker_threads": 0}, "positive integer"),
        ({}, {"secret": "s", "carrier": "tensorpipe"}, "cannot authenticate its peers, so it takes no secret"),
        ({}, {"carrier": "uv"}, "`carrier` is 'uv', but it takes 'auto' or 'tensorpipe'"),
        ({"FARCALL_CARRIER": "yes"}, {}, "FARCALL_CARRIER is 'yes'"),
        ({}, {"device_maps": {"nobody": {"cpu": "cpu"}}}, "invalid target node name"),
        ({}, {"device_maps": {"w0": {"cpu": 99}}}, "names cuda:99"),
        ({}, {"backend": "faulty_process_group", "messages_to_fail": ["PING"]}, "No message type 'PING'"),
    ],
)
def test_bad_settings_are_explained(monkeypatch, url, environment, arguments, phrase):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    with pytest.raises((ValueError, TypeError, rpc.RpcError), match=phrase):
        rpc.init_rpc("w0", **{"rank": 0, "world_size": 1, "init_method": url} | arguments)
    with pytest.raises(rpc.RpcError, match="^RPC has not been initialized"):
        rpc.rpc_sync("w0", echo)


def crash_after_start(rank, url):
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, init_method=url)
    os._exit(1)


def test_the_file_of_a_killed_job_does_not_stop_the_next(processes, tmp_path):
    url = f"file://{tmp_path}/store"
    processes.environment["TP_SOCKET_IFNAME"] = "lo"
    for process in [processes.start(crash_after_start, rank, url) for rank in range(2)]:
        process.join()
    assert processes.run(ring, *[(rank, 3, url) for rank in range(3)]) == [1, 2, 0]


def test_a_file_grows_in_proportion_to_its_log_and_not_with_waiting(tmp_path):
    writers = [FileStore(str(tmp_path / "store")) for _ in range(2)]
    lines = [b"%500d" % number for number in range(512)]
    for number, line in enumerate(lines):
        writers[number % 2].append("log", line)
    size = (tmp_path / "store").stat().st_size
    assert writers[0].get("log") == b"".join(lines)
    assert size < 1.1 * 500 * 512
    assert writers[0].add("arrived", 0) == 0
    assert (tmp_path / "store").stat().st_size == size


def with_names(rank, url, addresses, failures):
    """The name `store.test` fails to resolve at first. Nothing listens at 127.0.0.9."""
    look_up = socket.getaddrinfo

    def getaddrinfo(host, *args, **kwargs):
        if host != "store.test":
            return look_up(host, *args, **kwargs)
        if failures:
            raise socket.gaierror(failures.pop(), "Name or service not known")
        return [entry for each in addresses for entry in look_up(each, *args, **kwargs)]

    socket.getaddrinfo = getaddrinfo
    return ring(rank, 2, url.replace("127.0.0.1", "store.test"))


def test_a_name_is_tried_until_it_resolves(job, url):
    failures = [socket.EAI_NONAME, socket.EAI_AGAIN, socket.EAI_NONAME]
    job.environment["TP_SOCKET_IFNAME"] = "lo"
    assert job.run(with_names, *[(rank, url, ["127.0.0.1"], failures) for rank in range(2)]) == [1, 0]


def test_every_address_of_a_name_is_tried(job, url):
    job.environment["TP_SOCKET_IFNAME"] = "lo"
    started = job.start(with_names, 1, url, ["127.0.0.9", "127.0.0.1"], []), job.start(ring, 0, 2, url)
    assert [each.result() for each in started] == [0, 1]


def test_a_name_that_never_resolves_is_named_at_the_timeout(monkeypatch):
    def fail(*_, **__):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", fail)
    with pytest.raises(rpc.RpcTimeoutError, match=r"'store.test:1', which cannot be found \(Name or service"):
        rpc.init_rpc("w1", rank=1, world_size=2, init_method="tcp://store.test:1", init_timeout=0.2)


def test_a_cpu_job_does_not_count_gpus_through_the_driver(monkeypatch, url):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "_device_count_nvml", lambda: -1)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: pytest.fail("the driver was loaded"))
    assert ring(0, 1, url) == 0


def with_uncounted_gpus(rank, url):
    torch.backends.cuda.is_built = lambda: True
    torch.cuda._device_count_nvml = lambda: -1
    torch.cuda.device_count = int
    return ring(rank, 2, url, None, {"device_maps": {"w0": {"cpu": 3}}} if rank else {})


def test_a_worker_that_has_not_counted_its_gpus_checks_the_maps_to_it(job, url):
    started = [job.start(with_uncounted_gpus, rank, url) for rank in range(2)]
    assert "names cuda:3, but 'w0' has 0 GPUs" in str(started[0].result())


def test_ctrl_c_ends_the_wait_for_ranks(processes, url):
    waiting = processes.start(ring, 0, 2, url)
    eventually(lambda: is_listening(url))
    os.kill(waiting.pid, signal.SIGINT)
    assert isinstance(waiting.result(), KeyboardInterrupt)


def signal_another_thread(url):
    """That wakes no sleep of the main thread's, and neither does a signal that comes just before the sleep begins."""

    def interrupt():
        eventually(lambda: is_listening(url))
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=interrupt).start()
    ring(0, 2, url)


def test_ctrl_c_that_does_not_wake_the_main_thread_ends_the_wait_for_ranks(processes, url):
    assert isinstance(processes.start(signal_another_thread, url).result(), KeyboardInterrupt)


def interrupt_at(url, functions):
    """Starts and shuts down with Ctrl-C at the call of each function in turn. Returns what each attempt left behind."""
    leftovers = []
    for function in ["nothing", *functions]:

        def hook(frame, event, _, function=function):
            if event == "call" and frame.f_code.co_qualname == function:
                sys.setprofile(None)
                signal.raise_signal(signal.SIGINT)

        sys.setprofile(hook)
        with contextlib.nullcontext() if function == "nothing" else pytest.raises(KeyboardInterrupt):
            rpc.init_rpc("w0", rank=0, world_size=1, init_method=url)
            rpc.shutdown()
        sys.setprofile(None)
        eventually(lambda: threading.active_count() == 1)
        leftovers.append((rpc._is_current_rpc_agent_set(), is_listening(url), listening_ports()))
    return leftovers


def test_ctrl_c_in_a_step_of_starting_or_closing_leaves_nothing_behind(job, url):
    starting = ["Registry.__init__", "Thread.start", "Agent.__init__", "Agent._greet", "LossRecorder.start"]
    closing = ["Session.finish", "Registry.close", "_close", "Session.close", "Agent.close", "Extensions.close"]
    leftovers = job.start(interrupt_at, url, starting + closing).result()
    assert leftovers == [(False, False, [])] * (1 + len(starting + closing))


def survivor(rank, url):
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=3, init_method=url)
    eventually(lambda: len(rpc.workers()) == 2)
    answer = rpc.rpc_sync(2 - rank, echo, (rank,))
    rpc.shutdown()
    return answer


def registered(url):
    with contextlib.suppress(rpc.RpcError):
        return [each["name"] for each in rpc.hooks.inspect_job(url, "ping")["workers"]]


def test_a_worker_that_dies_during_start_up_is_lost_and_the_rest_go_on(job, url):
    first = job.start(survivor, 0, url)
    doomed = job.start(survivor, 1, url)
    eventually(lambda: registered(url) == ["w0", "w1"])
    doomed.kill()
    doomed.join()
    assert job.start(survivor, 2, url).result() == 2
    assert first.result() == 0


def test_the_store_dying_during_start_up_is_explained(job, url):
    host = job.start(survivor, 0, url)
    other = job.start(survivor, 1, url)
    eventually(lambda: registered(url) == ["w0", "w1"])
    host.kill()
    assert "its host is gone" in str(other.result())


def test_older_programs_run_on_direct(url, monkeypatch, caplog):
    monkeypatch.delenv("FARCALL_BACKEND", raising=False)
    options = rpc.ProcessGroupRpcBackendOptions(2, rpc.timedelta(seconds=5), url)
    rpc.init_rpc("w0", rpc.BackendType.PROCESS_GROUP, 0, 1, options)
    with pytest.raises(rpc.RpcError, match="is already initialized"):
        rpc.init_rpc("w0", rank=0, world_size=1, init_method=url)
    assert rpc.get_rpc_timeout() == 5
    assert rpc.api._get_current_rpc_agent().record.backend == "DIRECT"
    rpc.shutdown()
    assert not caplog.records


def test_the_default_backend_needs_no_tensorpipe(url, monkeypatch, caplog):
    monkeypatch.delenv("FARCALL_BACKEND", raising=False)
    monkeypatch.setattr(bindings, "available", lambda: False)
    rpc.init_rpc("w0", rank=0, world_size=1, init_method=url, carrier="auto")
    answer = rpc.rpc_sync("w0", int, ("7",))
    rpc.shutdown()
    assert answer == 7
    assert not caplog.records


done = []


def finish_late(hops):
    time.sleep(0.02)  # Leaves a gap in which no call is on the wire.
    done.append(hops)
    if hops:
        rpc.rpc_async((rpc.get_rank() + 1) % 3, finish_late, (hops - 1,))


@pytest.mark.farcall_ranks(3)
def test_graceful_shutdown_waits_for_nested_work_that_nobody_awaits():
    rank = rpc.get_rank()
    if rank == 0:
        rpc.rpc_async(1, finish_late, (8,))
    rpc.shutdown()
    assert done == [hops for hops in range(8, -1, -1) if (9 - hops) % 3 == rank]


@pytest.mark.farcall_ranks(2)
def test_a_shutdown_that_times_out_says_whom_it_waited_for():
    if rpc.get_rank() == 0:
        with pytest.raises(rpc.RpcTimeoutError, match="waiting for 'worker1'"):
            rpc.shutdown(timeout=0.2)
    else:
        eventually(lambda: len(rpc.workers()) == 1)


@pytest.mark.farcall_ranks(2)
def test_a_shutdown_that_waits_keeps_saying_for_what():
    timing.PROGRESS_REPORT = 0.05
    messages = []

    def keep_message(record):
        messages.append(record.getMessage())
        if len(messages) == 2:
            set_event("slow")

    if rpc.get_rank() == 0:
        rpc.rpc_async(1, wait_event, ("slow",))
    else:
        logging.getLogger("farcall").addFilter(keep_message)
        rpc.shutdown()
        assert messages[1] == "shutdown on 'worker1' is waiting for support.wait_event (called by 'worker0') here."


@pytest.mark.farcall_ranks(2)
def test_a_local_shutdown_fails_its_calls_and_leaves_handlers_behind():
    if rpc.get_rank() == 0:
        future = rpc.rpc_async(1, wait_event, ("never",))
        wait_event("never started")
        rpc.shutdown(graceful=False)
        with pytest.raises(rpc.RpcError, match="shut down before"):
            future.wait()
    else:
        with pytest.raises(rpc.WorkerLostError):
            rpc.rpc_sync(0, wait_event, ("never",))
    set_event("never")


def test_exit_without_shutdown_is_clean_even_with_stuck_and_busy_handlers(tmp_path, url, farcall_backend):
    source = """
        import os, sys, threading, torch
        from farcall import rpc
        entered = threading.Barrier(3)
        def stuck():
            entered.wait()
            threading.Event().wait()
        def computing(matrix):
            entered.wait()
            while True:
                matrix @ matrix
        rpc.init_rpc("w0", sys.argv[2], 0, 1, init_method=sys.argv[1])
        held = rpc.remote("w0", stuck), rpc.remote("w0", computing, (torch.ones(400, 400),))
        entered.wait()
        if os.fork() == 0:
            sys.exit(0)
        assert os.wait()[1] == 0
    """
    ran = run_script(tmp_path, source, url, farcall_backend, PYTHONWARNINGS="ignore::DeprecationWarning")
    complaints = [line for line in ran.stderr.splitlines() if "has started TensorPipe" not in line]
    assert ran.returncode == 0, ran.stderr
    assert ran.stdout == ""
    assert complaints == []
