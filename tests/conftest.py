import os
from types import SimpleNamespace

import pytest
import torch

# The compiler then checks its IR after every pass, in subprocesses too.
os.environ["LAZYOPS_VERIFY"] = "1"

import lazyops
from lazyops import _options
from lazyops._codegen.runtime.cpu import c_compiler
from lazyops._codegen.runtime.cuda import triton_toolchain
from lazyops._evaluation import inspection
from tests import cards, sanitizer, thresholds
from tests.sampling import IS_THOROUGH, left_out_of

LEFT_OUT = pytest.StashKey[list[str]]()
TARGETS = [
    pytest.param(("torch", "cpu"), id="torch-cpu"),
    pytest.param(("triton", "cpu"), id="triton-cpu"),
    pytest.param(("torch", "cuda"), id="torch-cuda", marks=pytest.mark.gpu),
    pytest.param(("triton", "cuda"), id="triton-cuda", marks=pytest.mark.gpu),
    pytest.param(("c", "cpu"), id="c-cpu"),
]

# For a test of many calls that does not depend on Triton's kernels.
without_interpreter = pytest.mark.parametrize("target", [TARGETS[0], *TARGETS[2:]], indirect=True)


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "large: takes gigabytes or minutes on a CPU, and needs LAZYOPS_TEST_ALL there"
    )
    if hasattr(config, "workerinput"):
        torch.set_num_threads(1)  # the other cores have workers of their own


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    # The sample is drawn before `-k` and `-m` choose, so that they do not change it, and taken after.
    unwanted = set() if IS_THOROUGH else set(left_out_of(items))
    yield
    left_out = [item for item in items if item in unwanted]
    items[:] = [item for item in items if item not in unwanted]
    config.hook.pytest_deselected(items=left_out)
    config.stash[LEFT_OUT] = [item.nodeid for item in left_out]
    if hasattr(config, "workeroutput"):
        config.workeroutput["left_out"] = config.stash[LEFT_OUT]
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
        if item.get_closest_marker("large") and not (IS_THOROUGH or item.get_closest_marker("gpu")):
            item.add_marker(pytest.mark.skip(reason="is large; LAZYOPS_TEST_ALL=1 runs it"))
        if "triton" in item.nodeid and not triton_toolchain.is_installed():
            item.add_marker(pytest.mark.skip(reason="needs Triton"))


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(node):
    """Under xdist only the workers collect, all alike, and they report no deselected test."""
    config = node.config
    if LEFT_OUT not in config.stash and (left_out := getattr(node, "workeroutput", {}).get("left_out")):
        config.stash[LEFT_OUT] = left_out
        config.hook.pytest_deselected(items=[SimpleNamespace(nodeid=name) for name in left_out])


def pytest_terminal_summary(terminalreporter, config):
    if count := len(config.stash.get(LEFT_OUT, ())):
        terminalreporter.write_line(f"Sampling deselected {count} tests. LAZYOPS_TEST_ALL=1 runs them too.")


@pytest.fixture(scope="session", autouse=True)
def _own_cache_folder(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LAZYOPS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("LAZYOPS_BACKEND", raising=False)
        patch.delenv("LAZYOPS_TUNE", raising=False)
        c_compiler.find()  # so that its runtime is in no test's own folder
        if capability := os.environ.get("LAZYOPS_TEST_CAPABILITY"):
            cards.pretend(patch, int(capability), tmp_path_factory.mktemp("assembler"))
        yield


@pytest.fixture(autouse=True)
def _own_thresholds():
    with thresholds.restored():
        yield


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=bool(os.environ.get("LAZYOPS_TEST_SANITIZE")))
def sanitized(monkeypatch):
    sanitizer.install(monkeypatch)


@pytest.fixture(params=TARGETS)
def target(request):
    """Runs the test on each backend and device. Tensors made during the test are on that device."""
    backend, device = request.param
    with lazyops.options(backend=backend), torch.device(device):
        yield request.param


@pytest.fixture(params=[TARGETS[1], TARGETS[3]])
def triton_target(request):
    with lazyops.options(backend="triton"), torch.device(request.param[1]):
        yield request.param


@pytest.fixture
def any_backend(request):
    """To save time, tests of the graph alone use the backend that compiles nothing."""
    with lazyops.options(backend=None if IS_THOROUGH or "target" in request.fixturenames else "torch"):
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LAZYOPS_CACHE_DIR", str(tmp_path / "cache"))
    lazyops.cache_clear()
    return tmp_path / "cache"


@pytest.fixture
def low_thresholds(monkeypatch, empty_cache):
    thresholds.apply(monkeypatch, "low_thresholds")
    yield
    lazyops.cache_clear()


@pytest.fixture
def short_scans(monkeypatch, low_thresholds):
    thresholds.apply(monkeypatch, "short_scans")


@pytest.fixture
def small_budget(monkeypatch, empty_cache):
    thresholds.apply(monkeypatch, "small_budget")
    yield
    lazyops.cache_clear()


@pytest.fixture
def small_matrices(monkeypatch, empty_cache):
    thresholds.apply(monkeypatch, "small_matrices")
    yield
    lazyops.cache_clear()


@pytest.fixture
def programs():
    """What each evaluation would run on a GPU. Nothing runs, so the inputs may be of any size."""
    seen, cpu = [], torch.device("cpu")

    def note(launch):
        backend = launch.setting._replace(device=cpu, backend="triton").compiler()
        seen.append(backend.generate(launch.formula()).program)

    with _options.changed(runner=inspection.planning_only(note, torch.zeros)):
        yield seen
