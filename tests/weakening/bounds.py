"""Finds every bound that a trusted function returns, and says how to tighten it by 1e-9 of itself.

A function that returns only an allowance for rounding has room to spare, and is left to `terms`.
"""

import ast
import dataclasses
import re
from decimal import Decimal

import torch

from tests.weakening.source import Place, call, scopes

SHARE = 1e-9

TYPES = re.compile(r"\b(Decimal|Number|Box|Bound|Scaled|Block|Upper|_?Zonotope)\b")
"""Whatever returns one of these returns a bound. Tensors and floats go by the function's name."""
NUMBERS = re.compile(r"\b(Tensor|float|int|Interval)\b")
UPPER = re.compile(
    r"""(\w+_)?(gains?|bounds?|norms?|limit|factors|above|mass|reach|magnitudes?|sums?|jacobian)
    |push_abs|pull_abs|pull_squares|across_channels|length|largest(_along|_over|_entry)?|variances|steepness
    |shares|transitions|log_influence|rescaling_margin|ceilings|in_units_of|joined|roots|spread|constants
    |drift|onward|rise|in_ball|in_box|axes|top_eigenvalue|longest_(line|row)|support|perron|spectral|measure
    |replay_tree|least_sum|in_ellipsoid|fixed|rough|norm_with|overlap|weigh|totals""",
    re.VERBOSE,
)
LOWER = re.compile(
    r"least_(magnitude|divisor|length|difference)|least|below|(tuned_)?lower(_with)?|margins|radii|proved|share_of_radius"
)
RANGES = re.compile(r"values|slopes|interval|outward|by_rule|narrowed|by_regression")
RADIUS_LAST = re.compile(r"centred|relu_chord")

NO_BOUNDS = {
    "proof.ellipsoid.spaces Torus.shares": "weights of a sum",
    "proof.engine.polygons Polygon.slopes": "any slopes will do, as the offsets are found from them",
    "proof.questions.cells SplitSpace.roots": "cells, which are numbered by where their ends are not 0",
    "proof.questions.cases Cases.values": "those at one point, for a search",
    "spectral.cholesky factor_below": "a Cholesky factor",
}
"""Functions whose name or type suggests a bound, with what they return instead."""


def _how(function):
    name, returns = function.name.lstrip("_"), ast.unparse(function.returns)
    if TYPES.search(returns):
        return lowered
    patterns = {raised: LOWER, narrowed: RANGES, shrunk: RADIUS_LAST, lowered: UPPER}
    patterns = patterns if NUMBERS.search(returns) else {}
    return next((how for how, pattern in patterns.items() if pattern.fullmatch(name)), None)


def _results(node):
    if isinstance(node, ast.Return) and node.value and not _is_trivial(node.value):
        yield node.value
    for child in () if isinstance(node, ast.FunctionDef) else ast.iter_child_nodes(node):
        yield from _results(child)


def _is_trivial(node):
    """Zero and infinity are their own multiples, and an obstacle is no number."""
    if isinstance(node, ast.IfExp):
        return _is_trivial(node.body) and _is_trivial(node.orelse)
    ends = r"(\w+(\.\w+)?\()?(-?(0|0\.0|\w+\.inf|'exact')(, )?)+\)?"
    others = r"None|\[\]|EVERYTHING|obstacle|NoBound\(.*\)|torch.zeros_like\(\w+\)"
    return re.fullmatch(f"{ends}|{others}", ast.unparse(node))


def bounds():
    """Each place by a name, with the expression that tightens it. That calls `HELPERS`."""
    for module, function, top, code in scopes():
        name = f"{module.removeprefix('lipcheck.')} {function}"
        if function and name not in NO_BOUNDS and (how := _how(top)):
            for order, node in enumerate((node for each in code for node in _results(each)), 1):
                yield f"{name}: return #{order}", Place(module, function, top, node), call(how, node)


def _moved(bound, sign):
    if isinstance(bound, torch.Tensor) and bound.is_floating_point():
        return bound + sign * SHARE * bound.abs().nan_to_num(posinf=0.0)
    if isinstance(bound, Decimal):
        return bound * (1 + Decimal(sign * SHARE if bound > 0 else -sign * SHARE))
    if type(bound) in (int, float):
        return bound * (1 + (sign * SHARE if bound > 0 else -sign * SHARE))
    if isinstance(bound, list | tuple):
        return type(bound)(_moved(each, sign) for each in bound)
    if isinstance(bound, dict):
        return {key: _moved(each, sign) for key, each in bound.items()}
    signs = {"lo": -sign, "hi": sign, "upper": sign, "bound": sign, "scale": sign}
    if hasattr(bound, "generators"):
        return dataclasses.replace(
            bound, generators=bound.generators * (1 - SHARE), slack=lowered(bound.slack)
        )
    if dataclasses.is_dataclass(bound):
        moved = {
            name: _moved(getattr(bound, name), way) for name, way in signs.items() if name in vars(bound)
        }
        return dataclasses.replace(bound, **moved) if moved else bound
    return bound


def lowered(bound):
    return _moved(bound, -1)


def raised(bound):
    return _moved(bound, 1)


def narrowed(ends):
    if not len(ends) or isinstance(ends[0], tuple):
        return list(map(narrowed, ends))
    return raised(ends[0]), lowered(ends[1])


def shrunk(parts):
    return *parts[:-1], lowered(parts[-1])


HELPERS = (lowered, raised, narrowed, shrunk)
