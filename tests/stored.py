"""What a call holds in memory, in elements."""

import contextlib
from types import SimpleNamespace
from unittest import mock

from torch.profiler import ProfilerActivity, profile

from lazyops._evaluation import plans
from lazyops._evaluation.strips import running
from lazyops._frontends.fuse import trace
from tests.op_db.running import is_dense, tensors_in


@contextlib.contextmanager
def watched():
    """`whole` gets the sizes of the results of programs and of torch, and `strips` those of strips."""
    sizes = SimpleNamespace(whole=[], strips=[])

    def spy(owner, name, note):
        original = getattr(owner, name)
        return mock.patch.object(owner, name, lambda *args: note(args, result := original(*args)) or result)

    def of_torch(args, result):
        tensors = filter(is_dense, tensors_in(result))
        sizes.whole.extend(x.untyped_storage().nbytes() // x.itemsize for x in tensors)

    with (
        spy(trace.Trace, "in_torch", of_torch),
        spy(plans, "_run", lambda args, results: sizes.whole.extend(x.numel() for x in results)),
        spy(running.Runner, "_call", lambda args, results: sizes.strips.extend(x.numel() for x in args[2])),
    ):
        yield sizes


def largest_allocation(call):
    """The result, and the most bytes that torch's CPU allocator gave at once, for whatever purpose."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = call()
    events = profiler.profiler.kineto_results.events()
    return result, max(event.nbytes() for event in events if event.name() == "[memory]")
