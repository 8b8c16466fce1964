import gc
import linecache
import os
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from textwrap import dedent

import pytest
import torch

import lazyops
from lazyops import LazyTensor
from lazyops._codegen import ir
from lazyops._codegen.runtime import backends, plan, stages
from lazyops._codegen.runtime.cache import folders
from lazyops._codegen.runtime.cache import kernels as cache
from lazyops._evaluation import plans
from lazyops._evaluation.inspection import formula_of
from tests.oracle import assert_accurate
from tests.processes import output_of, run_python, start_python

pytestmark = pytest.mark.usefixtures("empty_cache")


def gaussian(rows, terms, scale, width=3):
    x, y = torch.rand(rows, 1, width), torch.rand(terms, width)
    exact = (-((x.double() - y) ** 2).sum(-1) * scale).exp().sum(1)
    return (-LazyTensor(x).sqdist(y) * scale).exp().sum(1, lazy=True), exact


def run(rows=40, terms=50, scale=0.5):
    assert_accurate(*gaussian(rows, terms, scale), torch.float32)
    return lazyops.cache_info()


def forget_memory():
    plans.plan_for.cache_clear()
    plan.kernel_cache._loaded.clear()


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".tally"]


def test_new_data_numbers_and_lengths_compile_nothing(target):
    assert run() == (0, 1)
    assert run() == (1, 1)
    assert run(scale=2.0) == (2, 1)
    assert run(rows=45, terms=59, scale=1) == (3, 1)


def test_lengths_fall_into_few_classes(target):
    for length in range(600, 660):
        x = torch.ones(20, length)
        assert LazyTensor(x).sum(1)[0] == length
    assert lazyops.cache_info().compiles <= 2


def test_new_offsets_compile_nothing(target):
    x = torch.rand(40, 7)
    for row in range(1, 40):
        assert LazyTensor(x)[row].max() == x[row].max()
    assert lazyops.cache_info().compiles == 1


def test_sizes_that_happen_to_be_equal_make_no_other_kernel(target):
    index = torch.arange(100)
    for length, start in ((1001, 5), (1003, 7)):
        a, b = LazyTensor(torch.ones(1001)), LazyTensor(torch.ones(length))
        assert (a[index] + b[index] + a[5:105] + b[start : start + 100]).sum() == 400
    assert lazyops.cache_info().compiles == 1


def test_the_signature_is_the_structure():
    def signature(rows=40, terms=50, scale=0.5, width=3):
        return gaussian(rows, terms, scale, width)[0].signature()

    assert signature() == signature(rows=2000, terms=77, scale=3.0) != signature(width=4)
    x = LazyTensor(torch.rand(30))
    assert (x**0.3).signature() == (x**0.7).signature()
    assert x[3:].signature() == x[5:-2].signature()
    different = [x, x**2, x**3, x**0.5, x + x, x + torch.rand(30), x * x, x.double(), x.max(lazy=True)]
    assert len({each.signature() for each in different}) == len(different)


def script(backend, device):
    return f"""
        import torch, lazyops
        a, b = (lazyops.LazyTensor(torch.ones(n, 20, device="{device}")) for n in (30, 40))
        product = (a[:, None] * 2.0 + b).max(2, lazy=True)
        with lazyops.options(backend="{backend}"):
            assert product.materialize().eq(3).all()
        print(lazyops.cache_info().compiles, product.signature(), repr(product.source()))
    """


def test_another_process_reads_the_disk(target):
    first, second = (run_python(script(*target), PYTHONHASHSEED=seed) for seed in "12")
    assert (first[0], second[0]) == ("1", "0")
    assert first[1:] == second[1:]


def test_many_processes_on_a_cold_cache(empty_cache):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    processes = [start_python(script("triton" if device == "cuda" else "c", device)) for _ in range(8)]
    assert len({output_of(process)[1:] for process in processes}) == 1
    assert len(entries(empty_cache)) == (1 if device == "cuda" else 2)  # C has a runtime too


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: b"", lambda data: data[:-1] + bytes([data[-1] ^ 1])],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(target, empty_cache, damage):
    run()
    (entry,) = entries(empty_cache)
    entry.write_bytes(damage(entry.read_bytes()))
    for compiles in (2, 2):
        forget_memory()
        assert run().compiles == compiles


def test_a_compile_that_is_killed_leaves_no_entry_and_its_draft_goes(empty_cache, monkeypatch):
    killed = start_python(
        "import os, pathlib; pathlib.Path.replace = lambda *paths: os._exit(9)"
        + dedent(script("torch", "cpu"))
    )
    killed.communicate()
    assert killed.returncode == 9
    (draft,) = entries(empty_cache)
    monkeypatch.setattr(folders, "ABANDONED_AFTER_SECONDS", 0)
    exec(dedent(script("torch", "cpu")))
    assert lazyops.cache_info().compiles == 1
    assert not draft.exists() and len(entries(empty_cache)) == 1


