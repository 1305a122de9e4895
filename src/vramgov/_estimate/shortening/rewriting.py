"""Rewrites a script's own code so that its loops and its tests of counters go through `hooks`."""

import ast
import os
from collections.abc import Iterator
from types import CodeType
from typing import Any

from . import hooks

# What follows when a comparison has one of its outcomes.
GOES_ON, SKIPS, EXITS, RAISES = "", "skips", "exits", "raises"
# How a `while` loop can end: by its test or a `break`, only by `return`, or not at all.
BY_BREAK, BY_RETURN, NEVER = "break", "return", "never"
_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_EXITS = ("exit", "_exit", "quit")


def compile_rewritten(source: str | bytes, path: str) -> CodeType:
    tree = _Rewriter(short_path(path)).visit(ast.parse(source, path))
    code: CodeType = compile(ast.fix_missing_locations(tree), path, "exec", dont_inherit=True)
    return code


def short_path(path: str) -> str:
    return path.removeprefix(os.getcwd() + os.sep)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, file: str) -> None:
        self._file = file
        self._in_generator = False  # whose loops run inside their consumer's

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if any("jit" in ast.unparse(decorator) for decorator in node.decorator_list):
            return node
        outer = self._in_generator
        self._in_generator = _has(node.body, (ast.Yield, ast.YieldFrom), _SCOPES)
        self.generic_visit(node)
        self._in_generator = outer
        return node

    def visit_For(self, node: ast.For) -> ast.AST:
        may_work = not self._in_generator and _has(node.body, (ast.Call,))
        self.generic_visit(node)
        if may_work:
            node.iter = _call("each", node.iter, node.iter, self._where(node))
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        may_work = not self._in_generator and not node.orelse and _has([node], (ast.Call,))
        way_out = BY_BREAK
        if isinstance(node.test, ast.Constant) and not _has(node.body, (ast.Break,), _LOOPS):
            way_out = BY_RETURN if _has(node.body, (ast.Return,), _SCOPES) else NEVER
        self.generic_visit(node)
        node.test = self._test(node.test, GOES_ON, EXITS)
        if not may_work:
            return node
        check = ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], [])
        rounds = _call("rounds", node.test, self._where(node), way_out)
        target = ast.Name("__vramgov_round__", ast.Store())
        body = [ast.copy_location(check, node.test), *node.body]
        return ast.copy_location(ast.For(target, rounds, body, []), node)

    def visit_If(self, node: ast.If) -> ast.AST:
        self.generic_visit(node)
        node.test = self._test(node.test, _ending(node.body), _ending(node.orelse))
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        self.generic_visit(node)
        node.test = self._test(node.test, GOES_ON, GOES_ON)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        node.value = self._test(node.value, GOES_ON, GOES_ON, is_truth=False)
        return node

    def visit_Return(self, node: ast.Return) -> ast.AST:
        self.generic_visit(node)
        node.value = node.value and self._test(node.value, GOES_ON, GOES_ON, is_truth=False)
        return node

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        node.test = ast.BoolOp(ast.Or(), [node.test, _call("is_excused", node.test)])
        return node

    def _test(self, node: ast.expr, if_true: str, if_false: str, is_truth: bool = True) -> ast.expr:
        """`is_truth` says that only the truth of the value counts."""
        if isinstance(node, ast.BoolOp):
            node.values = [self._test(part, if_true, if_false, is_truth) for part in node.values]
            return node
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node.operand = self._test(node.operand, if_false, if_true)
            return node
        if is_truth and _is_remainder(node):
            node = ast.copy_location(ast.Compare(node, [ast.NotEq()], [ast.Constant(0)]), node)
        if not isinstance(node, ast.Compare):
            return node
        operands = [node.left, *node.comparators]
        if any(isinstance(kind, ast.Is | ast.IsNot) for kind in node.ops) or any(
            isinstance(side, ast.Constant) and not isinstance(side.value, int | float)
            for side in operands
        ):
            return node
        if _has(operands[1:-1], (ast.Call, ast.NamedExpr)):  # which a chain evaluates only once
            return node
        links = [
            self._link(node, *link, if_true, if_false)
            for link in zip(operands, node.ops, operands[1:], strict=False)
        ]
        return links[0] if len(links) == 1 else ast.BoolOp(ast.And(), links)

    def _link(self, at: ast.expr, left: Any, kind: ast.cmpop, right: Any, *arms: str) -> ast.expr:
        site = self._where(at), type(kind).__name__, *arms, str(left.col_offset)
        if _is_remainder(left):
            return _call("compare_remainder", at, site, left.left, left.right, right)
        return _call("compare", at, site, left, right)

    def _where(self, node: ast.stmt | ast.expr) -> str:
        return f"{self._file}:{node.lineno}"


def _call(name: str, at: ast.expr, *arguments: Any) -> ast.expr:
    function = ast.Attribute(ast.Name(hooks.NAME, ast.Load()), name, ast.Load())
    given = [value if isinstance(value, ast.expr) else ast.Constant(value) for value in arguments]
    return ast.copy_location(ast.Call(function, given, []), at)


def _is_remainder(node: ast.expr) -> bool:
    return (
        isinstance(node, ast.BinOp)
        and isinstance(node.op, ast.Mod)
        and not isinstance(node.left, ast.Constant | ast.JoinedStr)
    )


def _ending(body: list[ast.stmt]) -> str:
    last = body[-1] if body else None
    if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call):
        return EXITS if ast.unparse(last.value.func).split(".")[-1] in _EXITS else GOES_ON
    endings = {ast.Continue: SKIPS, ast.Break: EXITS, ast.Return: EXITS, ast.Raise: RAISES}
    return endings.get(type(last), GOES_ON)  # type: ignore[arg-type]


def _has(nodes: Any, kinds: tuple[type, ...], not_within: tuple[type, ...] = ()) -> bool:
    return any(isinstance(node, kinds) for node in _walk(nodes, not_within))


def _walk(nodes: Any, not_within: tuple[type, ...]) -> Iterator[ast.AST]:
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, not_within):
            pending += ast.iter_child_nodes(node)
