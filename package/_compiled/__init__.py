"""Imports the modules on a call's path as mypyc has compiled them, if it has. Their source runs the same, more slowly.

A build lies in a folder here that is named after a checksum of the source. So after an edit, Python runs the source
until the next build, and never an outdated binary.
"""

from __future__ import annotations

import importlib.util
import os
import sys
import zlib
from collections.abc import Callable, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from pathlib import Path

MODULES = [
    "backends.datapath.bulk_connection",
    "backends.datapath.byte_stream",
    "backends.datapath.connection",
    "backends.datapath.encryption",
    "backends.datapath.mailboxes",
    "backends.datapath.sockets",
    "backends.datapath.stripes",
    "backends.datapath.sync_connection",
    "backends.datapath.wire",
    "backends.direct",
    "backends.interrupts",
    "backends.net.noise",
    "backends.net.poller",
    "backends.net.spinner",
    "backends.wakeup",
    "rpc.codec.message",
    "rpc.codec.names",
    "rpc.codec.plain",
    "rpc.core.calls.call",
    "rpc.core.calls.call_table",
    "rpc.core.calls.callee",
    "rpc.core.calls.caller",
    "rpc.core.calls.dispatcher",
    "rpc.core.calls.invoker",
    "rpc.core.calls.outgoing",
    "rpc.core.calls.packer",
    "rpc.core.calls.replier",
    "rpc.core.calls.request",
    "rpc.core.calls.results",
    "rpc.core.calls.transports",
    "rpc.core.calls.updates",
    "rpc.core.cluster.control_plane",
    "rpc.core.cluster.membership",
    "rpc.core.cluster.peer",
    "rpc.core.status",
    "rpc.core.values.references",
    "rpc.core.values.slot",
    "rpc.protocol.frames",
    "rpc.protocol.states",
    "rpc.protocol.window",
    "rpc.runtime.call_stats",
    "rpc.runtime.executor",
    "rpc.runtime.fifo_lock",
    "rpc.runtime.modes",
    "rpc.runtime.outcome",
    "rpc.runtime.pool_thread",
    "rpc.runtime.timer_thread",
    "rpc.runtime.waits",
    "rpc.serving.serial.sequencer",
    "rpc.torch_private",
]
LIBRARY = "core"  # mypyc puts all the code in one library, and makes a small stub for each module.


def build_name(folder_of: Callable[[str], Path]) -> str:
    """`folder_of` finds `backends` and `rpc`, which a checkout does not have inside this package."""
    checksum = 0
    for module in MODULES:
        package, *path = module.split(".")
        checksum = zlib.crc32(folder_of(package).joinpath(*path).with_suffix(".py").read_bytes(), checksum)
    return f"build_{checksum:08x}"


def stub_name(module: str) -> str:
    return module.replace(".", "__")


def _installed_folder(package: str) -> Path:
    spec = importlib.util.find_spec(f"farcall.{package}")
    assert spec is not None
    assert spec.origin is not None
    return Path(spec.origin).parent


class _Finder:
    def __init__(self, stubs: dict[str, Path]) -> None:
        self._stubs = stubs

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        return importlib.util.spec_from_file_location(name, self._stubs[name]) if name in self._stubs else None


def install() -> str:
    """Returns why the compiled modules are not used, or else nothing."""
    if os.environ.get("FARCALL_PURE_PYTHON", "0") not in ("", "0"):
        return "FARCALL_PURE_PYTHON is set"
    folders = {package: _installed_folder(package) for package in ("backends", "rpc")}
    build = Path(__file__).with_name(build_name(folders.__getitem__))
    suffix = EXTENSION_SUFFIXES[0]
    stubs = {f"farcall.{module}": build / f"{stub_name(module)}{suffix}" for module in MODULES}
    if not all(path.exists() for path in (build / f"{LIBRARY}__mypyc{suffix}", *stubs.values())):
        return "it was not built, or has changed since. Install a C compiler and Python's headers, then farcall again"
    sys.meta_path.insert(0, _Finder(stubs))
    return ""
