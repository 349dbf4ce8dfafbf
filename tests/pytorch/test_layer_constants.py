"""Each of torch's layers gets its own constant, also where torch spells it out as several operators."""

import pytest
from torch import nn

from tests.pytorch.recording import network_of

CONSTANTS = {
    "ReLU6()": 1, "Hardtanh()": 1, "Softsign()": 1, "LogSigmoid()": 1, "Softshrink()": 1, "Tanhshrink()": 1,
    "Softplus(3.0)": 1, "LeakyReLU(-2.0)": 2, "PReLU(init=3.0)": 3, "RReLU(1.0, 3.0)": 2, "ELU(2.0)": 2,
    "SELU()": 1.75809935, "CELU(0.5)": 1, "GELU()": 1.12890415, "GELU('tanh')": 1.12899307,
    "SiLU()": 1.09983933, "Mish()": 1.08849817, "Hardswish()": 1.5, "Sigmoid()": 1 / 4,
    "Hardsigmoid()": 1 / 6, "Softmin(1)": 1 / 2, "GroupNorm(2, 4)": 316.227766,
    "InstanceNorm2d(4)": 316.227766, "RMSNorm(4)": 2896.30938, "PixelShuffle(2)": 1, "Unfold(2)": 2,
    "CircularPad2d(1)": 2, "AdaptiveAvgPool2d(1)": 1 / 4,
}  # fmt: skip


@pytest.mark.parametrize(("source", "truth"), CONSTANTS.items())
def test_the_bound_is_the_layers_constant(source, truth):
    network = network_of(nn.Sequential(eval(f"nn.{source}")), (1, 4, 4, 4))
    assert network.upper == pytest.approx(truth, rel=3e-6)