@pytest.mark.parametrize("state", ["absent", "a file"])
def test_the_cache_of_triton_is_neither_read_nor_written(tmp_path, monkeypatch, state):
    internals = pytest.importorskip("lazyops._codegen.runtime.cuda.triton_internals")
    for variable in ("TRITON_HOME", "TRITON_CACHE_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "triton"))
    if state == "a file":
        (tmp_path / "triton").write_text("damaged")
    formula = formula_of([(LazyTensor(torch.ones(50)) + 1)._node])
    module = backends.backend_for("triton", torch.device("cpu")).generate(formula)
    (kernel,) = internals.compile_for_cuda(module.definitions, module.functions, 90)
    assert kernel.asm["cubin"].startswith(b"\x7fELF")
    assert not (tmp_path / "triton").is_dir()


def test_a_folder_that_cannot_be_made(target, empty_cache):
    empty_cache.write_text("a file is in the way")
    with pytest.warns(UserWarning, match="cannot keep kernels"):
        assert run().compiles == run().compiles == 1
    lazyops.cache_clear()


def test_many_threads_on_a_cold_cache_compile_once():
    together = threading.Barrier(8)

    def total(k):
        together.wait()
        return (LazyTensor(torch.full((50,), float(k))) * 2.0).sum().item()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(total, range(8))) == [100 * k for k in range(8)]
    assert lazyops.cache_info().compiles == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("outlasts_the_wait", [False, True])
def test_a_fork_while_another_thread_compiles(monkeypatch, outlasts_the_wait):
    inside, forked, arrange = threading.Event(), threading.Event(), stages.arrange

    def slowly(*arguments):
        if not inside.is_set():
            # Any lock that compiling takes would do. The cache's own is held too.
            with nullcontext() if outlasts_the_wait else ir.nodes._intern_lock:
                inside.set()
                forked.wait(60 if outlasts_the_wait else 0.2)
        return arrange(*arguments)

    monkeypatch.setattr(stages, "arrange", slowly)
    monkeypatch.setattr(cache, "FORK_WAITS_SECONDS", 0.01 if outlasts_the_wait else 60)
    x = LazyTensor(torch.arange(50))
    with ThreadPoolExecutor(1) as pool:
        total = pool.submit(x.sum)
        assert inside.wait(60)
        if not (child := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(30)
                os._exit(int(x.max()))
            finally:
                os._exit(1)
        forked.set()
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 49
        assert total.result() == 49 * 25
        assert pool.submit(x.min).result(timeout=60) == 0


def test_memory_holds_only_the_latest_modules_and_their_text(monkeypatch):
    def listings():
        gc.collect()
        return {name for name in linecache.cache if name.startswith("<lazyops-")}

    monkeypatch.setattr(cache, "MAX_LOADED_MODULES", 2)
    before, x = listings(), LazyTensor(torch.ones(7))
    with lazyops.options(backend="torch"):
        for power in range(2, 7):
            assert (x**power).sum() == 7
    plans.plan_for.cache_clear()
    assert len(listings() - before) == 2


def test_clearing_removes_only_kernels(empty_cache):
    run()
    (empty_cache / "notes.txt").write_text("mine")
    lazyops.cache_clear()
    assert lazyops.cache_info() == (0, 0)
    assert entries(empty_cache) == [empty_cache / "notes.txt"]
    assert run().compiles == 1


def test_no_tensor_is_kept(target):
    x = torch.ones(50)
    result = LazyTensor(x).sum()
    references = weakref.ref(x), weakref.ref(result)
    del x, result
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_repeated_call_neither_lowers_nor_looks_for_kernels(target, monkeypatch):
    def both_passes():
        x = torch.rand(40, 3, requires_grad=True)
        (LazyTensor(x)[:, None].sqdist(x.detach() + 1)).logsumexp(1).sum().backward()

    both_passes()
    monkeypatch.setattr(stages, "arrange", None)
    monkeypatch.setattr(plan.kernel_cache, "get", None)
    both_passes()


@pytest.mark.parametrize(("pooled_bytes", "most_alive"), [(0, 2), (2**19, 1)])
def test_temporaries_share_one_allocation_or_go_after_their_last_use(
    triton_target, monkeypatch, pooled_bytes, most_alive
):
    alive, counts = weakref.WeakSet(), []
    kind = type(backends.backend_for("triton", torch.device(triton_target[1])))
    allocator = kind.allocator

    def watched(backend, buffer):
        def empty():
            tensor = allocator(backend, buffer)()
            alive.add(tensor)
            counts.append(len(alive))
            return tensor

        return empty

    def chain(x, **lazy):
        for _ in range(6):
            x = x.cumsum(0, **lazy).flip(0) % 7
        return x

    monkeypatch.setattr(kind, "allocator", watched)
    monkeypatch.setattr(stages, "MAX_POOLED_BYTES", pooled_bytes)
    x = torch.randint(9, (1001,))
    assert torch.equal(chain(LazyTensor(x), lazy=True).materialize(), chain(x))
    assert max(counts) == 1 + most_alive  # with the result
    assert len(counts) == (2 if pooled_bytes else 6)
