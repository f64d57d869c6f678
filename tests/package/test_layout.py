"""The public names, the signatures that torch programs rely on, and who may import whom."""

import ast
import inspect
import re
import tomllib
from collections import Counter
from pathlib import Path

import pytest
from torch.distributed import rpc as torch_rpc

from farcall import rpc

ROOT = Path(__file__).parents[2]
PUBLIC = """
BackendType CurrentCall DirectRpcBackendOptions FaultyRpcBackendOptions Future ProcessGroupRpcBackendOptions RRef
RRefInfo RRefLeakError RpcBackendOptions RpcCancelledError RpcError RpcTimeoutError SerializationError
TensorPipeRpcBackendOptions WorkerInfo WorkerLostError all_gather api backend_registry barrier batched broadcast
constants current_call functions get_rank get_rpc_timeout get_worker_info get_world_size hooks init_rpc is_available kv
on_worker_joined on_worker_lost register remote rpc_async rpc_sync rref_report serial shutdown spawn stats timedelta
trace wait_all wait_for_worker workers as_completed wait
ClosedError Latest Queue Service Stream evict lookup service start_workers stream Group GroupError Pool keep_running
""".split()


def test_the_public_names_are_pinned_and_documented():
    assert sorted(rpc.__all__) == sorted(PUBLIC)
    manual = (ROOT / "docs/api.md").read_text()
    assert [name for name in PUBLIC if name not in manual] == []


@pytest.mark.parametrize("name", ["init_rpc", "shutdown", "rpc_sync", "rpc_async", "remote", "get_worker_info"])
def test_signatures_begin_with_torchs(name):
    theirs, ours = (inspect.signature(getattr(module, name)).parameters.values() for module in (torch_rpc, rpc))
    expected = [(each.name, each.default) for each in theirs]
    assert [(each.name, each.default) for each in ours][: len(expected)] == expected


def farcall_imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names if alias.name.startswith("farcall"))
            elif isinstance(node, ast.ImportFrom):
                assert node.level < 2, f"{path} reaches out of its folder with a relative import"
                if not node.level and node.module.startswith("farcall"):
                    yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "allowed"),
    [("backends", []), ("rref", []), ("rpc", ["backends", "rref"]), ("train", ["rpc"]), ("tools", ["rpc"])],
)
def test_each_folder_imports_only_what_it_may(folder, allowed):
    for name in farcall_imports(folder):
        _, package, *rest = [*name.split("."), ""]
        assert package in (folder, *allowed, "_private_names", "_local_jobs", "_debug_prompt", ""), (
            f"{folder} imports {name}"
        )
        if package == "rpc" != folder:
            assert rest[0] in ("", *PUBLIC), f"{folder} imports {name}, which is not public"


def source_files():
    return [path for folder in ("backends", "rref", "rpc", "train", "tools") for path in (ROOT / folder).rglob("*.py")]


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]["packages"]
    found = {".".join(("farcall", *path.parent.relative_to(ROOT).parts)) for path in source_files()}
    assert sorted(listed) == sorted({"farcall", "farcall._compiled", "farcall.boot", *found})


def test_timing_constants_stand_together():
    constant = re.compile(r"^_?[A-Z_]*(SECONDS|PAUSE|PATIENCE|GAP)\w* = ", re.M)
    assert [
        path.name for path in source_files() if path.name != "timing.py" and constant.search(path.read_text())
    ] == []


def test_torchs_private_rpc_bindings_stay_in_one_module():
    assert [path.name for path in source_files() if "_distributed_rpc" in path.read_text()] == ["bindings.py"]


def test_forks_are_handled_in_one_module():
    assert [path.name for path in source_files() if "register_at_fork" in path.read_text()] == ["forks.py"]


def source_nodes():
    return [(path, node) for path in source_files() for node in ast.walk(ast.parse(path.read_text()))]


def assigns_several_at_once(node):
    if not isinstance(node, ast.Assign):
        return isinstance(node, ast.NamedExpr)
    return len(node.targets) > 1 or (isinstance(node.targets[0], ast.Tuple) and isinstance(node.value, ast.Tuple))


def test_one_statement_makes_one_assignment():
    assert [f"{path}:{node.lineno}" for path, node in source_nodes() if assigns_several_at_once(node)] == []


def test_no_two_classes_share_a_name():
    names = Counter(node.name.lstrip("_") for _, node in source_nodes() if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []
