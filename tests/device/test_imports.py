"""Our Python modules form no cycle, and each can be the first that a process imports."""

import ast
import graphlib
import importlib.util

from support import ROOT, run_process

MODULES = {
    ".".join(path.relative_to(ROOT / "python").with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in sorted(ROOT.glob("python/**/*.py"))
    if path.name != "__main__.py"
}


def imported_by(path):
    """Counts imports inside functions too, which would only hide a cycle."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (name.name for name in node.names)
        elif isinstance(node, ast.ImportFrom):
            for name in node.names:
                inner = f"{node.module}.{name.name}"
                native = inner in ("torch_npu._C", "torch_npu.version")
                yield inner if inner in MODULES or native else node.module
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            yield getattr(node.args[0], "value", None)


def test_there_is_no_cycle():
    graph = {name: set(imported_by(path)) & set(MODULES) for name, path in MODULES.items()}
    graphlib.TopologicalSorter(graph).prepare()


# Importing a module imports its package first, so that is done once, before forking for each.
FORKS = """
import importlib, os, sys, traceback
import sympy, torch

def works(name):
    if (child := os.fork()) != 0:
        return os.waitpid(child, 0)[1] == 0
    try:
        importlib.import_module(name)
        if {"torch_npu", "torch._dynamo"} <= set(sys.modules):
            torch._dynamo.device_interface.get_interface_for_device("npu")
        inner = [other for other in sys.argv[1:] if other.rpartition(".")[0] == name]
        os._exit(not all([works(other) for other in inner if other not in sys.modules]))
    except BaseException:
        print(name, traceback.format_exc(), flush=True)
        os._exit(1)

sys.exit(not all([works("anynpu"), works("torch_npu")]))
"""


def test_each_module_can_be_imported_first():
    has_expecttest = importlib.util.find_spec("expecttest") is not None
    names = [name for name in MODULES if has_expecttest or not name.startswith("torch_npu.testing")]
    run_process("-c", FORKS, *names, TORCH_DEVICE_BACKEND_AUTOLOAD=0)
