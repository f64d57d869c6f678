"""Carries a function and its arguments to the processes that farcall starts, and their results back."""

from __future__ import annotations

import io
import os
import pickle
import sys
import threading
from multiprocessing.reduction import ForkingPickler
from types import FunctionType
from typing import Any

import cloudpickle
import torch

from farcall.backends.interrupts import Allowed, is_interruption
from farcall.rpc.codec import failures, library, local_classes, names, versions, wrappers
from farcall.rpc.codec.cached import Cached
from farcall.rpc.errors import SerializationError

_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock, threading.local)}
_arriving: list[bytes] = []  # The shared objects of this process's task.


def main_is_importable() -> bool:
    """Whether multiprocessing runs this `__main__` again in a child. It cannot for a notebook, `-c` or stdin."""
    main = sys.modules[names.MAIN]
    spec = getattr(main, "__spec__", None)
    if spec is not None:
        return bool(spec.name.rpartition(".")[2] != names.MAIN)
    return os.path.isfile(getattr(main, "__file__", None) or "")


def _main_name(value: object) -> str | None:
    found = names.importable(value) if isinstance(value, FunctionType | Cached | type) else None
    if found is None:
        return None
    module, name = found
    return name if module == names.MAIN else None


def _from_main(name: str) -> Any:
    found = names.find(sys.modules[names.MAIN], name.split("."))
    if found is names.MISSING:
        raise SerializationError(
            f"{name!r} is missing from this process's copy of the script. "
            'Define it at the top level, outside `if __name__ == "__main__":`.'
        )
    return found


class _ByName(cloudpickle.Pickler):  # type: ignore[misc]
    """For a receiver that has this `__main__`."""

    def reducer_override(self, value: Any) -> Any:
        name = _main_name(value)
        return (_from_main, (name,)) if name else self._reduce_as_is(value)

    def _reduce_as_is(self, value: Any) -> Any:
        reduced = library.reduce(value)
        if reduced is not NotImplemented:
            return reduced
        wrapper = wrappers.reduce(value)
        if wrapper is not None:
            return wrapper
        return local_classes.versioned(value, cloudpickle.Pickler.reducer_override(self, value))


def _is_shared(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.is_cpu and value.layout is torch.strided and value.is_shared()
    packages = {str(each.__module__).partition(".")[0] for each in type(value).__mro__}
    return "multiprocessing" in packages or str(type(value).__module__).partition(".")[0] in ("ctypes", "socket")


def _shared_object(index: int) -> Any:
    return pickle.loads(_arriving[index])


class _ToScript(_ByName):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.shared: list[object] = []

    def reducer_override(self, value: Any) -> Any:
        if _is_shared(value):  # Queues, events and shared tensors stay shared, as with `mp.spawn`.
            self.shared.append(value)
            return _shared_object, (len(self.shared) - 1,)
        return super().reducer_override(value)


def _main_globals() -> dict[str, Any]:
    return vars(sys.modules[names.MAIN])


class _LauncherGlobals:
    def __reduce__(self) -> tuple[Any, ...]:
        return _main_globals, ()


class _ToEmptyMain(_ToScript):
    """Rebuilds in the receiver's `__main__` the part of this one that the value uses.

    cloudpickle alone would give the functions a private copy of their globals, which calls by name would not see.
    """

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.globals_ref[id(_main_globals())] = _LauncherGlobals()
        self.definitions: dict[str, object] = {}

    def reducer_override(self, value: Any) -> Any:
        if type(value) in _LOCKS:  # The receiver gets a new one, as if the cell that made it had run there.
            return _LOCKS[type(value)], ()
        name = _main_name(value)
        if name is None:
            return super().reducer_override(value)
        if "." not in name:
            self.definitions[name] = value
        return self._reduce_as_is(value)


class PickledTask:
    """A task as it was when a worker first started. What it shares with the parent is handed to each process anew.

    multiprocessing's queues and locks can be pickled only while a process starts, so this object is pickled with the
    process. It keeps the bytes, which are sent later, or each start would wait for an import.
    """

    def __init__(self, task: object) -> None:
        self._task = task
        self._data = b""
        self._shared: list[object] = []
        self._shared_data = b""

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            with Allowed():  # It may take long, and no process exists yet.
                if not self._data:
                    self._pickle()
                self._shared_data = pickle.dumps([bytes(ForkingPickler.dumps(each)) for each in self._shared])
        except Exception as error:
            if is_interruption(error):
                raise
            raise SerializationError(
                f"Cannot pickle the workers' function, its arguments or a global that it uses "
                f"({failures.describe(error)}). Make that object inside the function."
            ) from error
        return tuple, ()

    def _pickle(self) -> None:
        file = io.BytesIO()
        pickler = _ToScript(file) if main_is_importable() else _ToEmptyMain(file)
        if isinstance(pickler, _ToEmptyMain):
            # Pickling the first two fills the definitions, which therefore come last.
            pickler.dump((self._task, names.registered, pickler.definitions))
        else:
            pickler.dump((self._task, {}, {}))
        self._data = file.getvalue()
        self._shared = pickler.shared

    def for_latest_process(self) -> bytes:
        return self._shared_data + self._data


def load_task(data: bytes) -> Any:
    file = io.BytesIO(data)
    _arriving[:] = pickle.load(file)
    task, registered, definitions = pickle.load(file)
    names.registered.update(registered)
    _main_globals().update(definitions)
    versions.given_to_all.update(definitions)
    return task


def dump_result(value: object) -> bytes:
    file = io.BytesIO()
    _ByName(file).dump(value)
    return file.getvalue()
