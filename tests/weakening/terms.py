"""Finds every allowance for rounding in the trusted code, and says how to turn each inward."""

import ast
import re
from collections import Counter
from decimal import Decimal
from fractions import Fraction
from functools import cache

import numpy as np

from tests.weakening.source import EDITS, Place, call, scopes

CONSTANT = re.compile(r"_?(UNIT|TINY|FLOOR|UNDERFLOW|ROUNDING|[A-Z]+_ROUNDING|[A-Z]+_ERROR|ROUND_CEILING)")
VARIABLE = re.compile(r"_?(error|noise)")
STEPS = ("nextafter", "next_plus", "float_above")
SMALL = 1e-9
"""A number up to this size that is added to something is an allowance."""


AMOUNTS = (1e-4, 1e8)
"""What is taken off an allowance. The second is for those that are themselves multiplied by an error."""


def name_of(node):
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _called(node):
    return name_of(node.func) if isinstance(node, ast.Call) else None


def _is_not(node):
    return isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not)


def _is_term(node, parent):
    if isinstance(parent, ast.Assign | ast.AnnAssign) and node is parent.value:
        name = name_of(parent.target if isinstance(parent, ast.AnnAssign) else parent.targets[0])
        if isinstance(node, ast.Constant | ast.BinOp) and (CONSTANT.fullmatch(name) or name == "noise"):
            return name.lstrip("_").isupper() or isinstance(node, ast.Constant)
    if isinstance(node, ast.Name | ast.Attribute) and isinstance(node.ctx, ast.Load):
        is_tested = getattr(parent, "test", None) is node or _called(parent) == "bool" or _is_not(parent)
        return not is_tested and (CONSTANT.fullmatch(name_of(node)) or VARIABLE.fullmatch(name_of(node)))
    if isinstance(node, ast.Constant) and isinstance(node.value, float):
        return 0 < node.value <= SMALL and isinstance(parent, ast.BinOp)
    return _called(node) in ("error_of", "widened", *STEPS)


def _within(node, parent=None):
    """In a handler, `error` is an exception."""
    if _is_term(node, parent):
        yield node, parent
    for child in () if isinstance(node, ast.ExceptHandler) else ast.iter_child_nodes(node):
        yield from _within(child, node)


def _wording(node, parent):
    if _called(node) in ("widened", "nextafter"):
        return ast.unparse(ast.Call(ast.Name(_called(node)), node.args, node.keywords))
    is_bare = not _called(node) and isinstance(parent, ast.BinOp | ast.keyword | ast.AnnAssign)
    is_defined = isinstance(parent, ast.Assign) and isinstance(node, ast.Constant | ast.BinOp)
    text = ast.unparse(parent if is_bare or is_defined else node)
    return text if len(text) <= 50 or _called(node) else ast.unparse(node)


@cache
def _worded(code, _edits):
    return [(node, _wording(node, parent)) for each in code for node, parent in _within(each)]


def terms():
    """Each place by a name that says its module, its function and its wording, and never its line."""
    found, seen = {}, Counter()
    for module, function, top, code in scopes():
        for node, wording in _worded(tuple(code), EDITS[top]):
            name = f"{module.removeprefix('lipcheck.')} {function or '(import)'}: {wording}"
            seen[name] += 1
            found[name + f" #{seen[name]}" * (seen[name] > 1)] = Place(module, function, top, node)
    return found


def turned_inward(node, amount):
    """An expression that calls `HELPERS`."""
    if _called(node) == "nextafter":
        return call(back, node, node.args[-1], ast.Constant(amount))
    if name_of(node) == "ROUND_CEILING":
        return ast.Constant("ROUND_FLOOR")
    return call(narrower if _called(node) == "widened" else less, node, ast.Constant(amount))


def less(term, amount):
    if isinstance(term, np.ndarray):
        return np.asarray(term - Fraction(amount))
    return term - (Decimal(amount) if isinstance(term, Decimal) else amount)


def narrower(box, amount):
    return type(box)(box.lo + amount, box.hi - amount)


def back(number, infinity, amount):
    return number - (amount if infinity > 0 else -amount)


HELPERS = (less, narrower, back)
