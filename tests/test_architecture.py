import ast
import graphlib
import re
from collections import defaultdict
from importlib.util import resolve_name

import pytest
import torch

from tests.processes import ROOT, run_python

COMPILER = "lazyops._codegen"
# From the bottom up. A part imports from no later row, and within its row imports go one way too.
LAYERS = {
    "lazyops": [
        "_codegen _errors _estimator_parameters _measuring _pickling",
        "_compat _options",
        "_capture",
        "_graph",
        "_expansion _gradients",
        "_evaluation",
        "_linalg _selections _frontends.in_strips _frontends.separable",
        "_frontends.methods _frontends.symbolic",
        "_frontends.torch_functions",
        "_frontends.lazy_calls",
        "_tensor",
        "_arguments _frontends.fuse",
        "_frontends.associative kernels linalg",
        "distributed",
        "solvers",
        "keops",
        "__init__",
        "__main__ demo",
    ],
    COMPILER: [
        "ir",
        "analysis",
        "lower",
        "transform",
        "schedule",
        "library",
        "emit",
        "pipeline vocabulary",
        "runtime",
    ],
}
DOORS = {f"{COMPILER}.{name}" for name in ("vocabulary", "pipeline", "runtime")}
INTERNALS = {
    "lazyops._compat.torch_dynamo",
    "lazyops._compat.torch_internals",
    "lazyops._compat.torch_modes",
    "lazyops._compat.torch_operators",
    "lazyops._compat.torch_tracers",
    "lazyops._codegen.runtime.torch_internals",
    "lazyops._codegen.runtime.cuda.triton_internals",
}


@pytest.fixture(scope="module")
def syntax_nodes():
    """Of each module, by its name."""
    modules = {}
    for path in {*(ROOT / "lazyops").rglob("*.py"), *(ROOT / "lazyops/_codegen").rglob("*.py")}:
        *package, name = path.relative_to(ROOT).with_suffix("").parts
        nodes = list(ast.walk(ast.parse(path.read_text())))
        for node in nodes:
            if isinstance(node, ast.ImportFrom):
                node.module = resolve_name("." * node.level + (node.module or ""), ".".join(package))
        modules[".".join([*package, name]).removesuffix(".__init__")] = nodes
    return modules


@pytest.fixture(scope="module")
def import_graph(syntax_nodes):
    modules, graph = syntax_nodes, {}
    for module, nodes in modules.items():
        graph[module] = set()
        for node in nodes:
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                submodules = {f"{node.module}.{alias.name}" for alias in node.names}
                graph[module] |= {name if name in modules else node.module for name in submodules}
    return graph


def place_of(module, package):
    """The part of the package that holds the module, and its row."""
    path = module.removeprefix(package).lstrip(".") or "__init__"
    for row, parts in enumerate(LAYERS[package]):
        for part in parts.split():
            if f"{path}.".startswith(f"{part}."):
                return part, row
    pytest.fail(f"{module} is in no layer")


def is_within(module, package):
    return f"{module}.".startswith(f"{package}.")


@pytest.mark.parametrize("package", LAYERS)
def test_imports_go_down_the_layers(import_graph, package):
    upward, parts = [], defaultdict(set)
    for module, imported in import_graph.items():
        for name in imported:
            if is_within(module, package) and is_within(name, package):
                (part, row), (other, other_row) = place_of(module, package), place_of(name, package)
                parts[part] |= {other} - {part}
                upward += [f"{module} imports {name}"] * (other_row > row)
    assert not upward, "\n".join(sorted(upward))
    graphlib.TopologicalSorter(parts).prepare()


def test_the_compiler_never_imports_the_front_which_enters_it_by_its_doors(import_graph):
    for module, imported in import_graph.items():
        inside = {name for name in imported if is_within(name, COMPILER)}
        if is_within(module, COMPILER):
            assert {name for name in imported if is_within(name, "lazyops")} == inside, module
        else:
            assert inside <= DOORS, module


def test_an_init_file_holds_exports_and_no_logic():
    paths = [path for folder in ("lazyops", "codegen") for path in (ROOT / folder).rglob("__init__.py")]
    definitions = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda
    assert not [
        x for x in paths if any(isinstance(n, definitions) for n in ast.walk(ast.parse(x.read_text())))
    ]


def test_there_is_no_import_cycle(import_graph):
    graphlib.TopologicalSorter(import_graph).prepare()


# In generated source too. Of Triton, only `jit`, the language and libdevice are documented.
PRIVATE_PATH = re.compile(
    r"(?<!keops\.)\b(torch|tl|libdevice)(\.\w+)*\._(?!_\w+__)|\btl\.(core|semantic|standard)\b"
    r"|(?<![\w.])triton\.(?!jit\b|language\b(?!\.(?!extra\b))|__version__)\w"
)


def private_uses(nodes):
    owners = (torch.Tensor, torch.UntypedStorage, torch.autograd.Function, torch.autograd.forward_ad)
    members = {name for owner in owners for name in dir(owner) if re.fullmatch(r"_[^_].*", name)}
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    for node in nodes:
        texts = []
        if isinstance(node, ast.Import | ast.ImportFrom):
            texts = [f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            texts = [node.value]
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_"):
            texts = [ast.unparse(node)]
            if node.attr in members - ours and not texts[0].startswith("self."):
                yield texts[0]
        elif isinstance(node, ast.Call) and getattr(node.func, "id", "") in ("getattr", "hasattr"):
            texts = [".".join(ast.unparse(each).strip("'") for each in node.args[:2])]
        yield from filter(PRIVATE_PATH.search, texts)


def test_private_names_of_torch_and_triton_are_in_the_internals_only(syntax_nodes, import_graph):
    found = {module: uses for module, nodes in syntax_nodes.items() if (uses := list(private_uses(nodes)))}
    assert not {module: uses for module, uses in found.items() if module not in INTERNALS}
    importers = [
        module for module, names in import_graph.items() if any(re.match(r"triton\b", x) for x in names)
    ]
    assert importers == ["lazyops._codegen.runtime.cuda.triton_internals"]


@pytest.mark.parametrize(
    "code",
    [
        "torch._C.f()",
        "from torch._dynamo import config",
        "from torch.autograd import _unsafe",
        "x._version",
        "getattr(torch.cuda, '_sleep')",
        "line = f'torch._foreach_add({x})'",
        "line = 'tl.core.f(x)'",
        "line = 'from triton.runtime import driver'",
    ],
)
def test_a_private_use_is_found(code):
    assert list(private_uses(list(ast.walk(ast.parse(code)))))


def test_importing_loads_neither_the_gpu_compiler_nor_sympy():
    run_python("""
        import sys, torch
        before = set(sys.modules)
        import lazyops
        assert not {"triton", "sympy"} & (sys.modules.keys() - before)
    """)


def test_a_module_named_codegen_is_the_users_own(tmp_path):
    (tmp_path / "codegen.py").write_text("whose = 'mine'")
    run_python(f"""
        import sys
        sys.path.insert(0, {str(tmp_path)!r})
        import codegen, lazyops, torch
        assert lazyops.LazyTensor(torch.ones(3)).sum() == 3 and codegen.whose == "mine"
    """)
