"""Walks a kernel's source. Expressions are stock Triton's; calls and control flow are ours.

Every call is inlined, and what follows an early `return` moves into the branch that goes on. So a
`Program` has neither functions nor jumps.
"""

import ast
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton.language as tl
from triton.compiler.code_generator import CodeGenerator
from triton.compiler.errors import CompilationError
from triton.language.core import _unwrap_if_constexpr as plain
from triton.runtime.jit import ConstexprFunction

from torch_npu._triton.front import dialect
from torch_npu._triton.front.builder import Builder
from torch_npu._triton.front.functions import as_jit, first_line
from torch_npu._triton.front.semantic import Semantic
from torch_npu._triton.front.values import flatten, rebuild
from torch_npu._triton.program import Block, Line, Value

_RESULT = "return"  # The name under which a scope holds the function's result.
_Scope = dict[str, Any]


class _Bind(ast.stmt):
    """Starts an iteration of an unrolled loop."""

    def __init__(self, name: str, value: int) -> None:
        self.name, self.value = name, value


class Generator(CodeGenerator):  # type: ignore[misc]
    lscope: _Scope

    def __init__(self, context: Any, function: Any, builder: Builder) -> None:
        self._first_line = first_line(function)
        super().__init__(
            context,
            None,
            {name: as_jit(value) for name, value in function.get_capture_scope().items()},
            function_name=function.__name__,
            jit_fn=function,
            options=builder.options,
            codegen_fns=builder.codegen_fns,
            module_map=builder.module_map,
            is_gluon=False,
            module=builder,
            file_name=self._first_line.file,
            begin_line=self._first_line.number,
        )
        self.builder, self.semantic = builder, Semantic(builder)
        # Lines of a library's function are of no use to whoever wrote the kernel.
        self._has_lines = not function.__module__.startswith(("triton.language", "torch_npu."))

    def run(self, arguments: Mapping[str, Any]) -> Any:
        (definition,) = self.jit_fn.parse().body
        self.visit(definition.args)  # Refuses annotations that name what a kernel cannot see.
        self.lscope = {name: _as_value(value) for name, value in arguments.items()}
        self.visit_compound_statement(definition.body)
        return self.lscope.get(_RESULT)

    def visit(self, node: Any) -> Any:
        if node is None:
            return None
        outer = self.builder.line
        if self._has_lines and hasattr(node, "lineno"):
            file, number, name = self._first_line
            self.builder.line = Line(file, number + node.lineno - 1, name)
        try:
            return ast.NodeVisitor.visit(self, node)
        except CompilationError:
            raise
        except Exception as error:
            raise CompilationError(self.jit_fn.src, node, repr(error)) from error
        finally:
            self.builder.line = outer

    # Calls

    def call_JitFunction(self, function: Any, args: Any, kwargs: Any, *_: Any) -> Any:
        function = as_jit(plain(function))
        arguments = inspect.getcallargs(function.fn, *args, **kwargs)
        return Generator(self.context, function, self.builder).run(arguments)

    def call_Function(self, node: ast.AST, function: Any, args: list[Any], kwargs: Any) -> Any:
        result = super().call_Function(node, *dialect.in_dialect(function, args), kwargs)
        return _as_value(result) if isinstance(function, ConstexprFunction) else result

    def get_Attribute(self, owner: Any, name: str) -> Any:
        method = isinstance(owner, tl.tensor) and dialect.method(owner, name)
        return method or as_jit(super().get_Attribute(owner, name))

    # Statements

    def visit_compound_statement(self, statements: Sequence[ast.stmt]) -> None:
        for position, statement in enumerate(statements, 1):
            if not (isinstance(statement, ast.Return) or _may_return(statement)):
                self.visit(statement)
                continue
            rest = statements[position:]
            if isinstance(statement, ast.Return):
                self.lscope[_RESULT] = self._returned(self.visit(statement.value))
            elif isinstance(statement, ast.If):
                self._if(statement, rest)
            elif isinstance(statement, ast.For) and self._is_unrolled(statement):
                self.visit_compound_statement([*self._unrolled(statement), *rest])
            else:
                raise self._unsupported(statement, "Cannot return from inside a loop or a `with`")
            return

    def _returned(self, value: Any) -> Any:
        if isinstance(value, tl.tuple):
            return tl.tuple([_as_value(self._returned(part)) for part in value])
        return self.semantic.to_tensor(value) if isinstance(plain(value), int | float) else value

    def visit__Bind(self, node: _Bind) -> None:
        self.lscope[node.name] = tl.constexpr(node.value)

    def visit_If(self, node: ast.If) -> None:
        self._if(node, None)

    def _if(self, node: ast.If, rest: Sequence[ast.stmt] | None) -> None:
        """With `rest`, each branch goes on to the function's end."""
        condition = self._condition(node.test)
        branches = [[*node.body, *(rest or ())], [*node.orelse, *(rest or ())]]
        if isinstance(condition, bool):
            self.visit_compound_statement(branches[0 if condition else 1])
            return

        def run(index: int) -> _Scope:
            self.visit_compound_statement(branches[index])
            return self.lscope if rest is None else {_RESULT: self.lscope.get(_RESULT)}

        self.lscope.update(self._branch(node, condition, run))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        condition = self._condition(node.test)
        if isinstance(condition, bool):
            return self.visit(node.body if condition else node.orelse)

        def run(index: int) -> _Scope:
            return {_RESULT: self._returned(self.visit((node.body, node.orelse)[index]))}

        return self._branch(node, condition, run).get(_RESULT)

    def _condition(self, node: ast.expr) -> Value | bool:
        value = plain(self.visit(node))
        if isinstance(value, tl.condition):
            value = value.condition
        if isinstance(value, int | None):
            return bool(value)
        if not isinstance(value, tl.tensor) or value.numel.value != 1:
            raise self._unsupported(node, f"A condition must be a bool or one element, got {value}")
        scalar = self.semantic.unsplat(value) if value.type.is_block() else value
        handle: Value = self.semantic.cast(scalar, tl.int1).handle
        return handle

    def _branch(self, node: ast.AST, condition: Value, run: Callable[[int], _Scope]) -> _Scope:
        """Records both branches. Gives the names that they change, or both define."""
        before, scopes, regions = self.lscope, [], []
        for index in range(2):
            self.lscope = dict(before)
            with self.builder.region() as region:
                scopes.append(run(index))
            regions.append(region)
        self.lscope = before
        first, second = scopes
        names = [
            name
            for name, value in first.items()
            if name in second and flatten(value) != flatten(second[name])
        ]
        for scope, region in zip(scopes, regions, strict=True):
            self._check_types(node, {name: before.get(name, first[name]) for name in names}, scope)
            region.yields = [part for name in names for part in flatten(scope[name])]
        op = self.builder.add("if", [condition], [value.type for value in regions[0].yields])
        op.regions = regions
        results = iter(op.results)
        shared = {name: value for name, value in first.items() if name in second}
        new = {n: v for n, v in shared.items() if n not in before and _agree(v, second[n])}
        return new | {name: rebuild(first[name], results) for name in names}

    def _check_types(self, node: ast.AST, expected: _Scope, scope: _Scope) -> None:
        for name, value in expected.items():
            types = [getattr(one, "type", None) for one in (value, scope[name])]
            if type(value) is not type(scope[name]) or types[0] != types[1]:
                raise self._unsupported(
                    node,
                    f"`{name}` is {types[0]} on one path and {types[1]} on another. Its type "
                    "cannot depend on a condition or a loop that is decided at run time",
                )

    # Loops

    def _is_unrolled(self, node: ast.For) -> bool:
        return isinstance(node.iter, ast.Call) and self.visit(node.iter.func) is tl.static_range

    def _unrolled(self, node: Any) -> list[ast.stmt]:
        steps = self._iterator(node)
        numbers = range(steps.start.value, steps.end.value, steps.step.value)
        return [one for i in numbers for one in (_Bind(node.target.id, i), *node.body)]

    def _iterator(self, node: Any) -> Any:
        kind = self.visit(node.iter.func) if isinstance(node.iter, ast.Call) else None
        kind = tl.range if kind is range else kind
        if not (isinstance(kind, type) and issubclass(kind, tl.range | tl.static_range)):
            raise self._unsupported(node, "A loop must be over a `range` or a `static_range`")
        return kind(*map(self.visit, node.iter.args), **dict(map(self.visit, node.iter.keywords)))

    def visit_For(self, node: Any) -> None:
        if self._is_unrolled(node):
            self.visit_compound_statement(self._unrolled(node))
            return
        steps, semantic = self._iterator(node), self.semantic
        start, end, step = steps.start, steps.end, plain(steps.step)
        backwards = isinstance(step, int) and step < 0
        given = (end, start, -step) if backwards else (start, end, step)
        bounds = [semantic.to_tensor(bound) for bound in given]
        if not all(bound.dtype.is_int() and bound.numel.value == 1 for bound in bounds):
            raise TypeError(f"A loop's bounds must be integers, got {[b.type for b in bounds]}")
        dtype = tl.int32
        for bound in bounds:
            dtype = semantic.integer_promote_impl(dtype, bound.dtype)
        scalars = [semantic.unsplat(b) if b.type.is_block() else b for b in bounds]
        low, high, stride = (semantic.cast(bound, dtype) for bound in scalars)

        self.lscope.pop(node.target.id, None)
        carried = self._carried(node)
        initial = _flatten_all(carried)
        with self.builder.region([value.type for value in (low.handle, *initial)]) as body:
            index = tl.tensor(body.arguments[0], dtype)
            if backwards:
                index = semantic.add(semantic.sub(high, index, False), low, False)
            self._iterate(node, carried, body, {node.target.id: index})
        hints = {
            "tt.num_stages": plain(steps.num_stages),
            "tt.loop_unroll_factor": plain(steps.loop_unroll_factor),
        }
        operands = [low.handle, high.handle, stride.handle, *initial]
        op = self.builder.add("for", operands, [value.type for value in initial], hints)
        op.regions = [body]
        self.lscope |= _rebuild_all(carried, op.results) | {node.target.id: low}

    def visit_While(self, node: ast.While) -> None:
        carried, before = self._carried(node), self.lscope
        initial = _flatten_all(carried)
        types = [value.type for value in initial]
        with self.builder.region(types) as test:
            self.lscope = before | _rebuild_all(carried, test.arguments)
            condition = self._condition(node.test)
            if isinstance(condition, bool):
                raise self._unsupported(node, "A `while` needs a condition that can change")
            test.yields, self.lscope = [condition], before
        with self.builder.region(types) as body:
            self._iterate(node, carried, body, {})
        op = self.builder.add("while", initial, types)
        op.regions = [test, body]
        self.lscope |= _rebuild_all(carried, op.results)

    def _carried(self, node: ast.For | ast.While) -> _Scope:
        if node.orelse:
            raise self._unsupported(node, "A loop cannot have an `else`")
        assigned = {
            one.id
            for one in itertools.chain.from_iterable(map(ast.walk, node.body))
            if isinstance(one, ast.Name) and isinstance(one.ctx, ast.Store)
        }
        return {name: value for name, value in self.lscope.items() if name in assigned}

    def _iterate(self, node: Any, carried: _Scope, body: Block, index: _Scope) -> None:
        before = self.lscope
        self.lscope = before | _rebuild_all(carried, body.arguments[len(index) :]) | index
        self.visit_compound_statement(node.body)
        varying = {n: v for n, v in carried.items() if flatten(v) or flatten(self.lscope[n])}
        self._check_types(node, varying, self.lscope)
        body.yields = _flatten_all({name: self.lscope[name] for name in varying})
        self.lscope = before


def _as_value(value: Any) -> Any:
    if isinstance(value, tuple | list):
        parts = [_as_value(part) for part in value]
        fields = getattr(value, "_fields", None)
        return tl.tuple(parts, tl.tuple_type([part.type for part in parts], fields))
    return value if isinstance(value, tl.core.base_value) else tl.constexpr(value)


def _may_return(statement: ast.stmt) -> bool:
    return hasattr(statement, "body") and any(
        isinstance(node, ast.Return) for node in ast.walk(statement)
    )


def _agree(a: Any, b: Any) -> bool:
    return bool(flatten(a) or (type(a) is type(b) and a == b))


def _flatten_all(scope: _Scope) -> list[Value]:
    return [part for value in scope.values() for part in flatten(value)]


def _rebuild_all(scope: _Scope, values: Sequence[Value]) -> _Scope:
    remaining = iter(values)
    return {name: rebuild(value, remaining) for name, value in scope.items()}
