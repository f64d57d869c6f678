"""Makes a torch whose RPC is gone, out of links to the installed one: python tests/torch_without_rpc.py FOLDER

Then run a program with PYTHONPATH=FOLDER. It is a guess at the release that PyTorch has announced.
"""

import importlib.util
import shutil
import sys
from pathlib import Path

REMOVED = ["rpc", "autograd", "optim/optimizer.py", "nn/api", "nn/jit"]
IS_AVAILABLE = ("torch.distributed.rpc.is_available()", "False")
# torch's own uses of what is removed.
EDITS = {
    "__init__.py": [
        (
            "\nif not TYPE_CHECKING:\n    # issue",
            "\ndel _C._rpc_init, _C._dist_autograd_init\nif not TYPE_CHECKING:\n    # issue",
        )
    ],
    "_jit_internal.py": [("import torch.distributed.rpc\n", "import torch.distributed\n"), IS_AVAILABLE],
    "jit/annotations.py": [IS_AVAILABLE],
    "jit/_builtins.py": [
        ("import torch.distributed.autograd as dist_autograd", "pass"),
        ("dist_autograd.is_available()", "False"),
    ],
    "nn/parallel/distributed.py": [("dist.rpc.is_available()", "False")],
    "distributed/nn/__init__.py": [IS_AVAILABLE],
    "distributed/_shard/sharded_tensor/api.py": [("import distributed_c10d, rpc", "import distributed_c10d")],
    "distributed/_shard/sharded_tensor/utils.py": [("as c10d, rpc", "as c10d")],
}


def make(folder, keeps_is_available=True):
    """TorchScript's compiler asks `torch.distributed.rpc.is_available`, so a release may well keep that alone."""
    target = Path(folder, "torch")
    shutil.copytree(Path(importlib.util.find_spec("torch").origin).parent, target, copy_function=_link)
    for name in REMOVED:
        _remove(target / "distributed" / name)
    for name, edits in EDITS.items():
        _edit(target / name, edits)
    if keeps_is_available:
        (target / "distributed/rpc").mkdir()
        (target / "distributed/rpc/__init__.py").write_text("def is_available():\n    return False\n")


def _link(source, target):
    Path(target).symlink_to(source)


def _remove(path):
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def _edit(path, edits):
    text = path.read_text()
    for old, new in edits:
        assert old in text, f"{path} has no {old!r} in this torch"
        text = text.replace(old, new)
    path.unlink()  # It is a link to the installed file.
    path.write_text(text)


if __name__ == "__main__":
    make(sys.argv[1])
