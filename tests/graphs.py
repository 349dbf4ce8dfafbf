"""Small graphs built by hand, and their reports."""

import torch

import lipcheck
from lipcheck.formats.model import Model
from lipcheck.graph import Box, Const
from lipcheck.measurement.measure import measure
from lipcheck.ops import Builder
from lipcheck.options.settings import Settings
from lipcheck.proof.problem import Problem, Region
from lipcheck.proof.replay import bound_layers
from lipcheck.report import Source
from tests.norms import searching


def const(values):
    return Const(torch.as_tensor(values, dtype=torch.float64))


def random_const(*shape, seed=0):
    return Const(torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed)))


def graph_of(build, *shapes):
    builder = Builder()
    result = build(builder, *(builder.input(f"x{i}", shape) for i, shape in enumerate(shapes)))
    return builder.finish(result if isinstance(result, list) else [result])


def layerwise_of(model, shape, input_range=None):
    graph = lipcheck.load(model, input_shape=shape).graph
    boxes = dict.fromkeys(graph.inputs, Box.of(*input_range)) if input_range else {}
    return bound_layers(Problem(graph, Region(boxes)), searching().choices)


def report_of(graph, *, observe=True, **options):
    model = Model(source=Source(path=None, sha256=None, format="test"), graph=graph, make_module=None)
    return measure(model, Settings.of(**options), observe=observe).report
