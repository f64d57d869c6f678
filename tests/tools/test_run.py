"""`farcall run`."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import free_port

import farcall

COMMAND = str(Path(sys.executable).with_name("farcall"))
BOOT = Path(farcall.__file__).with_name("boot")
FOR_TORCH = """
import os, torch, torch.distributed.rpc as rpc

def main(rank):
    options = rpc.TensorPipeRpcBackendOptions()
    rpc.init_rpc(f"w{rank}", rpc.BackendType.TENSORPIPE, rank, int(os.environ["WORLD_SIZE"]), options)
    print(rpc.rpc_sync(0, lambda: rpc.api._get_current_rpc_agent().record.backend), flush=True)
    rpc.shutdown()

if __name__ == "__main__":
    main(int(os.environ["RANK"])) if "RANK" in os.environ else torch.multiprocessing.spawn(main, nprocs=2)
"""


@pytest.fixture
def run(tmp_path):
    def run(*words, **environment):
        options = {"capture_output": True, "text": True, "timeout": 100, "cwd": tmp_path}
        return subprocess.run([COMMAND, "run", *words], env=os.environ | environment, **options)

    return run


@pytest.mark.parametrize("words", [["job.py"], ["-m", "job"]])
def test_arguments_and_the_exit_code_pass_through(run, tmp_path, words):
    (tmp_path / "job.py").write_text("import sys; print(__name__, sys.argv[1:]); sys.exit(7)")
    done = run(*words, "--help", "--", "a b", "")
    assert done.returncode == 7
    assert done.stdout == "__main__ ['--help', '--', 'a b', '']\n"


def test_a_shell_script_is_a_command(run, tmp_path):
    script = tmp_path / "go.sh"
    script.write_text('#!/bin/sh\necho "$1" "$PYTHONPATH"')
    script.chmod(0o755)
    assert run("go.sh", "word").stdout.startswith(f"word {BOOT}")


def test_a_signal_reaches_the_program():
    program = "import signal; print(flush=True); signal.pause()"
    with subprocess.Popen([COMMAND, "run", "-c", program], stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.send_signal(signal.SIGUSR1)
    assert process.returncode == -signal.SIGUSR1


def test_ranks_of_mp_spawn_run_on_the_backend_that_the_variable_names(run, tmp_path):
    (tmp_path / "job.py").write_text(FOR_TORCH)
    done = run(
        "job.py", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE="2", FARCALL_BACKEND="direct"
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("DIRECT") == 2, done.stderr


def test_ranks_of_torchrun(run, tmp_path):
    (tmp_path / "job.py").write_text(FOR_TORCH)
    done = run(
        "torchrun", "--master-addr", "127.0.0.1", "--master-port", str(free_port()), "job.py", FARCALL_BACKEND=""
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout == "TENSORPIPE\n", done.stderr


@pytest.mark.parametrize("first", ["import torch.distributed.nn.api.remote_module as home", "import farcall.train"])
def test_a_subprocess_has_it_whatever_it_imports_first(run, tmp_path, first):
    another_installation = shutil.copytree(BOOT, tmp_path / "boot")
    shown = "torch.distributed.nn.RemoteModule.__module__, type(torch.__loader__).__name__"
    check = f"{first}; import torch.distributed.nn; print({shown})"
    done = run(
        "-c",
        f"import subprocess, sys; subprocess.run([sys.executable, '-c', {check!r}])",
        PYTHONPATH=str(another_installation),
    )
    assert done.stdout == "farcall.train.remote_module SourceFileLoader\n"
    assert done.stderr == ""


def test_without_torch_nothing_is_loaded_and_the_users_sitecustomize_runs(run, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    program = "import sys; print(sorted(sys.modules), sys.path, sys.modules['sitecustomize'].__file__)"
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    plain = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert "customised" in plain
    assert plain in run(COMMAND, "run", "-c", program, PYTHONPATH=str(tmp_path)).stdout


@pytest.mark.parametrize(
    ("words", "text"), [([], "SCRIPT"), (["absent.py"], "absent.py"), (["./broken"], "cannot be run")]
)
def test_a_program_that_cannot_start(run, tmp_path, words, text):
    (tmp_path / "broken").touch(0o755)
    done = run(*words)
    assert done.returncode == 2
    assert text in done.stderr
