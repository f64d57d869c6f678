"""The examples, run as a user runs them, with low targets."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
RL = str(ROOT / "examples/rl_agent/main.py")
PARAM_SERVER = str(ROOT / "examples/param_server/main.py")


class Program:
    def __init__(self, args: list[str], env: dict[str, str]) -> None:
        inherited = {key: value for key, value in os.environ.items() if key not in ("RANK", "WORLD_SIZE")}
        self.process = subprocess.Popen(
            [sys.executable, *args],
            cwd=ROOT,
            env=inherited | env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,  # Also turns each redraw of the progress bar into a line.
            start_new_session=True,
        )
        self.output = ""

    def expect(self, pattern: str) -> re.Match[str]:
        """Read on until a line matches. pytest's timeout ends a wait that is in vain."""
        assert self.process.stdout
        for line in self.process.stdout:
            self.output += line
            if match := re.search(pattern, line):
                return match
        pytest.fail(f"ended without printing {pattern!r}:\n{self.output}")

    def expect_progress(self) -> None:
        """Wait for the step count to rise twice, since the first rise may be from earlier work."""
        seen: set[str] = set()
        while len(seen) < 3:
            seen.add(self.expect(r"steps=(\d+)")[1])

    def wait(self) -> int:
        assert self.process.stdout
        self.output += self.process.stdout.read()
        return self.process.wait()

    def close(self) -> None:
        if self.process.returncode is None:
            self.process.terminate()  # torchrun's ranks are in other sessions, so it has to end them itself.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(10)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.output += self.process.communicate()[0]
        print(self.output)  # Shown if the test failed.


Start = Callable[..., Program]


@pytest.fixture
def start(tmp_path: Path) -> Iterator[Start]:
    with contextlib.ExitStack() as cleanup:

        def start(*args: str, backend: str, **env: str) -> Program:
            program = Program([*args, "--out", str(tmp_path)], {"FARCALL_BACKEND": backend, **env})
            cleanup.callback(program.close)
            return program

        yield start


def check_saved(out: Path, reached: bool) -> None:
    assert (out / "curve.png").read_bytes().startswith(b"\x89PNG")
    weights = torch.load(out / "model.pt")
    assert weights
    assert all(tensor.isfinite().all() for tensor in weights.values())
    summary = json.loads((out / "summary.json").read_text())
    assert summary["steps"] > 0
    assert (summary["score"] >= summary["target"]) == reached


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


@pytest.mark.parametrize(
    ("backend", "args"),
    [
        # Random play earns about 22, and guessing gets a tenth of the digits right.
        pytest.param("tensorpipe", [RL, "--mode=step", "--target=40"], id="rl-step"),
        pytest.param("direct", [RL, "--mode=batched", "--target=40"], id="rl-batched"),
        pytest.param("tensorpipe", [PARAM_SERVER, "--shards=2", "--steps=200", "--target=0.85"], id="ps-async"),
        pytest.param(
            "tensorpipe",
            [PARAM_SERVER, "--shards=2", "--steps=200", "--target=0.85", "--device=cuda"],
            id="ps-cuda",
            marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")],
        ),
    ],
)
def test_learns(start: Start, tmp_path: Path, backend: str, args: list[str]) -> None:
    program = start(*args, backend=backend)
    assert program.wait() == 0
    assert "Traceback" not in program.output
    check_saved(tmp_path, reached=True)


def test_missed_target_is_an_error(start: Start, tmp_path: Path) -> None:
    program = start(RL, "--max-steps=1", backend="direct")
    assert program.wait() == 1
    assert "Missed the target of 475" in program.output
    check_saved(tmp_path, reached=False)


def test_torchrun(start: Start, tmp_path: Path) -> None:
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    program = start(
        *torchrun, f"--master-port={free_port()}", PARAM_SERVER, "--steps=200", "--target=0.85", backend="direct"
    )
    assert program.wait() == 0
    assert "is process" not in program.output  # It started no ranks of its own.
    check_saved(tmp_path, reached=True)


def test_killed_observer_is_restarted(start: Start, tmp_path: Path) -> None:
    program = start(RL, "--mode=batched", "--target=60", backend="tensorpipe")
    pid = int(program.expect(r"rank 1 is process (\d+)")[1])
    program.expect(r"steps=[1-9]")
    os.kill(pid, signal.SIGKILL)
    program.expect("observer1 joined")
    assert program.wait() == 0
    assert "observer1 left" in program.output
    check_saved(tmp_path, reached=True)


def test_trainers_are_killed_and_replaced_by_hand(start: Start, tmp_path: Path) -> None:
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "3"}

    def start_rank(rank: int) -> Program:
        return start(PARAM_SERVER, "--mode=sync", "--steps=1500", backend="direct", RANK=str(rank), **job)

    server, first, second = map(start_rank, range(3))
    server.expect(r"steps=[1-9]")
    first.process.kill()
    server.expect("trainer1 left")
    server.expect_progress()  # Batches no longer wait for it.
    second.process.kill()  # Now only a replacement can finish the job.
    server.expect("trainer2 left")

    replacement = start_rank(1)
    server.expect("trainer1 joined")
    assert server.wait() == 0
    assert replacement.wait() == 0
    check_saved(tmp_path, reached=True)
