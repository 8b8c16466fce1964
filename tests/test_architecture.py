import ast
import graphlib
import re
from importlib.util import resolve_name

import pytest
import torch

from tests.processes import ROOT, run_python

COMPILER = "lazyops._codegen"
INTERNALS = {
    "lazyops._compat.torch_internals",
    "lazyops._compat.torch_modes",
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


def test_the_compiler_never_imports_the_front(import_graph):
    for module, imported in import_graph.items():
        if module.startswith(COMPILER):
            assert all(name.startswith(COMPILER) for name in imported if name.startswith("lazyops")), module


def test_there_is_no_import_cycle(import_graph):
    graphlib.TopologicalSorter(import_graph).prepare()


# In generated source too. Of Triton, only `jit`, the language and libdevice are documented.
PRIVATE_PATH = re.compile(
    r"\b(torch|tl|libdevice)(\.\w+)*\._(?!_\w+__)|\btl\.(core|semantic|standard)\b"
    r"|\btriton\.(?!jit\b|language\b(?!\.(?!extra\b))|__version__)\w"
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
