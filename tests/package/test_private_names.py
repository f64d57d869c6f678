"""torch's private names: where farcall keeps them, and what happens on a torch that lacks them."""

import ast
from pathlib import Path

import pytest
import torch
from support import run_script
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from farcall import _private_names, rpc
from farcall.rpc import torch_private
from farcall.train import autograd
from farcall.train.engine import torch_private as training_private

ROOT = Path(__file__).parents[2]
HOMES = ["backends/tensorpipe/bindings.py", "rpc/torch_private.py", "train/engine/torch_private.py"]


def test_this_torch_has_every_private_name():
    assert _private_names.missing == {}


def test_a_module_keeps_its_buffers_and_versions_where_farcall_looks():
    module = torch.nn.BatchNorm1d(1)
    assert "running_mean" in torch_private.buffers_in(vars(module))
    assert training_private.metadata_of(module.state_dict()) == training_private.present_metadata(module)


def test_a_module_keeps_its_hooks_where_farcall_looks():
    assert torch_private.has_plain_state(torch.nn.Sequential(torch.nn.Linear(1, 1)))
    assert not torch_private.has_plain_state(torch.nn.Sequential(torch.nn.BatchNorm1d(1)))
    for kind in ("state_dict_post", "load_state_dict_pre", "load_state_dict_post"):
        hooked = torch.nn.Linear(1, 1)
        getattr(hooked, f"register_{kind}_hook")(lambda *_: None)
        assert not torch_private.has_plain_state(torch.nn.Sequential(hooked))


def test_a_placement_has_its_split_factor_where_farcall_looks():
    placements = [Replicate(), Shard(0), _StridedShard(0, split_factor=2)]
    assert list(map(torch_private.split_factor_of, placements)) == [1, 1, 2]
    with pytest.raises(NotImplementedError, match="DTensor needs the attribute split_factor"):
        torch_private.split_factor_of(Placement())
    assert hasattr(DTensor, "__create_chunk_list__")


def lose_a_name():
    _private_names.missing["torch._gone"] = training_private.AUTOGRAD


def test_a_context_does_not_reach_a_worker_that_lacks_a_name(farcall_job):
    rpc.rpc_sync("worker1", lose_a_name)
    try:
        with autograd.context(), pytest.raises(rpc.RpcError, match=r"Distributed autograd needs torch\._gone"):
            rpc.rpc_sync("worker1", torch.neg, (torch.ones(1, requires_grad=True),))
    finally:
        rpc.rpc_sync("worker1", lambda: _private_names.missing.clear())


def is_private(dotted_name):
    return any(part.startswith("_") and not part.endswith("__") for part in dotted_name.split("."))


def private_names_in(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    imported = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            imported |= {alias.asname or alias.name: prefix + alias.name for alias in node.names}
    of_torch = {local: name for local, name in imported.items() if name.split(".")[0] == "torch"}
    used = [ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)]
    names = [*of_torch.values(), *(name for name in used if name.split(".")[0] in of_torch)]
    return list(filter(is_private, names))


def test_each_layer_keeps_them_in_one_module():
    paths = [path for folder in ("backends", "rref", "rpc", "train", "tools") for path in (ROOT / folder).rglob("*.py")]
    found = {str(path.relative_to(ROOT)): private_names_in(path) for path in paths}
    assert {path: names for path, names in found.items() if names and path not in HOMES} == {}
    assert "torch._C" in found["rpc/torch_private.py"]


LACKING = """
    import pkgutil

    def resolve_name(path, resolve=pkgutil.resolve_name):
        if path.startswith("torch") and ({condition}):
            raise AttributeError(path)
        return resolve(path)

    pkgutil.resolve_name = resolve_name

    import pytest, torch
    import farcall.compat
    from farcall import rpc, train

    if __name__ == "__main__":
        with pytest.raises(NotImplementedError) as raised, rpc.start_workers(["other"]):
            print(rpc.rpc_sync("other", torch.ones, (1,)))
            train.autograd.context().__enter__()
        print(raised.value)
"""


@pytest.mark.parametrize(
    ("condition", "beginning"),
    [
        ("True", "Every call needs torch._C._dispatch_keys, "),
        (
            "'AccumulateGrad' in path or '_dynamo' in path",
            "tensor([1.])\nDistributed autograd needs torch._C._functions",
        ),
    ],
)
def test_a_torch_that_lacks_some_costs_their_feature_and_not_the_import(tmp_path, condition, beginning):
    done = run_script(tmp_path, LACKING.format(condition=condition))
    assert done.stdout.startswith(beginning), done.stderr


def test_a_missing_function_raises_when_it_is_called(monkeypatch):
    monkeypatch.setattr(_private_names, "missing", {})
    absent = _private_names.find("Flying", "torch:_fly")
    with pytest.raises(NotImplementedError, match=r"Flying needs torch\._fly, which torch .* Upgrade farcall"):
        absent()


def test_a_missing_attribute_is_reported_with_its_feature():
    with (
        pytest.raises(NotImplementedError, match="Flying needs the attribute _wings"),
        _private_names.attributes_for("Flying"),
    ):
        object()._wings  # noqa: B018
