from collections import Counter, defaultdict


def pytest_terminal_summary(terminalreporter):
    """What the random expressions reached on each backend."""
    runs = defaultdict(list)
    for report in terminalreporter.stats.get("passed", ()):
        if run := dict(report.user_properties).get("campaign"):
            runs["-".join(run[0])].append(run[1:])
    for target, own in sorted(runs.items()):
        kernels, gradients, decided = zip(*own, strict=True)
        counts = Counter(name for names in kernels for name in names)
        terminalreporter.write_line(
            f"{target}: {len(own)} expressions, {sum(gradients)} with gradients, "
            f"{sum(decided) / len(own):.1%} of elements decided; "
            + ", ".join(f"{name} {count}" for name, count in counts.most_common())
        )
