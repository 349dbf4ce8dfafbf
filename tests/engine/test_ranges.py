import pytest
import torch
from torch import nn

from tests.graphs import layerwise_of
from tests.models import Lambda, random_mlp
from tests.random_models import random_model
from tests.seeds import seeds


def output_box(ranges):
    return ranges.boxes[ranges.graph.outputs[0]]


@pytest.mark.parametrize("seed", seeds(12))
def test_every_value_stays_in_its_range(seed):
    module, shape = random_model(seed, products=seed % 2 == 1)
    random = torch.Generator().manual_seed(seed)
    centre, radius = torch.randn(shape, generator=random).double(), 10.0 ** -(seed % 4)
    ranges = layerwise_of(module, shape, (centre - radius, centre + radius))

    def check(node, value):
        box = ranges.boxes[node.output]
        assert ((box.lo - 1e-12 <= value) & (value <= box.hi + 1e-12)).all(), node.name

    # A corner, then the corners that push one output as far as they can.
    x = centre + radius * torch.randn(shape, generator=random).double().sign()
    for sign in (1, 1, -1, -1, 1):
        x.requires_grad_()
        (output,) = ranges.graph.run(x, watch=check)
        x = centre + sign * radius * torch.autograd.grad(output.flatten()[0], x)[0].sign()


def test_what_cancels_leaves_no_width():
    box = output_box(layerwise_of(Lambda(lambda x: (2 * x + 1) - x - x), (1, 3), (-5, 5)))
    assert (box.lo <= 1).all() and (box.hi >= 1).all() and (box.hi - box.lo).max() < 1e-10


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh])
def test_a_small_box_keeps_nearly_its_true_image_through_a_deep_network(activation):
    layers = [activation() if isinstance(each, nn.ReLU) else each for each in random_mlp(4, *[30] * 8, 2)]
    model, point = nn.Sequential(*layers).double(), torch.linspace(-1, 1, 4).double()[None]
    box = output_box(layerwise_of(model, (1, 4), (point - 1e-5, point + 1e-5)))
    reach = 1e-5 * torch.autograd.functional.jacobian(model, point).abs().sum((2, 3))
    torch.testing.assert_close((box.hi - box.lo) / 2, reach, rtol=0.01, atol=0)
