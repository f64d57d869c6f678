"""The pytest plugin: live workers for a test to call, or a test that runs on every rank.

    from farcall import rpc
    from farcall.tools.testing import die

    def double(x):  # Workers import the test module, so they can run its functions.
        return 2 * x

    @pytest.mark.farcall(world_size=3, rpc_timeout=5)  # Optional.
    def test_calls(farcall_job):  # This process is "worker0".
        assert rpc.rpc_sync("worker1", double, args=(2,)) == 4
        farcall_job.kill("worker2")  # Also restart, add, stop, pid, output, init_method and backend.

    @pytest.mark.farcall_ranks(3, faults={"messages_to_delay": {"PYTHON_CALL": 0.1}})
    def test_on_every_rank(tmp_path):
        if rpc.get_rank() == 2:
            die()  # kill -9, without failing the test.

Both markers take `world_size=2, backend=None, elastic=False, check_leaks=True, faults=None, may_die=(), timeout=60`
and any option of `init_rpc`. The fixture `farcall_backend` chooses the backend where the marker does not.

Every pytest run imports this module, so it imports the rest only when a test needs it.
"""

from __future__ import annotations

import unittest
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .harness.live_job import Job
    from .harness.pytest_runs import FixtureRun

_RUN: pytest.StashKey[FixtureRun] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("farcall_timeout", "seconds after which a farcall test counts as hung (0: never)", default="60")
    parser.addini("farcall_preload", "slow modules to import once, before farcall's workers are forked", type="args")


def pytest_configure(config: pytest.Config) -> None:
    options = "backend=None, elastic=False, check_leaks=True, faults=None, may_die=(), timeout=60, **init_rpc_options"
    config.addinivalue_line("markers", f"farcall(world_size=2, {options}): configures the farcall_job fixture")
    config.addinivalue_line("markers", f"farcall_ranks(world_size=2, {options}): runs the test on every rank of a job")


@pytest.fixture
def farcall_backend() -> str | None:
    """The backend of farcall tests whose marker names none. Override it, with `params` to cover several."""
    return None


@pytest.fixture
def farcall_job(request: pytest.FixtureRequest, farcall_backend: str | None) -> Iterator[Job]:
    """A running job in which this process is "worker0". Configure it with `@pytest.mark.farcall`."""
    from .harness.pytest_runs import FixtureRun

    run = FixtureRun(request.node, farcall_backend)
    run.start()
    request.config.stash[_RUN] = run
    yield run.job
    del request.config.stash[_RUN]
    run.finish("teardown")


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Module | pytest.Class, name: str, obj: Any) -> None:
    """Give tests on ranks the backend fixture, early enough for it to be parametrized."""
    if callable(obj) and collector.funcnamefilter(name):
        own = getattr(obj, "pytestmark", [])
        marks = [*(own if isinstance(own, list) else [own]), *collector.iter_markers()]
        if any(mark.name == "farcall_ranks" for mark in marks):
            pytest.mark.usefixtures("farcall_backend")(obj)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool | None:
    if pyfuncitem.get_closest_marker("farcall_ranks") is None:
        return None
    from .harness.pytest_runs import run_on_ranks

    run_on_ranks(pyfuncitem)
    return True


def _refuse_idle_markers(item: pytest.Function) -> None:
    """For a test without a job: a marker that would do nothing is a mistake."""
    if item.get_closest_marker("farcall_ranks") is not None:
        if item.cls is not None and issubclass(item.cls, unittest.TestCase):
            pytest.fail(
                "`farcall_ranks` cannot run a method of a unittest.TestCase. Make the test a function, or a method of "
                "a plain class.",
                pytrace=False,
            )
    # A class's or module's marker may be meant for other tests, and `request` can still fetch the fixture.
    elif any(mark.name == "farcall" for mark in item.own_markers) and "request" not in item._fixtureinfo.argnames:
        pytest.fail(
            "`@pytest.mark.farcall` only configures the `farcall_job` fixture, which this test does not use. Add "
            '`farcall_job` to its arguments, or add `@pytest.mark.usefixtures("farcall_job")`.',
            pytrace=False,
        )


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item: pytest.Item) -> Generator[None, None, None]:
    __tracebackhide__ = True
    if _RUN not in item.config.stash:
        if isinstance(item, pytest.Function):
            _refuse_idle_markers(item)
        return (yield)
    with item.config.stash[_RUN].calling():
        return (yield)


def pytest_enter_pdb(config: pytest.Config) -> None:
    if _RUN in config.stash:
        config.stash[_RUN].watchdog.cancel()
