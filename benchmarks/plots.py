"""The sweep's time per pair, as one figure for each formula."""

import math

from benchmarks import sweep
from benchmarks.cells import TITLES

STYLES = {"lazyops": "o-k", "keops": "s-C0", "compile": "^-C1", "eager": "v-C2"}


def draw(measured, docs):
    """Save the figures, and return the Markdown that shows them."""
    (docs / "sweeps").mkdir(exist_ok=True)
    parts = []
    for formula, title in sweep.FORMULAS.items():
        path = f"sweeps/{formula}.png"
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
