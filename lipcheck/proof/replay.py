"""Checks a certificate against a problem. Every `upper` of a graph comes from here."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache, partial

from torch import Tensor

from lipcheck import budget
from lipcheck.graph import Choices, NoBound, Node, Unproved, Value
from lipcheck.ops.assumed import Assumed
from lipcheck.ops.implicit import Body
from lipcheck.proof.absolute import entrywise_bound, node_gains
from lipcheck.proof.ellipsoid.bounds import ellipsoid_bound
from lipcheck.proof.ellipsoid.tail import tail_bound
from lipcheck.proof.fusion import fuse, fused_l2
from lipcheck.proof.groups import with_groups
from lipcheck.proof.layerwise import Layerwise, bound_nodes, l2_gains
from lipcheck.proof.methods import is_omitted
from lipcheck.proof.mixed import mixed_bound
from lipcheck.proof.parts import with_blocks, with_parts
from lipcheck.proof.paths import L2, LINF, Norm, along_paths, product_bound
from lipcheck.proof.problem import Problem
from lipcheck.proof.questions.bounds import tree_bound
from lipcheck.proof.questions.gains import MOST_GAINS, slope_bounds
from lipcheck.proof.questions.rows import longest_row_bound
from lipcheck.proof.ranges import value_ranges
from lipcheck.proof.sizes.readings import SizeReadings
from lipcheck.proof.sizes.rules import for_frequencies, size_free_ranges
from lipcheck.proof.weighted import weighted_bound
from lipcheck.rounding import root, times

Methods = dict[str, Callable[[Decimal], Decimal | None]]
"""Each is told the best bound so far, which may steer a search."""


@dataclass(frozen=True)
class Upper:
    bound: Decimal
    method: str
    product: Decimal
    so_far: Mapping[Value, Decimal]


@dataclass(frozen=True, eq=False)
class Proof:
    layerwise: Layerwise
    gains: Mapping[Node, Sequence[Decimal]]
    """In the problem's norm, for the nodes that are no obstacle."""
    obstacles: Mapping[Node, NoBound]
    upper: Upper | None
    """None if there is an obstacle."""
    entry_gains: Tensor | None = None
    """What `slope_bounds` gives, if that was asked for."""


def replay(problem: Problem, choices: Choices, *, entry_gains: bool = False) -> Proof:
    """Derives everything from the problem, and takes only free numbers from `choices`."""
    layerwise = bound_layers(problem, choices)
    gains, obstacles = gains_in(layerwise, problem.norm)
    if obstacles:
        return Proof(layerwise, gains, obstacles, None)
    upper = upper_bound(problem, layerwise, gains, choices)
    branched = {"branch and bound": partial(tree_bound, problem, layerwise, choices=choices.at("tree"))}
    if (least := _least(upper.bound, dict(branched)))[0] < upper.bound:
        upper = replace(upper, bound=least[0], method=least[1])
    entries = len(problem.box.lo) * sum(value.size for value in problem.graph.outputs) if entry_gains else 0
    has_table = 0 < entries <= MOST_GAINS and not problem.any_size
    table = slope_bounds(problem, layerwise, upper.bound, choices.at("gains")) if has_table else None
    return Proof(layerwise, gains, obstacles, upper, table)


def bound_layers(problem: Problem, choices: Choices, *, shared: bool = True) -> Layerwise:
    ranges = size_free_ranges(problem) if problem.any_size else value_ranges(problem, choices.at("ranges"))
    return with_groups(
        bound_nodes(ranges, choices.at("layers"), _body_bound, shared=shared),
        lambda narrow, place, node: l2_gains(
            narrow, node, choices.at("grouped", "layers", place), _body_bound
        ),
    )


