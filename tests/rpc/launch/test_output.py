"""What workers print and log, how their deaths are told, and `breakpoint()` on them."""

import asyncio
import contextlib
import ctypes
import logging
import os
import pty
import re
import subprocess
import sys
import textwrap
import threading
import time

import torch
from support import eventually, run_script

from farcall import rpc
from farcall.rpc.serving import debugger
from farcall.rpc.supervision import output


def test_lines_and_records_show_once_with_their_workers_name(tmp_path):
    source = """
        import logging, os, sys
        from farcall import rpc

        logging.basicConfig(level=logging.WARNING, handlers=[logging.StreamHandler(), logging.FileHandler(sys.argv[1])])

        def work(rank):
            logging.debug("hidden, and no reason to set up a handler")
            print("in", "pieces", rank)
            os.write(2, b"from C\\n")
            logging.getLogger("app").debug("100%% %s", "shown")
            logging.getLogger("other").debug("hidden")
            try:
                1 / 0
            except ZeroDivisionError:
                logging.exception("failed")
            print("unfinished", end="")

        if __name__ == "__main__":
            logging.getLogger("app").setLevel(logging.DEBUG)
            rpc.spawn(work, 2)
    """
    done = run_script(tmp_path, source, tmp_path / "log", PYTHONUNBUFFERED="1")
    expected = [f"[worker{rank}] {text}" for rank in range(2) for text in (f"in pieces {rank}", "unfinished")]
    assert sorted(done.stdout.splitlines()) == expected, done.stderr
    assert done.stderr.count("[worker1] from C\n") == 1
    for text in (done.stderr, (tmp_path / "log").read_text()):
        assert [text.count(each) for each in ("DEBUG:app:[worker1] 100% shown", "shown", "hidden")] == [1, 2, 0]
        assert text.count("ZeroDivisionError") == 2


def configure_and_log():
    logging.basicConfig(level=logging.INFO, format="own %(message)s")
    logging.info("hello", extra={"step": torch.tensor(3)})


def test_a_workers_own_handler_works_and_is_not_doubled(caplog, capfd):
    console = logging.StreamHandler()
    logging.root.addHandler(console)
    try:
        with rpc.start_workers(["a"]):
            rpc.rpc_sync("a", configure_and_log)
    finally:
        logging.root.removeHandler(console)
    assert re.findall(".*hello", capfd.readouterr().err) == ["[a] own hello"]
    assert [(each.worker, each.step) for each in caplog.records if "hello" in each.message] == [("a", 3)]


def log_then_configure():
    logging.warning("before")
    handlers_before = len(logging.root.handlers)
    logging.basicConfig()
    return handlers_before, len(logging.root.handlers)


def test_only_the_programs_own_basic_config_adds_a_handler():
    with rpc.start_workers(["a"]):
        assert rpc.rpc_sync("a", log_then_configure) == (0, 1)


def crash_with_last_words():
    print("last line")
    logging.warning("last record")
    ctypes.string_at(0)


def cause_of_loss(worker, function, *args):
    return str(rpc.rpc_async(worker, function, args).exception())


def test_a_crash_keeps_its_last_words_and_tells_its_cause(caplog, capfd):
    with rpc.start_workers(["a", "b", "c"]):
        assert "signal 11, Segmentation fault" in cause_of_loss("a", crash_with_last_words)
        assert "exit code 3" in rpc.rpc_sync("b", cause_of_loss, ("c", os._exit, 3))
    shown = capfd.readouterr()
    assert "[a] last line" in shown.out
    assert re.search(r"^\[a\] .* in crash_with_last_words", shown.err, re.M)
    assert "[a] last record" in caplog.messages


class Stalled:
    def __init__(self):
        self.may_go_on = threading.Event()
        self.text = []

    def write(self, text):
        assert self.may_go_on.wait(60)
        self.text.append(text)

    def flush(self):
        pass


def flood():
    for _ in range(1000):
        print(("x" * 999 + "\n") * 100, end="")
    print("the end")


def test_a_flood_into_a_stalled_terminal_blocks_no_call_and_keeps_its_end(caplog):
    stalled = Stalled()
    with contextlib.redirect_stdout(stalled), rpc.start_workers(["a"]):
        try:
            rpc.rpc_sync("a", flood)
        finally:
            stalled.may_go_on.set()
    text = "".join(stalled.text)
    assert text.endswith("x\n[a] the end\n")
    assert len(text) < 5 * output._MOST_PENDING
    assert "of the stdout of 'a' were dropped" in caplog.text


class SlowHandler(logging.Handler):
    def emit(self, record):
        time.sleep(0.01)


def log_many():
    for number in range(3000):
        logging.warning("record %d", number)


def test_a_slow_handler_still_gets_the_last_records(caplog, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [*logging.root.handlers, SlowHandler()])
    monkeypatch.setattr(output.timing, "LAST_OUTPUT", 1)
    with rpc.start_workers(["a"]):
        rpc.rpc_sync("a", log_many)
    assert caplog.messages[-1] == "[a] record 2999"
    assert "of the records of 'a' were dropped" in caplog.text


