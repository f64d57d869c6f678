"""Private buffers are reused and given back, and are refused where touching them would kill the process."""

import math

import pytest

from farcall.backends import timing
from farcall.backends.datapath import headroom
from farcall.backends.datapath.buffers import BufferPool, NoMemoryError, private_copies

MIB = 1 << 20


def test_buffers_are_reused_and_trimmed(monkeypatch):
    pool = BufferPool()
    (first,) = pool.take([MIB])
    first[:4] = b"warm"
    assert pool.take([MIB])[0][:4] != b"warm"
    del first
    assert pool.take([MIB])[0][:4] == b"warm"
    assert pool.trim()
    assert pool.idle_bytes() == 2 * MIB
    monkeypatch.setattr(timing, "IDLE_MEMORY", 0)
    assert not pool.trim()
    assert pool.idle_bytes() == 0


def test_more_than_the_headroom_is_refused(monkeypatch):
    monkeypatch.setattr(headroom, "available_bytes", lambda: 30 * MIB)
    parts = BufferPool().take([MIB] * 20) * 2
    for refused in (BufferPool().copies, private_copies, lambda _: BufferPool().take([40 * MIB])):
        with pytest.raises(NoMemoryError, match=r"not enough memory for its 40\.0 MiB"):
            refused(parts)


HOST = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB\nSwapFree: 0 kB\nHugePages_Total: 0\n"}
UNIFIED = {
    "proc/self/cgroup": "0::/job/step\n",
    "sys/fs/cgroup/job/step/memory.max": "max\n",
    "sys/fs/cgroup/job/memory.max": "5000\n",
    "sys/fs/cgroup/job/memory.current": "4000\n",
    "sys/fs/cgroup/job/memory.stat": "active_file 30\ninactive_file 4\n",
}
LEGACY = {
    "proc/self/cgroup": "2:cpu:/\n4:memory:/hidden/by/the/container\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "700\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "200\n",
    "sys/fs/cgroup/memory/memory.stat": "total_active_file 10\ntotal_inactive_file 2\n",
}


@pytest.mark.parametrize(
    ("files", "expected"), [({}, math.inf), (HOST, 8000 << 10), (HOST | UNIFIED, 1034), (HOST | LEGACY, 512)]
)
def test_the_headroom_is_the_least_of_the_hosts_and_the_containers(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert headroom.available_bytes(tmp_path) == expected
