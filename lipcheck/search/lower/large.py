"""One secant of a graph whose activations are too many to keep, or to compute in float64."""

from __future__ import annotations

import torch
from torch import Tensor

from lipcheck.graph import Graph, Value, run_flat, split_inputs
from lipcheck.ops import Linear
from lipcheck.progress import track
from lipcheck.search.lower.domain import Domain, size
from lipcheck.search.witness import Witness

_REACH = 0.1
_ROUNDINGS = 100


def large_secant(graph: Graph, domain: Domain) -> Witness:
    """Along the gradient of a random mix of outputs, in float32.

    Moving one end to the next float shows how much rounding changes the outputs, and many times that is
    taken off.
    """
    point = domain.starts(1)
    direction = domain.steepest(_gradient(graph, point[0].float(), domain)[None].double())
    first, second = (end.float().double() for end in domain.ends(point, direction, _REACH))
    with torch.no_grad():
        moved = first.float().nextafter(second.float())
        outputs = [run_flat(graph, x.float()).double() for x in (first, second, moved)]
    noise = size(outputs[0] - outputs[2], domain.norm) + size(outputs[0], domain.norm) * 2**-24
    slope = (size(outputs[0] - outputs[1], domain.norm) - _ROUNDINGS * noise) / size(
        first - second, domain.norm
    )
    first, second = domain.project(first)[0].cpu(), domain.project(second)[0].cpu()
    return Witness(max(0.0, slope.nan_to_num(0.0, 0.0).item()), first, second)


def _gradient(graph: Graph, point: Tensor, domain: Domain) -> Tensor:
    """Only the inputs of nonlinear nodes are kept, in 16 bits, which is enough for a direction."""
    live = dict(zip(graph.inputs, split_inputs(graph, point), strict=True))
    kept = {}
    with torch.no_grad():
        for node in graph.nodes:
            inputs = [live[value] for value in node.inputs]
            kept[node] = None if isinstance(node.op, Linear) else [x.bfloat16() for x in inputs]
            live[node.output] = node.op.run(*inputs).to(point)
            for value in graph.released[node]:
                del live[value]
    del live, inputs
    pulled: dict[Value, Tensor] = {
        y: domain.normal(1, y.size).reshape(y.shape).to(point) for y in graph.outputs
    }
    for node in track("Searching for a steep slope", graph.nodes[::-1]):
        saved, weight = kept.pop(node), pulled.pop(node.output, None)
        if weight is None or not node.inputs:
            continue
        probes = saved or [point.new_zeros(x.shape) for x in node.inputs]
        if node.op.kind != "pool":  # A maximum loses nothing in 16 bits, and keeps many copies of its input.
            probes = [x.float() for x in probes]
        result = node.op.run(*(probe.requires_grad_() for probe in probes))
        if result.requires_grad:
            shares = torch.autograd.grad(result, probes, weight.to(result), materialize_grads=True)
            for value, share in zip(node.inputs, shares, strict=True):
                pulled[value] = pulled[value] + share if value in pulled else share.float()
    return torch.cat([pulled.get(x, point.new_zeros(x.shape)).flatten() for x in graph.inputs])
