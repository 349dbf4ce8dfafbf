"""Rewrites that keep a graph's function and give a bound to operators that have none when taken apart."""

from dataclasses import replace

from lipcheck.graph import Graph
from lipcheck.ops.decisions import Comparison, Seam, Take
from lipcheck.ops.fourier import Fourier
from lipcheck.ops.rewrites.idioms import exponent_of

_SEAMS = "The sides of a switch are taken to meet where they differ only by the rounding of constants."


def rewrite(graph: Graph) -> Graph:
    """The same function of the same inputs, with the same output values. Recognise idioms first."""
    if not any(
        isinstance(n.op, Comparison | Take | Fourier) or exponent_of(n.op) == 0.5 for n in graph.nodes
    ):
        return graph
    # These import scipy, which few models need.
    from lipcheck.ops.rewrites import piecewise, roots, sorts, spectra, switches

    for rewritten in (
        switches.rejoin_switches,
        piecewise.splice_pieces,
        sorts.recognise_sorts,
        roots.recognise_roots,
        spectra.recognise_convolutions,
    ):
        graph = rewritten(graph).ending_at(graph.outputs)
    if any(isinstance(node.op, Seam) for node in graph.nodes):
        return replace(graph, assumptions=(*graph.assumptions, _SEAMS))
    return graph
