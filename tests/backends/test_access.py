"""Who gets into a job on default settings, and what the network sees of it. Each test has hosts of its own."""

import contextlib
import os
import pickle
import random
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import NOBODY, PATIENCE, echo, eventually, hosts, listening_ports, move_to

from farcall import rpc
from farcall.backends.datapath import wire
from farcall.backends.net import handshake, network
from farcall.rpc import keys
from farcall.rpc.protocol import records

pytestmark = [pytest.mark.netns, pytest.mark.off_carrier]

STORE = "10.99.0.1:29500"
TEXT = b"a private record"
ran = []


@pytest.fixture
def two_hosts(processes, farcall_backend):
    processes.environment["FARCALL_BACKEND"] = farcall_backend
    with hosts(2) as namespaces:
        yield namespaces


@pytest.fixture
def open_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o1777)
        yield Path(folder)


def join(namespace, rank, size=None, **options):
    move_to(namespace)
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=size, init_method=f"tcp://{STORE}", **options)


def record_run(what):
    ran.append(what)


def become(user, namespace):
    move_to(namespace)
    "".encode("idna")  # Another user may not be able to import it.
    os.setuid(user)
    tempfile.tempdir = None


def call_as(namespace, user, rank):
    become(user, namespace)
    rpc.init_rpc(f"w{rank}", rank=rank, init_method=f"tcp://{STORE}", init_timeout=20)
    rpc.rpc_sync("w0", record_run, (user,))
    rpc.shutdown()


def serve_as(namespace, user, pipe):
    become(user, namespace)
    rpc.init_rpc("w0", rank=0, init_method=f"tcp://{STORE}")
    pipe.send(listening_ports() if user == 0 else None)
    pipe.recv()
    return ran


@pytest.mark.parametrize("has_home", [True, False])
def test_another_user_of_the_host_runs_no_code(processes, two_hosts, open_folder, has_home):
    def home_of(user):
        return {"HOME": str(open_folder / str(user)) if has_home else "/proc", "TMPDIR": str(open_folder)}

    owner = NOBODY - 1
    host = two_hosts[0]
    ours, theirs = processes.pipe()
    server = processes.start(serve_as, host, owner, theirs, **home_of(owner))
    assert ours.poll(PATIENCE)
    assert "The keys differ" in str(processes.start(call_as, host, NOBODY, 1, **home_of(NOBODY)).result())
    assert processes.start(call_as, host, owner, 2, **home_of(owner)).result() is None
    ours.send(None)
    assert server.result() == [owner]


class RecordsWhenUnpickled:
    def __reduce__(self):
        return record_run, ("a stranger's pickle",)


def try_every_port(namespace, ports):
    move_to(namespace)
    store = dist.TCPStore("10.99.0.1", 29500)
    log = store.get("farcall/job/0")
    first = records.Record(**records.signing.read(b"", "record", log).fields)
    hello = handshake.Hello(first.incarnation, 7, "me", 1, first.incarnation, handshake.MAIN, False)
    pickled = pickle.dumps(RecordsWhenUnpickled())
    greeting = handshake.pack(handshake.Dialling(b"", hello).greet())
    for port in ports:
        for data in (
            b"GET / HTTP/1.1\r\n\r\n",
            random.Random(0).randbytes(9999),
            greeting + wire.bare(b"\6" + pickled),
        ):
            with socket.create_connection(("10.99.0.1", port)) as sock, contextlib.suppress(OSError):
                sock.sendall(data)
                sock.shutdown(socket.SHUT_WR)
                while sock.recv(4096):
                    pass
    for entry in (records.Departure(first.incarnation, first.incarnation), first):
        store.append("farcall/job/0", records.to_line(entry, b"") + pickled)


def test_a_stranger_at_the_store_and_at_each_port_changes_nothing(processes, two_hosts):
    ours, theirs = processes.pipe()
    server = processes.start(serve_as, two_hosts[0], 0, theirs)
    assert ours.poll(PATIENCE)
    ports = ours.recv()
    assert len(ports) == 2
    assert processes.start(try_every_port, two_hosts[1], ports).result() is None
    assert processes.start(call_as, two_hosts[1], 0, 1).result() is None
    ours.send(None)
    assert server.result() == [0]


def private_tensor(copies):
    return torch.frombuffer(bytearray(TEXT * copies), dtype=torch.uint8)


def publish():
    latest = rpc.Latest()
    latest.publish(private_tensor(1 << 15))
    ran.append(latest)
    return latest


