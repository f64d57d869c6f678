"""Runs one test with its job. `pytest_plugin` imports this only when a test asks for workers."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import cloudpickle
import pytest

from .fork_server import ForkServer
from .job_settings import JobSettings
from .module_copy import copy_of
from .watchdog import Watchdog, own_stacks
from .worker_group import WorkerGroup

_SERVER = pytest.StashKey[ForkServer]()


def fork_server(config: pytest.Config) -> ForkServer:
    server = config.stash.get(_SERVER, None)
    if server is None or not server.usable or server.process.poll() is not None:
        server = ForkServer(config.getini("farcall_preload"))
        config.stash[_SERVER] = server
        config.add_cleanup(server.close)
    return server


def _settings(item: pytest.Function, backend: object) -> JobSettings:
    keywords: dict[str, Any] = {"timeout": float(item.config.getini("farcall_timeout"))}
    for name in ("farcall", "farcall_ranks"):
        for marker in reversed(list(item.iter_markers(name))):  # The closest has the last word.
            if len(marker.args) > 1:
                raise TypeError(f"pytest.mark.{name} takes the world size and then keywords, not {marker.args!r}.")
            if marker.args:
                keywords["world_size"] = marker.args[0]
            keywords |= marker.kwargs
    return JobSettings.from_keywords(keywords | {"backend": keywords.get("backend") or backend})


def _group(item: pytest.Function, backend: object) -> WorkerGroup:
    return WorkerGroup(fork_server(item.config), _settings(item, backend), copy_of(item.module))


def _report_output(item: pytest.Function, group: WorkerGroup, when: str) -> None:
    for worker in group.workers:
        if item.config.getoption("capture") == "no":
            sys.stdout.writelines(f"[{worker.name}] {line}\n" for line in worker.output().splitlines())
        else:
            item.add_report_section(when, f"output of {worker.name}", worker.output())


def _is_timeout(error: BaseException) -> bool:
    """A call's, or pytest-timeout's."""
    return isinstance(error, TimeoutError) or (isinstance(error, pytest.fail.Exception) and "Timeout" in str(error)[:8])


def _pickled_body(item: pytest.Function) -> bytes:
    arguments = {name: item.funcargs[name] for name in item._fixtureinfo.argnames}
    for name, value in arguments.items():
        try:
            cloudpickle.dumps(value)
        except Exception as error:
            problem = f"The argument {name!r} cannot be sent to the ranks ({error}). Make it inside the test instead."
            raise pytest.fail.Exception(problem, pytrace=False) from None
    return bytes(cloudpickle.dumps(functools.partial(item.obj, **arguments)))


def run_on_ranks(item: pytest.Function) -> None:
    if "farcall_job" in item.funcargs:
        pytest.fail("A test takes the `farcall_job` fixture or the `farcall_ranks` marker, not both.", pytrace=False)
    body = _pickled_body(item)
    group = _group(item, item.funcargs.get("farcall_backend"))
    try:
        group.run_on_every_rank(body)
    except BaseException as error:
        if _is_timeout(error):
            item.add_report_section("call", "stacks", group.stacks())
        raise
    finally:
        _report_output(item, group, "call")
        group.close()


class FixtureRun:
    """A `farcall_job` through the phases of its test."""

    def __init__(self, item: pytest.Function, backend: object) -> None:
        self._item = item
        self._group = _group(item, backend)
        from .live_job import Job  # Only now, so that the fork server imports torch meanwhile.

        self.job = Job(self._group)
        self.watchdog = Watchdog(self._group)
        self._open = True
        self._passed = False

    @contextlib.contextmanager
    def _phase(self, when: str) -> Iterator[None]:
        try:
            with self.watchdog.watching():
                yield
        except BaseException as error:
            if _is_timeout(error):
                self._item.add_report_section(when, "stacks", f"{self._group.stacks()}\n{own_stacks()}")
            for worker in self._group.workers:
                worker.listen()
                if worker.problem() not in str(error):
                    self._item.add_report_section(when, f"end of {worker.name}", worker.problem())
            if when != "call" or not self._has_dependents():
                self._close(when)
            raise

    def _has_dependents(self) -> bool:
        """Whether other fixtures use the job, and so may hold references until their teardown."""
        definitions = self._item._fixtureinfo.name2fixturedefs.values()
        return any("farcall_job" in each.argnames for overrides in definitions for each in overrides)

    def _close(self, when: str) -> None:
        if self._open:
            self._open = False
            _report_output(self._item, self._group, when)  # Before the workers complain of losing this one.
            self.job._close()
            self._group.close()

    def start(self) -> None:
        with self._phase("setup"):
            self.job._start()

    @contextlib.contextmanager
    def calling(self) -> Iterator[None]:
        with self._phase("call"):
            yield
        self._passed = True
        if not self._has_dependents():  # Here a leak is a failure of the test, and later only an error beside it.
            self.finish("call")

    def finish(self, when: str) -> None:
        if self._open and self._passed:  # A failure's traceback holds references, which are no leak.
            self._drop_finished_fixtures()
            with self._phase(when):
                self.job._finish()
        self._close(when)

    def _drop_finished_fixtures(self) -> None:
        """pytest keeps their values until the whole teardown is over, which would look like a leak."""
        for name, overrides in self._item._fixtureinfo.name2fixturedefs.items():
            if name in self._item.funcargs and all(each.cached_result is None for each in overrides):
                self._item.funcargs[name] = None