def gains_in(layerwise: Layerwise, norm: Norm) -> tuple[dict[Node, Sequence[Decimal]], dict[Node, NoBound]]:
    """Each node's gains in a norm, and the nodes that have none."""
    gains, obstacles = {}, {}
    for node in layerwise.graph.nodes:
        try:
            gains[node] = layerwise.gains(node) if norm is L2 else node_gains(layerwise, node, norm)
        except NoBound as obstacle:
            obstacles[node] = obstacle
        except OverflowError:
            obstacles[node] = NoBound("unsupported", f"its l{norm.name} constant is too large to compute")
    return gains, obstacles


def upper_bound(
    problem: Problem,
    layerwise: Layerwise,
    gains: Mapping[Node, Sequence[Decimal]],
    choices: Choices,
    *,
    tuned: bool = True,
    written: Mapping[str, Layerwise] | None = None,
) -> Upper:
    """The least bound of all methods. Without `tuned`, none that needs a long search is asked for.

    A grouped graph is given the `fusions` of the one that was `written`, so that no run is proved twice.
    """
    graph, norm = layerwise.graph, problem.norm
    product = product_bound(graph, gains.__getitem__, norm, graph.inputs)
    so_far = along_paths(graph, gains.__getitem__, norm, graph.inputs)
    fused: dict[str, Layerwise] = {}
    methods: Methods
    if problem.any_size:
        methods = _size_free_methods(problem, layerwise, choices, tuned)
    elif norm is L2 and is_omitted("fusion", product, norm, choices):
        methods = {}
    elif norm is L2:
        fused = fusions(layerwise, choices, shared=True, known=(written or {}).get(""))
        for each in fused.values():
            bounds = along_paths(each.graph, each.gains, L2, graph.inputs)
            so_far |= {value: min(bound, so_far[value]) for value, bound in bounds.items()}
        methods = _l2_methods(layerwise, fused, graph.inputs, choices)
        whole, tail = methods["ellipsoid"], partial(tail_bound, layerwise, so_far, choices.at("tail"))
        methods["ellipsoid"] = lambda known: whole(known) or tail(known)
        methods["mixed product"] = partial(_mixed, layerwise, lambda: fused.get(" by parts"), norm)
        if tuned:
            methods["tuned ellipsoid"] = partial(ellipsoid_bound, layerwise, choices.at("tuned"), tuned=True)
    else:
        in_blocks = cache(partial(with_blocks, layerwise))
        methods = {
            "entrywise": lambda _: entrywise_bound(fuse(layerwise, l2=False)[0], norm),
            "entrywise by parts": lambda _: entrywise_bound(each, norm) if (each := in_blocks()) else None,
            "from l2": lambda _: _from_l2(problem, layerwise, choices.at("l2"), tuned),
            "mixed product": partial(_mixed, layerwise, in_blocks, norm),
        }
        if written is not None:  # The written graph's turn covers both.
            del methods["from l2"]
        if tuned:
            methods["linear"] = lambda _: longest_row_bound(problem, layerwise, choices.at("linear"))

    def unless_omitted(name: str, known: Decimal) -> Decimal | None:
        return None if is_omitted(name, known, norm, choices) else methods[name](known)

    first: Methods = {}
    if (grouped := layerwise.grouped) and not (own := gains_in(grouped, norm))[1]:
        other = upper_bound(problem, grouped, own[0], choices.at("grouped"), tuned=tuned, written=fused)
        so_far |= {value: min(bound, other.so_far.get(value, bound)) for value, bound in so_far.items()}
        first = {f"grouped {other.method}": lambda _: other.bound}
    least = _least(product, first | {name: partial(unless_omitted, name) for name in methods})
    return Upper(*least, product, so_far)


def has_l2_gains(layerwise: Layerwise) -> bool:
    """An assumed step is known in the measured norm only."""
    nodes = layerwise.graph.nodes
    return not any(isinstance(n.op, Assumed) or isinstance(layerwise.l2[n], NoBound) for n in nodes)


def fusions(
    layerwise: Layerwise, choices: Choices, *, shared: bool, known: Layerwise | None = None
) -> dict[str, Layerwise]:
    """The graph with its linear runs fused, and with its parts too. Each key ends a method's name."""
    fused = fused_l2(layerwise, choices.at("fused"), shared=shared, known=known)
    whole = with_parts(layerwise, fused, choices.at("parts"))
    return {"": fused} if whole is None else {"": fused, " by parts": whole}


