"""Runs the analyses of a model and gathers their figures."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from lipcheck.analysis.layers import node_rows, observed_norms, stored_rows, with_padding
from lipcheck.errors import LipcheckError
from lipcheck.graph import Graph, NoBound, Node, StoredLayer
from lipcheck.ops.implicit.patience import briefly
from lipcheck.ops.roots import RootOfSquares
from lipcheck.proof.certificate import Certificate
from lipcheck.proof.layerwise import Layerwise
from lipcheck.proof.paths import Norm
from lipcheck.proof.problem import Problem
from lipcheck.proof.replay import Upper, replay
from lipcheck.report import Gains, Layer, Network
from lipcheck.rounding import float_above, log10_above, times
from lipcheck.search.effort import Effort
from lipcheck.search.lower.gains import gain_table
from lipcheck.search.migration import replay_version_1
from lipcheck.search.pilot import Pilot
from lipcheck.search.proposer import Proposer, led
from lipcheck.search.searches import proposer_for
from lipcheck.search.witness import Witness

_CLAIM_ROOM = 1e-9
"""A claim stands this far above its bound, as another machine's replay differs in the last digits."""


@dataclass(frozen=True)
class Findings:
    network: Network
    layers: tuple[Layer, ...]
    certificate: Certificate
    notices: tuple[str, ...] = ()
    witness: Witness | None = None
    gains: Gains | None = None
    interrupted: bool = False
    """Whether Ctrl-C cut a search short. The figures hold all the same."""


def analyse_weights(
    stored: Sequence[StoredLayer], norm: Norm, effort: Effort, *, certificate: Certificate | None = None
) -> Findings:
    """Given a certificate, this replays it and searches for nothing."""
    proposer = proposer_for(effort)
    choices = certificate.choices(effort.device) if certificate else proposer.choices
    observer = proposer if effort.observe and not certificate else None
    layers = stored_rows(stored, norm, choices.at("stored"), observer)
    uppers = [math.inf if layer.upper is None else layer.upper for layer in layers if layer.kind == "linear"]
    product = times(*uppers) if uppers and max(uppers) < math.inf else None
    network = Network(
        status="weights-only",
        lower=None,
        upper=None,
        product=None if product is None else float_above(product),
        log10_product=None if product is None else log10_above(product),
        reasons=("There is no graph: the product assumes that the layers form a chain, and proves nothing.",),
    )
    return Findings(
        network, tuple(layers), certificate or _certificate(proposer, None), _unknown_weights(stored)
    )


@briefly()
def analyse(
    problem: Problem, effort: Effort, *, data: Tensor | None = None, certificate: Certificate | None = None
) -> Findings:
    """Given a certificate, this replays it and searches for nothing. `data` holds flat starting points."""
    graph, norm = problem.graph, problem.norm
    proposer = proposer_for(effort) if certificate else Pilot(problem, effort, data)
    choices = certificate.choices(effort.device) if certificate else proposer.choices
    observer = proposer if effort.observe and not certificate else None
    if certificate and certificate.version == 1:
        proof = replay_version_1(problem, certificate, effort)
    else:
        proof = replay(problem, choices, entry_gains=effort.gains)
    proposer.upper = float_above(proof.upper.bound) if proof.upper else math.inf
    if effort.tight or effort.refine or data is not None:
        proposer.search_longer(0.4 if effort.gains else 0.8)
    proposer.gather()
    rows = node_rows(proof, norm, observed_norms(proof, norm, observer) if observer else {})
    rows = with_padding(rows, problem, replace(effort, observe=observer is not None))
    lower = proposer.witness.slope if proposer.witness else None
    # Without an obstacle, any other layer that has no place lies past the end of this graph.
    listed = [layer for layer in graph.unplaced if proof.obstacles or layer.op in ("embedding", "unknown")]
    listed += [layer for n in graph.nodes if isinstance(n.op, RootOfSquares) for layer in n.op.layers]
    stored = stored_rows(listed, norm, choices.at("stored"), observer) if listed else []
    if (upper := proof.upper) is None:
        network, notices = _obstructed(graph, proof.obstacles, lower), _ways_round(graph, proof.obstacles)
    else:
        network, notices = _certified(upper, lower), _looseness(proof.layerwise.grouped or proof.layerwise)
        network = replace(
            network, gap_reached=_gap_reached(network, effort), depends_on_limit=_depends_on_limit(proposer)
        )
        rows = {
            node: replace(row, log10_so_far=log10_above(upper.so_far[node.output]))
            for node, row in rows.items()
        }
    gains = gain_table(problem, proof.entry_gains, proposer, observer) if effort.gains and upper else None
    if observer and problem.subset and lower is None:
        notices += ("No slope was observed between two points that surely meet the property's conditions.",)
    tables = [layer for layer in stored if layer.kind == "embedding"]
    return Findings(
        led(lambda: network),
        (*tables, *rows.values(), *(layer for layer in stored if layer not in tables)),
        certificate or _certificate(proposer, upper),
        (*notices, *_unknown_weights(listed), *dict.fromkeys(proposer.notes.get("notices", ()))),
        proposer.witness,
        gains,
        bool(proposer.notes.get("interrupted")),
    )


