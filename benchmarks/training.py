"""Rows that run the examples, unchanged, for a few seconds each."""

import contextlib
import importlib
import json
import tempfile
from pathlib import Path

from benchmarks.links import select_rpc
from benchmarks.measure import Context, Series
from benchmarks.on_torch import run_script

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


def preload() -> None:
    """Import the examples' slow dependencies once, before ranks are forked. torch's optimizers load dynamo."""
    for module in ("gymnasium", "matplotlib.figure", "sklearn.datasets", "torch._dynamo"):
        importlib.import_module(module)


def example(title: str, name: str, args: tuple[str, ...], context: Context) -> list[Series]:
    """Runs on every rank. The example's own clock leaves out start-up and includes learning."""
    select_rpc(context.place)
    if context.place.device == "cuda":
        args += ("--device", "cuda")
    with tempfile.TemporaryDirectory() as out:
        with contextlib.suppress(SystemExit):  # So short a run may miss its target.
            run_script(EXAMPLES / name / "main.py", *args, "--max-seconds", str(4 * context.seconds), "--out", out)
        if context.place.rank > 0:
            return []
        summary = json.loads(Path(out, "summary.json").read_text())
    return [Series(title, "/s", [summary["steps"] / summary["seconds"]])]
