"""From a failing case to a smaller one that fails in the same way."""

import re
import time

from tests.campaign.cases import NAME, Dense, Leaf
from tests.campaign.random_expressions import pruned


def shrunk(case, fails, seconds):
    """`fails` may raise for a case that dense torch rejects."""
    deadline, tried = time.monotonic() + seconds, {repr(case)}
    candidates = _simpler(case)
    while time.monotonic() < deadline and (candidate := next(candidates, None)):
        candidate = pruned(candidate)
        if repr(candidate) in tried:
            continue
        tried.add(repr(candidate))
        try:
            if fails(candidate):
                case, candidates = candidate, _simpler(candidate)
        except (RuntimeError, TypeError, IndexError, ValueError):
            continue
    return case


def _simpler(case):
    yield from (case._replace(gradient=False), case._replace(fused=False), case._replace(settings=()))
    for name in case.steps:
        if (name,) != case.outputs:
            yield case._replace(outputs=(name,))
    values = case.values(Dense("cpu"), case.tensors("cpu"))
    for name, step in reversed(case.steps.items()):
        if name not in case.outputs:
            yield from _as_leaf(case, name, values[name])
            yield from (_renamed(case, name, operand) for operand in step.operands)
    for setting in case.settings:
        yield case._replace(settings=tuple(each for each in case.settings if each != setting))
    for name, leaf in case.leaves.items():
        for field, plain in Leaf._field_defaults.items():
            yield case._replace(leaves=case.leaves | {name: leaf._replace(**{field: plain})})
    for length in sorted({size for leaf in case.leaves.values() for size in leaf.shape}, reverse=True):
        yield from (_resized(case, length, shorter) for shorter in (1, 2, 3, 17, 33, 65) if shorter < length)


def _as_leaf(case, name, value):
    steps = {each: step for each, step in case.steps.items() if each != name}
    for data in ("grid", "extreme"):
        leaf = Leaf(tuple(value.shape), str(value.dtype).removeprefix("torch."), data)
        yield case._replace(leaves=case.leaves | {name: leaf}, steps=steps)


def _rewritten(case, rewrite):
    return case._replace(
        steps={name: step._replace(text=rewrite(step.text)) for name, step in case.steps.items()}
    )


def _renamed(case, old, new):
    return _rewritten(case, lambda text: NAME.sub(lambda name: new if name[0] == old else name[0], text))


def _resized(case, old, new):
    leaves = {
        name: leaf._replace(shape=tuple(new if size == old else size for size in leaf.shape))
        for name, leaf in case.leaves.items()
    }
    case = case._replace(leaves=leaves)
    return _rewritten(case, lambda text: re.sub(rf"\b{old}\b", str(new), text)) if old > 3 else case
