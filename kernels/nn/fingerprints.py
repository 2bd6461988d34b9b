"""Decides from their source whether two functions apply the same operations to their arguments.

A function is executed symbolically, on every branch, and each value is the hash of the expression that computes it.
Variable names, temporaries, helper functions and the order of the operands of `+` and `*` do not affect the result.
"""

import ast
import builtins
import hashlib
import inspect
from collections.abc import Callable, Sequence
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

EXPRESSION_TYPES = (
    *(ast.Attribute, ast.Subscript, ast.Slice, ast.Tuple, ast.List, ast.Starred),
    *(ast.UnaryOp, ast.BinOp, ast.BoolOp, ast.Compare, ast.IfExp),
)
_NOT_GLOBAL = object()


class UnsupportedCodeError(Exception):
    """A function has no source, or it has a statement other than a local assignment, `if`, `assert` and `return`."""


def has_same_operations(function: Any, expected: Callable[..., Any], owner: type = object) -> bool:
    """Return whether `function` has the operations of `expected`. `owner` is the class in which `super()` resolves."""
    try:
        return _compute_fingerprint(function, owner) == _compute_fingerprint(expected, owner)
    except (UnsupportedCodeError, RecursionError):
        return False


def _compute_fingerprint(function: Any, owner: type) -> tuple[int, str, set[str]]:
    """Return the parameter count, the returned expression, and every call and assertion, even an unused one."""
    if not isinstance(function, FunctionType):
        raise UnsupportedCodeError
    effects: set[str] = set()
    arguments = [_hash("argument", index) for index in range(function.__code__.co_argcount)]
    return len(arguments), _Frame(function, arguments, owner, effects).execute_body(), effects


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _hash_object(value: object) -> str:
    return _hash("literal", value) if isinstance(value, int | float | str | None) else _hash("object", id(value))


class _SizeToShape(ast.NodeTransformer):
    """Rewrites `x.size()` as `x.shape`, and `x.size(i)` as `x.shape[i]`."""

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Attribute(tensor, "size"), [], []):
                return ast.Attribute(tensor, "shape", ast.Load())
            case ast.Call(ast.Attribute(tensor, "size"), [index], []):
                return ast.Subscript(ast.Attribute(tensor, "shape", ast.Load()), index, ast.Load())
        return node


@cache
def _parse_function(code: CodeType) -> ast.FunctionDef:
    try:
        source = inspect.getsource(code)
        # Unlike `textwrap.dedent`, an enclosing block accepts comments and strings that start in the first column.
        tree: Any = ast.parse(f"if True:\n{source}").body[0] if source[0].isspace() else ast.parse(source)
    except (OSError, SyntaxError) as error:
        raise UnsupportedCodeError from error
    node = tree.body[0]
    if not isinstance(node, ast.FunctionDef) or node.name != code.co_name:
        raise UnsupportedCodeError
    if node.args.vararg or node.args.kwarg or node.args.kwonlyargs:
        raise UnsupportedCodeError
    return _SizeToShape().visit(node)


