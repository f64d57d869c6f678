"""Turns the rounds' samples into medians, p99 and ratios, as a table and as JSON."""

import os
import platform
import re
import statistics
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.links import IMPLS, TORCH, TUNINGS
from benchmarks.measure import Series, Unit

LABELS = {
    "torch": "torch RPC",
    "best": "torch RPC at its best",
    "tensorpipe": "farcall default",
    "trusting": "farcall, trust_network",
    "direct": "farcall DIRECT",
    "carrier": "farcall on TensorPipe",
}


@dataclass(frozen=True)
class Cell:
    median: float  # Of the rounds' medians, so that a fast round's many samples do not outvote the others.
    p99: float | None  # Of all samples. With fewer than a hundred it is close to the worst one.
    ratio: float | None  # Times better than torch: faster, or smaller.
    rounds: list[float]
    samples: int


@dataclass(frozen=True)
class Line:
    title: str
    unit: Unit
    cells: dict[str, Cell]

    def best_torch(self) -> str | None:
        """The setting on which torch did best, if it ran on several."""
        ratios = {impl: cell.ratio for impl, cell in self.cells.items() if impl in TORCH and cell.ratio}
        return max(ratios, key=ratios.__getitem__) if len(ratios) > 1 else None


def summarize(results: list[tuple[str, Series]]) -> list[Line]:
    grouped: dict[tuple[str, Unit], dict[str, list[list[float]]]] = defaultdict(lambda: defaultdict(list))
    for impl, series in results:
        grouped[series.title, series.unit][impl].append(series.samples)
    lines = []
    for (title, unit), impls in grouped.items():
        peer = next((impl for impl in TORCH if impl in impls), None)  # Its defaults, if it ran on those.
        baseline = None if peer is None else statistics.median(map(statistics.median, impls[peer]))
        lines.append(Line(title, unit, {impl: _cell(rounds, unit, baseline) for impl, rounds in impls.items()}))
    return lines


def _cell(rounds: list[list[float]], unit: Unit, baseline: float | None) -> Cell:
    medians = [statistics.median(samples) for samples in rounds]
    median = statistics.median(medians)
    pooled = np.concatenate(rounds)
    ratio = None
    if baseline and median > 0 and unit != "% CPU":  # A ratio of two near-zero figures says nothing.
        ratio = median / baseline if unit == "/s" else baseline / median
    return Cell(median, float(np.percentile(pooled, 99)) if unit == "us" else None, ratio, medians, len(pooled))


def tables(lines: list[Line]) -> list[str]:
    processor_time = [line for line in lines if line.unit == "CPU us"]
    return [_table(each) for each in ([line for line in lines if line not in processor_time], processor_time) if each]


def _against_best(line: Line) -> list[str]:
    best = line.best_torch()
    if best is None:
        return ["", ""]
    theirs = line.cells[best]
    ours = line.cells.get("tensorpipe")
    ratio = f"{ours.ratio / theirs.ratio:.2f}x" if ours and ours.ratio and theirs.ratio else ""
    return [f"{_number(theirs.median)} {best.partition('-')[2] or 'default'}", ratio]


def _table(lines: list[Line]) -> str:
    """Markdown, padded so that it also reads well in a terminal."""
    impls = [impl for impl in IMPLS if any(impl in line.cells for line in lines)]
    if "torch" in impls:
        impls = [impl for impl in impls if impl not in TUNINGS]
    rows = [["median (p99), times better than torch", "unit", *(LABELS.get(impl, impl) for impl in impls)]]
    rows += [[line.title, line.unit, *(_text(impl, line.cells.get(impl)) for impl in impls)] for line in lines]
    if any(line.best_torch() for line in lines):
        more = [[LABELS["best"], "farcall default against that"], *map(_against_best, lines)]
        rows = [row + cells for row, cells in zip(rows, more, strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width if index < 2 else "-" * (width - 1) + ":" for index, width in enumerate(widths)])
    padding = [f"{'<' if index < 2 else '>'}{width}" for index, width in enumerate(widths)]
    return "\n".join(f"| {' | '.join(map(format, row, padding))} |" for row in rows)


def _text(impl: str, cell: Cell | None) -> str:
    if cell is None:
        return ""
    text = _number(cell.median)
    if cell.p99 is not None:
        text += f" ({_number(cell.p99)})"
    if cell.ratio is not None and impl != "torch":
        text += f" {cell.ratio:5.2f}x"
    return text


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{round(value, 2):.3g}"


def _processor() -> str:
    info = Path("/proc/cpuinfo").read_text()
    found = [re.search(rf"^{key}\s*: (.+)", info, re.MULTILINE) for key in ("model name", "cpu family", "model")]
    name, family, model = (each and each[1] for each in found)
    return f"{name} (family {family}, model {model})" if name else platform.machine()


def machine() -> dict[str, Any]:
    return {
        "platform": platform.platform(),
        "processor": _processor(),
        "cores": len(os.sched_getaffinity(0)),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