def test_a_subprocess_that_outlives_the_job_can_still_print(tmp_path):
    source = """
        import subprocess, sys
        from farcall import rpc

        def start(rank):
            subprocess.Popen(["sh", "-c", f"while [ ! -e {sys.argv[1]} ]; do sleep 0.05; done; echo late"])

        if __name__ == "__main__":
            rpc.spawn(start, 1)
            open(sys.argv[1], "w")
    """
    assert run_script(tmp_path, source, tmp_path / "over").stdout == "late\n"


STOPPING = """
    import sys
    from tqdm import tqdm
    from farcall import rpc

    def stop(number):
        for _ in tqdm(range(3), disable=None):
            pass
        numbers = [number]
        breakpoint()
        numbers.append(1)
        return sum(numbers)

    if __name__ == "__main__":
        with rpc.start_workers(["a"], unresponsive_timeout=2):
            print("result", rpc.rpc_sync("a", stop, (20,)), rpc.rpc_sync("a", len, ("ab",)))
"""


def test_a_terminal_gets_the_progress_bar_and_the_prompt(tmp_path):
    (tmp_path / "script.py").write_text(textwrap.dedent(STOPPING))
    ours, theirs = pty.openpty()
    subprocess.run(["stty", "cols", "80", "rows", "24"], stdin=theirs, check=True)
    command = ["setsid", "--ctty", sys.executable, tmp_path / "script.py"]
    with (
        subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as program,
        open(ours, "r+b", 0) as terminal,
    ):
        os.close(theirs)
        shown = b""
        for count, line in enumerate([b"p number * 2", b"numbers.append(100)", b"next", b"next", b"next"], 1):
            while shown.count(b"[a] (Pdb) ") < count and b"result" not in shown:
                shown += terminal.read(4096)
            terminal.write(line + b"\n")
        with contextlib.suppress(OSError):
            while True:
                shown += terminal.read(4096)
    assert program.returncode == 0, shown
    assert re.search(rb"\r\[a\] 100%\|.*3/3", shown)
    assert b"\n40\r\n" in shown
    assert b"result 121 2" in shown


def stop(number):
    breakpoint()
    return number


def test_without_a_terminal_the_log_says_how_to_attach(caplog):
    with rpc.start_workers(["a"], num_worker_threads=1):
        for commands, shown in (("p number + 1\ncontinue\n", "(Pdb) 42\n"), ("quit\n", "stop()")):
            caplog.clear()
            stopped = rpc.rpc_async("a", stop, (41,))
            arguments = eventually(lambda: re.search("run: farcall (debug .* --worker=a)", caplog.text))[1].split()
            assert rpc.rpc_sync("a", len, ("ab",)) == 2
            command = [os.path.join(os.path.dirname(sys.executable), "farcall"), *arguments]
            refused = subprocess.run(command, capture_output=True, env=os.environ | {"FARCALL_SECRET": "wrong"})
            assert (refused.returncode, stopped.done()) == (3, False)
            detached = subprocess.run(command, input="", capture_output=True, text=True, check=True)
            assert ("is still stopped" in detached.stdout, stopped.done()) == (True, False)
            assert re.search(r"times out at \d\d:\d\d", detached.stdout)
            status = subprocess.run([command[0], "status", arguments[1]], capture_output=True, text=True, check=True)
            assert re.search(r"stop +a +main#\d+ +at a breakpoint", status.stdout)
            attached = subprocess.run(command, input=commands, capture_output=True, text=True, check=True)
            assert shown in attached.stdout
            assert (type(stopped.exception()).__name__ == "BdbQuit") == (commands == "quit\n")


def test_a_statement_is_refused_while_one_runs_at_another_prompt(farcall_job):
    breakpoints = debugger.Breakpoints()
    first, second = debugger._RemotePdb(breakpoints), debugger._RemotePdb(breakpoints)
    seen = []
    for each in (first, second):
        each.reset()
        each.setup(sys._getframe(), None)
    first.default("second.default('seen.append(1)')")
    second.default("seen.append(2)")
    assert seen == [2]
    assert "another prompt is still running" in second.stdout.getvalue()


async def answer_in_a_notebook(directory):
    from jupyter_client.manager import AsyncKernelManager

    manager = AsyncKernelManager(transport="ipc", ip=str(directory / "k"), connection_file=str(directory / "k.json"))
    await manager.start_kernel()
    client = manager.client()
    lines = iter(["p number * 2", "numbers.append(100)", "continue"])
    messages = []
    try:
        client.start_channels()
        await client.wait_for_ready(60)
        code = textwrap.dedent(STOPPING).replace("tqdm(range(3), disable=None)", "[print('hello')]")
        await client.execute_interactive(
            code,
            allow_stdin=True,
            stdin_hook=lambda _: client.input(next(lines)),
            output_hook=messages.append,
            timeout=60,
        )
    finally:
        client.stop_channels()
        await manager.shutdown_kernel(now=True)
    return "".join(each["content"].get("text", "") for each in messages)


def test_a_notebook_gets_the_output_and_the_prompt(tmp_path):
    shown = asyncio.run(answer_in_a_notebook(tmp_path))
    assert [shown.count(each) for each in ("[a] hello\n", "\n40\n", "result 121 2")] == [1, 1, 1], shown
    assert re.search(r"-> (numbers.append\(1\)|breakpoint\(\))", shown)
