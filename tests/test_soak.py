import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.also_on_carrier
def test_a_short_soak_keeps_every_promise(farcall_backend):
    command = [sys.executable, "-m", "benchmarks.soak", "--seconds=4", "--kill-every=0.4", "--backend", farcall_backend]
    ran = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[1], timeout=110)
    assert ran.returncode == 0, ran.stdout + ran.stderr
    report = {line[:20].strip(): float(line[20:].replace(",", "")) for line in ran.stdout.splitlines()}
    assert report["kills"] > 0
    assert report["calls"] > 100
    assert report["queued items"] > 0
    assert report["streamed items"] > 0
