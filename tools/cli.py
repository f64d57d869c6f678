"""The `farcall` command: arguments, output and exit codes. It imports torch only where a command needs that."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import io
import json
import os
import sys
import traceback
from collections.abc import Callable, Sequence

from .commands import debug, job_view, jobs, run, stacks, status
from .commands.job_view import View
from .commands.terminal import plain

OK = 0
UNHEALTHY = 1
MISUSED = 2
NO_JOB = 3
INTERRUPTED = 130
PIPE_CLOSED = 141
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_RUN = """\
farcall run SCRIPT [ARGS]
       farcall run -m MODULE [ARGS]
       farcall run COMMAND [ARGS]     such as torchrun or pytest"""
_ADDRESS = "the job's store: HOST:PORT (its MASTER_ADDR and MASTER_PORT), file:///PATH or env://"
_EPILOG = """\
The job's key is taken from FARCALL_SECRET, or else from this user's key file.

exit codes:
  0  all is well
  1  a worker did not answer or has died, or a check failed
  2  the arguments are wrong
  3  no job or breakpoint was found, the store could not be read or served, or the key or name was refused"""


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 86400:
            return float(text)
    raise argparse.ArgumentTypeError(f"give seconds above 0 and up to a day, not {text!r}")


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"give a whole number, 0 or more, not {text!r}")
    return int(text)


def _host_and_port(text: str) -> tuple[str, int]:
    host, _, port = text.removeprefix("tcp://").rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        raise argparse.ArgumentTypeError(f"give HOST:PORT, such as 0.0.0.0:29500, not {text!r}")
    return host.strip("[]"), int(port)


def _version() -> str:
    try:
        return importlib.metadata.version("farcall")
    except importlib.metadata.PackageNotFoundError:  # `make gpu` runs a copy that is not installed.
        return "(not installed)"


def _parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    about = "Run a torch RPC program on farcall, look at a running job, check this host, or run a part of a job."
    parser = argparse.ArgumentParser("farcall", description=about, epilog=_EPILOG, formatter_class=layout)
    parser.add_argument("--version", action="version", version=f"farcall {_version()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    purpose = "run a program, and every Python below it, with farcall in place of torch.distributed.rpc"
    commands.add_parser("run", usage=_RUN, help=purpose, description=purpose).add_argument("program", metavar="SCRIPT")

    def add(name: str, purpose: str, action: Callable[[argparse.Namespace], int]) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose, epilog=_EPILOG, formatter_class=layout)
        command.set_defaults(run=action, json=False)
        return command

    for action, name, purpose in (
        (_status, "status", "show a job's workers, rates, services, queues, calls and references"),
        (_stacks, "stacks", "show what every thread is doing, and which call waits on which"),
        (_debug, "debug", "attach to a worker that has stopped at breakpoint()"),
        (_doctor, "doctor", "check this host and, given an address, that it can reach the job"),
    ):
        command = add(name, purpose, action)
        about = _ADDRESS if action is _doctor else f"{_ADDRESS} (default: this user's jobs on this host)"
        command.add_argument("address", metavar="ADDRESS", nargs="?", help=about)
        command.add_argument("--timeout", type=_seconds, default=5.0, help="seconds to wait for an answer (default 5)")
        if action is _debug:
            command.add_argument("--worker", metavar="NAME", help="which one, if several have stopped")
        else:
            command.add_argument("--json", action="store_true", help="print one line of JSON for each report")
        if action is _stacks:
            command.add_argument("--all", action="store_true", help="also show idle threads, and farcall's own frames")
        if action is _status:
            command.add_argument("--watch", action="store_true", help="repeat until Ctrl-C or the end of the job")
            about = "seconds that rates cover (default 0.25, and 1 with --watch)"
            command.add_argument("--interval", type=_seconds, help=about)
    add("key", "print this user's key, and first make one if there is none", _key)
    store = add("store", "serve a job's store, which then outlives any worker", _store)
    store.add_argument("address", metavar="HOST:PORT", type=_host_and_port, help="where to listen")
    worker = add("worker", "join an elastic job and serve its calls", _worker)
    worker.add_argument("address", metavar="ADDRESS", help=_ADDRESS)
    worker.add_argument("--name", required=True, help="the worker's name")
    about = "import it first; may be repeated"
    worker.add_argument("--import", dest="modules", metavar="MODULE", action="append", default=[], help=about)
    worker.add_argument("--max-restarts", metavar="N", type=_count, help="restart it up to N times (default: never)")
    return parser


def _show(*lines: str, lead: str = "") -> None:
    print(lead + "\n".join(map(plain, lines)), flush=True)


def _show_jobs(views: list[View], render: Callable[[View], list[str]], as_json: bool, lead: str = "") -> int:
    for view in views:
        if as_json:
            _show(json.dumps(view))
        else:
            _show(*render(view), lead=lead)
        lead = "\n"
    return OK if all(map(job_view.is_healthy, views)) else UNHEALTHY


def _status(arguments: argparse.Namespace) -> int:
    interval = arguments.interval or (1.0 if arguments.watch else 0.25)
    samples = status.samples(jobs.find(arguments.address, arguments.timeout), interval)
    is_redrawn = arguments.watch and sys.stdout.isatty()
    lead = ""
    while True:
        views = next(samples)
        code = _show_jobs(views, status.render, arguments.json, _CLEAR_SCREEN if is_redrawn else lead)
        if not arguments.watch or all(each.get("gone") for view in views for each in view["workers"]):
            return code
        lead = "\n"


def _stacks(arguments: argparse.Namespace) -> int:
    views = list(jobs.inspect_all(jobs.find(arguments.address, arguments.timeout), "stacks").values())
    return _show_jobs(views, lambda view: stacks.render(view, arguments.all), arguments.json)


def _debug(arguments: argparse.Namespace) -> int:
    debug.attach(jobs.find(arguments.address, arguments.timeout), arguments.worker, arguments.timeout)
    return OK


def _doctor(arguments: argparse.Namespace) -> int:
    from .commands import doctor

    checks = []
    for check in doctor.checks(arguments.address, arguments.timeout):
        checks.append(check)
        if not arguments.json:
            _show(f"{check.result:8} {check.name}: {check.detail}")
    healthy = all(check.result != "failed" for check in checks)
    if arguments.json:
        _show(json.dumps({"ok": healthy, "checks": [check._asdict() for check in checks]}))
    return OK if healthy else UNHEALTHY


def _key(arguments: argparse.Namespace) -> int:
    from farcall import rpc

    secret = rpc._default_key().secret
    if not secret:
        raise rpc.RpcError(
            "Under FARCALL_TRUST_NETWORK, jobs have no key but FARCALL_SECRET. Unset it to see the file's."
        )
    sys.stdout.buffer.write(secret + b"\n")
    sys.stdout.flush()
    return OK


def _store(arguments: argparse.Namespace) -> int:
    from farcall import rpc

    host, port = arguments.address
    rpc._run_store(host, port, _show)
    return OK


def _worker(arguments: argparse.Namespace) -> int:
    from farcall import rpc

    failure = rpc._run_worker(arguments.address, arguments.name, arguments.modules, arguments.max_restarts, _show)
    if failure is not None:
        text = "".join(traceback.format_exception_only(failure))
        print("farcall: " + "\n".join(map(plain, text.splitlines())), file=sys.stderr)
    return OK if failure is None else UNHEALTHY


def _run(arguments: argparse.Namespace) -> int:
    try:
        return int(arguments.run(arguments))
    except jobs.NoJobError as error:
        return _fail(arguments, error, NO_JOB)
    except ValueError as error:
        return _fail(arguments, error, MISUSED)
    except RuntimeError as error:
        from farcall import rpc  # If the error is farcall's, this has been imported already.

        if not isinstance(error, rpc.RpcError):
            raise
        return _fail(arguments, error, NO_JOB)


def _fail(arguments: argparse.Namespace, error: Exception, code: int) -> int:
    text = str(error).replace("init_method must be", "ADDRESS must be 'host:port',")
    if arguments.json:
        _show(json.dumps({"error": text}))
    print(f"farcall: {plain(text)}", file=sys.stderr)
    return code


def main(argv: Sequence[str] | None = None) -> int:
    match sys.argv[1:] if argv is None else argv:
        case ["run", first, *rest] if first not in ("-h", "--help"):  # The program's options are not for the parser.
            try:
                run.become([first, *rest])
            except OSError as error:
                print(f"farcall: {plain(first)} cannot be run: {error.strerror}.", file=sys.stderr)
                return MISUSED
    arguments = _parser().parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(arguments)
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Or the flush at exit fails again.
        return PIPE_CLOSED