def overheard(namespace, rank, options):
    """Rank 1 uses every kind of traffic, and returns what its link shows of that."""
    if rank == 0:
        join(namespace, 0, 2, **options)
        return rpc.shutdown()
    move_to(namespace)
    tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
    tap.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE, so that no packet is missed.
    tap.bind(("eth0", 0))
    join(namespace, 1, 2, **options)
    for value in (TEXT, private_tensor(10), private_tensor(1 << 16)):
        for _ in range(3):
            rpc.rpc_sync(0, echo, (value,))
        rpc.remote(0, echo, (value,)).to_here()
    rpc.rpc_sync(0, publish).get()
    rpc.kv.set("key", TEXT)
    assert all("report" in each for each in rpc.hooks.inspect_job(STORE, "stacks")["workers"])
    rpc.shutdown()
    packets = []
    with contextlib.suppress(BlockingIOError):
        while True:
            packets.append(tap.recv(1 << 17, socket.MSG_DONTWAIT))
    signs = {
        "payload": TEXT,
        "function": b"echo",
        "stacks": b"farcall-pool",
        "key": keys.find_key(None, False).secret,
    }
    return {name for name, sign in signs.items() if any(sign in packet for packet in packets)}


@pytest.mark.parametrize(("trust", "readable"), [("", set()), ("1", {"payload", "function", "stacks"})])
def test_a_listener_on_the_link_reads_nothing_unless_the_network_is_trusted(processes, two_hosts, trust, readable):
    processes.environment["FARCALL_TRUST_NETWORK"] = trust
    assert processes.run(overheard, *[(two_hosts[rank], rank, {}) for rank in range(2)]) == [None, readable]


def swap_halves(data):
    return data[len(data) // 2 :] + data[: len(data) // 2]


DAMAGE = {
    "change": lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:],
    "drop": lambda data: data[:500] + data[501:],
    "repeat": lambda data: data + data,
    "reorder": swap_halves,
}


class Relay:
    """Every connection that this process dials goes through it. Once armed, it damages the next long read."""

    def __init__(self):
        self.damage = []
        self._resolve = network.resolve_all
        network.resolve_all = self._divert

    def _divert(self, host, port):
        if port in (0, 29500):
            return self._resolve(host, port)
        listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._connect, args=(listener, (host, port)), daemon=True).start()
        return [(socket.AF_INET, listener.getsockname())]

    def _connect(self, listener, address):
        near = listener.accept()[0]
        far = socket.create_connection(address)
        threading.Thread(target=self._copy, args=(near, far), daemon=True).start()
        self._copy(far, near)

    def _copy(self, source, target):
        with contextlib.suppress(OSError):
            for data in iter(lambda: source.recv(1 << 16), b""):
                target.sendall(self.damage.pop()(data) if self.damage and len(data) > 1000 else data)
            target.shutdown(socket.SHUT_RDWR)


def checked(number, tensor):
    ran.append((number, bool(tensor.eq(number).all())))


def behind_a_relay(namespace, rank, damage, size):
    """Rank 1 dials every connection, since rank 0 begins none."""
    if rank == 0:
        join(namespace, 0, 2)
        rpc.shutdown()
        return ran
    relay = Relay()
    join(namespace, 1, 2)
    rpc.rpc_sync(0, checked, (0, torch.zeros(size)))
    relay.damage.append(DAMAGE[damage])
    calls = [rpc.rpc_async(0, checked, (number, torch.full((size,), number))) for number in (1, 2)]
    eventually(lambda: len(rpc.workers()) == 1)
    if damage != "repeat":  # The first copy is whole, and may hold both calls.
        with pytest.raises(rpc.WorkerLostError):
            calls[-1].wait()
    rpc.shutdown()


@pytest.mark.parametrize("size", [500, 1 << 20])
@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("farcall_backend", ["tensorpipe"], indirect=True)
def test_what_a_relay_damages_closes_the_connection_and_never_arrives(processes, two_hosts, damage, size):
    served, outcome = processes.run(behind_a_relay, *[(two_hosts[rank], rank, damage, size) for rank in range(2)])
    assert outcome is None
    assert all(is_right for _, is_right in served)
    assert len(set(served)) == len(served)


@pytest.mark.parametrize("late_rank", [0, 1])
def test_hosts_with_different_keys_are_named_at_once(processes, two_hosts, tmp_path, late_rank):
    """`init_timeout` is far longer than a test waits."""
    order = [1 - late_rank, late_rank]
    started = {rank: processes.start(join, two_hosts[rank], rank, 2, HOME=str(tmp_path / str(rank))) for rank in order}
    for rank, process in started.items():
        message = str(process.result())
        assert f"('10.99.0.{rank + 1}') has another key than 'w{1 - rank}' on " in message
        assert f"('10.99.0.{2 - rank}'). FARCALL_SECRET, or else the key file, must match" in message
        assert f"The key here is from {tmp_path}/{rank}/.config/farcall/key" in message


def test_the_store_command_turns_another_key_away_before_it_can_begin_the_job(processes, two_hosts):
    command = ["ip", "netns", "exec", two_hosts[0], Path(sys.executable).with_name("farcall"), "store", STORE]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as store:
        try:
            store.stdout.readline()
            refusal = processes.start(join, two_hosts[1], 1, FARCALL_SECRET="wrong").result()
            assert "another key than 'farcall store'" in str(refusal)
            assert processes.start(join, two_hosts[1], 1).result() is None
        finally:
            store.kill()
