"""`farcall store` and `farcall worker`, on three hosts."""

import contextlib
import subprocess
import sys
from pathlib import Path

import pytest
from support import eventually, hosts, move_to

from farcall import rpc
from farcall.rpc import hooks
from farcall.tools import cli
from farcall.tools.commands import status

COMMAND = str(Path(sys.executable).with_name("farcall"))
STORE = "10.99.0.1:29500"


def join(namespace, name, rank):
    move_to(namespace)
    rpc.init_rpc(name, rank=rank, init_method=f"tcp://{STORE}", silence_timeout=2, secret="ours")


def first_life(namespace):
    """The class is in `__main__`, so once this process is gone only the recipe has it."""
    join(namespace, "driver", 0)
    scope = vars(sys.modules["__main__"])
    exec("class Where:\n def get(self): import os, this_host; return os.getpid(), this_host.NAME", scope)
    rpc.wait_for_worker("server", 60)
    return rpc.service("where", "server", scope["Where"]).rpc_sync().get()


def witness(namespace, pipe):
    join(namespace, "witness", "auto")
    pipe.send(rpc.get_rank())
    pipe.recv()


def second_life(namespace, servers_host):
    def link(state):
        subprocess.run(["ip", "-n", servers_host, "link", "set", "eth0", state], check=True)

    join(namespace, "driver", 0)
    where = rpc.lookup("where", 0)
    items = rpc.Queue(5)
    before = where.rpc_sync().get()
    link("down")
    eventually(lambda: "server" not in [each.name for each in rpc.workers()], 30)
    link("up")
    after = where.rpc_sync().get()
    items.put(after)
    return before, after, "\n".join(status.render(hooks.inspect_job(STORE, "status", "ours")))


@pytest.mark.netns
def test_hosts_are_lost_and_come_back(processes, tmp_path, monkeypatch):
    monkeypatch.setenv("FARCALL_SECRET", "ours")
    (tmp_path / "this_host.py").write_text("NAME = 'c'")
    with hosts(3) as (a, b, c), contextlib.ExitStack() as stack:

        def start(namespace, *words):
            command = ["ip", "netns", "exec", namespace, COMMAND, *words]
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True))
            stack.callback(process.kill)
            return process

        server = start(c, "worker", STORE, "--name", "server", "--import", "this_host", "--max-restarts", "1")
        store = start(a, "store", STORE)
        assert STORE in store.stdout.readline()
        made = processes.start(first_life, b).result()
        ours, theirs = processes.pipe()
        processes.start(witness, a, theirs)
        assert ours.recv() != 1
        before, after, shown = processes.start(second_life, b, c).result()
        assert made == before
        assert before != after
        assert after[1] == "c"
        assert [line.split()[-1] for line in shown.splitlines() if " server " in line] == ["1", "serving"]
        assert "\n1      5 " in shown.partition("Queues")[2]
        for process in (server, store):
            process.terminate()
            assert process.wait() == 0


@pytest.mark.parametrize(
    ("argv", "code", "phrase"),
    [
        (["store", "29500"], 2, "HOST:PORT"),
        (["store", "192.0.2.1:29500"], 3, "an address of this host"),
        (["worker", "localhost:1", "--name", "a b"], 2, "Use letters"),
        (["worker", "localhost:1", "--name", "a", "--max-restarts", "-1"], 2, "0 or more"),
        (["worker", "localhost:1", "--name", "a", "--max-restarts", "9", "--import", "absent"], 1, "named 'absent'"),
    ],
)
def test_mistakes(argv, code, phrase, capsys):
    try:
        ended_with = cli.main(argv)
    except SystemExit as error:
        ended_with = error.code
    assert ended_with == code
    assert phrase in capsys.readouterr().err


def test_a_worker_with_the_wrong_key_exits_as_status_does(monkeypatch, capfd):
    with subprocess.Popen([COMMAND, "store", "127.0.0.1:0"], stdout=subprocess.PIPE, text=True) as store:
        try:
            address = store.stdout.readline().split()[-1].rstrip(".")
            monkeypatch.setenv("FARCALL_SECRET", "another")
            assert cli.main(["worker", address, "--name", "a", "--max-restarts", "9"]) == cli.NO_JOB
        finally:
            store.terminate()
    assert "key" in capfd.readouterr().err.splitlines()[-1]
