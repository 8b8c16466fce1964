"""Random formulas against dense torch."""

import os


def seeds(usual):
    """LAZYOPS_TEST_SEEDS=start:stop, or start:stop:step, runs other seeds than the usual first few."""
    return range(*map(int, os.environ.get("LAZYOPS_TEST_SEEDS", f"0:{usual}").split(":")))
