"""A model run in its own dtypes, on flat inputs."""

import numpy as np
import pytest
import torch
from onnx import TensorProto
from torch import nn

from lipcheck.formats.native import native_run
from lipcheck.graph import run_flat
from lipcheck.measurement.models import open_model
from lipcheck.measurement.problem import known_graph
from lipcheck.options.settings import Settings
from tests.models import random_mlp
from tests.onnx.building import model_of, node, save, two_layers

INF = torch.tensor(np.inf, dtype=torch.float64)


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = random_mlp(3, 8, 2), random_mlp(2, 4, 1, seed=1)

    def forward(self, state, command):
        hidden = self.body(state) + command
        return self.head(hidden), hidden


def opened(model, **options):
    settings = Settings.of(**options)
    loaded = open_model(model, settings)
    graph = known_graph(loaded, settings)
    return graph, native_run(loaded, graph, settings.until)


def assert_runs_natively(model, *, by_runtime=True, **options):
    graph, run = opened(model, **options)
    size = sum(value.size for value in graph.inputs)
    points = run.rounded(torch.randn(5, size, generator=torch.Generator().manual_seed(0)).double(), -INF, INF)
    outputs = run(points)
    assert torch.equal(outputs, outputs.float().double())
    assert torch.allclose(outputs, run_flat(graph, points), atol=1e-4)
    assert (run.running.run(points) is not None) == by_runtime


@pytest.mark.parametrize(
    "options", [{}, {"until": "body"}, {"module": "head"}, {"module": "body", "until": "body.1"}]
)
@pytest.mark.parametrize("exported", [False, True])
def test_several_inputs_and_outputs_and_parts(options, exported, tmp_path):
    model, examples = Two().eval(), (torch.zeros(1, 3), torch.zeros(1, 2))
    if exported:
        torch.onnx.export(model, examples, tmp_path / "two.onnx", dynamo=False)
        assert_runs_natively(tmp_path / "two.onnx", **options)
    else:
        assert_runs_natively(model, example_inputs=examples, **options)


def test_a_held_input(tmp_path):
    assert_runs_natively(Two().eval(), input_shape={"state": (1, 3)}, fix={"command": [[1.0, 2.0]]})
    product = model_of(node("Mul", "x,k"), {"x": [1, 2], "k": [1, 2]})
    assert_runs_natively(save(product, tmp_path), fix={"k": 3.0})


def test_files(samples, tmp_path):
    assert_runs_natively(samples / "mlp.pt")
    assert_runs_natively(samples / "mlp_state.pt", arch="chain:relu")
    assert_runs_natively(save(two_layers(), tmp_path), until="r")


def test_the_model_s_own_rounding_shows(tmp_path):
    absorbed = model_of([node("Add", "x,big", "h"), node("Sub", "h,big")], [1, 1], {"big": 2.0**30})
    assert opened(save(absorbed, tmp_path))[1](torch.ones(1, 1).double()).item() == 0


def test_each_input_is_rounded_to_its_own_dtype_inside_the_region(tmp_path):
    nodes = [node("Cast", "n", "m", to=TensorProto.FLOAT), node("Mul", "x,m")]
    _, run = opened(save(model_of(nodes, {"x": [1, 2], "n": (TensorProto.UINT8, [1, 2])}), tmp_path))
    lo, hi = (torch.tensor(end, dtype=torch.float64) for end in ([0, 0.1, 0.2, 0], [0.1, 0.1, 5, 1000]))
    point = run.rounded(torch.tensor([[0.1, 0.1, 0.3, 999]], dtype=torch.float64), lo, hi)[0].tolist()
    assert point == [np.nextafter(np.float32(0.1), np.float32(0)), np.float32(0.1), 1, 255]
