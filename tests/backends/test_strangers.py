"""Garbage and strangers on a job's own ports."""

import contextlib
import os
import pickle
import random
import select
import socket
import types

import pytest
import torch
from fuzz_parsers import HELLO
from support import as_root, echo, listening_ports, run_script, visit

from farcall import rpc
from farcall.backends import observer
from farcall.backends.base import Contact, Identity, Settings
from farcall.backends.datapath import wire
from farcall.backends.direct import DirectBackend
from farcall.backends.net import handshake, network
from farcall.backends.net.errors import RefusedError
from farcall.rpc.startup import lifecycle, store

pytestmark = pytest.mark.off_carrier


def record_of(rank):
    return rpc.api._get_current_rpc_agent().membership.find(rank).record


def test_garbage_and_silence_cost_only_that_connection(farcall_job):
    record = record_of(1)
    rng = random.Random(0)
    hello = handshake.pack(handshake.Dialling(b"other", HELLO).greet())
    junk = [b"", b"GET / HTTP/1.1\r\n\r\n", rng.randbytes(100_000), hello, hello[:9], b"FARC\xff\xff", b"FARC\2\0[]"]
    with contextlib.ExitStack() as stack:
        for data in junk + [b""] * 300:
            over_tcp = stack.enter_context(socket.create_connection((record.host, record.port)))
            for sock in (over_tcp, stack.enter_context(network.connect_local(record.contact))):
                with contextlib.suppress(OSError):
                    sock.sendall(data)
        assert rpc.rpc_sync(1, echo, (torch.ones(100_000),)).sum() == 100_000
    assert len(rpc.rpc_sync(1, rpc.workers)) == 2


@pytest.mark.farcall(_transports=["shm", "uv"], _channels=["mpt_uv", "basic"])
def test_a_cpu_job_has_one_port_for_each_worker(farcall_job):
    assert rpc.rpc_sync(1, len, (torch.ones(10 << 20),)) == 10 << 20
    assert rpc.rpc_sync(1, listening_ports) == [record_of(1).port]


@as_root
def test_a_spawned_job_with_no_key_admits_only_its_own_user(tmp_path):
    source = """
        import os, subprocess, sys
        from farcall import rpc
        from farcall.backends import observer

        def ask_as_nobody(agent):
            os.setuid(65534)
            try:
                observer.ask(agent.record.contact, agent.admission.job, agent.uid, b"", True, b"\\7ping", 10)
            except Exception as error:
                print(error)

        def main(rank):
            assert rpc.rpc_sync(1 - rank, int) == 0
            if rank == 0:
                agent = rpc.api._get_current_rpc_agent()
                if os.fork() == 0:
                    return ask_as_nobody(agent)
                os.wait()
                address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
                print([each["name"] for each in rpc.hooks.inspect_job(address, "ping")["workers"] if "report" in each])

        if __name__ == "__main__":
            rpc.spawn(main, 2)
    """
    refusal, own = run_script(tmp_path, source, FARCALL_TRUST_NETWORK="1").stdout.splitlines()
    assert "admits only the user who started it" in refusal
    assert own == "[worker0] ['worker0', 'worker1']"


def test_a_private_worker_dials_no_port():
    """Anyone on the host can write a record that names their own."""
    losses = []
    backend = DirectBackend(Settings(is_private=True))
    with contextlib.closing(backend), socket.create_server(("127.0.0.1", 0)) as stranger:
        backend.start(Identity(1, "me", "job"), types.SimpleNamespace(on_lost=lambda *loss: losses.append(loss)))
        backend.add_peer(2, "stranger", Contact(*stranger.getsockname()), {})
        backend.link(2)
        while not losses:
            backend.poll()
        assert "no process of this user" in losses[0][1]
        assert not select.select([stranger], [], [], 0)[0]


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.farcall(secret="right", elastic=True)
def test_nothing_is_unpickled_or_told_without_the_secret(farcall_job, farcall_backend, processes, tmp_path):
    record = record_of(1)
    job = rpc.api._get_current_rpc_agent().admission.job
    uid = rpc.hooks.incarnation(1)
    with pytest.raises(RefusedError, match="another key"):
        observer.ask(record.contact, job, uid, b"wrong", False, b"\7ping", 5)
    with socket.create_connection((record.host, record.port)) as sock:
        sock.sendall(handshake.pack(handshake.Dialling(b"", HELLO._replace(job=job, listener=uid)).greet()))
        sock.sendall(wire.bare(b"\6" + pickle.dumps(Touch(str(tmp_path / "owned")))))
        with contextlib.suppress(ConnectionResetError):
            while sock.recv(4096):
                pass
    assert not (tmp_path / "owned").exists()
    for secret, expected in [("wrong", "keys differ"), ("", "keys differ"), ("right", "guest")]:
        environment = {"FARCALL_BACKEND": farcall_backend, "FARCALL_SECRET": secret}
        assert expected in str(
            processes.start(visit, "guest", 5, farcall_job.init_method, ["guest"], **environment).result()
        )
    assert rpc.rpc_sync(1, echo, (1,)) == 1
    assert "right" not in farcall_job.output("worker1")


def connect_as_nobody(local):
    os.setuid(65534)
    with socket.socket(socket.AF_UNIX) as sock:
        sock.connect("\0" + local)
        sock.settimeout(5)
        return sock.recv(1)


@as_root
def test_the_unix_socket_hangs_up_on_another_user(farcall_job, processes):
    assert processes.run(connect_as_nobody, (record_of(1).local,)) == [b""]


@pytest.mark.parametrize(
    ("options", "warnings"), [({}, 0), ({"trust_network": True}, 1), ({"trust_network": True, "secret": "set"}, 0)]
)
def test_listening_beyond_loopback_without_a_key_warns_once(monkeypatch, caplog, tmp_path, options, warnings):
    monkeypatch.setattr(store, "listening_addresses", lambda _: ("127.0.0.1", "127.0.0.1"))
    monkeypatch.setattr(lifecycle.network, "is_loopback", lambda _: False)
    rpc.init_rpc("w0", "direct", 0, 1, init_method=f"file://{tmp_path}/store", **options)
    rpc.shutdown()
    assert caplog.text.count("can run code here") == warnings
    assert len(caplog.records) == warnings