def _gap_reached(network: Network, effort: Effort) -> bool | None:
    if effort.gap is None:
        return None
    return network.upper is not None and network.upper <= (1 + effort.gap) * (network.lower or 0.0)


def _depends_on_limit(proposer: Proposer) -> bool:
    effort, notes = proposer.effort, proposer.notes
    if effort.limit is None:
        return False
    searches = effort.tight or effort.gap is not None
    return (searches and proposer.is_violated) or "branched" in notes or "ended at the limit" in notes


def _certificate(proposer: Proposer, upper: Upper | None) -> Certificate:
    proposer.gather()
    if upper is None:
        return Certificate(proposer.answers)
    claim = times(upper.bound, 1 + _CLAIM_ROOM)
    log10 = log10_above(claim)
    return Certificate(proposer.answers, float_above(claim), -math.inf if log10 is None else log10)


def _unknown_weights(stored: Sequence[StoredLayer]) -> tuple[str, ...]:
    return tuple(f"'{layer.name}' has no bound: {layer.obstacle}" for layer in stored if layer.obstacle)


def _certified(upper: Upper, lower: float | None) -> Network:
    bound = float_above(upper.bound)
    if lower is not None and lower > bound * (1 + 1e-6) + 1e-9:
        raise LipcheckError(
            f"A slope of {lower:g} was observed, above the computed bound of {bound:g}. "
            "That is a fault in lipcheck, so no bound is given. Please report it, with the model if you can."
        )
    return Network(
        status="certified",
        lower=None if lower is None else min(lower, bound),
        upper=bound,
        product=float_above(upper.product),
        log10_upper=log10_above(upper.bound),
        log10_product=log10_above(upper.product),
        method=upper.method,
    )


def _obstructed(graph: Graph, obstacles: Mapping[Node, NoBound], lower: float | None) -> Network:
    reasons = tuple(f"{node.name} ({node.op.label}): {why.reason}" for node, why in obstacles.items())
    # What follows a node without a rule may be unbounded only because we know no range for it.
    unknown = {node.output for node, why in obstacles.items() if why.status == "unsupported"}
    for node in graph.nodes:
        if not unknown.isdisjoint(node.inputs):
            unknown.add(node.output)
    if any(
        why.status == "unbounded" and not (why.range_helps and node.output in unknown)
        for node, why in obstacles.items()
    ):
        return Network(status="unbounded", lower=lower, upper=math.inf, product=math.inf, reasons=reasons)
    return Network(status="unsupported", lower=lower, upper=None, product=None, reasons=reasons)


def _ways_round(graph: Graph, obstacles: Mapping[Node, NoBound]) -> tuple[str, ...]:
    ways = []
    if all(why.range_helps for why in obstacles.values()):
        ways.append("A bound may exist on a box of inputs, or on a smaller one: give --input-range LO,HI.")
    first = next(iter(obstacles))
    before = [
        name
        for name, values in graph.names.items()
        if all(v in first.inputs and v in graph.producers for v in values)
    ]
    if before:
        ways.append(f"To bound the model up to the first node in the way, give --until {before[0]}.")
    return tuple(ways)


def _looseness(layerwise: Layerwise) -> tuple[str, ...]:
    causes = {
        "matmul": "attention",
        "mul": "products of activations",
        "gru": "gated cells",
        "lstm": "gated cells",
    }
    firsts: dict[str, str] = {}
    for node in layerwise.graph.nodes:
        if node.op.label in causes:
            firsts.setdefault(causes[node.op.label], node.name)
    return tuple(
        f"The bound passes through {cause} (first at {name}) by worst-case value ranges, which is very loose."
        for cause, name in firsts.items()
    )
