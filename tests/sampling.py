"""Which tests an ordinary run leaves out on the slow CPU backends. A GPU and `torch` take them all."""

import os
from collections import defaultdict

IS_THOROUGH = bool(os.environ.get("LAZYOPS_TEST_ALL") or os.environ.get("LAZYOPS_TEST_SEEDS"))
INTERPRETER, C = ("triton", "cpu"), ("c", "cpu")
# Every so many of a file's seeds run on a target, or are compiled for a GPU.
SEED_STEPS = {
    "test_random_expressions.py": {INTERPRETER: 8, C: 9},
    "test_random_gradients.py": {INTERPRETER: 23, C: 29, None: 2},
    "test_random_bins.py": {INTERPRETER: 8, C: 2},
    "test_random_chains.py": {INTERPRETER: 23, C: 6},
    "test_compile_for_gpu.py": {None: 4},
}
# From so many variants of one test on, the interpreter and `c` take turns. Of the tensor cores' tests,
# which are its slowest, the interpreter takes its half too.
SHARED_VARIANTS = 4
NEVER_SHARED = ("test_hard_cases.py", "test_found.py")


def _parameters(item):
    return item.callspec.params if hasattr(item, "callspec") else {}


def left_out_of(items):
    left_out, variants = set(), defaultdict(list)
    for item in items:
        target, seed = map(_parameters(item).get, ("target", "seed"))
        if item.path.name == "test_matrix.py" and _parameters(item).get("triton_target") == INTERPRETER:
            variants[item.path, item.originalname, INTERPRETER].append(item)
        elif steps := SEED_STEPS.get(item.path.name):
            left_out.update([item] if (seed or 0) % steps.get(target, 1) else [])
        elif target in (INTERPRETER, C) and item.path.name not in NEVER_SHARED:
            variants[item.path, item.originalname, target].append(item)
    for (*_, target), own in variants.items():
        # By the parity of the position's bits, so that no value of a second parameter goes to one side alone.
        turns = ((position.bit_count() + (target == C)) % 2 for position in range(len(own)))
        left_out.update(x for x, turn in zip(own, turns, strict=True) if turn and len(own) >= SHARED_VARIANTS)
    return [item for item in items if item in left_out]
