"""Charts: the speed-ups of a main table, and the sweep's time per pair for each formula."""

import math

from benchmarks import sweep
from benchmarks.cells import TITLES, fastest, is_timed
from benchmarks.workloads import PEERS

STYLES = {"lazyops": "o-k", "keops": "s-C0", "compile": "^-C1", "eager": "v-C2"}


def draw_speed_ups(section, measured, docs):
    """Save the chart, and return the Markdown that shows it."""
    from matplotlib.figure import Figure

    peers = {name: best for name, row in measured.items() if (best := fastest(row, PEERS))}
    figure = Figure(figsize=(8, 1.2 + 0.34 * len(peers)), layout="constrained")
    axes = figure.subplots()
    for column, shift, colour in (("lazyops", -0.2, "C0"), ("fuse", 0.2, "C1")):
        ratios = {
            place + shift: best["milliseconds"] / own["milliseconds"]
            for place, (name, best) in enumerate(peers.items())
            if is_timed(own := measured[name].get(column))
        }
        widths = [ratio - 1 for ratio in ratios.values()]
        bars = axes.barh(list(ratios), widths, 0.4, left=1, color=colour, label=TITLES[column].strip("`"))
        axes.bar_label(bars, [f"{ratio:.3g}×" for ratio in ratios.values()], fontsize=8, padding=2)
    ticks = [0.5, 1, 2, 5, 10, 20, 50]
    axes.set(xscale="log", xlabel="speed-up over the fastest peer; left of 1 is a loss")
    axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
    axes.set_yticks(range(len(peers)), [f"{name} ({TITLES[best['column']]})" for name, best in peers.items()])
    axes.set_xlim(left=axes.get_xlim()[0] / 1.2)
    axes.margins(y=0.01)
    axes.axvline(1, color="k", linewidth=0.8)
    axes.invert_yaxis()
    axes.legend()
    (docs / "charts").mkdir(exist_ok=True)
    figure.savefig(docs / f"charts/{section}.png", dpi=80)
    return f"![The speed-ups in the table, with each workload's fastest peer](charts/{section}.png)"


def draw_sweeps(measured, docs):
    """Save the figures, and return the Markdown that shows them."""
    (docs / "charts").mkdir(exist_ok=True)
    parts = []
    for formula, title in sweep.FORMULAS.items():
        path = f"charts/{formula}.png"
        _figure(sweep.panels(formula), measured).savefig(docs / path, dpi=80)
        parts.append(f"### {title}\n\n![Time per pair for the {title} formula]({path})")
    return "\n\n".join(parts)


def _figure(panels, measured):
    from matplotlib.figure import Figure

    first, *others = panels
    half = len(others) // 2
    figure = Figure(figsize=(10, 12), layout="constrained")
    axes = figure.subplot_mosaic([[first, first], *map(list, zip(others[:half], others[half:], strict=True))])
    for title, points in panels.items():
        for column, style in STYLES.items():
            times = [_picoseconds_per_pair(point, column, measured) for point in points.values()]
            axes[title].plot(list(map(str, points)), times, style, markersize=4, label=TITLES[column])
        axes[title].set_xticks(range(len(points)))
        axes[title].set(title=title, ylabel="ps per pair")
        axes[title].grid(alpha=0.3)
        if any(point.name in measured for point in points.values()):
            axes[title].set_yscale("log")
    axes[first].legend(ncols=len(STYLES))
    return figure


def _picoseconds_per_pair(point, column, measured):
    return 1e9 * measured.get(point.name, {}).get(column, {}).get("milliseconds", math.nan) / point.pairs