class _Frame:
    """One symbolic call of `function`, which adds its calls and assertions to `effects`."""

    def __init__(self, function: FunctionType, arguments: Sequence[str], owner: type, effects: set[str]) -> None:
        self.code, self.arguments, self.owner, self.effects = function.__code__, arguments, owner, effects
        self.variables = dict(zip(self.code.co_varnames, arguments, strict=False))
        cells = zip(self.code.co_freevars, function.__closure__ or (), strict=True)
        self.globals = vars(builtins) | function.__globals__ | {name: cell.cell_contents for name, cell in cells}

    def execute_body(self) -> str:
        *statements, last = _parse_function(self.code).body
        if not isinstance(last, ast.Return):
            raise UnsupportedCodeError
        self.execute_statements(statements)
        return self.evaluate(last.value)

    def execute_statements(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Expr(ast.Constant()):
                    pass  # a docstring
                case ast.Assign([ast.Name(name)], value):
                    self.variables[name] = self.evaluate(value)
                case ast.Assign([ast.Tuple(targets)], value):
                    self.unpack_tuple(targets, value)
                case ast.Assert(test):
                    self.effects.add(_hash("assert", self.evaluate(test)))
                case ast.If(test, body, orelse):
                    self.merge_branches(self.evaluate(test), body, orelse)
                case _:
                    raise UnsupportedCodeError

    def unpack_tuple(self, targets: Sequence[ast.expr], value: ast.expr) -> None:
        if isinstance(value, ast.Tuple) and len(value.elts) == len(targets):
            items = [self.evaluate(item) for item in value.elts]
        else:
            items = [_hash("item", self.evaluate(value), index, len(targets)) for index in range(len(targets))]
        for target, item in zip(targets, items, strict=True):
            if not isinstance(target, ast.Name):
                raise UnsupportedCodeError
            self.variables[target.id] = item

    def merge_branches(self, condition: str, *branches: Sequence[ast.stmt]) -> None:
        """Execute both branches of an `if`. A variable on which they differ becomes a conditional expression."""
        initial, results = self.variables, []
        for statements in branches:
            self.variables = dict(initial)
            self.execute_statements(statements)
            results.append(self.variables)
        for name in results[0] | results[1]:
            if_true, if_false = (variables.get(name, "unbound") for variables in results)
            self.variables[name] = if_true if if_true == if_false else _hash("IfExp", condition, if_true, if_false)

    def resolve_global(self, node: ast.AST) -> Any:
        """Return the object that a name such as `F.interpolate` refers to, or `_NOT_GLOBAL`."""
        match node:
            case ast.Name(name) if name not in self.code.co_varnames:
                return self.globals.get(name, _NOT_GLOBAL)
            case ast.Attribute(value, name) if isinstance(parent := self.resolve_global(value), ModuleType | type):
                return getattr(parent, name, _NOT_GLOBAL)
        return _NOT_GLOBAL

    def evaluate(self, node: Any) -> str:
        if (value := self.resolve_global(node)) is not _NOT_GLOBAL:
            return _hash("object", id(value))  # not a literal, because the program can assign another value
        match node:
            case ast.Name(name) if name in self.variables:
                return self.variables[name]
            case ast.Constant(value):
                return _hash_object(value)
            case ast.Call():
                return self.evaluate_call(node)
            case ast.BinOp(left, ast.Add() | ast.Mult() as operator, right):
                return _hash(type(operator).__name__, *sorted([self.evaluate(left), self.evaluate(right)]))
            case ast.operator() | ast.unaryop() | ast.boolop() | ast.cmpop() | ast.Load():
                return type(node).__name__
            case list():
                return _hash(*map(self.evaluate, node))
            case str() | None:
                return _hash_object(node)
        if not isinstance(node, EXPRESSION_TYPES):
            raise UnsupportedCodeError
        return _hash(type(node).__name__, *(self.evaluate(field) for _, field in ast.iter_fields(node)))

    def evaluate_call(self, node: ast.Call) -> str:
        arguments = [self.evaluate(argument) for argument in node.args]
        keywords = {keyword.arg or "**": self.evaluate(keyword.value) for keyword in node.keywords}
        function = self.resolve_global(node.func)
        match node.func:
            case ast.Attribute(ast.Call(callee, super_arguments), name) if self.resolve_global(callee) is super:
                start = self.resolve_global(super_arguments[0]) if super_arguments else self.globals["__class__"]
                function, arguments = getattr(super(start, self.owner), name, None), [self.arguments[0], *arguments]
        if isinstance(function, FunctionType):
            if any(isinstance(argument, ast.Starred) for argument in node.args):
                raise UnsupportedCodeError
            arguments, keywords = _bind_arguments(function, arguments, keywords), {}
            if function.__globals__.get("__name__") not in ("torch.functional", "torch.nn.functional"):
                return _Frame(function, arguments, self.owner, self.effects).execute_body()
        result = _hash("call", self.evaluate(node.func), arguments, sorted(keywords.items()))
        self.effects.add(result)
        return result


def _bind_arguments(function: FunctionType, arguments: Sequence[str], keywords: dict[str, str]) -> list[str]:
    """Return the value of each of the parameters of `function`, in order, with their defaults."""
    signature = inspect.signature(function, follow_wrapped=False)
    try:
        bound = signature.bind(*arguments, **keywords).arguments
    except TypeError as error:
        raise UnsupportedCodeError from error
    return [bound.get(name, _hash_object(parameter.default)) for name, parameter in signature.parameters.items()]