def _l2_methods(
    layerwise: Layerwise, fused: Mapping[str, Layerwise], varying: Sequence[Value], choices: Choices
) -> Methods:
    def product(each: Layerwise, _: Decimal) -> Decimal:
        return product_bound(each.graph, each.gains, L2, varying)

    def weighted(each: Layerwise, own: Choices, _: Decimal) -> Decimal:
        return weighted_bound(each, varying, own)

    methods: Methods = {}
    for ending, each in fused.items():
        methods[f"fused product{ending}"] = partial(product, each)
        if all(node.output.size <= budget.MOST_ENTRIES_TRACKED for node in each.graph.nodes):
            methods[f"weighted product{ending}"] = partial(weighted, each, choices.at(f"weighted{ending}"))
    return methods | {"ellipsoid": partial(ellipsoid_bound, layerwise, choices.at("ellipsoid"))}


def _size_free_methods(problem: Problem, layerwise: Layerwise, choices: Choices, tuned: bool) -> Methods:
    """The other methods count entries, or follow each place of a map."""
    if problem.norm is not L2:
        return {"entrywise": lambda _: entrywise_bound(layerwise, problem.norm)}
    followed = for_frequencies(layerwise, SizeReadings(problem.graph, problem.resized))
    ellipsoid = partial(ellipsoid_bound, followed, any_size=True)
    methods: Methods = {
        "weighted product": lambda _: weighted_bound(
            layerwise, layerwise.graph.inputs, choices.at("weighted")
        ),
        "ellipsoid": partial(ellipsoid, choices.at("ellipsoid")),
    }
    return methods | (
        {"tuned ellipsoid": partial(ellipsoid, choices.at("tuned"), tuned=True)} if tuned else {}
    )


def _least(product: Decimal, methods: Methods) -> tuple[Decimal, str]:
    best, name = product, "product"
    for method, compute in methods.items():
        with suppress(OverflowError, Unproved):
            if (bound := compute(best)) is not None and bound < best:
                best, name = bound, method
    return best, name


def _mixed(
    layerwise: Layerwise, by_parts: Callable[[], Layerwise | None], norm: Norm, known: Decimal
) -> Decimal | None:
    if not has_l2_gains(layerwise):
        return None
    bound, whole = mixed_bound(layerwise, norm, known), by_parts()
    return (whole and mixed_bound(whole, norm, bound or known)) or bound


def _from_l2(problem: Problem, layerwise: Layerwise, choices: Choices, tuned: bool) -> Decimal | None:
    """|v|_inf <= |v|_2 <= |v|_1 <= sqrt(n) |v|_2 <= n |v|_inf, so the l2 constant costs one factor sqrt(n).

    That is paid once, where absolute values lose about as much in every layer.
    """
    if not has_l2_gains(layerwise):
        return None
    graph, in_l2 = layerwise.graph, replace(problem, norm=L2)
    ends = graph.inputs if problem.norm is LINF else graph.outputs
    l2 = upper_bound(in_l2, layerwise, gains_in(layerwise, L2)[0], choices, tuned=tuned).bound
    return times(l2, root(sum(value.size for value in ends)))


def _body_bound(body: Body, choices: Choices) -> Decimal:
    """The l2 constant of the graph inside an implicit layer, for all inputs. Raises NoBound."""
    layerwise = bound_layers(Problem(body.graph), choices, shared=False)
    varying = [body.graph.inputs[body.varying]]

    def bound(form: Layerwise, own: Choices) -> Decimal:
        product = product_bound(form.graph, form.gains, L2, varying)
        return _least(product, _l2_methods(form, fusions(form, own, shared=False), varying, own))[0]

    forms = ((layerwise, choices), (layerwise.grouped, choices.at("grouped")))
    return min(bound(form, own) for form, own in forms if form)
