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

import psutil
import pytest
import torch

ROOT = Path(__file__).resolve().parents[1]
RL = str(ROOT / "examples/rl_agent/main.py")
PARAM_SERVER = str(ROOT / "examples/param_server/main.py")
PIPELINE = str(ROOT / "examples/pipeline/main.py")
LLM_RL = str(ROOT / "examples/llm_rl/main.py")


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
            match = re.search(pattern, line)
            if match:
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

    def check_quiet(self, outcome: str = "Reached") -> None:
        """A healthy run prints its progress bar and its result, and nothing else but the carrier's warning."""
        *bar, result = [line for line in self.output.splitlines() if line.strip() and "started TensorPipe" not in line]
        assert [line for line in bar if not re.fullmatch(r"\[\w+\] [a-z ]+: +\d+%\|.*\| \d+/\d+.*", line)] == []
        assert result.startswith(f"{outcome} the target")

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
            if backend == "carrier":
                backend = "tensorpipe"
                env = env | {"FARCALL_CARRIER": "tensorpipe"}
            program = Program([*args, "--out", str(tmp_path)], {"FARCALL_BACKEND": backend, **env})
            cleanup.callback(program.close)
            return program

        yield start


def check_saved(out: Path, reached: bool) -> float:
    """Return the final score."""
    assert (out / "curve.png").read_bytes().startswith(b"\x89PNG")
    weights = torch.load(out / "model.pt")
    assert weights
    assert all(tensor.isfinite().all() for tensor in weights.values())
    summary = json.loads((out / "summary.json").read_text())
    assert summary["steps"] > 0
    assert (summary["score"] >= summary["target"]) == reached
    return float(summary["score"])


def free_port() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


# Most of a test's time goes on imports, so each one covers a different mix of example, mode and backend.
# Random play earns about 22, and guessing gets a tenth of the digits right.


def test_agent_learns_under_torchrun(start: Start, tmp_path: Path) -> None:
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    program = start(*torchrun, f"--master-port={free_port()}", RL, "--mode=step", "--target=40", backend="direct")
    assert program.wait() == 0
    assert program.output.count("Reached the target") == 1  # No rank started a job of its own.
    assert "Traceback" not in program.output
    check_saved(tmp_path, reached=True)


def test_step_mode_is_a_torch_rpc_program(start: Start, tmp_path: Path) -> None:
    program = start("-m", "benchmarks.on_torch", RL, "--observers=1", "--max-steps=1", "--target=1", backend="unused")
    assert program.wait() == 0
    check_saved(tmp_path, reached=True)


def test_sharded_server_learns_but_fails_an_impossible_target(start: Start, tmp_path: Path) -> None:
    program = start(PARAM_SERVER, "--shards=2", "--steps=200", "--target=1.01", backend="tensorpipe")
    assert program.wait() == 1
    program.check_quiet("Missed")
    assert check_saved(tmp_path, reached=False) > 0.85


def test_sharded_server_learns_through_autograd(start: Start, tmp_path: Path) -> None:
    program = start(PARAM_SERVER, "--mode=autograd", "--shards=2", "--steps=200", "--target=0.85", backend="carrier")
    assert program.wait() == 0
    program.check_quiet()
    check_saved(tmp_path, reached=True)


def test_pipeline_reaches_its_target(start: Start, tmp_path: Path) -> None:
    program = start(PIPELINE, backend="direct")
    assert program.wait() == 0
    program.check_quiet()
    assert check_saved(tmp_path, reached=True) >= 0.95


def test_the_language_model_learns_with_a_generator_killed_and_another_added(start: Start, tmp_path: Path) -> None:
    program = start(LLM_RL, backend="tensorpipe")
    assert program.wait() == 0
    assert "lost worker 'generator0'" in program.output
    assert "Adding generator2" in program.output
    assert "Traceback" not in program.output
    assert check_saved(tmp_path, reached=True) >= 0.95


def ranks_of(program: Program) -> list[psutil.Process]:
    children = [each for each in psutil.Process(program.process.pid).children() if "spawn_main" in str(each.cmdline())]
    return sorted(children, key=lambda each: (each.create_time(), each.pid))


@pytest.mark.parametrize(("mode", "backend"), [("batched", "carrier"), ("futures", "direct")])
def test_a_killed_observer_is_restarted(start: Start, tmp_path: Path, mode: str, backend: str) -> None:
    program = start(RL, f"--mode={mode}", "--observers=1", "--target=60", backend=backend)
    program.expect(r"steps=[1-9]")
    ranks_of(program)[1].kill()
    program.expect(r"'observer1' \(rank 1\) died")
    assert program.wait() == 0  # Only the replacement was left to get it there.
    assert "Traceback" not in program.output
    check_saved(tmp_path, reached=True)


def test_impala_learns_with_one_actor_killed_and_one_stopped(start: Start, tmp_path: Path) -> None:
    program = start(RL, "--mode=impala", "--target=100", backend="tensorpipe")
    program.expect(r"steps=[1-9]")
    _, killed, stopped = ranks_of(program)
    killed.kill()
    stopped.suspend()
    assert program.wait() == 0
    assert "unresponsive_timeout)). Restart 1" in program.output
    assert "Traceback" not in program.output
    check_saved(tmp_path, reached=True)


def test_shards_resume_from_their_checkpoints_unless_those_are_damaged(start: Start, tmp_path: Path) -> None:
    command = PARAM_SERVER, "--trainers=1", "--steps=1500", "--target=0.9"
    program = start(*command, backend="tensorpipe")
    program.expect(r"steps=[2-9]\d\d")
    ranks_of(program)[0].kill()
    program.expect(r"Resuming from .* at step [1-9]")
    program.expect_progress()
    program.process.kill()
    resumed = start(*command, backend="direct")
    assert resumed.wait() == 0
    assert re.search(r"Resuming from .* at step [1-9]", resumed.output)
    check_saved(tmp_path, reached=True)

    [checkpoint] = tmp_path.glob("*.ckpt")
    damaged = bytearray(checkpoint.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    checkpoint.write_bytes(damaged)
    refused = start(*command, backend="direct")
    assert refused.wait() == 1
    assert f"{checkpoint} is damaged" in refused.output
    assert "Traceback" not in refused.output
    assert checkpoint.read_bytes() == damaged


def test_a_trainer_is_killed_and_replaced_by_hand(start: Start, tmp_path: Path) -> None:
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": "3"}

    def start_rank(rank: int) -> Program:
        return start(PARAM_SERVER, "--mode=sync", backend="direct", RANK=str(rank), **job)

    server, first, second = map(start_rank, range(3))
    server.expect(r"steps=[1-9]")
    first.process.kill()
    server.expect("lost worker 'trainer1'")
    server.expect_progress()  # Batches no longer wait for it.
    second.process.kill()  # Now only a replacement can finish the job.
    server.expect("lost worker 'trainer2'")

    replacement = start_rank(1)
    assert server.wait() == 0
    assert replacement.wait() == 0
    check_saved(tmp_path, reached=True)
