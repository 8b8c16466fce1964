"""The few figures that the README and the page on speed show, and the list of losses."""

from typing import NamedTuple

from benchmarks import cells
from benchmarks.catalogue import FIRST_CALLS, WORKLOADS
from benchmarks.cells import TITLES, is_timed
from benchmarks.tables import settings_text

# A speed-up from here to 1 is within the noise between runs.
LEVEL = 0.95


class Headline(NamedTuple):
    key: str
    label: str
    ours: str = "fuse"
    # The fastest peer stands in if this is None or has no time.
    peer: str | None = None
    in_readme: bool = False


class Comparison(NamedTuple):
    headline: Headline
    own: dict
    peer: dict | None


ON_GPU = {
    "Attention": [
        Headline(
            "attention/attn64-causal-grad", "Causal attention with gradients, 4,096 tokens", in_readme=True
        ),
        Headline("attention/attn-window-grad", "Sliding-window attention with gradients, 16,384 tokens"),
        Headline("attention/attn-document-grad", "Attention within documents, with gradients, 16,384 tokens"),
        Headline(
            "attention/attn-distance-grad", "Attention with a distance bias, and gradients", in_readme=True
        ),
        Headline("attention/attn-float32-grad", "Causal attention with gradients in float32"),
    ],
    "Losses": [
        Headline("floor/cross-entropy-grad", "Cross-entropy with gradients, 131,072 words", in_readme=True),
        Headline("floor/clip-grad", "CLIP loss with gradients, batch of 32,768"),
        Headline("floor/clip-float32-grad", "CLIP loss with gradients in float32"),
        Headline("floor/ranking-grad", "Pairwise ranking loss with its gradient, 40,000 items"),
    ],
    "Point clouds": [
        Headline("local/knn3-1m", "16 nearest neighbours, a million points in 3-D", in_readme=True),
        Headline("local/chamfer-1m", "Chamfer distance, a million points"),
        Headline("local/radius-1m", "Pairs within a radius, a million points"),
        Headline("local/lennard-jones-grad", "Lennard-Jones forces, 262,144 atoms"),
        Headline("main/knn128", "10 nearest of a million in 128-D, 10,000 queries"),
    ],
    "Kernel methods": [
        Headline("main/gauss3", "Gaussian sum, 100,000 points in 3-D", peer="keops", in_readme=True),
        Headline("main/gauss64", "Gaussian sum, 100,000 points in 64-D", peer="keops"),
        Headline("main/gauss64", "The 64-D sum, beside storing all pairs", peer="compile"),
        Headline(
            "main/gauss64-grad",
            "Gaussian sum with gradients, 100,000 points in 64-D",
            peer="keops",
            in_readme=True,
        ),
        Headline("main/lse3", "A Sinkhorn step, 100,000 points in 3-D", peer="keops"),
    ],
    "Recurrences": [
        Headline("floor/recurrence-grad", "`h = a·h + b` with gradients, 8,192 steps"),
        Headline("floor/selective-scan-grad", "Selective scan with gradients, 2,048 steps"),
        Headline("main/cumsum-1d", "`cumsum` of 2²⁸ elements"),
    ],
    "Other reductions": [
        Headline("main/maxplus", "Max-plus product, 1000×2000×3000", in_readme=True),
        Headline("floor/maxsim", "MaxSim, 128 queries by 1,024 passages"),
        Headline("bins/histogram", "Histogram of all distances, 100,000 points"),
        Headline("main/expm16", "Exponentials of 100,000 16×16 matrices"),
    ],
    "Small calls": [
        Headline("main/small-call", "Gaussian sum, 1,000 points"),
        Headline("main/small-call", "The small sum through `LazyTensor`", ours="lazyops"),
    ],
    "First call": [Headline("first/gauss64", "Compiling and running the 64-D sum")],
}
ON_CPU = {
    "Attention": [Headline("cpu-floor/attention-grad", "Causal attention with gradients, 2,048 tokens")],
    "Losses": [Headline("cpu-floor/cross-entropy-grad", "Cross-entropy with gradients, 16,384 words")],
    "Point clouds": [Headline("cpu-local/knn3-100k", "16 nearest neighbours, 100,000 points in 3-D")],
    "Kernel methods": [Headline("cpu/gauss3", "Gaussian sum, 20,000 points in 3-D")],
    "Other reductions": [Headline("cpu/maxplus", "Max-plus product, 1000×1000×1000")],
    "Small calls": [Headline("cpu/small-call", "Gaussian sum, 100 points")],
    "First call": [Headline("cpu-first/gauss3", "Compiling and running a Gaussian sum")],
}


def comparisons(headlines, sections):
    """Leaves out the headlines that lazyops has no time for."""
    found = []
    for headline in headlines:
        section, name = headline.key.split("/")
        row = sections.get(section, {}).get(name, {})
        if is_timed(row.get(headline.ours)):
            peer = cells.fastest(row, [headline.peer]) or cells.fastest(row, cells.peers_of(row))
            found.append(Comparison(headline, row[headline.ours], peer))
    return found


def jobs_text(jobs, sections):
    rows, records = [], []
    for job, headlines in jobs.items():
        for place, comparison in enumerate(comparisons(headlines, sections)):
            rows.append({"Job": "" if place else f"**{job}**"} | _row(comparison))
            records += filter(None, (comparison.own, comparison.peer))
    return f"{settings_text(records)}\n\n{cells.table(rows)}"


def readme_text(sections):
    found = comparisons([each for job in ON_GPU.values() for each in job if each.in_readme], sections)
    cards = dict.fromkeys(comparison.own["setting"].split(";")[0] for comparison in found)
    return f"On an {' or '.join(cards)}:\n\n{cells.table(list(map(_row, found)))}"


def losses_text(names, sections):
    """Every workload of the named sections on which a peer beats both of our spellings, the worst first."""
    losses = []
    for section in (name for name in names if name not in FIRST_CALLS):
        for name, row in sections.get(section, {}).items():
            own, peer = cells.fastest(row, ("lazyops", "fuse")), cells.fastest(row, cells.peers_of(row))
            if own and peer and (ratio := peer["milliseconds"] / own["milliseconds"]) < LEVEL:
                beside = TITLES[peer["column"]] + " (less accurate)" * cells.is_inaccurate(peer)
                formula = WORKLOADS[f"{section}/{name}"].description
                losses.append((ratio, f"- {cells.ratio(peer, own)} {beside}: {formula}"))
    return "\n".join(line for _, line in sorted(losses)) or "- None of those that were measured."


def _row(comparison):
    headline, own, peer = comparison
    return {
        "Formula": headline.label,
        "lazyops": _cost(own),
        "Peer": f"{TITLES[peer['column']]}: {_cost(peer)}" if peer else "none",
        "Speed-up": f"**{cells.ratio(peer, own)}**" if peer else "",
    }


def _cost(record):
    memory = "" if record.get("peak_bytes") is None else f", {cells.memory_text(record)} MiB"
    note = " (less accurate)" * cells.is_inaccurate(record)
    return f"{cells.time_text(record).removesuffix('✗')} ms{memory}{note}"
