"""Prints each call that differs, and the tally. The status is 1 if any does."""

import argparse
import re
import sys
import warnings
from collections import Counter

import torch

import lazyops
from tests.op_db import calls, judging

parser = argparse.ArgumentParser(prog="python -m tests.op_db", description=__doc__)
parser.add_argument("--ops", default="", help="a pattern for their names")
parser.add_argument("--dtypes", nargs="+", type=lambda name: getattr(torch, name), default=calls.DTYPES)
parser.add_argument("--backend", default="torch")
parser.add_argument("--share", type=float, default=1.0, help="of the calls, drawn from the seed")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--reference", action="store_true", help="torch's longer lists, with extreme values")
parser.add_argument("--spoilt", type=int, default=calls.SPOILT, help="changed samples for each op")
options = parser.parse_args()

# It takes seconds, and changes torch's settings, so no test process imports it.
from torch.testing._internal.common_methods_invocations import op_db  # noqa: E402

warnings.simplefilter("ignore")
torch.set_num_threads(1)
ops = [op for op in op_db if re.search(options.ops, op.full_name)]
tally = Counter()
with lazyops.options(backend=options.backend):
    for op in ops:
        for call in calls.calls_of(
            op, options.dtypes, options.reference, options.spoilt, options.share, options.seed
        ):
            try:
                tally[judging.check(call) or "agree"] += 1
            except judging.Differs as difference:
                tally["differ"] += 1
                print(f"{difference.args[0]}: {call} -> {difference.args[1:]}", flush=True)
agree, differ = tally.pop("agree", 0), tally.pop("differ", 0)
for reason, count in tally.most_common():
    print(f"excluded, {count:,}: {reason}")
print(f"torch {torch.__version__}, {len(ops)} ops: {agree:,} calls agree and {differ:,} differ")
sys.exit(bool(differ or not agree))
