"""Finds the objects of torch_npu that the tests' code uses, the scripts in its strings included."""

import ast
import contextlib
import importlib
import textwrap
from collections.abc import Iterator
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"


def look_up(name: str) -> object | None:
    parent, _, leaf = name.rpartition(".")
    try:
        return getattr(importlib.import_module(parent), leaf, None)
    except ModuleNotFoundError as error:
        if not (error.name or "").startswith("torch"):
            raise
    return getattr(look_up(parent), leaf, None)


def _nodes(source: str) -> Iterator[ast.AST]:
    for node in ast.walk(ast.parse(source)):
        yield node
        parts = node.values if isinstance(node, ast.JoinedStr) else [node]
        if isinstance(node, ast.JoinedStr) or isinstance(getattr(node, "value", None), str):
            text = "".join(str(p.value) if isinstance(p, ast.Constant) else "_" for p in parts)
            with contextlib.suppress(SyntaxError, ValueError):
                yield from _nodes(textwrap.dedent(text)) if "(" in text else ()


def names_in(source: str) -> Iterator[str]:
    """In full. Importing or naming an object is no use of it."""
    nodes = list(_nodes(source))
    known = {"torch": "torch", "torch_npu": "torch_npu"}

    def spelled_out(node: ast.AST | None) -> str | None:
        if isinstance(node, ast.Attribute):
            return (owner := spelled_out(node.value)) and f"{owner}.{node.attr}"
        return known.get(node.id) if isinstance(node, ast.Name) else None

    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            known |= {one.asname or one.name: f"{node.module}.{one.name}" for one in node.names}
        elif isinstance(node, ast.Import):
            known |= {one.asname: one.name for one in node.names if one.asname}
    for node in nodes:
        if isinstance(node, ast.Assign) and (value := spelled_out(node.value)):
            known.setdefault(ast.unparse(node.targets[0]), value)
    idle = {id(node.value) for node in nodes if isinstance(node, ast.Expr | ast.Assign)}
    for node in nodes:
        name = spelled_out(node) if id(node) not in idle else None
        if name and name.startswith(
            ("torch_npu.", "torch.npu.", "torch.ops.", "torch.distributed.")
        ):
            yield name


def tested_objects() -> list[object]:
    names = {name for path in TESTS.rglob("*.py") for name in names_in(path.read_text())}
    return [found for name in sorted(names) if (found := look_up(name)) is not None]
