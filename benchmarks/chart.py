"""Draws how many times faster than torch RPC the default backend is."""

from pathlib import Path

from benchmarks.report import Line

BASELINES = {"against torch's default settings": "#0072b2", "against its best for that row": "#9ecae1"}
_WIDEST_SPREAD = 50  # If the p99 is this many times the median, the median would flatter farcall.


def _ratios(line: Line) -> tuple[float, float] | None:
    ours = line.cells.get("tensorpipe")
    best = line.cells.get(line.best_torch() or "torch")
    if not (line.unit in ("us", "/s") and ours and ours.ratio and best and best.ratio):
        return None
    if ours.p99 is not None and ours.p99 > _WIDEST_SPREAD * ours.median:
        return None
    return ours.ratio, ours.ratio / best.ratio


def draw(lines: list[Line], path: Path, caption: str) -> None:
    from matplotlib.figure import Figure

    rows = {line.title: ratios for line in lines if (ratios := _ratios(line))}
    if not rows:
        raise SystemExit("Nothing to chart: that takes a timed row on `torch` and on `tensorpipe`.")
    figure = Figure(figsize=(8, 1.2 + 0.27 * len(rows)), dpi=150, layout="constrained")
    axes = figure.add_subplot(xlabel="times faster than torch.distributed.rpc", ymargin=0.01)
    for slot, (label, color) in enumerate(BASELINES.items()):
        places = [index + 0.42 * slot for index in range(len(rows))]
        bars = axes.barh(places, [ratios[slot] for ratios in rows.values()], 0.42, color=color, label=label)
        axes.bar_label(bars, fmt="%.1f", padding=2, fontsize=7)
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.set_yticks([index + 0.21 for index in range(len(rows))], list(rows))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(caption, fontsize=8, color="gray")
    figure.legend(loc="outside upper center", ncols=2, frameon=False)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
