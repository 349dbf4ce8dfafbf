import pytest
import torch

from lipcheck.graph import Const, Graph, Node, Value
from lipcheck.graph.constants import constants_in, graph_with
from lipcheck.ops import Dense
from lipcheck.training.layout import find_layout

VIEWS = {
    "as it is": lambda w: w,
    "transposed and scaled": lambda w: -0.3 * w.double().T,
    "sliced": lambda w: w[3:11, ::2],
    "tiled": lambda w: w.repeat(2, 1),
    "masked": lambda w: w.tril(),
}


def graph_from(*consts):
    x = Value("x", (1, 1))
    nodes = tuple(Node("layer", Dense(const, None), (x,), Value("y", (1, 1))) for const in consts)
    return Graph((x,), nodes, tuple(node.output for node in nodes))


def layout_of(reader, stored):
    def read_back(values):
        return reader({name: values.get(name, tensor).to(tensor.dtype) for name, tensor in stored.items()})

    graph = reader(stored)
    return graph, find_layout(graph, stored, stored.__getitem__, read_back), read_back


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_new_values_give_the_constants_that_the_reader_would(view, dtype):
    torch.manual_seed(0)
    stored = {"w": (torch.randn(20, 30) * torch.randint(2, (20, 30))).to(dtype)}
    graph, layout, read_back = layout_of(
        lambda s: graph_from(Const(view(s["w"]), "w"), Const(s["w"], "w")), stored
    )
    values = {"w": torch.randn(20, 30).to(dtype).double()}
    ours, theirs = graph_with(graph, layout.constants(values)), read_back(values)
    for a, b in zip(constants_in(ours), constants_in(theirs), strict=True):
        torch.testing.assert_close(a.tensor, b.tensor.double())
    assert layout.describes(graph, values, theirs) and not layout.describes(graph, values, graph)


@pytest.mark.parametrize(
    "other", [lambda w: Const(w @ w), lambda w: Const(w.abs(), "w"), lambda w: Const(w.cumsum(0), "w")]
)
def test_a_tensor_with_a_use_that_is_no_view_is_left_out(other):
    torch.manual_seed(0)
    stored = {"w": torch.randn(6, 6), "v": torch.randn(6, 6)}
    _, layout, _ = layout_of(
        lambda s: graph_from(Const(s["w"], "w"), other(s["w"]), Const(s["v"], "v")), stored
    )
    assert list(layout.stored) == ["v"] and layout.unplaced == ("w",)
