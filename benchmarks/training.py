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
_SLOW_IMPORTS = (
    ("rl-", "gymnasium"),
    ("ps-", "sklearn.datasets"),
    (("rl-", "ps-"), "matplotlib.figure"),
    (("rl-", "ps-", "train", "step"), "torch._dynamo"),  # torch's optimizers load it.
)


def preload(rows: list[str]) -> None:
    """Import these rows' slow dependencies once, before ranks are forked."""
    for prefixes, module in _SLOW_IMPORTS:
        if any(row.startswith(prefixes) for row in rows):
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
