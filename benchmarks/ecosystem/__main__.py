"""Runs each program under torch's RPC and under `farcall run` on both backends, and compares results and times."""

from __future__ import annotations

import argparse
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np

PROGRAMS = ["replay_buffer", "collector", "feature_store", "pipeline"]
IMPLEMENTATIONS = ["torch", "tensorpipe", "direct"]
TIME_LIMIT = 300


def run(program: str, implementation: str, other_torch: Path | None = None) -> Any:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    environment |= {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if other_torch is not None:
        environment["PYTHONPATH"] = str(other_torch.resolve())
    starter = [sys.executable]
    if implementation != "torch":
        starter = [str(Path(sys.executable).with_name("farcall")), "run"]
        environment["FARCALL_BACKEND"] = implementation
    command = [*starter, "-m", f"{__package__}.{program}"]
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, env=os.environ | environment, text=True, process_group=0, **pipes) as process:
        try:
            output, errors = process.communicate(timeout=TIME_LIMIT)
        except BaseException:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    reports = [json.loads(line) for line in output.splitlines() if line.startswith('{"result"')]
    if process.returncode or [each["ran_on"] for each in reports] != [implementation]:
        sys.exit(f"{program} failed on {implementation}:\n{output}{errors}")
    return reports[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--program", action="append", choices=PROGRAMS, help="only this one; may be repeated")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without-rpc", type=Path, metavar="FOLDER", help="also check the results on this torch")
    arguments = parser.parse_args()
    print("| Seconds | torch RPC | farcall | On DIRECT | Times faster |\n|---|---:|---:|---:|---:|", flush=True)
    for program in arguments.program or PROGRAMS:
        rounds = [{each: run(program, each) for each in IMPLEMENTATIONS} for _ in range(arguments.rounds)]
        checked = list(rounds)
        if arguments.without_rpc:
            checked.append({"a torch without RPC": run(program, "tensorpipe", arguments.without_rpc)})
        for reports in checked:
            for name, report in reports.items():
                trouble = f"{program} on {name} disagrees with torch"
                np.testing.assert_allclose(report["result"], rounds[0]["torch"]["result"], rtol=1e-5, err_msg=trouble)
        times = [statistics.median(reports[each]["seconds"] for reports in rounds) for each in IMPLEMENTATIONS]
        print(f"| {program} |", *(f"{each:.2f} |" for each in times), f"{times[0] / times[1]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
