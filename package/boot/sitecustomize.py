"""Has `farcall.compat` installed as soon as torch is imported, and then runs the `sitecustomize` that this one hides.

Any Python may run this, also an old one or one without farcall. Until torch is imported it loads no other module.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


class _Watcher:
    """A finder that only watches. `compat` has to wait until no import of torch or of farcall is under way."""

    is_farcalls_watcher = True

    def __init__(self) -> None:
        self.unfinished_imports = 0
        # Another finder may also ask all the rest, and so this one again. Python calls finders under one lock.
        self._is_asking_others = False

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if self._is_asking_others or self not in sys.meta_path:
            return None
        others = [each for each in sys.meta_path if each is not self]
        sys.meta_path = [self, *others]  # pytest puts a finder in front, which would take farcall's modules.
        if name != "torch" and name.partition(".")[0] != "farcall":
            return None
        self._is_asking_others = True
        try:
            answers = (each.find_spec(name, path, target) for each in others if hasattr(each, "find_spec"))
            spec = next(filter(None, answers), None)
        finally:
            self._is_asking_others = False
        if spec is not None and spec.loader is not None:
            spec.loader = _WatchedLoader(spec.loader, self)  # type: ignore[assignment]
        return spec

    def install_if_due(self) -> None:
        if self.unfinished_imports or "torch" not in sys.modules or self not in sys.meta_path:
            return
        sys.meta_path = [each for each in sys.meta_path if each is not self]  # An import may be going through the list.
        from importlib.util import find_spec

        if find_spec("farcall") is None:
            print(f"farcall run: {sys.executable} has no farcall, so it keeps torch's RPC.", file=sys.stderr)
        else:
            from farcall import compat

            compat._install_for_run()


class _WatchedLoader:
    def __init__(self, loader: "Any", watcher: _Watcher) -> None:
        self._loader = loader
        self._watcher = watcher

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        module.__loader__ = self._loader
        vars(module)["__spec__"].loader = self._loader
        self._watcher.unfinished_imports += 1
        try:
            self._loader.exec_module(module)
        finally:
            self._watcher.unfinished_imports -= 1
        self._watcher.install_if_due()


def _run_the_hidden_one() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [each for each in sys.path if each != here]
    this_module = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
        sys.modules[__name__] = this_module


if __name__ == "sitecustomize":
    if not any(hasattr(each, "is_farcalls_watcher") for each in sys.meta_path):  # Another installation's.
        _watcher = _Watcher()
        sys.meta_path.insert(0, _watcher)
        _watcher.install_if_due()  # A .pth file may have imported torch.
    _run_the_hidden_one()
