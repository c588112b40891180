"""Every change to PyTorch goes through the registry in torch_npu._patches."""

import ast
import types

import pytest

from support import ROOT, run_process
from torch_npu import _patches

SOURCES = sorted(ROOT.glob("python/**/*.py"))
CHANGING_METHODS = {"add", "append", "clear", "extend", "insert", "pop", "remove", "update"}
# PyTorch has these for every backend to fill.
CACHES = {"caching_worker_current_devices", "caching_worker_device_properties", "shared_cache"}


def root_of(node):
    """The name that `a.b[c].d` starts from. A module that is looked up by name is PyTorch's."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        if ast.unparse(node).startswith("sys.modules['torch."):
            return "torch"
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def changes_to_pytorch(source):
    nodes = list(ast.walk(ast.parse(source)))
    modules, aliases = {"torch"}, set()
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for name in node.names:
                if (getattr(node, "module", None) or name.name).partition(".")[0] == "torch":
                    modules.add(name.asname or name.name.partition(".")[0])
    for node in nodes:
        if isinstance(node, ast.Assign | ast.AnnAssign) and root_of(node.value) in modules:
            targets = getattr(node, "targets", None) or [node.target]
            aliases |= {target.id for target in targets if isinstance(target, ast.Name)}
    for node in nodes:
        changed = None
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            changed = node.value
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr"):
            changed = node.args[0]
        elif isinstance(node, ast.Call) and getattr(node.func, "attr", None) in CHANGING_METHODS:
            # Not a module's own function, such as torch.add.
            changed = None if ast.unparse(node.func.value) in modules else node.func.value
        if root_of(changed) in (modules | aliases) - CACHES:
            yield ast.unparse(node)


@pytest.mark.parametrize(
    "line",
    [
        "torch.load = ours",
        "setattr(torch.Tensor, name, ours)",
        "del F.relu",
        "rules: Any = torch._dynamo.trace_rules; rules.table[ours] = 1",
        "torch.nn.Module._allowed.append(ours)",
        "sys.modules['torch.cuda'].x = 1",
    ],
)
def test_a_change_outside_the_registry_is_found(line):
    assert list(changes_to_pytorch(f"from torch.nn import functional as F\n{line}"))


def test_no_source_changes_pytorch_by_itself():
    found = {path.name: list(changes_to_pytorch(path.read_text())) for path in SOURCES}
    assert {name: changes for name, changes in found.items() if changes} == {}


COMPARISON = """
import sys, torch, torch._inductor.compile_fx, torch.distributed.fsdp, torch.distributed.tensor

def attributes():
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == "torch"]
    values = [value for module in modules for value in vars(module).values()]
    owners = modules + [value for value in values if issubclass(type(value), type)]
    return {(id(o), name): (o, value) for o in owners for name, value in vars(o).items()}

def is_ours(value):
    for wrapper in ("fget", "__func__", "func"):
        value = getattr(value, wrapper, value) if callable(value) or wrapper == "fget" else value
    code = getattr(value, "__code__", None)
    return code is not None and "/torch_npu/" in code.co_filename

before = attributes()
import torch_npu.contrib.transfer_to_npu, torch_npu._inductor
from torch_npu._patches import in_force
torch.cuda.stray = torch_npu.get_npu_format
registered = {(id(owner), name) for patch in in_force for owner, name in patch.attributes}
owners = {owner for owner, _ in before}
for key, (owner, value) in attributes().items():
    changed = key[0] in owners and (key not in before or before[key][1] is not value)
    if changed and key not in registered and is_ours(value):
        print(owner.__name__, key[1])
"""


def test_no_function_of_ours_gets_into_pytorch_unregistered():
    done = run_process("-c", COMPARISON, TORCH_DEVICE_BACKEND_AUTOLOAD=0)
    assert done.stdout.splitlines() == ["torch.cuda stray"]


def test_each_patch_gives_a_reason():
    assert _patches.in_force
    assert [patch.reason for patch in _patches.in_force if len(patch.reason.split()) < 5] == []


def test_undoing_restores_own_and_inherited_attributes():
    child = types.new_class("Child", (type("Base", (), {"inherited": 1}),))
    child.own = 2
    with _patches.Patch("for a test").set(child, inherited=3, own=4, new=5) as patch:
        assert (child.inherited, child.own, child.new) == (3, 4, 5)
    assert (child.inherited, child.own) == (1, 2)
    assert not {"inherited", "new"} & set(vars(child)) and patch not in _patches.in_force
