import subprocess
import sys
from pathlib import Path

import pytest


def check_soak(*options):
    command = [sys.executable, "-m", "benchmarks.soak", "--seconds=4", "--kill-every=0.4", *options]
    ran = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1], timeout=110)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    report = {line[:20].strip(): float(line[20:].replace(",", "")) for line in ran.stdout.splitlines()}
    assert report["calls"] > 100
    assert all(report[name] > 0 for name in ("kills", "queued items", "streamed items", "versions read"))


@pytest.mark.also_on_carrier
def test_a_short_soak_keeps_every_promise(farcall_backend):
    check_soak("--backend", farcall_backend)


@pytest.mark.netns
def test_so_does_one_on_several_hosts():
    check_soak("--hosts=3")
